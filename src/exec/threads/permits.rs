//! Who may run thread tasks, and the protocol by which threads sleep and wake.
//!
//! There are `num_threads` *permits*, and only a thread with a permit runs a task. A pool thread
//! gets one when it is woken; a helping caller borrows a free one; a task that blocks lends its
//! own. A free permit goes first to a *claimant* (a task that resumes, or a thread with pinned
//! work), then to a group of threads (a *gang*), then to a caller that has asked, and last to a
//! parked thread, which looks for work.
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
//! A caller that is submitting needs a CPU, and will soon want a permit. While such a caller is
//! *present*, a wake-up that would take the last CPU is *deferred*: `wakeable` is cleared and
//! `alarm` wakes the supervisor. The supervisor calls [`Permits::tick`] a moment later, which sets
//! `wakeable` again as in case 2.
//!
//! The last member of a gang is deferred likewise, with its permit and its thread set aside. A caller
//! that waits for the gang runs that member itself, so that no thread has to be woken.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use super::Reservation;
use super::gangs::{Gangs, Shape};
use crate::clock::{self, NEVER};
use crate::sync::{AtomicU32, Futex, Mutex, MutexGuard, fence};

/// Why a thread was woken. `S` is a permit, and `M` a member of a group.
pub(crate) enum Grant<S, M> {
    /// To look for work. It is counted as searching.
    Search(S),
    /// It was a claimant, and now has its permit.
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

/// The values of a parker's futex.
const AWAKE: u32 = 0;
const GRANTED: u32 = 1;
const ASLEEP: u32 = 2;

impl<S, M> Parker<S, M> {
    pub(crate) fn new(index: usize) -> Arc<Self> {
        Arc::new(Self { index, futex: Futex::default(), grant: Mutex::new(None) })
    }

    fn give(&self, grant: Grant<S, M>) {
        *self.grant.lock() = Some(grant);
        if self.futex.word.swap(GRANTED, Release) == ASLEEP {
            self.futex.wake_all();
        }
    }

    /// Whether [`Parker::sleep`] would return at once.
    pub(crate) fn has_grant(&self) -> bool {
        self.futex.word.load(Relaxed) == GRANTED
    }

    pub(crate) fn sleep(&self) -> Grant<S, M> {
        while self.futex.word.swap(ASLEEP, Acquire) != GRANTED {
            self.futex.wait(ASLEEP, None);
        }
        self.futex.word.store(AWAKE, Relaxed);
        self.grant.lock().take().expect("it was granted")
    }
}

/// A member of a gang that has started, and the thread that runs it unless a caller does.
pub(crate) struct DeferredMember<S, M> {
    pub(crate) member: M,
    pub(crate) permit: S,
    pub(crate) parker: Arc<Parker<S, M>>,
}

struct State<S, M> {
    free: Vec<S>,
    /// The last to park is the first to be woken: its cache is the warmest. One that has not run is
    /// the last.
    parked: Vec<Arc<Parker<S, M>>>,
    claimants: VecDeque<Arc<Parker<S, M>>>,
    gangs: Gangs<M>,
    /// Set while the first gang has to wait. It says when free permits are kept for that gang.
    reservation: Option<Reservation>,
    /// When the supervisor will next advance the reservation.
    next_advance: u64,
    askers: usize,
    deferred: bool,
    deferred_member: Option<DeferredMember<S, M>>,
    /// Whether a `tick` is due without another alarm.
    ticking: bool,
    quit: bool,
}

impl<S, M> State<S, M> {
    /// Whether free permits are kept for someone who comes before a caller.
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

    /// If it leaves fewer permits free than `caller_needs`, the last member is deferred.
    fn start_gang(&mut self, shape: Shape, caller_needs: usize) {
        for (rank, member) in self.gangs.pop(shape).into_iter().enumerate() {
            let parker = match shape.first {
                Some(first) => self.unpark(first + rank),
                None => self.parked.pop(),
            };
            let (parker, permit) = parker.zip(self.free.pop()).expect("it fits");
            let is_deferred = rank + 1 == shape.size
                && self.free.len() < caller_needs
                && shape.first.is_none()
                && self.deferred_member.is_none();
            if is_deferred {
                (self.deferred, self.deferred_member) =
                    (true, Some(DeferredMember { member, permit, parker }));
            } else {
                parker.give(Grant::Member(permit, member));
            }
        }
    }

