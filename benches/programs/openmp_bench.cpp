// The graphs as OpenMP tasks with `depend`. GCC builds it on libgomp, and Clang on libomp.
#include <omp.h>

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
    } else {
#pragma omp task depend(inout : out[0]) depend(in : a[0], b[0], c[0])
        {
            void *inputs[] = {a, b, c};
            execute(params, out, inputs);
        }
    }
}

class OpenMp : public Runtime {
public:
    explicit OpenMp(Options &options)
        : threads_(int(options.count("workers", size_t(omp_get_num_procs())))),
          batch_(options.count("batch", 0, 0)) {}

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
    Options options(
        argc, argv,
        "usage:   libgomp_bench | libomp_bench GRAPH [workers=] [batch=]\n" GRAPH_USAGE);
    if (!options.mode.empty()) options.refuse("no mode is called " + options.mode);
    OpenMp runtime(options);
    benchmark_graph(options, runtime);
}
