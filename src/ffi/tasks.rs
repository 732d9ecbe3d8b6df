//! Submitting tasks and events, and learning how they end.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::boundary::{
    array, borrow, c_string, checked_array, guard, guard_id, known_worker_type, millis,
    optional_text, output, plain_array, status_of, with_sized, worker_type,
};
use super::results::with_new_results;
use super::types::{DistCompletion, DistStatus, DistTask, DistTaskFlags, DistTaskId};
use crate::error::ensure;
use crate::limits::{MAX_AFTER, MAX_ARGS, MAX_PARAMS_BYTES};
use crate::worker::Plain;
use crate::worker::Worker;
use crate::{Arg, CallableId, OnComplete, Result, Task, TaskId};

/// Converts `task` and gives it to `submit`.
///
/// # Safety
/// `task` and the pointers in it are null or valid.
#[inline(always)]
pub(super) unsafe fn with_task(
    task: *const DistTask,
    submit: impl FnOnce(Task<'_>) -> Result<TaskId>,
) -> Result<u64> {
    // SAFETY: by the contract. The arguments may be constant or shared with other threads unless
    // one asks for a new buffer, so only then is anything written to them.
    unsafe {
        with_sized(task, "task", |from| {
            with_new_results(from, |results| {
                let has = |flag: DistTaskFlags| from.flags & flag as u32 != 0;
                ensure!(from.flags < 128, "`flags` is {:#x}, which has an unknown bit", from.flags);
                let pinned = has(DistTaskFlags::DIST_TASK_PINNED);
                ensure!(
                    pinned || from.worker_index == 0,
                    "`worker_index` is set without DIST_TASK_PINNED"
                );
                let on_host = has(DistTaskFlags::DIST_TASK_ON_HOST);
                ensure!(on_host || from.host == 0, "`host` is set without DIST_TASK_ON_HOST");
                let args: *mut [Arg] = checked_array(from.args, from.num_args, MAX_ARGS, "args")?;
                let task = Task {
                    worker_type: worker_type(from.worker_type)?,
                    callable: CallableId(from.callable_id),
                    args: match (*args).iter().any(Arg::asks_for_buffer) {
                        true => (&mut *args).into(),
                        false => (&*args).into(),
                    },
                    params: array(
                        from.params.cast(),
                        from.params_bytes,
                        MAX_PARAMS_BYTES,
                        "params",
                    )?,
                    after: array(from.after.cast(), from.num_after, MAX_AFTER, "after")?,
                    group_size: from.group_size.max(1),
                    split_args: has(DistTaskFlags::DIST_TASK_SPLIT_ARGS),
                    worker_index: pinned.then_some(from.worker_index),
                    priority: from.priority,
                    timeout: millis(from.timeout_ms),
                    max_retries: from.max_retries,
                    notify: has(DistTaskFlags::DIST_TASK_NOTIFY),
                    on_complete: callback(from),
                    host: on_host.then_some(from.host),
                    leaves_data: has(DistTaskFlags::DIST_TASK_LEAVE_DATA),
                    never_waits: has(DistTaskFlags::DIST_TASK_NO_WAIT),
                    is_relayed: false,
                    results,
                    shares_launch_result: has(DistTaskFlags::DIST_TASK_LAUNCH_RESULT),
                    has_cells: false,
                    inputs: &[],
                };
                Ok(submit(task)?.0)
            })
        })
    }
}

#[inline]
fn callback(task: &DistTask) -> Option<OnComplete> {
    let (function, user) = (task.on_complete?, task.on_complete_user as usize);
    Some(OnComplete::new(move |id, outcome| {
        let message = outcome.err().map(|error| c_string(error.message()));
        let status = outcome.map_or_else(status_of, |()| DistStatus::DIST_OK);
        let message = message.as_ref().map_or(ptr::null(), |message| message.as_ptr());
        // SAFETY: whoever submitted the task vouched for its callback.
        unsafe { function(user as *mut _, id.0, status, message) }
    }))
}

/// Adds a task to the graph. The result is that of running all tasks one by one in submit order.
/// `*out`, unless `out` is NULL, gets the task's id, or 0 after a failure. It returns without
/// running anything unless the window is full; then it runs thread tasks or waits.
///
/// Called from one of the worker's thread tasks, it adds a *nested* task. Those are ordered among
/// themselves only, may touch only their parent's declared or private bytes, and never wait for the
/// window. The parent ends after them and fails with them. They are cancelled once the parent is
/// asked to stop.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also for a task that no worker could ever run;
/// `DIST_OUT_OF_MEMORY` if a new buffer or a staged copy can never fit; `DIST_TASK_FAILED` past
/// `DIST_MAX_UNREPORTED_FAILURES`. The task's own failure comes from a wait or a drain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_submit(
    worker: *mut Worker,
    task: *const DistTask,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and keeps the task's memory valid.
    unsafe {
        guard_id(
            out,
            #[inline(always)]
            || match submit_plain(worker, task) {
                Some(submitted) => Ok(submitted?.0),
                None => submit_any(worker, task),
            },
        )
    }
}

