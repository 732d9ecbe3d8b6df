// The host forks or execs while it has a worker.
#include "abuse.hpp"

namespace {

void check_all_refused(Handle w, DistTaskId id, void *buffer) {
    void *more;
    int32_t number;
    auto counters = sized<DistCounters>();
    CHECK_ERROR(w.try_submit(nop(SUB)), DIST_INVALID_ARGUMENT, "fork");
    for (DistStatus status :
         {w.try_submit(nop(THREAD)), w.wait(id), w.poll(id), dist_worker_drain(w), dist_worker_cancel(w, id),
          dist_worker_cancel_all(w), dist_worker_alloc(w, 1, &more), dist_worker_free(w, buffer), dist_worker_init(w),
          dist_worker_scope_begin(w), dist_worker_capture_begin(w), dist_worker_completion_fd(w, &number),
          dist_worker_register(w, "late", run_closure, nullptr, &number), dist_worker_counters(w, &counters),
          dist_worker_child_pid(w, SUB, 0, &number), dist_worker_submit_event(w, nullptr, &id),
          dist_worker_complete_event(w, id, nullptr), dist_worker_trace_start(w, 0),
          dist_worker_dump(w, [](void *, const char *, size_t) {}, nullptr)})
        CHECK_STATUS(status, DIST_INVALID_ARGUMENT);
}

}  // namespace

CASE(a_copy_is_refused_and_harms_nothing) {
    Worker w(pool(SUB, 2));
    Gate *gate = w.gate();
    int *value = w.alloc();
    *value = 9;
    DistTaskId id = w.submit(gated(SUB, gate));
    gate->await();
    Host([&] {
        check_all_refused(w, id, value);
        w.destroy();
        std::exit(0);
    }).succeeds();
    gate->open();
    CHECK_OK(w.wait(id));
    CHECK_EQ(*value, 9);
    CHECK_EQ(w.counters().respawned, 0);
    check_replaces(w, SUB);
}

CASE(a_child_is_a_copy_too) {
    Worker w(pool(SUB, 1));
    int *value = w.alloc();
    DistTaskId id = w.submit(nop(THREAD));
    CHECK_OK(w.run(Task(SUB, {}, [=, inner = Handle(w)](Call) {
        check_all_refused(inner, id, value);
        dist_worker_destroy(inner);
    })));
    check_usable(w, SUB);
}

CASE(a_copy_can_have_a_worker_of_its_own) {
    Worker w(pool(SUB, 1));
    Host([] { check_replaces(Worker(pool(SUB, 1)), SUB); }).succeeds();
    check_replaces(w, SUB);
}

// Each copy inherits whatever locks the other threads held.
CASE(at_any_moment) {
    CHECK_OK(dist_set_log_sink([](void *, int32_t, const char *) { sleep_us(200); }, nullptr, DIST_LOG_DEBUG));
    Worker w(pool(SUB, 2));
    int *value = w.alloc();
    DistTaskId id = w.submit(nop(THREAD));
    Number done{0};
    Thread busy([&] {
        while (!done) check_replaces(w, SUB);
    });
    for (int i = 0; i < 60; i++)
        Host([&] {
            check_all_refused(w, id, value);
            w.destroy();
            check_usable(Worker(Config(1)), THREAD);
        }).succeeds();
    done = true;
    busy.join();
}

CASE(a_living_copy_does_not_hold_up_destroy) {
    Worker w(pool(SUB, 1).set(&Config::grace_ms, 5 * PATIENCE_MS));
    Host copy([] { hang(); });
    w.destroy();
    CHECK_EQ(count_descendants(), 1);
    CHECK_EQ(kill(copy.pid, SIGKILL), 0);
    CHECK_EQ(copy.end(), -SIGKILL);
}

CASE(a_living_copy_does_not_keep_the_children_of_a_dead_host) {
    for (bool behind_libc : {false, true}) {
        note("%s", behind_libc ? "a fork that runs no handlers" : "an ordinary fork");
        Number *copy = shared<Number>();
        Host host([=] {
            Worker w(pool(SUB, 2));
            Gate *gate = w.gate();
            w.submit(endless(SUB, gate));
            gate->await();
            int pid = behind_libc ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : fork();
            if (pid == 0) hang();
            *copy = pid;
            raise(SIGKILL);
        });
        CHECK_EQ(host.end(), -SIGKILL);
        CHECK(*copy > 0);
        EVENTUALLY(count_descendants() == 1);
        CHECK_EQ(kill(*copy, SIGKILL), 0);
        await_death(*copy);
    }
}

TYPED_CASE(a_task_runs_programs) {
    Worker w(pool(type, 2));
    CHECK_OK(w.run(Task(type, {}, [](Call) {
        CHECK_EQ(WEXITSTATUS(std::system("exit 3")), 3);
        CHECK_EQ(Host([] { _exit(4); }).end(), 4);
    })));
    check_usable(w, type);
}

CASE(a_childs_task_that_returns_twice_counts_once) {
    Worker w(pool(SUB, 1));
    Number *runs = w.alloc<Number>();
    w.submit(Task(SUB, {}, [](Call) { return fork() < 0; }));
    for (int i = 0; i < 50; i++) w.submit(counted(SUB, runs));
    CHECK_OK(w.drain());
    settle();
    CHECK_EQ(*runs, 50);
    CHECK_EQ(w.counters().respawned, 0);
}

CASE(exec_ends_the_children) {
    Host host([] {
        Worker w(pool(SUB, 2));
        Gate *gate = w.gate();
        w.submit(Task(SUB, {}, [gate](Call) { fork_hanger(), gate->arrived.add(), hang(); }));
        gate->await();
        raise(SIGSTOP);
        execlp("sleep", "sleep", "100", nullptr);
    });
    EVENTUALLY(process_state(host.pid) == 'T');
    CHECK(count_descendants() >= 5);
    CHECK_EQ(kill(host.pid, SIGCONT), 0);
    EVENTUALLY(count_descendants() == 1);
    CHECK_EQ(kill(host.pid, SIGKILL), 0);
    CHECK_EQ(host.end(), -SIGKILL);
}
