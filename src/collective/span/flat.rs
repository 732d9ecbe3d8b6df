//! The fast path for a communicator with one rank on each host.
//!
//! In a *round*, each rank sends every other one message. The first round of a collective compares the
//! calls, and for an all-reduce it already carries data, so agreeing costs no further latency:
//!
//! - a small all-reduce sends all its data, and every rank reduces all of it;
//! - a large one is cut into chunks, of which each rank reduces a slice. Round *k* carries the inputs
//!   of chunk *k* and the results of chunk *k* − 1.
//!
//! Either way the inputs are combined in the order of the ranks. They pass through buffers that belong
//! to the communicator, which are small enough to stay in the cache.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;

use smallvec::SmallVec;

use super::{Channel, Span, reserve};
use crate::Result;
use crate::collective::direct::share;
use crate::collective::kernels::{copy, reduce};
use crate::collective::{Collective, Comm, Pattern, WaitLimits};
use crate::mpi::{Message, Operation, Port};

/// A packed shape, with which every message begins.
pub(super) type Header = [u64; 2];

/// Up to this many bytes from all other ranks together, one round beats two of half the size.
const SMALL_BYTES: usize = 32 << 10;
/// The most bytes of one slice, and of all slices of a chunk.
const SLICE_BYTES: usize = 256 << 10;
const CHUNK_BYTES: usize = 8 << 20;
/// The data of a message is aligned to this, and its header lies just before.
const LINE_BYTES: usize = 64;

/// The tests of MPI that a round makes under one lock: a few microseconds' worth.
const QUICK_TESTS: i32 = 128;

pub(super) struct Flat {
    port: Port,
    /// Those of a round, once there has been one: a send to each peer, and then a receive from each, so
    /// that the receives are posted while the sends travel.
    messages: Vec<Message>,
    /// For each rank, a buffer for what it sends and one for what it is sent. It has no length.
    memory: ManuallyDrop<Vec<u8>>,
    slice_bytes: usize,
}

// SAFETY: the pointers mean something only during a call.
unsafe impl Send for Flat {}

impl Drop for Flat {
    fn drop(&mut self) {
        if self.port.close() {
            // SAFETY: MPI has let go of it, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        }
    }
}

/// One rank's call.
pub(super) struct Context<'a> {
    pub(super) comm: &'a Comm,
    pub(super) span: &'a Span,
    pub(super) call: &'a Collective<'a>,
    pub(super) limits: WaitLimits<'a>,
    pub(super) header: Header,
}

impl Context<'_> {
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.span.rank;
        (0..self.span.size()).filter(move |&peer| peer != rank)
    }

    /// The bytes that are reduced in the rounds themselves.
    fn bytes(&self) -> usize {
        if self.call.shape.pattern == Pattern::AllReduce { self.call.shape.bytes() } else { 0 }
    }
}

impl Flat {
    pub(super) fn new(port: Port, ranks: usize) -> Result<Self> {
        let slice_bytes = SLICE_BYTES.min(CHUNK_BYTES / ranks).next_multiple_of(128);
        let mut flat = Self { port, messages: Vec::new(), memory: Default::default(), slice_bytes };
        let bytes = 2 * ranks * flat.stride() + LINE_BYTES;
        reserve(&mut flat.memory, bytes)?;
        Ok(flat)
    }

    fn stride(&self) -> usize {
        LINE_BYTES + 2 * self.slice_bytes
    }

    /// Where the data of the message to or from `peer` begins.
    #[inline]
    fn buffer(&self, peer: usize, is_send: bool) -> *mut u8 {
        let start = self.memory.as_ptr().cast_mut();
        let start = start.map_addr(|address| address.next_multiple_of(LINE_BYTES));
        start.wrapping_add((2 * peer + usize::from(is_send)) * self.stride() + LINE_BYTES)
    }

    #[inline]
    fn header(&self, peer: usize, is_send: bool) -> *mut Header {
        self.buffer(peer, is_send).cast::<Header>().wrapping_sub(1)
    }

    /// The header that `peer` has sent in the last round.
    #[inline]
    pub(super) fn header_of(&self, peer: usize) -> Header {
        // SAFETY: it lies in the memory, and the receive has ended.
        unsafe { self.header(peer, false).read() }
    }

    /// Sends each peer the first `kept` bytes of its buffer, followed by its `part` of `send`, and
    /// waits for the message of each.
    ///
    /// # Safety
    /// The parts lie in `send`, and fit the buffers.
    #[inline]
    unsafe fn round(
        &mut self,
        context: &Context<'_>,
        kept: usize,
        part: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        if self.messages.is_empty() {
            self.make_messages(context);
        }
        // SAFETY: by the contract. The buffers are next touched when the round has ended, and after a
        // failure never.
        let open = unsafe {
            for (index, peer) in context.peers().enumerate() {
                let (part, buffer) = (part(peer), self.buffer(peer, true));
                self.header(peer, true).write(context.header);
                copy(context.call.send.wrapping_add(part.start), buffer.add(kept), part.len());
                self.messages[index].set_bytes(size_of::<Header>() + kept + part.len());
            }
            self.port.post_all(&self.messages, QUICK_TESTS)?
        };
        if open == 0 { Ok(()) } else { self.wait(context, open) }
    }

