//! Who may run thread tasks, and the protocol by which threads sleep and wake.
//!
//! There are `num_threads` *permits*, and only a thread with a permit runs a task. A pool thread
//! gets one when it is woken; a helping caller borrows a free one; a task that blocks lends its
//! own. A free permit goes first to a *claimant* (a task that resumes, or a thread with pinned
//! work), then to a group of threads (a *gang*), then to a caller that has asked, and last to a
//! parked thread, which looks for work.
//!
//! The free permits and the parked threads are the *supply*, which has no lock. Claimants and gangs are the
//! *demand*, which has a lock and is summed up in `flags`. Parking, waking a thread, borrowing and giving
//! back take no lock, unless there is a demand or a wake-up has to be deferred.
//!
//! # No wake-up is lost
//!
//! Whoever queues a task calls [`Permits::notify`]: fence, then wake a thread if one is *wakeable*
//! and nobody is searching. It does nothing in two cases, and each has somebody who will look:
//!
//! 1. Somebody is searching. The last searcher to stop lowers the count, fences and looks at the
//!    queues. The fences are ordered, so either it sees the task or the notifier saw the zero. A waker
//!    counts as the searcher from before it takes a permit, and tries again if it finds no thread.
//! 2. No thread is wakeable. Whoever changes that, by adding to the supply, withdrawing a request or
//!    clearing a flag, then fences and looks likewise.
//!
//! A spare wake-up is harmless, and a task may be seen by both sides.
//!
//! # No demand is overlooked
//!
//! After adding to the supply, a thread fences, and serves the demand under its lock if `WAITING` is set.
//! After setting that flag, a thread fences and serves the demand once more. So one of the two sees the
//! other. A thread that has read the flags just before may still take a permit, as if it had come first.
//!
//! # The caller's CPU
//!
//! A caller that is submitting needs a CPU, and will soon want a permit. While such a caller is
//! *present*, a wake-up that would take the last CPU is *deferred*: `DEFERRED` is set and
//! `alarm` wakes the supervisor. The supervisor calls [`Permits::tick`] a moment later, which clears
//! the flag as in case 2. So does a caller that leaves, with fences as for `WAITING`.
//!
//! The last member of a gang is deferred likewise, with its permit and its thread set aside. A caller
//! that waits for the gang runs that member itself, so that no thread has to be woken.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_utils::CachePadded;

use super::demand::{
    DEFERRED, DeferredMember, Demand, GATHERING, HAS_MEMBER, RESERVED, Supply, WAITING,
};
use super::idle::{IdleSet, Numbered};
use super::parker::{Grant, Parker};
use crate::clock::NEVER;
use crate::limits::MAX_BLOCKED_TASKS;
use crate::sync::{AtomicU32, Mutex, MutexGuard, fence};

/// What threads read between tasks. It seldom changes.
#[derive(Default)]
struct Summary {
    /// [`Demand::flags`], which are written under the demand's lock.
    flags: AtomicU32,
    /// The callers that have asked for a permit.
    askers: AtomicU32,
    /// Whether a caller is present.
    present: AtomicU32,
}

/// The permits and the parked threads. In each method, `has_work` says whether any queue that all
/// threads serve holds a task.
pub(crate) struct Permits<S, M> {
    supply: Supply<S, M>,
    demand: CachePadded<Mutex<Demand<S, M>>>,
    summary: CachePadded<Summary>,
    searching: CachePadded<AtomicU32>,
    /// The callers that have a permit.
    helpers: CachePadded<AtomicU32>,
    /// With no more free permits than this, the next thread would take a present caller's CPU.
    crowded_at: usize,
    alarm: Box<dyn Fn() + Send + Sync>,
}

impl<S: Numbered, M> Permits<S, M> {
    /// `all` are numbered from 0.
    pub(crate) fn new(all: Vec<S>, cpus: usize, alarm: Box<dyn Fn() + Send + Sync>) -> Self {
        let crowded_at = all.len().saturating_sub(cpus.saturating_sub(1).max(1));
        let parked = IdleSet::new(all.len() + MAX_BLOCKED_TASKS);
        let supply = Supply { free: IdleSet::new(all.len()), parked };
        all.into_iter().for_each(|permit| supply.free.put(permit));
        let demand = Mutex::new(Demand::new()).into();
        let (summary, searching, helpers) = Default::default();
        Self { supply, demand, summary, searching, helpers, crowded_at, alarm }
    }

    /// Whether any of `flags` is set.
    #[inline]
    fn is(&self, flags: u32) -> bool {
        self.summary.flags.load(Relaxed) & flags != 0
    }

    #[inline]
    fn askers(&self) -> usize {
        self.summary.askers.load(Relaxed) as usize
    }

    /// Whether a parked thread may be given a permit, and `kept` others would still be free.
    #[inline]
    fn is_wakeable(&self, kept: usize) -> bool {
        !self.is(DEFERRED | RESERVED)
            && self.supply.free.len() > self.askers().max(kept)
            && !self.supply.parked.is_empty()
    }

