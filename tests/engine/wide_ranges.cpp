// Many tasks that each share bytes with many others: their memory grows with their number and not
// with its square, and the nodes that the engine puts between them never show.
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <random>
#include <string>

#include "common.hpp"

namespace {

/// How a program's tasks get into the graph.
enum class Way { Direct, Nested, Captured };

/// Runs `submit_all`, whose tasks wait behind one that writes the `count` cells, and `while_held`
/// before that one ends.
template <class Submit, class Held>
DistStatus run_held(Handle w, Way way, char *cells, size_t count, Submit submit_all, Held while_held) {
    Gate *gate = w.gate(), *submitted = w.gate();
    DistGraph *graph = nullptr;
    auto body = [&] { w.submit(gated(THREAD, gate, {out(cells, count)})), submit_all(); };
    if (way == Way::Nested) {
        w.submit(Task(THREAD, {inout(cells, count)}, [body = &body, submitted](Call) { (*body)(), submitted->open(); }));
        submitted->opened.await(1);
    } else if (way == Way::Captured) {
        CHECK_OK(dist_worker_capture_begin(w));
        body();
        CHECK_OK(dist_worker_capture_end(w, &graph));
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    } else {
        body();
    }
    gate->await();
    while_held();
    gate->open();
    DistStatus status = w.drain();
    dist_graph_destroy(graph);
    return status;
}

size_t heap_bytes() {
    struct mallinfo2 heap = mallinfo2();
    if (heap.uordblks == 0) skip("another malloc, such as a sanitizer's, is in use");
    return heap.uordblks + heap.hblkhd;
}

/// The cells that a task reads, and the one that it writes, if any.
struct Step {
    size_t from, until;
    long written;
};

Step prefix(size_t at, size_t) { return {0, at, long(at)}; }
Step suffix(size_t at, size_t count) { return {count - at, count, long(count - at - 1)}; }
Step window(size_t at, size_t count) { return {at - std::min(at, count / 4), at, long(at)}; }
Step pieces_then_readers(size_t at, size_t count) { return at < count / 2 ? Step{0, 0, long(at)} : Step{0, count / 2, -1}; }
Step readers_then_pieces(size_t at, size_t count) { return at < count / 2 ? Step{0, count, -1} : Step{0, 0, long(at)}; }

using Pattern = Step (*)(size_t, size_t);

/// Its function fails unless all that it reads is `expected`, and writes a 1.
Task checking(DistWorkerType type, char *cells, Step step, char expected) {
    DistArg written = out(cells + std::max(step.written, 0L), step.written >= 0);
    return Task(type, {in(cells + step.from, step.until - step.from), written}, [expected](Call call) {
        if (std::memchr(call->args[0].ptr, !expected, call->args[0].bytes)) return dist_call_fail(call, "out of order");
        std::memset(call->args[1].ptr, 1, call->args[1].bytes);
        return 0;
    });
}

/// The heap that `count` unfinished tasks take.
size_t cost(const Config &config, DistWorkerType type, Way way, Pattern pattern, size_t count) {
    Worker w(config);
    char *cells = w.alloc<char>(count);
    size_t before = heap_bytes(), held = 0;
    auto submit_all = [&] {
        for (size_t at = 0; at < count; at++) w.submit(checking(type, cells, pattern(at, count), pattern != readers_then_pieces));
    };
    CHECK_OK(run_held(w, way, cells, count, submit_all, [&] { held = heap_bytes() - before; }));
    DistCounters counters = w.counters();
    CHECK_EQ(counters.submitted, count + 1 + (way != Way::Direct));
    CHECK_EQ(counters.succeeded, counters.submitted);
    return held;
}

void check_growth(const Config &config, DistWorkerType type, Way way, std::initializer_list<Pattern> patterns) {
    for (const Pattern &pattern : patterns) {
        size_t few = cost(config, type, way, pattern, 1000), many = cost(config, type, way, pattern, 10000);
        std::snprintf(context, sizeof context, "pattern %td: %zu bytes, then %zu", &pattern - patterns.begin(), few, many);
        CHECK(many < 100 << 20);
        // The first segment of slots is part of every worker, so the smaller case may not show it.
        CHECK(many <= 15 * (few + (1 << 20)));
    }
}

void check_growth(Way way) {
    check_growth(Config(), THREAD, way, {prefix, suffix, window, pieces_then_readers, readers_then_pieces});
}

/// Random wide reads and narrow writes, of which some fail. Each task notes that it ran, and the sum
/// of what it read; a serial run says what those must be.
void check_against_serial_run(Handle w, DistWorkerType type, Way way, unsigned seed) {
    constexpr size_t CELLS = 300, TASKS = 1500;
    std::snprintf(context, sizeof context, "way %d, seed %u", int(way), seed);
    std::minstd_rand random(seed + 1);
    char *cells = w.alloc<char>(CELLS), serial[CELLS] = {};
    int *sums = w.alloc(TASKS);
    bool poisoned[CELLS] = {}, any_failed = false;
    std::vector<int> expected;
    std::vector<Task> tasks;
    for (size_t at = 0; at < TASKS; at++) {
        size_t a = random() % CELLS, b = random() % CELLS, kind = at < CELLS ? 0 : random() % 8;
        Step step = {std::min(a, b), kind < 2 ? std::min(a, b) : std::max(a, b), kind < 3 ? long(at < CELLS ? at : random() % CELLS) : -1};
        bool fails = random() % 300 == 0, is_cancelled = std::count(poisoned + step.from, poisoned + step.until, true);
        int sum = 1;
        for (size_t cell = step.from; cell < step.until; cell++) sum += serial[cell];
        expected.push_back(is_cancelled ? 0 : sum);
        any_failed |= fails || is_cancelled;
        if (step.written >= 0) poisoned[step.written] = fails || is_cancelled, serial[step.written] = char(at % 100);
        DistArg written = out(cells + std::max(step.written, 0L), step.written >= 0);
        tasks.push_back(Task(type, {in(cells + step.from, step.until - step.from), written}, [=](Call call) {
            sums[at] = 1;
            for (size_t cell = 0; cell < call->args[0].bytes; cell++) sums[at] += arg<char>(call)[cell];
            std::memset(call->args[1].ptr, at % 100, call->args[1].bytes);
            return fails ? dist_call_fail(call, "boom") : 0;
        }));
    }
    // In a direct run, the later tasks are submitted while the earlier ones end and fail.
    size_t held = way == Way::Direct ? TASKS / 3 : TASKS;
    auto submit = [&](size_t from, size_t until) {
        for (size_t at = from; at < until; at++) w.submit(tasks[at]);
    };
    DistStatus status;
    if (way == Way::Direct) {
        DistTaskId start = w.event(Task(CHIP, 0, {out(cells, CELLS)}));
        submit(0, held), w.complete(start), submit(held, TASKS);
        status = w.drain();
    } else {
        status = run_held(w, way, cells, CELLS, [&] { submit(0, held); }, [] {});
    }
    CHECK_STATUS(status, any_failed ? DIST_TASK_FAILED : DIST_OK);
    if (any_failed) CHECK_CONTAINS(dist_last_error(), "boom");
    for (size_t at = 0; at < TASKS; at++) CHECK_EQ(sums[at], expected[at]);
}

/// 100 events that each write a cell, and 30 tasks that read all the cells.
struct Fan {
    static constexpr size_t WRITERS = 100, READERS = 30;
    Handle w;
    char *cells = w.alloc<char>(WRITERS);
    std::vector<DistTaskId> writers, readers;

