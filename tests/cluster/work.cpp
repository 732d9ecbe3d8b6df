// Where tasks run, orchestrations, and being a good guest on many hosts.
#include <fstream>
#include <sstream>

#include "common.hpp"

using namespace test;

HOSTS_CASE(tasks_that_name_no_host_use_them_all) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 1, 1, 1, 5));
    for (DistWorkerType type : {THREAD, SUB, CHIP}) {
        Count *met = shared<Count>();
        for (int i = 0; i < 4; i++) worker.submit(Task(type, {}, [met](Call) { met->meet(4); }));
        CHECK_OK(worker.drain());
    }
    for (uint32_t host = 0; host < 4; host++) CHECK_EQ(info(worker, host).tasks, 3);
}

HOSTS_CASE(a_backlog_behind_a_long_task_goes_to_an_idle_host) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker worker(pod(2, 1, 1));
    for (DistWorkerType type : {THREAD, SUB}) {
        Gate *gate = shared<Gate>();
        Count *runs = shared<Count>();
        // Short tasks make the hosts take many at a time.
        for (int i = 0; i < 2000; i++) worker.submit(nop(type));
        worker.submit(gated(type, gate));
        for (int i = 0; i < 500; i++) worker.submit(Task(type, {}, [runs](Call) { runs->add(); }));
        runs->await(500);
        gate->open();
        CHECK_OK(worker.drain());
        CHECK_EQ(*runs, 500);
    }
}

HOSTS_CASE(a_group_runs_within_one_host) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker worker(pod(2, 1, 0, 2));
    uint32_t hosts[6][2];
    for (auto &pair : hosts) {
        Count *met = shared<Count>();
        worker.submit(Task(CHIP, {out(pair, 2)}, [met](Call call) { met->meet(2), arg<uint32_t>(call)[call->rank] = call->host; }).group(2));
    }
    CHECK_OK(worker.drain());
    for (auto &pair : hosts) CHECK(pair[0] == pair[1] && pair[0] < 2);
}

/// Adds its host to each of 4 numbers, and hands them down until it is on a single host.
static int32_t descend(Call call) {
    const Handle worker{dist_call_worker(call)};
    uint32_t hosts = 0, *numbers = arg<uint32_t>(call);
    const size_t count = call->args[0].bytes / sizeof *numbers;
    CHECK_OK(dist_worker_num_hosts(worker, &hosts));
    if (hosts == 1) {
        uint32_t *scratch = worker.alloc<uint32_t>();
        worker.submit(Task(CHIP, {out(scratch)}, [](Call call) { *arg<uint32_t>(call) = 10 * call->host; }));
        worker.submit(Task(THREAD, {inout(numbers), in(scratch)}, [](Call call) { *arg(call) += *arg(call, 1); }));
        return dist_worker_free(worker, scratch);
    }
    for (uint32_t half : {0, 1}) worker.submit(Task(DIST, 1, {inout(numbers + half * count / 2, count / 2)}).on(half * hosts / 2));
    return 0;
}

HOSTS_CASE(an_orchestration_submits_to_the_worker_below) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 1, 0, 1, 5), UNSTARTED);
    CHECK_EQ(worker.add("descend", descend), 1);
    worker.init();
    uint32_t numbers[4] = {1, 2, 3, 4};
    for (int round = 0; round < 20; round++)
        for (uint32_t half : {0, 1}) worker.submit(Task(DIST, 1, {inout(numbers + 2 * half, 2)}).on(2 * half));
    CHECK_OK(worker.drain());
    for (uint32_t host = 0; host < 4; host++) CHECK_EQ(numbers[host], 1 + host + 200 * host);

    worker.submit(Task(DIST, {}, [](Call call) { Handle{dist_call_worker(call)}.submit(failing(CHIP).on(1)); }).on(2));
    CHECK_ERROR(worker.drain(), DIST_TASK_FAILED, "boom");
    CHECK_CONTAINS(dist_last_error(), "host 3");
}

