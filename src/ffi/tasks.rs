//! Submitting tasks and events, and learning how they end.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;

use abi::{
    DistCompletion, DistInterruptFn, DistStatus, DistStopFn, DistTask, DistTaskFlags, DistTaskId,
};

use super::boundary::{
    array, borrow, c_string, check_flags, checked_array, guard, guard_id, guard_out, millis,
    optional_text, output, plain_array, required, status_of, with_sized, worker_type,
};
use super::exceptions::with_exception_of;
use super::results::with_new_results;
use crate::engine::{Engine, Job, PlainTask, Timing, Worker};
use crate::error::ensure;
use crate::limits::{MAX_AFTER, MAX_ARGS, MAX_PARAMS_BYTES};
use crate::{Arg, CallableId, OnComplete, Result, Task, TaskId, WorkerType};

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
                check_flags(from.flags, DistTaskFlags::DIST_TASK_STREAMED as u32)?;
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
                    is_for_threads: false,
                    job: (!from.job.is_null())
                        .then(|| borrow(from.job.cast(), "job"))
                        .transpose()?,
                    is_relayed: false,
                    results,
                    shares_launch_result: has(DistTaskFlags::DIST_TASK_LAUNCH_RESULT),
                    is_streamed: has(DistTaskFlags::DIST_TASK_STREAMED),
                    may_use_device: false,
                    has_cells: false,
                    inputs: &[],
                    has_updates: false,
                    is_loop: false,
                };
                Ok(submit(task)?.0)
            })
        })
    }
}

/// The same where null means no options.
///
/// # Safety
/// As for [`with_task`].
#[inline]
pub(super) unsafe fn with_options(
    options: *const DistTask,
    submit: impl FnOnce(Task<'_>) -> Result<TaskId>,
) -> Result<u64> {
    if options.is_null() {
        return Ok(submit(Task::default())?.0);
    }
    // SAFETY: by the contract.
    unsafe { with_task(options, submit) }
}

#[inline]
fn callback(task: &DistTask) -> Option<OnComplete> {
    let words = [task.on_complete? as usize, task.on_complete_user.expose_provenance()];
    let call = |[function, user]: [usize; 2],
                id: TaskId,
                outcome: std::result::Result<(), &crate::Error>| {
        let message = outcome.err().map(|error| c_string(error.message()));
        let status = outcome.map_or_else(status_of, |()| DistStatus::DIST_OK);
        let message = message.as_ref().map_or(ptr::null(), |message| message.as_ptr());
        let (function, user) =
            (ptr::with_exposed_provenance::<()>(function), ptr::with_exposed_provenance_mut(user));
        // SAFETY: it is the address from above, and whoever submitted the task vouched for it.
        with_exception_of(outcome.err(), || unsafe {
            let function = std::mem::transmute::<*const (), abi::DistCompletionFn>(function);
            function.into_iter().for_each(|function| function(user, id.0, status, message));
        });
    };
    Some(OnComplete::of_function(call, words))
}

/// Adds a task to the graph. The result is that of running all tasks one by one in submit order,
/// but for what `DIST_COMMUTE` and `DIST_ACCESS_REDUCE` allow.
/// `*out`, unless `out` is NULL, gets the task's id, or 0 after a failure. It returns without
/// running anything unless the window is full; then it runs thread tasks or waits.
///
/// Called from one of the worker's thread tasks, it adds a *nested* task. Those are ordered among
/// themselves only, may touch only their parent's declared or private bytes, and never wait for the
/// window. The parent ends after them, and fails with any whose failure none of its own waits has
/// reported. They are cancelled once the parent is asked to stop.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also for a task that no worker could ever run;
/// `DIST_OUT_OF_MEMORY` if a new buffer or a staged copy can never fit; `DIST_TASK_FAILED` past
/// `DIST_MAX_UNREPORTED_FAILURES`. The task's own failure comes from a wait or a drain.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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

/// Submits a task whose pointers are well formed and which has no option but a priority or a timeout.
/// `None` for any other.
///
/// # Safety
/// As for `dist_worker_submit`.
#[inline(always)]
unsafe fn submit_plain(worker: *mut Worker, task: *const DistTask) -> Option<Result<TaskId>> {
    // SAFETY: by the contract; only the fields that the struct's size covers are read.
    unsafe {
        let job = match *plain_array(task.cast::<usize>(), 1)?.first()? {
            size if size == size_of::<DistTask>() && (*task).results.is_null() => {
                (*task).job.cast::<Job>()
            }
            // That of version 0.1.
            size if size == offset_of!(DistTask, results) => ptr::null_mut(),
            _ => return None,
        };
        let options = u64::from((*task).flags | (*task).worker_index)
            | u64::from((*task).group_size >> 1)
            | (*task).num_after as u64
            | u64::from((*task).max_retries | (*task).host);
        if options != 0 || (*task).on_complete.is_some() || !job.is_aligned() {
            return None;
        }
        let args = plain_array((*task).args, (*task).num_args)?;
        let timing = Timing { priority: (*task).priority, timeout: millis((*task).timeout_ms) };
        let task = PlainTask {
            worker_type: *WorkerType::ALL.get((*task).worker_type as usize)?,
            callable: CallableId((*task).callable_id),
            args,
            params: plain_array((*task).params.cast(), (*task).params_bytes)?,
            job: job.as_ref(),
        };
        plain_array(worker, 1)?.first()?.submitter.submit_plain(&task, timing)
    }
}

/// # Safety
/// As for `dist_worker_submit`.
#[inline(never)]
unsafe fn submit_any(worker: *mut Worker, task: *const DistTask) -> Result<u64> {
    // SAFETY: by the contract.
    unsafe { with_task(task, |task| borrow(worker, "worker")?.submitter.submit(task)) }
}

/// Adds an event: a node that holds no worker, and ends once `dist_worker_complete_event` has been
/// called and what it follows has ended. Of `event`, which may be NULL and is not kept, these
/// apply: `args`, `after`, `job`, `on_complete`, `DIST_TASK_NOTIFY`, and `timeout_ms`, counted from now.
/// `worker_type` and `callable_id` are ignored, and any other option is refused. `*out` gets its
/// id. Like a task, it has a place in the window, and a drain waits for it.
///
/// An event that is cancelled or times out ends without being completed, with two exceptions in
/// which the work that it stands for keeps its bytes. Its holder then stops the work, and completes
/// the event, which keeps the status that it was stopped with.
/// - A nested event, if it or a task around it has arguments, stays open and keeps that task from
///   ending, unless it is stopped by its own id or its own `timeout_ms`. Its wait, poll and
///   `on_complete` give the status at once, which tells the holder.
/// - An event with a `dist_worker_on_stop` callback always stays open, and nothing else reports
///   its status before it is completed.
///
/// Errors: as for `dist_worker_submit`; `DIST_INVALID_ARGUMENT` if `out` is NULL, since the event
/// could not be completed.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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
            with_options(event, |event| worker.submitter.submit_event(event))
        })
    }
}