    explicit Fan(Handle w) : w(w) {
        for (size_t at = 0; at < WRITERS; at++) writers.push_back(w.event(Task(CHIP, 0, {out(cells + at)})));
        for (size_t at = 0; at < READERS; at++) readers.push_back(read());
    }
    DistTaskId read() const { return w.submit(nop(THREAD, {in(cells, WRITERS)})); }
    void complete_from(size_t first) const {
        for (size_t at = first; at < WRITERS; at++) w.complete(writers[at]);
    }
};

}  // namespace

CASE(memory_grows_with_the_number_of_tasks) { check_growth(Way::Direct); }

CASE(so_it_does_for_nested_tasks) { check_growth(Way::Nested); }

CASE(so_it_does_in_a_graph) { check_growth(Way::Captured); }

CASE(so_it_does_for_tasks_in_children) { check_growth(pool(SUB, 2), SUB, Way::Direct, {pieces_then_readers, readers_then_pieces}); }

CASE(so_it_does_at_level_4) {
    check_growth(Config().set(&Config::level, 4).set(&Config::num_hosts, 2), THREAD, Way::Direct, {pieces_then_readers, readers_then_pieces});
}

CASE(the_memory_of_a_burst_goes_back) {
    constexpr size_t TASKS = 10000;
    Worker w;
    char *cells = w.alloc<char>(TASKS), params[4096] = {};
    auto burst = [&](size_t count, auto task) {
        size_t held = 0;
        auto submit_all = [&] {
            for (size_t at = 0; at < count; at++) w.submit(task(at));
        };
        CHECK_OK(run_held(w, Way::Direct, cells, TASKS, submit_all, [&] { held = heap_bytes(); }));
        return held;
    };
    // Slots stay for later tasks, so they are made first.
    burst(TASKS * 3 / 2, [&](size_t) { return nop(THREAD, {inout(cells)}); });
    size_t before = heap_bytes();
    int32_t plain = w.add("plain", [](Call) { return 0; });
    CHECK(burst(TASKS, [&](size_t) { return Task(THREAD, plain, {inout(cells)}).params(params); }) > before + (30 << 20));
    CHECK(heap_bytes() < before + (1 << 20));
    size_t held = burst(TASKS, [&](size_t at) { return checking(THREAD, cells, prefix(at, TASKS), 1); });
    std::snprintf(context, sizeof context, "%zu bytes, then %zu, then %zu", before, held, heap_bytes());
    CHECK(heap_bytes() < before + (held - before) * 2 / 3);
}

