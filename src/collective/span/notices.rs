//! What a rank tells the ranks of other hosts, which cannot see its slot: that it has closed its
//! exchanges, that it has left, or that it has given up.
//!
//! A notice may overtake data, so it says how many collectives and messages its sender has finished.
//! Only a call that needs more than those fails. A rank reads its notices only when a wait is long.
//!
//! Each rank sends each rank of another host exactly one *last* notice, at the latest when MPI is
//! finalised. An MPI communicator must not be freed with a message unreceived, so the notices of a
//! destroyed communicator stay in a registry until all the last ones have come.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Address, Channel};
use crate::collective::pairs;
use crate::collective::rank_slot::TEXT_BYTES;
use crate::collective::refusal::bad_exchange;
use crate::collective::waiting::{decode, default_timeout, encode, has_left};
use crate::mpi::{self, Done, Operation, Port, Session};
use crate::spin::poll_until;
use crate::{Error, Result, clock};

/// How long a rank waits for its notices to be sent. MPI may need further calls to send them.
const SEND_LIMIT: Duration = Duration::from_millis(100);

/// The kinds of notice. All but the first are last ones.
const CLOSED: u64 = 0;
const LEFT: u64 = 1;
const BROKEN: u64 = 2;

/// The tokens of requests.
const SENT: u64 = 0;
const RECEIVED: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Notice {
    from: u64,
    kind: u64,
    collectives: u64,
    /// The finished messages that the addressee has received from the sender, and sent to it.
    messages: [u64; 2],
    text: [u8; TEXT_BYTES],
}

impl Notice {
    const EMPTY: Self =
        Self { from: 0, kind: 0, collectives: 0, messages: [0; 2], text: [0; TEXT_BYTES] };

    fn bytes(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(ptr::from_mut(self).cast(), size_of::<Self>())
    }

    /// The error of the call `what`, which needs the sender.
    fn error(&self, what: &dyn std::fmt::Display) -> Error {
        let text = String::from_utf8_lossy(&self.text);
        match (self.kind, text.trim_end_matches('\0')) {
            (CLOSED, reason) => bad_exchange(self.from as usize, reason),
            (LEFT, _) => has_left(self.from as usize, what),
            (_, failure_text) => decode(failure_text),
        }
    }
}

/// The memory that MPI is given.
struct Buffers {
    incoming: Box<Notice>,
    outgoing: Vec<Vec<Notice>>,
}

struct NoticeState {
    port: Port,
    buffers: ManuallyDrop<Buffers>,
    is_listening: bool,
    /// The sends that have not ended.
    sending: usize,
    has_sent_last: bool,
    /// The ranks whose last notice has not come.
    awaited: usize,
    received_notices: Vec<Notice>,
}

impl Drop for NoticeState {
    fn drop(&mut self) {
        if self.port.close() {
            // SAFETY: MPI has let go of them, and they are not used again.
            unsafe { ManuallyDrop::drop(&mut self.buffers) }
        }
    }
}

pub(in crate::collective) struct Notices {
    session: Arc<Session>,
    rank: usize,
    own: Address,
    /// The ranks of the other hosts.
    others: Vec<(usize, Address)>,
    /// The collectives that this rank has finished.
    collectives: AtomicU64,
    /// By rank, the messages that it has finished receiving from that rank, and sending to it.
    messages: Box<[[AtomicU64; 2]]>,
    has_received: AtomicBool,
    state: Mutex<NoticeState>,
}

/// All that have yet to send or receive a last notice.
static OPEN: Mutex<Vec<Arc<Notices>>> = Mutex::new(Vec::new());

/// Drops those that have nothing more to do.
fn sweep(open: &mut Vec<Arc<Notices>>) {
    open.retain(|notices| {
        let Ok(mut state) = notices.state.try_lock() else { return true };
        let is_finished = |it: &NoticeState| it.awaited == 0 && it.sending == 0;
        !state.has_sent_last || (notices.progress(&mut state).is_ok() && !is_finished(&state))
    });
}

/// Leaves the communicators that are still open, and takes the last notices of all. `MPI_Finalize`
/// waits for the other ranks in any case.
fn before_finalising() {
    // A thread that holds one of these locks may be waiting for MPI, which this thread holds.
    let Ok(mut open) = OPEN.try_lock() else { return };
    open.retain(|notices| {
        notices.state.try_lock().map(|mut it| notices.send(&mut it, LEFT, "")).is_ok()
    });
    poll_until(clock::after(default_timeout()), || {
        sweep(&mut open);
        open.is_empty()
    });
}

impl Notices {
    /// For `rank` of `size`, which must call [`Notices::leave`] in the end.
    pub(super) fn open(
        session: &Arc<Session>,
        (rank, own): (usize, Address),
        size: usize,
        others: Vec<(usize, Address)>,
    ) -> Result<Arc<Self>> {
        let buffers = Buffers { incoming: Box::new(Notice::EMPTY), outgoing: Vec::new() };
        let state = NoticeState {
            port: Port::new(session)?,
            buffers: ManuallyDrop::new(buffers),
            is_listening: false,
            sending: 0,
            has_sent_last: false,
            awaited: others.len(),
            received_notices: Vec::new(),
        };
        let notices = Arc::new(Self {
            session: session.clone(),
            rank,
            own,
            others,
            collectives: AtomicU64::new(0),
            messages: (0..size).map(|_| Default::default()).collect(),
            has_received: AtomicBool::new(false),
            state: Mutex::new(state),
        });
        mpi::call_before_finalising(before_finalising);
        OPEN.lock().unwrap_or_else(PoisonError::into_inner).push(notices.clone());
        Ok(notices)
    }

