// Future<T>: what a task returns, to be awaited or passed to later tasks.
// SPDX-License-Identifier: Apache-2.0
//
// A future's value lies in a `Slot`. Its task gets the slot as one more argument, and a task that
// takes the future gets the slot too and follows the first. Each keeps the slot until it has ended.
// No future refers to another, so a chain of any length is freed without recursion.

#ifndef DISTWORKER_CPP_FUTURE_HPP
#define DISTWORKER_CPP_FUTURE_HPP

#include <atomic>
#include <memory>
#include <new>
#include <optional>
#include <type_traits>
#include <utility>

#include "handles.hpp"
#include "invoke.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {
namespace detail {

struct Nothing {};

/// Trivially copyable if `T` is, so that it can be staged for a child.
template <class T>
struct Slot {
  std::optional<std::conditional_t<std::is_void_v<T>, Nothing, T>> value;
};

template <class T>
struct FutureState {
  Link link;
  Slot<T> slot;
  /// Kept here because the engine forgets a failure at the next drain.
  std::optional<Error> error;
  std::atomic<bool> has_ended{false};

  /// Called as the task ends. `was_staged` if the engine knows the slot's bytes.
  void end(const Error* failure, bool was_staged) {
    if (failure != nullptr) {
      error = *failure;
      slot.value.reset();
      if (was_staged) clear_poison();
    }
    has_ended.store(true, std::memory_order_release);
  }

  /// The bytes go back to the heap, and must not cancel the tasks of their next owner.
  void clear_poison() noexcept {
    DistArg bytes = out(slot).no_copy().raw;
    DistTask event = Options().get();
    event.args = &bytes;
    event.num_args = 1;
    TaskId id = 0;
    if (dist_worker_submit_event(follow(link), &event, &id) == DIST_OK) {
      dist_worker_complete_event(follow(link), id, nullptr);
    }
  }
};

}  // namespace detail

/// The result of `Worker::async`. Copies share the value, which lives for as long as a copy or an
/// unfinished task needs it, even after the worker. Destroying one neither waits nor cancels.
template <class T>
class Future {
  using Reference = std::conditional_t<std::is_void_v<T>, void, std::add_lvalue_reference_t<const T>>;

 public:
  Future() noexcept = default;

  /// False if it was default-constructed or moved from.
  bool valid() const noexcept { return state_ != nullptr; }
  /// For `Worker::cancel` and the C API.
  TaskId id() const { return state(), id_; }

  /// Waits for the task, and gives its value or throws its failure, as often as it is called.
  Reference get() const& {
    if (!state().has_ended.load(std::memory_order_acquire)) wait();
    if (state_->error) throw *state_->error;
    if constexpr (!std::is_void_v<T>) return *state_->slot.value;
  }

  /// The same, but it uses the future up. The value is moved out if nothing else has it, and
  /// otherwise copied.
  T get() && {
    // A task lets go of the value before a wait for it returns.
    if (detail::follow(state().link)) wait();
    get();
    const auto used = std::move(state_);
    if constexpr (!std::is_void_v<T>) {
      if constexpr (std::is_copy_constructible_v<T>) {
        if (used.use_count() != 1) return *used->slot.value;
      }
      detail::require(used.use_count() == 1,
                      "the value cannot be copied, and another future or a task still has it");
      std::atomic_thread_fence(std::memory_order_acquire);
      return std::move(*used->slot.value);
    }
  }

  /// Whether `get` would return or throw at once.
  [[nodiscard]] bool is_ready() const { return wait_for(Duration::zero()); }

  /// The same, after waiting for up to `time`.
  [[nodiscard]] bool wait_for(Duration time) const {
    DistWorker* worker = detail::follow(state().link);
    if (worker == nullptr || state_->has_ended.load(std::memory_order_acquire)) return true;
    return DIST_NOT_READY != (time > Duration::zero()
                                  ? dist_worker_wait(worker, id_, detail::millis(time))
                                  : dist_worker_poll(worker, id_));
  }

 private:
  friend class Worker;
  using State = detail::FutureState<T>;
  Future(std::shared_ptr<State> state, TaskId task) noexcept : state_(std::move(state)), id_(task) {}

