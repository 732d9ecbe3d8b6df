//! `distworker.h` for the drop-in libraries and the Python module, which link to `libdistworker.so.0` so that a process has
//! one engine. The structs, values and limits are the files that the header is made from.

#[path = "../../../src/chip/layouts.rs"]
mod chip;
#[path = "../../../src/ffi/collective_types.rs"]
mod collective_types;
mod device;
#[path = "../../../src/ffi/device/types.rs"]
mod device_types;
mod embedding;
#[path = "../../../src/mpi/launcher.rs"]
pub mod launcher;
#[path = "../../../src/limits.rs"]
pub mod limits;
#[path = "../../../src/collective/abi.rs"]
mod parts;
#[path = "../../../src/ffi/types.rs"]
mod types;

use std::ffi::{CStr, CString, c_char, c_void};
use std::{mem, slice};

pub use self::chip::*;
pub use self::collective_types::*;
pub use self::device::*;
pub use self::device_types::*;
pub use self::embedding::*;
pub use self::parts::*;
pub use self::types::*;

/// The default of each is zeros after its size.
macro_rules! sized {
    ($($name:ident)+) => {$(
        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                // SAFETY: zero is a value of every field of such a struct.
                Self { size: size_of::<Self>(), ..unsafe { mem::zeroed() } }
            }
        }
    )+};
}
sized!(DistWorkerConfig DistTask DistCounters DistCourier DistCommConfig DistCollective DistCommWait);
sized!(DistDeviceConfig DistDeviceInfo DistDeviceFault DistDeviceBufferConfig);
sized!(DistKernelInfo DistLaunch DistKernelTask);

/// `DistArg`, which never grows.
#[repr(C)]
#[derive(Default)]
pub struct Arg {
    pub ptr: *mut c_void,
    pub bytes: usize,
    pub access: u32,
    pub rows: usize,
    pub stride: usize,
    pub flags: u32,
    pub reserved: [u32; 3],
}

impl Arg {
    pub fn input(data: &[u8]) -> Self {
        Self {
            ptr: data.as_ptr().cast_mut().cast(),
            bytes: data.len(),
            access: DistAccess::DIST_IN as u32,
            ..Self::default()
        }
    }

    /// # Safety
    /// It is a running task's, and has one row, which nobody writes meanwhile.
    pub unsafe fn bytes(&self) -> &[u8] {
        if self.bytes == 0 {
            return &[];
        }
        // SAFETY: by the contract.
        unsafe { slice::from_raw_parts(self.ptr.cast(), self.bytes) }
    }
}

/// The start of `DistCall`.
#[repr(C)]
pub struct Call {
    size: usize,
    args: *const Arg,
    num_args: usize,
    params: *const u8,
    params_bytes: usize,
    pub user: *mut c_void,
    pub rank: u32,
    pub group_size: u32,
    pub device_id: i32,
    pub worker_type: i32,
    pub worker_index: u32,
    pub host: u32,
}

impl Call {
    pub fn args(&self) -> &[Arg] {
        if self.num_args == 0 {
            return &[];
        }
        // SAFETY: only the engine makes a call, and it lends the arguments with it.
        unsafe { slice::from_raw_parts(self.args, self.num_args) }
    }

    /// They are aligned to 16, unless they are empty.
    #[inline]
    pub fn params(&self) -> &[u8] {
        if self.params.is_null() {
            return &[];
        }
        // SAFETY: only the engine makes a call, and it lends the parameters with it.
        unsafe { slice::from_raw_parts(self.params, self.params_bytes) }
    }

    /// What a task's function returns for `outcome`.
    #[inline]
    pub fn finish(&self, outcome: Result<(), String>) -> i32 {
        let Err(cause) = outcome else { return 0 };
        // SAFETY: the call is live, and the text is copied.
        unsafe { dist_call_fail(self, CString::new(cause).unwrap_or_default().as_ptr()) }
    }
}

pub type TaskFn = unsafe extern "C" fn(*const Call) -> i32;
/// A `DistWorker *` or a `DistComm *`.
pub type Handle = *mut c_void;

unsafe extern "C" {
    pub fn dist_worker_create(config: &DistWorkerConfig, out: &mut Handle) -> DistStatus;
    pub fn dist_worker_register(
        worker: Handle,
        name: *const c_char,
        function: TaskFn,
        user: *const c_void,
        callable_id: &mut i32,
    ) -> DistStatus;
    pub fn dist_worker_set_failure_hook(
        worker: Handle,
        hook: DistFailureFn,
        user: *mut c_void,
    ) -> DistStatus;
    pub fn dist_worker_set_courier(worker: Handle, courier: &DistCourier) -> DistStatus;
    pub fn dist_worker_num_hosts(worker: Handle, count: &mut u32) -> DistStatus;
    pub fn dist_worker_init(worker: Handle) -> DistStatus;
    pub fn dist_worker_destroy(worker: Handle);
    pub fn dist_worker_alloc(worker: Handle, bytes: usize, out: &mut usize) -> DistStatus;
    pub fn dist_worker_free(worker: Handle, address: usize) -> DistStatus;
    pub fn dist_worker_submit(worker: Handle, task: &DistTask, out: &mut DistTaskId) -> DistStatus;
    pub fn dist_worker_submit_event(
        worker: Handle,
        event: &DistTask,
        out: &mut DistTaskId,
    ) -> DistStatus;
    pub fn dist_worker_complete_event(
        worker: Handle,
        event: DistTaskId,
        failure: *const c_char,
    ) -> DistStatus;
    pub fn dist_worker_wait(worker: Handle, task: DistTaskId, timeout_ms: u64) -> DistStatus;
    pub fn dist_worker_poll(worker: Handle, task: DistTaskId) -> DistStatus;
    pub fn dist_worker_drain_for(worker: Handle, timeout_ms: u64) -> DistStatus;
    pub fn dist_worker_cancel(worker: Handle, task: DistTaskId) -> DistStatus;
    pub fn dist_worker_counters(worker: Handle, counters: &mut DistCounters) -> DistStatus;

    fn dist_call_fail(call: *const Call, message: *const c_char) -> i32;
    pub fn dist_call_should_stop(call: *const Call) -> bool;

    pub fn dist_comm_join(config: &DistCommConfig, out: &mut Handle) -> DistStatus;
    pub fn dist_comm_destroy(comm: Handle);
    pub fn dist_comm_run(comm: Handle, call: &DistCollective, wait: &DistCommWait) -> DistStatus;
    pub fn dist_comm_fail(
        comm: Handle,
        what: i32,
        reason: *const c_char,
        wait: &DistCommWait,
    ) -> DistStatus;
    pub fn dist_comm_exchange(
        comm: Handle,
        transfers: *const DistTransfer,
        num_transfers: usize,
        wait: &DistCommWait,
    ) -> DistStatus;

    safe fn dist_last_error() -> *const c_char;
}

/// This thread's last failure, in words.
#[cold]
pub fn last_error() -> String {
    // SAFETY: the text is never null, and stays until this thread's next failure.
    unsafe { CStr::from_ptr(dist_last_error()) }.to_string_lossy().into_owned()
}
