//! Collectives.

use std::ffi::{c_char, c_void};

/// The type of the elements of a tensor or a collective.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum DistDataType {
    DIST_FLOAT32 = 0,
    DIST_FLOAT16 = 1,
    DIST_INT32 = 2,
    DIST_INT16 = 3,
    DIST_INT8 = 4,
    DIST_UINT8 = 5,
    DIST_BFLOAT16 = 6,
    DIST_INT64 = 7,
    DIST_UINT64 = 8,
    /// This and those after it are for collectives; a PTO tensor cannot have them.
    DIST_UINT16 = 9,
    DIST_UINT32 = 10,
    DIST_FLOAT64 = 11,
    DIST_INT128 = 12,
}

/// Who gets what in a collective of N ranks. A *part* is `count` elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum DistPattern {
    /// Each `recv` gets the reduction of every `send`.
    DIST_ALL_REDUCE = 0,
    /// Only the root's does.
    DIST_REDUCE = 1,
    /// `send` has N parts. Rank r gets the reduction of every part r.
    DIST_REDUCE_SCATTER = 2,
    /// Each `recv` gets the root's `send`.
    DIST_BROADCAST = 3,
    /// `recv` has N parts. Part r gets the `send` of rank r.
    DIST_ALL_GATHER = 4,
    /// The root's `send` has N parts. Rank r gets part r.
    DIST_SCATTER = 5,
    /// Both have N parts. Part r of rank s goes to part s of rank r.
    DIST_ALL_TO_ALL = 6,
    /// No rank returns before all have come.
    DIST_BARRIER = 7,
}

/// How elements are combined: from rank 0 to the last, so that every rank gets the same bits at
/// every size. Half types are accumulated in `float`, integers wrap, and NaN wins. Over several
/// hosts, that is done within each host, and then again with the hosts' results.
#[repr(C)]
pub enum DistReduceOp {
    DIST_OP_SUM = 0,
    DIST_OP_PRODUCT = 1,
    DIST_OP_MAX = 2,
    DIST_OP_MIN = 3,
}

/// Bits of `DistCommConfig.flags`.
#[repr(C)]
pub enum DistCommFlags {
    /// The ranks are the processes of `mpi_comm`, which may be on several hosts. MPI is started
    /// unless it runs.
    DIST_COMM_MPI = 1,
}

/// How a rank meets the others. Zero in a field means its default. Nothing here is kept.
#[repr(C)]
pub struct DistCommConfig {
    /// `sizeof(DistCommConfig)`.
    pub size: usize,
    /// The same on every rank, and not NULL.
    pub name: *const c_char,
    /// This rank, from 0.
    pub rank: u32,
    /// The number of ranks, at least 1.
    pub num_ranks: u32,
    /// How long to wait for the others. Default: that of `DistCommWait`.
    pub timeout_ms: u64,
    /// `DistCommFlags`, or-ed together.
    pub flags: u32,
    /// With `DIST_COMM_MPI`, what `MPI_Comm_c2f` gives; 0 is the world.
    pub mpi_comm: i32,
    /// With `DIST_COMM_MPI`, the ranks of one machine that give the same text, or NULL, are a host:
    /// they share memory, and MPI carries the rest.
    pub host_name: *const c_char,
    /// For a sub-communicator: a `DistComm *` that was joined. Only the ranks in `parent_ranks` call,
    /// and they keep the hosts that they have in it. Either may be destroyed first.
    pub parent: *const c_void,
    /// With `parent`, and the same on every rank: by rank, the number that it has in the parent.
    pub parent_ranks: *const u32,
}

/// One rank's part of a buffer, in elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Where it begins.
    pub offset: u64,
    /// Its length.
    pub count: u64,
}

/// The buffers of one rank.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// What it gives.
    pub send: *const c_void,
    /// What it gets.
    pub recv: *mut c_void,
}

/// One rank's call of a collective. Buffers need no alignment, and may overlap. One that the
/// pattern does not use on this rank may be NULL.
#[repr(C)]
pub struct DistCollective {
    /// `sizeof(DistCollective)`.
    pub size: usize,
    /// A `DistPattern`.
    pub pattern: i32,
    /// A `DistDataType`.
    pub dtype: i32,
    /// A `DistReduceOp`, if the pattern reduces.
    pub op: i32,
    /// A rank, if the pattern has a root.
    pub root: u32,
    /// The elements that one rank gives to one other.
    pub count: u64,
    /// What this rank gives.
    pub send: *const c_void,
    /// What it gets.
    pub recv: *mut c_void,
    /// For an uneven reduce-scatter or all-to-all: by rank, the parts of `send`.
    pub send_parts: *const Part,
    /// For an uneven all-gather or all-to-all: by rank, the parts of `recv`. They must not overlap.
    pub recv_parts: *const Part,
    /// For a node of the graph: NULL, or by rank the host that is to work on its buffers.
    pub hosts: *const u32,
}

/// When a rank gives up waiting for the others.
#[repr(C)]
pub struct DistCommWait {
    /// `sizeof(DistCommWait)`.
    pub size: usize,
    /// For each wait. Default: `DISTWORKER_COLLECTIVE_TIMEOUT_MS` in the environment, or 600000.
    pub timeout_ms: u64,
    /// Asked every 20 ms while the rank sleeps. A group task's own request to stop always counts.
    pub should_stop: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    /// Passed to `should_stop`.
    pub user: *mut c_void,
}

/// What `dist_comm_fail` fails.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum DistCommFailure {
    /// The communicator: it is broken, and whoever waits for this rank gets `DIST_WORKER_DIED`.
    DIST_FAIL_COMM = 0,
    /// This rank's next collective, as a bad call of `dist_comm_run` does.
    DIST_FAIL_COLLECTIVE = 1,
    /// This rank's messages, as a bad call of `dist_comm_exchange` does.
    DIST_FAIL_EXCHANGE = 2,
}

/// Bits of `DistTransfer.flags`.
#[repr(C)]
pub enum DistTransferFlags {
    /// This rank sends the message. Without it, this rank receives.
    DIST_TRANSFER_SEND = 1,
}

/// A message to or from one rank.
#[repr(C)]
pub struct DistTransfer {
    /// The elements.
    pub buffer: *mut c_void,
    /// Their number.
    pub count: u64,
    /// A `DistDataType`.
    pub dtype: i32,
    /// The other rank.
    pub peer: u32,
    /// `DistTransferFlags`, or-ed together.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
}
