// Kernel tasks keep their data on the CPU device, and may be streamed.
#include "device_program.hpp"
#include "layer.hpp"

namespace {

DistArg scalar(uintptr_t number) { return no_copy(tile(reinterpret_cast<void *>(number), 0, 0, 0, DIST_IN)); }

struct Kernels : Worker {
    int32_t callable;

    explicit Kernels(const DistWorkerConfig &config = Config(2, 0, 1), size_t max_bytes = 0) : Worker(config, UNSTARTED) {
        callable = add("kernel", dist_kernel_task_run);
        auto memory = sized<DistDeviceMemory>();
        memory.max_bytes = max_bytes;
        if (max_bytes) CHECK_OK(dist_worker_set_device_memory(raw, &memory));
        init();
    }

    Task task(const std::string &path, std::initializer_list<DistArg> args = {}) const {
        auto kernel = sized<DistKernelTask>();
        char params[1024];
        size_t bytes;
        kernel.path = path.c_str(), kernel.runtime = "cpu";
        CHECK_OK(dist_kernel_task_pack(&kernel, params, sizeof params, &bytes));
        return Task(CHIP, callable, args).params(params, bytes);
    }
};

void check_programs(uint64_t first, uint64_t count) {
    const std::string path = kernel_files("hash_mix");
    for_each_seed(first, count, [&](uint64_t seed) {
        const uint32_t chips = 1 + seed / 2 % 2;
        Kernels w(Config(2, 1, chips), seed % 3 ? 0 : 3 * DeviceProgram::BYTES);
        const auto area = [](const DistArg &arg) { return scalar(arg.bytes * std::max<size_t>(arg.rows, 1)); };
        const auto kernel = [&](DistArg from, DistArg to, uint64_t salt) {
            return w.task(path, {from, to, area(from), area(to), scalar(to.access == DIST_INOUT), scalar(salt)});
        };
        DeviceProgram(seed, w, chips, seed % 2, kernel).run();
    });
}

}  // namespace

CASE(a_chain_of_kernels_moves_its_buffer_once_each_way) {
    const std::string increment = kernel_files("increment");
    const Config one(2, 0, 1);
    for (Config config : {Config(2, 0, 2), Config(one).set(&DistWorkerConfig::flags, DIST_CONFIG_SPAWN), Config(one).set(&DistWorkerConfig::level, 2)}) {
        Kernels w(config);
        std::vector<uint64_t> data(1 << 17);
        const Task task = w.task(increment, {inout(data.data(), data.size())});
        for (int i = 0; i < 100; i++) w.submit(i % 50 < 10 ? task : streamed(task));
        CHECK_OK(w.drain());
        CHECK_EQ(data[0], 200);
        CHECK(w.counters().bytes_to_devices == 1 << 20 && w.counters().bytes_from_devices == 1 << 20);
    }
}

CASE(a_kernel_that_fails_or_times_out_loses_no_other_result) {
    Kernels w;
    uint64_t *count = w.alloc<uint64_t>();
    const Task increment = w.task(kernel_files("increment"), {inout(count)});
    const Task failures[] = {w.task(kernel_files("crash")), streamed(w.task(kernel_files("forever"))).timeout(100)};
    CHECK_OK(dist_worker_set_residence(w, count, 8, DIST_RESIDENCE_RESIDENT));
    for (const Task &failure : failures) {
        CHECK_OK(w.run(increment));
        CHECK(w.run(failure) != DIST_OK);
    }
    CHECK_OK(w.run(increment));
    CHECK_OK(dist_worker_set_residence(w, count, 8, DIST_RESIDENCE_HOME));
    CHECK_EQ(*count, 6);
}

CASE(a_kernel_that_fails_or_is_stopped_leaves_the_earlier_result) {
    Kernels w;
    const std::string increment = kernel_files("increment"), spoil = kernel_files("spoil"), endless = kernel_files("spoil_forever");
    // A large argument is used in place, so there it holds only for what the kernel has not written.
    for (size_t count : {1, 1 << 17, 1 << 18})
        for (DistStatus status : {DIST_TASK_FAILED, DIST_TIMEOUT, DIST_CANCELLED}) {
            std::vector<uint64_t> data(count);
            const DistArg arg = inout(data.data(), count);
            const DistTaskId first = w.submit(w.task(increment, {arg}));
            Task task = w.task(status == DIST_TASK_FAILED ? spoil : endless, {arg, scalar(count <= 1 << 17 ? 8 * count : 0)});
            const DistTaskId second = w.submit(task.timeout(status == DIST_TIMEOUT ? 100 : 0));
            if (status == DIST_CANCELLED) {
                EVENTUALLY(w.poll(first) == DIST_OK);
                sleep_ms(50);
                CHECK_OK(dist_worker_cancel(w, second));
            }
            CHECK_STATUS(w.wait(second), status);
            CHECK_OK(w.wait(first));
            CHECK(data[0] == 2 && std::count(data.begin(), data.end(), 0) == ptrdiff_t(count - 1));
        }
}

