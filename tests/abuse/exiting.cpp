// The host's exit, its atexit handlers, and dlclose.
#include "capture.hpp"

namespace {

void say_goodbye() { CHECK_EQ(write(1, "<atexit>", 8), 8); }

/// Keeps every kind of worker busy for good.
void occupy(Handle w) {
    Gate *gate = w.gate();
    w.submit(endless(SUB, gate));
    w.submit(endless(THREAD, gate));
    gate->await(2);
    for (int i = 0; i < 1000; i++) w.submit(nop(i % 2 ? SUB : THREAD, {inout(gate)}));
}

void unload(const char *when) {
    Host([=] { execl(UNLOADER, UNLOADER, LIBRARY, when, nullptr), _exit(127); }).succeeds();
}

}  // namespace

CASE(atexit_handlers_run_only_in_the_host) {
    Output output([] {
        std::atexit(say_goodbye);
        Worker w(Config(2, 2, 1).set(&Config::max_tasks_per_child, 2));
        check_replaces(w, SUB);
        check_usable(w, CHIP);
    });
    CHECK_EQ(output.count("<atexit>"), 1);
}

CASE(atexit_handlers_do_not_run_when_a_task_exits) {
    Output output([] {
        std::atexit(say_goodbye);
        Worker w(pool(SUB, 1));
        CHECK_ERROR(w.run(Task(SUB, {}, [](Call) { std::printf("<task>"), std::exit(113); })), DIST_WORKER_DIED, "113");
    });
    CHECK_EQ(output.count("<atexit>"), 1);
    CHECK_EQ(output.count("<task>"), 1);
}

// By then the main thread's thread-local destructors have run.
CASE(a_worker_is_used_from_atexit) {
    Output output([] {
        static Worker *w;
        std::atexit([] {
            CHECK_OK(dist_worker_scope_begin(*w));
            w->submit(nop(THREAD, {fresh(64)}));
            CHECK_OK(dist_worker_scope_end(*w));
            CHECK_OK(dist_worker_drain(*w));
            check_replaces(*w, SUB);
            CHECK_ERROR(dist_worker_scope_end(*w), DIST_INVALID_ARGUMENT, "scope");
            delete w;
            check_replaces(Worker(pool(SUB, 1)), SUB);
            CHECK(!has_child());
            say_goodbye();
        });
        w = new Worker(pool(SUB, 1));
        CHECK_OK(dist_worker_scope_begin(*w));
        w->submit(nop(THREAD, {fresh(64)}));
        CHECK_OK(dist_worker_scope_end(*w));
        CHECK_OK(dist_worker_drain(*w));
    });
    CHECK_EQ(output.count("<atexit>"), 1);
}

CASE(exit_without_destroy) {
    for (bool busy : {false, true})
        CHECK_EQ(Host([busy] {
            Worker w(Config(2, 2).set(&Config::grace_ms, 5 * PATIENCE_MS));
            if (busy) occupy(w);
            std::exit(5);
        }).end(), 5);
}

CASE(exit_from_a_thread_task) {
    CHECK_EQ(Host([] {
        Worker w(Config(2, 2).set(&Config::grace_ms, 5 * PATIENCE_MS));
        occupy(w);
        w.submit(Task(THREAD, {}, [](Call) { std::exit(6); }));
        hang();
    }).end(), 6);
}

CASE(dlclose_after_destroy) { unload("after"); }
CASE(dlclose_with_a_worker_running) { unload("during"); }
