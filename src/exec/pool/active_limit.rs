//! Limits how many children are *active*, that is, are given the tasks that may run anywhere.
//!
//! Short tasks gain nothing from more children than there are CPUs, and lose much: each edge
//! between two rings then costs a sleep and a wake-up. So they go to the first few children only,
//! for as long as those keep answering. Long tasks may be waiting for a device, and go to all.

use super::child_queue::ChildQueue;
use super::queues::Queues;
use super::supervision::SHORT_POLL_INTERVAL;
use crate::clock::NEVER;
use crate::exec::mailbox::TaskLength;

pub(super) struct ActiveLimit {
    limit: usize,
    adjust_at: u64,
    cpus: usize,
}

impl ActiveLimit {
    pub(super) fn new(children: usize, cpus: usize) -> Self {
        Self { limit: children, adjust_at: 0, cpus }
    }

    /// The number of active children, counted from the first.
    #[inline]
    pub(super) fn count(&self, queues: &Queues) -> usize {
        let is_limited =
            self.limit < queues.len() && queues[..self.limit].iter().any(ChildQueue::is_open);
        if is_limited { self.limit } else { queues.len() }
    }

    pub(super) fn cpus(&self) -> usize {
        self.cpus
    }

    /// How many children can run beside a caller that needs a CPU too.
    pub(super) fn beside_caller(&self) -> usize {
        self.cpus.max(2) - 1
    }

    /// When `adjust` is due.
    pub(super) fn next_adjustment(&self, queues: &Queues) -> u64 {
        if self.limit < queues.len() && queues.busy() != 0 { self.adjust_at } else { NEVER }
    }

    /// Sets the limit by the length of the tasks that the children have run since the last
    /// adjustment. A busy child that has not answered since then is taken to have a long task.
    pub(super) fn adjust(&mut self, queues: &mut Queues, now: u64) {
        let count = queues.len();
        if count < self.cpus.max(2) || now < self.adjust_at {
            return;
        }
        self.adjust_at = now + SHORT_POLL_INTERVAL;
        let lengths = queues.iter_mut().filter_map(|queue| {
            let (answered, is_busy) = (queue.ring.answered(), queue.len() != 0);
            let (before, was_busy) =
                std::mem::replace(&mut queue.seen_at_adjustment, (answered, is_busy));
            match answered != before || is_busy && queue.ring.have_ended(1) {
                true => Some(queue.ring.task_length()),
                // Among many children, one that has not started may only lack a CPU.
                false => (was_busy && is_busy && (self.limit < count || queue.ring.is_running()))
                    .then_some(TaskLength::Long),
            }
        });
        self.limit = match lengths.min() {
            None => self.limit,
            Some(TaskLength::Long | TaskLength::Medium) => count,
            Some(TaskLength::Short) => self.cpus,
            // The caller is the bottleneck.
            Some(TaskLength::Tiny) => self.beside_caller(),
        };
    }
}
