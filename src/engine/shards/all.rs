//! What takes all shards at once: aligning their clocks, sharing out the window, opening and merging.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::directory::{ALL_BYTES, Directory};
use super::{Shard, State, UNUSED_AFTER};
use crate::engine::task_graph::TaskGraph;
use crate::graph::Domain;
use crate::sync::MutexGuard;

/// If no shard is closed, a thread may move to one that has had no task for this many `clock::ticks`.
const IDLE_AFTER: u64 = 1 << 20;

/// The directory and every shard that has ever been open, locked.
pub(crate) struct AllShards<'a> {
    graph: &'a TaskGraph,
    shards: SmallVec<[MutexGuard<'a, Shard>; 4]>,
    directory: MutexGuard<'a, Directory>,
}

impl TaskGraph {
    /// No shard may be locked.
    pub(in crate::engine) fn lock_shards(&self) -> AllShards<'_> {
        self.lock_shards_with(self.shards.directory.lock())
    }

    pub(super) fn lock_shards_with<'a>(
        &'a self,
        directory: MutexGuard<'a, Directory>,
    ) -> AllShards<'a> {
        let shards = (0..self.shards.opened.load(Relaxed)).map(|index| self.shards.lock(index));
        AllShards { graph: self, shards: shards.collect(), directory }
    }
}

impl AllShards<'_> {
    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.shards.iter().map(|shard| &shard.domain)
    }

    pub(crate) fn domains_mut(&mut self) -> impl Iterator<Item = &mut Domain> {
        self.shards.iter_mut().map(|shard| &mut shard.domain)
    }

    /// Gives a `root_seq` that no task so far exceeds, and that every later one will.
    pub(crate) fn align_clocks(&mut self) -> u64 {
        let latest = self.domains().map(Domain::clock).fold(0, u64::max);
        self.domains_mut().for_each(|domain| domain.advance_clock(latest));
        latest
    }

    /// Forgets the oldest tasks if they have ended, and gives the number of the others.
    pub(crate) fn reap(&mut self) -> usize {
        let table = &self.graph.table;
        self.domains_mut().for_each(|domain| domain.reap(table));
        self.domains().map(Domain::len).sum()
    }

    /// Shares out the room in the window anew, unless there is none. Half of it is spread over the open
    /// shards, and the rest goes to `needy`.
    pub(crate) fn try_share_window(&mut self, needy: usize) -> bool {
        let room = self.graph.shards.window.saturating_sub(self.reap());
        let is_open = |shard: &Shard| shard.state == State::Open;
        let open = self.shards.iter().filter(|shard| is_open(shard)).count();
        let each = (room / 2).checked_div(open).unwrap_or(0);
        let are_several = self.shards.len() > 1;
        for (index, shard) in self.shards.iter_mut().enumerate().filter(|_| room != 0) {
            let share = shard.domain.len()
                + if is_open(shard) { each } else { 0 }
                + if index == needy { room - open * each } else { 0 };
            shard.share = share;
            if are_several {
                shard.domain.keep_slots_for(&self.graph.table, share);
            }
        }
        room != 0
    }

    /// Opens a shard for a thread that has a rival at the time `now`, or finds one that lies idle.
    pub(super) fn open_another(&mut self, now: u64) -> Option<usize> {
        let (all, ticks) = (&self.graph.shards, self.graph.shards.ticks());
        let is_free =
            |shard: &Shard| matches!(shard.state, State::Closed { until } if until <= now);
        let index = match self.shards.iter().position(|shard| is_free(shard)) {
            Some(index) => index,
            None if self.shards.len() < all.all.len() => {
                self.shards.push(all.lock(self.shards.len()));
                all.opened.fetch_add(1, Relaxed)
            }
            None => {
                let open = self.shards.iter().filter(|shard| shard.state == State::Open);
                let idlest = open.min_by_key(|shard| shard.used_at)?;
                (idlest.used_at + IDLE_AFTER < ticks).then(|| idlest.index())?
            }
        };
        if self.shards[0].has_all_bytes() {
            self.shards[0].claims.grant(ALL_BYTES, true);
            self.open(0, ticks);
            all.is_split.store(true, Relaxed);
        }
        self.open(index, ticks);
        self.align_clocks();
        Some(index)
    }

    fn open(&mut self, index: usize, ticks: u64) {
        let shard = &mut *self.shards[index];
        (shard.state, shard.used_at, shard.review_at) = (State::Open, ticks, ticks + UNUSED_AFTER);
        (shard.claims.debt, shard.claims.paid_until) = (0, shard.domain.seq());
    }

    /// Merges the shards, unless several open ones have been used after the tick `since`.
    pub(super) fn merge_unless_shared(self, since: u64) {
        let is_used = |shard: &Shard| shard.state == State::Open && shard.used_at > since;
        if self.shards.iter().filter(|shard| is_used(shard)).count() < 2 {
            self.merge(0);
        }
    }

    /// Closes all shards but the first, at least `until` then, and gives that one all bytes.
    pub(super) fn merge(mut self, until: u64) {
        self.align_clocks();
        // A closed shard takes no task, so it can be unlocked until its bytes are taken.
        for mut shard in self.shards.drain(1..) {
            let earlier = if let State::Closed { until } = shard.state { until } else { 0 };
            shard.state = State::Closed { until: until.max(earlier) };
        }
        self.directory.give_all_to(&mut self.shards[0], self.graph);
        self.shards[0].state = State::Alone;
        self.graph.shards.is_split.store(false, Relaxed);
    }
}
