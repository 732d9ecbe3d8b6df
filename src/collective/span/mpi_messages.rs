//! The messages of one call to and from other hosts.
//!
//! They travel in *bounce buffers*, which are copies: MPI cannot be made to let go of a buffer when
//! a peer is late, and the caller must get its own back. For a message with a label, each end first
//! sends the other its label, so that both learn of a disagreement, and no data moves after one.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Channel, Span, reserve};
use crate::collective::Comm;
use crate::collective::kernels::copy;
use crate::collective::pairs::{Label, disagreement};
use crate::mpi::{Done, Operation, Port};
use crate::{Error, Result};

/// The bounce buffers that a queue has under way, so that copying one overlaps moving the other.
const DEPTH: usize = 2;

pub(in crate::collective) struct Message {
    pub(in crate::collective) peer: usize,
    pub(in crate::collective) is_send: bool,
    pub(in crate::collective) data: *mut u8,
    pub(in crate::collective) bytes: usize,
    /// `None` in a collective, whose ranks have agreed already.
    pub(in crate::collective) label: Option<Label>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Progress {
    #[default]
    Fresh,
    Labels,
    /// So many bytes have been posted.
    Data(usize),
}

/// The messages between this rank and one other, in one direction.
#[derive(Default)]
struct MpiQueue {
    left: VecDeque<Message>,
    /// How far the first message is.
    progress: Progress,
    /// Its bounce buffers that MPI has.
    open: usize,
    /// The other end's label.
    answer: Label,
    /// Whether this call holds the queue's lock, which another thread may want too.
    is_held: bool,
}

/// The peer, and whether this rank sends.
type Key = (usize, bool);

#[derive(Clone, Copy)]
enum Action {
    Send(*const u8),
    Receive(*mut u8),
    ReceiveLabel,
}

struct BounceBuffer {
    /// It has room for `bytes`, and no length.
    room: Vec<u8>,
    bytes: usize,
    key: Key,
    action: Action,
}

/// The bounce buffers, by token.
struct BouncePool {
    port: Port,
    buffers: Vec<BounceBuffer>,
    spare: Vec<usize>,
}

impl BouncePool {
    /// # Safety
    /// What `action` points to is valid for `bytes`: now if it sends, and else until it has ended.
    unsafe fn post(
        &mut self,
        span: &Span,
        key: Key,
        channel: Channel,
        action: Action,
        bytes: usize,
    ) -> Result<()> {
        let token = self.spare.pop().unwrap_or_else(|| {
            let room = span.cache.lock().rooms.pop().unwrap_or_default();
            self.buffers.push(BounceBuffer { room, bytes, key, action });
            self.buffers.len() - 1
        });
        let buffer = &mut self.buffers[token];
        (buffer.bytes, buffer.key, buffer.action) = (bytes, key, action);
        reserve(&mut buffer.room, bytes)?;
        let room = buffer.room.as_mut_ptr();
        // SAFETY: by the contract; the room is next touched when the request has ended, and `drop`
        // sees to its life.
        unsafe {
            if let Action::Send(data) = action {
                copy(data, room, bytes);
            }
            let room = ptr::slice_from_raw_parts_mut(room, bytes);
            let operation =
                if let Action::Send(_) = action { Operation::Send } else { Operation::Receive };
            self.port.post_all(&[span.message(operation, key.0, channel, room, token)], 0).map(drop)
        }
    }
}

impl Drop for BouncePool {
    fn drop(&mut self) {
        if !self.port.close() {
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}

pub(in crate::collective) struct MpiMessages<'a> {
    comm: &'a Comm,
    span: &'a Span,
    /// Those that have messages left.
    open: BTreeMap<Key, MpiQueue>,
    pool: BouncePool,
    ended: Vec<Done>,
    /// The first disagreement, or closed exchange.
    pub(in crate::collective) refusal: Option<Error>,
}

impl<'a> MpiMessages<'a> {
    pub(in crate::collective) fn new(comm: &'a Comm, span: &'a Span) -> Result<Self> {
        let pool = BouncePool { port: Port::new(&span.session)?, buffers: vec![], spare: vec![] };
        Ok(Self { comm, span, open: BTreeMap::new(), pool, ended: Vec::new(), refusal: None })
    }

    /// # Safety
    /// Its data is valid, and left to this, until it is done or dropped.
    pub(in crate::collective) unsafe fn add(&mut self, message: Message) {
        self.open.entry((message.peer, message.is_send)).or_default().left.push_back(message);
    }

    /// The ranks that it waits for, each with whether this one sends to it.
    pub(in crate::collective) fn awaited(&self) -> impl Iterator<Item = Key> {
        self.open.keys().copied()
    }

    /// The same, each by its `name` and once.
    pub(in crate::collective) fn awaited_names(
        &self,
        name: impl Fn(usize) -> String,
    ) -> Vec<String> {
        let mut names: Vec<_> = self.awaited().map(|(rank, _)| name(rank)).collect();
        names.dedup();
        names
    }

