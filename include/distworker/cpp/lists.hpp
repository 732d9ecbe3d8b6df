// Lists of arguments whose length is known only at run time, such as the inputs of a concat.
// SPDX-License-Identifier: Apache-2.0
//
// `submit` takes a `std::vector<Arg<View>>` wherever it takes an `Arg<View>`, and the task then gets
// `Views<View>`. invoke.hpp says how a list travels.

#ifndef DISTWORKER_CPP_LISTS_HPP
#define DISTWORKER_CPP_LISTS_HPP

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>
#include <vector>

#include "arguments.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

namespace detail {

template <class P>
struct Param;

template <DistAccess access, class Range>
auto declare_each(Range&& range) {
  using Element = decltype(*std::begin(range));
  // An element of a temporary container is a temporary too, which `declare` takes only if it is a view.
  constexpr bool lasts = std::is_lvalue_reference_v<Range> || is_a<Span, std::remove_cv_t<Range>>;
  using Passed = std::conditional_t<lasts, Element, std::remove_reference_t<Element>>;
  std::vector<decltype(declare<access>(std::declval<Passed>()))> list;
  for (auto&& element : range) list.push_back(declare<access>(static_cast<Passed&&>(element)));
  return list;
}

}  // namespace detail

/// What a task gets for a list: a `View` of each argument, in order. It is valid until the task returns.
template <class View>
class Views {
 public:
  class iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = std::decay_t<View>;
    using difference_type = std::ptrdiff_t;
    using reference = View;
    using pointer = void;

    explicit iterator(const DistArg* at = nullptr) noexcept : at_(at) {}
    View operator*() const { return detail::Param<View>::view(*at_); }
    iterator& operator++() noexcept { return ++at_, *this; }
    iterator operator++(int) noexcept { return iterator(at_++); }
    bool operator==(iterator other) const noexcept { return at_ == other.at_; }
    bool operator!=(iterator other) const noexcept { return at_ != other.at_; }

   private:
    const DistArg* at_;
  };

  explicit Views(Span<const DistArg> args) noexcept : args_(args) {}
  template <class U, class = std::enable_if_t<std::is_same_v<U, typename detail::Param<View>::Writable>>>
  Views(Views<U> writable) noexcept : args_(writable.get()) {}

  std::size_t size() const noexcept { return args_.size(); }
  bool empty() const noexcept { return args_.empty(); }
  iterator begin() const noexcept { return iterator(args_.begin()); }
  iterator end() const noexcept { return iterator(args_.end()); }
  View operator[](std::size_t index) const { return *iterator(&args_[index]); }

  /// The C form.
  Span<const DistArg> get() const noexcept { return args_; }

 private:
  Span<const DistArg> args_;
};

/// The list of `in(x)` for each `x` of `range`.
template <class Range>
[[nodiscard]] auto in_each(Range&& range) {
  return detail::declare_each<DIST_IN>(std::forward<Range>(range));
}
template <class Range>
[[nodiscard]] auto out_each(Range&& range) {
  return detail::declare_each<DIST_OUT>(std::forward<Range>(range));
}
template <class Range>
[[nodiscard]] auto inout_each(Range&& range) {
  return detail::declare_each<DIST_INOUT>(std::forward<Range>(range));
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
