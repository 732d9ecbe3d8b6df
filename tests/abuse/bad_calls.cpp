// Each bad call gives an error that names the cause, and leaves the worker usable.
#include <string>

#include "abuse.hpp"

#define REFUSED(call, words) CHECK_ERROR(call, DIST_INVALID_ARGUMENT, words)

namespace {

void ignore_text(void *, const char *, size_t) {}

/// A struct as a later header would have it.
template <class T> struct Newer {
    T known;
    uint64_t added[2];
};

DistStatus try_create(const DistWorkerConfig &config) {
    DistWorker *worker = reinterpret_cast<DistWorker *>(8);
    DistStatus status = dist_worker_create(&config, &worker);
    CHECK((status == DIST_OK) == (worker != nullptr));
    dist_worker_destroy(worker);
    return status;
}

/// Submits a task that `change` has spoilt.
template <class Change> DistStatus spoilt(Handle w, Change change) {
    const Task task = nop(SUB);
    DistTask raw = *task.get();
    change(raw);
    DistTaskId id = 1;
    DistStatus status = dist_worker_submit(w, &raw, &id);
    CHECK((status == DIST_OK) == (id != 0));
    return status;
}
#define SPOILT(w, ...) spoilt(w, [&](DistTask &t) { __VA_ARGS__; })

}  // namespace

CASE(a_null_worker) {
    DistWorker *w = nullptr;
    void *buffer;
    int32_t number;
    uint32_t cpu = 0;
    size_t count;
    DistTaskId id;
    DistGraph *graph;
    DistCompletion end;
    auto counters = sized<DistCounters>();
    REFUSED(dist_worker_init(w), "worker");
    for (DistStatus status :
         {dist_worker_register(w, "name", run_closure, nullptr, &number), dist_worker_set_child_hooks(w, -1, -1),
          dist_worker_register_symbol(w, PLUGIN, "report", &number), dist_worker_set_affinity(w, SUB, 0, &cpu, 1),
          dist_worker_alloc(w, 1, &buffer), dist_worker_free(w, &buffer), dist_worker_scope_begin(w),
          dist_worker_scope_end(w), dist_worker_submit(w, nop(SUB).get(), &id), dist_worker_wait(w, 1, 0),
          dist_worker_submit_event(w, nullptr, &id), dist_worker_complete_event(w, 1, nullptr), dist_worker_poll(w, 1),
          dist_worker_drain(w), dist_worker_drain_for(w, 1), dist_worker_drain_until(w, &id, 1),
          dist_worker_cancel(w, 1), dist_worker_cancel_all(w),
          dist_worker_completion_fd(w, &number), dist_worker_completions(w, &end, 1, &count),
          dist_worker_capture_begin(w), dist_worker_capture_end(w, &graph), dist_worker_counters(w, &counters),
          dist_worker_child_pid(w, SUB, 0, &number), dist_worker_dump(w, ignore_text, nullptr),
          dist_worker_trace_start(w, 0), dist_worker_trace_stop(w), dist_worker_trace_write(w, 0, "/dev/null"),
          dist_graph_launch(nullptr, nullptr, nullptr, 0, &id)})
        CHECK_STATUS(status, DIST_INVALID_ARGUMENT);
    dist_worker_destroy(nullptr);
    dist_graph_destroy(nullptr);
    CHECK_EQ(dist_call_fail(nullptr, nullptr), 1);
    CHECK(!dist_call_should_stop(nullptr));
}

