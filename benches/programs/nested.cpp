#include "nested.hpp"

#include <distworker/distworker.hpp>
#include <optional>

#include "recursion.hpp"
#include "worker.hpp"

namespace {

namespace dw = distworker;

template <class Call>
struct Request {
    Call call;
    uint64_t *result;
};

template <class Call>
constexpr int32_t CALLABLE = std::is_same_v<Call, Fib> ? 0 : 1;

template <class Call>
DistTaskId submit_in_c(DistWorker *worker, const Request<Call> &request) {
    DistTask task{};
    task.size = sizeof task;
    task.worker_type = DIST_WORKER_THREAD;
    task.callable_id = CALLABLE<Call>;
    task.params = &request;
    task.params_bytes = sizeof request;
    DistTaskId id;
    check(dist_worker_submit(worker, &task, &id));
    return id;
}

template <class Call>
int32_t search_in_c(const DistCall *running) {
    const auto &[call, result] = params_of<Request<Call>>(running);
    DistWorker *worker = dist_call_worker(running);
    Parts<Call> parts;
    DistTaskId children[Call::MAX_CHILDREN];
    size_t count = 0;
    call.for_each_child([&](const Call &child) {
        children[count++] = submit_in_c<Call>(worker, {child, parts.add()});
    });
    while (count) check(dist_worker_wait(worker, children[--count], 0));
    *result = parts.total(call);
    return 0;
}

template <class Call>
dw::TaskId submit_in_cpp(dw::Worker &worker, const Call &call, uint64_t *result) {
    return worker.submit([&worker, call, result] {
        Parts<Call> parts;
        dw::TaskId children[Call::MAX_CHILDREN];
        size_t count = 0;
        call.for_each_child([&](const Call &child) {
            children[count++] = submit_in_cpp(worker, child, parts.add());
        });
        while (count) worker.wait(children[--count]);
        *result = parts.total(call);
    });
}

template <class Call>
dw::Future<uint64_t> future_of(dw::Worker &worker, const Call &call) {
    return worker.async([&worker, call] {
        std::optional<dw::Future<uint64_t>> children[Call::MAX_CHILDREN];
        size_t count = 0;
        call.for_each_child([&](const Call &child) { children[count++] = future_of(worker, child); });
        uint64_t sum = call.value();
        while (count) sum += children[--count]->get();
        return sum;
    });
}

}  // namespace

void benchmark_nested(Options &options) {
    const std::string mode = mode_or(options, "c");
    const Pool pool(options, "threads");
    if (mode == "c") {
        Worker worker(pool, {search_in_c<Fib>, search_in_c<Queens>});
        return benchmark_recursion(options, [&](auto root) {
            uint64_t result = 0;
            check(dist_worker_wait(worker, submit_in_c<decltype(root)>(worker, {root, &result}), 0));
            return result;
        });
    }
    dw::Worker worker{dw::Config(pool.config())};
    worker.init();
    if (mode == "cpp")
        benchmark_recursion(options, [&](auto root) {
            uint64_t result = 0;
            worker.wait(submit_in_cpp(worker, root, &result));
            return result;
        });
    else if (mode == "futures")
        benchmark_recursion(options, [&](auto root) { return future_of(worker, root).get(); });
    else
        options.refuse("no mode is called " + mode);
}
