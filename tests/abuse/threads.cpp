// A worker belongs to the process, not to a thread, and several can share one.
#include "abuse.hpp"

CASE(create_starts_nothing) {
    const Footprint before;
    Worker w(Config(2, 2), UNSTARTED);
    CHECK_EQ(count_threads(), before.threads);
    CHECK(!has_child());
}

// PR_SET_PDEATHSIG alone would kill the children with the thread that forked them.
CASE(init_from_a_thread_that_ends) {
    Worker w(pool(SUB, 2), UNSTARTED);
    Thread([&] { w.init(); }).join();
    settle();
    CHECK_OK(w.run(nop(SUB).group(2)));
    CHECK_EQ(w.counters().respawned, 0);
    check_replaces(w, SUB);
    Thread([&] { w.destroy(); }).join();
}

CASE(a_thread_ends_with_its_tasks_unfinished_and_a_scope_open) {
    Worker w(pool(SUB, 1));
    Gate *gate = w.gate();
    Number *runs = w.alloc<Number>();
    Thread([&] {
        CHECK_OK(dist_worker_scope_begin(w));
        w.submit(gated(SUB, gate, {inout(runs), fresh(64)}));
        w.submit(counted(THREAD, runs, {inout(runs)}));
    }).join();
    gate->open();
    EVENTUALLY(*runs == 1);
    check_usable(w, SUB);
}

CASE(several_workers_are_independent) {
    Worker first(pool(SUB, 2)), second(pool(SUB, 2)), third(pool(CHIP, 1));
    // One worker's arena is ordinary memory to another.
    int *value = second.alloc();
    CHECK_OK(first.run(Task(SUB, {inout(value)}, [](Call call) { *arg(call) += 5; })));
    CHECK_EQ(*value, 5);
    check_replaces(second, SUB);
    CHECK_EQ(first.counters().respawned, 0);

    // The later workers' children must hold nothing that keeps the first one's alive.
    int child = first.pid(SUB), origin = parent_of(child);
    first.destroy();
    CHECK(!is_alive(child) && !is_alive(origin));
    check_replaces(second, SUB);
    check_replaces(third, CHIP);
}

CASE(workers_start_and_end_at_once_on_several_threads) {
    auto lives = [] {
        for (int i = 0; i < 10; i++) check_replaces(Worker(pool(SUB, 2)), SUB);
    };
    for (const Thread &thread : {Thread(lives), Thread(lives), Thread(lives), Thread(lives)}) thread.join();
}

TYPED_CASE(a_task_has_a_worker_of_its_own) {
    Worker w(pool(type, 1));
    CHECK_OK(w.run(Task(type, {}, [](Call) { check_replaces(Worker(pool(SUB, 1)), SUB); })));
}

CASE(many_lives_leave_nothing) {
    for (int i = 0; i < 50; i++) {
        const Footprint before;
        check_usable(Worker(Config(2, 1, 1)), i % 2 ? SUB : CHIP);
        before.check_nothing_left();
    }
}
