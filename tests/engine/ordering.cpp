// Promise 1: overlapping bytes order tasks, and nothing else does.
#include "common.hpp"

namespace {

void check_ordered(Worker &w, DistWorkerType type, DistArg first, DistArg second) {
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    w.submit(gated(type, gate, {first}));
    w.submit(counting(type, runs, {second}));
    gate->await();
    settle();
    CHECK_EQ(*runs, 0);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*runs, 1);
}

void check_together(Worker &w, DistWorkerType type, DistArg first, DistArg second) {
    Count *barrier = w.alloc<Count>();
    w.submit(meeting(type, barrier, 2, {first}));
    w.submit(meeting(type, barrier, 2, {second}));
    CHECK_OK(w.drain());
}

}  // namespace

TYPED_CASE(one_common_byte_orders_each_hazard) {
    Worker w(pool(type, 2));
    char *bytes = w.alloc<char>(64);
    check_ordered(w, type, out(bytes, 32), in(bytes + 31, 8));
    check_ordered(w, type, in(bytes + 31, 8), out(bytes, 32));
    check_ordered(w, type, out(bytes, 32), out(bytes + 31, 8));
    check_ordered(w, type, inout(bytes + 5, 1), inout(bytes, 64));
}

TYPED_CASE(tiles_with_one_common_byte_are_ordered) {
    Worker w(pool(type, 2));
    char *matrix = w.alloc<char>(4096);
    DistArg left = tile(matrix, 16, 8, 64, DIST_OUT);
    check_ordered(w, type, left, tile(matrix + 7 * 64 + 15, 16, 8, 64, DIST_IN));
    check_ordered(w, type, left, tile(matrix + 16, 1, 3, 63, DIST_IN));
    check_ordered(w, type, in(matrix + 3 * 64 + 15, 2), left);
}

TYPED_CASE(tasks_that_share_no_written_byte_run_together) {
    Worker w(pool(type, 2));
    char on_stack[64] = {};
    for (char *bytes : {w.alloc<char>(64), +on_stack}) {
        check_together(w, type, in(bytes, 64), in(bytes, 64));
        check_together(w, type, out(bytes, 31), out(bytes + 31, 33));
        check_together(w, type, inout(bytes, 64), inout(bytes + 8, 0));
    }
}

TYPED_CASE(interleaved_tiles_run_together) {
    Worker w(pool(type, 2));
    char on_stack[1024] = {};
    for (char *matrix : {w.alloc<char>(1024), +on_stack}) {
        DistArg left = tile(matrix, 16, 8, 64, DIST_INOUT);
        check_together(w, type, left, tile(matrix + 16, 48, 8, 64, DIST_INOUT));
        check_together(w, type, left, tile(matrix + 32, 16, 4, 128, DIST_INOUT));
        check_together(w, type, left, out(matrix + 64 + 16, 48));
    }
}

TYPED_CASE(a_writer_waits_for_every_reader) {
    Worker w(pool(type, 3));
    int *x = w.alloc();
    Gate *gate = w.gate();
    w.submit(gated(type, gate, {in(x)}));
    DistTaskId last_reader = 0;
    for (int i = 0; i < 200; i++) last_reader = w.submit(nop(type, {in(x)}));
    DistTaskId writer = w.submit(store(type, x, 1));
    CHECK_OK(w.wait(last_reader));
    settle();
    CHECK_EQ(*x, 0);
    gate->open();
    CHECK_OK(w.wait(writer));
    CHECK_EQ(*x, 1);
}

TYPED_CASE(no_copy_orders_an_address_that_cannot_be_read) {
    Worker w(pool(type, 2));
    char *token = reinterpret_cast<char *>(64);
    check_ordered(w, type, no_copy(out(token, 8)), no_copy(in(token + 7, 8)));
    CHECK_OK(w.run(Task(type, {no_copy(inout(token, 8))}, [=](Call call) { CHECK(arg<char>(call) == token); })));
}

TYPED_CASE(after_orders_tasks_that_share_nothing) {
    Worker w(pool(type, 3));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    DistTaskId ended = w.submit(nop(type));
    CHECK_OK(w.wait(ended));
    DistTaskId held = w.submit(gated(type, gate));
    w.submit(counting(type, runs).after(ended).after(held).after(held));
    gate->await();
    settle();
    CHECK_EQ(*runs, 0);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*runs, 1);
}

TYPED_CASE(higher_priority_goes_first) {
    Worker w(pool(type, 1));
    int *order = w.alloc();
    DistTaskId start = w.event();
    const int priorities[] = {0, -5, 7, 100, -1, 3}, places[] = {4, 6, 2, 1, 5, 3};
    for (int i = 0; i < 6; i++) {
        int place = places[i];
        w.submit(Task(type, {}, [=](Call) { *order = *order * 10 + place; }).priority(priorities[i]).after(start));
    }
    // With the one worker held, all six are ready before any can start.
    Gate *gate = w.gate();
    w.submit(gated(type, gate));
    gate->await();
    w.complete(start);
    CHECK_OK(w.wait(start));
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*order, 123456);
}

TYPED_CASE(a_higher_priority_passes_a_stream_of_one_priority) {
    for (int priority : {-3, 0, 2}) {
        Worker w(pool(type, 1));
        int *count = w.alloc(), *seen = w.alloc(2), *link = w.alloc();
        Gate *gate = w.gate();
        w.submit(gated(type, gate).priority(priority));
        gate->await();
        // Every other one follows the one before it, so that some are posted before they are ready.
        for (int i = 0; i < 100; i++) {
            w.submit(Task(type, {}, [=](Call) { ++*count; }).priority(priority));
            w.submit(increment(type, link).priority(priority));
        }
        w.submit(Task(type, {}, [=](Call) { seen[0] = *count; }).priority(priority - 1));
        w.submit(Task(type, {}, [=](Call) { seen[1] = 1 + *count + *link; }).priority(priority + 1));
        gate->open();
        EVENTUALLY(w.counters().succeeded == 203);
        CHECK_OK(w.drain());
        CHECK(seen[0] == 100 && seen[1] == 1 && *link == 100);
    }
}

TYPED_CASE(a_chain_longer_than_any_ring_or_window) {
    Worker w(pool(type, 2));
    int *x = w.alloc();
    Task step = increment(type, x);
    for (int i = 0; i < 50000; i++) w.submit(step);
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 50000);
}
