// Branches and loops that a graph's data decides.
#include <sys/mman.h>

#include <string>

#include "common.hpp"
#include "graphs.hpp"

namespace {

constexpr DistConditionalType IF = DIST_CONDITIONAL_IF, WHILE = DIST_CONDITIONAL_WHILE, SWITCH = DIST_CONDITIONAL_SWITCH;

Task decrement(DistWorkerType type, int *number) {
    return Task(type, {inout(number)}, [](Call call) { --*arg(call); });
}

/// Counts the steps of the Collatz sequence from `*number` to 1.
void capture_collatz(Handle w, DistWorkerType type, int *number, int *steps) {
    int *goes_on = temporary(w);
    const Task test(type, {in(number), out(goes_on)}, [](Call call) { *arg(call, 1) = *arg(call) != 1; });
    w.submit(store(type, steps, 0));
    w.submit(test);
    conditional(w, WHILE, goes_on, [&] {
        int *is_odd = temporary(w);
        w.submit(Task(type, {in(number), out(is_odd)}, [](Call call) { *arg(call, 1) = *arg(call) % 2; }));
        conditional(
            w, IF, is_odd, [&] { w.submit(Task(type, {inout(number)}, [](Call call) { *arg(call) = 3 * *arg(call) + 1; })); },
            [&] { w.submit(Task(type, {inout(number)}, [](Call call) { *arg(call) /= 2; })); });
        w.submit(increment(type, steps));
        w.submit(test);
    });
}

}  // namespace

TYPED_CASE(each_launch_takes_its_own_way) {
    Worker w(pool(type, 2));
    int example[2], numbers[] = {27, 1, 6, 7, 97}, *steps = w.alloc(5);
    Graph graph(w, {inout(example), out(example + 1)}, [&] { capture_collatz(w, type, example, example + 1); });
    for (int i = 0; i < 5; i++) launch(graph, {inout(numbers + i), out(steps + i)});
    CHECK_OK(w.drain());
    const int expected[] = {111, 0, 8, 16, 118};
    for (int i = 0; i < 5; i++) CHECK(numbers[i] == 1 && steps[i] == expected[i]);
}

TYPED_CASE(a_switch_runs_one_body_or_none_in_its_place_in_the_order) {
    Worker w(pool(type, 2));
    int *x = w.alloc(), *index = w.alloc();
    const auto digit = [&](int value) { return [&, value] { w.submit(append(type, x, value)); }; };
    Graph graph(w, [&] {
        w.submit(store(type, x, 9));
        conditional(w, SWITCH, index, digit(1), [] {}, digit(3));
        conditional(w, IF, index, digit(4));
        w.submit(append(type, x, 5));
    });
    const int cases[][2] = {{0, 915}, {1, 945}, {2, 9345}, {3, 945}, {-1, 945}};
    for (auto [chosen, expected] : cases) {
        w.submit(store(type, index, chosen));
        CHECK_OK(w.wait(launch(graph)));
        CHECK_EQ(*x, expected);
    }
}

CASE(other_tasks_run_beside_a_loop_and_after_names_it) {
    Worker w(Config(2));
    std::atomic<int> stop{0}, stage{0};
    int goes_on = 1;
    Graph graph(w, [&] {
        DistTaskId first = w.submit(Task(THREAD, {}, [stage = &stage](Call) { sleep_ms(5), *stage = 1; }));
        DistTaskId loop = conditional(w, WHILE, &goes_on, [&] {
            w.submit(Task(THREAD, {out(&goes_on)}, [stop = &stop, stage = &stage](Call call) {
                CHECK(*stage == 1 || *stage == 2);
                *stage = 2, *arg(call) = !*stop;
            }).after(first));
        });
        w.submit(Task(THREAD, {}, [stage = &stage](Call) { *stage = 3; }).after(loop));
        w.submit(Task(THREAD, {}, [stop = &stop, stage = &stage](Call) {
            EVENTUALLY(*stage == 2);
            *stop = 1;
        }));
    });
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(stage, 3);
}

