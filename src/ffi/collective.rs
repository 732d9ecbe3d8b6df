//! Communicators and their collectives.

use std::ffi::{c_char, c_void};
use std::ptr;

use super::boundary::{array, borrow, guard, guard_id, millis, output, text, with_sized};
use super::library::log_panics;
use super::tasks::with_task;
use super::types::{DistStatus, DistTask, DistTaskId};
use crate::error::{ensure, error};
use crate::limits::{MAX_NODE_RANKS, MAX_TRANSFERS};
use crate::{
    Buffers, Call, Collective, Comm, Element, Op, Part, Pattern, Result, Shape, Task, Terms,
    Transfer, Worker,
};

/// Who gets what in a collective of N ranks. A *part* is `count` elements.
#[repr(C)]
#[expect(non_camel_case_types, dead_code, reason = "they are for the header")]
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
/// every size. Half types are accumulated in `float`, integers wrap, and NaN wins.
#[repr(C)]
#[expect(non_camel_case_types, dead_code, reason = "they are for the header")]
pub enum DistReduceOp {
    DIST_OP_SUM = 0,
    DIST_OP_PRODUCT = 1,
    DIST_OP_MAX = 2,
    DIST_OP_MIN = 3,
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
    /// Whether this rank sends, or receives.
    pub is_send: bool,
}

#[inline]
fn numbered<T: Copy>(all: &[T], number: i32, field: &str, kind: &str) -> Result<T> {
    let known = all.get(number as usize).copied();
    known.ok_or_else(|| error!(InvalidArgument, "`{field}` is {number}, which is no {kind}"))
}

#[inline]
fn shape_of(from: &DistCollective) -> Result<Shape> {
    Ok(Shape {
        pattern: numbered(&Pattern::ALL, from.pattern, "pattern", "DistPattern")?,
        element: numbered(&Element::ALL, from.dtype, "dtype", "DistDataType")?,
        op: numbered(&Op::ALL, from.op, "op", "DistReduceOp")?,
        root: from.root,
        count: from.count,
    })
}

/// # Safety
/// `wait` is null or valid, and its function may be called.
#[inline]
unsafe fn with_terms(
    wait: *const DistCommWait,
    body: impl Fn(Terms<'_>) -> Result<()>,
) -> Result<()> {
    if wait.is_null() {
        return body(Terms::default());
    }
    // SAFETY: by the contract.
    unsafe {
        with_sized(wait, "wait", |from| {
            let should_stop = || from.should_stop.is_some_and(|function| function(from.user));
            body(Terms { timeout: millis(from.timeout_ms), should_stop: Some(&should_stop) })
        })
    }
}

/// Gives the communicator of the task's group, in which the member has `call->rank`. It is valid
/// until the task's function returns. An ordinary task gets one with a single rank.
///
/// Errors: `DIST_UNSUPPORTED` in an executor; `DIST_OUT_OF_MEMORY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_call_comm(call: *const Call, out: *mut *mut Comm) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        *out = ptr::from_ref(borrow(call, "call")?.comm()?).cast_mut();
        Ok(())
    })
}

/// Makes a communicator of threads or unrelated processes of this user, on this host. It returns
/// when `num_ranks` have called it with the same `name`, which is then free for the next. A
/// `timeout_ms` of 0 is the default of `DistCommWait`. The caller owns `*out`, which is NULL after a
/// failure, and ends it with `dist_comm_destroy`.
///
/// Errors: `DIST_TIMEOUT`, naming the missing ranks; `DIST_INVALID_ARGUMENT`, also if a rank comes
/// twice or the ranks disagree on their number; `DIST_SYSTEM_ERROR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_comm_join(
    name: *const c_char,
    rank: u32,
    num_ranks: u32,
    timeout_ms: u64,
    out: *mut *mut Comm,
) -> DistStatus {
    log_panics();
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        let comm = Comm::join(text(name, "name")?.to_bytes(), rank, num_ranks, millis(timeout_ms))?;
        *out = Box::into_raw(Box::new(comm));
        Ok(())
    })
}

