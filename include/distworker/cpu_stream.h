/* distworker: what the CPU device's libruntime.so has besides Ascend's interface.
 * With it another library adds its own tasks to streams and models.
 *
 * Generated from dropins/; do not edit.
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_CPU_STREAM_H
#define DISTWORKER_CPU_STREAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>


/**
 * One run of a task. It is valid until the task's function returns.
 */
typedef struct DistCpuRun DistCpuRun;

/**
 * A host function to run as a task of a stream. One from a newer header works if its new fields are
 * zero.
 */
typedef struct DistCpuTask {
  /**
   * `sizeof(DistCpuTask)`.
   */
  size_t size;
  /**
   * For errors and profiles. It is copied.
   */
  const char *name;
  /**
   * Does the work, and returns 0 or the code that synchronising the stream is to give. It runs
   * in this process, on a thread that serves only this stream, so it may block; but it must
   * return soon after `dist_cpu_run_should_stop`, and must not use streams. In a model it runs
   * each time that it is reached.
   */
  int32_t (*run)(void *user, const struct DistCpuRun *run);
  /**
   * Called once, on any thread, when `run` will not be called again. It must not wait or use
   * streams. May be NULL.
   */
  void (*release)(void *user);
  /**
   * Passed to each of its functions.
   */
  void *user;
  /**
   * Called, on any thread, in the place of a run that a stream has dropped because it had failed or
   * was stopped. It must not wait or use streams. May be NULL.
   */
  void (*dropped)(void *user);
} DistCpuTask;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Adds `task` to `stream`, or records it if the stream is bound to a model. NULL is the default
 * stream of this thread's context. Returns 0 or an `ACL_ERROR_RT_` code. Unless `task` itself is
 * refused, with `ACL_ERROR_RT_PARAM_INVALID`, its `release` is called whatever the result.
 */
int32_t dist_cpu_stream_enqueue(void *stream, const struct DistCpuTask *task);

/**
 * Returns 0 if `bytes` at `address` lie in one live allocation of the device, or if they are host
 * memory and `may_be_host`; otherwise `ACL_ERROR_RT_PARAM_INVALID`.
 */
int32_t dist_cpu_check_memory(const void *address, size_t bytes, bool may_be_host);

/**
 * Whether the task should return, because its stream is being destroyed or its model has failed.
 * Cheap enough for an inner loop.
 */
bool dist_cpu_run_should_stop(const struct DistCpuRun *run);

/**
 * Gives the reason for the code that the task is about to return. It is copied.
 */
void dist_cpu_run_explain(const struct DistCpuRun *run, const char *reason);

/**
 * The reason for the last error that a call of the CPU device gave on this thread; empty if there
 * was none. Never NULL, and valid until the next.
 */
const char *dist_cpu_last_error(void);

/**
 * Makes `reason` this thread's last error, and logs it with the name `call` and `code`, as the
 * device does for its own calls. Returns `code`.
 */
int32_t dist_cpu_report(const char *call, int32_t code, const char *reason);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DISTWORKER_CPU_STREAM_H */
