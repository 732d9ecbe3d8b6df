// The calling convention: from C++ arguments to a DistTask, and from a DistCall back to them.
// SPDX-License-Identifier: Apache-2.0
//
// Each Span, Tile, Box or reference among a task's parameters is one DistArg, in order. The others
// are values, laid out in the parameter bytes as the members of a C struct would be. So either side
// of a call can be written in C. The DistArgs of a list come after all those, and a `ListPlace` for
// each list comes after the struct.

#ifndef DISTWORKER_CPP_INVOKE_HPP
#define DISTWORKER_CPP_INVOKE_HPP

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "lists.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// Where a task is running. A task that wants it takes a `const Call&` before its arguments.
class Call {
 public:
  explicit Call(const DistCall* call) noexcept : call_(call) {}

  std::uint32_t rank() const noexcept { return call_->rank; }
  std::uint32_t group_size() const noexcept { return call_->group_size; }
  /// -1 unless this is a chip task.
  std::int32_t device_id() const noexcept { return call_->device_id; }
  DistWorkerType worker_type() const noexcept { return DistWorkerType(call_->worker_type); }
  std::uint32_t worker_index() const noexcept { return call_->worker_index; }
  /// Among all the hosts of the topmost worker.
  std::uint32_t host() const noexcept { return call_->host; }
  /// Whether the task has been cancelled or has timed out, and should return.
  bool should_stop() const noexcept { return dist_call_should_stop(call_); }
  const DistCall* get() const noexcept { return call_; }

  /// Lets the task go on after it has returned, until `is_done()` is true. If that throws, the task
  /// fails. `stop` is called if the task is cancelled or times out, and must not throw. The rules are
  /// those of `dist_call_finish_later`.
  void finish_later(std::function<bool()> is_done, std::function<void()> stop = {}) const {
    detail::require(bool(is_done), "`is_done` is empty");
    std::unique_ptr<Later> later(new Later{std::move(is_done), std::move(stop)});
    const DistToken token{sizeof token, &Later::poll, &Later::ask_to_stop, later.get()};
    distworker::check(dist_call_finish_later(call_, &token));
    static_cast<void>(later.release());
  }

 private:
  struct Later {
    std::function<bool()> is_done;
    std::function<void()> stop;

    static std::int32_t poll(void* self, const char** message) noexcept {
      static thread_local std::string cause;
      std::int32_t state = DIST_TOKEN_FAILED;
      try {
        if (!static_cast<Later*>(self)->is_done()) return DIST_TOKEN_PENDING;
        state = DIST_TOKEN_DONE;
      } catch (const std::exception& error) {
        *message = cause.assign(error.what()).c_str();
      } catch (...) {
        *message = "it threw something that is no std::exception";
      }
      delete static_cast<Later*>(self);
      return state;
    }

    static void ask_to_stop(void* self) noexcept {
      if (const auto& stop = static_cast<Later*>(self)->stop) stop();
    }
  };

  const DistCall* call_;
};

