// Data follows tasks: what moves, between which hosts, and what the caller sees.
#include <algorithm>
#include <numeric>

#include "common.hpp"

using namespace test;

namespace {

constexpr size_t KIB = 1 << 10, MIB = 1 << 20, GIB = 1 << 30;

/// Writes `value` to every byte of argument 0.
Task fill(DistArg where, uint8_t value, DistWorkerType type = THREAD) {
    return Task(type, {where}, [value](Call call) {
        const DistArg &to = call->args[0];
        for (size_t row = 0; row < std::max<size_t>(to.rows, 1); row++) std::memset(arg<char>(call) + row * to.stride, value, to.bytes);
    });
}

bool holds(const uint8_t *bytes, size_t count, uint8_t value) {
    return bytes[0] == value && std::memcmp(bytes, bytes + 1, count - 1) == 0;
}

/// Fails unless every byte of argument 0 is `value`.
Task expect(DistArg where, uint8_t value) {
    return Task(THREAD, {where}, [value](Call call) {
        const DistArg &from = call->args[0];
        for (size_t row = 0; row < std::max<size_t>(from.rows, 1); row++)
            if (!holds(arg<uint8_t>(call) + row * from.stride, from.bytes, value)) return dist_call_fail(call, "stale bytes");
        return 0;
    });
}

void reside(DistWorker *worker, const void *start, size_t bytes, DistResidence residence) {
    CHECK_OK(dist_worker_set_residence(worker, start, bytes, residence));
}

uint8_t *reserve(size_t bytes) {
    void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(start != MAP_FAILED);
    return static_cast<uint8_t *>(start);
}

}  // namespace

HOSTS_CASE(any_buffer_works_on_any_worker_of_any_host) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker worker(pod(3, 1, 1, 1));
    std::vector<uint8_t> heap(300 * KIB);
    uint8_t value = 0;
    for (uint8_t *bytes : {heap.data(), worker.alloc<uint8_t>(heap.size())})
        for (DistWorkerType type : {THREAD, SUB, CHIP, DIST})
            for (uint32_t host = 0; host < 3; host++) {
                worker.submit(fill(out(bytes, heap.size()), ++value, type).on(host));
                CHECK_OK(worker.run(expect(in(bytes, heap.size()), value).on((host + 1) % 3)));
                CHECK(holds(bytes, heap.size(), value));
            }
}

HOSTS_CASE(the_unwritten_part_of_an_output_is_never_another_tasks) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 2, 2, 0, 5));
    std::vector<uint8_t> heap(300 * KIB);
    const auto first = [](Call call) { call->rank == 0 ? void(*arg<uint8_t>(call) = 1) : void(); };
    for (uint8_t *bytes : {heap.data(), worker.alloc<uint8_t>(heap.size())})
        for (DistWorkerType type : {THREAD, SUB})
            for (uint32_t host = 0; host < 4; host++)
                for (const Task &task : {Task(type, {out(bytes, heap.size())}, first).group(2),
                                         Task(type, {tile(bytes, 100, 1000, 300, DIST_OUT)}, first),
                                         failing(type, {out(bytes, heap.size())}).retries(1)}) {
                    CHECK_OK(worker.run(fill(out(bytes, heap.size()), 77, type).on(host)));
                    // As if the buffer had been freed, and given to another request.
                    std::memset(bytes, 5, heap.size());
                    worker.submit(Task(task).on(host));
                    CHECK_EQ(worker.drain(), task.raw.max_retries ? DIST_TASK_FAILED : DIST_OK);
                    const bool may_be_zero = are_ranks && host != 0;
                    CHECK(std::all_of(bytes + 1, bytes + heap.size(), [=](uint8_t it) { return it == 5 || (may_be_zero && it == 0); }));
                }
}

