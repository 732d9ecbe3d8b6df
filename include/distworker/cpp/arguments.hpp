// in(x), out(x) and inout(x): the memory that a task uses, and the view of it that the task gets.
// SPDX-License-Identifier: Apache-2.0
//
//   x                                  in(x) gives      out(x) and inout(x) give
//   an array, a contiguous container   Span<const T>    Span<T>
//   a pointer and a count              Span<const T>    Span<T>
//   a Tile<T>                          Tile<const T>    Tile<T>
//   a Box<T>                           Box<const T>     Box<T>
//   any other object, or object(x)     const T&         T&
//
// Tasks are ordered by those bytes alone, not by what the bytes point to.

#ifndef DISTWORKER_CPP_ARGUMENTS_HPP
#define DISTWORKER_CPP_ARGUMENTS_HPP

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

#include "box.hpp"
#include "views.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

namespace detail {

template <class View>
inline constexpr bool is_box = false;
template <class T>
inline constexpr bool is_box<Box<T>> = true;

}  // namespace detail

/// An argument that its task receives as a `View`.
template <class View>
struct Arg {
  /// That of a box points to a shape in this object.
  std::conditional_t<detail::is_box<View>, detail::BoxArg, DistArg> raw;

  /// The argument only orders tasks and is never staged: a device pointer, or a token.
  [[nodiscard]] Arg no_copy() const noexcept {
    Arg result = *this;
    result.raw.flags |= DIST_ARG_NO_COPY;
    return result;
  }

  /// A chip task's view points to a copy on its device: see `Worker::set_device_memory`.
  [[nodiscard]] Arg on_device() const noexcept {
    Arg result = *this;
    result.raw.flags |= DIST_ARG_DEVICE;
    return result;
  }
};

/// What `out_new` gives.
template <class T>
struct NewBuffer {
  DistArg raw;
  Span<T>* target;
};

/// What `object` gives.
template <class T>
struct Object {
  T* address;
};

/// Makes a container count as one object, so that a thread task can resize it:
/// `inout(object(list))`. Every task that uses the container must then name it in this way.
template <class T>
Object<T> object(T& x) noexcept {
  return {std::addressof(x)};
}

