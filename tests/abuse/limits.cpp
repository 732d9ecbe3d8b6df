// Each limit of the header can be reached. One more is refused, in words that give the limit.
#include "abuse.hpp"

namespace {

void check_refusal(DistStatus status, DistStatus expected, uint64_t limit, Here here = {}) {
    char digits[24];
    std::snprintf(digits, sizeof digits, "%lu", limit);
    check_status(status, expected, "the call past the limit", here.file, here.line);
    check_contains(dist_last_error(), digits, here.file, here.line);
}

void past(uint64_t limit, DistStatus status, Here here = {}) { check_refusal(status, DIST_INVALID_ARGUMENT, limit, here); }

DistStatus try_create(const Config &config) {
    DistWorker *worker;
    DistStatus status = dist_worker_create(&config, &worker);
    dist_worker_destroy(worker);
    return status;
}

struct Descent {
    Handle worker;
    Number deepest;
};

int32_t descend(Call call) {
    Descent *descent = static_cast<Descent *>(call->user);
    if (DistStatus status = descent->worker.try_submit(Task(THREAD, 1))) past(DIST_MAX_NESTING_DEPTH, status);
    else ++descent->deepest;
    return 0;
}

}  // namespace

TYPED_CASE(arguments_and_parameters) {
    Worker w(pool(type, 1), UNSTARTED);
    Task task(type, w.add("spread", [](Call call) {
        const char *last = static_cast<const char *>(call->params) + call->params_bytes - 1;
        for (size_t i = 0; i < call->num_args; i++) *arg(call, i) = *(last - i);
        return 0;
    }));
    w.init();
    static char params[DIST_MAX_PARAMS_BYTES + 1];
    std::memset(params, 7, sizeof params);
    static int staged[DIST_MAX_ARGS];
    int *zero_copy = w.alloc(DIST_MAX_ARGS);
    for (int i = 0; i < DIST_MAX_ARGS; i++) task.args.push_back(out((i % 2 ? staged : zero_copy) + i));
    past(DIST_MAX_PARAMS_BYTES, w.try_submit(task.params(params, sizeof params)));
    task.params(params, DIST_MAX_PARAMS_BYTES);
    for (int i = 0; i < 10; i++) w.submit(task);
    CHECK_OK(w.drain());
    for (int i = 0; i < DIST_MAX_ARGS; i++) CHECK_EQ((i % 2 ? staged : zero_copy)[i], 7);
    task.args.push_back(in(staged));
    past(DIST_MAX_ARGS, w.try_submit(task));
    check_usable(w, type);
}

CASE(after) {
    Worker w;
    DistTaskId event = w.event();
    Task task = nop(THREAD);
    for (int i = 0; i < DIST_MAX_AFTER; i++) task.after(event);
    DistTaskId id = w.submit(task);
    past(DIST_MAX_AFTER, w.try_submit(task.after(event)));
    CHECK_STATUS(w.poll(id), DIST_NOT_READY);
    w.complete(event);
    check_usable(w, THREAD);
}

CASE(rows_and_bytes_of_an_argument) {
    Worker w;
    void *token = reinterpret_cast<void *>(4096);
    auto over = [&](size_t bytes, size_t rows) { return nop(THREAD, {no_copy(tile(token, bytes, rows, 2, DIST_INOUT))}); };
    CHECK_OK(w.run(over(1, DIST_MAX_ROWS)));
    past(DIST_MAX_ROWS, w.try_submit(over(1, DIST_MAX_ROWS + 1)));
    CHECK_OK(w.run(over(DIST_MAX_ARG_BYTES, 1)));
    past(DIST_MAX_ARG_BYTES, w.try_submit(over(DIST_MAX_ARG_BYTES + 1, 1)));
    check_usable(w, THREAD);
}

CASE(retries) {
    Worker w;
    CHECK_STATUS(w.run(failing(THREAD).retries(DIST_MAX_RETRIES)), DIST_TASK_FAILED);
    CHECK_EQ(w.counters().retried, DIST_MAX_RETRIES);
    for (uint32_t count : {uint32_t(DIST_MAX_RETRIES + 1), UINT32_MAX})
        past(DIST_MAX_RETRIES, w.try_submit(nop(THREAD).retries(count)));
}

CASE(window) {
    check_usable(Worker(Config().set(&Config::window, DIST_MAX_WINDOW)), THREAD);
    past(DIST_MAX_WINDOW, try_create(Config().set(&Config::window, DIST_MAX_WINDOW + 1)));
}

CASE(workers) {
    CHECK_OK(try_create(Config(DIST_MAX_WORKERS, DIST_MAX_WORKERS, DIST_MAX_WORKERS)));
    for (uint32_t count : {uint32_t(DIST_MAX_WORKERS + 1), UINT32_MAX})
        for (DistWorkerType kind : {THREAD, SUB, CHIP}) past(DIST_MAX_WORKERS, try_create(pool(kind, count)));
}

FULL_CASE(the_most_workers_run) {
    rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = limit.rlim_max;
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    for (DistWorkerType kind : {THREAD, SUB}) {
        Worker w(pool(kind, DIST_MAX_WORKERS));
        Count *barrier = w.alloc<Count>();
        CHECK_OK(w.run(Task(kind, {}, [barrier](Call) { barrier->meet(DIST_MAX_WORKERS); }).group(DIST_MAX_WORKERS)));
    }
}

CASE(arena_and_staging_bytes) {
    for (auto field : {&Config::arena_bytes, &Config::staging_bytes}) {
        CHECK(is_one_of(try_create(Config().set(field, DIST_MAX_ARENA_BYTES)), {DIST_OK, DIST_OUT_OF_MEMORY}));
        for (size_t bytes : {size_t(DIST_MAX_ARENA_BYTES + 1), SIZE_MAX})
            past(DIST_MAX_ARENA_BYTES, try_create(Config().set(field, bytes)));
    }
}

