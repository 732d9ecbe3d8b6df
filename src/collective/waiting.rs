//! Where a rank waits: it spins, sleeps, and at last names whom it has waited for.
//!
//! A sleeper counts itself and then looks again; whoever has published something then looks for
//! sleepers. A fence on each side makes one of them see the other. A rank that gives up *breaks* its
//! communicator for good, since it is out of step, and leaves its reason for the others to repeat.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use super::rank_slot::{RankSlot, State};
use super::{Comm, SharedMemory};
use crate::error::error;
use crate::os::status;
use crate::spin::{Backoff, Spin, SpinBudget, poll_until};
use crate::{Error, ErrorKind, Result, clock};

/// About what a sleep and a wake-up cost. A spin offers its processor to others as it goes.
const SPIN_BUDGET: SpinBudget = SpinBudget(60_000);
/// The time between two checks for what rings no doorbell: a request to stop, or a death.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long after its own deadline a rank still waits for one that knows better who is missing, so
/// as to report that rank's error.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// The most ranks that an error names.
const NAMED: usize = 8;
/// The first byte of a failure's text is an index into this, from `'0'`.
const KINDS: [ErrorKind; 3] = [ErrorKind::WorkerDied, ErrorKind::Timeout, ErrorKind::Cancelled];

/// When a rank gives up waiting.
#[derive(Clone, Copy, Default)]
pub struct WaitLimits<'a> {
    /// For each wait. Default: the communicator's.
    pub timeout: Option<Duration>,
    /// Asked now and then while it sleeps.
    pub should_stop: Option<&'a dyn Fn() -> bool>,
}

pub(super) fn default_timeout() -> Duration {
    let ms = std::env::var("DISTWORKER_COLLECTIVE_TIMEOUT_MS").ok().and_then(|ms| ms.parse().ok());
    Duration::from_millis(ms.filter(|&ms| ms != 0).unwrap_or(600_000))
}

/// Such as "rank 1, rank 4 and 3 more".
pub(super) fn list(names: impl Iterator<Item = String>) -> String {
    let names: Vec<_> = names.collect();
    let shown = names[..names.len().min(NAMED)].join(", ");
    if names.len() > NAMED { format!("{shown} and {} more", names.len() - NAMED) } else { shown }
}

/// The text in which a rank that gives up tells the others why.
pub(super) fn encode(why: &Error) -> String {
    let kind = KINDS.iter().position(|&kind| kind == why.kind()).unwrap_or(0);
    format!("{kind}{why}")
}

/// The reverse. Any text gives some error.
pub(super) fn decode(failure_text: &str) -> Error {
    let kind = failure_text.bytes().next().and_then(|at| KINDS.get(usize::from(at ^ b'0')));
    let text = failure_text.get(1..).unwrap_or_default();
    Error::new(kind.copied().unwrap_or(ErrorKind::WorkerDied), text)
}

pub(super) fn has_left(rank: usize, what: &dyn Display) -> Error {
    error!(WorkerDied, "rank {rank} has left without taking part in the {what}")
}

impl Comm {
    /// Wakes the peers that sleep. Call it after publishing anything that a peer may be waiting
    /// for.
    #[inline]
    pub(super) fn ring_all(&self) {
        fence(SeqCst);
        for slot in self.peers().map(|rank| self.slot(rank)) {
            if slot.sleepers.load(Relaxed) != 0 {
                slot.doorbell.word.fetch_add(1, Release);
                slot.doorbell.wake_all();
            }
        }
    }

    /// Waits until it `is_ready`, for the ranks that are late, in the call named `what`.
    #[inline]
    pub(super) fn wait(
        &self,
        limits: WaitLimits<'_>,
        what: &dyn Display,
        is_ready: impl Fn() -> bool,
        is_late: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let mut spin = Spin::new(SPIN_BUDGET);
        while !is_ready() {
            if !spin.again() {
                return self.sleep(limits, what, &is_ready, is_late, None);
            }
        }
        Ok(())
    }

