// Box<T>: slices of tensors as arguments.
#include <array>
#include <numeric>
#include <vector>

#include "common.hpp"

TYPED_CASE(a_task_gets_the_box_that_it_was_given) {
    auto worker = started();
    std::vector<float> heap(2 * 3 * 32 * 32);
    auto arena = worker.alloc<float>(heap.size());
    for (float* memory : {heap.data(), arena.data()}) {
        std::iota(memory, memory + heap.size(), 0.f);
        const dw::Box<float> x(memory, {2, 3, 32, 32});
        std::vector<float> crop(2 * 16 * 16 * 3);
        // From NCHW to NHWC.
        const dw::Box<float> to = dw::Box<float>(crop.data(), std::array{2, 16, 16, 3}).transposed(1, 3).transposed(2, 3);
        const auto move = [](dw::Box<float> from, const dw::Box<float>& to) {
            for (size_t n = 0; n < from.extent(0); n++)
                for (size_t c = 0; c < from.extent(1); c++)
                    for (size_t h = 0; h < from.extent(2); h++)
                        for (size_t w = 0; w < from.extent(3); w++) to(n, c, h, w) = std::exchange(from(n, c, h, w), -1.f);
        };
        worker.submit(dw::Options(type), move, dw::inout(x.slice(2, 8, 16).slice(3, 1, 16, 2)), dw::out(to));
        worker.drain();
        for (size_t at = 0; at < heap.size(); at++) {
            const size_t n = at / 3072, c = at / 1024 % 3, h = at / 32 % 32, w = at % 32;
            const bool is_inside = h >= 8 && h < 24 && w % 2 == 1;
            CHECK_EQ(memory[at], is_inside ? -1 : float(at));
            if (is_inside) CHECK_EQ(crop[((n * 16 + h - 8) * 16 + w / 2) * 3 + c], at);
        }
    }
}

CASE(an_argument_keeps_its_shape_when_it_is_copied) {
    auto worker = started();
    int cells[4 * 4 * 4] = {};
    std::vector<dw::Arg<dw::Box<int>>> blocks;
    for (size_t i = 1; i < 4; i++) blocks.push_back(dw::inout(dw::Box<int>(cells, {4, 4, 4}).block({1, 1, 1}, {i, i, i})));
    for (const auto& block : blocks) worker.submit([](dw::Box<int> box) { box(0, 0, 0) += int(box.size()); }, block.no_copy());
    worker.drain();
    CHECK_EQ(cells[16 + 4 + 1], 1 + 8 + 27);
}

TYPED_CASE(an_empty_box_keeps_its_extents) {
    auto worker = started();
    size_t seen = 0;
    worker.submit(
        dw::Options(type), [](dw::Box<int> box, size_t& seen) { seen = box.extent(0) + box.size(); },
        dw::out(dw::Box<int>(nullptr, {5, 0, 7})), dw::out(seen));
    worker.drain();
    CHECK_EQ(seen, 5);
}

CASE(a_function_that_takes_a_box_can_be_given_a_tile_from_c) {
    auto worker = started();
    int cells[4 * 10] = {};
    DistArg tile = dw::inout(dw::Tile<int>(cells, 4, 3, 10)).raw;
    DistTask task{};
    task.size = sizeof task;
    task.worker_type = DIST_WORKER_THREAD;
    task.callable_id = worker.define("corner", [](dw::Box<int> box) { box(box.extent(0) - 1, box.extent(1) - 1) = 1; }).id();
    task.args = &tile;
    task.num_args = 1;
    CHECK_OK(dist_worker_submit(worker.get(), &task, nullptr));
    worker.drain();
    CHECK_EQ(cells[32], 1);

    auto box = dw::inout(dw::Box<int>(cells, {2, 2}, {10, 2}));
    task.callable_id = worker.define("flat", [](dw::Span<int>) {}).id();
    task.args = &box.raw;
    CHECK_OK(dist_worker_submit(worker.get(), &task, nullptr));
    CHECK_THROWS(DIST_TASK_FAILED, "a box was submitted", worker.drain());
}

CASE(bad_boxes_throw) {
    auto worker = started();
    int cells[64];
    const dw::Box<int> box(cells, {4, 4, 4});
    CHECK_REFUSED("out of range", box.slice(0, 2, 3));
    CHECK_REFUSED("out of range", box.slice(0, 0, 3, 2));
    CHECK_REFUSED("out of range", box.slice(0, 0, 1, 0));
    CHECK_REFUSED("no such dimension", box.slice(3, 0, 1));
    CHECK_REFUSED("for each dimension", box.block({0, 0}, {1, 1}));
    CHECK_REFUSED("DIST_MAX_DIMS", dw::Box<int>(cells, {1, 1, 1, 1, 1, 1, 1, 1, 1}));
    CHECK_REFUSED("one stride for each", dw::Box<int>(cells, {4, 4}, {1}));
    CHECK_REFUSED("overflows", dw::Box<int>(cells, {SIZE_MAX, 2}));
    CHECK_REFUSED("is null", (void)dw::out(dw::Box<int>(nullptr, {4})));
    CHECK_REFUSED("interleave", worker.submit([](dw::Box<const int>) {}, dw::in(dw::Box<int>(cells, {4, 4}, {2, 3}))));
}
