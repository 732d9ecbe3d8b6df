//! A collective on the buffers of all ranks at once, with no copy between: as a node of the graph,
//! or shared out among ranks that can reach each other's memory.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use smallvec::SmallVec;

use super::kernels::{copy, reduce};
use super::rounds::LocalCall;
use super::shape::{address_range, overlap};
use super::{Buffers, Pattern, Shape, SharedMemory};
use crate::Result;
use crate::error::ensure;

/// In place of a buffer that the others cannot reach.
const PRIVATE: usize = usize::MAX;

/// Part `index` of `parts` of `bytes`, cut at multiples of two cache lines.
pub(super) fn share(bytes: usize, index: usize, parts: usize) -> Range<usize> {
    let width = bytes.div_ceil(parts).next_multiple_of(128);
    (index * width).min(bytes)..((index + 1) * width).min(bytes)
}

/// Gives the ranks `receivers` these `bytes` of each of their parts.
///
/// # Safety
/// The buffers are valid, and pass [`check_all`].
unsafe fn deliver(shape: &Shape, all: &[Buffers], receivers: Range<usize>, bytes: Range<usize>) {
    let source = |from: usize, to: usize| {
        all[from].send.cast::<u8>().wrapping_add(shape.send_offset(to) + bytes.start)
    };
    let target = |from: usize, to: usize| {
        all[to].recv.cast::<u8>().wrapping_add(shape.recv_offset(from) + bytes.start)
    };
    let sources = |to| (0..all.len()).map(|from| source(from, to)).collect::<SmallVec<[_; 16]>>();
    let (receivers, how) = (receivers.filter(|&to| shape.gets(to)), (shape.element, shape.op));
    // SAFETY: by the contract.
    unsafe {
        match shape.pattern {
            Pattern::AllReduce | Pattern::Reduce => {
                let targets: SmallVec<[_; 16]> = receivers.map(|to| target(0, to)).collect();
                reduce(how, &sources(0), &targets, bytes.len());
            }
            Pattern::ReduceScatter => {
                receivers.for_each(|to| reduce(how, &sources(to), &[target(0, to)], bytes.len()));
            }
            _ => {
                for to in receivers {
                    for from in (0..all.len()).filter(|&from| shape.gives(from)) {
                        copy(source(from, to), target(from, to), bytes.len());
                    }
                }
            }
        }
    }
}

/// Does part `index` of `parts` of the work. The parts may run at once.
///
/// # Safety
/// As for [`deliver`].
pub(crate) unsafe fn run_share(shape: &Shape, all: &[Buffers], index: usize, parts: usize) {
    // SAFETY: by the contract.
    unsafe { deliver(shape, all, 0..all.len(), share(shape.bytes(), index, parts)) }
}

/// Refuses a receive buffer that overlaps any other buffer, unless its rank works in place.
pub(crate) fn check_all(shape: &Shape, all: &[Buffers]) -> Result<()> {
    shape.check(all.len())?;
    let spans = all.iter().enumerate().map(|(rank, buffers)| {
        let [send, recv] = shape.lengths(rank, all.len());
        let spans = || {
            Ok([
                address_range(buffers.send.addr(), send, "send")?,
                address_range(buffers.recv.addr(), recv, "recv")?,
            ])
        };
        spans().map_err(|why: crate::Error| why.within(format_args!("rank {rank}")))
    });
    let spans = spans.collect::<Result<Vec<_>>>()?;
    for (rank, [_, recv]) in spans.iter().enumerate() {
        for (other, [its_send, its_recv]) in spans.iter().enumerate() {
            let is_in_place = other == rank && shape.is_in_place(rank, its_send.start, recv.start);
            ensure!(
                is_in_place || !overlap(recv.clone(), its_send.clone()),
                "`recv` of rank {rank} overlaps `send` of rank {other}, and not in place"
            );
            ensure!(
                other == rank || !overlap(recv.clone(), its_recv.clone()),
                "`recv` of rank {rank} overlaps that of rank {other}"
            );
        }
    }
    Ok(())
}

impl SharedMemory {
    fn covers(&self, start: usize, bytes: usize) -> bool {
        let holds = |it: &Range<usize>| it.contains(&start) && bytes <= it.end - start;
        match self {
            Self::All => true,
            Self::Nothing => false,
            Self::Only(ranges) => bytes == 0 || ranges.iter().any(holds),
        }
    }
}

impl LocalCall<'_> {
    /// Takes a step to compare buffers. If all can be reached, it does the collective on them.
    ///
    /// # Safety
    /// As for [`LocalCall::run`].
    pub(super) unsafe fn try_direct(&mut self) -> Result<bool> {
        let (comm, shape) = (self.comm, self.call.shape);
        if matches!(comm.shared, SharedMemory::Nothing) {
            return Ok(false);
        }
        let own = comm.own();
        let addresses = [self.call.send.expose_provenance(), self.call.recv.expose_provenance()];
        let lengths = shape.lengths(comm.rank, comm.size);
        for ((shown, start), bytes) in own.buffers.iter().zip(addresses).zip(lengths) {
            let start = if bytes == 0 { 0 } else { start };
            let start = if comm.shared.covers(start, bytes) { start } else { PRIVATE };
            // Store only on a change, so that the cache line stays in the other ranks' caches.
            if shown.load(Relaxed) != start {
                shown.store(start, Relaxed);
            }
        }
        // SAFETY: by the contract.
        let outcome = unsafe { self.share_out() };
        if outcome.is_err() {
            // The caller may change or free its buffers.
            comm.wait_for_peer_access();
        }
        outcome
    }

    /// # Safety
    /// As for [`LocalCall::run`], and this rank's slot shows its buffers.
    unsafe fn share_out(&mut self) -> Result<bool> {
        let (comm, shape) = (self.comm, self.call.shape);
        self.step()?;
        let shown =
            self.by_rank(|rank| comm.slot(rank).buffers.each_ref().map(|it| it.load(Acquire)));
        if shown.iter().flatten().any(|&address| address == PRIVATE) {
            return Ok(false);
        }
        let all = self.by_rank(|rank| Buffers {
            send: pointer::<std::ffi::c_void>(shown[rank][0]),
            recv: pointer(shown[rank][1]),
        });
        // The check in `access_peers` also shows that no rank slot had passed to another group when
        // its buffers were read. SAFETY: each rank keeps its buffers until the next step, or until
        // no peer is in `Comm::access_peers`.
        comm.access_peers(&self.what, || unsafe {
            match shape.pattern {
                Pattern::AllReduce | Pattern::Reduce => {
                    run_share(&shape, &all, comm.rank, comm.size)
                }
                _ => deliver(&shape, &all, comm.rank..comm.rank + 1, 0..shape.bytes()),
            }
        })?;
        self.step().map(|()| true)
    }
}
