//! When the supervisor next visits a pool: at a ring of the doorbell, or by polling.
//!
//! | situation | a child rings the doorbell | the supervisor's next pass is |
//! |---|---|---|
//! | a caller is collecting | never | after a poll interval |
//! | answers come in quick succession | when its ring is half empty | after a poll interval |
//! | otherwise | at every answer | at the next stall check or deadline |
//!
//! In the last case, posting a task rings the doorbell, so that the supervisor asks for that task's
//! answer too. So an answer is always followed by either a poll or a ring of the doorbell.

use super::Collector;
use super::queues::Queues;
use crate::clock::{MS, US};

/// The time between the supervisor's passes while it polls.
const POLL_INTERVAL: u64 = MS;
/// The same while a child is idle, since its next task may depend on an answer that has not been
/// collected. Answers that come at least this often are collected in batches.
pub(super) const SHORT_POLL_INTERVAL: u64 = 250 * US;
/// If callers collect at least this often, the supervisor leaves the collecting to them.
const CALLER_COLLECT_INTERVAL: u64 = 100 * US;
/// While no CPU is free, each pass preempts a child, so answers are batched if they come this often.
const BUSY_BATCH_INTERVAL: u64 = 2 * MS;

pub(super) struct Supervision {
    /// Whether the supervisor's next pass comes within `POLL_INTERVAL`, so that it need not be
    /// woken.
    is_due_soon: bool,
    /// Whether the supervisor has left the collecting to a caller.
    defers_to_caller: bool,
    /// How often callers have collected since `last_pass`.
    caller_collections: u64,
    /// When the latest pass began, and how long after the one before it.
    last_pass: u64,
    elapsed: u64,
    cpus: usize,
}

impl Supervision {
    pub(super) fn new(cpus: usize) -> Self {
        let (is_due_soon, defers_to_caller, caller_collections, last_pass, elapsed) =
            Default::default();
        Self { is_due_soon, defers_to_caller, caller_collections, last_pass, elapsed, cpus }
    }

    /// Whether the doorbell has to be rung, since the supervisor has a new task or deadline to plan
    /// for and would not come soon.
    #[inline]
    pub(super) fn needs_doorbell(&mut self, queues: &mut Queues) -> bool {
        std::mem::take(&mut queues.needs_supervisor)
            && !std::mem::replace(&mut self.is_due_soon, true)
    }

    #[inline]
    pub(super) fn note_collection(&mut self, collector: Collector) {
        match collector {
            Collector::Supervisor => self.is_due_soon = true,
            _ => self.caller_collections += 1,
        }
    }

    pub(super) fn caller_leaves(&mut self, queues: &mut Queues) {
        self.caller_collections = 0;
        self.is_due_soon &= queues.busy() != 0;
        if std::mem::take(&mut self.defers_to_caller) && queues.busy() != 0 {
            (self.is_due_soon, queues.needs_supervisor) = (false, true);
        }
    }

    /// Begins a pass of the supervisor. True if callers are doing the collecting.
    pub(super) fn begin_pass(&mut self, now: u64) -> bool {
        self.elapsed = now.saturating_sub(std::mem::replace(&mut self.last_pass, now));
        self.defers_to_caller =
            std::mem::take(&mut self.caller_collections) > self.elapsed / CALLER_COLLECT_INTERVAL;
        self.defers_to_caller
    }

    /// Tells each child after how many answers to ring the doorbell. Returns the time of the next
    /// pass, which is no later than `next`.
    pub(super) fn end_pass(&mut self, queues: &mut Queues, mut next: u64) -> u64 {
        let (now, busy) = (self.last_pass, queues.busy() as usize);
        let poll_interval = if busy < queues.len() { SHORT_POLL_INTERVAL } else { POLL_INTERVAL };
        let batch_interval =
            if busy < self.cpus { SHORT_POLL_INTERVAL } else { BUSY_BATCH_INTERVAL };
        if self.defers_to_caller {
            next = next.min(now + POLL_INTERVAL);
        }
        for queue in queues.iter_mut() {
            // The stall checks and timeouts have not covered the tasks that this pass has posted.
            if queue.needs_wake {
                next = next.min(now + SHORT_POLL_INTERVAL);
            }
            let answered = queue.ring.answered();
            let answers = answered - std::mem::replace(&mut queue.answered_at_pass, answered);
            if self.defers_to_caller || queue.len() == 0 || !queue.is_ready() {
                queue.ring.disarm();
                continue;
            }
            let count =
                if answers > self.elapsed / batch_interval { queue.len().div_ceil(2) } else { 1 };
            queue.ring.arm(count);
            if queue.ring.have_ended(count) {
                next = next.min(now);
            } else if count > 1 {
                next = next.min(now + poll_interval);
            }
        }
        (self.is_due_soon, queues.needs_supervisor) = (next <= now + POLL_INTERVAL, false);
        next
    }
}
