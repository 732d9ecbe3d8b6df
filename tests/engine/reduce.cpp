// Reducing access: tasks accumulate at once, and all parts are combined before anyone sees an end.
#include <cmath>
#include <limits>
#include <vector>

#include "common.hpp"

namespace {

constexpr uint32_t SUM = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);

Task add(DistWorkerType type, int *to, int part) {
    return Task(type, {reduce(SUM, to)}, [part](Call call) { *arg(call) += part; });
}

/// Two of these run at the same time, so one of them has a private copy.
template <class Body>
Task paired(DistWorkerType type, Count *barrier, DistArg sums, Body body) {
    return Task(type, {sums}, [barrier, body](Call call) {
        barrier->meet(2);
        return body(call);
    });
}

template <class T>
void check_operation(Handle worker, DistDataType dtype, DistReduceOp op, T start, T part, T expected) {
    Count barrier;
    std::vector<T> cells(37, start);
    for (int i = 0; i < 2; i++)
        worker.submit(paired(THREAD, &barrier, reduce(DIST_ACCESS_REDUCE(dtype, op), cells.data(), cells.size()), [op, part](Call call) {
            for (T *cell = arg<T>(call); cell != arg<T>(call) + 37; cell++)
                *cell = op == DIST_OP_SUM ? T(*cell + part) : op == DIST_OP_PRODUCT ? T(*cell * part) : (op == DIST_OP_MAX) == (part > *cell) ? part : *cell;
        }));
    CHECK_OK(worker.drain());
    for (T cell : cells) CHECK(cell == expected);
}

template <class T>
void check_type(Handle worker, DistDataType dtype) {
    const T low = std::numeric_limits<T>::lowest(), high = std::numeric_limits<T>::max();
    check_operation<T>(worker, dtype, DIST_OP_SUM, 5, 3, 11);
    check_operation<T>(worker, dtype, DIST_OP_PRODUCT, 5, 3, 45);
    check_operation<T>(worker, dtype, DIST_OP_MAX, low, low, low);
    check_operation<T>(worker, dtype, DIST_OP_MAX, 1, 3, 3);
    check_operation<T>(worker, dtype, DIST_OP_MIN, high, high, high);
    check_operation<T>(worker, dtype, DIST_OP_MIN, 5, 3, 3);
}

uint32_t register_reduction(size_t element_bytes, const void *identity, DistCombineFn combine) {
    DistReduction reduction{sizeof reduction, element_bytes, identity, combine, nullptr};
    uint32_t access = 0;
    CHECK_OK(dist_reduction_register(&reduction, &access));
    return access;
}

}  // namespace

TYPED_CASE(tasks_run_at_once_and_the_next_reader_sees_every_part) {
    Worker worker(pool(type, 3));
    int *barriers = worker.alloc(2), on_heap = 100, seen = 0;
    for (int *sum : {worker.alloc(), &on_heap}) {
        Count *barrier = reinterpret_cast<Count *>(barriers++);
        worker.submit(store(type, sum, 100));
        for (int i = 0; i < 3; i++) worker.submit(Task(type, {reduce(SUM, sum)}, [barrier](Call call) { barrier->meet(3), ++*arg(call); }));
        for (int i = 1; i <= 500; i++) worker.submit(add(type, sum, i));
        CHECK_OK(worker.run(copy(type, sum, &seen)));
        CHECK_EQ(seen, 103 + 500 * 501 / 2);
    }
    CHECK_OK(worker.drain());
    EVENTUALLY(worker.counters().arena_in_use == 128 && worker.counters().succeeded == 1010);
    CHECK_EQ(worker.counters().submitted, 1010);
}

