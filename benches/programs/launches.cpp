// A request is a chain of operators from its input to its output. Each operator reads the one
// before and its own weights.
#include "launches.hpp"

#include <tuple>
#include <utility>

#include "worker.hpp"

namespace {

/// Two cache lines, so that neighbours do not touch and count as one range.
struct alignas(128) Tensor {
    uint64_t value;
};

int32_t add_weights(const DistCall *call) {
    const auto value = [&](size_t index) -> uint64_t & {
        return static_cast<Tensor *>(call->args[index].ptr)->value;
    };
    value(2) = value(0) + value(1);
    return 0;
}

DistArg use(Tensor *tensor, DistAccess access) {
    return make_arg(tensor, sizeof tensor->value, access);
}

class Server {
public:
    Server(const Pool &pool, size_t operators, size_t requests)
        : worker_(pool, {add_weights}),
          operators_(operators),
          requests_(requests),
          weights_(worker_.allocate<Tensor>(operators)),
          tensors_(worker_.allocate<Tensor>(requests * (operators + 1))) {
        for (size_t i = 0; i < operators; i++) weights_[i].value = 1;
    }
    ~Server() { dist_graph_destroy(graph_); }

    void capture() {
        const DistArg args[] = {use(input(0), DIST_IN), use(output(0), DIST_OUT)};
        check(dist_worker_capture_begin_with(worker_, args, 2));
        submit(0, true);
        check(dist_worker_capture_end(worker_, &graph_));
    }

    /// Serves all requests. Gives the time until the last was handed over, and until it had ended.
    std::pair<double, double> serve() {
        round_++;
        for (size_t request = 0; request < requests_; request++) input(request)->value = round_;
        const uint64_t start = now_ns();
        for (size_t request = 0; request < requests_; request++)
            graph_ ? launch(request) : submit(request, false);
        const uint64_t handed_over = now_ns();
        worker_.drain();
        const uint64_t ended = now_ns();
        for (size_t request = 0; request < requests_; request++)
            if (output(request)->value != round_ + operators_) fail("a request has a wrong result");
        return {double(handed_over - start) / double(requests_), double(ended - start) / double(requests_)};
    }

private:
    Tensor *input(size_t request) const { return tensors_ + request * (operators_ + 1); }
    Tensor *output(size_t request) const { return input(request) + operators_; }

    /// Without `temporaries` the tensors in between have been allocated beforehand, which is the
    /// cheapest way to submit them.
    void submit(size_t request, bool temporaries) {
        Tensor *last = input(request);
        for (size_t i = 0; i < operators_; i++) {
            Tensor *next = temporaries && i + 1 < operators_ ? nullptr : input(request) + i + 1;
            DistArg args[] = {use(last, DIST_IN), use(weights_ + i, DIST_IN), use(next, DIST_OUT)};
            worker_.submit(worker_.task(0, args, 3));
            last = static_cast<Tensor *>(args[2].ptr);
        }
    }

    void launch(size_t request) {
        DistArg args[] = {use(input(request), DIST_IN), use(output(request), DIST_OUT)};
        const DistTask options = worker_.task(0, args, 2);
        check(dist_graph_launch(graph_, &options, nullptr, 0, nullptr));
    }

    Worker worker_;
    const size_t operators_, requests_;
    Tensor *const weights_, *const tensors_;
    DistGraph *graph_ = nullptr;
    uint64_t round_ = 0;
};

}  // namespace

void benchmark_launches(Options &options) {
    const Pool pool(options, options.mode.empty() ? "threads" : options.mode);
    const size_t operators = options.count("operators", 10), requests = options.count("requests", 256);
    const size_t samples = options.count("samples", 400);
    const bool is_captured = options.count("captured", 1, 0);
    options.refuse_unread();

    Server server(pool, operators, requests);
    if (is_captured) server.capture();
    server.serve();
    std::vector<double> handed_over(samples), ended(samples);
    for (size_t i = 0; i < samples; i++) std::tie(handed_over[i], ended[i]) = server.serve();
    report("ns_per_task", median(handed_over));
    report("ns_to_end", median(ended));
}
