// The settings of a worker and of a task. Each setter is a field of the C struct, which has the
// details, and returns the object so that calls can be chained.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_OPTIONS_HPP
#define DISTWORKER_CPP_OPTIONS_HPP

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "error.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// Names a task, an event or a launch.
using TaskId = DistTaskId;

template <class T>
class Future;
class Job;

/// Any `std::chrono` duration converts to this.
using Duration = std::chrono::duration<double, std::milli>;

/// Told how a task ended; `error` is null on success. The rules are those of `DistCompletionFn`.
/// If it throws, the program terminates.
using OnComplete = std::function<void(TaskId task, const Error* error)>;

namespace detail {

struct Loop;

/// Whole milliseconds, rounded up and never 0, which to the C API means no limit.
inline std::uint64_t millis(Duration duration) noexcept {
  constexpr std::uint64_t longest = std::uint64_t(1) << 42;  // over a century
  if (!(duration.count() > 1)) return 1;
  if (duration.count() >= double(longest)) return longest;
  return std::uint64_t(std::chrono::ceil<std::chrono::milliseconds>(duration).count());
}

/// Is told of a task's end before its callback is.
class Observer {
 public:
  /// `failure` is null after a success.
  virtual void end(const Error* failure) = 0;

 protected:
  ~Observer() = default;
};

/// What a task needs until it has ended. The engine's `on_complete` deletes it, which happens
/// however the task ends.
struct Attachment {
  OnComplete callback;
  std::shared_ptr<void> closure;
  std::shared_ptr<Observer> observer;

  static void release(void* self, TaskId task, DistStatus status, const char* message) noexcept {
    const std::unique_ptr<Attachment> owned(static_cast<Attachment*>(self));
    if (!owned->callback && !owned->observer) return;
    if (status == DIST_OK) return owned->tell(task, nullptr);
    const Error error = reported(status, message);
    owned->tell(task, &error);
  }

  void tell(TaskId task, const Error* failure) const {
    if (observer) observer->end(failure);
    if (callback) callback(task, failure);
  }
};

/// Calls `submit(&task, &id)`, and keeps `callback` and `closure` until that task has ended.
template <class Submit>
TaskId submit_with(DistTask& task, const OnComplete& callback, std::shared_ptr<void> closure,
                   Submit submit, std::shared_ptr<Observer> observer = nullptr) {
  std::unique_ptr<Attachment> attachment;
  if (callback || closure || observer) {
    attachment.reset(new Attachment{callback, std::move(closure), std::move(observer)});
    task.on_complete = &Attachment::release;
    task.on_complete_user = attachment.get();
  }
  TaskId id = 0;
  distworker::check(submit(&task, &id));
  static_cast<void>(attachment.release());
  return id;
}

}  // namespace detail

/// How to make a `Worker`. The default has threads only.
class Config {
 public:
  Config() noexcept : Config(DistWorkerConfig{}) {}
  /// Starts from a C configuration, for what has no setter. What it points to must stay valid.
  explicit Config(const DistWorkerConfig& raw) noexcept : raw_(raw) { raw_.size = sizeof raw_; }

  Config& level(std::int32_t value) { return set(raw_.level, value); }
  Config& threads(std::uint32_t count) { return set(raw_.num_threads, count); }
  Config& sub_workers(std::uint32_t count) { return set(raw_.num_sub_workers, count); }
  /// Chips with the device ids 0 to `count` - 1.
  Config& chips(std::size_t count) { return device_ids({}).set(raw_.num_devices, count); }
  /// A chip for each id.
  Config& device_ids(std::vector<std::int32_t> ids) {
    raw_.device_ids = nullptr;
    raw_.num_devices = ids.size();
    return set(device_ids_, std::move(ids));
  }
  Config& platform(std::string name) { return set(platform_, std::move(name)); }
  Config& runtime(std::string name) { return set(runtime_, std::move(name)); }
  Config& pto_root(std::string path) { return set(pto_root_, std::move(path)); }
  Config& arena_bytes(std::size_t bytes) { return set(raw_.arena_bytes, bytes); }
  Config& staging_bytes(std::size_t bytes) { return set(raw_.staging_bytes, bytes); }
  Config& result_bytes(std::size_t bytes) { return set(raw_.result_bytes, bytes); }
  Config& window(std::uint32_t tasks) { return set(raw_.window, tasks); }
  Config& init_timeout(Duration time) { return set(raw_.init_timeout_ms, detail::millis(time)); }
  Config& grace(Duration time) { return set(raw_.grace_ms, detail::millis(time)); }
  Config& stall(Duration time) { return set(raw_.stall_ms, detail::millis(time)); }
  Config& max_tasks_per_child(std::uint64_t count) { return set(raw_.max_tasks_per_child, count); }
  Config& thread_stack_bytes(std::size_t bytes) { return set(raw_.thread_stack_bytes, bytes); }
  Config& child_program(std::string path) { return set(child_program_, std::move(path)); }
  Config& spawn() { return set(raw_.flags, raw_.flags | DIST_CONFIG_SPAWN); }
  Config& no_helping() { return set(raw_.flags, raw_.flags | DIST_CONFIG_NO_HELPING); }
  Config& check_writes() { return set(raw_.flags, raw_.flags | DIST_CONFIG_CHECK_WRITES); }
  /// From level 4 on, this many hosts on this machine.
  Config& hosts(std::uint32_t count) { return set(raw_.num_hosts, count); }
  Config& pod_size(std::uint32_t hosts) { return set(raw_.pod_size, hosts); }
  Config& supernode_size(std::uint32_t pods) { return set(raw_.supernode_size, pods); }
  /// The hosts are the ranks of what `MPI_Comm_c2f` has given; by default, of the world.
  Config& mpi(std::int32_t comm = 0) {
    return set(raw_.mpi_comm, comm).set(raw_.flags, raw_.flags | DIST_CONFIG_MPI);
  }
  Config& host_timeout(Duration time) { return set(raw_.host_timeout_ms, detail::millis(time)); }
  Config& copy_bytes(std::size_t bytes) { return set(raw_.copy_bytes, bytes); }
  Config& exit_when_served() { return set(raw_.flags, raw_.flags | DIST_CONFIG_EXIT_WHEN_SERVED); }

