// Promise 3 without jobs: each submitting thread is a client, and its failures stay its own.
#include <malloc.h>

#include "common.hpp"
#include "results.hpp"

namespace {

DistStatus drain_elsewhere(Handle w) {
    DistStatus status;
    Thread([&] { status = w.drain(); }).join();
    return status;
}

size_t heap_bytes() {
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

}  // namespace

TYPED_CASE(an_outcome_outlasts_any_drain) {
    Worker w(pool(type, 2));
    DistTaskId failed = w.submit(failing(type)), good = w.submit(nop(type));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    CHECK_OK(drain_elsewhere(w));
    CHECK_ERROR(w.wait(failed), DIST_TASK_FAILED, "boom");
    w.drain();
    CHECK_ERROR(w.poll(failed), DIST_TASK_FAILED, "boom");
    CHECK_ERROR(w.run(nop(type).after(failed)), DIST_CANCELLED, "boom");
    CHECK_OK(w.run(nop(type).after(good)));
}

TYPED_CASE(a_client_stays_cancelled_until_it_has_been_told_itself) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>();
    CHECK_OK(w.run(nop(type)));
    int on_stack = 0;
    for (int *x : {w.alloc(), &on_stack}) {
        w.submit(failing(type, {out(x)}));
        CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
        Thread([&] { CHECK_OK(w.run(nop(type, {in(x)}))); }).join();
        CHECK_ERROR(w.run(counting(type, runs, {in(x)})), DIST_CANCELLED, "boom");
        CHECK_OK(w.run(nop(type, {in(x)})));
        CHECK_STATUS(w.drain(), DIST_CANCELLED);
    }
    CHECK_EQ(*runs, 0);
}

CASE(its_own_drain_reports_what_another_has_drained) {
    Worker w;
    w.submit(failing(THREAD));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK_OK(w.drain());
}

TYPED_CASE(one_thread_may_drain_for_producers_that_never_wait) {
    Worker w(pool(type, 2));
    int *x = w.alloc();
    Count turn;
    Thread producer([&] {
        w.submit(failing(type, {inout(x)}));
        turn.add(), turn.await(2);
        for (int i = 0; i < 100; i++) w.submit(increment(type, x));
        turn.add();
    });
    turn.await(1);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    *x = 5;
    turn.add(), turn.await(3);
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 105);
}

TYPED_CASE(a_first_wait_never_hides_that_a_task_ran_on_a_failed_output) {
    Worker w(pool(type, 2));
    int *x = w.alloc(4);
    w.submit(failing(type, {out(x)}));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    w.submit(copy(type, x, x + 1));
    CHECK_OK(drain_elsewhere(w));
    DistTaskId last = w.submit(copy(type, x + 1, x + 2)), unrelated = w.submit(store(type, x + 3, 1));
    CHECK_OK(w.wait(unrelated));
    CHECK_ERROR(w.wait(last), DIST_CANCELLED, "boom");
}

CASE(a_wait_for_another_task_does_not_hide_it_either) {
    Worker w;
    int *x = w.alloc(2);
    Gate *gate = w.gate();
    w.submit(failing(THREAD, {out(x)}));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    w.submit(gated(THREAD, gate, {in(x), out(x + 1)}));
    CHECK_OK(w.run(nop(THREAD)));
    DistTaskId reader = w.submit(nop(THREAD, {in(x + 1)}));
    gate->open();
    CHECK_ERROR(w.wait(reader), DIST_CANCELLED, "boom");
}

CASE(a_producer_that_goes_on_after_a_failure_makes_no_outcome_expire) {
    Worker w;
    int *x = w.alloc();
    DistTaskId failed = w.submit(failing(THREAD, {inout(x)}));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    DistTaskId early = w.submit(increment(THREAD, x));
    for (int i = 1; i < 3 * DIST_MAX_OUTCOME_AGE; i++) w.submit(increment(THREAD, x));
    Thread([&] {
        CHECK_OK(w.drain());
        CHECK_OK(w.run(nop(THREAD).after(early)));
        CHECK_ERROR(w.wait(failed), DIST_TASK_FAILED, "boom");
    }).join();
    CHECK_EQ(*x, 3 * DIST_MAX_OUTCOME_AGE);
}

