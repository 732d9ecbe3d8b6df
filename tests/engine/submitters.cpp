// Threads that submit streams at the same time. They end up in different shards, and their tasks must
// still be ordered by the bytes that they share.
#include <list>
#include <mutex>

#include "common.hpp"

namespace {

constexpr int CLIENTS = 3, CELLS = 64, ROUNDS = 30, LAPS = 20;

/// Runs `round(client)` on each of several threads, ROUNDS times. Before each, the thread submits a
/// stream on cells of its own, during which it collides with the others.
template <class Round>
void with_rivals(Handle w, DistWorkerType type, Round round) {
    Count *barrier = w.alloc<Count>();
    std::list<Thread> threads;
    for (int client = 0; client < CLIENTS; client++)
        threads.emplace_back([=] {
            int *cells = w.alloc(CELLS);
            Task task = increment(type, cells);
            barrier->meet(CLIENTS);
            for (int i = 0; i < ROUNDS; i++) {
                for (int at = 0; at < LAPS * CELLS; at++) task.args[0].ptr = cells + at % CELLS, w.submit(task);
                round(client);
            }
            CHECK_OK(w.run(nop(type, {in(cells, CELLS)})));
            for (int at = 0; at < CELLS; at++) CHECK_EQ(cells[at], ROUNDS * LAPS);
        });
}

/// The result depends on the order of all such steps.
constexpr uint32_t step(uint32_t value, int client) { return value * 31 + uint32_t(client) + 1; }

}  // namespace

TYPED_CASE(shared_bytes_are_written_in_submit_order) {
    Worker w(pool(type, 2));
    uint32_t *shared = w.alloc<uint32_t>(), expected = 0;
    std::mutex turn;
    with_rivals(w, type, [&](int client) {
        std::lock_guard<std::mutex> lock(turn);
        w.submit(Task(type, {inout(shared)}, [client](Call call) { *arg<uint32_t>(call) = step(*arg<uint32_t>(call), client); }));
        expected = step(expected, client);
        w.submit(Task(type, {in(shared)}, [expected](Call call) { return int(*arg<uint32_t>(call) != expected); }));
    });
    CHECK_OK(w.drain());
    CHECK_EQ(*shared, expected);
}

TYPED_CASE(a_reader_follows_the_updates_of_all_threads) {
    Worker w(pool(type, 2));
    int *sum = w.alloc(), expected = 0;
    std::mutex turn;
    with_rivals(w, type, [&](int client) {
        std::lock_guard<std::mutex> lock(turn);
        w.submit(Task(type, {commute(sum)}, [](Call call) { ++*arg(call); }));
        expected++;
        if (client == 1) w.submit(Task(type, {in(sum)}, [expected](Call call) { return int(*arg(call) != expected); }));
    });
    CHECK_OK(w.drain());
    CHECK_EQ(*sum, CLIENTS * ROUNDS);
}

TYPED_CASE(a_freed_buffer_outlives_the_readers_of_all_threads) {
    Worker w(pool(type, 2));
    int *buffer = w.alloc(), value = 0;
    std::mutex turn;
    with_rivals(w, type, [&](int client) {
        std::lock_guard<std::mutex> lock(turn);
        if (client == 0) {
            CHECK_OK(dist_worker_free(w, buffer));
            buffer = w.alloc();
            *buffer = ++value;
        }
        w.submit(Task(type, {in(buffer)}, [value](Call call) { return spin_us(200), int(*arg(call) != value); }));
    });
    CHECK_OK(w.drain());
}

TYPED_CASE(poison_reaches_the_readers_of_all_threads) {
    Worker w(pool(type, 2));
    int *poisoned = w.alloc();
    Count *runs = w.alloc<Count>();
    Job failed(w);
    w.submit(failing(type, {out(poisoned)}).job(failed));
    with_rivals(w, type, [&](int) {
        Job reader(w);
        w.submit(counting(type, runs, {in(poisoned)}).job(reader));
        CHECK_ERROR(reader.wait(), DIST_CANCELLED, "boom");
    });
    CHECK_EQ(*runs, 0);
    CHECK_ERROR(failed.wait(), DIST_TASK_FAILED, "boom");
}

CASE(the_launches_of_a_plain_capture_run_in_turn) {
    Worker w(Config(4));
    Peak *peak = w.alloc<Peak>();
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(Task(THREAD, {}, [peak](Call) { peak->enter(), spin_us(100), peak->leave(); }));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    with_rivals(w, THREAD, [&](int) { CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr)); });
    CHECK_OK(w.drain());
    CHECK_EQ(peak->most.load(), 1);
    dist_graph_destroy(graph);
}

TYPED_CASE(a_small_window_holds_up_no_thread_for_good) {
    Worker w(pool(type, 2).set(&DistWorkerConfig::window, 40));
    with_rivals(w, type, [](int) {});
    CHECK_OK(w.drain());
}
