// Tasks on the ints of the test device.
#pragma once

#include <algorithm>

#include "test_device.hpp"

using namespace test;

constexpr size_t COUNT = 1024, BYTES = COUNT * sizeof(int);

/// Adds 1 to each int.
inline Task bump(int *data, size_t count = COUNT) {
    return Task(CHIP, {on_device(inout(data, count))}, [count](Call call) {
        for (size_t i = 0; i < count; i++) TestDevice::arg(call)[i]++;
    });
}

inline Task fill(int *data, int value, size_t count = COUNT) {
    return Task(CHIP, {on_device(out(data, count))}, [=](Call call) { std::fill_n(TestDevice::arg(call), count, value); });
}

/// Adds `from` to `to`.
inline Task add(const int *from, int *to, size_t count = COUNT) {
    return Task(CHIP, {on_device(in(from, count)), on_device(inout(to, count))}, [count](Call call) {
        for (size_t i = 0; i < count; i++) TestDevice::arg(call, 1)[i] += TestDevice::arg(call, 0)[i];
    });
}

/// Copies the last int of `from`, on the host.
inline Task peek(DistWorkerType type, const int *from, int *to, size_t count = COUNT) {
    return Task(type, {in(from, count), out(to)}, [count](Call call) { *arg(call, 1) = arg(call)[count - 1]; });
}

inline bool all_are(const int *data, int value, size_t count = COUNT) {
    return std::all_of(data, data + count, [value](int it) { return it == value; });
}

/// Returns when `count` tasks have ended, without a wait, which would bring their data home.
inline void await_ends(Handle worker, uint64_t count) {
    const auto ended = [](const DistCounters &it) { return it.succeeded + it.failed + it.cancelled; };
    EVENTUALLY(ended(worker.counters()) >= count);
}

#define CHECK_MOVED(worker, in, out) \
    (CHECK_EQ((worker).counters().bytes_to_devices, in), CHECK_EQ((worker).counters().bytes_from_devices, out))
