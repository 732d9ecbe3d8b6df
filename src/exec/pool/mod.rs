//! The children of one type, and the ready tasks that wait for them.
//!
//! A pool has no thread of its own. The thread that makes a task ready posts it to a child's ring.
//! A child's *answer* is its report that a task has succeeded or failed; a caller that is inside
//! the library collects the answers, or else the supervisor does. All of that happens under the
//! pool's lock, in batches; the children take no lock. Tasks that are over are returned in an
//! [`Ended`], to be finished outside the lock.

mod active_limit;
mod answers;
mod child_queue;
mod groups;
mod lifecycle;
mod pipeline;
mod placement;
mod supervision;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::child_queue::ChildQueue;
pub(crate) use self::child_queue::ChildStatus;
use self::groups::Groups;
pub(crate) use self::groups::STOP_GRACE;
use self::supervision::Supervision;
use crate::Result;
use crate::call::Place;
use crate::exec::process::{ControlRegion, ProcessTree};
use crate::exec::threads::Ranked;
use crate::graph::{Hold, Table};
use crate::sync::Mutex;
use crate::trace::{TraceWriter, Tracer};

/// The most answers that are collected before the pool's lock is released.
pub(crate) const COLLECT_BATCH: usize = 64;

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
    queues: Vec<ChildQueue>,
    /// Ready tasks that any child may run, and that are in no ring.
    backlog: Ranked<Hold>,
    groups: Groups,
    /// Whether the `pinned` list of some child may hold a task.
    has_pinned: bool,
    /// Whether a task with a priority has been seen since the pool was last idle.
    has_priorities: bool,
    /// Whether some child may be in `State::Retired`.
    has_retired: bool,
    /// The queues that were posted to since the lock was taken. Their children are woken before it
    /// is released.
    to_wake: Vec<usize>,
    /// Scratch space of `pipeline_all`: by task id, how many of its predecessors were found in the
    /// ring. Empty between calls.
    edges: FxHashMap<u64, u32>,
    /// The number of submits since a caller last waited. Enough of them make a *stream*: see
    /// `placement.rs`.
    submits_in_a_row: u32,
    /// The queue that a stream is being posted to, and how many more tasks it gets.
    stream_target: (usize, u32),
    /// The queue that the latest collection began with. It rotates, so that one child cannot fill
    /// every batch.
    collect_first: usize,
    /// The earliest time of the next search for tasks to steal.
    next_steal: u64,
    /// How many children get the tasks that may run anywhere: see `active_limit.rs`.
    active_limit: usize,
    /// When `active_limit` is next reconsidered.
    adjust_at: u64,
    /// The number of children that have a task in their ring.
    busy: u32,
    respawned: u64,
    /// For a function that was registered again after the children started: by its new id, the id
    /// under which they know it.
    first_ids: Vec<Option<u32>>,
    supervision: Supervision,
    policy: Policy,
    processes: Arc<ProcessTree>,
    control: Arc<ControlRegion>,
    tracer: Arc<Tracer>,
    trace_writer: TraceWriter,
}

pub(crate) struct Pool {
    state: Mutex<Option<PoolState>>,
    /// A copy of `PoolState::busy`.
    busy: AtomicU32,
}

impl Pool {
    pub(crate) fn new() -> Self {
        Self { state: Mutex::new(None), busy: AtomicU32::new(0) }
    }

    /// Adopts the children that `processes` is starting. Each comes with its index in `processes`.
    pub(crate) fn open(
        &self,
        children: impl Iterator<Item = (usize, Place, crate::exec::process::MailboxRef)>,
        policy: Policy,
        processes: &Arc<ProcessTree>,
        control: &Arc<ControlRegion>,
        tracer: &Arc<Tracer>,
    ) {
        let queues: Vec<_> = children
            .map(|(child, place, mailbox)| ChildQueue::new(child, place, mailbox, &policy))
            .collect();
        *self.state.lock() = (!queues.is_empty()).then(|| PoolState {
            to_wake: Vec::with_capacity(queues.len()),
            active_limit: queues.len(),
            adjust_at: 0,
            queues,
            backlog: Ranked::default(),
            groups: Groups::default(),
            has_pinned: false,
            has_priorities: false,
            has_retired: false,
            edges: FxHashMap::default(),
            submits_in_a_row: 0,
            stream_target: (0, 0),
            collect_first: 0,
            next_steal: 0,
            busy: 0,
            respawned: 0,
            first_ids: Vec::new(),
            supervision: Supervision::default(),
            policy,
            processes: processes.clone(),
            control: control.clone(),
            tracer: tracer.clone(),
            trace_writer: TraceWriter::default(),
        });
    }

