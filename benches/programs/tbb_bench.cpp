// The graphs as oneTBB flow graphs. TBB finds no dependencies, so it is given the edges.
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/global_control.h>

#include <algorithm>
#include <deque>
#include <optional>

#include "runtime.hpp"

namespace {

namespace flow = oneapi::tbb::flow;
using Predecessors = std::vector<std::vector<uint32_t>>;

Predecessors find_predecessors(const Graph &graph) {
    struct History {
        std::optional<uint32_t> writer;
        std::vector<uint32_t> readers;
    };
    std::vector<History> buffers(graph.num_buffers);
    Predecessors all;
    for (const Task &task : graph.tasks) {
        History &output = buffers[task.output];
        std::vector<uint32_t> before = std::move(output.readers);
        // Readers follow the last writer, which makes an edge from it redundant.
        if (before.empty() && output.writer) before.push_back(*output.writer);
        output = {task.params.id, {}};
        for (size_t i = 0; i < task.params.num_inputs; i++) {
            History &input = buffers[task.inputs[i]];
            if (input.writer) before.push_back(*input.writer);
            input.readers.push_back(task.params.id);
        }
        std::sort(before.begin(), before.end());
        before.erase(std::unique(before.begin(), before.end()), before.end());
        all.push_back(std::move(before));
    }
    return all;
}

template <class Policy>
class FlowGraph {
public:
    FlowGraph(const Graph &graph, const Predecessors &predecessors) {
        for (size_t i = 0; i < graph.tasks.size(); i++) {
            const auto body = [this, task = graph.tasks[i],
                               bytes = graph.buffer_bytes](flow::continue_msg) noexcept {
                execute_at(task, base_, bytes);
                return flow::continue_msg();
            };
            auto &node = nodes_.emplace_back(graph_, body);
            if (predecessors[i].empty()) flow::make_edge(start_, node);
            for (uint32_t before : predecessors[i]) flow::make_edge(nodes_[before], node);
        }
    }

    void run(char *base) {
        base_ = base;
        start_.try_put({});
        graph_.wait_for_all();
    }

private:
    flow::graph graph_;
    flow::broadcast_node<flow::continue_msg> start_{graph_};
    std::deque<flow::continue_node<flow::continue_msg, Policy>> nodes_;
    char *base_ = nullptr;
};

template <class Policy>
class Tbb : public Runtime {
public:
    explicit Tbb(bool rebuild) : rebuild_(rebuild) {}

    char *start(const Graph &graph, size_t bytes) override {
        predecessors_ = find_predecessors(graph);
        return Runtime::start(graph, bytes);
    }

    void run(const Graph &graph, Run run) override {
        for (size_t pass = 0; pass < run.repeat; pass++) {
            // The warm-up, which has all of a graph over cells, builds it for the samples.
            if (rebuild_ || !built_) built_.emplace(graph, predecessors_);
            built_->run(run.base);
        }
    }

private:
    bool rebuild_;
    Predecessors predecessors_;
    std::optional<FlowGraph<Policy>> built_;
};

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv,
                    "usage:   tbb_bench GRAPH [prebuilt | rebuilt | lightweight] [workers=]\n"
                    "         Cholesky is not offered.\n" GRAPH_USAGE);
    if (options.name == "cholesky") options.refuse("no case is called cholesky");
    using oneapi::tbb::global_control;
    const global_control threads(global_control::max_allowed_parallelism,
                                 options.count("workers", allowed_cpus().size()));
    if (options.mode == "lightweight") {
        Tbb<flow::lightweight> runtime(false);
        benchmark_graph(options, runtime);
    } else if (options.mode.empty() || options.mode == "prebuilt" || options.mode == "rebuilt") {
        Tbb<flow::queueing> runtime(options.mode == "rebuilt");
        benchmark_graph(options, runtime);
    } else {
        options.refuse("no mode is called " + options.mode);
    }
}
