// A small graph engine. It captures a network once, and then serves any number of threads on chip
// processes. A request that crashes a chip, or is cancelled, does not disturb the others.
#include <algorithm>
#include <cstdio>
#include <distworker/distworker.hpp>

#include "clients.hpp"

namespace dw = distworker;

using Input = dw::Span<const float>;
using Output = dw::Span<float>;

/// The task of every operator. It runs in a chip process.
void run_operator(Op op, Input weights, dw::Views<Input> inputs, Output output) {
    std::vector<const float*> pointers;
    for (Input input : inputs) pointers.push_back(input.data());
    compute(op, weights.data(), pointers, output.data());
}

class Engine {
public:
    /// Starts the chips. They are forked, so this comes before the program has grown.
    Engine() { worker_.init(); }

    /// Captures the model as a graph from an image to its logits.
    void load(Model model) {
        // These two only give the graph's arguments their sizes. Each launch brings its own.
        const dw::Buffer<float> image = worker_.alloc<float>(image_shape.size());
        dw::Buffer<float> logits = worker_.alloc<float>(num_classes);

        graph_ = worker_.capture({dw::in(image), dw::out(logits)}, [&] {
            std::vector<Input> values{image.span()};
            for (const Node& node : model) {
                // The chips share the arena with this process, so there is one copy of the weights.
                // The graph keeps a buffer for as long as it needs it.
                dw::Buffer<float> weights = worker_.alloc<float>(node.weights.size());
                std::copy(node.weights.begin(), node.weights.end(), weights.begin());

                // Each launch has its own temporaries, and reuses their memory after their last use.
                const bool is_last = &node == &model.back();
                const Output output = is_last ? logits.span() : worker_.temporary<float>(node.op.out.size());

                // The order of the tasks follows from what they read and write.
                std::vector<dw::Arg<Input>> inputs;
                for (size_t value : node.inputs) inputs.push_back(dw::in(values[value]));
                tasks_.push_back(worker_.submit(dw::on_chip(), operator_, node.op, dw::in(weights), inputs, dw::out(output)));
                values.push_back(output);
            }
        });
    }

    /// Any number of threads may call this at once.
    Reply serve(const Request& request) {
        dw::Buffer<float> image = worker_.alloc<float>(image_shape.size());
        dw::Buffer<float> logits = worker_.alloc<float>(num_classes);
        std::copy(request.image.begin(), request.image.end(), image.begin());

        // A launch can give a task other values. That is how this example plants a fault.
        dw::Updates updates;
        if (request.kind == Request::faulty) updates.set(tasks_[faulty_node], Op{Op::crash, {}, {}});

        // A job has its own wait, its own cancel and its own failure.
        dw::Job job = worker_.job();
        graph_.launch(dw::Options().job(job), {dw::in(image), dw::out(logits)}, updates);
        try {
            if (request.kind == Request::impatient && !job.wait_for(patience)) job.cancel();
            job.wait();
            return {Reply::served, {logits.begin(), logits.end()}};
        } catch (const dw::Error& error) {
            if (error.status() == DIST_WORKER_DIED) return {Reply::crashed};  // The chip is replaced.
            if (error.status() == DIST_CANCELLED) return {Reply::cancelled};
            throw;
        }
    }

private:
    dw::Worker worker_{dw::Config().chips(num_chips)};
    dw::Callable<Op, Input, dw::Views<Input>, Output> operator_ = worker_.define("operator", run_operator);
    dw::Graph graph_;
    /// The captured task of each node.
    std::vector<dw::TaskId> tasks_;
};

int main(int argc, char** argv) try {
    const Settings settings(argc, argv);
    Engine engine;
    Model model = resnet18(settings.weights);
    const Clients clients(model);
    engine.load(std::move(model));
    clients.run(settings, [&](const Request& request) { return engine.serve(request); });
} catch (const std::exception& error) {
    std::fprintf(stderr, "serve: %s\n", error.what());
    return 1;
}
