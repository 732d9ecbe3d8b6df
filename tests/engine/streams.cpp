// Streams of tasks that come faster than they run. Their edges are made late, which must not show.
#include <string>

#include "common.hpp"

namespace {

/// Occupies the only thread, and then submits enough to make a stream.
Gate *saturate(Handle w) {
    Gate *gate = w.gate();
    w.submit(gated(THREAD, gate));
    gate->await();
    for (int i = 0; i < 100; i++) w.submit(nop(THREAD));
    return gate;
}

uint32_t mix(uint32_t a, uint32_t b) { return (a ^ b >> 7) * 2654435761u + 1; }

/// Each task updates one cell from `reads` others, as `pick` chooses them. An event holds them all
/// back until the last is submitted, if they are to be `held`.
template <class Pick>
void check_against_a_loop(Handle w, DistWorkerType type, bool held, int tasks, int reads, Pick pick) {
    constexpr int CELLS = 64;
    uint32_t *cells = w.alloc<uint32_t>(CELLS), expected[CELLS] = {};
    DistTaskId event = held ? w.event(Task(THREAD, 0, {inout(cells, CELLS)})) : 0;
    Task task(type, {}, [](Call call) {
        for (size_t i = 1; i < call->num_args; i++) *arg<uint32_t>(call) = mix(*arg<uint32_t>(call), *arg<uint32_t>(call, i));
    });
    for (int i = 0; i < tasks; i++) {
        uint32_t to = pick(i, 0) % CELLS;
        task.args = {inout(cells + to)};
        for (int read = 1; read <= reads; read++) {
            uint32_t from = pick(i, read) % CELLS;
            task.args.push_back(in(cells + from));
            expected[to] = mix(expected[to], expected[from]);
        }
        w.submit(task);
    }
    if (held) w.complete(event);
    CHECK_OK(dist_worker_drain(w));
    for (int i = 0; i < CELLS; i++) CHECK_EQ(cells[i], expected[i]);
}

uint32_t stencil(int task, int arg) { return arg == 0 ? task % 32 : (task / 16 + 1) % 2 * 16 + (task + arg + 14) % 16; }
uint32_t scattered(int task, int arg) { return mix(mix(task, 0), mix(arg, 0)) >> 16; }

}  // namespace

TYPED_CASE(a_stream_gives_the_result_of_a_loop) {
    for (uint32_t workers : {1, 3}) {
        Worker w(pool(type, workers));
        for (bool held : {false, true}) {
            check_against_a_loop(w, type, held, 3000, 3, stencil);
            for (int reads : {1, 7, 8, 20}) check_against_a_loop(w, type, held, 1000, reads, scattered);
        }
    }
}

CASE(more_tasks_than_the_threads_queue_holds_keep_their_order) {
    Worker w(Config(1).set(&Config::window, 50000));
    Gate *gate = saturate(w);
    int next = 0, *counter = &next;
    for (int i = 0; i < 20000; i++) w.submit(Task(THREAD, {inout(counter)}, [i](Call call) { CHECK_EQ((*arg(call))++, i); }));
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(next, 20000);
}

CASE(a_task_is_given_its_arguments_as_they_were_submitted) {
    Worker w(Config(1));
    char bytes[64];
    const size_t large = size_t(1) << 29;
    for (DistArg given : {in(bytes, 0), out(bytes, 64), no_copy(inout(bytes, large - 1)), no_copy(in(bytes, large)),
                          tile(bytes, 8, 1, 0, DIST_IN), tile(bytes, 8, 0, 16, DIST_OUT), tile(bytes, 8, 2, 16, DIST_INOUT)})
        CHECK_OK(w.run(Task(THREAD, {in(bytes), given}, [given](Call call) {
            const DistArg &got = call->args[1];
            CHECK(call->num_args == 2 && got.ptr == given.ptr && got.bytes == given.bytes && got.access == given.access);
            CHECK(got.rows == given.rows && got.stride == given.stride && got.flags == given.flags);
        })));
}

CASE(a_failure_cancels_its_dependants_while_no_thread_is_free) {
    Worker w(Config(1));
    int x = 0, y = 0, z = 0;
    DistTaskId event = w.event(Task(THREAD, 0, {out(&x)}));
    Gate *gate = saturate(w);
    DistTaskId first = w.submit(copy(THREAD, &x, &y)), second = w.submit(copy(THREAD, &y, &z));
    w.complete(event, "boom");
    CHECK_STATUS(w.poll(first), DIST_CANCELLED);
    CHECK_STATUS(w.poll(second), DIST_CANCELLED);
    gate->open();
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
}

CASE(a_cancelled_task_still_orders_those_around_it) {
    Worker w(Config(1));
    int x = 0;
    DistTaskId event = w.event(Task(THREAD, 0, {out(&x)}));
    Gate *gate = saturate(w);
    DistTaskId middle = w.submit(store(THREAD, &x, 1)), last = w.submit(store(THREAD, &x, 2));
    CHECK_OK(dist_worker_cancel(w, middle));
    CHECK_STATUS(w.poll(middle), DIST_CANCELLED);
    gate->open();
    CHECK_OK(w.run(nop(THREAD)));
    CHECK_STATUS(w.poll(last), DIST_NOT_READY);
    w.complete(event);
    CHECK_OK(w.wait(last));
    CHECK_EQ(x, 2);
}

CASE(a_dump_says_what_a_task_waits_for) {
    Worker w(Config(1));
    int x = 0;
    DistTaskId event = w.event(Task(THREAD, 0, {out(&x)}));
    Gate *gate = saturate(w);
    w.submit(increment(THREAD, &x));
    std::string dump;
    CHECK_OK(dist_worker_dump(w, [](void *dump, const char *text, size_t) { *static_cast<std::string *>(dump) = text; }, &dump));
    CHECK_CONTAINS(dump.c_str(), "which writes 4 bytes");
    w.complete(event);
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_wait_for_a_task_that_needs_the_waiter_is_refused) {
    Worker w(Config(1));
    Gate *gate = w.gate();
    int x = 0, y = 0;
    DistTaskId last = 0;
    w.submit(Task(THREAD, {out(&x)}, [w = Handle(w), gate, last = &last](Call) {
        gate->pass();
        CHECK_ERROR(w.wait(*last), DIST_INVALID_ARGUMENT, "cannot end before");
    }));
    gate->await();
    for (int i = 0; i < 100; i++) w.submit(nop(THREAD));
    w.submit(copy(THREAD, &x, &y));
    last = w.submit(increment(THREAD, &y));
    gate->open();
    CHECK_OK(w.drain());
}
