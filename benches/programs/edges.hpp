// The edges of a graph, for the peers that find none themselves. Working them out is not timed.
#pragma once

#include "graphs.hpp"

/// For each task, the earlier ones that it has to follow.
using Predecessors = std::vector<std::vector<uint32_t>>;

Predecessors find_predecessors(const Graph &graph);

/// The edges for a peer that is given one task after another, with handles of its predecessors.
/// A handle's slot is reused once its last successor has been submitted, so that the peer can free
/// the task as early as possible.
struct Handles {
    static constexpr uint32_t NONE = UINT32_MAX;

    /// Where each task's handle goes: `NONE` if nothing follows the task.
    std::vector<uint32_t> slot;
    /// Task `i` follows the handles in the slots `before[first[i]]` to `before[first[i + 1] - 1]`.
    std::vector<uint32_t> first, before;
    size_t num_slots = 0;

    Handles() = default;
    explicit Handles(const Graph &graph);
};