CASE(a_long_loop_takes_no_more_stack_or_memory_than_a_short_one) {
    Worker w(Config(2));
    int left = 200000;
    Graph graph(w, [&] { conditional(w, WHILE, &left, [&] { w.submit(decrement(THREAD, &left)); }); });
    CHECK_OK(w.wait(launch(graph)));
    CHECK_EQ(left, 0);
}

TYPED_CASE(a_failure_ends_a_loop_and_fails_the_launch) {
    Worker w(pool(type, 2));
    int *left = w.alloc(), *after = w.alloc();
    Graph graph(w, [&] {
        conditional(w, WHILE, left, [&] {
            w.submit(Task(type, {inout(left)}, [](Call call) { return --*arg(call) == 5 ? dist_call_fail(call, "boom") : 0; }));
        });
        w.submit(Task(type, {in(left), out(after)}, [](Call call) { *arg(call, 1) = 1; }));
    });
    *left = 9;
    launch(graph);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK(*left == 5 && *after == 0);
    CHECK_OK(w.wait(launch(graph)));
    CHECK(*left == 0 && *after == 1);
}

CASE(a_branch_that_may_leave_bytes_alone_passes_their_poison_on) {
    Worker w;
    int *x = w.alloc(), zero = 0;
    const auto overwrite = [&] { w.submit(store(THREAD, x, 1)); };
    Graph maybe(w, [&] { conditional(w, IF, &zero, overwrite); }), surely(w, [&] { conditional(w, IF, &zero, overwrite, overwrite); });
    w.submit(failing(THREAD, {out(x)}));
    CHECK_STATUS(w.wait(launch(maybe)), DIST_CANCELLED);
    CHECK_OK(w.wait(launch(surely)));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

TYPED_CASE(an_endless_loop_can_be_cancelled_or_time_out) {
    Worker w(pool(type, 2));
    Count *rounds = w.alloc<Count>();
    Graph graph(w, {}, [&] {
        int *one = temporary(w);
        w.submit(store(type, one, 1));
        conditional(w, WHILE, one, [&] { w.submit(counting(type, rounds, {inout(one)})); });
    });
    for (int i = 0; i < 5; i++) {
        DistTaskId id = launch(graph);
        rounds->await(*rounds + 10);
        CHECK_OK(dist_worker_cancel(w, id));
        CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    }
    CHECK_STATUS(w.wait(launch(graph, {}, Task().timeout(20))), DIST_TIMEOUT);
    Graph outer(w, {}, [&] { launch(graph, {}, Task().timeout(20)); });
    CHECK_STATUS(w.wait(launch(outer)), DIST_TIMEOUT);
}

CASE(a_loop_that_runs_no_task_fails) {
    Worker w;
    int one = 1, zero = 0;
    Graph graph(w, [&] {
        conditional(w, WHILE, &one, [&] { conditional(w, IF, &zero, [&] { w.submit(store(THREAD, &one, 0)); }); });
    });
    CHECK_ERROR(w.wait(launch(graph)), DIST_TASK_FAILED, "would never end");
}

TYPED_CASE(a_captured_launch_and_one_on_overlapping_buffers_keep_their_loops) {
    Worker w(pool(type, 2));
    int example[2], x[3] = {6, 0, 7};
    Graph inner(w, {inout(example), out(example + 1)}, [&] { capture_collatz(w, type, example, example + 1); });
    Graph outer(w, {inout(example), out(example + 1)}, [&] {
        int *steps = temporary(w);
        launch(inner, {inout(example), out(steps)});
        launch(inner, {inout(steps), out(example + 1)});
    });
    launch(outer, {inout(x), out(x + 1)}), launch(outer, {inout(x + 2), out(x + 2)});
    CHECK_OK(w.drain());
    CHECK(x[0] == 1 && x[1] == 3 && x[2] == 4);
}

CASE(a_trace_has_each_round_of_a_loop) {
    Worker w(Config(2), UNSTARTED);
    const int32_t step = w.add("step", [](Call call) { return --*arg(call), 0; });
    w.init();
    int left = 3;
    Graph inner(w, [&] { conditional(w, WHILE, &left, [&] { w.submit(Task(THREAD, step, {inout(&left)})); }); });
    Graph outer(w, [&] { launch(inner); });
    CHECK_OK(dist_worker_trace_start(w, 0));
    CHECK_OK(w.wait(launch(outer)));
    CHECK_OK(dist_worker_trace_stop(w));
    const int file = memfd_create("trace", 0);
    const std::string path = "/proc/self/fd/" + std::to_string(file);
    for (auto format : {DIST_TRACE_SUMMARY, DIST_TRACE_CHROME, DIST_TRACE_DOT}) CHECK_OK(dist_worker_trace_write(w, format, path.c_str()));
    char text[8192] = "";
    CHECK(read(file, text, sizeof text - 1) > 0);
    close(file);
    int rounds = 0;
    for (const char *at = text; (at = std::strstr(at, "step")); at++) rounds++;
    CHECK_EQ(rounds, 3);
}

#define REFUSED(call, part) CHECK_ERROR(call, DIST_INVALID_ARGUMENT, part)

CASE(a_faulty_conditional_is_refused) {
    Worker w;
    int x = 0, *inner = nullptr;
    DistGraph *graph = nullptr;
    DistTaskId in_body = 0;
    REFUSED(dist_worker_conditional_begin(w, IF, &x), "not capturing");
    Graph good(w, [&] {
        REFUSED(dist_worker_conditional_begin(w, 3, &x), "DistConditionalType");
        REFUSED(dist_worker_conditional_begin(w, IF, nullptr), "NULL");
        REFUSED(dist_worker_conditional_next(w), "no branch or loop");
        REFUSED(dist_worker_conditional_end(w, nullptr), "no branch or loop");
        conditional(
            w, IF, &x, [&] { in_body = w.submit(store(THREAD, inner = temporary(w), 1)); },
            [&] { REFUSED(dist_worker_conditional_next(w), "at most two"); });
        REFUSED(w.try_submit(nop(THREAD, {out(inner)})), "body that has ended");
        REFUSED(w.try_submit(nop(THREAD).after(in_body)), "body that has ended");
        for (int i = 0; i < DIST_MAX_SUBGRAPH_DEPTH; i++) CHECK_OK(dist_worker_conditional_begin(w, SWITCH, &x));
        REFUSED(dist_worker_conditional_begin(w, IF, &x), "limit");
        w.submit(store(THREAD, &x, 5));
        for (int i = 0; i < DIST_MAX_SUBGRAPH_DEPTH; i++) CHECK_OK(dist_worker_conditional_end(w, nullptr));
    });
    CHECK_OK(w.wait(launch(good)));
    CHECK_EQ(x, 5);

    CHECK_OK(dist_worker_capture_begin(w));
    CHECK_OK(dist_worker_conditional_begin(w, IF, w.alloc()));
    REFUSED(dist_worker_capture_end(w, &graph), "has not ended");

    CHECK_OK(dist_worker_capture_begin(w));
    CHECK_OK(dist_worker_conditional_begin(w, WHILE, &x));
    REFUSED(dist_worker_conditional_next(w), "only one body");
    w.submit(nop(THREAD, {in(&x)}));
    REFUSED(dist_worker_conditional_end(w, nullptr), "writes its condition");
    REFUSED(dist_worker_capture_end(w, &graph), "writes its condition");

    CHECK_OK(dist_worker_capture_begin(w));
    int *unsure = temporary(w);
    conditional(w, IF, &x, [&] { w.submit(store(THREAD, unsure, 1)); });
    w.submit(nop(THREAD, {in(unsure)}));
    REFUSED(dist_worker_capture_end(w, &graph), "before a task has written it");
}
