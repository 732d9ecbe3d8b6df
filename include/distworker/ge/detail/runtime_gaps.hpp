// distworker: what the headers of ge_runtime need when the CPU device's include directory comes before
// GraphEngine's, and its runtime/*.h so take the place of the vendor's. Include it before those headers.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>

#include "runtime/rt.h"

#ifdef DISTWORKER_RUNTIME_RT_H
// GraphEngine's kernel tasks hold this description of the L2 cache by value. An HCCL task never looks inside.
struct rtL2Ctrl_t {
    uint64_t words[34];
};
#endif

// GraphEngine has a second copy of the error codes, as constants, which our macros would garble. The
// vendor's two copies keep each other out with this guard.
#if defined(DISTWORKER_ACL_ERROR_CODES_RT_ERROR_CODES_H) && !defined(__INC_EXTERNEL_RT_ERROR_CODES_H__)
#define __INC_EXTERNEL_RT_ERROR_CODES_H__
#endif
