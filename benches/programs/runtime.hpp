// Times a graph on a runtime, and checks the result.
#pragma once

#include "graphs.hpp"

#define GRAPH_USAGE                                                                       \
    "graphs:  independent, random [cells=] | fresh | chain | tree [leaves=] |\n"          \
    "         stencil, fft, fanout, nearest, spread, all_to_all [width=] |\n"             \
    "         wavefront [side=], each with [tasks=] [work=NS] [repeat=];\n"               \
    "         cholesky [n=] [tile=] | sparse_lu [blocks=] [tile=]\n"                      \
    "timing:  samples are taken until [seconds=] have passed or there are [samples=] of them\n"

/// A batch of work: the first `count` tasks of the graph, `repeat` times, on the buffers at `base`.
struct Run {
    char *base;
    size_t count, repeat;
};

class Runtime {
public:
    virtual ~Runtime() = default;

    /// Starts the runtime and returns `bytes` of zeroed buffers. It is not timed.
    virtual char *start(const Graph &, size_t bytes) {
        return static_cast<char *>(map_memory(bytes, false));
    }
    /// Submits the tasks and waits for them. This is what is timed.
    virtual void run(const Graph &graph, Run run) = 0;
    /// These come before and after each timed run.
    virtual void before_sample() {}
    virtual void after_sample(size_t /*tasks*/) {}
};

/// A plain loop: the order that defines the right result.
class Serial : public Runtime {
public:
    void run(const Graph &graph, Run run) override;
};

/// Whether the graph that `options` names has a warm-up with only some of its tasks.
inline bool is_factorisation(const Options &options) {
    return options.name == "cholesky" || options.name == "sparse_lu";
}

/// Runs the graph that `options` names, and reports the median time per task.
void benchmark_graph(Options &options, Runtime &runtime);
