//! The cache of freed *temporaries*: the buffers that tasks ask for with a null `DIST_OUT` argument.
//! Those need not be zero, so the next one of the same size takes the same memory, mapped and warm.
//!
//! A freed temporary is *busy* while a task that uses it may be unfinished, and then *idle*. Nothing is
//! told when the last of those tasks ends: the next allocation looks, so a temporary adds no node to the
//! graph and no work to the end of a task. A busy one goes only to a task that follows its users anyway.
//! Reuse therefore never orders two tasks that could have run together.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::graph::{Table, Users};

/// The cache holds at most this many bytes, and one part in [`SHARE_OF_ARENA`] of the arena.
const MOST_BYTES: usize = 512 << 20;
const SHARE_OF_ARENA: usize = 16;
/// Sizes that never come again would otherwise fill the cache, each with new pages.
const MOST_SIZES: usize = 64;
/// How many of the latest busy buffers are tried for a task that has predecessors.
const LOOK_BACK: usize = 4;
/// From this size on, a warmer buffer is worth the cache miss of asking about a running task.
const LARGE: usize = 64 << 10;

/// A freed buffer, and the tasks that may still use it.
pub(super) struct Freed {
    pub(super) address: usize,
    pub(super) users: Users,
}

/// The buffers of one size.
#[derive(Default)]
struct Class {
    /// In the order in which they were freed.
    busy: VecDeque<Freed>,
    /// The least length of `busy` since the last sweep.
    swept: usize,
    /// Addresses, with the most recently used last.
    idle: Vec<usize>,
    /// How many of the first in `idle` have not been taken since the last [`Temporaries::expire`].
    unused: usize,
}

impl Class {
    /// Makes idle the oldest buffers, up to the first that is still busy.
    fn reap(&mut self, table: &Table) {
        while let Some(freed) = self.busy.pop_front_if(|freed| freed.users.have_ended(table)) {
            self.idle.push(freed.address);
        }
        self.swept = self.swept.min(self.busy.len());
        // One long task at the front must not keep all the later buffers.
        if self.idle.is_empty() && self.busy.len() >= 2 * self.swept.max(LOOK_BACK) {
            self.sweep(table);
        }
    }

    /// Makes idle all the buffers whose users have ended.
    fn sweep(&mut self, table: &Table) {
        self.busy.retain(|freed| {
            let is_idle = freed.users.have_ended(table);
            self.idle.extend(is_idle.then_some(freed.address));
            !is_idle
        });
        self.swept = self.busy.len();
    }

    fn take_busy(&mut self, table: &Table, predecessors: &[u64]) -> Option<Freed> {
        if predecessors.is_empty() {
            return None;
        }
        let mut latest = (0..self.busy.len()).rev().take(LOOK_BACK);
        let at = latest.find(|&at| self.busy[at].users.are_among(table, predecessors))?;
        self.busy.remove(at)
    }

    fn take_idle(&mut self, table: &Table, size: usize) -> Option<Freed> {
        if self.idle.is_empty() || size >= LARGE {
            self.reap(table);
        }
        let address = self.idle.pop()?;
        self.unused = self.unused.min(self.idle.len());
        Some(Freed { address, users: Users::default() })
    }
}

pub(super) struct Temporaries {
    /// By size. An empty one stays until the next [`Temporaries::expire`].
    classes: FxHashMap<usize, Class>,
    /// The bytes that can yet be added.
    room: usize,
    /// The allocations that have found the arena full. Nothing is added while there are any.
    pub(super) suspensions: u32,
}

impl Temporaries {
    pub(super) fn new(arena_bytes: usize) -> Self {
        let room = MOST_BYTES.min(arena_bytes / SHARE_OF_ARENA);
        Self { classes: FxHashMap::default(), room, suspensions: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    /// The bytes of the buffers that were busy when they were last looked at.
    pub(super) fn busy_bytes(&self) -> usize {
        self.classes.iter().map(|(size, class)| size * class.busy.len()).sum()
    }

    pub(super) fn has_room_for(&self, size: usize) -> bool {
        size <= self.room
            && self.suspensions == 0
            && (self.classes.len() < MOST_SIZES || self.classes.contains_key(&size))
    }

    /// Adds a buffer for which there is room.
    pub(super) fn add(&mut self, size: usize, freed: Freed) {
        self.room -= size;
        let class = self.classes.entry(size).or_default();
        match freed.users.is_empty() {
            true => class.idle.push(freed.address),
            false => class.busy.push_back(freed),
        }
    }

    /// Takes a buffer for a task that follows `predecessors`. It is idle, or only those use it.
    pub(super) fn take(
        &mut self,
        size: usize,
        table: &Table,
        predecessors: &[u64],
    ) -> Option<Freed> {
        let class = self.classes.get_mut(&size)?;
        let freed =
            class.take_busy(table, predecessors).or_else(|| class.take_idle(table, size))?;
        self.room += size;
        Some(freed)
    }

    /// If the cache is full and has at least `least` busy buffers of `size`, a task after whose end
    /// about half of those are likely to be idle.
    pub(super) fn task_to_wait_for(&self, size: usize, least: usize) -> Option<u64> {
        let busy = &self.classes.get(&size)?.busy;
        let is_due = size > self.room && busy.len() >= least;
        busy.get(busy.len() / 2).filter(|_| is_due)?.users.ids().last().copied()
    }

    /// Makes idle all the buffers whose users have ended.
    pub(super) fn sweep(&mut self, table: &Table) {
        self.classes.values_mut().for_each(|class| class.sweep(table));
    }

    /// Takes out the buffers that have been idle since the last call, or `all` idle ones. Neighbours
    /// are joined, so that small buffers make up whole pages.
    pub(super) fn expire(&mut self, all: bool, table: &Table) -> Vec<Range<usize>> {
        self.sweep(table);
        let mut ranges = Vec::new();
        self.classes.retain(|&size, class| {
            let count = if all { class.idle.len() } else { class.unused };
            ranges.extend(class.idle.drain(..count).map(|address| address..address + size));
            self.room += count * size;
            class.unused = class.idle.len();
            !class.idle.is_empty() || !class.busy.is_empty()
        });
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let is_adjacent = last.end == next.start;
            if is_adjacent {
                last.end = next.end;
            }
            is_adjacent
        });
        ranges
    }

    /// Takes out the buffers that are still busy, with their sizes.
    pub(super) fn take_all_busy(&mut self, table: &Table) -> Vec<(usize, Freed)> {
        self.sweep(table);
        self.room += self.busy_bytes();
        let classes = self.classes.iter_mut();
        classes.flat_map(|(&size, class)| class.busy.drain(..).map(move |it| (size, it))).collect()
    }
}
