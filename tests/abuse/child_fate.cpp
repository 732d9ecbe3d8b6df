// A child is killed, stopped or exits with 0, at each step of its life.
#include "abuse.hpp"

namespace {

/// The start hook makes SIGUSR1 mean `_exit(0)`, so that each fate is a signal and can come anywhere.
constexpr int EXIT_ZERO = SIGUSR1;
constexpr int FATES[] = {SIGKILL, SIGSTOP, EXIT_ZERO};

struct Plan {
    int fate;
    /// Which run of each hook meets the fate, counting from 1.
    int fatal_start, fatal_stop;
    Number starts, stops;
};

int32_t start_hook(Call call) {
    Plan *plan = static_cast<Plan *>(call->user);
    handle(EXIT_ZERO, [](int) { _exit(0); });
    if (++plan->starts == plan->fatal_start) raise(plan->fate);
    return 0;
}

int32_t stop_hook(Call call) {
    Plan *plan = static_cast<Plan *>(call->user);
    if (++plan->stops == plan->fatal_stop) raise(plan->fate);
    return 0;
}

/// A worker whose children are in for a fate, and tasks that must not be harmed by it.
struct Doomed : Worker {
    static constexpr int BYSTANDERS = 24;
    DistWorkerType type;
    Plan *plan = shared<Plan>();
    Number *runs = shared<Number>(BYSTANDERS);
    DistTaskId ids[BYSTANDERS];

    Doomed(DistWorkerType type, int fate, uint32_t children, uint64_t init_timeout_ms = 0)
        : Worker(pool(type, children)
                     .set(&Config::grace_ms, fate == SIGSTOP ? 100 : PATIENCE_MS)
                     .set(&Config::init_timeout_ms, init_timeout_ms),
                 UNSTARTED),
          type(type) {
        note("%s, with %u children", strsignal(fate), children);
        plan->fate = fate;
        int32_t start = add("start", start_hook, plan), stop = add("stop", stop_hook, plan);
        CHECK_OK(dist_worker_set_child_hooks(raw, start, stop));
    }

    /// Every other one is pinned to child 0.
    void submit_bystanders() {
        for (int i = 0; i < BYSTANDERS; i++) {
            runs[i] = 0;
            Task task = counted(type, runs + i);
            ids[i] = submit(i % 2 ? task : task.pin(0));
        }
    }

    /// `losses` is how many may have been running when the fate came.
    void check_bystanders(int losses = 0) {
        for (int i = 0; i < BYSTANDERS; i++) {
            DistStatus status = wait(ids[i]);
            if (status == DIST_WORKER_DIED && losses-- > 0) {
                CHECK(runs[i] <= 1);
            } else {
                CHECK_OK(status);
                CHECK_EQ(runs[i], 1);
            }
        }
    }
};

void await_fate(int pid) { EVENTUALLY(!is_alive(pid) || process_state(pid) == 'T'); }

void strike_idle(DistWorkerType type, bool asleep) {
    for (int fate : FATES)
        for (uint32_t children : {1, 2}) {
            Doomed w(type, fate, children);
            w.init();
            int pid = w.pid(type);
            CHECK_OK(w.run(nop(type).pin(0)));
            if (asleep) settle();
            CHECK_EQ(kill(pid, fate), 0);
            await_fate(pid);
            w.submit_bystanders();
            w.check_bystanders();
            CHECK_OK(w.drain());
            CHECK(w.pid(type) != pid);
            CHECK_EQ(w.counters().respawned, 1);
        }
}

}  // namespace

CHILD_CASE(starting) {
    for (int fate : FATES) {
        Doomed w(type, fate, 2, fate == SIGSTOP ? 1000 : 0);
        w.plan->fatal_start = 2;
        DistStatus status = dist_worker_init(w);
        CHECK(status == DIST_WORKER_DIED || (fate == SIGSTOP && status == DIST_TIMEOUT));
        CHECK(!has_child());
        EVENTUALLY(count_descendants() == 0);
        EVENTUALLY((status = dist_worker_init(w)) != DIST_TIMEOUT);
        CHECK_OK(status);
        check_usable(w, type);
    }
}

