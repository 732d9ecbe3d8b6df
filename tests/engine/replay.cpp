// Capture and replay. serial.cpp holds random graphs against the serial result.
#include "common.hpp"

namespace {

template <class Submit>
DistGraph *capture(Handle w, Submit submit) {
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    submit();
    CHECK_OK(dist_worker_capture_end(w, &graph));
    return graph;
}

DistTaskId launch(DistGraph *graph, const Task &options = Task(), std::initializer_list<DistParamUpdate> updates = {}, Here here = {}) {
    DistTaskId id = 0;
    here.ok(dist_graph_launch(graph, options.get(), updates.begin(), updates.size(), &id), "launch");
    return id;
}

}  // namespace

TYPED_CASE(captured_tasks_run_once_per_launch) {
    Worker w(pool(type, 2));
    int heap = 0, *arena = w.alloc();
    DistGraph *graph = capture(w, [&] {
        for (int i = 0; i < 10; i++) w.submit(increment(type, i % 2 ? &heap : arena));
    });
    CHECK_OK(w.drain());
    CHECK(heap == 0 && *arena == 0);
    for (int i = 0; i < 300; i++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.drain());
    CHECK(heap == 1500 && *arena == 1500);
    CHECK_EQ(w.counters().submitted, 300 * 11);
    CHECK_EQ(w.counters().succeeded, 300 * 11);
    dist_graph_destroy(graph);
}

TYPED_CASE(independent_tasks_of_a_launch_run_together_and_launches_in_turn) {
    Worker w(pool(type, 4));
    Gate *gate = w.gate();
    DistGraph *graph = capture(w, [&] { w.submit(gated(type, gate)), w.submit(gated(type, gate)); });
    launch(graph), launch(graph);
    gate->await(2);
    settle();
    CHECK_EQ(gate->arrived, 2);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(gate->arrived, 4);
    dist_graph_destroy(graph);
}

TYPED_CASE(updates_hold_for_one_launch) {
    Worker w(pool(type, 2), UNSTARTED);
    int32_t add = w.add("add", [](Call call) {
        for (size_t i = 0; i < call->params_bytes / sizeof(int); i++) *arg(call) += static_cast<const int *>(call->params)[i];
        return 0;
    });
    w.init();
    int *sums = w.alloc(2), value = 0;
    const int one[] = {1}, two[] = {1, 10};
    DistTaskId shorter = 0;
    DistGraph *graph = capture(w, [&] {
        shorter = w.submit(Task(type, add, {inout(sums)}).params(one));
        w.submit(Task(type, add, {inout(sums + 1)}).params(two));
    });
    DistTaskId start = w.event();
    value = 100, launch(graph, Task().after(start), {{shorter, 0, &value, 4}});
    value = 1000, launch(graph, Task(), {{0, 4, &value, 4}});
    value = 10000, launch(graph, Task(), {{0, 0, &value, 4}});
    value = -1, launch(graph);
    DistParamUpdate beyond{shorter, 4, &value, 4};
    CHECK_STATUS(dist_graph_launch(graph, nullptr, &beyond, 1, nullptr), DIST_INVALID_ARGUMENT);
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(sums[0], 100 + 1 + 10000 + 1);
    CHECK_EQ(sums[1], 11 + 1001 + 10010 + 11);
    dist_graph_destroy(graph);
}

