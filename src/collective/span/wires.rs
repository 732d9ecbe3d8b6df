//! The messages of one call to and from other hosts.
//!
//! They travel in *parcels*, which are copies: MPI cannot be made to let go of a buffer when a peer
//! is late, and the caller must get its own back. For a message with a label, each end first sends
//! the other its label, so that both learn of a disagreement, and no data moves after one.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Channel, Span, reserve};
use crate::collective::Comm;
use crate::collective::kernels::copy;
use crate::collective::pairs::{Label, disagreement};
use crate::mpi::{Act, Done, Port};
use crate::{Error, Result};

/// The parcels that a wire has under way, so that copying one overlaps moving the other.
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
enum Stage {
    #[default]
    Fresh,
    Labels,
    /// So many bytes have been posted.
    Data(usize),
}

/// The messages between this rank and one other, in one direction.
#[derive(Default)]
struct Wire {
    left: VecDeque<Message>,
    /// Of the first.
    stage: Stage,
    /// Its parcels that MPI has.
    open: usize,
    /// The other end's label.
    answer: Label,
    /// Whether this call has the line, which another thread may want too.
    is_held: bool,
}

/// The peer, and whether this rank sends.
type Key = (usize, bool);

#[derive(Clone, Copy)]
enum Errand {
    Send(*const u8),
    Receive(*mut u8),
    ReceiveLabel,
}

struct Parcel {
    /// It has room for `bytes`, and no length.
    room: Vec<u8>,
    bytes: usize,
    key: Key,
    errand: Errand,
}

/// The parcels, by token.
struct Depot {
    port: Port,
    parcels: Vec<Parcel>,
    spare: Vec<usize>,
}

impl Depot {
    /// # Safety
    /// What `errand` points to is valid for `bytes`: now if it sends, and else until it has ended.
    unsafe fn post(
        &mut self,
        span: &Span,
        key: Key,
        channel: Channel,
        errand: Errand,
        bytes: usize,
    ) -> Result<()> {
        let token = self.spare.pop().unwrap_or_else(|| {
            let room = span.stock().rooms.pop().unwrap_or_default();
            self.parcels.push(Parcel { room, bytes, key, errand });
            self.parcels.len() - 1
        });
        let parcel = &mut self.parcels[token];
        (parcel.bytes, parcel.key, parcel.errand) = (bytes, key, errand);
        reserve(&mut parcel.room, bytes)?;
        let room = parcel.room.as_mut_ptr();
        // SAFETY: by the contract; the room is next touched when the request has ended, and `drop`
        // sees to its life.
        unsafe {
            if let Errand::Send(data) = errand {
                copy(data, room, bytes);
            }
            let room = ptr::slice_from_raw_parts_mut(room, bytes);
            let act = if let Errand::Send(_) = errand { Act::Send } else { Act::Receive };
            self.port.post_all(&[span.message(act, key.0, channel, room, token)], 0).map(drop)
        }
    }
}

impl Drop for Depot {
    fn drop(&mut self) {
        if !self.port.close() {
            std::mem::forget(std::mem::take(&mut self.parcels));
        }
    }
}

pub(in crate::collective) struct Wires<'a> {
    comm: &'a Comm,
    span: &'a Span,
    /// Those that have messages left.
    open: BTreeMap<Key, Wire>,
    depot: Depot,
    ended: Vec<Done>,
    /// The first disagreement, or closed exchange.
    pub(in crate::collective) refusal: Option<Error>,
}

impl<'a> Wires<'a> {
    pub(in crate::collective) fn new(comm: &'a Comm, span: &'a Span) -> Result<Self> {
        let depot = Depot { port: Port::new(&span.session)?, parcels: vec![], spare: vec![] };
        Ok(Self { comm, span, open: BTreeMap::new(), depot, ended: Vec::new(), refusal: None })
    }

