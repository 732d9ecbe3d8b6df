// Parallel loops: one node whose chunks get their slices of the arguments.
#include <numeric>
#include <vector>

#include "common.hpp"
#include "graphs.hpp"

namespace {

constexpr size_t INT = sizeof(int);

DistStatus try_loop(Handle worker, const Task &task, int64_t begin, int64_t end, std::vector<size_t> steps = {}, uint64_t grain = 0, DistTaskId *id = nullptr) {
    DistLoop range{sizeof range, begin, end, grain, steps.empty() ? nullptr : steps.data()};
    return dist_worker_submit_loop(worker, task.get(), &range, id);
}

DistTaskId loop(Handle worker, const Task &task, int64_t begin, int64_t end, std::vector<size_t> steps = {}, uint64_t grain = 0) {
    DistTaskId id = 0;
    CHECK_OK(try_loop(worker, task, begin, end, steps, grain, &id));
    return id;
}

/// Adds each index to its element of the only argument.
Task add_indices(DistWorkerType type, DistArg cells) {
    return Task(type, {cells}, [](Call call) {
        CHECK(call->begin < call->end && call->num_args == 1);
        CHECK_EQ(call->args[0].bytes, size_t(call->end - call->begin) * INT);
        for (int64_t i = call->begin; i < call->end; i++) arg(call)[i - call->begin] += int(i);
    });
}

}  // namespace

TYPED_CASE(each_index_is_run_once_with_its_slice) {
    Worker worker(pool(type, 3));
    for (int count : {0, 1, 2, 7, 1000})
        for (uint64_t grain : {uint64_t(0), uint64_t(3), UINT64_MAX}) {
            std::vector<int> on_heap(size_t(count) + 1);
            for (int *cells : {worker.alloc(size_t(count) + 1), on_heap.data()}) {
                for (int pass = 0; pass < 2; pass++) loop(worker, add_indices(type, inout(cells, size_t(count))), -5, count - 5, {INT}, grain);
                CHECK_OK(worker.drain());
                for (int i = 0; i <= count; i++) CHECK_EQ(cells[i], i < count ? 2 * (i - 5) : 0);
            }
        }
}

TYPED_CASE(chunks_run_at_once_and_begin_at_multiples_of_the_grain) {
    Worker worker(pool(type, 2));
    Count *barrier = worker.alloc<Count>();
    Task task(type, {}, [barrier](Call call) {
        barrier->meet(2);
        return (call->begin - 3) % 10 != 0 || ((call->end - 3) % 10 != 0 && call->end != 1000);
    });
    CHECK_OK(dist_worker_wait(worker, loop(worker, task, 3, 1000, {}, 10), 0));
    CHECK_OK(worker.run(Task(type, {}, [](Call call) { return call->begin != 0 || call->end != 0; })));
}

CASE(the_largest_range_is_covered_exactly) {
    Worker worker(Config(3, 2));
    auto *total = worker.alloc<std::atomic<uint64_t>>();
    for (DistWorkerType type : {THREAD, SUB})
        for (uint64_t grain : {uint64_t(1), uint64_t(1) << 62}) {
            *total = 0;
            CHECK_OK(worker.wait(loop(worker, Task(type, {}, [total](Call call) { *total += uint64_t(call->end - call->begin); }), INT64_MIN, -1, {}, grain)));
            CHECK_EQ(*total, INT64_MAX);
        }
}

TYPED_CASE(a_slice_has_the_halo_and_an_argument_without_a_step_is_whole) {
    Worker worker(pool(type, 2));
    std::vector<int> x(102), weights{1, 10, 100};
    std::iota(x.begin(), x.end(), 0);
    Task stencil(type, {in(x.data(), 102), in(weights.data(), 3), fresh(100 * INT)}, [](Call call) {
        size_t count = size_t(call->end - call->begin);
        for (size_t i = 0; i < count; i++) arg(call, 2)[i] = std::inner_product(arg(call) + i, arg(call) + i + 3, arg(call, 1), 0);
        return call->args[0].bytes != (count + 2) * INT || call->args[1].bytes != 3 * INT;
    });
    CHECK_OK(worker.wait(loop(worker, stencil, 0, 100, {INT, 0, INT})));
    for (int i = 0; i < 100; i++) CHECK_EQ(static_cast<int *>(stencil.args[2].ptr)[i], 111 * i + 210);
}

