//! The queue by priority that all threads serve.
//!
//! Submitters do not take its lock. Each shard has a list of *arrivals*, which a thread moves to the
//! queue when one of them may be next. A stream of one priority thus changes cores in batches.
//!
//! # No arrival is missed
//!
//! Under its list's lock, a submitter sets the list's bit if the list was empty, and raises `arriving`.
//! A thread clears `arriving`, then the bits, and then empties the lists that had one. A submitter that
//! comes too late for that has met the thread at the bit or at the lock, and so finds `arriving` cleared.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::Ranked;
use super::inbox::{EMPTY, top_of};
use crate::sync::{AtomicI64, AtomicU64, Mutex, prefetch};

/// A submitter fetches the place of an arrival this many ahead, since a thread has read it last.
const AHEAD: usize = 16;

/// Tasks, each after its priority.
type Arrivals = Vec<(i32, u64)>;

#[derive(Default)]
struct Locked {
    queue: Ranked<u64>,
    /// An empty list that is kept for its memory.
    spare: Arrivals,
}

struct Tops {
    /// The priority of the first task in the queue, or `EMPTY`.
    queued: AtomicI64,
    /// No arrival has a higher priority. `EMPTY` if there is none.
    arriving: AtomicI64,
    /// A bit for each list that has arrivals.
    lists: AtomicU64,
}

pub(super) struct SharedQueue {
    locked: CachePadded<Mutex<Locked>>,
    tops: CachePadded<Tops>,
    arrivals: Box<[CachePadded<Mutex<Arrivals>>]>,
}

impl SharedQueue {
    pub(super) fn new(shards: usize) -> Self {
        let [queued, arriving] = [EMPTY; 2].map(AtomicI64::new);
        Self {
            locked: CachePadded::default(),
            tops: CachePadded::new(Tops { queued, arriving, lists: AtomicU64::new(0) }),
            arrivals: (0..shards).map(|_| CachePadded::default()).collect(),
        }
    }

    /// The highest priority, or `EMPTY`. It may be too high for a moment.
    #[inline]
    pub(super) fn top(&self) -> i64 {
        // Acquire "moving".
        let arriving = self.tops.arriving.load(Acquire);
        arriving.max(self.tops.queued.load(Relaxed))
    }

    /// Adds a task that is submitted to `shard`.
    #[inline]
    pub(super) fn push_new(&self, shard: usize, priority: i32, id: u64) {
        let mut arrivals = self.arrivals[shard].lock();
        if arrivals.is_empty() {
            self.tops.lists.fetch_or(1 << shard, AcqRel);
        }
        arrivals.push((priority, id));
        prefetch(arrivals.as_ptr().wrapping_add(arrivals.len() + AHEAD));
        if self.tops.arriving.load(Relaxed) < priority.into() {
            self.tops.arriving.fetch_max(priority.into(), Relaxed);
        }
    }

    pub(super) fn push(&self, priority: i32, ids: impl IntoIterator<Item = u64>) {
        let push =
            |queue: &mut Ranked<u64>| ids.into_iter().for_each(|id| queue.push(priority, id));
        // The arrivals of its priority were there first.
        self.change(|_| i64::from(priority) - 1, push);
    }

    pub(super) fn push_front(&self, priority: i32, id: u64) {
        self.change(|_| i64::MAX, |queue| queue.push_front(priority, id));
    }

    /// Lets `take` have tasks from the front of the queue, if the first has a priority of at least `least`.
    #[inline]
    pub(super) fn take(
        &self,
        least: i32,
        take: impl FnOnce(&mut Ranked<u64>) -> Option<u64>,
    ) -> Option<u64> {
        let take = |queue: &mut _| (top_of(queue) >= least.into()).then(|| take(queue))?;
        (self.top() >= least.into()).then(|| self.change(top_of, take))?
    }

    /// Runs `change`, after adding the arrivals unless none has a priority above `may_wait`.
    #[inline(never)]
    fn change<R>(
        &self,
        may_wait: impl FnOnce(&Ranked<u64>) -> i64,
        change: impl FnOnce(&mut Ranked<u64>) -> R,
    ) -> R {
        let locked = &mut *self.locked.lock();
        let arriving = self.tops.arriving.load(Relaxed);
        if arriving > may_wait(&locked.queue) {
            self.add_arrivals(locked, arriving);
        }
        let result = change(&mut locked.queue);
        // Every thread reads this line between two tasks.
        if self.tops.queued.load(Relaxed) != top_of(&locked.queue) {
            self.tops.queued.store(top_of(&locked.queue), Relaxed);
        }
        result
    }

    fn add_arrivals(&self, Locked { queue, spare }: &mut Locked, arriving: i64) {
        self.tops.queued.store(arriving.max(top_of(queue)), Relaxed);
        // Release "moving": other threads still see that priority. If it has risen since, it stays.
        let _ = self.tops.arriving.compare_exchange(arriving, EMPTY, Release, Relaxed);
        let lists = self.tops.lists.swap(0, AcqRel);
        for (_, list) in self.arrivals.iter().enumerate().filter(|(at, _)| lists >> at & 1 != 0) {
            std::mem::swap(spare, &mut list.lock());
            spare.drain(..).for_each(|(priority, id)| queue.push(priority, id));
        }
    }
}

/// Loom models. A lost arrival would be a task that no thread ever sees.
#[cfg(all(test, loom))]
mod model {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_arrival_that_races_with_a_take_is_seen_afterwards() {
        for (shard, priority) in [(0, 1), (0, 2), (1, 1), (1, 2), (1, -1)] {
            loom::model(move || {
                let shared = Arc::new(SharedQueue::new(2));
                shared.push_new(0, 1, 10);
                let submitter = loom::thread::spawn({
                    let shared = shared.clone();
                    move || shared.push_new(shard, priority, 11)
                });
                let take = || shared.take(i32::MIN, Ranked::pop);
                let first = take();
                submitter.join().unwrap();
                let mut all = [first, take()];
                all.sort_unstable();
                assert_eq!((all, take()), ([Some(10), Some(11)], None));
                assert_eq!(shared.top(), EMPTY);
            });
        }
    }
}
