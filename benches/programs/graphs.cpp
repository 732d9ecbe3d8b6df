#include "graphs.hpp"

#include <algorithm>
#include <random>

#include "cholesky.hpp"

namespace {

/// Folding values in a different order gives a different result.
uint64_t fold(uint64_t state, uint64_t value) {
    state = (state + value) * 0x9e3779b97f4a7c15;
    return state ^ (state >> 32);
}

/// Each step needs the one before and touches no memory, so its time does not depend on the cache.
uint64_t compute(uint64_t state, size_t steps) {
    for (size_t step = 0; step < steps; step++) state = fold(state, 1);
    return state;
}

void add_cycle(Graph &graph, size_t tasks, size_t steps, size_t cells) {
    graph.num_buffers = cells;
    for (size_t i = 0; i < tasks; i++) graph.add(UPDATE, steps, i % cells);
}

/// Two rows that wrap around; each step reads one and overwrites the other.
void add_stencil(Graph &graph, size_t tasks, size_t steps, size_t width) {
    graph.num_buffers = 2 * width;
    for (size_t i = 0; i < tasks; i++) {
        const size_t x = i % width, from = i / width % 2 * width, to = width - from;
        graph.add(SET, steps, to + x,
                  {from + (x + width - 1) % width, from + x, from + (x + 1) % width});
    }
}

/// One binary tree after another, level by level from the leaves. The root accumulates.
void add_trees(Graph &graph, size_t tasks, size_t steps, size_t leaves) {
    const size_t nodes = graph.num_buffers = 2 * leaves - 1;
    for (size_t i = 0; i < tasks; i++) {
        const size_t node = nodes - 1 - i % nodes;
        if (2 * node + 1 >= nodes)
            graph.add(SET, steps, node);
        else
            graph.add(node ? SET : UPDATE, steps, node, {2 * node + 1, 2 * node + 2});
    }
}

void add_random(Graph &graph, size_t tasks, size_t steps, size_t cells) {
    graph.num_buffers = cells;
    std::mt19937 random(1);
    while (graph.tasks.size() < tasks) {
        const size_t output = random() % cells, a = random() % cells, b = random() % cells;
        if (output != a && output != b && a != b) graph.add(UPDATE, steps, output, {a, b});
    }
}

}  // namespace

void Graph::add(Kernel kernel, size_t size, size_t output, std::initializer_list<size_t> inputs) {
    const Params params{uint32_t(tasks.size()), uint32_t(size), kernel, uint32_t(inputs.size())};
    Task task{params, uint32_t(output), {}};
    std::copy(inputs.begin(), inputs.end(), task.inputs);
    tasks.push_back(task);
}

void execute(Params params, void *output, void *const *inputs) {
    if (params.kernel >= POTRF) return execute_tile(params, output, inputs);
    uint64_t &result = static_cast<Cell *>(output)->value;
    uint64_t state = fold(params.kernel == UPDATE ? result : 0, params.id + uint64_t{1});
    for (size_t i = 0; i < params.num_inputs; i++)
        state = fold(state, static_cast<const Cell *>(inputs[i])->value);
    result = compute(state, params.size);
}

Graph cell_graph(Options &options, size_t steps) {
    Graph graph;
    const size_t tasks = options.count("tasks", 65536);
    const std::string &name = options.name;
    if (name == "independent")
        add_cycle(graph, tasks, steps, options.count("cells", 4096));
    else if (name == "fresh")
        add_cycle(graph, tasks, steps, tasks);
    else if (name == "chain")
        add_cycle(graph, tasks, steps, 1);
    else if (name == "stencil")
        add_stencil(graph, tasks, steps, options.count("width", 16, 3));
    else if (name == "tree")
        add_trees(graph, tasks, steps, options.count("leaves", 512, 2));
    else if (name == "random")
        add_random(graph, tasks, steps, options.count("cells", 1024, 3));
    else
        options.refuse("no case is called " + name);
    return graph;
}

double calibrate_step_ns() {
    constexpr uint32_t STEPS = 100'000;
    Cell cell{};
    std::vector<double> times;
    for (int i = 0; i < 15; i++) {
        const uint64_t start = now_ns();
        execute({0, STEPS, UPDATE, 0}, &cell, nullptr);
        // Keeps the result, and so the work, between the two readings of the clock.
        asm volatile("" : : "r"(cell.value) : "memory");
        times.push_back(double(now_ns() - start) / STEPS);
    }
    return median(times);
}
