// More workers than CPUs, and many threads calling at once.
#include <sched.h>

#include "abuse.hpp"

namespace {

constexpr int CALLERS = 8;

void use_one_cpu() {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(sched_getcpu(), &set);
    CHECK_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

template <class Body> void on_each_caller(Body body) {
    Count barrier;
    std::vector<Thread> threads;
    for (int caller = 0; caller < CALLERS; caller++)
        threads.emplace_back([&, caller] { barrier.meet(CALLERS), body(caller); });
    for (const Thread &thread : threads) thread.join();
}

/// Depends on the order: it succeeds only on the value that it expects.
Task step(DistWorkerType type, int *own, int expected, int *common) {
    return Task(type, {inout(own), inout(common)}, [expected](Call call) {
        ++*arg(call, 1);
        return (*arg(call))++ != expected;
    });
}

void call_from_many_threads(const Config &config, int rounds) {
    Worker w(config);
    int *common = w.alloc(2);
    on_each_caller([&](int caller) {
        int staged = 0, *own = caller % 2 ? &staged : w.alloc();
        for (int i = 0; i < rounds; i++) {
            CHECK_OK(dist_worker_scope_begin(w));
            w.submit(nop(i % 2 ? SUB : THREAD, {fresh(100 + i), in(own)}));
            CHECK_OK(dist_worker_scope_end(w));
            DistTaskId id = w.submit(step(i % 3 == 0 ? THREAD : i % 3 == 1 ? SUB : CHIP, own, i, common + caller / 4));
            switch ((i + caller) % 23) {
            case 0: CHECK_OK(dist_worker_wait(w, id, 0)); break;
            case 5: CHECK_OK(w.wait(id)); break;
            case 10: CHECK_OK(dist_worker_drain(w)); break;
            case 15: CHECK_OK(w.drain()); break;
            default: continue;
            }
            CHECK_EQ(*own, i + 1);
        }
        CHECK_OK(w.drain());
    });
    CHECK(common[0] == 4 * rounds && common[1] == 4 * rounds);
    CHECK_EQ(w.counters().succeeded, 2 * CALLERS * rounds);
}

}  // namespace

TYPED_CASE(sixteen_workers_on_one_cpu) {
    use_one_cpu();
    Worker w(pool(type, 16));
    int *cells = w.alloc(32);
    Count *barrier = w.alloc<Count>();
    for (int round = 0; round < 100; round++) {
        // The pinning makes each chain hop from worker to worker.
        for (int chain = 0; chain < 16; chain++) {
            Task task = step(type, cells + chain, round, cells + 16 + chain);
            w.submit(chain % 2 ? task : task.pin((chain + round) % 16));
        }
        if (round % 10 == 0)
            w.submit(Task(type, {inout(cells, 32)}, [=](Call) { barrier->meet(16 * (round / 10 + 1)); }).group(16));
    }
    CHECK_OK(w.drain());
    for (int i = 0; i < 32; i++) CHECK_EQ(cells[i], 100);
    if (type != THREAD) check_replaces(w, type);
}

CASE(eight_callers) { call_from_many_threads(Config(2, 2, 2), 500); }
CASE(eight_callers_at_a_small_window) { call_from_many_threads(Config(1, 1, 1).set(&Config::window, 3), 200); }

CASE(eight_callers_that_never_help) {
    call_from_many_threads(Config(2, 2, 2).set(&Config::flags, DIST_CONFIG_NO_HELPING), 200);
}

CASE(eight_callers_on_one_cpu) {
    use_one_cpu();
    call_from_many_threads(Config(4, 6, 6), 100);
}

FULL_CASE(eight_callers_for_long) {
    for (uint32_t window : {1, 64, 0}) call_from_many_threads(Config(3, 3, 3).set(&Config::window, window), 20000);
}

CASE(eight_callers_kill_cancel_and_dump) {
    constexpr int ROUNDS = 60;
    Worker w(Config(2, 3));
    on_each_caller([&](int caller) {
        Number *runs = w.alloc<Number>(ROUNDS);
        for (int i = 0; i < ROUNDS; i++) {
            DistTaskId id = w.submit(counted(SUB, runs + i));
            bool cancel = (i + caller) % 5 == 0;
            if (cancel) CHECK_OK(dist_worker_cancel(w, id));
            if ((i + caller) % 13 == 0) CHECK_STATUS(w.run(fatal(SUB)), DIST_WORKER_DIED);
            if (i % 7 == 0) CHECK_OK(dist_worker_dump(w, [](void *, const char *, size_t) {}, nullptr));
            DistStatus status = w.wait(id);
            CHECK(is_one_of(status, {DIST_OK, cancel ? DIST_CANCELLED : DIST_OK}));
            CHECK(status == DIST_OK ? runs[i] == 1 : runs[i] <= 1);
        }
    });
    CHECK(is_one_of(w.drain(), {DIST_WORKER_DIED, DIST_CANCELLED}));
    check_usable(w, SUB);
}
