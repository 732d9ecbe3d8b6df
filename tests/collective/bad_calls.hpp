// One rank's bad calls, as three ranks of any kind see them.
#pragma once

#include "common.hpp"

inline void check_bad_calls(DistComm *comm, uint32_t rank) {
    std::vector<int> x(5000, 1);
    const DistCollective sum = collective(DIST_ALL_REDUCE, DIST_INT32, x.size(), x.data(), x.data());
    int expected = 1;
    auto goes_on = [&] {
        CHECK_OK(run(comm, sum));
        CHECK_EQ(x.back(), expected *= 3);
    };
    // The ranks in `culprits` have `value` in `field`.
    auto fails = [&](unsigned culprits, auto field, auto value, const char *text) {
        DistCollective call = sum;
        const bool is_culprit = culprits >> rank & 1;
        if (is_culprit) call.*field = value;
        CHECK_ERROR(run(comm, call), DIST_INVALID_ARGUMENT, is_culprit ? text : "made a bad call");
        return std::string(dist_last_error());
    };
    const std::string told = fails(2, &DistCollective::recv, nullptr, "`recv` is NULL");
    if (rank != 1) CHECK_CONTAINS(told.c_str(), "rank 1 made a bad call in the place of this collective: `recv` is NULL");
    goes_on();
    fails(1, &DistCollective::dtype, 99, "no DistDataType");
    fails(1, &DistCollective::size, 0, "size");
    fails(6, &DistCollective::count, UINT64_MAX, "limit");
    goes_on();
    fails(7, &DistCollective::op, 9, "no DistReduceOp");
    if (rank == 2) CHECK_OK(dist_comm_fail(comm, DIST_FAIL_COLLECTIVE, "not contiguous", nullptr));
    else CHECK_ERROR(barrier(comm), DIST_INVALID_ARGUMENT, "not contiguous");
    goes_on();

    // A mistake in a rank's messages to itself does not hold up its others.
    int word = rank, other = -1;
    auto message = [&](uint32_t peer, bool is_send) { return transfer(is_send ? &word : &other, 1, DIST_INT32, peer, is_send); };
    if (rank == 1) CHECK_ERROR(exchange(comm, {message(1, true), message(0, true)}), DIST_INVALID_ARGUMENT, "sends itself");
    if (rank == 0) CHECK_OK(exchange(comm, {message(1, false)}));
    if (rank == 0) CHECK_EQ(other, 1);

    // Rank 1 names no peer that exists. The messages between the other two still arrive.
    const char *closed = "rank 1 can no longer send or receive, after a bad call: transfer 0: `peer` is 7";
    if (rank == 1) CHECK_ERROR(exchange(comm, {message(7, true)}), DIST_INVALID_ARGUMENT, "`peer` is 7");
    else CHECK_ERROR(exchange(comm, {message(1, rank), message(2 - rank, true), message(2 - rank, false)}), DIST_INVALID_ARGUMENT, closed);
    if (rank != 1) CHECK_EQ(other, 2 - rank);
    CHECK_ERROR(exchange(comm, {message(rank == 1 ? 0 : 1, rank == 1)}), DIST_INVALID_ARGUMENT, closed);
    goes_on();
}
