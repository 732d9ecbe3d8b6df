// Jobs: sets of tasks with their own wait, cancel and first failure.
#include "common.hpp"

TYPED_CASE(a_wait_covers_its_own_tasks_and_no_others) {
    Worker w(pool(type, 2));
    Job mine(w), theirs(w);
    Gate *gate = w.gate();
    int *x = w.alloc(2);
    w.submit(gated(type, gate, {inout(x + 1)}).job(theirs));
    gate->await();
    for (int i = 0; i < 1000; i++) w.submit(increment(type, x).job(mine));
    CHECK_OK(dist_job_wait(mine, 0));
    CHECK_EQ(*x, 1000);
    CHECK_STATUS(dist_job_wait(theirs, 20), DIST_NOT_READY);
    gate->open();
    CHECK_OK(theirs.wait());
    CHECK_OK(mine.wait());
}

TYPED_CASE(the_first_failure_in_submit_order_is_reported_once) {
    Worker w(pool(type, 2));
    Job job(w, "request 7"), other(w);
    Gate *gate = w.gate();
    DistTaskId first = w.submit(Task(type, {}, [=](Call call) { return gate->pass(), dist_call_fail(call, "submitted first"); }).job(job));
    CHECK_ERROR(w.run(failing(type).job(job)), DIST_TASK_FAILED, "boom");
    w.submit(nop(type).job(other));
    CHECK_OK(other.wait());
    gate->open();
    CHECK_OK(w.drain());
    CHECK_ERROR(job.wait(), DIST_TASK_FAILED, "submitted first");
    CHECK_CONTAINS(dist_last_error(), "request 7");
    CHECK_OK(job.wait());
    CHECK_ERROR(w.wait(first), DIST_TASK_FAILED, "submitted first");
}

TYPED_CASE(poison_lasts_until_the_wait_or_the_end_and_no_drain_touches_it) {
    Worker w(pool(type, 2));
    int on_stack = 0;
    for (int *x : {w.alloc(), &on_stack})
        for (bool waits : {true, false}) {
            Job job(w), other(w);
            w.submit(failing(type, {out(x)}).job(job));
            CHECK_OK(w.drain());
            w.submit(nop(type, {in(x)}).job(other));
            CHECK_ERROR(other.wait(), DIST_CANCELLED, "boom");
            CHECK_STATUS(w.run(nop(type, {in(x)}).job(job)), DIST_CANCELLED);
            CHECK_STATUS(w.run(nop(type, {in(x)}).job(job)), DIST_CANCELLED);
            if (waits) CHECK_STATUS(job.wait(), DIST_TASK_FAILED);
            else job.destroy();
            CHECK_OK(w.run(nop(type, {in(x)})));
            CHECK_OK(w.drain());
        }
}

TYPED_CASE(a_cancel_stops_its_tasks_and_those_that_join_before_the_wait) {
    Worker w(pool(type, 2));
    Job job(w), other(w);
    Gate *running = w.gate(), *blocking = w.gate();
    Count *runs = w.alloc<Count>();
    int *x = w.alloc();
    w.submit(gated(type, blocking, {inout(x)}).job(other));
    w.submit(stoppable(type, running).job(job));
    w.submit(counting(type, runs, {in(x)}).job(job));
    w.event(Task().job(job));
    running->await(), blocking->await();
    CHECK_OK(dist_job_cancel(job));
    w.submit(counting(type, runs).job(job));
    w.submit(counting(type, runs, {in(x)}).job(job));
    CHECK_STATUS(job.wait(), DIST_CANCELLED);
    blocking->open();
    CHECK_OK(other.wait());
    CHECK_OK(w.drain());
    CHECK_EQ(*runs, 0);

    w.submit(counting(type, runs).job(job));
    CHECK_OK(job.wait());
    CHECK_EQ(*runs, 1);
    CHECK_OK(dist_job_cancel(job));
    CHECK_STATUS(job.wait(), DIST_CANCELLED);
}

