//! Capture and replay.

use smallvec::SmallVec;

use abi::{DistParamUpdate, DistStatus, DistTask, DistTaskId};

use super::boundary::{array, borrow, create, destroy, guard, guard_id};
use super::tasks::with_options;
use crate::engine::Worker;
use crate::limits::{MAX_AFTER, MAX_PARAMS_BYTES};
use crate::{Graph, ParamUpdate, TaskId};

/// Starts a capture on this thread: until `dist_worker_capture_end`, the tasks that it submits are
/// recorded and not run. Their ids are good only for `after` within the capture and for a
/// `DistParamUpdate`. The new buffers that they ask for belong to the graph. Events, launches,
/// callbacks, `job` and `DIST_TASK_NOTIFY` cannot be captured.
///
/// Errors: `DIST_INVALID_ARGUMENT` inside a task or another capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_capture_begin(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.submitter.capture_begin())
}

/// Ends this thread's capture. The caller owns `*out`, which is NULL after a failure, and ends it
/// with `dist_graph_destroy`. The memory that its tasks name must be valid at each launch; arena
/// buffers among it cannot be freed while the graph exists.
///
/// Errors: `DIST_INVALID_ARGUMENT` if this thread is not capturing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_capture_end(
    worker: *mut Worker,
    out: *mut *mut Graph,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { create(out, || borrow(worker, "worker")?.submitter.capture_end()) }
}

/// Submits the graph's tasks again, with no dependency analysis among them. The launch is one node:
/// it is ordered against other tasks by all the bytes that they touch, and if one of them fails it
/// fails, with all that it writes. It reads only the bytes that a task reads before any of them has
/// written those, so poison cancels it only if it would cancel one of its tasks. Launches of one
/// graph run in turn.
///
/// `updates` change parameters for this launch only. Of `options`, which may be NULL, these apply:
/// `after`, `job`, `on_complete`, `DIST_TASK_NOTIFY` and `timeout_ms`. `worker_type` and
/// `callable_id` are ignored, and any other option is refused. Nothing is kept. `*out`, unless `out` is NULL, gets
/// the launch's id.
///
/// Errors: as for `dist_worker_submit`; `DIST_INVALID_ARGUMENT` inside a task, for an update that
/// does not fit, or after `dist_worker_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_graph_launch(
    graph: *mut Graph,
    options: *const DistTask,
    updates: *const DistParamUpdate,
    num_updates: usize,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and keeps the tasks' memory valid.
    unsafe {
        guard_id(out, || {
            let graph = borrow(graph, "graph")?;
            let mut converted = SmallVec::<[_; 4]>::new();
            for update in array(updates, num_updates, MAX_AFTER, "updates")? {
                converted.push(ParamUpdate {
                    task: (update.task != 0).then_some(TaskId(update.task)),
                    offset: update.offset,
                    data: array(update.data.cast(), update.bytes, MAX_PARAMS_BYTES, "data")?,
                });
            }
            with_options(options, |options| graph.launch(options, &converted))
        })
    }
}

/// Frees a graph and the buffers that belong to it, once its launches have ended. It does not wait,
/// and may come after `dist_worker_destroy`. No other call on the graph may run beside it. NULL is
/// ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_graph_destroy(graph: *mut Graph) {
    // SAFETY: the caller passes null or a live graph, which it gives up.
    unsafe { destroy(graph) }
}
