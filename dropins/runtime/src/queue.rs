//! A chain of nodes in the engine's graph: what a stream is once its tasks run.
//!
//! Every node writes the queue's token, which orders it behind the one before. On a queue that stops
//! at a failure it reads the token too, so the engine cancels it if that one failed.
//!
//! Only tasks are ever cancelled. The engine reports a cancelled node at once, and a step's callback
//! must not come before the tasks ahead of it have stopped.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::batch::{Batch, Entry};
use crate::engine::{Failure, Kind, Node, Token, Worker, engine};
use crate::error::{Error, Result, error};
use crate::lock;
use crate::settings::STREAM_DEPTH;

/// The most tasks of one batch. Whoever waits for one of them waits for all.
const MAX_BATCH: usize = STREAM_DEPTH / 4;

/// What it takes to stop a node.
#[derive(Clone)]
enum Stop {
    Cancel,
    Abort(Weak<Blocker>),
    /// It is a step or a later task of a batch, which ends with the node before it.
    Nothing,
}

/// Its lock is held while a node is submitted, which fixes the order of the nodes.
#[derive(Default)]
struct Submissions {
    /// The latest nodes, and among them all that have not ended.
    recent: VecDeque<(u64, Stop)>,
    submitted: u64,
    /// Whether the next node is cancelled if the one before has failed, on a queue that stops at failures.
    is_chained: bool,
    /// The last node, if it is that of a batch and nobody waits for it. A host task may join it.
    open_batch: Option<(u64, Arc<Batch>)>,
}

pub struct Queue {
    pub id: u32,
    pub device: u32,
    submissions: Mutex<Submissions>,
    pub stops_at_failure: AtomicBool,
    is_closed: AtomicBool,
    /// The first failure since the last was reported.
    error: Mutex<Option<Error>>,
    /// The thread for work that may block, made at its first use.
    pub host_thread: Mutex<Option<Arc<Worker>>>,
}

pub fn aborted() -> Error {
    error!(
        DEVICE_TASK_ABORT,
        "the task was dropped: its stream had failed, or was aborted or destroyed"
    )
}

impl Submissions {
    #[inline]
    fn note(&mut self, id: u64, stop: Stop) {
        self.submitted += 1;
        self.recent.push_back((id, stop));
    }

    /// Takes note that the first `count` nodes ever submitted have ended.
    fn forget(&mut self, count: u64) {
        let later = (self.submitted - count) as usize;
        self.recent.drain(..self.recent.len().saturating_sub(later));
    }
}

impl Queue {
    pub fn new(id: u32, device: u32) -> Self {
        let (submissions, stops_at_failure, is_closed, error, host_thread) = Default::default();
        Self { id, device, submissions, stops_at_failure, is_closed, error, host_thread }
    }

    pub fn fail(&self, error: Error) {
        // All that is queued behind it may be cancelled.
        engine().count_failures(if self.stops_at_failure.load(Relaxed) { STREAM_DEPTH } else { 1 });
        lock(&self.error).get_or_insert(error);
    }

    /// The failure that has stopped the queue, if one has.
    #[inline]
    pub fn check_not_stopped(&self) -> Result<()> {
        let stopped = self.stops_at_failure.load(Relaxed).then(|| lock(&self.error).clone());
        stopped.flatten().map_or(Ok(()), Err)
    }

    /// Takes the first failure, and lets the queue go on.
    pub fn take_error(&self) -> Result<()> {
        let Some(error) = lock(&self.error).take() else { return Ok(()) };
        self.unchain();
        Err(error)
    }

    /// Lets the next node run, whatever has become of those before it.
    pub fn unchain(&self) {
        let mut submissions = lock(&self.submissions);
        (submissions.is_chained, submissions.open_batch) = (false, None);
    }

    /// Clears the list of recent nodes. The caller knows that they have all ended.
    pub fn forget_all(&self) {
        let mut submissions = lock(&self.submissions);
        submissions.recent.clear();
        (submissions.is_chained, submissions.open_batch) = (false, None);
    }

    #[inline]
    fn token(&self, submissions: &mut Submissions) -> Option<Token> {
        submissions.open_batch = None;
        let is_chained = std::mem::replace(&mut submissions.is_chained, true);
        let needs_success = is_chained && self.stops_at_failure.load(Relaxed);
        // No mapping lies in the upper half of the address space.
        Some(Token { address: (1 << 63) + 2 * self.id as usize, needs_success })
    }

