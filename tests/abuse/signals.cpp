// The host's signals and children stay its own.
#include <sys/prctl.h>
#include <sys/time.h>

#include "abuse.hpp"

namespace {

Number handled;
void count_signal(int) { ++handled; }

void reap_everything(int) {
    int saved = errno;
    while (waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {}
    errno = saved;
}

/// Deaths are still noticed and named, and destroy still returns, with the template alive or dead.
void check_deaths_are_seen() {
    for (bool lose_template : {false, true}) {
        Worker w(pool(SUB, 1));
        check_replaces(w, SUB);
        CHECK_ERROR(w.run(Task(SUB, {}, [](Call) { std::abort(); })), DIST_WORKER_DIED, "SIGABRT");
        CHECK_OK(w.run(nop(SUB)));
        if (!lose_template) continue;
        int origin = parent_of(w.pid(SUB));
        CHECK_EQ(kill(origin, SIGKILL), 0);
        await_death(origin);
        CHECK_STATUS(w.run(fatal(SUB)), DIST_WORKER_DIED);
    }
}

struct Dispositions {
    struct sigaction actions[NSIG] = {};
    sigset_t mask;

    Dispositions() {
        for (int signal = 1; signal < NSIG; signal++) sigaction(signal, nullptr, &actions[signal]);
        CHECK_EQ(pthread_sigmask(SIG_SETMASK, nullptr, &mask), 0);
    }

    void check_unchanged() const {
        const Dispositions now;
        for (int signal = 1; signal < NSIG; signal++) {
            note("signal %d", signal);
            CHECK(now.actions[signal].sa_handler == actions[signal].sa_handler);
            CHECK_EQ(now.actions[signal].sa_flags, actions[signal].sa_flags);
            CHECK_EQ(sigismember(&now.mask, signal), sigismember(&mask, signal));
        }
    }
};

sigset_t set_of(std::initializer_list<int> signals) {
    sigset_t set;
    sigemptyset(&set);
    for (int signal : signals) sigaddset(&set, signal);
    return set;
}

}  // namespace

CASE(sigchld_ignored) {
    handle(SIGCHLD, SIG_IGN);
    check_deaths_are_seen();
}

CASE(sigchld_reaps_everything) {
    handle(SIGCHLD, reap_everything);
    check_deaths_are_seen();
}

CASE(sigchld_blocked) {
    const sigset_t set = set_of({SIGCHLD});
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &set, nullptr), 0);
    check_deaths_are_seen();
}

CASE(a_thread_waits_for_any_child) {
    Number done{0};
    Thread reaper([&] {
        while (!done)
            if (wait(nullptr) < 0) sleep_us(200);
    });
    check_deaths_are_seen();
    done = true;
    reaper.join();
}

// As the first process of a container is: the children of a dead template become the host's.
CASE(the_host_adopts_orphans) {
    CHECK_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    check_deaths_are_seen();
}

CASE(a_workers_death_sends_the_host_no_sigchld) {
    handle(SIGCHLD, count_signal);
    Worker w(pool(SUB, 1));
    check_replaces(w, SUB);
    settle();
    CHECK_EQ(handled, 0);
}

CASE(the_hosts_children_are_left_alone) {
    Host zombie([] { _exit(7); }), living([] { hang(); });
    await_death(zombie.pid);
    check_deaths_are_seen();
    CHECK_EQ(zombie.end(), 7);
    CHECK(is_alive(living.pid));
    CHECK_EQ(kill(living.pid, SIGKILL), 0);
    CHECK_EQ(living.end(), -SIGKILL);
}

CASE(handlers_and_masks_are_unchanged) {
    handle(SIGUSR1, count_signal);
    handle(SIGHUP, SIG_IGN);
    const sigset_t set = set_of({SIGUSR2});
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &set, nullptr), 0);
    const Dispositions before;
    for (uint32_t flags : {0, int(DIST_CONFIG_SPAWN), int(DIST_CONFIG_CHECK_WRITES)}) {
        Worker w(pool(SUB, 1).set(&Config::flags, flags), UNSTARTED);
        int32_t die = w.add("die", plugin("die"));
        w.init();
        before.check_unchanged();
        w.submit(Task(SUB, die));
        w.submit(nop(THREAD));
        CHECK_STATUS(dist_worker_drain(w), DIST_WORKER_DIED);
        before.check_unchanged();
        w.destroy();
        before.check_unchanged();
    }
}

CASE(never_delivered_on_the_librarys_threads) {
    const auto signals = {SIGINT, SIGTERM, SIGUSR1, SIGALRM, SIGCHLD, SIGPIPE, SIGWINCH, SIGRTMIN};
    for (int signal : signals) handle(signal, count_signal);
    Worker w(Config(2, 1));
    // Blocked tasks make the pool start further threads.
    Gate *gate = w.gate();
    DistTaskId event = w.event();
    for (int i = 0; i < 4; i++)
        w.submit(Task(THREAD, {}, [gate, event, inner = Handle(w)](Call) {
            gate->arrived.add();
            return inner.wait(event);
        }));
    gate->await(4);

    const sigset_t set = set_of(signals);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &set, nullptr), 0);
    for (int signal : signals) CHECK_EQ(kill(getpid(), signal), 0);
    w.complete(event);
    check_usable(w, SUB);
    settle();
    CHECK_EQ(handled, 0);
    CHECK_EQ(pthread_sigmask(SIG_UNBLOCK, &set, nullptr), 0);
    CHECK_EQ(handled, signals.size());
}

