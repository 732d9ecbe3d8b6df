// The one exception type.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_ERROR_HPP
#define DISTWORKER_CPP_ERROR_HPP

#include <stdexcept>

#include "../distworker.h"

// The inline namespace changes with the layout of these types, so that code compiled against two
// versions of the wrapper can share a process.
namespace distworker {
inline namespace v1 {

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
}  // namespace v1
}  // namespace distworker

#endif
