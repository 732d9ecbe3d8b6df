//! Keeping a distance from the head of a stream.
//!
//! A thread that runs the newest tasks fights the submitter for every cache line that it links an
//! edge to, which makes both several times slower. It gets there only by having time to spare, so
//! it loses nothing by letting the stream get ahead for a moment.

use crate::clock::{self, US};

/// The newest tasks, to which the submitter is likely to link the next.
const MARGIN: u32 = 128;
/// How long the stream is left alone.
const PAUSE: u64 = 40 * US;
/// A stream with more nanoseconds than this between two tasks is too slow to be in the way.
const BRISK: u64 = 1500;

/// What one thread knows of the stream. Tasks are named by their `Node::serial`.
#[derive(Default)]
pub(super) struct Backoff {
    /// The tasks up to this one can be run without a look at the head.
    horizon: u32,
    /// The last look: the head, the time, and the tasks that this thread had run.
    head: u32,
    time: u64,
    runs: u64,
    /// Whether that look found it keeping up with a brisk stream.
    pub(super) is_close: bool,
}

fn is_after(serial: u32, other: u32) -> bool {
    serial.wrapping_sub(other) as i32 > 0
}

impl Backoff {
    #[inline(always)]
    pub(super) fn is_clear(&self, serial: u32) -> bool {
        serial == 0 || !is_after(serial, self.horizon)
    }

    /// Comes before a task that is not clear. The pause ends early once it is no longer `wanted`.
    #[inline(never)]
    pub(super) fn look(
        &mut self,
        serial: u32,
        runs: u64,
        head: impl Fn() -> u32,
        wanted: impl Fn() -> bool,
    ) {
        let (newest, mut now) = (head(), clock::now());
        let submitted = u64::from(newest.wrapping_sub(self.head));
        let is_brisk = now - self.time < submitted * BRISK;
        let keeps_up = 4 * (runs - self.runs + u64::from(MARGIN)) >= 3 * submitted;
        (self.head, self.time, self.runs) = (newest, now, runs);
        self.is_close = is_brisk && keeps_up;
        if !self.is_close {
            // Far enough to judge the pace again.
            self.horizon = newest.wrapping_add(MARGIN / 4);
            return;
        }
        if is_after(serial.wrapping_add(2 * MARGIN), newest) {
            while now < self.time + PAUSE && wanted() {
                std::hint::spin_loop();
                now = clock::now();
            }
        }
        let horizon = head().wrapping_sub(MARGIN);
        // A stream that has stalled must not make each of its last tasks pause.
        self.horizon = if is_after(horizon, serial) { horizon } else { newest };
    }
}