CASE(null_pointers) {
    Worker w(pool(SUB, 1), UNSTARTED);
    int32_t number;
    size_t count;
    REFUSED(dist_worker_create(nullptr, nullptr), "out");
    REFUSED(dist_worker_register(w, nullptr, run_closure, nullptr, &number), "name");
    REFUSED(dist_worker_register(w, "name", nullptr, nullptr, &number), "function");
    REFUSED(dist_worker_register(w, "name", run_closure, nullptr, nullptr), "callable_id");
    REFUSED(dist_worker_register_symbol(w, nullptr, "report", &number), "library");
    REFUSED(dist_worker_register_symbol(w, PLUGIN, nullptr, &number), "symbol");
    REFUSED(dist_worker_set_affinity(w, SUB, 0, nullptr, 1), "cpus");
    w.init();
    REFUSED(dist_worker_alloc(w, 1, nullptr), "out");
    REFUSED(dist_worker_submit(w, nullptr, nullptr), "task");
    REFUSED(SPOILT(w, t.args = nullptr, t.num_args = 1), "args");
    REFUSED(SPOILT(w, t.params = nullptr), "params");
    REFUSED(SPOILT(w, t.after = nullptr, t.num_after = 1), "after");
    for (DistAccess access : {DIST_IN, DIST_INOUT})
        REFUSED(w.try_submit(nop(SUB, {tile(nullptr, 8, 0, 0, access)})), "argument 0");
    REFUSED(dist_worker_submit_event(w, nullptr, nullptr), "out");
    REFUSED(dist_worker_completion_fd(w, nullptr), "fd");
    REFUSED(dist_worker_completions(w, nullptr, 1, &count), "out");
    REFUSED(dist_worker_completions(w, nullptr, 0, nullptr), "count");
    REFUSED(dist_worker_counters(w, nullptr), "counters");
    REFUSED(dist_worker_child_pid(w, SUB, 0, nullptr), "pid");
    REFUSED(dist_worker_dump(w, nullptr, nullptr), "sink");
    REFUSED(dist_worker_trace_write(w, 0, nullptr), "path");
    CHECK_OK(dist_worker_free(w, nullptr));
    check_usable(w, SUB);
}

CASE(the_wrong_order) {
    Worker w(pool(SUB, 1), UNSTARTED);
    DistGraph *graph;
    DistTaskId id;
    uint32_t cpu = 0;
    REFUSED(w.try_submit(nop(THREAD)), "init");
    REFUSED(dist_worker_submit_event(w, nullptr, &id), "init");
    CHECK_STATUS(w.wait(1), DIST_INVALID_ARGUMENT);
    CHECK(is_one_of(dist_worker_drain(w), {DIST_OK, DIST_INVALID_ARGUMENT}));
    w.init();
    CHECK_STATUS(dist_worker_init(w), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(dist_worker_set_child_hooks(w, 0, 0), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(dist_worker_set_affinity(w, SUB, 0, &cpu, 1), DIST_INVALID_ARGUMENT);
    DistTaskFn unknown_to_children = [](const DistCall *) { return 0; };
    REFUSED(SPOILT(w, t.callable_id = w.add("latecomer", unknown_to_children)), "latecomer");
    REFUSED(dist_worker_scope_end(w), "scope");
    REFUSED(dist_worker_capture_end(w, &graph), "captur");
    REFUSED(dist_worker_trace_write(w, 0, "/dev/null"), "trace");

    CHECK_OK(dist_worker_scope_begin(w));
    Thread([&] { REFUSED(dist_worker_scope_end(w), "scope"); }).join();
    CHECK_OK(dist_worker_scope_end(w));
    w.complete(id = w.event());
    REFUSED(dist_worker_complete_event(w, id, nullptr), "event");
    REFUSED(dist_worker_complete_event(w, w.submit(nop(SUB)), nullptr), "event");
    check_usable(w, SUB);
}

CASE(a_graph_that_outlives_its_worker) {
    Worker w(pool(SUB, 1));
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(nop(SUB, {fresh(64)}));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    w.destroy();
    CHECK_STATUS(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr), DIST_INVALID_ARGUMENT);
    dist_graph_destroy(graph);
}

CASE(a_closed_worker_cancels_tasks_and_launches) {
    Worker w(pool(SUB, 1));
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(nop(SUB));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    CHECK_OK(dist_worker_close(w));
    CHECK_STATUS(w.try_submit(nop(SUB)), DIST_CANCELLED);
    CHECK_STATUS(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr), DIST_CANCELLED);
    dist_graph_destroy(graph);
}

CASE(options_that_do_not_apply_to_a_node) {
    for (int32_t level : {3, 4}) {
        Worker w(Config(2).set(&Config::level, level));
        DistGraph *graph;
        CHECK_OK(dist_worker_capture_begin(w));
        CHECK_OK(dist_worker_capture_end(w, &graph));
        int x = 0;
        DistTaskId id;
        auto sum = sized<DistCollective>();
        sum.count = 1;
        const DistRankBuffers rank{&x, &x};
        Task leaving;
        leaving.raw.flags = DIST_TASK_LEAVE_DATA;
        const std::pair<Task, std::string> misfits[] = {
            {Task().pin(0), "DIST_TASK_PINNED"}, {Task().split(), "DIST_TASK_SPLIT_ARGS"}, {Task().on(0), "DIST_TASK_ON_HOST"},
            {leaving, "DIST_TASK_LEAVE_DATA"},   {Task().group(2), "`group_size`"},        {Task().retries(1), "`max_retries`"},
            {Task().params(x), "`params`"}};
        for (const auto &[task, name] : misfits) {
            REFUSED(dist_worker_submit_event(w, task.get(), &id), (name + " does not apply to an event").c_str());
            REFUSED(dist_graph_launch(graph, task.get(), nullptr, 0, &id), (name + " does not apply to a launch").c_str());
            REFUSED(dist_worker_submit_collective(w, &sum, &rank, 1, task.get(), &id), (name + " does not apply to a collective").c_str());
        }
        REFUSED(dist_worker_submit_event(w, Task().priority(1).get(), &id), "`priority`");
        REFUSED(dist_graph_launch(graph, Task(THREAD, 0, {in(&x)}).get(), nullptr, 0, &id), "`args`");
        CHECK_EQ(w.counters().submitted, 0);
        dist_graph_destroy(graph);
    }
}

