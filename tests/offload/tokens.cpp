// Tasks that finish later.
#include <utility>

#include "common.hpp"

namespace {

using Stop = const std::atomic<bool> &;

/// Its function counts itself in `launched`, and its kernel passes `gate` and then ends in `state`.
Task later(DistWorkerType type, Count *launched, Gate *gate, std::initializer_list<DistArg> args = {},
           DistTokenState state = DIST_TOKEN_DONE) {
    return Task(type, args, [=](Call call) {
        const DistArg first = call->num_args ? call->args[0] : DistArg{};
        TestDevice::here().launch(call, [=](Stop) {
            if (gate) gate->pass();
            if (first.bytes) ++*reinterpret_cast<int *>(TestDevice::bytes_of(first));
            return state;
        });
        launched->add();
    });
}

/// Its kernel ends when it has been asked to stop, and has then passed `gate`.
Task stoppable(DistWorkerType type, Count *launched, Gate *gate, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [=](Call call) {
        TestDevice::here().launch(call, [=](Stop stop) {
            EVENTUALLY(stop);
            return gate->pass(), DIST_TOKEN_DONE;
        });
        launched->add();
    });
}

}  // namespace

TYPED_CASE(a_task_ends_with_its_token) {
    Worker w(pool(type, 1));
    Count *launched = shared<Count>();
    int heap = 0, seen = 0;
    for (int *data : {&heap, w.alloc()}) {
        Gate *gate = shared<Gate>();
        const DistTaskId id = w.submit(later(type, launched, gate, {inout(data)}));
        const DistTaskId next = w.submit(peek(type, data, &seen, 1));
        gate->await();
        settle();
        CHECK(w.poll(id) == DIST_NOT_READY && w.poll(next) == DIST_NOT_READY);
        gate->open();
        CHECK_OK(w.wait(next));
        CHECK_EQ(std::exchange(seen, 0), 1);
    }
    CHECK_EQ(w.counters().submitted, 4);
    CHECK_ERROR(w.run(later(type, launched, nullptr, {}, DIST_TOKEN_FAILED)), DIST_TASK_FAILED, "the kernel has trapped");
    CHECK_ERROR(w.run(later(type, launched, nullptr, {}, DIST_TOKEN_STREAM_FAILED)), DIST_TASK_FAILED, "the kernel has trapped");
}

CASE(a_thread_runs_other_tasks_while_a_token_is_pending) {
    Worker w(Config(1));
    Gate *gate = shared<Gate>();
    w.submit(later(THREAD, shared<Count>(), gate));
    gate->await();
    CHECK_OK(w.run(nop(THREAD)));
    gate->open();
    CHECK_OK(w.drain());
}

CASE(streamed_successors_are_queued_behind_a_pending_token) {
    for (bool is_on_device : {false, true}) {
        DeviceWorker w(Config(2, 0, 2));
        Count *launched = shared<Count>();
        Gate *gate = shared<Gate>();
        int *data = w.alloc(), seen = 0;
        const DistArg arg = is_on_device ? on_device(inout(data)) : inout(data);
        for (int i = 0; i < 40; i++) w.submit(streamed(later(CHIP, launched, i ? nullptr : gate, {arg})));
        // One without the flag would read the bytes at once.
        w.submit(Task(CHIP, {arg}, [](Call call) { *TestDevice::arg(call) *= 2; }));
        w.submit(peek(THREAD, data, &seen, 1));
        launched->await(40);
        CHECK_EQ(w.counters().succeeded, 0);
        gate->open();
        CHECK_OK(w.drain());
        CHECK_EQ(seen, 80);
    }
}

CASE(a_late_failure_goes_to_the_right_task_or_to_all_in_flight) {
    for (bool is_on_device : {false, true})
        for (DistTokenState state : {DIST_TOKEN_FAILED, DIST_TOKEN_STREAM_FAILED}) {
            DeviceWorker w;
            Count *launched = shared<Count>();
            Gate *gate = shared<Gate>();
            int *data = w.alloc(3);
            const auto submit = [&](int index, Gate *gate = nullptr, DistTokenState state = DIST_TOKEN_DONE) {
                const DistArg arg = inout(data + index);
                const uint32_t before = *launched;
                const DistTaskId id = w.submit(streamed(later(CHIP, launched, gate, {is_on_device ? on_device(arg) : arg}, state)));
                return launched->await(before + 1), id;
            };
            const DistTaskId before = submit(0, gate), failed = submit(1, nullptr, state), dependant = submit(1);
            const DistTaskId unrelated = submit(0), second = submit(2, nullptr, DIST_TOKEN_FAILED);
            const DistTaskId behind = w.submit(nop(CHIP));
            gate->open();
            CHECK_OK(w.wait(before));
            CHECK_ERROR(w.wait(failed), DIST_TASK_FAILED, "the kernel has trapped");
            CHECK(w.wait(dependant) != DIST_OK);
            CHECK_ERROR(w.wait(second), DIST_TASK_FAILED, "the kernel has trapped");
            if (state == DIST_TOKEN_FAILED) CHECK(w.wait(unrelated) == DIST_OK && data[0] == 2 && w.wait(dependant) == DIST_CANCELLED);
            else CHECK_ERROR(w.wait(unrelated), DIST_TASK_FAILED, "one of the 4 tasks in flight");
            CHECK_OK(w.wait(behind));
            CHECK_EQ(w.counters().respawned, 0);
        }
}

