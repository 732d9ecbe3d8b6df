//! Tasks that finish later.

use std::ffi::{c_char, c_void};

/// What `DistToken.poll` returns.
#[repr(C)]
pub enum DistTokenState {
    /// The work has succeeded, and all that it wrote is in place.
    DIST_TOKEN_DONE = 0,
    /// The work may still touch the task's arguments.
    DIST_TOKEN_PENDING = 1,
    /// The work has failed or was stopped, and touches nothing any more.
    DIST_TOKEN_FAILED = 2,
    /// The same, but the device cannot tell whose work has failed. In a child process, every task
    /// that is in flight there fails too.
    DIST_TOKEN_STREAM_FAILED = 3,
}

/// Stands for work that a task has started, and that goes on after its function has returned.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DistToken {
    /// `sizeof(DistToken)`.
    pub size: usize,
    /// Returns a `DistTokenState`. It is called until that is not `DIST_TOKEN_PENDING`, and then
    /// neither function is called again, so it may free `user`. With a failure it may set
    /// `*message` to a text, which is copied at once. It may wait for the work, but `stop` and the
    /// other tokens then wait for it.
    pub poll: Option<unsafe extern "C" fn(user: *mut c_void, message: *mut *const c_char) -> i32>,
    /// Asks the work to stop, because the task was cancelled or has timed out. It is called at most
    /// once, by the thread that polls. May be NULL.
    pub stop: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Passed to both.
    pub user: *mut c_void,
}