    #[cold]
    fn make_messages(&mut self, context: &Context<'_>) {
        let (span, bytes) = (context.span, size_of::<Header>() + 2 * self.slice_bytes);
        for operation in [Operation::Send, Operation::Receive] {
            for peer in context.peers() {
                let start = self.header(peer, operation == Operation::Send).cast::<u8>();
                let room = ptr::slice_from_raw_parts_mut(start, bytes);
                self.messages.push(span.message(operation, peer, Channel::Collective, room, peer));
            }
        }
    }

    /// Waits for the first `open` messages.
    #[inline(never)]
    fn wait(&mut self, context: &Context<'_>, open: usize) -> Result<()> {
        let Context { comm, span, call, limits, .. } = *context;
        let (port, ended) = (RefCell::new(&mut self.port), RefCell::new(Vec::new()));
        let has_ended = || {
            port.borrow_mut().poll(&mut ended.borrow_mut())?;
            span.notices.check_collective(&call.shape.pattern)?;
            Ok(ended.borrow().len() == open)
        };
        let awaited = || {
            let mut left = vec![0; span.size()];
            self.messages[..open].iter().for_each(|it| left[it.token() as usize] += 1);
            ended.borrow().iter().for_each(|it| left[it.token as usize] -= 1);
            context.peers().filter(|&it| left[it] != 0).map(|it| format!("rank {it}")).collect()
        };
        comm.wait_for_hosts(limits, &call.shape.pattern, has_ended, &awaited, &|_| false)
    }

    fn is_small(&self, context: &Context<'_>) -> bool {
        context.bytes() * (context.span.size() - 1) <= SMALL_BYTES
    }

    /// The bytes of chunk `index` that `rank` reduces; none past the last chunk.
    fn slice(context: &Context<'_>, slice_bytes: usize, index: usize, rank: usize) -> Range<usize> {
        let (bytes, ranks) = (context.bytes(), context.span.size());
        let start = bytes.min(index * ranks * slice_bytes);
        let slice = share((bytes - start).min(ranks * slice_bytes), rank, ranks);
        start + slice.start..start + slice.end
    }

    /// The first round. Gives whether all ranks have the same header.
    ///
    /// # Safety
    /// The call has been prepared, and its buffers are valid.
    #[inline]
    pub(super) unsafe fn begin(&mut self, context: &Context<'_>) -> Result<bool> {
        let (is_small, slice_bytes) = (self.is_small(context), self.slice_bytes);
        let part = |peer| {
            if is_small { 0..context.bytes() } else { Self::slice(context, slice_bytes, 0, peer) }
        };
        // SAFETY: by the contract; neither kind of part is larger than two slices.
        unsafe { self.round(context, 0, part) }?;
        Ok(context.peers().all(|peer| self.header_of(peer) == context.header))
    }

    /// Reduces these `bytes`, which the peers' messages have at `offset`, into `recv` and into the
    /// buffers for the `receivers`.
    ///
    /// # Safety
    /// As for [`Flat::finish_all_reduce`], and the buffers have room.
    #[inline]
    unsafe fn reduce(
        &self,
        context: &Context<'_>,
        offset: usize,
        bytes: Range<usize>,
        receivers: impl Iterator<Item = usize>,
    ) {
        let Collective { shape, send, recv, .. } = *context.call;
        let source = |rank| match rank == context.span.rank {
            true => send.wrapping_add(bytes.start),
            false => self.buffer(rank, false).wrapping_add(offset),
        };
        let sources: SmallVec<[_; 16]> = (0..context.span.size()).map(source).collect();
        let mut targets: SmallVec<[_; 16]> = receivers.map(|it| self.buffer(it, true)).collect();
        targets.push(recv.wrapping_add(bytes.start));
        // SAFETY: by the contract.
        unsafe { reduce((shape.element, shape.op), &sources, &targets, bytes.len()) };
    }

    /// The rest of an all-reduce.
    ///
    /// # Safety
    /// As for [`Flat::begin`], which has given true.
    #[inline]
    pub(super) unsafe fn finish_all_reduce(&mut self, context: &Context<'_>) -> Result<()> {
        let (rank, recv, slice_bytes) = (context.span.rank, context.call.recv, self.slice_bytes);
        let slice = |index, rank| Self::slice(context, slice_bytes, index, rank);
        // SAFETY: by the contract; all ranks cut the data alike.
        unsafe {
            if self.is_small(context) {
                self.reduce(context, 0, 0..context.bytes(), 0..0);
                return Ok(());
            }
            for index in 0..context.bytes().div_ceil(context.span.size() * self.slice_bytes) {
                let own = slice(index, rank);

                // The inputs follow the results of the chunk before, whose slices were all full.
                let offset = if index == 0 { 0 } else { slice_bytes };
                self.reduce(context, offset, own.clone(), context.peers());
                self.round(context, own.len(), |peer| slice(index + 1, peer))?;
                for peer in context.peers() {
                    let result = slice(index, peer);
                    copy(self.buffer(peer, false), recv.add(result.start), result.len());
                }
            }
        }
        Ok(())
    }
}
