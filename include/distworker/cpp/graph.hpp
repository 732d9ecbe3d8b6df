// Captured tasks, launched many times.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_GRAPH_HPP
#define DISTWORKER_CPP_GRAPH_HPP

#include <cstdint>
#include <functional>
#include <initializer_list>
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

/// One argument of a graph: `in`, `out` or `inout` of contiguous memory.
class Binding {
 public:
  template <class View>
  Binding(const Arg<View>& argument) noexcept : raw_(argument.raw) {
    static_assert(sizeof argument == sizeof raw_, "bind the whole buffer that holds the box");
  }

 private:
  [[maybe_unused]] DistArg raw_;
};

/// The integer that decides a branch or a loop. It is taken by its address, so a temporary object or
/// an integer of another type does not compile.
using Condition = std::reference_wrapper<const std::int32_t>;

namespace detail {

/// The C API only reads them.
inline DistArg* raw_args(const Binding* bindings) noexcept {
  static_assert(std::is_standard_layout_v<Binding> && sizeof(Binding) == sizeof(DistArg));
  return reinterpret_cast<DistArg*>(const_cast<Binding*>(bindings));
}

/// What the wrapper must remember of a capture.
struct Recording {
  DistWorker* worker;
  /// The closures that are not carried in their tasks' parameters.
  std::vector<std::shared_ptr<void>> closures;
  /// `Layout::value_shape` of each task that has values.
  std::unordered_map<TaskId, std::uint64_t> value_shapes;
};

inline thread_local Recording* current_recording = nullptr;

/// This thread's capture on `worker`, if it has one.
inline Recording* recording_on(DistWorker* worker) noexcept {
  return current_recording != nullptr && current_recording->worker == worker ? current_recording : nullptr;
}

/// Captures a branch or a loop with these bodies.
template <class First, class... Others>
TaskId capture_conditional(DistWorker* worker, DistConditionalType type, Condition condition,
                           First&& first, Others&&... others) {
  distworker::check(dist_worker_conditional_begin(worker, type, &condition.get()));
  // After an exception it stays open, so the capture cannot end as a graph with half a body.
  first();
  ((distworker::check(dist_worker_conditional_next(worker)), others()), ...);
  TaskId id = 0;
  distworker::check(dist_worker_conditional_end(worker, &id));
  return id;
}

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

/// What `Worker::capture` recorded. It may be destroyed while launches are unfinished, before or
/// after the buffers that it uses, and after its worker.
class Graph {
 public:
  Graph() noexcept = default;

  /// Submits the tasks again, as one node, on `arguments` in the place of those that the capture
  /// declared. Any thread or task may call it, and so may another capture. Of the options, `after`,
  /// `job`, `priority`, `timeout`, `notify` and `on_complete` apply. The type of worker is ignored,
  /// and any other is refused.
  TaskId launch(const Options& options, std::initializer_list<Binding> arguments,
                const Updates& updates = {}) const {
    return launch(options, arguments.begin(), arguments.size(), updates);
  }
  TaskId launch(const Options& options, const std::vector<Binding>& arguments,
                const Updates& updates = {}) const {
    return launch(options, arguments.data(), arguments.size(), updates);
  }
  TaskId launch(std::initializer_list<Binding> arguments, const Updates& updates = {}) const {
    return launch(Options(), arguments, updates);
  }
  TaskId launch(const std::vector<Binding>& arguments, const Updates& updates = {}) const {
    return launch(Options(), arguments, updates);
  }

  /// The same, on the buffers that were captured.
  TaskId launch(const Options& options = {}, const Updates& updates = {}) const {
    return launch(options, nullptr, 0, updates);
  }
  TaskId launch(const Updates& updates) const { return launch(Options(), updates); }

  DistGraph* get() const noexcept { return graph_.get(); }

 private:
  friend class Worker;
  struct Destroy {
    void operator()(DistGraph* graph) const noexcept { dist_graph_destroy(graph); }
  };

  /// Records what `body` submits to a capture that has just begun, and ends that.
  template <class Body>
  Graph(DistWorker* worker, Body&& body) {
    auto* const outer = detail::current_recording;
    const auto end = [&] {
      detail::current_recording = outer;
      DistGraph* raw = nullptr;
      const DistStatus status = dist_worker_capture_end(worker, &raw);
      graph_.reset(raw);
      return status;
    };
    try {
      recording_.reset(detail::current_recording = new detail::Recording{worker, {}, {}});
      std::forward<Body>(body)();
    } catch (...) {
      end();
      throw;
    }
    distworker::check(end());
  }

  TaskId launch(const Options& options, const Binding* arguments, std::size_t count,
                const Updates& updates) const {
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
    task.args = detail::raw_args(arguments);
    task.num_args = count;
    std::shared_ptr<void> closures = recording_->closures.empty() ? nullptr : recording_;
    // A captured launch can have no callback to let go of them, so the outer graph keeps them.
    if (auto* const outer = closures ? detail::recording_on(recording_->worker) : nullptr) {
      outer->closures.push_back(std::exchange(closures, nullptr));
    }
    return detail::submit_with(
        task, options.callback(), std::move(closures), [&](const DistTask* ready, TaskId* id) {
          return dist_graph_launch(graph_.get(), ready, raw.data(), raw.size(), id);
        });
  }

  std::shared_ptr<detail::Recording> recording_;
  std::unique_ptr<DistGraph, Destroy> graph_;
};

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
