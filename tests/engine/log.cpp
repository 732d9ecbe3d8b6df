// The log sink.
#include "common.hpp"

namespace {

void live_an_eventful_life() {
    Worker w(Config(1, 1));
    CHECK_STATUS(w.run(failing(THREAD)), DIST_TASK_FAILED);
    CHECK_STATUS(w.run(Task(SUB, {}, [](Call) { raise(SIGKILL); })), DIST_WORKER_DIED);
    CHECK_OK(w.run(nop(SUB)));
}

}  // namespace

CASE(each_level_adds_what_the_header_says) {
    for (DistLogLevel level : {DIST_LOG_ERROR, DIST_LOG_WARN, DIST_LOG_INFO, DIST_LOG_DEBUG}) {
        Log log(level);
        live_an_eventful_life();
        for (int line_level : {DIST_LOG_WARN, DIST_LOG_INFO, DIST_LOG_DEBUG}) CHECK_EQ(log.lines[line_level] > 0, line_level <= level);
        CHECK_EQ(log.has("SIGKILL"), level >= DIST_LOG_WARN);
        CHECK_EQ(log.has("boom"), level >= DIST_LOG_DEBUG);
    }
}

CASE(a_healthy_run_gives_no_warning) {
    Log log(DIST_LOG_WARN);
    {
        Worker w(Config(2, 1, 1));
        for (DistWorkerType kind : {THREAD, SUB, CHIP}) CHECK_OK(w.run(nop(kind)));
    }
    CHECK(!log.has("\n"));
}

CASE(a_former_sink_is_neither_running_nor_called_again) {
    Worker w;
    Gate gate;
    CHECK_OK(dist_set_log_sink([](void *user, int32_t, const char *) { static_cast<Gate *>(user)->pass(); }, &gate, DIST_LOG_DEBUG));
    w.submit(failing(THREAD));
    gate.await();
    Thread opener([&] { settle(), gate.open(); });
    CHECK_OK(dist_set_log_sink(nullptr, nullptr, DIST_LOG_DEBUG));
    CHECK_EQ(gate.opened, 1);
    uint32_t calls = gate.arrived;
    CHECK_STATUS(w.run(failing(THREAD)), DIST_TASK_FAILED);
    w.destroy();
    CHECK_EQ(gate.arrived, calls);
}

CASE(without_a_sink_nothing_is_printed) {
    FILE *output = std::tmpfile();
    CHECK(output);
    int host = fork(), status = 0;
    if (host == 0) {
        for (int fd : {STDOUT_FILENO, STDERR_FILENO}) dup2(fileno(output), fd);
        live_an_eventful_life();
        std::exit(0);
    }
    CHECK_EQ(waitpid(host, &status, 0), host);
    char text[1024] = "";
    if (pread(fileno(output), text, sizeof text - 1, 0) != 0) FAIL("it printed: %s", text);
    CHECK_EQ(status, 0);
    std::fclose(output);
}
