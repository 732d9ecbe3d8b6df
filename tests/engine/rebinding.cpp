// Re-entrant graphs: launches on other buffers, at once, each with its own temporaries.
#include "common.hpp"
#include "graphs.hpp"

namespace {

Task add(DistWorkerType type, const int *from, int *to, int amount) {
    return Task(type, {in(from), out(to)}, [amount](Call call) { *arg(call, 1) = *arg(call, 0) + amount; });
}

/// y = x + 111, through two temporaries.
auto three_steps(Handle w, DistWorkerType type, const int *x, int *y) {
    return [=] {
        int *first = temporary(w);
        w.submit(add(type, x, first, 1));
        Task second = add(type, first, nullptr, 10);
        w.submit(second);
        w.submit(add(type, static_cast<int *>(second.args[1].ptr), y, 100));
    };
}

}  // namespace

TYPED_CASE(a_launch_takes_other_buffers_in_the_arena_or_outside_it) {
    Worker w(pool(type, 2));
    int *example = w.alloc(2), *arena = w.alloc(64), heap[64] = {};
    Graph graph(w, {in(example), out(example + 1)}, three_steps(w, type, example, example + 1));
    for (int i = 0; i < 32; i++) arena[i] = i, heap[i] = 1000 + i;
    for (int i = 0; i < 32; i++) launch(graph, {in((i % 2 ? heap : arena) + i), out((i % 3 ? heap : arena) + 32 + i)});
    CHECK_OK(w.drain());
    for (int i = 0; i < 32; i++) CHECK_EQ((i % 3 ? heap : arena)[32 + i], i % 2 * 1000 + i + 111);
    CHECK_EQ(example[1], 0);
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(example[1], 111);
    CHECK_OK(dist_worker_free(w, example));
    CHECK_ERROR(try_launch(graph), DIST_INVALID_ARGUMENT, "was it freed?");
}

