// Communicators of MPI processes on several hosts.
#include <thread>

#include "bad_calls.hpp"
#include "play.hpp"
#include "spy.hpp"

using Hosts = std::vector<uint32_t>;

static DistStatus try_join(uint32_t host, uint32_t own, uint32_t ranks, DistComm **comm, const char *name = "test",
                           uint64_t timeout_ms = 3 * PATIENCE_MS) {
    const std::string host_name = std::to_string(host);
    DistCommConfig config = meeting(name, own, ranks, timeout_ms);
    config.flags = DIST_COMM_MPI, config.host_name = host_name.c_str();
    return try_join(config, comm);
}

static DistComm *join_hosts(const Hosts &hosts, uint32_t own = rank()) {
    DistComm *comm;
    CHECK_OK(try_join(hosts[own], own, hosts.size(), &comm));
    return comm;
}

/// The ranks are numbered the other way round than in MPI.
static void play_on(const Hosts &hosts, uint64_t seed) {
    const uint32_t ranks = hosts.size(), own = ranks - 1 - rank();
    DistComm *comm = join_hosts(hosts, own);
    for (auto &bytes : sent_to) bytes = 0;
    play(comm, own, ranks, seed, nullptr, hosts);
    size_t total = 0;
    for (uint32_t peer = 0; peer < ranks; peer++) {
        if (hosts[peer] == hosts[own]) CHECK_EQ(sent_to[ranks - 1 - peer].load(), 0);
        total += sent_to[ranks - 1 - peer];
    }
    CHECK_EQ(total > 100000, hosts != Hosts(ranks, hosts[0]));
    dist_comm_destroy(comm);
}

CASE(give_the_serial_result) {
    if (on_ranks(4)) play_on({0, 0, 1, 1}, 1), play_on({2, 0, 1, 0}, 3), play_on({3, 1, 0, 2}, 2);
}

FULL_CASE(more_layouts) {
    if (!on_ranks(5)) return;
    uint64_t seed = 4;
    for (const Hosts &hosts : {Hosts{0, 0, 0, 0, 0}, {0, 1, 2, 3, 4}, {0, 1, 1, 1, 1}, {0, 0, 0, 1, 1}, {1, 0, 1, 0, 2}})
        play_on(hosts, seed++), play_on(hosts, seed++);
}

CASE(a_large_reduction_crosses_once_each_way) {
    if (!on_ranks(4)) return;
    constexpr size_t COUNT = (9 << 20) / sizeof(int) + 3;
    DistComm *comm = join_hosts({0, 0, 0, 1});
    std::vector<int> x(COUNT);
    for (size_t at = 0; at < COUNT; at++) x[at] = at * rank();
    CHECK_OK(run(comm, collective(DIST_ALL_REDUCE, DIST_INT32, COUNT, x.data(), x.data())));
    for (size_t at = 0; at < COUNT; at++) CHECK(x[at] == int(6 * at));
    size_t total = 0;
    for (auto &bytes : sent_to) total += bytes;
    CHECK_OK(run(comm, collective(DIST_ALL_REDUCE, DIST_UINT64, 1, &total, &total)));
    CHECK(total >= 2 * sizeof(int) * COUNT && total < 2 * sizeof(int) * COUNT + 4096);
    // The communicator is left open, and mpirun still has to find MPI finalised.
}

CASE(one_rank_on_each_host_adds_in_rank_order_at_every_size) {
    if (!on_ranks(3)) return;
    DistComm *comm = join_hosts({0, 1, 2});
    auto value = [](int rank, size_t at) { return rank == 1 ? 1e8f : float(at % 1001) * (rank + 1) - (rank ? 1e8f : 0); };
    // Around the end of the single round, and around one and two chunks.
    for (size_t count : {0, 1, 4096, 4097, 98304, 98305, 196608, 200003}) {
        std::vector<float> x(count + 1, -1), y(count + 1, -1);
        for (size_t at = 0; at < count; at++) x[at] = value(rank(), at);
        for (auto *to : {&y, &x}) {
            CHECK_OK(run(comm, collective(DIST_ALL_REDUCE, DIST_FLOAT32, count, x.data(), to->data())));
            for (size_t at = 0; at < count; at++) CHECK((*to)[at] == value(0, at) + value(1, at) + value(2, at));
            CHECK(to->back() == -1);
        }
        CHECK_ERROR(run(comm, collective(DIST_ALL_REDUCE, DIST_FLOAT32, rank() ? count : 1 - !!count, x.data(), x.data())),
                    DIST_INVALID_ARGUMENT, "disagree on the count");
    }
    dist_comm_destroy(comm);
}

