// Promises 4 and 8 for waits: a wait runs what it needs and nothing else, and one that cannot end is refused.
#include <sys/resource.h>

#include "common.hpp"

namespace {

thread_local bool is_waiting;

/// A task that no wait may run.
Task unrelated(Gate *gate) {
    return Task(THREAD, {}, [=](Call) { CHECK(!is_waiting), gate->pass(); });
}

/// Short, but long enough for a waiter to look for work meanwhile.
Task slow(DistWorkerType type, int *x) {
    return Task(type, {inout(x)}, [](Call) { sleep_ms(2); });
}

template <class Wait>
DistStatus while_waiting(Wait wait) {
    is_waiting = true;
    DistStatus status = wait();
    is_waiting = false;
    return status;
}

}  // namespace

TYPED_CASE(a_wait_for_a_chain_or_a_job_runs_no_unrelated_task) {
    Worker w(Config(3, type == SUB, type == CHIP));
    int *x = w.alloc();
    for (int round = 0; round < 20; round++) {
        Job job(w);
        Gate *gate = w.gate();
        w.submit(slow(type, x).job(job));
        DistTaskId last = w.submit(increment(THREAD, x).job(job));
        w.submit(unrelated(gate).priority(round % 4 / 2));
        CHECK_OK(while_waiting([&] { return round % 2 ? dist_job_wait(job, 0) : dist_worker_wait(w, last, 0); }));
        gate->open();
        CHECK_OK(w.drain());
    }
}

CASE(a_drain_runs_no_later_task) {
    Worker w(Config(3));
    int *x = w.alloc();
    for (int round = 0; round < 20; round++) {
        Gate *gate = w.gate();
        uint64_t mark = 0;
        DistTaskId start = w.event(Task(CHIP, 0, {inout(x)}));
        w.submit(slow(THREAD, x));
        CHECK_STATUS(dist_worker_drain_until(w, &mark, 1), DIST_NOT_READY);
        w.complete(start);
        w.submit(unrelated(gate));
        CHECK_OK(while_waiting([&] { return dist_worker_drain_until(w, &mark, 0); }));
        gate->open();
        CHECK_OK(w.drain());
    }
}

CASE(a_submit_at_a_full_window_runs_no_task_of_another_client) {
    Worker w(Config(3).set(&Config::window, 4));
    int *x = w.alloc();
    for (int round = 0; round < 20; round++) {
        Job other(w);
        Gate *gate = w.gate();
        for (int i = 0; i < 3; i++) w.submit(slow(THREAD, x));
        w.submit(unrelated(gate).job(other));
        CHECK_OK(while_waiting([&] { return w.try_submit(nop(THREAD)); }));
        gate->open();
        CHECK_OK(w.drain());
    }
}

TYPED_CASE(a_wait_in_a_task_runs_no_sibling_that_it_does_not_need) {
    Worker w(Config(2, type == SUB, type == CHIP));
    Handle h = w;
    int *x = w.alloc();
    for (int pinned = 0; pinned < 2; pinned++) {
        Gate *gate = w.gate();
        CHECK_OK(w.run(Task(THREAD, {inout(x)}, [=](Call) {
            h.submit(slow(type, x));
            DistTaskId last = h.submit(increment(THREAD, x));
            h.submit(pinned ? unrelated(gate).pin(0) : unrelated(gate));
            CHECK_OK(while_waiting([&] { return dist_worker_wait(h, last, 0); }));
            gate->open();
        }).pin(0)));
    }
}

CASE(any_wait_runs_the_needed_tasks_that_are_pinned_to_its_thread) {
    Worker w(Config(2));
    Handle h = w;
    int *x = w.alloc();
    for (uint64_t ms : {0, 1, PATIENCE_MS}) {
        auto wait = [=](DistTaskId id) { EVENTUALLY(dist_worker_wait(h, id, ms) == DIST_OK); };
        CHECK_OK(w.run(Task(THREAD, {}, [=](Call) { wait(h.submit(nop(THREAD).pin(0))); }).pin(0)));

        // Behind others in the inbox, and needed only because a nested task on another thread waits for it.
        Gate *gate = w.gate();
        DistTaskId *last = w.alloc<DistTaskId>();
        w.submit(Task(THREAD, {}, [=](Call) {
            gate->pass();
            wait(h.submit(Task(THREAD, {}, [=](Call) { wait(*last); }).pin(1)));
        }).pin(0));
        gate->await();
        for (int i = 0; i < 30; i++) w.submit(nop(THREAD).pin(0));
        w.submit(increment(THREAD, x).pin(0));
        *last = w.submit(increment(THREAD, x));
        gate->open();
        CHECK_OK(w.drain());

        DistTaskId event = w.event();
        w.submit(Task(THREAD, {}, [=](Call) { wait(event); }).pin(0));
        w.submit(Task(THREAD, {}, [=](Call) { h.complete(event); }).pin(0));
        CHECK_OK(w.drain());
    }
}

