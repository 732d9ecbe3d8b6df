//! Who may run thread tasks, and the protocol by which threads sleep and wake.
//!
//! There are `num_threads` *seats*, and only a thread with a seat runs a task. Pool threads get one
//! when they are woken; a helping caller borrows a free one; a task that blocks lends its own. A
//! free seat goes first to a *claimant* (a task that resumes, a thread with pinned work), then to a
//! group, then to a caller that has asked, and last to a parked thread, to look for work.
//!
//! # No wake-up is lost
//!
//! Whoever queues a task calls [`Permits::notify`]: fence, then wake a thread if `wakeable` is set
//! and nobody is searching. It does nothing in two cases, and each has somebody who will look:
//!
//! 1. Somebody is searching. The last searcher to stop lowers the count, fences and looks at the
//!    queues. The fences are ordered, so either it sees the task or the notifier saw the zero.
//! 2. `wakeable` is clear. It is only ever set in `grant_and_unlock`, which then fences and looks likewise.
//!
//! A spare wake-up is harmless, and a task may be seen by both sides.
//!
//! # The caller's CPU
//!
//! A caller that is submitting needs a CPU, and will soon want a seat. While one is *present*, a
//! wake-up that would take the last CPU is *deferred*: `wakeable` is cleared and the alarm rings.
//! Whoever hears it calls [`Permits::tick`] a moment later, which is case 2 again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use super::Reservation;
use super::gangs::{Gangs, Shape};
use crate::clock::{self, NEVER};
use crate::sync::{AtomicU32, Futex, Mutex, MutexGuard, fence};

/// Why a thread was woken. `S` is a seat, and `M` a member of a group.
pub(crate) enum Grant<S, M> {
    /// To look for work. It is counted as searching.
    Search(S),
    /// It claimed a seat.
    Permit(S),
    Member(S, M),
    Quit,
}

/// Where one thread sleeps.
pub(crate) struct Parker<S, M> {
    pub(crate) index: usize,
    futex: Futex,
    grant: Mutex<Option<Grant<S, M>>>,
}

impl<S, M> Parker<S, M> {
    pub(crate) fn new(index: usize) -> Arc<Self> {
        Arc::new(Self { index, futex: Futex::default(), grant: Mutex::new(None) })
    }

    fn give(&self, grant: Grant<S, M>) {
        *self.grant.lock() = Some(grant);
        self.futex.word.fetch_add(1, Release);
        self.futex.wake_all();
    }

    pub(crate) fn sleep(&self) -> Grant<S, M> {
        loop {
            let count = self.futex.word.load(Acquire);
            if let Some(grant) = self.grant.lock().take() {
                return grant;
            }
            self.futex.wait(count, None);
        }
    }
}

struct State<S, M> {
    free: Vec<S>,
    /// The last to park is the first to be woken: its cache is the warmest.
    parked: Vec<Arc<Parker<S, M>>>,
    claimants: VecDeque<Arc<Parker<S, M>>>,
    gangs: Gangs<M>,
    /// Those of the first gang, while it has to wait.
    reservation: Option<Reservation>,
    askers: usize,
    deferred: bool,
    /// Whether a `tick` is due without another alarm.
    ticking: bool,
    quit: bool,
}

impl<S, M> State<S, M> {
    /// Whether free seats are kept for someone who comes before a caller.
    fn is_reserved(&self) -> bool {
        self.quit
            || !self.claimants.is_empty()
            || self.reservation.as_ref().is_some_and(Reservation::holding)
    }

    fn is_wakeable(&self) -> bool {
        !self.deferred
            && !self.is_reserved()
            && self.free.len() > self.askers
            && !self.parked.is_empty()
    }

    fn is_wanted(&self) -> bool {
        self.is_reserved() || self.askers > self.free.len()
    }

    fn unpark(&mut self, index: usize) -> Option<Arc<Parker<S, M>>> {
        let at = self.parked.iter().position(|parker| parker.index == index)?;
        Some(self.parked.remove(at))
    }

    fn serve_claimants(&mut self) {
        while !self.free.is_empty()
            && let Some(claimant) = self.claimants.pop_front()
        {
            claimant.give(Grant::Permit(self.free.pop().expect("one is free")));
        }
    }

    fn fits(&self, Shape { size, first }: Shape) -> bool {
        let suits = |parker: &&Arc<Parker<S, M>>| {
            first.is_none_or(|first| (first..first + size).contains(&parker.index))
        };
        self.free.len() >= size && self.parked.iter().filter(suits).take(size).count() == size
    }

    fn start_gang(&mut self, shape: Shape) {
        for (rank, member) in self.gangs.pop(shape).into_iter().enumerate() {
            let parker = match shape.first {
                Some(first) => self.unpark(first + rank),
                None => self.parked.pop(),
            };
            let (parker, permit) = parker.zip(self.free.pop()).expect("it fits");
            parker.give(Grant::Member(permit, member));
        }
    }

