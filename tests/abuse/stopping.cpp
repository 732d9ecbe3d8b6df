// What will not end by itself is ended: by a cancel, a timeout, the limit on starts, or destroy.
#include "abuse.hpp"

namespace {

/// Starts a process that starts another, all deaf to SIGTERM. `pids` gets the three ids.
Task family(DistWorkerType type, Number *pids) {
    return Task(type, {}, [pids](Call) {
        handle(SIGTERM, SIG_IGN);
        pids[0] = getpid();
        if (fork() == 0) {
            pids[1] = getpid();
            pids[2] = fork_hanger();
        }
        hang();
    });
}

void await_deaths(const Number *pids) {
    for (int i = 0; i < 3; i++) await_death(pids[i]);
}

struct Starts {
    Number count, broken;
};

int32_t crash_while_broken(Call call) {
    Starts *starts = static_cast<Starts *>(call->user);
    ++starts->count;
    return starts->broken ? raise(SIGKILL) : 0;
}

}  // namespace

CHILD_CASE(cancel_kills_what_the_task_started) {
    Worker w(pool(type, 2));
    Number *pids = w.alloc<Number>(3);
    int neighbour = w.pid(type, 1);
    DistTaskId id = w.submit(family(type, pids).pin(0)), behind = w.submit(nop(type).pin(0));
    EVENTUALLY(pids[2] != 0);
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    await_deaths(pids);
    CHECK_OK(w.wait(behind));
    CHECK_EQ(w.pid(type, 1), neighbour);
}

CHILD_CASE(timeout_kills_what_the_task_started) {
    Worker w(pool(type, 1));
    Number *pids = w.alloc<Number>(3);
    // On a loaded machine the time may run out before the family is complete.
    for (uint64_t ms = 100; pids[2] == 0; ms *= 2) CHECK_STATUS(w.run(family(type, pids).timeout(ms)), DIST_TIMEOUT);
    await_deaths(pids);
    CHECK_OK(w.run(nop(type)));
}

CASE(cancel_kills_a_stopped_child) {
    Worker w(pool(SUB, 1).set(&Config::grace_ms, 5 * PATIENCE_MS));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(endless(SUB, gate));
    gate->await();
    freeze(gate->pid);
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    await_death(gate->pid);
}

CASE(cancel_kills_a_child_that_left_its_process_group) {
    Worker w(pool(SUB, 1));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(Task(SUB, {}, [gate, host = getpgrp()](Call) {
        // It fails for a session leader, which then has not left.
        setpgid(0, host);
        gate->pid = getpid();
        gate->arrived.add();
        hang();
    }));
    gate->await();
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    await_death(gate->pid);
}

