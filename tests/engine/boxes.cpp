// Arguments that are boxes of tensors. serial.cpp holds random ones against the serial result.
#include <algorithm>
#include <array>
#include <fstream>
#include <string>

#include "boxes.hpp"
#include "common.hpp"

namespace {

Task adding(DistWorkerType type, const Box &box, int amount) {
    return Task(type, {box.as(DIST_INOUT)}, [amount](Call call) { add_to(call->args[0], amount); });
}

/// What `add_to` makes of zeros.
std::vector<uint8_t> image(const Box &box, const uint8_t *tensor, size_t bytes, int amount) {
    std::vector<uint8_t> expected(bytes);
    Box moved = box;
    moved.first = expected.data() + (box.first - tensor);
    add_to(moved.as(DIST_INOUT), amount);
    return expected;
}

}  // namespace

TYPED_CASE(a_task_sees_its_shape_and_changes_only_its_bytes) {
    Worker w(pool(type, 2));
    constexpr size_t BYTES = 4 * 4 * 4 * 4 * 4 * 4 * 4 * 4;
    std::vector<uint8_t> heap(BYTES);
    for (uint8_t *tensor : {heap.data(), w.alloc<uint8_t>(BYTES)}) {
        Box box = Box(tensor, {4, 4, 4, 4, 4, 4, 4, 4}).cube(1, 3).slice(7, 0, 2, 2);
        std::swap(box.shape.extents[2], box.shape.extents[7]);
        std::swap(box.shape.strides[2], box.shape.strides[7]);
        const std::vector<uint8_t> expected = image(box, tensor, BYTES, 7);
        const DistTaskId start = w.event();
        w.submit(Task(type, {box.as(DIST_INOUT)}, [given = box.shape](Call call) {
            const DistArg &seen = call->args[0];
            CHECK(seen.flags == DIST_ARG_BOX && seen.bytes == 1 && std::memcmp(seen.shape, &given, sizeof given) == 0);
            add_to(seen, 7);
        }).after(start));
        box.shape = {};  // the submit has copied it
        w.complete(start);
        CHECK_OK(w.drain());
        CHECK(std::equal(expected.begin(), expected.end(), tensor));
    }
}

TYPED_CASE(boxes_that_interleave_run_together_and_one_common_byte_orders_them) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    const Box x(w.alloc<uint8_t>(2 * 3 * 32 * 32), {2, 3, 32, 32});
    const Box crop = x.slice(2, 8, 16).slice(3, 8, 16);
    w.submit(gated(type, gate, {crop.as(DIST_OUT)}));
    gate->await();
    for (const Box &beside : {x.slice(2, 0, 8), x.slice(3, 24, 8), x.slice(2, 7, 18, 1).slice(3, 7, 2, 17)})
        CHECK_OK(w.run(nop(type, {beside.as(DIST_INOUT)})));
    const DistTaskId corner = w.submit(nop(type, {x.slice(0, 1, 1).slice(1, 2, 1).slice(2, 23, 9).slice(3, 23, 9).as(DIST_IN)}));
    CHECK_OK(w.run(nop(type)));
    CHECK_STATUS(w.poll(corner), DIST_NOT_READY);
    gate->open();
    CHECK_OK(w.drain());
}

CHILD_CASE(staged_boxes_bring_nothing_between_their_elements) {
    Worker w(pool(type, 1));
    std::vector<uint8_t> heap(40 * 40 * 40, 9);
    const Box tensor(heap.data(), {40, 40, 40});
    CHECK_OK(w.run(adding(type, tensor, 0)));
    CHECK_OK(w.run(Task(type, {tensor.cube(1, 30).as(DIST_INOUT)}, [](Call call) {
        uint8_t *first = arg<uint8_t>(call);
        CHECK(first[29] == 9 && first[30] == 0 && first[40] == 9 && first[30 * 40] == 0 && first[40 * 40] == 9);
        std::memset(first, 1, 29 * 40 * 40 + 29 * 40 + 30);
    })));
    CHECK_EQ(std::count(heap.begin(), heap.end(), 1), 30 * 30 * 30);
}

CHILD_CASE(the_most_arguments_may_all_be_boxes) {
    Worker w(pool(type, 1));
    std::vector<uint8_t> heap(4 * 4 * DIST_MAX_ARGS);
    std::vector<Box> boxes;
    for (size_t i = 0; i < DIST_MAX_ARGS; i++) boxes.push_back(Box(heap.data(), {4, 4, DIST_MAX_ARGS}).slice(0, 1, 2).slice(1, 1, 3).slice(2, i, 1));
    Task task(type, {}, [padding = std::array<char, DIST_MAX_PARAMS_BYTES - 16>{}](Call call) {
        for (size_t i = 0; i < call->num_args; i++) add_to(call->args[i], 1 + padding[i]);
    });
    for (const Box &box : boxes) task.args.push_back(box.as(DIST_INOUT));
    for (int round = 0; round < 3; round++) w.submit(task);
    CHECK_OK(w.drain());
    CHECK_EQ(std::count(heap.begin(), heap.end(), 3), 2 * 3 * DIST_MAX_ARGS);
}

