// Promises 6 and 8 among children: groups beside long, pinned, nested and urgent tasks.
#include "common.hpp"

CHILD_CASE(a_group_passes_any_number_that_wait_for_a_busy_child) {
    Worker w(pool(type, 4));
    Gate *gate = w.gate();
    Count *barrier = w.alloc<Count>();
    w.submit(gated(type, gate).pin(0));
    gate->await();
    for (int i = 0; i < 100; i++) w.submit(nop(type).group(2 + i % 3).pin(0)), w.submit(nop(type).group(4));
    CHECK_OK(w.run(meeting(type, barrier, 2).group(2).pin(2)));
    CHECK_OK(w.run(meeting(type, barrier, 5).group(3)));
    gate->open();
    CHECK_OK(w.drain());
}

CHILD_CASE(small_tasks_do_not_starve_a_group_behind_one_that_cannot_start) {
    Worker w(pool(type, 4).set(&Config::window, 32));
    Gate *gate = w.gate();
    w.submit(gated(type, gate).pin(0));
    gate->await();
    w.submit(nop(type).group(2).pin(0));
    const auto small = [&](int i) { w.submit(Task(type, {}, [](Call) { sleep_us(100); }).pin(2 + i % 2)); };
    for (int i = 0; i < 20; i++) small(i);
    DistTaskId group = w.submit(nop(type).group(2).pin(2));
    for (int i = 0; w.poll(group) == DIST_NOT_READY; i++) CHECK(i < 5000), small(i);
    gate->open();
    CHECK_OK(w.drain());
}

CHILD_CASE(nested_and_pinned_groups_never_deadlock) {
    Worker w(pool(type, 4));
    Handle h = w;
    for (uint32_t i = 0; i < 60; i++) {
        Count *barriers = w.alloc<Count>(3);
        const auto group = [=](uint32_t which) {
            const uint32_t size = 2 + (i + which) % 3;
            Task task = meeting(type, barriers + which, size).group(size).priority(int(i % 3));
            return (i + which) % 2 ? task.pin(i / 2 % (5 - size)) : task;
        };
        w.submit(group(2));
        w.submit(Task(THREAD, {}, [=](Call call) { CHECK_OK(h.run(group(call->rank))); }).group(1 + i % 2));
    }
    CHECK_OK(w.drain());
}

CHILD_CASE(nested_pinned_tasks_and_groups_start_by_priority) {
    Worker w(pool(type, 2));
    Handle h = w;
    for (uint32_t size : {1, 2}) {
        Gate *gate = w.gate();
        int *order = w.alloc();
        w.submit(gated(type, gate).pin(0));
        gate->await();
        w.submit(Task(THREAD, {}, [=](Call) {
            for (int priority : {2, 5, 1, 6, 3, 4}) {
                Task task(type, {}, [=](Call call) { call->rank == 0 ? void(*order = *order * 10 + priority) : void(); });
                h.submit(task.pin(0).group(size).priority(priority));
            }
            gate->open();
        }));
        CHECK_OK(w.drain());
        CHECK_EQ(*order, 654321);
    }
}
