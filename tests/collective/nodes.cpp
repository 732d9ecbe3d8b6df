// A collective as a node of the graph.
#include <deque>

#include "oracle.hpp"

static DistStatus submit(Handle w, const DistCollective &call, std::vector<DistRankBuffers> ranks,
                         const DistTask *options = nullptr) {
    return dist_worker_submit_collective(w, &call, ranks.data(), ranks.size(), options, nullptr);
}

CASE(give_the_serial_result) {
    Worker w;
    Bytes rooms(5 * ROOM);
    for (uint32_t ranks = 1; ranks <= 5; ranks++)
        for (Trial trial : trials(ranks, 1)) {
            trial.uneven = false, trial.in_place &= trial.pattern != DIST_ALL_TO_ALL;
            std::deque<Side> sides;
            std::vector<DistRankBuffers> buffers;
            for (uint32_t rank = 0; rank < ranks; rank++) {
                sides.emplace_back(trial, rank, &rooms[rank * ROOM]);
                buffers.push_back({sides[rank].send, sides[rank].recv});
            }
            CHECK_OK(submit(w, sides[0].call(), buffers));
            CHECK_OK(w.drain());
            for (const Side &side : sides) side.check();
        }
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
