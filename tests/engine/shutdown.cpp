// dist_worker_destroy. The arena goes with the worker, so these cases keep their gates elsewhere.
#include <sys/mman.h>

#include "common.hpp"

namespace {

template <class T>
T *shared() {
    void *mapping = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(mapping != MAP_FAILED);
    return static_cast<T *>(mapping);
}

}  // namespace

TYPED_CASE(submitted_tasks_finish_within_the_grace) {
    int x = 0;
    Worker w(pool(type, 2).set(&Config::grace_ms, PATIENCE_MS));
    w.submit(Task(type, {inout(&x)}, [](Call) { sleep_ms(30); }));
    for (int i = 0; i < 100; i++) w.submit(increment(type, &x));
    w.destroy();
    CHECK_EQ(x, 100);
}

TYPED_CASE(after_the_grace_the_rest_is_stopped) {
    Gate *gate = shared<Gate>();
    Count *runs = shared<Count>();
    Worker w(pool(type, 1).set(&Config::grace_ms, 300));
    w.submit(Task(type, {}, [=](Call call) {
        gate->arrived.add();
        if (type == THREAD) run_until_stopped(call);
        else sleep_ms(2 * PATIENCE_MS);
    }));
    gate->await();
    w.submit(counting(type, runs));
    double start = now_ms();
    w.destroy();
    CHECK(now_ms() - start >= 299 && now_ms() - start < PATIENCE_MS);
    CHECK_EQ(*runs, 0);
}

TYPED_CASE(tasks_that_only_wait_for_events_get_no_grace) {
    Count *runs = shared<Count>();
    Worker w(pool(type, 1).set(&Config::grace_ms, 2 * PATIENCE_MS));
    w.submit(counting(type, runs).after(w.event()));
    double start = now_ms();
    w.destroy();
    CHECK(now_ms() - start < PATIENCE_MS && *runs == 0);
}

CASE(blocked_callers_return) {
    Worker w(Config(1, 1));
    Handle h = w;
    DistTaskId never = w.event();
    std::atomic<int> ids[2] = {};
    Thread waiter([&] { ids[0] = thread_id(), CHECK_STATUS(dist_worker_wait(h, never, 0), DIST_CANCELLED); });
    Thread drainer([&] { ids[1] = thread_id(), CHECK_STATUS(dist_worker_drain(h), DIST_CANCELLED); });
    for (auto &id : ids) EVENTUALLY(id && process_state(id) == 'S');
    settle();
    w.destroy();
}

CASE(a_thread_that_will_not_stop_is_logged_and_keeps_the_arena) {
    check_leaks = false;
    Log log(DIST_LOG_WARN);
    static Count survived;
    Worker w(Config(1).set(&Config::grace_ms, 20));
    Gate *gate = shared<Gate>();
    int *x = w.alloc();
    *x = 1;
    w.submit(Task(THREAD, {inout(x)}, [=](Call) { gate->pass(), CHECK_EQ(++*x, 2), survived.add(); }));
    gate->await();
    w.destroy();
    CHECK(log.has("\n"));
    gate->open();
    survived.await(1);
    settle();
}

CASE(many_short_lives_leave_nothing) {
    const Footprint before;
    for (int i = 0; i < 60; i++) {
        Worker w(Config(2, i % 3, i % 2), UNSTARTED);
        CHECK_OK(dist_worker_scope_begin(w));
        w.alloc();
        if (i % 5) w.init();
        if (i % 5 > 1) w.submit(nop(i % 2 ? CHIP : THREAD, {fresh(64)}));
        w.destroy();
        before.check_nothing_left();
    }
}
