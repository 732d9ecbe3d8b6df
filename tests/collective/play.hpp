// One rank's part in every trial, and in messages between all ranks.
#pragma once

#include <cfenv>

#include "oracle.hpp"

inline void check_messages(DistComm *comm, uint32_t rank, uint32_t ranks, uint64_t seed) {
    // Two messages from each rank to each, itself included, all in one call.
    auto message = [=](uint32_t from, uint32_t to, uint32_t number) {
        Random random{seed + from * 64 + to * 8 + number};
        return Trial{DIST_BROADCAST, DIST_UINT8, 0, 1, 0, random.below(number ? 3 : 200000), random.next() >> 8}.input(0);
    };
    std::vector<Bytes> buffers;
    std::vector<DistTransfer> transfers;
    for (uint32_t index = 0; index < 4 * ranks; index++) {
        uint32_t peer = index / 4, is_send = index % 2, number = index / 2 % 2;
        buffers.push_back(is_send ? message(rank, peer, number) : Bytes(message(peer, rank, number).size()));
        transfers.push_back(transfer(buffers.back().data(), buffers.back().size(), DIST_UINT8, peer, is_send));
    }
    CHECK_OK(dist_comm_exchange(comm, transfers.data(), transfers.size(), nullptr));
    for (uint32_t index = 0; index < 4 * ranks; index += 2) CHECK(buffers[index] == message(index / 4, rank, index / 2 % 2));
}

/// `shared` is memory that the other ranks can reach, if there is any. `hosts` is as in a `Trial`.
inline void play(DistComm *comm, uint32_t rank, uint32_t ranks, uint64_t seed, unsigned char *shared = nullptr,
                 const std::vector<uint32_t> &hosts = {}) {
    Bytes own(ROOM);
    for (Trial trial : trials(ranks, seed)) {
        trial.hosts = hosts;
        Side side(trial, rank, shared && (trial.seed >> 1) % 8 != rank ? shared : own.data());
        DistCollective call = side.call();
        std::vector<DistPart> sent, received;
        for (uint32_t peer = 0; peer < ranks; peer++) {
            sent.push_back({peer * trial.count, trial.flow(rank, peer)});
            received.push_back({peer * trial.count, trial.flow(peer, rank)});
        }
        if (trial.uneven) {
            call.count = trial.flow(rank, rank);
            if (trial.scatters()) call.send_parts = sent.data();
            if (trial.gathers()) call.recv_parts = received.data();
        }
        if (trial.gives(rank)) call.send = side.send;
        if (trial.gets(rank)) call.recv = side.recv;
        // A rank's own rounding mode changes nothing.
        std::fesetround(rank == 1 ? FE_UPWARD : FE_TONEAREST);
        CHECK_OK(run(comm, call));
        std::fesetround(FE_TONEAREST);
        side.check();
    }
    check_messages(comm, rank, ranks, seed);
}