TYPED_CASE(a_tile_is_sliced_by_rows_or_by_columns) {
    Worker worker(pool(type, 2));
    std::vector<int> matrix(12 * 10);
    DistArg inner = tile(&matrix[11], 8 * INT, 10, 10 * INT, DIST_INOUT);
    auto add = [&](int per_row, int per_column) {
        return Task(type, {inner}, [=](Call call) {
            for (size_t row = 0; row < call->args[0].rows; row++)
                for (size_t column = 0; column < call->args[0].bytes / INT; column++)
                    arg(call)[row * 10 + column] += per_row * int(2 * size_t(call->begin) + row) + per_column * int(size_t(call->begin) + column);
        });
    };
    loop(worker, add(100, 0), 0, 5, {20 * INT});
    loop(worker, add(0, 1), 0, 8, {INT});
    CHECK_OK(worker.drain());
    for (int row = -1; row < 11; row++)
        for (int column = -1; column < 9; column++)
            CHECK_EQ(matrix[size_t(11 + row * 10 + column)], row < 0 || row > 9 || column < 0 || column > 7 ? 0 : 100 * row + column);
}

TYPED_CASE(a_box_is_sliced_along_any_dimension) {
    Worker worker(pool(type, 2));
    std::vector<int> tensor(4 * 6 * 8);
    const DistShape shape{3, {4, 5, 7}, {48 * INT, 8 * INT, INT}};
    DistArg box = inout(tensor.data());
    box.flags = DIST_ARG_BOX, box.shape = &shape;
    for (size_t dim = 0; dim < 3; dim++)
        loop(worker, Task(type, {box}, [dim](Call call) {
                 const size_t *extents = call->args[0].shape->extents;
                 for (size_t a = 0; a < extents[0]; a++)
                     for (size_t b = 0; b < extents[1]; b++)
                         for (size_t c = 0; c < extents[2]; c++)
                             arg(call)[a * 48 + b * 8 + c] += int(size_t(call->begin) + (dim == 0 ? a : dim == 1 ? b : c)) << 4 * dim;
             }),
             0, int64_t(shape.extents[dim]), {shape.strides[dim]});
    CHECK_OK(worker.drain());
    for (int i = 0; i < 4 * 6 * 8; i++) CHECK_EQ(tensor[size_t(i)], i / 8 % 6 == 5 || i % 8 == 7 ? 0 : i / 48 + (i / 8 % 6 << 4) + (i % 8 << 8));
}

TYPED_CASE(chunks_reduce_and_commute) {
    Worker worker(pool(type, 3));
    std::vector<int> x(1000, 2);
    int sum = 0, *chunks = worker.alloc();
    Peak *peak = worker.alloc<Peak>();
    for (int pass = 0; pass < 5; pass++) {
        loop(worker, Task(type, {in(x.data(), 1000), reduce(DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM), &sum)}, [](Call call) {
                 *arg(call, 1) += std::accumulate(arg(call), arg(call) + (call->end - call->begin), 0);
             }),
             0, 1000, {INT, 0});
        loop(worker, Task(type, {commute(chunks)}, [peak](Call call) { peak->enter(), sleep_us(50), *arg(call) += int(call->end - call->begin), peak->leave(); }), 0, 20);
    }
    CHECK_OK(worker.drain());
    CHECK_EQ(sum, 5 * 2000);
    CHECK_EQ(*chunks, 5 * 20);
    CHECK_EQ(peak->most, 1);
}

TYPED_CASE(a_failed_chunk_fails_the_loop_and_poisons_all_of_its_output) {
    Worker worker(pool(type, 2));
    int *cells = worker.alloc(100);
    DistTaskId id = loop(worker, Task(type, {out(cells, 100)}, [](Call call) { return call->end == 100 ? dist_call_fail(call, "boom") : 0; }), 0, 100, {INT});
    DistTaskId reader = worker.submit(nop(type, {in(cells)})), next = loop(worker, add_indices(type, inout(cells, 100)), 0, 100, {INT});
    CHECK_ERROR(worker.wait(id), DIST_TASK_FAILED, "boom");
    for (DistTaskId cancelled : {reader, next}) CHECK_ERROR(worker.wait(cancelled), DIST_CANCELLED, "boom");
}

