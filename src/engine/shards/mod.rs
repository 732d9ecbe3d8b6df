//! The root domains, through which independent clients submit in parallel.
//!
//! A *shard* is a root domain with its own lock, injector and share of the window. All threads begin in
//! shard 0. One that keeps colliding with another there makes a free shard its *home*. Tasks are still
//! ordered by their bytes across all shards:
//!
//! 1. A task is added to a shard only while that has *claimed* its bytes: alone if the task writes them,
//!    and otherwise perhaps with other readers. A claim brings along the history of the bytes
//!    (`directory.rs`), so the shard's own tracker finds all the task's predecessors.
//! 2. A shard's claims change only under its lock. So a task whose bytes are claimed already takes no
//!    other lock, and writes to nothing that another shard's tasks write to.
//! 3. Only the thread that has locked the directory locks a second shard, and no thread waits for the
//!    directory while it has one.
//! 4. Update sets cannot move, and the ids of their stand-ins have no room for a shard. So all of them are
//!    in shard 0.
//!
//! # Submit order
//!
//! The clock of each domain gives its tasks their `root_seq`. A drain or a reported failure aligns all
//! clocks, so it divides the tasks before it from those after it exactly. Between two such moments the
//! clocks follow the processor's counter, which decides only which of two unrelated failures is the first.
//!
//! # When shards do not pay
//!
//! A claim costs as much as several submits. A shard that keeps taking bytes from others is closed, and
//! its threads go back to shard 0, where they take turns. Once only one shard is in use, shard 0 takes
//! back all bytes, and checks no claim and reads no counter.

mod all;
mod claims;
mod directory;
#[cfg(all(test, not(loom)))]
mod tests;

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

use self::claims::Claims;
use self::directory::{Directory, Refusal};
use super::task_graph::TaskGraph;
use crate::call::Arg;
use crate::clock::{self, MS};
use crate::exec::threads::InjectorWriter;
use crate::graph::{Domain, shard_of};
use crate::stream_mutex::StreamMutex;
use crate::sync::{Mutex, MutexGuard};
use crate::trace::TraceWriter;

/// A set of shards has a bit for each.
type ShardSet = u32;

/// A thread tries to move at most once in this time.
const MOVE_INTERVAL: u64 = MS;
/// A shard that has had no task for this many `clock::ticks`, a tenth of a second or so, is unused.
const UNUSED_AFTER: u64 = 1 << 28;

/// The number of shards for a worker on `cpus`. Half of their threads may be asleep in a wait.
pub(super) fn shards_for(cpus: usize) -> usize {
    (2 * cpus).min(ShardSet::BITS as usize)
}

/// Where a thread submits. It is only a hint, so one serves for all workers.
#[derive(Clone, Copy)]
struct Home {
    shard: usize,
    /// It does not move before this time.
    stays_until: u64,
}

