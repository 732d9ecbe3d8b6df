//! The threads as an executor. The queues are in `exec/threads`, and `runner.rs` takes tasks from them.
//!
//! A task with no option usually skips this file: the submitter pushes it to its injector, or the thread
//! that has made it ready runs it next or pushes it to its own deque.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::Executor;
use crate::engine::context::Local;
use crate::engine::task_graph::task_depth;
use crate::exec::pool::Ended;
use crate::exec::threads::{InjectorWriter, Member, Threads, Topic, WaitQueue};
use crate::graph::{Flag, Hold, Options, Phase, Table};

pub(crate) struct ThreadExecutor {
    queues: Threads<Local>,
    /// The number of pool threads that are blocked inside a task, and so sleep among the `waiters`.
    pub(crate) blocked: AtomicUsize,
    waiters: Arc<CachePadded<WaitQueue>>,
    /// Whether a group of threads has ever been pinned.
    pub(crate) has_pinned_gangs: AtomicBool,
}

impl Deref for ThreadExecutor {
    type Target = Threads<Local>;

    #[inline]
    fn deref(&self) -> &Threads<Local> {
        &self.queues
    }
}

impl ThreadExecutor {
    pub(crate) fn new(
        count: usize,
        cpus: usize,
        shards: usize,
        alarm: Box<dyn Fn() + Send + Sync>,
        waiters: Arc<CachePadded<WaitQueue>>,
    ) -> (Self, Vec<InjectorWriter>) {
        let (queues, injectors) = Threads::new(count, cpus, shards, alarm);
        (Self { queues, blocked: 0.into(), waiters, has_pinned_gangs: false.into() }, injectors)
    }

    fn add_gang(&self, hold: Hold) {
        let Options { group_size, pin, priority, .. } = *hold.options();
        let mut members: Vec<_> =
            (0..group_size - 1).map(|rank| Member { hold: hold.share(), rank }).collect();
        members.push(Member { hold, rank: group_size - 1 });
        self.permits.add_gang(members, pin.map(|pin| pin as usize), priority, || self.has_work());
    }

    /// Takes the waiting groups that are `unwanted` out of the queue. True if there was one.
    fn purge_gangs(&self, unwanted: impl Fn(&Member) -> bool, ended: &mut Ended) -> bool {
        let (members, before) =
            (self.permits.purge_gangs(unwanted, || self.has_work()), ended.len());
        ended.extend(members.into_iter().map(|member| member.hold));
        ended.len() != before
    }
}

impl Executor for ThreadExecutor {
    fn dispatch(&self, ready: impl Iterator<Item = Hold>, _submitted: bool, ended: &mut Ended) {
        let mut shared = SmallVec::<[(i32, u64); 32]>::new();
        for hold in ready {
            let Options { group_size, pin, priority, .. } = *hold.options();
            if group_size > 1 && hold.enter(Phase::Ready) {
                self.add_gang(hold);
                continue;
            }
            let pin = pin.map(|thread| (thread as usize, task_depth(&hold)));
            match (hold.enqueue(), pin) {
                (Err(faulted), _) => ended.push(faulted),
                (Ok(id), None) => shared.push((priority, id)),
                (Ok(id), Some((thread, depth))) => {
                    self.push_pinned(thread, priority, depth, id);
                    fence(SeqCst);
                    if self.blocked.load(Relaxed) != 0 {
                        self.waiters.wake(Topic::Pinned(thread));
                    }
                }
            }
        }
        for alike in shared.chunk_by(|one, next| one.0 == next.0) {
            self.push_shared(alike[0].0, alike.iter().map(|&(_, id)| id));
        }
        if !shared.is_empty() {
            self.permits.notify();
        }
    }

    fn try_dispatch(&self, hold: Hold, _submitted: bool) -> Option<Hold> {
        let options @ Options { priority, pin, .. } = *hold.options();
        if priority == 0 || pin.is_some() || !options.is_queueing_only() {
            return Some(hold);
        }
        let queued = hold.enqueue().map(|id| self.push_shared(priority, [id]));
        self.permits.notify();
        queued.err()
    }

    /// A single task stays in its queue, where the canceller claims it and the threads pass it over.
    fn cancel(&self, table: &Table, ids: Vec<u64>, ended: &mut Ended) {
        let is_group =
            |&id: &u64| table.lock(id).is_some_and(|it| it.node().options().group_size > 1);
        if ids.iter().any(is_group) {
            self.purge_gangs(|member| member.hold.state().has(Flag::Faulted), ended);
        }
    }

    /// Members that have been given their threads start even with a fault, so a group is taken back
    /// only while it waits.
    fn withdraw(&self, id: u64, ended: &mut Ended, condemn: impl FnOnce(bool)) {
        condemn(self.purge_gangs(|member| member.hold.id() == id, ended));
    }

    fn tick(&self, now: u64, _ended: &mut Ended) -> u64 {
        self.supervise(now)
    }
}