CHILD_CASE(replacement_starting) {
    for (int fate : FATES) {
        Doomed w(type, fate, 1, 5000);
        w.plan->fatal_start = 2;
        w.init();
        w.submit(fatal(type));
        w.submit_bystanders();
        w.check_bystanders();
        CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
        CHECK_EQ(w.plan->starts, 3);
    }
}

CHILD_CASE(idle_spinning) { strike_idle(type, false); }
CHILD_CASE(idle_asleep) { strike_idle(type, true); }

CHILD_CASE(task_queued) {
    for (int fate : FATES)
        for (uint32_t children : {1, 2}) {
            Doomed w(type, fate, children);
            w.init();
            int pid = w.pid(type);
            freeze(pid);
            w.submit_bystanders();
            if (fate != SIGSTOP) CHECK_EQ(kill(pid, fate), 0);
            if (fate == EXIT_ZERO) CHECK_EQ(kill(pid, SIGCONT), 0);
            w.check_bystanders();
            CHECK_OK(w.drain());
            await_death(pid);
        }
}

CHILD_CASE(running) {
    for (int fate : FATES)
        for (uint32_t children : {1, 2}) {
            Doomed w(type, fate, children);
            w.init();
            Gate *gate = w.gate();
            int *output = w.alloc();
            Number *reads = w.alloc<Number>();
            DistTaskId victim = w.submit(endless(type, gate, {out(output)}).pin(0));
            DistTaskId reader = w.submit(counted(type, reads, {in(output)}));
            w.submit_bystanders();
            gate->await();
            CHECK_EQ(kill(gate->pid, fate), 0);
            CHECK_ERROR(w.wait(victim), DIST_WORKER_DIED, "closure");
            CHECK_CONTAINS(dist_last_error(), type == SUB ? "sub worker 0" : "chip 0");
            CHECK_STATUS(w.wait(reader), DIST_CANCELLED);
            w.check_bystanders();
            CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
            CHECK_EQ(gate->arrived, 1);
            CHECK_EQ(*reads, 0);
            check_usable(w, type);
        }
}

// A timer brings the fate microseconds after a task's end: as it answers, claims the next, or rests.
CHILD_CASE(just_finished) {
    for (int fate : FATES) {
        Doomed w(type, fate, 1);
        w.init();
        for (long delay_ns = 1000; delay_ns < 300000; delay_ns *= 2) {
            note("%s after %ld ns", strsignal(fate), delay_ns);
            int pid = w.pid(type);
            Gate *gate = w.gate();
            DistTaskId last = w.submit(Task(type, {}, [=](Call) {
                gate->pass();
                sigevent event = {};
                event.sigev_notify = SIGEV_SIGNAL;
                event.sigev_signo = fate;
                int timer;
                const itimerspec when = {{0, 0}, {0, delay_ns}};
                CHECK_EQ(syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer), 0);
                CHECK_EQ(syscall(SYS_timer_settime, timer, 0, &when, nullptr), 0);
            }));
            w.submit_bystanders();
            gate->open();
            DistStatus status = w.wait(last);
            CHECK(is_one_of(status, {DIST_OK, DIST_WORKER_DIED}));
            w.check_bystanders(status == DIST_OK);
            CHECK_EQ(gate->arrived, 1);
            await_fate(pid);
            CHECK(is_one_of(w.drain(), {DIST_OK, DIST_WORKER_DIED}));
            CHECK_OK(w.run(nop(type)));
        }
    }
}

CHILD_CASE(in_a_chain_keeps_what_had_finished) {
    for (int fate : FATES) {
        Doomed w(type, fate, 2);
        w.init();
        int *value = w.alloc();
        DistTaskId ids[300];
        Gate *gate = w.gate();
        w.submit(gated(type, gate, {inout(value)}));
        for (DistTaskId &id : ids)
            id = w.submit(Task(type, {inout(value)}, [fate](Call call) {
                if (++*arg(call) == 101) raise(fate);
            }));
        gate->open();
        for (int i = 0; i < 300; i++)
            CHECK_STATUS(w.wait(ids[i]), i < 100 ? DIST_OK : i == 100 ? DIST_WORKER_DIED : DIST_CANCELLED);
        CHECK_EQ(*value, 101);
    }
}