TYPED_CASE(a_launch_is_ordered_by_the_bytes_that_its_tasks_use_of_its_buffers) {
    Worker w(pool(type, 2));
    int example[2], *x = w.alloc(4);
    Gate *gate = w.gate();
    Graph graph(w, {inout(example, 2)}, [&] { w.submit(append(type, example + 1, 2)); });
    w.submit(gated(type, gate, {inout(x + 1, 2)}));
    w.submit(append(type, x + 1, 1));
    DistTaskId held = launch(graph, {inout(x, 2)});
    w.submit(append(type, x + 1, 3));
    CHECK_OK(w.wait(launch(graph, {inout(x + 2, 2)})));
    CHECK_STATUS(w.poll(held), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
    CHECK(x[1] == 123 && x[3] == 2);
}

TYPED_CASE(launches_run_at_once_each_with_its_own_temporaries) {
    Worker w(pool(type, 4));
    Count *barrier = w.alloc<Count>();
    int *x = w.alloc(8), *weights = w.alloc();
    Graph graph(w, {in(x), out(x + 4)}, [&] {
        int *kept = temporary(w);
        w.submit(copy(type, x, kept));
        w.submit(meeting(type, barrier, 4, {inout(kept), in(weights)}));
        w.submit(copy(type, kept, x + 4));
    });
    for (int i = 0; i < 4; i++) x[i] = i + 1, launch(graph, {in(x + i), out(x + 4 + i)});
    CHECK_OK(w.drain());
    for (int i = 0; i < 4; i++) CHECK_EQ(x[4 + i], i + 1);
}

TYPED_CASE(buffers_may_overlap_each_other_and_the_fixed_ones) {
    Worker w(pool(type, 2));
    int example[2], *x = w.alloc(3), *fixed = x + 2;
    // Nothing orders these three as they are captured.
    Graph graph(w, {inout(example), inout(example + 1)}, [&] {
        w.submit(Task(type, {inout(example)}, [](Call call) { sleep_ms(2), *arg(call) = *arg(call) * 10 + 1; }));
        w.submit(append(type, example + 1, 2));
        w.submit(append(type, fixed, 3));
    });
    for (int round = 0; round < 2; round++) {
        int heap = 0;
        x[0] = x[1] = x[2] = 0;
        launch(graph, {inout(x), inout(x)});
        launch(graph, {inout(&heap), inout(&heap)});
        launch(graph, {inout(fixed), inout(x + 1)});
        launch(graph, {inout(fixed), inout(fixed)});
        CHECK_OK(w.drain());
        CHECK(x[0] == 12 && heap == 12 && x[1] == 2);
        CHECK_EQ(*fixed, 3313123);
    }
}

CASE(any_number_of_ways_to_overlap_takes_bounded_memory) {
    Worker w;
    int example[128], *x = w.alloc(128);
    uint64_t before = w.counters().arena_in_use;
    Graph graph(w, {in(example, 64), out(example + 64, 64)}, three_steps(w, THREAD, example, example + 64));
    for (int shift = 0; shift < 64; shift++) {
        *x = shift;
        CHECK_OK(w.wait(launch(graph, {in(x, 64), out(x + shift, 64)})));
        CHECK_EQ(x[shift], shift + 111);
    }
    CHECK(w.counters().arena_in_use <= before + 9 * 128);
    graph.destroy();
    CHECK_EQ(w.counters().arena_in_use, before);
}

TYPED_CASE(a_chain_of_temporaries_takes_the_memory_of_two) {
    constexpr size_t COUNT = (1 << 20) / sizeof(int);
    Worker w(pool(type, 2).set(&Config::arena_bytes, 4 << 20));
    int result = 0;
    Graph graph(w, {out(&result)}, [&] {
        int *last = temporary(w, COUNT);
        w.submit(store(type, last + COUNT - 1, 0));
        for (int i = 1; i < 200; i++) {
            int *next = temporary(w, COUNT);
            w.submit(add(type, last + COUNT - 1, next + COUNT - 1, 1));
            last = next;
        }
        w.submit(copy(type, last + COUNT - 1, &result));
    });
    CHECK_EQ(w.counters().arena_in_use, 2 << 20);
    // The arena has room for two launches, and the others wait.
    int results[16] = {};
    for (int &each : results) launch(graph, {out(&each)});
    CHECK_OK(w.drain());
    for (int each : results) CHECK_EQ(each, 199);
    // An allocation takes the room of the instance that is idle.
    w.alloc<char>(2 << 20);
}

CASE(reusing_temporaries_orders_no_tasks) {
    Worker w(Config(4));
    Count barrier;
    Graph graph(w, {}, [&] {
        for (int chain = 0; chain < 4; chain++) {
            int *last = temporary(w);
            w.submit(meeting(THREAD, &barrier, 4, {out(last)}));
            for (int i = 0; i < 10; i++) {
                int *next = temporary(w);
                w.submit(copy(THREAD, last, next));
                last = next;
            }
        }
    });
    CHECK_EQ(w.counters().arena_in_use, 4 * 2 * 64);
    CHECK_OK(w.wait(launch(graph)));
}

CASE(a_backlog_of_launches_takes_few_instances_and_idle_ones_are_given_up) {
    Worker w(Config(2));
    Gate gate;
    Graph graph(w, {}, [&] { w.submit(gated(THREAD, &gate, {fresh(1024)})); });
    for (int i = 0; i < 1000; i++) launch(graph);
    gate.await(2);
    CHECK(w.counters().arena_in_use >= 4 * 1024 && w.counters().arena_in_use <= 12 * 1024);
    gate.open();
    CHECK_OK(w.drain());
    CHECK_EQ(gate.arrived, 1000);
    EVENTUALLY(w.counters().arena_in_use == 1024);
}

CASE(a_stream_of_launches_behind_a_busy_thread_keeps_its_order_failures_and_cancels) {
    Worker w(Config(1));
    Gate gate;
    int example[2] = {}, numbers[101] = {}, other = 0;
    Graph graph(w, {in(example), out(example + 1)}, three_steps(w, THREAD, example, example + 1));
    w.submit(gated(THREAD, &gate));
    gate.await();
    std::vector<DistTaskId> ids;
    for (int i = 0; i < 100; i++) ids.push_back(launch(graph, {in(numbers + i), out(numbers + i + 1)}));
    DistTaskId unrelated = launch(graph, {in(numbers + 60), out(&other)});
    CHECK_OK(dist_worker_cancel(w, ids[80]));
    gate.open();
    CHECK_OK(w.wait(unrelated));
    CHECK_STATUS(w.wait(ids[99]), DIST_CANCELLED);
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    for (int i = 0; i <= 100; i++) CHECK_EQ(numbers[i], i <= 80 ? 111 * i : 0);
    CHECK_EQ(other, 111 * 61);
}

CASE(running_launches_may_wait_for_one_that_has_no_instance_yet) {
    Worker w(Config(1));
    Handle h = w;
    DistTaskId event = w.event();
    int roles[] = {0, 0, 0, 1};
    Graph graph(w, {in(roles)}, [&] {
        w.submit(Task(THREAD, {in(roles)}, [=](Call call) { *arg(call) ? h.complete(event) : CHECK_OK(h.wait(event)); }));
    });
    for (int &role : roles) launch(graph, {in(&role)});
    CHECK_OK(w.drain());
}

TYPED_CASE(a_launch_with_a_priority_goes_first) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    int *order = w.alloc(), digits[] = {1, 2, 3, 4, 5, 6};
    Graph graph(w, {in(digits)}, [&] {
        w.submit(Task(type, {in(digits)}, [order](Call call) { *order = *order * 10 + *arg(call); }));
    });
    int *shared = w.alloc(6);
    std::memcpy(shared, digits, sizeof digits);
    w.submit(gated(type, gate));
    gate->await();
    const int priorities[] = {-1, -1, -1, -1, 7, 3};
    for (int i = 0; i < 6; i++) launch(graph, {in(shared + i)}, Task().priority(priorities[i]));
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*order, 561234);
}

