//! Where callers and tasks sleep until something has happened. An event wakes only those that wait
//! for it, so its cost does not grow with the number of sleepers.
//!
//! A sleeper enters the queue, fences and looks; a waker makes its change, fences and looks for
//! sleepers. One of them sees the other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use crate::sync::{AtomicU32, Futex, Mutex, fence};

/// What a sleeper waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// The end of this task.
    Task(u64),
    /// The end of any task that is being watched.
    AnyTask,
    /// A new task that is pinned to this thread.
    Pinned(usize),
    /// A release of arena memory, or a change in whether one can come.
    Memory,
    /// An answer from the hosts.
    Hosts,
}

#[derive(Default)]
pub(crate) struct WaitQueue {
    /// By topic and address.
    sleepers: Mutex<BTreeMap<(Topic, usize), Arc<Futex>>>,
    len: AtomicU32,
}

impl WaitQueue {
    /// Sleeps until one of `topics` is woken, if `needed` says so. May return for no reason.
    pub(crate) fn sleep(
        &self,
        topics: impl Iterator<Item = Topic> + Clone,
        limit: Option<Duration>,
        needed: impl FnOnce() -> bool,
    ) {
        let futex = Arc::<Futex>::default();
        let keys = topics.map(|topic| (topic, Arc::as_ptr(&futex).addr()));
        self.sleepers.lock().extend(keys.clone().map(|key| (key, futex.clone())));
        self.len.fetch_add(1, Relaxed);
        fence(SeqCst);
        if needed() {
            futex.wait(0, limit);
        }
        self.len.fetch_sub(1, Relaxed);
        let mut sleepers = self.sleepers.lock();
        keys.for_each(|key| drop(sleepers.remove(&key)));
    }

    pub(crate) fn wake(&self, topic: Topic) {
        self.wake_ranges([(topic, topic)]);
    }

    /// Wakes those that wait for task `id`, which was being watched and has ended.
    pub(crate) fn wake_for_task(&self, id: u64) {
        self.wake_ranges([(Topic::Task(id), Topic::Task(id)), (Topic::AnyTask, Topic::AnyTask)]);
    }

    pub(crate) fn wake_all(&self) {
        self.wake_ranges([(Topic::Task(0), Topic::Hosts)]);
    }

    fn wake_ranges<const N: usize>(&self, ranges: [(Topic, Topic); N]) {
        fence(SeqCst);
        if self.len.load(Relaxed) == 0 {
            return;
        }
        let sleepers = self.sleepers.lock();
        let found =
            ranges.iter().flat_map(|&(from, to)| sleepers.range((from, 0)..=(to, usize::MAX)));
        let found: smallvec::SmallVec<[_; 2]> = found.map(|(_, futex)| futex.clone()).collect();
        drop(sleepers);
        for futex in found {
            if futex.word.swap(1, Release) == 0 {
                futex.wake_all();
            }
        }
    }
}
