// Functions that are registered by library and symbol while the hosts are running.
#include "common.hpp"

using namespace test;

namespace {

int32_t by_symbol(Handle worker, const char *symbol) {
    int32_t id = -1;
    CHECK_OK(dist_worker_register_symbol(worker, PLUGIN, symbol, &id));
    return id;
}

}  // namespace

HOSTS_CASE(run_on_every_host_under_one_id) {
    if (!on_hosts(are_ranks, 4)) return;
    Worker worker(pod(4, 1, 1, 0, 5));
    const int32_t refuse = by_symbol(worker, "refuse"), add_one = by_symbol(worker, "add_one");
    int value = 0;
    for (uint32_t host : {0, 1, 2, 3}) {
        for (DistWorkerType type : {THREAD, SUB}) worker.submit(Task(type, add_one, {inout(&value)}).on(host));
        worker.submit(Task(DIST, {inout(&value)}, [add_one](Call call) {
            Handle{dist_call_worker(call)}.submit(Task(SUB, add_one, {call->args[0]}));
        }).on(host));
    }
    CHECK_OK(worker.drain());
    CHECK_EQ(value, 12);
    CHECK_ERROR(worker.run(Task(SUB, refuse).on(3)), DIST_TASK_FAILED, "the plugin refuses");
    CHECK_CONTAINS(dist_last_error(), "'refuse'");
}

CASE(run_under_a_second_name) {
    Worker worker(pod(4, 1, 1, 0, 5));
    int32_t named = -1;
    CHECK_OK(dist_worker_callable_at(worker, by_symbol(worker, "add_one"), "server.cpp", 42, &named));
    int value = 0;
    for (uint32_t host : {0, 3}) {
        worker.submit(Task(SUB, named, {inout(&value)}).on(host));
        worker.submit(Task(DIST, {inout(&value)}, [](Call call) {
            const Handle below{dist_call_worker(call)};
            below.submit(Task(SUB, by_symbol(below, "add_one"), {call->args[0]}));
        }).on(host));
    }
    CHECK_OK(worker.drain());
    CHECK_EQ(value, 4);
}

CASE(run_on_a_host_that_has_been_replaced) {
    Worker worker(pod(2, 1, 1));
    const int32_t add_one = by_symbol(worker, "add_one");
    CHECK_STATUS(worker.run(Task(THREAD, by_symbol(worker, "die")).on(1)), DIST_WORKER_DIED);
    int value = 0;
    CHECK_OK(worker.run(Task(SUB, add_one, {inout(&value)}).on(1)));
    CHECK_EQ(value, 1);
}
