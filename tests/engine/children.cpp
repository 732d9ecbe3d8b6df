// Promise 4: a child that dies, and one that is replaced on purpose.
#include "common.hpp"

namespace {

int at_init;

Task report_pid(DistWorkerType type, int *to) {
    return Task(type, {out(to)}, [](Call call) { *arg(call) = getpid(); });
}

}  // namespace

CHILD_CASE(a_death_fails_the_running_task_and_names_the_cause) {
    Worker w(pool(type, 1), UNSTARTED);
    int32_t killed = w.add("killed_one", [](Call) { return raise(SIGKILL); });
    int32_t exits = w.add("exits", [](Call) -> int32_t { _exit(93); });
    int32_t exits_well = w.add("exits_well", [](Call) -> int32_t { _exit(0); });
    w.init();
    int *x = w.alloc();
    w.submit(Task(type, killed, {out(x)}));
    CHECK_STATUS(w.run(nop(type, {in(x)})), DIST_CANCELLED);
    CHECK_ERROR(w.drain(), DIST_WORKER_DIED, "killed_one");
    CHECK_CONTAINS(dist_last_error(), "SIGKILL");
    CHECK_CONTAINS(dist_last_error(), word_for(type));
    CHECK_ERROR(w.run(Task(type, exits)), DIST_WORKER_DIED, "93");
    CHECK_STATUS(w.run(Task(type, exits_well)), DIST_WORKER_DIED);
    CHECK_OK(w.run(nop(type)));
    CHECK_EQ(w.counters().respawned, 3);
}

CHILD_CASE(the_tasks_queued_on_a_dead_child_run_exactly_once) {
    for (uint32_t children : {1, 2}) {
        Worker w(pool(type, children));
        Gate *gate = w.gate();
        Count *runs = w.alloc<Count>(200);
        for (uint32_t i = 0; i < children; i++) w.submit(gated(type, gate));
        gate->await(children);
        for (int i = 0; i < 200; i++) w.submit(counting(type, runs + i));
        int victim = gate->pid;
        CHECK_EQ(kill(victim, SIGKILL), 0);
        EVENTUALLY(!is_alive(victim));
        gate->open();
        CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
        for (int i = 0; i < 200; i++) CHECK_EQ(runs[i], 1);
        CHECK_EQ(gate->arrived, children);
        CHECK_EQ(w.counters().failed, 1);
    }
}

CHILD_CASE(tasks_pinned_to_a_dead_child_wait_for_its_replacement) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *pid = w.alloc(), old = w.pid(type, 1);
    w.submit(gated(type, gate).pin(1));
    gate->await();
    DistTaskId pinned = w.submit(report_pid(type, pid).pin(1));
    CHECK_EQ(kill(old, SIGKILL), 0);
    CHECK_OK(w.wait(pinned));
    CHECK(*pid != old && *pid == w.pid(type, 1));
}

CHILD_CASE(an_idle_child_is_replaced_and_nothing_fails) {
    Worker w(pool(type, 1));
    for (uint64_t round = 1; round <= 20; round++) {
        CHECK_OK(w.run(nop(type)));
        int old = w.pid(type);
        CHECK_EQ(kill(old, SIGKILL), 0);
        EVENTUALLY(w.counters().respawned == round && process_state(old) == 0);
    }
    CHECK_OK(w.drain());
}

CHILD_CASE(replacements_too_see_memory_as_it_was_at_init) {
    Worker w(pool(type, 1), UNSTARTED);
    at_init = 1;
    w.init();
    at_init = 2;
    Task look(type, {}, [](Call) { CHECK_EQ(at_init++, 1); });
    CHECK_OK(w.run(look));
    CHECK_STATUS(w.run(Task(type, {}, [](Call) { _exit(0); })), DIST_WORKER_DIED);
    CHECK_OK(w.run(look));
    CHECK_EQ(at_init, 2);
}

CHILD_CASE(a_late_callable_serves_threads_only) {
    Worker w(pool(type, 1));
    int32_t late = w.add("latecomer", [](Call) { return 0; });
    CHECK_ERROR(w.try_submit(Task(type, late)), DIST_INVALID_ARGUMENT, "latecomer");
    CHECK_OK(w.run(Task(THREAD, late)));
}

