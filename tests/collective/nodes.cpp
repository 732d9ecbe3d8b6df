// A collective as a node of the graph.
#include <deque>
#include <functional>

#include "../cluster/common.hpp"
#include "oracle.hpp"

static DistStatus submit(Handle w, const DistCollective &call, std::vector<DistRankBuffers> ranks,
                         const DistTask *options = nullptr) {
    return dist_worker_submit_collective(w, &call, ranks.data(), ranks.size(), options, nullptr);
}

/// It takes one trial in `every`.
static void try_all(Handle w, uint32_t ranks, unsigned char *rooms, const std::vector<uint32_t> &hosts = {}, int every = 1) {
    int number = 0;
    for (Trial trial : trials(ranks, 1)) {
        if (number++ % every) continue;
        trial.uneven = false, trial.in_place &= trial.pattern != DIST_ALL_TO_ALL, trial.hosts = hosts;
        std::deque<Side> sides;
        std::vector<DistRankBuffers> buffers;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            sides.emplace_back(trial, rank, &rooms[rank * ROOM]);
            buffers.push_back({sides[rank].send, sides[rank].recv});
        }
        DistCollective call = sides[0].call();
        call.hosts = hosts.empty() ? nullptr : hosts.data();
        CHECK_OK(submit(w, call, buffers));
        CHECK_OK(dist_worker_drain(w));
        for (const Side &side : sides) side.check();
    }
}

CASE(give_the_serial_result) {
    Worker w;
    Bytes rooms(5 * ROOM);
    for (uint32_t ranks = 1; ranks <= 5; ranks++) try_all(w, ranks, rooms.data());
}

HOSTS_CASE(give_the_serial_result_on_hosts) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker w(pod(3, 2));
    Bytes rooms(5 * ROOM);
    try_all(w, 5, w.alloc<unsigned char>(5 * ROOM), {2, 0, 1, 0, 2});
    try_all(w, 3, rooms.data(), {1, 1, 2}, 5);
    try_all(w, 2, rooms.data(), {}, 11);
}

HOSTS_CASE(on_hosts_may_have_more_parts_than_a_task_has_arguments) {
    if (!on_hosts(are_ranks, 2)) return;
    constexpr uint32_t RANKS = 40;
    Worker w(pod(2));
    int *from = w.alloc(RANKS * RANKS), *to = w.alloc(RANKS * RANKS);
    std::vector<DistRankBuffers> buffers;
    std::vector<uint32_t> hosts;
    for (uint32_t at = 0; at < RANKS * RANKS; at++) from[at] = at;
    for (uint32_t rank = 0; rank < RANKS; rank++) buffers.push_back({from + rank * RANKS, to + rank * RANKS}), hosts.push_back(rank % 2);
    DistCollective deal = collective(DIST_ALL_TO_ALL, DIST_INT32, 1);
    deal.hosts = hosts.data();
    // From a callback, where it cannot be a launch.
    std::function<void()> add = [&] { CHECK_OK(submit(w, deal, buffers)); };
    w.submit(Task(THREAD, {}, [](Call) {}).on_complete([](void *add, auto...) { (*static_cast<std::function<void()> *>(add))(); }, &add));
    for (int round = 0; round < 2; round++) CHECK_OK(w.drain());
    for (uint32_t at = 0; at < RANKS * RANKS; at++) CHECK_EQ(to[at], at % RANKS * RANKS + at / RANKS);
}

/// Four hosts with two chips each write and read the buffers of eight ranks.
static void sum_over_chips(int level, bool are_ranks) {
    if (!on_hosts(are_ranks, 4)) return;
    constexpr size_t COUNT = 1 << 19, BYTES = COUNT * sizeof(int);
    Worker w(pod(4, 2, 0, 2, level));
    const uint32_t hosts[] = {0, 0, 1, 1, 2, 2, 3, 3};
    int *all = w.alloc(8 * COUNT), *wrong = w.alloc(8);
    CHECK_OK(dist_worker_set_residence(w, all, 8 * BYTES, DIST_RESIDENCE_RESIDENT));
    std::vector<DistRankBuffers> buffers;
    for (int rank = 0; rank < 8; rank++) {
        buffers.push_back({all + rank * COUNT, all + rank * COUNT});
        w.submit(Task(CHIP, {out(all + rank * COUNT, COUNT)}, [=](Call call) {
            for (size_t at = 0; at < COUNT; at++) arg(call)[at] = at + rank;
        }).on(hosts[rank]));
    }
    DistCollective sum = collective(DIST_ALL_REDUCE, DIST_INT32, COUNT);
    sum.hosts = hosts;
    CHECK_OK(submit(w, sum, buffers));
    for (int rank = 0; rank < 8; rank++)
        w.submit(Task(CHIP, {in(all + rank * COUNT, COUNT), out(wrong + rank)}, [](Call call) {
            *arg(call, 1) = -1;
            for (size_t at = 0; at < COUNT; at++) *arg(call, 1) += arg(call)[at] != int(8 * at + 28);
        }).on(hosts[rank]));
    CHECK_OK(w.drain());
    for (int rank = 0; rank < 8; rank++) CHECK_EQ(wrong[rank], -1);
    // Each host gets a quarter of the others' own results, and then their quarters of the whole.
    for (uint32_t host = 0; host < 4 && are_ranks && level == 4; host++) CHECK_EQ(info(w, host).bytes_received / 4096, BYTES * 3 / 2 / 4096);
}