/// Ends a communicator from `dist_comm_join`, on which no call may be running. It does not wait;
/// ranks that wait for this one get an error. NULL, and a task's communicator, are left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_comm_destroy(comm: *mut Comm) {
    // SAFETY: the caller passes null or a live communicator, and gives up one that it owns.
    guard(|| unsafe {
        if comm.as_ref().is_some_and(Comm::is_joined) {
            drop(Box::from_raw(comm));
        }
        Ok(())
    });
}

/// Takes this rank's part in a collective, and returns when its buffers are its own again. All ranks
/// call their collectives in the same order. `wait` may be NULL for the defaults.
///
/// Errors: `DIST_INVALID_ARGUMENT` for a bad call, which the others do not see; or on every rank,
/// with both values, if they disagree. The communicator stays usable after these. It does not after
/// `DIST_TIMEOUT`, which names the missing ranks, `DIST_WORKER_DIED`, for a rank that has died or
/// left, or `DIST_CANCELLED`; `recv` is then undefined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_comm_run(
    comm: *mut Comm,
    collective: *const DistCollective,
    wait: *const DistCommWait,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its buffers.
    guard(|| unsafe {
        let comm = borrow(comm, "comm")?;
        with_sized(collective, "collective", |from| {
            let parts = |parts: *const Part, name| {
                let size = if parts.is_null() { 0 } else { comm.size() as usize };
                array(parts, size, size, name)
            };
            let collective = Collective {
                shape: shape_of(from)?,
                send: from.send.cast(),
                recv: from.recv.cast(),
                send_parts: parts(from.send_parts, "send_parts")?,
                recv_parts: parts(from.recv_parts, "recv_parts")?,
            };
            with_terms(wait, |terms| comm.run(&collective, terms))
        })
    })
}

/// Makes all of `transfers` at once, so that ranks that send to each other do not deadlock. Messages
/// between two ranks match in order, and a send ends when it has been received. Other threads may
/// use the communicator meanwhile.
///
/// Errors: as for `dist_comm_run`. A disagreement is told to the two ranks that have it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_comm_exchange(
    comm: *mut Comm,
    transfers: *const DistTransfer,
    num_transfers: usize,
    wait: *const DistCommWait,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its buffers.
    guard(|| unsafe {
        let convert = |&DistTransfer { buffer, count, dtype, peer, is_send }: &DistTransfer| {
            let element = numbered(&Element::ALL, dtype, "dtype", "DistDataType")?;
            Ok(Transfer { is_send, peer, buffer: buffer.cast(), count, element })
        };
        let transfers = array(transfers, num_transfers, MAX_TRANSFERS, "transfers")?;
        let transfers = transfers.iter().map(convert).collect::<Result<Vec<_>>>()?;
        with_terms(wait, |terms| borrow(comm, "comm")?.exchange(&transfers, terms))
    })
}

/// Adds a collective over the buffers of `ranks` to the graph, where it is ordered by their bytes
/// like any task. It runs on threads, and gives the bits that `dist_comm_run` would. The buffers and
/// parts of `collective` must be NULL. A `recv` may overlap only its own `send`, and only in place:
/// with the part that the rank gives itself at one address in both.
///
/// Of `options`, which may be NULL, these apply: `args`, `after`, `priority`, `timeout_ms`,
/// `on_complete` and `DIST_TASK_NOTIFY`.
///
/// Errors: as for `dist_worker_submit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_submit_collective(
    worker: *mut Worker,
    collective: *const DistCollective,
    ranks: *const Buffers,
    num_ranks: usize,
    options: *const DistTask,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and keeps the buffers valid.
    unsafe {
        guard_id(out, || {
            let shape = with_sized(collective, "collective", |from| {
                let has_buffers = !(from.send.is_null() && from.recv.is_null());
                let has_parts = !(from.send_parts.is_null() && from.recv_parts.is_null());
                ensure!(!has_buffers, "a node takes its buffers from `ranks`, not `collective`");
                ensure!(!has_parts, "a node cannot have uneven parts");
                shape_of(from)
            })?;
            let ranks = array(ranks, num_ranks, MAX_NODE_RANKS, "ranks")?;
            let worker = borrow(worker, "worker")?;
            match options.is_null() {
                true => Ok(worker.submit_collective(&shape, ranks, Task::default())?.0),
                false => with_task(options, |task| worker.submit_collective(&shape, ranks, task)),
            }
        })
    }
}