TYPED_CASE(one_request_fails_or_is_cancelled_and_the_others_do_not_notice) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    enum { GOOD = 1, FAILS, CRASHES, STALLS };
    int example[2];
    Graph graph(w, {in(example), out(example + 1)}, [&] {
        int *kept = temporary(w);
        w.submit(Task(type, {in(example), out(kept)}, [=](Call call) {
            if (*arg(call) == CRASHES && type != THREAD) raise(SIGKILL);
            if (*arg(call) == STALLS) gate->arrived.add(), run_until_stopped(call);
            *arg(call, 1) = 7;
            return *arg(call) == GOOD ? 0 : dist_call_fail(call, "boom");
        }));
        w.submit(copy(type, kept, example + 1));
    });
    for (uint32_t round = 1; round <= 3; round++) {
        int requests[] = {STALLS, GOOD, FAILS, GOOD, CRASHES, GOOD}, answers[6] = {};
        Job jobs[] = {Job(w), Job(w), Job(w), Job(w), Job(w), Job(w)};
        for (int i = 0; i < 6; i++) launch(graph, {in(requests + i), out(answers + i)}, Task().job(jobs[i]));
        for (int good : {1, 3, 5}) CHECK_OK(jobs[good].wait()), CHECK_EQ(answers[good], 7);
        CHECK_ERROR(jobs[2].wait(), DIST_TASK_FAILED, "boom");
        CHECK_STATUS(jobs[4].wait(), type == THREAD ? DIST_TASK_FAILED : DIST_WORKER_DIED);
        gate->await(round);
        CHECK_OK(dist_job_cancel(jobs[0]));
        CHECK_STATUS(jobs[0].wait(), DIST_CANCELLED);
        CHECK(answers[0] == 0 && answers[2] == 0 && answers[4] == 0);
    }
    CHECK_OK(w.drain());
}

