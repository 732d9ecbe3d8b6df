//! The structs of the C API that carry PyPTO's work. `dropins/sys` compiles this file too, so it names
//! nothing else of this crate.

use std::ffi::c_void;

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