    /// # Safety
    /// Its data is valid, and left to these wires, until they are done or dropped.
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
        self.depot.port.poll(&mut self.ended)?;
        let mut has_moved = !self.ended.is_empty();
        for Done { token, .. } in self.ended.drain(..) {
            let Parcel { room, bytes, key, errand } = &self.depot.parcels[token as usize];
            // Only a wire that was closed leaves parcels behind.
            let Some(wire) = self.open.get_mut(key) else { continue };
            wire.open -= 1;
            // SAFETY: MPI has filled the room; the target is valid by the contract of `add`.
            unsafe {
                match *errand {
                    Errand::Send(_) => {}
                    Errand::Receive(target) => copy(room.as_ptr(), target, *bytes),
                    Errand::ReceiveLabel => wire.answer = ptr::read_unaligned(room.as_ptr().cast()),
                }
            }
            self.depot.spare.push(token as usize);
        }
        for (&key, wire) in &mut self.open {
            while wire.step(self.comm, self.span, key, &mut self.depot, &mut self.refusal)? {
                has_moved = true;
            }
        }
        self.open.retain(|_, wire| !wire.left.is_empty());
        Ok(has_moved)
    }
}

impl Drop for Wires<'_> {
    fn drop(&mut self) {
        let Depot { parcels, spare, .. } = &mut self.depot;
        let rooms = spare.iter().rev().map(|&token| std::mem::take(&mut parcels[token].room));
        self.span.stock().rooms.extend(rooms);
    }
}

impl Wire {
    /// False if it has to wait, or is done.
    fn step(
        &mut self,
        comm: &Comm,
        span: &Span,
        key @ (peer, is_send): Key,
        depot: &mut Depot,
        refusal: &mut Option<Error>,
    ) -> Result<bool> {
        let line = &span.lines[peer][usize::from(is_send)];
        let Some(&Message { data, bytes, label, .. }) = self.left.front() else {
            if std::mem::take(&mut self.is_held) {
                line.store(false, Release);
            }
            return Ok(false);
        };
        if label.is_some() {
            self.is_held = self.is_held || !line.swap(true, Acquire);
            let closure = match comm.has_closed(comm.rank) {
                true => Some(comm.closure(comm.rank)),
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
        match (self.stage, label) {
            (Stage::Fresh, Some(label)) => {
                let channels = [Channel::Offer, Channel::Request];
                let (said, heard) =
                    (channels[usize::from(!is_send)], channels[usize::from(is_send)]);
                let own = Errand::Send(label.as_ptr().cast());
                // SAFETY: the label is here, and the answer goes to the wire.
                unsafe {
                    depot.post(span, key, heard, Errand::ReceiveLabel, size_of::<Label>())?;
                    depot.post(span, key, said, own, size_of::<Label>())?;
                }
                (self.stage, self.open) = (Stage::Labels, 2);
            }
            (Stage::Data(posted), _) if posted < bytes && self.open < DEPTH => {
                // Both ends cut alike, and all wires together hold at most 128 MiB.
                let most = ((32 << 20) / span.size()).min(256 << 10);
                let (data, bytes) = (data.wrapping_add(posted), (bytes - posted).min(most));
                let errand = if is_send { Errand::Send(data) } else { Errand::Receive(data) };
                let channel = if label.is_some() { Channel::Offer } else { Channel::Collective };
                // SAFETY: by the contract of `add`.
                unsafe { depot.post(span, key, channel, errand, bytes) }?;
                (self.stage, self.open) = (Stage::Data(posted + bytes), self.open + 1);
            }
            _ if self.open != 0 => return Ok(false),
            (Stage::Labels, Some(label)) if label != self.answer => {
                let (own, other) = ((span.rank, label), (peer, self.answer));
                let (from, to) = if is_send { (own, other) } else { (other, own) };
                refusal.get_or_insert_with(|| disagreement(from, to));
                self.end(span, key);
            }
            (Stage::Fresh | Stage::Labels, _) => self.stage = Stage::Data(0),
            (Stage::Data(_), _) => self.end(span, key),
        }
        Ok(true)
    }

    fn end(&mut self, span: &Span, (peer, is_send): Key) {
        if self.left.pop_front().is_some_and(|message| message.label.is_some()) {
            span.notices.count_message(peer, is_send);
        }
        self.stage = Stage::Fresh;
    }
}