CASE(only_what_is_missing_moves_and_not_through_rank_0) {
    if (!on_ranks(3)) return;
    Worker worker(pod(3));
    std::vector<uint8_t> bytes(MIB);
    reside(worker, bytes.data(), MIB, DIST_RESIDENCE_RESIDENT);
    worker.submit(fill(out(bytes.data(), MIB), 1).on(1));
    worker.submit(expect(in(bytes.data(), 1000), 1).on(2));
    for (int again = 0; again < 3; again++) worker.submit(expect(in(bytes.data(), MIB), 1).on(2));
    worker.submit(fill(out(bytes.data() + 5, 7), 1).on(1));
    worker.submit(expect(in(bytes.data(), MIB), 1).on(2));
    CHECK_OK(worker.drain());
    CHECK_EQ(info(worker, 0).bytes_sent + info(worker, 0).bytes_received + info(worker, 1).bytes_received, 0);
    CHECK_EQ(info(worker, 1).bytes_sent, MIB + 7);
    CHECK_EQ(info(worker, 2).bytes_received, MIB + 7);
    CHECK(holds(bytes.data(), MIB, 0));

    reside(worker, bytes.data(), MIB, DIST_RESIDENCE_HOME);
    CHECK(holds(bytes.data(), MIB, 1));
    CHECK_EQ(info(worker, 0).bytes_received, MIB);
}

CASE(a_tile_moves_without_the_bytes_between_its_rows) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    for (size_t width : {size_t(3), 40 * KIB}) {
        const size_t rows = 20 * MIB / (3 * width), before = info(worker, 1).bytes_sent;
        std::vector<uint8_t> matrix(rows * 3 * width, 9);
        worker.submit(expect(tile(&matrix[width], width, rows, 3 * width, DIST_IN), 9).on(1));
        worker.submit(fill(tile(&matrix[width], width, rows, 3 * width, DIST_INOUT), 4).on(1));
        CHECK_OK(worker.drain());
        for (size_t run = 0; run < 3 * rows; run++) CHECK(holds(&matrix[run * width], width, run % 3 == 1 ? 4 : 9));
        CHECK_EQ(info(worker, 1).bytes_sent - before, rows * width);
        CHECK_EQ(info(worker, 1).bytes_received - before, rows * width);
    }
}

CASE(a_stencil_moves_only_its_halos) {
    if (!on_ranks(3)) return;
    static constexpr size_t ROWS = 16, WIDTH = 512, STEPS = 20, CELLS = (3 * ROWS + 2) * WIDTH;
    const auto relax = [](const double *from, double *to, size_t cells) {
        for (size_t i = 0; i < cells; i++) to[i] = (from[i] + from[i + WIDTH] + from[i + 2 * WIDTH]) / 3;
    };
    Worker worker(pod(3));
    std::vector<double> grids(2 * CELLS);
    std::iota(grids.begin(), grids.end(), 0.0);
    for (double &cell : grids) cell *= cell;
    std::vector<double> serial = grids;
    const auto steps = [&](size_t count) {
        for (size_t step = 0; step < count; step++) {
            const size_t from = step % 2 * CELLS, to = CELLS - from + WIDTH;
            relax(&serial[from], &serial[to], 3 * ROWS * WIDTH);
            for (uint32_t host = 0; host < 3; host++) {
                const size_t first = host * ROWS * WIDTH;
                worker.submit(Task(THREAD, {in(&grids[from + first], (ROWS + 2) * WIDTH), out(&grids[to + first], ROWS * WIDTH)},
                                   [relax](Call call) { relax(arg<double>(call), arg<double>(call, 1), ROWS * WIDTH); }).on(host));
            }
        }
        CHECK_OK(worker.drain());
        return info(worker, 0).bytes_sent + info(worker, 1).bytes_sent + info(worker, 2).bytes_sent;
    };
    reside(worker, grids.data(), 2 * CELLS * sizeof(double), DIST_RESIDENCE_RESIDENT);
    const uint64_t spread = steps(2);
    CHECK_EQ(steps(STEPS) - spread, STEPS * 4 * WIDTH * sizeof(double));
    reside(worker, grids.data(), 2 * CELLS * sizeof(double), DIST_RESIDENCE_HOME);
    CHECK(grids == serial);
}

