// in, out and inout, and the views that tasks get.
#include <map>
#include <numeric>

#include "common.hpp"

struct Point {
    int x;
    double y;
};

TYPED_CASE(every_kind_of_memory_goes_in_and_comes_back) {
    const Point point{1, 2};
    int array[3] = {1, 2, 3};
    std::array<long, 2> fixed{10, 20};
    const std::vector<float> vector(100, 1);
    std::string text = "abc";
    short raw[4] = {7, 7, 7, 7};
    double total = 0;
    auto worker = started();
    auto buffer = worker.alloc<int>(1000);

    worker.submit(
        dw::Options(type),
        [](const Point& p, dw::Span<int> a, dw::Span<const long> f, dw::Span<const float> v,
           dw::Span<char> t, dw::Span<short> r, dw::Span<int> b, double& sum) {
            sum = p.x + p.y + f[0] + f[1] + std::accumulate(v.begin(), v.end(), 0.0);
            for (int& value : a) value *= 2;
            t[t.size() - 1] = 'z';
            for (short& value : r) value = 9;
            std::iota(b.begin(), b.end(), 1);
        },
        dw::in(point), dw::inout(array), dw::in(fixed), dw::in(vector), dw::inout(text),
        dw::out(raw + 1, 2), dw::out(buffer.subspan(10, 5)), dw::out(total));
    worker.drain();

    CHECK_EQ(total, 133);
    CHECK(array[0] == 2 && array[2] == 6 && text == "abz");
    CHECK(raw[0] == 7 && raw[1] == 9 && raw[2] == 9 && raw[3] == 7);
    CHECK(buffer[9] == 0 && buffer[10] == 1 && buffer[14] == 5 && buffer[15] == 0);
}

TYPED_CASE(tiles_touch_only_their_elements) {
    // 12 bytes, so that a staged stride that was rounded up would not be a whole number of them.
    struct Cell {
        int row, col, hits;
    };
    std::vector<Cell> heap(7 * 9);
    auto worker = started();
    auto arena = worker.alloc<Cell>(7 * 9);
    const auto mark = [](dw::Tile<Cell> tile) {
        for (size_t i = 0; i < tile.rows(); i++) {
            for (size_t j = 0; j < tile.cols(); j++) tile(i, j) = {int(i), int(j), tile(i, j).hits + 1};
        }
    };
    for (Cell* memory : {heap.data(), arena.data()}) {
        const dw::Tile<Cell> matrix(memory, 7, 9);
        worker.submit(dw::Options(type), mark, dw::inout(matrix.block(1, 2, 4, 3)));
        worker.submit(dw::Options(type), mark, dw::inout(matrix.block(4, 0, 1, 9)));
        worker.drain();
        for (int i = 0; i < 7; i++) {
            for (int j = 0; j < 9; j++) {
                CHECK_EQ(matrix(i, j).hits, (i >= 1 && i < 5 && j >= 2 && j < 5) + (i == 4));
            }
        }
        CHECK(matrix(3, 4).row == 2 && matrix(3, 4).col == 2 && matrix(4, 8).col == 8);
    }
}

TYPED_CASE(empty_views_are_empty_and_ask_for_no_buffer) {
    std::vector<int> none;
    int row[4] = {};
    dw::Span<int> fresh;
    size_t seen = 1;
    auto worker = started();
    worker.submit(
        dw::Options(type),
        [](auto a, auto tile, auto b, size_t& count) { count = a.size() + tile.rows() + b.size(); },
        dw::out(none), dw::out(dw::Tile<int>(row, 0, 4)), dw::out_new(fresh, 0), dw::out(seen));
    worker.drain();
    CHECK_EQ(seen, 0);
    CHECK(fresh.empty() && worker.alloc<int>(0).empty());
    CHECK_EQ(worker.counters().arena_in_use, 0);
}

TYPED_CASE(values_are_copied_at_submit) {
    double results[20];
    auto worker = started();
    for (int i = 0; i < 20; i++) {
        worker.submit(
            dw::Options(type), [](char c, double& to, Point p, int n) { to = c + p.x + p.y + n; },
            char(1), dw::out(results[i]), Point{i, 2}, i);
    }
    worker.drain();
    for (int i = 0; i < 20; i++) CHECK_EQ(results[i], 3 + 2 * i);
}

TYPED_CASE(new_buffers_end_with_their_scope) {
    int last = 0;
    auto worker = started();
    {
        const dw::Scope scope(worker);
        dw::Span<int> fresh;
        worker.submit(dw::Options(type), [](dw::Span<int> x) { std::iota(x.begin(), x.end(), 0); },
                      dw::out_new(fresh, 500));
        CHECK(fresh.size() == 500 && worker.counters().arena_in_use >= 2000);
        worker.submit([](dw::Span<const int> x, int& to) { to = x[499]; }, dw::in(fresh), dw::out(last));
    }
    worker.drain();
    CHECK_EQ(last, 499);
    EVENTUALLY(worker.counters().arena_in_use == 0);
}

CHILD_CASE(no_copy_passes_the_address_on) {
    std::map<int, int> token;
    const void* seen = nullptr;
    auto worker = started();
    worker.submit(dw::Options(type), [](auto& map, const void*& to) { to = &map; },
                  dw::inout(token).no_copy(), dw::out(dw::object(seen)));
    worker.drain();
    CHECK(seen == &token);
}

CASE(rich_objects_work_on_threads_only) {
    std::vector<std::string> words;
    auto worker = started();
    const auto append = [](std::vector<std::string>& list, int n) { list.push_back(std::to_string(n)); };
    for (int i = 0; i < 100; i++) worker.submit(append, dw::inout(dw::object(words)), i);
    worker.drain();
    for (int i = 0; i < 100; i++) CHECK(words.at(i) == std::to_string(i));
    CHECK_REFUSED("trivially copyable", worker.submit(dw::on_sub(), append, dw::inout(dw::object(words)), 0));
    CHECK_REFUSED("trivially copyable", worker.submit(dw::on_chip(), [](auto) {}, dw::in(words)));
}

CASE(bad_ranges_are_refused) {
    int x[6] = {};
    CHECK_REFUSED("null", (void)dw::out(static_cast<int*>(nullptr), 3));
    CHECK_REFUSED("too large", (void)dw::in(x, SIZE_MAX / 2));
    CHECK_REFUSED("out of range", dw::Span<int>(x, 6).subspan(2, SIZE_MAX));
    CHECK_REFUSED("out of range", dw::Tile<int>(x, 2, 3).block(1, 1, 1, 3));
    auto worker = started(dw::Config().arena_bytes(1 << 20));
    CHECK_REFUSED("too large", (void)worker.alloc<double>(SIZE_MAX / 4));
    CHECK_THROWS(DIST_OUT_OF_MEMORY, "arena", (void)worker.alloc<char>(1 << 30));
}
