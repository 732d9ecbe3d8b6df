//! The children of one type, and the ready tasks that wait for them.
//!
//! A pool has no thread of its own. The thread that makes a task ready posts it to a child's ring.
//! A child's *answer* is its report that a task has succeeded or failed; a caller that is inside
//! the library collects the answers, or else the supervisor does. All of that happens under the
//! pool's lock, in batches; the children take no lock. Tasks that are over are returned in an
//! [`Ended`], to be finished outside the lock.
//!
//! | part | owns |
//! |---|---|
//! | [`Queues`] | the backlog and each child's ring: it posts, collects and takes back |
//! | [`Placement`] | the choice of a ring, stealing, and pipelining |
//! | [`Lookahead`] | the posting of tasks that wait for other rings |
//! | [`Groups`] | the group tasks that wait for children |
//! | [`Lifecycle`] | timeouts, deaths and replacements |
//! | [`Supervision`] | when the supervisor comes next |

mod active_limit;
mod child_queue;
mod child_set;
mod devices;
mod groups;
mod lifecycle;
mod lookahead;
mod placement;
mod queues;
mod successors;
mod supervision;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use self::child_queue::ChildQueue;
pub(crate) use self::devices::{ChipLoad, Reprieve};
use self::groups::Groups;
pub(crate) use self::lifecycle::ChildStatus;
use self::lifecycle::Lifecycle;
use self::lookahead::Lookahead;
use self::placement::Placement;
use self::queues::Queues;
pub(crate) use self::queues::STOP_GRACE;
use self::supervision::Supervision;
use crate::Result;
use crate::call::Place;
use crate::clock::NEVER;
use crate::exec::pipeline::is_faulted;
use crate::exec::process::{ControlRegion, MailboxRef, ProcessTree};
use crate::graph::{Hold, Table};
use crate::stream_mutex::StreamMutex;
use crate::sync::MutexGuard;
use crate::trace::Tracer;

/// The most answers that are collected before the pool's lock is released.
pub(crate) const COLLECT_BATCH: usize = 64;

/// A submitter collects the children's answers once in this many tasks.
pub(crate) const COLLECT_EVERY: usize = 32;

/// References to tasks that will not run again, unless they are retried.
pub(crate) type Ended = SmallVec<[Hold; COLLECT_BATCH]>;

/// Times are in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) init_timeout: u64,
    pub(crate) grace: u64,
    pub(crate) max_tasks_per_child: u64,
    pub(crate) cpus: usize,
}

/// The kind of thread that is collecting answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collector {
    /// A caller between two submits.
    Submitter,
    /// A caller that wants a result.
    Waiter,
    Supervisor,
}

/// Everything that the pool's lock protects. It exists while the worker is started.
struct PoolState {
    queues: Queues,
    placement: Placement,
    lookahead: Lookahead,
    groups: Groups,
    lifecycle: Lifecycle,
    supervision: Supervision,
    /// Whether the latest collection filled its batch, so that more answers are likely to be waiting.
    is_collecting: bool,
}

impl PoolState {
    /// Posts queued tasks for as long as rings take them.
    #[inline]
    fn post_queued(&mut self, ended: &mut Ended) {
        self.lifecycle.fail_unrunnable(&mut self.queues, &mut self.groups, ended);
        self.groups.start(&mut self.queues, ended);
        self.placement.post_backlog(&mut self.queues, ended);
    }

    /// Posts tasks that are not ready, unless the answers that are waiting would change the plan.
    #[inline]
    fn top_up(&mut self) {
        if !self.is_collecting {
            self.lookahead.top_up(&self.placement, &mut self.queues);
        }
    }

    /// Moves tasks that wait in one child's ring to an idle child.
    #[inline]
    fn rebalance(&mut self, is_urgent: bool, ended: &mut Ended) {
        if !self.placement.should_steal(&self.queues, is_urgent) {
            return;
        }
        let was_streaming = self.placement.stream.is_streaming();
        for index in 0..self.queues.len() {
            if let Some(keep) = self.queues.steal_point(index, was_streaming) {
                self.queues.shorten(index, keep, ended);
                self.placement.end_stream(&mut self.queues);
                self.post_queued(ended);
                if !self.placement.has_idle_child(&self.queues) {
                    return;
                }
            }
        }
    }

    #[inline]
    fn collect(&mut self, collector: Collector, ended: &mut Ended) -> usize {
        self.supervision.note_collection(collector);
        match collector {
            Collector::Waiter => self.placement.end_own_stream(&mut self.queues),
            Collector::Submitter => {
                self.placement.note_streamer();
                // The tasks that were submitted since the last collection may follow those in the rings.
                self.queues.turnover += COLLECT_EVERY;
            }
            Collector::Supervisor => {}
        }
        // Now, while every collected task has been ended.
        self.top_up();
        self.queues.collect(ended);
        self.is_collecting = ended.len() >= COLLECT_BATCH && self.queues.busy() != 0;
        let has_taken_back = collector == Collector::Submitter
            && self.placement.relieve_starved(&mut self.queues, ended);
        if !ended.is_empty() || has_taken_back {
            self.post_queued(ended);
        }
        // Tasks that have just ended are about to make others ready, which idle children will get.
        if ended.is_empty() || collector == Collector::Submitter {
            self.rebalance(false, ended);
        }
        self.queues.in_rings()
    }

