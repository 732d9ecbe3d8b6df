// Promise 7: no CPU when idle or waiting, and no mark on the host.
#include "common.hpp"

namespace {

/// The CPU time of this process and all its descendants, and how often their threads have slept.
struct Usage {
    double cpu_ms = 0;
    long sleeps = 0;

    Usage() {
        add(getpid());
        each_descendant([this](int pid) { add(pid); });
    }

    void add(int pid) {
        clockid_t clock;
        CHECK_EQ(clock_getcpuclockid(pid, &clock), 0);
        cpu_ms += now_ms(clock);
        char path[64];
        std::snprintf(path, sizeof path, "/proc/%d/task", pid);
        count_entries(path, [&](int thread) {
            char line[256];
            std::snprintf(line, sizeof line, "%s/%d/status", path, thread);
            FILE *file = std::fopen(line, "r");
            for (long count; file && std::fgets(line, sizeof line, file);)
                if (std::sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1) sleeps += count;
            return file && std::fclose(file) == 0;
        });
    }
};

/// Workers may spin briefly first, so this looks for one quiet interval among several.
void check_quiet(Here here = {}) {
    for (int interval = 1;; interval++) {
        Usage before;
        double measuring = now_ms(CLOCK_THREAD_CPUTIME_ID);
        sleep_ms(250);
        Usage after;
        double cpu_ms = after.cpu_ms - before.cpu_ms - (now_ms(CLOCK_THREAD_CPUTIME_ID) - measuring);
        long wakes = after.sleeps - before.sleeps;
        if (cpu_ms < 3 && wakes <= 8) return;
        if (interval == 8) fail(here.file, here.line, "in 250 ms it used %.1f ms of CPU and woke %ld times", cpu_ms, wakes);
    }
}

void warm_up(Worker &w) {
    for (DistWorkerType type : {THREAD, SUB, CHIP})
        for (int i = 0; i < 500; i++) w.submit(nop(type));
    CHECK_OK(dist_worker_drain(w));
}

}  // namespace

CASE(no_cpu_when_idle) {
    Worker w(Config(4, 2, 2));
    check_quiet();
    warm_up(w);
    check_quiet();
}

TYPED_CASE(no_cpu_while_callers_wait) {
    Worker w(Config(2, 2, 2).set(&Config::window, 8));
    Handle h = w;
    warm_up(w);
    Gate *gate = w.gate();
    DistTaskId held = w.submit(gated(type, gate).timeout(10 * PATIENCE_MS));
    gate->await();
    w.submit(Task(THREAD, {}, [=](Call) { CHECK_OK(dist_worker_wait(h, held, 0)); }));
    Thread untimed([&] { CHECK_OK(dist_worker_wait(w, held, 0)); }), timed([&] { CHECK_OK(w.wait(held)); });
    Thread drainer([&] { CHECK_OK(dist_worker_drain(w)); });
    Thread submitter([&] {
        for (int i = 0; i < 20; i++) w.submit(nop(type).after(held));
    });
    check_quiet();
    gate->open();
}

TYPED_CASE(no_cpu_while_ready_tasks_wait_for_a_busy_worker) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    w.submit(gated(type, gate).pin(0));
    gate->await();
    w.submit(nop(type).pin(0));
    w.submit(nop(type).group(2));
    check_quiet();
    gate->open();
    CHECK_OK(w.drain());
}

CASE(create_starts_no_thread_and_no_process) {
    int threads = count_threads();
    Worker w(Config(4, 2, 2), UNSTARTED);
    w.alloc();
    CHECK(count_threads() == threads && !has_child());
}

CASE(signal_handlers_and_the_mask_are_left_alone) {
    struct sigaction before[NSIG] = {}, after = {};
    sigset_t mask_before, mask_after;
    // The C library keeps two signals for itself, and refuses to show them.
    for (int signal = 1; signal < NSIG; signal++) sigaction(signal, nullptr, before + signal);
    pthread_sigmask(SIG_SETMASK, nullptr, &mask_before);
    Worker w(Config(2, 1, 1));
    warm_up(w);
    CHECK_STATUS(w.run(stoppable(SUB, w.gate()).timeout(5)), DIST_TIMEOUT);
    pthread_sigmask(SIG_SETMASK, nullptr, &mask_after);
    for (int signal = 1; signal < NSIG; signal++) {
        if (sigaction(signal, nullptr, &after) == 0) CHECK(after.sa_handler == before[signal].sa_handler);
        CHECK_EQ(sigismember(&mask_after, signal), sigismember(&mask_before, signal));
    }
}

CASE(the_hosts_own_children_are_not_reaped) {
    int own = fork(), status = 0;
    if (own == 0) _exit(17);
    EVENTUALLY(process_state(own) == 'Z');
    {
        Worker w(Config(1, 1));
        CHECK_STATUS(w.run(Task(SUB, {}, [](Call) { _exit(0); })), DIST_WORKER_DIED);
    }
    CHECK_EQ(waitpid(own, &status, 0), own);
    CHECK_EQ(WEXITSTATUS(status), 17);
}

TYPED_CASE(several_workers_live_in_one_process) {
    Worker first(pool(type, 2)), second(pool(type, 2));
    int *in_first = first.alloc(), *in_second = second.alloc();
    CHECK_STATUS(first.run(failing(type)), DIST_TASK_FAILED);
    *in_first = 4;
    CHECK_OK(second.run(copy(type, in_first, in_second)));
    CHECK_OK(first.run(append(type, in_second, 2)));
    first.destroy();
    second.submit(append(type, in_second, 1));
    CHECK_OK(second.drain());
    CHECK_EQ(*in_second, 421);
}

CASE(a_task_may_use_another_worker_as_any_caller_would) {
    Worker outer(Config(1)), inner(Config(1));
    Handle h = inner;
    int *x = inner.alloc();
    CHECK_OK(outer.run(Task(THREAD, {}, [=](Call) {
        for (int digit : {1, 2, 3}) h.submit(append(THREAD, x, digit));
        h.submit(failing(THREAD));
        CHECK_STATUS(dist_worker_drain(h), DIST_TASK_FAILED);
    })));
    CHECK_EQ(*x, 123);
}

CASE(exit_with_a_busy_worker_is_safe) {
    int host = fork(), status = 0;
    if (host == 0) {
        Worker w(Config(2, 1, 1));
        Gate *gate = w.gate();
        for (DistWorkerType kind : {THREAD, SUB}) w.submit(gated(kind, gate));
        gate->await(2);
        for (int i = 0; i < 2000; i++) w.submit(nop(i % 2 ? THREAD : CHIP));
        std::exit(23);
    }
    CHECK_EQ(waitpid(host, &status, 0), host);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 23);
}