TYPED_CASE(a_launch_is_ordered_by_the_bytes_it_touches_and_no_others) {
    Worker w(pool(type, 2));
    int *x = w.alloc(3);
    Gate *gate = w.gate();
    DistGraph *graph = capture(w, [&] { w.submit(append(type, x, 2)), w.submit(append(type, x + 2, 5)); });
    w.submit(gated(type, gate, {inout(x)}));
    w.submit(append(type, x, 1));
    DistTaskId id = launch(graph);
    w.submit(append(type, x, 3));
    w.submit(append(type, x + 2, 6));
    CHECK_OK(w.run(store(type, x + 1, 9)));
    CHECK_STATUS(w.poll(id), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
    CHECK(x[0] == 123 && x[2] == 56);
    dist_graph_destroy(graph);
}

TYPED_CASE(a_launch_fails_as_one_and_the_graph_stays_good) {
    Worker w(pool(type, 2));
    int *x = w.alloc(3);
    DistGraph *graph = capture(w, [&] {
        w.submit(Task(type, {in(x), out(x + 1)}, [](Call call) { return *arg(call) ? *arg(call, 1) = 1, 0 : dist_call_fail(call, "zero"); }));
        w.submit(store(type, x + 2, 2));
    });
    CHECK_ERROR(w.wait(launch(graph)), DIST_TASK_FAILED, "zero");
    CHECK_STATUS(w.run(nop(type, {in(x + 2)})), DIST_CANCELLED);
    w.submit(failing(type, {out(x)}));
    CHECK_STATUS(w.wait(launch(graph)), DIST_CANCELLED);
    w.submit(store(type, x, 1));
    CHECK_OK(w.wait(launch(graph)));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "zero");
    CHECK(x[1] == 1 && x[2] == 2);
    dist_graph_destroy(graph);
}

TYPED_CASE(a_launch_can_be_cancelled_or_time_out) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    DistGraph *graph = capture(w, [&] {
        DistTaskId first = w.submit(Task(type, {}, [=](Call call) {
            gate->arrived.add();
            EVENTUALLY(gate->opened || dist_call_should_stop(call));
        }));
        w.submit(counting(type, runs).after(first));
    });
    DistTaskId running = launch(graph), waiting = launch(graph);
    gate->await();
    for (DistTaskId id : {waiting, running}) CHECK_OK(dist_worker_cancel(w, id));
    for (DistTaskId id : {waiting, running}) CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK_EQ(gate->arrived, 1);
    CHECK_STATUS(w.wait(launch(graph, Task().timeout(30))), DIST_TIMEOUT);
    CHECK_EQ(*runs, 0);
    gate->open();
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(*runs, 1);
    dist_graph_destroy(graph);
}

CASE(even_an_empty_launch_reports_its_end) {
    Worker w;
    DistGraph *graph = capture(w, [] {});
    Count calls;
    DistTaskId id = launch(graph, Task().notify().on_complete([](void *user, DistTaskId, DistStatus, const char *) {
        static_cast<Count *>(user)->add();
    }, &calls));
    CHECK_OK(w.wait(id));
    DistCompletion ended[2];
    size_t count = 0;
    CHECK_OK(dist_worker_completions(w, ended, 2, &count));
    CHECK(calls == 1 && count == 1 && ended[0].task == id);
    dist_graph_destroy(graph);
}

TYPED_CASE(new_buffers_belong_to_the_graph_which_outlasts_its_launches) {
    Worker w(pool(type, 2));
    int *result = w.alloc();
    uint64_t before = w.counters().arena_in_use;
    CHECK_OK(dist_worker_scope_begin(w));
    DistGraph *graph = capture(w, [&] {
        Task maker(type, {fresh(64)}, [](Call call) { *arg(call) = 7; });
        w.submit(maker);
        w.submit(Task(type, {in(static_cast<int *>(maker.args[0].ptr)), inout(result)}, [](Call call) { *arg(call, 1) += *arg(call); }));
    });
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_STATUS(dist_worker_free(w, result), DIST_INVALID_ARGUMENT);
    DistTaskId start = w.event();
    launch(graph, Task().after(start)), launch(graph);
    dist_graph_destroy(graph);
    CHECK_EQ(w.counters().arena_in_use, before + 64);
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(*result, 14);
    EVENTUALLY(w.counters().arena_in_use == before);
    CHECK_OK(dist_worker_free(w, result));
}

