// Promise 8 on several hosts: a ready task does not wait beside an idle worker, however it looks from above.
#include <random>

#include "common.hpp"

using namespace test;

namespace {

/// Runs `body` on a worker of level 4 with two hosts, and on one of level 5 with two pods of one.
template <class Body> void at_both_levels(uint32_t workers, Body body) {
    for (int level : {4, 5}) {
        Worker worker(pod(2, workers, workers, 0, level).set(&Config::pod_size, level == 5).set(&Config::flags, 0), UNSTARTED);
        if (!has_served(worker)) body(Handle(worker));
    }
}

/// Keeps the `workers` of `type` busy on the host that is not `stuck` while copies of `task` are placed,
/// and then frees them. All the copies must end.
void check_move_away(Handle worker, uint32_t stuck, DistWorkerType type, uint32_t workers, const Task &task) {
    Gate *other = shared<Gate>();
    for (uint32_t i = 0; i < workers; i++) worker.submit(gated(type, other).on(1 - stuck));
    other->await(workers);
    std::vector<DistTaskId> tasks;
    for (int i = 0; i < 12; i++) tasks.push_back(worker.submit(task));
    settle();
    other->open();
    for (DistTaskId id : tasks) CHECK_OK(worker.wait(id));
    for (int i = 0; i < 3; i++) CHECK_OK(worker.run(task));
}

}  // namespace

HOSTS_CASE(tasks_leave_a_host_whose_workers_run_nested_tasks) {
    if (!on_hosts(are_ranks, 2)) return;
    at_both_levels(1, [](Handle worker) {
        int heap = 0;
        for (uint32_t host : {0, 1})
            for (DistWorkerType type : {SUB, THREAD}) {
                Gate *gate = shared<Gate>();
                worker.submit(Task(DIST, {}, [=](Call call) { Handle{dist_call_worker(call)}.submit(gated(type, gate)); }).on(host));
                gate->await();
                check_move_away(worker, host, type, 1, nop(type));
                check_move_away(worker, host, type, 1, nop(type, {in(&heap)}));
                gate->open();
                CHECK_OK(worker.drain());
            }
    });
}

HOSTS_CASE(orchestrations_and_thread_tasks_avoid_each_others_threads) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker worker(pod(2));
    for (uint32_t host : {0, 1})
        for (DistWorkerType type : {DIST, THREAD}) {
            Gate *gate = shared<Gate>();
            worker.submit(gated(type, gate).on(host));
            gate->await();
            check_move_away(worker, host, type, 1, nop(type == DIST ? THREAD : DIST));
            gate->open();
            CHECK_OK(worker.drain());
        }
}

HOSTS_CASE(a_group_leaves_a_host_that_has_too_few_idle_workers) {
    if (!on_hosts(are_ranks, 2)) return;
    at_both_levels(2, [](Handle worker) {
        for (uint32_t host : {0, 1})
            for (DistWorkerType type : {SUB, THREAD}) {
                Gate *gate = shared<Gate>();
                Count *runs = shared<Count>();
                worker.submit(gated(type, gate).on(host));
                gate->await();
                check_move_away(worker, host, type, 2, Task(type, {}, [=](Call) { runs->add(); }).group(2));
                gate->open();
                CHECK_OK(worker.drain());
                CHECK_EQ(*runs, 2 * 15);
            }
    });
}

HOSTS_CASE(single_tasks_pass_groups_that_no_host_can_start) {
    if (!on_hosts(are_ranks, 2)) return;
    at_both_levels(2, [](Handle worker) {
        for (DistWorkerType type : {SUB, THREAD}) {
            Gate *gate = shared<Gate>();
            for (uint32_t host : {0, 1}) worker.submit(gated(type, gate).on(host));
            gate->await(2);
            for (int i = 0; i < 2000; i++) worker.submit(nop(type).group(2));
            Count *met = shared<Count>();
            for (int i = 0; i < 2; i++) worker.submit(Task(type, {}, [=](Call) { met->meet(2); }));
            met->await(2);
            gate->open();
            CHECK_OK(worker.drain());
        }
    });
}

HOSTS_CASE(a_thread_that_an_orchestration_has_left_takes_further_ones) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker worker(pod(2, 1, 1));
    Gate *gate = shared<Gate>();
    Count *started = shared<Count>();
    std::vector<char> heap(1 << 20);
    for (int i = 0; i < 24; i++)
        worker.submit(Task(DIST, {in(heap.data(), heap.size())}, [=](Call call) {
            Handle{dist_call_worker(call)}.submit(gated(SUB, gate));
            started->add();
        }));
    started->await(24);
    gate->open();
    CHECK_OK(worker.drain());
}

CASE(copies_for_busy_sub_workers_hold_up_no_thread_task) {
    on_hosts(false, 2);
    Worker worker(pod(2, 1, 1));
    Gate *gate = shared<Gate>();
    std::vector<char> heap(1 << 20);
    for (int i = 0; i < 40; i++) worker.submit(gated(SUB, gate, {in(heap.data(), heap.size())}));
    gate->await(2);
    CHECK_OK(worker.run(nop(THREAD, {in(heap.data(), heap.size())})));
    gate->open();
    CHECK_OK(worker.drain());
}

HOSTS_CASE(tasks_that_move_between_hosts_run_once_and_in_order) {
    if (!on_hosts(are_ranks, 3)) return;
    for (int level : {4, 5}) {
        constexpr uint32_t TASKS = 400, CHAINS = 12;
        Worker worker(pod(3, 2, 2, 0, level).set(&Config::flags, 0), UNSTARTED);
        if (has_served(worker)) continue;
        std::mt19937 random(level);
        uint32_t heap[CHAINS] = {}, *arena = worker.alloc<uint32_t>(CHAINS), expected[CHAINS] = {};
        const auto chain = [&](uint32_t index) { return index % 2 ? heap + index : arena + index; };
        Count *runs = shared<Count>();
        uint32_t members = 0;
        for (uint32_t i = 0; i < TASKS; i++) {
            const uint32_t index = random() % CHAINS, size = 1 + (random() % 4 == 0);
            const DistWorkerType type = random() % 2 ? SUB : THREAD;
            // A long task that placement does not see.
            if (i % 40 == 0)
                worker.submit(Task(DIST, {}, [=](Call call) {
                    Handle{dist_call_worker(call)}.submit(Task(type, {}, [](Call) { sleep_ms(40); }).group(size));
                }).on(random() % 3));
            worker.submit(Task(type, {inout(chain(index))}, [=](Call call) {
                if (call->rank == 0) *arg<uint32_t>(call) = *arg<uint32_t>(call) * 31 + i;
                runs->add();
                sleep_ms(i % 16 ? 0 : 10);
            }).group(size));
            expected[index] = expected[index] * 31 + i;
            members += size;
        }
        CHECK_OK(worker.drain());
        CHECK_EQ(*runs, members);
        for (uint32_t index = 0; index < CHAINS; index++) CHECK_EQ(*chain(index), expected[index]);
    }
}