TYPED_CASE(no_way_of_seeing_an_end_shows_uncombined_data) {
    Worker worker(pool(type, 2));
    int *sum = worker.alloc();
    Count *barriers = worker.alloc<Count>(5);
    struct Seen {
        int *sum;
        std::atomic<int> value{0};
    } seen{sum};
    for (int way = 0; way < 5; way++) {
        Job job(worker);
        *sum = 0;
        auto part = [&](int value) {
            return paired(type, barriers + way, reduce(SUM, sum), [value](Call call) { sleep_ms(value == 1 ? 20 : 0), *arg(call) += value; }).job(job);
        };
        worker.submit(part(1));
        auto note = [](void *user, DistTaskId, DistStatus, const char *) { static_cast<Seen *>(user)->value = *static_cast<Seen *>(user)->sum; };
        DistTaskId last = worker.submit(way == 3 ? part(2).on_complete(note, &seen) : part(2));
        if (way == 0) CHECK_OK(worker.wait(last));
        if (way == 1) CHECK_OK(job.wait());
        if (way == 2) CHECK_OK(worker.drain());
        if (way == 3) EVENTUALLY(seen.value != 0);
        if (way == 4) EVENTUALLY(worker.poll(last) == DIST_OK);
        CHECK_EQ(way == 3 ? seen.value.load() : *sum, 3);
        CHECK_OK(job.wait());
    }
}

CASE(a_task_runs_before_an_earlier_one_but_ends_after_it) {
    Worker worker;
    Count runs, *count = &runs;
    int sum = 0;
    DistTaskId event = worker.event(), first = worker.submit(add(THREAD, &sum, 1).after(event));
    DistTaskId second = worker.submit(Task(THREAD, {reduce(SUM, &sum)}, [count](Call call) { *arg(call) += 2, count->add(); }).timeout(30));
    runs.await(1);
    // Its time limit is for its function alone.
    settle(), settle();
    CHECK_STATUS(worker.poll(second), DIST_NOT_READY);
    // One that has only to wait for its turn to end is cancelled at once.
    DistTaskId third = worker.submit(counting(THREAD, count, {reduce(SUM, &sum)}));
    runs.await(2);
    CHECK_OK(dist_worker_cancel(worker, third));
    CHECK_STATUS(worker.wait(third), DIST_CANCELLED);
    worker.complete(event);
    CHECK_OK(worker.wait(second));
    CHECK_OK(worker.poll(first));
    CHECK_EQ(sum, 3);
}

TYPED_CASE(a_task_may_need_the_output_of_an_earlier_one_of_its_reduction) {
    Worker worker(pool(type, 2));
    int *sum = worker.alloc(), *chain = worker.alloc();
    for (int i = 0; i < 100; i++) {
        worker.submit(Task(type, {reduce(SUM, sum), inout(chain)}, [](Call call) { *arg(call) += ++*arg(call, 1); }));
        worker.submit(add(type, sum, 1));
    }
    CHECK_OK(worker.drain());
    CHECK_EQ(*sum, 100 * 101 / 2 + 100);
}

CASE(a_wait_does_not_sit_out_a_long_stream_of_later_tasks) {
    Worker worker;
    int sum = 0;
    std::atomic<bool> is_seen{false}, *seen = &is_seen;
    DistTaskId event = worker.event(), early = 0;
    for (int i = 0; i < 10000; i++) {
        DistTaskId id = worker.submit(Task(THREAD, {reduce(SUM, &sum)}, [seen](Call call) { sleep_ms(*seen ? 0 : 10), ++*arg(call); }).after(event));
        early = i == 3 ? id : early;
    }
    worker.complete(event);
    CHECK_OK(worker.wait(early));
    is_seen = true;
    CHECK_OK(worker.drain());
    CHECK_EQ(sum, 10000);
}

