// Promise 5 for new buffers, which take the memory of freed ones: never while anything may still use it.
#include <sys/mman.h>

#include <random>
#include <set>

#include "common.hpp"
#include "graphs.hpp"

namespace {

constexpr size_t BYTES = 4096, MIB = 1 << 20;

/// Submits `task`, and gives the new buffer that is its last argument.
int *new_buffer(Handle w, const Task &task, DistTaskId *id = nullptr, Here here = {}) {
    DistTaskId its = w.submit(task, here);
    if (id) *id = its;
    return static_cast<int *>(task.args.back().ptr);
}

Task produce(DistWorkerType type, int value, size_t bytes = BYTES) {
    return Task(type, {fresh(bytes)}, [=](Call call) { *arg(call) = value; });
}

Task add_one(DistWorkerType type, const int *from) {
    return Task(type, {in(from), fresh(BYTES)}, [](Call call) {
        // A task whose output is also its input would then go wrong.
        *arg(call, 1) = -1;
        *arg(call, 1) = *arg<volatile int>(call) + 1;
    });
}

Task gated_copy(DistWorkerType type, Gate *gate, const int *from, int *to) {
    return Task(type, {in(from), out(to)}, [=](Call call) { gate->pass(), *arg(call, 1) = *arg(call); });
}

void release(Handle w, void *buffer, Here here = {}) { here.ok(dist_worker_free(w, buffer), "free"); }

bool is_zero(const char *bytes, size_t count) { return bytes[0] == 0 && std::memcmp(bytes, bytes + 1, count - 1) == 0; }

Task fill(DistWorkerType type, size_t bytes) {
    return Task(type, {fresh(bytes)}, [=](Call call) { std::memset(arg(call), 0xff, bytes); });
}

/// Submits a chain behind the writer of `first`, and gives the number of buffers that it has used.
size_t chain(Handle w, DistWorkerType type, int *first, int length, int *result) {
    std::set<int *> seen;
    int *last = first;
    for (int i = 0; i < length; i++) {
        int *next = new_buffer(w, add_one(type, last));
        if (i > 0) release(w, last);
        seen.insert(last = next);
    }
    w.submit(copy(type, last, result));
    release(w, last);
    return seen.size();
}

}  // namespace

TYPED_CASE(a_chain_takes_two_buffers_before_any_task_has_run) {
    Worker w(pool(type, 2));
    int *x = w.alloc(2);
    DistTaskId start = w.event(Task(CHIP, 0, {out(x)}));
    CHECK_EQ(chain(w, type, x, 200, x + 1), 2);
    CHECK_EQ(w.counters().arena_in_use, 64 + 2 * BYTES);
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(x[1], 200);
    CHECK_EQ(w.counters().arena_in_use, 64);
}

TYPED_CASE(so_does_a_nested_chain) {
    Worker w(pool(type, 2));
    int *x = w.alloc(2);
    Handle handle = w;
    CHECK_OK(w.run(Task(THREAD, {inout(x, 2)}, [=](Call) { CHECK_EQ(chain(handle, type, x, 200, x + 1), 2); })));
    CHECK_EQ(x[1], 200);
    CHECK_EQ(w.counters().arena_in_use, 64);
}

TYPED_CASE(a_reader_that_the_task_does_not_follow_keeps_the_memory) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(type, 7));
    w.submit(gated_copy(type, gate, a, result));
    gate->await();
    int *b = new_buffer(w, add_one(type, a));
    release(w, a);
    DistTaskId id;
    int *c = new_buffer(w, add_one(type, b), &id);
    CHECK(c != a && new_buffer(w, produce(type, 0)) != a);
    CHECK_OK(w.wait(id));
    gate->open();
    CHECK_OK(w.drain());
    CHECK(*result == 7 && *c == 9);
    CHECK(new_buffer(w, produce(type, 0)) == a);
}

TYPED_CASE(a_callback_keeps_the_memory) {
    for (bool is_of_writer : {true, false}) {
        Worker w(pool(type, 1));
        struct Look {
            int *buffer, seen;
        } look{};
        const auto look_later = [](void *user, DistTaskId, DistStatus, const char *) {
            settle();
            static_cast<Look *>(user)->seen = *static_cast<Look *>(user)->buffer;
        };
        Gate *gate = w.gate();
        int *x = w.alloc();
        w.submit(gated(type, gate, {inout(x)}));
        Task writer = add_one(type, x);
        look.buffer = new_buffer(w, is_of_writer ? writer.on_complete(look_later, &look) : writer);
        Task reader = add_one(type, look.buffer);
        int *b = new_buffer(w, is_of_writer ? reader : reader.on_complete(look_later, &look));
        release(w, look.buffer);
        new_buffer(w, add_one(type, b));
        gate->open();
        CHECK_OK(w.drain());
        CHECK_EQ(look.seen, 1);
    }
}

