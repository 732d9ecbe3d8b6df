// How a function object reaches the place where its task runs.
// SPDX-License-Identifier: Apache-2.0
//
// Every one-off task has the same callable, `trampoline`, and these parameter bytes:
//
//   the task's values | the function object, or a pointer to it | a DistTaskFn that knows its type
//
// That function has the same address in a forked child, if its code was loaded before init.

#ifndef DISTWORKER_CPP_CLOSURE_HPP
#define DISTWORKER_CPP_CLOSURE_HPP

#include <cstdint>
#include <type_traits>

#include "invoke.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {
namespace detail {

inline std::int32_t trampoline(const DistCall* call) noexcept {
  if (call->params_bytes < sizeof(DistTaskFn)) {
    return dist_call_fail(call, "this callable belongs to distworker.hpp, and serves only lambdas");
  }
  return load<DistTaskFn>(call->params, call->params_bytes - sizeof(DistTaskFn))(call);
}

/// A one-off task: a function object `F`, called with `P`.
template <class F, class... P>
struct Closure {
  static constexpr bool fits =
      layout<P...>.value_bytes + sizeof(F) + sizeof(DistTaskFn) <= DIST_MAX_PARAMS_BYTES;
  /// Whether `F` itself is in the parameters. Each run then has a copy of its own.
  static constexpr bool is_inline = is_bitwise<F> && fits;
  /// A member of reference type is what usually costs a lambda its standard layout.
  static constexpr bool may_hold_references = !std::is_standard_layout_v<F>;

  using Carried = std::conditional_t<is_inline, F, F*>;
  using Arguments = Packed<sizeof(Carried) + sizeof(DistTaskFn), P...>;

  static void attach(Arguments& packed, const Carried& carried) noexcept {
    store(packed.tail(), carried);
    store<DistTaskFn>(packed.tail() + sizeof(Carried), &start);
  }

  static std::int32_t start(const DistCall* call) noexcept {
    Carried carried = load<Carried>(call->params, Arguments::value_bytes);
    if constexpr (is_inline) {
      return run(call, carried, List<P...>());
    } else {
      return run(call, *carried, List<P...>());
    }
  }
};

/// The `DistTaskFn` of a registered function object, which is the call's `user`.
template <class F>
std::int32_t start_registered(const DistCall* call) noexcept {
  return run(call, *static_cast<F*>(call->user), params_of<F>());
}

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
