// The one exception type.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_ERROR_HPP
#define DISTWORKER_CPP_ERROR_HPP

#include <stdexcept>

#include "../distworker.h"

// These types hold structs of the C API, which grow. So each minor version has an inline namespace
// of its own, and code compiled against two versions can share a process.
#define DIST_CPP_VERSION DIST_CPP_EXPAND_(DIST_VERSION_MAJOR, DIST_VERSION_MINOR)
#define DIST_CPP_EXPAND_(major, minor) DIST_CPP_JOIN_(major, minor)
#define DIST_CPP_JOIN_(major, minor) v##major##_##minor

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// A status other than `DIST_OK`, with its cause in `what()`.
class Error : public std::runtime_error {
 public:
  Error(DistStatus status, const char* message) : std::runtime_error(message), status_(status) {}
  DistStatus status() const noexcept { return status_; }

 private:
  DistStatus status_;
};

/// Throws the failure of a C call as an `Error`.
inline void check(DistStatus status) {
  if (status != DIST_OK) throw Error(status, dist_last_error());
}

namespace detail {

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(DIST_INVALID_ARGUMENT, message);
}

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
