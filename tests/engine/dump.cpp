// The dump of what is stuck, and the watchdog that logs it.
#include "common.hpp"

namespace {

struct Dump {
    char text[1 << 16] = "";
    int calls = 0;

    explicit Dump(Handle w) {
        CHECK_OK(dist_worker_dump(w, [](void *user, const char *text, size_t bytes) {
            Dump &dump = *static_cast<Dump *>(user);
            CHECK_EQ(std::strlen(text), bytes);
            std::snprintf(dump.text, sizeof dump.text, "%s", text);
            dump.calls++;
        }, this));
        CHECK_EQ(calls, 1);
    }
};

int32_t succeed(Call) { return 0; }
int32_t pass_gate(Call call) { return static_cast<Gate *>(call->user)->pass(), 0; }

}  // namespace

TYPED_CASE(names_what_runs_what_waits_and_the_bytes_between_them) {
    Worker w(pool(type, 2), UNSTARTED);
    Gate *gate = w.gate();
    int32_t finished = w.add("long_gone", succeed), producer = w.add("producer", pass_gate, gate), consumer = w.add("consumer", succeed);
    w.init();
    char *bytes = w.alloc<char>(4096), address[32];
    CHECK_OK(w.run(Task(type, finished)));
    w.submit(Task(type, producer, {out(bytes, 4096)}));
    w.submit(Task(type, consumer, {in(bytes, 4096)}));
    gate->await();
    Dump stuck(w);
    std::snprintf(address, sizeof address, "%llx", (unsigned long long)uintptr_t(bytes));
    for (const char *part : {"producer", "consumer", word_for(type), static_cast<const char *>(address)}) CHECK_CONTAINS(stuck.text, part);
    CHECK(!std::strstr(stuck.text, "long_gone"));
    gate->open();
    CHECK_OK(w.drain());
    CHECK(!std::strstr(Dump(w).text, "producer"));
}

CASE(names_an_event_that_nobody_completes) {
    Worker w;
    w.submit(Task(THREAD, w.add("follower", succeed)).after(w.event()));
    Dump stuck(w);
    CHECK_CONTAINS(stuck.text, "follower");
    CHECK_CONTAINS(stuck.text, "event");
}

CASE(works_from_a_task_while_callers_are_blocked) {
    Worker w(Config(1).set(&Config::window, 2));
    Handle h = w;
    Gate *gate = w.gate();
    DistTaskId id = w.submit(Task(THREAD, {}, [=](Call) { gate->pass(), CHECK_CONTAINS(Dump(h).text, "closure"); }));
    gate->await();
    w.submit(nop(THREAD).after(id));
    Thread submitter([&] { w.submit(nop(THREAD)); }), drainer([&] { CHECK_OK(dist_worker_drain(w)); });
    settle();
    CHECK_CONTAINS(Dump(w).text, "closure");
    gate->open();
}

CASE(is_safe_while_tasks_come_and_go) {
    Worker w(Config(2, 1, 1).set(&Config::window, 64));
    const DistWorkerType types[] = {THREAD, SUB, CHIP};
    int *x = w.alloc(4);
    std::atomic<bool> is_done{false};
    Thread dumper([&] {
        while (!is_done) Dump{w}, sleep_us(100);
    });
    for (int i = 0; i < 8000; i++) w.submit(increment(types[i / 16 % 3], x + i % 4));
    CHECK_OK(w.drain());
    is_done = true;
    for (int i = 0; i < 4; i++) CHECK_EQ(x[i], 2000);
}

TYPED_CASE(the_watchdog_logs_a_stall_and_disturbs_nothing) {
    Log log(DIST_LOG_WARN);
    Worker w(pool(type, 1).set(&Config::stall_ms, 30), UNSTARTED);
    Gate *gate = w.gate();
    int32_t stuck = w.add("stuck_one", pass_gate, gate);
    w.init();
    sleep_ms(100);
    CHECK(!log.has("\n"));
    w.submit(Task(type, stuck));
    EVENTUALLY(log.has("stuck_one"));
    gate->open();
    CHECK_OK(w.drain());
}

CASE(the_watchdog_is_quiet_while_tasks_end) {
    Log log(DIST_LOG_WARN);
    Worker w(Config(1).set(&Config::stall_ms, 600));
    DistTaskId unfinished = w.event();
    for (double end = now_ms() + 900; now_ms() < end; sleep_ms(2)) CHECK_OK(w.run(nop(THREAD)));
    w.complete(unfinished);
    CHECK(!log.has("\n"));
}
