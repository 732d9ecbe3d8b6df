//! The calls that queue a task.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sys::DistCommFailure::{self, *};
use sys::DistPattern::{self, *};
use sys::limits::MAX_TRANSFERS;
use sys::{DistCollective, DistTransfer, DistTransferFlags, Part};

use crate::communicator::{self, Communicator};
use crate::group;
use crate::result::{Result, ensure, guard, read};
use crate::task::{self, Batch, Collective, Element, Work};

type Stream = *mut c_void;
type Buffer = *mut c_void;

/// The body of the entry point `call`. `check` gives the work to add to `stream`, if there is any now.
/// After a bad call, a task that tells the other ranks takes its place. `what` says
/// whether they are waiting in a collective or for a message.
#[inline]
fn enqueue_checked(
    (call, what): (&CStr, DistCommFailure),
    comm: usize,
    stream: Stream,
    check: impl FnOnce(&Arc<Communicator>) -> Result<Option<Work>>,
) -> i32 {
    guard(call, || {
        let comm = communicator::get(comm)?;
        ensure!(!comm.is_suspended.load(Relaxed), SUSPENDING, "the communicator is suspended");
        match check(&comm) {
            Ok(work) => work.map_or(Ok(()), |work| task::submit(call, comm, stream, work)),
            Err(why) => {
                let _ = task::submit(call, comm, stream, Work::Refusal(what, why.c_reason()));
                Err(why)
            }
        }
    })
}

fn enqueue(
    call: &CStr,
    comm: usize,
    stream: Stream,
    plan: &dyn Fn(&Communicator) -> Result<Collective>,
) -> i32 {
    enqueue_checked((call, DIST_FAIL_COLLECTIVE), comm, stream, |comm| {
        let work = Work::Collective(plan(comm)?);
        work.check_buffers().map(|()| Some(work))
    })
}

fn enqueue_batch(
    call: &CStr,
    comm: usize,
    stream: Stream,
    plan: &dyn Fn(&Communicator) -> Result<Batch>,
) -> i32 {
    enqueue_checked((call, DIST_FAIL_EXCHANGE), comm, stream, |comm| {
        let work = Work::Batch(plan(comm)?);
        work.check_buffers()?;
        match work {
            Work::Batch(batch) if batch.len() == 0 => Ok(None),
            Work::Batch(batch) if group::is_open() => {
                group::add_batch(comm, stream, batch).map(|()| None)
            }
            work => Ok(Some(work)),
        }
    })
}

/// A collective in HCCL's numbers.
struct Call {
    pattern: DistPattern,
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    op: Option<u32>,
    root: u32,
    /// Of `send` and of `recv`; empty if they are even.
    parts: [Vec<Part>; 2],
}

impl Call {
    fn new(pattern: DistPattern, send: Buffer, recv: Buffer, count: u64, data_type: u32) -> Self {
        Self { pattern, send, recv, count, data_type, op: None, root: 0, parts: Default::default() }
    }

    /// How many parts this rank has in `send` and in `recv`.
    fn shares(&self, comm: &Communicator) -> [u32; 2] {
        let (size, at_root) = (comm.size(), u32::from(comm.rank() == self.root));
        match self.pattern {
            DIST_ALL_REDUCE => [1, 1],
            DIST_REDUCE => [1, at_root],
            DIST_REDUCE_SCATTER => [size, 1],
            DIST_BROADCAST => [at_root, 1],
            DIST_ALL_GATHER => [1, size],
            DIST_SCATTER => [at_root * size, 1],
            DIST_ALL_TO_ALL => [size, size],
            DIST_BARRIER => [0, 0],
        }
    }

