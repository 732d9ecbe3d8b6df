// The graphs on StarPU, with implicit dependencies between handles.
#include <starpu.h>

#include <cstdlib>

#include "runtime.hpp"

namespace {

void body(void **buffers, void *argument) {
    const Params params = *static_cast<const Params *>(argument);
    const auto address = [&](size_t i) {
        return reinterpret_cast<void *>(STARPU_VARIABLE_GET_PTR(buffers[i]));
    };
    void *inputs[MAX_INPUTS];
    for (size_t i = 0; i < params.num_inputs; i++) inputs[i] = address(1 + i);
    execute(params, address(0), inputs);
}

class StarPu : public Runtime {
public:
    explicit StarPu(Options &options)
        : scheduler_(options.mode.empty() ? "lws" : options.mode),
          workers_(options.count("workers", allowed_cpus().size())),
          window_(options.count("window", 8192, 2)) {
        starpu_codelet_init(&codelet_);
        codelet_.where = STARPU_CPU;
        codelet_.cpu_funcs[0] = body;
        codelet_.nbuffers = STARPU_VARIABLE_NBUFFERS;
    }

    ~StarPu() override {
        for (starpu_data_handle_t handle : handles_) starpu_data_unregister(handle);
        starpu_shutdown();
    }

    char *start(const Graph &graph, size_t bytes) override {
        setenv("STARPU_SILENT", "1", 1);
        setenv("STARPU_WORKERS_GETBIND", "1", 1);
        setenv("STARPU_LIMIT_MAX_SUBMITTED_TASKS", std::to_string(window_).c_str(), 1);
        setenv("STARPU_LIMIT_MIN_SUBMITTED_TASKS", std::to_string(window_ / 2).c_str(), 1);
        starpu_conf conf;
        starpu_conf_init(&conf);
        conf.sched_policy_name = scheduler_.c_str();
        conf.ncpus = int(workers_);
        conf.ncuda = conf.nopencl = 0;
        if (starpu_init(&conf)) fail("starpu_init failed");

        memory_ = Runtime::start(graph, bytes);
        handles_.resize(bytes / graph.buffer_bytes);
        for (size_t i = 0; i < handles_.size(); i++)
            starpu_variable_data_register(&handles_[i], STARPU_MAIN_RAM,
                                          uintptr_t(memory_ + i * graph.buffer_bytes),
                                          graph.buffer_bytes);
        return memory_;
    }

    void run(const Graph &graph, Run run) override {
        const auto *handles = &handles_[size_t(run.base - memory_) / graph.buffer_bytes];
        for (size_t pass = 0; pass < run.repeat; pass++)
            for (size_t i = 0; i < run.count; i++) submit(graph.tasks[i], handles);
        starpu_task_wait_for_all();
    }

private:
    /// Fills the task by hand: `starpu_task_insert` would parse and copy its arguments.
    void submit(const Task &source, const starpu_data_handle_t *handles) {
        starpu_task *task = starpu_task_create();
        task->cl = &codelet_;
        task->cl_arg = const_cast<Params *>(&source.params);
        task->nbuffers = 1 + source.params.num_inputs;
        starpu_data_handle_t *used = task->handles;
        starpu_data_access_mode *modes = task->modes;
        if (task->nbuffers > STARPU_NMAXBUFS) {
            // StarPU frees these with the task.
            used = task->dyn_handles = static_cast<decltype(used)>(std::calloc(task->nbuffers, sizeof *used));
            modes = task->dyn_modes = static_cast<decltype(modes)>(std::calloc(task->nbuffers, sizeof *modes));
        }
        used[0] = handles[source.output];
        modes[0] = source.params.kernel == SET ? STARPU_W : STARPU_RW;
        for (size_t i = 0; i < source.params.num_inputs; i++) {
            used[1 + i] = handles[source.inputs[i]];
            modes[1 + i] = STARPU_R;
        }
        if (starpu_task_submit(task)) fail("starpu_task_submit failed");
    }

    std::string scheduler_;
    size_t workers_, window_;
    starpu_codelet codelet_;
    char *memory_ = nullptr;
    std::vector<starpu_data_handle_t> handles_;
};

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv,
                    "usage:   starpu_bench GRAPH [SCHEDULER] [workers=] [window=]\n" GRAPH_USAGE);
    StarPu runtime(options);
    benchmark_graph(options, runtime);
}
