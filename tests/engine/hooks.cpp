// The hooks that a child runs at its start and its end, and those around each fork.
#include "common.hpp"

namespace {

/// What a start hook binds, as a framework would bind a device.
thread_local int bound = -100;

struct Calls {
    /// By worker type and index.
    Count started[2][2], stopped[2][2];
};

Calls *set_counting_hooks(Worker &w) {
    Calls *calls = w.alloc<Calls>();
    int32_t start = w.add("start", [](Call call) {
        CHECK_EQ(call->num_args, 0);
        bound = call->device_id;
        static_cast<Calls *>(call->user)->started[call->worker_type][call->worker_index].add();
        return 0;
    }, calls);
    int32_t stop = w.add("stop", [](Call call) {
        CHECK_EQ(bound, call->device_id);
        static_cast<Calls *>(call->user)->stopped[call->worker_type][call->worker_index].add();
        return 0;
    }, calls);
    CHECK_OK(dist_worker_set_child_hooks(w, start, stop));
    return calls;
}

/// Stop hooks run inside destroy, which takes the arena with it, so they report through a pipe.
struct Reports {
    int ends[2];
    Reports() { CHECK_EQ(pipe(ends), 0); }

    static int32_t send(Call call) { return write(static_cast<Reports *>(call->user)->ends[1], "!", 1) != 1; }

    int count() {
        char bytes[64];
        close(ends[1]);
        int count = int(read(ends[0], bytes, sizeof bytes));
        close(ends[0]);
        return count;
    }
};

Task check_bound(DistWorkerType type) {
    return Task(type, {}, [](Call call) { CHECK_EQ(bound, call->device_id); });
}

}  // namespace

CASE(every_child_has_started_when_init_returns) {
    const int32_t devices[] = {4, 9};
    Worker w(Config(1, 2, 2).set(&Config::device_ids, devices), UNSTARTED);
    Calls *calls = set_counting_hooks(w);
    w.init();
    for (DistWorkerType kind : {SUB, CHIP})
        for (uint32_t i : {0, 1}) {
            CHECK(calls->started[kind][i] == 1 && calls->stopped[kind][i] == 0);
            CHECK_OK(w.run(check_bound(kind).pin(i)));
        }
}

CASE(destroy_runs_each_stop_hook) {
    Reports reports;
    Worker w(Config(1, 2, 3), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(w, -1, w.add("stop", Reports::send, &reports)));
    w.init();
    w.destroy();
    CHECK_EQ(reports.count(), 5);
}

CHILD_CASE(a_replacement_starts_anew_and_a_killed_child_does_not_stop) {
    Worker w(pool(type, 1), UNSTARTED);
    Calls *calls = set_counting_hooks(w);
    w.init();
    CHECK_STATUS(w.run(Task(type, {}, [](Call) { raise(SIGKILL); })), DIST_WORKER_DIED);
    CHECK_OK(w.run(check_bound(type)));
    CHECK(calls->started[type][0] == 2 && calls->stopped[type][0] == 0);
}

CHILD_CASE(a_recycled_child_stops_properly) {
    Worker w(pool(type, 1).set(&Config::max_tasks_per_child, 2), UNSTARTED);
    Calls *calls = set_counting_hooks(w);
    w.init();
    for (int i = 0; i < 5; i++) w.submit(check_bound(type));
    CHECK_OK(w.drain());
    CHECK_EQ(calls->started[type][0], 3);
    calls->stopped[type][0].await(2);
}

CASE(at_level_2_they_run_on_the_thread_of_the_chip) {
    Worker w(Config(3, 0, 1).set(&Config::level, 2), UNSTARTED);
    static Count stopped;
    int32_t start = w.add("start", [](Call call) { return bound = call->device_id, 0; });
    int32_t stop = w.add("stop", [](Call) { return CHECK_EQ(bound, 0), stopped.add(), 0; });
    CHECK_OK(dist_worker_set_child_hooks(w, start, stop));
    w.init();
    for (int i = 0; i < 50; i++) w.submit(check_bound(CHIP));
    CHECK_OK(dist_worker_drain(w));
    w.destroy();
    CHECK_EQ(stopped, 1);
}