CASE(a_worker_takes_one_whole_courier) {
    Worker w(pool(SUB, 1), UNSTARTED);
    auto courier = sized<DistCourier>();
    REFUSED(dist_worker_set_courier(w, nullptr), "`courier` is NULL");
    REFUSED(dist_worker_set_courier(w, &courier), "`pack` is NULL");
    courier.pack = [](void *, const void *, size_t, DistBytesFn, void *) {};
    REFUSED(dist_worker_set_courier(w, &courier), "`unpack` is NULL");
    courier.unpack = [](void *, const void *, size_t) {};
    courier.reserved = 1;
    REFUSED(dist_worker_set_courier(w, &courier), "`reserved`");
    courier.reserved = 0, courier.callable_id = 77;
    REFUSED(dist_worker_set_courier(w, &courier), "77");
    courier.callable_id = 0;
    CHECK_OK(dist_worker_set_courier(w, &courier));
    REFUSED(dist_worker_set_courier(w, &courier), "has a courier already");
    w.init();
    check_usable(w, SUB);
}

CASE(structs_from_an_older_header) {
    // The fields that the older header lacks hold rubbish.
    DistWorkerConfig config;
    std::memset(&config, 0xff, sizeof config);
    const Config wanted = pool(SUB, 1).set(&Config::size, offsetof(DistWorkerConfig, flags));
    std::memcpy(&config, &wanted, wanted.size);
    Worker w(config);
    CHECK_OK(SPOILT(w, t.size = offsetof(DistTask, group_size), std::memset(&t.group_size, 0xff, sizeof t - t.size)));

    DistCounters counters;
    std::memset(&counters, 0xff, sizeof counters);
    counters.size = offsetof(DistCounters, running);
    CHECK_OK(dist_worker_counters(w, &counters));
    CHECK(counters.submitted == 1 && counters.running == UINT64_MAX);
    check_usable(w, SUB);
}

CASE(structs_from_a_newer_header) {
    Newer<DistWorkerConfig> config = {pool(SUB, 1), {0, 1}};
    config.known.size = sizeof config;
    REFUSED(try_create(config.known), "newer");
    config.added[1] = 0;
    Worker w(config.known);

    const Task original = nop(SUB);
    Newer<DistTask> task = {*original.get(), {0, 1}};
    task.known.size = sizeof task;
    REFUSED(dist_worker_submit(w, &task.known, nullptr), "newer");
    task.added[1] = 0;
    CHECK_OK(dist_worker_submit(w, &task.known, nullptr));

    Newer<DistCounters> counters = {{}, {1, 1}};
    counters.known.size = sizeof counters;
    CHECK_OK(dist_worker_counters(w, &counters.known));
    CHECK(counters.known.submitted == 1 && counters.added[0] == 0 && counters.added[1] == 0);
    check_usable(w, SUB);
}

CASE(structs_of_no_sensible_size) {
    Worker w(pool(SUB, 1));
    for (size_t size : {size_t(0), size_t(3), sizeof(DistTask) - 1, size_t(1) << 40, SIZE_MAX}) {
        REFUSED(try_create(Config().set(&Config::size, size)), "size");
        REFUSED(SPOILT(w, t.size = size), "size");
        DistCounters counters = {};
        counters.size = size;
        REFUSED(dist_worker_counters(w, &counters), "size");
    }
    check_usable(w, SUB);
}

