// Tasks that a thread task submits.
#include "common.hpp"

namespace {

/// Fibonacci with a wait at each level. `peak` counts the tasks that are not in a wait.
Task fibonacci(Handle w, int n, int *result, Peak *peak) {
    return Task(THREAD, {out(result)}, [=](Call) {
        peak->enter();
        int parts[2] = {n, 0};
        if (n >= 2) {
            DistTaskId a = w.submit(fibonacci(w, n - 1, parts, peak)), b = w.submit(fibonacci(w, n - 2, parts + 1, peak));
            peak->leave();
            CHECK_OK(dist_worker_wait(w, a, 0));
            CHECK_OK(dist_worker_wait(w, b, 0));
            peak->enter();
        }
        *result = parts[0] + parts[1];
        peak->leave();
    });
}

/// Sums in place into `values[0]`, with no wait: only the order among siblings makes it right.
Task sum(Handle w, int *values, size_t count) {
    return Task(THREAD, {inout(values, count)}, [=](Call) {
        if (count < 2) return;
        size_t half = count / 2;
        w.submit(sum(w, values, half));
        w.submit(sum(w, values + half, count - half));
        w.submit(Task(THREAD, {inout(values), in(values + half)}, [](Call call) { *arg(call) += *arg(call, 1); }));
    });
}

/// Nests until a submit is refused, and counts the levels.
Task descend(Handle w, int *depth, bool waits) {
    return Task(THREAD, {inout(depth)}, [=](Call) {
        ++*depth;
        DistTaskId child = 0;
        DistStatus status = dist_worker_submit(w, descend(w, depth, waits).get(), &child);
        if (status != DIST_OK) CHECK_STATUS(status, DIST_INVALID_ARGUMENT);
        else if (waits) CHECK_OK(dist_worker_wait(w, child, 0));
    });
}

}  // namespace

CASE(recursion_with_waits) {
    for (uint32_t threads : {1, 2, 4}) {
        Worker w(Config(threads).set(&Config::window, 2));
        int result = 0;
        Peak peak;
        CHECK_OK(dist_worker_wait(w, w.submit(fibonacci(w, 18, &result, &peak)), threads == 2 ? PATIENCE_MS : 0));
        CHECK_EQ(result, 2584);
        CHECK(peak.most <= int(threads));
    }
}

CASE(recursion_without_waits) {
    for (uint32_t threads : {1, 4}) {
        Worker w(Config(threads).set(&Config::window, 2));
        std::vector<int> values(5000, 3);
        int result = 0;
        w.submit(sum(w, values.data(), values.size()));
        CHECK_OK(w.run(copy(THREAD, values.data(), &result)));
        CHECK_EQ(result, 15000);
    }
}

CASE(go_as_deep_as_the_limit) {
    for (bool waits : {false, true}) {
        Worker w(Config(2));
        int depth = 0;
        CHECK_OK(w.run(descend(w, &depth, waits)));
        CHECK_EQ(depth, DIST_MAX_NESTING_DEPTH + 1);
    }
}

TYPED_CASE(the_parent_ends_after_them_and_they_pass_its_successors) {
    Worker w(pool(type, 2));
    Handle h = w;
    int *x = w.alloc();
    Gate *start = w.gate(), *gate = w.gate();
    DistTaskId parent = w.submit(Task(THREAD, {inout(x)}, [=](Call) {
        start->pass();
        *x = 1;
        h.submit(append(type, x, 2));
        h.submit(gated(type, gate, {inout(x)}));
        h.submit(append(type, x, 3));
    }));
    w.submit(append(type, x, 4));
    start->open();
    gate->await();
    CHECK_STATUS(dist_worker_wait(w, parent, 40), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 1234);
}

TYPED_CASE(never_wait_for_the_window) {
    Worker w(pool(type, 1).set(&Config::window, 1));
    Handle h = w;
    int *x = w.alloc();
    CHECK_OK(w.run(Task(THREAD, {inout(x)}, [=](Call) {
        DistTaskId start = h.event(Task(CHIP, 0, {inout(x)}));
        for (int i = 0; i < 2000; i++) h.submit(increment(type, x));
        h.complete(start);
    })));
    CHECK_EQ(*x, 2000);
}

TYPED_CASE(the_parent_fails_with_them) {
    Worker w(pool(type, 2));
    Handle h = w;
    int *x = w.alloc(2);
    Count *runs = w.alloc<Count>();
    DistTaskId outer = w.submit(Task(THREAD, {inout(x, 2)}, [=](Call) {
        h.submit(Task(THREAD, {inout(x, 2)}, [=](Call) {
            DistTaskId failed = h.submit(failing(type, {out(x)}));
            h.submit(counting(type, runs, {in(x)}));
            CHECK_OK(dist_worker_wait(h, h.submit(store(type, x + 1, 1)), 0));
            bool has_ended = false;
            CHECK(dist_worker_has_ended(h, failed, PATIENCE_MS, &has_ended) == DIST_OK && has_ended);
        }));
    }));
    CHECK_STATUS(w.run(counting(type, runs, {in(x + 1)})), DIST_CANCELLED);
    CHECK_ERROR(w.wait(outer), DIST_TASK_FAILED, "boom");
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK_EQ(*runs, 0);
    CHECK_OK(w.drain());
}

CASE(a_parent_that_fails_does_not_end_while_one_runs) {
    Worker w;
    Handle h = w;
    Gate *gate = w.gate();
    DistTaskId parent = w.submit(Task(THREAD, {}, [=](Call call) {
        h.submit(gated(THREAD, gate));
        gate->await();
        return dist_call_fail(call, "the parent");
    }));
    gate->await();
    CHECK_STATUS(dist_worker_wait(w, parent, 40), DIST_NOT_READY);
    gate->open();
    CHECK_ERROR(w.wait(parent), DIST_TASK_FAILED, "the parent");
}

