// Graphs with arguments, temporaries, branches and loops.
#include "common.hpp"

namespace {

const auto scale = [](dw::Span<const float> from, dw::Span<float> to, float factor) {
    for (size_t i = 0; i < from.size(); i++) to[i] = from[i] * factor;
};

}  // namespace

CASE(a_graph_is_launched_on_other_buffers) {
    dw::Worker worker = started();
    std::vector<float> x(16), y(16);
    dw::TaskId last = 0;
    const dw::Graph graph = worker.capture({dw::in(x), dw::out(y)}, [&] {
        dw::Span<float> halves = worker.temporary<float>(16), fresh;
        worker.submit(dw::on_chip(), scale, dw::in(x.data(), 8), dw::out(halves.subspan(0, 8)), 2.f);
        worker.submit(dw::on_chip(), scale, dw::in(x.data() + 8, 8), dw::out(halves.subspan(8, 8)), 3.f);
        worker.submit(scale, dw::in(halves), dw::out_new(fresh, 16), 5.f);
        last = worker.submit(dw::on_chip(), scale, dw::in(fresh), dw::out(y), 1.f);
    });
    std::vector<float> ones(16, 1), first(16), second(16);
    dw::Buffer<float> shared = worker.alloc<float>(16);
    dw::Job job = worker.job();
    graph.launch({dw::in(ones), dw::out(dw::Tile<float>(shared.data(), 4, 4))});
    graph.launch(dw::Options().job(job).priority(1), {dw::in(shared), dw::out(first)}, dw::Updates().set(last, -1.f));
    graph.launch(std::vector<dw::Binding>{dw::in(ones), dw::out(second)});
    job.wait();
    worker.drain();
    CHECK(first[0] == -100 && first[15] == -225 && second[0] == 10 && y[0] == 0);
    CHECK_REFUSED("as at capture", graph.launch({dw::in(ones.data(), 15), dw::out(second)}));
}

CASE(branches_loops_and_a_captured_launch_that_outlives_its_graph) {
    dw::Worker worker = started(dw::Config());
    std::int32_t left = 0;
    std::string text;
    const auto append = [&](std::string part) {
        return [&, part] { worker.submit([part](std::string &to) { to += part; }, dw::inout(dw::object(text))); };
    };
    dw::Graph inner = worker.capture({dw::inout(left)}, [&] {
        worker.capture_while(left, [&] {
            worker.submit([](std::int32_t &count) { count--; }, dw::inout(left));
            worker.capture_switch(left, append("a"), append("b"), append("c"));
            worker.capture_if(left, append(","), append("."));
        });
    });
    const dw::Graph outer = worker.capture({}, [&] {
        std::int32_t &count = worker.temporary<std::int32_t>(1)[0];
        worker.submit([](std::int32_t &to) { to = 4; }, dw::out(count));
        inner.launch({dw::inout(count)});
    });
    inner = {};
    worker.wait(outer.launch());
    CHECK(text == ",c,b,a.");
}

CASE(an_exception_in_a_body_leaves_no_graph_and_no_capture) {
    dw::Worker worker = started(dw::Config());
    std::int32_t flag = 0;
    const auto swallows = [&] {
        try {
            worker.capture_if(flag, [] { throw 1; });
        } catch (int) {}
    };
    CHECK_REFUSED("has not ended", (void)worker.capture(swallows));
    worker.wait(worker.submit([] {}));
}

CASE(a_graph_and_its_buffers_are_destroyed_in_either_order) {
    dw::Worker worker = started(dw::Config());
    for (const bool buffer_first : {true, false}) {
        dw::Buffer<float> weights = worker.alloc<float>(4);
        std::vector<float> result(4);
        weights[3] = 2;
        dw::Graph graph = worker.capture([&] { worker.submit(scale, dw::in(weights), dw::out(result), 3.f); });
        if (buffer_first) weights = {};
        worker.wait(graph.launch());
        CHECK(result[3] == 6);
        graph = {}, weights = {};
        CHECK_EQ(worker.counters().arena_in_use, 0);
    }
}
