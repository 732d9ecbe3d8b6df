// dist_worker_counters.
#include "common.hpp"

CASE(start_at_zero) {
    Worker w(Config(1, 1).set(&Config::arena_bytes, 8 << 20));
    DistCounters expected = sized<DistCounters>(), counters = w.counters();
    expected.arena_bytes = 8 << 20;
    CHECK(std::memcmp(&counters, &expected, sizeof counters) == 0);
}

TYPED_CASE(tell_how_each_task_ended) {
    Worker w(pool(type, 2));
    Handle h = w;
    int *x = w.alloc();
    for (int i = 0; i < 5; i++) w.submit(nop(type));
    w.complete(w.event());
    w.submit(Task(THREAD, {}, [=](Call) { h.submit(nop(type)), h.submit(nop(type)); }));
    w.submit(failing(type, {out(x)}).retries(2));
    w.submit(stoppable(type, w.gate()).timeout(10));
    for (int i = 0; i < 3; i++) w.submit(nop(type, {in(x)}));
    CHECK_STATUS(w.try_submit(nop(type).group(3)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    DistCounters counters = w.counters();
    CHECK_EQ(counters.submitted, 14);
    CHECK_EQ(counters.succeeded, 9);
    CHECK_EQ(counters.failed, 2);
    CHECK_EQ(counters.cancelled, 3);
    CHECK_EQ(counters.retried, 2);
    CHECK_EQ(counters.running, 0);
}

CASE(running_counts_busy_workers_not_queued_tasks) {
    Worker w(Config(2, 2, 1));
    Gate *gate = w.gate();
    w.submit(gated(THREAD, gate));
    w.submit(gated(SUB, gate).group(2));
    w.submit(gated(CHIP, gate));
    gate->await(4);
    for (int i = 0; i < 10; i++) w.submit(nop(CHIP));
    CHECK_EQ(w.counters().running, 4);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().running, 0);
}

CASE(memory_in_use) {
    Worker w(Config(1, 1));
    Gate *gate = w.gate();
    char *buffer = w.alloc<char>(65), heap[1000] = {};
    CHECK_EQ(w.counters().arena_in_use, 64 + 128);
    CHECK_OK(dist_worker_free(w, buffer));
    w.submit(gated(SUB, gate, {in(heap, 1000)}));
    gate->await();
    CHECK_EQ(w.counters().arena_in_use, 64);
    CHECK(w.counters().staging_in_use >= 1000);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().staging_in_use, 0);
}
