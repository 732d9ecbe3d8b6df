// Short tasks are posted to one child while their predecessors are still in another's ring. That must
// cost no promise. Whether a task is posted so depends on timing, so each case has many rounds.
#include "common.hpp"

namespace {

constexpr int ROUNDS = 12;

/// Has both children run tasks so short that the pool posts ahead.
void warm_up(Handle w, DistWorkerType type) {
    for (uint32_t i = 0; i < 40; i++) w.submit(Task(type, {}, [](Call) { spin_us(2); }).pin(i % 2));
    CHECK_OK(w.drain());
}

/// Submits `first` for child 0 and `second` for child 1, so that the pool finds them together.
std::pair<DistTaskId, DistTaskId> submit_pair(Handle w, Task first, Task second) {
    DistTaskId start = w.event(), earlier = w.submit(first.pin(0).after(start));
    DistTaskId later = w.submit(second.pin(1));
    w.complete(start);
    return {earlier, later};
}

}  // namespace

CHILD_CASE(children_release_each_other_while_the_host_collects_nothing) {
    cpu_set_t cpus;
    CHECK_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    if (CPU_COUNT(&cpus) < 2) skip("children wait for each other only if each has a CPU");
    Worker w(pool(type, 2));
    struct Round {
        Count *done;
        Count reported;
        bool was_done = false;
    };
    // It holds up the supervisor, and the test's own thread stays out of the library meanwhile.
    auto hold_up = [](void *user, DistTaskId, DistStatus, const char *) {
        Round &round = *static_cast<Round *>(user);
        for (int i = 0; i < 100 && !*round.done; i++) sleep_us(500);
        round.was_done = *round.done;
        round.reported.add();
    };
    for (double end = now_ms() + PATIENCE_MS;; CHECK(now_ms() < end)) {
        warm_up(w, type);
        Round round{w.alloc<Count>(), {}};
        int *x = w.alloc();
        DistTaskId start = w.event();
        w.submit(store(type, x, 1).pin(0).after(start).on_complete(hold_up, &round));
        w.submit(Task(type, {inout(x)}, [](Call) { spin_us(300); }).pin(0));
        for (int digit = 2; digit <= 7; digit++) w.submit(append(type, x, digit).pin((digit + 1) % 2));
        w.submit(counting(type, round.done, {in(x)}).pin(1));
        w.complete(start);
        round.reported.await(1);
        CHECK_OK(w.drain());
        CHECK_EQ(*x, 1234567);
        if (round.was_done) break;
    }
}

CHILD_CASE(a_task_never_follows_a_failure_or_a_death_in_another_child) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>();
    for (int round = 0; round < 2 * ROUNDS; round++) {
        warm_up(w, type);
        int *x = w.alloc();
        Task fails(type, {out(x)}, [=](Call call) {
            if (round % 2) _exit(1);
            return dist_call_fail(call, "boom");
        });
        auto [earlier, later] = submit_pair(w, fails, counting(type, runs, {in(x)}));
        // These take the failed task's child past the position that the other waited for.
        for (int i = 0; i < 4; i++) w.submit(nop(type).pin(0));
        CHECK_STATUS(w.wait(later), DIST_CANCELLED);
        CHECK_STATUS(w.drain(), round % 2 ? DIST_WORKER_DIED : DIST_TASK_FAILED);
    }
    CHECK_EQ(*runs, 0);
}

CHILD_CASE(a_task_follows_the_retry_of_a_predecessor_in_another_child) {
    Worker w(pool(type, 2));
    for (int round = 0; round < 2 * ROUNDS; round++) {
        warm_up(w, type);
        int *x = w.alloc(), *y = w.alloc(), *attempts = w.alloc();
        Task flaky(type, {out(x)}, [=](Call call) {
            *x = ++*attempts;
            if (*x == 1 && round % 2) _exit(1);
            return *x == 1 ? dist_call_fail(call, "boom") : 0;
        });
        submit_pair(w, flaky.retries(1), copy(type, x, y));
        for (int i = 0; i < 4; i++) w.submit(nop(type).pin(0));
        CHECK_OK(w.drain());
        CHECK_EQ(*y, 2);
    }
}

CHILD_CASE(a_task_never_follows_a_cancelled_one_in_another_child) {
    Worker w(pool(type, 2));
    Count *runs = w.alloc<Count>();
    for (int round = 0; round < ROUNDS; round++) {
        warm_up(w, type);
        int *x = w.alloc();
        Gate *gate = w.gate();
        // In every other round it is cancelled before it starts.
        if (round % 2) w.submit(gated(type, gate).pin(0));
        auto [earlier, later] = submit_pair(w, stoppable(type, gate, {out(x)}), counting(type, runs, {in(x)}));
        gate->await();
        CHECK_OK(dist_worker_cancel(w, earlier));
        gate->open();
        for (int i = 0; i < 4; i++) w.submit(nop(type).pin(0));
        CHECK_STATUS(w.wait(later), DIST_CANCELLED);
        CHECK_STATUS(w.drain(), DIST_CANCELLED);
    }
    CHECK_EQ(*runs, 0);
}

CHILD_CASE(a_ready_task_does_not_wait_behind_one_that_waits_for_a_long_one) {
    Worker w(pool(type, 2));
    for (int round = 0; round < ROUNDS; round++) {
        warm_up(w, type);
        int *x = w.alloc(), *y = w.alloc();
        Count *runs = w.alloc<Count>();
        Gate *gate = w.gate();
        submit_pair(w, Task(type, {out(x)}, [=](Call) { gate->pass(), *x = 5; }), copy(type, x, y));
        for (int i = 0; i < 6; i++) w.submit(round % 2 ? counting(type, runs).pin(1) : counting(type, runs));
        runs->await(6);
        gate->open();
        CHECK_OK(w.drain());
        CHECK_EQ(*y, 5);
    }
}
