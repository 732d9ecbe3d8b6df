//! The ready tasks that are pinned to one thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use super::Ranked;
use crate::sync::Mutex;

/// The priority of an empty queue.
pub(super) const EMPTY: i64 = i64::MIN;

pub(crate) struct Inbox {
    /// A queue for each depth of nesting. A thread that is blocked in a task is most likely to be
    /// waiting for the deepest tasks, and finds them without passing the others.
    levels: Mutex<Vec<Ranked<u64>>>,
    /// The highest priority, or `EMPTY`.
    top: AtomicI64,
    arrivals: AtomicU64,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { levels: Mutex::default(), top: AtomicI64::new(EMPTY), arrivals: AtomicU64::new(0) }
    }
}

/// The highest priority in `queue`, or `EMPTY`.
pub(super) fn top_of(queue: &Ranked<u64>) -> i64 {
    queue.peek().map_or(EMPTY, |(priority, _)| priority.into())
}

impl Inbox {
    #[inline]
    pub(super) fn top(&self) -> i64 {
        self.top.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.top() == EMPTY
    }

    /// How many tasks have ever been pushed.
    pub(crate) fn arrivals(&self) -> u64 {
        self.arrivals.load(Relaxed)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Vec<Ranked<u64>>) -> R) -> R {
        let mut levels = self.levels.lock();
        let result = change(&mut levels);
        // The first two keep their memory.
        while levels.len() > 2 && levels.pop_if(|level| level.is_empty()).is_some() {}
        self.top.store(levels.iter().map(top_of).max().unwrap_or(EMPTY), Relaxed);
        result
    }

    pub(super) fn push(&self, priority: i32, depth: usize, id: u64) {
        self.change(|levels| {
            levels.resize_with(levels.len().max(depth + 1), Ranked::default);
            levels[depth].push(priority, id);
            self.arrivals.store(self.arrivals() + 1, Relaxed);
        });
    }

    /// The task with the highest priority, if that is at least `least`. Among equals the deepest
    /// goes first.
    #[inline]
    pub(super) fn pop(&self, least: i32) -> Option<u64> {
        let pop =
            |levels: &mut Vec<Ranked<u64>>| levels.iter_mut().max_by_key(|it| top_of(it))?.pop();
        (self.top() >= least.into()).then(|| self.change(pop))?
    }

    /// Up to `most` of the tasks, the deepest first.
    pub(crate) fn peek(&self, most: usize) -> Vec<u64> {
        self.levels.lock().iter().rev().flat_map(Ranked::iter).take(most).copied().collect()
    }

    pub(crate) fn remove(&self, id: u64) {
        self.change(|levels| levels.iter_mut().rev().any(|level| level.remove(&id)));
    }
}
