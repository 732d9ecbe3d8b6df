// Which bytes a wait brings home, and which it leaves alone.
#include "common.hpp"

CASE(a_wait_leaves_the_data_of_unrelated_tasks_on_the_device) {
    DeviceWorker w;
    int *weights = w.alloc(COUNT), *other = w.alloc(COUNT), *own = w.alloc(COUNT), seen = 0;
    std::fill_n(weights, COUNT, 1);
    Job job(w);
    Count called;
    w.submit(add(weights, other));
    await_ends(w, 1);
    CHECK_OK(w.run(nop(THREAD)));
    CHECK_OK(w.run(peek(THREAD, weights, &seen)));
    CHECK_EQ(w.counters().bytes_from_devices, 0);
    CHECK_OK(w.run(add(weights, own)));
    CHECK(all_are(own, 1));
    w.submit(bump(own).job(job));
    CHECK_OK(job.wait());
    CHECK(all_are(own, 2));
    w.submit(bump(own).on_complete([](void *user, DistTaskId, DistStatus, const char *) { static_cast<Count *>(user)->add(); }, &called));
    called.await(1);
    CHECK(all_are(own, 3));
    CHECK_EQ(w.counters().bytes_from_devices, 3 * BYTES);
    CHECK_OK(w.drain());
    CHECK(all_are(other, 1));
}

CASE(a_wait_or_a_poll_does_not_wait_for_the_copies_of_other_tasks) {
    for (bool is_drain : {false, true}) {
        DeviceWorker w(Config(2, 0, 2));
        int *slow = w.alloc(COUNT), *own = w.alloc(COUNT), seen = 0;
        w.device.holds_copy_out = true;
        const DistTaskId held = w.submit(bump(slow).pin(0));
        std::thread other([&] { CHECK_OK(is_drain ? w.drain() : w.wait(held)); });
        w.device.copy_out_gate.await();
        w.submit(bump(own).pin(1));
        const DistTaskId polled = w.submit(peek(THREAD, own, &seen));
        EVENTUALLY(w.poll(polled) == DIST_OK);
        CHECK_OK(w.run(bump(own).pin(1)));
        CHECK_OK(w.run(nop(THREAD)));
        CHECK(seen == 1 && all_are(own, 2));
        CHECK_STATUS(dist_worker_wait(w, held, 20), DIST_NOT_READY);
        w.device.copy_out_gate.open();
        other.join();
        CHECK(all_are(slow, 1));
    }
}

TYPED_CASE(a_wait_covers_all_that_comes_before_its_task) {
    DeviceWorker w(Config(2, 1, 1));
    int *input = w.alloc(COUNT), *output = w.alloc(COUNT), *link = w.alloc(3), *other = w.alloc(COUNT);
    w.submit(bump(other));
    const auto start = [&](int value) {
        std::fill_n(input, COUNT, value);
        return Task(CHIP, {on_device(in(input, COUNT)), on_device(out(output, COUNT)), on_device(inout(link))},
                    [](Call call) { std::copy_n(TestDevice::arg(call), COUNT, TestDevice::arg(call, 1)); });
    };
    // Through bytes that never were on a device, and by reading them first.
    w.submit(start(1));
    w.submit(nop(type, {in(link), in(link + 1)}));
    CHECK_OK(w.run(nop(type, {out(link + 1)})));
    CHECK(all_are(output, 1));
    CHECK_OK(w.run(bump(link + 2, 1).after(w.submit(start(2)))));
    CHECK(all_are(output, 2));
    // Through a task that has failed without running.
    w.submit(start(3));
    w.submit(Task(THREAD, {out(link + 1)}, [](Call) { return 1; }));
    w.submit(nop(type, {in(link), inout(link + 1)}));
    CHECK_OK(w.run(nop(type, {out(link + 1)})));
    CHECK(all_are(output, 3));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

CASE(a_wait_covers_what_is_nested_in_earlier_tasks_and_launches) {
    DeviceWorker w;
    int *data = w.alloc(COUNT), *link = w.alloc(), *other = w.alloc(COUNT);
    w.submit(bump(other));
    w.submit(Task(THREAD, {inout(data, COUNT), out(link)}, [=](Call call) { Handle{dist_call_worker(call)}.submit(bump(data)); }));
    CHECK_OK(w.run(nop(THREAD, {in(link)})));
    CHECK(all_are(data, 1));
    DistGraph *graph;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(nop(THREAD, {out(link)})), w.submit(bump(data));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    w.submit(bump(other));
    CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.run(nop(THREAD, {in(link)})));
    CHECK(all_are(data, 2));
    dist_graph_destroy(graph);
}

TYPED_CASE(a_wait_for_a_reducing_task_covers_an_earlier_one_that_ran_later) {
    DeviceWorker w(Config(2, 1, 1));
    int *data = w.alloc(COUNT), *other = w.alloc(COUNT);
    Count *runs = shared<Count>();
    const DistTaskId event = w.event();
    Task earlier = bump(data), later(type, {inout(data, COUNT)}, [runs](Call call) { ++*arg(call), runs->add(); });
    earlier.args[0].access = later.args[0].access = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);
    w.submit(bump(other));
    w.submit(earlier.after(event));
    const DistTaskId id = w.submit(later);
    runs->await(1);
    w.complete(event);
    CHECK_OK(w.wait(id));
    CHECK(data[0] == 2 && all_are(data + 1, 1, COUNT - 1));
}

CASE(a_wait_covers_its_task_among_very_many_buffers) {
    DeviceWorker w;
    for (size_t count : {200, 1500}) {
        int *data = w.alloc(4 * count);
        std::vector<DistTaskId> ids;
        const uint64_t before = w.counters().succeeded;
        for (size_t i = 0; i < count; i++) ids.push_back(w.submit(bump(data + 4 * i, 1)));
        await_ends(w, before + count);
        for (size_t i = count; i--;) CHECK(w.wait(ids[i]) == DIST_OK && data[4 * i] == 1);
    }
}
