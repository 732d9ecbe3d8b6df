//! PyPTO's callables, arguments, payloads and mailboxes.

use std::ffi::{c_char, c_void};
use std::ptr;

use crate::DistWorkerType;
use crate::limits::{MAX_CHIP_SCALARS, MAX_CHIP_TENSORS, MAX_TENSOR_DIMS};

/// One entry of a PTO callable's signature. The numbers are not those of `DistAccess`.
#[repr(C)]
pub enum DistArgDirection {
    DIST_DIRECTION_SCALAR = 0,
    DIST_DIRECTION_IN = 1,
    DIST_DIRECTION_OUT = 2,
    DIST_DIRECTION_INOUT = 3,
}

/// A PTO host runtime, file by file.
#[repr(C)]
pub struct DistPtoFiles {
    /// `sizeof(DistPtoFiles)`.
    pub size: usize,
    /// `libhost_runtime.so`.
    pub host: *const c_char,
    /// `libaicpu_kernel.so`.
    pub aicpu: *const c_char,
    /// `libaicore_kernel.so`, or on hardware `aicore_kernel.o`.
    pub aicore: *const c_char,
    /// `libcpu_sim_context.so`; NULL on hardware.
    pub sim_context: *const c_char,
}

/// PyPTO's `ContinuousTensor`: contiguous elements in the submitter's memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ContinuousTensor {
    /// The address of the first element.
    pub data: u64,
    /// The length of each dimension.
    pub shapes: [u32; MAX_TENSOR_DIMS],
    /// How many of `shapes` count.
    pub ndims: u32,
    /// A `DistDataType`.
    pub dtype: u8,
    /// Zero.
    pub reserved: [u8; 7],
}

// SAFETY: it holds only integers, and `reserved` leaves no room for padding.
unsafe impl bytemuck::Zeroable for ContinuousTensor {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for ContinuousTensor {}

/// PyPTO's `ChipStorageTaskArgs`: the arguments of a PTO callable. All zeros is an empty list.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChipArgs {
    /// The tensors.
    pub tensors: [ContinuousTensor; MAX_CHIP_TENSORS],
    /// The plain values, each as 64 bits.
    pub scalars: [u64; MAX_CHIP_SCALARS],
    /// How many of `tensors` count.
    pub tensor_count: i32,
    /// How many of `scalars` count.
    pub scalar_count: i32,
}

impl Default for ChipArgs {
    fn default() -> Self {
        let (tensors, scalars) = (Default::default(), [0; MAX_CHIP_SCALARS]);
        Self { tensors, scalars, tensor_count: 0, scalar_count: 0 }
    }
}

/// A kernel of a ChipCallable.
#[repr(C)]
pub struct DistChipKernel {
    /// The number by which the orchestration calls it. To run, it must be 0 to 31 and unique.
    pub func_id: i32,
    /// Zero.
    pub reserved: u32,
    /// A CoreCallable, as from `dist_core_callable_build`.
    pub callable: *const c_void,
    /// The length of `callable`.
    pub bytes: usize,
}

/// PyPTO's `WorkerPayload`: what one worker is to run.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// Ignored.
    pub task_slot: i32,
    /// A `DistWorkerType`. Ignored: the call that takes the payload says where it runs.
    pub worker_type: i32,
    /// For a chip: a ChipCallable, as from `dist_chip_callable_build`.
    pub callable: *const c_void,
    /// For a chip: a `DistChipArgs`, or NULL for none.
    pub args: *const c_void,
    /// The blocks of cores that a PTO runtime uses; 0 means 24. Platform `cpu` ignores it.
    pub block_dim: i32,
    /// The scheduler threads of a PTO runtime; 0 means 3. Platform `cpu` ignores it.
    pub aicpu_thread_num: i32,
    /// The chip writes its kernels' times to `outputs/perf_swimlane_YYYYMMDD_HHMMSS.json`, under
    /// the working directory of its process.
    pub enable_profiling: bool,
    /// For a sub worker: the callable.
    pub callable_id: i32,
}

// SAFETY: a payload only holds addresses. Whoever dereferences them answers for that.
unsafe impl Send for Payload {}
// SAFETY: as above.
unsafe impl Sync for Payload {}

impl Default for Payload {
    /// PyPTO's defaults.
    fn default() -> Self {
        Self {
            task_slot: -1,
            worker_type: DistWorkerType::DIST_WORKER_CHIP as i32,
            callable: ptr::null(),
            args: ptr::null(),
            block_dim: 1,
            aicpu_thread_num: 3,
            enable_profiling: false,
            callable_id: -1,
        }
    }
}

impl Payload {
    /// `block_dim` and `aicpu_thread_num`, with their defaults.
    pub fn launch(&self) -> (i32, i32) {
        let or = |value, default| if value == 0 { default } else { value };
        (or(self.block_dim, 24), or(self.aicpu_thread_num, 3))
    }

    /// Its bytes, with zeros for padding.
    pub fn to_words(self) -> [u64; 5] {
        let pair = |low: i32, high: i32| u64::from(low as u32) | u64::from(high as u32) << 32;
        [
            pair(self.task_slot, self.worker_type),
            self.callable.expose_provenance() as u64,
            self.args.expose_provenance() as u64,
            pair(self.block_dim, self.aicpu_thread_num),
            pair(self.enable_profiling.into(), self.callable_id),
        ]
    }
}

/// One of PyPTO's single-slot mailboxes. It has one parent and one child, and both poll.
#[repr(C)]
pub struct DistMailbox {
    /// `sizeof(DistMailbox)`.
    pub size: usize,
    /// `DIST_CHIP_MAILBOX_BYTES` or `DIST_SUB_MAILBOX_BYTES` that both sides share, zero at first and
    /// aligned to 8. The caller keeps them mapped for as long as the mailbox is used.
    pub memory: *mut c_void,
    /// `DIST_WORKER_CHIP` or `DIST_WORKER_SUB`.
    pub worker_type: i32,
    /// The process at the other end. If it ends, so does any wait for it. Without it, a dead peer
    /// looks like a slow one.
    pub peer_pid: i32,
    /// How much a parent copies from a payload's `args`; at most 4032. Default: a `DistChipArgs`.
    pub args_bytes: usize,
}
