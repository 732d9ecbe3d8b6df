#include "graphs.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cholesky.hpp"
#include "sparse_lu.hpp"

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

/// Places in a row. Those outside it are left out.
using Places = std::vector<int64_t>;
/// What task `x` of a step reads in the row before. A step has no task `x` if that is nothing.
using Pattern = Places (*)(int64_t step, int64_t x, int64_t width);

Places stencil(int64_t, int64_t x, int64_t width) { return {(x + width - 1) % width, x, (x + 1) % width}; }

/// The distance doubles with each step, and starts again when it would reach the width.
Places fft(int64_t step, int64_t x, int64_t width) {
    const int64_t distance = int64_t{1} << step % int64_t(std::ceil(std::log2(width)));
    return {x - distance, x, x + distance};
}

/// The number of tasks in a step doubles until it is the width.
Places fanout(int64_t step, int64_t x, int64_t) { return step < 32 && x >> step ? Places{} : Places{x / 2}; }

Places nearest(int64_t, int64_t x, int64_t) { return {x - 2, x - 1, x, x + 1, x + 2}; }

/// Five places at even distances, of which the last four shift with a period of three steps.
Places spread(int64_t step, int64_t x, int64_t width) {
    Places places{x};
    for (int64_t i = 1; i < 5; i++) places.push_back((x + i * width / 5 + step % 3) % width);
    return places;
}

Places all_to_all(int64_t, int64_t, int64_t width) {
    Places places(width);
    std::iota(places.begin(), places.end(), 0);
    return places;
}

/// Two rows; each step reads one and overwrites the other.
void add_rows(Graph &graph, size_t tasks, size_t steps, size_t width, Pattern pattern) {
    graph.num_buffers = 2 * width;
    std::vector<size_t> inputs;
    for (size_t i = 0; graph.tasks.size() < tasks; i++) {
        const size_t x = i % width, from = i / width % 2 * width, to = width - from;
        inputs.clear();
        for (int64_t place : pattern(int64_t(i / width), int64_t(x), int64_t(width)))
            if (size_t(place) < width) inputs.push_back(from + size_t(place));
        if (inputs.size() > MAX_INPUTS) fail("a task reads at most " + std::to_string(MAX_INPUTS) + " cells");
        if (!inputs.empty()) graph.add(SET, steps, to + x, inputs);
    }
}

/// One sweep after another over a square. A cell is updated from those above it and to its left.
void add_wavefronts(Graph &graph, size_t tasks, size_t steps, size_t side) {
    graph.num_buffers = side * side;
    for (size_t i = 0; i < tasks; i++) {
        const size_t cell = i % graph.num_buffers;
        std::vector<size_t> inputs;
        if (cell >= side) inputs.push_back(cell - side);
        if (cell % side) inputs.push_back(cell - 1);
        graph.add(UPDATE, steps, cell, inputs);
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

void Graph::add(Kernel kernel, size_t size, size_t output, const std::vector<size_t> &inputs) {
    const Params params{uint32_t(tasks.size()), uint32_t(size), kernel, uint32_t(inputs.size())};
    Task task{params, uint32_t(output), {}};
    std::copy(inputs.begin(), inputs.end(), task.inputs);
    tasks.push_back(task);
}

void execute(Params params, void *output, void *const *inputs) {
    if (params.kernel >= LU)
        return (params.kernel >= POTRF ? execute_tile : execute_block)(params, output, inputs);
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
        add_rows(graph, tasks, steps, options.count("width", 16, 3), stencil);
    else if (name == "fft")
        add_rows(graph, tasks, steps, options.count("width", 16, 2), fft);
    else if (name == "fanout")
        add_rows(graph, tasks, steps, options.count("width", 16), fanout);
    else if (name == "nearest")
        add_rows(graph, tasks, steps, options.count("width", 16), nearest);
    else if (name == "spread")
        add_rows(graph, tasks, steps, options.count("width", 16, 15), spread);
    else if (name == "all_to_all")
        add_rows(graph, tasks, steps, options.count("width", MAX_INPUTS), all_to_all);
    else if (name == "wavefront")
        add_wavefronts(graph, tasks, steps, options.count("side", 32));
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
