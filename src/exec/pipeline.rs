//! Posting ahead and taking back, for the executors whose workers are in other processes.
//!
//! A worker that finds its next task waiting needs no round trip. So a task is *posted* to a
//! worker's queue before that worker is free, and may even be *pipelined*: posted behind its
//! unfinished predecessors, if those are all in one queue. A poor placement is corrected
//! afterwards, by *taking back* a task that has not started.
//!
//! ```text
//!   graph -- ready --> Backlog -- post --> a worker's queue -- answer --> graph
//!     |  ^                ^                   ^        |
//!     |  '-- not ready ---+---- take back ----|--------'
//!     '------------- pipelined ---------------'
//! ```
//!
//! The executor keeps a [`Hold`] on each posted task, so the end of the last predecessor does not
//! make a pipelined task ready a second time. It also sets the task's whereabouts, by which others
//! know that the task may have started. Only the means differ: a pool writes and swaps the cells of
//! a ring, and a coordinator exchanges messages with its children.

use std::borrow::Borrow;

use crate::exec::threads::Ranked;
use crate::graph::{Fault, Flag, Hold, Kind, Node, Phase, Spec};
use crate::{Error, WorkerType};

/// Whether `node` may be posted behind others, and others behind it. For that, the worker's answer
/// must mean that the task is over and its results are in place.
#[inline]
pub(crate) fn can_pipeline(node: &Node) -> bool {
    let options = node.options();
    !node.spec().has(Spec::STAGED)
        && !options.is_compound()
        && match node.kind() {
            // The members of a group answer one by one.
            Kind::Chip | Kind::Sub => options.group_size == 1,
            // A task with retries, or an orchestration, is more than one node in the child.
            Kind::Hosted => options.max_retries == 0 && options.target != WorkerType::Dist,
            _ => false,
        }
}

/// Whether a task must not be posted, because it has been cancelled or has failed.
#[inline]
pub(crate) fn is_faulted(hold: &Hold) -> bool {
    hold.state().has(Flag::Faulted)
}

/// The states of a predecessor that allow a task to be pipelined.
pub(crate) enum Predecessor {
    Succeeded,
    /// In the queue of this worker, and a successor may be posted behind it.
    Posted(usize),
}

/// The worker to which a task can be pipelined: the one that has all its `predecessors`, but for
/// those that have succeeded.
#[inline]
pub(crate) fn common_worker(
    predecessors: &[u64],
    mut locate: impl FnMut(u64) -> Option<Predecessor>,
) -> Option<usize> {
    let mut common = None;
    for &id in predecessors {
        match locate(id)? {
            Predecessor::Succeeded => {}
            Predecessor::Posted(worker) if *common.get_or_insert(worker) == worker => {}
            Predecessor::Posted(_) => return None,
        }
    }
    common
}

/// What becomes of a task that is taken back.
pub(crate) enum TakenBack {
    /// It waits in the graph for its predecessors.
    Waiting,
    /// It must be placed again.
    Ready(Hold),
    /// It has a fault, and has been added to `ended`.
    Ended,
}

/// Takes back a task that its worker will not start.
pub(crate) fn take_back(hold: Hold, ended: &mut impl Extend<Hold>) -> TakenBack {
    hold.set_whereabouts(None);
    let Some(hold) = hold.release() else { return TakenBack::Waiting };
    if hold.enter(Phase::Ready) {
        return TakenBack::Ready(hold);
    }
    ended.extend([hold]);
    TakenBack::Ended
}

/// Ends a task, queued or posted, with `error`. Its text continues a sentence that begins with the
/// task's name.
pub(crate) fn fail(hold: Hold, error: Error, ended: &mut impl Extend<Hold>) {
    hold.set_whereabouts(None);
    // A buffer is released whatever has happened.
    if hold.kind() != Kind::Free {
        hold.lock().fail(Fault::own(error));
    }
    ended.extend([hold]);
}

/// The ready tasks that are not posted, by priority. Each worker has a queue of those that are
/// meant for it; `None` names the queue of those that may run anywhere.
pub(crate) struct Backlog<T> {
    anywhere: Ranked<T>,
    by_worker: Vec<Ranked<T>>,
    /// The number of tasks in `by_worker`.
    assigned: usize,
}

impl<T: Borrow<Hold>> Backlog<T> {
    pub(crate) fn new(workers: usize) -> Self {
        let by_worker = (0..workers).map(|_| Ranked::default()).collect();
        Self { anywhere: Ranked::default(), by_worker, assigned: 0 }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.anywhere.is_empty() && !self.has_assigned()
    }

    /// Whether any task is meant for one worker.
    #[inline]
    pub(crate) fn has_assigned(&self) -> bool {
        self.assigned != 0
    }

    #[inline]
    pub(crate) fn of(&self, worker: Option<usize>) -> &Ranked<T> {
        worker.map_or(&self.anywhere, |worker| &self.by_worker[worker])
    }

    #[inline]
    fn of_mut(&mut self, worker: Option<usize>) -> &mut Ranked<T> {
        worker.map_or(&mut self.anywhere, |worker| &mut self.by_worker[worker])
    }

    #[inline]
    pub(crate) fn push(&mut self, worker: Option<usize>, task: T) {
        self.assigned += usize::from(worker.is_some());
        self.of_mut(worker).push(task.borrow().options().priority, task);
    }

    /// Puts back a task that has had its turn, before the others of its priority.
    pub(crate) fn push_front(&mut self, worker: Option<usize>, task: T) {
        self.assigned += usize::from(worker.is_some());
        self.of_mut(worker).push_front(task.borrow().options().priority, task);
    }

    #[inline]
    pub(crate) fn pop(&mut self, worker: Option<usize>) -> Option<T> {
        self.of_mut(worker).pop().inspect(|_| self.assigned -= usize::from(worker.is_some()))
    }

    /// Removes the tasks that are `unwanted`, from all queues.
    pub(crate) fn extract(&mut self, unwanted: impl Fn(&Hold) -> bool) -> Vec<T> {
        let (mut tasks, unwanted) = (Vec::new(), |task: &T| unwanted(task.borrow()));
        self.by_worker.iter_mut().for_each(|queue| queue.extract(unwanted, &mut tasks));
        self.assigned -= tasks.len();
        self.anywhere.extract(unwanted, &mut tasks);
        tasks
    }
}
