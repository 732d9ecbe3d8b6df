// Range, Chunk and sliced(x): what Worker::parallel_for takes, and what its function is given.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_LOOP_HPP
#define DISTWORKER_CPP_LOOP_HPP

#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "invoke.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// The indices of a loop. Each chunk but the last has a multiple of `grain` of them.
class Range {
 public:
  Range(std::int64_t begin, std::int64_t end, std::uint64_t grain = 1) noexcept
      : raw_{sizeof raw_, begin, end, grain, nullptr} {}
  /// From 0.
  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  Range(Count count) noexcept : Range(0, std::int64_t(count)) {}

  /// The C form, without steps.
  DistLoop get() const noexcept { return raw_; }

 private:
  DistLoop raw_;
};

/// The indices of one call of a loop's function, which may take this in the place of a `Call`.
/// Element 0 of each slice is that of index `begin()`.
class Chunk : public Call {
 public:
  Chunk(const Call& call) noexcept : Call(call) {}

  std::int64_t begin() const noexcept { return get()->begin; }
  std::int64_t end() const noexcept { return get()->end; }
  std::size_t size() const noexcept { return std::size_t(end() - begin()); }
};

/// What `sliced` gives.
template <class A>
struct Sliced {
  A argument;
  /// In bytes.
  std::size_t step;
  /// The indices that the chosen dimension has room for.
  std::size_t room;
};

/// Gives each chunk of a loop only its part of `argument`: `count` elements of a span for each index,
/// rows of a tile (or columns, if `dim` is 1), or layers of a box along `dim`. What is left over is a
/// halo, which each slice has at its end; an argument that is written can have none.
template <class A>
[[nodiscard]] Sliced<A> sliced(const A& argument, std::size_t count = 1, std::size_t dim = 0) {
  using View = detail::ParamFor<A>;
  static_assert(detail::Natural<A>::is_memory && !std::is_reference_v<View>,
                "sliced() takes in(x), out(x) or the like, of a container, a Tile or a Box");
  const DistArg& raw = argument.raw;
  std::size_t stride = sizeof(typename detail::Param<View>::Element), extent = raw.bytes / stride;
  if (raw.bytes == 0) return {argument, 0, SIZE_MAX};
  if (raw.flags & DIST_ARG_BOX) {
    detail::require(dim < raw.shape->num_dims, "the box has no such dimension");
    stride = raw.shape->strides[dim];
    extent = raw.shape->extents[dim];
  } else {
    detail::require(dim <= detail::is_a<Tile, View>, "the argument has no such dimension");
    if (detail::is_a<Tile, View> && dim == 0) {
      stride = raw.stride;
      extent = raw.rows == 0 ? 1 : raw.rows;
    }
  }
  detail::require(count != 0 && stride <= SIZE_MAX / count, "a slice's count is 0 or too large");
  detail::require(stride != 0 || extent <= 1, "a dimension with a stride of 0 cannot be sliced");
  return {argument, count * stride, extent / count};
}

namespace detail {

template <class... P>
struct WithoutCall<Chunk, P...> : WithoutCall<P...> {};
template <class... P>
struct WithoutCall<const Chunk&, P...> : WithoutCall<P...> {};

template <class A>
const A& unsliced(const A& argument) noexcept {
  return argument;
}
template <class A>
const A& unsliced(const Sliced<A>& slices) noexcept {
  return slices.argument;
}

/// The step of each argument that is memory, apart from lists. The library finds the dimension by its
/// step, and would take another one if the chosen one were too short.
template <class... A>
std::array<std::size_t, sizeof...(A) + 1> steps_of(const DistLoop& range, const A&... arguments) {
  [[maybe_unused]] const std::uint64_t indices = range.end > range.begin ? std::uint64_t(range.end) - std::uint64_t(range.begin) : 0;
  std::array<std::size_t, sizeof...(A) + 1> steps{};
  [[maybe_unused]] std::size_t next = 0;
  [[maybe_unused]] const auto add = [&](const auto& argument) {
    using Given = std::decay_t<decltype(argument)>;
    if constexpr (is_a<Sliced, Given>) {
      require(indices <= 1 || indices <= argument.room, "a sliced argument is too short for the loop's indices");
      steps[next++] = argument.step;
    }
    if constexpr (Natural<Given>::is_memory && !has_list<ParamFor<Given>>) ++next;
  };
  (add(arguments), ...);
  return steps;
}

struct Loop {
  DistLoop range;
  Span<const std::size_t> steps;

  DistStatus submit(DistWorker* worker, const DistTask* task, DistTaskId* id) const {
    // The arguments of lists come last, and are not sliced.
    std::vector<std::size_t> all;
    if (task->num_args > steps.size()) {
      all.assign(steps.begin(), steps.end());
      all.resize(task->num_args);
    }
    DistLoop with_steps = range;
    with_steps.steps = all.empty() ? steps.data() : all.data();
    return dist_worker_submit_loop(worker, task, &with_steps, id);
  }
};

}  // namespace detail
}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
