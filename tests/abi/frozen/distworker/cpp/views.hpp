// Typed views of memory. They own nothing, and are passed by value.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_VIEWS_HPP
#define DISTWORKER_CPP_VIEWS_HPP

#include <cstddef>
#include <type_traits>
#if __cplusplus >= 202002L
#include <ranges>
#endif

#include "error.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// Contiguous elements. From C++20 on it converts to `std::span`.
template <class T>
class Span {
 public:
  constexpr Span() noexcept = default;
  constexpr Span(T* data, std::size_t size) noexcept : data_(data), size_(size) {}
  template <class U, class = std::enable_if_t<std::is_same_v<const U, T>>>
  constexpr Span(Span<U> other) noexcept : Span(other.data(), other.size()) {}

  constexpr T* data() const noexcept { return data_; }
  constexpr std::size_t size() const noexcept { return size_; }
  constexpr bool empty() const noexcept { return size_ == 0; }
  constexpr T* begin() const noexcept { return data_; }
  constexpr T* end() const noexcept { return data_ + size_; }
  constexpr T& operator[](std::size_t index) const noexcept { return data_[index]; }

  /// `count` elements from `first` on. Throws if they are not all inside.
  Span subspan(std::size_t first, std::size_t count) const {
    detail::require(first <= size_ && count <= size_ - first, "the subspan is out of range");
    return {data_ + first, count};
  }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Part of a row-major matrix: `rows` runs of `cols` elements, whose starts are `stride` elements
/// apart. A task must use the stride that it is given: a staged copy may have another.
template <class T>
class Tile {
 public:
  constexpr Tile() noexcept = default;
  constexpr Tile(T* data, std::size_t rows, std::size_t cols, std::size_t stride) noexcept
      : data_(data), rows_(rows), cols_(cols), stride_(stride) {}
  /// A whole matrix without padding.
  constexpr Tile(T* data, std::size_t rows, std::size_t cols) noexcept
      : Tile(data, rows, cols, cols) {}
  template <class U, class = std::enable_if_t<std::is_same_v<const U, T>>>
  constexpr Tile(Tile<U> other) noexcept
      : Tile(other.data(), other.rows(), other.cols(), other.stride()) {}

  constexpr T* data() const noexcept { return data_; }
  constexpr std::size_t rows() const noexcept { return rows_; }
  constexpr std::size_t cols() const noexcept { return cols_; }
  constexpr std::size_t stride() const noexcept { return stride_; }
  constexpr Span<T> row(std::size_t i) const noexcept { return {data_ + i * stride_, cols_}; }
  constexpr T& operator()(std::size_t i, std::size_t j) const noexcept { return row(i)[j]; }

  /// The `height` by `width` elements from (`i`, `j`) on. Throws if they are not all inside.
  Tile block(std::size_t i, std::size_t j, std::size_t height, std::size_t width) const {
    detail::require(i <= rows_ && height <= rows_ - i && j <= cols_ && width <= cols_ - j,
                    "the block is out of range");
    if (height == 0 || width == 0) return {};
    return {data_ + i * stride_ + j, height, width, stride_};
  }

 private:
  T* data_ = nullptr;
  std::size_t rows_ = 0, cols_ = 0, stride_ = 0;
};

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#if __cplusplus >= 202002L
template <class T>
inline constexpr bool std::ranges::enable_borrowed_range<distworker::Span<T>> = true;
#endif

#endif