CASE(a_cancelled_task_that_is_still_in_the_graph_cancels_no_later_request) {
    Worker w;
    int *x = w.alloc(2);
    DistTaskId slow = w.event(Task(CHIP, 0, {inout(x)}));
    Job cancelled(w), later(w);
    w.submit(copy(THREAD, x, x + 1).job(cancelled));
    CHECK_OK(dist_job_cancel(cancelled));
    CHECK_STATUS(cancelled.wait(), DIST_CANCELLED);
    w.submit(increment(THREAD, x + 1).job(later));
    w.complete(slow);
    CHECK_OK(later.wait());
    CHECK_EQ(x[1], 1);
}

CASE(launches_and_events_join_and_captured_tasks_cannot) {
    Worker w;
    Job job(w);
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(w));
    CHECK_ERROR(w.try_submit(nop(THREAD).job(job)), DIST_INVALID_ARGUMENT, "launch");
    w.submit(failing(THREAD));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    DistTaskId event = w.event(Task().job(job));
    CHECK_OK(dist_graph_launch(graph, Task().job(job).get(), nullptr, 0, nullptr));
    CHECK_STATUS(dist_job_wait(job, 20), DIST_NOT_READY);
    w.complete(event);
    CHECK_ERROR(job.wait(), DIST_TASK_FAILED, "boom");
    CHECK_OK(w.drain());
    dist_graph_destroy(graph);
}

CASE(every_wait_that_has_begun_gives_the_failure) {
    Worker w;
    Job job(w);
    DistTaskId event = w.event(Task().job(job));
    std::atomic<int> ids[2] = {};
    auto waiter = [&](int i) { return [&, i] { ids[i] = thread_id(), CHECK_ERROR(job.wait(), DIST_TASK_FAILED, "for all"); }; };
    Thread a(waiter(0)), b(waiter(1));
    for (auto &id : ids) EVENTUALLY(id && process_state(id) == 'S');
    settle();
    w.complete(event, "for all");
}

CASE(a_wait_covers_what_a_callback_adds) {
    Worker w;
    Job job(w);
    struct Chain {
        Handle w;
        DistJob *job;
        int left;
        static void next(void *user, DistTaskId, DistStatus, const char *) {
            Chain &chain = *static_cast<Chain *>(user);
            if (chain.left--) chain.w.submit(nop(THREAD).job(chain.job).on_complete(next, user));
        }
    } chain{w, job, 500};
    Chain::next(&chain, 0, DIST_OK, nullptr);
    CHECK_OK(dist_job_wait(job, 0));
    CHECK_EQ(chain.left, -1);
}

TYPED_CASE(inside_a_task_its_wait_handles_the_failure_and_its_end_does_not) {
    Worker w(pool(type, 1));
    Handle h = w;
    for (bool waits : {true, false}) {
        DistStatus status = w.run(Task(THREAD, {}, [=](Call) {
            Job job(h);
            for (int i = 0; i < 20; i++) h.submit(nop(type).job(job));
            h.submit(failing(type).job(job));
            if (waits) CHECK_ERROR(dist_job_wait(job, 0), DIST_TASK_FAILED, "boom");
        }));
        CHECK_STATUS(status, waits ? DIST_OK : DIST_TASK_FAILED);
    }
}

CASE(a_wait_from_outside_does_not_handle_a_failure_for_its_parent) {
    Worker w;
    Handle h = w;
    Job owner(w);
    DistJob *job = owner;
    Gate *gate = w.gate();
    DistTaskId parent = w.submit(Task(THREAD, {}, [=](Call) { h.submit(failing(THREAD).job(job)), gate->pass(); }));
    gate->await();
    CHECK_STATUS(owner.wait(), DIST_TASK_FAILED);
    gate->open();
    CHECK_ERROR(w.wait(parent), DIST_TASK_FAILED, "boom");
}

