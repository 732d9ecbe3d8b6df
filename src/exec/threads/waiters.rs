//! A place to sleep that may lie in shared memory, where one call wakes every sleeper.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use crate::sync::{AtomicU32, Futex, fence};

/// An event count. The sleeper announces itself, fences and looks; the waker makes its change,
/// fences and looks for sleepers. One of them sees the other.
#[derive(Default)]
pub(crate) struct Waiters {
    futex: Futex,
    sleepers: AtomicU32,
}

impl Waiters {
    /// Sleeps until the next [`Waiters::wake`], if `needed` says so. May return for no reason.
    pub(crate) fn sleep(&self, limit: Option<Duration>, needed: impl FnOnce() -> bool) {
        self.sleepers.fetch_add(1, Relaxed);
        let count = self.futex.word.load(Acquire);
        fence(SeqCst);
        if needed() {
            self.futex.wait(count, limit);
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    pub(crate) fn wake(&self) {
        fence(SeqCst);
        if self.any() {
            self.futex.word.fetch_add(1, Release);
            self.futex.wake_all();
        }
    }

    pub(crate) fn any(&self) -> bool {
        self.sleepers.load(Relaxed) != 0
    }
}
