// What the programs that time loops and reductions share: the work, the timing and the check.
#pragma once

#include <functional>

#include "harness.hpp"

#define LOOPS_USAGE                                                                  \
    "cases:   loop [indices=] [workers=] [seconds=]: one loop after another\n"       \
    "         accumulate [tasks=] [cells=] [passes=] [workers=] [seconds=]: tasks that add to one buffer\n"

/// The body of the loop: `y[i]` gets a value that takes some tens of nanoseconds to find from `x[i]`.
void transform(const double *x, double *y, size_t count);

/// Times `loop`, which applies `transform` to all of `x` and `y`, and a plain call. Checks `y`.
void time_loop(Options &options, double *x, double *y, size_t indices, const std::function<void()> &loop);

struct Accumulation {
    explicit Accumulation(Options &options)
        : tasks(options.count("tasks", 4000)), cells(options.count("cells", 4096)), passes(options.count("passes", 16)) {}

    size_t tasks, cells, passes;
};

/// Adds the part of `task` to each of the cells. The parts are whole numbers, so any order gives the same sums.
void accumulate(const Accumulation &job, size_t task, double *sums);

/// Times `all`, which accumulates every task of `job` into the zeroed `sums`. Checks those.
void time_accumulation(Options &options, const Accumulation &job, double *sums, const std::function<void()> &all);