TYPED_CASE(a_destroyed_graph_keeps_its_buffers_only_as_a_task_would) {
    constexpr size_t MOST = 3 << 20;
    Worker w(pool(type, 2).set(&Config::arena_bytes, 4 << 20));
    Gate *gate = w.gate();
    int *input = w.alloc(), *result = w.alloc();
    *input = 7;
    DistGraph *graph = capture(w, [&] {
        DistTaskId first = w.submit(gated(type, gate, {fresh(MOST)}));
        w.submit(copy(type, input, result).after(first));
    });
    launch(graph);
    dist_graph_destroy(graph);
    CHECK_OK(dist_worker_free(w, input));
    Thread opener([gate] { settle(), gate->open(); });
    w.alloc<char>(MOST);
    CHECK_EQ(*result, 7);
    CHECK_OK(w.drain());
}

CASE(a_graph_may_outlive_its_worker) {
    Worker w(Config(1, 1));
    DistGraph *graph = capture(w, [&] { w.submit(nop(SUB, {fresh(64)})); });
    launch(graph), launch(graph, Task().after(w.event()));
    w.destroy();
    CHECK_STATUS(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr), DIST_INVALID_ARGUMENT);
    dist_graph_destroy(graph);
}

CASE(a_graph_may_be_larger_than_the_window) {
    Worker w(Config(2).set(&Config::window, 2));
    int *x = w.alloc(8);
    DistGraph *graph = capture(w, [&] {
        for (int i = 0; i < 8000; i++) w.submit(increment(THREAD, x + i % 8));
    });
    for (int i = 0; i < 5; i++) launch(graph);
    CHECK_OK(w.drain());
    for (int i = 0; i < 8; i++) CHECK_EQ(x[i], 5000);
    dist_graph_destroy(graph);
}

CASE(a_replayed_task_may_nest) {
    Worker w;
    Handle h = w;
    int *x = w.alloc();
    DistGraph *graph = capture(w, [&] {
        w.submit(Task(THREAD, {inout(x)}, [=](Call) { h.submit(append(THREAD, x, 1)), h.submit(append(THREAD, x, 2)); }));
        w.submit(append(THREAD, x, 3));
    });
    launch(graph), launch(graph);
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 123123);
    dist_graph_destroy(graph);
}

CASE(a_capture_takes_only_this_threads_plain_tasks) {
    Worker w;
    int *x = w.alloc();
    DistGraph *other = capture(w, [&] { w.submit(append(THREAD, x, 3)); }), *graph = capture(w, [&] {
        w.submit(append(THREAD, x, 2));
        Thread([&] { CHECK_OK(w.run(append(THREAD, x, 1))); }).join();
        DistTaskId id = 0;
        CHECK_STATUS(dist_worker_capture_begin(w), DIST_INVALID_ARGUMENT);
        CHECK_STATUS(dist_worker_submit_event(w, nullptr, &id), DIST_INVALID_ARGUMENT);
        CHECK_STATUS(dist_graph_launch(other, Task().notify().get(), nullptr, 0, &id), DIST_INVALID_ARGUMENT);
        launch(other);
        CHECK_STATUS(w.try_submit(nop(THREAD).notify()), DIST_INVALID_ARGUMENT);
    });
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(*x, 123);
    dist_graph_destroy(graph), dist_graph_destroy(other);
}

namespace {

/// Four chains of very short tasks, which after a few launches run in order on one thread. Then
/// task `odd` does something else besides.
struct Brisk {
    static constexpr int CHAINS = 4, LENGTH = 100, WARM = 20;
    Worker w{Config(2)};
    std::atomic<int> counts[CHAINS] = {};
    int odd = -1;
    int32_t (*instead)(Brisk &, Call) = nullptr;
    Gate gate;
    DistGraph *graph = capture(w, [&] {
        for (int i = 0; i < CHAINS * LENGTH; i++)
            w.submit(Task(THREAD, {inout(&counts[i % CHAINS])}, [this, i](Call call) {
                auto &count = counts[i % CHAINS];
                CHECK_EQ(count.load(std::memory_order_relaxed), i / CHAINS);
                if (int32_t status = i == odd ? instead(*this, call) : 0) return status;
                count.store(i / CHAINS + 1, std::memory_order_relaxed);
                return 0;
            }));
    });

