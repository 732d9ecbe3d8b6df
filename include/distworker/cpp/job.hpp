// Job: a set of tasks with one outcome.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_JOB_HPP
#define DISTWORKER_CPP_JOB_HPP

#include <exception>
#include <utility>

#include "options.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// The tasks, launches and events of one request, with their own wait, cancel and first failure.
/// `Worker::job` makes one, and `Options::job` puts a task in it. Any thread may call it.
class Job {
 public:
  Job() noexcept = default;
  Job(Job&& other) noexcept : job_(std::exchange(other.job_, nullptr)) {}
  Job& operator=(Job other) noexcept {
    std::swap(job_, other.job_);
    return *this;
  }
  /// Waits for its tasks, so that they may use the variables that were declared before it, and
  /// reports nothing: `wait` first. If an exception is unwinding, it cancels them first.
  ~Job() {
    if (job_ == nullptr) return;
    if (std::uncaught_exceptions() > exceptions_) dist_job_cancel(job_);
    dist_job_finish(job_);
    dist_job_destroy(job_);
  }

  /// Waits for its tasks, and throws the first failure in submit order. It can then be used again.
  void wait() { distworker::check(dist_job_wait(job_, 0)); }
  /// The same, but false if the time ran out.
  [[nodiscard]] bool wait_for(Duration time) {
    const DistStatus status = dist_job_wait(job_, detail::millis(time));
    if (status != DIST_NOT_READY) distworker::check(status);
    return status == DIST_OK;
  }
  /// Cancels its tasks, and makes the next `wait` throw `DIST_CANCELLED`. It does not wait.
  void cancel() { distworker::check(dist_job_cancel(job_)); }

  /// The C handle, which this object still owns; null after a move.
  DistJob* get() const noexcept { return job_; }

 private:
  friend class Worker;
  explicit Job(DistJob* job) noexcept : job_(job) {}

  DistJob* job_ = nullptr;
  int exceptions_ = std::uncaught_exceptions();
};

inline Options& Options::job(const Job& job) {
  detail::require(job.get() != nullptr, "the job is empty or has been moved from");
  return set(raw_.job, job.get());
}

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
