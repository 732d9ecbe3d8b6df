// A task that runs too long.
#include "common.hpp"

TYPED_CASE(an_endless_task_fails_and_takes_its_dependants) {
    Worker w(pool(type, 1), UNSTARTED);
    int32_t endless = w.add("endless", [](Call call) {
        if (call->worker_type == THREAD) run_until_stopped(call);
        else sleep_ms(2 * PATIENCE_MS);
        return 0;
    });
    w.init();
    int *x = w.alloc();
    double start = now_ms();
    DistTaskId id = w.submit(Task(type, endless, {out(x)}).timeout(50));
    DistTaskId dependant = w.submit(nop(type, {in(x)})), queued = w.submit(nop(type));
    CHECK_ERROR(w.wait(id), DIST_TIMEOUT, "endless");
    CHECK(now_ms() - start >= 49);
    CHECK_STATUS(w.wait(dependant), DIST_CANCELLED);
    CHECK_OK(w.wait(queued));
    CHECK_STATUS(w.drain(), DIST_TIMEOUT);
    CHECK_EQ(w.counters().respawned, type != THREAD);
}

TYPED_CASE(the_clock_starts_with_the_task) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    DistTaskId first = w.submit(gated(type, gate));
    gate->await();
    w.submit(nop(type).timeout(500));
    w.submit(nop(type).timeout(500).after(first));
    sleep_ms(600);
    gate->open();
    CHECK_OK(w.drain());
}

TYPED_CASE(the_limit_of_an_ended_task_does_not_strike_the_next) {
    Worker w(pool(type, 1));
    w.submit(nop(type).timeout(400));
    w.submit(nop(type).timeout(UINT64_MAX));
    w.submit(Task(type, {}, [](Call call) { sleep_ms(500), CHECK(!dist_call_should_stop(call)); }));
    CHECK_OK(w.drain());
}

TYPED_CASE(a_short_limit_fires_while_a_long_one_is_pending_and_the_caller_is_away) {
    Worker w(pool(type, 2));
    Gate *patient = w.gate();
    Count *runs = w.alloc<Count>();
    int *x = w.alloc();
    DistTaskId slow = w.submit(gated(type, patient).timeout(10 * PATIENCE_MS));
    patient->await();
    DistTaskId quick = w.submit(stoppable(type, w.gate(), {in(x)}).timeout(20));
    w.submit(counting(type, runs, {out(x)}));
    runs->await(1);
    CHECK_STATUS(w.poll(quick), DIST_TIMEOUT);
    patient->open();
    CHECK_OK(w.wait(slow));
}

CASE(a_task_on_a_helping_caller_is_timed_too) {
    Worker w(Config(1));
    for (int i = 0; i < 10; i++) CHECK_STATUS(dist_worker_wait(w, w.submit(stoppable(THREAD, w.gate()).timeout(5)), 0), DIST_TIMEOUT);
}

TYPED_CASE(a_group_times_out_as_one) {
    Worker w(pool(type, 2));
    CHECK_STATUS(w.run(stoppable(type, w.gate()).group(2).timeout(30)), DIST_TIMEOUT);
    CHECK_OK(w.run(meeting(type, w.alloc<Count>(), 2).group(2)));
}

CASE(a_parent_that_times_out_stops_its_nested_tasks) {
    Worker w;
    Handle h = w;
    Gate *gate = w.gate();
    CHECK_STATUS(w.run(Task(THREAD, {}, [=](Call) {
        DistTaskId nested = 0;
        if (dist_worker_submit(h, stoppable(THREAD, gate).get(), &nested) == DIST_OK) dist_worker_wait(h, nested, 0);
    }).timeout(50)), DIST_TIMEOUT);
}

TYPED_CASE(what_a_task_nests_after_its_time_is_cancelled) {
    Worker w(pool(type, 2));
    Handle h = w;
    Gate *gate = w.gate();
    Task late(THREAD, {}, [=](Call call) {
        run_until_stopped(call);
        h.submit(stoppable(type, gate));
        h.event();
    });
    CHECK_STATUS(w.run(late.timeout(10)), DIST_TIMEOUT);
}

CASE(a_limit_outlasts_the_limits_of_tasks_that_run_on_the_same_thread_meanwhile) {
    Worker w(Config(1));
    Handle h = w;
    CHECK_STATUS(w.run(Task(THREAD, {}, [=](Call call) {
        for (int i = 0; i < 3; i++) dist_worker_wait(h, h.submit(nop(THREAD).timeout(10 * PATIENCE_MS)), 0);
        run_until_stopped(call);
    }).timeout(50)), DIST_TIMEOUT);
}

CASE(a_limit_covers_nested_tasks_that_outlive_their_parent_s_function) {
    Worker w(Config(1));
    Handle h = w;
    CHECK_STATUS(w.run(Task(THREAD, {}, [=](Call) {
        h.submit(Task(THREAD, {}, [](Call call) { run_until_stopped(call); }).timeout(10 * PATIENCE_MS));
    }).timeout(50)), DIST_TIMEOUT);
}

CASE(one_endless_task_in_a_stream_of_timed_tasks_is_the_only_one_to_fail) {
    Worker w(Config(2));
    Count *runs = w.alloc<Count>();
    DistTaskId endless = 0;
    for (int i = 0; i < 4000; i++) {
        if (i == 2000) endless = w.submit(Task(THREAD, {}, [](Call call) { run_until_stopped(call); }).timeout(20));
        w.submit(counting(THREAD, runs).timeout(10 * PATIENCE_MS));
    }
    CHECK_STATUS(w.wait(endless), DIST_TIMEOUT);
    CHECK_STATUS(w.drain(), DIST_TIMEOUT);
    runs->await(4000);
    CHECK_EQ(w.counters().failed, 1);
}
