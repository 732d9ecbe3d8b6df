// What a Worker hands out and takes back: buffers and events. Both may outlive it.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_HANDLES_HPP
#define DISTWORKER_CPP_HANDLES_HPP

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "options.hpp"
#include "views.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

class Worker;

namespace detail {

/// A worker's handle, which becomes null once the worker is destroyed.
using Link = std::shared_ptr<std::atomic<DistWorker*>>;

inline DistWorker* follow(const Link& link) noexcept { return link ? link->load() : nullptr; }

/// Copies of a `Link` that have their own reference counts. Each future copies one, and threads would
/// otherwise all write to the same cache line.
class StripedLink {
 public:
  explicit StripedLink(const Link& link) {
    struct alignas(128) Owner {
      Link link;
    };
    for (Link& stripe : stripes_) stripe = Link(std::make_shared<Owner>(Owner{link}), link.get());
  }

  /// That of this thread.
  const Link& get() const noexcept {
    static std::atomic<unsigned> threads{0};
    thread_local const unsigned thread = threads++;
    return stripes_[thread % stripes_.size()];
  }

 private:
  std::array<Link, 64> stripes_;
};

}  // namespace detail

/// Zeroed elements in the arena, which children use without a copy. Destroying it does not wait:
/// the memory is released after the tasks already submitted that use it. If a `Graph` still uses
/// it, it stays until that is destroyed. The elements are gone once the worker is.
template <class T>
class Buffer {
 public:
  Buffer() noexcept = default;
  Buffer(Buffer&& other) noexcept
      : link_(std::move(other.link_)), span_(std::exchange(other.span_, {})) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(link_, other.link_);
    std::swap(span_, other.span_);
    return *this;
  }
  ~Buffer() {
    if (DistWorker* worker = detail::follow(link_)) dist_worker_release(worker, span_.data());
  }

  std::size_t size() const noexcept { return span_.size(); }
  bool empty() const noexcept { return span_.empty(); }

  Span<T> span() noexcept { return span_; }
  Span<T> subspan(std::size_t first, std::size_t count) { return span_.subspan(first, count); }
  T* data() noexcept { return span_.data(); }
  T* begin() noexcept { return span_.begin(); }
  T* end() noexcept { return span_.end(); }
  T& operator[](std::size_t index) noexcept { return span_[index]; }

  Span<const T> span() const noexcept { return span_; }
  Span<const T> subspan(std::size_t first, std::size_t count) const {
    return span_.subspan(first, count);
  }
  const T* data() const noexcept { return span_.data(); }
  const T* begin() const noexcept { return span_.begin(); }
  const T* end() const noexcept { return span_.end(); }
  const T& operator[](std::size_t index) const noexcept { return span_[index]; }

 private:
  friend class Worker;
  Buffer(detail::Link link, Span<T> span) noexcept : link_(std::move(link)), span_(span) {}

  detail::Link link_;
  Span<T> span_;
};

/// A node of the graph that is completed from outside. One that is destroyed before that fails,
/// like a broken promise, so that nothing waits for it for ever.
class Event {
 public:
  Event() noexcept = default;
  Event(Event&& other) noexcept
      : link_(std::move(other.link_)), id_(std::exchange(other.id_, 0)), stop_(std::move(other.stop_)) {}
  Event& operator=(Event other) noexcept {
    std::swap(link_, other.link_);
    std::swap(id_, other.id_);
    std::swap(stop_, other.stop_);
    return *this;
  }
  ~Event() {
    if (DistWorker* worker = detail::follow(link_)) {
      dist_worker_complete_event(worker, id_, "the event was destroyed without being completed");
    }
  }

  /// For `Options::after` and `Worker::wait`.
  TaskId id() const noexcept { return id_; }

  /// Whether the work that it stands for is no longer wanted. Complete it once that has stopped.
  bool should_stop() const noexcept { return dist_worker_should_stop(detail::follow(link_), id_); }
  /// Has `stop` called, once and on any thread, if that comes to be so. The event then keeps its
  /// bytes until it is completed. If `stop` throws, the program terminates.
  void on_stop(std::function<void()> stop) {
    detail::require(stop_ && !*stop_, "the event is empty, or has a stop callback already");
    *stop_ = std::move(stop);
    const auto call = [](void* user, TaskId) noexcept { (*static_cast<std::function<void()>*>(user))(); };
    distworker::check(dist_worker_on_stop(detail::follow(link_), id_, call, stop_.get()));
  }

  /// Each throws if the event is no longer open: see `dist_worker_submit_event`.
  void complete() { finish(nullptr); }
  void fail(const std::string& why) { finish(why.c_str()); }

 private:
  friend class Worker;
  using Stop = std::shared_ptr<std::function<void()>>;
  Event(detail::Link link, TaskId event, Stop stop) noexcept
      : link_(std::move(link)), id_(event), stop_(std::move(stop)) {}

  void finish(const char* failure) {
    // Taken first: whoever waits for the event may destroy this object as soon as it ends.
    DistWorker* worker = detail::follow(std::exchange(link_, nullptr));
    detail::require(worker != nullptr, "the event has been completed, or its worker is gone");
    distworker::check(dist_worker_complete_event(worker, id_, failure));
  }

  detail::Link link_;
  TaskId id_ = 0;
  /// The engine keeps it too, until the event has ended.
  Stop stop_;
};

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