    fn supervise(&mut self, now: u64, ended: &mut Ended) -> u64 {
        if !self.supervision.begin_pass(now) {
            self.placement.end_stream(&mut self.queues);
        }
        let mut next = self.groups.advance_reservation(now);
        next = next.min(self.lifecycle.supervise(&mut self.queues, now, ended));
        next = next.min(lookahead::release_blocked(&mut self.queues, now, ended));
        let had_reservation = self.groups.has_reservation();
        self.placement.active_limit.adjust(&mut self.queues, now);
        self.post_queued(ended);
        self.rebalance(true, ended);
        self.top_up();
        next = next.min(self.placement.active_limit.next_adjustment(&self.queues));
        self.placement.priorities_differ &= !self.queues.is_idle();
        if !had_reservation && self.groups.has_reservation() {
            next = now;
        }
        self.supervision.end_pass(&mut self.queues, next)
    }
}

pub(crate) struct Pool {
    state: StreamMutex<Option<PoolState>>,
    /// A copy of `Queues::busy`.
    busy: AtomicU32,
    control: Arc<ControlRegion>,
}

impl Pool {
    pub(crate) fn new(control: Arc<ControlRegion>) -> Self {
        Self { state: StreamMutex::new(None), busy: AtomicU32::new(0), control }
    }

    /// Adopts the children that `processes` is starting. Each comes with its index in `processes`.
    pub(crate) fn open(
        &self,
        children: impl Iterator<Item = (usize, Place, MailboxRef)>,
        policy: Policy,
        processes: &Arc<ProcessTree>,
        tracer: &Arc<Tracer>,
    ) {
        let control = &self.control;
        let queues: Vec<_> = children
            .map(|(child, place, mailbox)| ChildQueue::new(child, place, mailbox, &policy))
            .collect();
        *self.state.lock() = (!queues.is_empty()).then(|| PoolState {
            placement: Placement::new(queues.len(), policy.cpus),
            lookahead: Lookahead::new(),
            groups: Groups::new(control.clone()),
            lifecycle: Lifecycle::new(&queues, policy, processes.clone(), control.clone()),
            supervision: Supervision::new(policy.cpus),
            is_collecting: false,
            queues: Queues::new(queues, policy, processes.clone(), control.clone(), tracer.clone()),
        });
    }

    /// Makes tasks of callable `id` run as callable `first`, which the children already have.
    pub(crate) fn alias(&self, id: u32, first: u32) {
        self.with(|pool| pool.queues.alias(id, first));
    }

    /// Tells the children to exit. The pool must have no task left.
    pub(crate) fn request_exit(&self) {
        self.with(|pool| pool.queues.iter().for_each(|queue| queue.ring.quit()));
    }

    /// Forgets the children, which have exited, and logs the failures of their stop hooks.
    pub(crate) fn close(&self) {
        let state = self.state.lock().take();
        state.inspect(|pool| pool.queues.iter().for_each(ChildQueue::log_stop_failure));
    }

    /// Runs `change` under the lock. Then wakes the children that it has posted to, and the
    /// supervisor if that has to plan again. Those system calls come after the lock is released.
    #[inline]
    fn with<R>(&self, change: impl FnOnce(&mut PoolState) -> R) -> Option<R> {
        self.with_locked(self.state.lock(), change)
    }

    #[inline]
    fn with_locked<R>(
        &self,
        mut guard: MutexGuard<'_, Option<PoolState>>,
        change: impl FnOnce(&mut PoolState) -> R,
    ) -> Option<R> {
        let pool = guard.as_mut()?;
        let result = change(pool);
        let mut sleepers = SmallVec::<[usize; 4]>::new();
        pool.queues.take_sleepers(&mut sleepers);
        self.busy.store(pool.queues.busy(), Relaxed);
        let needs_doorbell = pool.supervision.needs_doorbell(&mut pool.queues);
        drop(guard);
        sleepers.iter().for_each(|&child| self.control.mailbox(child).wake_child());
        if needs_doorbell {
            self.control.doorbell().ring();
        }
        Some(result)
    }

    /// The number of children that have a task.
    #[inline]
    pub(crate) fn busy(&self) -> u32 {
        self.busy.load(Relaxed)
    }

    /// The number of children that could start a task at once.
    pub(crate) fn idle(&self) -> u32 {
        let is_idle = |queue: &&ChildQueue| queue.is_ready() && queue.len() == 0;
        self.with(|pool| pool.queues.iter().filter(is_idle).count() as u32).unwrap_or(0)
    }