    fn state(&self) -> MutexGuard<'_, NoticeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only the thread that has locked `Comm::step` calls this.
    #[inline]
    pub(super) fn count_collective(&self) {
        self.collectives.store(self.collectives.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn count_message(&self, peer: usize, is_send: bool) {
        self.messages[peer][usize::from(is_send)].fetch_add(1, Relaxed);
    }

    pub(in crate::collective) fn close_exchanges(&self, reason: &str) {
        self.send(&mut self.state(), CLOSED, reason);
    }

    /// Messages may be left under way, so MPI cannot be finalised after this.
    pub(in crate::collective) fn give_up(&self, why: &Error) {
        self.session.abandon();
        self.send(&mut self.state(), BROKEN, &encode(why));
    }

    pub(super) fn leave(&self) {
        self.send(&mut self.state(), LEFT, "");
        sweep(&mut OPEN.lock().unwrap_or_else(PoisonError::into_inner));
    }

    /// If MPI itself fails here, the other ranks are left to their timeouts.
    fn send(&self, state: &mut NoticeState, kind: u64, text: &str) {
        if state.has_sent_last {
            return;
        }
        state.has_sent_last = kind != CLOSED;
        self.keep_session_unless_clean(kind);
        let (from, collectives) = (self.rank as u64, self.collectives.load(Relaxed));
        let text = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0));
        let notices = self.others.iter().map(|&(peer, _)| {
            let [received, sent] = self.messages[peer].each_ref().map(|it| it.load(Relaxed));
            Notice { from, kind, collectives, messages: [sent, received], text }
        });
        let outgoing = state.buffers.outgoing.push_mut(notices.collect());
        for (notice, (_, to)) in outgoing.iter_mut().zip(&self.others) {
            let tag = to.tag(Channel::Notice);
            // SAFETY: the `NoticeState` keeps the notice for as long as MPI may read it.
            let posted =
                unsafe { state.port.post(Operation::Send, to.process, tag, notice.bytes(), SENT) };
            state.sending += usize::from(posted.is_ok());
        }
        poll_until(clock::after(SEND_LIMIT), || {
            self.progress(state).is_err() || state.sending == 0
        });
    }

    /// After a failure, a message may lie unreceived in the MPI communicator.
    fn keep_session_unless_clean(&self, kind: u64) {
        if kind != LEFT {
            self.session.keep();
        }
    }

    /// Lets the sends make progress, and takes the notices that have come.
    fn progress(&self, state: &mut NoticeState) -> Result<()> {
        let mut ended = Vec::new();
        loop {
            if !state.is_listening && state.awaited != 0 {
                let (tag, room) = (self.own.tag(Channel::Notice), state.buffers.incoming.bytes());
                // SAFETY: the `NoticeState` keeps the room, and reads it only when the receive has
                // ended.
                unsafe {
                    state.port.post(Operation::Receive, Port::ANY_PEER, tag, room, RECEIVED)
                }?;
                state.is_listening = true;
            }
            state.port.poll(&mut ended)?;
            if ended.is_empty() {
                return Ok(());
            }
            for Done { token, .. } in ended.drain(..) {
                if token == SENT {
                    state.sending -= 1;
                    continue;
                }
                let notice = *state.buffers.incoming;
                self.keep_session_unless_clean(notice.kind);
                state.is_listening = false;
                state.awaited -= usize::from(notice.kind != CLOSED);
                state.received_notices.push(notice);
                self.has_received.store(true, Release);
            }
        }
    }

    /// Takes the notices that have come.
    pub(in crate::collective) fn poll(&self) -> Result<()> {
        self.progress(&mut self.state())
    }

    /// Fails if a rank is known to have gone without finishing the present collective, `what`.
    #[inline]
    pub(in crate::collective) fn check_collective(
        &self,
        what: &dyn std::fmt::Display,
    ) -> Result<()> {
        if !self.has_received.load(Acquire) {
            return Ok(());
        }
        let (finished, state) = (self.collectives.load(Relaxed), self.state());
        let fatal = state
            .received_notices
            .iter()
            .find(|it| it.kind != CLOSED && it.collectives <= finished);
        fatal.map_or(Ok(()), |notice| Err(notice.error(what)))
    }

    /// Why `peer` will never finish the present message, if that is known. It is an error if the peer
    /// has gone, and a value if it has only closed its exchanges.
    pub(super) fn check_message(&self, peer: usize, is_send: bool) -> Result<Option<Error>> {
        if !self.has_received.load(Acquire) {
            return Ok(None);
        }
        let side = usize::from(is_send);
        let (finished, state) = (self.messages[peer][side].load(Relaxed), self.state());
        let is_fatal = |it: &&Notice| it.from == peer as u64 && it.messages[side] <= finished;
        let Some(notice) = state.received_notices.iter().find(is_fatal) else { return Ok(None) };
        let why = notice.error(&pairs::name(is_send));
        if notice.kind == CLOSED { Ok(Some(why)) } else { Err(why) }
    }
}
