// The task graphs. Each is a list of tasks in submit order, and every runtime gets the same list.
#pragma once

#include "harness.hpp"

/// The buffer of an empty task: a whole cache line, so that no two share one.
struct alignas(64) Cell {
    uint64_t value;
};

enum Kernel : uint32_t { SET, UPDATE, LU, LU_ROW, LU_COLUMN, LU_UPDATE, POTRF, TRSM, SYRK, GEMM };

/// What a task is given by value. Its buffers come through the runtime.
struct Params {
    uint32_t id;
    /// Steps of the compute kernel, or the side of a tile.
    uint32_t size : 24;
    uint32_t kernel : 4;
    uint32_t num_inputs : 4;
};
constexpr size_t MAX_TASK_SIZE = (1 << 24) - 1;
constexpr size_t MAX_INPUTS = 8;

/// Buffers are numbers, and those of one task are distinct. Only `SET` does not read its output.
struct Task {
    Params params;
    uint32_t output;
    uint32_t inputs[MAX_INPUTS];
};

struct Graph {
    std::vector<Task> tasks;
    size_t num_buffers = 0;
    size_t buffer_bytes = sizeof(Cell);

    size_t bytes() const { return num_buffers * buffer_bytes; }
    void add(Kernel kernel, size_t size, size_t output, const std::vector<size_t> &inputs = {});
};

/// The body of every task. It is compiled once, so all runtimes run the same machine code.
void execute(Params params, void *output, void *const *inputs);

/// Runs a task whose buffers lie one after another from `base`.
inline void execute_at(const Task &task, char *base, size_t buffer_bytes) {
    void *inputs[MAX_INPUTS];
    for (size_t i = 0; i < task.params.num_inputs; i++) inputs[i] = base + task.inputs[i] * buffer_bytes;
    execute(task.params, base + task.output * buffer_bytes, inputs);
}

/// The graph over cells that `options` names, with `steps` of computation in each task.
Graph cell_graph(Options &options, size_t steps);
/// Measures the time of one step of the compute kernel.
double calibrate_step_ns();