TYPED_CASE(a_cancelled_task_keeps_the_memory_for_its_predecessors) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(type, 7));
    DistTaskId reader = w.submit(gated_copy(type, gate, a, result)), id;
    gate->await();
    release(w, a);
    CHECK(new_buffer(w, add_one(type, result), &id) == a);
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(dist_worker_wait(w, id, 20), DIST_NOT_READY);
    DistTaskId overwrite = w.submit(store(type, a, 0));
    release(w, a);
    CHECK(new_buffer(w, produce(type, 0)) != a);
    settle();
    gate->open();
    CHECK_OK(w.wait(reader));
    CHECK_OK(w.wait(overwrite));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_EQ(*result, 7);
}

CHILD_CASE(events_and_streamed_tasks_take_no_memory_that_is_in_use) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(THREAD, 7));
    w.submit(gated_copy(THREAD, gate, a, result));
    release(w, a);
    Task streamed = add_one(type, result), event(CHIP, 0, {in(result), fresh(BYTES)});
    streamed.raw.flags |= DIST_TASK_STREAMED;
    CHECK(new_buffer(w, streamed) != a);
    w.complete(w.event(event));
    CHECK(event.args[1].ptr != a);
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_refused_task_leaves_the_memory_to_its_users) {
    Worker w;
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(THREAD, 7));
    w.submit(gated_copy(THREAD, gate, a, result));
    release(w, a);
    CHECK_STATUS(w.try_submit(add_one(THREAD, result).after(~DistTaskId(0))), DIST_INVALID_ARGUMENT);
    CHECK(new_buffer(w, produce(THREAD, 0)) != a);
    CHECK_STATUS(w.try_submit(nop(THREAD, {in(result), fresh(BYTES), fresh(100 * MIB)})), DIST_OUT_OF_MEMORY);
    CHECK(new_buffer(w, produce(THREAD, 0)) != a && w.alloc(BYTES / sizeof(int)) != a);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*result, 7);
}

TYPED_CASE(a_writer_that_is_stopped_has_ended_before_its_memory_is_reused) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    DistTaskId id;
    int *a = new_buffer(w, Task(type, {fresh(BYTES)}, [=](Call call) {
        gate->arrived.add();
        for (double end = now_ms() + PATIENCE_MS; now_ms() < end;) {
            *arg<volatile int>(call) = -1;
            if (dist_call_should_stop(call)) end = std::min(end, now_ms() + 20);
        }
    }), &id);
    gate->await();
    release(w, a);
    CHECK_OK(dist_worker_cancel(w, id));
    int *b = new_buffer(w, produce(type, 5));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_EQ(*b, 5);
}

TYPED_CASE(a_reader_that_is_retried_finds_its_input_again) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    int *a = new_buffer(w, produce(type, 7));
    int *b = new_buffer(w, Task(type, {in(a), fresh(BYTES)}, [=](Call call) {
        gate->pass();
        *arg(call, 1) = *arg(call);
        if (gate->arrived == 2 && type != THREAD) raise(SIGKILL);
        return gate->arrived < 3 ? 1 : 0;
    }).retries(2));
    release(w, a);
    CHECK(new_buffer(w, add_one(type, b)) == a);
    gate->open();
    CHECK_OK(w.drain());
    CHECK(*a == 8 && *b == 7);
}

TYPED_CASE(a_task_nested_in_a_user_keeps_the_memory) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(type, 7));
    Handle handle = w;
    w.submit(Task(THREAD, {in(a), out(result)}, [=](Call) { handle.submit(gated_copy(type, gate, a, result)); }));
    gate->await();
    release(w, a);
    CHECK(new_buffer(w, produce(type, 0)) != a);
    int *b = new_buffer(w, add_one(type, result));
    settle();
    gate->open();
    CHECK_OK(w.drain());
    CHECK(*result == 7 && *b == 8);
}

TYPED_CASE(a_launch_keeps_the_memory) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, produce(type, 7));
    Graph graph(w, [&] { w.submit(gated_copy(type, gate, a, result)); });
    launch(graph);
    CHECK_OK(dist_worker_release(w, a));
    graph.destroy();
    CHECK(new_buffer(w, produce(type, 0)) != a);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*result, 7);
}

