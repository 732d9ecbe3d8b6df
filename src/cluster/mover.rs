//! Moves tiles between this host and its siblings.
//!
//! Both ends of a transfer are told of it in the same order, cut it into the same messages and post
//! those in order, so no header or tag has to say which is which. A transfer waits only for earlier
//! ones, and never for a task that may be long, so they cannot deadlock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::graph::tile::Tile;
use crate::mpi::{Done, Operation, Port, Session};
use crate::os::Region;
use crate::{Result, TaskId};

/// The largest message.
const PIECE_BYTES: usize = 16 << 20;
/// Shorter rows are packed, into messages of up to `PACK_BYTES`.
const LONG_ROW: usize = 32 << 10;
const PACK_BYTES: usize = 256 << 10;
/// The most messages under way with one peer in one direction.
const WINDOW: usize = 16;
/// One send in this many waits for the receiver. MPI ends small sends at once, so a sender could
/// otherwise run ahead without bound, and every receive there would search what has piled up.
const SYNC_SEND_EVERY: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    To(u32),
    From(u32),
    /// Nothing is sent: the bytes are given back to the system.
    Discard,
}

struct Transfer {
    direction: Direction,
    tile: Tile,
    /// The event that keeps later tasks off the bytes.
    gate: TaskId,
    /// Whether earlier tasks are done with them.
    may_start: bool,
    /// The bytes that have been posted, and the messages that have not ended.
    posted: usize,
    messages: usize,
}

struct Message {
    transfer: u64,
    part: Part,
    /// Empty unless the rows are packed.
    packed: Vec<u8>,
}

#[derive(Default)]
struct Queue {
    /// The transfers that have bytes left to post.
    transfers: VecDeque<u64>,
    /// The messages that are under way, and all that have ever been posted.
    messages: usize,
    posted: u64,
}

pub(super) struct Mover {
    port: Port,
    tag: i32,
    mirror: Option<Region>,
    /// By serial number.
    open: BTreeMap<u64, Transfer>,
    queues: FxHashMap<Direction, Queue>,
    /// No later receive starts before these, so that memory is released before more is used.
    discards: BTreeSet<u64>,
    messages: FxHashMap<u64, Message>,
    spare: Vec<Vec<u8>>,
    ended: Vec<Done>,
    /// When the messages that have been posted should be through, at a byte a nanosecond.
    due: u64,
    /// The next number of a transfer or a message.
    pub(super) serial: u64,
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
}

/// The bytes of one message of a tile: a part of one run, or several whole ones.
#[derive(Clone, Copy)]
struct Part {
    /// The bytes of the tile before it.
    after: usize,
    bytes: usize,
}

impl Part {
    /// The message of `tile` that begins after `posted` bytes.
    fn of(tile: &Tile, posted: usize) -> Self {
        let bytes = match tile.bytes {
            run @ LONG_ROW.. => (run - posted % run).min(PIECE_BYTES),
            run => (tile.area() - posted).min(PACK_BYTES / run * run),
        };
        Self { after: posted, bytes }
    }

    fn runs(self, tile: &Tile) -> impl Iterator<Item = Range<usize>> + use<> {
        let (column, length) = (self.after % tile.bytes, self.bytes.min(tile.bytes));
        let runs = tile.runs_after(self.after / tile.bytes).take(self.bytes / length);
        runs.map(move |run| run.start + column..run.start + column + length)
    }
}

fn memory(start: usize, bytes: usize) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), bytes)
}

impl Mover {
    pub(super) fn new(session: &Arc<Session>, tag: i32, mirror: Option<Region>) -> Result<Self> {
        let (open, queues, discards, messages, spare, ended) = Default::default();
        let port = Port::new(session)?;
        Ok(Self {
            port,
            tag,
            mirror,
            open,
            queues,
            discards,
            messages,
            spare,
            ended,
            due: 0,
            serial: 0,
            bytes_sent: 0,
            bytes_received: 0,
        })
    }

    /// The number of transfers that have not ended.
    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    /// Whether a sleep would hold up a message. MPI moves a large one only while it is polled, and
    /// does not say that it has.
    pub(super) fn is_streaming(&self, now: u64) -> bool {
        !self.messages.is_empty() && now < self.due
    }

    /// Whether a task here may be waiting for its data.
    pub(super) fn is_receiving(&self) -> bool {
        self.open.values().any(|transfer| matches!(transfer.direction, Direction::From(_)))
    }

    /// Every transfer before this number has ended.
    pub(super) fn oldest(&self) -> u64 {
        self.open.first_key_value().map_or(u64::MAX, |(&serial, _)| serial)
    }

    /// Adds a transfer, whose number is `serial`.
    ///
    /// # Safety
    /// From [`Mover::allow_start`] until `gate` is given back, `tile` is valid, and is used by nobody
    /// else but to read what is sent. Bytes that are discarded are in the mirror.
    pub(super) unsafe fn add(&mut self, direction: Direction, tile: Tile, gate: TaskId) {
        self.open.insert(
            self.serial,
            Transfer { direction, tile, gate, may_start: false, posted: 0, messages: 0 },
        );
        match direction {
            Direction::Discard => _ = self.discards.insert(self.serial),
            _ => self.queues.entry(direction).or_default().transfers.push_back(self.serial),
        }
        self.serial += 1;
    }

