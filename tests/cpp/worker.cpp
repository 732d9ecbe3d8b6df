// Options, events, graphs and the lifetimes of handles.
#include <fstream>

#include "common.hpp"

TYPED_CASE(pins_and_groups_choose_the_workers) {
    struct Place {
        int type, index, device;
    } place{};
    auto worker = started();
    worker.submit(
        dw::Options(type).pin(1),
        [](const dw::Call& call, Place& to) { to = {call.worker_type(), int(call.worker_index()), call.device_id()}; },
        dw::out(place));
    auto ranks = worker.alloc<unsigned>(2);
    worker.submit(dw::Options(type).group(2),
                  [](const dw::Call& call, auto to) { to[call.rank()] = call.group_size(); }, dw::out(ranks));
    worker.drain();
    CHECK(place.type == type && place.index == 1 && place.device == (type == test::CHIP ? 9 : -1));
    CHECK(ranks[0] == 2 && ranks[1] == 2);
}

TYPED_CASE(timeouts_and_retries_apply) {
    auto worker = started();
    worker.submit(dw::Options(type).timeout(1us), [](const dw::Call& call) { EVENTUALLY(call.should_stop()); });
    CHECK_THROWS(DIST_TIMEOUT, "", worker.drain());

    auto attempts = worker.alloc<test::Count>(1);
    worker.submit(dw::Options(type).retries(2), [count = attempts.data()] {
        if (count->add() < 2) throw std::runtime_error("not yet");
    });
    worker.drain();
    CHECK_EQ(attempts[0], 3);
}

CASE(priority_orders_ready_tasks) {
    test::Gate gate;
    std::string order;
    auto worker = started(dw::Config().threads(1).no_helping());
    worker.submit([&] { gate.pass(); });
    gate.await();
    for (int priority : {1, 3, 2}) {
        worker.submit(dw::on_thread().priority(priority), [&, priority] { order += char('0' + priority); });
    }
    gate.open();
    worker.drain();
    CHECK(order == "321");
}

CASE(a_task_waits_for_every_event_it_follows) {
    auto worker = started();
    for (size_t held : {0, 3, 4, 6}) {
        std::vector<dw::Event> events;
        std::vector<dw::TaskId> ids;
        for (int i = 0; i < 7; i++) ids.push_back(events.emplace_back(worker.event()).id());
        const auto task = worker.submit(
            dw::on_thread().after({ids[0], ids[1]}).after(std::vector(ids.begin() + 2, ids.end())), [] {});
        for (size_t i = 0; i < 7; i++) {
            if (i != held) events[i].complete();
        }
        CHECK(!worker.wait_for(task, 0s) && !worker.wait_for(task, 10ms) && !worker.drain_for(-1s));
        events[held].complete();
        CHECK(worker.wait_for(task, std::chrono::hours::max()) && worker.poll(task));
        CHECK_REFUSED("has been completed", events[held].complete());
    }
}

CASE(events_order_memory_and_never_hang) {
    int x = 0, copy = 0;
    auto worker = started();
    dw::Event written = worker.event(dw::out(x));
    worker.submit(dw::on_sub(), [](const int& from, int& to) { to = from; }, dw::in(x), dw::out(copy));
    x = 7;
    written.complete();
    worker.drain();
    CHECK_EQ(copy, 7);

    worker.event().fail("the disk is full");
    CHECK_THROWS(DIST_TASK_FAILED, "the disk is full", worker.drain());
    (void)worker.event();
    CHECK_THROWS(DIST_TASK_FAILED, "without being completed", worker.drain());
}

TYPED_CASE(completion_is_reported) {
    std::string outcomes;
    auto worker = started();
    const auto options = dw::Options(type).notify().on_complete(
        [&](dw::TaskId, const dw::Error* error) { outcomes += error ? error->what() : "fine;"; });
    const auto first = worker.submit(options, [] {});
    worker.wait(first);
    worker.submit(options, [] { throw std::runtime_error("broken"); });
    CHECK_THROWS(DIST_TASK_FAILED, "broken", worker.drain());
    CHECK_CONTAINS(outcomes.c_str(), "fine;");
    CHECK_CONTAINS(outcomes.c_str(), "broken");
    const auto ends = worker.completions();
    CHECK(ends.size() == 2 && ends[0].task == first && ends[1].status == DIST_TASK_FAILED);
}

static void fibonacci(dw::Worker* worker, int n, long& result) {
    if (n < 2) {
        result = n;
        return;
    }
    long a = 0, b = 0;
    const auto first = worker->submit(fibonacci, worker, n - 1, dw::out(a));
    worker->wait(worker->submit(fibonacci, worker, n - 2, dw::out(b)));
    worker->wait(first);
    result = a + b;
}

