// Which bytes move between the host and the devices, and when.
#include <fstream>
#include <sstream>

#include "common.hpp"

namespace {

Config at_level(int32_t level, size_t chips = 1) { return Config(2, 1, chips).set(&DistWorkerConfig::level, level); }

}  // namespace

CASE(a_chain_moves_its_buffer_once_each_way) {
    for (int32_t level : {3, 2}) {
        DeviceWorker w(at_level(level, level == 2 ? 1 : 2));
        // The second is larger than the buffer through which the heap is copied.
        std::vector<int> heap(700000);
        int *arena = w.alloc(COUNT);
        for (int i = 0; i < 50; i++) w.submit(bump(arena)), w.submit(bump(heap.data(), heap.size() / (i ? 100 : 1)));
        CHECK_OK(w.drain());
        CHECK(all_are(arena, 50) && all_are(heap.data(), 50, 7000) && all_are(&heap[7000], 1, 693000));
        CHECK_MOVED(w, BYTES + 2800000, BYTES + 2800000);
        CHECK_EQ(w.counters().device_bytes_in_use, 0);
        w.destroy();
        CHECK(w.device.opens == w.device.closes && w.device.live_bytes == 0);
    }
}

CASE(the_caller_may_change_a_buffer_after_any_kind_of_wait) {
    DeviceWorker w;
    int data[COUNT] = {};
    Job job(w);
    const auto check = [&](int value) { CHECK(all_are(data, value + 1)), std::fill_n(data, COUNT, value + 10); };
    CHECK_OK(w.run(bump(data)));
    check(0);
    const DistTaskId polled = w.submit(bump(data));
    EVENTUALLY(w.poll(polled) == DIST_OK);
    check(10);
    w.submit(bump(data).job(job));
    CHECK_OK(job.wait());
    check(20);
    Count called;
    const auto count = [](void *user, DistTaskId, DistStatus, const char *) { static_cast<Count *>(user)->add(); };
    w.submit(bump(data).on_complete(count, &called));
    called.await(1);
    check(30);
    w.submit(bump(data));
    w.destroy();
    check(40);
}

TYPED_CASE(a_task_on_the_host_sees_and_changes_the_bytes) {
    DeviceWorker w(at_level(3));
    int heap[COUNT] = {}, seen = 0;
    for (int *data : {heap, w.alloc(COUNT)}) {
        w.submit(bump(data));
        w.submit(peek(type, data, &seen));
        w.submit(bump(data));
        w.submit(Task(type, {out(data + 1, COUNT - 1)}, [](Call call) { *arg(call) = 7; }));
        w.submit(bump(data));
        CHECK_OK(w.drain());
        CHECK(seen == 1 && data[0] == 3 && data[1] == 8 && all_are(data + 2, 3, COUNT - 2));
    }
    CHECK_MOVED(w, 2 * (2 * BYTES - 4), 2 * (3 * BYTES - 4));
}

CASE(a_task_that_only_follows_by_id_sees_the_bytes_too) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    const DistTaskId written = w.submit(fill(data, 5));
    CHECK_OK(w.run(Task(THREAD, {}, [data](Call) { return all_are(data, 5) ? 0 : 1; }).after(written)));
}

CASE(views_share_the_copy_on_the_device) {
    for (bool has_hook : {true, false}) {
        DeviceWorker w;
        w.device.lacks_copy_within = !has_hook;
        int *data = w.alloc(COUNT);
        w.submit(fill(data, 1, COUNT / 2)), w.submit(fill(data + COUNT / 2, 1, COUNT / 2));
        w.submit(bump(data));
        w.submit(Task(CHIP, {on_device(tile(data + 1, 4, 32, 128, DIST_INOUT))}, [](Call call) {
            for (int row = 0; row < 32; row++) TestDevice::arg(call)[32 * row] += 10;
        }));
        CHECK_OK(w.drain());
        for (size_t i = 0; i < COUNT; i++) CHECK_EQ(data[i], i % 32 == 1 ? 12 : 2);
        CHECK_MOVED(w, has_hook ? 0 : BYTES, has_hook ? BYTES : 2 * BYTES);
    }
}

