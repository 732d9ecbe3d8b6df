//! One rank's part in a collective over several hosts.
//!
//! The ranks first agree on what it is. Its data is then cut into *segments*, each with an owner,
//! which has a *proxy* on every other host. Two operations make most collectives:
//!
//! - *reduce to the owner*: each host reduces a segment to the proxy, and the owner reduces what
//!   the proxies send;
//! - *broadcast from the owner*: the owner sends a segment to the proxies, and each broadcasts it
//!   to its host.
//!
//! So a segment crosses once to or from each host. What is for one rank alone goes straight to it.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr;

use super::flat::{Context, Header};
use super::rank_table::digest;
use super::{Message, MpiMessages, Span, reserve};
use crate::Result;
use crate::collective::kernels::{copy, reduce};
use crate::collective::rank_slot::TEXT_BYTES;
use crate::collective::refusal::bad_collective;
use crate::collective::rounds::{self, LocalCall, check_lengths, piece};
use crate::collective::shape::{UNEVEN, disagreement};
use crate::collective::waiting::GRACE;
use crate::collective::{Collective, Comm, Element, Op, Part, Pattern, Shape, WaitLimits};

/// About the bytes of all segments together that one round takes on.
const ROUND_BYTES: usize = 4 << 20;
/// An all-reduce has a further owner for each so many bytes.
const SHARE_BYTES: usize = 32 << 10;
/// The header of a rank that has made a bad call. No shape packs to it.
const REFUSED: Header = [u64::MAX; 2];

#[derive(Clone, Copy)]
struct Segment {
    owner: usize,
    /// Where this rank has it, if it gives it, and wants it, if it gets it.
    send: *const u8,
    recv: *mut u8,
    bytes: usize,
}

impl Segment {
    fn cut(&self, bytes: Range<usize>) -> Self {
        let (send, recv) =
            (self.send.wrapping_add(bytes.start), self.recv.wrapping_add(bytes.start));
        Self { owner: self.owner, send, recv, bytes: bytes.len() }
    }
}

pub(in crate::collective) struct HierarchicalCall<'a> {
    comm: &'a Comm,
    span: &'a Span,
    call: &'a Collective<'a>,
    step: &'a mut u64,
    limits: WaitLimits<'a>,
    mpi_messages: RefCell<MpiMessages<'a>>,
}

/// The bytes that `rank` gives to `peer`, and expects of it.
fn lengths(call: &Collective<'_>, rank: usize, peer: usize) -> [usize; 2] {
    [call.outgoing(rank, peer).len(), call.incoming(rank, peer).len()]
}

/// The packed shape. Uneven parts are compared by a *balance* in the place of the count: a sender adds
/// a digest of each, and its receiver takes that off, so the balances of all ranks add up to zero.
#[inline]
fn header(call: &Collective<'_>, span: &Span) -> Header {
    let ([word, count], rank) = (call.shape.pack(call.is_uneven()), span.rank);
    if word & UNEVEN == 0 {
        return [word, count];
    }
    let nets = (0..span.size()).map(|peer| {
        let [sent, expected] = lengths(call, rank, peer);
        digest((rank, peer, sent)).wrapping_sub(digest((peer, rank, expected)))
    });
    [word, nets.fold(0, u64::wrapping_add)]
}

impl<'a> HierarchicalCall<'a> {
    /// # Safety
    /// The call has been prepared, and its buffers are valid.
    #[inline]
    pub(in crate::collective) unsafe fn run(
        comm: &'a Comm,
        span: &'a Span,
        call: &'a Collective<'a>,
        step: &'a mut u64,
        limits: WaitLimits<'a>,
    ) -> Result<()> {
        let context = Context { comm, span, call, limits, header: header(call, span) };
        // SAFETY: by the contract.
        let outcome = unsafe { Self::take_part(&context, "", step) };
        let verdict = outcome.map_err(|why| comm.give_up(why))?;
        span.notices.count_collective();
        verdict
    }

