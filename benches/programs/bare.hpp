// What the machine can do with no runtime at all.
#pragma once

#include <cstddef>

/// The time for a cache line to go to another process and come back.
double line_round_trip_ns(size_t trips);
/// The time per 64-byte message through a ring to another process, which acknowledges each.
double ring_message_ns(size_t messages);
/// The time to fork children that exit at once, and to wait for them all.
double fork_and_wait_ns(size_t children);