CASE(constant_buffers_are_uploaded_once_and_resident_ones_stay) {
    DeviceWorker w;
    int *weights = w.alloc(COUNT), *state = w.alloc(COUNT);
    std::fill_n(weights, COUNT, 2);
    w.reside(weights, BYTES, DIST_RESIDENCE_CONSTANT), w.reside(state, BYTES, DIST_RESIDENCE_RESIDENT);
    for (int i = 0; i < 5; i++) CHECK_OK(w.run(add(weights, state)));
    CHECK_MOVED(w, 2 * BYTES, 0);
    w.reside(state, BYTES, DIST_RESIDENCE_HOME);
    CHECK(all_are(state, 10));
    // A new buffer at the same address is not constant.
    CHECK_OK(dist_worker_free(w, weights));
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().device_bytes_in_use, 0);
    CHECK(w.alloc(COUNT) == weights);
    CHECK_OK(w.run(add(weights, state)));
    CHECK(all_are(state, 10));
}

CASE(temporaries_never_have_a_host_copy) {
    DeviceWorker w;
    int *sum = w.alloc(COUNT);
    CHECK_OK(dist_worker_scope_begin(w));
    for (int i = 0; i < 20; i++) {
        const Task made = fill(nullptr, i);
        w.submit(made);
        w.submit(add(static_cast<int *>(made.args[0].ptr), sum));
    }
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_OK(w.drain());
    CHECK(all_are(sum, 190));
    CHECK_MOVED(w, BYTES, BYTES);
    CHECK_EQ(w.counters().device_bytes_in_use, 0);
}

CASE(a_working_set_larger_than_the_device_runs) {
    for (bool is_told : {true, false}) {
        DeviceWorker w(Config(2, 0, 1), is_told ? 3 * BYTES : 0);
        w.device.memory_bytes = is_told ? 0 : 3 * BYTES;
        int *data = w.alloc(10 * COUNT);
        for (int round = 0; round < 3; round++)
            for (int i = 0; i < 10; i++) w.submit(bump(data + i * COUNT));
        CHECK_OK(w.drain());
        CHECK(all_are(data, 3, 10 * COUNT) && w.device.peak_bytes == 3 * BYTES && w.counters().device_evictions >= 7);
        CHECK_ERROR(w.run(bump(data, 4 * COUNT)), DIST_OUT_OF_MEMORY, is_told ? "`max_bytes`" : "out of device memory");
        CHECK_OK(w.run(fill(data, 1, 3 * COUNT)));
    }
}

CASE(the_least_recently_used_copy_is_evicted) {
    DeviceWorker w(Config(2, 0, 1), 2 * BYTES);
    int *data = w.alloc(3 * COUNT);
    w.reside(data, 3 * BYTES, DIST_RESIDENCE_CONSTANT);
    for (int i : {0, 1, 0, 2, 0, 1, 0}) CHECK_OK(w.run(nop(CHIP, {on_device(in(data + i * COUNT, COUNT))})));
    CHECK_MOVED(w, 4 * BYTES, 0);
}

CASE(a_task_is_drawn_to_its_input_and_bytes_pass_between_chips) {
    DeviceWorker w(Config(2, 0, 3));
    int *data = w.alloc(COUNT), where = -1;
    w.submit(bump(data).pin(2));
    await_ends(w, 1);
    w.submit(Task(CHIP, {on_device(in(data, COUNT)), out(&where)}, [](Call call) { *arg(call, 1) = call->worker_index; }));
    w.submit(bump(data).pin(0));
    CHECK_OK(w.drain());
    CHECK(where == 2 && all_are(data, 2));
    CHECK_MOVED(w, 2 * BYTES, 2 * BYTES);
}

CASE(bytes_move_while_the_chip_runs_another_task) {
    DeviceWorker w;
    int *done = w.alloc(COUNT), *next = w.alloc(COUNT), seen = 0;
    Gate *gate = w.gate();
    w.submit(fill(done, 4));
    await_ends(w, 1);
    w.submit(gated(CHIP, gate));
    gate->await();
    w.submit(bump(next));
    w.device.copies_in.await(1);
    CHECK_OK(w.run(peek(THREAD, done, &seen)));
    CHECK_EQ(seen, 4);
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_task_does_not_stay_behind_a_long_one) {
    DeviceWorker w(Config(2, 0, 2));
    int *weights = w.alloc(COUNT), *sum = w.alloc(COUNT);
    Gate *gate = w.gate();
    std::fill_n(weights, COUNT, 3);
    w.submit(gated(CHIP, gate, {on_device(in(weights, COUNT))}));
    gate->await();
    w.submit(add(weights, sum));
    CHECK_OK(w.run(bump(sum)));
    CHECK(all_are(sum, 4));
    gate->open();
}

