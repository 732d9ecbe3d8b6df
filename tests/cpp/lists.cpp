// Lists of arguments that are built at run time.
#include <numeric>

#include "common.hpp"

namespace {

using Parts = std::vector<std::vector<int>>;

void concat(dw::Views<dw::Span<const int>> parts, dw::Span<int> whole, int factor) {
    int* next = whole.begin();
    for (dw::Span<const int> part : parts) {
        for (int value : part) *next++ = factor * value;
    }
    CHECK(next == whole.end());
}

}  // namespace

TYPED_CASE(a_concat_follows_the_writer_of_each_part) {
    Parts parts;
    std::vector<int> whole;
    dw::Worker worker(mixed());
    const auto defined = worker.define("concat", concat);
    worker.init();
    for (size_t count : {0, 1, 5, DIST_MAX_ARGS - 1}) {
        parts.assign(count, {});
        int next = 0;
        dw::Event gate = worker.event();
        for (size_t i = 0; i < count; next += i++ % 3) {
            parts[i].resize(i % 3);
            worker.submit(dw::on_thread().after(gate.id()),
                          [next](dw::Span<int> part) { std::iota(part.begin(), part.end(), next); }, dw::out(parts[i]));
        }
        whole.assign(next, -1);
        worker.submit(dw::Options(type), defined, dw::in_each(parts), dw::out(whole), 2);
        gate.complete();
        worker.drain();
        for (int i = 0; i < next; i++) CHECK_EQ(whole[i], 2 * i);
    }
    parts.emplace_back();
    CHECK_REFUSED("1024", worker.submit(dw::Options(type), defined, dw::in_each(parts), dw::out(whole), 2));
}

TYPED_CASE(two_lists_lie_among_other_arguments) {
    const std::vector<double> from{1, 2, 3};
    std::vector<double> to{10, 20};
    int calls = 0;
    dw::Span<long> fresh;
    auto worker = started();
    const auto task = [](char by, const dw::Views<const double&>& x, int& count, auto y, dw::Span<long> sizes, short add) {
        for (double& sum : y) sum += by * std::accumulate(x.begin(), x.end(), 0.0) + add;
        sizes[0] = x.size(), sizes[1] = y.size(), count++;
    };
    worker.submit(dw::Options(type), task, char(2), dw::in_each(from), dw::inout(calls), dw::inout_each(to),
                  dw::out_new(fresh, 2), short(100));
    const auto last = [](dw::Views<const double&> x, int add) { return x[x.size() - 1] + add; };
    CHECK_EQ(worker.async(dw::Options(type), last, dw::inout_each(to), worker.async([] { return 5; })).get(), 137);
    worker.drain();
    CHECK(to == std::vector<double>{122, 132} && calls == 1 && fresh[0] == 3 && fresh[1] == 2);
}

TYPED_CASE(a_list_holds_boxes) {
    std::vector<int> cells(4 * 4 * 4), expected(cells.size());
    const dw::Box<int> cube(cells.data(), {4, 4, 4});
    auto worker = started();
    // The list grows, so its arguments move, each with its shape.
    std::vector<dw::Arg<dw::Box<int>>> columns;
    for (size_t k : {3, 0, 2}) columns.push_back(dw::out(cube.slice(2, k, 1).slice(1, 0, k + 1)));
    const auto number = [](dw::Views<dw::Box<int>> boxes) {
        for (size_t n = 0; n < boxes.size(); n++) {
            for (size_t j = 0; j < boxes[n].extent(1); j++) {
                for (size_t i = 0; i < 4; i++) boxes[n](i, j, 0) = int(n) + 1;
            }
        }
    };
    worker.submit(dw::Options(type), number, columns);
    columns.clear();
    worker.drain();
    for (size_t at = 0; at < cells.size(); at++) expected[at] = at / 4 % 4 > at % 4 ? 0 : std::array{2, 0, 3, 1}[at % 4];
    CHECK(cells == expected);
}

TYPED_CASE(an_update_keeps_the_lists_of_a_captured_task) {
    const Parts parts{{1}, {2, 3}};
    std::vector<int> whole(3);
    auto worker = started();
    dw::TaskId task = 0;
    const dw::Graph graph =
        worker.capture([&] { task = worker.submit(dw::Options(type), concat, dw::in_each(parts), dw::out(whole), 1); });
    worker.wait(graph.launch(dw::Updates().set(task, 10)));
    CHECK(whole == std::vector<int>{10, 20, 30});
}

CHILD_CASE(a_list_for_a_child_has_plain_elements) {
    std::vector<std::vector<std::string>> words{{"a"}, {"b"}};
    auto worker = started();
    CHECK_REFUSED("trivially copyable", worker.submit(dw::Options(type), [](auto) {}, dw::in_each(words)));
}

CASE(an_event_takes_a_list) {
    Parts parts{{1}, {2}};
    int seen = 0;
    auto worker = started();
    dw::Event arrival = worker.event(dw::out_each(parts));
    const dw::TaskId reader = worker.submit([&](dw::Span<const int> part) { seen = part[0]; }, dw::in(parts[1]));
    CHECK(!worker.wait_for(reader, 10ms));
    parts[1][0] = 7;
    arrival.complete();
    worker.drain();
    CHECK_EQ(seen, 7);
}
