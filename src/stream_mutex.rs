//! A mutex that streams of short critical sections take in long turns.
//!
//! If two threads alternated, each critical section would move the protected cache lines to another
//! core, at about four times its cost. So a thread that keeps colliding with a rival goes elsewhere,
//! or leaves the mutex to the rival for a while.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use crate::clock::{self, US};
use crate::spin::{Spin, SpinBudget};
use crate::sync::{Mutex, MutexGuard, this_thread};

/// Threads are rivals after this many collisions, each within `RIVALRY` of another thread's. The number
/// is even, so that two rivals give way in turn.
const COLLISIONS: u32 = 4;
const RIVALRY: u64 = 10 * US;
/// The nanoseconds for which a thread leaves the mutex to each rival, and the most such turns.
const TURN: u32 = 40_000;
const MOST_TURNS: u32 = 16;
/// A thread that slept at once would cost the holder a system call.
const BEFORE_SLEEP: SpinBudget = SpinBudget(5_000);

#[derive(Default)]
pub(crate) struct StreamMutex<T> {
    mutex: Mutex<T>,
    /// The latest collision, and how many have led up to it. These are hints, so a race does no harm.
    collider: AtomicUsize,
    collided_at: AtomicU64,
    collisions: AtomicU32,
    /// The threads that are waiting for their turn.
    rivals: AtomicU32,
}

impl<T> StreamMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        let (collider, collided_at, collisions, rivals) = Default::default();
        Self { mutex: Mutex::new(value), collider, collided_at, collisions, rivals }
    }

    /// Locks it for a use that is no part of a stream.
    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.mutex.lock()
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.mutex.try_lock()
    }

    /// Locks it for one of many uses.
    #[inline(always)]
    pub(crate) fn lock_in_turn(&self) -> MutexGuard<'_, T> {
        self.lock_or_leave(|| false).expect("it does not leave")
    }

    /// The same, but if this thread has a rival and `leave` then returns true, it gives `None`.
    #[inline(always)]
    pub(crate) fn lock_or_leave(&self, leave: impl FnOnce() -> bool) -> Option<MutexGuard<'_, T>> {
        self.try_lock().or_else(|| self.collide(leave))
    }

    #[cold]
    fn collide(&self, leave: impl FnOnce() -> bool) -> Option<MutexGuard<'_, T>> {
        if self.has_rival() {
            if leave() {
                return None;
            }
            let rivals = self.rivals.fetch_add(1, Relaxed) + 1;
            let mut pause = Spin::new(SpinBudget(TURN * rivals.min(MOST_TURNS)));
            while pause.again() {}
            self.rivals.fetch_sub(1, Relaxed);
        }
        let mut spin = Spin::new(BEFORE_SLEEP);
        let tries = std::iter::from_fn(|| spin.again().then(|| self.try_lock()));
        Some(tries.flatten().next().unwrap_or_else(|| self.lock()))
    }

    /// Notes a collision of this thread. True if it completes a series.
    fn has_rival(&self) -> bool {
        let (this, now) = (this_thread(), clock::now());
        let is_recent = now.saturating_sub(self.collided_at.swap(now, Relaxed)) < RIVALRY;
        let is_another = self.collider.swap(this, Relaxed) != this;
        let before = if is_recent { self.collisions.load(Relaxed) } else { 0 };
        let collisions = before + u32::from(is_another);
        self.collisions.store(collisions % COLLISIONS, Relaxed);
        collisions == COLLISIONS
    }
}
