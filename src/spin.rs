//! The short busy wait that comes before every sleep, and the waits that let a batch of tasks gather.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use crate::clock::{self, US};

/// How long to spin before sleeping, in nanoseconds.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct SpinBudget(pub(crate) u32);

impl SpinBudget {
    /// The budget for `workers` that share `cpus`. It is normally 60 µs, about the cost of a sleep
    /// and a wake-up. With one CPU, or more than two workers for each, it is 5 µs, since the
    /// spinning thread may be keeping the one that it waits for off the processor.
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
    budget: u64,
    rounds: u32,
    /// Zero until the clock has been read: the shortest waits never read it.
    began: u64,
    yielded: u64,
}

impl Spin {
    /// The time between two calls of `yield_now`, which let a thread that shares this CPU run.
    const YIELD_EVERY: u64 = 3 * US;

    pub(crate) fn new(budget: SpinBudget) -> Self {
        Self { budget: budget.0.into(), rounds: 0, began: 0, yielded: 0 }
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

    /// Gives another core about the time to fetch a cache line and answer in it.
    #[inline]
    pub(crate) fn pause_briefly() {
        (0..4).for_each(|_| spin_loop());
    }

    /// Spins for `span` without reading the producer's queue, or until it is no longer `streaming`.
    /// Its tasks then arrive as a batch, and not one contended cache line at a time.
    #[inline]
    pub(crate) fn let_batch_gather(&mut self, span: u64, streaming: impl Fn() -> bool) {
        if cfg!(loom) || span == 0 || !streaming() {
            return;
        }
        let end = clock::now() + span;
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
        now - self.began < self.budget
    }
}

/// Back-off for a thread that has to poll. It spins first. Then each sleep is a sixteenth of the
/// time waited so far, so that polling adds little to a wait of any length.
pub(crate) struct Backoff {
    spin: Spin,
    /// Zero until the spin is over.
    since: u64,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { spin: Spin::new(SpinBudget(60_000)), since: 0 }
    }
}

impl Backoff {
    /// The bounds of one sleep.
    const MIN_SLEEP: u64 = 20 * US;
    const MAX_SLEEP: u64 = 4000 * US;

    /// Spins once and returns `None`, or returns the nanoseconds to sleep.
    pub(crate) fn next(&mut self) -> Option<u64> {
        if self.since == 0 && self.spin.again() {
            return None;
        }
        let now = clock::now();
        self.since = if self.since == 0 { now } else { self.since };
        Some(((now - self.since) / 16).clamp(Self::MIN_SLEEP, Self::MAX_SLEEP))
    }

    /// Pauses or sleeps.
    pub(crate) fn pause(&mut self) {
        self.next().inspect(|&nanos| std::thread::sleep(std::time::Duration::from_nanos(nanos)));
    }
}

/// Polls, with a [`Backoff`], until it `is_done`. False if `deadline` came first.
pub(crate) fn poll_until(deadline: u64, mut is_done: impl FnMut() -> bool) -> bool {
    let mut backoff = Backoff::default();
    while !is_done() {
        if clock::now() >= deadline {
            return false;
        }
        backoff.pause();
    }
    true
}

/// Detects a *stream*: many submits with no wait between them. An executor serves a stream for
/// throughput and not for latency. It is only a hint, so callers that race may lose a count.
#[derive(Default)]
pub(crate) struct StreamDetector {
    submits: CachePadded<AtomicU64>,
    /// On a line of its own, since consumers read it while `submits` changes.
    is_streaming: CachePadded<AtomicBool>,
}

impl StreamDetector {
    const THRESHOLD: u64 = 16;

    #[inline]
    pub(crate) fn count_submit(&self) {
        let submits = self.submits.load(Relaxed) + 1;
        self.submits.store(submits, Relaxed);
        if submits == Self::THRESHOLD {
            self.is_streaming.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_streaming(&self) -> bool {
        self.is_streaming.load(Relaxed)
    }

    /// The submits since the last [`StreamDetector::end`].
    pub(crate) fn submits(&self) -> u64 {
        self.submits.load(Relaxed)
    }

    /// Starts counting again, because someone wants results now. True if there was a stream.
    #[inline]
    pub(crate) fn end(&self) -> bool {
        self.submits.store(0, Relaxed);
        self.is_streaming() && self.is_streaming.swap(false, Relaxed)
    }
}

/// Decides whether a consumer that has run out of tasks should wait for a batch to gather. It
/// should if they arrive in a stream and are very short.
#[derive(Default)]
pub(crate) struct BatchDelay {
    /// When it last found work in a stream, and how many tasks it had run by then.
    resumed: (u64, u64),
}

impl BatchDelay {
    /// Tasks that take fewer nanoseconds than this, on average, are short.
    const SHORT: u64 = 600;
    /// How long a batch gathers. It must outweigh the few cache misses that each batch costs the
    /// producer.
    const BATCH: u64 = 20 * US;

    /// Notes that the consumer has no work left, after `runs` tasks in all. Gives the time for
    /// which it should let a batch gather.
    #[inline]
    pub(crate) fn pause(&mut self, runs: u64, streaming: bool) -> u64 {
        let (since, before) = self.resumed;
        let are_short = streaming && clock::now() - since < (runs - before + 2) * Self::SHORT;
        if are_short { Self::BATCH } else { 0 }
    }

    #[inline]
    pub(crate) fn resume(&mut self, runs: u64, streaming: bool) {
        if streaming {
            self.resumed = (clock::now(), runs);
        }
    }
}