    /// Gives the flags that it has newly set.
    fn publish(&self, demand: &Demand<S, M>) -> u32 {
        let (before, flags) = (self.summary.flags.load(Relaxed), demand.flags());
        if flags != before {
            self.summary.flags.store(flags, Relaxed);
        }
        flags & !before
    }

    /// Serves `demand` after a change of it or of the supply, unlocks, and wakes a parked thread if tasks
    /// are queued.
    fn serve_and_unlock(
        &self,
        mut demand: MutexGuard<'_, Demand<S, M>>,
        has_work: &dyn Fn() -> bool,
    ) {
        let mut alarm = false;
        loop {
            let caller_needs = self.caller_is_present().then_some(self.crowded_at);
            alarm |= demand.serve(&self.supply, caller_needs);
            if self.publish(&demand) & (WAITING | DEFERRED) == 0 {
                break;
            }
            fence(SeqCst);
        }
        drop(demand);
        if alarm {
            (self.alarm)();
        }
        self.look_again(has_work);
    }

    /// Must follow an addition to the supply, and a fence.
    fn offer(&self, has_work: &dyn Fn() -> bool) {
        if self.is(WAITING) {
            self.serve_and_unlock(self.demand.lock(), has_work);
        } else {
            self.wake_if(has_work);
        }
    }

    fn look_again(&self, has_work: impl Fn() -> bool) {
        fence(SeqCst);
        self.wake_if(has_work);
    }

    /// Must follow a fence. Wakes a thread if one is wakeable and `is_needed`.
    #[inline]
    fn wake_if(&self, is_needed: impl Fn() -> bool) {
        if self.is_wakeable(0) && is_needed() {
            self.wake_one();
        }
    }

