//! Decides which launches are replayed inline: see `engine/replay/inline.rs`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use crate::clock::{self, US};
use crate::sync::Mutex;

/// A smaller graph gains too little.
const FEWEST_TASKS: usize = 32;
/// Tasks that take more nanoseconds than this, on average, are worth another thread.
const SHORT: u64 = 150;
/// Inline replay is tried if the last launch took at most this many nanoseconds a task, summed over
/// all threads.
const PROMISING: u64 = 8 * SHORT;
/// Added to each time limit, for cold caches and interrupts.
const SLACK: u64 = 20 * US;
/// The most launches that skip inline replay after one that was too slow.
const LONGEST_BAN: u32 = 1024;

/// What the launches of a graph have shown about the length of its tasks.
pub(crate) struct ReplayTiming {
    pub(crate) tasks: usize,
    may_run_inline: bool,
    record: Mutex<Record>,
    /// The number of the task that an inline replay has reached.
    pub(crate) reached: CachePadded<AtomicUsize>,
}

#[derive(Default)]
struct Record {
    began: u64,
    is_promising: bool,
    /// How many more launches skip inline replay, and how many will after the next slow one.
    banned: u32,
    ban: u32,
}

impl ReplayTiming {
    /// `is_plain` if all the tasks are thread tasks with no option, or joins.
    pub(crate) fn new(tasks: usize, is_plain: bool) -> Self {
        let (record, reached) = Default::default();
        Self { tasks, may_run_inline: is_plain && tasks >= FEWEST_TASKS, record, reached }
    }

    /// Notes the start of a launch. Returns true if inline replay is `allowed` and is likely to
    /// pay.
    pub(crate) fn begin(&self, allowed: bool) -> bool {
        self.may_run_inline && {
            let mut record = self.record.lock();
            let is_banned = record.banned != 0;
            record.banned -= u32::from(is_banned);
            record.began = clock::now();
            self.reached.store(0, Relaxed);
            allowed && record.is_promising && !is_banned
        }
    }

    pub(crate) fn end(&self, threads: usize) {
        if self.may_run_inline {
            let mut record = self.record.lock();
            let spent = (clock::now() - record.began).saturating_mul(threads as u64);
            record.is_promising = spent < self.tasks as u64 * PROMISING + SLACK;
        }
    }

    /// Whether an inline replay that has taken `nanos` for `tasks` is too slow to go on.
    pub(crate) fn is_slow(tasks: usize, nanos: u64) -> bool {
        nanos > tasks as u64 * SHORT + SLACK
    }

    /// Notes how an inline replay has turned out.
    pub(crate) fn judge(&self, was_quick: bool) {
        let mut record = self.record.lock();
        (record.banned, record.ban) = match was_quick {
            true => (0, 0),
            false => (record.ban, (2 * record.ban + 1).min(LONGEST_BAN)),
        };
    }
}
