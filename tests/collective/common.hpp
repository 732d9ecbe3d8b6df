// Ranks of each kind, and terse calls.
#pragma once

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <string>
#include <vector>

#include "worker.hpp"

using namespace test;

inline DistComm *comm_of(Call call) {
    DistComm *comm = nullptr;
    CHECK_OK(dist_call_comm(call, &comm));
    return comm;
}

inline DistCollective collective(int pattern, int dtype, uint64_t count, const void *send = nullptr,
                                 void *recv = nullptr) {
    auto made = sized<DistCollective>();
    made.pattern = pattern, made.dtype = dtype, made.count = count, made.send = send, made.recv = recv;
    return made;
}

inline DistStatus run(DistComm *comm, const DistCollective &call, uint64_t timeout_ms = PATIENCE_MS) {
    auto wait = sized<DistCommWait>();
    wait.timeout_ms = timeout_ms;
    return dist_comm_run(comm, &call, &wait);
}

inline DistStatus barrier(DistComm *comm, uint64_t timeout_ms = PATIENCE_MS) {
    return run(comm, collective(DIST_BARRIER, 0, 0), timeout_ms);
}

/// A name that no other test has.
inline std::string unique_name() { return "test-" + std::to_string(getpid()); }

/// Runs `body` in a process that dies with this one.
template <class Body> pid_t in_process(Body body) {
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), body(), _exit(0);
    return pid;
}

inline void await_success(pid_t pid) {
    int status = -1;
    CHECK_EQ(waitpid(pid, &status, 0), pid);
    CHECK_EQ(status, 0);
}

inline DistCommConfig meeting(const char *name, uint32_t rank, uint32_t size, uint64_t timeout_ms) {
    auto config = sized<DistCommConfig>();
    config.name = name, config.rank = rank, config.num_ranks = size, config.timeout_ms = timeout_ms;
    return config;
}

inline DistStatus try_join(const DistCommConfig &config, DistComm **comm) { return dist_comm_join(&config, comm); }

inline DistTransfer transfer(void *buffer, uint64_t count, DistDataType dtype, uint32_t peer, bool is_send) {
    return {buffer, count, dtype, peer, is_send ? uint32_t(DIST_TRANSFER_SEND) : 0, 0};
}

/// A sub-communicator of `ranks`, of which the caller is `own`.
inline DistStatus try_subset(DistComm *parent, const std::vector<uint32_t> &ranks, uint32_t own, DistComm **comm) {
    DistCommConfig config = meeting("subset", std::find(ranks.begin(), ranks.end(), own) - ranks.begin(), ranks.size(), PATIENCE_MS);
    config.parent = parent, config.parent_ranks = ranks.data();
    return try_join(config, comm);
}

inline DistStatus exchange(DistComm *comm, const std::vector<DistTransfer> &transfers, uint64_t timeout_ms = PATIENCE_MS) {
    auto wait = sized<DistCommWait>();
    wait.timeout_ms = timeout_ms;
    return dist_comm_exchange(comm, transfers.data(), transfers.size(), &wait);
}

inline DistComm *join(const std::string &name, uint32_t rank, uint32_t size) {
    DistComm *comm = nullptr;
    CHECK_OK(try_join(meeting(name.c_str(), rank, size, PATIENCE_MS), &comm));
    return comm;
}
