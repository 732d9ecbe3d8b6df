//! The children of one type, and the ready tasks that wait for them.
//!
//! A pool has no thread. Whoever makes a task ready posts it, and whoever is at hand collects the
//! answers: a caller inside the library, or else the supervisor. All of that happens under the
//! pool's lock, in batches; the children take no lock. Tasks that are over leave in an [`Ended`],
//! to be finished outside the lock.

mod answers;
mod care;
mod followers;
mod groups;
mod lane;
mod placement;
mod watch;
mod width;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::groups::Groups;
pub(crate) use self::groups::STOP_GRACE;
use self::lane::Lane;
pub(crate) use self::lane::Sighting;
use self::watch::Watch;
use crate::Result;
use crate::call::Place;
use crate::graph::{Hold, Table};
use crate::process::{Family, PostOffice};
use crate::sched::Ranked;
use crate::sync::Mutex;
use crate::trace::{Pen, Tracer};

/// The most answers collected under one hold of the lock.
pub(crate) const HARVEST: usize = 64;

/// Holds on tasks that will not run again, unless they are retried.
pub(crate) type Ended = SmallVec<[Hold; HARVEST]>;

/// Times are in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) init_timeout: u64,
    pub(crate) grace: u64,
    pub(crate) max_tasks_per_child: u64,
    pub(crate) cpus: usize,
}

/// Who has come for answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visitor {
    /// A caller between two submits.
    Submitter,
    /// A caller that wants a result.
    Waiter,
    Supervisor,
}

/// The pool of a started worker.
struct Crew {
    lanes: Vec<Lane>,
    /// Ready tasks that any child may run, and that are in no ring.
    backlog: Ranked<Hold>,
    groups: Groups,
    /// Whether some lane's `pinned` may hold a task.
    has_pinned: bool,
    /// Whether a task with a priority has been seen since the pool was last idle.
    has_priorities: bool,
    /// Whether some lane may have been given up.
    has_retired: bool,
    /// The lanes that were posted to under this hold of the lock.
    touched: Vec<usize>,
    /// Empty between calls of `follow_all`, which counts the edges into each task here.
    edges: FxHashMap<u64, u32>,
    /// Submits in a row, with no wait between.
    burst: u32,
    /// The lane that a stream is going to, and for how many more tasks.
    current: (usize, u32),
    /// The lane that the next harvest begins with.
    first: usize,
    next_steal: u64,
    /// See `width.rs`.
    width: usize,
    next_width: u64,
    /// The number of lanes with a task.
    busy: u32,
    respawned: u64,
    /// By id, what the children call a function that was registered again after their start.
    first_ids: Vec<Option<u32>>,
    watch: Watch,
    policy: Policy,
    family: Arc<Family>,
    post: Arc<PostOffice>,
    tracer: Arc<Tracer>,
    pen: Pen,
}

pub(crate) struct Pool {
    crew: Mutex<Option<Crew>>,
    /// A copy of `Crew::busy`.
    busy: AtomicU32,
}

impl Pool {
    pub(crate) fn new() -> Self {
        Self { crew: Mutex::new(None), busy: AtomicU32::new(0) }
    }

    /// Takes charge of children that `family` is starting, each with its index there.
    pub(crate) fn open(
        &self,
        children: impl Iterator<Item = (usize, Place, crate::process::MailboxRef)>,
        policy: Policy,
        family: &Arc<Family>,
        post: &Arc<PostOffice>,
        tracer: &Arc<Tracer>,
    ) {
        let lanes: Vec<_> = children
            .map(|(child, place, mailbox)| Lane::new(child, place, mailbox, &policy))
            .collect();
        *self.crew.lock() = (!lanes.is_empty()).then(|| Crew {
            touched: Vec::with_capacity(lanes.len()),
            width: lanes.len(),
            next_width: 0,
            lanes,
            backlog: Ranked::default(),
            groups: Groups::default(),
            has_pinned: false,
            has_priorities: false,
            has_retired: false,
            edges: FxHashMap::default(),
            burst: 0,
            current: (0, 0),
            first: 0,
            next_steal: 0,
            busy: 0,
            respawned: 0,
            first_ids: Vec::new(),
            watch: Watch::default(),
            policy,
            family: family.clone(),
            post: post.clone(),
            tracer: tracer.clone(),
            pen: Pen::default(),
        });
    }

    /// Lets the children run callable `id` as `first`, which they have.
    pub(crate) fn alias(&self, id: u32, first: u32) {
        self.with(|crew| {
            crew.first_ids.resize(crew.first_ids.len().max(id as usize + 1), None);
            crew.first_ids[id as usize] = Some(first);
        });
    }

    /// Tells the children to leave. The pool has no task.
    pub(crate) fn dismiss(&self) {
        self.with(|crew| crew.lanes.iter().for_each(|lane| lane.ring.quit()));
    }