CASE(a_wait_for_itself_or_an_ancestor_is_refused) {
    Worker w;
    Handle h = w;
    DistTaskId start = w.event(), *outer = w.alloc<DistTaskId>();
    *outer = w.submit(Task(THREAD, {}, [=](Call) {
        CHECK_STATUS(dist_worker_wait(h, *outer, 0), DIST_INVALID_ARGUMENT);
        h.submit(Task(THREAD, {}, [=](Call) {
            h.submit(Task(THREAD, {}, [=](Call) { CHECK_STATUS(dist_worker_wait(h, *outer, 0), DIST_INVALID_ARGUMENT); }));
        }));
    }).after(start));
    w.complete(start);
    CHECK_OK(w.drain());
}

CASE(a_wait_for_a_group_that_needs_the_waiting_thread_is_refused) {
    Worker w(Config(2));
    Handle h = w;
    Gate *gate = w.gate();
    DistTaskId *ids = w.alloc<DistTaskId>(2);
    w.submit(Task(THREAD, {}, [=](Call) {
        gate->pass();
        for (int i = 0; i < 2; i++) CHECK_ERROR(dist_worker_wait(h, ids[i], 0), DIST_INVALID_ARGUMENT, "cannot end");
    }).pin(1));
    gate->await();
    ids[0] = w.submit(nop(THREAD).group(2).pin(0));
    ids[1] = w.submit(nop(THREAD).after(ids[0]));
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_wait_for_a_successor_is_refused) {
    Worker w;
    Handle h = w;
    int *x = w.alloc();
    DistTaskId start = w.event(), *successor = w.alloc<DistTaskId>();
    w.submit(Task(THREAD, {out(x)}, [=](Call) { CHECK_STATUS(dist_worker_wait(h, *successor, 0), DIST_INVALID_ARGUMENT); }).after(start));
    w.submit(increment(THREAD, x));
    *successor = w.submit(increment(THREAD, x));
    w.complete(start);
    CHECK_OK(w.drain());
}

CASE(a_waiting_task_gives_up_its_place_and_helps_no_stranger) {
    Worker w(Config(1));
    Handle h = w;
    DistTaskId event = w.event();
    Count *waiting = w.alloc<Count>();
    static thread_local bool is_waiting;
    for (int i = 0; i < 8; i++)
        w.submit(Task(THREAD, {}, [=](Call) {
            CHECK(!is_waiting);
            is_waiting = true;
            waiting->add();
            CHECK_OK(dist_worker_wait(h, event, i % 2 ? PATIENCE_MS : 0));
            is_waiting = false;
        }));
    waiting->await(8);
    CHECK_OK(w.run(Task(THREAD, {}, [=](Call) { CHECK(!is_waiting), h.complete(event); })));
    CHECK_OK(w.drain());
}

CASE(a_waiting_task_runs_what_is_pinned_to_its_thread) {
    Worker w(Config(2));
    Handle h = w;
    CHECK_OK(w.run(Task(THREAD, {}, [=](Call) {
        int here = thread_id();
        CHECK_OK(dist_worker_wait(h, h.submit(Task(THREAD, {}, [=](Call) { CHECK_EQ(thread_id(), here); }).pin(1)), 0));
    }).pin(1)));
}

CASE(a_nested_group_may_take_every_thread) {
    Worker w(Config(3));
    Handle h = w;
    Count *barrier = w.alloc<Count>();
    CHECK_OK(w.run(Task(THREAD, {}, [=](Call) { CHECK_OK(dist_worker_wait(h, h.submit(meeting(THREAD, barrier, 3).group(3)), 0)); })));
    CHECK_EQ(*barrier, 3);
}

CASE(a_scope_that_a_task_opens_ends_with_it) {
    Worker w;
    Handle h = w;
    int result = 0, *to = &result;
    CHECK_OK(w.run(Task(THREAD, {out(to)}, [=](Call) {
        CHECK_OK(dist_worker_scope_begin(h));
        Task maker(THREAD, {fresh(4)}, [](Call call) { *arg(call) = 6; });
        h.submit(maker);
        h.submit(copy(THREAD, static_cast<int *>(maker.args[0].ptr), to));
    })));
    CHECK_OK(w.drain());
    CHECK_EQ(result, 6);
    CHECK_EQ(w.counters().arena_in_use, 0);
}

CASE(free_in_a_task_waits_for_its_nested_tasks) {
    Worker w;
    Handle h = w;
    Gate *gate = w.gate();
    uint64_t before = w.counters().arena_in_use;
    w.submit(Task(THREAD, {}, [=](Call) {
        int *scratch = h.alloc(16);
        h.submit(gated(THREAD, gate, {inout(scratch, 16)}));
        CHECK_OK(dist_worker_free(h, scratch));
        CHECK_EQ(h.counters().arena_in_use, before + 64);
        gate->open();
    }));
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().arena_in_use, before);
}

CASE(a_wait_for_a_stolen_task_runs_what_is_nested_in_it) {
    Worker w(Config(2));
    Handle handle = w;
    Count *submitted = w.alloc<Count>(), *ran = w.alloc<Count>();
    int *runner = w.alloc();
    CHECK_OK(w.run(Task(THREAD, {}, [=](Call) {
        DistTaskId stolen = handle.submit(Task(THREAD, {}, [=](Call) {
            handle.submit(Task(THREAD, {}, [=](Call) { *runner = thread_id(), ran->add(); }));
            submitted->add();
            ran->await(1);
        }));
        submitted->await(1);
        CHECK_OK(dist_worker_wait(handle, stolen, 0));
        CHECK_EQ(*runner, thread_id());
    })));
}