CASE(a_crash_at_every_start_fails_init) {
    Starts *starts = shared<Starts>();
    starts->broken = true;
    Worker w(pool(SUB, 2), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", crash_while_broken, starts), -1));
    CHECK_STATUS(dist_worker_init(w), DIST_WORKER_DIED);
    settle();
    CHECK(starts->count <= 2 * 5);
    CHECK(!has_child());
}

CHILD_CASE(a_crash_at_every_start_is_no_fork_loop) {
    Starts *starts = shared<Starts>();
    Worker w(pool(type, 1), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", crash_while_broken, starts), -1));
    w.init();
    starts->broken = true;
    Gate *gate = w.gate();
    w.submit(endless(type, gate));
    gate->await();
    DistTaskId pinned = w.submit(nop(type).pin(0)), anywhere = w.submit(nop(type));
    CHECK_EQ(kill(gate->pid, SIGKILL), 0);
    CHECK_STATUS(w.wait(pinned), DIST_WORKER_DIED);
    CHECK_STATUS(w.wait(anywhere), DIST_WORKER_DIED);

    double began = now_ms();
    for (int i = 0; i < 100; i++) CHECK_STATUS(w.run(nop(type)), DIST_WORKER_DIED);
    int tried = starts->count;
    CHECK(tried >= 1 + 5);
    CHECK(tried <= 1 + 5 * (2 + (now_ms() - began) / 1000));

    starts->broken = false;
    sleep_ms(1100);
    CHECK_EQ(starts->count, tried);
    CHECK_OK(w.run(nop(type)));
    CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
    check_replaces(w, type);
}

CASE(crashes_in_tasks_never_give_a_child_up) {
    Worker w(pool(SUB, 1));
    for (int i = 0; i < 20; i++) w.submit(fatal(SUB));
    CHECK_OK(w.run(nop(SUB)));
    CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
    CHECK_EQ(w.counters().failed, 20);
}

CASE(a_failed_start_hook_gives_its_words) {
    Worker w(pool(CHIP, 2), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", plugin("refuse")), -1));
    CHECK_ERROR(dist_worker_init(w), DIST_WORKER_DIED, "the plugin refuses");
    CHECK(!has_child());
}

CHILD_CASE(init_times_out) {
    Worker w(pool(type, 2).set(&Config::init_timeout_ms, 200), UNSTARTED);
    auto hook = [](Call call) -> int32_t {
        if (call->worker_index == 1) fork_hanger(), hang();
        return 0;
    };
    CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", hook), -1));
    double began = now_ms();
    CHECK_STATUS(dist_worker_init(w), DIST_TIMEOUT);
    CHECK(now_ms() - began >= 200);
    CHECK(!has_child());
    EVENTUALLY(count_descendants() == 0);
}

TYPED_CASE(destroy_lets_work_finish) {
    Number *runs = shared<Number>();
    Worker w(pool(type, 1).set(&Config::grace_ms, PATIENCE_MS));
    for (int i = 0; i < 5; i++) w.submit(Task(type, {}, [runs](Call) { sleep_ms(10), ++*runs; }));
    w.destroy();
    CHECK_EQ(*runs, 5);
}

CHILD_CASE(destroy_kills_a_busy_child_after_the_grace) {
    Number *pids = shared<Number>(3), *runs = shared<Number>();
    Worker w(pool(type, 1).set(&Config::grace_ms, 200));
    w.submit(family(type, pids));
    EVENTUALLY(pids[2] != 0);
    w.submit(counted(type, runs));
    double began = now_ms();
    w.destroy();
    CHECK(now_ms() - began >= 200 && now_ms() - began < PATIENCE_MS);
    CHECK(!is_alive(pids[0]));
    CHECK_EQ(*runs, 0);
}

CASE(destroy_kills_a_stop_hook_that_never_returns) {
    Worker w(pool(SUB, 2).set(&Config::grace_ms, 100), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(w, -1, w.add("hook", [](Call) -> int32_t { hang(); })));
    w.init();
    double began = now_ms();
    w.destroy();
    CHECK(now_ms() - began < PATIENCE_MS);
}

CASE(destroy_kills_what_a_finished_task_left_running) {
    Number *pid = shared<Number>();
    Worker w(pool(SUB, 1));
    CHECK_OK(w.run(Task(SUB, {}, [pid](Call) { *pid = fork_hanger(); })));
    CHECK(is_alive(*pid));
    w.destroy();
    await_death(*pid);
}

CASE(destroy_asks_a_thread_to_stop) {
    Gate *gate = shared<Gate>();
    Worker w(Config().set(&Config::grace_ms, 1000));
    w.submit(Task(THREAD, {}, [gate](Call call) {
        gate->arrived.add();
        EVENTUALLY(dist_call_should_stop(call));
        gate->open();
    }));
    gate->await();
    w.destroy();
    CHECK_EQ(gate->opened, 1);
}

CASE(destroy_leaves_a_deaf_thread_its_arena) {
    check_leaks = false;
    start_log();
    Gate *gate = shared<Gate>();
    Worker w(pool(SUB, 1).set(&Config::grace_ms, 100));
    int *value = w.alloc();
    *value = 41;
    w.submit(Task(THREAD, {inout(value)}, [gate](Call call) {
        gate->pass();
        gate->pid = ++*arg(call);
    }));
    gate->await();
    w.destroy();
    CHECK(logged("task"));
    CHECK(!has_child());
    gate->open();
    EVENTUALLY(gate->pid == 42);
    settle();
}

CASE(destroy_wakes_threads_that_wait) {
    Worker w(pool(SUB, 1).set(&Config::grace_ms, 100));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(endless(SUB, gate));
    gate->await();
    Number ids[2] = {};
    DistWorker *raw = w;
    Thread waiter([&] {
        ids[0] = gettid();
        CHECK_STATUS(dist_worker_wait(raw, id, 0), DIST_CANCELLED);
    });
    Thread drainer([&] {
        ids[1] = gettid();
        CHECK_STATUS(dist_worker_drain(raw), DIST_CANCELLED);
    });
    for (Number &tid : ids) EVENTUALLY(tid != 0 && process_state(tid) == 'S');
    settle();
    w.destroy();
    waiter.join();
    drainer.join();
}
