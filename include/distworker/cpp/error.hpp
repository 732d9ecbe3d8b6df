// The one exception type, and how a task's own exception travels inside it.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_ERROR_HPP
#define DISTWORKER_CPP_ERROR_HPP

#include <cstdint>
#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>
#include <typeinfo>
#include <utility>
#if defined(__GLIBCXX__) && defined(__cpp_rtti)
#include <cxxabi.h>
#endif

#include "../distworker.h"

// These types hold structs of the C API, which grow. So each minor version has an inline namespace
// of its own, and code compiled against two versions can share a process.
#define DIST_CPP_VERSION DIST_CPP_EXPAND_(DIST_VERSION_MAJOR, DIST_VERSION_MINOR)
#define DIST_CPP_EXPAND_(major, minor) DIST_CPP_JOIN_(major, minor)
#define DIST_CPP_JOIN_(major, minor) v##major##_##minor

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// A status other than `DIST_OK`, with its cause in `what()`. If it reports the exception of a task
/// in this process, a handler for that exception's class catches it too, and gets the original.
class Error : public std::runtime_error {
 public:
  Error(DistStatus status, const char* message, std::exception_ptr cause = nullptr)
      : std::runtime_error(message), status_(status), cause_(std::move(cause)) {}
  DistStatus status() const noexcept { return status_; }
  /// What the task has thrown. Null if it ran in another process, and for any other failure.
  const std::exception_ptr& cause() const noexcept { return cause_; }

 private:
  DistStatus status_;
  std::exception_ptr cause_;
};

namespace detail {

/// Marks the engine's exceptions that are `std::exception_ptr`s of this standard library.
#ifdef __GLIBCXX__
inline constexpr std::uint64_t exception_kind = 0x474e5543432b2b00;  // "GNUCC++"
#else
inline constexpr std::uint64_t exception_kind = 0x434c4e47432b2b00;  // "CLNGC++"
#endif

/// Fails a task with the exception that is being handled.
inline std::int32_t fail_with_current_exception(const DistCall* call, const char* message) noexcept {
  const auto release = [](void* owned) noexcept { delete static_cast<std::exception_ptr*>(owned); };
  try {
    auto* const exception = new std::exception_ptr(std::current_exception());
    return dist_call_fail_with(call, message, exception_kind, exception, release);
  } catch (const std::bad_alloc&) {
    return dist_call_fail(call, message);
  }
}

/// The failure that the C API has just reported, from a call or to a callback.
inline Error reported(DistStatus status, const char* message) {
  std::exception_ptr cause;
  const auto take = [](void* to, void* from) noexcept {
    *static_cast<std::exception_ptr*>(to) = *static_cast<std::exception_ptr*>(from);
  };
  dist_last_exception(exception_kind, take, &cause);
  return Error(status, message, std::move(cause));
}

#if defined(__GLIBCXX__) && defined(__cpp_rtti)

// Callers catch `Error`, and they also catch what their tasks throw. No class can derive from both,
// since the second is known only at run time. But libstdc++ asks the `type_info` of a thrown object
// whether a handler matches, so an `Error` is thrown with one that asks its cause as well. libstdc++
// throws `ios_base::failure` in this way, to match the classes of that name in both of its ABIs.
class ErrorOrCause final : public __cxxabiv1::__class_type_info {
 public:
  ErrorOrCause() : __class_type_info(typeid(Error).name()) {}

 private:
  using __class_type_info::__do_upcast;
  bool __do_upcast(const __class_type_info* handler, void** object) const override {
    if (typeid(Error).__do_upcast(handler, object)) return true;
    const std::exception_ptr& cause = static_cast<const Error*>(*object)->cause();
    void* original;  // An `exception_ptr` is the address of its object.
    static_assert(sizeof cause == sizeof original);
    std::memcpy(&original, &cause, sizeof original);
    if (!cause || !cause.__cxa_exception_type()->__do_upcast(handler, &original)) return false;
    *object = original;
    return true;
  }
};

[[noreturn]] inline void throw_error(const Error& error) {
  if (!error.cause()) throw error;
  static ErrorOrCause type;
  void* const copy = ::new (__cxxabiv1::__cxa_allocate_exception(sizeof error)) Error(error);
  __cxxabiv1::__cxa_throw(copy, &type, [](void* thrown) { static_cast<Error*>(thrown)->~Error(); });
}

#else

[[noreturn]] inline void throw_error(const Error& error) { throw error; }

#endif

[[noreturn]] inline void throw_last(DistStatus status) { throw_error(reported(status, dist_last_error())); }

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(DIST_INVALID_ARGUMENT, message);
}

}  // namespace detail

/// Throws the failure of a C call as an `Error`.
inline void check(DistStatus status) {
  if (status != DIST_OK) detail::throw_last(status);
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
