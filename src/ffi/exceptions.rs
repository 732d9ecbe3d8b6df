//! Passing what a task has thrown to those who wait for it.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use super::call::dist_call_fail;
use crate::engine::Worker;
use crate::exception::{Exception, Thrown};
use crate::{Call, Error};

thread_local! {
    /// That of the failure in `dist_last_error`.
    static LAST: Cell<Option<Arc<Exception>>> = const { Cell::new(None) };
    /// The first use of `LAST` allocates, to register its destructor. Most threads never need that.
    static HAS_LAST: Cell<bool> = const { Cell::new(false) };
}

/// Sets what `dist_last_exception` gives on this thread, and returns what it gave before.
pub(super) fn replace_last(exception: Option<Arc<Exception>>) -> Option<Arc<Exception>> {
    if !HAS_LAST.replace(exception.is_some()) && exception.is_none() {
        return None;
    }
    LAST.try_with(|last| last.replace(exception)).ok().flatten()
}

/// Runs a callback that is told of `failure`.
pub(super) fn with_exception_of(failure: Option<&Error>, callback: impl FnOnce()) {
    let outer = failure.map(|error| replace_last(error.exception().cloned()));
    callback();
    outer.map(replace_last);
}

/// Like `dist_call_fail`, for a wrapper whose language has exceptions. It also takes over `exception`,
/// which `dist_last_exception` then gives wherever the failure is reported: for this task, and for a
/// parent or a launch that fails with it. `kind` is any number that tells the wrapper's objects from
/// those of others.
///
/// `release(exception)` is called once: after the outcome has expired, within a later call of this
/// function, or else by `dist_worker_destroy`. It is called at once in a child, on another thread than
/// the task's, and for a NULL `call`. With a NULL `release` this is `dist_call_fail`. Failures that
/// come from hosts have no exception.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_fail_with(
    call: *const Call,
    message: *const c_char,
    kind: u64,
    exception: *mut c_void,
    release: Option<unsafe extern "C" fn(exception: *mut c_void)>,
) -> i32 {
    // SAFETY: the caller passes null or live pointers, and vouches for `release`. `message` may lie
    // in the exception, so it is copied first.
    unsafe {
        dist_call_fail(call, message);
        let thrown = release.map(|release| Thrown::new(kind, exception, release));
        if let (Some(call), Some(thrown), Some(worker)) = (call.as_ref(), thrown, Worker::current())
        {
            worker.runner.keep_exception(call, thrown);
        }
    }
    1
}

/// Calls `take(user, exception)` if the failure in `dist_last_error` has an exception of this `kind`.
/// In a `DistCompletionFn` that is told of a failure, it is about that failure. `take` only borrows the
/// exception, and must not call this library. NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_last_exception(
    kind: u64,
    take: Option<unsafe extern "C" fn(user: *mut c_void, exception: *mut c_void)>,
    user: *mut c_void,
) {
    let last = replace_last(None);
    if let (Some(last), Some(take)) = (&last, take) {
        // SAFETY: the caller vouches for its function.
        last.visit(kind, |exception| unsafe { take(user, exception) });
    }
    replace_last(last);
}
