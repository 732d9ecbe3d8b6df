//! Communicators and their collectives.

use std::ffi::c_char;
use std::ptr;

use abi::{
    DistCollective, DistCommConfig, DistCommFailure, DistCommFlags, DistCommWait, DistStatus,
    DistTask, DistTaskId, DistTransfer, DistTransferFlags,
};

use super::boundary::{
    array, borrow, check_flags, create, destroy, guard, guard_id, millis, numbered, optional_text,
    output, text, with_optional, with_sized,
};
use super::library::log_panics;
use super::tasks::with_options;
use crate::engine::Worker;
use crate::error::ensure;
use crate::limits::{MAX_NODE_RANKS, MAX_RANKS, MAX_TRANSFERS};
use crate::{
    Buffers, Call, Collective, Comm, Element, Error, Op, Part, Pattern, Result, Shape, Transfer,
    WaitLimits,
};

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
/// `wait` is null or valid.
#[inline]
unsafe fn read_wait(wait: *const DistCommWait) -> Result<DistCommWait> {
    // SAFETY: by the contract.
    unsafe { with_optional(wait, "wait", |from| Ok(DistCommWait { ..*from })) }
}

/// # Safety
/// The function of `wait` may be called with its `user`.
#[inline]
unsafe fn with_limits<T>(wait: &DistCommWait, body: impl FnOnce(WaitLimits<'_>) -> T) -> T {
    // SAFETY: by the contract.
    let should_stop = || wait.should_stop.is_some_and(|ask| unsafe { ask(wait.user) });
    body(WaitLimits { timeout: millis(wait.timeout_ms), should_stop: Some(&should_stop) })
}

/// Gives the communicator of the task's group, in which the member has `call->rank`. It is valid
/// until the task's function returns. An ordinary task gets one with a single rank.
///
/// Errors: `DIST_UNSUPPORTED` in an executor; `DIST_OUT_OF_MEMORY`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_comm(call: *const Call, out: *mut *mut Comm) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        *out = ptr::from_ref(borrow(call, "call")?.comm()?).cast_mut();
        Ok(())
    })
}

/// Makes a communicator of threads or unrelated processes of this user, on this host. It returns
/// when `num_ranks` have called it with the same `name`, which is then free for the next. The caller
/// owns `*out`, which is NULL after a failure, and ends it with `dist_comm_destroy`.
///
/// With `DIST_COMM_MPI`, every process of `mpi_comm` calls it, as one of the ranks. A reduction then
/// combines the ranks of each host, and then the hosts in the order of their first ranks.
///
/// With `parent`, some ranks of that communicator make one of their own. Ranks that have several such
/// communicators in common make them in the same order, one at a time.
///
/// Errors: `DIST_TIMEOUT`, naming the missing ranks; `DIST_INVALID_ARGUMENT`, also if a rank comes
/// twice or the ranks disagree on their number; `DIST_SYSTEM_ERROR`; `DIST_UNSUPPORTED`, with what
/// to install, if MPI is asked for and there is none.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_comm_join(
    config: *const DistCommConfig,
    out: *mut *mut Comm,
) -> DistStatus {
    log_panics();
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        create(out, || {
            with_sized(config, "config", |from| {
                let DistCommConfig { rank, num_ranks, flags, mpi_comm, .. } = *from;
                check_flags(flags, DistCommFlags::DIST_COMM_MPI as u32)?;
                let (name, timeout) =
                    (text(from.name, "name")?.to_bytes(), millis(from.timeout_ms));
                let host = optional_text(from.host_name);
                if let Some(parent) = from.parent.cast::<Comm>().as_ref() {
                    let is_plain = flags == 0 && mpi_comm == 0 && host.is_none();
                    ensure!(
                        is_plain,
                        "with `parent`, `flags`, `mpi_comm` and `host_name` must be zero"
                    );
                    let (count, most) = (num_ranks as usize, MAX_RANKS as usize);
                    let ranks = array(from.parent_ranks, count, most, "parent_ranks")?;
                    return parent.join_subset(name, rank, ranks, timeout);
                }
                ensure!(from.parent_ranks.is_null(), "`parent_ranks` is set without `parent`");
                if flags & DistCommFlags::DIST_COMM_MPI as u32 != 0 {
                    let host = host.unwrap_or_default().to_bytes();
                    return Comm::join_mpi(name, host, rank, num_ranks, mpi_comm, timeout);
                }
                ensure!(mpi_comm == 0, "`mpi_comm` is set without DIST_COMM_MPI");
                ensure!(host.is_none(), "`host_name` is set without DIST_COMM_MPI");
                Comm::join(name, rank, num_ranks, timeout)
            })
        })
    }
}

/// Ends a communicator that was joined, on which no call may be running. It does not wait; ranks
/// that wait for this one get an error. NULL, and a task's communicator, are left alone.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_comm_destroy(comm: *mut Comm) {
    // SAFETY: the caller passes null or a live communicator, and gives up one that it owns.
    unsafe {
        destroy(if comm.as_ref().is_some_and(Comm::is_joined) { comm } else { ptr::null_mut() })
    }
}