TYPED_CASE(a_loop_is_retried_as_a_whole) {
    Worker worker(pool(type, 2));
    Count *attempts = worker.alloc<Count>();
    int cells[50] = {};
    Task task(type, {out(cells, 50)}, [attempts, type](Call call) {
        if (call->begin == 0 && attempts->add() < 2) return type == THREAD ? 1 : raise(SIGKILL);
        std::iota(arg(call), arg(call) + (call->end - call->begin), int(call->begin));
        return 0;
    });
    CHECK_OK(worker.wait(loop(worker, task.retries(2), 0, 50, {INT})));
    for (int i = 0; i < 50; i++) CHECK_EQ(cells[i], i);
    CHECK_EQ(worker.counters().retried, 2);
    CHECK_OK(worker.drain());
}

TYPED_CASE(a_cancel_or_a_timeout_stops_every_chunk) {
    Worker worker(pool(type, 2));
    Gate *gate = worker.gate();
    Job job(worker);
    DistTaskId id = loop(worker, stoppable(type, gate).job(job), 0, 1000);
    gate->await(2);
    CHECK_OK(dist_job_cancel(job));
    CHECK_STATUS(worker.wait(id), DIST_CANCELLED);
    CHECK_STATUS(job.wait(), DIST_CANCELLED);
    CHECK_EQ(gate->arrived, 2);
    CHECK_ERROR(worker.wait(loop(worker, stoppable(type, gate).timeout(30), 0, 1000)), DIST_TIMEOUT, "30 ms");
}

CASE(a_loop_does_not_wait_for_a_busy_thread) {
    Worker worker;
    Gate gate;
    int cells[100] = {};
    worker.submit(gated(THREAD, &gate));
    gate.await();
    CHECK_OK(worker.wait(loop(worker, add_indices(THREAD, inout(cells, 100)), 0, 100, {INT})));
    gate.open();
}

CASE(loops_nest_and_their_chunks_may_wait) {
    Worker worker(Config(3, 1));
    Handle handle = worker;
    std::vector<int> cells(20 * 30);
    Task rows(THREAD, {inout(cells.data(), 600)}, [handle](Call call) {
        for (int64_t row = 0; row < call->end - call->begin; row++) {
            DistTaskId id = loop(handle, add_indices(row % 2 ? SUB : THREAD, inout(arg(call) + 30 * row, 30)), 0, 30, {INT});
            if (call->begin % 2) CHECK_OK(dist_worker_wait(handle, id, 0));
        }
        CHECK_STATUS(handle.run(failing(THREAD)), DIST_TASK_FAILED);
    });
    CHECK_OK(worker.wait(loop(worker, rows, 0, 20, {30 * INT})));
    for (size_t i = 0; i < 600; i++) CHECK_EQ(cells[i], i % 30);
}

TYPED_CASE(a_loop_is_captured_and_traced) {
    Worker worker(pool(type, 2));
    int *cells = worker.alloc(100);
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(worker));
    for (int pass = 0; pass < 2; pass++) loop(worker, add_indices(type, inout(cells, 100)), 0, 100, {INT});
    CHECK_OK(dist_worker_capture_end(worker, &graph));
    CHECK_OK(dist_worker_trace_start(worker, 0));
    for (int launch = 0; launch < 3; launch++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(worker.drain());
    for (DistTraceFormat format : {DIST_TRACE_CHROME, DIST_TRACE_DOT, DIST_TRACE_SUMMARY}) CHECK_OK(dist_worker_trace_write(worker, format, "/dev/null"));
    for (int i = 0; i < 100; i++) CHECK_EQ(cells[i], 6 * i);
    dist_graph_destroy(graph);
}

TYPED_CASE(a_captured_loop_takes_other_buffers_unless_its_chunks_would_race) {
    Worker worker(pool(type, 2));
    int *cells = worker.alloc(203), on_heap[101] = {};
    Graph graph(worker, {inout(cells, 100), inout(cells + 200)}, [&] {
        DistArg total = inout(cells + 200);
        total.access = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);
        loop(worker, add_indices(type, inout(cells, 100)), -1, 99, {INT});
        loop(worker, Task(type, {in(cells, 100), total}, [](Call call) {
            *arg(call, 1) += std::accumulate(arg(call), arg(call) + (call->end - call->begin), 0);
        }), 0, 100, {INT, 0});
    });
    launch(graph, {inout(cells + 100, 100), inout(cells + 201)});
    launch(graph, {inout(on_heap, 100), inout(on_heap + 100)});
    launch(graph, {inout(on_heap, 100), inout(cells + 201)});
    CHECK_ERROR(try_launch(graph, {inout(cells, 100), inout(cells + 99)}), DIST_INVALID_ARGUMENT, "cannot overlap");
    CHECK_OK(worker.drain());
    CHECK(cells[200] == 0 && cells[201] == 3 * 4850 && on_heap[100] == 4850);
}