namespace detail {

template <class... T>
struct List {};

template <class T>
inline constexpr bool never = false;

template <class T>
void store(unsigned char* to, const T& value) noexcept {
  if constexpr (!std::is_empty_v<T>) std::memcpy(to, std::addressof(value), sizeof(T));
}

template <class T>
T load(const void* bytes, std::size_t offset) noexcept {
  alignas(T) unsigned char storage[sizeof(T)];
  std::memcpy(storage, static_cast<const unsigned char*>(bytes) + offset, sizeof(T));
  return *std::launder(reinterpret_cast<T*>(storage));
}

/// The elements of an argument. The checks are for callers in C, which no compiler has checked.
template <class T>
T* elements_of(const DistArg& arg) {
  require(arg.bytes % sizeof(T) == 0, "an argument is not a whole number of elements");
  require(std::is_const_v<T> || arg.access != DIST_IN || arg.bytes == 0,
          "an argument that the task may write was submitted as an input");
  return static_cast<T*>(arg.ptr);
}

inline void require_no_box(const DistArg& arg) {
  require((arg.flags & DIST_ARG_BOX) == 0, "a box was submitted where the task takes no Box");
}

/// How a task's parameter of type `P` travels. This is a value; the specialisations are memory.
template <class P>
struct Param {
  static_assert(is_bitwise<P>,
                "a value passed to a task must be trivially copyable: "
                "capture it, or wrap it in in(), out() or inout()");
  static constexpr bool is_memory = false;
};

template <class T>
struct Param<T&> {
  static constexpr bool is_memory = true;
  using Element = T;
  using Writable = std::remove_const_t<T>&;
  static T& view(const DistArg& arg) {
    require_no_box(arg);
    require(arg.bytes == sizeof(T) && arg.rows <= 1, "an argument is not the size of its object");
    return *elements_of<T>(arg);
  }
};

template <class T>
struct Param<Span<T>> {
  static constexpr bool is_memory = true;
  using Element = T;
  using Writable = Span<std::remove_const_t<T>>;
  static Span<T> view(const DistArg& arg) {
    require_no_box(arg);
    require(arg.rows <= 1, "a tile was submitted where the task takes a Span");
    return {elements_of<T>(arg), arg.bytes / sizeof(T)};
  }
};

template <class T>
struct Param<Tile<T>> {
  static constexpr bool is_memory = true;
  using Element = T;
  using Writable = Tile<std::remove_const_t<T>>;
  static Tile<T> view(const DistArg& arg) {
    require_no_box(arg);
    if (arg.bytes == 0) return {};
    if (arg.rows <= 1) return {elements_of<T>(arg), 1, arg.bytes / sizeof(T)};
    require(arg.stride % sizeof(T) == 0, "a tile's stride is not a whole number of elements");
    return {elements_of<T>(arg), arg.rows, arg.bytes / sizeof(T), arg.stride / sizeof(T)};
  }
};

template <class T>
struct Param<Box<T>> {
  static constexpr bool is_memory = true;
  using Element = T;
  using Writable = Box<std::remove_const_t<T>>;
  /// A run of several elements, such as C may submit, becomes the last dimension.
  static Box<T> view(const DistArg& arg) {
    Dims extents, strides;
    const auto add = [&](std::size_t extent, std::size_t bytes) {
      require(bytes % sizeof(T) == 0, "a box's stride is not a whole number of elements");
      extents.push_back(extent);
      strides.push_back(bytes / sizeof(T));
    };
    const bool is_box = (arg.flags & DIST_ARG_BOX) != 0;
    for (std::size_t dim = 0; is_box && dim != arg.shape->num_dims; ++dim) {
      add(arg.shape->extents[dim], arg.shape->strides[dim]);
    }
    if (arg.rows > 1) add(arg.rows, arg.stride);
    const bool is_empty = std::count(extents.begin(), extents.end(), 0) != 0;
    if (!is_box || (arg.bytes != sizeof(T) && !is_empty)) add(arg.bytes / sizeof(T), sizeof(T));
    return {elements_of<T>(arg), extents, strides};
  }
};

/// The parameter that an argument of `submit` becomes, when no signature says otherwise.
template <class A>
struct Natural {
  static constexpr bool is_memory = false;
  using type = A;
};
template <class View>
struct Natural<Arg<View>> {
  static constexpr bool is_memory = true;
  using type = View;
};
template <class T>
struct Natural<NewBuffer<T>> : Natural<Arg<Span<T>>> {};
template <class View, class Allocator>
struct Natural<std::vector<Arg<View>, Allocator>> : Natural<Views<View>> {};

template <class A>
using ParamFor = typename Natural<std::decay_t<const A>>::type;

/// Which of a task's DistArgs belong to a list.
struct ListPlace {
  std::uint32_t first, count;
};

template <class... P>
inline constexpr bool has_list = (is_a<Views, P> || ...);

template <std::size_t count>
struct Layout {
  /// For each parameter, the index of its DistArg, or the offset of its value or its `ListPlace`.
  std::array<std::size_t, count> place{};
  /// Those of lists are not counted.
  std::size_t num_args = 0;
  std::size_t value_bytes = 0;
  /// Tells lists of values apart by their sizes and kinds, without needing RTTI.
  std::uint64_t value_shape = 0;
};

constexpr std::size_t round_up(std::size_t n, std::size_t step) {
  return (n + step - 1) / step * step;
}

template <class... P>
constexpr Layout<sizeof...(P)> make_layout() {
  struct Facts {
    bool is_memory, is_list;
    std::size_t size, alignment, kind;
  };
  constexpr std::array<Facts, sizeof...(P)> params{
      {{Param<P>::is_memory, has_list<P>, sizeof(P), alignof(P),
        std::is_floating_point_v<P> ? 1u : std::is_integral_v<P> ? 2u : 3u}...}};
  Layout<sizeof...(P)> result;
  std::size_t alignment = 1;
  for (std::size_t i = 0; i != params.size(); ++i) {
    if (params[i].is_list) continue;
    if (params[i].is_memory) {
      result.place[i] = result.num_args++;
      continue;
    }
    result.place[i] = round_up(result.value_bytes, params[i].alignment);
    result.value_bytes = result.place[i] + params[i].size;
    result.value_shape = result.value_shape * 1000003 + params[i].size * 4 + params[i].kind;
    alignment = std::max(alignment, params[i].alignment);
  }
  result.value_bytes = round_up(result.value_bytes, alignment);
  for (std::size_t i = 0; i != params.size(); ++i) {
    if (!params[i].is_list) continue;
    result.place[i] = round_up(result.value_bytes, alignof(ListPlace));
    result.value_bytes = result.place[i] + sizeof(ListPlace);
  }
  return result;
}

template <class... P>
inline constexpr auto layout = make_layout<P...>();

/// The arguments of one submit, packed for a task with parameters `P`. `tail_bytes` of room follow
/// the values.
template <std::size_t tail_bytes, class... P>
struct Packed {
  static constexpr std::size_t value_bytes = layout<P...>.value_bytes;
  static constexpr std::uint64_t value_shape = layout<P...>.value_shape;
  static_assert(value_bytes + tail_bytes <= DIST_MAX_PARAMS_BYTES,
                "the values are larger than DIST_MAX_PARAMS_BYTES: pass the large ones by in()");

