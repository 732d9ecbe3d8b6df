#pragma once

#include <distworker/distworker.hpp>

#include "cases.hpp"
#include "gate.hpp"

namespace dw = distworker;
using namespace std::chrono_literals;

inline dw::Config mixed() { return dw::Config().threads(2).sub_workers(2).device_ids({5, 9}); }

inline dw::Worker started(const dw::Config& config = mixed()) {
    dw::Worker worker(config);
    worker.init();
    return worker;
}

/// The statement throws a `dw::Error` with that status, and `part` in its text.
#define CHECK_THROWS(want, part, ...)           \
    try {                                       \
        __VA_ARGS__;                            \
        FAIL("no exception: %s", #__VA_ARGS__); \
    } catch (const dw::Error& error) {          \
        CHECK_CONTAINS(error.what(), part);     \
        CHECK_STATUS(error.status(), want);     \
    }
#define CHECK_REFUSED(part, ...) CHECK_THROWS(DIST_INVALID_ARGUMENT, part, __VA_ARGS__)