CASE(a_failing_start_hook_fails_init_which_can_be_tried_again) {
    for (int level : {3, 2}) {
        Worker w(Config(1, level == 3 ? 2 : 0, 1).set(&Config::level, level), UNSTARTED);
        int *is_present = w.alloc();
        int32_t start = w.add("bind_device", [](Call call) {
            return call->worker_type == CHIP && !*static_cast<int *>(call->user) ? dist_call_fail(call, "no such device") : 0;
        }, is_present);
        CHECK_OK(dist_worker_set_child_hooks(w, start, -1));
        int threads = count_threads();
        CHECK_ERROR(dist_worker_init(w), DIST_WORKER_DIED, "no such device");
        CHECK_CONTAINS(dist_last_error(), "chip");
        EVENTUALLY(count_descendants() == 0 && count_threads() <= threads);
        *is_present = true;
        w.init();
        CHECK_OK(w.run(nop(CHIP)));
    }
}

CHILD_CASE(a_start_hook_that_dies_or_hangs_fails_init) {
    Worker dying(pool(type, 2), UNSTARTED), hanging(pool(type, 2).set(&Config::init_timeout_ms, 50), UNSTARTED);
    CHECK_OK(dist_worker_set_child_hooks(dying, dying.add("start", [](Call) { return raise(SIGKILL); }), -1));
    CHECK_STATUS(dist_worker_init(dying), DIST_WORKER_DIED);
    CHECK_OK(dist_worker_set_child_hooks(hanging, hanging.add("start", [](Call) { return sleep_ms(2 * PATIENCE_MS), 0; }), -1));
    CHECK_STATUS(dist_worker_init(hanging), DIST_TIMEOUT);
    EVENTUALLY(count_descendants() == 0);
}

CHILD_CASE(a_replacement_that_never_starts_ends_in_an_error_not_a_fork_loop) {
    Worker w(pool(type, 1), UNSTARTED);
    Count *starts = w.alloc<Count>();
    int32_t start = w.add("start", [](Call call) {
        return static_cast<Count *>(call->user)->add() ? dist_call_fail(call, "device lost") : 0;
    }, starts);
    CHECK_OK(dist_worker_set_child_hooks(w, start, -1));
    w.init();
    Gate *gate = w.gate();
    w.submit(Task(type, {}, [=](Call) { gate->pass(), raise(SIGKILL); }));
    gate->await();
    DistTaskId queued = w.submit(nop(type));
    gate->open();
    CHECK_ERROR(w.wait(queued), DIST_WORKER_DIED, "device lost");
    CHECK(*starts <= 20);
}

CASE(fork_hooks_bracket_every_fork) {
    // An interpreter's lock: taken before a fork, and given back on both sides.
    static bool is_locked;
    static int forks_above;
    struct Forks {
        Count before, parent, child;
    };
    static Forks *forks;
    Config config(1, 2, 1);
    config.fork_user = &forks;
    config.before_fork = [](void *user) { CHECK(user == &forks && !is_locked), is_locked = true, forks->before.add(); };
    config.after_fork_parent = [](void *user) { CHECK(user == &forks && is_locked), is_locked = false, forks->parent.add(); };
    config.after_fork_child = [](void *user) { CHECK(user == &forks && is_locked), is_locked = false, forks_above++, forks->child.add(); };
    Worker w(config, UNSTARTED);
    forks = w.alloc<Forks>();
    w.init();
    auto all_ran = [](uint32_t times) { return forks->before == times && forks->parent == times && forks->child == times; };
    uint32_t processes = uint32_t(count_descendants());
    EVENTUALLY(all_ran(processes));
    CHECK(!is_locked && forks_above == 0);

    CHECK_STATUS(w.run(Task(CHIP, {}, [](Call) { _exit(0); })), DIST_WORKER_DIED);
    for (DistWorkerType kind : {SUB, CHIP}) CHECK_OK(w.run(Task(kind, {}, [](Call) { CHECK(!is_locked && forks_above > 0); })));
    EVENTUALLY(all_ran(processes + 1));
}