/// Submits a task that is well formed and has no option. `None` for any other.
///
/// # Safety
/// As for `dist_worker_submit`.
#[inline(always)]
unsafe fn submit_plain(worker: *mut Worker, task: *const DistTask) -> Option<Result<TaskId>> {
    // SAFETY: by the contract; the struct is read only if it has this version's size.
    unsafe {
        let size = *plain_array(task.cast::<usize>(), 1)?.first()?;
        let task = (size == size_of::<DistTask>()).then(|| &*task)?;
        let options = u64::from(task.flags | task.worker_index | task.priority as u32)
            | u64::from(task.group_size >> 1)
            | task.timeout_ms
            | task.num_after as u64
            | u64::from(task.max_retries | task.host);
        if options != 0 || task.on_complete.is_some() || !task.results.is_null() {
            return None;
        }
        plain_array(worker, 1)?.first()?.submit_plain(Plain {
            worker_type: known_worker_type(task.worker_type)?,
            callable: CallableId(task.callable_id),
            args: plain_array(task.args, task.num_args)?,
            params: plain_array(task.params.cast(), task.params_bytes)?,
        })
    }
}

/// # Safety
/// As for `dist_worker_submit`.
#[inline(never)]
unsafe fn submit_any(worker: *mut Worker, task: *const DistTask) -> Result<u64> {
    // SAFETY: by the contract.
    unsafe { with_task(task, |task| borrow(worker, "worker")?.submit_any(task)) }
}

/// Adds an event: a node that holds no worker, and ends once `dist_worker_complete_event` has been
/// called and what it follows has ended. Of `event`, which may be NULL and is not kept, these
/// apply: `args`, `after`, `on_complete`, `DIST_TASK_NOTIFY`, and `timeout_ms`, counted from now.
/// `worker_type` and `callable_id` are ignored, and any other option is refused. `*out` gets its
/// id. Like a task, it has a place in the window, and a drain waits for it.
///
/// Errors: as for `dist_worker_submit`; `DIST_INVALID_ARGUMENT` if `out` is NULL, since the event
/// could not be completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_submit_event(
    worker: *mut Worker,
    event: *const DistTask,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        guard_id(out, || {
            let worker = borrow(worker, "worker")?;
            ensure!(!out.is_null(), "`out` is NULL");
            match event.is_null() {
                true => Ok(worker.submit_event(Task::default())?.0),
                false => with_task(event, |event| worker.submit_event(event)),
            }
        })
    }
}

/// Completes an event: with success if `failure` is NULL, and otherwise with `DIST_TASK_FAILED` and
/// that text, which is copied. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT` if `event` is no event, or has been completed or cancelled or
/// has timed out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_complete_event(
    worker: *mut Worker,
    event: DistTaskId,
    failure: *const c_char,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let failure = optional_text(failure).map(|text| text.to_string_lossy());
        borrow(worker, "worker")?
            .complete_event(TaskId(event), failure.as_deref().map_or(Ok(()), Err))
    })
}

