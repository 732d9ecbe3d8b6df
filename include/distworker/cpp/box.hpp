// A typed view of a tensor, or of any slice of one. It owns nothing, and is passed by value.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_BOX_HPP
#define DISTWORKER_CPP_BOX_HPP

#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <utility>

#include "error.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// A number for each of up to `DIST_MAX_DIMS` dimensions, from braces or from a container.
class Dims {
 public:
  constexpr Dims() noexcept = default;
  Dims(std::initializer_list<std::size_t> values) {
    for (std::size_t value : values) push_back(value);
  }
  template <class Values, class = decltype(std::begin(std::declval<const Values&>()))>
  Dims(const Values& values) {
    for (auto value : values) push_back(static_cast<std::size_t>(value));
  }

  constexpr std::size_t size() const noexcept { return size_; }
  constexpr const std::size_t* begin() const noexcept { return values_; }
  constexpr const std::size_t* end() const noexcept { return values_ + size_; }
  constexpr std::size_t operator[](std::size_t dim) const noexcept { return values_[dim]; }
  constexpr std::size_t& operator[](std::size_t dim) noexcept { return values_[dim]; }

  void push_back(std::size_t value) {
    detail::require(size_ < DIST_MAX_DIMS, "a box has at most DIST_MAX_DIMS dimensions");
    values_[size_++] = value;
  }

 private:
  std::size_t size_ = 0;
  std::size_t values_[DIST_MAX_DIMS] = {};
};

/// Elements along up to `DIST_MAX_DIMS` dimensions, with strides that count elements. A task that
/// is given one orders by exactly those elements. `DistShape` says which strides are allowed: every
/// box that comes from a dense one by the methods here has such strides.
template <class T>
class Box {
 public:
  /// No elements.
  Box() : Box(nullptr, {0}) {}
  Box(T* data, const Dims& extents, const Dims& strides)
      : data_(data), extents_(extents), strides_(strides) {
    detail::require(extents.size() == strides.size(), "a box needs one stride for each extent");
  }
  /// A dense tensor whose last dimension is contiguous.
  Box(T* data, const Dims& extents) : Box(data, extents, extents) {
    std::size_t stride = 1;
    for (std::size_t dim = num_dims(); dim-- != 0;) {
      strides_[dim] = stride;
      detail::require(!__builtin_mul_overflow(stride, extents[dim], &stride),
                      "the extents are too large: their product overflows a size_t");
    }
  }
  template <class U, class = std::enable_if_t<std::is_same_v<const U, T>>>
  Box(const Box<U>& other) : Box(other.data(), other.extents(), other.strides()) {}

  T* data() const noexcept { return data_; }
  std::size_t num_dims() const noexcept { return extents_.size(); }
  const Dims& extents() const noexcept { return extents_; }
  const Dims& strides() const noexcept { return strides_; }
  std::size_t extent(std::size_t dim) const noexcept { return extents_[dim]; }
  std::size_t stride(std::size_t dim) const noexcept { return strides_[dim]; }

  /// The number of elements.
  std::size_t size() const noexcept {
    std::size_t size = 1;
    for (std::size_t extent : extents_) size *= extent;
    return size;
  }

  /// The element with one index for each dimension.
  template <class... Index>
  T& operator()(Index... index) const noexcept {
    [[maybe_unused]] std::size_t dim = 0, offset = 0;
    ((offset += static_cast<std::size_t>(index) * strides_[dim++]), ...);
    return data_[offset];
  }

  /// `count` indices of dimension `dim`, from `first` on and `step` apart. Throws if they are not
  /// all inside.
  Box slice(std::size_t dim, std::size_t first, std::size_t count, std::size_t step = 1) const {
    detail::require(dim < num_dims(), "the box has no such dimension");
    detail::require(step != 0 && first <= extent(dim), "the slice is out of range");
    const std::size_t rest = extent(dim) - first;
    detail::require(count == 0 || (rest != 0 && count - 1 <= (rest - 1) / step),
                    "the slice is out of range");
    Box part = *this;
    part.extents_[dim] = count;
    if (count > 1) part.strides_[dim] *= step;
    if (part.size() != 0) part.data_ += first * stride(dim);
    return part;
  }

  /// The box of these `extents` whose first element has the indices `first`. Throws if it is not
  /// all inside.
  Box block(const Dims& first, const Dims& extents) const {
    detail::require(first.size() == num_dims() && extents.size() == num_dims(),
                    "a block needs an index and an extent for each dimension");
    Box part = *this;
    for (std::size_t dim = 0; dim != num_dims(); ++dim) {
      part = part.slice(dim, first[dim], extents[dim]);
    }
    return part;
  }

  /// The same elements with two dimensions swapped.
  Box transposed(std::size_t one, std::size_t other) const {
    detail::require(one < num_dims() && other < num_dims(), "the box has no such dimension");
    Box result = *this;
    std::swap(result.extents_[one], result.extents_[other]);
    std::swap(result.strides_[one], result.strides_[other]);
    return result;
  }

 private:
  T* data_;
  Dims extents_, strides_;
};

namespace detail {

/// A `DistArg` together with the shape that it points to.
struct BoxArg : DistArg {
  DistShape own{};

  BoxArg() noexcept : DistArg{} { shape = &own; }
  BoxArg(const BoxArg& other) noexcept : DistArg(other), own(other.own) { shape = &own; }
  BoxArg& operator=(const BoxArg& other) noexcept {
    DistArg::operator=(other);
    own = other.own;
    shape = &own;
    return *this;
  }
};

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
