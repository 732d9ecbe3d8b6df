// Chips that die or are stopped with data on their devices, and hooks that fail.
#include "common.hpp"

namespace {

Task crash(std::initializer_list<DistArg> args = {}) {
    return Task(CHIP, args, [](Call) { raise(SIGKILL); });
}

}  // namespace

TYPED_CASE(a_reader_of_lost_bytes_is_told_the_chip_and_the_writer) {
    DeviceWorker w(Config(2, 1, 1));
    int *data = w.alloc(COUNT), seen = -1;
    const DistTaskId writer = w.submit(fill(data, 1));
    await_ends(w, 1);
    w.kill_chip();
    const DistTaskId on_chip = w.submit(nop(CHIP, {on_device(in(data))})), on_host = w.submit(peek(type, data, &seen));
    for (DistTaskId id : {on_host, on_chip, writer}) {
        CHECK_ERROR(w.wait(id), DIST_WORKER_DIED, "chip 0 (device 0) had the only copy");
        CHECK_CONTAINS(dist_last_error(), ("task " + std::to_string(writer) + " 'closure' wrote").c_str());
    }
    CHECK_EQ(seen, -1);
    // Once that has been reported, the bytes are the caller's again.
    std::fill_n(data, COUNT, 8);
    CHECK_OK(w.run(bump(data)));
    CHECK(all_are(data, 9));
}

CASE(a_wait_never_passes_over_lost_bytes) {
    DeviceWorker w;
    int data[COUNT] = {}, other = 0;
    uint64_t tasks = 0;
    const auto lose = [&](DistJob *job) {
        w.submit(bump(data).job(job));
        const DistTaskId follower = w.submit(nop(CHIP, {on_device(in(data)), out(&other)}).job(job));
        await_ends(w, tasks += 2);
        w.kill_chip();
        return follower;
    };
    CHECK_ERROR(w.wait(lose(nullptr)), DIST_WORKER_DIED, "are lost");
    CHECK_OK(w.drain());
    lose(nullptr);
    CHECK_ERROR(w.drain(), DIST_WORKER_DIED, "are lost");
    CHECK_OK(w.drain());
    Job job(w), bystander(w);
    const DistTaskId follower = lose(job);
    int own[COUNT] = {};
    w.submit(bump(own).job(bystander));
    CHECK_OK(bystander.wait());
    CHECK_OK(w.drain());
    CHECK_ERROR(w.wait(follower), DIST_WORKER_DIED, "are lost");
    CHECK_ERROR(job.wait(), DIST_WORKER_DIED, "are lost");
    CHECK_OK(job.wait());
}

CASE(resident_bytes_stay_lost_until_they_are_overwritten_or_called_home) {
    DeviceWorker w;
    int *data = w.alloc(2 * COUNT), *sum = w.alloc(COUNT);
    w.reside(data, 2 * BYTES, DIST_RESIDENCE_RESIDENT);
    CHECK_OK(w.run(fill(data, 1, 2 * COUNT)));
    w.kill_chip();
    CHECK_OK(w.drain());
    for (int i = 0; i < 2; i++) CHECK_ERROR(w.run(nop(CHIP, {on_device(in(data))})), DIST_WORKER_DIED, "are lost");
    CHECK_OK(w.run(fill(data, 2)));
    CHECK_OK(w.run(add(data, sum)));
    CHECK(all_are(sum, 2));
    CHECK_ERROR(dist_worker_set_residence(w, data, 2 * BYTES, DIST_RESIDENCE_HOME), DIST_WORKER_DIED, "are lost");
    CHECK(all_are(data, 2));
}

CASE(bytes_with_another_copy_are_sent_again) {
    DeviceWorker w;
    int *weights = w.alloc(COUNT), *sum = w.alloc(COUNT);
    w.reside(weights, BYTES, DIST_RESIDENCE_CONSTANT);
    CHECK_OK(w.run(fill(weights, 3)));
    Gate *gate = w.gate();
    const DistTaskId victim = w.submit(gated(CHIP, gate));
    gate->await();
    // These wait in the ring of the chip that dies.
    w.submit(add(weights, sum));
    const DistTaskId last = w.submit(add(weights, sum));
    w.device.copies_in.await(1);
    w.kill_chip();
    CHECK_OK(w.wait(last));
    CHECK(all_are(sum, 6));
    CHECK_STATUS(w.wait(victim), DIST_WORKER_DIED);
}

