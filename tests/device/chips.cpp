// A kernel launch as a task of a worker's graph.
#include "layer.hpp"

namespace {

DistArg use(void *address, size_t bytes, DistAccess access) { return {address, bytes, access, 0, 0, 0, {}, nullptr}; }
DistArg scalar(uintptr_t number) { return {reinterpret_cast<void *>(number), 0, DIST_IN, 0, 0, DIST_ARG_NO_COPY, {}, nullptr}; }

struct Chips {
    DistWorker *worker;
    DistTask task = blank<DistTask>();
    DistKernelTask kernel = blank<DistKernelTask>();

    explicit Chips(uint32_t flags = 0, int32_t level = 3, DistTaskFn other = nullptr) {
        const int32_t ids[] = {3, 6};
        auto config = blank<DistWorkerConfig>();
        config.level = level, config.flags = flags, config.device_ids = ids, config.num_devices = level == 2 ? 1 : 2;
        CHECK_OK(dist_worker_create(&config, &worker));
        int32_t id;
        CHECK_OK(dist_worker_register(worker, "kernel", dist_kernel_task_run, nullptr, &task.callable_id));
        if (other) CHECK_OK(dist_worker_register(worker, "other", other, nullptr, &id));
        CHECK_OK(dist_worker_init(worker));
        kernel.runtime = "cpu";
    }
    ~Chips() { dist_worker_destroy(worker); }

    DistTaskId submit(const std::string &path, std::initializer_list<DistArg> args = {}) {
        char params[1024];
        kernel.path = path.c_str();
        CHECK_OK(dist_kernel_task_pack(&kernel, params, sizeof params, &task.params_bytes));
        task.params = params, task.args = const_cast<DistArg *>(args.begin()), task.num_args = args.size();
        DistTaskId id;
        CHECK_OK(dist_worker_submit(worker, &task, &id));
        return id;
    }

    DistStatus wait(DistTaskId id) const { return dist_worker_wait(worker, id, PATIENCE_MS); }
    DistStatus drain() const { return dist_worker_drain_for(worker, PATIENCE_MS); }
};

void check_graph(Chips &&chips) {
    const std::string binary = kernel_files("binary", TWO_KEYS + std::string(", \"workspace\": {\"size\": [100]}"));
    float a[4] = {1, 2, 3, 4}, sum[4], product[4], matrix[2][3] = {{0, 0, -1}, {0, 0, -1}};
    const uint32_t count = 4;
    DistArg corner = use(matrix, 8, DIST_OUT);
    corner.rows = 2, corner.stride = 12;
    chips.kernel.tiling = &count, chips.kernel.tiling_bytes = 4;
    const auto submit = [&](uint64_t key, float *x, float *y, DistArg out) {
        chips.kernel.tiling_key = key;
        chips.submit(binary, {use(x, 16, DIST_IN), use(y, 16, DIST_IN), out});
    };
    submit(1, a, a, use(sum, 16, DIST_OUT));
    submit(2, a, a, use(product, 16, DIST_OUT));
    submit(1, sum, product, corner);
    CHECK_OK(chips.drain());
    CHECK(matrix[0][0] == 3 && matrix[0][1] == 8 && matrix[0][2] == -1 && matrix[1][0] == 15 && matrix[1][1] == 24);
}

}  // namespace

CASE(forked_chips_run_a_graph_of_kernels) {
    const Device in_the_host;
    check_graph(Chips());
}

CASE(spawned_chips_run_a_graph_of_kernels) { check_graph(Chips(DIST_CONFIG_SPAWN)); }
CASE(a_level_2_worker_runs_a_graph_of_kernels) { check_graph(Chips(0, 2)); }

CASE(a_kernels_failure_is_its_tasks) {
    for (int32_t level : {3, 2}) {
        Chips chips(0, level);
        char out[40] = {};
        const std::string fill = kernel_files("fill");
        const DistTaskId crashed = chips.submit(kernel_files("crash"), {use(out, 40, DIST_OUT)});
        CHECK_STATUS(chips.wait(chips.submit(fill, {use(out, 40, DIST_INOUT), scalar(1)})), DIST_CANCELLED);
        CHECK_ERROR(chips.wait(crashed), DIST_TASK_FAILED, "ACL_ERROR_RT_AICORE_EXCEPTION");
        CHECK_ERROR(chips.wait(chips.submit(fill, {use(out, 40, DIST_OUT), scalar(70)})), DIST_TASK_FAILED, "\"argument 0\" of 40 bytes");
        CHECK_CONTAINS(dist_last_error(), "overrun by 30 bytes");
        CHECK_EQ(out[0], 0);
        CHECK_ERROR(chips.wait(chips.submit(scratch("absent"))), DIST_TASK_FAILED, "absent.json");
        chips.task.timeout_ms = 200;
        CHECK_STATUS(chips.wait(chips.submit(kernel_files("forever"))), DIST_TIMEOUT);
        chips.task.timeout_ms = 0;
        CHECK_OK(chips.wait(chips.submit(fill, {use(out, 40, DIST_OUT), scalar(40)})));
        CHECK_EQ(out[39], 0x55);
        chips.task.worker_type = DIST_WORKER_THREAD;
        CHECK_ERROR(chips.wait(chips.submit(fill)), DIST_TASK_FAILED, "chip task");
    }
    // Each chip that was killed had a CPU device of its own. This process has one more.
    EVENTUALLY(count_descendants() == 9);
}

CASE(memory_stays_on_a_chips_device_between_tasks) {
    // With a null address it allocates, and otherwise it reads.
    const DistTaskFn keeper = [](const DistCall *call) {
        static const Device device("cpu", nullptr, 0, call->device_id);
        auto *word = static_cast<uint64_t *>(call->args[0].ptr);
        *word = *word ? device.get<uint64_t>(reinterpret_cast<void *>(*word)) : at(device.upload({uint64_t(40)})).value;
        return 0;
    };
    const std::string increment = kernel_files("increment"), crash = kernel_files("crash");
    Chips chips(0, 3, keeper);
    chips.task.flags = DIST_TASK_PINNED, chips.task.worker_index = 1;
    uint64_t word = 0;
    const auto keep = [&] {
        DistArg arg = use(&word, 8, DIST_INOUT);
        DistTask task = chips.task;
        task.callable_id = 1, task.args = &arg, task.num_args = 1, task.params_bytes = 0;
        CHECK_OK(dist_worker_submit(chips.worker, &task, nullptr));
        CHECK_OK(chips.drain());
    };
    keep();
    DistArg resident = use(reinterpret_cast<void *>(word), 8, DIST_INOUT);
    resident.flags = DIST_ARG_NO_COPY;
    chips.submit(increment, {resident}), chips.submit(crash), chips.submit(increment, {resident});
    CHECK_STATUS(chips.drain(), DIST_TASK_FAILED);
    keep();
    CHECK_EQ(word, 44);
}

CASE(parameters_are_checked) {
    auto kernel = blank<DistKernelTask>();
    char params[16];
    size_t bytes;
    CHECK_ERROR(dist_kernel_task_pack(&kernel, params, 16, &bytes), DIST_INVALID_ARGUMENT, "`path` is NULL");
    kernel.path = "/k";
    CHECK_ERROR(dist_kernel_task_pack(&kernel, params, 16, &bytes), DIST_INVALID_ARGUMENT, "`capacity` is 16");
    Chips chips;
    CHECK_OK(dist_worker_submit(chips.worker, &chips.task, nullptr));
    CHECK_ERROR(chips.drain(), DIST_TASK_FAILED, "dist_kernel_task_pack");
}