CASE(scope_depth) {
    Worker w;
    for (int i = 0; i < DIST_MAX_SCOPE_DEPTH; i++) CHECK_OK(dist_worker_scope_begin(w));
    past(DIST_MAX_SCOPE_DEPTH, dist_worker_scope_begin(w));
    for (int i = 0; i < DIST_MAX_SCOPE_DEPTH; i++) CHECK_OK(dist_worker_scope_end(w));
    CHECK_STATUS(dist_worker_scope_end(w), DIST_INVALID_ARGUMENT);
    check_usable(w, THREAD);
}

CASE(nesting_depth) {
    Worker w;
    Descent descent{w, {0}};
    CHECK_OK(w.run(Task(THREAD, w.add("descend", descend, &descent))));
    CHECK_EQ(descent.deepest, DIST_MAX_NESTING_DEPTH);
    check_usable(w, THREAD);
}

FULL_CASE(blocked_tasks) {
    constexpr int EXTRA = 10;
    Worker w(Config().set(&Config::thread_stack_bytes, 256 << 10));
    DistTaskId event = w.event();
    Count *refused = w.alloc<Count>();
    for (int i = 0; i < DIST_MAX_BLOCKED_TASKS + EXTRA; i++)
        w.submit(Task(THREAD, {}, [=, inner = Handle(w)](Call) {
            if (DistStatus status = dist_worker_wait(inner, event, 0)) past(DIST_MAX_BLOCKED_TASKS, status), refused->add();
        }));
    refused->await(EXTRA);
    w.complete(event);
    check_usable(w, THREAD);
    CHECK_EQ(*refused, EXTRA);
}

CASE(callables) {
    Worker w(pool(SUB, 1), UNSTARTED);
    Task task = nop(SUB);
    for (int i = 1; i < DIST_MAX_CALLABLES; i++) task.raw.callable_id = w.add("many", run_closure);
    int32_t id;
    past(DIST_MAX_CALLABLES, dist_worker_register(w, "one more", run_closure, nullptr, &id));
    w.init();
    CHECK_OK(w.run(task));
}

CASE(name_bytes) {
    Worker w;
    char name[DIST_MAX_NAME_BYTES + 2] = {};
    std::memset(name, 'n', DIST_MAX_NAME_BYTES + 1);
    Task task = failing(THREAD);
    past(DIST_MAX_NAME_BYTES, dist_worker_register(w, name, run_closure, nullptr, &task.raw.callable_id));
    task.raw.callable_id = w.add(name + 1, run_closure);
    CHECK_ERROR(w.run(task), DIST_TASK_FAILED, name + 1);
}

TYPED_CASE(message_bytes) {
    static char text[100000];
    std::memset(text, '#', sizeof text - 1);
    Worker w(pool(type, 1));
    CHECK_STATUS(w.run(Task(type, {}, [](Call call) { return dist_call_fail(call, text); })), DIST_TASK_FAILED);
    const char *kept = std::strstr(dist_last_error(), "##");
    CHECK(kept);
    CHECK_EQ(std::strspn(kept, "#"), DIST_MAX_MESSAGE_BYTES);
}

CASE(unreported_failures) {
    Worker w;
    const Task task = failing(THREAD);
    for (int i = 0; i < DIST_MAX_UNREPORTED_FAILURES; i++) w.submit(task);
    EVENTUALLY(w.counters().failed == DIST_MAX_UNREPORTED_FAILURES);
    check_refusal(w.try_submit(task), DIST_TASK_FAILED, DIST_MAX_UNREPORTED_FAILURES);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    check_usable(w, THREAD);
}

CASE(unread_completions) {
    Worker w;
    const Task task = nop(THREAD).notify();
    for (int i = 0; i < DIST_MAX_UNREAD_COMPLETIONS; i++) w.submit(task);
    CHECK_OK(w.drain());
    past(DIST_MAX_UNREAD_COMPLETIONS, w.try_submit(task));
    check_usable(w, THREAD);
    DistCompletion ends[1024];
    size_t total = 0;
    for (size_t count = 1; count; total += count) CHECK_OK(dist_worker_completions(w, ends, 1024, &count));
    CHECK_EQ(total, DIST_MAX_UNREAD_COMPLETIONS);
    CHECK_OK(w.run(task));
}

CASE(trace_events) {
    Worker w;
    past(DIST_MAX_TRACE_EVENTS, dist_worker_trace_start(w, DIST_MAX_TRACE_EVENTS + 1));
    CHECK_OK(dist_worker_trace_start(w, DIST_MAX_TRACE_EVENTS));
    check_usable(w, THREAD);
}

// Nested tasks never wait for the window, so only this limit stops them.
FULL_CASE(live_tasks) {
    if (sysconf(_SC_AVPHYS_PAGES) * getpagesize() < 12l << 30) skip("this many tasks need 12 GiB of free memory");
    Worker w(Config(1));
    w.submit(Task(THREAD, {}, [inner = Handle(w)](Call) {
        const Task task = nop(THREAD);
        DistStatus status;
        int accepted = 0;
        while ((status = inner.try_submit(task)) == DIST_OK) CHECK(++accepted < DIST_MAX_LIVE_TASKS);
        CHECK(is_one_of(status, {DIST_INVALID_ARGUMENT, DIST_OUT_OF_MEMORY}));
        check_refusal(status, status, DIST_MAX_LIVE_TASKS);
        CHECK(accepted > DIST_MAX_LIVE_TASKS - 1000);
    }));
    CHECK_OK(dist_worker_drain(w));
    check_usable(w, THREAD);
}
