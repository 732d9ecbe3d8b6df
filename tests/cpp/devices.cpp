// Arguments on a device, and tasks that finish later.
#include <numeric>

#include "common.hpp"

namespace {

dw::Worker with_cpu_device() {
    dw::Worker worker(dw::Config().threads(1).sub_workers(1).chips(1));
    DistDeviceMemory memory{};
    memory.runtime = "cpu";
    worker.set_device_memory(memory);
    worker.init();
    return worker;
}

}  // namespace

// The CPU device's memory is that of the chip's process, so the views can be used as they are.
CASE(views_point_to_copies_that_stay_on_the_device) {
    dw::Worker worker = with_cpu_device();
    std::vector<int> grid(64, 1);
    int sum = 0;
    const dw::Tile<int> corner(grid.data(), 2, 3, 8);
    for (int step = 0; step < 10; step++) {
        worker.submit(dw::on_chip().streamed(), [](dw::Span<int> all, const int* home) {
            CHECK(all.data() != home);
            for (int& it : all) it++;
        }, dw::inout(grid).on_device(), static_cast<const int*>(grid.data()));
        worker.submit(dw::on_chip(), [](dw::Tile<int> tile) { tile(1, 2) += 100; }, dw::inout(corner).on_device());
    }
    worker.submit([](dw::Span<const int> all, int& to) { to = std::accumulate(all.begin(), all.end(), 0); }, dw::in(grid), dw::out(sum));
    worker.drain();
    CHECK(sum == 64 * 11 + 1000 && grid[10] == 1011);
    CHECK(worker.counters().bytes_to_devices == 256 && worker.counters().bytes_from_devices == 256);
    CHECK_REFUSED("only a chip task", worker.submit([](int&) {}, dw::out(sum).on_device()));
}

CASE(a_task_finishes_later) {
    dw::Worker worker = with_cpu_device();
    dw::Buffer<int> polls = worker.alloc<int>(1);
    for (const dw::Options& where : {dw::on_thread(), dw::on_sub(), dw::on_chip()}) {
        polls[0] = 0;
        worker.submit(where, [](const dw::Call& call, int& count) { call.finish_later([&count] { return ++count == 5; }); }, dw::inout(polls[0]));
        worker.drain();
        CHECK_EQ(polls[0], 5);
        worker.submit(where, [](const dw::Call& call) { call.finish_later([]() -> bool { throw std::runtime_error("trapped"); }); });
        CHECK_THROWS(DIST_TASK_FAILED, "trapped", worker.drain());
        worker.submit(dw::Options(where).timeout(20ms), [](const dw::Call& call, int& count) {
            call.finish_later([&count] { return count == -1; }, [&count] { count = -1; });
        }, dw::inout(polls[0]));
        CHECK_THROWS(DIST_TIMEOUT, "timed out", worker.drain());
    }
    CHECK_EQ(worker.counters().respawned, 0);
}

CASE(device_tasks_commute_reduce_and_are_loops) {
    dw::Worker worker = with_cpu_device();
    std::vector<int> data(100);
    int sum = 0;
    worker.parallel_for(dw::on_chip(), data.size(), [](dw::Chunk chunk, dw::Span<int> part) {
        std::iota(part.begin(), part.end(), int(chunk.begin()));
    }, dw::sliced(dw::out(data).on_device()));
    worker.parallel_for(dw::on_chip(), data.size(), [](dw::Span<const int> part, int& to) {
        to = std::accumulate(part.begin(), part.end(), to);
    }, dw::sliced(dw::in(data).on_device()), dw::reduce(sum, DIST_OP_SUM).on_device());
    for (int i = 0; i < 5; i++) worker.submit(dw::on_chip(), [](int& to) { to++; }, dw::commute(sum).on_device());
    worker.drain();
    CHECK(sum == 4955 && data[99] == 99 && worker.counters().bytes_to_devices == 4);
}