CASE(a_task_with_retries_does_not_lose_its_inputs) {
    DeviceWorker w;
    int *input = w.alloc(COUNT), *output = w.alloc(COUNT);
    Count *runs = shared<Count>();
    w.submit(fill(input, 6));
    w.submit(Task(CHIP, {on_device(in(input, COUNT)), on_device(out(output, COUNT))}, [runs](Call call) {
                 if (runs->add() < 2) raise(SIGKILL);
                 std::copy_n(TestDevice::arg(call), COUNT, TestDevice::arg(call, 1));
             }).retries(2));
    w.submit(bump(output));
    CHECK_OK(w.drain());
    CHECK(all_are(input, 6) && all_are(output, 7));
}

CASE(a_failed_task_leaves_the_hosts_bytes_alone) {
    DeviceWorker w;
    int data[COUNT] = {};
    const DistTaskId failed = w.submit(Task(CHIP, {on_device(inout(data, COUNT))}, [](Call call) { return *TestDevice::arg(call) = 9; }));
    CHECK_STATUS(w.run(bump(data)), DIST_CANCELLED);
    CHECK_STATUS(w.wait(failed), DIST_TASK_FAILED);
    CHECK_STATUS(w.run(crash({on_device(out(data, COUNT))})), DIST_WORKER_DIED);
    CHECK_OK(w.run(bump(data)));
    CHECK(all_are(data, 1));
}

CASE(a_cancel_or_a_timeout_loses_no_other_result) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    w.reside(data, BYTES, DIST_RESIDENCE_RESIDENT);
    Gate *gate = w.gate();
    w.submit(bump(data));
    await_ends(w, 1);
    const DistTaskId cancelled = w.submit(gated(CHIP, gate));
    gate->await();
    w.submit(bump(data));
    CHECK_OK(dist_worker_cancel(w, cancelled));
    CHECK_STATUS(w.wait(cancelled), DIST_CANCELLED);
    await_ends(w, 3);
    CHECK_STATUS(w.run(gated(CHIP, gate).timeout(20)), DIST_TIMEOUT);
    w.reside(data, BYTES, DIST_RESIDENCE_HOME);
    CHECK(all_are(data, 2) && w.counters().respawned == 2);
}

CASE(a_chip_that_is_recycled_loses_nothing) {
    for (uint64_t tasks : {1, 7}) {
        DeviceWorker w(Config(2, 0, 1).set(&DistWorkerConfig::max_tasks_per_child, tasks));
        int *data = w.alloc(COUNT);
        for (int i = 0; i < 20; i++) w.submit(bump(data));
        CHECK_OK(w.drain());
        CHECK(all_are(data, 20) && w.counters().respawned >= 2);
    }
}

CASE(a_cancelled_tasks_memory_is_not_read_after_its_wait) {
    DeviceWorker w;
    int *data = shared<int>(COUNT);
    w.device.holds_copy_in = true;
    const DistTaskId id = w.submit(bump(data));
    w.device.copy_in_gate.await();
    CHECK_OK(dist_worker_cancel(w, id));
    CHECK_STATUS(dist_worker_wait(w, id, 40), DIST_NOT_READY);
    w.device.copy_in_gate.open();
    CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    CHECK_EQ(w.counters().device_bytes_in_use, 0);
}

CASE(a_hook_that_fails_fails_the_task_that_needs_it) {
    for (int32_t level : {3, 2}) {
        DeviceWorker w(Config(2, 0, 1).set(&DistWorkerConfig::level, level));
        int data[COUNT] = {};
        w.device.fails_to_open = true;
        CHECK_ERROR(w.run(bump(data)), DIST_TASK_FAILED, "no such device");
        w.device.fails_to_open = false, w.device.fails_copy_in = true;
        CHECK_ERROR(w.run(bump(data)), DIST_TASK_FAILED, "the bus is down");
        w.device.fails_copy_in = false, w.device.fails_copy_out = true;
        CHECK_ERROR(w.run(bump(data)), DIST_WORKER_DIED, "could not copy it out: the bus is down");
        w.device.fails_copy_out = false;
        CHECK_OK(w.run(bump(data)));
        CHECK(all_are(data, 1));
    }
}

CASE(a_hook_that_crashes_or_hangs_does_not_hang_the_task) {
    DeviceWorker w(Config(2, 0, 1).set(&DistWorkerConfig::init_timeout_ms, 700).set(&DistWorkerConfig::grace_ms, 20));
    int data[COUNT] = {};
    w.device.dies_in_copy_in = true;
    CHECK_ERROR(w.run(bump(data)), DIST_WORKER_DIED, "chip 0");
    w.device.dies_in_copy_in = false, w.device.holds_copy_in = true;
    const DistTaskId id = w.submit(bump(data));
    w.device.copy_in_gate.await();
    w.device.holds_copy_in = false;
    CHECK_OK(w.wait(id));
    CHECK(all_are(data, 1));
}

