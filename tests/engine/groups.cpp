// Promise 6: a group holds its workers at once and is one node.
#include <sched.h>

#include <algorithm>

#include "common.hpp"

TYPED_CASE(members_run_at_once_on_distinct_workers) {
    Worker w(pool(type, 3));
    Count *barrier = w.alloc<Count>();
    int *where = w.alloc(3);
    CHECK_OK(w.run(Task(type, {out(where, 3)}, [=](Call call) {
        CHECK_EQ(call->group_size, 3);
        arg(call)[call->rank] = 1 << call->worker_index;
        for (uint32_t round = 1; round <= 10; round++) barrier->meet(3 * round);
    }).group(3)));
    CHECK(where[0] + where[1] + where[2] == 7 && (where[0] | where[1] | where[2]) == 7);
}

TYPED_CASE(successors_wait_for_the_last_member) {
    Worker w(pool(type, 3));
    Gate *gate = w.gate();
    int *x = w.alloc();
    w.submit(Task(type, {inout(x)}, [=](Call call) {
        if (call->rank == 1) gate->pass(), *x = 1;
    }).group(2));
    DistTaskId successor = w.submit(append(type, x, 2));
    gate->await();
    CHECK_STATUS(dist_worker_wait(w, successor, 40), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 12);
    CHECK_EQ(w.counters().succeeded, 2);
}

TYPED_CASE(members_share_one_staged_copy_and_one_new_buffer) {
    Worker w(pool(type, 3));
    Count *barrier = w.alloc<Count>();
    int heap[3] = {};
    Task task(type, {inout(heap, 3), fresh(3 * sizeof(int))}, [=](Call call) {
        arg(call)[call->rank] = int(call->rank) + 1;
        barrier->meet(3);
        arg(call, 1)[call->rank] = arg(call)[(call->rank + 1) % 3];
    });
    CHECK_OK(w.run(task.group(3)));
    const int *made = static_cast<int *>(task.args[1].ptr);
    CHECK(heap[0] == 1 && heap[1] == 2 && heap[2] == 3);
    CHECK(made[0] == 2 && made[1] == 3 && made[2] == 1);
}

TYPED_CASE(split_arguments_give_each_member_its_own) {
    Worker w(pool(type, 2));
    int from[2] = {10, 20}, *arena = w.alloc();
    Task task(type, {in(from), out(arena), in(from + 1), fresh(4)}, [](Call call) {
        CHECK_EQ(call->num_args, 2);
        *arg(call, 1) = *arg(call, 0) + int(call->rank);
    });
    CHECK_OK(w.run(task.group(2).split()));
    CHECK_EQ(*arena, 10);
    CHECK_EQ(*static_cast<int *>(task.args[3].ptr), 21);
}

TYPED_CASE(a_pinned_group_takes_consecutive_workers) {
    Worker w(pool(type, 4));
    Count *barrier = w.alloc<Count>();
    Gate *gate = w.gate();
    for (uint32_t outside : {0, 3}) w.submit(gated(type, gate).pin(outside));
    gate->await(2);
    CHECK_OK(w.run(Task(type, {}, [=](Call call) { CHECK_EQ(call->worker_index, 1 + call->rank), barrier->meet(2); }).group(2).pin(1)));
    gate->open();
}

TYPED_CASE(competing_groups_never_deadlock) {
    Worker w(pool(type, 4));
    auto submitter = [&] {
        Count *barriers = w.alloc<Count>(100);
        for (uint32_t i = 0; i < 100; i++) {
            uint32_t size = 1 + i * 7 % 4;
            Task task = meeting(type, barriers + i, size).group(size).priority(int(i % 3));
            w.submit(i % 5 < 2 ? task.pin(i % (5 - size)) : task);
        }
        CHECK_OK(dist_worker_drain(w));
        for (uint32_t i = 0; i < 100; i++) CHECK_EQ(barriers[i], 1 + i * 7 % 4);
    };
    Thread a(submitter), b(submitter);
}

TYPED_CASE(a_stream_of_small_tasks_does_not_starve_a_group) {
    Worker w(pool(type, 2).set(&Config::window, 32));
    Count *barrier = w.alloc<Count>();
    Task small(type, {}, [](Call) { sleep_us(100); });
    for (int i = 0; i < 20; i++) w.submit(small);
    DistTaskId group = w.submit(meeting(type, barrier, 2).group(2));
    for (int i = 0; w.poll(group) == DIST_NOT_READY; i++) CHECK(i < 5000), w.submit(small);
    CHECK_OK(w.drain());
}

