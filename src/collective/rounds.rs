//! One rank's part in a collective: its steps, and data that passes through the step buffers.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::kernels::{copy, reduce};
use super::rank_slot::{STEP_BUFFER_BYTES, StepBuffer};
use super::refusal::bad_collective;
use super::shape::disagreement;
use super::{Collective, Comm, Pattern, WaitLimits};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// Up to this many bytes of one rank, a copy costs less than the second step that avoids it.
const SMALL_BYTES: usize = 2048;
/// Up to this many, two ranks do best to reduce everything twice, in a single step.
const PAIR_BYTES: usize = 8 << 10;

pub(super) struct LocalCall<'a> {
    pub(super) comm: &'a Comm,
    pub(super) call: &'a Collective<'a>,
    step: &'a mut u64,
    limits: WaitLimits<'a>,
    /// What errors call it: it may be a part of a collective over several hosts.
    pub(super) what: Pattern,
    /// The packed shape, until a step has compared it.
    unchecked_shape: Option<[u64; 2]>,
}

/// At most `most` bytes of `part`, after the first `skip`.
#[inline(always)]
pub(super) fn piece(part: Range<usize>, skip: usize, most: usize) -> Range<usize> {
    (part.start + skip).min(part.end)..(part.start + skip + most).min(part.end)
}

pub(super) fn check_lengths(
    call: &Collective<'_>,
    [from, to]: [usize; 2],
    bytes: [usize; 2],
) -> Result<()> {
    let [sent, expected] = bytes.map(|bytes| bytes / call.shape.element.bytes());
    ensure!(
        sent == expected,
        "the ranks disagree on the count: rank {from} sends {sent} to rank {to}, which expects \
         {expected}"
    );
    Ok(())
}

/// The collective of a communicator with one rank.
///
/// # Safety
/// As for [`LocalCall::run`].
pub(super) unsafe fn alone(call: &Collective<'_>) -> Result<()> {
    let (from, to) = (call.outgoing(0, 0), call.incoming(0, 0));
    check_lengths(call, [0, 0], [from.len(), to.len()])?;
    // SAFETY: by the contract.
    unsafe { copy(call.send.wrapping_add(from.start), call.recv.wrapping_add(to.start), to.len()) };
    Ok(())
}

impl<'a> LocalCall<'a> {
    #[inline]
    pub(super) fn new(
        comm: &'a Comm,
        call: &'a Collective<'a>,
        step: &'a mut u64,
        limits: WaitLimits<'a>,
        what: Pattern,
    ) -> Self {
        Self {
            comm,
            call,
            step,
            limits,
            what,
            unchecked_shape: Some(call.shape.pack(call.is_uneven())),
        }
    }

