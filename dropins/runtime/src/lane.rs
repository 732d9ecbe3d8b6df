//! A chain of nodes in the engine's graph: what a stream is once its tasks run.
//!
//! Every node writes the lane's token, which orders it behind the one before. On a lane that stops
//! at a failure it reads the token too, so the engine cancels it if that one failed.
//!
//! Only jobs are ever cancelled. The engine reports a cancelled node at once, and a step's callback
//! must not come before the jobs ahead of it have stopped.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::engine::{self, Failure, Kind, Node, Token, Worker, engine};
use crate::fault::{Fault, Result, fault};
use crate::job::Job;
use crate::lock;
use crate::settings::STREAM_DEPTH;

/// What it takes to stop a node.
#[derive(Clone)]
enum Stop {
    Cancel,
    Abort(Weak<Hold>),
    /// It is a step, which ends with the node before it.
    Nothing,
}

/// Whoever holds this decides the order of the nodes.
#[derive(Default)]
struct Order {
    /// The latest nodes, and among them all that have not ended.
    recent: VecDeque<(u64, Stop)>,
    submitted: u64,
    /// Whether the next node is to take notice of a failure before it.
    is_chained: bool,
}

pub struct Lane {
    pub id: u32,
    pub device: u32,
    order: Mutex<Order>,
    pub stops_at_failure: AtomicBool,
    is_closed: AtomicBool,
    /// The first failure since the last was reported.
    fault: Mutex<Option<Fault>>,
    /// The thread for work that may block, made at its first use.
    pub side: Mutex<Option<Arc<Worker>>>,
}

pub fn aborted() -> Fault {
    fault!(DEVICE_TASK_ABORT, "the task was dropped: its stream had failed, or was destroyed")
}

impl Order {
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

impl Lane {
    pub fn new(id: u32, device: u32) -> Self {
        let (order, stops_at_failure, is_closed, fault, side) = Default::default();
        Self { id, device, order, stops_at_failure, is_closed, fault, side }
    }

    pub fn fail(&self, fault: Fault) {
        // All that is queued behind it may be cancelled.
        engine::count_failures(if self.stops_at_failure.load(Relaxed) { STREAM_DEPTH } else { 1 });
        lock(&self.fault).get_or_insert(fault);
    }

    /// The failure that has stopped the lane, if one has.
    #[inline]
    pub fn check_going(&self) -> Result<()> {
        let stopped = self.stops_at_failure.load(Relaxed).then(|| lock(&self.fault).clone());
        stopped.flatten().map_or(Ok(()), Err)
    }

    /// Takes the first failure, and lets the lane go on.
    pub fn take_fault(&self) -> Result<()> {
        let Some(fault) = lock(&self.fault).take() else { return Ok(()) };
        self.unchain();
        Err(fault)
    }

    /// Lets the next node run, whatever has become of those before it.
    pub fn unchain(&self) {
        lock(&self.order).is_chained = false;
    }

    /// For whoever knows that all nodes have ended.
    pub fn forget_all(&self) {
        let mut order = lock(&self.order);
        order.recent.clear();
        order.is_chained = false;
    }

    #[inline]
    fn token(&self, order: &mut Order) -> Option<Token> {
        let is_chained = std::mem::replace(&mut order.is_chained, true);
        let needs_success = is_chained && self.stops_at_failure.load(Relaxed);
        // No mapping lies in the upper half of the address space.
        Some(Token { address: (1 << 63) + 2 * self.id as usize, needs_success })
    }

    /// Locks the order once the lane has room. A model's lane, which callbacks fill, always has.
    #[inline]
    fn order_with_room(&self) -> Result<MutexGuard<'_, Order>> {
        let mut order = lock(&self.order);
        while order.recent.len() >= 2 * STREAM_DEPTH {
            let (id, _) = order.recent[order.recent.len() - STREAM_DEPTH - 1];
            let count = order.submitted - STREAM_DEPTH as u64;
            drop(order);
            engine().wait(id, None)?;
            order = lock(&self.order);
            order.forget(count);
        }
        Ok(order)
    }

    /// Waits until the lane has room for a step.
    pub fn make_room(&self) -> Result<()> {
        self.order_with_room().map(drop)
    }

    /// Adds a job. Unless it has a number from a model, it gets the next of this lane.
    #[inline]
    pub fn run(self: &Arc<Self>, mut job: Job) -> Result<()> {
        job.prepare(self)?;
        let mut order = self.order_with_room()?;
        job.number.get_or_insert(order.submitted as u32);
        if !job.is_node() {
            drop(order);
            return job.run_beside(self);
        }
        let token = self.token(&mut order);
        let id = if job.needs_callback() {
            let (lane, mut job) = (self.clone(), Box::new(job));
            let node = Node { token, ..job.node(self) };
            engine().submit_then(node, move |failure| job.ended(&lane, failure))
        } else {
            engine().submit(Node { token, ..job.node(self) })
        }?;
        order.note(id, Stop::Cancel);
        Ok(())
    }