    /// Like [`Comm::wait`], for a call that involves other hosts: `advance` lets MPI make progress, and
    /// gives whether the wait is over. `remote` names those on other hosts that it waits for.
    #[inline]
    pub(super) fn wait_for_hosts(
        &self,
        limits: WaitLimits<'_>,
        what: &dyn Display,
        advance: impl Fn() -> Result<bool>,
        remote: &dyn Fn() -> Vec<String>,
        is_late: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let mut spin = Spin::new(SPIN_BUDGET);
        loop {
            // What one poll of MPI receives, only the next reports, so they come in pairs.
            for _ in 0..2 {
                if advance().map_err(|why| self.give_up(why))? {
                    return Ok(());
                }
            }
            if !spin.again() {
                break;
            }
        }
        let failure = Cell::new(None);
        let is_over = || {
            let heard = self.span.as_ref().map_or(Ok(()), |span| span.notices.poll());
            heard.and_then(|()| advance()).map_err(|why| failure.set(Some(why))).unwrap_or(true)
        };
        self.sleep(limits, what, &is_over, is_late, Some(remote))?;
        failure.take().map_or(Ok(()), |why| Err(self.give_up(why)))
    }

    /// The slow part of a wait. Ranks on other hosts, which `remote` names, ring no doorbell, so with
    /// `remote` it polls.
    #[cold]
    fn sleep(
        &self,
        limits: WaitLimits<'_>,
        what: &dyn Display,
        is_ready: &dyn Fn() -> bool,
        is_late: &dyn Fn(usize) -> bool,
        remote: Option<&dyn Fn() -> Vec<String>>,
    ) -> Result<()> {
        let (own, timeout) = (self.own(), limits.timeout.unwrap_or(self.timeout));
        let (began, mut backoff) = (clock::now(), Backoff::default());
        own.sleepers.fetch_add(1, SeqCst);
        let outcome = loop {
            let rings = own.doorbell.word.load(Acquire);
            fence(SeqCst);
            let waited = Duration::from_nanos(clock::now() - began);
            let problem = self.check_whole().and_then(|()| {
                self.check_peers(what, is_late, waited >= POLL_INTERVAL)?;
                if self.is_task_stopped() || limits.should_stop.is_some_and(|it| it()) {
                    let rank = self.rank();
                    return Err(error!(Cancelled, "rank {rank} was told to stop in its {what}"));
                }
                if waited < timeout {
                    return Ok(());
                }
                let remote = remote.map_or(Vec::new(), |remote| remote());
                Err(self.timeout_error(what, is_late, remote, timeout))
            });
            if is_ready() {
                break Ok(());
            }
            if problem.is_err() {
                break problem;
            }
            let pause =
                remote.map_or(Some(POLL_INTERVAL), |_| backoff.next().map(Duration::from_nanos));
            if let Some(pause) = pause {
                own.doorbell.wait(rings, Some(pause.min(timeout - waited)));
            }
        };
        own.sleepers.fetch_sub(1, Relaxed);
        outcome.map_err(|why| self.give_up(why))
    }

    /// For a member that has left: waits until no other rank can be using its slot, or until its
    /// task is to stop. After a failed call it cannot tell what the others have yet to read, so it
    /// waits for all their calls.
    pub(super) fn wait_for_readers(&self) {
        self.ring_all();
        let has_failed = self.own().state(self.tag) == State::Broken || self.has_closed(self.rank);
        let last = self.own().read.load(Relaxed);
        let may_be_reading = |slot: &RankSlot| {
            slot.calls.load(SeqCst) != 0
                && (has_failed || slot.read.load(Acquire) < last)
                && slot.holder().0 == self.tag
        };
        let is_in_use = || self.peers().any(|rank| may_be_reading(self.slot(rank)));
        // Peers that finish a call ring no doorbell. They wait for nothing, so this is brief.
        poll_until(clock::NEVER, || self.is_task_stopped() || !is_in_use());
    }

    /// After a failure, waits until no other rank is using this one's buffers. A process may die in
    /// the middle of that, but the task is then stopped.
    pub(super) fn wait_for_peer_access(&self) {
        let are_threads = matches!(self.shared, SharedMemory::All);
        poll_until(clock::NEVER, || {
            !self.may_be_accessed() || !are_threads && self.is_task_stopped()
        });
    }

    /// A peer that has left or given up.
    #[inline]
    pub(super) fn absent_peer(&self) -> Option<usize> {
        self.peers().find(|&rank| self.slot(rank).state(self.tag) != State::Present)
    }

    fn is_task_stopped(&self) -> bool {
        // SAFETY: it is null, or the task's flag, which outlives the communicator.
        unsafe { self.stop.as_ref() }.is_some_and(|it| it.load(Relaxed) != 0)
    }

