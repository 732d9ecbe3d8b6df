// Terse builders for captured graphs.
#pragma once

#include "worker.hpp"

namespace test {

/// An owned graph.
struct Graph {
    DistGraph *raw = nullptr;
    operator DistGraph *() const { return raw; }

    /// A re-entrant graph with these arguments, of what `submit` submits.
    template <class Submit> Graph(Handle w, std::vector<DistArg> args, Submit submit, Here here = {}) {
        here.ok(dist_worker_capture_begin_with(w, args.data(), args.size()), "capture_begin_with");
        submit();
        here.ok(dist_worker_capture_end(w, &raw), "capture_end");
    }
    /// One whose launches run in turn.
    template <class Submit> Graph(Handle w, Submit submit, Here here = {}) {
        here.ok(dist_worker_capture_begin(w), "capture_begin");
        submit();
        here.ok(dist_worker_capture_end(w, &raw), "capture_end");
    }
    Graph(const Graph &) = delete;
    ~Graph() { destroy(); }

    void destroy() {
        dist_graph_destroy(raw);
        raw = nullptr;
    }
};

TEST_OUTLINE_ DistStatus try_launch(DistGraph *graph, std::vector<DistArg> args = {}, Task options = Task(), DistTaskId *id = nullptr) {
    options.args = args;
    return dist_graph_launch(graph, options.get(), nullptr, 0, id);
}

TEST_OUTLINE_ DistTaskId launch(DistGraph *graph, std::vector<DistArg> args = {}, const Task &options = Task(), Here here = {}) {
    DistTaskId id = 0;
    here.ok(try_launch(graph, args, options, &id), "launch");
    return id;
}

/// The placeholder of a new temporary of this thread's capture.
template <class T = int> T *temporary(Handle w, size_t count = 1, Here here = {}) {
    DistArg buffer = fresh(sizeof(T) * count);
    here.ok(dist_worker_capture_temporary(w, &buffer), "capture_temporary");
    return static_cast<T *>(buffer.ptr);
}

/// Captures a branch or a loop with these bodies.
template <class First, class... Others>
DistTaskId conditional(Handle w, DistConditionalType type, const int32_t *condition, First first, Others... others) {
    DistTaskId id = 0;
    CHECK_OK(dist_worker_conditional_begin(w, type, condition));
    first();
    ((CHECK_OK(dist_worker_conditional_next(w)), others()), ...);
    CHECK_OK(dist_worker_conditional_end(w, &id));
    return id;
}

}  // namespace test
