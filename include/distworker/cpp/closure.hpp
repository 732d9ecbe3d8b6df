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

#include <atomic>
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

template <class T>
inline constexpr bool is_function_pointer = std::is_function_v<std::remove_pointer_t<T>>;

/// If `value` is a function or points to one, throws unless forked children have its code. The answer
/// is not kept: another library may be loaded at the same address later.
template <class T>
void require_inherited([[maybe_unused]] DistWorker* worker, [[maybe_unused]] const T& value) {
  if constexpr (is_function_pointer<T>) {
    const void* const code = reinterpret_cast<const void*>(+value);
    if (code != nullptr) distworker::check(dist_worker_check_code(worker, code));
  }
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

  /// Throws unless forked children have this code. `key` differs from worker to worker.
  static void require_inherited(DistWorker* worker, std::uint64_t key) {
    // It lies in the library of `start`, and goes with that. But the loader may let two libraries share
    // it, so it says which `start` has passed.
    static std::atomic<std::uint64_t> passed{0};
    key ^= reinterpret_cast<std::uintptr_t>(&start);
    if (passed.load(std::memory_order_relaxed) == key) return;
    detail::require_inherited(worker, start);
    passed.store(key, std::memory_order_relaxed);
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
