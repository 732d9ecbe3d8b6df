// Functions that are registered by library and symbol while the children are running.
#include <string>

#include "plugin.hpp"

namespace {

int32_t by_symbol(Handle w, const char *symbol, const char *library = PLUGIN) {
    int32_t id = -1;
    CHECK_OK(dist_worker_register_symbol(w, library, symbol, &id));
    return id;
}

}  // namespace

CHILD_CASE(run_in_children_and_in_their_replacements) {
    for (bool spawn : {false, true}) {
        Worker w(spawn ? spawning(pool(type, 2)) : pool(type, 2));
        int value = 0;
        const int32_t add_one = by_symbol(w, "add_one");
        for (int i = 0; i < 50; i++) w.submit(Task(i % 5 ? type : THREAD, add_one, {inout(&value)}));
        // While those run, and after one that the children do not have.
        int32_t unused;
        CHECK_OK(dist_worker_register(w, "late", [](const DistCall *) { return 0; }, nullptr, &unused));
        const int32_t report = by_symbol(w, "report"), die = by_symbol(w, "die");
        CHECK_OK(w.drain());
        CHECK_EQ(value, 50);

        CHECK_STATUS(w.run(Task(type, die).pin(1)), DIST_WORKER_DIED);
        for (uint32_t index : {0, 1}) {
            Report answer = {};
            CHECK_OK(w.run(Task(type, report, {out(&answer)}).pin(index)));
            CHECK_EQ(answer.pid, w.pid(type, index));
        }
        CHECK_ERROR(w.run(Task(type, by_symbol(w, "refuse")).group(2)), DIST_TASK_FAILED, "the plugin refuses");
    }
}

CHILD_CASE(run_under_the_name_of_a_source_line) {
    Worker w(pool(type, 1));
    int32_t named = -1;
    CHECK_OK(dist_worker_callable_at(w, by_symbol(w, "refuse"), "src/server.cpp", 42, &named));
    CHECK_ERROR(w.run(Task(type, named)), DIST_TASK_FAILED, "the plugin refuses");
    CHECK_CONTAINS(dist_last_error(), "'server.cpp:42'");
}

CASE(a_library_that_is_gone_fails_the_task_and_not_the_child) {
    char directory[] = "/tmp/distworker-XXXXXX";
    CHECK(mkdtemp(directory));
    const std::string path = directory + std::string("/vanishing.so");
    Host([&] { execlp("cp", "cp", PLUGIN, path.c_str(), nullptr), _exit(127); }).succeeds();
    Worker w(pool(SUB, 1));
    const int32_t gone = by_symbol(w, "add_one", path.c_str()), pid = w.pid(SUB);
    CHECK(unlink(path.c_str()) == 0 && rmdir(directory) == 0);
    CHECK_ERROR(w.run(Task(SUB, gone)), DIST_TASK_FAILED, "vanishing.so");
    CHECK_OK(w.run(Task(SUB, by_symbol(w, "add_one"))));
    CHECK_EQ(w.pid(SUB), pid);
}

CASE(their_names_have_a_limit) {
    Worker w(pool(SUB, 1));
    std::string padded;
    for (int i = 0; i < 1000; i++) padded += "/..";
    padded += PLUGIN;
    int32_t id = -1, last = -1;
    size_t count = 0;
    for (; dist_worker_register_symbol(w, padded.c_str(), "add_one", &id) == DIST_OK; count++) last = id;
    CHECK_CONTAINS(dist_last_error(), "the limit is");
    CHECK(count > DIST_MAX_PLUGIN_BYTES / (padded.size() + 32));
    int value = 0;
    CHECK_OK(w.run(Task(SUB, last, {inout(&value)})));
    CHECK_EQ(value, 1);
}
