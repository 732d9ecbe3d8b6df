// The CPU device, for tests that have a stand-in for the vendor's headers in the place of ours.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cases.hpp"

#pragma GCC visibility push(default)
namespace device {

using Ints = std::vector<int>;

/// Runs `body` in a process of its own, on a thread for each of two ranks. Each has its device.
void two_ranks(const std::function<void(int rank, void *comm)> &body);
/// The same on one thread, with no communicator.
void one_rank(const std::function<void()> &body);
/// A communicator of one rank.
void *lone_comm();
/// Runs `body` in a process for each of the two ranks of a rank table.
void two_processes(const std::function<void(int rank, const char *table)> &body);

int *upload(const Ints &values);
bool is_allocated(const void *address);

inline bool holds(const int *buffer, const Ints &values) { return std::equal(values.begin(), values.end(), buffer); }

/// A model with one stream.
struct Model {
    void *handle = nullptr, *stream = nullptr;

    Model();
    ~Model();
    /// Runs it, and waits.
    void run();
    /// GraphEngine does this before it releases the tasks.
    void unbind();

  private:
    bool is_complete_ = false;
};

}  // namespace device
#pragma GCC visibility pop
