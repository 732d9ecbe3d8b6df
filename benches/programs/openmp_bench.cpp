// The graphs as OpenMP tasks with `depend`. GCC builds it on libgomp, and Clang on libomp.
#include <omp.h>

#include "recursion.hpp"
#include "runtime.hpp"

namespace {

void submit(const Task &task, char *base, size_t buffer_bytes) {
    const Params params = task.params;
    char *out = base + task.output * buffer_bytes;
    char *a = base + task.inputs[0] * buffer_bytes;
    char *b = base + task.inputs[1] * buffer_bytes;
    char *c = base + task.inputs[2] * buffer_bytes;
    // OpenMP orders `out` and `inout` alike.
    if (params.num_inputs == 0) {
#pragma omp task depend(inout : out[0])
        execute(params, out, nullptr);
    } else if (params.num_inputs == 1) {
#pragma omp task depend(inout : out[0]) depend(in : a[0])
        {
            void *inputs[] = {a};
            execute(params, out, inputs);
        }
    } else if (params.num_inputs == 2) {
#pragma omp task depend(inout : out[0]) depend(in : a[0], b[0])
        {
            void *inputs[] = {a, b};
            execute(params, out, inputs);
        }
    } else if (params.num_inputs == 3) {
#pragma omp task depend(inout : out[0]) depend(in : a[0], b[0], c[0])
        {
            void *inputs[] = {a, b, c};
            execute(params, out, inputs);
        }
    } else {
        const Task *source = &task;
        const int count = params.num_inputs;
#pragma omp task depend(inout : out[0]) depend(iterator(i = 0 : count), in : base[source->inputs[i] * buffer_bytes])
        execute_at(*source, base, buffer_bytes);
    }
}

template <class Call>
void search(const Call &call, uint64_t *result);

template <class Call>
void spawn(Call call, uint64_t *result) {
#pragma omp task firstprivate(call, result)
    search(call, result);
}

template <class Call>
void search(const Call &call, uint64_t *result) {
    Parts<Call> parts;
    bool has_children = false;
    call.for_each_child([&](const Call &child) {
        has_children = true;
        spawn(child, parts.add());
    });
    if (has_children) {
#pragma omp taskwait
    }
    *result = parts.total(call);
}

/// One empty parallel region after another.
void regions(Options &options, int threads) {
    const size_t groups = options.count("groups", 500), samples = options.count("samples", 9);
    options.refuse_unread();
    std::vector<Cell> cells(threads);
    const double time = time_per_task(samples, groups, [&] {
        for (size_t i = 0; i < groups; i++) {
#pragma omp parallel num_threads(threads)
            cells[omp_get_thread_num()].value++;
        }
    });
    for (const Cell &cell : cells) expect(cell.value, groups * (samples + 1));
    report("ns_per_task", time);
}

class OpenMp : public Runtime {
public:
    OpenMp(Options &options, int threads) : threads_(threads), batch_(options.count("batch", 0, 0)) {}

    void run(const Graph &graph, Run run) override {
#pragma omp parallel num_threads(threads_)
#pragma omp master
        {
            size_t pending = 0;
            for (size_t pass = 0; pass < run.repeat; pass++)
                for (size_t i = 0; i < run.count; i++) {
                    submit(graph.tasks[i], run.base, graph.buffer_bytes);
                    if (++pending == batch_) {
                        pending = 0;
#pragma omp taskwait
                    }
                }
        }
    }

private:
    int threads_;
    /// The tasks between two `taskwait`s; 0 for no `taskwait`.
    size_t batch_;
};

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv,
                    "usage:   libgomp_bench | libomp_bench CASE [workers=]\n"
                    "cases:   GRAPH [batch=] | group [groups=] [samples=] | " RECURSION_USAGE "\n" GRAPH_USAGE);
    if (!options.mode.empty()) options.refuse("no mode is called " + options.mode);
    const int threads = int(options.count("workers", size_t(omp_get_num_procs())));
    if (options.name == "group") {
        regions(options, threads);
    } else if (is_recursion(options)) {
        benchmark_recursion(options, [&](auto root) {
            uint64_t result = 0;
#pragma omp parallel num_threads(threads)
#pragma omp master
            search(root, &result);
            return result;
        });
    } else {
        OpenMp runtime(options, threads);
        benchmark_graph(options, runtime);
    }
}
