//! Limits how many children are *active*, that is, are given the tasks that may run anywhere.
//!
//! Short tasks gain nothing from more children than there are CPUs, and lose much: each edge
//! between two rings then costs a sleep and a wake-up. So they go to the first few children only,
//! for as long as those keep answering. Long tasks may be waiting for a device, and go to all.

use super::PoolState;
use crate::clock::{NEVER, US};
use crate::exec::mailbox::TaskLength;

/// The time between two adjustments. A busy child that has not answered for this long is taken to
/// have a long task.
const ADJUST_INTERVAL: u64 = 250 * US;

impl PoolState {
    /// The number of children, counted from the first, that take tasks which may run anywhere.
    #[inline]
    pub(super) fn active_count(&self) -> usize {
        let is_limited = self.active_limit < self.queues.len()
            && !self.has_priorities
            && (0..self.active_limit).any(|index| self.is_open(index));
        if is_limited { self.active_limit } else { self.queues.len() }
    }

    /// When `adjust_active_limit` is due.
    pub(super) fn next_adjustment(&self) -> u64 {
        if self.active_limit < self.queues.len() && self.busy != 0 { self.adjust_at } else { NEVER }
    }

    /// Sets `active_limit` by the length of the tasks that the children have run since the last
    /// call.
    pub(super) fn adjust_active_limit(&mut self, now: u64) {
        let (count, cpus) = (self.queues.len(), self.policy.cpus);
        if count >= cpus.max(2) && now >= self.adjust_at {
            self.adjust_at = now + ADJUST_INTERVAL;
            let is_limited = self.active_limit < count;
            let lengths = self.queues.iter_mut().filter_map(|queue| {
                let look = (queue.ring.answered(), queue.len() != 0);
                let (answered, was_busy) = std::mem::replace(&mut queue.seen_at_adjustment, look);
                match answered != look.0 || look.1 && queue.ring.have_ended(1) {
                    true => Some(queue.ring.task_length()),
                    // Among many children, one that has not started may only lack a CPU.
                    false => (was_busy && look.1 && (is_limited || queue.ring.is_running()))
                        .then_some(TaskLength::Long),
                }
            });
            self.active_limit = match lengths.min() {
                None => self.active_limit,
                Some(TaskLength::Long) => count,
                Some(TaskLength::Short) => cpus,
                // The caller is the bottleneck, and needs a CPU.
                Some(TaskLength::Tiny) => cpus.max(2) - 1,
            };
        }
    }
}
