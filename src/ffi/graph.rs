//! Capture and replay.

use smallvec::SmallVec;

use abi::{DistParamUpdate, DistStatus, DistTask, DistTaskId};

use super::boundary::{array, borrow, create, destroy, guard, guard_id};
use super::tasks::with_options;
use crate::call::Arg;
use crate::engine::Worker;
use crate::error::error;
use crate::limits::{MAX_AFTER, MAX_ARGS, MAX_PARAMS_BYTES};
use crate::replay::{Conditional, ParamUpdate};
use crate::{Graph, TaskId};

/// Starts a capture on this thread: until `dist_worker_capture_end`, the tasks that it submits are
/// recorded and not run. Their ids are good only for `after` within the capture and for a
/// `DistParamUpdate`. The new buffers that they ask for belong to the graph, whose launches run in
/// turn. Events, callbacks, `job` and `DIST_TASK_NOTIFY` cannot be captured.
///
/// Errors: `DIST_INVALID_ARGUMENT` inside a task or another capture.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_capture_begin(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.submitter.captures.begin())
}

/// Starts the capture of a re-entrant graph, as `dist_worker_capture_begin` does, but also inside a
/// task. Its launches are ordered only by their bytes, and the new buffers that its tasks ask for are
/// temporaries: see `dist_worker_capture_temporary`.
///
/// `args` are the graph's arguments: contiguous buffers that do not overlap, and that each launch
/// replaces with its own. A captured task may use any part of one, and may write it unless it is
/// `DIST_IN`. Addresses in a task's parameters are not replaced. The graph does not keep `args`.
///
/// Errors: `DIST_INVALID_ARGUMENT` for such `args`, or inside a callback or another capture.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_capture_begin_with(
    worker: *mut Worker,
    args: *const Arg,
    num_args: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let args = array(args, num_args, MAX_ARGS, "args")?;
        borrow(worker, "worker")?.submitter.captures.begin_with(args)
    })
}

/// Declares a temporary of `buffer->bytes` in this thread's capture. Each running launch has its own,
/// in arena memory that is not zeroed, and that it shares with other temporaries whose users come
/// before or after all of its own. No task may read bytes of it before one has written them. One that
/// is declared in a body of a branch or a loop ends with that body.
///
/// If `buffer->ptr` is NULL it is given a placeholder: an address that has no memory, and is good only
/// for arguments in this capture. Otherwise the bytes there stand for the temporary until the capture
/// ends, and are never touched.
///
/// Errors: `DIST_INVALID_ARGUMENT` if this thread is not capturing, or past `DIST_MAX_GRAPH_BYTES`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_capture_temporary(
    worker: *mut Worker,
    buffer: *mut Arg,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let declared = *borrow(buffer, "buffer")?;
        (*buffer).ptr = borrow(worker, "worker")?.submitter.captures.temporary(declared)?;
        Ok(())
    })
}

/// Begins a branch or a loop in this thread's capture. `kind` is a `DistConditionalType`. The tasks
/// that follow are its first body, up to `dist_worker_conditional_next` or `dist_worker_conditional_end`.
/// It is one node, which reads `condition` and uses all that its bodies may. `condition` may lie in
/// an argument or a temporary of the graph.
///
/// Errors: `DIST_INVALID_ARGUMENT` if this thread is not capturing, or past `DIST_MAX_SUBGRAPH_DEPTH`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_conditional_begin(
    worker: *mut Worker,
    kind: u32,
    condition: *const i32,
) -> DistStatus {
    guard(|| {
        let known = [Conditional::If, Conditional::While, Conditional::Switch];
        let kind = known.into_iter().find(|&known| known as u32 == kind).ok_or_else(|| {
            error!(InvalidArgument, "`kind` is {kind}, which is no DistConditionalType")
        })?;
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }?.submitter.captures.conditional_begin(kind, condition)
    })
}

/// Ends a body of the innermost branch, and begins its next: the `else`, or the next case.
///
/// Errors: `DIST_INVALID_ARGUMENT` if there is no branch, or it can have no more bodies.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_conditional_next(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.submitter.captures.conditional_next())
}

/// Ends the innermost branch or loop. `*out`, unless `out` is NULL, gets its id, for `after`.
///
/// Errors: `DIST_INVALID_ARGUMENT` if there is none; or if a body reads an unwritten temporary, or no
/// task of a loop writes its condition, after which `dist_worker_capture_end` fails too.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_conditional_end(
    worker: *mut Worker,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        guard_id(out, || Ok(borrow(worker, "worker")?.submitter.captures.conditional_end()?.0))
    }
}

/// Ends this thread's capture. The caller owns `*out`, which is NULL after a failure, and ends it
/// with `dist_graph_destroy`. The memory that its tasks name must be valid at each launch; arena
/// buffers among it cannot be freed while the graph exists.
///
/// Errors: `DIST_INVALID_ARGUMENT` if this thread is not capturing, if a branch or a loop is open, or
/// if a task may read an unwritten temporary; `DIST_OUT_OF_MEMORY` if the temporaries of one launch
/// do not fit. The capture ends all the same.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_capture_end(
    worker: *mut Worker,
    out: *mut *mut Graph,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { create(out, || borrow(worker, "worker")?.submitter.captures.end()) }
}

/// Submits the graph's tasks again, with no dependency analysis among them. The launch is one node:
/// it is ordered against other tasks by all the bytes that they touch, and if one of them fails it
/// fails, with all that it writes. It reads only the bytes that a task reads before any of them has
/// written those, so poison cancels it only if it would cancel one of its tasks. Launches of one
/// graph run in turn, unless that is re-entrant.
///
/// `updates` change parameters for this launch only. Of `options`, which may be NULL, these apply:
/// `args`, `priority`, `after`, `job`, `on_complete`, `DIST_TASK_NOTIFY` and `timeout_ms`. `args` take
/// the place of those of `dist_worker_capture_begin_with`, with the same sizes and flags, and may
/// overlap; without any, the launch uses those. `priority` is added to that of each task.
/// `worker_type` and `callable_id` are ignored, and any other option is refused. Nothing is kept.
/// `*out`, unless `out` is NULL, gets the launch's id.
///
/// Inside a task, the launch is nested in that. If both it and a launch around it are of graphs that
/// run in turn, its own has to be the one that was captured earlier. In a capture, the launch copies
/// the graph into the new one, where the id of each task is its own plus that of the launch.
///
/// Errors: as for `dist_worker_submit`; `DIST_INVALID_ARGUMENT` for an argument or an update that
/// does not fit, or after `dist_worker_destroy`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_graph_destroy(graph: *mut Graph) {
    // SAFETY: the caller passes null or a live graph, which it gives up.
    unsafe { destroy(graph) }
}