    /// Lets transfer `serial` start. `ended` is given its gate, if it is over at once.
    pub(super) fn allow_start(&mut self, serial: u64, ended: impl FnOnce(TaskId)) {
        let Some(transfer) = self.open.get_mut(&serial) else { return };
        transfer.may_start = true;
        if self.discards.remove(&serial) {
            let mirror = self.mirror.as_ref().expect("only copies are discarded");
            let offset = transfer.tile.start - mirror.start().addr();
            // SAFETY: by the contract of `add`.
            unsafe { mirror.discard(offset..offset + transfer.tile.bytes) };
            ended(transfer.gate);
            self.open.remove(&serial);
        }
    }

    /// Moves what it can, and gives `ended` the gates of the transfers that are over. True if
    /// anything moved.
    pub(super) fn advance(&mut self, now: u64, mut ended: impl FnMut(TaskId)) -> Result<bool> {
        if self.open.is_empty() {
            return Ok(false);
        }
        if self.messages.is_empty() {
            self.due = now;
        }
        let has_posted = self.post(now)?;
        self.port.poll(&mut self.ended)?;
        let has_progressed = has_posted || !self.ended.is_empty();
        while let Some(Done { token, .. }) = self.ended.pop() {
            let Message { transfer: serial, part, mut packed } =
                self.messages.remove(&token).expect("it was posted");
            let transfer = self.open.get_mut(&serial).expect("it has a message");
            if let Direction::From(_) = transfer.direction {
                self.bytes_received += part.bytes as u64;
                for (run, row) in part.runs(&transfer.tile).zip(packed.chunks(transfer.tile.bytes))
                {
                    // SAFETY: by the contract of `add`.
                    unsafe { (*memory(run.start, run.len())).copy_from_slice(row) };
                }
            } else {
                self.bytes_sent += part.bytes as u64;
            }
            if !packed.is_empty() && self.spare.len() < 2 * WINDOW {
                packed.clear();
                self.spare.push(packed);
            }
            self.queues.get_mut(&transfer.direction).expect("it has a message").messages -= 1;
            transfer.messages -= 1;
            if transfer.messages == 0 && transfer.posted == transfer.tile.area() {
                ended(transfer.gate);
                self.open.remove(&serial);
            }
        }
        Ok(has_progressed)
    }

    fn post(&mut self, now: u64) -> Result<bool> {
        let (before, discard) = (self.serial, self.discards.first().copied().unwrap_or(u64::MAX));
        for (&direction, queue) in &mut self.queues {
            let (Direction::To(peer) | Direction::From(peer)) = direction else { continue };
            let is_receive = direction == Direction::From(peer);
            while queue.messages < WINDOW
                && let Some(&serial) =
                    queue.transfers.front().filter(|&&it| !is_receive || it < discard)
                && let Some(transfer) = self.open.get_mut(&serial).filter(|it| it.may_start)
            {
                let (part, token) = (Part::of(&transfer.tile, transfer.posted), self.serial);
                let first = part.runs(&transfer.tile).next().expect("a message has bytes");
                let (mut packed, mut data) = (Vec::new(), memory(first.start, first.len()));
                if first.len() < part.bytes {
                    packed = self.spare.pop().unwrap_or_default();
                    match is_receive {
                        true => packed.resize(part.bytes, 0),
                        false => part.runs(&transfer.tile).for_each(|run| {
                            // SAFETY: by the contract of `add`.
                            packed.extend_from_slice(unsafe { &*memory(run.start, run.len()) })
                        }),
                    }
                    data = ptr::slice_from_raw_parts_mut(packed.as_mut_ptr(), packed.len());
                }
                queue.posted += 1;
                let send = if queue.posted % SYNC_SEND_EVERY == 0 {
                    Operation::SynchronousSend
                } else {
                    Operation::Send
                };
                let operation = if is_receive { Operation::Receive } else { send };
                self.messages.insert(token, Message { transfer: serial, part, packed });
                // SAFETY: by the contract of `add`; `drop` sees to the life of packed rows.
                unsafe { self.port.post(operation, peer, self.tag, data, token) }?;
                self.serial += 1;
                self.due = self.due.max(now) + part.bytes as u64;
                transfer.posted += part.bytes;
                transfer.messages += 1;
                queue.messages += 1;
                if transfer.posted == transfer.tile.area() {
                    queue.transfers.pop_front();
                }
            }
        }
        Ok(self.serial != before)
    }

    /// The gates of the transfers that will now never end.
    pub(super) fn abandon(self) -> Vec<TaskId> {
        self.open.values().map(|transfer| transfer.gate).collect()
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        if !self.port.close() {
            std::mem::forget((std::mem::take(&mut self.messages), self.mirror.take()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{PIECE_BYTES, Part, Tile};
    use crate::graph::tile::tests::block;

    #[test]
    fn the_messages_of_a_tile_are_its_bytes_in_order() {
        for tile in [
            Tile::span(64, 1),
            Tile::span(7, 5 << 30),
            Tile::new(9, 24, 50_000, 800),
            Tile::new(1, 40 << 20, 3, 1 << 32),
            block(64, &[90, 80, 70], &[1, 2, 3], &[60, 50, 40]),
        ] {
            let (mut posted, mut next) = (0, 0);
            while posted < tile.area() {
                let part = Part::of(&tile, posted);
                assert!(part.bytes <= PIECE_BYTES);
                for run in part.runs(&tile) {
                    let expected = tile.run_from(next).unwrap();
                    assert!(run.start == expected.start && run.end <= expected.end);
                    next = run.end;
                }
                posted += part.bytes;
            }
            assert_eq!((posted, next), (tile.area(), tile.end()));
        }
    }
}