CASE(a_bad_call_is_told_to_every_host) {
    if (!on_ranks(3)) return;
    for (const Hosts &hosts : {Hosts{0, 1, 2}, {0, 0, 1}, {0, 1, 1}}) {
        DistComm *comm = join_hosts(hosts);
        check_bad_calls(comm, rank());
        dist_comm_destroy(comm);
    }
}

CASE(sub_communicators_keep_their_hosts_and_their_messages_apart) {
    if (!on_ranks(4)) return;
    const Hosts hosts = {0, 0, 1, 2};
    DistComm *parent = join_hosts(hosts);
    std::vector<std::thread> threads;
    for (const Hosts &ranks : {Hosts{3, 1, 0}, {2, 3}, {1, 0}, {2}}) {
        const uint32_t own = std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin();
        if (own == ranks.size()) continue;
        DistComm *comm;
        CHECK_OK(try_subset(parent, ranks, rank(), &comm));
        Hosts theirs;
        for (uint32_t member : ranks) theirs.push_back(hosts[member]);
        threads.emplace_back([=] { play(comm, own, theirs.size(), 7, nullptr, theirs), dist_comm_destroy(comm); });
    }
    dist_comm_destroy(parent);
    for (auto &thread : threads) thread.join();
}

CASE(disagreements_are_told_and_leave_it_usable) {
    if (!on_ranks(3)) return;
    DistComm *comm;
    CHECK_ERROR(try_join(0, rank(), 4, &comm), DIST_INVALID_ARGUMENT, "one of 4 ranks, but MPI has 3 processes");
    CHECK_ERROR(try_join(0, rank() / 2, 3, &comm), DIST_INVALID_ARGUMENT, "rank 0 has come twice");
    CHECK_ERROR(try_join(0, rank(), 3, &comm, rank() ? "a" : "b"), DIST_INVALID_ARGUMENT, "different names");
    CHECK(!comm);

    comm = join_hosts({0, 1, 1});
    int x[6] = {}, y[6] = {};
    CHECK_ERROR(run(comm, collective(DIST_ALL_REDUCE, DIST_INT32, rank() == 2 ? 2 : 1, x, x)), DIST_INVALID_ARGUMENT,
                "count: rank 0 has 1 and rank 2 has 2");
    DistPart even[] = {{0, 1}, {2, 1}, {4, 1}}, odd[] = {{0, 2}, {2, 1}, {4, 1}};
    DistCollective deal = collective(DIST_ALL_TO_ALL, DIST_INT32, 0, x, y);
    deal.send_parts = rank() == 2 ? odd : even, deal.recv_parts = even;
    CHECK_ERROR(run(comm, deal), DIST_INVALID_ARGUMENT, "rank 2 sends 2 to rank 0, which expects 1");
    for (int from : {0, 1}) {
        DistTransfer message = transfer(x, rank() == 2 ? 2u : 1u, DIST_INT32, uint32_t(rank() == 2 ? from : 2), rank() != 2);
        const std::string why = "rank " + std::to_string(from) + " sends 1 of int32 and rank 2 expects 2";
        if (rank() != 1 - from) CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT, why.c_str());
    }

    // Two threads share the line to the next rank, while a third is in collectives.
    auto pass = [&](bool is_send) {
        for (int round = 0, value; round < 20; round++) {
            DistTransfer message = transfer(&(value = rank()), 1, DIST_INT32, uint32_t(rank() + (is_send ? 1 : 2)) % 3, is_send);
            CHECK_OK(dist_comm_exchange(comm, &message, 1, nullptr));
            CHECK_EQ(value, is_send ? rank() : message.peer);
        }
    };
    std::thread threads[] = {std::thread(pass, true), std::thread(pass, true), std::thread(pass, false), std::thread(pass, false)};
    for (int round = 0; round < 20; round++) {
        x[0] = round + rank();
        CHECK_OK(run(comm, collective(DIST_ALL_REDUCE, DIST_INT32, 1, x, x)));
        CHECK_EQ(x[0], 3 * round + 3);
    }
    for (auto &thread : threads) thread.join();
    dist_comm_destroy(comm);
}