CASE(a_launch_that_waits_for_an_instance_can_be_cancelled) {
    Worker w(Config(1).set(&Config::arena_bytes, 1 << 20));
    Gate gate;
    Graph graph(w, {}, [&] { w.submit(gated(THREAD, &gate, {fresh(1 << 20)})); });
    DistTaskId running = launch(graph), waiting = launch(graph), last = launch(graph);
    gate.await();
    CHECK_OK(dist_worker_cancel(w, waiting));
    CHECK_STATUS(w.wait(waiting), DIST_CANCELLED);
    gate.open();
    CHECK_OK(w.wait(running));
    CHECK_OK(w.wait(last));
    CHECK_EQ(gate.arrived, 2);
}

CASE(a_graph_may_be_destroyed_while_launches_run_and_wait) {
    Worker w(Config(1));
    Gate gate;
    Graph graph(w, {}, [&] { w.submit(gated(THREAD, &gate, {fresh(64)})); });
    for (int i = 0; i < 10; i++) launch(graph);
    graph.destroy();
    gate.open();
    CHECK_OK(w.drain());
    CHECK_EQ(gate.arrived, 10);
    EVENTUALLY(w.counters().arena_in_use == 0);
}

CASE(a_worker_may_be_destroyed_while_launches_run_and_wait) {
    Worker w(Config(1));
    Gate gate;
    Graph graph(w, {}, [&] { w.submit(stoppable(THREAD, &gate, {fresh(64)})); });
    for (int i = 0; i < 10; i++) launch(graph);
    gate.await();
    w.destroy();
    CHECK_EQ(gate.arrived, 1);
}

TYPED_CASE(a_task_launches_graphs) {
    Worker w(pool(type, 2));
    Handle h = w;
    int example[2], *x = w.alloc(8), *total = w.alloc();
    Graph inner(w, {in(example), out(example + 1)}, three_steps(w, type, example, example + 1));
    Graph in_turn(w, [&] {
        Task maker = add(type, total, nullptr, 1);
        w.submit(maker), w.submit(copy(type, static_cast<int *>(maker.args[1].ptr), total));
    });
    for (int i = 0; i < 8; i += 2)
        w.submit(Task(THREAD, {inout(x + i, 2), inout(total)}, [=, inner = inner.raw, in_turn = in_turn.raw](Call call) {
            h.submit(store(type, arg(call), i));
            launch(inner, {in(arg(call)), out(arg(call) + 1)});
            DistTaskId last = launch(inner, {in(arg(call) + 1), out(arg(call))});
            launch(in_turn), launch(in_turn);
            if (i % 4) CHECK_OK(h.wait(last)), CHECK_EQ(*arg(call), i + 222);
        }));
    CHECK_OK(w.drain());
    for (int i = 0; i < 8; i += 2) CHECK_EQ(x[i], i + 222);
    CHECK_EQ(*total, 8);
}

CASE(a_graph_may_launch_itself) {
    Worker w(Config(1));
    int depth = 30, *count = &depth;
    DistGraph *self = nullptr;
    Graph graph(w, {inout(count)}, [&] {
        w.submit(Task(THREAD, {inout(count), fresh(64)}, [self = &self](Call call) {
            if (--*arg(call)) launch(*self, {inout(arg(call))});
        }));
    });
    self = graph;
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(depth, 0);

    Graph in_turn(w, [&] {
        w.submit(Task(THREAD, {}, [self = &self](Call) { CHECK_ERROR(try_launch(*self), DIST_INVALID_ARGUMENT, "run in turn"); }));
    });
    self = in_turn;
    CHECK_OK(w.wait(launch(in_turn)));
}

