#include "wrapped.hpp"

#include <distworker/distworker.hpp>
#include <optional>

#include "runtime.hpp"
#include "worker.hpp"

namespace {

namespace dw = distworker;

class Wrapped : public Runtime {
public:
    explicit Wrapped(Options &options) : pool_(options, mode_or(options, "threads")), on_(pool_.type) {}

    char *start(const Graph &graph, size_t bytes) override {
        worker_.emplace(dw::Config(pool_.config())).init();
        if (pool_.type == DIST_WORKER_THREAD) return Runtime::start(graph, bytes);
        return arena_.emplace(worker_->alloc<char>(bytes)).data();
    }

    void run(const Graph &graph, Run run) override {
        for (size_t pass = 0; pass < run.repeat; pass++)
            for (size_t i = 0; i < run.count; i++) submit(graph.tasks[i], run.base, graph.buffer_bytes);
        worker_->drain();
    }

private:
    /// Submits a lambda with an argument for each buffer, as a user would write it.
    template <size_t... INPUT>
    void submit(const Task &task, char *base, size_t bytes, std::index_sequence<INPUT...> = {}) {
        if constexpr (sizeof...(INPUT) < MAX_INPUTS)
            if (task.params.num_inputs > sizeof...(INPUT))
                return submit(task, base, bytes, std::make_index_sequence<sizeof...(INPUT) + 1>());
        const auto body = [params = task.params](dw::Span<char> output, auto... inputs) {
            void *all[] = {const_cast<char *>(inputs.data())..., nullptr};
            execute(params, output.data(), all);
        };
        char *output = base + task.output * bytes;
        worker_->submit(on_, body, task.params.kernel == SET ? dw::out(output, bytes) : dw::inout(output, bytes),
                        dw::in(base + task.inputs[INPUT] * bytes, bytes)...);
    }

    const Pool pool_;
    const dw::Options on_;
    std::optional<dw::Worker> worker_;
    std::optional<dw::Buffer<char>> arena_;
};

}  // namespace

void benchmark_wrapped(Options &options) {
    Wrapped runtime(options);
    benchmark_graph(options, runtime);
}
