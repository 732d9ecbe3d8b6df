//! The arena and scopes.

use std::ffi::c_void;
use std::ptr;

use abi::DistStatus;

use super::boundary::{borrow, guard, output};
use crate::engine::Worker;

/// Allocates `bytes` of zeroed memory, aligned to 64, that has the same address in every child. It
/// belongs to no scope: the caller owns it until `dist_worker_free` or `dist_worker_destroy`.
/// `*out` is NULL after a failure. Works before `dist_worker_init` too. If unfinished tasks will
/// release the room, it waits for them.
///
/// Errors: `DIST_OUT_OF_MEMORY`, at once, if it can never fit; `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_alloc(
    worker: *mut Worker,
    bytes: usize,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        *out = borrow(worker, "worker")?.waits.alloc(bytes)?.as_ptr().cast();
        Ok(())
    })
}

/// Gives back a buffer from `dist_worker_alloc` or from a `DIST_OUT` argument. It does not wait:
/// the memory is released after the tasks already submitted that use it. NULL is ignored.
/// Of nested tasks, only the calling task's own count. So a buffer that only nested tasks name is for
/// their parent to free, unless they have ended.
///
/// Errors: `DIST_INVALID_ARGUMENT` if `ptr` is not the start of a live buffer, or a graph uses it.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_free(worker: *mut Worker, ptr: *mut c_void) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.buffers.free(ptr.cast()))
}

/// As `dist_worker_free`, but a buffer that graphs use is freed when the last of them is destroyed.
/// So a graph and its buffers can be given up in either order.
///
/// Errors: `DIST_INVALID_ARGUMENT` if `ptr` is not the start of a buffer that the caller still owns.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_release(worker: *mut Worker, ptr: *mut c_void) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.buffers.release(ptr.cast()))
}

/// Opens a scope on this thread. New buffers that its `DIST_OUT` arguments ask for belong to the
/// innermost open scope. A scope that a task opens ends with the task at the latest.
///
/// Errors: `DIST_INVALID_ARGUMENT` past `DIST_MAX_SCOPE_DEPTH`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_scope_begin(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.buffers.scope_begin())
}

/// Ends this thread's innermost scope, and frees its buffers as `dist_worker_free` does. It does
/// not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT` if this thread has no open scope.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_scope_end(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.buffers.scope_end())
}
