// What goes wrong on another host comes back, and nothing hangs or is left behind.
#include "common.hpp"

using namespace test;

namespace {

std::string host(uint32_t index) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    return "host " + std::to_string(index) + " (" + name + ")";
}

void check_usable(Handle worker, uint32_t hosts, DistWorkerType type) {
    int sum = 0;
    for (uint32_t i = 0; i < hosts; i++) worker.submit(Task(type, {inout(&sum)}, [](Call call) { ++*arg(call); }).on(i));
    CHECK_OK(worker.drain());
    CHECK_EQ(sum, hosts);
}

}  // namespace

HOSTS_CASE(a_failure_names_its_host) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 1, 1, 1, 5));
    for (DistWorkerType type : {THREAD, SUB, CHIP, DIST})
        for (uint32_t where : {0, 2, 3}) {
            int value = 0;
            // An orchestration runs with the first host of the pod.
            const uint32_t named = type == DIST ? where / 2 * 2 : where;
            worker.submit(failing(type, {out(&value)}).on(where));
            CHECK_STATUS(worker.run(nop(THREAD, {in(&value)}).on(1)), DIST_CANCELLED);
            CHECK_ERROR(worker.drain(), DIST_TASK_FAILED, "boom");
            CHECK_CONTAINS(dist_last_error(), host(named).c_str());
            CHECK_CONTAINS(dist_last_error(), "'closure'");
        }
    check_usable(worker, 4, CHIP);
}

HOSTS_CASE(a_chip_that_crashes_or_overruns_is_replaced) {
    if (!on_hosts(are_ranks, 3)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(3, 1, 0, 1));
    CHECK_ERROR(worker.run(Task(CHIP, {}, [](Call) { raise(SIGSEGV); }).on(2)), DIST_WORKER_DIED, host(2).c_str());
    CHECK_CONTAINS(dist_last_error(), "SIGSEGV");
    CHECK_ERROR(worker.run(gated(CHIP, gate).timeout(20).on(1)), DIST_TIMEOUT, host(1).c_str());
    CHECK_STATUS(worker.drain(), DIST_WORKER_DIED);
    check_usable(worker, 3, CHIP);
    CHECK_EQ(info(worker, 2).respawned, 1);

    Count *runs = shared<Count>();
    CHECK_OK(worker.run(Task(CHIP, {}, [runs](Call) { if (runs->add() < 2) _exit(3); }).retries(2).on(1)));
    CHECK_EQ(*runs, 3);
}

HOSTS_CASE(a_cancel_reaches_another_host) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker worker(pod(2, 1, 1));
    for (DistWorkerType type : {THREAD, SUB, DIST}) {
        Gate *gate = shared<Gate>();
        Count *runs = shared<Count>();
        int value = 0;
        const DistTaskId first = worker.submit(until_stopped(type, gate, {out(&value)}).on(1));
        gate->await();
        const DistTaskId second = worker.submit(Task(type, {in(&value)}, [runs](Call) { runs->add(); }).on(1));
        CHECK_OK(dist_worker_cancel(worker, second));
        CHECK_STATUS(worker.wait(second), DIST_CANCELLED);
        CHECK_OK(dist_worker_cancel(worker, first));
        CHECK_STATUS(worker.drain(), DIST_CANCELLED);
        CHECK_EQ(*runs, 0);
    }
    check_usable(worker, 2, SUB);
}

HOSTS_CASE(destroy_ends_the_tasks_of_all_hosts) {
    if (!on_hosts(are_ranks, 3)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(3, 1, 1).set(&Config::grace_ms, 50));
    for (uint32_t i = 0; i < 3; i++) worker.submit(until_stopped(THREAD, gate).on(i)), worker.submit(gated(SUB, gate).on(i));
    gate->await(6);
    worker.destroy();
}

