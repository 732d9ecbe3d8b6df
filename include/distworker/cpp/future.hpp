// Future<T>: what a task returns, to be awaited or passed to later tasks.
// SPDX-License-Identifier: Apache-2.0
//
// A future's value lies in its `FutureState`. A task in this process is given the address of that as
// one more argument, and a task that takes the future follows the first and is given it too. Each
// keeps the state until it has ended. No future refers to another, so a chain of any length is freed
// without recursion.
//
// A task in another process returns the value as a `DistResult`. A plain value is copied to the state
// when the task ends. The elements of a vector or a string stay in shared memory, where other
// processes take them, and are copied to the state only if this process asks for them.

#ifndef DISTWORKER_CPP_FUTURE_HPP
#define DISTWORKER_CPP_FUTURE_HPP

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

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

/// Whether a `T` is a run of plain elements, and so can cross to another process as those.
template <class T>
inline constexpr bool is_sequence = false;
template <class E>
inline constexpr bool is_sequence<std::vector<E>> =
    is_bitwise<E> && !std::is_same_v<E, bool> && alignof(E) <= 16;
template <class C>
inline constexpr bool is_sequence<std::basic_string<C>> = true;

template <class T>
void require_crosses() {
  require(is_plain_data<Slot<T>> || is_sequence<T>,
          "a value to or from a child process must be of a trivially copyable type, "
          "a std::vector of one, or a string");
}

template <class T>
void return_sequence(const Call& call, const T& sequence) {
  distworker::check(dist_call_result_set(call.get(), sequence.data(), sequence.size() * sizeof *sequence.data()));
}

template <class T>
T load_sequence(const void* data, std::size_t bytes) {
  const auto* first = static_cast<const typename T::value_type*>(data);
  return T(first, first + bytes / sizeof *first);
}

template <class T>
struct FutureState final : Observer {
  Link link;
  Slot<T> slot;
  /// Of a task in another process. For a plain value, only until that ends.
  DistResult* result = nullptr;
  std::once_flag is_loaded;
  /// Kept here because the future may outlive the worker.
  std::optional<Error> error;
  std::atomic<bool> has_ended{false};

  ~FutureState() { dist_result_release(result); }

  void end(const Error* failure) override {
    if (failure != nullptr) {
      error = *failure;
      slot.value.reset();
    }
    if constexpr (is_plain_data<Slot<T>>) {
      if (failure == nullptr && result != nullptr) {
        std::memcpy(static_cast<void*>(&slot), returned().data(), sizeof slot);
      }
      dist_result_release(std::exchange(result, nullptr));
    }
    has_ended.store(true, std::memory_order_release);
  }

  /// The slot of a task that has ended, with the value if there is one.
  Slot<T>& loaded() {
    if constexpr (is_sequence<T>) {
      if (result != nullptr && !error) {
        std::call_once(is_loaded, [this] {
          slot.value.emplace(load_sequence<T>(returned().data(), returned().size()));
        });
      }
    }
    return slot;
  }

  Span<const char> returned() const {
    void* data = nullptr;
    std::size_t bytes = 0;
    distworker::check(dist_result_data(result, &data, &bytes));
    return {static_cast<const char*>(data), bytes};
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
    if (state_->error) report();
    if constexpr (!std::is_void_v<T>) return *state_->loaded().value;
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
    bool has_ended = false;
    distworker::check(dist_worker_has_ended(worker, id_, time > Duration::zero() ? detail::millis(time) : 0, &has_ended));
    return has_ended;
  }

 private:
  friend class Worker;
  using State = detail::FutureState<T>;
  Future(std::shared_ptr<State> state, TaskId task) noexcept : state_(std::move(state)), id_(task) {}

  State& state() const {
    detail::require(valid(), "the future is empty or has been moved from");
    return *state_;
  }

  /// Throws the failure, which the engine has to know: a parent has then handled it.
  [[noreturn]] void report() const {
    if (DistWorker* worker = detail::follow(state_->link)) dist_worker_poll(worker, id_);
    detail::throw_error(*state_->error);
  }