    /// Adds a job that needs no callback, which `make` makes for its number.
    #[inline]
    pub fn submit(&self, make: impl FnOnce(u32) -> Node) -> Result<()> {
        let mut order = self.order_with_room()?;
        let node = Node { token: self.token(&mut order), ..make(order.submitted as u32) };
        order.note(engine().submit(node)?, Stop::Cancel);
        Ok(())
    }

    /// Submits an open event whose end calls `action`.
    fn trigger(
        self: &Arc<Self>,
        order: &mut Order,
        action: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<u64> {
        let lane = self.clone();
        let on_end = move |failure: Failure<'_>| {
            let is_reached = failure.is_none() && !lane.is_closed.load(Relaxed);
            action(if is_reached { Ok(()) } else { Err(aborted()) });
        };
        engine()
            .submit_then(Node { token: self.token(order), ..Node::new(Kind::Event, &[]) }, on_end)
    }

    /// Calls `action`, in a callback, when all before it has ended. It gets an error if it would
    /// not have run as a task.
    pub fn then(self: &Arc<Self>, action: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let mut order = lock(&self.order);
        let id = self.trigger(&mut order, action)?;
        order.note(id, Stop::Nothing);
        drop(order);
        engine().complete(id, true);
        Ok(())
    }

    /// Calls `start`, in a callback, when all before it has ended, and holds up all after it until
    /// the hold is finished. No thread waits meanwhile.
    pub fn hold(self: &Arc<Self>, start: impl FnOnce(&Arc<Hold>) + Send + 'static) -> Result<()> {
        let hold = Arc::new(Hold { lane: self.clone(), state: Mutex::default() });
        let (mut order, held) = (lock(&self.order), hold.clone());
        let trigger = self.trigger(&mut order, move |reached| {
            let is_wanted = reached.is_ok() && !lock(&held.state).is_aborted;
            if is_wanted { start(&held) } else { held.release(false) }
        })?;
        let node = Node { token: self.token(&mut order), ..Node::new(Kind::Event, &[]) };
        let gate = engine().submit(node);
        gate.iter().for_each(|&gate| order.note(gate, Stop::Abort(Arc::downgrade(&hold))));
        drop(order);
        let mut state = lock(&hold.state);
        state.gate = gate.clone().ok();
        // The trigger has not been completed, so only a failure before it can have come first.
        let was_dropped = state.is_finished;
        drop(state);
        if was_dropped {
            hold.release(false)
        } else {
            engine().complete(trigger, gate.is_ok())
        }
        gate.map(drop)
    }

    /// Whether all that has been added has ended within `timeout_ms`.
    pub fn wait(&self, timeout_ms: Option<u64>) -> Result<bool> {
        let order = lock(&self.order);
        let (Some(&(last, _)), count) = (order.recent.back(), order.submitted) else {
            return Ok(true);
        };
        drop(order);
        let has_ended = engine().wait(last, timeout_ms)?;
        if has_ended {
            lock(&self.order).forget(count);
        }
        Ok(has_ended)
    }

    /// Drops the jobs that have not started and stops those that have. It does not wait, but it may
    /// run callbacks.
    pub fn abort(&self) {
        let recent = lock(&self.order).recent.clone();
        engine::count_failures(recent.len());
        // Newest first, or the end of one would start the next.
        for (id, stop) in recent.iter().rev() {
            match stop {
                Stop::Cancel => engine().cancel(*id),
                Stop::Abort(hold) => hold.upgrade().iter().for_each(|hold| hold.abort()),
                Stop::Nothing => {}
            }
        }
    }

    /// Aborts a plain stream's lane for good. A `wait` then tells when its work has stopped.
    pub fn close(self: &Arc<Self>) {
        self.is_closed.store(true, Relaxed);
        if !lock(&self.order).recent.is_empty() {
            self.abort();
            self.then(drop).unwrap_or_else(|fault| fault.log("a stream is not waited for"));
        }
    }
}

#[derive(Default)]
struct HoldState {
    /// The event that keeps the rest of the lane waiting, until the hold is finished.
    gate: Option<u64>,
    on_abort: Option<Box<dyn FnOnce(Fault) + Send>>,
    is_aborted: bool,
    is_finished: bool,
}

/// A lane that waits for something outside the graph.
pub struct Hold {
    lane: Arc<Lane>,
    state: Mutex<HoldState>,
}

impl Hold {
    /// Lets the lane go on.
    pub fn finish(&self, outcome: Result<()>) {
        let is_success = outcome.is_ok();
        outcome.unwrap_or_else(|fault| self.lane.fail(fault));
        self.release(is_success);
    }

    fn release(&self, is_success: bool) {
        let mut state = lock(&self.state);
        state.is_finished = true;
        let (gate, _unused) = (state.gate.take(), state.on_abort.take());
        drop(state);
        gate.inspect(|&gate| engine().complete(gate, is_success));
    }

    /// Says how to bring about an early `finish`.
    pub fn on_abort(&self, stop: impl FnOnce(Fault) + Send + 'static) {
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