TYPED_CASE(results_and_cancels_are_those_of_a_serial_run) {
    Worker w(pool(type, 2));
    for (unsigned seed = 0; seed < 12; seed++) check_against_serial_run(w, type, Way(seed % 3), seed);
}

CASE(so_they_are_at_level_4) {
    Worker w(Config().set(&Config::level, 4).set(&Config::num_hosts, 2));
    for (unsigned seed = 0; seed < 6; seed++) check_against_serial_run(w, THREAD, seed % 2 ? Way::Captured : Way::Direct, seed);
}

CASE(a_graph_with_wide_reads_can_be_launched_again_and_again) {
    Worker w;
    char *cells = w.alloc<char>(400);
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(Task(THREAD, {out(cells, 400)}, [](Call call) { std::memset(call->args[0].ptr, 0, 400); }));
    for (size_t at = 0; at < 400; at++) CHECK_EQ(w.submit(checking(THREAD, cells, prefix(at, 400), 1)), at + 2);
    CHECK_OK(dist_worker_capture_end(w, &graph));
    for (int launch = 0; launch < 50; launch++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().submitted, 50 * 402);
    CHECK_EQ(w.counters().succeeded, 50 * 402);
    dist_graph_destroy(graph);
}

CASE(only_tasks_take_places_in_the_window_and_are_counted) {
    Worker w(Config().set(&Config::window, Fan::WRITERS + Fan::READERS));
    Fan fan(w);
    CHECK_EQ(w.counters().submitted, Fan::WRITERS + Fan::READERS);
    CHECK_EQ(w.counters().succeeded, 0);
    CHECK_OK(dist_worker_cancel_all(w));
    CHECK_STATUS(w.drain(), DIST_CANCELLED);
    CHECK_EQ(w.counters().cancelled, Fan::WRITERS + Fan::READERS);
}