    /// The process of `rank`, if this one knows it by the same number.
    fn pid_of(&self, rank: usize) -> Option<i32> {
        let ((pid, space), own_space) = (self.slot(rank).process(), self.own().process().1);
        let is_comparable = space == own_space && (space != 0 || self.mapping.is_none());
        (pid != 0 && is_comparable).then_some(pid as i32)
    }

    /// Fails if a rank has given up, or a late one can never come. A rank that is gone is checked
    /// for lateness once more, since it may have done its part just before it went.
    fn check_peers(
        &self,
        what: &dyn Display,
        is_late: &dyn Fn(usize) -> bool,
        looks_for_dead: bool,
    ) -> Result<()> {
        if let Some(rank) = self.peers().find(|&it| self.slot(it).state(self.tag) == State::Broken)
        {
            return Err(self.absence_error(rank, what));
        }
        for rank in self.peers().filter(|&rank| is_late(rank)) {
            if self.slot(rank).state(self.tag) != State::Present && is_late(rank) {
                return Err(self.absence_error(rank, what));
            }
            // The engine tells of the death of a group's member, and knows its cause.
            if let Some(pid) =
                self.pid_of(rank).filter(|_| looks_for_dead && self.mapping.is_some())
                && status::has_ended(pid)
                && is_late(rank)
            {
                let rank = self.rank_at(rank);
                return Err(error!(WorkerDied, "rank {rank} (pid {pid}) died before the {what}"));
            }
        }
        Ok(())
    }

    /// The error for a call that needs `rank`, which has left or given up.
    #[cold]
    pub(super) fn absence_error(&self, rank: usize, what: &dyn Display) -> Error {
        match self.slot(rank).state(self.tag) {
            State::Left => has_left(self.rank_at(rank), what),
            _ => decode(&self.slot(rank).failure_text.get()),
        }
    }

    fn timeout_error(
        &self,
        what: &dyn Display,
        is_late: &dyn Fn(usize) -> bool,
        remote: Vec<String>,
        timeout: Duration,
    ) -> Error {
        let late = self.peers().filter(|&index| is_late(index)).map(|index| {
            let rank = self.rank_at(index);
            match self.pid_of(index) {
                Some(pid) if status::state(pid) == status::State::Stopped => {
                    format!("rank {rank} (pid {pid}, stopped by a signal)")
                }
                _ if self.slot(index).sleepers.load(Relaxed) != 0 => {
                    format!("rank {rank} (waiting in another call)")
                }
                _ => format!("rank {rank}"),
            }
        });
        let (rank, ms) = (self.rank(), timeout.as_millis());
        let late = Some(list(late.chain(remote))).filter(|late| !late.is_empty());
        let late = late.as_deref().unwrap_or("another thread's call on the communicator");
        error!(Timeout, "rank {rank} has waited {ms} ms in its {what} for {late}")
    }

    /// Runs `touch`, which writes memory of the other ranks and waits for nothing, unless one of
    /// them has gone. A rank that gives up meanwhile sees the access in
    /// [`Comm::may_be_accessed`], and waits for its end.
    #[inline]
    pub(super) fn access_peers(&self, what: &dyn Display, touch: impl FnOnce()) -> Result<()> {
        self.own().busy.store(1, SeqCst);
        let absent = self.absent_peer();
        if absent.is_none() {
            touch();
        }
        self.own().busy.store(0, Release);
        absent.map_or(Ok(()), |rank| Err(self.give_up(self.absence_error(rank, what))))
    }

    /// Whether this rank has given up while another is still in [`Comm::access_peers`].
    fn may_be_accessed(&self) -> bool {
        let is_busy = |slot: &RankSlot| slot.holder().0 == self.tag && slot.busy.load(SeqCst) != 0;
        self.own().state(self.tag) == State::Broken && self.peers().any(|it| is_busy(self.slot(it)))
    }

    /// Breaks the communicator.
    #[cold]
    pub(super) fn give_up(&self, why: Error) -> Error {
        if self.own().state(self.tag) == State::Present {
            self.own().failure_text.set(&encode(&why));
            self.own().leave(self.tag, State::Broken);
            self.ring_all();
            self.span.as_ref().inspect(|span| span.notices.give_up(&why));
        }
        why
    }

    /// Gives the reason, if this rank has given up a wait.
    #[inline]
    pub fn check_whole(&self) -> Result<()> {
        if self.slots.is_empty() || self.own().state(self.tag) == State::Present {
            return Ok(());
        }
        Err(self.absence_error(self.rank, &"call").within("the communicator is broken"))
    }
}
