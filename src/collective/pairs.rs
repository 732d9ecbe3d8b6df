//! Sends and receives. A sender has two cells for each receiver, which it fills in turn and the
//! receiver empties. A send ends when both are empty again, so it learns of a disagreement too.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::kernels::copy;
use super::rank_slot::{OUTBOX_BYTES, State};
use super::shape::{address_range, check_extent, lower};
use super::span::{Message, MpiMessages};
use super::{Comm, Element, WaitLimits};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// A cell begins with the count and the type of its whole message.
pub(super) type Label = [u64; 2];

/// The states of a cell. One without the communicator's tag is empty.
const FULL: u32 = 1;
/// The receiver has written its own label in the place of the sender's.
const REFUSED: u32 = 2;

/// A message to or from one rank.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Whether this rank sends it.
    pub is_send: bool,
    /// The other rank.
    pub peer: u32,
    /// The elements.
    pub buffer: *mut u8,
    /// Their number.
    pub count: u64,
    /// Their type.
    pub element: Element,
}

impl Transfer {
    fn bytes(&self) -> usize {
        self.count as usize * self.element.bytes()
    }

    fn label(&self) -> Label {
        [self.count, self.element as u64]
    }

    fn message(&self) -> Message {
        let (peer, bytes, label) = (self.peer as usize, self.bytes(), Some(self.label()));
        Message { peer, is_send: self.is_send, data: self.buffer, bytes, label }
    }
}

#[cold]
pub(super) fn disagreement((from, sent): (usize, Label), (to, expected): (usize, Label)) -> Error {
    let [sent, expected] = [sent, expected].map(|[count, element]| {
        format!("{count} of {}", lower(Element::ALL[element as usize % Element::ALL.len()]))
    });
    error!(
        InvalidArgument,
        "the ranks disagree on a message: rank {from} sends {sent} and rank {to} expects {expected}"
    )
}

/// What errors call a message.
pub(super) fn name(is_send: bool) -> &'static str {
    if is_send { "send" } else { "receive" }
}

/// The messages of one call between two ranks, in one direction.
struct PairQueue<'a> {
    comm: &'a Comm,
    /// The other rank's slot.
    peer: usize,
    is_send: bool,
    left: Cell<&'a [&'a Transfer]>,
    /// The pieces of the first message that have been put or taken.
    pieces: Cell<usize>,
    /// Whether this call holds the queue's lock, which another thread may want too.
    is_held: Cell<bool>,
}