CHILD_CASE(the_write_check_knows_the_elements) {
    Worker w(pool(type, 1).set(&Config::flags, DIST_CONFIG_CHECK_WRITES));
    std::vector<uint8_t> heap(50 * 50 * 50);
    for (uint8_t *tensor : {heap.data(), w.alloc<uint8_t>(heap.size())}) {
        const Box box = Box(tensor, {50, 50, 50}).cube(5, 10);
        auto poke = [&](DistAccess access, size_t offset) {
            w.submit(Task(type, {box.as(access)}, [offset](Call call) { ++arg<volatile char>(call)[offset]; }));
            return w.drain();
        };
        CHECK_OK(w.run(adding(type, box, 1)));
        CHECK_ERROR(poke(DIST_IN, 2 * 2500 + 3 * 50 + 4), DIST_TASK_FAILED, "argument 0, which is DIST_IN, at byte 0 of element [2, 3, 4]");
        CHECK_ERROR(poke(DIST_INOUT, 2 * 2500 + 3 * 50 + 10), DIST_TASK_FAILED, "1 byte past the end of element [2, 3, 9]");
        CHECK_ERROR(poke(DIST_INOUT, 2 * 2500 + 10 * 50), DIST_TASK_FAILED, "between the elements of argument 0");
    }
}

TYPED_CASE(a_capture_keeps_the_shapes_and_a_launch_orders_by_them) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    std::vector<uint8_t> heap(12 * 12 * 12);
    const Box tensor(heap.data(), {12, 12, 12});
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    for (size_t from : {2, 4}) w.submit(adding(type, tensor.cube(from, 4), 1));
    CHECK_OK(dist_worker_capture_end(w, &graph));

    w.submit(gated(THREAD, gate, {tensor.slice(0, 2, 2).slice(2, 6, 6).as(DIST_INOUT)}));
    for (int round = 0; round < 3; round++) {
        DistTaskId launch = 0;
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, &launch));
        CHECK_OK(w.wait(launch));
    }
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(std::count(heap.begin(), heap.end(), 6), 8);
    CHECK_EQ(std::count(heap.begin(), heap.end(), 3), 2 * (64 - 8));
    dist_graph_destroy(graph);
}