CASE(the_hosts_handlers_do_not_run_in_children) {
    static Number *runs = shared<Number>();
    for (int signal : {SIGTERM, SIGSEGV, SIGUSR1}) handle(signal, [](int) { ++*runs; });
    handle(SIGUSR2, SIG_IGN);
    Worker w(pool(SUB, 1));
    CHECK_OK(w.run(Task(SUB, {}, [](Call) { raise(SIGUSR2); })));
    for (int signal : {SIGTERM, SIGSEGV, SIGUSR1})
        CHECK_STATUS(w.run(Task(SUB, {}, [signal](Call) { raise(signal); })), DIST_WORKER_DIED);
    CHECK_EQ(*runs, 0);
}

CASE(a_storm_of_interruptions) {
    handle(SIGALRM, count_signal);
    const itimerval often = {{0, 150}, {0, 150}}, never = {};
    CHECK_EQ(setitimer(ITIMER_REAL, &often, nullptr), 0);
    for (int round = 0; round < 5; round++) {
        Worker w(Config(2, 2).set(&Config::window, 4));
        check_replaces(w, SUB);
        Number *runs = w.alloc<Number>();
        for (int i = 0; i < 20; i++) w.submit(Task(SUB, {}, [runs](Call) { sleep_ms(1), ++*runs; }));
        CHECK_OK(dist_worker_drain(w));
        CHECK_EQ(*runs, 20);

        // A signal neither ends a timed wait nor starts its time again.
        DistTaskId event = w.event();
        double began = now_ms();
        CHECK_STATUS(dist_worker_wait(w, event, 30), DIST_NOT_READY);
        CHECK_STATUS(dist_worker_drain_for(w, 30), DIST_NOT_READY);
        CHECK(now_ms() - began >= 60);
        w.complete(event);

        Worker spawned(spawning(pool(SUB, 1)), UNSTARTED);
        int32_t add_one = spawned.add("add_one", plugin("add_one")), value = 0;
        spawned.init();
        CHECK_OK(spawned.run(Task(SUB, add_one, {inout(&value)})));
        CHECK_EQ(value, 1);
    }
    CHECK_EQ(setitimer(ITIMER_REAL, &never, nullptr), 0);
    CHECK(handled > 20);
}

CASE(no_sigpipe_when_everything_has_died) {
    handle(SIGPIPE, count_signal);
    for (int round = 0; round < 10; round++) {
        Worker w(pool(SUB, 2));
        DistTaskId id = w.submit(endless(SUB, w.gate()));
        each_descendant([](int pid) { kill(pid, SIGKILL); });
        CHECK_OK(dist_worker_cancel(w, id));
        if (round % 2) CHECK(is_one_of(w.wait(id), {DIST_CANCELLED, DIST_WORKER_DIED}));
    }
    CHECK_EQ(handled, 0);
}

// Without a handler the host dies: see host_death.with_its_process_group.
CASE(ctrl_c_reaches_only_a_host_that_handles_it) {
    static Number *interrupts = shared<Number>();
    Gate *gate = shared<Gate>();
    Host host([=] {
        CHECK_EQ(setpgid(0, 0), 0);
        handle(SIGINT, [](int) { ++*interrupts; });
        Worker w(Config(2, 2, 1));
        w.submit(gated(SUB, gate));
        CHECK_OK(dist_worker_drain(w));
        CHECK_OK(w.run(nop(SUB).group(2)));
        CHECK_EQ(w.counters().respawned, 0);
        check_replaces(w, CHIP);
    });
    gate->await();
    CHECK_EQ(kill(-host.pid, SIGINT), 0);
    EVENTUALLY(*interrupts > 0);
    settle();
    gate->open();
    host.succeeds();
    CHECK_EQ(*interrupts, 1);
}

CASE(ctrl_z_for_longer_than_the_grace) {
    Gate *gate = shared<Gate>();
    Host host([=] {
        CHECK_EQ(setpgid(0, 0), 0);
        Worker w(pool(SUB, 1).set(&Config::grace_ms, 50));
        w.submit(gated(SUB, gate));
        check_usable(w, SUB);
        CHECK_EQ(w.counters().respawned, 0);
    });
    gate->await();
    CHECK_EQ(kill(-host.pid, SIGSTOP), 0);
    sleep_ms(200);
    CHECK_EQ(kill(-host.pid, SIGCONT), 0);
    settle();
    gate->open();
    host.succeeds();
}
