// DIST_COMMUTE: tasks on the same bytes run one at a time, in any order.
#include <malloc.h>

#include <vector>

#include "common.hpp"

namespace {

Task add_one(DistWorkerType type, std::initializer_list<DistArg> args) {
    return Task(type, args, [](Call call) {
        for (size_t i = 0; i < call->num_args; i++)
            if (call->args[i].access == DIST_INOUT) ++*arg(call, i);
    });
}

}  // namespace

TYPED_CASE(a_later_task_overtakes_one_that_is_not_ready) {
    Worker worker(pool(type, 2));
    int order = 0, seen = 0;
    auto append_digit = [&](int digit) {
        return Task(type, {commute(&order)}, [digit](Call call) { *arg(call) = *arg(call) * 10 + digit; });
    };
    DistTaskId event = worker.event();
    worker.submit(store(type, &order, 9));
    DistTaskId first = worker.submit(append_digit(1).after(event));
    CHECK_OK(worker.run(append_digit(2)));
    DistTaskId reader = worker.submit(copy(type, &order, &seen));
    // The reader has ended the set, so this one cannot overtake it.
    DistTaskId last = worker.submit(append_digit(3));
    settle();
    for (DistTaskId id : {first, reader, last}) CHECK_STATUS(worker.poll(id), DIST_NOT_READY);
    worker.complete(event);
    CHECK_OK(worker.drain());
    CHECK_EQ(seen, 921);
    CHECK_EQ(order, 9213);
}

TYPED_CASE(tasks_on_the_same_bytes_never_run_at_once) {
    Worker worker(pool(type, 3));
    Peak *peak = worker.alloc<Peak>();
    int *count = worker.alloc();
    for (int i = 0; i < 300; i++)
        worker.submit(Task(type, {commute(count)}, [peak](Call call) {
            peak->enter();
            int before = *arg(call);
            sleep_us(20);
            *arg(call) = before + 1;
            peak->leave();
        }));
    CHECK_OK(worker.drain());
    CHECK_EQ(*count, 300);
    CHECK_EQ(peak->most, 1);
}

TYPED_CASE(they_follow_earlier_readers_and_precede_later_writers) {
    Worker worker(pool(type, 3));
    Gate *reading = worker.gate(), *updating = worker.gate();
    int *x = worker.alloc(2);
    worker.submit(gated(type, reading, {in(x + 1)}));
    DistTaskId one = worker.submit(gated(type, updating, {commute(x, 2)})), two = worker.submit(nop(type, {commute(x, 2)}));
    DistTaskId writer = worker.submit(store(type, x, 5));
    reading->await();
    settle();
    CHECK_EQ(updating->arrived, 0);
    CHECK_STATUS(worker.poll(two), DIST_NOT_READY);
    reading->open();
    updating->await();
    settle();
    CHECK_STATUS(worker.poll(writer), DIST_NOT_READY);
    updating->open();
    CHECK_OK(worker.wait(writer));
    for (DistTaskId id : {one, two}) CHECK_OK(worker.poll(id));
}

TYPED_CASE(several_arguments_in_any_order_do_not_deadlock) {
    Worker worker(pool(type, 3));
    int *cells = worker.alloc(6), expected[6] = {};
    for (int round = 0; round < 10; round++)
        for (int a = 0; a < 6; a++)
            for (int b = 0; b < 6; b++) {
                worker.submit(add_one(type, {commute(cells + a), commute(cells + b), commute(cells + (a + b) % 6)}));
                for (int cell : {a, b, (a + b) % 6}) expected[cell]++;
            }
    CHECK_OK(worker.drain());
    for (int i = 0; i < 6; i++) CHECK_EQ(cells[i], expected[i]);
}

CASE(a_task_that_waits_for_one_turn_holds_no_other) {
    Worker worker(Config(3));
    Gate gate;
    int a = 0, b = 0;
    worker.submit(gated(THREAD, &gate, {commute(&a)}));
    gate.await();
    worker.submit(add_one(THREAD, {commute(&b), commute(&a)}));
    CHECK_OK(worker.run(add_one(THREAD, {commute(&b)})));
    gate.open();
    CHECK_OK(worker.drain());
    CHECK_EQ(b, 2);
}

