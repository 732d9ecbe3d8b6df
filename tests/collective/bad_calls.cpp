// A rank that cannot do its part leaves no other waiting.
#include "bad_calls.hpp"

#include <functional>
#include <random>
#include <thread>

/// Runs `body` on `size` threads, each with its end of one joined communicator.
static void on_joined(uint32_t size, const std::function<void(DistComm *, uint32_t)> &body) {
    std::vector<std::thread> threads;
    for (uint32_t rank = 0; rank < size; rank++)
        threads.emplace_back([=] {
            DistComm *comm = join(unique_name(), rank, size);
            body(comm, rank);
            dist_comm_destroy(comm);
        });
    for (auto &thread : threads) thread.join();
}

TYPED_CASE(are_told_to_a_group) {
    Worker w(pool(type, 3));
    for (int round = 0; round < 3; round++)
        CHECK_OK(w.run(Task(type, {}, [](Call call) { check_bad_calls(comm_of(call), call->rank); }).group(3)));
}

CASE(are_told_to_joined_ranks) { on_joined(3, check_bad_calls); }

CASE(return_before_the_peers_have_come) {
    Count has_returned;
    on_joined(2, [&](DistComm *comm, uint32_t rank) {
        if (rank == 1) has_returned.await(1);
        for (int call = 0; call < 3; call++)
            CHECK_ERROR(rank ? barrier(comm) : run(comm, collective(99, 0, 0)), DIST_INVALID_ARGUMENT, "no DistPattern");
        has_returned.add();
        CHECK_OK(barrier(comm));
    });
}

CASE(in_a_seeded_mix_keep_the_ranks_in_step) {
    on_joined(3, [](DistComm *comm, uint32_t rank) {
        std::minstd_rand random(1);
        std::vector<int> x(3000);
        for (int call = 0; call < 2000; call++) {
            const unsigned culprits = random() % 2 ? random() % 8 : 0, count = random() % 2 ? 1 : x.size();
            std::fill_n(x.begin(), count, call + rank);
            const DistStatus status = run(comm, collective(DIST_ALL_REDUCE, DIST_INT32, count, x.data(), culprits >> rank & 1 ? nullptr : x.data()));
            CHECK_EQ(status, culprits ? DIST_INVALID_ARGUMENT : DIST_OK);
            CHECK_EQ(x[count - 1], culprits ? call + rank : 3 * call + 3);
        }
    });
}

CASE(a_failure_outside_a_call_is_told_too) {
    on_joined(3, [](DistComm *comm, uint32_t rank) {
        int word;
        CHECK_ERROR(dist_comm_fail(comm, 3, "", nullptr), DIST_INVALID_ARGUMENT, "no DistCommFailure");
        CHECK_ERROR(dist_comm_fail(comm, DIST_FAIL_COMM, nullptr, nullptr), DIST_INVALID_ARGUMENT, "`reason` is NULL");
        if (rank == 0) CHECK_OK(dist_comm_fail(comm, DIST_FAIL_COMM, "disk full", nullptr));
        CHECK_ERROR(rank == 2 ? exchange(comm, {transfer(&word, 1, DIST_INT32, 0, false)}) : barrier(comm), DIST_WORKER_DIED,
                    "rank 0 has failed: disk full");
    });
}

CASE(of_a_sub_communicator_are_refused) {
    on_joined(3, [](DistComm *parent, uint32_t rank) {
        DistComm *comm;
        CHECK_ERROR(try_subset(parent, {rank, 3}, rank, &comm), DIST_INVALID_ARGUMENT, "the parent has 3 ranks");
        CHECK_ERROR(try_subset(parent, {rank, rank}, rank, &comm), DIST_INVALID_ARGUMENT, "listed twice");
        CHECK_ERROR(try_subset(parent, {(rank + 1) % 3}, (rank + 1) % 3, &comm), DIST_INVALID_ARGUMENT, "but this is rank");
        if (rank == 1) return;
        CHECK_OK(try_subset(parent, {2, 0}, rank, &comm));
        uint32_t order[2];
        CHECK_OK(run(comm, collective(DIST_ALL_GATHER, DIST_UINT32, 1, &rank, order)));
        CHECK(order[0] == 2 && order[1] == 0);
        dist_comm_destroy(comm);
    });
}
