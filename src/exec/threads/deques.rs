//! The deques of all permits. A bitmap lists those that may have tasks, so that a search takes no time
//! for the threads that sleep.
//!
//! A deque is listed before its owner adds a task, and until the owner lets go of it empty. The bit is
//! thus part of queueing a task, and the fences of `permits.rs` cover it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_deque::{Steal, Stealer, Worker};
use crossbeam_utils::CachePadded;

use crate::bits;

pub(crate) struct Deques {
    stealers: Box<[Stealer<u64>]>,
    listed: Box<[CachePadded<AtomicU64>]>,
}

/// The owner's end of a deque.
pub(super) struct Deque {
    worker: Worker<u64>,
    is_listed: Cell<bool>,
    index: usize,
    all: Arc<Deques>,
}

impl Deque {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.worker.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.worker.is_empty()
    }

    #[inline]
    pub(super) fn push(&self, id: u64) {
        self.list();
        self.worker.push(id);
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<u64> {
        self.worker.pop()
    }

    #[inline]
    fn list(&self) {
        if !self.is_listed.get() {
            self.toggle();
        }
    }

    /// Called when its thread lets go of the permit.
    pub(super) fn rest(&self) {
        if self.is_listed.get() && self.is_empty() {
            self.toggle();
        }
    }

    #[cold]
    fn toggle(&self) {
        self.is_listed.update(|is_listed| !is_listed);
        self.all.listed[self.index / 64].fetch_xor(1 << (self.index % 64), Relaxed);
    }
}

impl Deques {
    pub(super) fn new(count: usize) -> (Arc<Self>, Vec<Deque>) {
        let workers: Vec<_> = (0..count).map(|_| Worker::new_lifo()).collect();
        let stealers = workers.iter().map(Worker::stealer).collect();
        let listed = (0..count.div_ceil(64)).map(|_| CachePadded::default()).collect();
        let all = Arc::new(Self { stealers, listed });
        let deque =
            |(index, worker)| Deque { worker, is_listed: false.into(), index, all: all.clone() };
        let deques = workers.into_iter().enumerate().map(deque).collect();
        (all, deques)
    }

    pub(super) fn len(&self) -> usize {
        self.stealers.len()
    }

    /// The first deque from `index` on that has a task.
    #[inline]
    fn next_with_work(&self, mut index: usize) -> Option<usize> {
        loop {
            index = bits::first_from(index, |word| Some(self.listed.get(word)?.load(Relaxed)))?;
            if !self.stealers[index].is_empty() {
                return Some(index);
            }
            index += 1;
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.next_with_work(0).is_some()
    }

    /// Moves up to `most` tasks to `thief` from another deque, the first from `first` on that has any. Gives
    /// that deque's index, and one more task.
    pub(super) fn steal(&self, first: usize, thief: &Deque, most: usize) -> Option<(usize, u64)> {
        for (mut from, end) in [(first, self.len()), (0, first)] {
            while let Some(victim) = self.next_with_work(from).filter(|&it| it < end) {
                from = victim + 1;
                if victim == thief.index {
                    continue;
                }
                thief.list();
                match self.stealers[victim].steal_batch_with_limit_and_pop(&thief.worker, most) {
                    Steal::Success(id) => return Some((victim, id)),
                    Steal::Retry => from = victim,
                    Steal::Empty => {}
                }
            }
        }
        None
    }

    /// Whether there is a deque `index`, with a task in it.
    pub(crate) fn has_queued(&self, index: u32) -> bool {
        self.stealers.get(index as usize).is_some_and(|deque| !deque.is_empty())
    }

    /// The oldest task in deque `index`.
    pub(crate) fn steal_oldest(&self, index: u32) -> Option<u64> {
        self.stealers.get(index as usize)?.steal().success()
    }
}
