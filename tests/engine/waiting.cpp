// wait, poll and drain.
#include "common.hpp"

TYPED_CASE(a_wait_that_runs_out_leaves_the_task_going) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(gated(type, gate));
    CHECK_STATUS(w.poll(id), DIST_NOT_READY);
    double start = now_ms();
    CHECK_STATUS(dist_worker_wait(w, id, 30), DIST_NOT_READY);
    CHECK(now_ms() - start >= 29);
    gate->open();
    CHECK_OK(dist_worker_wait(w, id, UINT64_MAX));
    CHECK_OK(w.poll(id));
}

CASE(a_drain_does_not_hide_a_failure_from_a_wait_that_has_begun) {
    Worker w(Config(1));
    Handle h = w;
    for (int round = 0; round < 20; round++) {
        DistTaskId event = w.event();
        std::atomic<int> id{0};
        Thread waiter([&] { id = thread_id(), CHECK_ERROR(dist_worker_wait(h, event, 0), DIST_TASK_FAILED, "boom"); });
        EVENTUALLY(id && process_state(id) == 'S');
        CHECK_OK(dist_worker_complete_event(w, event, "boom"));
        CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
        CHECK_STATUS(w.wait(event), DIST_TASK_FAILED);
    }
}

TYPED_CASE(polling_alone_sees_a_task_end) {
    Worker w(pool(type, 1));
    int x = 0;
    DistTaskId good = w.submit(store(type, &x, 1)), bad = w.submit(failing(type));
    EVENTUALLY(w.poll(good) == DIST_OK);
    CHECK_EQ(x, 1);
    EVENTUALLY(w.poll(bad) != DIST_NOT_READY);
    CHECK_ERROR(w.poll(bad), DIST_TASK_FAILED, "boom");
}

TYPED_CASE(wait_is_for_one_task_only) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    w.submit(gated(type, gate));
    gate->await();
    CHECK_OK(dist_worker_wait(w, w.submit(nop(type)), 0));
    gate->open();
}

CASE(any_id_ever_issued_keeps_its_status) {
    Worker w(Config().set(&Config::window, 8));
    std::vector<DistTaskId> ids;
    for (int i = 0; i < 5000; i++) ids.push_back(w.submit(i % 7 ? nop(THREAD) : failing(THREAD)));
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < 5000; i++) CHECK_STATUS(w.wait(ids[i]), i % 7 ? DIST_OK : DIST_TASK_FAILED);
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    DistTaskId pending = w.event();
    for (int i = 0; i < 5000; i++) CHECK(ids[i] != 0 && ids[i] != pending && w.poll(ids[i]) == (i % 7 ? DIST_OK : DIST_TASK_FAILED));
    w.complete(pending);
}

CASE(a_drain_that_runs_out_forgets_nothing) {
    Worker w;
    DistTaskId failed = w.submit(failing(THREAD)), pending = w.event();
    CHECK_STATUS(w.wait(failed), DIST_TASK_FAILED);
    CHECK_STATUS(dist_worker_drain_for(w, 20), DIST_NOT_READY);
    CHECK_STATUS(w.poll(failed), DIST_TASK_FAILED);
    w.complete(pending);
    CHECK_ERROR(dist_worker_drain_for(w, 0), DIST_TASK_FAILED, "boom");
}

CASE(a_drain_that_is_taken_up_again_covers_no_later_task) {
    Worker w;
    uint64_t mark = 0;
    DistTaskId early = w.submit(failing(THREAD)), pending = w.event();
    CHECK_STATUS(dist_worker_drain_until(w, nullptr, 1), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(dist_worker_drain_until(w, &mark, 1), DIST_NOT_READY);
    DistTaskId late = w.submit(failing(THREAD)), endless = w.event();
    CHECK_STATUS(w.wait(late), DIST_TASK_FAILED);
    w.complete(pending);
    CHECK_ERROR(dist_worker_drain_until(w, &mark, PATIENCE_MS), DIST_TASK_FAILED, "boom");
    CHECK_STATUS(w.poll(early), DIST_TASK_FAILED);
    CHECK_STATUS(w.poll(late), DIST_TASK_FAILED);
    w.complete(endless);
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

TYPED_CASE(drain_covers_what_other_threads_submitted) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    Thread([&] { w.submit(Task(type, {}, [=](Call call) { return gate->pass(), dist_call_fail(call, "theirs"); })); }).join();
    gate->await();
    Thread opener([=] { settle(), gate->open(); });
    CHECK_ERROR(dist_worker_drain(w), DIST_TASK_FAILED, "theirs");
}

CASE(drain_neither_waits_for_later_tasks_nor_forgets_their_failures) {
    Worker w;
    int *x = w.alloc();
    DistTaskId earlier = w.event();
    Count calling;
    std::atomic<int> id{0};
    Thread drainer([&] {
        id = thread_id();
        calling.add();
        CHECK_OK(w.drain());
    });
    calling.await(1);
    EVENTUALLY(process_state(id) == 'S');
    settle();
    DistTaskId later = w.event(), failed = w.submit(failing(THREAD, {out(x)}));
    CHECK_STATUS(w.wait(failed), DIST_TASK_FAILED);
    w.complete(earlier);
    drainer.join();
    CHECK_STATUS(w.run(nop(THREAD, {in(x)})), DIST_CANCELLED);
    w.complete(later);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
}

TYPED_CASE(every_waiter_of_a_task_is_woken) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    DistTaskId id = w.submit(Task(type, {}, [=](Call call) { return gate->pass(), dist_call_fail(call, "for all"); }));
    gate->await();
    auto untimed = [&] { CHECK_ERROR(dist_worker_wait(w, id, 0), DIST_TASK_FAILED, "for all"); };
    auto timed = [&] { CHECK_ERROR(w.wait(id), DIST_TASK_FAILED, "for all"); };
    Thread a(untimed), b(untimed), c(timed), d(timed);
    settle();
    gate->open();
}

TYPED_CASE(no_wake_up_is_lost_at_any_moment_of_falling_asleep) {
    Worker w(pool(type, 2));
    int *x = w.alloc();
    for (int i = 0; i < 1500; i++) {
        double pause_ms = i % 150 / 1e3;
        auto pause = [=] { for (double end = now_ms() + pause_ms; now_ms() < end;) {} };
        if (i % 2) pause();
        DistTaskId id = w.submit(Task(type, {inout(x)}, [=](Call call) {
            if (i % 2 == 0) pause();
            ++*arg(call);
        }));
        CHECK_OK(dist_worker_wait(w, id, i % 3 ? PATIENCE_MS : 0));
        CHECK_EQ(*x, i + 1);
    }
}