    /// Starts the gangs that fit. Others pass the first one except while seats are kept for it.
    /// True if the first one has only now begun to wait.
    fn serve_gangs(&mut self) -> bool {
        while let Some(first) = self.gangs.first(|_| true) {
            if self.fits(first) {
                self.start_gang(first);
                self.reservation = None;
                continue;
            }
            let Some(reservation) = &self.reservation else {
                self.reservation = Some(Reservation::new(clock::now()));
                return true;
            };
            match self.gangs.first(|shape| !reservation.holding() && self.fits(shape)) {
                Some(later) => self.start_gang(later),
                None => return false,
            }
        }
        self.reservation = None;
        false
    }
}

/// Read between tasks, and written only when a seat changes hands.
#[derive(Default)]
struct Flags {
    wakeable: AtomicU32,
    /// Whether a wake-up would not be deferred either. Only a hint.
    spare: AtomicU32,
    /// Whether a seated thread should offer its seat.
    wanted: AtomicU32,
    present: AtomicU32,
}

/// Each `has_work` says whether any queue that all threads serve holds a task.
pub(crate) struct Permits<S, M> {
    state: CachePadded<Mutex<State<S, M>>>,
    flags: CachePadded<Flags>,
    searching: CachePadded<AtomicU32>,
    /// With no more free seats than this, the next thread would take a present caller's CPU.
    crowded_at: usize,
    alarm: Box<dyn Fn() + Send + Sync>,
}

impl<S, M> Permits<S, M> {
    pub(crate) fn new(free: Vec<S>, cpus: usize, alarm: Box<dyn Fn() + Send + Sync>) -> Self {
        let crowded_at = free.len().saturating_sub(cpus.saturating_sub(1).max(1));
        let state = State {
            free,
            parked: Vec::new(),
            claimants: VecDeque::new(),
            gangs: Gangs::default(),
            reservation: None,
            askers: 0,
            deferred: false,
            ticking: false,
            quit: false,
        };
        let (flags, searching) = Default::default();
        Self { state: CachePadded::new(Mutex::new(state)), flags, searching, crowded_at, alarm }
    }

    fn publish(&self, state: &State<S, M>) {
        let (flags, is_wakeable) = (&self.flags, state.is_wakeable());
        for (flag, value) in [
            (&flags.wakeable, is_wakeable),
            (&flags.spare, is_wakeable && state.free.len() > self.crowded_at),
            (&flags.wanted, state.is_wanted()),
        ] {
            if flag.load(Relaxed) != u32::from(value) {
                flag.store(value.into(), Relaxed);
            }
        }
    }

    /// Hands out the free seats after a change, and unlocks.
    fn grant_and_unlock(
        &self,
        mut state: MutexGuard<'_, State<S, M>>,
        has_work: impl Fn() -> bool,
    ) {
        state.serve_claimants();
        let alarm = state.serve_gangs();
        if state.quit {
            state.parked.drain(..).for_each(|parker| parker.give(Grant::Quit));
        }
        self.publish(&state);
        drop(state);
        if alarm {
            (self.alarm)();
        }
        self.look_again(has_work);
    }

    fn look_again(&self, has_work: impl Fn() -> bool) {
        fence(SeqCst);
        if self.flags.wakeable.load(Relaxed) != 0 && has_work() {
            self.wake_one();
        }
    }

