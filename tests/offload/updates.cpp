// Device tasks that commute, reduce or are loops.
#include "common.hpp"

namespace {

constexpr uint32_t SUM = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);

Task with_access(Task task, uint32_t access) { return task.args[0].access = access, task; }

Config at_level(int32_t level, size_t chips) {
    return Config(2, 0, chips).set(&DistWorkerConfig::level, level).set(&DistWorkerConfig::num_hosts, level == 4 ? 2 : 0);
}

}  // namespace

CASE(a_set_on_one_chip_moves_its_bytes_once_each_way) {
    for (int32_t level : {3, 2})
        for (uint32_t access : {uint32_t(DIST_COMMUTE), SUM}) {
            DeviceWorker w(at_level(level, 1));
            int *data = w.alloc(COUNT);
            const DistTaskId event = w.event();
            w.submit(with_access(bump(data), access).after(event));
            for (int i = 0; i < 30; i++) w.submit(with_access(bump(data), access));
            // They do not wait for the first.
            if (access == DIST_COMMUTE) await_ends(w, 30);
            w.complete(event);
            w.submit(bump(data));
            CHECK_OK(w.drain());
            CHECK(all_are(data, 32));
            CHECK_MOVED(w, BYTES, BYTES);
        }
}

CASE(chips_reduce_at_once) {
    DeviceWorker w(Config(2, 0, 2));
    int data[COUNT] = {};
    Count *met = shared<Count>();
    w.submit(fill(data, 5));
    for (uint32_t chip = 0; chip < 2; chip++)
        w.submit(with_access(Task(CHIP, {on_device(inout(data, COUNT))}, [=](Call call) {
            met->meet(2);
            for (size_t i = 0; i < COUNT; i++) TestDevice::arg(call)[i] += 10;
        }), SUM).pin(chip));
    for (int i = 0; i < 30; i++) w.submit(with_access(bump(data), SUM));
    CHECK_OK(w.drain());
    CHECK(all_are(data, 55));
    EVENTUALLY(w.drain() == DIST_OK && w.counters().device_bytes_in_use == 0);
}

TYPED_CASE(a_member_from_before_the_first_device_task_sees_the_bytes) {
    DeviceWorker w(Config(2, 1, 1));
    int *data = w.alloc(COUNT);
    const DistTaskId event = w.event();
    w.submit(with_access(Task(type, {inout(data, COUNT)}, [](Call call) { ++*arg(call); }), DIST_COMMUTE).after(event));
    w.submit(with_access(bump(data), DIST_COMMUTE));
    await_ends(w, 1);
    w.complete(event);
    CHECK_OK(w.drain());
    CHECK(data[0] == 2 && all_are(data + 1, 1, COUNT - 1));
}

CASE(each_chunk_of_a_loop_gets_its_slice) {
    for (int32_t level : {3, 2, 4}) {
        DeviceWorker w(at_level(level, level == 2 ? 1 : 2));
        int data[COUNT] = {}, sum = 0;
        const size_t steps[] = {sizeof(int), 0};
        const DistLoop range{sizeof range, 0, COUNT, 0, steps};
        const Task raise(CHIP, {on_device(inout(data, COUNT))}, [](Call call) {
            for (int64_t i = call->begin; i < call->end; i++) TestDevice::arg(call)[i - call->begin] += i;
        });
        Task total(CHIP, {on_device(in(data, COUNT)), on_device(inout(&sum))}, [](Call call) {
            for (int64_t i = 0; i < call->end - call->begin; i++) *TestDevice::arg(call, 1) += TestDevice::arg(call)[i];
        });
        total.args[1].access = SUM;
        for (const Task &task : {raise, raise, total}) CHECK_OK(dist_worker_submit_loop(w, task.get(), &range, nullptr));
        CHECK_OK(w.drain());
        for (size_t i = 0; i < COUNT; i++) CHECK_EQ(data[i], 2 * i);
        CHECK_EQ(sum, COUNT * (COUNT - 1));
        if (level == 2) CHECK_MOVED(w, BYTES + 4, BYTES + 4);
    }
}

CASE(a_loop_with_retries_does_not_lose_its_inputs) {
    DeviceWorker w;
    int *input = w.alloc(COUNT), *output = w.alloc(COUNT);
    Count *runs = shared<Count>();
    const size_t steps[] = {sizeof(int), sizeof(int)};
    const DistLoop range{sizeof range, 0, COUNT, 0, steps};
    w.submit(fill(input, 6));
    Task copy(CHIP, {on_device(in(input, COUNT)), on_device(out(output, COUNT))}, [runs](Call call) {
        if (runs->add() == 3) raise(SIGKILL);
        std::copy_n(TestDevice::arg(call), call->end - call->begin, TestDevice::arg(call, 1));
    });
    CHECK_OK(dist_worker_submit_loop(w, copy.retries(1).get(), &range, nullptr));
    CHECK_OK(w.drain());
    CHECK(all_are(input, 6) && all_are(output, 6));
}
