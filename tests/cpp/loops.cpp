// commute(), reduce() and parallel_for.
#include <algorithm>
#include <numeric>

#include "common.hpp"

namespace {

struct Interval {
    int low, high;
};

}  // namespace

TYPED_CASE(commute_and_reduce_give_the_views_of_inout) {
    dw::Worker worker = started();
    const dw::Reduction<Interval> hull({INT_MAX, INT_MIN}, [](Interval a, Interval b) { return Interval{std::min(a.low, b.low), std::max(a.high, b.high)}; });
    std::vector<double> sums(10), none;
    Interval seen{50, 50};
    long count = 0;
    unsigned char most = 0;
    for (int i = 0; i < 100; i++) {
        worker.submit(dw::Options(type), [](dw::Span<double> sums, Interval &seen, unsigned char &most, dw::Span<double>, int i) {
            sums[size_t(i % 10)] += i;
            seen = {std::min(seen.low, i), std::max(seen.high, i)};
            most = std::max(most, static_cast<unsigned char>(2 * i));
        }, dw::reduce(sums, DIST_OP_SUM), dw::reduce(seen, hull), dw::reduce(most, DIST_OP_MAX), dw::reduce(none, DIST_OP_MIN), i);
        worker.submit(dw::Options(type), [](long &count) { count++; }, dw::commute(count));
    }
    worker.drain();
    CHECK(sums[3] == 480 && seen.low == 0 && seen.high == 99 && most == 198 && count == 100);
}

TYPED_CASE(parallel_for_slices_spans_tiles_and_boxes) {
    dw::Worker worker(mixed());
    const auto add_rows = worker.define("add_rows", [](dw::Chunk chunk, dw::Tile<int> rows, int scale) {
        for (size_t row = 0; row < rows.rows(); row++)
            for (size_t column = 0; column < rows.cols(); column++) rows(row, column) += scale * int(size_t(chunk.begin()) + row);
    });
    worker.init();
    std::vector<int> x(61);
    std::iota(x.begin(), x.end(), 0);
    dw::Span<int> y;
    long total = 0;
    worker.parallel_for(dw::Options(type), 60, [](int offset, dw::Span<const int> x, dw::Span<int> y) {
        for (size_t i = 0; i < y.size(); i++) y[i] = x[i + 1] - x[i] + offset;
    }, 6, dw::sliced(dw::in(x)), dw::sliced(dw::out_new(y, 60)));
    worker.parallel_for(dw::Options(type), {1, 7}, add_rows, dw::sliced(dw::inout(dw::Tile<int>(y.data(), 6, 10))), 100);
    worker.parallel_for(dw::Options(type), 5, [](dw::Chunk chunk, dw::Box<int> box) {
        for (size_t row = 0; row < 6; row++)
            for (size_t column = 0; column < 2 * chunk.size(); column++) box(row, column) += 1000 * int(2 * size_t(chunk.begin()) + column);
    }, dw::sliced(dw::inout(dw::Box<int>(y.data(), {6, 10})), 2, 1));
    worker.parallel_for(dw::Options(type), dw::Range(0, 60, 8), [](dw::Span<const int> y, long &total) { total += std::accumulate(y.begin(), y.end(), 0L); },
                        dw::sliced(dw::in(y)), dw::reduce(total, DIST_OP_SUM));
    worker.drain();
    for (size_t i = 0; i < 60; i++) CHECK_EQ(y[i], 7 + 100 * (i / 10 + 1) + 1000 * (i % 10));
    CHECK_EQ(total, std::accumulate(y.begin(), y.end(), 0L));
}

CASE(a_loop_on_threads_may_capture_and_throw) {
    dw::Worker worker;
    worker.init();
    std::vector<int> squares(100);
    const std::string word = "a string that is kept on the heap";
    worker.wait(worker.parallel_for(squares.size(), [&squares, word](dw::Chunk chunk) {
        for (int64_t i = chunk.begin(); i < chunk.end(); i++) squares[size_t(i)] = int(i * i) + word[0];
    }));
    CHECK_EQ(squares[9], 81 + 'a');
    CHECK_THROWS(DIST_TASK_FAILED, "no", worker.wait(worker.parallel_for(10, [] { throw dw::Error(DIST_TASK_FAILED, "no"); })));
    CHECK_REFUSED("runs only once", worker.parallel_for(10, [word = std::string(word)]() mutable { word.clear(); }));
    CHECK_REFUSED("every chunk would write", worker.parallel_for(10, [](dw::Span<int>) {}, dw::out(squares)));
    CHECK_REFUSED("no such dimension", static_cast<void>(dw::sliced(dw::in(squares), 1, 1)));
}

CASE(a_loop_slices_the_chosen_dimension_or_is_refused) {
    dw::Worker worker = started();
    std::vector<int> x(27, 1), y(12);
    const auto sum_rows = [&](const dw::Dims& extents, const dw::Dims& strides) {
        worker.wait(worker.parallel_for(12, [](dw::Box<const int> rows, dw::Span<int> sums) {
            for (size_t row = 0; row < sums.size(); row++) sums[row] = int(rows.extent(1)) * rows(row, 0);
        }, dw::sliced(dw::in(dw::Box<int>(x.data(), extents, strides))), dw::sliced(dw::out(y))));
    };
    sum_rows({12, 3}, {1, 1});
    CHECK(y == std::vector<int>(12, 3));
    CHECK_REFUSED("overlaps itself", sum_rows({12, 16}, {1, 1}));
    CHECK_REFUSED("too short", sum_rows({3, 16}, {1, 1}));
    CHECK_REFUSED("stride of 0", sum_rows({12, 4}, {0, 1}));
}