CASE(a_wait_drops_the_copies_unless_the_buffer_is_constant) {
    if (!on_ranks(3)) return;
    for (int level : {4, 5}) {
        Worker worker(pod(3, 1, 0, 0, level).set(&Config::flags, 0), UNSTARTED);
        if (has_served(worker)) continue;
        std::vector<uint8_t> bytes(KIB);
        for (uint8_t value = 1; value <= 3; value++) {
            std::fill(bytes.begin(), bytes.end(), value);
            worker.submit(expect(in(bytes.data(), KIB), value).on(2));
            CHECK_OK(worker.run(expect(in(bytes.data(), KIB), value).on(1)));
            CHECK_OK(worker.drain());
        }
        CHECK_EQ(info(worker, 1).bytes_received, 3 * KIB);
        reside(worker, bytes.data(), KIB, DIST_RESIDENCE_CONSTANT);
        for (int again = 0; again < 3; again++) CHECK_OK(worker.run(expect(in(bytes.data(), KIB), 3).on(1)));
        CHECK_EQ(info(worker, 1).bytes_received, 4 * KIB);
        CHECK_OK(worker.run(fill(out(bytes.data(), KIB), 7).on(1)));
        CHECK(holds(bytes.data(), KIB, 7));

        reside(worker, bytes.data(), KIB, DIST_RESIDENCE_HOME);
        std::fill(bytes.begin(), bytes.end(), 8);
        CHECK_OK(worker.run(expect(in(bytes.data(), KIB), 8).on(1)));
    }
}

CASE(a_callback_and_a_poll_find_the_results_at_home) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    static uint8_t bytes[MIB];
    static Count calls;
    const auto look = [](void *, DistTaskId, DistStatus status, const char *) {
        CHECK_OK(status);
        CHECK(holds(bytes, MIB, 1));
        calls.add();
    };
    worker.submit(fill(out(bytes, MIB), 1).on(1).on_complete(look, nullptr));
    calls.await(1);
    const DistTaskId task = worker.submit(fill(out(bytes, MIB), 2).on(1));
    EVENTUALLY(worker.poll(task) == DIST_OK);
    CHECK(holds(bytes, MIB, 2));
    worker.submit(fill(out(bytes, MIB), 3).on(1));
    worker.destroy();
    CHECK(holds(bytes, MIB, 3));
}

CASE(a_task_goes_to_the_host_that_has_its_input) {
    if (!on_ranks(3)) return;
    Worker worker(pod(3));
    uint8_t *large = worker.alloc<uint8_t>(4 * MIB), *small = worker.alloc<uint8_t>(KIB);
    for (uint32_t host : {1, 2, 0}) {
        worker.submit(fill(out(large, 4 * MIB), 1).on(host));
        worker.submit(fill(out(small, KIB), 1).on((host + 1) % 3));
        uint32_t where = 9;
        worker.submit(Task(THREAD, {out(&where), in(small, KIB), in(large, 4 * MIB)}, [](Call call) { *arg<uint32_t>(call) = call->host; }));
        CHECK_OK(worker.drain());
        CHECK_EQ(where, host);
    }
}

CASE(a_task_does_not_follow_a_small_input_away_from_its_large_one) {
    if (!on_ranks(3)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(3));
    uint8_t *large = worker.alloc<uint8_t>(4 * MIB), *small = worker.alloc<uint8_t>(KIB);
    reside(worker, large, 4 * MIB, DIST_RESIDENCE_RESIDENT);
    worker.submit(fill(out(large, 4 * MIB), 1).on(1));
    // Tasks are pipelined only to a host that has been quick.
    for (int i = 0; i < 200; i++) worker.submit(fill(out(small, KIB), 1).on(2));
    CHECK_OK(worker.drain());
    worker.submit(gated(THREAD, gate, {out(small, KIB)}).on(2));
    gate->await();
    uint32_t where = 9;
    worker.submit(Task(THREAD, {out(&where), in(small, KIB), in(large, 4 * MIB)}, [](Call call) { *arg<uint32_t>(call) = call->host; }));
    settle();
    gate->open();
    CHECK_OK(worker.drain());
    CHECK_EQ(where, 1);
}

CASE(data_moves_while_the_hosts_work) {
    if (!on_ranks(2)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(2));
    std::vector<uint8_t> bytes(MIB, 5);
    for (uint32_t host : {0, 1}) worker.submit(gated(THREAD, gate).on(host));
    gate->await(2);
    worker.submit(expect(in(bytes.data(), MIB), 5).on(1));
    EVENTUALLY(info(worker, 1).bytes_received == MIB);
    gate->open();
    CHECK_OK(worker.drain());
}