thread_local! {
    static HOME: Cell<Home> = const { Cell::new(Home { shard: 0, stays_until: 0 }) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It is shard 0, and has all bytes. The others are closed.
    Alone,
    Open,
    /// Its threads go back to shard 0 and stay there `until` then. It keeps its tasks and claims.
    Closed {
        until: u64,
    },
}

pub(crate) struct Shard {
    pub(super) domain: Domain,
    pub(super) injector: InjectorWriter,
    pub(super) trace_writer: TraceWriter,
    state: State,
    /// Its share of the window. The shares add up to the window, but for what callbacks have added.
    share: usize,
    claims: Claims,
    /// By [`Shards::ticks`]: its latest use, and when it next checks whether the others are in use.
    used_at: u64,
    review_at: u64,
}

impl Shard {
    pub(super) fn index(&self) -> usize {
        shard_of(self.domain.seq())
    }

    #[inline]
    pub(super) fn has_space(&self) -> bool {
        self.domain.len() < self.share
    }

    pub(super) fn has_all_bytes(&self) -> bool {
        self.state == State::Alone
    }
}

pub(crate) struct Shards {
    all: Box<[CachePadded<StreamMutex<Shard>>]>,
    /// How many of them, from the first, have ever been open. It changes only while they are all locked.
    opened: AtomicUsize,
    /// Whether shard 0 is not `Alone`. Only a hint, which keeps other threads off its lock.
    is_split: AtomicBool,
    directory: CachePadded<Mutex<Directory>>,
    window: usize,
    first_tick: u64,
}

impl Shards {
    pub(super) fn new(injectors: Vec<InjectorWriter>, window: usize) -> Self {
        let shard = |(index, injector)| {
            let (trace_writer, claims, used_at, review_at) = Default::default();
            let (state, share) =
                if index == 0 { (State::Alone, window) } else { (State::Closed { until: 0 }, 0) };
            let domain = Domain::root(index);
            let shard =
                Shard { domain, injector, trace_writer, state, share, claims, used_at, review_at };
            CachePadded::new(StreamMutex::new(shard))
        };
        Self {
            all: injectors.into_iter().enumerate().map(shard).collect(),
            opened: AtomicUsize::new(1),
            is_split: AtomicBool::new(false),
            directory: CachePadded::default(),
            window,
            first_tick: clock::ticks(),
        }
    }

    #[inline]
    fn ticks(&self) -> u64 {
        clock::ticks().saturating_sub(self.first_tick)
    }

    /// The shard to which this thread submits.
    #[inline]
    pub(super) fn home(&self) -> usize {
        let home = self.is_split.load(Relaxed).then(|| HOME.get().shard);
        home.filter(|&shard| shard < self.all.len()).unwrap_or(0)
    }

    /// Locks a shard for anything but adding a node.
    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        self.all[index].lock()
    }

    /// Visits one domain after another. A shard that it misses is opened after it has begun.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&mut Domain)) {
        visit(&mut self.lock(0).domain);
        (1..self.opened.load(Relaxed)).for_each(|index| visit(&mut self.lock(index).domain));
    }
}

impl TaskGraph {
    /// Locks a shard to which a node with these `uses` may be added.
    #[inline(always)]
    pub(super) fn lock_shard_for(&self, uses: &[Arg]) -> MutexGuard<'_, Shard> {
        if !self.shards.is_split.load(Relaxed)
            && let Some(first) = self.shards.all[0].try_lock()
            && first.has_all_bytes()
        {
            return first;
        }
        self.lock_home_for(uses)
    }

    #[inline(never)]
    fn lock_home_for(&self, uses: &[Arg]) -> MutexGuard<'_, Shard> {
        let mut meets_set = uses.iter().any(Arg::is_update);
        loop {
            let index = if meets_set { 0 } else { self.shards.home() };
            let leave = || !meets_set && self.move_home();
            let Some(mut shard) = self.shards.all[index].lock_or_leave(leave) else { continue };
            match shard.state {
                State::Alone => return shard,
                State::Open => {}
                State::Closed { until } => {
                    HOME.set(Home { shard: 0, stays_until: until });
                    continue;
                }
            }
            if !uses.iter().all(|arg| shard.claims.allow(arg)) {
                drop(shard);
                shard = match self.claim(index, uses) {
                    Ok(claimed) => claimed,
                    Err(refusal) => {
                        meets_set |= refusal == Refusal::MeetsSet;
                        continue;
                    }
                };
            }
            let now = self.shards.ticks();
            shard.used_at = now;
            if now < shard.review_at {
                shard.domain.advance_clock(now);
                return shard;
            }
            shard.review_at = now + UNUSED_AFTER;
            drop(shard);
            self.lock_shards().merge_unless_shared(now.saturating_sub(UNUSED_AFTER));
        }
    }

    /// Gives this thread a shard of its own, if there is one and it may move.
    #[cold]
    fn move_home(&self) -> bool {
        let (home, now) = (HOME.get(), clock::now());
        if now < home.stays_until || self.shards.all.len() == 1 {
            return false;
        }
        let free = self.lock_shards().open_another(now);
        HOME.set(Home { shard: free.unwrap_or(home.shard), stays_until: now + MOVE_INTERVAL });
        free.is_some()
    }
}
