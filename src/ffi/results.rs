//! The results of tasks.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;

use smallvec::SmallVec;

use abi::{DistResult, DistStatus, DistTask};

use super::boundary::{array, borrow, checked_array, guard, output};
use crate::engine::Worker;
use crate::error::error;
use crate::limits::{MAX_ARG_BYTES, MAX_WORKERS};
use crate::memory::TaskResult;
use crate::{Call, Result};

/// Makes the handles that `task` asks for, writes them to its `results` and lends them to `submit`.
/// If that fails they are taken back.
///
/// # Safety
/// `task.results` is null, or writable for each member.
#[inline(always)]
pub(super) unsafe fn with_new_results<R>(
    task: &DistTask,
    submit: impl FnOnce(&[TaskResult]) -> Result<R>,
) -> Result<R> {
    let count = if task.results.is_null() { 0 } else { task.group_size.max(1) as usize };
    let out = checked_array(task.results, count, MAX_WORKERS as usize, "results")?;
    let out = out.cast::<*mut DistResult>();
    let mut results = SmallVec::<[_; 1]>::new();
    (0..count).for_each(|_| results.push(TaskResult::default()));
    // SAFETY: by the contract. A task that was refused has shown its handles to nobody.
    unsafe {
        for (member, result) in results.iter().enumerate() {
            out.add(member).write(result.clone().into_raw().cast());
        }
        submit(&results).inspect_err(|_| {
            (0..count)
                .for_each(|member| dist_result_release(out.add(member).replace(ptr::null_mut())))
        })
    }
}

/// # Safety
/// `result` is null, or a handle that is not released meanwhile.
#[inline]
unsafe fn handle(result: *const DistResult) -> Result<ManuallyDrop<TaskResult>> {
    // SAFETY: by the contract.
    unsafe { borrow(result, "result").map(|_| TaskResult::borrow_raw(result.cast())) }
}

/// # Safety
/// As for [`handle`].
#[inline]
unsafe fn ready(result: *const DistResult) -> Result<ManuallyDrop<TaskResult>> {
    // SAFETY: by the contract.
    let result = unsafe { handle(result) }?;
    match result.is_ready() {
        true => Ok(result),
        false => Err(error!(NotReady, "task {} has not ended", result.task().0)),
    }
}

/// Gives the task, or this member of it, `bytes` of shared memory for its result, in place of any
/// that it had. The memory is not cleared, and is aligned to 16 bytes, or to 256 beyond
/// `DIST_MAX_INLINE_RESULT_BYTES`. It becomes the result when the function returns, with 0 or not,
/// so a task that fails can say more than a text would. A task that dies, times out or is cancelled
/// has no result, and a retry begins with none. One thread at a time may call this while the task
/// runs. `*out` is NULL after a failure.
///
/// Errors: `DIST_OUT_OF_MEMORY` if `result_bytes` has no room for 0.1 s, and the task then has no
/// result; `DIST_INVALID_ARGUMENT` if it was submitted without `results`, or another task has
/// given their launch its result.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_result_alloc(
    call: *const Call,
    bytes: usize,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        *out = borrow(call, "call")?.output().alloc(bytes)?.as_ptr().cast();
        Ok(())
    })
}

/// Like `dist_call_result_alloc`, and copies `bytes` from `data` there. `data` must not lie in the
/// result that is being replaced.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_result_set(
    call: *const Call,
    data: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        borrow(call, "call")?.output().set(array(data.cast(), bytes, MAX_ARG_BYTES, "data")?)
    })
}

/// Whether the task has ended. It has by the time that its `on_complete` runs or a wait for it
/// returns. False for NULL.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_is_ready(result: *const DistResult) -> bool {
    // SAFETY: the caller passes null or a live handle.
    !result.is_null() && unsafe { TaskResult::borrow_raw(result.cast()) }.is_ready()
}

/// Whether the task, or the group that this is the first result of, has started, or has been sent
/// to another MPI rank. False for NULL.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_has_started(result: *const DistResult) -> bool {
    // SAFETY: the caller passes null or a live handle.
    !result.is_null()
        && unsafe { TaskResult::borrow_raw(result.cast()) }.lease().cell().has_started()
}

/// Gives the status of the task, with the cause in `dist_last_error`. The result keeps both for as
/// long as it lives, whatever a drain forgets, and reading them counts as no report. It does not wait.
///
/// Errors: the task's own; `DIST_NOT_READY` if it has not ended; `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_status(result: *const DistResult) -> DistStatus {
    // SAFETY: the caller passes null or a live handle.
    guard(|| unsafe { ready(result) }?.failure().map_or(Ok(()), |it| Err(it.error.clone())))
}

/// Gives the buffer that the task has returned, whatever its status, or NULL and 0 if there is none.
/// It does not wait. The bytes are valid until the result is released, even after
/// `dist_worker_destroy`. They may be written while no task takes the result, and they reach a child
/// without a copy, as those of the arena do.
///
/// Errors: `DIST_NOT_READY` if the task has not ended; `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_data(
    result: *const DistResult,
    data: *mut *mut c_void,
    bytes: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let (data, bytes) = (output(data, "data", ptr::null_mut())?, output(bytes, "bytes", 0)?);
        if let Some(found) = ready(result)?.data() {
            (*data, *bytes) = (found.as_ptr().cast(), found.len());
        }
        Ok(())
    })
}

/// Adds a reference, which needs a `dist_result_release` of its own. NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_retain(result: *mut DistResult) {
    if !result.is_null() {
        // SAFETY: the caller passes a live handle.
        std::mem::forget(TaskResult::clone(&*unsafe { TaskResult::borrow_raw(result.cast()) }));
    }
}

/// Drops a reference. It does not wait or cancel: the memory is freed once there is none left, and
/// the task and all that take its result have ended. It may come after `dist_worker_destroy`, though
/// the worker's arena then stays mapped until it does. In a forked copy of the process it frees no
/// shared memory. NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_result_release(result: *mut DistResult) {
    if !result.is_null() {
        // SAFETY: the caller passes a live handle, and gives up its reference.
        drop(ManuallyDrop::into_inner(unsafe { TaskResult::borrow_raw(result.cast()) }));
    }
}

/// Cancels the task of `result`, which for a group is the first, only if it has not started, and
/// sets `*cancelled` to whether that was so. Unlike `dist_worker_cancel` it never kills a child. It
/// does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also for a result of another worker.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_try_cancel(
    worker: *mut Worker,
    result: *const DistResult,
    cancelled: *mut bool,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let cancelled = output(cancelled, "cancelled", false)?;
        *cancelled = borrow(worker, "worker")?.submitter.try_cancel(&*handle(result)?)?;
        Ok(())
    })
}
