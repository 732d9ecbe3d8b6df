// Commuting and reducing access, and loops, between hosts.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common.hpp"

using namespace test;

namespace {

constexpr uint32_t SUM = DIST_ACCESS_REDUCE(DIST_INT32, DIST_OP_SUM);

}  // namespace

HOSTS_CASE(every_host_reduces_at_once_and_the_parts_come_home) {
    if (!on_hosts(are_ranks, 3)) return;
    Count *barriers = shared<Count>(6);
    Worker worker(pod(3, 1, 1));
    const int one = 1;
    DistCombineFn multiply = [](void *, void *into, const void *from, size_t bytes) {
        for (size_t i = 0; i < bytes / sizeof(int); i++) static_cast<int *>(into)[i] *= static_cast<const int *>(from)[i];
        return 0;
    };
    DistReduction own{sizeof own, sizeof(int), &one, multiply, nullptr};
    uint32_t product;
    CHECK_OK(dist_reduction_register(&own, &product));
    std::vector<int> sums(1000);
    int *products = worker.alloc(1000);
    for (int round = 0; round < 6; round++) {
        std::fill(sums.begin(), sums.end(), round), std::fill_n(products, 1000, 5);
        DistTaskId last = 0;
        for (uint32_t host = 0; host < 3; host++)
            last = worker.submit(Task(round % 2 ? SUB : THREAD, {reduce(SUM, sums.data(), 1000), reduce(product, products, 1000)}, [barrier = barriers + round](Call call) {
                                     barrier->meet(3);
                                     for (int i = 0; i < 1000; i++) arg(call)[i] += i, arg(call, 1)[i] *= int(call->host) + 2;
                                 }).on(host));
        CHECK_OK(worker.wait(last));
        for (int i = 0; i < 1000; i++) CHECK(sums[size_t(i)] == round + 3 * i && products[i] == 5 * 2 * 3 * 4);
    }
    CHECK_OK(dist_worker_free(worker, products));
    EVENTUALLY(worker.counters().arena_in_use == 0);
    // No stale copy is written over the memory that the private copies had.
    int *fresh = worker.alloc(10000);
    CHECK_OK(worker.drain());
    CHECK_EQ(std::count(fresh, fresh + 10000, 0), 10000);
}

HOSTS_CASE(commuting_tasks_pass_their_bytes_from_host_to_host) {
    if (!on_hosts(are_ranks, 3)) return;
    Worker worker(pod(3));
    int count = 0;
    auto increment = [&] { return Task(THREAD, {commute(&count)}, [](Call call) { ++*arg(call); }); };
    DistTaskId event = worker.event();
    worker.submit(increment().after(event));
    for (uint32_t i = 0; i < 60; i++) CHECK_OK(worker.run(increment().on(i % 3)));
    for (uint32_t i = 0; i < 60; i++) worker.submit(increment().on(i % 3));
    worker.complete(event);
    CHECK_OK(worker.drain());
    CHECK_EQ(count, 121);
}

HOSTS_CASE(a_loop_is_spread_over_the_hosts_with_its_slices) {
    if (!on_hosts(are_ranks, 3)) return;
    Count *barrier = shared<Count>();
    Worker worker(pod(3));
    std::vector<int> x(3000), y(3000);
    std::iota(x.begin(), x.end(), 0);
    int sum = 0;
    Task task(THREAD, {in(x.data(), 3000), out(y.data(), 3000), reduce(SUM, &sum)}, [barrier](Call call) {
        barrier->meet(3);
        for (int64_t i = 0; i < call->end - call->begin; i++) arg(call, 1)[i] = arg(call)[i] + int(call->begin + i), ++*arg(call, 2);
    });
    const size_t steps[] = {sizeof(int), sizeof(int), 0};
    const DistLoop range{sizeof range, 0, 3000, 0, steps};
    CHECK_OK(dist_worker_submit_loop(worker, task.get(), &range, nullptr));
    CHECK_OK(worker.drain());
    CHECK_EQ(sum, 3000);
    for (size_t i = 0; i < 3000; i++) CHECK_EQ(y[i], 2 * i);
}
