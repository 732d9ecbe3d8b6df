// A program as the first release's users built it, against frozen/. The wrapper is all inline, so
// such a program carries the old one for good.
#include <cstdio>
#include <cstring>
#include <distworker/distworker.hpp>

namespace dw = distworker;

#define CHECK(...) \
    if (!(__VA_ARGS__)) return std::fprintf(stderr, "client.cpp:%d: %s\n", __LINE__, #__VA_ARGS__), 1

int main() {
    dw::Worker worker(dw::Config().threads(2).sub_workers(1));
    const auto add = worker.define("add", [](dw::Span<int> all, int step) {
        if (step < 0) throw std::runtime_error("a step backwards");
        for (int &x : all) x += step;
    });
    worker.init();

    auto numbers = worker.alloc<int>(3);
    dw::TaskId captured = 0;
    const dw::Graph graph = worker.capture([&] { captured = worker.submit(dw::on_sub(), add, dw::inout(numbers), 1); });
    graph.launch();
    graph.launch(dw::Updates().set(captured, 20));
    auto last = worker.async(dw::on_sub(), [](dw::Span<const int> all) { return all[2]; }, dw::in(numbers));
    CHECK(last.get() == 21);

    worker.submit(add, dw::inout(numbers), -1);
    try {
        worker.drain();
    } catch (const dw::Error &error) {
        CHECK(error.status() == DIST_TASK_FAILED && std::strstr(error.what(), "a step backwards"));
    }
    CHECK(worker.counters().failed == 1);
}

// An enum that the library gives has to hold the values of later versions.
template <class Enum> constexpr bool is_wide(Enum largest) { return sizeof largest == 4 && largest == INT32_MAX; }
static_assert(is_wide(DIST_STATUS_MAX_ENUM) && is_wide(DIST_WORKER_MAX_ENUM) && is_wide(DIST_LOG_MAX_ENUM) &&
              is_wide(DIST_FAULT_MAX_ENUM));