    /// Queues ready tasks, given the last reference to each, and posts those that fit. `submitted`
    /// is true if they come straight from a caller's submit.
    #[inline]
    pub(crate) fn enqueue(
        &self,
        ready: impl Iterator<Item = Hold>,
        submitted: bool,
        ended: &mut Ended,
    ) {
        self.with(|pool| {
            if submitted {
                pool.placement.stream.count_submit();
            }
            for hold in ready {
                pool.placement.note_priority(&pool.queues, hold.options().priority);
                match hold.options().group_size {
                    _ if is_faulted(&hold) => ended.push(hold),
                    1 => pool.queues.backlog.push(hold.pin(), hold),
                    _ => pool.groups.push(hold, pool.queues.len()),
                }
            }
            pool.post_queued(ended);
            if !submitted {
                pool.top_up();
            }
        });
    }

    /// Posts a new task that is ready, has no option but a priority or a timeout, and needs no staging,
    /// unless others are queued or no ring takes it. Otherwise gives `hold` back.
    #[inline]
    pub(crate) fn post_new(&self, hold: Hold, submitted: bool) -> Option<Hold> {
        let mut hold = Some(hold);
        self.with_locked(
            self.state.lock_in_turn(),
            |PoolState { placement, queues, groups, .. }| {
                if groups.is_empty() {
                    hold = hold.take().and_then(|hold| placement.post_new(queues, hold, submitted));
                }
            },
        );
        hold
    }

    /// Posts a new task behind its unfinished `predecessors`, if they are all in one ring.
    /// Otherwise gives `hold` back.
    #[inline]
    pub(crate) fn post_behind(
        &self,
        table: &Table,
        hold: Hold,
        predecessors: &[u64],
    ) -> Option<Hold> {
        let mut hold = Some(hold);
        self.with_locked(self.state.lock_in_turn(), |PoolState { placement, queues, .. }| {
            hold = hold
                .take()
                .and_then(|hold| placement.post_behind(queues, table, hold, predecessors))
        });
        hold
    }

    /// Collects up to [`COLLECT_BATCH`] answers. Returns the number of tasks that are still in
    /// rings.
    #[inline]
    pub(crate) fn collect(&self, collector: Collector, ended: &mut Ended) -> usize {
        self.with(|pool| pool.collect(collector, ended)).unwrap_or(0)
    }

    /// If `needed`, which is called under the lock, returns true: ends the queued tasks that have a
    /// fault, and kills the children that are running a cancelled task.
    pub(crate) fn purge(&self, needed: impl FnOnce() -> bool, ended: &mut Ended) {
        self.with(|pool| {
            if needed() {
                ended.extend(pool.groups.extract(&mut pool.queues, is_faulted));
                pool.queues.purge(ended);
                pool.post_queued(ended);
            }
        });
    }

    /// Calls `cancel` under the lock if task `id` is in no ring, or can be taken back out of one.
    /// Its argument is true in the second case. [`Pool::purge`] must follow.
    pub(crate) fn withdraw(&self, id: u64, ended: &mut Ended, cancel: impl FnOnce(bool)) {
        self.with(|pool| match pool.queues.find(id) {
            None => cancel(false),
            Some((index, at)) if pool.queues.withdraw(index, at, ended) => cancel(true),
            Some(_) => {}
        });
    }

    /// Notes that a caller stops collecting and goes to sleep, so that the supervisor takes over.
    pub(crate) fn caller_leaves(&self) {
        self.with(|pool| {
            pool.placement.end_own_stream(&mut pool.queues);
            pool.supervision.caller_leaves(&mut pool.queues);
        });
    }

    /// Handles the timeouts, restarts and other work that is due at `now`, and asks the children to
    /// ring the doorbell when they answer. Returns the time at which to call it again.
    pub(crate) fn supervise(&self, now: u64, ended: &mut Ended) -> u64 {
        self.with(|pool| pool.supervise(now, ended)).unwrap_or(NEVER)
    }

    /// Handles the death of the child with index `child` in the process tree. `how` says how it
    /// died.
    pub(crate) fn on_child_exit(&self, child: usize, how: &str, ended: &mut Ended) {
        self.with(|pool| {
            if let Some(index) = pool.queues.index_of(child) {
                pool.lifecycle.on_exit(&mut pool.queues, index, how, ended);
                pool.post_queued(ended);
            }
        });
    }

    /// During `init`: whether every child is ready, or why one never will be. `dead` is a child
    /// that has gone, and how.
    pub(crate) fn check_start(&self, now: u64, dead: Option<(usize, &str)>) -> Result<bool> {
        self.with(|pool| pool.lifecycle.check_start(&mut pool.queues, now, dead))
            .unwrap_or(Ok(true))
    }

    /// What each child is doing, and the number of replacements so far.
    pub(crate) fn inspect(&self) -> (Vec<ChildStatus>, u64) {
        self.with(|pool| pool.lifecycle.inspect(&pool.queues)).unwrap_or_default()
    }
}
