// The recursive searches as nested tasks: through the C API, the C++ wrapper, and its futures.
#pragma once

#include "harness.hpp"

void benchmark_nested(Options &options);
