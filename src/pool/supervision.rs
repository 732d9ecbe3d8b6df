//! How closely the supervisor follows a pool.
//!
//! | when | the children ring | the supervisor is back |
//! |---|---|---|
//! | a caller is collecting | never | after a nap |
//! | answers come in quick succession | when a ring is half empty | after a nap |
//! | otherwise | at every answer | at the next checkup or deadline |
//!
//! In the last case a new task rings the doorbell, so that it is armed for. So there is always either
//! a nap that will end or a doorbell that will ring.

use super::{Collector, Ended, PoolState};
use crate::clock::{MS, NEVER, US};

/// A nap, and a short one for when a child is idle and may be waiting for what has been answered.
const POLL_INTERVAL: u64 = MS;
const SHORT_POLL_INTERVAL: u64 = 250 * US;
/// A caller that collects this often is left to it.
const CALLER_COLLECT_INTERVAL: u64 = 100 * US;
/// Answers that come this often are collected in batches: while a CPU is free, and while the
/// supervisor has to take one from a child.
const BATCH_INTERVAL: u64 = 250 * US;
const BUSY_BATCH_INTERVAL: u64 = 2 * MS;

#[derive(Default)]
pub(super) struct Supervision {
    /// Whether the supervisor will be back within a nap.
    is_due_soon: bool,
    /// Whether it has left the collecting to a caller.
    defers_to_caller: bool,
    must_ring: bool,
    /// Callers' visits since `last_pass`.
    caller_collections: u64,
    last_pass: u64,
}

impl Supervision {
    /// Something has changed that the supervisor has to plan for.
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
        let mut next = self.groups.turns.as_mut().map_or(NEVER, |turns| turns.advance(now));
        for index in 0..self.queues.len() {
            next = next.min(self.supervise_child(index, now, ended));
        }
        let had_turns = self.groups.turns.is_some();
        self.adjust_active_limit(now);
        self.post_queued(ended);
        self.rebalance(true, ended);
        next = next.min(self.next_adjustment());
        self.has_priorities &= self.busy != 0;
        if !had_turns && self.groups.turns.is_some() {
            next = now;
        }
        next = next.min(self.arm(now, elapsed));
        // Tasks posted just now have had no checkup or timeout planned.
        if !self.to_wake.is_empty() {
            next = next.min(now + SHORT_POLL_INTERVAL);
        }
        self.supervision.is_due_soon = next <= now + POLL_INTERVAL;
        next
    }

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
