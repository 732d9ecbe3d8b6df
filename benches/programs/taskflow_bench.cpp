// The graphs on Taskflow. It finds no dependencies, so it is given the edges.
#include <taskflow/taskflow.hpp>

#include "edges.hpp"
#include "recursion.hpp"
#include "runtime.hpp"

namespace {

/// One `dependent_async` for each task, from the main thread or from `inside` a task of the executor.
class Dynamic : public Runtime {
public:
    Dynamic(Options &options, tf::Executor &executor, bool inside)
        : executor_(executor), inside_(inside), batch_(options.count("batch", 0, 0)) {}

    char *start(const Graph &graph, size_t bytes) override {
        edges_ = Handles(graph);
        handles_.resize(edges_.num_slots);
        return Runtime::start(graph, bytes);
    }

    void run(const Graph &graph, Run run) override {
        if (!inside_) return submit_all(graph, run, executor_, [&] { executor_.wait_for_all(); });
        executor_.silent_async([&] {
            tf::TaskGroup group = executor_.task_group();
            submit_all(graph, run, group, [&] { group.corun(); });
        });
        executor_.wait_for_all();
    }

private:
    /// The handles of a task's predecessors, without a copy that would count a reference to each.
    struct Before {
        tf::AsyncTask *handles;
        const uint32_t *slot;

        tf::AsyncTask &operator*() const { return handles[*slot]; }
        tf::AsyncTask *operator->() const { return &**this; }
        Before &operator++() { return ++slot, *this; }
        Before operator++(int) { return {handles, slot++}; }
        bool operator==(const Before &other) const { return slot == other.slot; }

        using iterator_category = std::forward_iterator_tag;
        using value_type = tf::AsyncTask;
        using difference_type = std::ptrdiff_t;
        using pointer = tf::AsyncTask *;
        using reference = tf::AsyncTask &;
    };

    Before before(size_t task) { return {handles_.data(), edges_.before.data() + edges_.first[task]}; }

    template <class Target, class Wait>
    void submit_all(const Graph &graph, Run run, Target &target, Wait wait) {
        base_ = run.base;
        bytes_ = graph.buffer_bytes;
        for (size_t pass = 0; pass < run.repeat; pass++) {
            for (size_t i = 0, pending = 0; i < run.count; i++) {
                // Two words, which a std::function holds without an allocation.
                const auto body = [this, &task = graph.tasks[i]] { execute_at(task, base_, bytes_); };
                tf::AsyncTask task = target.silent_dependent_async(body, before(i), before(i + 1));
                if (edges_.slot[i] != Handles::NONE) handles_[edges_.slot[i]] = std::move(task);
                if (++pending == batch_) {
                    pending = 0;
                    wait();
                }
            }
            wait();
        }
    }

    tf::Executor &executor_;
    const bool inside_;
    /// The tasks between two waits; 0 for no wait before the end.
    const size_t batch_;
    Handles edges_;
    std::vector<tf::AsyncTask> handles_;
    char *base_ = nullptr;
    size_t bytes_ = 0;
};

/// A graph that is built once. A task of the executor runs it, so no thread is woken between passes.
class Static : public Runtime {
public:
    explicit Static(tf::Executor &executor) : executor_(executor) {}

    char *start(const Graph &graph, size_t bytes) override {
        bytes_ = graph.buffer_bytes;
        const Predecessors predecessors = find_predecessors(graph);
        std::vector<tf::Task> nodes;
        for (const Task &task : graph.tasks) {
            nodes.push_back(taskflow_.emplace([this, &task] { execute_at(task, base_, bytes_); }));
            for (uint32_t before : predecessors[task.params.id]) nodes[before].precede(nodes.back());
        }
        return Runtime::start(graph, bytes);
    }

    void run(const Graph &, Run run) override {
        base_ = run.base;
        executor_.silent_async([&] {
            for (size_t pass = 0; pass < run.repeat; pass++) executor_.corun(taskflow_);
        });
        executor_.wait_for_all();
    }

private:
    tf::Executor &executor_;
    tf::Taskflow taskflow_;
    char *base_ = nullptr;
    size_t bytes_ = 0;
};

tf::Executor *searcher;

/// A child and its result lie in the parent's frame, so that a task captures only one word.
template <class Call>
uint64_t search(const Call &call) {
    struct Child {
        Call call;
        uint64_t *result;
    } children[Call::MAX_CHILDREN];
    Child *end = children;
    Parts<Call> parts;
    call.for_each_child([&](const Call &child) { *end++ = {child, parts.add()}; });
    if (end != children) {
        tf::TaskGroup group = searcher->task_group();
        for (Child *child = children; child != end; child++)
            group.silent_async([child] { *child->result = search(child->call); });
        group.corun();
    }
    return parts.total(call);
}

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv,
                    "usage:   taskflow_bench CASE [workers=]\n"
                    "cases:   GRAPH [inside | outside] [batch=] | GRAPH static, over cells |\n"
                    "         " RECURSION_USAGE "\n" GRAPH_USAGE);
    tf::Executor executor(options.count("workers", allowed_cpus().size()));
    if (options.mode.empty() && is_recursion(options)) {
        searcher = &executor;
        benchmark_recursion(options, [&](auto root) { return executor.async([&] { return search(root); }).get(); });
    } else if (options.mode.empty() || options.mode == "inside" || options.mode == "outside") {
        Dynamic runtime(options, executor, options.mode != "outside");
        benchmark_graph(options, runtime);
    } else if (options.mode != "static") {
        options.refuse("no mode is called " + options.mode);
    } else if (is_factorisation(options)) {
        options.refuse(options.name + " cannot be replayed");
    } else {
        Static runtime(executor);
        benchmark_graph(options, runtime);
    }
}
