// What an MPI rank sends, as MPI's profiling interface shows it. One file of a program includes this.
#pragma once

#include <atomic>

#include "../cluster/common.hpp"

/// By MPI rank, the bytes that this one has sent to it.
inline std::atomic<size_t> sent_to[16];

/// A handle is an integer or a pointer, and is passed in a register either way.
extern "C" int MPI_Isend(void *data, int bytes, void *type, int peer, int tag, void *comm, void *request) {
    sent_to[peer] += bytes;
    return reinterpret_cast<decltype(&MPI_Isend)>(dlsym(RTLD_DEFAULT, "PMPI_Isend"))(data, bytes, type, peer, tag, comm, request);
}

/// Waits, without MPI, until `ranks` ranks have come here.
inline void gather_on_board(int ranks) {
    auto *count = test::shared<std::atomic<int>>();
    for (++*count; *count < ranks;) usleep(500);
}
