//! Workers of several hosts.

use std::ffi::{c_char, c_void};

/// What the caller does with a buffer between tasks.
#[repr(C)]
pub enum DistResidence {
    /// It may read and write it. A wait brings it home, and drops the copies on other hosts.
    DIST_RESIDENCE_HOME = 0,
    /// It only reads it. A wait brings it home, and the copies stay.
    DIST_RESIDENCE_CONSTANT = 1,
    /// It leaves it to the tasks. A wait moves nothing.
    DIST_RESIDENCE_RESIDENT = 2,
}

/// Takes `bytes` bytes of any alignment, valid during the call.
pub type DistBytesFn =
    Option<unsafe extern "C" fn(user: *mut c_void, data: *const c_void, bytes: usize)>;

/// Calls `put(sink, data, bytes)` for each parcel of the task that has these parameters.
pub type DistPackFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        params: *const c_void,
        params_bytes: usize,
        put: DistBytesFn,
        sink: *mut c_void,
    ),
>;

/// Brings back from other ranks what tasks leave outside their arguments.
#[repr(C)]
pub struct DistCourier {
    /// `sizeof(DistCourier)`.
    pub size: usize,
    /// It serves the tasks of this callable, and of later names for the same function and `user`.
    pub callable_id: i32,
    /// Zero.
    pub reserved: u32,
    /// Is called on the rank where such a task has ended.
    pub pack: DistPackFn,
    /// Is given each parcel, on the submitter's rank.
    pub unpack: DistBytesFn,
    /// Passed to both.
    pub user: *mut c_void,
}

/// What one host has done.
#[repr(C)]
pub struct DistHostInfo {
    /// `sizeof(DistHostInfo)`, set by the caller.
    pub size: usize,
    /// The name of its machine. Empty while the host is being replaced.
    pub name: [c_char; 68],
    /// Its process there.
    pub pid: i32,
    /// The tasks that have run on it, but for those nested in a task that ran there.
    pub tasks: u64,
    /// Its workers that are running a task now.
    pub running: u64,
    /// Processes started in the place of others.
    pub respawned: u64,
    /// The bytes of buffers that it has sent to other hosts.
    pub bytes_sent: u64,
    /// Those that it has received.
    pub bytes_received: u64,
    /// The memory that it gives to copies now.
    pub copy_bytes: u64,
}