  /// The C form, which points into this object.
  DistWorkerConfig get() const noexcept {
    DistWorkerConfig config = raw_;
    if (!device_ids_.empty()) config.device_ids = device_ids_.data();
    if (!platform_.empty()) config.platform = platform_.c_str();
    if (!runtime_.empty()) config.runtime = runtime_.c_str();
    if (!pto_root_.empty()) config.pto_root = pto_root_.c_str();
    if (!child_program_.empty()) config.child_program = child_program_.c_str();
    return config;
  }

 private:
  template <class T>
  Config& set(T& field, T value) {
    field = std::move(value);
    return *this;
  }

  DistWorkerConfig raw_;
  std::vector<std::int32_t> device_ids_;
  std::string platform_, runtime_, pto_root_, child_program_;
};

/// Where and how a task runs. The default is on any thread.
class Options {
 public:
  Options() noexcept : Options(DIST_WORKER_THREAD) {}
  explicit Options(DistWorkerType type) noexcept : raw_{} {
    raw_.size = sizeof raw_;
    raw_.worker_type = type;
  }

  /// Runs on this worker of its type; a group, on this one and the next ones.
  Options& pin(std::uint32_t index) {
    raw_.flags |= DIST_TASK_PINNED;
    return set(raw_.worker_index, index);
  }
  /// Runs on this host; an orchestration, in the child worker that has it.
  Options& host(std::uint32_t index) {
    raw_.flags |= DIST_TASK_ON_HOST;
    return set(raw_.host, index);
  }
  /// Among ready tasks, higher goes first.
  Options& priority(std::int32_t value) { return set(raw_.priority, value); }
  /// Counted from the task's start.
  Options& timeout(Duration time) { return set(raw_.timeout_ms, detail::millis(time)); }
  /// Runs on this many workers at once, with the same arguments. `Call::rank` tells them apart.
  Options& group(std::uint32_t size) { return set(raw_.group_size, size); }
  /// Runs again after a failure. Only for tasks that read no byte that they write.
  Options& retries(std::uint32_t count) { return set(raw_.max_retries, count); }
  /// Puts the task, the launch or the event in a job.
  Options& job(const Job& job);
  /// Reports the task's end to `Worker::completions`.
  Options& notify() { return set(raw_.flags, raw_.flags | DIST_TASK_NOTIFY); }
  /// `notify` and `on_complete` do not wait for data to come home from other ranks or devices.
  Options& leave_data() { return set(raw_.flags, raw_.flags | DIST_TASK_LEAVE_DATA); }
  /// The task only queues work, so it may be called before earlier work of its child has ended.
  Options& streamed() { return set(raw_.flags, raw_.flags | DIST_TASK_STREAMED); }
  Options& on_complete(OnComplete callback) { return set(callback_, std::move(callback)); }

  /// Adds a task or an event to follow, besides those that the arguments imply.
  Options& after(TaskId task) {
    if (raw_.num_after < few_.size()) {
      few_[raw_.num_after] = task;
    } else {
      if (many_.empty()) many_.assign(few_.begin(), few_.end());
      many_.push_back(task);
    }
    ++raw_.num_after;
    return *this;
  }
  template <class T>
  Options& after(const Future<T>& future) {
    return after(future.id());
  }
  template <class Range = std::initializer_list<TaskId>,
            class = decltype(std::begin(std::declval<const Range&>()))>
  Options& after(const Range& tasks) {
    for (const auto& task : tasks) after(task);
    return *this;
  }

  /// The C form, less the callback. It points into this object.
  DistTask get() const noexcept {
    DistTask task = raw_;
    task.after = many_.empty() ? few_.data() : many_.data();
    return task;
  }
  const OnComplete& callback() const noexcept { return callback_; }

 private:
  friend class Worker;
  template <class T>
  Options& set(T& field, T value) {
    field = std::move(value);
    return *this;
  }

  DistTask raw_;
  // A short `after` list allocates nothing.
  std::array<TaskId, 4> few_{};
  std::vector<TaskId> many_;
  OnComplete callback_;
  /// Set only inside `Worker::parallel_for`.
  const detail::Loop* loop_ = nullptr;
  /// Set only inside `Worker::async`, and moved to the task.
  std::shared_ptr<detail::Observer>* observer_ = nullptr;
};

inline Options on_thread() noexcept { return Options(DIST_WORKER_THREAD); }
inline Options on_sub() noexcept { return Options(DIST_WORKER_SUB); }
inline Options on_chip() noexcept { return Options(DIST_WORKER_CHIP); }
/// An orchestration, in a worker of the level below. Inside it, its `Worker` stands for that one.
inline Options on_dist() noexcept { return Options(DIST_WORKER_DIST); }

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