TYPED_CASE(cancel_and_timeout_keep_the_buffers_until_the_work_has_stopped) {
    Worker w(pool(type, 1).set(&DistWorkerConfig::grace_ms, PATIENCE_MS));
    int *data = w.alloc();
    for (bool is_timed : {false, true}) {
        Count *launched = shared<Count>();
        Gate *stopping = shared<Gate>();
        const DistTaskId id = w.submit(stoppable(type, launched, stopping, {out(data)}).timeout(is_timed ? 100 : 0));
        const DistTaskId next = w.submit(nop(THREAD, {out(data)}));
        launched->await(1);
        settle();
        if (!is_timed) CHECK_OK(dist_worker_cancel(w, id));
        stopping->await();
        settle();
        CHECK(w.poll(id) == DIST_NOT_READY && w.poll(next) == DIST_NOT_READY);
        stopping->open();
        CHECK_STATUS(w.wait(id), is_timed ? DIST_TIMEOUT : DIST_CANCELLED);
        CHECK_OK(w.wait(next));
    }
    CHECK_EQ(w.counters().respawned, 0);
}

CASE(a_chip_whose_work_does_not_stop_is_killed) {
    Worker w(pool(CHIP, 1).set(&DistWorkerConfig::grace_ms, 100));
    Count *launched = shared<Count>();
    const DistTaskId stuck = w.submit(later(CHIP, launched, shared<Gate>()));
    const DistTaskId behind = w.submit(streamed(later(CHIP, launched, nullptr))), unstarted = w.submit(nop(CHIP));
    launched->await(2);
    CHECK_OK(dist_worker_cancel(w, stuck));
    CHECK_STATUS(w.wait(stuck), DIST_CANCELLED);
    CHECK_STATUS(w.wait(behind), DIST_WORKER_DIED);
    CHECK_OK(w.wait(unstarted));
    // A function that hangs behind a pending token is timed too.
    w.submit(later(CHIP, launched, shared<Gate>()));
    CHECK_STATUS(w.run(streamed(gated(CHIP, shared<Gate>())).timeout(50)), DIST_TIMEOUT);
}

CASE(a_cancel_in_the_middle_of_a_stream_spares_the_others) {
    Worker w(pool(CHIP, 1).set(&DistWorkerConfig::grace_ms, 50));
    Count *launched = shared<Count>();
    Gate *gate = shared<Gate>(), *stopped = shared<Gate>();
    const DistTaskId first = w.submit(later(CHIP, launched, gate));
    const DistTaskId middle = w.submit(streamed(stoppable(CHIP, launched, stopped)));
    // Its time counts only from when the earlier ones have ended.
    const DistTaskId last = w.submit(streamed(later(CHIP, launched, nullptr)).timeout(300));
    launched->await(3);
    settle();
    stopped->open();
    CHECK_OK(dist_worker_cancel(w, middle));
    sleep_ms(400);
    gate->open();
    CHECK(w.wait(first) == DIST_OK && w.wait(middle) == DIST_CANCELLED && w.wait(last) == DIST_OK);
}

TYPED_CASE(a_token_that_fails_is_retried_before_its_successors_run) {
    Worker w(pool(type, 1));
    int *data = w.alloc(), *seen = w.alloc();
    Count *runs = shared<Count>();
    w.submit(Task(type, {out(data)}, [runs](Call call) {
                 int *to = arg(call);
                 TestDevice::here().launch(call, [=](Stop) { return sleep_ms(5), (*to = runs->add()) < 2 ? DIST_TOKEN_FAILED : DIST_TOKEN_DONE; });
             }).retries(2));
    Task reader = peek(type, data, seen, 1);
    w.submit(type == THREAD ? reader : streamed(reader));
    CHECK_OK(w.drain());
    CHECK_EQ(*seen, 2);
}

TYPED_CASE(bad_tokens_are_refused) {
    Worker w(pool(type, 1));
    CHECK_OK(w.run(Task(type, {}, [](Call call) {
        auto token = sized<DistToken>();
        CHECK_ERROR(dist_call_finish_later(call, &token), DIST_INVALID_ARGUMENT, "`poll` is NULL");
        CHECK_ERROR(dist_call_finish_later(nullptr, &token), DIST_INVALID_ARGUMENT, "`call` is NULL");
    })));
    CHECK_ERROR(w.run(Task(type, {}, [](Call call) {
        const DistToken token{sizeof token, [](void *, const char **) { return 77; }, nullptr, nullptr};
        CHECK_OK(dist_call_finish_later(call, &token));
    })), DIST_TASK_FAILED, "no DistTokenState");
}
