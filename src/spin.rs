//! The short busy wait that comes before every sleep.

use std::hint::spin_loop;

use crate::clock::{self, US};

/// How long to spin before sleeping, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience(pub(crate) u32);

impl Patience {
    /// A sleep and a wake-up cost about as much as the longest of these. With more workers than
    /// CPUs, whoever spins may be keeping the one it waits for off the processor.
    pub(crate) fn for_load(workers: usize, cpus: usize) -> Self {
        match cpus {
            _ if workers > 2 * cpus => Self(5_000),
            1 => Self(5_000),
            _ => Self(60_000),
        }
    }
}

/// One busy wait.
pub(crate) struct Spin {
    patience: u64,
    rounds: u32,
    /// Zero until the clock has been read: the shortest waits never read it.
    began: u64,
    yielded: u64,
}

impl Spin {
    /// Between two offers of the processor to other threads.
    const YIELD_EVERY: u64 = 3 * US;
    /// How long a consumer leaves a busy producer alone, so that work arrives in batches and not
    /// one contested cache line at a time.
    const BATCH: u64 = 3 * US;

    pub(crate) fn new(patience: Patience) -> Self {
        Self { patience: patience.0.into(), rounds: 0, began: 0, yielded: 0 }
    }

    /// Pauses for an instant. False once it is time to sleep.
    #[inline]
    pub(crate) fn again(&mut self) -> bool {
        if cfg!(loom) {
            return false;
        }
        spin_loop();
        self.rounds += 1;
        !self.rounds.is_multiple_of(16) || self.check_clock()
    }

    /// Lets a batch gather, for as long as `streaming` holds.
    pub(crate) fn let_batch_gather(&mut self, streaming: impl Fn() -> bool) {
        if cfg!(loom) || !streaming() {
            return;
        }
        let end = clock::now() + Self::BATCH;
        while streaming() && clock::now() < end {
            spin_loop();
        }
        // The next `again` looks at the clock.
        self.rounds = 15;
    }

    fn check_clock(&mut self) -> bool {
        let now = clock::now();
        if self.began == 0 {
            (self.began, self.yielded) = (now, now);
        }
        if now - self.yielded >= Self::YIELD_EVERY {
            std::thread::yield_now();
            self.yielded = now;
        }
        now - self.began < self.patience
    }
}
