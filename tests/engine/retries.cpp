// Tasks that ask to be run again.
#include "common.hpp"

namespace {

/// Doubles its input, after `bad` attempts that spoil the output and then go wrong as `mishap` does.
Task flaky(DistWorkerType type, const int *from, int *to, Count *attempts, uint32_t bad, DistTaskFn mishap) {
    return Task(type, {in(from), out(to)}, [=](Call call) {
        CHECK(!dist_call_should_stop(call));
        *arg(call, 1) = -1;
        if (attempts->add() < bad) return mishap(call);
        *arg(call, 1) = 2 * *arg(call, 0);
        return 0;
    });
}

int32_t fails(Call call) { return dist_call_fail(call, "not this time"); }

}  // namespace

TYPED_CASE(successors_see_only_the_attempt_that_succeeds) {
    Worker w(pool(type, 2));
    int heap[3] = {};
    for (int *x : {w.alloc(3), +heap}) {
        Count *attempts = w.alloc<Count>();
        x[0] = 21;
        w.submit(flaky(type, x, x + 1, attempts, 2, fails).retries(2));
        w.submit(copy(type, x + 1, x + 2));
        w.submit(store(type, x, 0));
        CHECK_OK(w.drain());
        CHECK(*attempts == 3 && x[2] == 42);
    }
    CHECK(w.counters().retried == 4 && w.counters().failed == 0);
}

TYPED_CASE(the_failure_stands_when_they_run_out) {
    Worker w(pool(type, 2));
    int *x = w.alloc(2);
    for (uint32_t retries : {0, 3}) {
        Count *attempts = w.alloc<Count>();
        w.submit(flaky(type, x, x + 1, attempts, 100, fails).retries(retries));
        CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "not this time");
        CHECK_EQ(*attempts, retries + 1);
    }
    CHECK_EQ(w.counters().failed, 2);
}

CHILD_CASE(a_death_is_retried) {
    Worker w(pool(type, 1));
    int x[2] = {4, 0};
    Count *attempts = w.alloc<Count>();
    CHECK_OK(w.run(flaky(type, x, x + 1, attempts, 10, [](Call) { return raise(SIGKILL); }).retries(10)));
    CHECK(x[1] == 8 && *attempts == 11 && w.counters().respawned == 10);
}

TYPED_CASE(a_timeout_is_retried_with_a_new_clock) {
    Worker w(pool(type, 1));
    int x[2] = {4, 0};
    Count *attempts = w.alloc<Count>();
    CHECK_OK(w.run(flaky(type, x, x + 1, attempts, 1, [](Call call) { return run_until_stopped(call), 0; }).timeout(300).retries(3)));
    CHECK(x[1] == 8 && *attempts >= 2);
}

TYPED_CASE(a_group_is_retried_whole) {
    Worker w(pool(type, 2));
    Count *arrivals = w.alloc<Count>();
    CHECK_OK(w.run(Task(type, {}, [=](Call call) {
        uint32_t attempt = arrivals->add() / 2;
        arrivals->await(2 * attempt + 2);
        return attempt == 0 && call->rank == 1;
    }).group(2).retries(1)));
    CHECK_EQ(*arrivals, 4);
}

CASE(a_task_whose_input_failed_is_not_tried) {
    Worker w;
    int *x = w.alloc();
    Count *runs = w.alloc<Count>();
    w.submit(failing(THREAD, {out(x)}));
    CHECK_STATUS(w.run(counting(THREAD, runs, {in(x)}).retries(3)), DIST_CANCELLED);
    CHECK(*runs == 0 && w.counters().retried == 0);
}

CASE(are_only_for_tasks_that_read_no_byte_they_write) {
    Worker w;
    char *x = w.alloc<char>(256);
    CHECK_STATUS(w.try_submit(nop(THREAD, {inout(x)}).retries(1)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(w.try_submit(nop(THREAD, {in(x, 8), out(x + 7, 8)}).retries(1)), DIST_INVALID_ARGUMENT);
    CHECK_OK(w.run(nop(THREAD, {tile(x, 8, 4, 32, DIST_IN), tile(x + 8, 8, 4, 32, DIST_OUT)}).retries(1)));
}
