// Counts calls to the C allocator, in this process and in those it forks.
#pragma once

#include <cstdint>

/// Must come before any thread or child starts.
void start_counting_allocations();
uint64_t allocations();