    /// Locks the order once the queue has room. A model's queue, which callbacks fill, always has.
    #[inline]
    fn lock_with_room(&self) -> Result<MutexGuard<'_, Submissions>> {
        // The latest `STREAM_DEPTH` tasks may need what the caller does next, so the wait is for a
        // node whose batch ends before them.
        const LATER: usize = STREAM_DEPTH + MAX_BATCH;
        let mut submissions = lock(&self.submissions);
        while submissions.recent.len() >= 2 * STREAM_DEPTH {
            let (id, _) = submissions.recent[submissions.recent.len() - LATER - 1];
            let count = submissions.submitted - LATER as u64;
            drop(submissions);
            engine().wait(id, None)?;
            // A failure that the wait has reported no longer cancels a new node.
            self.check_not_stopped()?;
            submissions = lock(&self.submissions);
            submissions.forget(count);
        }
        Ok(submissions)
    }

    /// Waits until the queue has room for a step.
    pub fn make_room(&self) -> Result<()> {
        self.lock_with_room().map(drop)
    }

    /// The number that the next task will have.
    pub fn next_number(&self) -> Result<u32> {
        Ok(self.lock_with_room()?.submitted as u32)
    }

    /// Like [`Self::submit`], for a task that comes with a listener for its end.
    #[inline]
    pub fn submit_then<F: FnOnce(Failure<'_>) + Send + 'static>(
        &self,
        make: impl FnOnce(u32) -> (Node, F),
    ) -> Result<()> {
        let mut submissions = self.lock_with_room()?;
        let (node, listener) = make(submissions.submitted as u32);
        let node = Node { token: self.token(&mut submissions), ..node };
        submissions.note(engine().submit_then(node, listener)?, Stop::Cancel);
        Ok(())
    }

    /// Adds a task that needs no callback, which `make` makes for its number.
    #[inline]
    pub fn submit(&self, make: impl FnOnce(u32) -> Node) -> Result<()> {
        let mut submissions = self.lock_with_room()?;
        let node =
            Node { token: self.token(&mut submissions), ..make(submissions.submitted as u32) };
        submissions.note(engine().submit(node)?, Stop::Cancel);
        Ok(())
    }

    /// Submits an open event whose end calls `action`.
    fn trigger(
        self: &Arc<Self>,
        submissions: &mut Submissions,
        action: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<u64> {
        let queue = self.clone();
        let on_end = move |failure: Failure<'_>| {
            let is_reached = failure.is_none() && !queue.is_closed.load(Relaxed);
            action(if is_reached { Ok(()) } else { Err(aborted()) });
        };
        engine().submit_then(
            Node { token: self.token(submissions), ..Node::new(Kind::Event, &[]) },
            on_end,
        )
    }

    /// Calls `action`, in a callback, when all before it has ended. It gets an error if it would
    /// not have run as a task.
    pub fn then(self: &Arc<Self>, action: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let mut submissions = lock(&self.submissions);
        let id = self.trigger(&mut submissions, action)?;
        submissions.note(id, Stop::Nothing);
        drop(submissions);
        engine().complete(id, true);
        Ok(())
    }

    /// Calls `start`, in a callback, when all before it has ended, and holds up all after it until
    /// the blocker is finished. No thread waits meanwhile.
    pub fn block(
        self: &Arc<Self>,
        start: impl FnOnce(&Arc<Blocker>) + Send + 'static,
    ) -> Result<()> {
        self.block_for(None, start)
    }

    /// Adds `entry` to the batch that is last in the queue, or gives it back if there is none with room.
    #[inline]
    pub fn join_batch(&self, entry: Entry) -> std::result::Result<(), Entry> {
        let mut submissions = lock(&self.submissions);
        let has_room = !submissions.submitted.is_multiple_of(MAX_BATCH as u64);
        let open = submissions.open_batch.as_ref().filter(|_| has_room);
        let Some(&(gate, ref batch)) = open else { return Err(entry) };
        batch.push(entry).map(|()| submissions.note(gate, Stop::Nothing))
    }

    /// Like [`Self::block`]. If `start` runs a `batch`, the host tasks that come next may join it.
    pub fn block_for(
        self: &Arc<Self>,
        batch: Option<Arc<Batch>>,
        start: impl FnOnce(&Arc<Blocker>) + Send + 'static,
    ) -> Result<()> {
        let blocker = Arc::new(Blocker { queue: self.clone(), state: Mutex::default() });
        let (mut submissions, held) = (lock(&self.submissions), blocker.clone());
        let trigger = self.trigger(&mut submissions, move |reached| {
            let is_wanted = reached.is_ok() && !lock(&held.state).is_aborted;
            if is_wanted { start(&held) } else { held.release(false) }
        })?;
        let node = Node { token: self.token(&mut submissions), ..Node::new(Kind::Event, &[]) };
        let gate = engine().submit(node);
        gate.iter().for_each(|&gate| submissions.note(gate, Stop::Abort(Arc::downgrade(&blocker))));
        submissions.open_batch = gate.clone().ok().zip(batch);
        drop(submissions);
        let mut state = lock(&blocker.state);
        state.gate = gate.clone().ok();
        // The trigger has not been completed, so only a failure before it can have come first.
        let was_dropped = state.is_finished;
        drop(state);
        if was_dropped {
            blocker.release(false)
        } else {
            engine().complete(trigger, gate.is_ok())
        }
        gate.map(drop)
    }

    /// Whether all that has been added has ended within `timeout_ms`.
    pub fn wait(&self, timeout_ms: Option<u64>) -> Result<bool> {
        let mut submissions = lock(&self.submissions);
        submissions.open_batch = None;
        let (Some(&(last, _)), count) = (submissions.recent.back(), submissions.submitted) else {
            return Ok(true);
        };
        drop(submissions);
        let has_ended = engine().wait(last, timeout_ms)?;
        if has_ended {
            lock(&self.submissions).forget(count);
        }
        Ok(has_ended)
    }

    /// Drops the tasks that have not started and stops those that have. It does not wait, but it may
    /// run callbacks.
    pub fn abort(&self) {
        let mut submissions = lock(&self.submissions);
        submissions.open_batch = None;
        let recent = submissions.recent.clone();
        drop(submissions);
        engine().count_failures(recent.len());
        // Newest first, or the end of one would start the next.
        for (id, stop) in recent.iter().rev() {
            match stop {
                Stop::Cancel => engine().cancel(*id),
                Stop::Abort(blocker) => {
                    blocker.upgrade().iter().for_each(|blocker| blocker.abort())
                }
                Stop::Nothing => {}
            }
        }
    }

    /// Aborts a plain stream's queue, and all that is added until `reopen`. A `wait` then
    /// tells when its work has stopped.
    pub fn close(self: &Arc<Self>) {
        self.is_closed.store(true, Relaxed);
        if !lock(&self.submissions).recent.is_empty() {
            self.abort();
            self.then(drop).unwrap_or_else(|error| error.log("a stream is not waited for"));
        }
    }

    /// Lets a closed queue run tasks again, and forgets its failure.
    pub fn reopen(&self) {
        lock(&self.error).take();
        self.unchain();
        self.is_closed.store(false, Relaxed);
    }

    /// For a queue whose tasks have ended. It must not be called from a task or a callback.
    pub fn end_host_thread(&self) {
        let thread = lock(&self.host_thread).take();
        drop(thread);
    }
}

