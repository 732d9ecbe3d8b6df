// A thread, a device and a stream for each rank.
#pragma once

#include <distworker/cpu_stream.h>
#include <hccl/hccl.h>
#include <runtime/rt.h>

#include <cstdlib>
#include <fstream>
#include <functional>
#include <thread>
#include <vector>

#include "../collective/common.hpp"

#define HCCL_OK(...) ((__VA_ARGS__) == 0 ? (void)0 : FAIL("%s: %s", #__VA_ARGS__, dist_cpu_last_error()))
#define HCCL_FAILS(call, code, text) (CHECK_EQ(call, code), CHECK_CONTAINS(dist_cpu_last_error(), text))

/// The device keeps its threads and memory for the life of a process, so a case has one of its own.
inline void on_device(const std::function<void()> &body) { await_success(in_process(body)); }

struct Table {
    std::string path = unique_name() + ".json";
    explicit Table(const std::string &text) { std::ofstream(path) << text; }
    ~Table() { unlink(path.c_str()); }
};

struct Rank {
    uint32_t id;
    HcclComm comm;
    rtStream_t stream = nullptr;

    int *upload(std::vector<int> values) const {
        void *buffer;
        HCCL_OK(rtMalloc(&buffer, values.size() * sizeof(int), 0));
        std::copy(values.begin(), values.end(), static_cast<int *>(buffer));
        return static_cast<int *>(buffer);
    }

    /// Whether `buffer` begins with `values` once the stream has caught up.
    bool has(const int *buffer, std::vector<int> values) const {
        HCCL_OK(rtStreamSynchronize(stream));
        return std::equal(values.begin(), values.end(), buffer);
    }
};

inline void two_ranks(const std::function<void(Rank)> &body) {
    on_device([&] {
        int32_t devices[] = {0, 1};
        HcclComm comms[2];
        HCCL_OK(HcclCommInitAll(2, devices, comms));
        auto play = [&](uint32_t id) {
            Rank rank{id, comms[id]};
            HCCL_OK(rtSetDevice(id));
            HCCL_OK(rtStreamCreate(&rank.stream, 0));
            body(rank);
        };
        std::thread other(play, 1);
        play(0), other.join();
    });
}