    fn plan(self, comm: &Communicator) -> Result<Collective> {
        let (element, shares) = (Element::of(self.data_type)?, self.shares(comm));
        let Self { pattern, send, recv, count, data_type, op, root, parts } = self;
        ensure!(op.is_none() || data_type < 14, NOT_SUPPORT, "floats of 8 bits cannot be reduced");
        let op = op.unwrap_or(0);
        ensure!(op < 4, PARA, "{op} is no HcclReduceOp");
        ensure!(root < comm.size(), PARA, "`root` is {root}, but there are {} ranks", comm.size());
        let extent = |side: usize| {
            let end =
                |it: &Part| if it.count == 0 { 0 } else { it.offset.saturating_add(it.count) };
            parts[side].iter().map(end).max().unwrap_or(count.saturating_mul(shares[side].into()))
        };
        let uses = [
            (send.cast_const(), element, extent(0), "sendBuf"),
            (recv.cast_const(), element, extent(1), "recvBuf"),
        ];
        let [send_parts, recv_parts] =
            parts.each_ref().map(|it| it.first().map_or(ptr::null(), |_| it.as_ptr()));
        let (pattern, dtype, op) = (pattern as i32, element.dtype, op as i32);
        let call = DistCollective {
            pattern,
            dtype,
            op,
            root,
            count,
            send,
            recv,
            send_parts,
            recv_parts,
            ..Default::default()
        };
        Ok(Collective { call, _parts: parts, uses })
    }
}

/// # Safety
/// Both are null or have an entry for each rank.
unsafe fn parts(comm: &Communicator, counts: *const u64, offsets: *const u64) -> Result<Vec<Part>> {
    let size = comm.size() as usize;
    // SAFETY: by the contract.
    let (counts, offsets) =
        unsafe { (read(counts, size, "counts")?, read(offsets, size, "displs")?) };
    Ok(counts.into_iter().zip(offsets).map(|(count, offset)| Part { offset, count }).collect())
}

