// commute(x) and reduce(x, op): updates of the same memory that need no order among themselves.
// SPDX-License-Identifier: Apache-2.0
//
// Both take what inout() takes, and give the task the same view.

#ifndef DISTWORKER_CPP_UPDATES_HPP
#define DISTWORKER_CPP_UPDATES_HPP

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "invoke.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// An associative and commutative operation on `T`, for `reduce`. It stays registered until the
/// process ends, so make each one once, and copy it.
template <class T>
class Reduction {
 public:
  /// `combine(a, b)` gives a `T`, and `combine(a, identity)` is `a`. It runs on a thread of this
  /// process. If it throws, the tasks whose parts it was given fail.
  template <class F>
  Reduction(const T& identity, F combine) {
    static_assert(detail::is_bitwise<T> && alignof(T) <= 64,
                  "private copies hold trivially copyable types aligned to at most 64");
    auto owned = std::make_unique<F>(std::move(combine));
    const DistReduction raw{sizeof raw, sizeof(T), &identity, &combine_all<F>, owned.get()};
    distworker::check(dist_reduction_register(&raw, &access_));
    static_cast<void>(owned.release());
  }

  /// For the C API.
  std::uint32_t access() const noexcept { return access_; }

 private:
  template <class F>
  static std::int32_t combine_all(void* user, void* into, const void* from,
                                  std::size_t bytes) noexcept {
    const F& combine = *static_cast<const F*>(user);
    T* const total = static_cast<T*>(into);
    const T* const part = static_cast<const T*>(from);
    try {
      for (std::size_t i = 0; i != bytes / sizeof(T); ++i) total[i] = combine(total[i], part[i]);
      return 0;
    } catch (...) {
      return 1;
    }
  }

  std::uint32_t access_ = 0;
};

namespace detail {

template <class A>
using ElementOf = typename Param<ParamFor<A>>::Element;

template <class T>
constexpr DistDataType data_type_of() {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double> ||
                    (std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8),
                "a DistReduceOp needs integers, float or double: for other elements, give a "
                "DistDataType too, or use a Reduction");
  constexpr bool has_sign = std::is_signed_v<T>;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DIST_FLOAT32 : DIST_FLOAT64;
  if (sizeof(T) == 1) return has_sign ? DIST_INT8 : DIST_UINT8;
  if (sizeof(T) == 2) return has_sign ? DIST_INT16 : DIST_UINT16;
  if (sizeof(T) == 4) return has_sign ? DIST_INT32 : DIST_UINT32;
  return has_sign ? DIST_INT64 : DIST_UINT64;
}

template <class A>
A with_access(A argument, std::uint32_t access) noexcept {
  if (argument.raw.bytes != 0) argument.raw.access = access;
  return argument;
}

}  // namespace detail

/// The task reads and writes `x`. Tasks that commute on the same bytes run one at a time, in any order.
template <class X>
[[nodiscard]] auto commute(X&& x) {
  return detail::with_access(inout(std::forward<X>(x)), DIST_COMMUTE);
}
template <class T>
[[nodiscard]] auto commute(T* data, std::size_t count) {
  return commute(Span<T>(data, count));
}

/// The task only accumulates into the elements of `x` with `op`, as in `x[i] += part`. Such tasks run
/// at once, some of them on private copies.
template <class X>
[[nodiscard]] auto reduce(X&& x, DistReduceOp op) {
  auto argument = inout(std::forward<X>(x));
  constexpr DistDataType type = detail::data_type_of<detail::ElementOf<decltype(argument)>>();
  return detail::with_access(argument, DIST_ACCESS_REDUCE(type, op));
}
/// The same for elements that C++ has no type for, such as `DIST_BFLOAT16`.
template <class X>
[[nodiscard]] auto reduce(X&& x, DistReduceOp op, DistDataType type) {
  return detail::with_access(inout(std::forward<X>(x)), DIST_ACCESS_REDUCE(type, op));
}
/// The same with an operation of the program's own.
template <class X, class T>
[[nodiscard]] auto reduce(X&& x, const Reduction<T>& reduction) {
  auto argument = inout(std::forward<X>(x));
  static_assert(std::is_same_v<detail::ElementOf<decltype(argument)>, T>,
                "the reduction is for elements of another type");
  return detail::with_access(argument, reduction.access());
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