CASE(the_members_of_a_group_each_get_their_part) {
    DeviceWorker w(Config(2, 0, 3));
    int *data = w.alloc(2 * COUNT);
    Count *met = w.alloc<Count>();
    const Task group(CHIP, {on_device(inout(data, COUNT)), on_device(inout(data + COUNT, COUNT))}, [met](Call call) {
        met->meet(met->operator uint32_t() / 2 * 2 + 2);
        for (size_t i = 0; i < COUNT; i++) TestDevice::arg(call)[i] += 1 + call->rank;
    });
    for (int i = 0; i < 4; i++) w.submit(Task(group).group(2).split());
    CHECK_OK(w.drain());
    CHECK(all_are(data, 4) && all_are(data + COUNT, 8));
    CHECK_MOVED(w, 2 * BYTES, 2 * BYTES);
    CHECK_ERROR(w.try_submit(bump(data).group(2)), DIST_INVALID_ARGUMENT, "several members");
}

CASE(launches_keep_data_on_the_device) {
    DeviceWorker w;
    int *data = w.alloc(COUNT), *seen = w.alloc();
    const auto capture = [&](std::initializer_list<Task> tasks) {
        DistGraph *graph;
        CHECK_OK(dist_worker_capture_begin(w));
        for (const Task &task : tasks) w.submit(task);
        CHECK_OK(dist_worker_capture_end(w, &graph));
        return graph;
    };
    // It is captured before the worker has seen a device task.
    DistGraph *on_host = capture({peek(THREAD, data, seen)}), *on_chip = capture({bump(data), bump(data), bump(data)});
    for (int i = 0; i < 10; i++) CHECK_OK(dist_graph_launch(on_chip, nullptr, nullptr, 0, nullptr));
    CHECK_OK(dist_graph_launch(on_host, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.drain());
    CHECK(*seen == 30 && all_are(data, 30));
    CHECK_MOVED(w, BYTES, BYTES);
    dist_graph_destroy(on_host), dist_graph_destroy(on_chip);
}

CASE(a_task_sees_what_its_nested_device_tasks_wrote) {
    DeviceWorker w;
    int *data = w.alloc(COUNT), seen = 0;
    Gate *gate = w.gate();
    w.reside(data, BYTES, DIST_RESIDENCE_RESIDENT);
    // Both are in the graph before the worker has seen a device task.
    w.submit(Task(THREAD, {inout(data, COUNT)}, [=](Call call) {
        const Handle inner{dist_call_worker(call)};
        gate->pass();
        CHECK_OK(inner.run(bump(data)));
        CHECK(all_are(data, 1));
        std::fill_n(data, COUNT, 10);
        inner.submit(bump(data));
    }));
    w.submit(peek(THREAD, data, &seen));
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(seen, 11);
}

CASE(the_hosts_of_a_level_4_worker_have_devices) {
    DeviceWorker w(at_level(4).set(&DistWorkerConfig::num_hosts, 2));
    int *data = w.alloc(COUNT);
    for (uint32_t i = 0; i < 6; i++) w.submit(streamed(bump(data)).on(i / 3));
    CHECK_OK(w.drain());
    CHECK(all_are(data, 6) && w.device.opens == 2);
    const uint64_t before = w.counters().bytes_to_devices;
    w.submit(Task(DIST, {inout(data, COUNT)}, [](Call call) {
        for (int i = 0; i < 20; i++) Handle{dist_call_worker(call)}.submit(bump(arg(call)));
    }));
    CHECK_OK(w.drain());
    CHECK(all_are(data, 26));
    CHECK_EQ(w.counters().bytes_to_devices - before, BYTES);
}

CASE(the_write_check_and_copies_get_along) {
    DeviceWorker w(Config(2, 0, 1).set(&DistWorkerConfig::flags, DIST_CONFIG_CHECK_WRITES));
    int *data = w.alloc(8 * COUNT), seen = 0;
    for (int i = 0; i < 40; i++) w.submit(bump(data + i % 8 * COUNT)), w.submit(peek(CHIP, data + i % 8 * COUNT, &seen));
    CHECK_OK(w.drain());
    CHECK(seen == 5 && all_are(data, 5, 8 * COUNT));
}

CASE(the_trace_shows_each_transfer) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    CHECK_OK(dist_worker_trace_start(w, 0));
    CHECK_OK(w.run(bump(data)));
    CHECK_EQ(w.counters().device_transfers, 2);
    const auto trace = [&](DistTraceFormat format) {
        char path[] = "/tmp/distworker-trace-XXXXXX";
        close(mkstemp(path));
        CHECK_OK(dist_worker_trace_write(w, format, path));
        std::stringstream text;
        text << std::ifstream(path).rdbuf();
        return unlink(path), text.str();
    };
    const std::string chrome = trace(DIST_TRACE_CHROME);
    CHECK_CONTAINS(chrome.c_str(), R"("name":"copy in","args":{"bytes":4096})");
    CHECK_CONTAINS(chrome.c_str(), R"("name":"copy out","args":{"bytes":4096})");
    CHECK_CONTAINS(trace(DIST_TRACE_SUMMARY).c_str(), "chip 0: copies out");
}

