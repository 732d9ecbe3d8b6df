// Captured tasks, launched many times.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_GRAPH_HPP
#define DISTWORKER_CPP_GRAPH_HPP

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "invoke.hpp"
#include "options.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

class Graph;
class Worker;

namespace detail {

/// What the wrapper must remember of a capture.
struct Recording {
  DistWorker* worker;
  /// The closures that are not carried in their tasks' parameters.
  std::vector<std::shared_ptr<void>> closures;
  /// `Layout::value_shape` of each task that has values.
  std::unordered_map<TaskId, std::uint64_t> value_shapes;
};

inline thread_local Recording* current_recording = nullptr;

}  // namespace detail

/// New values for the tasks of one launch.
class Updates {
 public:
  /// Replaces all the values of a captured task: those of its arguments that were not `in`, `out`
  /// or `inout`, in order and with the types that the task was given.
  template <class... T>
  Updates& set(TaskId task, const T&... values) {
    static_assert(sizeof...(T) > 0 && detail::layout<detail::ParamFor<T>...>.num_args == 0,
                  "a launch can change a task's values, not its memory");
    const detail::Packed<0, detail::ParamFor<T>...> packed(values...);
    changes_.push_back({task, packed.value_shape, {packed.params.begin(), packed.params.end()}});
    return *this;
  }

 private:
  friend class Graph;
  struct Change {
    TaskId task;
    std::uint64_t shape;
    std::vector<unsigned char> bytes;
  };
  std::vector<Change> changes_;
};

/// What `Worker::capture` recorded. It may be destroyed while launches are unfinished, and after
/// its worker.
class Graph {
 public:
  Graph() noexcept = default;

  /// Submits the tasks again, as one node. Of the options, `after`, `job`, `timeout`, `notify`
  /// and `on_complete` apply. The type of worker is ignored, and any other is refused.
  TaskId launch(const Options& options = {}, const Updates& updates = {}) const {
    detail::require(graph_ != nullptr, "the graph is empty or has been moved from");
    std::vector<DistParamUpdate> raw;
    for (const auto& change : updates.changes_) {
      // Bytes of another shape would be misread, or would overwrite the closure behind them.
      const auto found = recording_->value_shapes.find(change.task);
      detail::require(found != recording_->value_shapes.end() && found->second == change.shape,
                      "an update must name a task of this graph, and give all its values with "
                      "their types");
      raw.push_back({change.task, 0, change.bytes.data(), change.bytes.size()});
    }
    DistTask task = options.get();
    return detail::submit_with(
        task, options.callback(), recording_->closures.empty() ? nullptr : recording_,
        [&](const DistTask* ready, TaskId* id) {
          return dist_graph_launch(graph_.get(), ready, raw.data(), raw.size(), id);
        });
  }
  TaskId launch(const Updates& updates) const { return launch(Options(), updates); }

  DistGraph* get() const noexcept { return graph_.get(); }

 private:
  friend class Worker;
  struct Destroy {
    void operator()(DistGraph* graph) const noexcept { dist_graph_destroy(graph); }
  };

  std::shared_ptr<detail::Recording> recording_;
  std::unique_ptr<DistGraph, Destroy> graph_;
};

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