CASE(configurations_that_make_no_sense) {
    const int32_t twice[] = {3, 3}, negative[] = {-2};
    REFUSED(try_create(Config().set(&Config::level, -1)), "level");
    REFUSED(try_create(Config().set(&Config::level, 99)), "level");
    REFUSED(try_create(Config().set(&Config::flags, 1 << 30)), "flags");
    REFUSED(try_create(Config(2, 0, 2).set(&Config::device_ids, &twice[0])), "device");
    REFUSED(try_create(Config(2, 0, 1).set(&Config::device_ids, &negative[0])), "device");
    REFUSED(try_create(Config(2, 0, 2).set(&Config::level, 2)), "level 2");
    CHECK_ERROR(try_create(Config().set(&Config::platform, &*"abacus")), DIST_INVALID_ARGUMENT, "abacus");
}

CASE(values_that_make_no_sense) {
    Worker w(pool(SUB, 2), UNSTARTED);
    uint32_t cpu = 0;
    int32_t pid, value;
    REFUSED(dist_worker_set_child_hooks(w, 77, -1), "77");
    CHECK_STATUS(dist_worker_set_affinity(w, SUB, 2, &cpu, 1), DIST_INVALID_ARGUMENT);
    w.init();
    REFUSED(SPOILT(w, t.worker_type = 77), "77");
    REFUSED(SPOILT(w, t.worker_type = CHIP), "chip");
    REFUSED(SPOILT(w, t.callable_id = 77), "77");
    REFUSED(SPOILT(w, t.callable_id = -77), "-77");
    REFUSED(SPOILT(w, t.flags = 1 << 30), "flags");
    REFUSED(SPOILT(w, t.worker_index = 1), "DIST_TASK_PINNED");
    REFUSED(w.try_submit(nop(SUB).group(3)), "3");
    REFUSED(w.try_submit(nop(SUB).pin(77)), "77");
    for (const Task &task : {nop(SUB).pin(1).group(2), nop(SUB).pin(UINT32_MAX).group(2), nop(THREAD).group(UINT32_MAX),
                             nop(SUB, {in(&value)}).group(2).split(), nop(SUB, {inout(&value)}).retries(1)})
        CHECK_STATUS(w.try_submit(task), DIST_INVALID_ARGUMENT);
    DistArg odd = in(&value);
    odd.access = 77;
    REFUSED(w.try_submit(nop(SUB, {in(&value), odd})), "argument 1");
    odd = in(&value);
    odd.flags = 1 << 30;
    REFUSED(w.try_submit(nop(SUB, {odd})), "flag");
    REFUSED(w.try_submit(nop(SUB, {tile(&value, 2, 2, 1, DIST_IN)})), "stride");
    CHECK_STATUS(dist_worker_child_pid(w, SUB, 2, &pid), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(dist_worker_child_pid(w, THREAD, 0, &pid), DIST_INVALID_ARGUMENT);
    REFUSED(dist_set_log_sink([](void *, int32_t, const char *) {}, nullptr, 77), "level");
    CHECK_EQ(w.counters().submitted, 0);
    check_usable(w, SUB);
}

TYPED_CASE(sizes_that_overflow) {
    Worker w(pool(type, 1));
    char *buffer = w.alloc<char>(64);
    const size_t huge = size_t(1) << 63;
    for (DistArg arg : {tile(buffer, SIZE_MAX, 0, 0, DIST_IN), tile(buffer, huge, 2, huge, DIST_IN),
                        tile(buffer, 1, 3, huge, DIST_IN), tile(buffer, 1, 1 << 30, size_t(1) << 40, DIST_IN),
                        tile(reinterpret_cast<void *>(SIZE_MAX - 3), 8, 0, 0, DIST_IN)})
        for (DistArg form : {arg, no_copy(arg)}) REFUSED(w.try_submit(nop(type, {form})), "argument 0");

    uint64_t in_use = w.counters().arena_in_use;
    for (size_t bytes : {SIZE_MAX, SIZE_MAX - 63, huge, size_t(1) << 40}) {
        void *more = buffer;
        CHECK(is_one_of(dist_worker_alloc(w, bytes, &more), {DIST_OUT_OF_MEMORY, DIST_INVALID_ARGUMENT}) && !more);
        // The buffer that did fit is given back, and its argument still asks for one.
        const Task task = nop(type, {fresh(64), fresh(bytes)});
        CHECK(is_one_of(w.try_submit(task), {DIST_OUT_OF_MEMORY, DIST_INVALID_ARGUMENT}) && !task.args[0].ptr);
    }
    CHECK_EQ(w.counters().arena_in_use, in_use);
    if (type != THREAD) CHECK_ERROR(w.try_submit(nop(type, {in(&in_use, 1 << 27)})), DIST_OUT_OF_MEMORY, "staging");
    check_usable(w, type);
}

TYPED_CASE(times_that_overflow) {
    Config config = pool(type, 1);
    config.grace_ms = config.init_timeout_ms = config.stall_ms = config.max_tasks_per_child = UINT64_MAX;
    Worker w(config);
    DistTaskId id = w.submit(Task(type, {}, [](Call) { sleep_ms(20); }).timeout(UINT64_MAX));
    CHECK_OK(dist_worker_wait(w, id, UINT64_MAX));
    id = w.event(Task().timeout(UINT64_MAX));
    settle();
    w.complete(id);
    CHECK_OK(dist_worker_drain_for(w, UINT64_MAX));
}

CASE(frees_of_what_is_not_a_live_buffer) {
    Worker w(pool(SUB, 1)), other;
    Gate *gate = w.gate();
    int *idle = w.alloc(64), *busy = w.alloc(64), local;
    for (int *wrong : {idle + 1, idle + 16, &local, other.alloc()})
        CHECK_STATUS(dist_worker_free(w, wrong), DIST_INVALID_ARGUMENT);
    w.submit(gated(SUB, gate, {inout(busy)}));
    for (int *buffer : {idle, busy}) {
        CHECK_OK(dist_worker_free(w, buffer));
        CHECK_STATUS(dist_worker_free(w, buffer), DIST_INVALID_ARGUMENT);
    }

    const Task scoped = nop(THREAD, {fresh(64)});
    CHECK_OK(dist_worker_scope_begin(w));
    w.submit(scoped);
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_STATUS(dist_worker_free(w, scoped.args[0].ptr), DIST_INVALID_ARGUMENT);
    gate->open();
    check_usable(w, SUB);
}

CASE(ids_never_issued) {
    Worker w(pool(SUB, 1));
    DistTaskId real = w.submit(nop(SUB));
    for (bool drained : {false, true}) {
        if (drained) CHECK_OK(w.drain());
        for (DistTaskId id : {DistTaskId(0), real + 1, real + (1ul << 32), real + (1ul << 50), UINT64_MAX}) {
            note("id %#lx beside %#lx", id, real);
            for (DistStatus status : {dist_worker_wait(w, id, 0), w.poll(id), dist_worker_cancel(w, id),
                                      dist_worker_complete_event(w, id, nullptr), w.try_submit(nop(SUB).after(id))})
                CHECK_STATUS(status, DIST_INVALID_ARGUMENT);
        }
    }
    CHECK_OK(w.wait(real));
    check_usable(w, SUB);
}

CASE(waits_that_could_never_end) {
    Worker w(pool(SUB, 1));
    Gate *gate = w.gate();
    DistTaskId *ids = w.alloc<DistTaskId>(2);
    ids[0] = w.submit(Task(THREAD, {}, [=, inner = Handle(w)](Call) {
        gate->pass();
        REFUSED(dist_worker_drain(inner), "task");
        REFUSED(dist_worker_drain_for(inner, 1), "task");
        for (int i : {0, 1}) CHECK_STATUS(dist_worker_wait(inner, ids[i], 0), DIST_INVALID_ARGUMENT);
        REFUSED(dist_worker_capture_begin(inner), "task");
    }));
    ids[1] = w.submit(nop(SUB).after(ids[0]));
    gate->open();
    check_usable(w, SUB);
}

CASE(destroy_inside_a_task_is_logged_and_ignored) {
    Worker w(pool(SUB, 1));
    for (bool on_the_caller : {false, true}) {
        start_log();
        w.submit(Task(THREAD, {}, [inner = Handle(w)](Call) { dist_worker_destroy(inner); }));
        CHECK_OK(on_the_caller ? dist_worker_drain(w) : w.drain());
        CHECK(logged("destroy"));
    }
    check_usable(w, SUB);
}

TYPED_CASE(waits_and_destroy_inside_a_callback) {
    start_log();
    Worker w(pool(type, 1));
    static DistTaskId event = w.event();
    auto callback = [](void *user, DistTaskId, DistStatus, const char *) {
        DistWorker *inner = static_cast<DistWorker *>(user);
        REFUSED(dist_worker_drain(inner), "callback");
        REFUSED(dist_worker_wait(inner, event, 0), "callback");
        dist_worker_destroy(inner);
    };
    CHECK_OK(w.run(nop(type).on_complete(callback, w.raw)));
    CHECK(logged("destroy"));
    w.complete(event);
    check_usable(w, type);
}
