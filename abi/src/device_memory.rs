//! Data that follows tasks into the memory of devices.

use std::ffi::{c_char, c_void};

use crate::DistTaskFn;

/// Copies `bytes` bytes, and returns when they have arrived. Returns NULL for success, or else the
/// cause, which is copied at once.
pub type DistCopyFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
    ) -> *const c_char,
>;

/// The memory of one chip's device. The hooks run in the chip's process, on two threads of the
/// library and while tasks run: `copy_out` on one, and the others on the other. They must not call
/// the worker. A process that spends more than `init_timeout_ms` in one of them is killed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DistDeviceHooks {
    /// The size of this struct in the library, which sets it.
    pub size: usize,
    /// Passed to each hook.
    pub user: *mut c_void,
    /// How many bytes the copies should take at most; 0 for as many as `alloc` grants. Only a task
    /// that needs more by itself is given more.
    pub capacity: usize,
    /// Allocates `bytes`, aligned to at least 16. Returns NULL for success, or else the cause. After
    /// a failure it is called again when other copies have been evicted.
    pub alloc: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            bytes: usize,
            out: *mut *mut c_void,
        ) -> *const c_char,
    >,
    /// Frees what `alloc` gave. No task uses it any more.
    pub free: Option<unsafe extern "C" fn(user: *mut c_void, address: *mut c_void)>,
    /// From the host to the device.
    pub copy_in: DistCopyFn,
    /// From the device to the host.
    pub copy_out: DistCopyFn,
    /// From the device to the device. If it is NULL, bytes pass through the host when an argument
    /// spans several earlier ones.
    pub copy_within: DistCopyFn,
    /// Runs last, when the chip stops in good order. May be NULL.
    pub close: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Makes `bytes` bytes on the device zero, and returns like a copy. It is called for the part of
    /// a `DIST_OUT` that the device does not hold. If it is NULL, that has whatever the memory had.
    pub clear: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            address: *mut c_void,
            bytes: usize,
        ) -> *const c_char,
    >,
}

/// Where the arguments with `DIST_ARG_DEVICE` go. Zero in a field means its default.
#[repr(C)]
pub struct DistDeviceMemory {
    /// `sizeof(DistDeviceMemory)`.
    pub size: usize,
    /// Opens the device `call->device_id`, and fills the `DistDeviceHooks` at `call->args[0].ptr`.
    /// It is registered as a callable, and runs in each chip's process, a replacement included,
    /// before the first task there that needs the device. If it fails, so does that task.
    pub open: DistTaskFn,
    /// Given to `open` as `call->user`.
    pub user: *mut c_void,
    /// Given to `open` as `call->params`. They are copied.
    pub params: *const c_void,
    /// The length of `params`.
    pub params_bytes: usize,
    /// In place of `open`: the hooks of the device layer, for this `DistDeviceConfig.runtime`.
    /// Default, without either: the runtime of the first kernel task.
    pub runtime: *const c_char,
    /// The most memory that copies take on each device. Past it, those that were used least
    /// recently are evicted, and a task that needs more by itself fails. Default: no limit but
    /// `DistDeviceHooks.capacity`.
    pub max_bytes: usize,
}