    /// Takes part in a collective only to fail it on all ranks, with `reason`.
    pub(in crate::collective) fn refuse(
        comm: &Comm,
        span: &Span,
        reason: &str,
        step: &mut u64,
        limits: WaitLimits<'_>,
    ) {
        let (pattern, element) = (Pattern::Barrier, Element::Uint8);
        let shape = Shape { pattern, element, op: Op::Sum, root: 0, count: 0 };
        let (send, recv) = (ptr::null(), ptr::null_mut());
        let call = &Collective { shape, send, recv, send_parts: &[], recv_parts: &[] };
        let context = Context { comm, span, call, limits, header: REFUSED };
        // SAFETY: a barrier has no buffers.
        match unsafe { HierarchicalCall::take_part(&context, reason, step) } {
            Ok(_) => span.notices.count_collective(),
            Err(why) => drop(comm.give_up(why)),
        }
    }

    /// After the outer error this rank is out of step with the others. The inner error is one that
    /// all ranks get alike, and leaves them in step.
    ///
    /// # Safety
    /// As for [`HierarchicalCall::run`].
    #[inline]
    unsafe fn take_part(
        context: &Context<'a>,
        reason: &str,
        step: &'a mut u64,
    ) -> Result<Result<()>> {
        let Context { span, call, header, .. } = *context;
        let mut headers = Vec::new();
        if let Some(flat) = &span.flat {
            let mut flat = flat.lock();
            // SAFETY: by the contract.
            unsafe {
                match (flat.begin(context)? && header != REFUSED, call.shape.pattern) {
                    (true, Pattern::AllReduce) => return flat.finish_all_reduce(context).map(Ok),
                    (true, Pattern::Barrier) => return Ok(Ok(())),
                    _ => {}
                }
            }
            let of = |rank| if rank == span.rank { header } else { flat.header_of(rank) };
            headers.extend((0..span.size()).flat_map(of));
        }
        // SAFETY: by the contract.
        unsafe { Self::compare_and_deliver(context, headers, reason, step) }
    }

    /// The general path. `headers` has those of all ranks, if the flat round has brought them.
    ///
    /// # Safety
    /// As for [`HierarchicalCall::run`].
    #[inline(never)]
    unsafe fn compare_and_deliver(
        context: &Context<'a>,
        mut headers: Vec<u64>,
        reason: &str,
        step: &'a mut u64,
    ) -> Result<Result<()>> {
        let Context { comm, span, call, limits, header } = *context;
        let mpi_messages = RefCell::new(MpiMessages::new(comm, span)?);
        let mut this = Self { comm, span, call, step, limits, mpi_messages };
        if span.flat.is_none() {
            headers = this.all_gather_words(&header)?;
        }
        match this.compare(headers.as_chunks().0, reason)? {
            // SAFETY: by the contract.
            Ok(()) => unsafe { this.deliver() }.map(Ok),
            refusal => Ok(refusal),
        }
    }

    /// A collective among the ranks of this host. A rank that may be waiting for another host is
    /// given longer, since it knows better who is missing.
    ///
    /// # Safety
    /// As for [`Comm::run`], and the buffers overlap only in place.
    unsafe fn within_host(&mut self, call: &Collective<'_>, has_grace: bool) -> Result<()> {
        let timeout = self.limits.timeout.unwrap_or(self.comm.timeout);
        let timeout = if has_grace { timeout.saturating_add(GRACE) } else { timeout };
        let limits = WaitLimits { timeout: Some(timeout), ..self.limits };
        // SAFETY: by the contract.
        unsafe {
            match self.comm.size {
                1 => rounds::alone(call),
                _ => LocalCall::new(self.comm, call, self.step, limits, self.call.shape.pattern)
                    .run(),
            }
        }
    }