CASE(without_the_template_there_are_no_replacements_and_errors_say_so) {
    Worker w(Config(1, 1));
    int child = w.pid(SUB), others = 0;
    each_descendant([&](int pid) {
        if (pid == child) return;
        others++;
        CHECK_EQ(kill(pid, SIGKILL), 0);
        EVENTUALLY(!is_alive(pid));
    });
    CHECK_EQ(others, 1);
    // The child may go with the template or outlive it. This ends it in either case.
    for (int round = 0; round < 2; round++) {
        DistTaskId id = 0;
        DistStatus status = dist_worker_submit(w, Task(SUB, {}, [](Call) { _exit(0); }).get(), &id);
        CHECK(status != DIST_OK || w.wait(id) == DIST_WORKER_DIED);
    }
    CHECK_CONTAINS(dist_last_error(), "template");
    CHECK_OK(w.run(nop(THREAD)));
}

CHILD_CASE(a_child_is_recycled_after_its_share_of_tasks) {
    Worker w(pool(type, 1).set(&Config::max_tasks_per_child, 3));
    int *pids = w.alloc(30), *chain = w.alloc();
    for (int i = 0; i < 30; i++)
        w.submit(Task(type, {inout(chain)}, [=](Call call) { pids[(*arg(call))++] = getpid(); }));
    CHECK_OK(w.drain());
    for (int i = 1; i < 30; i++) CHECK_EQ(pids[i] == pids[i - 1], i % 3 != 0);
    CHECK(w.counters().respawned >= 9);
    CHECK_EQ(w.counters().failed, 0);
}

CHILD_CASE(recycling_after_every_task_loses_no_task_or_group) {
    Worker w(pool(type, 3).set(&Config::max_tasks_per_child, 1));
    Count *barriers = w.alloc<Count>(60);
    for (uint32_t i = 0; i < 60; i++)
        w.submit(Task(type, {}, [=](Call call) {
            CHECK_EQ(at_init++, 0);
            barriers[i].meet(call->group_size);
        }).group(1 + i % 3));
    CHECK_OK(w.drain());
    for (uint32_t i = 0; i < 60; i++) CHECK_EQ(barriers[i], 1 + i % 3);
}

CASE(children_go_with_a_killed_host) {
    int ready[2];
    CHECK_EQ(pipe(ready), 0);
    int host = fork();
    if (host == 0) {
        Worker w(Config(1, 2, 1));
        Gate *gate = w.gate();
        w.submit(Task(SUB, {}, [=](Call) { gate->arrived.add(), sleep_ms(2 * PATIENCE_MS); }));
        gate->await();
        CHECK_EQ(write(ready[1], "!", 1), 1);
        sleep_ms(PATIENCE_MS);
        _exit(1);
    }
    char byte;
    close(ready[1]);
    CHECK_EQ(read(ready[0], &byte, 1), 1);
    close(ready[0]);
    CHECK(count_descendants() >= 4);
    CHECK_EQ(kill(host, SIGKILL), 0);
    CHECK_EQ(waitpid(host, nullptr, 0), host);
    EVENTUALLY(count_descendants() == 0);
}

CASE(priorities_hold_across_the_replacement_of_a_child) {
    Worker w(pool(SUB, 1));
    Gate *first = w.gate(), *second = w.gate();
    int *count = w.alloc(), *seen = w.alloc();
    DistTaskId lost = w.submit(gated(SUB, first).priority(5));
    first->await();
    w.submit(gated(SUB, second));
    for (int i = 0; i < 100; i++) w.submit(Task(SUB, {}, [=](Call) { ++*count; }));
    CHECK_EQ(kill(first->pid, SIGKILL), 0);
    CHECK_STATUS(w.wait(lost), DIST_WORKER_DIED);
    second->await();
    w.submit(Task(SUB, {}, [=](Call) { *seen = 1 + *count; }).priority(5));
    second->open();
    CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
    CHECK(*seen == 1 && *count == 100);
}