CASE(poison_reaches_the_readers_of_exactly_its_bytes) {
    Worker w;
    const Box x(w.alloc<uint8_t>(60 * 60 * 60), {60, 60, 60});
    const DistTaskId start = w.event();
    w.submit(failing(THREAD, {x.slice(0, 0, 15, 4).slice(2, 0, 30).as(DIST_OUT)}).after(start));
    // A stride that is unrelated to the first: it mends planes 0, 12, 24 and so on.
    w.submit(nop(THREAD, {x.slice(0, 0, 10, 6).slice(2, 0, 40).as(DIST_OUT)}));
    const Box fine[] = {x.slice(0, 0, 5, 12), x.slice(0, 1, 3), x.slice(2, 30, 30), x.slice(0, 6, 5, 9).slice(0, 0, 4)};
    const Box poisoned[] = {x.slice(0, 0, 6, 10), x.cube(4, 1), x.slice(2, 29, 30)};
    // Before the failure is known, and after.
    for (bool has_failed : {false, true}) {
        std::vector<std::pair<DistTaskId, DistStatus>> readers;
        for (const Box &box : fine) readers.emplace_back(w.submit(nop(THREAD, {box.as(DIST_IN)})), DIST_OK);
        for (const Box &box : poisoned) readers.emplace_back(w.submit(nop(THREAD, {box.as(DIST_IN)})), DIST_CANCELLED);
        if (!has_failed) w.complete(start);
        for (auto [reader, status] : readers) CHECK_STATUS(w.wait(reader), status);
    }
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

CASE(a_dump_names_the_first_common_bytes_and_a_trace_has_the_one_edge) {
    Worker w;
    Gate *gate = w.gate();
    const Box x(w.alloc<uint8_t>(16 * 16 * 16), {16, 16, 16});
    CHECK_OK(dist_worker_trace_start(w, 0));
    w.submit(gated(THREAD, gate, {x.cube(0, 8).as(DIST_OUT)}));
    w.submit(nop(THREAD, {x.slice(2, 13, 3).as(DIST_OUT)}));
    w.submit(nop(THREAD, {x.cube(5, 8).as(DIST_IN)}));
    gate->await();
    std::string text;
    CHECK_OK(dist_worker_dump(w, [](void *text, const char *dump, size_t) { *static_cast<std::string *>(text) = dump; }, &text));
    char expected[100];
    std::snprintf(expected, sizeof expected, "writes 3 bytes at %p (argument 0)", x.cube(5, 1).first);
    CHECK_CONTAINS(text.c_str(), expected);
    gate->open();
    CHECK_OK(w.drain());

    char path[] = "/tmp/distworker-boxes-XXXXXX";
    close(mkstemp(path));
    CHECK_OK(dist_worker_trace_write(w, DIST_TRACE_DOT, path));
    std::ifstream file(path);
    int edges = 0;
    for (std::string line; std::getline(file, line);) edges += line.find(" -> ") != line.npos;
    unlink(path);
    CHECK_EQ(edges, 1);
}

TYPED_CASE(a_box_may_be_empty_repeat_its_elements_or_be_new) {
    Worker w(pool(type, 1));
    uint8_t row[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    int sum = 0;
    auto total = [&](const Box &box) {
        CHECK_OK(w.run(Task(type, {box.as(DIST_IN), out(&sum)}, [](Call call) {
            *arg(call, 1) = 0;
            each_offset(call->args[0], [&](size_t at) { *arg(call, 1) += arg<uint8_t>(call)[at]; });
        })));
        return sum;
    };
    Box windows(row, {3, 6, 3});
    windows.shape.strides[0] = 0;
    windows.shape.strides[1] = 1;
    CHECK_EQ(total(windows), 3 * (6 + 9 + 12 + 15 + 18 + 21));
    CHECK_EQ(total(Box(row + 2, {})), 3);
    CHECK_EQ(total(Box(nullptr, {5, 0, 5})), 0);

    const Box padded = Box(nullptr, {4, 100, 100}).slice(1, 0, 3).slice(2, 0, 3), empty(nullptr, {0});
    Task create(type, {padded.as(DIST_OUT), empty.as(DIST_OUT)}, [](Call call) { add_to(call->args[0], 1); });
    CHECK_OK(w.run(create));
    CHECK(static_cast<uint8_t *>(create.args[0].ptr)[3 * 10000 + 2 * 100 + 2] == 1 && !create.args[1].ptr);
}

CASE(bad_boxes_are_refused) {
    Worker w;
    const Box tensor(w.alloc<uint8_t>(1000), {10, 10, 10});
    auto refused = [&](const char *words, auto spoil, Here here = {}) {
        Box box = tensor;
        DistArg arg = box.as(DIST_INOUT);
        spoil(arg, box.shape);
        for (DistStatus status : {w.try_submit(nop(THREAD, {arg})), dist_worker_submit_event(w, Task(CHIP, 0, {arg}).get(), nullptr)})
            check_status(status, DIST_INVALID_ARGUMENT, "the submit", here.file, here.line);
        w.try_submit(nop(THREAD, {arg}));
        check_contains(dist_last_error(), words, here.file, here.line);
    };
    refused("argument 0 has DIST_ARG_BOX, but its `shape` is NULL", [](DistArg &arg, DistShape &) { arg.shape = nullptr; });
    refused("`shape` is NULL", [](DistArg &arg, DistShape &) { arg.shape = nullptr, arg.bytes = 0; });
    refused("`rows` and `stride` must be 0", [](DistArg &arg, DistShape &) { arg.rows = 1; });
    refused("9 dimensions; the limit is 8", [](DistArg &, DistShape &shape) { shape.num_dims = DIST_MAX_DIMS + 1; });
    refused("dimensions; the limit is 8", [](DistArg &, DistShape &shape) { shape.num_dims = SIZE_MAX; });
    refused("at a stride of 15 interleave", [](DistArg &, DistShape &shape) { shape.strides[0] = 15, shape.extents[2] = 2; });
    refused("overflows", [](DistArg &, DistShape &shape) { shape.extents[0] = SIZE_MAX; });
    refused("overflows", [](DistArg &, DistShape &shape) { shape.strides[1] = size_t(-10); });
    refused("overflows", [](DistArg &, DistShape &shape) { shape.strides[0] = DIST_MAX_ARG_BYTES / 9; });
    refused("past the end of its buffer", [](DistArg &, DistShape &shape) { shape.strides[0] = 101; });
    CHECK_ERROR(w.try_submit(nop(THREAD, {tensor.cube(0, 5).as(DIST_IN), tensor.cube(4, 5).as(DIST_OUT)}).retries(1)), DIST_INVALID_ARGUMENT, "max_retries");
    CHECK_OK(w.run(nop(THREAD, {tensor.slice(2, 0, 5).as(DIST_IN), tensor.cube(5, 5).as(DIST_OUT)}).retries(1)));
}

// With any work or memory for each row, neither of these would end.
CASE(the_extents_and_the_number_of_strides_cost_nothing) {
    Worker w;
    void *token = reinterpret_cast<void *>(uintptr_t(1) << 60);
    const DistTaskId start = w.event(Task(CHIP, 0, {no_copy(tile(token, DIST_MAX_ARG_BYTES, 0, 0, DIST_INOUT))}));
    const Box tensor(token, {1 << 18, 1 << 18, 1 << 18});
    for (size_t i = 1; i < 30; i++) w.submit(nop(THREAD, {no_copy(tensor.cube(i << 12, 1 << 16).as(DistAccess(i % 3)))}));
    for (size_t i = 0; i < 30; i++) w.submit(nop(THREAD, {no_copy(tile(token, 8, DIST_MAX_ROWS, 16 + 8 * i, DistAccess(i % 3)))}));
    w.complete(start);
    CHECK_OK(w.drain());
}