    /// The step buffer that `rank` had in the last step.
    #[inline(always)]
    fn step_buffer(&self, rank: usize) -> &'a StepBuffer {
        &self.comm.slot(rank).step_buffers[*self.step as usize % 2]
    }

    /// This rank's step buffer for the next step.
    #[inline(always)]
    fn next_step_buffer(&self) -> &'a StepBuffer {
        &self.comm.own().step_buffers[(*self.step as usize + 1) % 2]
    }

    /// Stamps the next step buffer, and waits for those of the others.
    #[inline]
    pub(super) fn step(&mut self) -> Result<()> {
        let (comm, own, unchecked_shape) =
            (self.comm, self.next_step_buffer(), self.unchecked_shape.take());
        *self.step += 1;
        let (step, stamp) = (*self.step, comm.tag.with(*self.step as u32));
        // A rank that has gone may have left a stamp behind, but its step buffer can no longer be
        // trusted.
        if let Some(absent) = unchecked_shape.and_then(|_| comm.absent_peer()) {
            return Err(match comm.refuser_of(step) {
                Some(rank) => self.skip_with(rank),
                None => comm.give_up(comm.absence_error(absent, &self.what)),
            });
        }
        own.shape
            .iter()
            .zip(unchecked_shape.unwrap_or_default())
            .for_each(|(to, it)| to.store(it, Relaxed));
        own.stamp.store(stamp, Release);
        comm.ring_all();
        let is_late = |rank: usize| self.step_buffer(rank).stamp.load(Acquire) != stamp;
        let is_ready = || !comm.peers().any(is_late) || comm.refuser_of(step).is_some();
        match &comm.span {
            None => comm.wait(self.limits, &self.what, is_ready, &is_late)?,
            // A rank of another host may give up meanwhile.
            Some(span) => {
                let advance = || span.notices.check_collective(&self.what).map(|()| is_ready());
                comm.wait_for_hosts(self.limits, &self.what, advance, &Vec::new, &is_late)?
            }
        }
        // If it is a later step that was skipped, the rank that skipped it has seen all the stamps
        // of this one.
        if let Some(rank) = comm.refuser_of(step).filter(|_| comm.peers().any(is_late)) {
            return Err(self.skip_with(rank));
        }

        let shape =
            |rank: usize| self.step_buffer(rank).shape.each_ref().map(|it| it.load(Relaxed));
        if unchecked_shape.is_some_and(|own| comm.peers().any(|rank| shape(rank) != own)) {
            let odd = (1..comm.size).find(|&rank| shape(rank) != shape(0)).unwrap_or(1);
            return Err(disagreement(shape(0), odd, shape(odd)));
        }
        Ok(())
    }

    /// Ends a collective that `rank` has refused, in its first step.
    #[cold]
    fn skip_with(&mut self, rank: usize) -> Error {
        *self.step += 1;
        bad_collective(rank, &self.comm.slot(rank).refusal.get())
    }

    /// # Safety
    /// The call has been prepared, and its buffers are valid.
    #[inline]
    pub(super) unsafe fn run(&mut self) -> Result<()> {
        let (shape, is_uneven) = (self.call.shape, self.call.is_uneven());
        let longest = if is_uneven { self.compare_parts()? } else { shape.bytes() };
        // SAFETY: by the contract.
        unsafe {
            if !is_uneven && longest > SMALL_BYTES {
                if self.try_direct()? {
                    return Ok(());
                }
                let is_large = self.comm.size > 2 || longest > PAIR_BYTES;
                if shape.pattern == Pattern::AllReduce && is_large {
                    return self.reduce_in_shares();
                }
            }
            self.pass(longest)
        }
    }

    /// A step in which each rank shows how much it gives to and expects of each. Every rank checks
    /// every pair, so that all fail alike. Gives the longest part.
    fn compare_parts(&mut self) -> Result<usize> {
        let (rank, size) = (self.comm.rank, self.comm.size);
        let table =
            |step_buffer: &StepBuffer| step_buffer.data(STEP_BUFFER_BYTES).cast::<[usize; 2]>();
        for peer in 0..size {
            let lengths =
                [self.call.outgoing(rank, peer).len(), self.call.incoming(rank, peer).len()];
            // SAFETY: the step buffer is this rank's to fill, is aligned, and has room for every
            // rank.
            unsafe { table(self.next_step_buffer()).add(peer).write(lengths) };
        }
        self.step()?;
        // SAFETY: the step has made the step buffers readable.
        let entry =
            |rank: usize, peer: usize| unsafe { table(self.step_buffer(rank)).add(peer).read() };
        let mut longest = 0;
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            check_lengths(self.call, [from, to], [entry(from, to)[0], entry(to, from)[1]])?;
            longest = longest.max(entry(from, to)[0]);
        }
        match longest <= crate::limits::MAX_ARG_BYTES {
            true => Ok(longest),
            false => Err(error!(Internal, "the communicator's shared memory was overwritten")),
        }
    }

    /// The bytes of a step buffer that are for one rank, if each has its own.
    fn share(&self) -> usize {
        STEP_BUFFER_BYTES / self.comm.size / 64 * 64
    }

    /// Passes parts of up to `longest` bytes, a piece of each in a step.
    ///
    /// # Safety
    /// As for [`LocalCall::run`].
    #[inline]
    unsafe fn pass(&mut self, longest: usize) -> Result<()> {
        let (call, rank, size) = (self.call, self.comm.rank, self.comm.size);
        let shape = call.shape;
        let scatters = shape.pattern.scatters();
        let width = longest.min(if scatters { self.share() } else { STEP_BUFFER_BYTES });
        let (stride, total) = if scatters { (width, width * size) } else { (0, width) };
        let mut done = 0;
        loop {
            let outgoing = |to: usize| piece(call.outgoing(rank, to), done, width);
            let incoming = |from: usize| piece(call.incoming(rank, from), done, width);
            let send = |piece: &Range<usize>| call.send.wrapping_add(piece.start);
            let recv = |piece: &Range<usize>| call.recv.wrapping_add(piece.start);
            let own = self.next_step_buffer().data(total);
            for to in self.comm.peers().take(if scatters { size } else { 1 }) {
                let piece = outgoing(to);
                // SAFETY: the piece lies in `send`, and fits its place in the step buffer.
                unsafe { copy(send(&piece), own.add(to * stride), piece.len()) };
            }
            self.step()?;
            let source = |from: usize| match from == rank {
                true => send(&outgoing(rank)),
                false => {
                    self.step_buffer(from).data(total).wrapping_add(rank * stride).cast_const()
                }
            };
            // SAFETY: the ranks have agreed on the lengths, and the step has made the step buffers
            // readable.
            unsafe {
                if shape.pattern.reduces() {
                    let (sources, piece) = (self.by_rank(source), incoming(rank));
                    reduce((shape.element, shape.op), &sources, &[recv(&piece)], piece.len());
                } else {
                    for (from, piece) in (0..size).map(|from| (from, incoming(from))) {
                        copy(source(from), recv(&piece), piece.len());
                    }
                }
            }
            done += width;
            if done >= longest {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    pub(super) fn by_rank<T>(&self, one: impl Fn(usize) -> T) -> SmallVec<[T; 16]> {
        (0..self.comm.size).map(one).collect()
    }

    /// An all-reduce in which each rank reduces a share of each step buffer's worth. It writes the
    /// result over what it has read in the others' step buffers: one cache line then makes both
    /// trips, which is twice as fast as two lines making one each.
    ///
    /// # Safety
    /// As for [`LocalCall::run`].
    unsafe fn reduce_in_shares(&mut self) -> Result<()> {
        let Collective { shape, send, recv, .. } = *self.call;
        let (comm, width) = (self.comm, self.share());
        let place = |step_buffer: &StepBuffer, rank: usize| {
            step_buffer.data(STEP_BUFFER_BYTES).wrapping_add(rank * width)
        };
        for done in (0..shape.bytes()).step_by(width * comm.size) {
            let share = |rank: usize| piece(0..shape.bytes(), done + rank * width, width);
            let own = share(comm.rank);
            // SAFETY: each share lies in both buffers and fits its place; between the two steps, a
            // rank's place in every step buffer is its own.
            unsafe {
                for (to, share) in comm.peers().map(|to| (to, share(to))) {
                    copy(send.add(share.start), place(self.next_step_buffer(), to), share.len());
                }
                self.step()?;
                let places = |in_own: *mut u8| {
                    self.by_rank(|rank| match rank == comm.rank {
                        true => in_own.add(own.start),
                        false => place(self.step_buffer(rank), comm.rank),
                    })
                };
                let (sources, targets) = (places(send.cast_mut()), places(recv));
                let sources: SmallVec<[_; 16]> = sources.iter().map(|it| it.cast_const()).collect();
                comm.access_peers(&self.what, || {
                    reduce((shape.element, shape.op), &sources, &targets, own.len())
                })?;
                self.step()?;
                for (from, share) in comm.peers().map(|from| (from, share(from))) {
                    copy(place(self.next_step_buffer(), from), recv.add(share.start), share.len());
                }
            }
        }
        Ok(())
    }
}
