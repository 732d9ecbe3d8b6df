// Levels 4 to 6. This program is position-independent, so its addresses differ from rank to rank.
#include <numeric>

#include "../cluster/common.hpp"
#include "common.hpp"

namespace {

/// The same program, on three hosts of either sort. False on a rank that has served.
bool run_registered_functions(dw::Worker& worker) {
    const auto mark = worker.define("mark", [](const dw::Call& call, dw::Span<int> cells) {
        for (int& cell : cells) cell += int(call.host());
    });
    const auto spread = worker.define("spread", [&worker](dw::Span<int> cells) {
        // Its own worker has one host, so any lambda will do.
        CHECK(worker.num_hosts() == 1 && !worker.has_ranks());
        const auto step = worker.async([text = std::string(10, 'x')] { return int(text.size()); });
        for (int& cell : cells) worker.submit(dw::on_sub(), [](int& to, int by) { to += by; }, dw::inout(cell), step.get());
    });
    if (!worker.init_or_serve()) return false;
    CHECK_EQ(worker.num_hosts(), 3);
    dw::Buffer<int> cells = worker.alloc<int>(8);
    worker.set_residence(cells, DIST_RESIDENCE_RESIDENT);
    for (uint32_t host : {1, 2}) {
        worker.submit(dw::on_thread().host(host), mark, dw::inout(cells));
        worker.submit(dw::on_dist().host(host), spread, dw::inout(cells));
    }
    worker.drain();
    CHECK_EQ(cells[0], worker.has_ranks() ? 0 : 23);
    worker.set_residence(cells, DIST_RESIDENCE_HOME);
    CHECK_EQ(std::accumulate(cells.begin(), cells.end(), 0), 8 * 23);
    CHECK_EQ(worker.host_info(2).tasks, 2);

    int local = 0;
    CHECK_REFUSED("", worker.submit([&local] { local++; }));
    CHECK_REFUSED("leave_data", worker.async(dw::on_thread().leave_data(), [] { return 1; }));
    return true;
}

dw::Config pod() { return dw::Config().level(4).threads(1).sub_workers(1); }
const auto where = [](const dw::Call& call) { return call.host(); };

}  // namespace

CASE(on_this_machine_a_lambda_goes_as_to_a_child) {
    dw::Worker worker(pod().hosts(3));
    CHECK(!worker.has_ranks() && run_registered_functions(worker));
    CHECK_EQ(worker.async(dw::on_thread().host(2), where).get(), 2);
    CHECK_REFUSED("trivially copyable", worker.submit([text = std::string("x")] {}));
}

CASE(on_ranks_a_lambda_stays_on_the_first) {
    if (!test::on_ranks(3)) return;
    dw::Worker worker(pod().mpi().host_timeout(20s).copy_bytes(1 << 20));
    CHECK(worker.has_ranks());
    CHECK_EQ(run_registered_functions(worker), test::rank() == 0);
    if (test::rank() != 0) return;
    CHECK_REFUSED("another MPI rank", worker.submit([] {}));
    CHECK_REFUSED("another MPI rank", worker.async(dw::on_sub().host(1), where));
    CHECK_EQ(worker.async(dw::on_sub().host(0), where).get(), 0);
}

CASE(a_task_on_the_first_host_launches_a_graph_of_lambdas) {
    dw::Worker worker = started(mixed().level(4).hosts(2));
    int example = 0, answer = 0;
    dw::Graph graph = worker.capture({dw::out(example)}, [&] { worker.submit([](int& to) { to = 1; }, dw::out(example)); });
    worker.submit(dw::on_thread().host(0), [worker = &worker, graph = &graph](int& to) {
        // On this host it has the id that the line above has in the topmost worker.
        static_cast<void>(worker->define("other", [](int& to) { to = 666; }));
        graph->launch({dw::out(to)});
    }, dw::out(answer));
    worker.drain();
    CHECK_EQ(answer, 1);
}
