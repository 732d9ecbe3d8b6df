// The adapter and the store, in a model on the CPU device.
#include <distworker/ge/hccl_store.hpp>
#include <distworker/ge/hccl_task.hpp>
#include <stdexcept>

#include "ranks.hpp"

using distworker::GeHcclStore;
using distworker::GeHcclTask;
using Info = ge::model_runner::HcclTaskInfo;

size_t slot_of_load_task();

/// Made and ended in GraphEngine's order.
struct Model : ge::model_runner::ModelContext {
    std::vector<std::unique_ptr<GeHcclTask>> tasks;

    Model() {
        stream_list_.resize(1);
        HCCL_OK(rtModelCreate(&rt_model_handle_, 0) || rtStreamCreateWithFlags(&stream_list_[0], 0, RT_STREAM_PERSISTENT));
        HCCL_OK(rtModelBindStream(rt_model_handle_, stream_list_[0], 0));
    }
    ~Model() {
        HCCL_OK(rtModelUnbindStream(rt_model_handle_, stream_list_[0]));
        tasks.clear();
        HCCL_OK(rtStreamDestroy(stream_list_[0]) || rtModelDestroy(rt_model_handle_));
    }

    bool add(Info info, ge::OpsKernelInfoStore *store) {
        info.ops_kernel_store_ = store, info.data_type_ = HCCL_DATA_TYPE_INT32, info.root_id_ = 1;
        info.workspace_size_ = 256, info.hccl_stream_num_ = 2;
        tasks.emplace_back(new GeHcclTask(*this, std::make_shared<Info>(info)));
        return tasks.back()->Distribute();
    }
    const char *error() const { return tasks.back()->error().c_str(); }
};

CASE(a_model_replays_every_type_of_task) {
    CHECK_EQ(slot_of_load_task(), 12);
    two_ranks([](Rank r) {
        GeHcclStore store(r.comm);
        Model model;
        int *in = r.upload({0, 0}), *out = r.upload(std::vector<int>(7));
        CHECK(model.add({"HcomAllReduce", in, out, 2}, &store));
        CHECK(model.add({"HcomAllGather", in, out + 2, 1}, &store));
        CHECK(model.add({"HcomReduceScatter", in, out + 4, 1}, &store));
        CHECK(model.add({"HcomReduce", in, out + 5, 1}, &store));
        CHECK(model.add({r.id ? "HcomReceive" : "HcomSend", in, out + 6, 1, GeHcclStore::private_def(1 - r.id)}, &store));
        CHECK(model.add({"HcomBroadcast", in, nullptr, 2}, &store));
        HCCL_OK(rtModelLoadComplete(model.rt_model_handle_));
        for (int k : {1, 100}) {
            in[0] = k * (r.id ? 10 : 1), in[1] = 2 * in[0];
            HCCL_OK(rtModelExecute(model.rt_model_handle_, r.stream, 0));
            CHECK(r.has(out, {11 * k, 22 * k, k, 10 * k}) && r.has(in, {10 * k, 20 * k}));
            CHECK(r.id ? r.has(out + 4, {22 * k, 11 * k, k}) : r.has(out + 4, {11 * k, 0, 0}));
        }
    });
}

CASE(the_store_gets_every_field_and_failures_are_explained) {
    struct Spy : GeHcclStore {
        using GeHcclStore::GeHcclStore;
        ge::GETaskInfo seen;
        ge::Status LoadTask(ge::GETaskInfo &task) override {
            if (task.kernelHcclInfo.at(0).count == 13) throw std::runtime_error("unlucky");
            return seen = task, 0;
        }
    };
    on_device([] {
        Spy spy(nullptr);
        GeHcclStore store(nullptr);
        Model model;
        Info info{"HcomAllReduce", nullptr, nullptr, 5, {1, 2, 3}, 4};
        CHECK(model.add(info, &spy));
        const ge::GETaskInfo &seen = spy.seen;
        CHECK(seen.id == 0 && seen.type == 6 && seen.streamID == 4 && !seen.event && seen.privateDefLen == 3);
        CHECK(seen.stream == model.stream_list_[0] && seen.opsKernelStorePtr == &spy && seen.kernelHcclInfo.size() == 1);
        const ge::GETaskKernelHcclInfo &call = seen.kernelHcclInfo[0];
        CHECK(call.count == 5 && call.workSpaceAddr && call.workSpaceMemSize == 256 && call.hcclStreamList.size() == 2);

        CHECK(!model.tasks.back()->Distribute()), CHECK_CONTAINS(model.error(), "distributed already");
        CHECK(!model.add(info, nullptr)), CHECK_CONTAINS(model.error(), "no store");
        CHECK(!model.add({"HcomAllReduce", nullptr, nullptr, 13}, &spy)), CHECK_CONTAINS(model.error(), "unlucky");
        CHECK(!model.add({"HcomGossip"}, &store)), CHECK_CONTAINS(model.error(), "status 0x5");
        CHECK(!model.add({"HcomSend"}, &store)), CHECK_CONTAINS(model.error(), "status 0x1");
        CHECK(!GeHcclTask(model, nullptr).Distribute());
    });
}
