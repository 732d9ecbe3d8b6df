// Promise 8: work goes on without the caller, and no ready task is stranded.
#include "common.hpp"

CASE(the_graph_advances_while_the_caller_is_elsewhere) {
    Worker w(Config(1, 2, 2));
    const DistWorkerType types[] = {SUB, CHIP, THREAD};
    int heap = 0, *arena = w.alloc();
    Count *done = w.alloc<Count>();
    Gate *gate = w.gate();
    w.submit(gated(SUB, gate, {inout(&heap), inout(arena)}));
    for (int i = 0; i < 300; i++) w.submit(increment(types[i % 3], i % 2 ? &heap : arena));
    w.submit(counting(CHIP, done, {in(&heap), in(arena)}));
    gate->open();
    done->await(1);
    CHECK_EQ(*arena, 150);
    CHECK_OK(w.drain());
    CHECK_EQ(heap, 150);
}

TYPED_CASE(a_lone_task_starts_with_no_further_call) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>();
    for (uint32_t i = 1; i <= 200; i++) {
        w.submit(counting(type, runs));
        runs->await(i);
        if (i % 4 == 0) CHECK_OK(dist_worker_drain(w));
        sleep_us(i % 50 * 10);
    }
}

TYPED_CASE(more_tasks_than_a_ring_holds_run_while_the_caller_is_elsewhere) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    w.submit(gated(type, gate));
    for (int i = 0; i < 10000; i++) w.submit(counting(type, runs));
    gate->open();
    runs->await(10000);
}

TYPED_CASE(tasks_queued_behind_a_long_one_are_taken_back) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>();
    for (uint32_t freed : {0, 1}) {
        Gate *gates = w.alloc<Gate>(2);
        for (uint32_t i : {0, 1}) w.submit(gated(type, gates + i)), gates[i].await();
        for (int i = 0; i < 100; i++) w.submit(counting(type, runs));
        gates[freed].open();
        runs->await(100 * (freed + 1));
        gates[1 - freed].open();
        CHECK_OK(w.drain());
    }
    CHECK_EQ(*runs, 200);
}

TYPED_CASE(a_chain_queued_behind_a_long_task_is_taken_back_in_order) {
    Worker w(pool(type, 2));
    Gate *gates = w.alloc<Gate>(2);
    Count *done = w.alloc<Count>();
    int *chains = w.alloc(4);
    for (uint32_t i : {0, 1}) w.submit(gated(type, gates + i)), gates[i].await();
    for (int digit = 1; digit <= 8; digit++)
        for (int i = 0; i < 4; i++) w.submit(append(type, chains + i, digit));
    w.submit(counting(type, done, {in(chains, 4)}));
    gates[1].open();
    done->await(1);
    for (int i = 0; i < 4; i++) CHECK_EQ(chains[i], 12345678);
    gates[0].open();
}

TYPED_CASE(the_successors_of_one_task_spread_over_idle_workers) {
    Worker w(pool(type, 3));
    Gate *gate = w.gate();
    Count *barrier = w.alloc<Count>();
    int *x = w.alloc();
    w.submit(gated(type, gate, {out(x)}));
    for (int i = 0; i < 3; i++) w.submit(meeting(type, barrier, 3, {in(x)}));
    gate->await();
    gate->open();
    barrier->await(3);
}

TYPED_CASE(a_task_is_reported_though_the_next_on_its_worker_is_long) {
    Worker w(pool(type, 1));
    Gate *first = w.gate(), *second = w.gate();
    DistTaskId id = w.submit(gated(type, first));
    w.submit(gated(type, second).after(id));
    first->open();
    second->await();
    CHECK_OK(w.wait(id));
    second->open();
}

CASE(a_childs_successor_starts_while_the_caller_runs_a_long_task) {
    Worker w(Config(1, 1, 1));
    Count *done = w.alloc<Count>();
    Gate *gate = w.gate();
    int *x = w.alloc();
    w.submit(gated(SUB, gate, {out(x)}));
    w.submit(counting(CHIP, done, {in(x)}));
    w.submit(Task(THREAD, {}, [=](Call) { gate->open(), done->await(1); }));
    CHECK_OK(dist_worker_drain(w));
}

CASE(blocking_tasks_amid_a_stream_of_short_ones_reach_every_child) {
    // Short tasks are kept to as many children as there are CPUs: here, one.
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    CHECK_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0);
    constexpr uint32_t CHILDREN = 5, ROUNDS = 12, STREAM = 2000;
    Worker w(pool(SUB, CHILDREN));
    int *chains = w.alloc(4);
    auto stream = [&] {
        for (uint32_t i = 0; i < STREAM; i++) w.submit(increment(SUB, chains + i % 4));
    };
    for (uint32_t round = 0; round < ROUNDS; round++) {
        Count *barrier = w.alloc<Count>();
        stream();
        if (round & 1) CHECK_OK(w.drain());
        for (uint32_t i = 0; i < CHILDREN; i++)
            w.submit(round & 2 ? meeting(SUB, barrier, CHILDREN, {in(chains)}) : meeting(SUB, barrier, CHILDREN));
        stream();
        if (round & 4) barrier->await(CHILDREN);
        CHECK_OK(w.drain());
    }
    for (int i = 0; i < 4; i++) CHECK_EQ(chains[i], 2 * ROUNDS * STREAM / 4);
}