  void wait() const {
    DistWorker* worker = detail::follow(state_->link);
    const DistStatus status = worker ? dist_worker_wait(worker, id_, 0) : DIST_OK;
    if (state_->has_ended.load(std::memory_order_acquire)) return;
    distworker::check(status);
    throw Error(DIST_CANCELLED, "the future's task was cancelled, or its worker is gone");
  }

  std::shared_ptr<State> state_;
  TaskId id_ = 0;
};

namespace detail {

template <class... A>
inline constexpr bool has_future = (is_a<Future, A> || ...);

/// The bytes by which a task is given a `Future<T>`, its own or another's. In this process there are
/// none, so that nothing is tracked, and their address is that of the state.
template <class T>
struct FutureBytes {
  unsigned char byte;
};
template <class T>
using FutureView = Span<const FutureBytes<T>>;

template <class T>
Arg<FutureView<T>> future_argument(void* address, std::size_t bytes = 0, std::uint32_t flags = 0) {
  DistArg arg{};
  arg.ptr = address;
  arg.bytes = bytes;
  arg.flags = flags;
  return {arg};
}

template <class T>
FutureState<T>& state_of(FutureView<T> view) noexcept {
  return *static_cast<FutureState<T>*>(const_cast<void*>(static_cast<const void*>(view.data())));
}

/// From a parameter as it travels to what the function gets, which lives as long as this does.
template <class V>
struct Given {
  V&& view;
  Given(V&& travelled, bool) noexcept : view(std::forward<V>(travelled)) {}
  V&& get() noexcept { return std::forward<V>(view); }
};

template <class T>
struct Given<FutureView<T>> {
  FutureView<T> view;
  bool is_remote;
  /// Holds a sequence from another process.
  std::conditional_t<is_sequence<T>, T, Nothing> copy{};

  Given(FutureView<T> travelled, bool remote) noexcept : view(travelled), is_remote(remote) {}
  const T& get() {
    if constexpr (is_sequence<T>) {
      if (is_remote) return copy = load_sequence<T>(view.data(), view.size());
    }
    const Slot<T>& slot =
        is_remote ? *static_cast<const Slot<T>*>(static_cast<const void*>(view.data()))
                  : state_of(view).loaded();
    return *slot.value;
  }
};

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

/// A function `F` with the parameters `P`, as a task that gives its value to a future. It is
/// trivially copyable if `F` is, and callable when const if `F` is.
template <class F, class T, class... P>
struct Returning {
  F function;
  bool is_remote;

  template <class... V, class G = F, std::enable_if_t<accepts<const G, P...>, int> = 0>
  void operator()(const Call& call, FutureView<T> own, V&&... views) const {
    store(function, call, own, Given<V>(std::forward<V>(views), is_remote).get()...);
  }
  template <class... V, class G = F, std::enable_if_t<!accepts<const G, P...>, int> = 0>
  void operator()(const Call& call, FutureView<T> own, V&&... views) {
    store(function, call, own, Given<V>(std::forward<V>(views), is_remote).get()...);
  }

 private:
  template <class G, class... V>
  void store(G& callee, const Call& call, [[maybe_unused]] FutureView<T> own, V&&... values) const {
    const auto compute = [&]() -> decltype(auto) {
      if constexpr (std::is_invocable_v<G&, P...>) {
        return callee(std::forward<V>(values)...);
      } else {
        return callee(call, std::forward<V>(values)...);
      }
    };
    if constexpr (std::is_void_v<T>) {
      compute();
    } else if (!is_remote) {
      state_of(own).slot.value.emplace(compute());
    } else if constexpr (is_sequence<T>) {
      return_sequence<T>(call, compute());
    } else if constexpr (is_plain_data<Slot<T>>) {
      // Only a longer result is aligned to more than 16 bytes.
      const std::size_t least = alignof(Slot<T>) > 16 ? DIST_MAX_INLINE_RESULT_BYTES + 1 : 0;
      void* memory = nullptr;
      distworker::check(dist_call_result_alloc(call.get(), std::max(sizeof(Slot<T>), least), &memory));
      (::new (memory) Slot<T>)->value.emplace(compute());
    }
  }
};

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