HOSTS_CASE(span_the_chips_of_a_pod) { sum_over_chips(4, are_ranks); }
HOSTS_CASE(span_the_chips_of_level_6) { sum_over_chips(6, are_ranks); }

HOSTS_CASE(on_hosts_are_one_node_and_can_be_captured) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker w(pod(2));
    const uint64_t in_use = w.counters().arena_bytes;
    int *x = w.alloc(4), *other = w.alloc(1);
    std::fill_n(x, 4, 1);
    uint32_t hosts[] = {0, 1, 1, 0};
    DistCollective sum = collective(DIST_REDUCE, DIST_INT32, 1);
    sum.hosts = hosts, sum.root = 1;
    const DistRankBuffers ranks[] = {{x, nullptr}, {x + 1, x + 1}, {x + 2, nullptr}, {x + 3, nullptr}};
    auto add = [&](const DistTask *options) {
        DistTaskId id;
        CHECK_OK(dist_worker_submit_collective(w, &sum, ranks, 4, options, &id));
        return id;
    };
    CHECK_OK(dist_worker_wait(w, add(nullptr), PATIENCE_MS));
    CHECK_EQ(x[1], 4);

    DistTaskId gate;
    Task event(THREAD, 0, {out(other)}), ordered(THREAD, 0, {in(other)});
    CHECK_OK(dist_worker_submit_event(w, event.get(), &gate));
    DistTaskId held = add(ordered.priority(1).get());
    CHECK_STATUS(dist_worker_wait(w, held, 30), DIST_NOT_READY);
    CHECK_OK(dist_worker_cancel(w, held));
    CHECK_OK(dist_worker_complete_event(w, gate, nullptr));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_EQ(x[1], 4);

    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(w));
    Task later(THREAD, {out(other)}, [](Call call) { *arg(call) = 5; });
    w.submit(later.after(add(ordered.get())));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    for (int round = 0; round < 2; round++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.drain());
    CHECK(x[1] == 10 && *other == 5);
    dist_graph_destroy(graph);

    // The node keeps neither the caller's buffer nor its own room.
    add(nullptr);
    for (int *buffer : {x, other}) CHECK_OK(dist_worker_free(w, buffer));
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().arena_bytes, in_use);

    hosts[3] = 2;
    CHECK_ERROR(submit(w, sum, {ranks, ranks + 4}), DIST_INVALID_ARGUMENT, "rank 3 is on host 2, but the worker has 2 hosts");
}

CASE(are_ordered_by_their_bytes) {
    constexpr size_t COUNT = 1 << 20;
    Worker w(Config(2, 0, 2));
    Gate *gate = w.gate();
    int *a = w.alloc(COUNT), *b = w.alloc(COUNT), last = 0;
    w.submit(Task(CHIP, {out(a, COUNT)}, [=](Call) { gate->pass(), std::fill_n(a, COUNT, 1); }));
    w.submit(Task(CHIP, {out(b, COUNT)}, [=](Call) { std::fill_n(b, COUNT, 20); }));
    CHECK_OK(submit(w, collective(DIST_ALL_REDUCE, DIST_INT32, COUNT), {{a, a}, {b, b}}));
    DistTaskId reader = w.submit(Task(CHIP, {in(b + COUNT - 1), out(&last)}, [](Call call) { *arg(call, 1) = *arg(call); }));
    CHECK_STATUS(dist_worker_wait(w, reader, 30), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
    CHECK(last == 21 && a[0] == 21 && a[COUNT / 2] == 21 && b[0] == 21);

    Task options;
    options.after(w.submit(failing(THREAD)));
    CHECK_OK(submit(w, collective(DIST_ALL_REDUCE, DIST_INT32, 1), {{a, a}, {b, b}}, options.get()));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    CHECK_EQ(a[0], 21);
}

CASE(bad_ones_are_refused) {
    Worker w;
    int x[8] = {};
    DistCollective sum = collective(DIST_ALL_REDUCE, DIST_INT32, 2);
    CHECK_ERROR(submit(w, sum, {}), DIST_INVALID_ARGUMENT, "0 ranks");
    CHECK_ERROR(submit(w, sum, {{x, x + 1}}), DIST_INVALID_ARGUMENT, "not in place");
    CHECK_ERROR(submit(w, sum, {{x, x + 4}, {x + 2, x + 5}}), DIST_INVALID_ARGUMENT, "overlaps that of rank 1");
    CHECK_ERROR(submit(w, sum, {{x, x}, {x + 2, nullptr}}), DIST_INVALID_ARGUMENT, "rank 1: `recv` is NULL");
    CHECK_ERROR(submit(w, collective(DIST_BARRIER, 0, 0), {{x, x}}), DIST_INVALID_ARGUMENT, "barrier");
    CHECK_EQ(w.counters().submitted, 0);
}
