// What new buffers cost, in time and in memory.
#pragma once

#include "harness.hpp"

/// A stream of tasks that each get a new buffer in a scope of their own, beside plain tasks.
void benchmark_scope(Options &options);
/// A chain of tasks that each copy the buffer before into a new one.
void benchmark_temporaries(Options &options);
