// The template process, which forks every child, is killed or stopped.
#include "abuse.hpp"

static int template_of(Handle w) {
    int pid = parent_of(w.pid(SUB));
    CHECK_EQ(parent_of(pid), getpid());
    return pid;
}

static void kill_template(Handle w) {
    int pid = template_of(w);
    CHECK_EQ(kill(pid, SIGKILL), 0);
    await_death(pid);
}

CASE(is_the_only_direct_child) {
    Worker w(Config(2, 2, 2));
    CHECK(count_descendants() >= 5);
    int direct = 0;
    each_descendant([&](int pid) { direct += parent_of(pid) == getpid(); });
    CHECK_EQ(direct, 1);
}

CASE(killed_the_children_go_on) {
    Worker w(pool(SUB, 2));
    Gate *gate = w.gate();
    w.submit(gated(SUB, gate).group(2));
    gate->await(2);
    kill_template(w);
    settle();
    gate->open();
    check_usable(w, SUB);
}

CASE(killed_there_are_no_replacements) {
    Worker w(pool(SUB, 2));
    kill_template(w);
    Gate *gate = w.gate();
    Number *runs = w.alloc<Number>();
    DistTaskId victim = w.submit(endless(SUB, gate).pin(0));
    gate->await();
    DistTaskId pinned = w.submit(nop(SUB).pin(0)), group = w.submit(nop(SUB).group(2));
    for (int i = 0; i < 20; i++) w.submit(counted(SUB, runs));
    CHECK_EQ(kill(gate->pid, SIGKILL), 0);
    CHECK_STATUS(w.wait(victim), DIST_WORKER_DIED);
    CHECK_ERROR(w.wait(pinned), DIST_WORKER_DIED, "template");
    CHECK_ERROR(w.wait(group), DIST_WORKER_DIED, "template");
    CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
    CHECK_EQ(*runs, 20);
    check_usable(w, SUB);

    CHECK_STATUS(w.run(fatal(SUB)), DIST_WORKER_DIED);
    DistTaskId id;
    DistStatus status = dist_worker_submit(w, nop(SUB).get(), &id);
    CHECK(is_one_of(status == DIST_OK ? w.wait(id) : status, {DIST_WORKER_DIED, DIST_INVALID_ARGUMENT}));
    CHECK_CONTAINS(dist_last_error(), "template");
    CHECK_OK(w.run(nop(THREAD)));
}

CASE(killed_a_timeout_still_kills) {
    Worker w(pool(SUB, 1));
    int pid = w.pid(SUB);
    kill_template(w);
    CHECK_STATUS(w.run(endless(SUB, w.gate()).timeout(50)), DIST_TIMEOUT);
    await_death(pid);
}

CASE(killed_destroy_ends_busy_and_stopped_children) {
    Worker w(pool(SUB, 3).set(&Config::grace_ms, 100));
    Gate *gate = w.gate();
    w.submit(endless(SUB, gate).pin(0));
    gate->await();
    int idle = w.pid(SUB, 1);
    kill_template(w);
    freeze(idle);
}

CASE(killed_while_a_replacement_starts) {
    Worker w(pool(SUB, 1), UNSTARTED);
    auto hook = [](Call call) { return ++*static_cast<Number *>(call->user) == 2 ? kill(getppid(), SIGKILL) : 0; };
    CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", hook, shared<Number>()), -1));
    w.init();
    w.submit(fatal(SUB));
    CHECK(is_one_of(w.run(nop(SUB)), {DIST_OK, DIST_WORKER_DIED}));
}

// Fork 1 makes the template; it makes the others.
CASE(killed_or_stopped_during_init) {
    struct Plan {
        int fate, fatal_fork;
        Number forks;
    };
    for (int fate : {SIGKILL, SIGSTOP})
        for (int fatal_fork : {2, 3}) {
            note("%s before fork %d", strsignal(fate), fatal_fork);
            Plan *plan = shared<Plan>();
            plan->fate = fate;
            plan->fatal_fork = fatal_fork;
            Config config = pool(SUB, 2).set(&Config::init_timeout_ms, 1000).set(&Config::grace_ms, 100);
            config.fork_user = plan;
            config.before_fork = [](void *user) {
                Plan *plan = static_cast<Plan *>(user);
                if (++plan->forks == plan->fatal_fork) raise(plan->fate);
            };
            Worker w(config, UNSTARTED);
            DistStatus status = dist_worker_init(w);
            CHECK(is_one_of(status, {DIST_WORKER_DIED, DIST_TIMEOUT}));
            CHECK(!has_child());
            EVENTUALLY(count_descendants() == 0);
            EVENTUALLY((status = dist_worker_init(w)) != DIST_TIMEOUT);
            CHECK_OK(status);
            check_usable(w, SUB);
        }
}

CASE(stopped_the_children_go_on_and_destroy_returns) {
    Worker w(pool(SUB, 2).set(&Config::grace_ms, 100));
    freeze(template_of(w));
    check_usable(w, SUB);
}

CASE(stopped_a_death_is_still_reported) {
    Worker w(pool(SUB, 2).set(&Config::grace_ms, 100).set(&Config::init_timeout_ms, 3000));
    freeze(template_of(w));
    CHECK_STATUS(w.run(fatal(SUB).pin(0)), DIST_WORKER_DIED);
    CHECK_OK(w.run(nop(SUB)));
    CHECK(is_one_of(w.run(nop(SUB).pin(0)), {DIST_OK, DIST_WORKER_DIED, DIST_TIMEOUT}));
}

CASE(stopped_a_timeout_still_kills) {
    Worker w(pool(SUB, 1).set(&Config::grace_ms, 100));
    int pid = w.pid(SUB);
    freeze(template_of(w));
    CHECK_STATUS(w.run(endless(SUB, w.gate()).timeout(50)), DIST_TIMEOUT);
    await_death(pid);
}

CASE(continued_it_replaces_again) {
    Worker w(pool(SUB, 1).set(&Config::grace_ms, PATIENCE_MS));
    int pid = template_of(w);
    freeze(pid);
    w.submit(fatal(SUB));
    DistTaskId next = w.submit(nop(SUB));
    settle();
    CHECK_EQ(kill(pid, SIGCONT), 0);
    CHECK_OK(w.wait(next));
}
