// For hosts with an event loop: the callback and the descriptor.
#include <poll.h>

#include "common.hpp"

namespace {

struct Ending {
    Count calls;
    DistTaskId task = 0;
    DistStatus status = DIST_NOT_READY;
    bool has_message = false;
    char message[512] = "";

    static void record(void *user, DistTaskId task, DistStatus status, const char *message) {
        Ending &ending = *static_cast<Ending *>(user);
        ending.task = task;
        ending.status = status;
        ending.has_message = message;
        if (message) std::snprintf(ending.message, sizeof ending.message, "%s", message);
        ending.calls.add();
    }
};

bool is_readable(int fd, int timeout_ms = 0) {
    pollfd entry{fd, POLLIN, 0};
    return poll(&entry, 1, timeout_ms) == 1;
}

int completion_fd(Handle w) {
    int fd = -1;
    CHECK_OK(dist_worker_completion_fd(w, &fd));
    return fd;
}

}  // namespace

TYPED_CASE(the_failure_hook_gets_each_failure_with_its_parameters) {
    Ending ending;
    Worker w(pool(type, 2), UNSTARTED);
    const int32_t refuse = w.add("refuse", [](Call call) { return dist_call_fail(call, "boom"); });
    DistFailureFn hook = [](void *user, DistTaskId task, DistStatus status, const char *message, const void *params, size_t bytes) {
        CHECK_EQ(bytes, sizeof(int));
        CHECK_EQ(*static_cast<const int *>(params), 42);
        Ending::record(user, task, status, message);
    };
    CHECK_ERROR(dist_worker_set_failure_hook(w, nullptr, nullptr), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_OK(dist_worker_set_failure_hook(w, hook, &ending));
    w.init();
    CHECK_ERROR(dist_worker_set_failure_hook(w, hook, &ending), DIST_INVALID_ARGUMENT, "before init");
    int *x = w.alloc();
    CHECK_OK(w.run(nop(type)));
    const DistTaskId failed = w.submit(Task(type, refuse, {out(x)}).params(42).retries(2));
    CHECK_STATUS(w.run(nop(type, {in(x)})), DIST_CANCELLED);
    CHECK_EQ(ending.calls, 1);
    CHECK_EQ(ending.task, failed);
    CHECK_STATUS(ending.status, DIST_TASK_FAILED);
    CHECK_CONTAINS(ending.message, "boom");
}

TYPED_CASE(the_callback_runs_once_however_the_task_ends) {
    Ending endings[7];
    Worker w(pool(type, 2));
    int *x = w.alloc();
    DistTaskId never = w.event(Task().on_complete(Ending::record, endings));
    Task tasks[] = {nop(type), failing(type, {out(x)}).retries(2), nop(type, {in(x)}), stoppable(type, w.gate()).timeout(10),
                    nop(type).group(2), nop(type).after(never)};
    const DistStatus expected[] = {DIST_CANCELLED, DIST_OK, DIST_TASK_FAILED, DIST_CANCELLED, DIST_TIMEOUT, DIST_OK, DIST_CANCELLED};
    DistTaskId ids[7] = {never};
    for (int i = 1; i < 7; i++) ids[i] = w.submit(tasks[i - 1].on_complete(Ending::record, endings + i));
    CHECK_OK(dist_worker_cancel(w, never));
    for (Ending &ending : endings) ending.calls.await(1);
    w.destroy();
    for (int i = 0; i < 7; i++) {
        CHECK_STATUS(endings[i].status, expected[i]);
        CHECK(endings[i].calls == 1 && endings[i].task == ids[i]);
        CHECK_EQ(endings[i].has_message, expected[i] != DIST_OK);
    }
    CHECK_CONTAINS(endings[2].message, "boom");
}

TYPED_CASE(the_callback_sees_the_output_and_comes_before_any_wait_returns) {
    struct State {
        int output = 0;
        Gate gate;
    } state;
    Worker w(pool(type, 1));
    DistTaskId start = w.event();
    DistTaskId id = w.submit(store(type, &state.output, 5).after(start).on_complete([](void *user, DistTaskId, DistStatus, const char *) {
        CHECK_EQ(static_cast<State *>(user)->output, 5);
        static_cast<State *>(user)->gate.pass();
    }, &state));
    w.complete(start);
    state.gate.await();
    Thread opener([&] { settle(), state.gate.open(); });
    CHECK_OK(w.wait(id));
    CHECK_EQ(state.gate.opened, 1);
}

TYPED_CASE(a_callback_may_submit_even_at_a_full_window) {
    struct Relay {
        Handle w;
        DistWorkerType type;
        int *x;
        Count done;

        static void next(void *user, DistTaskId, DistStatus status, const char *) {
            Relay &relay = *static_cast<Relay *>(user);
            CHECK_OK(status);
            if (*relay.x == 1000) relay.done.add();
            else relay.w.submit(increment(relay.type, relay.x).on_complete(next, user));
        }
    };
    Worker w(pool(type, 1).set(&Config::window, 1));
    Relay relay{w, type, w.alloc(), {}};
    Relay::next(&relay, 0, DIST_OK, nullptr);
    relay.done.await(1);
    CHECK_OK(w.drain());
}

TYPED_CASE(a_callback_may_poll_cancel_free_and_complete_but_not_wait) {
    Worker w(pool(type, 1));
    struct State {
        Handle w;
        DistTaskId completed, cancelled;
        int *buffer;
    } state{w, w.event(), w.event(), w.alloc()};
    CHECK_OK(w.run(nop(type).on_complete([](void *user, DistTaskId, DistStatus, const char *) {
        State &state = *static_cast<State *>(user);
        CHECK_STATUS(state.w.poll(state.completed), DIST_NOT_READY);
        CHECK_STATUS(dist_worker_wait(state.w, state.completed, 0), DIST_INVALID_ARGUMENT);
        CHECK_STATUS(dist_worker_drain(state.w), DIST_INVALID_ARGUMENT);
        state.w.complete(state.completed);
        CHECK_OK(dist_worker_cancel(state.w, state.cancelled));
        CHECK_OK(dist_worker_free(state.w, state.buffer));
    }, &state)));
    CHECK_OK(w.wait(state.completed));
    CHECK_STATUS(w.wait(state.cancelled), DIST_CANCELLED);
    CHECK_EQ(w.counters().arena_in_use, 0);
}

CASE(destroy_runs_the_callbacks_of_what_it_cancels) {
    Ending ending;
    Worker w;
    w.submit(nop(THREAD).after(w.event()).on_complete(Ending::record, &ending));
    w.destroy();
    CHECK(ending.calls == 1 && ending.status == DIST_CANCELLED);
}

TYPED_CASE(the_descriptor_is_readable_exactly_while_there_is_something_to_report) {
    Worker w(pool(type, 1));
    int fd = completion_fd(w), *x = w.alloc();
    CHECK_OK(w.run(nop(type)));
    CHECK(!is_readable(fd));
    DistTaskId ids[] = {w.submit(nop(type, {out(x)}).notify()), w.submit(failing(type, {inout(x)}).notify()),
                        w.submit(nop(type, {in(x)}).notify())};
    const DistStatus expected[] = {DIST_OK, DIST_TASK_FAILED, DIST_CANCELLED};
    CHECK(is_readable(fd, PATIENCE_MS));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    DistCompletion ended;
    size_t count = 0;
    for (int i = 0; i < 3; i++) {
        CHECK(is_readable(fd));
        CHECK_OK(dist_worker_completions(w, &ended, 1, &count));
        CHECK(count == 1 && ended.task == ids[i] && ended.status == expected[i]);
    }
    CHECK(!is_readable(fd));
    CHECK_OK(dist_worker_completions(w, &ended, 1, &count));
    CHECK_EQ(count, 0);
}

CASE(the_descriptor_shows_what_ended_before_it_was_asked_for) {
    Worker w;
    DistTaskId event = w.event(Task().notify());
    w.complete(event);
    CHECK_OK(w.wait(event));
    CHECK(is_readable(completion_fd(w)));
    CHECK_EQ(completion_fd(w), completion_fd(w));
}

CASE(an_event_loop_hears_of_each_task_once) {
    Worker w(Config(2, 1, 1));
    int fd = completion_fd(w);
    const DistWorkerType types[] = {THREAD, SUB, CHIP};
    std::vector<DistTaskId> pending;
    for (int submitted = 0; submitted < 3000 || !pending.empty();) {
        while (submitted < 3000 && pending.size() < 16) pending.push_back(w.submit(nop(types[submitted++ % 3]).notify()));
        CHECK(is_readable(fd, PATIENCE_MS));
        DistCompletion ended[5];
        size_t count = 0;
        CHECK_OK(dist_worker_completions(w, ended, 5, &count));
        for (size_t i = 0; i < count; i++) {
            size_t at = 0;
            while (at < pending.size() && pending[at] != ended[i].task) at++;
            CHECK(at < pending.size());
            CHECK_OK(w.poll(ended[i].task));
            pending[at] = pending.back();
            pending.pop_back();
        }
    }
    CHECK(!is_readable(fd));
}
