// All that a file of cases needs. See cases.cmake for how they become tests.
#pragma once

#include "cases.hpp"
#include "gate.hpp"
#include "leaks.hpp"
#include "worker.hpp"
