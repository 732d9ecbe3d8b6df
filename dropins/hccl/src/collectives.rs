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
use crate::result::{In, Result, c_name, ensure, guard};
use crate::task::{self, Batch, Collective, Element, Work};

type Stream = *mut c_void;
type Buffer = *mut c_void;
/// An array with a count or an offset for each rank.
type PerRank = In<u64>;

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
    describe: &dyn Fn(&Communicator) -> Result<Call>,
) -> i32 {
    enqueue_checked((call, DIST_FAIL_COLLECTIVE), comm, stream, |comm| {
        let work = Work::Collective(describe(comm)?.plan(comm)?);
        work.check_buffers().map(|()| Some(work))
    })
}

fn enqueue_batch(
    call: &CStr,
    comm: usize,
    stream: Stream,
    describe: &dyn Fn(&Communicator) -> Result<Vec<Item>>,
) -> i32 {
    enqueue_checked((call, DIST_FAIL_EXCHANGE), comm, stream, |comm| {
        let work = Work::Batch(exchange(comm, &describe(comm)?)?);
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

fn parts(comm: &Communicator, counts: &PerRank, offsets: &PerRank) -> Result<Vec<Part>> {
    let size = comm.size() as usize;
    let (counts, offsets) = (counts.read_all(size, "counts")?, offsets.read_all(size, "displs")?);
    Ok(counts.into_iter().zip(offsets).map(|(count, offset)| Part { offset, count }).collect())
}

/// Parts that lie end to end.
fn packed<'a>(counts: impl Iterator<Item = &'a u64>) -> Vec<Part> {
    let place = |end: &mut u64, &count| {
        Some(Part { offset: std::mem::replace(end, end.saturating_add(count)), count })
    };
    counts.scan(0, place).collect()
}

fn all_to_all(send: (Buffer, u32), recv: (Buffer, u32), count: u64) -> Result<Call> {
    ensure!(send.1 == recv.1, PARA, "`sendType` is {}, but `recvType` is {}", send.1, recv.1);
    Ok(Call::new(DIST_ALL_TO_ALL, send.0, recv.0, count, send.1))
}

/// Defines entry points that take the listed parameters, and then a communicator and a stream. Each
/// body describes the work for `$enqueue`, and knows the communicator as `$comm`.
macro_rules! queued_calls {
    ($enqueue:ident($comm:ident) $(fn $name:ident($($arg:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables, reason = "not every body needs the communicator")]
        pub extern "C" fn $name($($arg: $type,)* comm: usize, stream: Stream) -> i32 {
            $enqueue(c_name!($name), comm, stream, &|$comm| Ok($body))
        }
    )+};
}

queued_calls! {
    enqueue(comm)

    fn HcclAllReduce(send: Buffer, recv: Buffer, count: u64, data_type: u32, op: u32) {
        Call { op: Some(op), ..Call::new(DIST_ALL_REDUCE, send, recv, count, data_type) }
    }

    fn HcclReduce(send: Buffer, recv: Buffer, count: u64, data_type: u32, op: u32, root: u32) {
        Call { op: Some(op), root, ..Call::new(DIST_REDUCE, send, recv, count, data_type) }
    }

    fn HcclReduceScatter(send: Buffer, recv: Buffer, count: u64, data_type: u32, op: u32) {
        Call { op: Some(op), ..Call::new(DIST_REDUCE_SCATTER, send, recv, count, data_type) }
    }

    fn HcclBroadcast(buffer: Buffer, count: u64, data_type: u32, root: u32) {
        Call { root, ..Call::new(DIST_BROADCAST, buffer, buffer, count, data_type) }
    }

    fn HcclAllGather(send: Buffer, recv: Buffer, count: u64, data_type: u32) {
        Call::new(DIST_ALL_GATHER, send, recv, count, data_type)
    }

    fn HcclScatter(send: Buffer, recv: Buffer, count: u64, data_type: u32, root: u32) {
        Call { root, ..Call::new(DIST_SCATTER, send, recv, count, data_type) }
    }

    fn HcclBarrier() {
        Call::new(DIST_BARRIER, ptr::null_mut(), ptr::null_mut(), 0, 0)
    }

    fn HcclAlltoAll(
        send: Buffer, count: u64, send_type: u32,
        recv: Buffer, recv_count: u64, recv_type: u32
    ) {
        let is_even = count == recv_count;
        ensure!(is_even, PARA, "`sendCount` is {count}, but `recvCount` is {recv_count}");
        all_to_all((send, send_type), (recv, recv_type), count)?
    }

    fn HcclAlltoAllV(
        send: Buffer, send_counts: PerRank, send_offsets: PerRank, send_type: u32,
        recv: Buffer, recv_counts: PerRank, recv_offsets: PerRank, recv_type: u32
    ) {
        let parts =
            [parts(comm, &send_counts, &send_offsets)?, parts(comm, &recv_counts, &recv_offsets)?];
        Call { parts, ..all_to_all((send, send_type), (recv, recv_type), 0)? }
    }

    fn HcclAlltoAllVC(send: Buffer, matrix: In<u64>, send_type: u32, recv: Buffer, recv_type: u32) {
        let (rank, size) = (comm.rank() as usize, comm.size() as usize);
        let matrix = matrix.read_all(size * size, "sendCountMatrix")?;
        let row = packed(matrix[rank * size..].iter().take(size));
        let column = packed(matrix[rank..].iter().step_by(size));
        Call { parts: [row, column], ..all_to_all((send, send_type), (recv, recv_type), 0)? }
    }

    fn HcclAllGatherV(
        send: Buffer, count: u64,
        recv: Buffer, counts: PerRank, offsets: PerRank, data_type: u32
    ) {
        let parts = [Vec::new(), parts(comm, &counts, &offsets)?];
        Call { parts, ..Call::new(DIST_ALL_GATHER, send, recv, count, data_type) }
    }

    fn HcclReduceScatterV(
        send: Buffer, counts: PerRank, offsets: PerRank,
        recv: Buffer, count: u64, data_type: u32, op: u32
    ) {
        let parts = [parts(comm, &counts, &offsets)?, Vec::new()];
        Call { op: Some(op), parts, ..Call::new(DIST_REDUCE_SCATTER, send, recv, count, data_type) }
    }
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
        let size = comm.size();
        ensure!(peer < size, PARA, "the peer is {peer}, but there are {size} ranks");
        let flags = if kind == SEND { DistTransferFlags::DIST_TRANSFER_SEND as u32 } else { 0 };
        let transfer =
            DistTransfer { buffer, count, dtype: element.dtype, peer, flags, reserved: 0 };
        Ok((transfer, (buffer.cast_const(), element, count, "buf")))
    };
    let (transfers, uses) =
        items.iter().filter(|it| it.count != 0).map(convert).collect::<Result<_>>()?;
    Ok(Batch { transfers, uses })
}

queued_calls! {
    enqueue_batch(comm)

    fn HcclSend(buffer: Buffer, count: u64, data_type: u32, peer: u32) {
        vec![Item { kind: SEND, buffer, count, data_type, peer }]
    }

    fn HcclRecv(buffer: Buffer, count: u64, data_type: u32, peer: u32) {
        vec![Item { kind: RECEIVE, buffer, count, data_type, peer }]
    }

    fn HcclBatchSendRecv(items: In<Item>, count: u32) {
        let count = count as usize;
        ensure!(count <= MAX_TRANSFERS, PARA, "`itemNum` is {count}; the limit is {MAX_TRANSFERS}");
        items.read_all(count, "sendRecvInfo")?
    }
}