    /// Does what can be done without waiting. False if that was nothing.
    pub(in crate::collective) fn advance(&mut self) -> Result<bool> {
        self.pool.port.poll(&mut self.ended)?;
        let mut has_progressed = !self.ended.is_empty();
        for Done { token, .. } in self.ended.drain(..) {
            let BounceBuffer { room, bytes, key, action } = &self.pool.buffers[token as usize];
            // Only a queue that was closed leaves bounce buffers behind.
            let Some(queue) = self.open.get_mut(key) else { continue };
            queue.open -= 1;
            // SAFETY: MPI has filled the room; the target is valid by the contract of `add`.
            unsafe {
                match *action {
                    Action::Send(_) => {}
                    Action::Receive(target) => copy(room.as_ptr(), target, *bytes),
                    Action::ReceiveLabel => {
                        queue.answer = ptr::read_unaligned(room.as_ptr().cast())
                    }
                }
            }
            self.pool.spare.push(token as usize);
        }
        for (&key, queue) in &mut self.open {
            while queue.step(self.comm, self.span, key, &mut self.pool, &mut self.refusal)? {
                has_progressed = true;
            }
        }
        self.open.retain(|_, queue| !queue.left.is_empty());
        Ok(has_progressed)
    }
}

impl Drop for MpiMessages<'_> {
    fn drop(&mut self) {
        let BouncePool { buffers, spare, .. } = &mut self.pool;
        let rooms = spare.iter().rev().map(|&token| std::mem::take(&mut buffers[token].room));
        self.span.cache.lock().rooms.extend(rooms);
    }
}

impl MpiQueue {
    /// False if it has to wait, or is done.
    fn step(
        &mut self,
        comm: &Comm,
        span: &Span,
        key @ (peer, is_send): Key,
        pool: &mut BouncePool,
        refusal: &mut Option<Error>,
    ) -> Result<bool> {
        let lock = &span.queue_locks[peer][usize::from(is_send)];
        let Some(&Message { data, bytes, label, .. }) = self.left.front() else {
            if std::mem::take(&mut self.is_held) {
                lock.store(false, Release);
            }
            return Ok(false);
        };
        if label.is_some() {
            self.is_held = self.is_held || !lock.swap(true, Acquire);
            let closure = match comm.has_closed(comm.rank) {
                true => Some(comm.closed_error(comm.rank)),
                false => span.notices.check_message(peer, is_send)?,
            };
            if let Some(why) = closure {
                refusal.get_or_insert(why);
                self.left.clear();
                return Ok(true);
            }
            if !self.is_held {
                return Ok(false);
            }
        }
        match (self.progress, label) {
            (Progress::Fresh, Some(label)) => {
                let channels = [Channel::Offer, Channel::Request];
                let (own_channel, peers_channel) =
                    (channels[usize::from(!is_send)], channels[usize::from(is_send)]);
                let own = Action::Send(label.as_ptr().cast());
                // SAFETY: the label is here, and the answer goes to the queue.
                unsafe {
                    pool.post(span, key, peers_channel, Action::ReceiveLabel, size_of::<Label>())?;
                    pool.post(span, key, own_channel, own, size_of::<Label>())?;
                }
                (self.progress, self.open) = (Progress::Labels, 2);
            }
            (Progress::Data(posted), _) if posted < bytes && self.open < DEPTH => {
                // Both ends cut alike, and all queues together hold at most 128 MiB.
                let most = ((32 << 20) / span.size()).min(256 << 10);
                let (data, bytes) = (data.wrapping_add(posted), (bytes - posted).min(most));
                let action = if is_send { Action::Send(data) } else { Action::Receive(data) };
                let channel = if label.is_some() { Channel::Offer } else { Channel::Collective };
                // SAFETY: by the contract of `add`.
                unsafe { pool.post(span, key, channel, action, bytes) }?;
                (self.progress, self.open) = (Progress::Data(posted + bytes), self.open + 1);
            }
            _ if self.open != 0 => return Ok(false),
            (Progress::Labels, Some(label)) if label != self.answer => {
                let (own, other) = ((span.rank, label), (peer, self.answer));
                let (from, to) = if is_send { (own, other) } else { (other, own) };
                refusal.get_or_insert_with(|| disagreement(from, to));
                self.end(span, key);
            }
            (Progress::Fresh | Progress::Labels, _) => self.progress = Progress::Data(0),
            (Progress::Data(_), _) => self.end(span, key),
        }
        Ok(true)
    }

    fn end(&mut self, span: &Span, (peer, is_send): Key) {
        if self.left.pop_front().is_some_and(|message| message.label.is_some()) {
            span.notices.count_message(peer, is_send);
        }
        self.progress = Progress::Fresh;
    }
}