CASE(waiting_tasks_start_by_priority) {
    Worker worker;
    Gate gate;
    int order = 0;
    worker.submit(gated(THREAD, &gate, {commute(&order)}));
    gate.await();
    for (int digit : {1, 3, 2})
        worker.submit(Task(THREAD, {commute(&order)}, [digit](Call call) { *arg(call) = *arg(call) * 10 + digit; }).priority(digit));
    gate.open();
    CHECK_OK(worker.drain());
    CHECK_EQ(order, 321);
}

TYPED_CASE(a_failure_cancels_those_that_have_not_run_and_the_next_reader) {
    Worker worker(pool(type, 2));
    Count *runs = worker.alloc<Count>();
    int *x = worker.alloc();
    DistTaskId event = worker.event(), done = worker.submit(nop(type, {commute(x)}));
    CHECK_OK(worker.wait(done));
    DistTaskId earlier = worker.submit(counting(type, runs, {commute(x)}).after(event));
    DistTaskId failed = worker.submit(failing(type, {commute(x)}));
    CHECK_ERROR(worker.wait(failed), DIST_TASK_FAILED, "boom");
    DistTaskId later = worker.submit(counting(type, runs, {commute(x)})), reader = worker.submit(counting(type, runs, {in(x)}));
    worker.complete(event);
    for (DistTaskId id : {earlier, later, reader}) CHECK_ERROR(worker.wait(id), DIST_CANCELLED, "boom");
    CHECK_EQ(*runs, 0);
    CHECK(worker.drain() != DIST_OK);
    CHECK_OK(worker.run(add_one(type, {commute(x)})));
}

CASE(a_reader_is_cancelled_by_a_failure_that_is_not_the_last_of_many) {
    Worker worker;
    int *x = worker.alloc();
    DistTaskId event = worker.event();
    worker.submit(failing(THREAD, {commute(x)}).after(event));
    std::vector<DistTaskId> held, readers;
    DistTaskId other_event = worker.event();
    for (int i = 0; i < 40; i++) held.push_back(worker.submit(nop(THREAD, {commute(x)}).after(other_event)));
    for (int i = 0; i < 3; i++) readers.push_back(worker.submit(nop(THREAD, {in(x)})));
    worker.complete(other_event);
    for (DistTaskId id : held) CHECK_OK(worker.wait(id));
    worker.complete(event);
    for (DistTaskId id : readers) CHECK_ERROR(worker.wait(id), DIST_CANCELLED, "boom");
    CHECK_ERROR(worker.run(nop(THREAD, {in(x)})), DIST_CANCELLED, "boom");
    worker.submit(store(THREAD, x, 1));
    CHECK_OK(worker.run(nop(THREAD, {in(x)})));
}

CASE(a_cancelled_task_is_reported_at_once_and_spares_earlier_and_new_ones) {
    Worker worker;
    Gate gate;
    int x = 0;
    worker.submit(gated(THREAD, &gate, {commute(&x)}));
    gate.await();
    DistTaskId earlier = worker.submit(add_one(THREAD, {commute(&x)})), victim = worker.submit(add_one(THREAD, {commute(&x)}));
    CHECK_OK(dist_worker_cancel(worker, victim));
    CHECK_STATUS(worker.wait(victim), DIST_CANCELLED);
    // The wait has given the bytes back to the caller.
    DistTaskId afterwards = worker.submit(add_one(THREAD, {commute(&x)}));
    gate.open();
    for (DistTaskId id : {earlier, afterwards}) CHECK_OK(worker.wait(id));
    CHECK_EQ(x, 2);
}

CASE(the_turn_lasts_until_the_nested_tasks_have_ended) {
    Worker worker(Config(4));
    Handle handle = worker;
    Peak peak, *shared = &peak;
    int x = 0;
    for (int i = 0; i < 20; i++)
        worker.submit(Task(THREAD, {commute(&x)}, [handle, shared](Call call) {
            for (int j = 0; j < 3; j++)
                handle.submit(Task(THREAD, {commute(arg(call))}, [shared](Call call) {
                    shared->enter();
                    sleep_us(50);
                    ++*arg(call);
                    shared->leave();
                }));
        }));
    CHECK_OK(worker.drain());
    CHECK_EQ(x, 60);
    CHECK_EQ(peak.most, 1);
}