CASE(a_task_that_follows_the_writer_of_lost_bytes_by_its_id_does_not_run) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    const DistTaskId writer = w.submit(fill(data, 5));
    await_ends(w, 1);
    w.kill_chip();
    CHECK_ERROR(w.run(Task(THREAD, {}, [](Call) { FAIL("it has run"); }).after(writer)), DIST_WORKER_DIED, "are lost");
    CHECK_OK(w.run(nop(THREAD).after(writer)));
}

CASE(each_wait_inside_a_task_is_told_of_its_own_loss) {
    DeviceWorker w;
    int *first = w.alloc(COUNT), *second = w.alloc(COUNT);
    w.submit(Task(THREAD, {}, [=](Call call) {
        const Handle inner{dist_call_worker(call)};
        const DistTaskId writers[] = {inner.submit(fill(first, 5)), inner.submit(fill(second, 6))};
        await_ends(inner, 2);
        CHECK_EQ(kill(inner.pid(CHIP), SIGKILL), 0);
        EVENTUALLY(inner.counters().respawned != 0);
        for (DistTaskId writer : writers) CHECK_ERROR(inner.wait(writer), DIST_WORKER_DIED, "are lost");
    }));
    await_ends(w, 3);
}

CASE(an_output_is_lost_even_if_the_task_that_kills_the_chip_was_overwriting_it) {
    DeviceWorker w;
    int *data = w.alloc(COUNT);
    Gate *gate = w.gate();
    const DistTaskId writer = w.submit(fill(data, 5));
    w.submit(Task(CHIP, {on_device(inout(data, COUNT))}, [gate](Call) { gate->pass(), raise(SIGKILL); }));
    // If the death were seen before its answer, the writer itself would be what is lost.
    await_ends(w, 1);
    gate->open();
    await_ends(w, 2);
    CHECK_ERROR(w.wait(writer), DIST_WORKER_DIED, "are lost");
}

CASE(a_callback_sees_the_output_of_its_task_in_a_chain_on_a_freed_buffer) {
    DeviceWorker w;
    static int *data = w.alloc(COUNT);
    static std::vector<int> seen;
    Gate *gate = w.gate();
    w.submit(gated(CHIP, gate));
    for (int i = 0; i < 5; i++)
        w.submit(bump(data).on_complete([](void *, DistTaskId, DistStatus, const char *) { seen.push_back(*data); }, nullptr));
    CHECK_OK(dist_worker_free(w, data));
    gate->open();
    CHECK_OK(w.drain());
    CHECK((seen == std::vector{1, 2, 3, 4, 5}));
}

CASE(a_copy_is_evicted_while_another_chip_overwrites_its_bytes) {
    for (int fails : {0, 1}) {
        DeviceWorker w(Config(2, 0, 2), BYTES);
        int *data = w.alloc(COUNT), *other = w.alloc(COUNT);
        Gate *gate = w.gate();
        w.submit(fill(data, 5).pin(0));
        const DistTaskId writer = w.submit(Task(CHIP, {on_device(out(data, COUNT))}, [=](Call call) {
            return std::fill_n(TestDevice::arg(call), COUNT, 6), gate->pass(), fails;
        }).pin(1));
        gate->await();
        CHECK_OK(w.run(bump(other).pin(0)));
        gate->open();
        CHECK_STATUS(w.wait(writer), fails ? DIST_TASK_FAILED : DIST_OK);
        CHECK(all_are(data, fails ? 5 : 6) && all_are(other, 1));
    }
}

CASE(stopping_a_task_loses_no_result_that_it_was_to_overwrite) {
    for (bool is_timed : {false, true})
        for (bool is_later : {false, true}) {
            DeviceWorker w(Config(2, 0, 1).set(&DistWorkerConfig::grace_ms, is_later ? 300 : PATIENCE_MS));
            int *data = w.alloc(COUNT);
            Gate *gate = shared<Gate>();
            const DistTaskId first = w.submit(fill(data, 5));
            const DistTaskId stopped = w.submit(Task(CHIP, {on_device(inout(data, COUNT))}, [=](Call call) {
                if (is_later) TestDevice::here().launch(call, [=](const std::atomic<bool> &) { return gate->pass(), DIST_TOKEN_DONE; });
                else gate->pass();
            }).timeout(is_timed ? 50 : 0));
            if (!is_timed) gate->await(), CHECK_OK(dist_worker_cancel(w, stopped));
            CHECK_STATUS(w.wait(stopped), is_timed ? DIST_TIMEOUT : DIST_CANCELLED);
            CHECK_OK(w.wait(first));
            CHECK(all_are(data, 5));
        }
}