/// Runs `body` on ranks that all get to its end, and whose job then ends although MPI is not finalised.
template <class Body> static void in_a_failing_job(int ranks, Body body) {
    MpiRun job;
    if (!on_ranks(ranks, &job)) return CHECK_CONTAINS(job.output.c_str(), "all have returned");
    body();
    gather_on_board(ranks);
    std::puts("all have returned"), std::fflush(stdout);
}

CASE(a_missing_rank_is_named_on_every_host) {
    in_a_failing_job(4, [] {
        const Hosts hosts = {0, 0, 1, 1};
        DistComm *comm = join_hosts(hosts), *far = join_hosts(hosts), *other = join_hosts(hosts), *third = join_hosts(hosts);
        std::vector<int> x(1 << 18);
        if (rank() == 3) return;
        const DistCollective sum = collective(DIST_ALL_REDUCE, DIST_INT32, 1, &x[0], &x[0]);
        CHECK_ERROR(run(comm, sum, rank() == 2 ? 200 : PATIENCE_MS), DIST_TIMEOUT, "rank 2 has waited 200 ms in its all-reduce for rank 3");
        CHECK_ERROR(barrier(comm), DIST_TIMEOUT, "the communicator is broken");
        CHECK_ERROR(run(far, sum, rank() == 0 ? 500 : PATIENCE_MS), DIST_TIMEOUT, "rank 0 has waited 500 ms in its all-reduce for ");
        if (!std::strstr(dist_last_error(), "for rank 1")) CHECK_CONTAINS(dist_last_error(), "for the host of rank 2");

        auto wait = sized<DistCommWait>();
        wait.timeout_ms = 100;
        DistTransfer message = transfer(x.data(), x.size(), DIST_INT32, 3, true);
        if (rank() != 1) CHECK_ERROR(dist_comm_exchange(other, &message, 1, &wait), DIST_TIMEOUT, "100 ms in its send for rank 3");
        wait.timeout_ms = 0, wait.should_stop = [](void *) { return true; }, message.flags = 0;
        if (rank() == 1) CHECK_ERROR(dist_comm_exchange(third, &message, 1, &wait), DIST_CANCELLED, "rank 1 was told to stop in its receive");
    });
}

CASE(a_rank_that_leaves_or_fails_is_told_to_every_host) {
    in_a_failing_job(3, [] {
        for (const Hosts &hosts : {Hosts{0, 1, 2}, {0, 0, 1}, {0, 1, 1}}) for (bool leaves : {true, false}) for (bool is_message : {true, false}) {
            DistComm *comm = join_hosts(hosts);
            std::vector<int> x(1 << 16, 1);
            // What it has finished before is not failed, however soon it goes.
            CHECK_OK(run(comm, collective(DIST_ALL_REDUCE, DIST_INT32, x.size(), x.data(), x.data())));
            CHECK_EQ(x.back(), 3);
            if (rank() == 2 && !leaves) CHECK_OK(dist_comm_fail(comm, DIST_FAIL_COMM, "disk full", nullptr));
            if (rank() != 2)
                CHECK_ERROR(is_message ? exchange(comm, {transfer(x.data(), 1, DIST_INT32, 2, rank())}) : barrier(comm), DIST_WORKER_DIED,
                            leaves ? "rank 2 has left" : "rank 2 has failed: disk full");
            dist_comm_destroy(comm);
        }
    });
}

CASE(a_rank_that_exits_with_its_communicator_open_has_left) {
    MpiRun job;
    if (!on_ranks(2, &job)) return CHECK_CONTAINS(job.output.c_str(), "it was told");
    DistComm *comm = join_hosts({0, 1});
    if (rank() == 1) return;
    CHECK_ERROR(barrier(comm), DIST_WORKER_DIED, "rank 1 has left");
    std::puts("it was told"), std::fflush(stdout);
}

CASE(a_rank_that_never_starts_mpi_is_not_waited_for) {
    in_a_failing_job(2, [] {
        DistComm *comm;
        if (rank() == 0) CHECK_ERROR(try_join(0, 0, 2, &comm, "test", 100), DIST_TIMEOUT, "not all ranks had come");
    });
}

CASE(a_death_ends_the_job) {
    MpiRun job;
    if (!on_ranks(3, &job)) return CHECK(job.status != 0 && job.output.find("dying") != std::string::npos && job.output.find("went on") == std::string::npos);
    DistComm *comm = join_hosts({0, 0, 1});
    if (rank() == 2) std::puts("dying"), std::fflush(stdout), usleep(50000), raise(SIGKILL);
    if (barrier(comm) == DIST_OK) std::puts("went on");
}
