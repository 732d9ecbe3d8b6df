//! Parallel loops, and reductions with the user's own operation.

use abi::{DistLoop, DistReduction, DistStatus, DistTask, DistTaskId};

use super::boundary::{array, borrow, guard_id, guard_out, with_sized};
use super::tasks::with_task;
use crate::engine::{Worker, register_reduction};
use crate::graph::loops::Indices;
use crate::limits::MAX_ARGS;

/// Adds a loop over the indices of `range` as one node. The function of `task` is called once for
/// each *chunk*: a part of the range, which the engine chooses and gives in `DistCall.begin` and
/// `DistCall.end`. It gets that chunk's slice of each argument that has a step, and all of any other.
/// Chunks run in any order and at once, on the workers of `worker_type`; an empty range has none.
///
/// The loop is ordered, awaited, cancelled, timed and retried as a whole, and fails with any of its
/// chunks. An argument that is written must be sliced, commute, be reduced or have
/// `DIST_ARG_NO_COPY`. If it is sliced, it may overlap only arguments with the same bytes and step.
/// With `results`, the first chunk that asks for a result's memory gives the loop its result. A pin
/// and a group are refused.
///
/// Errors: as for `dist_worker_submit`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_submit_loop(
    worker: *mut Worker,
    task: *const DistTask,
    range: *const DistLoop,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and keeps the task's memory valid.
    unsafe {
        guard_id(out, || {
            with_task(task, |task| {
                with_sized(range, "range", |range| {
                    let indices = Indices::new(range.begin..range.end, range.grain)?;
                    let count = if range.steps.is_null() { 0 } else { task.args.len() };
                    let steps = array(range.steps, count, MAX_ARGS, "steps")?;
                    borrow(worker, "worker")?.submitter.submit_loop(task, indices, steps)
                })
            })
        })
    }
}

/// Gives the `access` of arguments that are reduced with the user's own operation: see
/// `DIST_ACCESS_REDUCE`. It is valid for every worker of this process and of its later forks, and is
/// never freed, so register each operation once. `user` stays valid while tasks use it. If `combine`
/// fails, so do the tasks whose parts it was given. `*access` is 0 after a failure.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also past `DIST_MAX_REDUCTIONS`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_reduction_register(
    reduction: *const DistReduction,
    access: *mut u32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its function.
    unsafe {
        guard_out(access, "access", 0, || {
            with_sized(reduction, "reduction", |it| {
                register_reduction(it.element_bytes, it.identity.cast(), it.combine, it.user)
            })
        })
    }
}