    ~Brisk() { dist_graph_destroy(graph); }

    DistTaskId start(int odd_task) {
        odd = odd_task;
        for (auto &count : counts) count = 0;
        return launch(graph);
    }

    /// Calls `check` with the launch in which each of a few tasks is odd.
    template <class Check> void each(Check check) {
        for (int task : {0, 1, 31, 32, 201, CHAINS * LENGTH - 2, CHAINS * LENGTH - 1}) {
            for (int i = 0; i < WARM; i++) {
                CHECK_OK(dist_worker_wait(w, start(-1), 0));
                for (auto &count : counts) CHECK_EQ(count, LENGTH);
            }
            check(start(task));
        }
    }

    bool others_are_done() const {
        for (int chain = 0; chain < CHAINS; chain++)
            if (chain != odd % CHAINS && counts[chain] != LENGTH) return false;
        return true;
    }
};

}  // namespace

CASE(short_tasks_go_on_when_one_turns_out_long) {
    Brisk b;
    b.instead = [](Brisk &b, Call) {
        EVENTUALLY(b.others_are_done());
        return 0;
    };
    b.each([&](DistTaskId id) {
        CHECK_OK(b.w.wait(id));
        CHECK_EQ(b.counts[b.odd % b.CHAINS], b.LENGTH);
    });
}

CASE(a_failure_among_short_tasks_cancels_only_its_dependants) {
    Brisk b;
    b.instead = [](Brisk &, Call call) { return dist_call_fail(call, "boom"); };
    b.each([&](DistTaskId) {
        CHECK_ERROR(b.w.drain(), DIST_TASK_FAILED, "boom");
        CHECK(b.others_are_done());
        CHECK_EQ(b.counts[b.odd % b.CHAINS], b.odd / b.CHAINS);
    });
}

CASE(a_short_task_may_nest_others) {
    Brisk b;
    b.instead = [](Brisk &b, Call) {
        b.w.submit(Task(THREAD, {}, [&b](Call) {
            sleep_ms(2);
            CHECK(b.counts[b.odd % b.CHAINS] <= b.odd / b.CHAINS + 1);
            b.gate.open();
        }));
        return 0;
    };
    uint32_t nested = 0;
    b.each([&](DistTaskId id) {
        CHECK_OK(b.w.wait(id));
        CHECK_EQ(b.gate.opened, ++nested);
        for (auto &count : b.counts) CHECK_EQ(count, b.LENGTH);
    });
}

CASE(a_launch_of_short_tasks_can_be_cancelled) {
    Brisk b;
    b.instead = [](Brisk &b, Call call) {
        b.gate.arrived.add();
        run_until_stopped(call);
        return 0;
    };
    uint32_t arrived = 0;
    b.each([&](DistTaskId id) {
        b.gate.await(++arrived);
        CHECK_OK(dist_worker_cancel(b.w, id));
        CHECK_STATUS(b.w.drain(), DIST_CANCELLED);
        CHECK_EQ(b.counts[b.odd % b.CHAINS], b.odd / b.CHAINS + 1);
    });
}

CASE(captured_tasks_that_are_pinned_keep_their_priority) {
    Worker w(Config(2));
    Gate *gate = w.gate();
    int order = 0;
    DistGraph *graph = capture(w, [&] {
        for (int digit : {2, 1, 4, 3})
            w.submit(Task(THREAD, {}, [digit, order = &order](Call) { *order = *order * 10 + digit; }).pin(0).priority(digit - 2));
    });
    w.submit(gated(THREAD, gate).pin(0));
    gate->await();
    DistTaskId id = launch(graph);
    gate->open();
    CHECK_OK(w.wait(id));
    CHECK_EQ(order, 4321);
    dist_graph_destroy(graph);
}
