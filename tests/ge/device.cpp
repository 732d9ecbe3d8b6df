#include "device.hpp"

#include "../hccl/ranks.hpp"

namespace device {

void two_ranks(const std::function<void(int, void *)> &body) {
    ::two_ranks([&](Rank rank) { body(rank.id, rank.comm); });
}

void one_rank(const std::function<void()> &body) { on_device(body); }

void *lone_comm() {
    int32_t device = 0;
    HcclComm comm;
    return HCCL_OK(HcclCommInitAll(1, &device, &comm)), comm;
}

void two_processes(const std::function<void(int, const char *)> &body) {
    const std::string server = R"({"server_id": ")" + unique_name() + R"(", "device": [
        {"device_id": "0", "rank_id": "0"}, {"device_id": "1", "rank_id": "1"}]})";
    Table table(R"({"version": "1.0", "status": "completed", "server_list": [)" + server + "]}");
    auto start = [&](int rank) { return in_process([&] { HCCL_OK(rtSetDevice(rank)), body(rank, table.path.c_str()); }); };
    for (auto process : {start(0), start(1)}) await_success(process);
}

int *upload(const Ints &values) { return Rank{}.upload(values); }

bool is_allocated(const void *address) { return dist_cpu_check_memory(address, 1, false) == 0; }

Model::Model() {
    HCCL_OK(rtModelCreate(&handle, 0) || rtStreamCreateWithFlags(&stream, 0, RT_STREAM_PERSISTENT));
    HCCL_OK(rtModelBindStream(handle, stream, 0));
}

void Model::run() {
    if (!is_complete_) HCCL_OK(rtModelLoadComplete(handle));
    is_complete_ = true;
    rtStream_t runner;
    HCCL_OK(rtStreamCreate(&runner, 0) || rtModelExecute(handle, runner, 0) || rtStreamSynchronize(runner) || rtStreamDestroy(runner));
}

void Model::unbind() { HCCL_OK(rtModelUnbindStream(handle, stream)); }

Model::~Model() { HCCL_OK(rtStreamDestroy(stream) || rtModelDestroy(handle)); }

}  // namespace device
