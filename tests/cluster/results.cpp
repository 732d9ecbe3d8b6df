// Results between hosts, which share them on one machine and send them between ranks.
#include "results.hpp"

#include "common.hpp"

using namespace test;

namespace {

constexpr size_t MIB = 1 << 20;

/// Passes a result through every host and type of worker, and checks each stage.
void pass_round(Handle w, uint32_t hosts) {
    for (size_t size : {size_t(0), size_t(8), size_t(5000), 3 * MIB}) {
        std::vector<Result> stages;
        stages.emplace_back(w, returning(SUB, size, 0).on(hosts - 1));
        for (DistWorkerType type : {THREAD, SUB, DIST})
            for (uint32_t host = 0; host < hosts; host++) stages.push_back(Result(w, joining(type, {stages.back()}).on(host)));
        CHECK_OK(w.drain());
        for (size_t i = 0; i < stages.size(); i++) CHECK(stages[i].holds(size, char(i)));
    }
    CHECK(w.counters().results == 0 && w.counters().result_bytes_in_use == 0);
}

}  // namespace

HOSTS_CASE(a_result_goes_from_any_host_to_any_other) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker w(pod(3, 1, 1).set(&Config::result_bytes, 40 * MIB));
    for (int round = 0; round < 3; round++) pass_round(w, 3);
}

HOSTS_CASE(a_result_passes_the_levels_in_between) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker w(pod(4, 1, 1, 0, 5).set(&Config::pod_size, 2));
    pass_round(w, 4);
}

HOSTS_CASE(failures_groups_launches_and_nested_tasks_have_results_on_other_hosts) {
    if (!on_hosts(are_ranks, 2)) return;
    Count *attempts = shared<Count>();
    Worker w(pod(2, 2, 2));
    Result failed(w, raising(SUB, 5000).on(1)), taker(w, joining(THREAD, {failed}));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK(failed.holds(5000, 'x') && taker.status() == DIST_CANCELLED);
    Result died(w, Task(SUB, {}, [](Call call) { give(call, MIB, 'd'), raise(SIGKILL); }).on(1));
    CHECK(w.drain() == DIST_WORKER_DIED && died.is_empty());

    Result retried(w, Task(SUB, {}, [attempts](Call call) { return attempts->add() ? 0 : give(call, 200, 'x') + 1; }).on(1).retries(1));
    auto members = group_results(w, Task(SUB, {}, [](Call call) { return give(call, 200, char('a' + call->rank)); }).group(2).on(1));
    auto split = group_results(w, joining(THREAD, {members[1], in("x"), members[0], retried}).group(2).split().on(1));
    Result nested(w, Task(DIST, {members[0]}, [](Call call) {
        Handle inner{dist_call_worker(call)};
        Result first(inner, joining(SUB, {call->args[0]})), second(inner, joining(SUB, {first}));
        CHECK_OK(inner.wait(second.task));
        CHECK_OK(dist_call_result_set(call, second.bytes().data(), second.bytes().size()));
    }).on(1));
    CHECK_OK(w.drain());
    CHECK(retried.is_empty() && split[0].bytes() == std::string(200, 'c') + 'y' && split[1].holds(200, 'b') && nested.holds(200, 'c'));

    int *fails = w.alloc();
    DistGraph *graph = capture_raisers(w, Task(SUB).on(1), fails);
    for (int value : {'a', '\0'}) {
        *fails = value;
        Result result = launch_for_result(graph);
        CHECK_EQ(w.drain(), value ? DIST_TASK_FAILED : DIST_OK);
        CHECK(value ? result.holds(1000, char(value)) : result.is_empty());
    }
    dist_graph_destroy(graph);
}

HOSTS_CASE(a_result_that_has_no_room_at_home_fails_its_task) {
    if (!on_hosts(are_ranks, 2)) return;
    Worker w(pod(2).set(&Config::result_bytes, 4 * MIB));
    Result kept(w, returning(THREAD, 3 * MIB, 'k').on(0));
    CHECK_OK(w.drain());
    Result refused(w, returning(THREAD, 2 * MIB, 'r').on(1));
    CHECK_ERROR(w.drain(), are_ranks ? DIST_OUT_OF_MEMORY : DIST_TASK_FAILED, "raise `result_bytes`");
    Result next(w, returning(THREAD, MIB, 'n').on(1));
    CHECK_OK(w.drain());
    CHECK(refused.is_empty() && next.holds(MIB, 'n'));
}

CASE(a_host_that_dies_leaks_no_result) {
    map_board(-1);
    Worker w(pod(2).set(&Config::result_bytes, 4 * MIB));
    Result lost(w, Task(THREAD, {}, [](Call call) { give(call, 4 * MIB, 'l'), raise(SIGKILL); }).on(1));
    CHECK(w.drain() == DIST_WORKER_DIED && lost.is_empty());
    Result whole(w, returning(THREAD, 4 * MIB, 'w').on(1));
    CHECK_OK(w.drain());
}
