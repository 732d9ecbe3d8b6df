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

use super::{Collector, Ended, PoolState};
use crate::clock::{MS, NEVER, US};

/// The time between the supervisor's passes while it polls.
const POLL_INTERVAL: u64 = MS;
/// The same while a child is idle, since its next task may depend on an answer that has not been
/// collected.
const SHORT_POLL_INTERVAL: u64 = 250 * US;
/// If callers collect at least this often, the supervisor leaves the collecting to them.
const CALLER_COLLECT_INTERVAL: u64 = 100 * US;
/// While a CPU is free for the supervisor, answers that come at least this often are collected in
/// batches.
const BATCH_INTERVAL: u64 = 250 * US;
/// The same while no CPU is free. It is longer, since each pass then preempts a child.
const BUSY_BATCH_INTERVAL: u64 = 2 * MS;

#[derive(Default)]
pub(super) struct Supervision {
    /// Whether the supervisor's next pass comes within `POLL_INTERVAL`, so that it need not be
    /// woken.
    is_due_soon: bool,
    /// Whether the supervisor has left the collecting to a caller.
    defers_to_caller: bool,
    /// Whether the doorbell is to be rung before the pool's lock is released.
    must_ring: bool,
    /// How often callers have collected since `last_pass`.
    caller_collections: u64,
    last_pass: u64,
}

impl Supervision {
    /// Makes sure that the supervisor comes soon, because it has a new task or deadline to plan
    /// for.
    #[inline]
    pub(super) fn notify(&mut self) {
        self.must_ring |= !std::mem::replace(&mut self.is_due_soon, true);
    }

    #[inline]
    pub(super) fn take_must_ring(&mut self) -> bool {
        std::mem::take(&mut self.must_ring)
    }

    #[inline]
    pub(super) fn note_collection(&mut self, collector: Collector) {
        match collector {
            Collector::Supervisor => self.is_due_soon = true,
            _ => self.caller_collections += 1,
        }
    }
}

impl PoolState {
    pub(super) fn caller_leaves(&mut self) {
        self.end_stream();
        self.supervision.caller_collections = 0;
        self.supervision.must_ring |=
            std::mem::take(&mut self.supervision.defers_to_caller) && self.busy != 0;
        self.supervision.is_due_soon &= self.busy != 0;
    }

    pub(super) fn supervise(&mut self, now: u64, ended: &mut Ended) -> u64 {
        self.supervision.is_due_soon = true;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.supervision.last_pass, now));
        self.supervision.defers_to_caller =
            std::mem::take(&mut self.supervision.caller_collections)
                > elapsed / CALLER_COLLECT_INTERVAL;
        if !self.supervision.defers_to_caller {
            self.end_stream();
        }
        let mut next =
            self.groups.reservation.as_mut().map_or(NEVER, |reservation| reservation.advance(now));
        for index in 0..self.queues.len() {
            next = next.min(self.supervise_child(index, now, ended));
        }
        let had_reservation = self.groups.reservation.is_some();
        self.adjust_active_limit(now);
        self.post_queued(ended);
        self.rebalance(true, ended);
        next = next.min(self.next_adjustment());
        self.has_priorities &= self.busy != 0;
        if !had_reservation && self.groups.reservation.is_some() {
            next = now;
        }
        next = next.min(self.arm(now, elapsed));
        // The stall checks and timeouts above did not cover the tasks that this pass has posted.
        if !self.to_wake.is_empty() {
            next = next.min(now + SHORT_POLL_INTERVAL);
        }
        self.supervision.is_due_soon = next <= now + POLL_INTERVAL;
        next
    }

    /// Tells each child after how many answers to ring the doorbell. `elapsed` is the time since
    /// the last pass. Returns the time of the next poll, or `NEVER`.
    fn arm(&mut self, now: u64, elapsed: u64) -> u64 {
        let next_poll = now
            + if (self.busy as usize) < self.queues.len() {
                SHORT_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            };
        let mut next = if self.supervision.defers_to_caller { now + POLL_INTERVAL } else { NEVER };
        let batch_interval = if (self.busy as usize) < self.policy.cpus {
            BATCH_INTERVAL
        } else {
            BUSY_BATCH_INTERVAL
        };
        for queue in &mut self.queues {
            let answers = queue.ring.answered()
                - std::mem::replace(&mut queue.answered_at_arm, queue.ring.answered());
            if self.supervision.defers_to_caller || queue.len() == 0 || !queue.is_ready() {
                queue.ring.disarm();
                continue;
            }
            let count =
                if answers > elapsed / batch_interval { queue.len().div_ceil(2) } else { 1 };
            queue.ring.arm(count);
            if queue.ring.have_ended(count) {
                next = now;
            } else if count > 1 {
                next = next.min(next_poll);
            }
        }
        next
    }
}
