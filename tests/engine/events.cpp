// Events: nodes that hold no worker and are completed from outside.
#include "common.hpp"

TYPED_CASE(hold_back_their_successors_but_no_worker) {
    Worker w(pool(type, 1));
    int *x = w.alloc(3);
    DistTaskId event = w.event(Task(CHIP, 0, {out(x)}));
    DistTaskId reader = w.submit(copy(type, x, x + 1)), follower = w.submit(store(type, x + 2, 1).after(event));
    CHECK_OK(w.run(nop(type)));
    settle();
    for (DistTaskId id : {event, reader, follower}) CHECK_STATUS(w.poll(id), DIST_NOT_READY);
    *x = 8;
    w.complete(event);
    CHECK_OK(w.drain());
    CHECK(x[1] == 8 && x[2] == 1);
}

CASE(a_completed_event_still_waits_for_what_it_follows) {
    Worker w;
    int *x = w.alloc();
    Gate *gate = w.gate();
    DistTaskId task = w.submit(gated(THREAD, gate, {out(x)}));
    DistTaskId by_bytes = w.event(Task(CHIP, 0, {in(x)})), by_edge = w.event(Task().after(task));
    for (DistTaskId event : {by_bytes, by_edge}) {
        w.complete(event);
        CHECK_STATUS(dist_worker_wait(w, event, 20), DIST_NOT_READY);
    }
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_failed_event_is_like_a_failed_task) {
    Worker w;
    int *x = w.alloc();
    DistTaskId event = w.event(Task(CHIP, 0, {out(x)})), reader = w.submit(nop(THREAD, {in(x)}));
    char text[] = "link down";
    w.complete(event, text);
    text[0] = '?';
    CHECK_STATUS(w.wait(reader), DIST_CANCELLED);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "link down");
}

CASE(only_a_pending_event_can_be_completed) {
    Worker w;
    DistTaskId completed = 0, cancelled = w.event(), late = w.event(Task().timeout(10));
    CHECK_OK(dist_worker_submit_event(w, nullptr, &completed));
    DistTaskId task = w.submit(nop(THREAD).after(completed));
    CHECK_STATUS(dist_worker_complete_event(w, task, nullptr), DIST_INVALID_ARGUMENT);
    w.complete(completed);
    CHECK_OK(dist_worker_cancel(w, cancelled));
    CHECK_STATUS(w.wait(cancelled), DIST_CANCELLED);
    CHECK_STATUS(w.wait(late), DIST_TIMEOUT);
    for (DistTaskId id : {completed, cancelled, late}) CHECK_STATUS(dist_worker_complete_event(w, id, nullptr), DIST_INVALID_ARGUMENT);
    CHECK_OK(w.wait(task));
}

CASE(a_task_may_complete_an_event) {
    Worker w(Config(1));
    Handle h = w;
    DistTaskId event = w.event(), follower = w.submit(nop(THREAD).after(event));
    w.submit(Task(THREAD, {}, [=](Call) { h.complete(event); }));
    CHECK_OK(dist_worker_wait(w, follower, 0));
}

CASE(an_event_takes_a_place_in_the_window) {
    Worker w(Config().set(&Config::window, 2));
    DistTaskId first = w.event(), second = w.event();
    Count accepted;
    Thread submitter([&] { w.submit(nop(THREAD)), accepted.add(); });
    settle();
    CHECK_EQ(accepted, 0);
    w.complete(first);
    accepted.await(1);
    w.complete(second);
}

CASE(a_long_chain_of_events_ends_without_recursion) {
    Worker w(Config().set(&Config::window, 200000));
    DistTaskId first = w.event(), last = first;
    for (int i = 0; i < 100000; i++) w.complete(last = w.event(Task().after(last)));
    CHECK_STATUS(w.poll(last), DIST_NOT_READY);
    w.complete(first);
    CHECK_OK(w.wait(last));
}
