// The cases that only distworker runs: latencies, and the cost of its promises.
#pragma once

#include "harness.hpp"

using Probe = void (*)(Options &);

/// Null if no probe has this name.
Probe find_probe(const std::string &name);