CASE(a_cancelled_reader_names_the_writer_that_failed) {
    Worker w;
    Fan fan(w);
    w.complete(fan.writers[0], "boom");
    DistTaskId late = fan.read();
    fan.complete_from(1);
    std::string cause = "because event " + std::to_string(fan.writers[0]) + " failed: boom";
    CHECK_ERROR(w.wait(fan.readers.back()), DIST_CANCELLED, cause.c_str());
    CHECK_ERROR(w.wait(late), DIST_CANCELLED, cause.c_str());
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK_EQ(w.counters().failed, 1);
    CHECK_EQ(w.counters().cancelled, Fan::READERS + 1);
}

CASE(a_failed_writer_cancels_nothing_once_its_bytes_are_written_again) {
    Worker w;
    Fan fan(w);
    w.complete(fan.writers[0], "boom");
    w.submit(nop(THREAD, {out(fan.cells)}));
    DistTaskId late = fan.read();
    fan.complete_from(1);
    CHECK_OK(w.wait(late));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
}

CASE(a_dump_names_the_writers_that_a_reader_waits_for) {
    Worker w;
    Fan fan(w);
    fan.complete_from(1);
    std::string dump;
    CHECK_OK(dist_worker_dump(w, [](void *user, const char *text, size_t) { *static_cast<std::string *>(user) = text; }, &dump));
    CHECK_CONTAINS(dump.c_str(), "31 unfinished tasks");
    std::string last = "task " + std::to_string(fan.readers.back()) + " 'closure' is waiting\n  it waits for event ";
    CHECK_CONTAINS(dump.c_str(), (last + std::to_string(fan.writers[0]) + ", which writes 1 bytes").c_str());
    w.complete(fan.writers[0]);
    CHECK_OK(w.drain());
}

CASE(a_trace_has_every_dependency_between_the_tasks) {
    for (Way way : {Way::Direct, Way::Nested, Way::Captured}) {
        Worker w;
        char *cells = w.alloc<char>(200), summary[4096] = "";
        CHECK_OK(dist_worker_trace_start(w, 0));
        auto submit_all = [&] {
            for (size_t at = 0; at < 200; at++) w.submit(checking(THREAD, cells, pieces_then_readers(at, 200), 1));
        };
        CHECK_OK(run_held(w, way, cells, 200, submit_all, [] {}));
        int file = memfd_create("trace", 0);
        CHECK_OK(dist_worker_trace_write(w, DIST_TRACE_SUMMARY, ("/proc/self/fd/" + std::to_string(file)).c_str()));
        CHECK(pread(file, summary, sizeof summary - 1, 0) > 0);
        close(file);
        // Each writer follows the first task, and each reader every writer.
        CHECK_CONTAINS(summary, "dependencies   10100\n");
    }
}

CASE(a_task_with_retries_and_many_arguments_is_checked_exactly) {
    Worker w;
    char *cells = w.alloc<char>(4000);
    Task task = nop(THREAD).retries(1);
    for (size_t at = 0; at < 1000; at++) task.args.push_back(tile(cells + at, 1, 4, 1000, at % 2 ? DIST_IN : DIST_OUT));
    CHECK_OK(w.run(task));
    task.args.push_back(out(cells + 3000 + 777));
    CHECK_ERROR(w.try_submit(task), DIST_INVALID_ARGUMENT, "it writes bytes that it reads in argument 777");
}

CASE(a_launch_reads_only_the_bytes_that_its_tasks_have_not_written_first) {
    Worker w;
    char *cells = w.alloc<char>(64);
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    w.submit(nop(THREAD, {tile(cells, 4, 4, 16, DIST_OUT)}));
    w.submit(nop(THREAD, {inout(cells, 32)}));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    for (size_t at = 0; at < 64; at++) {
        DistTaskId launch = 0;
        w.submit(failing(THREAD, {out(cells + at)}));
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, &launch));
        CHECK_STATUS(w.wait(launch), at < 32 && at % 16 >= 4 ? DIST_CANCELLED : DIST_OK);
        CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    }
    dist_graph_destroy(graph);
}