CASE(a_wait_for_its_own_event_runs_the_pinned_task_that_completes_it) {
    Worker w(Config(2));
    Handle h = w;
    auto *event = w.alloc<std::atomic<DistTaskId>>();
    auto completer = [=] { return Task(THREAD, {}, [=](Call) { h.complete(event->exchange(0)); }).pin(0); };
    for (bool is_nested : {true, false}) {
        w.submit(Task(THREAD, {}, [=](Call) {
            DistTaskId own = *event = h.event();
            if (is_nested) h.submit(completer());
            CHECK_OK(dist_worker_wait(h, own, 0));
        }).pin(0));
        if (!is_nested) w.submit(completer());
        CHECK_OK(w.drain());
    }
}

CASE(tasks_that_wait_for_what_is_pinned_to_each_other_s_thread_both_end) {
    Worker w(Config(2));
    Handle h = w;
    DistTaskId start = w.event(), *ids = w.alloc<DistTaskId>(2);
    Count *barrier = w.alloc<Count>();
    for (uint32_t i = 0; i < 2; i++) {
        ids[i] = w.submit(nop(THREAD).pin(1 - i).after(start));
        w.submit(Task(THREAD, {}, [=](Call) { barrier->meet(3), CHECK_OK(dist_worker_wait(h, ids[i], 0)); }).pin(i));
    }
    barrier->await(2);
    w.complete(start);
    barrier->add();
    CHECK_OK(w.drain());
}

CASE(an_allocation_runs_the_pinned_task_that_makes_room_and_is_refused_if_a_group_would_have_to) {
    Worker w(Config(2).set(&Config::arena_bytes, 1 << 20));
    Handle h = w;
    for (uint32_t members : {1, 2}) {
        Gate gate, *passed = &gate;
        char *buffer = w.alloc<char>(700000);
        w.submit(Task(THREAD, {}, [=](Call) {
            passed->pass();
            void *room = nullptr;
            CHECK_STATUS(dist_worker_alloc(h, 700000, &room), members == 1 ? DIST_OK : DIST_OUT_OF_MEMORY);
            CHECK_OK(dist_worker_free(h, room));
        }).pin(0));
        gate.await();
        w.submit(nop(THREAD, {in(buffer)}).pin(0).group(members));
        CHECK_OK(dist_worker_free(w, buffer));
        gate.open();
        CHECK_OK(w.drain());
    }
}

CASE(of_tasks_that_wait_for_each_other_one_is_refused_with_the_cycle) {
    Worker w(Config(4));
    Handle h = w;
    for (uint32_t size : {2, 3, 12})
        for (bool through_a_child : {false, true}) {
            DistTaskId start = w.event(), *ids = w.alloc<DistTaskId>(size);
            Count *refused = w.alloc<Count>();
            for (uint32_t i = 0; i < size; i++) {
                auto wait = [=](Call) {
                    if (dist_worker_wait(h, ids[(i + 1) % size], 0) == DIST_OK) return;
                    CHECK_CONTAINS(dist_last_error(), "cannot end");
                    CHECK_CONTAINS(dist_last_error(), "which needs task");
                    refused->add();
                };
                auto parent = [=](Call) { CHECK_OK(dist_worker_wait(h, h.submit(Task(THREAD, {}, wait).priority(1)), 0)); };
                ids[i] = w.submit((through_a_child ? Task(THREAD, {}, parent) : Task(THREAD, {}, wait)).after(start));
            }
            w.complete(start);
            CHECK_OK(w.drain());
            CHECK_EQ(*refused, 1);
        }
}

CASE(a_group_passes_those_that_wait_for_a_busy_or_blocked_thread) {
    Worker w(Config(4));
    Handle h = w;
    Gate *gate = w.gate();
    Count *barrier = w.alloc<Count>(2);
    w.submit(Task(THREAD, {}, [=](Call) {
        gate->pass();
        CHECK_OK(dist_worker_wait(h, h.submit(meeting(THREAD, barrier, 2).group(2)), 0));
    }).pin(0));
    gate->await();
    for (int i = 0; i < 1000; i++) w.submit(nop(THREAD).group(2).pin(0));
    w.submit(nop(THREAD).group(4));
    CHECK_OK(w.run(meeting(THREAD, barrier + 1, 2).group(2).pin(2)));
    gate->open();
    CHECK_OK(w.drain());
}

