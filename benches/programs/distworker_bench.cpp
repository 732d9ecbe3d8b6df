// The graphs on distworker, and the command line of its other cases.
#include <memory>
#include <optional>

#include "allocations.hpp"
#include "probes.hpp"
#include "runtime.hpp"
#include "worker.hpp"
#include "wrapped.hpp"

namespace {

int32_t body(const DistCall *call) {
    const Params params = *static_cast<const Params *>(call->params);
    void *inputs[MAX_INPUTS];
    for (size_t i = 0; i < params.num_inputs; i++) inputs[i] = call->args[1 + i].ptr;
    execute(params, call->args[0].ptr, inputs);
    return 0;
}

class Submitted : public Runtime {
public:
    Submitted(Options &options, const std::string &mode)
        : pool_(options, mode),
          in_arena_(pool_.type != DIST_WORKER_THREAD || options.count("arena", 0, 0)),
          traced_(options.count("trace", 0, 0)),
          counting_(options.count("allocations", 0, 0)),
          is_poisoned_(options.count("poisoned", 0, 0)),
          priority_(int32_t(options.count("priority", 0, 0))),
          varied_(options.count("varied", 0, 0) ? 3 : 0),
          timeout_ms_(options.count("timeout", 0, 0)) {}

    char *start(const Graph &graph, size_t bytes) override {
        if (counting_) start_counting_allocations();
        worker_.emplace(pool_, std::initializer_list<DistTaskFn>{body, [](const DistCall *) { return 1; }});
        if (is_poisoned_) leave_failure();
        if (counting_ && allocations() == 0) fail("the library's allocations cannot be seen");
        return in_arena_ ? worker_->allocate<char>(bytes) : Runtime::start(graph, bytes);
    }

    void run(const Graph &graph, Run run) override {
        for (size_t pass = 0; pass < run.repeat; pass++) submit(graph, run);
        worker_->drain();
    }

    void before_sample() override {
        // Each sample has a new trace: a full one would only count what it drops.
        if (traced_) check(dist_worker_trace_start(*worker_, 0));
        if (counting_) allocations_ -= allocations();
    }

    void after_sample(size_t tasks) override {
        if (counting_) allocations_ += allocations();
        tasks_ += tasks;
    }

    void report_allocations() const {
        if (counting_) report("allocations_per_task", double(allocations_) / double(tasks_));
    }

protected:
    void submit(const Graph &graph, Run run) {
        const size_t bytes = graph.buffer_bytes;
        DistArg args[1 + MAX_INPUTS];
        for (DistArg &arg : args) arg = make_arg(nullptr, bytes, DIST_IN);
        DistTask task = worker_->task(0, args, 0);
        task.params_bytes = sizeof(Params);
        task.timeout_ms = timeout_ms_;
        for (size_t i = 0; i < run.count; i++) {
            const Task &source = graph.tasks[i];
            args[0].ptr = run.base + source.output * bytes;
            args[0].access = source.params.kernel == SET ? DIST_OUT : DIST_INOUT;
            for (size_t input = 0; input < source.params.num_inputs; input++)
                args[1 + input].ptr = run.base + source.inputs[input] * bytes;
            task.num_args = 1 + source.params.num_inputs;
            task.params = &source.params;
            task.priority = priority_ + int32_t(i & varied_);
            check(dist_worker_submit(*worker_, &task, nullptr));
        }
    }

    std::optional<Worker> worker_;

private:
    /// Another client's task fails, and its job is never waited for.
    void leave_failure() {
        DistArg output = make_arg(worker_->allocate<char>(1), 1, DIST_OUT);
        DistTask task = worker_->task(1, &output, 1);
        check(dist_job_create(*worker_, nullptr, &task.job));
        other_client_.reset(task.job);
        worker_->submit(task);
        worker_->drain();
    }

    std::unique_ptr<DistJob, void (*)(DistJob *)> other_client_{nullptr, dist_job_destroy};
    Pool pool_;
    bool in_arena_, traced_, counting_, is_poisoned_;
    int32_t priority_;
    /// The bits of a task's number that are added to its priority.
    size_t varied_;
    uint64_t timeout_ms_;
    uint64_t allocations_ = 0, tasks_ = 0;
};

class Replayed : public Submitted {
public:
    explicit Replayed(Options &options) : Submitted(options, "threads") {
        // A capture fixes the addresses and the number of tasks, which these two vary.
        if (options.name == "fresh" || is_factorisation(options))
            options.refuse(options.name + " cannot be replayed");
    }
    ~Replayed() override { dist_graph_destroy(captured_); }

    char *start(const Graph &graph, size_t bytes) override {
        char *memory = Submitted::start(graph, bytes);
        check(dist_worker_capture_begin(*worker_));
        submit(graph, {memory, graph.tasks.size(), 1});
        check(dist_worker_capture_end(*worker_, &captured_));
        return memory;
    }

    /// Waits after each launch, as a flow graph must.
    void run(const Graph &, Run run) override {
        for (size_t pass = 0; pass < run.repeat; pass++) {
            DistTaskId launch;
            check(dist_graph_launch(captured_, nullptr, nullptr, 0, &launch));
            check(dist_worker_wait(*worker_, launch, 0));
        }
    }

private:
    DistGraph *captured_ = nullptr;
};

void benchmark(Options &options, Submitted &&runtime) {
    benchmark_graph(options, runtime);
    runtime.report_allocations();
}

}  // namespace

int main(int argc, char **argv) {
    Options options(
        argc, argv,
        "usage:   distworker_bench CASE [threads | children | chips] [workers=] [window=]\n"
        "cases:   GRAPH [arena=1] [trace=1] [allocations=1] [priority=] [varied=1] [timeout=MS]\n"
        "         [poisoned=1], also in the mode `replay`; GRAPH cpp=1, through the C++ wrapper;\n"
        "         fib, queens [c | cpp | futures] [n=] [samples=] |\n"
        "         group [members=] [groups=] [samples=] | scope [bytes=] [tasks=] [samples=] |\n"
        "         temporaries [captured=1 | swapped=1 | kept=1] [count=] [bytes=] [samples=] |\n"
        "         submitters [clients=] [held=] [tasks=] [samples=] |\n"
        "         roundtrip [trips=] | startup [samples=] | idle [seconds=] | death [kills=] |\n"
        "         jobs [MODE] [tasks=] [samples=] | blocked [size=] |\n"
        "         launches [captured=] [operators=] [requests=] [samples=] |\n"
        "         tokens [tasks=] | buffers, readers, rows [size=] [tasks=] "
        "[samples=]\n" GRAPH_USAGE);
    if (const Probe probe = find_probe(options.name))
        probe(options);
    else if (options.mode == "replay")
        benchmark(options, Replayed(options));
    else if (options.count("cpp", 0, 0))
        benchmark_wrapped(options);
    else
        benchmark(options, Submitted(options, mode_or(options, "threads")));
}