CASE(tasks_can_submit_tasks) {
    long result = 0;
    auto worker = started();
    worker.submit(fibonacci, &worker, 12, dw::out(result));
    worker.drain();
    CHECK_EQ(result, 144);
}

TYPED_CASE(a_graph_replays_with_new_values) {
    auto worker = started();
    auto x = worker.alloc<double>(1);
    dw::TaskId add = 0, twice = 0;
    const dw::Graph graph = worker.capture([&] {
        add = worker.submit(dw::Options(type), [](double& v, double by) { v += by; }, dw::inout(x[0]), 1.0);
        twice = worker.submit(dw::Options(type), [two = 2](double& v) { v *= two; }, dw::inout(x[0]));
    });
    CHECK_EQ(x[0], 0);
    graph.launch();
    graph.launch(dw::Updates().set(add, 10.0));
    worker.wait(graph.launch());
    CHECK_EQ(x[0], 50);
    CHECK_REFUSED("with their types", graph.launch(dw::Updates().set(add, 10L)));
    CHECK_REFUSED("with their types", graph.launch(dw::Updates().set(twice, 10.0)));
}

CASE(a_graph_keeps_its_closures_until_its_launches_end) {
    const auto runs = std::make_shared<int>(0);
    auto worker = started();
    dw::Event gate = worker.event();
    {
        const dw::Graph graph = worker.capture([&] { worker.submit([runs] { ++*runs; }); });
        for (int i = 0; i < 3; i++) graph.launch(dw::on_thread().after(gate.id()));
    }
    CHECK_EQ(runs.use_count(), 2);
    gate.complete();
    worker.drain();
    CHECK(*runs == 3 && runs.use_count() == 1);
}

CASE(an_exception_ends_a_capture) {
    int runs = 0;
    auto worker = started();
    CHECK_REFUSED("during a capture", (void)worker.capture([&] { worker.wait(worker.submit([&] { runs += 10; })); }));
    worker.wait(worker.submit([&] { runs++; }));
    CHECK_EQ(runs, 1);
}

CASE(handles_can_move_and_outlive_their_worker) {
    dw::Buffer<int> buffer;
    dw::Event event;
    dw::Graph graph;
    auto first = started();
    buffer = first.alloc<int>(1000);
    buffer = first.alloc<int>(16);
    CHECK_EQ(first.counters().arena_in_use, 64);
    const dw::Scope scope(first);
    {
        dw::Worker second = std::move(first);
        CHECK_REFUSED("moved from", first.submit([] {}));
        graph = second.capture([&] { second.submit([](auto) {}, dw::out(buffer)); });
        event = second.event();
    }
    CHECK_REFUSED("worker is gone", event.complete());
    CHECK_REFUSED("", graph.launch());
}

CASE(start_hooks_run_and_can_fail_init) {
    static int bound = -1;
    dw::Worker worker(mixed());
    worker.set_child_hooks(worker.define("bind", [](const dw::Call& call) { bound = call.device_id(); }));
    worker.init();
    int seen = 0;
    worker.wait(worker.submit(dw::on_chip().pin(0), [](int& to) { to = bound; }, dw::out(seen)));
    CHECK_EQ(seen, 5);

    dw::Worker broken(dw::Config().chips(1));
    broken.set_child_hooks(broken.define("bind", [] { throw std::runtime_error("no such device"); }));
    CHECK_THROWS(DIST_WORKER_DIED, "no such device", broken.init());
    CHECK_THROWS(DIST_INVALID_ARGUMENT, "abacus", dw::Worker unknown(dw::Config().chips(1).platform("abacus")));
    CHECK_THROWS(DIST_UNSUPPORTED, "/absent/build/lib/a5/sim/other/",
                 dw::Worker(dw::Config().chips(1).platform("a5sim").runtime("other").pto_root("/absent")).init());
}

CASE(dumps_and_traces_show_defined_names) {
    test::Gate gate;
    auto worker = started();
    worker.trace_start();
    worker.submit(worker.define("sleeper", [&] { gate.pass(); }));
    gate.await();
    CHECK_CONTAINS(worker.dump().c_str(), "sleeper");
    gate.open();
    worker.drain();
    worker.trace_stop();
    worker.trace_write(DIST_TRACE_DOT, "trace.dot");
    std::string text;
    std::getline(std::ifstream("trace.dot"), text, '\0');
    CHECK_CONTAINS(text.c_str(), "sleeper");
}
