// Children that come from a fresh program, for hosts that have threads.
#include "capture.hpp"
#include "plugin.hpp"

namespace {

int32_t by_symbol(Handle w, const char *symbol, const char *library = PLUGIN) {
    int32_t id = -1;
    CHECK_OK(dist_worker_register_symbol(w, library, symbol, &id));
    return id;
}

Report ask(Handle w, DistWorkerType type, int32_t report, uint32_t index = 0) {
    Report answer = {};
    CHECK_OK(w.run(Task(type, report, {out(&answer)}).pin(index)));
    return answer;
}

}  // namespace

CHILD_CASE(runs_a_symbol_on_arena_and_staged_memory) {
    Worker w(spawning(pool(type, 2)), UNSTARTED);
    int32_t add_one = by_symbol(w, "add_one"), report = by_symbol(w, "report"), refuse = by_symbol(w, "refuse");
    w.init();
    int *zero_copy = w.alloc(), staged = 0;
    for (int i = 0; i < 100; i++) w.submit(Task(i % 3 ? type : THREAD, add_one, {inout(zero_copy), inout(&staged)}));
    CHECK_OK(w.drain());
    CHECK(*zero_copy == 100 && staged == 100);

    Report *answer = w.alloc<Report>();
    CHECK_OK(w.run(Task(type, report, {out(answer)}).pin(1)));
    CHECK(answer->address == answer);
    CHECK_EQ(answer->pid, w.pid(type, 1));
    CHECK_EQ(answer->device_id, type == CHIP ? 1 : -1);
    CHECK_ERROR(w.run(Task(type, refuse)), DIST_TASK_FAILED, "the plugin refuses");
}

CASE(an_exported_function_gets_fresh_memory_and_no_user) {
    *reinterpret_cast<int *>(plugin("plugin_mark")) = 7;
    for (bool spawn : {false, true}) {
        Worker w(spawn ? spawning(pool(SUB, 1)) : pool(SUB, 1), UNSTARTED);
        int32_t report = w.add("any name", plugin("report"), &w);
        w.init();
        Report child = ask(w, SUB, report), thread = ask(w, THREAD, report);
        CHECK_EQ(child.mark, spawn ? 0 : 7);
        CHECK(child.user == (spawn ? nullptr : &w));
        CHECK(thread.mark == 7 && thread.user == &w);
    }
}

CASE(a_function_that_no_library_exports_serves_threads_only) {
    Worker w(spawning(pool(SUB, 1)));
    CHECK_ERROR(w.try_submit(nop(SUB)), DIST_INVALID_ARGUMENT, "closure");
    check_usable(w, THREAD);
}

CHILD_CASE(replacements_run_the_hooks) {
    Output output([type] {
        Worker w(spawning(pool(type, 2)), UNSTARTED);
        int32_t report = by_symbol(w, "report"), die = by_symbol(w, "die");
        CHECK_OK(dist_worker_set_child_hooks(w, by_symbol(w, "on_start"), by_symbol(w, "on_stop")));
        w.init();
        Report before = ask(w, type, report);
        CHECK_ERROR(w.run(Task(type, die).pin(0)), DIST_WORKER_DIED, "die");
        Report after = ask(w, type, report);
        CHECK(before.starts == 1 && after.starts == 1 && before.pid != after.pid);
    });
    CHECK_EQ(output.count("<stop 0>"), 1);
    CHECK_EQ(output.count("<stop 1>"), 1);
}

CASE(a_relative_library_is_found_after_a_change_of_directory) {
    char directory[] = PLUGIN, name[256];
    char *slash = std::strrchr(directory, '/');
    std::snprintf(name, sizeof name, ".%s", slash);
    *slash = 0;
    CHECK_EQ(chdir(directory), 0);
    Worker w(spawning(pool(SUB, 1)), UNSTARTED);
    int32_t report = by_symbol(w, "report", name);
    CHECK_EQ(chdir("/"), 0);
    w.init();
    CHECK_EQ(ask(w, SUB, report).pid, w.pid(SUB));
}

CASE(a_missing_library_or_symbol) {
    Worker w(spawning(pool(SUB, 1)), UNSTARTED);
    int32_t id;
    const char *missing = "/no/such/library.so";
    CHECK_ERROR(dist_worker_register_symbol(w, missing, "report", &id), DIST_INVALID_ARGUMENT, missing);
    CHECK_ERROR(dist_worker_register_symbol(w, PLUGIN, "no_such_symbol", &id), DIST_INVALID_ARGUMENT, "no_such_symbol");
    id = by_symbol(w, "report");
    w.init();
    CHECK_EQ(ask(w, SUB, id).pid, w.pid(SUB));
}

CASE(a_library_that_is_gone_by_init) {
    char directory[] = "/tmp/distworker-XXXXXX", path[64];
    CHECK(mkdtemp(directory));
    std::snprintf(path, sizeof path, "%s/vanishing.so", directory);
    Host([&] { execlp("cp", "cp", PLUGIN, path, nullptr), _exit(127); }).succeeds();
    Worker w(spawning(pool(SUB, 1)), UNSTARTED);
    by_symbol(w, "report", path);
    CHECK(unlink(path) == 0 && rmdir(directory) == 0);
    CHECK_ERROR(dist_worker_init(w), DIST_WORKER_DIED, "vanishing.so");
    CHECK(!has_child());
}

CASE(a_missing_or_wrong_program) {
    for (const char *program : {"/no/such/program", "/dev/null", "/bin/true"})
        for (bool by_environment : {false, true}) {
            note("%s", program);
            Config config = spawning(pool(SUB, 1));
            unsetenv("DISTWORKER_CHILD");
            if (by_environment) setenv("DISTWORKER_CHILD", program, 1);
            else config.child_program = program;
            Worker w(config, UNSTARTED);
            CHECK(is_one_of(dist_worker_init(w), {DIST_SYSTEM_ERROR, DIST_WORKER_DIED}));
            CHECK_CONTAINS(dist_last_error(), program);
            CHECK(!has_child());
        }
}

CASE(beside_threads_that_hold_locks) {
    start_log();
    static Number forks;
    CHECK_EQ(pthread_atfork([] { ++forks; }, nullptr, nullptr), 0);
    Gate gate;
    Number done{0};
    Thread holder([&] {
        flockfile(stdout);
        gate.pass();
        funlockfile(stdout);
    });
    Thread allocator([&] {
        for (void *volatile block; !done; sched_yield()) std::free(block = std::malloc(5000));
    });
    gate.await();
    for (int round = 0; round < 5; round++) {
        Worker w(spawning(pool(SUB, 2)), UNSTARTED);
        int32_t report = by_symbol(w, "report");
        w.init();
        CHECK_EQ(ask(w, SUB, report).pid, w.pid(SUB));
    }
    CHECK_EQ(forks, 0);
    CHECK(!logged("thread"));
    done = true;
    gate.open();
    holder.join();
    allocator.join();
}

CASE(forking_beside_threads_is_logged) {
    start_log();
    // The first worker's threads are no reason to warn of the second one's fork.
    Worker first(pool(SUB, 1)), second(pool(SUB, 1));
    Gate gate;
    Thread other([&] { gate.pass(); });
    gate.await();
    Worker childless(Config(1));
    CHECK(!logged("thread"));
    Worker third(pool(SUB, 1));
    CHECK(logged("thread"));
    gate.open();
    other.join();
}