/// Waits for a task and returns its status, with the cause in `dist_last_error`. It clears
/// nothing. After a drain, the ids from before it give `DIST_OK`. With a `timeout_ms` of 0 it waits
/// without limit, and may run thread tasks meanwhile. Inside a task it runs only that task's
/// descendants and tasks pinned to its thread, and does not count against `num_threads`.
///
/// Errors: the task's own; `DIST_NOT_READY` when the time has run out; `DIST_INVALID_ARGUMENT` for
/// an id never issued, or for a task that cannot end before the calling task does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_wait(
    worker: *mut Worker,
    task: DistTaskId,
    timeout_ms: u64,
) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.share().wait(TaskId(task), millis(timeout_ms)))
}

/// Like `dist_worker_wait`, but returns `DIST_NOT_READY` at once if the task has not ended. It
/// never runs a task. A callback may also get that for another task, whose data is on other ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_poll(worker: *mut Worker, task: DistTaskId) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.poll(TaskId(task)))
}

/// Waits for all that any thread submitted before this call, and may run thread tasks meanwhile.
/// It returns the first failure in submit order, and forgets them all: the worker is as new, and
/// what the failed tasks would have written is unspecified.
///
/// Errors: the first failed task's; `DIST_INVALID_ARGUMENT` inside a task or a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_drain(worker: *mut Worker) -> DistStatus {
    // SAFETY: the same contract.
    unsafe { dist_worker_drain_for(worker, 0) }
}

/// Like `dist_worker_drain`, but unless `timeout_ms` is 0 it runs no task, and after that long it
/// returns `DIST_NOT_READY` and forgets nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_drain_for(worker: *mut Worker, timeout_ms: u64) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.share().drain(millis(timeout_ms)))
}

/// Like `dist_worker_drain_for`, for a loop of short waits while other threads go on submitting.
/// If `*mark` is 0, it covers all that has been submitted, and sets `*mark`. Called again with that
/// value, it covers the same tasks and no later one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_drain_until(
    worker: *mut Worker,
    mark: *mut u64,
    timeout_ms: u64,
) -> DistStatus {
    guard(|| {
        // SAFETY: the caller passes null or a live worker, and null or a mark of its own.
        let (worker, mark) = unsafe {
            let former = *borrow(mark, "mark")?;
            (borrow(worker, "worker")?, output(mark, "mark", former)?)
        };
        worker.share().drain_until(mark, millis(timeout_ms))
    })
}

/// Cancels a task, an event or a launch, with the tasks nested in it, and so those that need its
/// output. One that has not started never will. A child that runs it is killed, with the processes
/// it started, and replaced; a thread is asked to stop. It does not wait: a wait tells whether the
/// task was cancelled or had already ended.
///
/// Errors: `DIST_INVALID_ARGUMENT` for an id never issued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_cancel(worker: *mut Worker, task: DistTaskId) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.cancel(TaskId(task)))
}

/// Cancels all that has been submitted and has not ended. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_cancel_all(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.cancel_all())
}

/// Gives a descriptor, for `poll` or `epoll`, that is readable while `dist_worker_completions` has
/// something to report. The worker owns it: do not read or close it. `*fd` is -1 after a failure.
///
/// Errors: `DIST_SYSTEM_ERROR`; `DIST_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_completion_fd(
    worker: *mut Worker,
    fd: *mut c_int,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(fd, "fd", -1)?;
        *out = borrow(worker, "worker")?.completion_fd()?;
        Ok(())
    })
}

/// Moves up to `capacity` ends of `DIST_TASK_NOTIFY` tasks into the caller's array `out`, oldest
/// first, and sets `*count`. Each is reported once. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_completions(
    worker: *mut Worker,
    out: *mut DistCompletion,
    capacity: usize,
    count: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `capacity` entries are written.
    guard(|| unsafe {
        let count = output(count, "count", 0)?;
        checked_array(out, capacity, usize::MAX, "out")?;
        borrow(worker, "worker")?.completions(capacity, |task, outcome| {
            let status = outcome.map_or_else(status_of, |()| DistStatus::DIST_OK);
            out.add(*count).write(DistCompletion { task: task.0, status, reserved: 0 });
            *count += 1;
        })
    })
}
