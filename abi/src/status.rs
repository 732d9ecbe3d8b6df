//! Statuses and the log.

use std::ffi::{c_char, c_void};

/// The result of a call, or of a task. Later versions may add values.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DistStatus {
    /// Success.
    DIST_OK = 0,
    /// A bad value, a call in the wrong order or place, or a limit passed. Nothing has changed.
    DIST_INVALID_ARGUMENT = 1,
    /// The arena, the staging pool or the address space has no room.
    DIST_OUT_OF_MEMORY = 2,
    /// A task's function returned non-zero, or an event was completed with a failure.
    DIST_TASK_FAILED = 3,
    /// A child process died, or could not start.
    DIST_WORKER_DIED = 4,
    /// The task, or the start of a child, ran too long.
    DIST_TIMEOUT = 5,
    /// The task was cancelled, or needed the output of one that failed.
    DIST_CANCELLED = 6,
    /// A wait ran out. The task goes on.
    DIST_NOT_READY = 7,
    /// The operating system refused something.
    DIST_SYSTEM_ERROR = 8,
    /// The request is valid, but this build cannot serve it.
    DIST_UNSUPPORTED = 9,
    /// A defect in the library.
    DIST_INTERNAL_ERROR = 10,
    /// A device has refused a call or reported a failure. `dist_device_last_fault` decodes it.
    DIST_DEVICE_ERROR = 11,
    /// No failure: `dist_worker_init` has served rank 0 until that was done. Destroy the worker.
    DIST_SERVED = 12,
    /// The task may have failed, but so long ago that its outcome is no longer known: more than
    /// `DIST_MAX_OUTCOME_AGE` later failures have been reported.
    DIST_EXPIRED = 13,
    /// The interrupt hook has ended a call that was blocked. Nothing has changed.
    DIST_INTERRUPTED = 14,
    /// No status: it lets the type hold the values of later versions.
    DIST_STATUS_MAX_ENUM = 0x7fffffff,
}

/// How much a log sink is told.
#[repr(C)]
pub enum DistLogLevel {
    /// Something was lost.
    DIST_LOG_ERROR = 1,
    /// Also what may be a mistake: a child's death, a stall, a fork beside threads.
    DIST_LOG_WARN = 2,
    /// Also the starts and stops of workers.
    DIST_LOG_INFO = 3,
    /// Also each failed task.
    DIST_LOG_DEBUG = 4,
    /// No level: it lets the type hold the values of later versions.
    DIST_LOG_MAX_ENUM = 0x7fffffff,
}

/// Takes one line of the log, valid during the call. Any thread may call it, several at once. It
/// must not call this library.
pub type DistLogFn =
    Option<unsafe extern "C" fn(user: *mut c_void, level: i32, message: *const c_char)>;

/// Takes a whole text, of `bytes` bytes and then a NUL, valid during the call.
pub type DistTextFn =
    Option<unsafe extern "C" fn(user: *mut c_void, text: *const c_char, bytes: usize)>;