CASE(copies_stay_under_the_cap) {
    if (!on_ranks(2)) return;
    constexpr size_t CAP = 2 * MIB, PIECE = 256 * KIB, PIECES = 200;
    Worker worker(pod(2).set(&Config::copy_bytes, CAP));
    uint8_t *bytes = worker.alloc<uint8_t>(PIECES * PIECE);
    reside(worker, bytes, PIECES * PIECE, DIST_RESIDENCE_RESIDENT);
    const size_t before = resident_bytes(info(worker, 1).pid);
    for (size_t i = 0; i < PIECES; i++) worker.submit(fill(out(bytes + i * PIECE, PIECE), uint8_t(i)).on(1));
    for (size_t i = 0; i < PIECES; i++) worker.submit(expect(in(bytes + i * PIECE, PIECE), uint8_t(i)).on(1));
    CHECK_OK(worker.drain());
    CHECK(info(worker, 1).copy_bytes <= CAP);
    CHECK(resident_bytes(info(worker, 1).pid) < before + PIECES * PIECE / 4);

    CHECK_ERROR(worker.run(fill(out(bytes, 2 * CAP), 1).on(1)), DIST_OUT_OF_MEMORY, "`copy_bytes`");
    CHECK_STATUS(worker.drain(), DIST_OUT_OF_MEMORY);
    for (size_t i = 0; i < 8; i++) worker.submit(fill(out(bytes + i * 2 * CAP, 2 * CAP), 1));
    CHECK_OK(worker.drain());
}

CASE(a_freed_buffer_leaves_no_copy) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    for (int round = 0; round < 3; round++) {
        uint8_t *bytes = worker.alloc<uint8_t>(8 * MIB);
        worker.submit(expect(in(bytes, 8 * MIB), 0).on(1));
        reside(worker, bytes, 8 * MIB, DIST_RESIDENCE_RESIDENT);
        worker.submit(fill(out(bytes, 8 * MIB), 1).on(1));
        CHECK_OK(dist_worker_free(worker, bytes));
        CHECK_OK(worker.drain());
        CHECK(info(worker, 1).copy_bytes <= 128 * KIB);
    }
    CHECK_EQ(info(worker, 1).bytes_sent, 0);
}

CASE(buffers_may_lie_all_over_the_address_space) {
    if (!on_ranks(2)) return;
    constexpr size_t APART = 300 * GIB, COUNT = 60;
    Worker worker(pod(2));
    uint8_t *first = reserve(APART * COUNT);
    for (size_t i = 0; i < COUNT; i++) worker.submit(fill(out(first + i * APART, 100), uint8_t(i)).on(1));
    for (size_t i = 0; i < COUNT; i++) worker.submit(expect(in(first + i * APART, 100), uint8_t(i)).on(1));
    CHECK_OK(worker.drain());
    for (size_t i = 0; i < COUNT; i++) CHECK(holds(first + i * APART, 100, uint8_t(i)));
    CHECK_ERROR(worker.run(expect(tile(first, 1, COUNT, APART, DIST_IN), 0).on(1)), DIST_OUT_OF_MEMORY, "address space");
}

FULL_CASE(buffers_and_tiles_over_2_gib) {
    if (!on_ranks(3)) return;
    constexpr size_t BYTES = 2 * GIB + 123 * MIB + 5;
    Worker worker(pod(3));
    uint8_t *bytes = reserve(BYTES);
    const auto drain = [&] { return dist_worker_drain_for(worker, 10 * PATIENCE_MS); };
    worker.submit(fill(out(bytes, BYTES), 1).on(1));
    worker.submit(expect(in(bytes, BYTES), 1).on(2));
    CHECK_OK(drain());
    CHECK(holds(bytes, BYTES, 1));
    CHECK_EQ(info(worker, 2).bytes_received, BYTES);

    constexpr size_t WIDTH = 4000, STRIDE = 4001, ROWS = BYTES / STRIDE;
    static_assert(WIDTH * ROWS > 2 * GIB);
    worker.submit(fill(tile(bytes, WIDTH, ROWS, STRIDE, DIST_INOUT), 2).on(2));
    CHECK_OK(drain());
    for (size_t row = 0; row < ROWS; row++) CHECK(holds(bytes + row * STRIDE, WIDTH, 2) && bytes[row * STRIDE + WIDTH] == 1);
}

CASE(a_long_backlog_of_small_transfers_is_worked_off) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    std::vector<uint32_t> cells(100000);
    std::iota(cells.begin(), cells.end(), 0);
    for (uint32_t &cell : cells) worker.submit(Task(THREAD, {inout(&cell)}, [](Call call) { *arg<uint32_t>(call) *= 3; }).on(1));
    CHECK_OK(dist_worker_drain(worker));
    for (size_t i = 0; i < cells.size(); i++) CHECK_EQ(cells[i], 3 * i);
}