    /// Follows the queueing of a task.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.flags.wakeable.load(Relaxed) != 0 && self.searching.load(Relaxed) == 0 {
            self.wake_one();
        }
    }

    #[cold]
    fn wake_one(&self) {
        let mut state = self.state.lock();
        if !state.is_wakeable() || self.searching.load(Relaxed) != 0 {
            return;
        }
        if self.caller_is_present() && state.free.len() <= self.crowded_at {
            state.deferred = true;
            self.publish(&state);
            if !std::mem::replace(&mut state.ticking, true) {
                drop(state);
                (self.alarm)();
            }
        } else if let Some((parker, permit)) = state.parked.pop().zip(state.free.pop()) {
            self.searching.fetch_add(1, Relaxed);
            self.publish(&state);
            drop(state);
            parker.give(Grant::Search(permit));
        }
    }

    /// Counts a seated thread as searching, and gives the number of the others.
    pub(crate) fn begin_search(&self) -> u32 {
        self.searching.fetch_add(1, Relaxed)
    }

    pub(crate) fn end_search(&self, has_work: impl Fn() -> bool) {
        if self.searching.fetch_sub(1, Relaxed) == 1 {
            self.look_again(has_work);
        }
    }

    /// Ends a search in vain. [`Permits::park`] must follow, and looks again.
    pub(crate) fn abandon_search(&self) {
        self.searching.fetch_sub(1, Relaxed);
    }

    /// Whether a thread sleeps that could start on a task at once, beside a caller.
    #[inline]
    pub(crate) fn has_spare(&self) -> bool {
        self.flags.spare.load(Relaxed) != 0
    }

    /// The number of seats that no thread has.
    pub(crate) fn free_permits(&self) -> usize {
        self.state.lock().free.len()
    }

    /// Whether somebody is waiting for a seat.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.flags.wanted.load(Relaxed) != 0
    }

    /// Gives up `permit`, if any, and enters the thread as parked; it then calls [`Parker::sleep`].
    pub(crate) fn park(
        &self,
        parker: &Arc<Parker<S, M>>,
        permit: Option<S>,
        has_pinned_work: impl Fn() -> bool,
        has_work: impl Fn() -> bool,
    ) {
        let mut state = self.state.lock();
        state.free.extend(permit);
        // Looked at under the lock, as `summon` looks for the thread after it has queued the task.
        match has_pinned_work() && !state.quit {
            true => state.claimants.push_back(parker.clone()),
            false => state.parked.push(parker.clone()),
        }
        self.grant_and_unlock(state, has_work);
    }

    /// Follows the queueing of a task for thread `index` alone.
    pub(crate) fn summon(&self, index: usize) {
        let mut state = self.state.lock();
        if let Some(parker) = state.unpark(index) {
            state.claimants.push_back(parker);
            self.grant_and_unlock(state, || false);
        }
    }

    /// A free seat for a helping caller. One that has called [`Permits::ask`] says so, and is no
    /// longer asking if it gets a seat.
    pub(crate) fn borrow(&self, asked: bool) -> Option<S> {
        let mut state = self.state.lock();
        if state.is_reserved() {
            return None;
        }
        let permit = state.free.pop()?;
        state.askers -= usize::from(asked);
        self.publish(&state);
        Some(permit)
    }

    /// Asks that a pool thread leave its seat to the caller, or withdraws that.
    pub(crate) fn ask(&self, asking: bool, has_work: impl Fn() -> bool) {
        let mut state = self.state.lock();
        state.askers = if asking { state.askers + 1 } else { state.askers - 1 };
        self.grant_and_unlock(state, has_work);
    }

    pub(crate) fn give_back(&self, permit: S, has_work: impl Fn() -> bool) {
        let mut state = self.state.lock();
        state.free.push(permit);
        self.grant_and_unlock(state, has_work);
    }

    /// Waits for a seat, ahead of all that have not started.
    pub(crate) fn claim(&self) -> S {
        let mut state = self.state.lock();
        if let Some(permit) = state.free.pop() {
            self.publish(&state);
            return permit;
        }
        let parker = Parker::new(usize::MAX);
        state.claimants.push_back(parker.clone());
        self.grant_and_unlock(state, || false);
        match parker.sleep() {
            Grant::Permit(permit) => permit,
            _ => unreachable!("a claimant is granted a seat"),
        }
    }

    pub(crate) fn add_gang(
        &self,
        members: Vec<M>,
        first: Option<usize>,
        priority: i32,
        has_work: impl Fn() -> bool,
    ) {
        let mut state = self.state.lock();
        state.gangs.push(members, first, priority);
        self.grant_and_unlock(state, has_work);
    }

    /// Removes the waiting gangs that `unwanted` picks by a member, and gives their members.
    pub(crate) fn purge_gangs(
        &self,
        unwanted: impl Fn(&M) -> bool,
        has_work: impl Fn() -> bool,
    ) -> Vec<M> {
        let mut state = self.state.lock();
        let gone = state.gangs.purge(unwanted);
        self.grant_and_unlock(state, has_work);
        gone
    }

    #[inline]
    pub(crate) fn caller_is_present(&self) -> bool {
        self.flags.present.load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn caller_arrives(&self) {
        if !self.caller_is_present() {
            self.flags.present.store(1, Relaxed);
        }
    }

    /// The caller is going to sleep, or has not been seen for a while.
    pub(crate) fn caller_leaves(&self, has_work: impl Fn() -> bool) {
        let mut state = self.state.lock();
        self.flags.present.store(0, Relaxed);
        state.deferred = false;
        self.grant_and_unlock(state, has_work);
    }

    /// Whether a wake-up has been deferred and a `tick` is due.
    pub(crate) fn is_ticking(&self) -> bool {
        self.state.lock().ticking
    }

    /// Looks at a deferred wake-up again; it may be deferred anew.
    pub(crate) fn tick(&self, has_work: impl Fn() -> bool) {
        let mut state = self.state.lock();
        state.ticking = std::mem::take(&mut state.deferred);
        self.grant_and_unlock(state, has_work);
    }

    /// Moves the turns of a waiting gang on to `now`, and gives the time of their next change.
    pub(crate) fn advance_reservation(&self, now: u64, has_work: impl Fn() -> bool) -> u64 {
        let mut state = self.state.lock();
        let Some(next) = state.reservation.as_mut().map(|reservation| reservation.advance(now))
        else {
            return NEVER;
        };
        self.grant_and_unlock(state, has_work);
        next
    }

    /// While set, every thread that parks is told to quit.
    pub(crate) fn set_quit(&self, quit: bool) {
        let mut state = self.state.lock();
        state.quit = quit;
        self.grant_and_unlock(state, || false);
    }
}
