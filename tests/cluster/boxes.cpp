// Boxes of tensors between hosts. serial.cpp holds random ones against the serial result.
#include "boxes.hpp"

#include "common.hpp"

using namespace test;

namespace {

Task adding(const Box &box, int amount, DistWorkerType type = THREAD) {
    return Task(type, {box.as(DIST_INOUT)}, [amount](Call call) { add_to(call->args[0], amount); });
}

}  // namespace

CASE(only_the_bytes_of_a_box_move) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    // Runs that are packed into several messages, and runs that are sent one by one.
    for (const std::vector<size_t> &extents : {std::vector<size_t>{100, 100, 100}, {6, 6, 80000}}) {
        std::vector<uint8_t> bytes(extents[0] * extents[1] * extents[2], 9), expected = bytes;
        auto inner = [&](void *tensor) {
            Box box(tensor, extents);
            for (size_t dim = 0; dim < 3; dim++) box = box.slice(dim, 1, extents[dim] * 2 / 3);
            return box;
        };
        size_t area = 0;
        each_offset(inner(nullptr).as(DIST_IN), [&](size_t) { area++; });
        const DistHostInfo before = info(worker, 1);
        worker.submit(adding(inner(bytes.data()), 4).on(1));
        // Meanwhile the bytes around the box are the caller's.
        const Box edge = Box(bytes.data(), extents).slice(2, 0, 1);
        add_to(edge.as(DIST_INOUT), 1);
        CHECK_OK(worker.drain());
        add_to(inner(expected.data()).as(DIST_INOUT), 4);
        add_to(Box(expected.data(), extents).slice(2, 0, 1).as(DIST_INOUT), 1);
        CHECK(bytes == expected);
        CHECK_EQ(info(worker, 1).bytes_received - before.bytes_received, area);
        CHECK_EQ(info(worker, 1).bytes_sent - before.bytes_sent, area);
    }
}

CASE(tiles_of_unrelated_strides_take_no_memory_for_each_row) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2));
    constexpr size_t rows = 20000, strides = 24;
    std::vector<uint8_t> bytes(rows * (strides + 2)), expected = bytes;
    const size_t before = resident_bytes(getpid());
    for (size_t i = 0; i < strides; i++) {
        const auto tile = [&](void *first) { return DistArg{first, 1, DIST_INOUT, rows, i + 2, 0, {}, nullptr}; };
        // Three in a row go to one host, where the later ones could be pipelined.
        worker.submit(Task(THREAD, {tile(bytes.data())}, [i](Call call) { add_to(call->args[0], int(i + 1)); }).on(i / 3 % 2));
        add_to(tile(expected.data()), int(i + 1));
    }
    size_t most = 0;
    worker.submit(Task(THREAD, {in(bytes.data(), bytes.size())}, [most = &most](Call) { *most = resident_bytes(getpid()); }).on(0));
    CHECK_OK(worker.drain());
    CHECK(bytes == expected);
    CHECK(most != 0 && most < before + (24 << 20));
}

HOSTS_CASE(overlapping_boxes_go_from_host_to_host) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker worker(pod(3, 1, 1, 1));
    std::vector<uint8_t> heap(20 * 20 * 20 * 20), expected = heap;
    uint8_t *arena = worker.alloc<uint8_t>(heap.size());
    const Box empty(nullptr, {3, 0});
    uint32_t step = 0;
    for (DistWorkerType type : {THREAD, SUB, CHIP, DIST})
        for (uint32_t host = 0; host < 3; host++, step++) {
            auto part = [&](void *tensor) { return Box(tensor, {20, 20, 20, 20}).cube(step, 8).slice(step % 4, 0, 3, 3); };
            for (uint8_t *tensor : {heap.data(), arena}) worker.submit(adding(part(tensor), 1 + step, type).on(host));
            worker.submit(adding(empty, 1, type).on(host));
            add_to(part(expected.data()).as(DIST_INOUT), 1 + step);
        }
    CHECK_OK(worker.drain());
    CHECK(heap == expected && std::memcmp(arena, expected.data(), heap.size()) == 0);
}
