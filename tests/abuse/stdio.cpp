// The library prints nothing, and what others print comes out once.
#include "capture.hpp"

CASE(what_the_host_had_buffered_is_printed_once) {
    Output output([] {
        FILE *other = fdopen(dup(1), "w");
        std::printf("<stdout>");
        std::fprintf(other, "<other>");
        Worker w(pool(SUB, 2).set(&Config::max_tasks_per_child, 2));
        std::printf("<later>");
        for (int i = 0; i < 6; i++) w.submit(Task(SUB, {}, [](Call) { std::fflush(nullptr); }));
        CHECK_OK(w.drain());
        check_replaces(w, SUB);
    });
    for (const char *part : {"<stdout>", "<other>", "<later>"}) CHECK_EQ(output.count(part), 1);
}

CASE(what_a_task_prints_is_not_lost) {
    for (uint32_t flags : {0, int(DIST_CONFIG_SPAWN)})
        for (uint64_t recycle : {0, 2}) {
            Output output([=] {
                Worker w(pool(SUB, 2).set(&Config::flags, flags).set(&Config::max_tasks_per_child, recycle), UNSTARTED);
                int32_t print = w.add("print", plugin("print"));
                w.init();
                for (int i = 0; i < 9; i++) w.submit(Task(SUB, print));
                CHECK_OK(w.drain());
            });
            CHECK_EQ(output.count("<task>"), 9);
        }
}

CASE(the_library_is_silent) {
    Output output([] {
        Thread([] { hang(); });
        Worker w(pool(SUB, 2).set(&Config::grace_ms, 50).set(&Config::stall_ms, 5));
        int origin = parent_of(w.pid(SUB));
        check_replaces(w, SUB);
        CHECK_STATUS(w.run(Task(SUB, {}, [](Call) { raise(SIGSEGV); })), DIST_WORKER_DIED);
        CHECK_STATUS(w.run(failing(THREAD)), DIST_TASK_FAILED);
        CHECK_STATUS(w.run(endless(SUB, w.gate()).timeout(30)), DIST_TIMEOUT);
        CHECK_STATUS(dist_worker_submit(w, nullptr, nullptr), DIST_INVALID_ARGUMENT);
        CHECK_OK(w.run(Task(THREAD, {}, [inner = Handle(w)](Call) { dist_worker_destroy(inner); })));
        w.submit(endless(SUB, w.gate()));
        CHECK_EQ(kill(origin, SIGKILL), 0);

        Worker spawned(spawning(pool(SUB, 1)), UNSTARTED);
        CHECK_OK(dist_worker_set_child_hooks(spawned, spawned.add("refuse", plugin("refuse")), -1));
        CHECK_STATUS(dist_worker_init(spawned), DIST_WORKER_DIED);
    });
    CHECK_EQ(std::strlen(output.text), 0);
}

CASE(standard_input_is_left_unread) {
    Host([] {
        FILE *file = std::tmpfile();
        CHECK(file && pwrite(fileno(file), "abcdef", 6, 0) == 6 && dup2(fileno(file), 0) == 0);
        CHECK_EQ(std::getchar(), 'a');
        // A child that closed its copy of the stream would move the shared offset back.
        check_replaces(Worker(pool(SUB, 2)), SUB);
        char rest[16] = {};
        CHECK_EQ(std::fread(rest, 1, sizeof rest, stdin), 5);
        CHECK_CONTAINS(rest, "bcdef");
    }).succeeds();
}
