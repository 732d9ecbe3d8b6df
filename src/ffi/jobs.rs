//! Jobs.

use std::ffi::CStr;

use abi::{DistJobConfig, DistStatus};

use super::boundary::{borrow, create, destroy, guard, millis, optional_text, with_optional};
use crate::engine::{Job, Worker};

/// Makes a job: a set of tasks, launches and events with one outcome, such as one request. They
/// join it through `DistTask.job`, from any thread, and bytes order them against all other tasks as
/// usual. `config` may be NULL. The caller owns `*out`, which is NULL after a failure.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_job_create(
    worker: *mut Worker,
    config: *const DistJobConfig,
    out: *mut *mut Job,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        create(out, || {
            let name = with_optional(config, "config", |config| Ok(optional_text(config.name)))?;
            borrow(worker, "worker")?.job(name.map(CStr::to_string_lossy).as_deref())
        })
    }
}

/// Waits until the job has no unfinished task, and returns its first failure in submit order, as do
/// the other waits for the job that have begun. That ends the job's failures and their poison, and
/// the job can be used again. With a `timeout_ms` of 0 it waits without limit, and may run the
/// thread tasks that the job needs. Inside a task it is like `dist_worker_wait` there.
///
/// Errors: the first failed task's; `DIST_CANCELLED` after `dist_job_cancel`; `DIST_NOT_READY`,
/// which changes nothing, when the time has run out; `DIST_INVALID_ARGUMENT` if the job cannot end
/// before the calling task does, or after `dist_worker_destroy`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_job_wait(job: *mut Job, timeout_ms: u64) -> DistStatus {
    // SAFETY: the caller passes null or a live job.
    guard(|| unsafe { borrow(job, "job") }?.wait(millis(timeout_ms)))
}

/// Waits as `dist_job_wait` does with no limit, but reports nothing: the job's failures stay as they
/// are. It suits a destructor, which has nobody to tell.
///
/// Errors: `DIST_INVALID_ARGUMENT`, as there.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_job_finish(job: *mut Job) -> DistStatus {
    // SAFETY: the caller passes null or a live job.
    guard(|| unsafe { borrow(job, "job") }?.finish())
}

/// Cancels the job's unfinished tasks as `dist_worker_cancel` does, and those that join it before
/// its next wait has returned. That wait gives `DIST_CANCELLED`. This call does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT` after `dist_worker_destroy`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_job_cancel(job: *mut Job) -> DistStatus {
    // SAFETY: the caller passes null or a live job.
    guard(|| unsafe { borrow(job, "job") }?.cancel())
}

/// Frees a job, and ends its failures and their poison. It neither waits nor cancels: unfinished
/// tasks go on, and only a wait for one of them reports its failure. It may come after
/// `dist_worker_destroy`. No other call on the job may run beside it. NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_job_destroy(job: *mut Job) {
    // SAFETY: the caller passes null or a live job, which it gives up.
    unsafe { destroy(job) }
}