  std::conditional_t<has_list<P...>, std::vector<DistArg>, std::array<DistArg, layout<P...>.num_args>> args;
  std::array<unsigned char, value_bytes + tail_bytes> params{};
  /// Whether every argument can be used in another process.
  bool is_portable = true;

  template <class... A>
  explicit Packed(const A&... arguments) {
    if constexpr (has_list<P...>) args.resize(layout<P...>.num_args);
    [[maybe_unused]] std::size_t i = 0;
    (put<P>(layout<P...>.place[i++], arguments), ...);
  }

  unsigned char* tail() noexcept { return params.data() + value_bytes; }

  /// Passes on the addresses of new buffers, after a submit of the same `arguments`.
  template <class... A>
  void deliver(const A&... arguments) const noexcept {
    [[maybe_unused]] std::size_t i = 0;
    (deliver_one(layout<P...>.place[i++], arguments), ...);
  }

 private:
  template <class To, class A>
  void put(std::size_t place, const A& argument) {
    static_assert(!has_list<To>, "the task takes Views: pass in_each(x), or a std::vector of in(x)");
    static_assert(Param<To>::is_memory || !Natural<A>::is_memory,
                  "the task takes this parameter by value: pass it without in(), out() or inout()");
    static_assert(!Param<To>::is_memory || Natural<A>::is_memory,
                  "the task takes a Span, a Tile or a reference: pass in(x), out(x) or inout(x)");
    if constexpr (Param<To>::is_memory && Natural<A>::is_memory) {
      static_assert(std::is_same_v<ParamFor<A>, To> ||
                        std::is_same_v<ParamFor<A>, typename Param<To>::Writable>,
                    "the argument does not match the task's parameter; in() gives a const view");
      args[place] = argument.raw;
      if constexpr (!is_plain_data<typename Param<To>::Element>) {
        is_portable = is_portable && (argument.raw.flags & DIST_ARG_NO_COPY) != 0;
      }
    } else if constexpr (!Param<To>::is_memory && !Natural<A>::is_memory) {
      static_assert(std::is_convertible_v<const A&, To>,
                    "the value does not convert to the task's parameter");
      store(params.data() + place, static_cast<To>(argument));
    }
  }

  template <class To, class View, class Allocator>
  void put(std::size_t place, const std::vector<Arg<View>, Allocator>& list) {
    static_assert(has_list<To>, "a task takes a list of arguments as Views<Span<T>>, or the like");
    if constexpr (has_list<To>) {
      store(params.data() + place, ListPlace{std::uint32_t(args.size()), std::uint32_t(list.size())});
      args.reserve(args.size() + list.size());
      for (const Arg<View>& argument : list) {
        args.emplace_back();
        put<typename To::iterator::reference>(args.size() - 1, argument);
      }
    }
  }