/// Completes an event: with success if `failure` is NULL, and otherwise with `DIST_TASK_FAILED` and
/// that text, which is copied. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT` if `event` is no event, or is no longer open.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_complete_event(
    worker: *mut Worker,
    event: DistTaskId,
    failure: *const c_char,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let failure = optional_text(failure).map(|text| text.to_string_lossy());
        borrow(worker, "worker")?
            .completion
            .complete_event(TaskId(event), failure.as_deref().map_or(Ok(()), Err))
    })
}

/// Has `on_stop` called once if the open `event` is cancelled or times out, or at once if it has.
/// The event then stays open until it is completed, or the worker is destroyed. The call comes before
/// the event's `on_complete`, which may therefore free `user`.
///
/// Errors: `DIST_INVALID_ARGUMENT` if `event` is no open event, or has such a callback already.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_on_stop(
    worker: *mut Worker,
    event: DistTaskId,
    on_stop: DistStopFn,
    user: *mut c_void,
) -> DistStatus {
    guard(|| {
        let on_stop = required(on_stop, "on_stop")?;
        let user = user.expose_provenance();
        // SAFETY: the caller vouches for its callback.
        let tell = move || unsafe { on_stop(ptr::with_exposed_provenance_mut(user), event) };
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }?.completion.on_stop(TaskId(event), Box::new(tell))
    })
}

/// Whether the holder of `event` should stop its work and complete it: the event has been cancelled
/// or has timed out. It is also true for an event that has ended, and for a bad worker or id.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_should_stop(worker: *mut Worker, event: DistTaskId) -> bool {
    let mut should_stop = true;
    guard(|| {
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }
            .map(|it| should_stop = it.completion.should_stop(TaskId(event)))
    });
    should_stop
}

/// Waits for a task and returns its status, with the cause in `dist_last_error`, whoever has drained
/// since. That reports a failure: see "Failures" above. With a `timeout_ms` of 0 it waits without
/// limit, and may run the thread tasks that this one needs. Inside a task it does not count against
/// `num_threads`, and runs only needed tasks that are nested in the caller. There it also runs, even
/// past `timeout_ms`, what only its thread can: the pinned tasks that it needs, and those that are
/// nested deeper in other tasks. If it needs an event, any pinned task might be the one to complete
/// that, and counts as needed: at once, or for an event that the caller has nested, after 0.5 s.
///
/// Errors: the task's own; `DIST_NOT_READY` when the time has run out; `DIST_EXPIRED`;
/// `DIST_INVALID_ARGUMENT` for an id never issued, or, with the cycle, for a task that cannot end
/// before the calling task does.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_wait(
    worker: *mut Worker,
    task: DistTaskId,
    timeout_ms: u64,
) -> DistStatus {
    guard(|| {
        // SAFETY: the caller passes null or a live worker.
        let engine: &Engine = unsafe { borrow(worker, "worker") }?;
        let _kept = engine.keep_for_wait();
        engine.waits.wait(TaskId(task), millis(timeout_ms))
    })
}