    fn start_deferred_member(&mut self) {
        if let Some(DeferredMember { member, permit, parker }) = self.deferred_member.take() {
            parker.give(Grant::Member(permit, member));
        }
    }

    /// Ends the deferral of wake-ups. True if there was one.
    fn end_deferral(&mut self) -> bool {
        self.start_deferred_member();
        std::mem::take(&mut self.deferred)
    }

    /// Starts the gangs that have enough permits and parked threads. Later gangs may overtake the
    /// first, except while `reservation` keeps the permits for it. Returns true if the supervisor
    /// must be woken to time a new reservation. In a stream of gangs it is due anyway.
    fn serve_gangs(&mut self, caller_needs: usize) -> bool {
        while let Some(first) = self.gangs.first(|_| true) {
            if self.fits(first) {
                self.start_gang(first, caller_needs);
                self.reservation = None;
                continue;
            }
            let Some(reservation) = &self.reservation else {
                let now = clock::now();
                let ends = self.reservation.insert(Reservation::new(now)).advance(now);
                let is_sooner = ends < self.next_advance;
                self.next_advance = self.next_advance.min(ends);
                return is_sooner;
            };
            match self.gangs.first(|shape| !reservation.holding() && self.fits(shape)) {
                Some(later) => self.start_gang(later, caller_needs),
                None => return false,
            }
        }
        self.reservation = None;
        false
    }
}

/// What threads read between tasks without taking the lock. It is written only when a permit
/// changes owner.
#[derive(Default)]
struct Flags {
    wakeable: AtomicU32,
    /// Whether `wakeable` is set and a wake-up would not be deferred. Only a hint.
    spare: AtomicU32,
    /// Whether somebody waits for a permit, so that a thread that has one should give it up.
    wanted: AtomicU32,
    /// Whether free permits are being kept for a gang. Only a hint.
    gathering: AtomicU32,
    /// Whether a member is deferred. Only a hint.
    has_member: AtomicU32,
    present: AtomicU32,
}

/// The permits and the parked threads. In each method, `has_work` says whether any queue that all
/// threads serve holds a task.
pub(crate) struct Permits<S, M> {
    state: CachePadded<Mutex<State<S, M>>>,
    flags: CachePadded<Flags>,
    searching: CachePadded<AtomicU32>,
    /// With no more free permits than this, the next thread would take a present caller's CPU.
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
            next_advance: NEVER,
            askers: 0,
            deferred: false,
            deferred_member: None,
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
            (&flags.gathering, state.reservation.as_ref().is_some_and(Reservation::holding)),
            (&flags.has_member, state.deferred_member.is_some()),
        ] {
            if flag.load(Relaxed) != u32::from(value) {
                flag.store(value.into(), Relaxed);
            }
        }
    }

    /// Grants the free permits to claimants and gangs after a change of `state`, unlocks, and wakes
    /// a parked thread if tasks are queued.
    fn grant_and_unlock(
        &self,
        mut state: MutexGuard<'_, State<S, M>>,
        has_work: impl Fn() -> bool,
    ) {
        state.serve_claimants();
        let caller_needs = if self.caller_is_present() { self.crowded_at } else { 0 };
        let mut alarm = state.serve_gangs(caller_needs);
        alarm |= state.deferred && !std::mem::replace(&mut state.ticking, true);
        if state.quit {
            state.end_deferral();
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

    /// Must be called after a task has been queued. Wakes a thread for it if none is searching.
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

    /// Counts a thread that has a permit as searching. Returns the number of other searchers.
    pub(crate) fn begin_search(&self) -> u32 {
        self.searching.fetch_add(1, Relaxed)
    }

    pub(crate) fn end_search(&self, has_work: impl Fn() -> bool) {
        if self.searching.fetch_sub(1, Relaxed) == 1 {
            self.look_again(has_work);
        }
    }

    /// Ends a search that found nothing. The thread must call [`Permits::park`] next, which looks
    /// at the queues again.
    pub(crate) fn abandon_search(&self) {
        self.searching.fetch_sub(1, Relaxed);
    }

    /// Whether a thread sleeps that could start on a task at once, beside a caller.
    #[inline]
    pub(crate) fn has_spare(&self) -> bool {
        self.flags.spare.load(Relaxed) != 0
    }

    /// Whether a thread is looking for work, and so needs no wake-up. Only a hint.
    #[inline]
    pub(crate) fn has_searcher(&self) -> bool {
        self.searching.load(Relaxed) != 0
    }

    /// The number of permits that no thread has.
    pub(crate) fn free_permits(&self) -> usize {
        self.state.lock().free.len()
    }

    /// Whether somebody is waiting for a permit.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.flags.wanted.load(Relaxed) != 0
    }

    /// Whether a gang is waiting for more threads to park.
    pub(crate) fn awaits_gang(&self) -> bool {
        self.flags.gathering.load(Relaxed) != 0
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
        let place = if permit.is_some() { state.parked.len() } else { 0 };
        state.free.extend(permit);
        // Checked under the lock: `summon` queues a pinned task and then looks for the thread under
        // this lock, so one of the two sees the other.
        match has_pinned_work() && !state.quit {
            true => state.claimants.push_back(parker.clone()),
            false => state.parked.insert(place, parker.clone()),
        }
        self.grant_and_unlock(state, has_work);
    }

    /// Must be called after a task has been pinned to thread `index`. If that thread is parked, it
    /// becomes a claimant.
    pub(crate) fn summon(&self, index: usize) {
        let mut state = self.state.lock();
        if let Some(parker) = state.unpark(index) {
            state.claimants.push_back(parker);
            self.grant_and_unlock(state, || false);
        }
    }

    /// Takes a free permit for a helping caller. `asked` says that the caller has a request from
    /// [`Permits::ask`] open; getting a permit ends that request.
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

    /// Asks that a pool thread leave its permit to the caller, or withdraws that.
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

    /// Waits for a permit for a task that resumes. It is served before any task that has not
    /// started.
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
            _ => unreachable!("a claimant is granted a permit"),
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

    /// Whether [`Permits::take_member`] is worth a call.
    #[inline]
    pub(crate) fn has_member(&self) -> bool {
        self.flags.has_member.load(Relaxed) != 0
    }

    /// Takes the deferred member for a caller, if it `suits`. The caller must [park](Permits::park) the
    /// thread again. A member that does not suit is started on its thread.
    pub(crate) fn take_member(
        &self,
        suits: impl FnOnce(&M) -> bool,
    ) -> Option<DeferredMember<S, M>> {
        let mut state = self.state.lock();
        let taken = state.deferred_member.take_if(|it| suits(&it.member));
        state.start_deferred_member();
        self.publish(&state);
        taken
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
        state.end_deferral();
        self.grant_and_unlock(state, has_work);
    }

    /// Whether a wake-up has been deferred and a `tick` is due.
    pub(crate) fn is_ticking(&self) -> bool {
        self.state.lock().ticking
    }

    /// Looks at a deferred wake-up again; it may be deferred anew.
    pub(crate) fn tick(&self, has_work: impl Fn() -> bool) {
        let mut state = self.state.lock();
        state.ticking = state.end_deferral();
        self.grant_and_unlock(state, has_work);
    }

    /// Advances the reservation of a waiting gang to `now`. Returns the time of its next change.
    pub(crate) fn advance_reservation(&self, now: u64, has_work: impl Fn() -> bool) -> u64 {
        let mut state = self.state.lock();
        let Some(next) = state.reservation.as_mut().map(|reservation| reservation.advance(now))
        else {
            // One that is still ahead is kept, for the next gang.
            state.next_advance = if state.next_advance > now { state.next_advance } else { NEVER };
            return state.next_advance;
        };
        state.next_advance = next;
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