CASE(a_kernel_that_writes_to_an_input_changes_nothing) {
    Kernels w;
    const std::string fill = kernel_files("fill"), mix = kernel_files("hash_mix");
    for (size_t bytes : {64, 2 << 20})
        for (bool is_streamed : {false, true}) {
            const std::vector<char> input(bytes, 1);
            uint64_t hashes[2] = {};
            const auto submit = [&](const Task &task) { w.submit(is_streamed ? streamed(task) : task); };
            const auto hash = [&](uint64_t *to) { submit(w.task(mix, {in(input.data(), bytes), out(to), scalar(64), scalar(8), scalar(0), scalar(0)})); };
            hash(&hashes[0]);
            for (int i = 0; i < 3; i++) submit(w.task(fill, {in(input.data(), bytes), scalar(64)}));
            hash(&hashes[1]);
            CHECK_OK(w.drain());
            CHECK(hashes[0] == hashes[1] && input[0] == 1);
        }
}

CASE(an_output_begins_as_zeros) {
    Kernels w;
    const std::string fill = kernel_files("fill");
    for (size_t bytes : {64, 2 << 20}) {
        std::vector<char> data(bytes, 1);
        for (size_t written : {bytes, size_t(8)}) w.submit(w.task(fill, {out(data.data(), bytes), scalar(written)}));
        CHECK_OK(w.drain());
        CHECK(data[7] == 0x55 && std::count(data.begin(), data.end(), 0) == ptrdiff_t(bytes - 8));
    }
}

CASE(kernels_commute_reduce_and_are_loops) {
    Kernels w(Config(2, 0, 2));
    const std::string increment = kernel_files("increment");
    uint64_t counts[64] = {};
    for (uint32_t access : {uint32_t(DIST_COMMUTE), uint32_t(DIST_ACCESS_REDUCE(DIST_UINT64, DIST_OP_SUM))}) {
        Task task = w.task(increment, {inout(counts)});
        task.args[0].access = access;
        for (int i = 0; i < 20; i++) w.submit(i % 2 ? task : streamed(task));
    }
    // Each chunk has one index, and so 16 words.
    const size_t step = 16 * sizeof *counts;
    const DistLoop range{sizeof range, 0, 4, 0, &step};
    CHECK_OK(dist_worker_submit_loop(w, w.task(increment, {inout(counts, 64)}).get(), &range, nullptr));
    CHECK_OK(w.drain());
    CHECK(counts[0] == 82 && counts[16] == 2 && counts[48] == 2);
}

CASE(an_overrun_is_seen_in_a_view_and_in_a_stream_and_only_once) {
    Kernels w;
    const std::string fill = kernel_files("fill");
    char *data = w.alloc<char>(256);
    CHECK_OK(dist_worker_set_residence(w, data, 256, DIST_RESIDENCE_CONSTANT));
    CHECK_ERROR(w.run(streamed(w.task(fill, {out(data, 256), scalar(300)}))), DIST_TASK_FAILED, "overrun by 44 bytes");
    CHECK_OK(w.run(streamed(w.task(fill, {out(data, 256), scalar(256)}))));
    CHECK_OK(w.run(Task(THREAD, {out(data, 256)}, [](Call call) { std::memset(arg(call), 1, 256); })));
    CHECK_OK(w.run(w.task(fill, {inout(data, 256), scalar(0)})));
    CHECK_ERROR(w.run(w.task(fill, {out(data, 40), scalar(70)})), DIST_TASK_FAILED, "overrun by 30 bytes");
    // A kernel may write to the end of a block of 32 bytes, and that must not reach the neighbours.
    CHECK_OK(w.run(w.task(fill, {out(data + 64, 40), scalar(64)})));
    CHECK(data[39] == 1 && data[103] == 0x55 && data[104] == 1);
}

CASE(a_streamed_kernel_that_crashes_or_is_cancelled_leaves_a_working_chip) {
    Kernels w;
    uint64_t count = 0;
    const Task increment = streamed(w.task(kernel_files("increment"), {inout(&count)}));
    const DistTaskId crashed = w.submit(streamed(w.task(kernel_files("crash"), {inout(&count)})));
    CHECK(w.run(increment) != DIST_OK);
    CHECK_ERROR(w.wait(crashed), DIST_TASK_FAILED, "AICORE_EXCEPTION");
    count = 0;
    CHECK_OK(w.run(increment));
    const DistTaskId endless = w.submit(streamed(w.task(kernel_files("forever"))));
    sleep_ms(200);
    CHECK_OK(dist_worker_cancel(w, endless));
    CHECK_STATUS(w.wait(endless), DIST_CANCELLED);
    CHECK_OK(w.run(increment));
    CHECK_EQ(count, 4);
}

CASE(random_programs_match_the_model) { check_programs(0, 4); }
FULL_CASE(many_programs) { check_programs(100, 60); }
