#include "submitters.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "graphs.hpp"
#include "worker.hpp"

namespace {

constexpr size_t CELLS = 256;

int32_t increment(const DistCall *call) {
    static_cast<Cell *>(call->args[0].ptr)->value++;
    return 0;
}

/// Threads sleep here until all have come, and then spin until all are awake again.
class Barrier {
public:
    explicit Barrier(size_t threads) : threads_(threads) {
        pthread_barrier_init(&barrier_, nullptr, unsigned(threads));
    }
    ~Barrier() { pthread_barrier_destroy(&barrier_); }

    void wait() {
        pthread_barrier_wait(&barrier_);
        const size_t all_awake = (awake_++ / threads_ + 1) * threads_;
        while (awake_ < all_awake) {}
    }

private:
    const size_t threads_;
    pthread_barrier_t barrier_;
    std::atomic<size_t> awake_{0};
};

struct Interval {
    uint64_t start, end;
};

/// One sample of one client. If its tasks are `held`, an event keeps them from running until all
/// clients have submitted theirs, and only the submits are timed. Otherwise their wait is too.
Interval serve(Worker &worker, Barrier &barrier, Cell *cells, size_t tasks, bool held) {
    DistArg arg = make_arg(cells, CELLS * sizeof(Cell), DIST_INOUT);
    DistTask task = worker.task(0, &arg, 1), event{};
    check(dist_job_create(worker, nullptr, &task.job));
    event.size = sizeof event;
    event.args = &arg;
    event.num_args = 1;
    DistTaskId gate = 0;
    if (held) check(dist_worker_submit_event(worker, &event, &gate));
    arg.bytes = sizeof(Cell);

    barrier.wait();
    const uint64_t start = now_ns();
    for (size_t i = 0; i < tasks; i++) {
        arg.ptr = cells + i % CELLS;
        worker.submit(task);
    }
    const uint64_t submitted = now_ns();
    if (held) {
        barrier.wait();
        check(dist_worker_complete_event(worker, gate, nullptr));
    }
    check(dist_job_wait(task.job, 0));
    const uint64_t end = held ? submitted : now_ns();
    dist_job_destroy(task.job);
    return {start, end};
}

}  // namespace

void benchmark_submitters(Options &options) {
    Pool pool(options, mode_or(options, "threads"));
    const size_t clients = options.count("clients", 2), samples = options.count("samples", 15);
    const size_t laps = options.count("tasks", 16384, CELLS) / CELLS, tasks = laps * CELLS;
    const bool held = options.count("held", 1, 0);
    options.refuse_unread();
    if (held) pool.window = std::max(pool.window, 2 * clients * tasks);

    Worker worker(pool, {increment});
    Barrier barrier(clients);
    // By sample, and then by client. The first sample is the warm-up.
    std::vector<std::vector<Interval>> intervals(samples + 1, std::vector<Interval>(clients));
    std::vector<std::thread> threads;
    for (size_t client = 0; client < clients; client++)
        threads.emplace_back([&, client] {
            Cell *cells = worker.allocate<Cell>(CELLS);
            for (auto &sample : intervals) sample[client] = serve(worker, barrier, cells, tasks, held);
            for (size_t i = 0; i < CELLS; i++) expect(cells[i].value, laps * (samples + 1));
        });
    for (std::thread &thread : threads) thread.join();

    std::vector<double> times;
    for (size_t sample = 1; sample <= samples; sample++) {
        Interval all{UINT64_MAX, 0};
        for (const Interval &each : intervals[sample])
            all = {std::min(all.start, each.start), std::max(all.end, each.end)};
        times.push_back(double(all.end - all.start) / double(clients * tasks));
    }
    report("ns_per_task", median(times));
}