CASE(a_task_captures_a_graph_and_may_destroy_it_before_its_launch_ends) {
    Worker w;
    Handle h = w;
    int x[2] = {1, 0};
    Gate gate;
    Graph in_turn(w, [&] { w.submit(gated(THREAD, &gate, {fresh(64)})); });
    DistTaskId task = w.submit(Task(THREAD, {inout(x, 2)}, [h, owner = &in_turn](Call call) {
        Graph graph(h, {in(arg(call)), out(arg(call) + 1)}, three_steps(h, THREAD, arg(call), arg(call) + 1));
        launch(graph), launch(*owner);
        owner->destroy();
    }));
    gate.await();
    settle();
    CHECK(w.counters().arena_in_use >= 64);
    gate.open();
    CHECK_OK(w.wait(task));
    CHECK_EQ(x[1], 112);
    EVENTUALLY(w.counters().arena_in_use == 0);
}

TYPED_CASE(a_captured_launch_is_a_copy_of_its_graph) {
    Worker w(pool(type, 2));
    int example[4], heap = 5, *x = w.alloc(2), *calls = w.alloc();
    Graph inner(w, {in(example), out(example + 1)}, [&] {
        three_steps(w, type, example, example + 1)();
        w.submit(increment(type, calls));
    });
    Graph outer(w, {in(example + 2), out(example + 3)}, [&] {
        int *between = temporary(w);
        launch(inner, {in(example + 2), out(between)});
        DistTaskId second = launch(inner, {in(between), out(between)});
        launch(inner, {in(between), out(example + 3)}, Task().after(second).priority(1));
    });
    inner.destroy();
    CHECK_ERROR(dist_worker_free(w, calls), DIST_INVALID_ARGUMENT, "used by a graph");
    launch(outer, {in(&heap), out(x)}), launch(outer, {in(x), out(&heap)});
    CHECK_OK(w.drain());
    CHECK(*x == 338 && heap == 671 && *calls == 6);
}

TYPED_CASE(a_nested_launch_keeps_the_buffers_of_a_graph_that_is_destroyed) {
    Worker w(pool(type, 2));
    int *weights = w.alloc(), *answer = w.alloc();
    *weights = 7;
    Gate *gate = w.gate();
    Graph graph(w, {out(answer)}, [&] { w.submit(copy(type, weights, answer).after(w.submit(gated(type, gate)))); });
    CHECK_OK(dist_worker_release(w, weights));
    Count *launched = w.alloc<Count>();
    w.submit(Task(THREAD, {out(answer)}, [launched, graph = &graph](Call) { launch(*graph), launched->add(); }));
    launched->await(1);
    graph.destroy();
    *w.alloc() = 666;
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*answer, 7);
}

CASE(a_captured_launch_keeps_a_buffer_that_begins_with_an_argument_of_the_capture) {
    Worker w;
    int *both = w.alloc(2), example = 0, answer = 0;
    both[1] = 7;
    Graph inner(w, {out(&example)}, [&] { w.submit(copy(THREAD, both + 1, &example)); });
    Graph outer(w, {out(both)}, [&] { launch(inner, {out(both)}); });
    inner.destroy();
    CHECK_OK(dist_worker_release(w, both));
    w.alloc(2)[1] = 666;
    CHECK_OK(w.wait(launch(outer, {out(&answer)})));
    CHECK_EQ(answer, 7);
}

CASE(a_released_buffer_goes_with_the_last_graph_that_uses_it) {
    Worker w;
    int *weights = w.alloc(), copied = 0;
    *weights = 7;
    Graph graph(w, [&] { w.submit(copy(THREAD, weights, &copied)); });
    CHECK_OK(dist_worker_release(w, weights));
    CHECK_STATUS(dist_worker_release(w, weights), DIST_INVALID_ARGUMENT);
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(copied, 7);
    graph.destroy();
    CHECK_EQ(w.counters().arena_in_use, 0);
    CHECK_OK(dist_worker_release(w, w.alloc()));
    CHECK_EQ(w.counters().arena_in_use, 0);
}

#define REFUSED(call, part) CHECK_ERROR(call, DIST_INVALID_ARGUMENT, part)

