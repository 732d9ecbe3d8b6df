// The cost of a request: a launch on new buffers, against submitting the same operators.
#pragma once

#include "harness.hpp"

void benchmark_launches(Options &options);