/// Takes this rank's part in a collective, and returns when its buffers are its own again. All ranks
/// call their collectives in the same order. `wait` may be NULL for the defaults.
///
/// Errors: `DIST_INVALID_ARGUMENT` on every rank if they disagree, with both values, or if one has made
/// a bad call, with its cause. A bad call counts as that rank's call, and waits for the others only if
/// there are several hosts. The communicator stays usable after these. It does not after
/// `DIST_TIMEOUT`, which names the missing ranks, `DIST_WORKER_DIED`, for a rank that has died or
/// left, or `DIST_CANCELLED`; `recv` is then undefined.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_comm_run(
    comm: *mut Comm,
    collective: *const DistCollective,
    wait: *const DistCommWait,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its buffers.
    guard(|| unsafe {
        let comm = borrow(comm, "comm")?;
        let wait = read_wait(wait)
            .inspect_err(|why| comm.refuse_collective(why.message(), WaitLimits::default()))?;
        let collective = with_sized(collective, "collective", |from| {
            ensure!(from.hosts.is_null(), "`hosts` is for a node; a communicator knows its own");
            let parts = |parts: *const Part, name| {
                let size = if parts.is_null() { 0 } else { comm.size() as usize };
                array(parts, size, size, name)
            };
            Ok(Collective {
                shape: shape_of(from)?,
                send: from.send.cast(),
                recv: from.recv.cast(),
                send_parts: parts(from.send_parts, "send_parts")?,
                recv_parts: parts(from.recv_parts, "recv_parts")?,
            })
        });
        with_limits(&wait, |limits| {
            let refuse = |why: &Error| comm.refuse_collective(why.message(), limits);
            comm.run(&collective.inspect_err(refuse)?, limits)
        })
    })
}

/// Makes all of `transfers` at once, so that ranks that send to each other do not deadlock. Messages
/// between two ranks match in order, and a send ends when it has been received. Other threads may
/// use the communicator meanwhile.
///
/// Errors: as for `dist_comm_run`. A disagreement is told to the two ranks that have it. After a bad
/// call the order of this rank's messages is lost, so every message to or from it fails from then on,
/// with `DIST_INVALID_ARGUMENT` and the cause. Collectives go on.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_comm_exchange(
    comm: *mut Comm,
    transfers: *const DistTransfer,
    num_transfers: usize,
    wait: *const DistCommWait,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its buffers.
    guard(|| unsafe {
        let convert =
            |&DistTransfer { buffer, count, dtype, peer, flags, reserved }: &DistTransfer| {
                check_flags(flags, DistTransferFlags::DIST_TRANSFER_SEND as u32)?;
                ensure!(reserved == 0, "`reserved` is not zero");
                let is_send = flags & DistTransferFlags::DIST_TRANSFER_SEND as u32 != 0;
                let element = numbered(&Element::ALL, dtype, "dtype", "DistDataType")?;
                Ok(Transfer { is_send, peer, buffer: buffer.cast(), count, element })
            };
        let comm = borrow(comm, "comm")?;
        let read = || {
            let transfers = array(transfers, num_transfers, MAX_TRANSFERS, "transfers")?;
            Ok((transfers.iter().map(convert).collect::<Result<Vec<_>>>()?, read_wait(wait)?))
        };
        let (transfers, wait) =
            read().inspect_err(|why: &Error| comm.refuse_exchanges(why.message()))?;
        with_limits(&wait, |limits| comm.exchange(&transfers, limits))
    })
}

/// Tells the other ranks that this one cannot do its part, so that they do not wait for it. `what` is a
/// `DistCommFailure`, and they get `reason` in their errors. It is for a rank whose own work has
/// failed, and for wrappers that check arguments themselves. `wait` may be NULL, and matters only where
/// a bad call of `dist_comm_run` would wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_comm_fail(
    comm: *mut Comm,
    what: i32,
    reason: *const c_char,
    wait: *const DistCommWait,
) -> DistStatus {
    use DistCommFailure::*;
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let (comm, reason) = (borrow(comm, "comm")?, text(reason, "reason")?.to_string_lossy());
        let all = [DIST_FAIL_COMM, DIST_FAIL_COLLECTIVE, DIST_FAIL_EXCHANGE];
        match numbered(&all, what, "what", "DistCommFailure")? {
            DIST_FAIL_COMM => comm.abort(&reason),
            DIST_FAIL_COLLECTIVE => {
                with_limits(&read_wait(wait)?, |limits| comm.refuse_collective(&reason, limits))
            }
            DIST_FAIL_EXCHANGE => comm.refuse_exchanges(&reason),
        }
        Ok(())
    })
}

/// Adds a collective over the buffers of `ranks` to the graph, where it is ordered by their bytes
/// like any task. It runs on threads, and gives the bits that `dist_comm_run` would. The buffers and
/// parts of `collective` must be NULL. A `recv` may overlap only its own `send`, and only in place:
/// with the part that the rank gives itself at one address in both.
///
/// Without `collective->hosts` it is one task, on any host. With it, each host reduces its own ranks
/// and writes their buffers, and only the hosts' results travel. A reduce and a reduce-scatter take
/// room in the arena for these.
///
/// Of `options`, which may be NULL, these apply: `args`, `after`, `priority`, `timeout_ms`,
/// `on_complete` and `DIST_TASK_NOTIFY`. `worker_type` and `callable_id` are ignored, and any other
/// option is refused.
///
/// Errors: as for `dist_worker_submit`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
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
            let (shape, hosts) = with_sized(collective, "collective", |from| {
                let has_buffers = !(from.send.is_null() && from.recv.is_null());
                let has_parts = !(from.send_parts.is_null() && from.recv_parts.is_null());
                ensure!(!has_buffers, "a node takes its buffers from `ranks`, not `collective`");
                ensure!(!has_parts, "a node cannot have uneven parts");
                Ok((shape_of(from)?, from.hosts))
            })?;
            let ranks = array(ranks, num_ranks, MAX_NODE_RANKS, "ranks")?;
            let count = if hosts.is_null() { 0 } else { num_ranks };
            let hosts = array(hosts, count, count, "hosts")?;
            let worker = borrow(worker, "worker")?;
            with_options(options, |task| {
                worker.submitter.submit_collective(&shape, ranks, hosts, task)
            })
        })
    }
}
