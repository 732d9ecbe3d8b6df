//! How many children are given tasks that may run anywhere.
//!
//! Short tasks gain nothing from more children than there are CPUs, and lose much: each edge between
//! two rings then costs a sleep and a wake-up. So they go to the first few children only, for as
//! long as those keep answering. Long tasks may be waiting for a device, and go to all.

use super::Crew;
use crate::clock::{NEVER, US};
use crate::mailbox::Length;

/// A child that has not answered for this long has a long task.
const LOOK_EVERY: u64 = 250 * US;

impl Crew {
    /// The number of lanes, from the first, that take tasks which may run anywhere.
    #[inline]
    pub(super) fn width(&self) -> usize {
        let is_narrow = self.width < self.lanes.len()
            && !self.has_priorities
            && (0..self.width).any(|index| self.is_open(index));
        if is_narrow { self.width } else { self.lanes.len() }
    }

    /// When `adjust_width` is due.
    pub(super) fn next_adjustment(&self) -> u64 {
        if self.width < self.lanes.len() && self.busy != 0 { self.next_width } else { NEVER }
    }

    /// Sets the width by what the children have done since the last look.
    pub(super) fn adjust_width(&mut self, now: u64) {
        let (count, cpus) = (self.lanes.len(), self.policy.cpus);
        if count >= cpus.max(2) && now >= self.next_width {
            self.next_width = now + LOOK_EVERY;
            let is_narrow = self.width < count;
            let lengths = self.lanes.iter_mut().filter_map(|lane| {
                let look = (lane.ring.answered(), lane.len() != 0);
                let (answered, was_busy) = std::mem::replace(&mut lane.seen_by_width, look);
                match answered != look.0 || look.1 && lane.ring.have_ended(1) {
                    true => Some(lane.ring.length()),
                    // Among many children, one that has not started may only lack a CPU.
                    false => (was_busy && look.1 && (is_narrow || lane.ring.is_running()))
                        .then_some(Length::Long),
                }
            });
            self.width = match lengths.min() {
                None => self.width,
                Some(Length::Long) => count,
                Some(Length::Short) => cpus,
                // The caller is the bottleneck, and needs a CPU.
                Some(Length::Tiny) => cpus.max(2) - 1,
            };
        }
    }
}
