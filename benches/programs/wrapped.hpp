// The graphs on distworker, through its C++ wrapper.
#pragma once

#include "harness.hpp"

void benchmark_wrapped(Options &options);
