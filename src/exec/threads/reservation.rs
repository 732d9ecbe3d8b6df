//! Fairness between a group that waits for several workers and the single tasks behind it.
//!
//! Keeping idle workers for the group until all are there would let one long task stall every
//! other; never keeping them would let a stream of short tasks starve the group. So the workers are
//! reserved for a period, and then left to other tasks for three times as long. The period doubles
//! each round, up to `LONGEST`.

use crate::clock::MS;

const FIRST: u64 = 2 * MS;
const LONGEST: u64 = 128 * MS;

pub(crate) struct Reservation {
    holding: bool,
    span: u64,
    ends: u64,
}

impl Reservation {
    pub(crate) fn new(now: u64) -> Self {
        Self { holding: true, span: FIRST, ends: now + FIRST }
    }

    /// Whether idle workers are kept for the group.
    pub(crate) fn holding(&self) -> bool {
        self.holding
    }

    /// Moves on to `now`, and gives the time of the next change.
    pub(crate) fn advance(&mut self, now: u64) -> u64 {
        if now >= self.ends {
            self.holding = !self.holding;
            if self.holding {
                self.span = (2 * self.span).min(LONGEST);
            }
            self.ends = now + if self.holding { self.span } else { 3 * self.span };
        }
        self.ends
    }
}
