// Cancelling a task in each state of its life.
#include "common.hpp"

TYPED_CASE(a_waiting_task_never_starts_and_takes_its_dependants) {
    Worker w(pool(type, 2));
    int *x = w.alloc(2);
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    DistTaskId first = w.submit(gated(type, gate, {out(x)}));
    DistTaskId id = w.submit(counting(type, runs, {in(x), out(x + 1)}));
    DistTaskId dependant = w.submit(counting(type, runs, {in(x + 1)})), sibling = w.submit(nop(type, {in(x)}));
    gate->await();
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_OK(dist_worker_cancel(w, id));
    gate->open();
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK_STATUS(w.wait(dependant), DIST_CANCELLED);
    CHECK_OK(w.wait(first));
    CHECK_OK(w.wait(sibling));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK(*runs == 0 && w.counters().respawned == 0);
}

TYPED_CASE(a_cancelled_task_still_orders_those_around_it) {
    Worker w(pool(type, 2));
    int *x = w.alloc();
    Gate *gate = w.gate();
    w.submit(Task(type, {out(x)}, [=](Call) { gate->pass(), *x = 1; }));
    DistTaskId middle = w.submit(store(type, x, 2)), last = w.submit(store(type, x, 3));
    gate->await();
    CHECK_OK(dist_worker_cancel(w, middle));
    CHECK_STATUS(dist_worker_wait(w, last, 40), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.wait(last));
    CHECK_EQ(*x, 3);
}

TYPED_CASE(a_queued_task_never_starts_and_its_neighbours_do) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>(20);
    DistTaskId running = w.submit(gated(type, gate)), ids[20];
    gate->await();
    for (int i = 0; i < 20; i++) ids[i] = w.submit(counting(type, runs + i));
    for (int i = 0; i < 20; i += 3) CHECK_OK(dist_worker_cancel(w, ids[i]));
    gate->open();
    for (int i = 0; i < 20; i++) CHECK_STATUS(w.wait(ids[i]), i % 3 ? DIST_OK : DIST_CANCELLED);
    CHECK_OK(w.wait(running));
    for (int i = 0; i < 20; i++) CHECK_EQ(runs[i], i % 3 != 0);
    CHECK_EQ(w.counters().respawned, 0);
}

CASE(a_running_thread_is_asked_to_stop_and_waited_for) {
    Worker w(Config(1));
    Gate *started = w.gate(), *stopping = w.gate();
    DistTaskId id = w.submit(Task(THREAD, {}, [=](Call call) {
        CHECK(!dist_call_should_stop(call));
        started->arrived.add();
        run_until_stopped(call);
        stopping->pass();
    }));
    started->await();
    CHECK_OK(dist_worker_cancel(w, id));
    stopping->await();
    CHECK_STATUS(w.poll(id), DIST_NOT_READY);
    stopping->open();
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK_OK(w.run(Task(THREAD, {}, [](Call call) { CHECK(!dist_call_should_stop(call)); })));
}

CHILD_CASE(a_running_child_is_killed_with_what_it_started) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    int child = w.pid(type);
    DistTaskId id = w.submit(Task(type, {}, [=](Call) {
        if (fork() == 0) gate->pid = getpid(), gate->arrived.add();
        sleep_ms(2 * PATIENCE_MS);
        _exit(1);
    }));
    DistTaskId queued = w.submit(nop(type));
    gate->await();
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK(!is_alive(child));
    EVENTUALLY(!is_alive(gate->pid));
    CHECK_OK(w.wait(queued));
    CHECK_EQ(w.counters().respawned, 1);
}

TYPED_CASE(an_ended_task_keeps_its_status) {
    Worker w(pool(type, 1));
    DistTaskId good = w.submit(nop(type)), bad = w.submit(failing(type));
    CHECK_OK(w.wait(good));
    CHECK_STATUS(w.wait(bad), DIST_TASK_FAILED);
    // This one may sit in the slot that either of those had.
    Gate *gate = w.gate();
    DistTaskId later = w.submit(gated(type, gate));
    gate->await();
    for (DistTaskId id : {good, bad}) CHECK_OK(dist_worker_cancel(w, id));
    gate->open();
    CHECK_OK(w.wait(later));
    CHECK_OK(w.wait(good));
    CHECK_STATUS(w.wait(bad), DIST_TASK_FAILED);
}

TYPED_CASE(a_running_group_and_one_that_waits_for_workers) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    DistTaskId running = w.submit(stoppable(type, gate).group(2));
    gate->await(2);
    DistTaskId waiting = w.submit(counting(type, runs).group(2));
    for (DistTaskId id : {waiting, running}) CHECK_OK(dist_worker_cancel(w, id));
    for (DistTaskId id : {waiting, running}) CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK_EQ(*runs, 0);
    CHECK_OK(w.run(meeting(type, runs, 2).group(2)));
}

