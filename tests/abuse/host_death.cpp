// The host dies, and takes everything with it.
#include "abuse.hpp"

namespace {

enum Twist { NONE, SPAWNED, WHOLE_GROUP, TEMPLATE_KILLED, TEMPLATE_STOPPED };

/// Child 0 is busy and has a child of its own, child 1 is stopped, and child 2 is idle.
void kill_host(int signal, Twist twist) {
    note("%s", strsignal(signal));
    Count *ready = shared<Count>();
    Host host([=] {
        CHECK_EQ(setpgid(0, 0), 0);
        if (signal != SIGKILL) handle(signal, SIG_DFL);
        Config config = pool(SUB, 3).set(&Config::grace_ms, 5 * PATIENCE_MS);
        Worker w(twist == SPAWNED ? spawning(config) : config, UNSTARTED);
        int32_t stay = w.add("stay", plugin("fork_and_stay"));
        w.init();
        Number *grandchild = w.alloc<Number>();
        w.submit(Task(SUB, stay, {out(grandchild)}).pin(0));
        EVENTUALLY(*grandchild > 0);
        int origin = parent_of(w.pid(SUB));
        if (twist == TEMPLATE_STOPPED) freeze(origin);
        if (twist == TEMPLATE_KILLED) {
            CHECK_EQ(kill(origin, SIGKILL), 0);
            await_death(origin);
        }
        freeze(w.pid(SUB, 1));
        ready->add();
        hang();
    });
    ready->await(1);
    CHECK(count_descendants() >= 5);
    CHECK_EQ(kill(twist == WHOLE_GROUP ? -host.pid : host.pid, signal), 0);
    CHECK_EQ(host.end(), -signal);
    EVENTUALLY(count_descendants() == 0);
}

}  // namespace

CASE(by_any_signal) {
    for (int signal : {SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT, SIGSEGV, SIGPIPE}) kill_host(signal, NONE);
}

CASE(with_spawned_children) {
    for (int signal : {SIGKILL, SIGTERM}) kill_host(signal, SPAWNED);
}

CASE(with_its_process_group) {
    for (int signal : {SIGKILL, SIGTERM, SIGINT, SIGHUP}) kill_host(signal, WHOLE_GROUP);
}

CASE(after_the_template) { kill_host(SIGKILL, TEMPLATE_KILLED); }
CASE(while_the_template_is_stopped) { kill_host(SIGKILL, TEMPLATE_STOPPED); }

CASE(while_children_start) {
    Count *started = shared<Count>();
    Host host([=] {
        Worker w(pool(SUB, 2), UNSTARTED);
        auto hook = [](Call call) -> int32_t { static_cast<Count *>(call->user)->add(), hang(); };
        CHECK_OK(dist_worker_set_child_hooks(w, w.add("hook", hook, started), -1));
        w.init();
    });
    started->await(2);
    CHECK_EQ(kill(host.pid, SIGKILL), 0);
    CHECK_EQ(host.end(), -SIGKILL);
}

CASE(at_any_moment) {
    for (long delay_us = 0; delay_us < 12000; delay_us += 200) {
        note("after %ld us", delay_us);
        Host host([] {
            for (;;) check_replaces(Worker(pool(SUB, 3)), SUB);
        });
        sleep_us(delay_us);
        CHECK_EQ(kill(host.pid, SIGKILL), 0);
        CHECK_EQ(host.end(), -SIGKILL);
        EVENTUALLY(count_descendants() == 0);
    }
}

CASE(though_a_child_ignores_signals_and_closes_its_descriptors) {
    Gate *gate = shared<Gate>();
    Host host([=] {
        Worker w(pool(SUB, 1));
        w.run(Task(SUB, {}, [gate](Call) {
            sigset_t all;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, nullptr);
            for (int fd = 3; fd < 256; fd++) close(fd);
            gate->arrived.add();
            hang();
        }));
        hang();
    });
    gate->await();
    CHECK_EQ(kill(host.pid, SIGKILL), 0);
    CHECK_EQ(host.end(), -SIGKILL);
}
