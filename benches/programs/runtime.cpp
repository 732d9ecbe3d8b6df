#include "runtime.hpp"

#include <algorithm>
#include <cstring>

#include "cholesky.hpp"
#include "sparse_lu.hpp"

namespace {

constexpr double MAX_RESIDUAL = 1e-13;

class Samples {
public:
    Samples(Options &options, size_t default_limit)
        : limit(options.count("samples", default_limit)),
          budget_ns_(options.number("seconds", 0.05) * 1e9) {}

    const size_t limit;

    bool wanted() const { return times_.empty() || (times_.size() < limit && budget_ns_ > 0); }
    size_t taken() const { return times_.size(); }
    double ns_per_task() const { return median(times_); }

    void take(Runtime &runtime, const Graph &graph, Run run) {
        runtime.before_sample();
        const uint64_t start = now_ns();
        runtime.run(graph, run);
        const double elapsed = double(now_ns() - start);
        runtime.after_sample(run.count * run.repeat);
        budget_ns_ -= elapsed;
        times_.push_back(elapsed / double(run.count * run.repeat));
    }

private:
    double budget_ns_;
    std::vector<double> times_;
};

void benchmark_cells(Options &options, Runtime &runtime) {
    const double work_ns = options.number("work", 0);
    const double step_ns = work_ns > 0 ? calibrate_step_ns() : 1;
    const size_t steps = size_t(work_ns / step_ns);
    if (steps > MAX_TASK_SIZE) options.refuse("work is too long");
    const Graph graph = cell_graph(options, steps);
    // Addresses stay new only if the warm-up and each sample have cells of their own.
    const bool fresh = options.name == "fresh";
    const size_t repeat = fresh ? 1 : options.count("repeat", 1);
    Samples samples(options, fresh ? 3 : 1'000'000);
    options.refuse_unread();

    const size_t advance = fresh ? graph.bytes() : 0;
    const size_t bytes = graph.bytes() + advance * samples.limit;
    const auto nth_run = [&](char *memory, size_t n) {
        return Run{memory + n * advance, graph.tasks.size(), n ? repeat : 1};
    };
    char *memory = runtime.start(graph, bytes);
    std::memset(memory, 0, bytes);
    runtime.run(graph, nth_run(memory, 0));
    while (samples.wanted()) samples.take(runtime, graph, nth_run(memory, samples.taken() + 1));
    const double rss_mib = peak_rss_mib();

    Serial serial;
    char *expected = serial.start(graph, bytes);
    for (size_t n = 0; n <= samples.taken(); n++) serial.run(graph, nth_run(expected, n));
    if (std::memcmp(memory, expected, bytes)) fail("the result differs from the serial order's");

    report("ns_per_task", samples.ns_per_task());
    if (steps) report("work_ns", double(steps) * step_ns);
    report("peak_rss_mib", rss_mib);
}

/// Factors `matrix` again and again, and gives the time of one factorisation.
template <class Matrix>
double factor(Options &options, Runtime &runtime, const Matrix &matrix) {
    Samples samples(options, 1'000'000);
    options.refuse_unread();

    const Graph graph = matrix.graph();
    const size_t tasks = graph.tasks.size();
    char *memory = runtime.start(graph, graph.bytes());
    double *tiles = reinterpret_cast<double *>(memory);
    matrix.fill(tiles);
    // The warm-up has as many tasks as there are tiles.
    runtime.run(graph, {memory, graph.num_buffers, 1});
    double residual = 0;
    while (samples.wanted()) {
        matrix.fill(tiles);
        samples.take(runtime, graph, {memory, tasks, 1});
        residual = matrix.residual(tiles);
        if (!(residual < MAX_RESIDUAL)) {
            report("residual", residual);
            fail("the factor is wrong");
        }
    }
    report("ns_per_task", samples.ns_per_task());
    report("residual", residual);
    return samples.ns_per_task() * double(tasks);
}

}  // namespace

void Serial::run(const Graph &graph, Run run) {
    for (size_t pass = 0; pass < run.repeat; pass++)
        for (size_t i = 0; i < run.count; i++)
            execute_at(graph.tasks[i], run.base, graph.buffer_bytes);
}

void benchmark_graph(Options &options, Runtime &runtime) {
    if (options.name == "cholesky") {
        const size_t n = options.count("n", 4096);
        const double time = factor(options, runtime, Cholesky(n, options.count("tile", 128)));
        report("gflops", double(n) * double(n) * double(n) / 3 / time);
    } else if (options.name == "sparse_lu") {
        const size_t blocks = options.count("blocks", 48);
        report("total_ms", factor(options, runtime, SparseLu(blocks, options.count("tile", 16))) / 1e6);
    } else {
        benchmark_cells(options, runtime);
    }
}