HOSTS_CASE(an_orchestration_sees_what_it_has_waited_for) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 1, 0, 0, 5));
    int value = 0;
    const auto twice = [](Call call) {
        const Handle below{dist_call_worker(call)};
        for (int round = 0; round < 2; round++) {
            ++*arg(call);
            CHECK_OK(below.run(Task(THREAD, {inout(arg(call))}, [](Call call) { *arg(call) *= 2; }).on(1)));
        }
        ++*arg(call);
    };
    int expected = 0;
    for (uint32_t host : {0, 2, 2, 0}) {
        worker.submit(Task(DIST, {inout(&value)}, twice).on(host));
        worker.submit(Task(THREAD, {inout(&value)}, [](Call call) { *arg(call) += 5; }).on(3));
        expected = ((expected + 1) * 2 + 1) * 2 + 1 + 5;
    }
    CHECK_OK(worker.drain());
    CHECK_EQ(value, expected);
}

HOSTS_CASE(one_trace_shows_all_hosts) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker worker(pod(3, 1, 1, 0, 5));
    CHECK_OK(dist_worker_trace_start(worker, 0));
    int value = 0;
    for (uint32_t i = 0; i < 12; i++) worker.submit(Task(i < 6 ? SUB : THREAD, {inout(&value)}, [](Call) { sleep_ms(2); }).on(i % 3));
    CHECK_OK(worker.drain());
    const auto written = [&](DistTraceFormat format) {
        const std::string path = std::string(name) + ".trace";
        CHECK_OK(dist_worker_trace_write(worker, format, path.c_str()));
        std::stringstream text;
        text << std::ifstream(path).rdbuf();
        unlink(path.c_str());
        return text.str();
    };
    const std::string chrome = written(DIST_TRACE_CHROME), summary = written(DIST_TRACE_SUMMARY);
    for (const char *host : {"host 0", "host 1", "host 2"}) CHECK_CONTAINS(chrome.c_str(), host);
    CHECK_CONTAINS(summary.c_str(), "tasks          12 (0 failed");
    CHECK_CONTAINS(summary.c_str(), "dependencies   11\n");
    CHECK_CONTAINS(summary.c_str(), "host 2: sub worker 0                 2 ");
}

HOSTS_CASE(idle_hosts_sleep) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker worker(pod(3, 2, 1));
    clockid_t clocks[3];
    double before[3];
    for (uint32_t host = 0; host < 3; host++) {
        CHECK_OK(worker.run(nop(SUB).on(host)));
        CHECK_EQ(clock_getcpuclockid(info(worker, host).pid, &clocks[host]), 0);
    }
    sleep_ms(200);
    for (uint32_t host = 0; host < 3; host++) before[host] = now_ms(clocks[host]);
    sleep_ms(500);
    // Far above what is measured, and far below a loop that spins.
    for (uint32_t host = 0; host < 3; host++) CHECK(now_ms(clocks[host]) - before[host] < (are_ranks ? 50 : 5));
}

CASE(a_host_without_chips_leaves_chip_tasks_to_the_others) {
    if (!on_ranks(4)) return;
    for (int level : {4, 5}) {
        Worker worker(pod(4, 1, 0, rank() % 2, level).set(&Config::flags, 0), UNSTARTED);
        if (has_served(worker)) continue;
        CHECK_ERROR(worker.try_submit(nop(CHIP).on(2)), DIST_INVALID_ARGUMENT, "on host 2");
        int sums[8] = {};
        for (int i = 0; i < 800; i++) {
            const Task task(i % 3 ? CHIP : THREAD, {inout(&sums[i % 8])}, [](Call call) { ++*arg(call); });
            worker.submit(i % 3 ? task : Task(task).on(0));
        }
        CHECK_OK(worker.drain());
        for (int sum : sums) CHECK_EQ(sum, 100);
    }
}
