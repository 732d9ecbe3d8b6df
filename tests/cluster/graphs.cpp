// Re-entrant graphs, branches and loops between hosts. serial.cpp holds random ones against the model.
#include "common.hpp"
#include "graphs.hpp"

using namespace test;

namespace {

/// Registered functions, since a lambda's address means nothing on another rank.
struct Pod {
    Worker w{pod(3, 2, 1), UNSTARTED};
    const int32_t add = w.add("add", [](Call call) { return *arg(call, 1) = *arg(call, 0) + *static_cast<const int *>(call->params), 0; });
    const int32_t meet = w.add("meet", [](Call call) { return static_cast<Count *>(call->user)->meet(3), 0; }, shared<Count>());
    /// Launches the graph in its parameters, or else one of its own, which adds 5.
    const int32_t launcher = w.add("launcher", [](Call call) {
        const Pod &pod = *static_cast<Pod *>(call->user);
        const std::vector<DistArg> args(call->args, call->args + 2);
        if (call->params_bytes) return launch(*static_cast<DistGraph *const *>(call->params), args), 0;
        Graph own(pod.w, args, [&] { pod.w.submit(pod.adding(SUB, arg(call), arg(call, 1), 5)); });
        return launch(own, args), 0;
    }, this);

    Task adding(DistWorkerType type, const int *from, int *to, int amount) const {
        return Task(type, add, {in(from), out(to)}).params(amount);
    }
};

}  // namespace

HOSTS_CASE(launches_run_at_once_on_their_own_buffers) {
    if (!on_hosts(are_ranks, 3)) return;
    Pod p;
    p.w.init();
    int example[2], heap[3] = {1, 2, 3}, *arena = p.w.alloc(3);
    uint64_t before = p.w.counters().arena_in_use;
    Graph graph(p.w, {in(example), out(example + 1)}, [&] {
        int *first = temporary(p.w), *second = temporary(p.w);
        p.w.submit(p.adding(THREAD, example, first, 10).on(1));
        p.w.submit(Task(THREAD, p.meet, {inout(first)}));
        p.w.submit(p.adding(SUB, first, second, 100).on(2));
        p.w.submit(p.adding(THREAD, second, example + 1, 1000).on(1));
    });
    for (int i = 0; i < 3; i++) launch(graph, {in(heap + i), out(arena + i)});
    for (int i = 0; i < 3; i++) launch(graph, {in(arena + i), out(heap + i)});
    CHECK_OK(p.w.drain());
    for (int i = 0; i < 3; i++) CHECK_EQ(heap[i], i + 1 + 2220);
    graph.destroy();
    EVENTUALLY(p.w.counters().arena_in_use == before);
}

HOSTS_CASE(a_condition_that_another_host_has_written_decides) {
    if (!on_hosts(are_ranks, 3)) return;
    Pod p;
    p.w.init();
    int example[2], counts[] = {0, 1, 7}, sums[3] = {};
    Graph graph(p.w, {in(example), inout(example + 1)}, [&] {
        int *left = temporary(p.w), *sum = example + 1;
        p.w.submit(p.adding(THREAD, example, left, 0).on(1));
        conditional(p.w, DIST_CONDITIONAL_WHILE, left, [&] {
            p.w.submit(p.adding(SUB, left, left, -1).on(2));
            conditional(
                p.w, DIST_CONDITIONAL_IF, left, [&] { p.w.submit(p.adding(THREAD, sum, sum, 1).on(1)); },
                [&] { p.w.submit(p.adding(THREAD, sum, sum, 100)); });
        });
    });
    for (int i = 0; i < 3; i++) launch(graph, {in(counts + i), inout(sums + i)});
    CHECK_OK(p.w.drain());
    CHECK(sums[0] == 0 && sums[1] == 100 && sums[2] == 106);
}

HOSTS_CASE(a_task_on_a_host_launches_a_graph) {
    if (!on_hosts(are_ranks, 3)) return;
    Pod p;
    p.w.init();
    int example[2], *x = p.w.alloc(5);
    Graph graph(p.w, {in(example), out(example + 1)}, [&] {
        int *between = temporary(p.w);
        p.w.submit(p.adding(SUB, example, between, 10));
        p.w.submit(p.adding(THREAD, between, example + 1, 100));
    });
    // Only the first host is in the process that has the graph.
    p.w.submit(Task(DIST, p.launcher, {in(x), out(x + 1)}).params(graph.raw).on(0));
    p.w.submit(Task(DIST, p.launcher, {in(x + 1), out(x + 2)}).on(2));
    p.w.submit(Task(THREAD, p.launcher, {in(x + 2), out(x + 3)}).params(graph.raw).on(0));
    p.w.submit(Task(THREAD, p.launcher, {in(x + 3), out(x + 4)}).on(1));
    CHECK_OK(p.w.drain());
    CHECK_EQ(x[4], 230);
}