    /// Reduces `segment` to the owner's proxy on this host, or else broadcasts it from there.
    ///
    /// # Safety
    /// As for [`HierarchicalCall::within_host`].
    unsafe fn with_proxy(&mut self, pattern: Pattern, segment: Segment) -> Result<()> {
        let Segment { owner, send, recv, bytes } = segment;
        let root = self.span.places[self.span.proxy(owner, self.span.host())].index as u32;
        let element = if pattern.reduces() { self.call.shape.element } else { Element::Uint8 };
        let count = (bytes / element.bytes()) as u64;
        let shape = Shape { pattern, element, root, count, ..self.call.shape };
        let call = Collective { shape, send, recv, send_parts: &[], recv_parts: &[] };
        // SAFETY: by the contract.
        unsafe { self.within_host(&call, true) }
    }

    /// # Safety
    /// `data` is valid for `bytes` until the next [`HierarchicalCall::flush`] has returned.
    unsafe fn post(&self, is_send: bool, peer: usize, data: *const u8, bytes: usize) {
        let message = Message { peer, is_send, data: data.cast_mut(), bytes, label: None };
        // SAFETY: by the contract. After a failure the messages do not advance again.
        unsafe { self.mpi_messages.borrow_mut().add(message) }
    }

    /// Waits for all that has been posted. A peer may be late because it waits for another rank of
    /// its host, so the error names the host.
    fn flush(&self) -> Result<()> {
        let name = |rank: usize| match self.span.hosts[self.span.places[rank].host].len() {
            1 => format!("rank {rank}"),
            _ => format!("the host of rank {rank}"),
        };
        let what = &self.call.shape.pattern;
        let advance = || {
            self.span.notices.check_collective(what)?;
            self.mpi_messages.borrow_mut().advance()
        };
        let remote = || self.mpi_messages.borrow().awaited_names(name);
        while self.mpi_messages.borrow().awaited().next().is_some() {
            self.comm.wait_for_hosts(self.limits, what, advance, &remote, &|_| false)?;
        }
        Ok(())
    }

    /// The words of every rank, by rank. All give as many.
    fn all_gather_words(&mut self, own: &[u64]) -> Result<Vec<u64>> {
        let (span, words, bytes) = (self.span, own.len(), size_of_val(own));
        let mut by_host = vec![0u64; words * span.size()];
        let all = by_host.as_mut_ptr().cast::<u8>();
        let starts = span
            .hosts
            .iter()
            .scan(0, |next, ranks| Some(std::mem::replace(next, *next + ranks.len())));
        let starts: Vec<usize> = starts.collect();
        let block =
            |host: usize| (all.wrapping_add(starts[host] * bytes), span.hosts[host].len() * bytes);
        let (first, (ours, our_bytes)) = (span.members()[0], block(span.host()));
        let (pattern, element, count) = (Pattern::AllGather, Element::Uint64, words as u64);
        let shape = Shape { pattern, element, count, ..self.call.shape };
        let send = own.as_ptr().cast();
        // SAFETY: each block lies in `by_host`, which outlives the flush.
        unsafe {
            let call = Collective { shape, send, recv: ours, send_parts: &[], recv_parts: &[] };
            self.within_host(&call, false)?;
            for host in span.other_hosts().filter(|_| span.rank == first) {
                self.post(true, span.hosts[host][0], ours, our_bytes);
                self.post(false, span.hosts[host][0], block(host).0, block(host).1);
            }
            self.flush()?;
            let all = Segment { owner: first, send: all, recv: all, bytes: bytes * span.size() };
            self.with_proxy(Pattern::Broadcast, all)?;
        }
        let row = |it: &super::Place| &by_host[(starts[it.host] + it.index) * words..][..words];
        Ok(span.places.iter().flat_map(row).copied().collect())
    }

