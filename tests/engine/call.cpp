// What a task is given, and where it runs.
#include "common.hpp"

TYPED_CASE(fields_describe_the_task) {
    Worker w(pool(type, 1), UNSTARTED);
    struct Seen {
        DistCall call;
        DistArg args[2];
        int pid;
    } *seen = w.alloc<Seen>();
    int32_t id = w.add("look", [](Call call) {
        *static_cast<Seen *>(call->user) = {*call, {call->args[0], call->args[1]}, getpid()};
        return 0;
    }, seen);
    CHECK_EQ(id, 1);
    w.init();
    char *matrix = w.alloc<char>(256);
    CHECK_OK(w.run(Task(type, id, {in(matrix, 3), tile(matrix + 8, 4, 5, 32, DIST_INOUT)})));

    CHECK_EQ(seen->call.size, sizeof(DistCall));
    CHECK_EQ(seen->call.num_args, 2);
    CHECK(seen->call.params == nullptr && seen->call.params_bytes == 0);
    CHECK(seen->call.rank == 0 && seen->call.group_size == 1 && seen->call.worker_index == 0);
    CHECK_EQ(seen->call.worker_type, type);
    CHECK_EQ(seen->call.device_id, type == CHIP ? 0 : -1);
    CHECK_EQ(seen->pid, type == THREAD ? getpid() : w.pid(type));
    CHECK(seen->args[0].ptr == matrix && seen->args[0].bytes == 3 && seen->args[0].access == DIST_IN);
    CHECK(seen->args[1].ptr == matrix + 8 && seen->args[1].bytes == 4 && seen->args[1].access == DIST_INOUT);
    CHECK(seen->args[1].rows == 5 && seen->args[1].stride == 32);
}

TYPED_CASE(parameters_of_any_size_are_copied_and_aligned) {
    Worker w(pool(type, 1), UNSTARTED);
    int32_t id = w.add("check_params", [](Call call) {
        CHECK_EQ(uintptr_t(call->params) % 16, 0);
        for (size_t i = 0; i < call->params_bytes; i++)
            CHECK_EQ(static_cast<const uint8_t *>(call->params)[i], uint8_t(i * 7 + call->params_bytes));
        *arg(call) += int(call->params_bytes);
        return 0;
    });
    w.init();
    int *total = w.alloc(), expected = 0;
    DistTaskId start = w.event(Task(CHIP, 0, {inout(total)}));
    std::vector<uint8_t> params(DIST_MAX_PARAMS_BYTES);
    for (int round = 0; round < 8; round++)
        for (size_t bytes : {1, 15, 16, 17, 63, 64, 65, 255, 1000, 4097, DIST_MAX_PARAMS_BYTES}) {
            for (size_t i = 0; i < bytes; i++) params[i] = uint8_t(i * 7 + bytes);
            w.submit(Task(type, id, {inout(total)}).params(params.data(), bytes));
            expected += int(bytes);
        }
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(*total, expected);
}

TYPED_CASE(the_most_arguments) {
    Worker w(pool(type, 1));
    std::vector<int> heap(2 * DIST_MAX_ARGS);
    int *arena = w.alloc(2 * DIST_MAX_ARGS);
    Task task(type, {}, [](Call call) {
        for (size_t i = 0; i < call->num_args; i++) *arg(call, i) += int(i);
    });
    auto place = [&](int i) { return (i % 2 ? arena : heap.data()) + 2 * i; };
    for (int i = 0; i < DIST_MAX_ARGS; i++) task.args.push_back(inout(place(i)));
    for (int round = 0; round < 10; round++) w.submit(task);
    CHECK_OK(w.drain());
    for (int i = 0; i < DIST_MAX_ARGS; i++) CHECK_EQ(*place(i), 10 * i);
}

TYPED_CASE(a_pinned_task_waits_for_its_own_worker) {
    Worker w(pool(type, 3));
    int *where = w.alloc(3);
    Gate *gate = w.gate();
    w.submit(gated(type, gate).pin(1));
    gate->await();
    DistTaskId last[3];
    for (uint32_t i = 0; i < 30; i++)
        last[i % 3] = w.submit(Task(type, {inout(where + i % 3)}, [=](Call call) {
            CHECK_EQ(call->worker_index, i % 3);
            CHECK(*arg(call) == 0 || *arg(call) == thread_id());
            *arg(call) = thread_id();
        }).pin(i % 3));
    CHECK_OK(w.wait(last[0]));
    CHECK_OK(w.wait(last[2]));
    settle();
    CHECK_EQ(where[1], 0);
    gate->open();
    CHECK_OK(dist_worker_drain(w));
    CHECK(where[0] != where[1] && where[1] != where[2] && where[0] != where[2]);
}

CASE(each_chip_has_its_device) {
    const int32_t devices[] = {7, 3, 11};
    Worker w(Config(1, 0, 3).set(&Config::device_ids, devices).set(&Config::platform, "cpu"));
    int *seen = w.alloc(3);
    for (uint32_t i = 0; i < 3; i++) w.submit(Task(CHIP, {out(seen + i)}, [](Call call) { *arg(call) = call->device_id; }).pin(i));
    CHECK_OK(w.drain());
    for (int i = 0; i < 3; i++) CHECK_EQ(seen[i], devices[i]);
}

CASE(level_2_runs_chip_tasks_on_one_thread_of_this_process) {
    const int32_t device = 5;
    Worker w(Config(3, 0, 1).set(&Config::level, 2).set(&Config::device_ids, &device));
    std::atomic<int> thread{0}, *first = &thread;
    int host = getpid();
    for (int i = 0; i < 100; i++)
        w.submit(Task(CHIP, {}, [=](Call call) {
            CHECK(getpid() == host && call->device_id == 5 && call->worker_type == CHIP);
            int before = first->exchange(thread_id());
            CHECK(before == 0 || before == thread_id());
        }));
    CHECK_OK(dist_worker_drain(w));
    CHECK(thread != 0 && thread != thread_id());
    CHECK_EQ(count_descendants(), 0);
}

CASE(a_null_configuration_gives_a_working_default) {
    Handle w;
    CHECK_OK(dist_worker_create(nullptr, &w.raw));
    CHECK_EQ(w.add("closure", run_closure), 0);
    w.init();
    int x = 0;
    CHECK_OK(w.run(store(THREAD, &x, 3)));
    CHECK_EQ(x, 3);
    dist_worker_destroy(w);
}

CASE(the_library_has_the_version_of_its_header) {
    CHECK_EQ(dist_version(), DIST_VERSION);
    CHECK(DIST_MAKE_VERSION(1, 0, 0) > DIST_MAKE_VERSION(0, 999, 999));
}

CASE(every_status_has_its_name) {
#define CHECK_NAME(status) CHECK(std::strcmp(dist_status_name(status), #status) == 0)
    CHECK_NAME(DIST_OK), CHECK_NAME(DIST_INVALID_ARGUMENT), CHECK_NAME(DIST_OUT_OF_MEMORY), CHECK_NAME(DIST_TASK_FAILED);
    CHECK_NAME(DIST_WORKER_DIED), CHECK_NAME(DIST_TIMEOUT), CHECK_NAME(DIST_CANCELLED), CHECK_NAME(DIST_NOT_READY);
    CHECK_NAME(DIST_SYSTEM_ERROR), CHECK_NAME(DIST_UNSUPPORTED), CHECK_NAME(DIST_INTERNAL_ERROR);
    CHECK_NAME(DIST_DEVICE_ERROR);
    CHECK(dist_status_name(-1) && dist_status_name(1000));
}