namespace detail {

/// Whether a copy of the bytes of a `T` is a `T`.
template <class T>
inline constexpr bool is_bitwise =
    std::is_trivially_copy_constructible_v<T> && std::is_trivially_destructible_v<T>;

/// Whether a `T` means the same in another process. Wider than `is_bitwise` by atomics and arrays.
template <class T>
inline constexpr bool is_plain_data =
    is_bitwise<std::remove_all_extents_t<T>> || std::is_trivially_copyable_v<T>;

template <class T>
using DataOf = decltype(std::data(std::declval<T&>()));

template <class T, class = void>
inline constexpr bool is_contiguous = false;
template <class T>
inline constexpr bool is_contiguous<
    T, std::void_t<DataOf<T>, decltype(std::size(std::declval<T&>()))>> =
    std::is_pointer_v<DataOf<T>>;

template <template <class> class Template, class T>
inline constexpr bool is_a = false;
template <template <class> class Template, class T>
inline constexpr bool is_a<Template, Template<T>> = true;

template <DistAccess access, class T>
using Seen = std::conditional_t<access == DIST_IN, const T, T>;

template <class T>
std::size_t bytes_of(std::size_t count) {
  require(count <= SIZE_MAX / sizeof(T), "the count is too large: its bytes overflow a size_t");
  return count * sizeof(T);
}

template <DistAccess access, class T>
DistArg describe(T* data, std::size_t rows, std::size_t cols, std::size_t stride) {
  static_assert(access == DIST_IN || !std::is_const_v<T>,
                "out() and inout() need memory that is not const");
  // To the C API, no rows means one and a null output asks for a new buffer. An empty view means
  // neither, so it becomes an empty input.
  DistArg arg{};
  if (rows == 0 || cols == 0) return arg;
  require(data != nullptr, "an argument is null; out_new() is the way to ask for a new buffer");
  arg.ptr = const_cast<void*>(static_cast<const volatile void*>(data));
  arg.bytes = bytes_of<T>(cols);
  arg.access = access;
  arg.rows = rows;
  arg.stride = bytes_of<T>(stride);
  return arg;
}

template <DistAccess access, class T>
BoxArg describe(const Box<T>& box) {
  BoxArg arg;
  const bool is_empty = std::count(box.extents().begin(), box.extents().end(), 0) != 0;
  static_cast<DistArg&>(arg) = describe<access>(box.data(), 1, is_empty ? 0 : 1, 0);
  arg.rows = 0;
  arg.flags = DIST_ARG_BOX;
  arg.shape = &arg.own;
  arg.own.num_dims = box.num_dims();
  for (std::size_t dim = 0; dim != box.num_dims(); ++dim) {
    arg.own.extents[dim] = box.extent(dim);
    arg.own.strides[dim] = bytes_of<T>(box.stride(dim));
  }
  return arg;
}

template <DistAccess access, class T>
Arg<Span<Seen<access, T>>> elements(T* data, std::size_t count) {
  return {describe<access>(data, 1, count, count)};
}

template <DistAccess access, class T>
Arg<Seen<access, T>&> single(T* address) {
  return {describe<access>(address, 1, 1, 1)};
}

template <DistAccess access, class X>
auto declare(X&& x) {
  using T = std::remove_cv_t<std::remove_reference_t<X>>;
  if constexpr (is_a<Tile, T>) {
    using Element = std::remove_pointer_t<decltype(x.data())>;
    return Arg<Tile<Seen<access, Element>>>{
        describe<access>(x.data(), x.rows(), x.cols(), x.stride())};
  } else if constexpr (is_box<T>) {
    using Element = std::remove_pointer_t<decltype(x.data())>;
    return Arg<Box<Seen<access, Element>>>{describe<access>(x)};
  } else if constexpr (is_a<Object, T>) {
    return single<access>(x.address);
  } else if constexpr (is_contiguous<T>) {
    // A view, unlike a container, does not pass its constness on to the elements.
    constexpr bool is_view = is_bitwise<T> && std::is_same_v<DataOf<T>, DataOf<const T>>;
    static_assert(std::is_lvalue_reference_v<X> || is_view,
                  "a temporary would be gone before the task runs");
    return elements<access>(std::data(x), static_cast<std::size_t>(std::size(x)));
  } else {
    static_assert(!std::is_pointer_v<T>, "a pointer needs a count: in(p, count), or in(*p)");
    static_assert(std::is_pointer_v<T> || std::is_lvalue_reference_v<X>,
                  "a temporary would be gone before the task runs; pass it without in()");
    return single<access>(std::addressof(x));
  }
}

}  // namespace detail

/// The task reads `x`.
template <class X>
[[nodiscard]] auto in(X&& x) {
  return detail::declare<DIST_IN>(std::forward<X>(x));
}
template <class T>
[[nodiscard]] auto in(T* data, std::size_t count) {
  return detail::elements<DIST_IN>(data, count);
}

/// The task writes all of `x`, and reads none of it first.
template <class X>
[[nodiscard]] auto out(X&& x) {
  return detail::declare<DIST_OUT>(std::forward<X>(x));
}
template <class T>
[[nodiscard]] auto out(T* data, std::size_t count) {
  return detail::elements<DIST_OUT>(data, count);
}

/// The task reads and writes `x`.
template <class X>
[[nodiscard]] auto inout(X&& x) {
  return detail::declare<DIST_INOUT>(std::forward<X>(x));
}
template <class T>
[[nodiscard]] auto inout(T* data, std::size_t count) {
  return detail::elements<DIST_INOUT>(data, count);
}

/// The task writes all of a new arena buffer of `count` elements, and `submit` points `target` at
/// it. It is not zeroed. It belongs to the innermost `Scope`, or to the `Graph` being captured; with
/// neither, it lives as long as the worker.
template <class T>
[[nodiscard]] NewBuffer<T> out_new(Span<T>& target, std::size_t count) {
  static_assert(detail::is_plain_data<T> && !std::is_const_v<T> && alignof(T) <= 64,
                "the arena holds trivially copyable types aligned to at most 64");
  DistArg arg{};
  arg.bytes = detail::bytes_of<T>(count);
  arg.access = count == 0 ? DIST_IN : DIST_OUT;
  return {arg, &target};
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