TYPED_CASE(one_chunk_gives_the_loop_its_result) {
    Worker worker(pool(type, 2));
    DistResult *result = nullptr;
    Task search(type, {}, [](Call call) {
        void *room;
        if (call->begin <= 77 && 77 < call->end) CHECK_OK(dist_call_result_alloc(call, INT, &room)), *static_cast<int *>(room) = 77;
    });
    search.raw.results = &result;
    loop(worker, search, 0, 100);
    DistArg taken{};
    taken.ptr = result, taken.flags = DIST_ARG_RESULT;
    CHECK_OK(worker.wait(loop(worker, Task(type, {taken}, [](Call call) { return call->num_args != 1 || *arg(call) != 77; }), 0, 10)));
    dist_result_release(result);
}

CASE(a_chip_of_level_2_runs_the_loop_on_its_thread) {
    Worker worker(Config(2, 0, 1).set(&DistWorkerConfig::level, 2));
    int cells[100] = {};
    CHECK_OK(worker.wait(loop(worker, add_indices(CHIP, inout(cells, 100)), 0, 100, {INT})));
    CHECK_EQ(cells[99], 99);
}

CASE(loops_whose_chunks_would_race_or_lack_bytes_are_refused) {
    Worker worker;
    int x[12] = {};
    auto refuses = [&](const Task &task, std::vector<size_t> steps, const char *why) {
        CHECK_ERROR(try_loop(worker, task, 0, 10, steps), DIST_INVALID_ARGUMENT, why);
    };
    refuses(nop(THREAD, {in(x, 9)}), {INT}, "argument 0 is too short for 10 steps of 4 bytes");
    refuses(nop(THREAD, {in(x, 9)}), {SIZE_MAX}, "too short");
    refuses(nop(THREAD, {out(x, 11)}), {INT}, "exactly 10 slices");
    refuses(nop(THREAD, {inout(x, 10)}), {}, "every chunk would write all of argument 0");
    refuses(nop(THREAD, {in(x, 12), out(x + 1, 10)}), {INT, INT}, "argument 1 is written and overlaps argument 0");
    refuses(nop(THREAD, {in(x, 10), out(x, 10)}), {0, INT}, "overlaps");
    refuses(nop(THREAD, {in(x), commute(x)}), {}, "overlaps");
    refuses(nop(THREAD).pin(0), {}, "DIST_TASK_PINNED does not apply to a loop");
    refuses(nop(THREAD).group(2), {}, "`group_size` does not apply");
    refuses(nop(SUB), {}, "num_sub_workers");
    Task wide = nop(THREAD);
    wide.args.assign(DIST_MAX_LOOP_ARGS, in(x, 10));
    CHECK_OK(try_loop(worker, wide, 0, 10, std::vector<size_t>(DIST_MAX_LOOP_ARGS, INT)));
    wide.args.push_back(in(x));
    refuses(wide, {}, "the limit is 512");
    DistArg marked = in(x, 0);
    marked.flags = 32;
    refuses(nop(THREAD, {marked}), {}, "unknown bit");
    CHECK_ERROR(worker.try_submit(nop(THREAD, {marked})), DIST_INVALID_ARGUMENT, "unknown bit");
    CHECK_ERROR(try_loop(worker, nop(THREAD), 1, 0), DIST_INVALID_ARGUMENT, "before its `begin`");
    CHECK_ERROR(try_loop(worker, nop(THREAD), -1, INT64_MAX), DIST_INVALID_ARGUMENT, "too many indices");
    CHECK_ERROR(dist_worker_submit_loop(worker, nop(THREAD).get(), nullptr, nullptr), DIST_INVALID_ARGUMENT, "`range` is NULL");
    CHECK_OK(try_loop(worker, nop(THREAD, {in(x, 10), out(x, 10), no_copy(inout(x + 11))}), 0, 10, {INT, INT, 0}));
    CHECK_OK(worker.drain());
}
