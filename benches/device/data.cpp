// data KERNEL_DIRECTORY [ROUNDS]: what it gains that data stays on a device, that kernels are streamed,
// and that copies overlap with tasks. The directory has NAME.o and NAME.json for each kernel of
// kernels.c. The two sides of a row take turns, and the figures are medians.
#include <distworker/distworker.h>
#include <runtime/rt.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>

#include "compare.hpp"

namespace {

DistWorker *start(DistTaskFn function, const DistDeviceMemory *memory = nullptr) {
    DistWorkerConfig config{};
    config.size = sizeof config, config.num_devices = 1, config.num_threads = 1;
    DistWorker *worker;
    int32_t id;
    MUST(dist_worker_create(&config, &worker));
    MUST(dist_worker_register(worker, "task", function, nullptr, &id));
    if (memory) MUST(dist_worker_set_device_memory(worker, memory));
    MUST(dist_worker_init(worker));
    return worker;
}

DistArg buffer(DistWorker *worker, size_t bytes, DistAccess access) {
    DistArg arg{};
    arg.bytes = bytes, arg.access = access;
    MUST(dist_worker_alloc(worker, bytes, &arg.ptr));
    std::memset(arg.ptr, 0, bytes);
    return arg;
}

/// Submits `count` chip tasks, and waits for them. Task `i` has `args[i % args.size()]`.
void run(DistWorker *worker, std::vector<DistArg> args, int count, uint32_t flags = 0, const std::string &params = "") {
    DistTask task{};
    task.size = sizeof task, task.worker_type = DIST_WORKER_CHIP, task.num_args = 1, task.flags = flags;
    task.params = params.data(), task.params_bytes = params.size();
    for (int i = 0; i < count; i++) task.args = &args[i % args.size()], MUST(dist_worker_submit(worker, &task, nullptr));
    MUST(dist_worker_drain(worker));
}

std::string kernel_params(const std::string &path) {
    DistKernelTask kernel{};
    kernel.size = sizeof kernel, kernel.path = path.c_str(), kernel.runtime = "cpu";
    std::string params(4096, 0);
    size_t bytes;
    MUST(dist_kernel_task_pack(&kernel, params.data(), params.size(), &bytes));
    return params.substr(0, bytes);
}

void chain(const std::string &path) {
    DistWorker *worker = start(dist_kernel_task_run);
    const std::string params = kernel_params(path);
    const DistArg large = buffer(worker, 16 << 20, DIST_INOUT);
    const Result result = compare([&] { run(worker, {large}, 50, 0, params); }, [&] { run(worker, {large}, 1, 0, params); });
    MUST(*static_cast<uint64_t *>(large.ptr) - 51 * (rounds + 1));
    std::printf("| 50 kernels on a buffer of 16 MiB | %.1f ms | one kernel, %.1f ms | %.2f times the cost |\n", result.ours / 1e6,
                result.theirs / 1e6, result.ratio);
    dist_worker_destroy(worker);
}

void stream(const std::string &directory, const char *name, const char *title) {
    DistWorker *worker = start(dist_kernel_task_run);
    const std::string path = directory + "/" + name + ".o", params = kernel_params(path);
    const DistArg small = buffer(worker, 8, DIST_INOUT);
    std::ifstream file(path, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    const rtDevBinary_t binary{RT_DEV_BINARY_MAGIC_ELF, 0, image.data(), image.size()};
    void *handle, *counter;
    rtStream_t stream;
    MUST(rtSetDevice(0));
    MUST(rtStreamCreate(&stream, 0));
    MUST(rtMalloc(&counter, 8, RT_MEMORY_HBM));
    MUST(rtMemset(counter, 8, 0, 8));
    MUST(rtDevBinaryRegister(&binary, &handle));
    MUST(rtFunctionRegister(handle, name, name, name, 0));
    constexpr int LAUNCHES = 1 << 16;
    const Result result = compare([&] { run(worker, {small}, LAUNCHES, DIST_TASK_STREAMED, params); }, [&] {
        for (int i = 0; i < LAUNCHES; i++) MUST(rtKernelLaunch(name, 1, &counter, 8, nullptr, stream));
        MUST(rtStreamSynchronize(stream));
    });
    uint64_t counted;
    MUST(rtMemcpy(&counted, 8, counter, 8, RT_MEMCPY_DEVICE_TO_HOST));
    MUST(counted - *static_cast<uint64_t *>(small.ptr));
    std::printf("| a streamed chain of %s | %.0f ns | `rtKernelLaunch`, %.0f ns | %.2f times the cost |\n", title,
                result.ours / LAUNCHES, result.theirs / LAUNCHES, result.ratio);
    MUST(rtDeviceReset(0));
    dist_worker_destroy(worker);
}

/// A copy to this device and a task on it each take a millisecond, and no CPU.
void take_a_millisecond() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

int32_t open_slow_device(const DistCall *call) {
    auto *hooks = static_cast<DistDeviceHooks *>(call->args[0].ptr);
    hooks->alloc = [](void *, size_t bytes, void **out) { return (*out = std::malloc(bytes)) ? nullptr : "out of memory"; };
    hooks->free = [](void *, void *address) { std::free(address); };
    hooks->copy_in = hooks->copy_out = [](void *, void *to, const void *from, size_t bytes) -> const char * {
        return take_a_millisecond(), std::memcpy(to, from, bytes), nullptr;
    };
    return 0;
}

void overlap() {
    constexpr int TASKS = 100;
    DistDeviceMemory memory{};
    memory.size = sizeof memory, memory.open = open_slow_device, memory.max_bytes = 8 * 4096;
    // Without the flag, the task makes the copy itself.
    const DistTaskFn task = [](const DistCall *call) -> int32_t {
        if (!(call->args[0].flags & DIST_ARG_DEVICE)) take_a_millisecond();
        return take_a_millisecond(), *static_cast<char *>(call->args[0].ptr) - 1;
    };
    DistWorker *worker = start(task, &memory);
    std::vector<DistArg> on_host, on_device;
    for (int i = 0; i < TASKS; i++) {
        *static_cast<char *>(on_host.emplace_back(buffer(worker, 4096, DIST_IN)).ptr) = 1;
        on_device.emplace_back(on_host.back()).flags = DIST_ARG_DEVICE;
    }
    const Result result = compare([&] { run(worker, on_device, TASKS); }, [&] { run(worker, on_host, TASKS); });
    std::printf("| tasks of 1 ms whose inputs take 1 ms to copy | %.2f ms | copy, then run, %.2f ms | %.2f times the throughput |\n",
                result.ours / TASKS / 1e6, result.theirs / TASKS / 1e6, 1 / result.ratio);
    dist_worker_destroy(worker);
}

}  // namespace

int main(int argc, char **argv) {
    if (argc > 2) rounds = std::atoi(argv[2]);
    if (argc < 2 || rounds < 1) return std::fputs("usage: data KERNEL_DIRECTORY [ROUNDS]\n", stderr), 2;
    std::puts("| | tasks | beside | |\n|---|---|---|---|");
    overlap();
    chain(std::string(argv[1]) + "/count.o");
    stream(argv[1], "count", "empty kernels");
    stream(argv[1], "spin", "kernels of 2 µs");
}
