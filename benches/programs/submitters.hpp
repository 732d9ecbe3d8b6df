// Several threads that submit to one worker at once, each on buffers of its own.
#pragma once

#include "harness.hpp"

void benchmark_submitters(Options &options);