CASE(a_wait_reports_the_same_failures_whether_or_not_another_has_drained) {
    Worker w;
    int heap[3] = {};
    CHECK_OK(w.run(nop(THREAD)));
    w.submit(failing(THREAD, {out(heap)}));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    w.submit(copy(THREAD, heap, heap + 1));
    CHECK_STATUS(w.run(copy(THREAD, heap, heap + 2)), DIST_CANCELLED);
    CHECK_OK(w.run(nop(THREAD, {in(heap, 3)})));
}

CASE(a_wait_for_the_taker_of_a_result_reports_its_producer) {
    Worker w;
    int heap = 0;
    Result result(w, failing(THREAD, {out(&heap)}));
    EVENTUALLY(dist_result_is_ready(result.raw));
    CHECK_ERROR(w.run(nop(THREAD, {result})), DIST_CANCELLED, "boom");
    CHECK_OK(w.run(nop(THREAD, {in(&heap)})));
}

CASE(a_task_that_runs_on_a_drained_failure_and_fails_too_cancels_its_readers) {
    Worker w;
    int *x = w.alloc(2);
    Count *runs = w.alloc<Count>();
    w.submit(failing(THREAD, {out(x)}));
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    DistTaskId start = w.event();
    w.submit(failing(THREAD, {in(x), out(x + 1)}).after(start));
    w.submit(counting(THREAD, runs, {in(x + 1)}));
    w.complete(start);
    CHECK_STATUS(drain_elsewhere(w), DIST_TASK_FAILED);
    CHECK_EQ(*runs, 0);
}

TYPED_CASE(a_wait_gives_back_the_bytes_outside_the_arena_of_all_that_it_reports) {
    Worker w(pool(type, 2));
    int heap[6] = {}, *arena = w.alloc(2);
    w.submit(failing(type, {out(heap), out(arena), in(arena + 1)}));
    w.submit(failing(type, {out(heap + 1)}));
    w.submit(failing(type, {out(heap + 5)}));
    w.submit(copy(type, heap, heap + 2));
    DistTaskId last = w.submit(nop(type, {in(heap, 2), out(heap + 3)}));
    DistTaskId side = w.submit(copy(type, heap + 2, heap + 4));
    bool has_ended = false;
    CHECK_OK(dist_worker_has_ended(w, side, PATIENCE_MS, &has_ended));
    CHECK(has_ended);
    CHECK_STATUS(w.wait(last), DIST_CANCELLED);

    CHECK_OK(w.run(nop(type, {in(heap, 5), in(arena + 1)})));
    Thread([&] { CHECK_OK(w.run(nop(type, {in(heap, 5)}))); }).join();
    CHECK_STATUS(w.run(nop(type, {in(arena)})), DIST_CANCELLED);
    CHECK_STATUS(w.run(nop(type, {in(heap + 5)})), DIST_CANCELLED);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
}

CASE(a_task_that_arena_poison_cancels_later_poisons_its_own_output) {
    Worker w;
    int heap = 0, *arena = w.alloc();
    CHECK_STATUS(w.run(failing(THREAD, {out(arena)})), DIST_TASK_FAILED);
    w.submit(copy(THREAD, arena, &heap));
    CHECK_STATUS(w.run(nop(THREAD, {in(&heap)})), DIST_CANCELLED);
}

CASE(neither_a_callback_nor_has_ended_reports_a_failure) {
    Worker w;
    int x = 0;
    auto ask = [](void *w, DistTaskId id, DistStatus, const char *) {
        CHECK_STATUS(dist_worker_poll(static_cast<DistWorker *>(w), id), DIST_TASK_FAILED);
    };
    DistTaskId start = w.event(), failed = w.submit(failing(THREAD, {out(&x)}).after(start).on_complete(ask, w.raw));
    bool has_ended = true;
    for (uint64_t ms : {0, 5}) CHECK(dist_worker_has_ended(w, failed, ms, &has_ended) == DIST_OK && !has_ended);
    w.complete(start);
    CHECK(dist_worker_has_ended(w, failed, PATIENCE_MS, &has_ended) == DIST_OK && has_ended);
    CHECK_STATUS(w.run(nop(THREAD, {in(&x)})), DIST_CANCELLED);
}

