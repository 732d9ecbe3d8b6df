//! How closely the supervisor follows a pool.
//!
//! | when | the children ring | the supervisor is back |
//! |---|---|---|
//! | a caller is collecting | never | after a nap |
//! | answers come in quick succession | when a ring is half empty | after a nap |
//! | otherwise | at every answer | at the next checkup or deadline |
//!
//! In the last case a new task rings the bell, so that it is armed for. So there is always either
//! a nap that will end or a bell that will ring.

use super::{Crew, Ended, Visitor};
use crate::clock::{MS, NEVER, US};

/// A nap, and a short one for when a child is idle and may be waiting for what has been answered.
const NAP: (u64, u64) = (MS, 250 * US);
/// A caller that collects this often is left to it.
const ATTENTIVE: u64 = 100 * US;
/// Answers that come this often are collected in batches: while a CPU is free, and while the
/// supervisor has to take one from a child.
const FLOWING: (u64, u64) = (250 * US, 2 * MS);

#[derive(Default)]
pub(super) struct Watch {
    /// Whether the supervisor will be back within a nap.
    is_near: bool,
    /// Whether it has left the collecting to a caller.
    stands_back: bool,
    alarm: bool,
    /// Callers' visits since `looked`.
    visits: u64,
    looked: u64,
}

impl Watch {
    /// Something has changed that the supervisor has to plan for.
    #[inline]
    pub(super) fn call(&mut self) {
        self.alarm |= !std::mem::replace(&mut self.is_near, true);
    }

    #[inline]
    pub(super) fn take_alarm(&mut self) -> bool {
        std::mem::take(&mut self.alarm)
    }

    #[inline]
    pub(super) fn note(&mut self, visitor: Visitor) {
        match visitor {
            Visitor::Supervisor => self.is_near = true,
            _ => self.visits += 1,
        }
    }
}

impl Crew {
    pub(super) fn caller_leaves(&mut self) {
        self.end_stream();
        self.watch.visits = 0;
        self.watch.alarm |= std::mem::take(&mut self.watch.stands_back) && self.busy != 0;
        self.watch.is_near &= self.busy != 0;
    }

    pub(super) fn supervise(&mut self, now: u64, ended: &mut Ended) -> u64 {
        self.watch.is_near = true;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.watch.looked, now));
        self.watch.stands_back = std::mem::take(&mut self.watch.visits) > elapsed / ATTENTIVE;
        if !self.watch.stands_back {
            self.end_stream();
        }
        let mut next = self.groups.turns.as_mut().map_or(NEVER, |turns| turns.advance(now));
        for index in 0..self.lanes.len() {
            next = next.min(self.care_for(index, now, ended));
        }
        let had_turns = self.groups.turns.is_some();
        self.adjust_width(now);
        self.pump(ended);
        self.share_out(true, ended);
        next = next.min(self.next_adjustment());
        self.has_priorities &= self.busy != 0;
        if !had_turns && self.groups.turns.is_some() {
            next = now;
        }
        next = next.min(self.arm(now, elapsed));
        // Tasks posted just now have had no checkup or timeout planned.
        if !self.touched.is_empty() {
            next = next.min(now + NAP.1);
        }
        self.watch.is_near = next <= now + NAP.0;
        next
    }

    fn arm(&mut self, now: u64, elapsed: u64) -> u64 {
        let nap = now + if (self.busy as usize) < self.lanes.len() { NAP.1 } else { NAP.0 };
        let mut next = if self.watch.stands_back { now + NAP.0 } else { NEVER };
        let flowing = if (self.busy as usize) < self.policy.cpus { FLOWING.0 } else { FLOWING.1 };
        for lane in &mut self.lanes {
            let answers = lane.ring.answered()
                - std::mem::replace(&mut lane.seen_by_watch, lane.ring.answered());
            if self.watch.stands_back || lane.len() == 0 || !lane.is_ready() {
                lane.ring.disarm();
                continue;
            }
            let count = if answers > elapsed / flowing { lane.len().div_ceil(2) } else { 1 };
            lane.ring.arm(count);
            if lane.ring.have_ended(count) {
                next = now;
            } else if count > 1 {
                next = next.min(nap);
            }
        }
        next
    }
}