fn all_to_all(send: (Buffer, u32), recv: (Buffer, u32), count: u64) -> Result<Call> {
    ensure!(send.1 == recv.1, PARA, "`sendType` is {}, but `recvType` is {}", send.1, recv.1);
    Ok(Call::new(DIST_ALL_TO_ALL, send.0, recv.0, count, send.1))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllReduce(
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    op: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAllReduce", comm, stream, &|comm| {
        Call { op: Some(op), ..Call::new(DIST_ALL_REDUCE, send, recv, count, data_type) }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduce(
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    op: u32,
    root: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclReduce", comm, stream, &|comm| {
        Call { op: Some(op), root, ..Call::new(DIST_REDUCE, send, recv, count, data_type) }
            .plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduceScatter(
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    op: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclReduceScatter", comm, stream, &|comm| {
        Call { op: Some(op), ..Call::new(DIST_REDUCE_SCATTER, send, recv, count, data_type) }
            .plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclBroadcast(
    buffer: Buffer,
    count: u64,
    data_type: u32,
    root: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclBroadcast", comm, stream, &|comm| {
        Call { root, ..Call::new(DIST_BROADCAST, buffer, buffer, count, data_type) }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllGather(
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAllGather", comm, stream, &|comm| {
        Call::new(DIST_ALL_GATHER, send, recv, count, data_type).plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclScatter(
    send: Buffer,
    recv: Buffer,
    count: u64,
    data_type: u32,
    root: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclScatter", comm, stream, &|comm| {
        Call { root, ..Call::new(DIST_SCATTER, send, recv, count, data_type) }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAll(
    send: Buffer,
    send_count: u64,
    send_type: u32,
    recv: Buffer,
    recv_count: u64,
    recv_type: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAlltoAll", comm, stream, &|comm| {
        ensure!(
            send_count == recv_count,
            PARA,
            "`sendCount` is {send_count}, but `recvCount` is {recv_count}"
        );
        all_to_all((send, send_type), (recv, recv_type), send_count)?.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclBarrier(comm: usize, stream: Stream) -> i32 {
    let none = ptr::null_mut();
    enqueue(c"HcclBarrier", comm, stream, &|comm| {
        Call::new(DIST_BARRIER, none, none, 0, 0).plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAllV(
    send: Buffer,
    send_counts: *const u64,
    send_offsets: *const u64,
    send_type: u32,
    recv: Buffer,
    recv_counts: *const u64,
    recv_offsets: *const u64,
    recv_type: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAlltoAllV", comm, stream, &|comm| {
        // SAFETY: the caller's arrays have an entry for each rank.
        let parts = unsafe {
            [parts(comm, send_counts, send_offsets)?, parts(comm, recv_counts, recv_offsets)?]
        };
        Call { parts, ..all_to_all((send, send_type), (recv, recv_type), 0)? }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAllVC(
    send: Buffer,
    matrix: *const u64,
    send_type: u32,
    recv: Buffer,
    recv_type: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAlltoAllVC", comm, stream, &|comm| {
        let (rank, size) = (comm.rank() as usize, comm.size() as usize);
        // SAFETY: the caller's matrix has an entry for each pair of ranks.
        let matrix = unsafe { read(matrix, size * size, "sendCountMatrix") }?;
        // This rank's row and its column, each packed end to end.
        let parts = [(rank * size, 1), (rank, size)].map(|(first, step)| {
            let mut end = 0u64;
            let place = |&count: &u64| {
                let offset = end;
                end = end.saturating_add(count);
                Part { offset, count }
            };
            matrix[first..].iter().step_by(step).take(size).map(place).collect()
        });
        Call { parts, ..all_to_all((send, send_type), (recv, recv_type), 0)? }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllGatherV(
    send: Buffer,
    count: u64,
    recv: Buffer,
    counts: *const u64,
    offsets: *const u64,
    data_type: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclAllGatherV", comm, stream, &|comm| {
        // SAFETY: the caller's arrays have an entry for each rank.
        let parts = [Vec::new(), unsafe { parts(comm, counts, offsets) }?];
        Call { parts, ..Call::new(DIST_ALL_GATHER, send, recv, count, data_type) }.plan(comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduceScatterV(
    send: Buffer,
    counts: *const u64,
    offsets: *const u64,
    recv: Buffer,
    count: u64,
    data_type: u32,
    op: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue(c"HcclReduceScatterV", comm, stream, &|comm| {
        // SAFETY: the caller's arrays have an entry for each rank.
        let parts = [unsafe { parts(comm, counts, offsets) }?, Vec::new()];
        let even = Call::new(DIST_REDUCE_SCATTER, send, recv, count, data_type);
        Call { op: Some(op), parts, ..even }.plan(comm)
    })
}

/// `HcclSendRecvItem`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Item {
    kind: u32,
    buffer: Buffer,
    count: u64,
    data_type: u32,
    peer: u32,
}

const SEND: u32 = 0;
const RECEIVE: u32 = 1;

/// As in HCCL, a message of no elements is skipped, and the peer need not match it.
fn exchange(comm: &Communicator, items: &[Item]) -> Result<Batch> {
    let convert = |&Item { kind, buffer, count, data_type, peer }: &Item| {
        let element = Element::of(data_type)?;
        ensure!(kind <= RECEIVE, PARA, "{kind} is no HcclSendRecvType");
        ensure!(
            peer < comm.size(),
            PARA,
            "the peer is {peer}, but there are {} ranks",
            comm.size()
        );
        let flags = if kind == SEND { DistTransferFlags::DIST_TRANSFER_SEND as u32 } else { 0 };
        let transfer =
            DistTransfer { buffer, count, dtype: element.dtype, peer, flags, reserved: 0 };
        Ok((transfer, (buffer.cast_const(), element, count, "buf")))
    };
    let (transfers, uses) =
        items.iter().filter(|it| it.count != 0).map(convert).collect::<Result<_>>()?;
    Ok(Batch { transfers, uses })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclSend(
    buffer: Buffer,
    count: u64,
    data_type: u32,
    peer: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    let item = Item { kind: SEND, buffer, count, data_type, peer };
    enqueue_batch(c"HcclSend", comm, stream, &|comm| exchange(comm, &[item]))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclRecv(
    buffer: Buffer,
    count: u64,
    data_type: u32,
    peer: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    let item = Item { kind: RECEIVE, buffer, count, data_type, peer };
    enqueue_batch(c"HcclRecv", comm, stream, &|comm| exchange(comm, &[item]))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclBatchSendRecv(
    items: *const Item,
    count: u32,
    comm: usize,
    stream: Stream,
) -> i32 {
    enqueue_batch(c"HcclBatchSendRecv", comm, stream, &|comm| {
        let count = count as usize;
        ensure!(count <= MAX_TRANSFERS, PARA, "`itemNum` is {count}; the limit is {MAX_TRANSFERS}");
        // SAFETY: the caller passes null or so many items.
        exchange(comm, &unsafe { read(items, count, "sendRecvInfo") }?)
    })
}