TYPED_CASE(a_failing_member_stops_the_others) {
    Worker w(pool(type, 3));
    Count *barrier = w.alloc<Count>();
    int *x = w.alloc();
    DistTaskId group = w.submit(Task(type, {out(x)}, [=](Call call) {
        barrier->meet(3);
        if (call->rank == 1) return dist_call_fail(call, "the cause");
        run_until_stopped(call);
        return dist_call_fail(call, "a consequence");
    }).group(3));
    CHECK_ERROR(w.wait(group), DIST_TASK_FAILED, "the cause");
    CHECK_STATUS(w.run(nop(type, {in(x)})), DIST_CANCELLED);
    CHECK_OK(w.run(meeting(type, barrier, 6).group(3)));
}

CHILD_CASE(members_stuck_on_a_dead_peer_are_killed) {
    Worker w(pool(type, 3));
    Count *barrier = w.alloc<Count>();
    CHECK_STATUS(w.run(Task(type, {}, [=](Call call) {
        barrier->meet(3);
        if (call->rank == 2) raise(SIGKILL);
        sleep_ms(2 * PATIENCE_MS);
    }).group(3)), DIST_WORKER_DIED);
    CHECK_OK(w.run(meeting(type, barrier, 6).group(3)));
    CHECK_EQ(w.counters().respawned, 3);
}

TYPED_CASE(a_task_that_no_pool_could_run_is_refused) {
    Worker w(pool(type, 2));
    CHECK_STATUS(w.try_submit(nop(type).group(3)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(w.try_submit(nop(type).group(2).pin(1)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(w.try_submit(nop(type).pin(2)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(w.try_submit(nop(type == SUB ? CHIP : SUB)), DIST_INVALID_ARGUMENT);
    CHECK_OK(w.run(nop(type).group(2).pin(0)));
}

CASE(a_failed_member_ends_the_waits_of_the_others_for_what_they_nested) {
    Worker w(Config(2));
    Handle h = w;
    Count nested;
    Task task(THREAD, {}, [h, &nested](Call call) {
        if (call->rank == 0) return nested.await(1), dist_call_fail(call, "boom");
        DistTaskId from_peer = h.event();
        nested.add();
        CHECK_STATUS(h.wait(from_peer), DIST_CANCELLED);
        return 0;
    });
    CHECK_ERROR(w.run(task.group(2)), DIST_TASK_FAILED, "boom");
}

CASE(a_waiting_caller_is_a_member_only_of_its_own_groups) {
    // With a member for each CPU, the last one is kept for the caller.
    cpu_set_t cpus;
    CHECK_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    const uint32_t size = std::max(2, CPU_COUNT(&cpus));
    Worker w{Config(size)};
    const int caller = thread_id();
    for (int round = 0; round < 50; round++) {
        Count *barrier = w.alloc<Count>();
        CHECK_OK(dist_worker_wait(w, w.submit(meeting(THREAD, barrier, size).group(size)), 0));
        CHECK_EQ(*barrier, size);

        // This one starts although nobody waits for it.
        Gate *gate = w.gate();
        DistTaskId event = w.event();
        Thread completer([&] { gate->await(size), w.complete(event); });
        w.submit(Task(THREAD, {}, [=](Call) { CHECK(thread_id() != caller), gate->pass(); }).group(size));
        if (round % 2) CHECK_OK(dist_worker_wait(w, event, 0));
        completer.join();
        gate->open();
        CHECK_OK(w.drain());
    }
}

CASE(a_member_on_a_draining_caller_can_lend_its_permit) {
    Worker w(Config(2));
    Handle handle = w;
    for (int round = 0; round < 300; round++) {
        Count *barrier = w.alloc<Count>();
        for (int i = 0; i < round % 4; i++) w.submit(Task(THREAD, {}, [](Call) { spin_us(20); }));
        w.submit(Task(THREAD, {}, [=](Call call) {
            // A waiting task does not run one with a priority, so that needs a third thread.
            if (call->rank == uint32_t(round / 4 % 2))
                CHECK_OK(handle.wait(handle.submit(Task(THREAD, {}, [](Call) {}).priority(1))));
            barrier->meet(2);
        }).group(2));
        CHECK_OK(dist_worker_drain(w));
    }
}