    /// Must be called after a task has been queued. Wakes a thread for it if none is searching.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        self.wake_if(|| !self.has_searcher());
    }

    /// Whether one more thread would take a present caller's CPU. One that has borrowed a permit is
    /// among those that run tasks, and needs no CPU besides.
    fn would_crowd_caller(&self) -> bool {
        self.caller_is_present()
            && self.supply.free.len() + usize::from(self.has_helper()) <= self.crowded_at
    }

    /// Wakes a thread unless none is wakeable or one is searching. Notifiers that it has made skip their
    /// wake-up are covered by its next round.
    #[cold]
    fn wake_one(&self) {
        while self.is_wakeable(0) && !self.has_searcher() {
            if self.would_crowd_caller() {
                let mut demand = self.demand.lock();
                demand.deferred = true;
                self.serve_and_unlock(demand, &|| false);
            } else if self.searching.compare_exchange(0, 1, Relaxed, Relaxed).is_ok() {
                if let Some((permit, parker)) = self.supply.take_pair(None) {
                    return parker.give(Grant::Search(permit));
                }
                self.searching.fetch_sub(1, Relaxed);
                fence(SeqCst);
                self.offer(&|| false);
            }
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

    /// Whether a thread sleeps that could start on a task at once, beside a caller. Only a hint.
    #[inline]
    pub(crate) fn has_spare(&self) -> bool {
        self.is_wakeable(self.crowded_at)
    }

    /// Whether a thread is looking for work, and so needs no wake-up.
    #[inline]
    pub(crate) fn has_searcher(&self) -> bool {
        self.searching.load(Relaxed) != 0
    }

    /// The number of permits that no thread has.
    pub(crate) fn free_permits(&self) -> usize {
        self.supply.free.len()
    }

    /// Whether somebody is waiting for a permit, so that a thread that has one should give it up.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is(RESERVED) || self.askers() != 0 && self.is_short_for_askers()
    }

    #[cold]
    fn is_short_for_askers(&self) -> bool {
        self.askers() > self.supply.free.len()
    }

    /// Whether a gang is waiting for more threads to park. Only a hint.
    pub(crate) fn awaits_gang(&self) -> bool {
        self.is(GATHERING)
    }

    /// Gives up `permit`, if any, and enters the thread as parked; it then calls [`Parker::sleep`].
    pub(crate) fn park(
        &self,
        parker: &Arc<Parker<S, M>>,
        permit: Option<S>,
        has_pinned_work: impl Fn() -> bool,
        has_work: impl Fn() -> bool,
    ) {
        match permit {
            Some(permit) => {
                self.supply.free.put_warm(permit);
                self.supply.parked.put_warm(parker.clone());
            }
            None => self.supply.parked.put(parker.clone()),
        }
        // `summon` fences between a pinned task and its look for the thread, so one of the two sees the other.
        fence(SeqCst);
        if has_pinned_work() {
            self.summon(parker.index, &has_work);
        }
        self.offer(&has_work);
    }

    /// Must be called after a task has been pinned to thread `index`. If that thread is parked, it
    /// becomes a claimant.
    pub(crate) fn summon(&self, index: usize, has_work: impl Fn() -> bool) {
        fence(SeqCst);
        // Without the lock it could miss a thread that a gang has taken and is about to put back.
        let mut demand = self.demand.lock();
        if !demand.quit
            && self.supply.parked.contains(index)
            && let Some(parker) = self.supply.parked.take(index)
        {
            demand.claimants.push_back(parker);
            self.serve_and_unlock(demand, &has_work);
        }
    }

    /// Takes a free permit for a helping caller.
    pub(crate) fn borrow(&self) -> Option<S> {
        (!self.is(RESERVED)).then(|| self.supply.free.take_any())?
    }

    /// Asks that a pool thread leave its permit to the caller.
    pub(crate) fn ask(&self) {
        self.summary.askers.fetch_add(1, Relaxed);
    }

    /// Ends a request from [`Permits::ask`], whether or not the caller has borrowed a permit since.
    pub(crate) fn stop_asking(&self, has_work: impl Fn() -> bool) {
        self.summary.askers.fetch_sub(1, Relaxed);
        self.look_again(has_work);
    }

    pub(crate) fn give_back(&self, permit: S, has_work: impl Fn() -> bool) {
        self.supply.free.put_warm(permit);
        fence(SeqCst);
        self.offer(&has_work);
    }

    /// Waits for a permit for a task that resumes. It is served before any task that has not
    /// started.
    pub(crate) fn claim(&self, has_work: impl Fn() -> bool) -> S {
        if let Some(permit) = self.borrow() {
            return permit;
        }
        let (parker, mut demand) = (Parker::new(usize::MAX), self.demand.lock());
        demand.claimants.push_back(parker.clone());
        self.serve_and_unlock(demand, &has_work);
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
        let mut demand = self.demand.lock();
        demand.gangs.push(members, first, priority);
        self.serve_and_unlock(demand, &has_work);
    }

    /// Whether [`Permits::take_member`] is worth a call.
    #[inline]
    pub(crate) fn has_member(&self) -> bool {
        self.is(HAS_MEMBER)
    }

    /// Takes the deferred member for a caller, if it `suits`. The caller must [park](Permits::park) the
    /// thread again. A member that does not suit is started on its thread.
    pub(crate) fn take_member(
        &self,
        suits: impl FnOnce(&M) -> bool,
    ) -> Option<DeferredMember<S, M>> {
        let mut demand = self.demand.lock();
        let taken = demand.deferred_member.take_if(|it| suits(&it.member));
        demand.start_deferred_member();
        self.publish(&demand);
        taken
    }

    /// Removes the waiting gangs that `unwanted` picks by a member, and gives their members.
    pub(crate) fn purge_gangs(
        &self,
        unwanted: impl Fn(&M) -> bool,
        has_work: impl Fn() -> bool,
    ) -> Vec<M> {
        let mut demand = self.demand.lock();
        let gone = demand.gangs.purge(unwanted);
        self.serve_and_unlock(demand, &has_work);
        gone
    }

    #[inline]
    pub(crate) fn caller_is_present(&self) -> bool {
        self.summary.present.load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn caller_arrives(&self) {
        if !self.caller_is_present() {
            self.summary.present.store(1, Relaxed);
        }
    }

    /// Notes that a caller has taken a permit, or left it.
    pub(crate) fn caller_has_permit(&self, has_permit: bool) {
        self.helpers.fetch_add(if has_permit { 1 } else { u32::MAX }, Relaxed);
    }

    /// Whether a caller has a permit. Only a hint.
    pub(crate) fn has_helper(&self) -> bool {
        self.helpers.load(Relaxed) != 0
    }

    /// The caller is going to sleep, or has not been seen for a while.
    pub(crate) fn caller_leaves(&self, has_work: impl Fn() -> bool) {
        if self.caller_is_present() {
            self.summary.present.store(0, Relaxed);
        }
        fence(SeqCst);
        if self.is(DEFERRED) {
            let mut demand = self.demand.lock();
            demand.end_deferral();
            self.serve_and_unlock(demand, &has_work);
        }
    }

    /// Whether a wake-up has been deferred and a `tick` is due.
    pub(crate) fn is_ticking(&self) -> bool {
        self.demand.lock().ticking
    }

    /// Looks at a deferred wake-up again; it may be deferred anew.
    pub(crate) fn tick(&self, has_work: impl Fn() -> bool) {
        let mut demand = self.demand.lock();
        demand.ticking = demand.end_deferral();
        self.serve_and_unlock(demand, &has_work);
    }

    /// Advances the reservation of a waiting gang to `now`. Returns the time of its next change.
    pub(crate) fn advance_reservation(&self, now: u64, has_work: impl Fn() -> bool) -> u64 {
        let mut demand = self.demand.lock();
        let Some(next) = demand.reservation.as_mut().map(|reservation| reservation.advance(now))
        else {
            // One that is still ahead is kept, for the next gang.
            demand.next_advance =
                if demand.next_advance > now { demand.next_advance } else { NEVER };
            return demand.next_advance;
        };
        demand.next_advance = next;
        self.serve_and_unlock(demand, &has_work);
        next
    }

    /// While set, every thread that parks is told to quit.
    pub(crate) fn set_quit(&self, quit: bool) {
        let mut demand = self.demand.lock();
        demand.quit = quit;
        self.serve_and_unlock(demand, &|| false);
    }
}