    /// Compares the `headers` of all ranks. Only after a bad call, or if the balances do not add up
    /// to zero, does that take a further round. `reason` is this rank's, if it has made a bad call.
    fn compare(&mut self, headers: &[Header], reason: &str) -> Result<Result<()>> {
        let (call, rank, size) = (self.call, self.span.rank, self.span.size());
        if let Some(refuser) = headers.iter().position(|&header| header == REFUSED) {
            let mut own = [0u64; TEXT_BYTES / 8];
            let room = bytemuck::bytes_of_mut(&mut own);
            room.iter_mut().zip(reason.bytes()).for_each(|(to, byte)| *to = byte);
            let all = self.all_gather_words(&own)?;
            let text = bytemuck::cast_slice(&all[refuser * own.len()..][..own.len()]);
            let text = String::from_utf8_lossy(text);
            return Ok(Err(bad_collective(refuser, text.trim_end_matches('\0'))));
        }
        let shape = |rank: usize| match headers[rank] {
            [word, _] if word & UNEVEN != 0 => [word, 0],
            even => even,
        };
        if let Some(odd) = (1..size).find(|&rank| shape(rank) != shape(0)) {
            return Ok(Err(disagreement(shape(0), odd, shape(odd))));
        }
        if !call.is_uneven() || headers.iter().map(|it| it[1]).fold(0, u64::wrapping_add) == 0 {
            return Ok(Ok(()));
        }
        let own = (0..size).flat_map(|peer| lengths(call, rank, peer));
        let own: Vec<u64> = own.map(|bytes| bytes as u64).collect();
        let all = self.all_gather_words(&own)?;
        let entry =
            |rank: usize, peer: usize, side: usize| all[2 * (rank * size + peer) + side] as usize;
        Ok((0..size).flat_map(|from| (0..size).map(move |to| (from, to))).try_for_each(
            |(from, to)| check_lengths(call, [from, to], [entry(from, to, 0), entry(to, from, 1)]),
        ))
    }

    /// # Safety
    /// As for [`HierarchicalCall::run`], and the ranks have agreed.
    unsafe fn deliver(&mut self) -> Result<()> {
        let (call, span) = (self.call, self.span);
        let (Collective { shape, send, recv, .. }, rank) = (*call, span.rank);
        let whole = Segment { owner: shape.root as usize, send, recv, bytes: shape.bytes() };
        let ranks = 0..span.size();
        let segments: Vec<Segment> = match shape.pattern {
            Pattern::Barrier => return Ok(()),
            // SAFETY: by the contract.
            Pattern::Scatter | Pattern::AllToAll => return unsafe { self.exchange_directly() },
            Pattern::Reduce | Pattern::Broadcast => vec![whole],
            Pattern::ReduceScatter => {
                let parts = ranks.map(|owner| (owner, call.outgoing(rank, owner)));
                parts.map(|(owner, part)| Segment { owner, recv, ..whole.cut(part) }).collect()
            }
            Pattern::AllGather => {
                let parts = ranks.map(|owner| (owner, call.incoming(rank, owner)));
                parts.map(|(owner, part)| Segment { owner, send, ..whole.cut(part) }).collect()
            }
            Pattern::AllReduce => {
                // The hosts take turns, so that each has as much to do.
                let count = (whole.bytes / SHARE_BYTES).clamp(1, span.size());
                let width = whole.bytes.div_ceil(count).next_multiple_of(128);
                let share = |index: usize| {
                    let members = &span.hosts[index % span.hosts.len()];
                    let owner = members[index / span.hosts.len() % members.len()];
                    Segment { owner, ..whole.cut(piece(0..whole.bytes, index * width, width)) }
                };
                (0..count).map(share).collect()
            }
        };
        let width = (ROUND_BYTES / segments.len().max(span.hosts.len())).next_multiple_of(128);
        let longest = segments.iter().map(|it| it.bytes).max().unwrap_or(0);
        for done in (0..longest).step_by(width) {
            let round = segments.iter().map(|it| it.cut(piece(0..it.bytes, done, width)));
            let mut round: Vec<_> = round.filter(|it| it.bytes != 0).collect();
            // SAFETY: each segment lies in the buffers of those ranks that use it.
            unsafe {
                if shape.pattern.reduces() {
                    self.reduce_to_owners(&round)?;
                    round.iter_mut().for_each(|it| it.send = it.recv);
                }
                if !matches!(shape.pattern, Pattern::Reduce | Pattern::ReduceScatter) {
                    self.broadcast_from_owners(&round)?;
                }
            }
        }
        Ok(())
    }