CASE(a_wait_for_a_task_that_needs_the_turn_is_refused) {
    Worker worker;
    Handle handle = worker;
    Gate gate, *held = &gate;
    DistTaskId rival = 0, *awaited = &rival;
    int x = 0;
    worker.submit(Task(THREAD, {commute(&x)}, [=](Call) {
        held->pass();
        CHECK_ERROR(dist_worker_wait(handle, *awaited, 0), DIST_INVALID_ARGUMENT, "cannot end before");
    }));
    gate.await();
    rival = worker.submit(add_one(THREAD, {commute(&x)}));
    gate.open();
    CHECK_OK(worker.drain());
    CHECK_EQ(x, 1);
}

CASE(a_blocked_thread_runs_the_pinned_task_that_has_the_turn) {
    Worker worker;
    Handle handle = worker;
    int x = 0;
    CHECK_OK(worker.run(Task(THREAD, {inout(&x)}, [handle](Call call) {
                            handle.submit(add_one(THREAD, {commute(arg(call))}).pin(0));
                            CHECK_OK(handle.run(add_one(THREAD, {commute(arg(call))})));
                        }).pin(0)));
    CHECK_EQ(x, 2);
}

TYPED_CASE(a_capture_keeps_the_freedom_and_the_exclusion) {
    Worker worker(pool(type, 2));
    Count *overtaken = worker.alloc<Count>();
    int *x = worker.alloc(), *token = worker.alloc(), *seen = worker.alloc();
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(worker));
    worker.submit(Task(THREAD, {inout(token)}, [overtaken](Call call) { overtaken->await(uint32_t(++*arg(call))); }));
    worker.submit(add_one(type, {commute(x), in(token)}));
    worker.submit(counting(type, overtaken, {commute(x)}));
    for (int i = 0; i < 20; i++) worker.submit(add_one(type, {commute(x)}));
    worker.submit(copy(type, x, seen));
    CHECK_OK(dist_worker_capture_end(worker, &graph));
    for (int launch = 1; launch <= 3; launch++) {
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
        CHECK_OK(worker.drain());
        CHECK_EQ(*seen, 21 * launch);
    }
    dist_graph_destroy(graph);
}

CASE(a_buffer_is_released_after_all_of_its_tasks) {
    Worker worker;
    int *x = worker.alloc();
    DistTaskId event = worker.event();
    worker.submit(add_one(THREAD, {commute(x)}).after(event));
    CHECK_OK(worker.run(add_one(THREAD, {commute(x)})));
    CHECK_OK(dist_worker_free(worker, x));
    settle();
    CHECK(worker.counters().arena_in_use != 0);
    worker.complete(event);
    CHECK_OK(worker.drain());
    CHECK_EQ(worker.counters().arena_in_use, 0);
}

CASE(many_readers_of_many_sets_take_linear_time_and_memory) {
    constexpr int COUNT = 4000;
    Worker worker(Config().set(&DistWorkerConfig::window, 5 * COUNT));
    int *cells = worker.alloc(COUNT), *total = worker.alloc();
    DistTaskId event = worker.event();
    for (int i = 0; i < COUNT; i++) worker.submit(add_one(THREAD, {commute(cells + i), commute(total)}).after(event));
    auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    size_t before = heap_bytes();
    for (int i = 0; i < COUNT; i++)
        worker.submit(Task(THREAD, {in(cells, COUNT), in(total)}, [i](Call call) { return *arg(call, 1) != COUNT || arg(call)[i] != 1; }));
    // An edge for each pair would take 500 MB.
    CHECK(heap_bytes() < before + (100 << 20));
    worker.complete(event);
    CHECK_OK(worker.drain());
}

CASE(what_cannot_commute_is_refused) {
    Worker worker;
    int x = 0;
    DistTaskId id;
    CHECK_ERROR(worker.try_submit(nop(THREAD, {commute(&x)}).retries(1)), DIST_INVALID_ARGUMENT, "max_retries");
    CHECK_ERROR(worker.try_submit(nop(THREAD, {commute<int>(nullptr)})), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_ERROR(dist_worker_submit_event(worker, Task(THREAD, 0, {commute(&x)}).get(), &id), DIST_INVALID_ARGUMENT, "an event");
    CHECK_OK(worker.run(nop(THREAD, {commute(&x, 0)})));
    CHECK_OK(worker.run(nop(THREAD, {no_copy(commute(&x))})));
}
