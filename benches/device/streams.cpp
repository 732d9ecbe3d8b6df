// streams KERNEL [ROUNDS]: launches beside chip tasks, and copies beside memcpy.
#include <distworker/distworker.h>
#include <runtime/rt.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

#include "compare.hpp"

namespace {

void *device_memory(size_t bytes) {
    void *memory;
    MUST(rtMalloc(&memory, bytes, RT_MEMORY_HBM));
    return memory;
}

uint64_t value_at(const void *address) {
    uint64_t value;
    MUST(rtMemcpy(&value, 8, address, 8, RT_MEMCPY_DEVICE_TO_HOST));
    return value;
}

void launches(const char *path, rtStream_t stream) {
    DistWorkerConfig config{};
    config.size = sizeof config, config.num_devices = 1;
    DistWorker *worker;
    DistArg cell{};
    cell.bytes = 8, cell.access = DIST_INOUT;
    DistTask task{};
    task.size = sizeof task, task.worker_type = DIST_WORKER_CHIP, task.args = &cell, task.num_args = 1;
    const DistTaskFn count = [](const DistCall *call) { return ++*static_cast<uint64_t *>(call->args[0].ptr), 0; };
    MUST(dist_worker_create(&config, &worker));
    MUST(dist_worker_register(worker, "count", count, nullptr, &task.callable_id));
    MUST(dist_worker_init(worker));
    MUST(dist_worker_alloc(worker, 8, &cell.ptr));

    std::ifstream file(path, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    const rtDevBinary_t binary{RT_DEV_BINARY_MAGIC_ELF, 0, image.data(), image.size()};
    void *handle, *counter = device_memory(8);
    MUST(rtMemset(counter, 8, 0, 8));
    MUST(rtDevBinaryRegister(&binary, &handle));
    MUST(rtFunctionRegister(handle, path, "count", "count", 0));

    const auto row = [&](const char *name, int batches, int each) {
        const auto launch = [&] {
            for (int batch = 0; batch < batches; batch++) {
                for (int i = 0; i < each; i++) MUST(rtKernelLaunch(path, 1, &counter, 8, nullptr, stream));
                MUST(rtStreamSynchronize(stream));
            }
        };
        const auto submit = [&] {
            for (int batch = 0; batch < batches; batch++) {
                DistTaskId id;
                for (int i = 0; i < each; i++) MUST(dist_worker_submit(worker, &task, &id));
                MUST(dist_worker_wait(worker, id, 0));
            }
        };
        const Result result = compare(launch, submit);
        MUST(value_at(counter) - *static_cast<uint64_t *>(cell.ptr));
        const int tasks = batches * each;
        std::printf("| %s | %.0f ns | chip task, %.0f ns | %.2f times the cost |\n", name, result.ours / tasks,
                    result.theirs / tasks, result.ratio);
    };
    row("empty launch, streamed", 1, 1 << 18);
    row("empty launch and synchronise", 1 << 14, 1);
    dist_worker_destroy(worker);
}

void copies(const char *size, size_t bytes, rtStream_t stream) {
    const size_t times = std::max<size_t>(2, (256 << 20) / bytes);
    char *host;
    MUST(rtMallocHost(reinterpret_cast<void **>(&host), bytes));
    void *device = device_memory(bytes);
    std::memset(host, 1, bytes);
    // Through a pointer, so that no copy is optimised away.
    void *(*volatile plain)(void *, const void *, size_t) = std::memcpy;
    const auto row = [&](const char *name, const Body &ours, void *to, const void *from) {
        ++host[bytes - 1];
        ours();
        MUST(std::memcmp(host, device, bytes));
        const Result result = compare(ours, [&] {
            for (size_t i = 0; i < times; i++) plain(to, from, bytes);
        });
        std::printf("| %s, %s | %.1f GB/s | `memcpy`, %.1f GB/s | %.0f%% of its speed |\n", name, size,
                    bytes * times / result.ours, bytes * times / result.theirs, 100 / result.ratio);
    };
    row("`rtMemcpy` to the device", [&] {
        for (size_t i = 0; i < times; i++) MUST(rtMemcpy(device, bytes, host, bytes, RT_MEMCPY_HOST_TO_DEVICE));
    }, device, host);
    row("`rtMemcpyAsync` to the host", [&] {
        for (size_t i = 0; i < times; i++) MUST(rtMemcpyAsync(host, bytes, device, bytes, RT_MEMCPY_DEVICE_TO_HOST, stream));
        MUST(rtStreamSynchronize(stream));
    }, host, device);
    MUST(rtFree(device));
    MUST(rtFreeHost(host));
}

}  // namespace

int main(int argc, char **argv) {
    if (argc > 2) rounds = std::atoi(argv[2]);
    if (argc < 2 || rounds < 1) return std::fputs("usage: streams KERNEL [ROUNDS]\n", stderr), 2;
    rtStream_t stream;
    MUST(rtSetDevice(0));
    MUST(rtStreamCreate(&stream, 0));
    std::puts("| | CPU device | beside | |\n|---|---|---|---|");
    launches(argv[1], stream);
    copies("64 KiB", 64 << 10, stream);
    copies("1 MiB", 1 << 20, stream);
    copies("128 MiB", 128 << 20, stream);
    MUST(rtDeviceReset(0));
}