    /// Gives each owner the reduction of its segment.
    ///
    /// # Safety
    /// Every rank has each `send`, and the owner its `recv`.
    unsafe fn reduce_to_owners(&mut self, segments: &[Segment]) -> Result<()> {
        let (span, hosts) = (self.span, self.span.hosts.len());
        // A proxy needs room for its host's result, and the owner for that of each host.
        let room = |it: &Segment| match span.proxy(it.owner, span.host()) == span.rank {
            true if it.owner == span.rank => it.bytes * hosts,
            true => it.bytes,
            false => 0,
        };
        let mut scratch = std::mem::take(&mut span.cache.lock().scratch);
        reserve(&mut scratch, segments.iter().map(room).sum())?;
        let (mut next, mut owned) = (scratch.as_mut_ptr(), Vec::new());
        // SAFETY: by the contract; the places in the scratch are apart, and outlive the flush.
        unsafe {
            for segment @ &Segment { owner, bytes, .. } in segments {
                let start = next;
                next = next.wrapping_add(room(segment));
                let of = move |host: usize| start.wrapping_add(host * bytes);
                let recv = if owner == span.rank { of(span.host()) } else { start };
                self.with_proxy(Pattern::Reduce, Segment { recv, ..*segment })?;
                if owner == span.rank {
                    for host in span.other_hosts() {
                        self.post(false, span.proxy(owner, host), of(host), bytes);
                    }
                    owned.push((segment, of));
                } else if room(segment) != 0 {
                    self.post(true, owner, start, bytes);
                }
            }
            self.flush()?;
            let Shape { element, op, .. } = self.call.shape;
            for (segment, of) in owned {
                let sources: Vec<_> = (0..hosts).map(|host| of(host).cast_const()).collect();
                reduce((element, op), &sources, &[segment.recv], segment.bytes);
            }
        }
        span.cache.lock().scratch = scratch;
        Ok(())
    }

    /// Gives every rank each segment.
    ///
    /// # Safety
    /// The owner has its `send`, and every rank each `recv`.
    unsafe fn broadcast_from_owners(&mut self, segments: &[Segment]) -> Result<()> {
        let span = self.span;
        // SAFETY: by the contract.
        unsafe {
            for &Segment { owner, send, recv, bytes } in segments {
                if owner == span.rank {
                    copy(send, recv, bytes);
                    for host in span.other_hosts() {
                        self.post(true, span.proxy(owner, host), recv, bytes);
                    }
                } else if span.proxy(owner, span.host()) == span.rank {
                    self.post(false, owner, recv, bytes);
                }
            }
            self.flush()?;
            segments.iter().try_for_each(|it| {
                self.with_proxy(Pattern::Broadcast, Segment { send: it.recv, ..*it })
            })
        }
    }

    /// A scatter or an all-to-all.
    ///
    /// # Safety
    /// As for [`HierarchicalCall::deliver`].
    unsafe fn exchange_directly(&mut self) -> Result<()> {
        let (call, span, rank) = (self.call, self.span, self.span.rank);
        let part =
            |bytes: Range<usize>| Part { offset: bytes.start as u64, count: bytes.len() as u64 };
        let members = span.members().iter();
        let sent: Vec<_> = members.clone().map(|&to| part(call.outgoing(rank, to))).collect();
        let got: Vec<_> = members.map(|&from| part(call.incoming(rank, from))).collect();
        let shape = Shape { pattern: Pattern::AllToAll, element: Element::Uint8, ..call.shape };
        // SAFETY: by the contract; the parts are those of the call.
        unsafe {
            self.within_host(
                &Collective { shape, send_parts: &sent, recv_parts: &got, ..*call },
                true,
            )?;
            for &peer in span.other_hosts().flat_map(|host| &span.hosts[host]) {
                let (sent, got) = (call.outgoing(rank, peer), call.incoming(rank, peer));
                self.post(true, peer, call.send.wrapping_add(sent.start), sent.len());
                self.post(false, peer, call.recv.wrapping_add(got.start), got.len());
            }
        }
        self.flush()
    }
}
