//! What a running task is given.

use std::ffi::{CString, c_void};
use std::slice;

use crate::{Arg, dist_call_fail};

/// A task's function. Returns 0 for success. It must not throw or `longjmp` out.
pub type DistTaskFn = Option<unsafe extern "C" fn(call: *const Call) -> i32>;

/// A [`DistTaskFn`] that is not NULL.
/// cbindgen:ignore
pub type TaskFn = unsafe extern "C" fn(*const Call) -> i32;

/// What a running task is given. It, and all it points to but `user`, is valid until the function
/// returns. Later versions may add fields at the end.
#[repr(C)]
#[derive(Debug)]
pub struct Call {
    /// The size of this struct in the library.
    pub size: usize,
    /// The arguments, with the addresses that they have in this process.
    pub args: *const Arg,
    /// The length of `args`.
    pub num_args: usize,
    /// A copy of the parameters, aligned to 16 bytes; NULL if there are none.
    pub params: *const c_void,
    /// The length of `params`.
    pub params_bytes: usize,
    /// The pointer that was registered with the function; NULL in a spawned child.
    pub user: *mut c_void,
    /// This member's place in its group, from 0.
    pub rank: u32,
    /// The number of members; 1 for an ordinary task.
    pub group_size: u32,
    /// The device of the chip that runs the task; -1 for other tasks.
    pub device_id: i32,
    /// The `DistWorkerType` of the task.
    pub worker_type: i32,
    /// Which chip or sub worker runs the task. For a thread task, a number below `num_threads`
    /// that no other running task has (it may change across a wait), or the index it is pinned to.
    pub worker_index: u32,
    /// Which host runs the task, among all those of the topmost worker; 0 below level 4.
    pub host: u32,
    /// The engine's own.
    pub internal: *const c_void,
    /// For a chunk of a loop, its first index; otherwise 0.
    pub begin: i64,
    /// For a chunk of a loop, the index after its last; otherwise 0.
    pub end: i64,
}

impl Call {
    /// The arguments, with the addresses that they have in this process.
    #[inline]
    pub fn args(&self) -> &[Arg] {
        if self.num_args == 0 {
            return &[];
        }
        // SAFETY: the engine builds a `Call` from a live slice and only lends it out.
        unsafe { slice::from_raw_parts(self.args, self.num_args) }
    }

    /// The parameters, aligned to 16 bytes.
    #[inline]
    pub fn params(&self) -> &[u8] {
        if self.params_bytes == 0 {
            return &[];
        }
        // SAFETY: as in `args`.
        unsafe { slice::from_raw_parts(self.params.cast(), self.params_bytes) }
    }

    /// What a task's function returns for `outcome`.
    #[inline]
    pub fn finish(&self, outcome: Result<(), String>) -> i32 {
        let Err(cause) = outcome else { return 0 };
        // SAFETY: the call is live, and the text is copied.
        unsafe { dist_call_fail(self, CString::new(cause).unwrap_or_default().as_ptr()) }
    }
}