CASE(a_client_that_only_waits_runs_in_flat_memory_and_is_never_told_a_wrong_outcome) {
    Worker w;
    int heap[2] = {}, *arena = w.alloc();
    DistTaskId setup = w.submit(nop(THREAD)), poisoner = w.submit(Task(THREAD, {out(arena)}, [](Call call) { return dist_call_fail(call, "the first"); }));
    CHECK_OK(w.wait(setup));
    CHECK_STATUS(w.wait(poisoner), DIST_TASK_FAILED);
    Task first = failing(THREAD, {out(heap)}).after(setup), second = copy(THREAD, heap, heap + 1);
    DistTaskId oldest = w.submit(first), latest = oldest;
    CHECK_STATUS(w.wait(oldest), DIST_TASK_FAILED);
    size_t most[2] = {};
    for (int i = 0; i < 5 * DIST_MAX_OUTCOME_AGE; i++) {
        latest = w.submit(first);
        CHECK_ERROR(dist_worker_wait(w, w.submit(second), 0), DIST_CANCELLED, "boom");
        size_t &peak = most[i >= 2 * DIST_MAX_OUTCOME_AGE];
        if (i % 1024 == 0) peak = std::max(peak, heap_bytes());
    }
    CHECK(most[1] <= most[0] + most[0] / 10 + (1 << 20));
    CHECK_ERROR(w.wait(latest), DIST_TASK_FAILED, "boom");
    CHECK_ERROR(w.wait(oldest), DIST_EXPIRED, "too old");
    CHECK_ERROR(w.run(nop(THREAD).after(oldest)), DIST_CANCELLED, "too old");
    CHECK_ERROR(w.run(nop(THREAD, {in(arena)})), DIST_CANCELLED, "the first");
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "the first");
    CHECK_OK(w.drain());
}

TYPED_CASE(a_parent_that_has_seen_a_failure_can_handle_it) {
    Worker w(pool(type, 2));
    Handle h = w;
    int *x = w.alloc(2);
    CHECK_OK(w.run(Task(THREAD, {inout(x, 2)}, [=](Call) {
        h.submit(failing(type, {out(x)}));
        CHECK_ERROR(dist_worker_wait(h, h.submit(copy(type, x, x + 1)), 0), DIST_CANCELLED, "boom");
        x[0] = 7;
        h.submit(copy(type, x, x + 1));
        DistTaskId unwanted = h.event();
        CHECK_OK(dist_worker_cancel(h, unwanted));
        CHECK_STATUS(h.wait(unwanted), DIST_CANCELLED);
    })));
    CHECK_EQ(x[1], 7);
    CHECK_OK(w.drain());
}

TYPED_CASE(a_parent_fails_with_what_it_has_not_seen) {
    Worker w(pool(type, 2));
    Handle h = w;
    int *x = w.alloc(2);
    CHECK_ERROR(w.run(Task(THREAD, {}, [=](Call) {
        CHECK_STATUS(h.run(failing(type)), DIST_TASK_FAILED);
        h.submit(Task(type, {}, [](Call call) { return dist_call_fail(call, "unseen"); }));
    })), DIST_TASK_FAILED, "unseen");
    // It has seen the cause, but not that its own output is missing.
    CHECK_ERROR(w.run(Task(THREAD, {inout(x, 2)}, [=](Call) {
        DistTaskId cause = h.submit(failing(type, {out(x)}));
        h.submit(copy(type, x, x + 1));
        CHECK_STATUS(h.wait(cause), DIST_TASK_FAILED);
    })), DIST_TASK_FAILED, "boom");
}
