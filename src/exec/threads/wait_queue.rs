//! Where callers and tasks sleep until something has happened. An event wakes only those that wait
//! for it, so its cost does not grow with the number of sleepers.
//!
//! A sleeper enters the queue, fences and looks; a waker makes its change, fences and looks for
//! sleepers. One of them sees the other.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::sync::{AtomicU32, Futex, Mutex, fence};

/// What a sleeper waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

type Futexes = SmallVec<[Arc<Futex>; 2]>;

#[derive(Default)]
struct Sleepers {
    by_topic: FxHashMap<Topic, Futexes>,
    /// Kept so that a sleep allocates nothing. A late wake-up may end the next sleep on one early.
    spare: Vec<Arc<Futex>>,
}

#[derive(Default)]
pub(crate) struct WaitQueue {
    sleepers: Mutex<Sleepers>,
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
        let mut sleepers = self.sleepers.lock();
        let futex = sleepers.spare.pop().unwrap_or_default();
        futex.word.store(0, Relaxed);
        topics.clone().for_each(|it| sleepers.by_topic.entry(it).or_default().push(futex.clone()));
        drop(sleepers);
        self.len.fetch_add(1, Relaxed);
        fence(SeqCst);
        if needed() {
            futex.wait(0, limit);
        }
        self.len.fetch_sub(1, Relaxed);
        let mut sleepers = self.sleepers.lock();
        for topic in topics {
            if let Entry::Occupied(mut others) = sleepers.by_topic.entry(topic) {
                others.get_mut().retain(|other| !Arc::ptr_eq(other, &futex));
                others.get().is_empty().then(|| others.remove());
            }
        }
        sleepers.spare.push(futex);
    }

    pub(crate) fn wake(&self, topic: Topic) {
        self.wake_taken(|all| all.remove(&topic).unwrap_or_default());
    }

    /// Follows the end of a task that was being watched.
    pub(crate) fn wake_for_task(&self, id: u64) {
        let topics = [Topic::Task(id), Topic::AnyTask];
        self.wake_taken(|all| topics.iter().filter_map(|it| all.remove(it)).flatten().collect());
    }

    pub(crate) fn wake_all(&self) {
        self.wake_taken(|all| all.drain().flat_map(|(_, futexes)| futexes).collect());
    }

    fn wake_taken(&self, take: impl FnOnce(&mut FxHashMap<Topic, Futexes>) -> Futexes) {
        fence(SeqCst);
        if self.len.load(Relaxed) != 0 {
            let taken = take(&mut self.sleepers.lock().by_topic);
            for futex in taken {
                futex.word.store(1, Release);
                futex.wake_all();
            }
        }
    }
}