CHILD_CASE(in_a_group_ends_its_peers) {
    for (int fate : FATES) {
        Doomed w(type, fate, 3);
        w.init();
        Gate *gate = w.gate();
        DistTaskId group = w.submit(endless(type, gate).group(3));
        w.submit_bystanders();
        gate->await(3);
        CHECK_EQ(kill(w.pid(type, 1), fate), 0);
        CHECK_STATUS(w.wait(group), DIST_WORKER_DIED);
        w.check_bystanders();
        CHECK_EQ(gate->arrived, 3);
        CHECK_OK(w.run(nop(type).group(3)));
    }
}

CHILD_CASE(runs_again_only_when_asked) {
    for (int fate : FATES) {
        Doomed w(type, fate, 1);
        w.init();
        Number *attempts = w.alloc<Number>();
        int staged = 0;
        Task task(type, {out(&staged)}, [=](Call call) {
            if ((*arg(call) = ++*attempts) < 3) raise(fate);
        });
        CHECK_OK(w.run(task.retries(2)));
        CHECK_EQ(staged, 3);
        CHECK_EQ(w.counters().retried, 2);
    }
}

CHILD_CASE(in_the_stop_hook) {
    for (int fate : FATES) {
        Doomed w(type, fate, 1);
        w.plan->fatal_stop = 1;
        w.init();
        check_usable(w, type);
        w.destroy();
        // The short grace may end before a child on a loaded machine reaches its hook.
        CHECK(w.plan->stops == 1 || (fate == SIGSTOP && w.plan->stops == 0));
        CHECK_EQ(w.plan->starts, 1);
        EVENTUALLY(count_descendants() == 0);
    }
}

CHILD_CASE(in_the_stop_hook_of_a_recycled_child) {
    for (int fate : FATES) {
        Plan *plan = shared<Plan>();
        plan->fate = fate;
        plan->fatal_stop = 1;
        note("%s", strsignal(fate));
        Worker w(pool(type, 1).set(&Config::max_tasks_per_child, 2).set(&Config::grace_ms, 100), UNSTARTED);
        CHECK_OK(dist_worker_set_child_hooks(w, w.add("start", start_hook, plan), w.add("stop", stop_hook, plan)));
        w.init();
        Number *runs = w.alloc<Number>();
        for (int i = 0; i < 7; i++) w.submit(counted(type, runs));
        CHECK_OK(w.drain());
        CHECK_EQ(*runs, 7);
        CHECK(plan->starts >= 4);
    }
}

CHILD_CASE(a_short_stop_is_harmless) {
    Worker w(pool(type, 1).set(&Config::grace_ms, PATIENCE_MS));
    Gate *gate = w.gate();
    w.submit(gated(type, gate));
    gate->await();
    freeze(gate->pid);
    settle();
    CHECK_EQ(kill(gate->pid, SIGCONT), 0);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().respawned, 0);
}

CASE(the_cause_is_named) {
    Worker w(pool(SUB, 1));
    CHECK_ERROR(w.run(Task(SUB, {}, [](Call) { raise(SIGSEGV); })), DIST_WORKER_DIED, "SIGSEGV");
    CHECK_ERROR(w.run(Task(SUB, {}, [](Call) { std::abort(); })), DIST_WORKER_DIED, "SIGABRT");
    CHECK_ERROR(w.run(Task(SUB, {}, [](Call) { _exit(113); })), DIST_WORKER_DIED, "113");
}

// The grandchild has a copy of whatever the child had open, so no end of file tells of the death.
CASE(a_grandchild_does_not_hide_a_death) {
    Worker w(pool(SUB, 1));
    int *grandchild = w.alloc();
    CHECK_STATUS(w.run(Task(SUB, {}, [=](Call) { *grandchild = fork_hanger(), raise(SIGKILL); })), DIST_WORKER_DIED);
    await_death(*grandchild);
}

CASE(a_task_that_execs_has_died) {
    Worker w(pool(SUB, 1));
    CHECK_STATUS(w.run(Task(SUB, {}, [](Call) { execlp("true", "true", nullptr); })), DIST_WORKER_DIED);
    CHECK_OK(w.run(nop(SUB)));
}