  template <class A>
  void deliver_one(std::size_t, const A&) const noexcept {}
  template <class T>
  void deliver_one(std::size_t place, const NewBuffer<T>& buffer) const noexcept {
    *buffer.target = {static_cast<T*>(args[place].ptr), args[place].bytes / sizeof(T)};
  }
};

template <class P>
P unpack(const DistCall& call, std::size_t place) {
  if constexpr (Param<P>::is_memory) {
    return Param<P>::view(call.args[place]);
  } else if constexpr (has_list<P>) {
    const auto list = load<ListPlace>(call.params, place);
    return P(Span<const DistArg>(call.args, call.num_args).subspan(list.first, list.count));
  } else {
    return load<P>(call.params, place);
  }
}

template <class F, class... P>
inline constexpr bool accepts = std::disjunction_v<std::is_invocable<F&, P...>,
                                                   std::is_invocable<F&, const Call&, P...>>;

template <class F, class... V>
void call_void(F& function, V&&... views) {
  static_assert(std::is_void_v<std::invoke_result_t<F&, V...>>,
                "a task returns nothing, and throws to fail: for a result, use async or out()");
  function(std::forward<V>(views)...);
}

template <class... P, class F, std::size_t... I>
void unpack_and_call(const DistCall& call, F& function, std::index_sequence<I...>) {
  constexpr std::size_t num_args = layout<P...>.num_args;
  require((call.num_args == num_args || (has_list<P...> && call.num_args > num_args)) &&
              call.params_bytes >= layout<P...>.value_bytes,
          "the task was submitted with other arguments than it takes");
  if constexpr (std::is_invocable_v<F&, P...>) {
    call_void(function, unpack<P>(call, layout<P...>.place[I])...);
  } else if constexpr (accepts<F, P...>) {
    const Call context(&call);
    call_void(function, context, unpack<P>(call, layout<P...>.place[I])...);
  } else {
    static_assert(never<F>,
                  "the task cannot be called with these arguments: in() gives Span<const T>, "
                  "Tile<const T> or const T&, and out() and inout() the same without const");
  }
}

/// Calls `function` with the call's arguments. No exception gets past it, into the engine.
template <class... P, class F>
std::int32_t run(const DistCall* call, F& function, List<P...>) noexcept {
  try {
    unpack_and_call<P...>(*call, function, std::index_sequence_for<P...>());
    return 0;
  } catch (const std::exception& exception) {
    return fail_with_current_exception(call, exception.what());
  } catch (...) {
    return fail_with_current_exception(call, "the task threw something that is not a std::exception");
  }
}

/// A declared parameter as it travels: a view is the same whether taken by value or by reference.
template <class P, class Bare = std::decay_t<P>>
using Canonical =
    std::conditional_t<std::is_lvalue_reference_v<P> && !is_a<Span, Bare> && !is_a<Tile, Bare> &&
                           !is_box<Bare> && !has_list<Bare>,
                       P, Bare>;

template <class... P>
struct WithoutCall {
  using type = List<Canonical<P>...>;
};
template <class... P>
struct WithoutCall<const Call&, P...> : WithoutCall<P...> {};
template <class... P>
struct WithoutCall<Call, P...> : WithoutCall<P...> {};

template <class R, class... P>
WithoutCall<P...> declared(R (*)(P...));
template <class R, class C, class... P>
WithoutCall<P...> declared(R (C::*)(P...));
template <class R, class C, class... P>
WithoutCall<P...> declared(R (C::*)(P...) const);
template <class F>
auto declared(const F&) -> decltype(detail::declared(&F::operator()));

/// The parameters of `F` as a `List`; void if it is generic or overloaded.
template <class F, class = void>
struct Signature {
  using type = void;
};
template <class F>
struct Signature<F, std::void_t<decltype(detail::declared(std::declval<F>()))>>
    : decltype(detail::declared(std::declval<F>())) {};

template <class F>
constexpr auto params_of() {
  using Params = typename Signature<F>::type;
  static_assert(!std::is_void_v<Params>,
                "a registered task needs parameters of known types, not `auto`");
  return Params();
}

template <class Given>
inline constexpr bool is_written_object =
    std::is_reference_v<Given> && !std::is_const_v<std::remove_reference_t<Given>>;

/// Whether a task takes by value an object that it was given to write, and so would write a copy.
template <class... Declared, class... Given>
constexpr bool drops_output(List<Declared...>*, List<Given...>) {
  if constexpr (sizeof...(Declared) == sizeof...(Given)) {
    return ((is_written_object<Given> && !std::is_reference_v<Declared>) || ...);
  } else {
    return false;
  }
}
template <class... Given>
constexpr bool drops_output(void*, List<Given...>) {
  return false;
}

}  // namespace detail

/// The body of a `DistTaskFn` written in C++, such as a library exports for spawned children:
///
///   extern "C" int32_t scale(const DistCall* call) {
///     return distworker::invoke(call, [](distworker::Span<double> x, double factor) { ... });
///   }
template <class F>
std::int32_t invoke(const DistCall* call, F function) noexcept {
  return detail::run(call, function, detail::params_of<F>());
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