CASE(nested_pinned_tasks_and_groups_go_by_priority) {
    Worker w(Config(2));
    Handle h = w;
    int *order = w.alloc();
    for (uint32_t members : {1, 2}) {
        *order = 0;
        CHECK_OK(w.run(Task(THREAD, {}, [=](Call) {
            for (int priority : {2, 5, 1, 6, 3, 4}) {
                Task task(THREAD, {}, [=](Call call) { if (call->rank == 0) *order = 10 * *order + priority; });
                h.submit((members == 1 ? task.pin(0) : task.group(2)).priority(priority));
            }
        }).pin(0)));
        CHECK_EQ(*order, 654321);
    }
}

CASE(an_end_wakes_only_the_tasks_that_wait_for_it) {
    Worker w(Config(2));
    Handle h = w;
    constexpr int BLOCKED = 200;
    Count *waiting = w.alloc<Count>();
    DistTaskId last = w.event();
    for (int i = 0; i < BLOCKED; i++)
        w.submit(Task(THREAD, {}, [=](Call) {
            rusage before, after;
            getrusage(RUSAGE_THREAD, &before);
            waiting->add();
            CHECK_OK(dist_worker_wait(h, last, 0));
            getrusage(RUSAGE_THREAD, &after);
            CHECK(after.ru_nvcsw - before.ru_nvcsw < 50);
        }));
    waiting->await(BLOCKED);
    for (int i = 0; i < 200; i++) CHECK_OK(w.run(Task(THREAD, {}, [](Call) { sleep_us(300); })));
    w.complete(last);
    CHECK_OK(w.drain());
}

CASE(the_interrupt_hook_ends_each_blocked_call_and_changes_nothing) {
    Worker w(Config(1).set(&Config::window, 2).set(&Config::arena_bytes, 1 << 20));
    int calls = 0;
    auto hook = [](void *calls) { return ++*static_cast<int *>(calls) % 2 == 0; };
    CHECK_STATUS(dist_worker_set_interrupt_hook(w, nullptr, nullptr), DIST_INVALID_ARGUMENT);
    CHECK_OK(dist_worker_set_interrupt_hook(w, hook, &calls));
    CHECK_STATUS(dist_worker_set_interrupt_hook(w, hook, &calls), DIST_INVALID_ARGUMENT);
    Job job(w);
    char *buffer = w.alloc<char>(700000);
    DistTaskId event = w.event(Task(CHIP, 0, {in(buffer)}).job(job));
    CHECK_OK(dist_worker_free(w, buffer));
    void *room;
    CHECK_STATUS(dist_worker_wait(w, event, 0), DIST_INTERRUPTED);
    CHECK_STATUS(job.wait(), DIST_INTERRUPTED);
    CHECK_STATUS(w.drain(), DIST_INTERRUPTED);
    CHECK_STATUS(dist_worker_finish(w, 0), DIST_INTERRUPTED);
    CHECK_STATUS(w.try_submit(nop(THREAD)), DIST_INTERRUPTED);
    CHECK_STATUS(dist_worker_alloc(w, 700000, &room), DIST_INTERRUPTED);
    CHECK_EQ(calls, 12);
    w.complete(event, "late");
    CHECK_ERROR(job.wait(), DIST_TASK_FAILED, "late");
    CHECK_EQ(w.counters().submitted, 1);
}

CASE(finish_outlasts_the_grace_and_gives_up_only_on_events_that_stay_open) {
    Worker w(Config(2).set(&Config::grace_ms, 20));
    int *x = w.alloc();
    w.submit(Task(THREAD, {inout(x)}, [](Call) { sleep_ms(300); }));
    w.submit(increment(THREAD, x));
    w.submit(failing(THREAD));
    w.event(Task().timeout(600));
    CHECK_STATUS(dist_worker_finish(w, 1), DIST_NOT_READY);
    CHECK_OK(dist_worker_finish(w, 0));
    CHECK_EQ(*x, 1);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");

    Handle h = w;
    auto *on_device = w.alloc<std::atomic<DistTaskId>>();
    w.submit(Task(THREAD, {}, [=](Call) { *on_device = h.event(); }));
    CHECK_STATUS(dist_worker_finish(w, 300), DIST_NOT_READY);
    EVENTUALLY(*on_device);
    w.complete(*on_device);

    DistTaskId event = w.event(Task(CHIP, 0, {inout(x)}));
    w.submit(increment(THREAD, x));
    CHECK_ERROR(dist_worker_finish(w, 0), DIST_CANCELLED, "events");
    w.complete(event);
    CHECK_OK(dist_worker_finish(w, 0));
    CHECK_EQ(*x, 2);
}