CASE(bad_requests_are_refused) {
    int data[COUNT] = {};
    {
        Worker w(Config(2, 0, 1), UNSTARTED);
        auto memory = TestDevice::memory(nullptr);
        memory.runtime = "cpu";
        CHECK_ERROR(dist_worker_set_device_memory(w, &memory), DIST_INVALID_ARGUMENT, "both");
        w.init();
        memory.runtime = nullptr;
        CHECK_ERROR(dist_worker_set_device_memory(w, &memory), DIST_INVALID_ARGUMENT, "before init");
        CHECK_ERROR(w.try_submit(bump(data)), DIST_INVALID_ARGUMENT, "dist_worker_set_device_memory");
    }
    DeviceWorker w;
    CHECK_ERROR(w.try_submit(nop(THREAD, {on_device(in(data))})), DIST_INVALID_ARGUMENT, "chip task");
    CHECK_ERROR(dist_worker_submit_event(w, nop(CHIP, {on_device(in(data))}).get(), nullptr), DIST_INVALID_ARGUMENT, "");
    CHECK_ERROR(w.try_submit(nop(CHIP, {no_copy(on_device(in(data)))})), DIST_INVALID_ARGUMENT, "DIST_ARG_NO_COPY");
    CHECK_ERROR(w.try_submit(nop(CHIP, {on_device(in(data, 2)), out(data + 1)})), DIST_INVALID_ARGUMENT, "on the host");
    CHECK_OK(w.run(nop(CHIP, {on_device(in(data, 2)), in(data + 1), on_device(in(data, 0))})));
}

CASE(loops_and_reductions_find_what_a_device_has_written) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    Task part(THREAD, {inout(data, COUNT)}, [](Call call) { std::for_each_n(arg(call), call->args[0].bytes / sizeof(int), [](int &it) { it++; }); });
    const size_t step = sizeof(int);
    const DistLoop range{sizeof range, 0, COUNT, 0, &step};
    w.submit(fill(data, 5));
    CHECK_OK(dist_worker_submit_loop(w, part.get(), &range, nullptr));
    w.submit(bump(data));
    part.args[0].access = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);
    for (int i = 0; i < 100; i++) w.submit(part);
    w.submit(bump(data));
    CHECK_OK(w.drain());
    CHECK(all_are(data, 108));
}

CASE(an_output_never_shows_the_bytes_of_another_buffer) {
    DeviceWorker w;
    const auto write_first = [](int *data) {
        return Task(CHIP, {on_device(out(data, COUNT))}, [](Call call) { *TestDevice::arg(call) = 1; });
    };
    int *secret = w.alloc(COUNT), heap[COUNT] = {};
    w.submit(fill(secret, 7));
    await_ends(w, 1);
    CHECK_OK(dist_worker_free(w, secret));
    for (int *data : {w.alloc(COUNT), heap}) {
        CHECK_OK(w.run(write_first(data)));
        CHECK(data[0] == 1 && all_are(data + 1, 0, COUNT - 1));
    }
    // What the device holds is kept.
    w.submit(fill(heap, 3));
    CHECK_OK(w.run(write_first(heap)));
    CHECK(heap[0] == 1 && all_are(heap + 1, 3, COUNT - 1));
    CHECK_EQ(w.counters().bytes_to_devices, 0);
}

CASE(a_dump_says_what_a_device_task_waits_for) {
    DeviceWorker w(Config(2, 0, 1), BYTES);
    w.device.holds_copy_in = true;
    w.submit(bump(w.alloc(COUNT))), w.submit(bump(w.alloc(COUNT)));
    w.device.copy_in_gate.await();
    std::string text;
    CHECK_OK(dist_worker_dump(w, [](void *to, const char *text, size_t) { *static_cast<std::string *>(to) = text; }, &text));
    CHECK_CONTAINS(text.c_str(), "waits for its arguments to arrive on chip 0");
    CHECK_CONTAINS(text.c_str(), "waits for room on chip 0");
    w.device.copy_in_gate.open();
    CHECK_OK(w.drain());
}