CASE(the_callback_of_its_last_task_may_end_it) {
    Worker w;
    DistTaskId failed = w.submit(failing(THREAD));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    for (int i = 0; i < 2000; i++) {
        DistJob *job;
        CHECK_OK(dist_job_create(w, nullptr, &job));
        auto end = [](void *job, DistTaskId, DistStatus, const char *) { dist_job_destroy(static_cast<DistJob *>(job)); };
        Task task = nop(THREAD).job(job).on_complete(end, job);
        w.submit(i % 2 ? task.after(failed) : task);
    }
    CHECK_OK(dist_worker_finish(w, PATIENCE_MS));
    CHECK_EQ(w.counters().cancelled, 1000);
}

CASE(a_task_of_the_job_may_handle_a_failure_in_it_but_not_wait_for_it) {
    Worker w;
    Handle h = w;
    Job owner(w);
    DistJob *job = owner;
    DistTaskId start = w.event();
    w.submit(Task(THREAD, {}, [=](Call) {
        CHECK_STATUS(h.run(failing(THREAD).job(job)), DIST_TASK_FAILED);
        CHECK_ERROR(dist_job_wait(job, 0), DIST_INVALID_ARGUMENT, "cannot end");
    }).job(job).after(start));
    w.complete(start);
    CHECK_OK(owner.wait());
}

CASE(its_end_leaves_tasks_going_and_their_failures_to_nobody) {
    Worker w;
    int *x = w.alloc(2);
    DistTaskId start = w.event(), failed;
    {
        Job job(w);
        w.submit(store(THREAD, x, 5).after(start).job(job));
        failed = w.submit(failing(THREAD, {out(x + 1)}).after(start).job(job));
    }
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 5);
    CHECK_OK(w.run(nop(THREAD, {in(x + 1)})));
    CHECK_ERROR(w.wait(failed), DIST_TASK_FAILED, "boom");
}

CASE(its_backlog_of_failures_refuses_nobody_else) {
    Worker w(Config().set(&Config::window, 64));
    Job job(w), other(w);
    Task task = failing(THREAD).job(job);
    DistStatus status;
    for (int count = 0; (status = w.try_submit(task)) == DIST_OK;) CHECK(++count <= DIST_MAX_UNREPORTED_FAILURES + 65);
    CHECK_ERROR(status, DIST_TASK_FAILED, "the job's wait");
    CHECK_OK(w.run(nop(THREAD)));
    CHECK_OK(w.run(nop(THREAD).job(other)));
    CHECK_ERROR(job.wait(), DIST_TASK_FAILED, "boom");
    CHECK_OK(w.run(nop(THREAD).job(job)));
}

CASE(bad_calls) {
    Worker w, other;
    Job job(w);
    DistJob *made = job;
    CHECK_ERROR(other.try_submit(nop(THREAD).job(job)), DIST_INVALID_ARGUMENT, "another worker");
    CHECK_STATUS(dist_job_create(nullptr, nullptr, &made), DIST_INVALID_ARGUMENT);
    CHECK(!made);
    CHECK_STATUS(dist_job_create(w, nullptr, nullptr), DIST_INVALID_ARGUMENT);
    std::vector<char> name(DIST_MAX_NAME_BYTES + 2, 'x');
    name.back() = 0;
    DistJobConfig config{sizeof config, name.data()};
    CHECK_ERROR(dist_job_create(w, &config, &made), DIST_INVALID_ARGUMENT, "limit");
    CHECK_STATUS(dist_job_wait(nullptr, 0), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(dist_job_cancel(nullptr), DIST_INVALID_ARGUMENT);
    dist_job_destroy(nullptr);
    w.destroy();
    CHECK_ERROR(job.wait(), DIST_INVALID_ARGUMENT, "destroyed");
    CHECK_ERROR(dist_job_cancel(job), DIST_INVALID_ARGUMENT, "destroyed");
}