impl PairQueue<'_> {
    /// The state of the cell for piece `index`, its bytes, and the room in them after the label.
    fn cell(&self, index: usize) -> (&AtomicU64, *mut Label, usize) {
        let Self { comm, peer, .. } = *self;
        let (from, to) = if self.is_send { (comm.rank, peer) } else { (peer, comm.rank) };
        let (slot, bytes) = (comm.slot(from), OUTBOX_BYTES / 2 / comm.size / 32 * 32);
        let start = slot.outbox.at((2 * to + index % 2) * bytes);
        (&slot.cells[to][index % 2], start.cast(), bytes - size_of::<Label>())
    }

    fn is(&self, index: usize, state: u32) -> bool {
        self.cell(index).0.load(Acquire) == self.comm.tag.with(state)
    }

    fn total(&self, message: &Transfer) -> usize {
        message.bytes().div_ceil(self.cell(0).2).max(1)
    }

    fn can_advance(&self) -> bool {
        let Some(message) = self.left.get().first() else { return false };
        if !self.is_held.get() {
            let claim = &self.comm.queue_locks[self.peer][usize::from(self.is_send)];
            self.is_held.set(!claim.swap(true, Acquire));
        }
        match self.pieces.get() {
            _ if !self.is_held.get() => false,
            next if !self.is_send => self.is(next, FULL),
            // The second piece waits until the first has been accepted.
            next @ (0 | 1) => next == 0 || !self.is(0, FULL),
            next if next < self.total(message) => !self.is(next, FULL),
            next => !self.is(next - 1, FULL),
        }
    }

    /// The rank slot of an end that has closed its exchanges, unless the peer has already done what
    /// is needed to go on with a message that has begun.
    fn closer(&self) -> Option<usize> {
        let closer = [self.comm.rank, self.peer].into_iter().find(|&it| self.comm.has_closed(it));
        closer.filter(|_| self.pieces.get() == 0 || !self.can_advance())
    }

    /// Puts or takes one piece, or ends a message.
    ///
    /// # Safety
    /// It `can_advance`, and the message's buffer is valid.
    unsafe fn advance(&self) -> Result<()> {
        let (message, index) = (self.left.get()[0], self.pieces.get());
        let (tag, own) = (self.comm.tag, (self.comm.rank() as usize, message.label()));
        let (state, label, room) = self.cell(index);
        let data = label.wrapping_add(1).cast::<u8>();
        let buffer = message.buffer.wrapping_add(index * room);
        let bytes = message.bytes().saturating_sub(index * room).min(room);
        let end = |outcome| {
            self.left.set(&self.left.get()[1..]);
            self.pieces.set(0);
            outcome
        };
        self.pieces.set(index + 1);
        // SAFETY: the cell's state gives it to this side, and the piece fits both it and the buffer.
        unsafe {
            if !self.is_send {
                let sent = label.read();
                let is_refused = sent != own.1;
                if is_refused {
                    label.write(own.1)
                } else {
                    copy(data, buffer, bytes)
                }
                let next = if is_refused { tag.with(REFUSED) } else { 0 };
                // This is not a plain store, since a sender that has failed may have passed its
                // slot to another communicator.
                let _ = state.compare_exchange(tag.with(FULL), next, Release, Relaxed);
                if is_refused {
                    return end(Err(disagreement((message.peer as usize, sent), own)));
                }
                return if index + 1 == self.total(message) { end(Ok(())) } else { Ok(()) };
            }
            if index == 1 && self.is(0, REFUSED) {
                return end(Err(disagreement(own, (message.peer as usize, self.cell(0).1.read()))));
            }
            if index == self.total(message) {
                return end(Ok(()));
            }
            label.write(own.1);
            copy(buffer, data, bytes);
        }
        state.store(tag.with(FULL), Release);
        Ok(())
    }

    fn release(&self) {
        if self.is_held.replace(false) {
            self.comm.queue_locks[self.peer][usize::from(self.is_send)].store(false, Release);
        }
    }
}