TYPED_CASE(poison_follows_the_data_and_not_the_memory) {
    Worker w(pool(type, 2));
    int *x = w.alloc(2);
    DistTaskId start = w.event(Task(CHIP, 0, {out(x)}));
    x[1] = -5;
    chain(w, type, x, 10, x + 1);
    w.complete(start, "boom");
    EVENTUALLY(w.counters().arena_in_use == 64);
    CHECK_EQ(x[1], -5);
    int *result = w.alloc(), *a = new_buffer(w, produce(type, 1));
    CHECK_OK(w.run(copy(type, new_buffer(w, add_one(type, a)), result)));
    CHECK_EQ(*result, 2);
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

TYPED_CASE(allocations_and_the_gaps_of_tiles_stay_zero) {
    Worker w(pool(type, 2).set(&Config::arena_bytes, 4 * MIB));
    release(w, new_buffer(w, fill(type, BYTES)));
    CHECK_OK(w.drain());
    int *rows = new_buffer(w, nop(type, {tile(nullptr, 64, 2, BYTES - 64, DIST_OUT)}));
    char *small = w.alloc<char>(BYTES);
    CHECK(is_zero(reinterpret_cast<char *>(rows), BYTES) && is_zero(small, BYTES));
    release(w, rows), release(w, small);
    CHECK(is_zero(w.alloc<char>(4 * MIB), 4 * MIB));
}

TYPED_CASE(an_allocation_waits_for_a_cached_buffer_that_is_in_use) {
    Worker w(pool(type, 2).set(&Config::arena_bytes, 4 * MIB));
    Gate *gate = w.gate();
    int *result = w.alloc(), *a = new_buffer(w, fill(type, BYTES));
    w.submit(gated_copy(type, gate, a, result));
    release(w, a);
    gate->await();
    Thread opener([=] { settle(), gate->open(); });
    CHECK(is_zero(w.alloc<char>(4 * MIB - 128), 4 * MIB - 128));
    CHECK_EQ(*result, -1);
    CHECK_EQ(w.counters().arena_in_use, 4 * MIB);
}

CASE(a_submit_goes_on_when_the_cache_is_full_of_blocked_tasks) {
    Worker w(Config(1).set(&Config::arena_bytes, 4 * MIB));
    DistTaskId start = w.event();
    std::set<int *> seen;
    for (int i = 0; i < 500; i++) {
        int *buffer = new_buffer(w, produce(THREAD, i).after(start));
        seen.insert(buffer), release(w, buffer);
    }
    CHECK_EQ(seen.size(), 500);
    CHECK_EQ(w.counters().arena_in_use, 500 * BYTES);
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().arena_in_use, 0);
}

CASE(idle_pages_go_back_to_the_system) {
    Worker w;
    char *buffer = reinterpret_cast<char *>(new_buffer(w, fill(THREAD, MIB)));
    release(w, buffer);
    CHECK_OK(w.drain());
    unsigned char flags = 1;
    EVENTUALLY(mincore(buffer + MIB / 2, 1, &flags) == 0 && !(flags & 1));
}

TYPED_CASE(random_programs_of_several_threads_give_the_serial_result) {
    // Small, so that the cache fills and allocations empty it.
    Worker w(pool(type, 2).set(&Config::arena_bytes, MIB));
    const auto client = [&](unsigned seed) {
        constexpr int TASKS = 3000;
        std::mt19937 random(seed);
        struct Value {
            int *buffer, expected;
        } values[4];
        for (Value &value : values) value = {new_buffer(w, produce(type, 1)), 1};
        for (int i = 0; i < TASKS; i++) {
            const Value a = values[random() % 4], b = values[random() % 4];
            const int sum = (a.expected * 3 + b.expected + i) % 10007;
            Task task(type, {in(a.buffer), in(b.buffer), fresh(BYTES << random() % 2)}, [=](Call call) {
                *arg<volatile int>(call, 2) = -1;
                if (*arg(call, 0) != a.expected || *arg(call, 1) != b.expected) return dist_call_fail(call, "overwritten");
                return *arg(call, 2) = sum, 0;
            });
            Value &replaced = values[random() % 4];
            int *buffer = new_buffer(w, task.priority(random() % 8 == 0));
            release(w, replaced.buffer);
            replaced = {buffer, sum};
            void *large;
            if (random() % 200 == 0) CHECK_STATUS(dist_worker_alloc(w, MIB, &large), DIST_OUT_OF_MEMORY);
        }
        for (Value &value : values) release(w, value.buffer);
        CHECK_OK(w.drain());
    };
    Thread other([&] { client(1); });
    client(2);
    other.join();
    CHECK_EQ(w.counters().arena_in_use, 0);
    CHECK(is_zero(w.alloc<char>(MIB), MIB));
}