    /// Makes tasks of callable `id` run as callable `first`, which the children already have.
    pub(crate) fn alias(&self, id: u32, first: u32) {
        self.with(|pool| {
            pool.first_ids.resize(pool.first_ids.len().max(id as usize + 1), None);
            pool.first_ids[id as usize] = Some(first);
        });
    }

    /// Tells the children to exit. The pool must have no task left.
    pub(crate) fn request_exit(&self) {
        self.with(|pool| pool.queues.iter().for_each(|queue| queue.ring.quit()));
    }

    /// Forgets the children, which have exited, and logs the failures of their stop hooks.
    pub(crate) fn close(&self) {
        self.state
            .lock()
            .take()
            .iter()
            .flat_map(|pool| &pool.queues)
            .for_each(ChildQueue::log_stop_failure);
    }

    /// Runs `change` under the lock. Then wakes the children that it has posted to, and the
    /// supervisor if that has to plan again.
    #[inline(always)]
    fn with<R>(&self, change: impl FnOnce(&mut PoolState) -> R) -> Option<R> {
        let mut guard = self.state.lock();
        let pool = guard.as_mut()?;
        let result = change(pool);
        pool.wake_children();
        self.busy.store(pool.busy, Relaxed);
        if pool.supervision.take_must_ring() {
            pool.control.doorbell().ring();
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
            pool.submits_in_a_row = pool.submits_in_a_row.saturating_add(submitted.into());
            ready.for_each(|hold| pool.admit(hold, ended));
            pool.post_queued(ended);
        });
    }

    /// Posts a new task that is ready, has no option and needs no staging, unless others are queued
    /// or no ring takes it. Otherwise gives `hold` back.
    #[inline]
    pub(crate) fn post_new(&self, hold: Hold, submitted: bool) -> Option<Hold> {
        let mut hold = Some(hold);
        self.with(|pool| hold = hold.take().and_then(|hold| pool.post_new(hold, submitted)));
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
        self.with(|pool| {
            hold = hold.take().and_then(|hold| pool.post_behind(table, hold, predecessors))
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
        self.with(|pool| needed().then(|| pool.purge(ended)));
    }

    /// Calls `cancel` under the lock if task `id` is in no ring, or can be taken back out of one.
    /// Its argument is true in the second case. [`Pool::purge`] must follow.
    pub(crate) fn withdraw(&self, id: u64, ended: &mut Ended, cancel: impl FnOnce(bool)) {
        self.with(|pool| {
            let find =
                |queue: &ChildQueue| queue.entries.iter().rposition(|entry| entry.hold.id() == id);
            let found = pool
                .queues
                .iter()
                .enumerate()
                .find_map(|(index, queue)| Some((index, find(queue)?)));
            match found {
                None => cancel(false),
                Some((index, at)) => {
                    if at >= pool.queues[index].immovable()
                        && pool.queues[index].is_ready()
                        && pool.take_back(index, at, ended)
                    {
                        cancel(true);
                    }
                }
            }
        });
    }

    /// Notes that a caller stops collecting and goes to sleep, so that the supervisor takes over.
    pub(crate) fn caller_leaves(&self) {
        self.with(PoolState::caller_leaves);
    }

    /// Handles the timeouts, restarts and other work that is due at `now`, and asks the children to
    /// ring the doorbell when they answer. Returns the time at which to call it again.
    pub(crate) fn supervise(&self, now: u64, ended: &mut Ended) -> u64 {
        self.with(|pool| pool.supervise(now, ended)).unwrap_or(crate::clock::NEVER)
    }

    /// Handles the death of the child with index `child` in the process tree. `how` says how it
    /// died.
    pub(crate) fn on_child_exit(&self, child: usize, how: &str, ended: &mut Ended) {
        self.with(|pool| pool.on_child_exit(child, how, ended));
    }

    /// During `init`: whether every child is ready, or why one never will be. `dead` is a child
    /// that has gone, and how.
    pub(crate) fn check_start(&self, now: u64, dead: Option<(usize, &str)>) -> Result<bool> {
        self.with(|pool| pool.check_start(now, dead)).unwrap_or(Ok(true))
    }

    /// What each child is doing, and the number of replacements so far.
    pub(crate) fn inspect(&self) -> (Vec<ChildStatus>, u64) {
        let statuses = |pool: &mut PoolState| {
            (
                pool.queues.iter().map(|queue| queue.status(&pool.processes)).collect(),
                pool.respawned,
            )
        };
        self.with(statuses).unwrap_or_default()
    }
}
