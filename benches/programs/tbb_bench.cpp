// The graphs on oneTBB, as a task group or a flow graph. It finds no dependencies, so it is given
// the edges.
#define TBB_PREVIEW_TASK_GROUP_EXTENSIONS 1
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_group.h>

#include <deque>
#include <optional>

#include "edges.hpp"
#include "recursion.hpp"
#include "runtime.hpp"

namespace {

namespace flow = oneapi::tbb::flow;

class TaskGroup : public Runtime {
public:
    explicit TaskGroup(Options &options) : batch_(options.count("batch", 0, 0)) {}
    ~TaskGroup() noexcept override {}

    char *start(const Graph &graph, size_t bytes) override {
        edges_ = Handles(graph);
        handles_.resize(edges_.num_slots);
        return Runtime::start(graph, bytes);
    }

    void run(const Graph &graph, Run run) override {
        for (size_t pass = 0; pass < run.repeat; pass++) {
            for (size_t i = 0, pending = 0; i < run.count; i++) {
                submit(graph, i, run.base);
                if (++pending == batch_) {
                    pending = 0;
                    group_.wait();
                }
            }
            group_.wait();
        }
    }

private:
    void submit(const Graph &graph, size_t i, char *base) {
        tbb::task_handle task = group_.defer(
            [&task = graph.tasks[i], base, bytes = graph.buffer_bytes] { execute_at(task, base, bytes); });
        for (size_t edge = edges_.first[i]; edge < edges_.first[i + 1]; edge++)
            tbb::task_group::set_task_order(handles_[edges_.before[edge]], task);
        if (edges_.slot[i] != Handles::NONE) handles_[edges_.slot[i]] = task;
        group_.run(std::move(task));
    }

    /// The tasks between two waits; 0 for no wait before the end.
    size_t batch_;
    Handles edges_;
    tbb::task_group group_;
    std::vector<tbb::task_completion_handle> handles_;
};

template <class Call>
uint64_t search(const Call &call) {
    Parts<Call> parts;
    std::optional<tbb::task_group> group;
    call.for_each_child([&](const Call &child) {
        if (!group) group.emplace();
        group->run([child, result = parts.add()] { *result = search(child); });
    });
    if (group) group->wait();
    return parts.total(call);
}

template <class Policy>
class FlowGraph {
public:
    FlowGraph(const Graph &graph, const Predecessors &predecessors) {
        for (size_t i = 0; i < graph.tasks.size(); i++) {
            const auto body = [this, &task = graph.tasks[i],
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
                    "usage:   tbb_bench CASE [workers=]\n"
                    "cases:   GRAPH [batch=], as a task group;\n"
                    "         GRAPH prebuilt | rebuilt | lightweight, as a flow graph over cells;\n"
                    "         " RECURSION_USAGE "\n" GRAPH_USAGE);
    const tbb::global_control threads(tbb::global_control::max_allowed_parallelism,
                                      options.count("workers", allowed_cpus().size()));
    if (options.mode.empty() && is_recursion(options)) {
        benchmark_recursion(options, [](auto root) { return search(root); });
    } else if (options.mode.empty()) {
        TaskGroup runtime(options);
        benchmark_graph(options, runtime);
    } else if (is_factorisation(options)) {
        options.refuse(options.name + " cannot be replayed");
    } else if (options.mode == "lightweight") {
        Tbb<flow::lightweight> runtime(false);
        benchmark_graph(options, runtime);
    } else if (options.mode == "prebuilt" || options.mode == "rebuilt") {
        Tbb<flow::queueing> runtime(options.mode == "rebuilt");
        benchmark_graph(options, runtime);
    } else {
        options.refuse("no mode is called " + options.mode);
    }
}