CASE(a_host_of_this_machine_that_dies_is_replaced) {
    on_hosts(false, 4);
    for (int level : {4, 5}) {
        Gate *gate = shared<Gate>();
        Worker worker(pod(4, 1, 1, 0, level));
        const DistTaskId running = worker.submit(gated(SUB, gate).on(2));
        gate->await();
        CHECK_EQ(kill(info(worker, 2).pid, SIGKILL), 0);
        CHECK_ERROR(worker.wait(running), DIST_WORKER_DIED, host(2).c_str());
        EVENTUALLY(!is_alive(gate->pid));
        CHECK_ERROR(worker.run(Task(THREAD, {}, [](Call) { raise(SIGSEGV); }).on(3)), DIST_WORKER_DIED, "SIGSEGV");
        CHECK_STATUS(worker.drain(), DIST_WORKER_DIED);
        check_usable(worker, 4, SUB);
        CHECK_EQ(info(worker, 2).respawned, 1);
    }
}

CASE(the_hosts_of_this_machine_go_with_their_parent) {
    on_hosts(false, 8);
    Gate *gate = shared<Gate>();
    const int parent = fork();
    if (parent == 0) {
        Worker worker(pod(8, 1, 1, 0, 6));
        for (uint32_t i = 0; i < 8; i++) worker.submit(gated(i % 2 ? SUB : THREAD, gate).on(i));
        pause();
    }
    gate->await(8);
    CHECK_EQ(kill(parent, SIGKILL), 0);
    CHECK_EQ(waitpid(parent, nullptr, 0), parent);
    EVENTUALLY(count_descendants() == 0);
}

CASE(a_killed_rank_ends_the_job) {
    for (const char *victim : {"0", "2"}) {
        MpiRun job;
        if (!is_rank()) setenv("VICTIM", victim, 1);
        if (!on_ranks(3, &job)) {
            CHECK(job.status != 0);
            CHECK_CONTAINS(job.output.c_str(), "signal 9");
            EVENTUALLY(count_descendants() == 0);
            continue;
        }
        Gate *gate = shared<Gate>();
        Worker worker(pod(3, 1, 1, 1));
        for (uint32_t i = 0; i < 3; i++) worker.submit(gated(SUB, gate).on(i));
        gate->await(3);
        kill(info(worker, std::atoi(std::getenv("VICTIM"))).pid, SIGKILL);
        pause();
    }
}

CASE(a_silent_rank_is_noticed) {
    MpiRun job;
    if (!on_ranks(3, &job)) {
        CHECK(job.status != 0);
        CHECK_CONTAINS(job.output.c_str(), "rank 0 has reported it");
        return;
    }
    Gate *gate = shared<Gate>();
    Worker worker(pod(3, 1, 1).set(&Config::host_timeout_ms, 1000).set(&Config::grace_ms, 1000));
    // A long task is no silence.
    worker.submit(gated(THREAD, gate).on(1));
    sleep_ms(1500);
    gate->open();
    CHECK_OK(worker.drain());

    int value = 0;
    CHECK_EQ(kill(info(worker, 2).pid, SIGSTOP), 0);
    worker.submit(nop(THREAD, {inout(&value)}).on(2));
    CHECK_ERROR(worker.drain(), DIST_WORKER_DIED, (host(2) + " has been silent").c_str());
    CHECK_ERROR(worker.try_submit(nop(THREAD)), DIST_WORKER_DIED, "silent");
    worker.destroy();
    std::puts("rank 0 has reported it");
    std::exit(0);
}

CASE(a_silent_rank_0_is_noticed) {
    MpiRun job;
    if (!on_ranks(2, &job)) {
        CHECK(job.status != 0);
        CHECK_CONTAINS(job.output.c_str(), "host 0 has been silent");
        return;
    }
    Worker worker(pod(2).set(&Config::host_timeout_ms, 500));
    CHECK_OK(worker.run(nop(THREAD).on(1)));
    raise(SIGSTOP);
}

CASE(a_rank_0_that_exits_with_its_worker_alive_ends_the_job) {
    MpiRun job;
    if (!on_ranks(2, &job)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(2, 1, 1));
    worker.submit(gated(SUB, gate).on(1));
    gate->await();
    std::exit(0);
}