CASE(every_type_and_operation_starts_from_its_identity) {
    Worker worker;
    check_type<float>(worker, DIST_FLOAT32), check_type<double>(worker, DIST_FLOAT64);
    check_type<int8_t>(worker, DIST_INT8), check_type<uint8_t>(worker, DIST_UINT8);
    check_type<int16_t>(worker, DIST_INT16), check_type<uint16_t>(worker, DIST_UINT16);
    check_type<int32_t>(worker, DIST_INT32), check_type<uint32_t>(worker, DIST_UINT32);
    check_type<int64_t>(worker, DIST_INT64), check_type<uint64_t>(worker, DIST_UINT64);
    // A task that adds nothing leaves any bits as they were: here those of -2.5, and of 128-bit numbers.
    const std::pair<DistDataType, uint16_t> others[] = {{DIST_FLOAT16, 0xc100}, {DIST_BFLOAT16, 0xc020}, {DIST_INT128, 0x8123}, {DIST_INT128, 0x123}};
    for (auto [dtype, bits] : others)
        for (DistReduceOp op : {DIST_OP_SUM, DIST_OP_PRODUCT, DIST_OP_MAX, DIST_OP_MIN}) {
            Count barrier;
            std::vector<uint16_t> cells(8, bits);
            for (int i = 0; i < 2; i++) worker.submit(paired(THREAD, &barrier, reduce(DIST_ACCESS_REDUCE(dtype, op), cells.data(), 8), [](Call) {}));
            CHECK_OK(worker.drain());
            for (uint16_t cell : cells) CHECK_EQ(cell, bits);
        }
}

TYPED_CASE(a_tile_keeps_its_stride_and_its_gaps) {
    Worker worker(pool(type, 2));
    Count *barrier = worker.alloc<Count>();
    std::vector<int> matrix(40, 1);
    DistArg columns = tile(&matrix[3], 2 * sizeof(int), 4, 10 * sizeof(int), DIST_INOUT);
    columns.access = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_PRODUCT);
    for (int factor : {2, 3})
        worker.submit(paired(type, barrier, columns, [factor](Call call) {
            for (int i = 0; i < 8; i++) arg(call)[i / 2 * call->args[0].stride / sizeof(int) + i % 2] *= factor;
        }));
    CHECK_OK(worker.drain());
    for (int i = 0; i < 40; i++) CHECK_EQ(matrix[i], i % 10 == 3 || i % 10 == 4 ? 6 : 1);
}

TYPED_CASE(the_users_own_operation_is_used_with_its_identity) {
    struct Best {
        double value;
        int64_t index;
    };
    const Best none{INFINITY, -1};
    Worker worker(pool(type, 2));
    // After `init`, since only this process combines.
    uint32_t least = register_reduction(sizeof none, &none, [](void *, void *into, const void *from, size_t bytes) {
        for (size_t i = 0; i < bytes / sizeof(Best); i++)
            if (static_cast<const Best *>(from)[i].value < static_cast<Best *>(into)[i].value) static_cast<Best *>(into)[i] = static_cast<const Best *>(from)[i];
        return 0;
    });
    Count *barrier = worker.alloc<Count>();
    Best best[2] = {{50, 0}, {50, 0}};
    for (int64_t i = 1; i <= 2; i++)
        worker.submit(paired(type, barrier, reduce(least, best, 2), [i](Call call) {
            if (Best &own = arg<Best>(call)[i - 1]; 7.0 * double(i) < own.value) own = {7.0 * double(i), i};
        }));
    CHECK_OK(worker.drain());
    CHECK(best[0].value == 7 && best[0].index == 1 && best[1].value == 14 && best[1].index == 2);
}

CASE(a_failure_to_combine_is_that_of_the_tasks_whose_parts_are_lost) {
    Worker worker;
    uint32_t broken = register_reduction(sizeof(int), nullptr, [](void *, void *, const void *, size_t) { return 7; });
    Count barrier;
    int *sum = worker.alloc();
    for (int i = 0; i < 2; i++) worker.submit(paired(THREAD, &barrier, reduce(broken, sum), [](Call) {}));
    DistTaskId reader = worker.submit(nop(THREAD, {in(sum)}));
    CHECK_ERROR(worker.drain(), DIST_TASK_FAILED, "`combine` returned 7");
    CHECK_STATUS(worker.poll(reader), DIST_CANCELLED);
    CHECK_EQ(worker.counters().failed, 1);
    CHECK_EQ(worker.counters().arena_in_use, 64);
}