    /// Forgets the children, which have gone, and logs the failures of their stop hooks.
    pub(crate) fn close(&self) {
        self.crew.lock().take().iter().flat_map(|crew| &crew.lanes).for_each(Lane::log_farewell);
    }

    /// Runs `change` under the lock, and then wakes whoever it has given work.
    #[inline(always)]
    fn with<R>(&self, change: impl FnOnce(&mut Crew) -> R) -> Option<R> {
        let mut guard = self.crew.lock();
        let crew = guard.as_mut()?;
        let result = change(crew);
        crew.wake_touched();
        self.busy.store(crew.busy, Relaxed);
        if crew.watch.take_alarm() {
            crew.post.bell().ring();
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
        let is_idle = |lane: &&Lane| lane.is_ready() && lane.len() == 0;
        self.with(|crew| crew.lanes.iter().filter(is_idle).count() as u32).unwrap_or(0)
    }

    /// Takes the last holds on ready tasks. `submitted` if they come straight from a caller.
    #[inline]
    pub(crate) fn enqueue(
        &self,
        ready: impl Iterator<Item = Hold>,
        submitted: bool,
        ended: &mut Ended,
    ) {
        self.with(|crew| {
            crew.burst = crew.burst.saturating_add(submitted.into());
            ready.for_each(|hold| crew.admit(hold, ended));
            crew.pump(ended);
        });
    }

    /// Posts a new task that is ready, has no option and needs no staging, unless others are queued
    /// or no ring takes it. Otherwise gives `hold` back.
    #[inline]
    pub(crate) fn post_new(&self, hold: Hold, submitted: bool) -> Option<Hold> {
        let mut hold = Some(hold);
        self.with(|crew| hold = hold.take().and_then(|hold| crew.post_new(hold, submitted)));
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
        self.with(|crew| {
            hold = hold.take().and_then(|hold| crew.post_behind(table, hold, predecessors))
        });
        hold
    }

    /// Collects up to [`HARVEST`] answers. Gives the number of tasks that are still in rings.
    #[inline]
    pub(crate) fn collect(&self, visitor: Visitor, ended: &mut Ended) -> usize {
        self.with(|crew| crew.collect(visitor, ended)).unwrap_or(0)
    }

    /// Ends the tasks that have a fault, if `needed` says so under the lock. Kills those that run.
    pub(crate) fn purge(&self, needed: impl FnOnce() -> bool, ended: &mut Ended) {
        self.with(|crew| needed().then(|| crew.purge(ended)));
    }

    /// Calls `condemn` under the lock if task `id` is out of every ring, or can be taken out. It is
    /// told whether it was. [`Pool::purge`] must follow.
    pub(crate) fn withdraw(&self, id: u64, ended: &mut Ended, condemn: impl FnOnce(bool)) {
        self.with(|crew| {
            let find = |lane: &Lane| lane.entries.iter().rposition(|entry| entry.hold.id() == id);
            let found =
                crew.lanes.iter().enumerate().find_map(|(index, lane)| Some((index, find(lane)?)));
            match found {
                None => condemn(false),
                Some((index, at)) => {
                    if at >= crew.lanes[index].fixed()
                        && crew.lanes[index].is_ready()
                        && crew.take_back(index, at, ended)
                    {
                        condemn(true);
                    }
                }
            }
        });
    }

    /// A caller that may have been collecting goes to sleep.
    pub(crate) fn caller_leaves(&self) {
        self.with(Crew::caller_leaves);
    }

    /// Does what is due at `now`, and asks the children for the bell. Gives the time of the next call.
    pub(crate) fn supervise(&self, now: u64, ended: &mut Ended) -> u64 {
        self.with(|crew| crew.supervise(now, ended)).unwrap_or(crate::clock::NEVER)
    }

    /// Child `child` of the family is dead, `how` says in what way.
    pub(crate) fn bury(&self, child: usize, how: &str, ended: &mut Ended) {
        self.with(|crew| crew.bury(child, how, ended));
    }

    /// During `init`: whether every child is ready, or why one never will be. `dead` is a child
    /// that has gone, and how.
    pub(crate) fn check_start(&self, now: u64, dead: Option<(usize, &str)>) -> Result<bool> {
        self.with(|crew| crew.check_start(now, dead)).unwrap_or(Ok(true))
    }

    /// What each child is doing, and the number of replacements so far.
    pub(crate) fn inspect(&self) -> (Vec<Sighting>, u64) {
        let sight = |crew: &mut Crew| {
            (crew.lanes.iter().map(|lane| lane.sighting(&crew.family)).collect(), crew.respawned)
        };
        self.with(sight).unwrap_or_default()
    }
}
