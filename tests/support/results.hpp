// Tasks that return and take results.
#pragma once

#include <algorithm>
#include <string>

#include "worker.hpp"

namespace test {

/// A submitted task and the result of one member, which it releases.
struct Result {
    DistResult *raw = nullptr;
    DistTaskId task = 0;

    Result(DistResult *raw, DistTaskId task) : raw(raw), task(task) {}
    TEST_OUTLINE_ Result(Handle w, Task what, Here here = {}) {
        what.raw.results = &raw;
        task = w.submit(what, here);
    }
    Result(Result &&other) : raw(other.raw), task(other.task) { other.raw = nullptr; }
    ~Result() { release(); }

    void release() { dist_result_release(raw), raw = nullptr; }
    DistStatus status() const { return dist_result_status(raw); }

    /// The result as an argument.
    operator DistArg() const {
        DistArg arg{};
        arg.ptr = raw, arg.flags = DIST_ARG_RESULT;
        return arg;
    }

    TEST_OUTLINE_ std::string_view bytes() const {
        void *data = nullptr;
        size_t count = 0;
        CHECK_OK(dist_result_data(raw, &data, &count));
        return {static_cast<char *>(data), count};
    }
    bool is_empty() const { return !bytes().data(); }
    bool holds(size_t count, char value) const { return !is_empty() && bytes() == std::string(count, value); }
};

/// The results of a group.
TEST_OUTLINE_ std::vector<Result> group_results(Handle w, Task what) {
    std::vector<DistResult *> raw(what.raw.group_size);
    what.raw.results = raw.data();
    const DistTaskId task = w.submit(what);
    std::vector<Result> results;
    for (DistResult *member : raw) results.emplace_back(member, task);
    return results;
}

/// Makes `count` times `value` the result, or gives the status of a task that cannot.
inline int32_t give(Call call, size_t count, char value) {
    void *data = nullptr;
    if (dist_call_result_alloc(call, count, &data) != DIST_OK) return dist_call_fail(call, dist_last_error());
    std::memset(data, value, count);
    return 0;
}

TEST_OUTLINE_ Task returning(DistWorkerType type, size_t count, char value, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [=](Call call) { return give(call, count, value); });
}

/// Returns the bytes of all its arguments, end to end, each raised by one.
TEST_OUTLINE_ Task joining(DistWorkerType type, std::initializer_list<DistArg> args) {
    return Task(type, args, [](Call call) {
        std::string all;
        for (size_t i = 0; i < call->num_args; i++) {
            CHECK(call->args[i].flags == 0 && call->args[i].access == DIST_IN);
            all.append(arg<char>(call, i), call->args[i].bytes);
        }
        for (char &byte : all) byte++;
        CHECK_OK(dist_call_result_set(call, all.data(), all.size()));
    });
}

/// Returns `count` times 'x', and fails.
TEST_OUTLINE_ Task raising(DistWorkerType type, size_t count, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [=](Call call) { return give(call, count, 'x'), dist_call_fail(call, "boom"); });
}

/// A graph of two tasks that offer a launch its result, as `raising` does if `*fails`.
TEST_OUTLINE_ DistGraph *capture_raisers(Handle w, Task where, const int *fails) {
    CHECK_OK(dist_worker_capture_begin(w));
    for (int i = 0; i < 2; i++) {
        Task task(DistWorkerType(where.raw.worker_type), {in(fails)}, [](Call call) { return *arg(call) ? give(call, 1000, char(*arg(call))), 1 : 0; });
        task.raw.flags = where.raw.flags | DIST_TASK_LAUNCH_RESULT, task.raw.host = where.raw.host;
        w.submit(task);
    }
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_end(w, &graph));
    return graph;
}

TEST_OUTLINE_ Result launch_for_result(DistGraph *graph, Task options = Task()) {
    Result result(nullptr, 0);
    options.raw.results = &result.raw;
    CHECK_OK(dist_graph_launch(graph, options.get(), nullptr, 0, &result.task));
    return result;
}

}  // namespace test