impl Comm {
    /// Makes all of `transfers` at once. Those between two ranks match in order.
    ///
    /// # Safety
    /// The buffers are valid, and nothing else writes them or reads those that receive.
    pub unsafe fn exchange(&self, transfers: &[Transfer], limits: WaitLimits<'_>) -> Result<()> {
        for (index, it) in transfers.iter().enumerate() {
            let check = || {
                let (peer, size) = (it.peer, self.size());
                ensure!(peer < size, "`peer` is {peer}, but there are {size} ranks");
                check_extent(it.count, it.element, "`count`")?;
                address_range(it.buffer.addr(), it.bytes(), "buffer")
            };
            let checked = check().map_err(|why| why.within(format_args!("transfer {index}")));
            checked.inspect_err(|why| self.refuse_exchanges(why.message()))?;
        }
        self.check_whole()?;
        let (own, mut others): (Vec<_>, Vec<_>) =
            transfers.iter().partition(|it| it.peer == self.rank());
        // SAFETY: by the contract. The other messages go on after a failure, for their peers' sake.
        let mut outcome = unsafe { self.loop_back(own) };
        if others.is_empty() {
            return outcome;
        }
        let _call = self.enter();

        others.sort_by_key(|it| (it.peer, it.is_send));
        let (mut queues, mut remote) = (Vec::new(), Vec::new());
        for messages in others.chunk_by(|a, b| (a.peer, a.is_send) == (b.peer, b.is_send)) {
            let Some(peer) = self.index_of(messages[0].peer as usize) else {
                remote.extend_from_slice(messages);
                continue;
            };
            let (is_send, left) = (messages[0].is_send, Cell::new(messages));
            // A rank that has gone may have left a cell full, but its contents can no longer be
            // trusted.
            if self.slot(peer).state(self.tag) != State::Present && !self.has_closed(peer) {
                return Err(self.give_up(self.absence_error(peer, &name(is_send))));
            }
            let (pieces, is_held) = Default::default();
            queues.push(PairQueue { comm: self, peer, is_send, left, pieces, is_held });
        }
        let span = self.span.as_deref().filter(|_| !remote.is_empty());
        let mpi_messages = span.map(|span| MpiMessages::new(self, span)).transpose();
        let mpi_messages = mpi_messages.map_err(|why| self.give_up(why))?;
        let mpi_messages = mpi_messages.map(|mut mpi_messages| {
            // SAFETY: by the contract.
            remote.iter().for_each(|it| unsafe { mpi_messages.add(it.message()) });
            RefCell::new(mpi_messages)
        });
        let open = || queues.iter().filter(|queue| !queue.left.get().is_empty());
        let is_ready = || open().any(|queue| queue.can_advance() || queue.closer().is_some());
        let is_late = |rank| open().any(|queue| queue.peer == rank && !queue.can_advance());
        loop {
            let remote = mpi_messages
                .as_ref()
                .and_then(|mpi_messages| mpi_messages.borrow().awaited().next());
            let is_send = open().next().map(|queue| queue.is_send).or(remote.map(|it| it.1));
            let Some(what) = is_send.map(name) else { break };
            if let Some(mpi_messages) = mpi_messages.as_ref().filter(|_| remote.is_some()) {
                let advance = || Ok(mpi_messages.borrow_mut().advance()? || is_ready());
                let remote = || mpi_messages.borrow().awaited_names(|rank| format!("rank {rank}"));
                self.wait_for_hosts(limits, &what, advance, &remote, &is_late)?;
            } else {
                self.wait(limits, &what, is_ready, &is_late)?;
            }
            for queue in open() {
                // If another thread has unlocked the queue because an end closed its exchanges, its
                // cells may be half used, so check for that after taking the lock.
                let can_advance = queue.can_advance();
                if let Some(closer) = queue.closer() {
                    queue.left.set(&[]);
                    outcome = outcome.and(Err(self.closed_error(closer)));
                } else if can_advance {
                    // SAFETY: by the contract.
                    outcome = outcome.and(unsafe { queue.advance() });
                }
                if queue.left.get().is_empty() {
                    queue.release();
                }
            }
            self.ring_all();
        }
        outcome.and(
            mpi_messages
                .and_then(|mpi_messages| mpi_messages.into_inner().refusal.take())
                .map_or(Ok(()), Err),
        )
    }

    /// The messages of a rank to itself.
    ///
    /// # Safety
    /// As for [`Comm::exchange`].
    unsafe fn loop_back(&self, own: Vec<&Transfer>) -> Result<()> {
        let (sends, receives): (Vec<&Transfer>, Vec<_>) =
            own.into_iter().partition(|it| it.is_send);
        let (rank, sent, received) = (self.rank() as usize, sends.len(), receives.len());
        ensure!(
            sent == received,
            "rank {rank} sends itself {sent} messages, but receives {received} in the same call"
        );
        for (send, receive) in sends.iter().zip(&receives) {
            if send.label() != receive.label() {
                return Err(disagreement((rank, send.label()), (rank, receive.label())));
            }
            if send.count != 0 {
                // SAFETY: by the contract.
                unsafe { std::ptr::copy(send.buffer, receive.buffer, send.bytes()) };
            }
        }
        Ok(())
    }
}
