/* What libdistworker_dfr.so adds to Concrete's `_dfr_*` interface.
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_DFR_H
#define DISTWORKER_DFR_H

#include "distworker.h"

#ifdef __cplusplus
extern "C" {
#endif

/** On the root: calls `put(sink, data, bytes)` for each piece of `context`, in order. */
typedef void (*DistDfrSerializeFn)(void *user, void *context, DistBytesFn put, void *sink);

/**
 * On another rank: makes a context from those pieces, joined. They are valid during the call. After
 * NULL, the tasks that have this context stay on the root.
 */
typedef void *(*DistDfrRebuildFn)(void *user, const void *data, size_t bytes);

/** On that rank: ends a rebuilt context, when its circuit call has stopped. */
typedef void (*DistDfrDestroyFn)(void *user, void *context);

/** How a context reaches another rank. No hook may call `_dfr_*`. */
typedef struct DistDfrContextHooks {
  /** `sizeof(DistDfrContextHooks)`. One from a newer header works if its new fields are zero. */
  size_t size;
  /** Not NULL. */
  DistDfrSerializeFn serialize;
  /** Not NULL. */
  DistDfrRebuildFn rebuild;
  /** May be NULL. */
  DistDfrDestroyFn destroy;
  /** Passed to all three. */
  void *user;
} DistDfrContextHooks;

/**
 * Lets tasks that have a context run on other MPI ranks. Every rank calls it, before its first
 * circuit call. In each call, the first context that a task has is serialised once, and rebuilt
 * once on each rank. `hooks` is copied, and replaces the earlier ones; NULL removes them.
 *
 * Errors: `DIST_INVALID_ARGUMENT`, and the earlier hooks stay. As for all of this library, the
 * cause goes to standard error, and not to `dist_last_error`.
 */
DistStatus dist_dfr_set_context_hooks(const DistDfrContextHooks *hooks);

#ifdef __cplusplus
}
#endif

#endif
