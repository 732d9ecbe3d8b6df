// The source line of a submit, which names a one-off task in errors, dumps and traces.
// SPDX-License-Identifier: Apache-2.0
//
// Only a default argument can learn its caller's line, and none can follow a parameter pack. So a call
// that begins with options gives its line as those are converted to `OptionsAt`. A call without them
// has eight optional parameters in the place of a pack, and then a `Site`.

#ifndef DISTWORKER_CPP_SITE_HPP
#define DISTWORKER_CPP_SITE_HPP

#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "loop.hpp"
#include "options.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {
namespace detail {

class Site {
 public:
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept {
    return Site(file, std::uint32_t(line));
  }
  static constexpr Site unknown() noexcept { return Site(nullptr, 0); }

  /// The id under which `callable` has this line for its name.
  std::int32_t name(DistWorker* worker, std::int32_t callable) const {
    if (file_ != nullptr) distworker::check(dist_worker_callable_at(worker, callable, file_, line_, &callable));
    return callable;
  }

 private:
  constexpr Site(const char* file, std::uint32_t line) noexcept : file_(file), line_(line) {}

  const char* file_;
  std::uint32_t line_;
};

/// A parameter that takes `Options`. It refers to them, so it must not outlive the call.
struct OptionsAt {
  OptionsAt(const Options& given = Options(), Site from = Site::here()) noexcept
      : options(given), site(from) {}

  const Options& options;
  Site site;
};

/// The same for a `Range`.
struct RangeAt : Range {
  RangeAt(const Range& given, Site from = Site::here()) noexcept : Range(given), site(from) {}
  RangeAt(std::int64_t begin, std::int64_t end, std::uint64_t grain = 1, Site from = Site::here()) noexcept
      : RangeAt(Range(begin, end, grain), from) {}
  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  RangeAt(Count count, Site from = Site::here()) noexcept : RangeAt(Range(count), from) {}

  Site site;
};

/// An optional parameter that was given no argument.
struct None {};

inline constexpr std::size_t optional_parameters = 8;

template <class F, class Tuple, std::size_t... I>
auto apply_first(F& function, const Tuple& arguments, std::index_sequence<I...>) {
  return function(std::get<I>(arguments)...);
}

/// Calls `function` with those of the `arguments` that were given.
template <class F, class... A>
auto apply_given(F function, const A&... arguments) {
  static_assert(sizeof...(A) == optional_parameters);
  constexpr std::size_t count = (std::size_t(!std::is_same_v<A, None>) + ...);
  return apply_first(function, std::tie(arguments...), std::make_index_sequence<count>());
}

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