TYPED_CASE(a_parent_takes_its_nested_tasks) {
    for (bool waits : {false, true}) {
        Worker w(pool(type, 2));
        Handle h = w;
        Gate *gate = w.gate();
        Count *runs = w.alloc<Count>();
        DistTaskId parent = w.submit(Task(THREAD, {}, [=](Call) {
            DistTaskId never = h.event();
            h.submit(stoppable(type, gate));
            DistTaskId last = h.submit(counting(type, runs).after(never));
            gate->arrived.add();
            if (waits) CHECK_STATUS(dist_worker_wait(h, last, 0), DIST_CANCELLED);
        }));
        gate->await(2);
        CHECK_OK(dist_worker_cancel(w, parent));
        CHECK_STATUS(w.wait(parent), DIST_CANCELLED);
        CHECK_EQ(*runs, 0);
    }
}

TYPED_CASE(a_cancelled_task_is_not_retried) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(stoppable(type, gate).retries(5));
    gate->await();
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK(gate->arrived == 1 && w.counters().retried == 0);
}

CASE(cancel_all_ends_everything_and_spares_what_comes_later) {
    Worker w(Config(1, 1, 1));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    DistTaskId event = w.event();
    for (DistWorkerType kind : {THREAD, SUB, CHIP}) w.submit(stoppable(kind, gate));
    gate->await(3);
    for (DistWorkerType kind : {THREAD, SUB, CHIP})
        for (int i = 0; i < 50; i++) w.submit(i % 2 ? counting(kind, runs) : counting(kind, runs).after(event));
    CHECK_OK(dist_worker_cancel_all(w));
    for (DistWorkerType kind : {THREAD, SUB, CHIP}) CHECK_OK(w.run(nop(kind)));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_EQ(*runs, 0);
    CHECK_EQ(w.counters().cancelled, 154);
}

TYPED_CASE(a_cancel_that_races_with_the_task_harms_no_other) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>(600);
    for (int i = 0; i < 600; i += 2) {
        DistTaskId target = w.submit(counting(type, runs + i)), bystander = w.submit(counting(type, runs + i + 1).pin(i / 2 % 2));
        for (double end = now_ms() + i % 100 / 1e3; now_ms() < end;) {}
        CHECK_OK(dist_worker_cancel(w, target));
        DistStatus status = w.wait(target);
        CHECK(status == DIST_OK ? runs[i] == 1 : status == DIST_CANCELLED && runs[i] <= 1);
        CHECK_OK(w.wait(bystander));
        CHECK_EQ(runs[i + 1], 1);
    }
}

TYPED_CASE(the_callback_does_not_wait_for_the_predecessors) {
    Worker w(pool(type, 1));
    Count calls;
    DistCompletionFn count = [](void *calls, DistTaskId, DistStatus status, const char *) {
        CHECK_STATUS(status, DIST_CANCELLED);
        static_cast<Count *>(calls)->add();
    };
    DistTaskId open = w.event(), held = w.submit(nop(type).after(open).on_complete(count, &calls).notify());
    CHECK_OK(dist_worker_cancel(w, held));
    CHECK_STATUS(w.wait(held), DIST_CANCELLED);
    CHECK_EQ(calls, 1);
    DistCompletion reported[2];
    size_t number;
    CHECK_OK(dist_worker_completions(w, reported, 2, &number));
    CHECK(number == 1 && reported[0].task == held);

    w.complete(open);
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_OK(dist_worker_completions(w, reported, 2, &number));
    CHECK(number == 0 && calls == 1);
}

CASE(a_cancel_reaches_what_is_nested_deeper_while_it_works) {
    // Many unfinished nodes make the search for nested ones long.
    constexpr int CROWD = 30000;
    Worker w(Config(2).set(&Config::window, 2 * CROWD));
    Handle h = w;
    for (int i = 0; i < CROWD; i++) w.event();
    Count started;
    for (uint32_t round = 1; round <= 10; round++) {
        DistTaskId outer = w.submit(Task(THREAD, {}, [h, &started](Call outer) {
            DistTaskId id = h.submit(Task(THREAD, {}, [h, outer, &started](Call inner) {
                started.add();
                while (!dist_call_should_stop(outer)) sleep_us(20);
                while (!dist_call_should_stop(inner)) h.event(), sleep_us(20);
            }));
            CHECK_STATUS(h.wait(id), DIST_CANCELLED);
        }));
        started.await(round);
        CHECK_OK(dist_worker_cancel(w, outer));
        CHECK_STATUS(w.wait(outer), DIST_CANCELLED);
    }
    CHECK_OK(dist_worker_cancel_all(w));
}
