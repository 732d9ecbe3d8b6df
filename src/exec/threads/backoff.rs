//! Consumer back-off: a thread that has caught up with the submitter pauses for a moment.
//!
//! A thread that runs the newest tasks contends with the submitter for the cache line of every task
//! that the submitter links an edge to, which makes both several times slower. A thread catches up
//! only if it has time to spare, so the pause costs no throughput.

use crate::clock::{self, US};
use crate::graph::shard_of;

/// The newest tasks, to which the submitter is likely to link the next.
const MARGIN: u32 = 128;
/// How long a thread pauses.
const PAUSE: u64 = 40 * US;
/// With more nanoseconds than this between two submits, contention is too rare to be worth a pause.
const BRISK: u64 = 1500;

/// What one thread knows of the stream. Tasks are named by the low half of their `Node::serial`.
#[derive(Default)]
pub(super) struct Backoff {
    /// The shard whose stream it is.
    shard: usize,
    /// The tasks up to this one can be run without reading the head, which is the newest task.
    horizon: u32,
    /// The last look: the head, the time, and the tasks that this thread had run.
    head: u32,
    time: u64,
    runs: u64,
}

fn is_after(serial: u32, other: u32) -> bool {
    serial.wrapping_sub(other) as i32 > 0
}

impl Backoff {
    #[inline]
    pub(super) fn is_clear(&self, serial: u64) -> bool {
        serial == 0 || shard_of(serial) == self.shard && !is_after(serial as u32, self.horizon)
    }

    /// Called before running a task beyond `horizon`. Measures the submitter's pace, pauses if the
    /// thread is close behind it, and moves `horizon`. The pause ends early once `wanted` returns
    /// false.
    #[inline(never)]
    pub(super) fn look(
        &mut self,
        serial: u64,
        runs: u64,
        head: impl Fn() -> u32,
        wanted: impl Fn() -> bool,
    ) {
        let (newest, mut now) = (head(), clock::now());
        let is_same = self.shard == shard_of(serial);
        self.shard = shard_of(serial);
        let serial = serial as u32;
        let submitted = u64::from(newest.wrapping_sub(self.head));
        let is_brisk = now - self.time < submitted * BRISK;
        let keeps_up = 4 * (runs - self.runs + u64::from(MARGIN)) >= 3 * submitted;
        (self.head, self.time, self.runs) = (newest, now, runs);
        if !(is_same && is_brisk && keeps_up) {
            // By then enough tasks have passed to measure the pace again.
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