TYPED_CASE(a_failure_cancels_the_later_tasks_even_if_they_have_run) {
    Worker worker(pool(type, 2));
    Count *runs = worker.alloc<Count>();
    int *sum = worker.alloc();
    DistTaskId event = worker.event(), earlier = worker.submit(add(type, sum, 1));
    DistTaskId failed = worker.submit(failing(type, {reduce(SUM, sum)}).after(event));
    DistTaskId later = worker.submit(counting(type, runs, {reduce(SUM, sum)})), reader = worker.submit(nop(type, {in(sum)}));
    runs->await(1);
    worker.complete(event);
    for (DistTaskId id : {later, reader}) CHECK_ERROR(worker.wait(id), DIST_CANCELLED, "boom");
    CHECK_OK(worker.wait(earlier));
    CHECK_STATUS(worker.wait(failed), DIST_TASK_FAILED);
    CHECK_STATUS(worker.drain(), DIST_TASK_FAILED);
    *sum = 0;
    CHECK_OK(worker.run(add(type, sum, 4)));
    CHECK_EQ(*sum, 4);
}

CHILD_CASE(the_half_updated_copy_of_a_killed_child_is_never_combined) {
    Worker worker(pool(type, 2));
    uint32_t checked = register_reduction(sizeof(int), nullptr, [](void *, void *, const void *, size_t) -> int32_t { FAIL("it was combined"); });
    Gate *on_target = worker.gate(), *on_copy = worker.gate();
    int *sums = worker.alloc(2);
    DistTaskId first = worker.submit(gated(type, on_target, {reduce(checked, sums, 2)}));
    on_target->await();
    DistTaskId killed = worker.submit(Task(type, {reduce(checked, sums, 2)}, [on_copy](Call call) { *arg(call) += 5, on_copy->pass(); }));
    DistTaskId reader = worker.submit(nop(type, {in(sums)}));
    on_copy->await();
    CHECK_EQ(kill(on_copy->pid, SIGKILL), 0);
    EVENTUALLY(worker.counters().respawned == 1);
    on_target->open();
    CHECK_OK(worker.wait(first));
    CHECK_STATUS(worker.wait(killed), DIST_WORKER_DIED);
    CHECK_STATUS(worker.wait(reader), DIST_CANCELLED);
    CHECK_EQ(sums[0], 0);
    CHECK_EQ(worker.counters().arena_in_use, 3 * 64);
}

TYPED_CASE(cancelling_everything_frees_the_copies) {
    Worker worker(pool(type, 2));
    Gate *gate = worker.gate();
    int sum = 0;
    for (int i = 0; i < 50; i++) worker.submit(stoppable(type, gate, {reduce(SUM, &sum)}));
    gate->await(2);
    CHECK_OK(dist_worker_cancel_all(worker));
    CHECK_STATUS(worker.drain(), DIST_CANCELLED);
    CHECK_EQ(worker.counters().cancelled, 50);
    CHECK_EQ(worker.counters().arena_in_use, 64);
}

CASE(nested_tasks_reduce_into_the_accumulator_of_their_parent) {
    Worker worker(Config(3, 2));
    Handle handle = worker;
    int sum = 0;
    for (int i = 0; i < 20; i++)
        worker.submit(Task(THREAD, {reduce(SUM, &sum)}, [handle](Call call) {
            // A failure that it has been told of is not its own.
            CHECK_STATUS(handle.run(failing(THREAD)), DIST_TASK_FAILED);
            for (int j = 1; j <= 10; j++) handle.submit(add(j % 2 ? THREAD : SUB, arg(call), j));
        }));
    CHECK_OK(worker.drain());
    CHECK_EQ(sum, 20 * 55);
}

CASE(without_room_for_a_copy_the_tasks_take_turns) {
    Worker worker(Config(3).set(&DistWorkerConfig::arena_bytes, 1 << 20));
    std::vector<int> sums(1 << 20);
    for (int i = 0; i < 30; i++) worker.submit(Task(THREAD, {reduce(SUM, sums.data(), sums.size())}, [](Call call) { sleep_us(100), ++*arg(call); }));
    CHECK_OK(worker.drain());
    CHECK_EQ(sums[0], 30);
}

