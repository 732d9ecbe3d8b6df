#include "loops.hpp"

#include <algorithm>

namespace {

/// The median nanoseconds of one `run`, over samples of `repeat` runs that take `seconds` in all.
double time_runs(double seconds, size_t repeat, const std::function<void()> &run) {
    std::vector<double> samples;
    const uint64_t end = now_ns() + uint64_t(seconds * 1e9);
    for (size_t i = 0; i < repeat; i++) run();
    do {
        const uint64_t start = now_ns();
        for (size_t i = 0; i < repeat; i++) run();
        samples.push_back(double(now_ns() - start) / double(repeat));
    } while (now_ns() < end);
    return median(samples);
}

}  // namespace

__attribute__((noinline)) void transform(const double *x, double *y, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double value = x[i];
        for (int round = 0; round < 32; round++) value = value * 0.999 + 0.5;
        y[i] = value;
    }
}

void time_loop(Options &options, double *x, double *y, size_t indices, const std::function<void()> &loop) {
    const double seconds = options.number("seconds", 0.1);
    options.refuse_unread();
    for (size_t i = 0; i < indices; i++) x[i] = double(i);
    std::vector<double> expected(indices);
    const size_t repeat = std::max<size_t>(1, 20000 / indices);
    report("plain_ns", time_runs(seconds / 8, repeat, [&] { transform(x, expected.data(), indices); }));
    report("ns_per_task", time_runs(seconds, repeat, loop));
    if (!std::equal(expected.begin(), expected.end(), y)) fail("the loop gave a wrong result");
}

__attribute__((noinline)) void accumulate(const Accumulation &job, size_t task, double *sums) {
    for (size_t pass = 0; pass < job.passes; pass++) {
        const double part = double((task + pass) % 7);
        for (size_t cell = 0; cell < job.cells; cell++) sums[cell] += part;
    }
}

void time_accumulation(Options &options, const Accumulation &job, double *sums, const std::function<void()> &all) {
    const double seconds = options.number("seconds", 0.2);
    options.refuse_unread();
    double expected = 0;
    Accumulation one_cell = job;
    one_cell.cells = 1;
    for (size_t task = 0; task < job.tasks; task++) accumulate(one_cell, task, &expected);
    const double ns = time_runs(seconds, 1, [&] {
        std::fill_n(sums, job.cells, 0.0);
        all();
        if (size_t(std::count(sums, sums + job.cells, expected)) != job.cells) fail("a sum is wrong");
    });
    report("ns_per_task", ns / double(job.tasks));
}