/// Like `dist_worker_wait`, but returns `DIST_NOT_READY` at once if the task has not ended. It
/// never runs a task. A callback may also get that for another task, whose data is on other ranks.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_poll(worker: *mut Worker, task: DistTaskId) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.waits.poll(TaskId(task)))
}

/// Sets `*ended` to whether a task has ended, however it did. It waits for up to `wait_ms`, and with
/// 0 not at all. Unlike a wait or a poll, it reports no failure, so it suits a thread that only watches.
///
/// Errors: `DIST_INVALID_ARGUMENT`, as for `dist_worker_wait`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_has_ended(
    worker: *mut Worker,
    task: DistTaskId,
    wait_ms: u64,
    ended: *mut bool,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let ended = output(ended, "ended", false)?;
        *ended =
            borrow(worker, "worker")?.share().waits.has_ended(TaskId(task), millis(wait_ms))?;
        Ok(())
    })
}

/// Waits for all that any thread submitted before this call, and may run those thread tasks
/// meanwhile. Of the failures outside jobs, it reports those that no drain has reported, and this
/// thread's own even if another thread's drain has. It returns the first of them in submit order.
/// Their poison ends as "Failures" above says, and what they would have written is unspecified.
///
/// Errors: the first failed task's; `DIST_INVALID_ARGUMENT` inside a task or a callback.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_drain(worker: *mut Worker) -> DistStatus {
    // SAFETY: the same contract.
    unsafe { dist_worker_drain_for(worker, 0) }
}

/// Like `dist_worker_drain`, but unless `timeout_ms` is 0 it runs no task, and after that long it
/// returns `DIST_NOT_READY` and reports nothing.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_drain_for(worker: *mut Worker, timeout_ms: u64) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.share().waits.drain(millis(timeout_ms)))
}

/// Like `dist_worker_drain_for`, for a loop of short waits while other threads go on submitting.
/// If `*mark` is 0, it covers all that has been submitted, and sets `*mark`. Called again with that
/// value, it covers the same tasks and no later one.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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
        worker.share().waits.drain_until(mark, millis(timeout_ms))
    })
}

/// Waits until no task is left, those that are submitted meanwhile included, as a program should
/// before `dist_worker_destroy`. It reports no failure. With a `timeout_ms` of 0 it has no limit.
///
/// Errors: `DIST_NOT_READY` when the time has run out; `DIST_CANCELLED`, with nothing changed, if
/// for `grace_ms` all that is left has waited for events, none of which is nested or has a timeout or
/// a stop callback; `DIST_INVALID_ARGUMENT` inside a task or a callback.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_finish(worker: *mut Worker, timeout_ms: u64) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.share().finish(millis(timeout_ms)))
}

/// Makes the calls that block outside any task interruptible: waits, drains, a submit at a full
/// window and an allocation in a full arena. The blocked thread calls `hook` about every 20 ms, and
/// if that gives true the call returns `DIST_INTERRUPTED` and has changed nothing. Such a thread runs
/// no task. `user` must stay valid until the worker is destroyed.
///
/// Errors: `DIST_INVALID_ARGUMENT` if the worker has a hook already.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_interrupt_hook(
    worker: *mut Worker,
    hook: DistInterruptFn,
    user: *mut c_void,
) -> DistStatus {
    guard(|| {
        let hook = required(hook, "hook")?;
        let user = user.expose_provenance();
        // SAFETY: the caller vouches for its hook.
        let ask = move || unsafe { hook(ptr::with_exposed_provenance_mut(user)) };
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }?.waits.set_interrupt_hook(Box::new(ask))
    })
}

/// Cancels a task, an event or a launch, with the tasks nested in it, and so those that need its
/// output. One that has not started never will. A child that runs it is killed, with the processes
/// it started, and replaced; a thread is asked to stop. It does not wait: a wait tells whether the
/// task was cancelled or had already ended.
///
/// Errors: `DIST_INVALID_ARGUMENT` for an id never issued.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_cancel(worker: *mut Worker, task: DistTaskId) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.completion.cancel(TaskId(task)))
}

/// Cancels all that has been submitted and has not ended. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_cancel_all(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.completion.cancel_all())
}

/// Gives a descriptor, for `poll` or `epoll`, that is readable while `dist_worker_completions` has
/// something to report. The worker owns it: do not read or close it. `*fd` is -1 after a failure.
///
/// Errors: `DIST_SYSTEM_ERROR`; `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_completion_fd(
    worker: *mut Worker,
    fd: *mut c_int,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { guard_out(fd, "fd", -1, || borrow(worker, "worker")?.completion.completion_fd()) }
}

/// Moves up to `capacity` ends of `DIST_TASK_NOTIFY` tasks into the caller's array `out`, oldest
/// first, and sets `*count`. Each is reported once. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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
        borrow(worker, "worker")?.completion.completions(capacity, |task, outcome| {
            let status = outcome.map_or_else(status_of, |()| DistStatus::DIST_OK);
            out.add(*count).write(DistCompletion { task: task.0, status, reserved: 0 });
            *count += 1;
        })
    })
}