CASE(a_capture_refuses_what_no_launch_could_run) {
    Worker w(Config(1, 1));
    int x[8] = {}, *foreign = nullptr;
    DistGraph *graph = nullptr;
    const auto begin = [&](std::vector<DistArg> args) { return dist_worker_capture_begin_with(w, args.data(), args.size()); };
    DistArg buffer = fresh(64);
    REFUSED(dist_worker_capture_temporary(w, &buffer), "not capturing");
    REFUSED(dist_worker_capture_temporary(w, nullptr), "NULL");
    REFUSED(begin({in(x, 2), out(x + 1)}), "overlaps");
    REFUSED(begin({tile(x, 4, 2, 8, DIST_IN)}), "contiguous");
    REFUSED(begin({fresh(4)}), "argument 0");
    REFUSED(begin(std::vector<DistArg>(DIST_MAX_ARGS + 1)), "limit");
    Graph other(w, {}, [&] { foreign = temporary(w); });
    REFUSED(w.try_submit(nop(THREAD, {out(foreign)})), "temporary");

    CHECK_OK(begin({in(x, 2), out(x + 2, 2)}));
    REFUSED(w.try_submit(nop(THREAD, {out(x)})), "argument 0, which is DIST_IN");
    REFUSED(w.try_submit(nop(THREAD, {in(x + 3, 2)})), "only in part");
    REFUSED(w.try_submit(nop(THREAD, {out(foreign)})), "another capture");
    int *two = temporary(w, 2);
    REFUSED(w.try_submit(nop(THREAD, {out(two, 3)})), "only in part");
    buffer = fresh(DIST_MAX_GRAPH_BYTES);
    REFUSED(dist_worker_capture_temporary(w, &buffer), "limit");
    w.submit(nop(SUB, {out(two)}));
    w.submit(nop(SUB, {in(two, 2)}));
    REFUSED(dist_worker_capture_end(w, &graph), "byte 4 of a temporary of 8 bytes");

    CHECK_OK(begin({}));
    w.submit(nop(SUB, {fresh(size_t(1) << 30)}));
    CHECK_STATUS(dist_worker_capture_end(w, &graph), DIST_OUT_OF_MEMORY);
    CHECK_OK(w.run(nop(THREAD)));
    CHECK_EQ(w.counters().arena_in_use, 0);
}

CASE(a_launch_refuses_buffers_that_do_not_fit) {
    constexpr size_t COUNT = 1 << 16;
    Worker w(Config(1, 1).set(&Config::staging_bytes, 4096));
    int *x = w.alloc(COUNT), *y = w.alloc(COUNT), *small = w.alloc(), *foreign = nullptr;
    std::vector<int> heap(COUNT);
    Graph graph(w, {in(x, COUNT), out(y, COUNT)}, [&] {
        foreign = temporary(w, COUNT);
        w.submit(nop(SUB, {in(x, COUNT), out(y, COUNT)}).retries(1));
    });
    REFUSED(try_launch(graph, {in(x, COUNT)}), "captured with 2");
    REFUSED(try_launch(graph, {in(x, COUNT - 1), out(y, COUNT)}), "as at capture");
    REFUSED(try_launch(graph, {no_copy(in(x, COUNT)), out(y, COUNT)}), "as at capture");
    REFUSED(try_launch(graph, {in(x, COUNT), in(y, COUNT)}), "the graph writes it");
    REFUSED(try_launch(graph, {in(x, COUNT), fresh(4 * COUNT)}), "NULL");
    REFUSED(try_launch(graph, {in(x, COUNT), out(small, COUNT)}), "past the end");
    REFUSED(try_launch(graph, {in(foreign, COUNT), out(y, COUNT)}), "temporary");
    REFUSED(try_launch(graph, {in(x, COUNT), out(x, COUNT)}), "`max_retries`");
    CHECK_ERROR(try_launch(graph, {in(heap.data(), COUNT), out(y, COUNT)}), DIST_OUT_OF_MEMORY, "staging");
    CHECK_OK(w.wait(launch(graph, {in(y, COUNT), out(x, COUNT)})));
    CHECK_OK(w.drain());
}