#[derive(Default)]
struct BlockerState {
    /// The event that keeps the rest of the queue waiting, until the blocker is finished.
    gate: Option<u64>,
    on_abort: Option<Box<dyn FnOnce(Error) + Send>>,
    is_aborted: bool,
    is_finished: bool,
}

/// A queue that waits for something outside the graph.
pub struct Blocker {
    queue: Arc<Queue>,
    state: Mutex<BlockerState>,
}

impl Blocker {
    /// Lets the queue go on.
    pub fn finish(&self, outcome: Result<()>) {
        let is_success = outcome.is_ok();
        outcome.unwrap_or_else(|error| self.queue.fail(error));
        self.release(is_success);
    }

    fn release(&self, is_success: bool) {
        let mut state = lock(&self.state);
        state.is_finished = true;
        let (gate, _unused) = (state.gate.take(), state.on_abort.take());
        drop(state);
        gate.inspect(|&gate| engine().complete(gate, is_success));
    }

    /// Sets what an abort calls. `stop` must lead to a call of `finish`.
    pub fn on_abort(&self, stop: impl FnOnce(Error) + Send + 'static) {
        let mut state = lock(&self.state);
        match (state.is_finished, state.is_aborted) {
            (true, _) => drop(state),
            (_, false) => state.on_abort = Some(Box::new(stop)),
            (_, true) => {
                drop(state);
                stop(aborted());
            }
        }
    }

    fn abort(&self) {
        let mut state = lock(&self.state);
        state.is_aborted = true;
        let stop = state.on_abort.take();
        drop(state);
        stop.into_iter().for_each(|stop| stop(aborted()));
    }
}