  State& state() const {
    detail::require(valid(), "the future is empty or has been moved from");
    return *state_;
  }

  void wait() const {
    DistWorker* worker = detail::follow(state_->link);
    const DistStatus status = worker ? dist_worker_wait(worker, id_, 0) : DIST_OK;
    if (state_->has_ended.load(std::memory_order_acquire)) return;
    check(status);
    throw Error(DIST_CANCELLED, "the future's task was cancelled, or its worker is gone");
  }

  std::shared_ptr<State> state_;
  TaskId id_ = 0;
};

namespace detail {

template <class... A>
inline constexpr bool has_future = (is_a<Future, A> || ...);

/// A thread task needs only the address: an argument of no bytes is not tracked or staged.
template <DistAccess access, class T>
Arg<Span<Seen<access, Slot<T>>>> slot_argument(Slot<T>& slot, bool is_remote) {
  require(!is_remote || is_plain_data<Slot<T>>,
          "a value to or from a child process must be of a trivially copyable type");
  auto argument = elements<access>(&slot, 1);
  if (!is_remote) argument.raw.bytes = 0;
  return argument;
}

/// From a parameter as it travels to what the function gets.
template <class V>
V&& resolve(V&& view) noexcept {
  return std::forward<V>(view);
}
template <class T>
const T& resolve(Span<const Slot<T>>&& slot) {
  // The engine cancels such a task unless a drain has come between the two.
  if (!slot.data()->value) throw Error(DIST_CANCELLED, "it takes the future of a failed task");
  return *slot.data()->value;
}

template <class A>
struct Resolved {
  using type = ParamFor<A>;
};
template <class T>
struct Resolved<Future<T>> {
  static_assert(!std::is_void_v<T>, "a Future<void> has no value to pass: use after(future)");
  using type = std::add_lvalue_reference_t<const T>;
};

template <class F, class... P>
constexpr auto returned() {
  if constexpr (std::is_invocable_v<F&, P...>) {
    return static_cast<std::decay<std::invoke_result_t<F&, P...>>*>(nullptr);
  } else if constexpr (accepts<F, P...>) {
    return static_cast<std::decay<std::invoke_result_t<F&, const Call&, P...>>*>(nullptr);
  } else {
    static_assert(never<F>,
                  "the task cannot be called with these arguments: a Future<T> gives const T&");
    return static_cast<std::decay<void>*>(nullptr);
  }
}

/// What `F` returns when it is submitted with `A`.
template <class F, class... A>
using Returned = typename std::remove_pointer_t<
    decltype(returned<std::decay_t<F>, typename Resolved<A>::type...>())>::type;

/// A function `F` with the parameters `P`, as a task that writes its result to a slot. It is
/// trivially copyable if `F` is, and callable when const if `F` is.
template <class F, class T, class... P>
struct Returning {
  F function;

  template <class... V, class G = F, std::enable_if_t<accepts<const G, P...>, int> = 0>
  void operator()(const Call& call, Span<Slot<T>> slot, V&&... views) const {
    store(function, call, *slot.data(), resolve(std::forward<V>(views))...);
  }
  template <class... V, class G = F, std::enable_if_t<!accepts<const G, P...>, int> = 0>
  void operator()(const Call& call, Span<Slot<T>> slot, V&&... views) {
    store(function, call, *slot.data(), resolve(std::forward<V>(views))...);
  }

 private:
  template <class G, class... V>
  static void store(G& function, const Call& call, Slot<T>& slot, V&&... values) {
    const auto compute = [&]() -> decltype(auto) {
      if constexpr (std::is_invocable_v<G&, P...>) {
        return function(std::forward<V>(values)...);
      } else {
        return function(call, std::forward<V>(values)...);
      }
    };
    if constexpr (std::is_void_v<T>) {
      compute();
    } else {
      // A child's copy of an output starts as any bytes.
      if constexpr (is_plain_data<Slot<T>>) ::new (&slot) Slot<T>;
      slot.value.emplace(compute());
    }
  }
};

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
