#include "probes.hpp"

#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>

#include "bare.hpp"
#include "graphs.hpp"
#include "launches.hpp"
#include "nested.hpp"
#include "submitters.hpp"
#include "temporaries.hpp"
#include "worker.hpp"

namespace {

Pool pool_of_children(Options &options, size_t default_workers) {
    const Pool pool(options, mode_or(options, "children"), default_workers);
    if (pool.type == DIST_WORKER_THREAD) options.refuse(options.name + " needs child processes");
    return pool;
}

void sleep_seconds(double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

uint64_t &first_cell(const DistCall *call) { return static_cast<Cell *>(call->args[0].ptr)->value; }

int32_t increment(const DistCall *call) {
    first_cell(call)++;
    return 0;
}

uint64_t sum(const Cell *cells, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total += cells[i].value;
    return total;
}

void roundtrip(Options &options) {
    constexpr size_t BATCHES = 15;
    const Pool pool = pool_of_children(options, 1);
    const size_t trips = options.count("trips", 100'000), each = trips / BATCHES + 1;
    options.refuse_unread();

    const double line_before = line_round_trip_ns(trips);
    {
        Worker worker(pool, {increment});
        Cell *cell = worker.allocate<Cell>(1);
        DistArg arg = make_arg(cell, sizeof *cell, DIST_INOUT);
        const DistTask task = worker.task(0, &arg, 1);
        report("ns_per_task", time_per_task(BATCHES, each, [&] {
                   for (size_t i = 0; i < each; i++)
                       check(dist_worker_wait(worker, worker.submit(task), 0));
               }));
        expect(cell->value, (BATCHES + 1) * each);
    }
    report("line_ns", (line_before + line_round_trip_ns(trips)) / 2);
}

int32_t increment_own(const DistCall *call) {
    static_cast<Cell *>(call->args[0].ptr)[call->rank].value++;
    return 0;
}

/// One group after another, each submitted and waited for, as a parallel region is.
void group(Options &options) {
    const Pool pool(options, mode_or(options, "threads"));
    const size_t members = options.count("members", pool.workers);
    const size_t groups = options.count("groups", 500), samples = options.count("samples", 9);
    options.refuse_unread();

    Worker worker(pool, {increment_own});
    Cell *cells = worker.allocate<Cell>(members);
    DistArg arg = make_arg(cells, members * sizeof(Cell), DIST_INOUT);
    DistTask task = worker.task(0, &arg, 1);
    task.group_size = uint32_t(members);
    const double time = time_per_task(samples, groups, [&] {
        for (size_t i = 0; i < groups; i++) check(dist_worker_wait(worker, worker.submit(task), 0));
    });
    for (size_t i = 0; i < members; i++) expect(cells[i].value, groups * (samples + 1));
    report("ns_per_task", time);
}

void startup(Options &options) {
    const Pool pool = pool_of_children(options, 4);
    const size_t samples = options.count("samples", 30);
    options.refuse_unread();

    // The warm-up shows that a worker started in this way has all its children.
    {
        Worker worker(pool, {increment});
        Cell *cell = worker.allocate<Cell>(1);
        DistArg arg = make_arg(cell, sizeof *cell, DIST_INOUT);
        DistTask task = worker.task(0, &arg, 1);
        task.flags = DIST_TASK_PINNED;
        for (; task.worker_index < pool.workers; task.worker_index++) worker.submit(task);
        worker.drain();
        expect(cell->value, pool.workers);
    }
    std::vector<double> ours, bare;
    for (size_t i = 0; i < samples; i++) {
        bare.push_back(fork_and_wait_ns(pool.workers));
        const uint64_t start = now_ns();
        {
            const Worker worker(pool, {increment});
        }
        ours.push_back(double(now_ns() - start));
    }
    report("startup_us", median(ours) / 1e3);
    report("fork_us", median(bare) / 1e3);
}

int32_t nap(const DistCall *call) {
    sleep_seconds(params_of<double>(call));
    return increment(call);
}

/// The CPU time that the processes with these clocks use during `body`, in percent of one core.
template <class Body>
double cpu_percent(const std::vector<clockid_t> &clocks, Body body) {
    const auto cpu_ns = [&] {
        double total = 0;
        for (clockid_t clock : clocks) {
            timespec time;
            if (clock_gettime(clock, &time)) fail("cannot read a process's CPU time");
            total += double(time.tv_sec) * 1e9 + double(time.tv_nsec);
        }
        return total;
    };
    const double before = cpu_ns();
    const uint64_t start = now_ns();
    body();
    return 100 * (cpu_ns() - before) / double(now_ns() - start);
}

void idle(Options &options) {
    constexpr size_t BURST = 1000;
    const Pool pool(options, mode_or(options, "threads"));
    const double seconds = options.number("seconds", 1);
    options.refuse_unread();

    Worker worker(pool, {increment, nap});
    std::vector<clockid_t> clocks{CLOCK_PROCESS_CPUTIME_ID};
    for (uint32_t i = 0; pool.type != DIST_WORKER_THREAD && i < pool.workers; i++) {
        int32_t pid;
        check(dist_worker_child_pid(worker, pool.type, i, &pid));
        if (clock_getcpuclockid(pid, &clocks.emplace_back())) fail("a child has no CPU clock");
    }
    Cell *cells = worker.allocate<Cell>(BURST);
    DistArg arg;
    for (size_t i = 0; i < BURST; i++) {
        arg = make_arg(cells + i, sizeof(Cell), DIST_INOUT);
        worker.submit(worker.task(0, &arg, 1));
    }
    worker.drain();
    report("idle_percent", cpu_percent(clocks, [&] { sleep_seconds(seconds); }));
    report("waiting_percent", cpu_percent(clocks, [&] {
               worker.submit(with_params(worker.task(1, &arg, 1), seconds));
               worker.drain();
           }));
    expect(sum(cells, BURST), BURST + 1);
}

/// Notes the time outside its arguments, since what a failed task writes there is unspecified.
int32_t die(const DistCall *call) {
    // Long enough for the waiter to stop spinning and go to sleep.
    sleep_seconds(0.003);
    params_of<Cell *>(call)->value = now_ns();
    return raise(SIGKILL);
}

void death(Options &options) {
    const Pool pool = pool_of_children(options, 1);
    const size_t kills = options.count("kills", 200);
    options.refuse_unread();

    Worker worker(pool, {increment, die});
    Cell *survivals = worker.allocate<Cell>(1), *died_at = worker.allocate<Cell>(1);
    DistArg arg = make_arg(survivals, sizeof(Cell), DIST_INOUT);
    std::vector<double> delays;
    for (size_t i = 0; i < kills; i++) {
        const DistTaskId task = worker.submit(with_params(worker.task(1, nullptr, 0), died_at));
        expect(dist_worker_wait(worker, task, 0), DIST_WORKER_DIED);
        delays.push_back(double(now_ns() - died_at->value) / 1e6);
        expect(dist_worker_drain(worker), DIST_WORKER_DIED);
        worker.submit(worker.task(0, &arg, 1));
        worker.drain();
    }
    expect(survivals->value, kills);
    report("median_ms", median(delays));
    report("worst_ms", *std::max_element(delays.begin(), delays.end()));
}

/// Tasks with no output of their own add to a cell of the worker that runs them.
uint64_t &tally(const DistCall *call) { return params_of<Cell *>(call)[call->worker_index].value; }

int32_t tally_address(const DistCall *call) {
    tally(call) += uintptr_t(call->args[0].ptr);
    return 0;
}

int32_t tally_value(const DistCall *call) {
    tally(call) += first_cell(call);
    return 0;
}

/// Each task writes an address that no task has named before, with no memory behind it.
void tokens(Options &options) {
    const Pool pool(options, mode_or(options, "threads"));
    const size_t tasks = options.count("tasks", 10'000'000);
    options.refuse_unread();

    Worker worker(pool, {tally_address});
    Cell *tallies = worker.allocate<Cell>(pool.workers);
    DistArg arg = make_arg(nullptr, 8, DIST_OUT);
    arg.flags = DIST_ARG_NO_COPY;
    const DistTask task = with_params(worker.task(0, &arg, 1), tallies);
    uint64_t expected = 0;
    const uint64_t start = now_ns();
    for (uintptr_t i = 1; i <= tasks; i++) {
        arg.ptr = reinterpret_cast<void *>(i * 64);
        expected += i * 64;
        worker.submit(task);
    }
    worker.drain();
    const uint64_t elapsed = now_ns() - start;
    expect(sum(tallies, pool.workers), expected);
    report("ns_per_task", double(elapsed) / double(tasks));
    report("peak_rss_mib", peak_rss_mib());
}

/// The options of the cases in which something grows to `size` while the tasks stay as many.
struct Growth {
    Pool pool;
    size_t size, tasks, samples;

    explicit Growth(Options &options)
        : pool(options, mode_or(options, "threads")),
          size(options.count("size", 1000)),
          tasks(options.count("tasks", 100'000, size)),
          samples(options.count("samples", 3)) {
        options.refuse_unread();
    }
};

/// Tasks that update each of `args` in turn.
void cycle_over(const Growth &growth, Worker &worker, const std::vector<DistArg> &args) {
    const size_t laps = growth.tasks / args.size();
    DistArg arg;
    const DistTask task = worker.task(0, &arg, 1);
    const double time = time_per_task(growth.samples, laps * args.size(), [&] {
        for (size_t lap = 0; lap < laps; lap++)
            for (const DistArg &next : args) {
                arg = next;
                worker.submit(task);
            }
        worker.drain();
    });
    for (const DistArg &each : args)
        expect(static_cast<Cell *>(each.ptr)->value, laps * (growth.samples + 1));
    report("ns_per_task", time);
}

void buffers(Options &options) {
    const Growth growth(options);
    Worker worker(growth.pool, {increment});
    std::vector<DistArg> args(growth.size);
    for (DistArg &arg : args) arg = make_arg(worker.allocate<Cell>(1), sizeof(Cell), DIST_INOUT);
    cycle_over(growth, worker, args);
}

/// The tiles are the columns of one matrix, so their rows interleave.
void rows(Options &options) {
    constexpr size_t COLUMNS = 16;
    const Growth growth(options);
    Worker worker(growth.pool, {increment});
    Cell *matrix = worker.allocate<Cell>(growth.size * COLUMNS);
    std::vector<DistArg> args;
    for (size_t column = 0; column < COLUMNS; column++) {
        DistArg &tile = args.emplace_back(make_arg(matrix + column, sizeof(Cell), DIST_INOUT));
        tile.rows = growth.size;
        tile.stride = COLUMNS * sizeof(Cell);
    }
    cycle_over(growth, worker, args);
}

/// A writer after every `size` readers. An event holds all of them back until the last is
/// submitted; otherwise readers would end as fast as they came, and few would be live at once.
void readers(Options &options) {
    Growth growth(options);
    const size_t groups = growth.tasks / growth.size, tasks = groups * (growth.size + 1);
    growth.pool.window = std::max(growth.pool.window, 2 * tasks);
    Worker worker(growth.pool, {increment, tally_value});
    Cell *cell = worker.allocate<Cell>(1), *tallies = worker.allocate<Cell>(growth.pool.workers);
    DistArg read = make_arg(cell, sizeof(Cell), DIST_IN);
    DistArg write = make_arg(cell, sizeof(Cell), DIST_INOUT);
    const DistTask writer = worker.task(0, &write, 1);
    const DistTask reader = with_params(worker.task(1, &read, 1), tallies);
    DistTask event{};
    event.size = sizeof event;
    event.args = &write;
    event.num_args = 1;
    const double time = time_per_task(growth.samples, tasks, [&] {
        DistTaskId gate;
        check(dist_worker_submit_event(worker, &event, &gate));
        for (size_t group = 0; group < groups; group++) {
            worker.submit(writer);
            for (size_t i = 0; i < growth.size; i++) worker.submit(reader);
        }
        check(dist_worker_complete_event(worker, gate, nullptr));
        worker.drain();
    });
    const uint64_t writes = groups * (growth.samples + 1);
    expect(sum(tallies, growth.pool.workers), growth.size * writes * (writes + 1) / 2);
    report("ns_per_task", time);
}

/// A job that is made, waited for and ended with no task, and a chain of tasks with and without one.
void jobs(Options &options) {
    const Pool pool(options, mode_or(options, "threads"));
    const size_t count = options.count("tasks", 100000), samples = options.count("samples", 9);
    options.refuse_unread();

    Worker worker(pool, {increment});
    Cell *cell = worker.allocate<Cell>(1);
    DistArg arg = make_arg(cell, sizeof(Cell), DIST_INOUT);
    DistTask task = worker.task(0, &arg, 1);
    const auto in_job = [&](size_t tasks) {
        check(dist_job_create(worker, nullptr, &task.job));
        for (size_t i = 0; i < tasks; i++) worker.submit(task);
        check(dist_job_wait(task.job, 0));
        dist_job_destroy(task.job);
    };
    report("ns_per_task", time_per_task(samples, count, [&] {
               for (size_t i = 0; i < count; i++) worker.submit(task);
               worker.drain();
           }));
    report("ns_per_task_in_job", time_per_task(samples, count, [&] { in_job(count); }));
    report("ns_per_job", time_per_task(samples, count, [&] {
               for (size_t i = 0; i < count; i++) in_job(0);
           }));
    expect(cell->value, 2 * count * (samples + 1));
}

struct Awaited {
    DistTaskId event;
    std::atomic<size_t> *started;
};

int32_t await_event(const DistCall *call) {
    ++*params_of<Awaited>(call).started;
    return dist_worker_wait(dist_call_worker(call), params_of<Awaited>(call).event, 0);
}

/// `size` thread tasks each wait for an event of their own, and the events are completed in turn.
void blocked(Options &options) {
    const Pool pool(options, "threads");
    const size_t size = options.count("size", 1000);
    options.refuse_unread();

    Worker worker(pool, {await_event});
    std::atomic<size_t> started{0};
    std::vector<DistTaskId> events(size), tasks(size);
    for (size_t i = 0; i < size; i++) {
        check(dist_worker_submit_event(worker, nullptr, &events[i]));
        tasks[i] = worker.submit(with_params(worker.task(0, nullptr, 0), Awaited{events[i], &started}));
    }
    do sleep_seconds(0.05);
    while (started < size);
    const uint64_t start = now_ns();
    for (size_t i = 0; i < size; i++) {
        check(dist_worker_complete_event(worker, events[i], nullptr));
        check(dist_worker_wait(worker, tasks[i], 0));
    }
    report("ns_per_task", double(now_ns() - start) / double(size));
}

}  // namespace

Probe find_probe(const std::string &name) {
    const std::map<std::string, Probe> probes{
        {"roundtrip", roundtrip}, {"startup", startup}, {"idle", idle},       {"death", death},
        {"tokens", tokens},       {"buffers", buffers}, {"readers", readers}, {"rows", rows},
        {"jobs", jobs},           {"blocked", blocked}, {"launches", benchmark_launches},
        {"group", group},
        {"fib", benchmark_nested},
        {"queens", benchmark_nested},
        {"scope", benchmark_scope},
        {"temporaries", benchmark_temporaries},
        {"submitters", benchmark_submitters},
    };
    const auto found = probes.find(name);
    return found == probes.end() ? nullptr : found->second;
}