CASE(a_freed_buffer_is_released_after_its_copies_are_combined) {
    Worker worker;
    for (int round = 0; round < 50; round++) {
        Count barrier;
        int *sum = worker.alloc();
        CHECK_EQ(*sum, 0);
        for (int i = 0; i < 2; i++) worker.submit(paired(THREAD, &barrier, reduce(SUM, sum), [](Call call) { ++*arg(call); }));
        CHECK_OK(dist_worker_free(worker, sum));
        CHECK_OK(worker.drain());
        CHECK_EQ(worker.counters().arena_in_use, 0);
    }
}

TYPED_CASE(each_launch_of_a_capture_combines_its_own_copies) {
    Worker worker(pool(type, 2));
    Count *barrier = worker.alloc<Count>();
    int *sum = worker.alloc(), seen = 0;
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(worker));
    for (int i = 0; i < 2; i++) worker.submit(Task(type, {reduce(SUM, sum)}, [barrier](Call call) { barrier->await(barrier->add() / 2 * 2 + 2), ++*arg(call); }));
    worker.submit(copy(type, sum, &seen));
    for (int i = 0; i < 20; i++) worker.submit(add(type, sum, 1));
    CHECK_OK(dist_worker_capture_end(worker, &graph));
    for (int launch = 1; launch <= 3; launch++) {
        DistTaskId id;
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, &id));
        CHECK_OK(worker.wait(id));
        CHECK_EQ(*sum, 22 * launch);
        CHECK_EQ(seen, *sum - 20);
    }
    dist_graph_destroy(graph);
}

CASE(bad_reductions_are_refused) {
    Worker worker;
    int x[4] = {};
    auto refuses = [&](const Task &task, const char *why) { CHECK_ERROR(worker.try_submit(task), DIST_INVALID_ARGUMENT, why); };
    for (uint32_t access : {DIST_ACCESS_REDUCE(13, DIST_OP_SUM), DIST_ACCESS_REDUCE(DIST_INT32, 4), SUM + 1, SUM | 1u << 30})
        refuses(nop(THREAD, {reduce(access, x)}), "no DistAccess");
    refuses(nop(THREAD, {reduce(SUM, reinterpret_cast<char *>(x), 6)}), "elements of 4 bytes");
    refuses(nop(THREAD, {no_copy(reduce(SUM, x))}), "DIST_ARG_NO_COPY");
    refuses(nop(THREAD, {in(x + 1), reduce(SUM, x, 2)}), "cannot overlap argument 0");
    refuses(nop(THREAD, {reduce(SUM, x)}).retries(1), "max_retries");
    refuses(nop(THREAD, {reduce<int>(SUM, nullptr)}), "NULL");

    DistCombineFn nothing = [](void *, void *, const void *, size_t) { return 0; };
    uint32_t access = 1;
    for (size_t bytes : {size_t(0), size_t(DIST_MAX_REDUCTION_ELEMENT_BYTES + 1)}) {
        DistReduction reduction{sizeof reduction, bytes, nullptr, nothing, nullptr};
        CHECK_ERROR(dist_reduction_register(&reduction, &access), DIST_INVALID_ARGUMENT, "`element_bytes`");
    }
    DistReduction reduction{sizeof reduction, 4, nullptr, nullptr, nullptr};
    CHECK_ERROR(dist_reduction_register(&reduction, &access), DIST_INVALID_ARGUMENT, "`combine` is NULL");
    CHECK_ERROR(dist_reduction_register(nullptr, &access), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_EQ(access, 0);
    reduction.combine = nothing;
    for (int i = 0; i < DIST_MAX_REDUCTIONS; i++) CHECK_OK(dist_reduction_register(&reduction, &access));
    CHECK_OK(worker.run(nop(THREAD, {reduce(access, x)})));
    CHECK_ERROR(dist_reduction_register(&reduction, &access), DIST_INVALID_ARGUMENT, "the limit is 65536");
}
