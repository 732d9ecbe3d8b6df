//! Events: nodes that stand for work done elsewhere, and are completed from outside.
//!
//! An *open* event has a hold on itself in its notes, the `signal`. When it is cancelled, the work
//! that it stands for may still be writing. So it stays open until its holder answers if it is nested
//! and there are bytes to keep, or if the holder has asked to be told. A holder that has not asked
//! learns of it as of any cancelled node: the outcome is given at once.

use super::{Completion, CompletionBatch};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::graph::{Fault, Flag, Guard, Hold, Node, TaskId};
use crate::limits::MAX_MESSAGE_BYTES;
use crate::{Error, Result};

/// How a cancellation has reached a node.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// By its id, or by its own timeout.
    Named,
    /// With its parent, its job, a task that it needs, or all tasks.
    Indirect,
    /// With the end of the worker, which waits for no answer.
    Final,
}

/// What is left to do for an event that has been given a fault, once it is unlocked.
pub(crate) struct Stop {
    /// Keeps it from ending while its holder is being told.
    hold: Hold,
    stays_open: bool,
    tell: Option<Box<dyn FnOnce() + Send>>,
}

impl Stop {
    pub(super) fn carry_out(self, completion: &Completion, batch: &mut CompletionBatch<'_>) {
        self.tell.into_iter().for_each(|tell| batch.call_back(tell));
        if self.stays_open {
            completion.release_waiters_of(self.hold.id());
        }
        batch.advance(self.hold);
    }
}

/// Whether `event` is nested, and it or a task around it has declared bytes.
fn keeps_bytes(event: &Node) -> bool {
    let has_bytes = |node: &Node| node.args().iter().any(|arg| Tile::of(arg).is_some());
    event.parent().is_some() && event.lineage().any(has_bytes)
}

/// Called after a locked node has been given a fault. Returns `None` unless it is an open event.
pub(crate) fn stop(event: &mut Guard<'_>, reach: Reach) -> Option<Stop> {
    event.signal.as_ref()?;
    let stays_open = match reach {
        Reach::Named => event.state().has(Flag::Stoppable),
        Reach::Indirect => event.state().has(Flag::Stoppable) || keeps_bytes(event.node()),
        Reach::Final => false,
    };
    let hold = if stays_open { event.signal.as_ref()?.share() } else { event.signal.take()? };
    Some(Stop { hold, stays_open, tell: event.on_stop.take() })
}

impl Completion {
    pub(crate) fn open_event(&self, event: &Hold) {
        self.start_timer(event);
        let mut locked = event.lock();
        locked.signal = Some(event.share());
        self.stop_if_faulted(locked);
    }

    fn stop_if_faulted(&self, mut event: Guard<'_>) {
        let is_due = event.state().has(Flag::Faulted);
        let due = is_due.then(|| stop(&mut event, Reach::Indirect)).flatten();
        drop(event);
        if let Some(stop) = due {
            let mut batch = CompletionBatch::here(self);
            stop.carry_out(self, &mut batch);
            batch.finish();
        }
    }

    fn lock_open_event(&self, id: u64) -> Result<Guard<'_>> {
        self.life.check_usable()?;
        self.graph.table.check_issued(id)?;
        self.graph.table.lock(id).filter(|event| event.signal.is_some()).ok_or_else(|| not_open(id))
    }

    /// Completes an event, with success or with the text of a failure.
    pub fn complete_event(
        &self,
        TaskId(id): TaskId,
        outcome: std::result::Result<(), &str>,
    ) -> Result<()> {
        let mut event = self.lock_open_event(id)?;
        if let Err(cause) = outcome {
            let cause = &cause[..cause.floor_char_boundary(MAX_MESSAGE_BYTES)];
            event.fail(Fault::own(error!(TaskFailed, "failed: {cause}")));
        }
        let signal = event.signal.take().expect("it is open");
        drop(event);
        let mut batch = CompletionBatch::here(self);
        batch.advance(signal);
        batch.finish();
        Ok(())
    }

    /// Has `tell` called once if the open `event` is cancelled or times out, now or later. The event
    /// then ends only when it is completed.
    pub fn on_stop(&self, TaskId(id): TaskId, tell: Box<dyn FnOnce() + Send>) -> Result<()> {
        let mut event = self.lock_open_event(id)?;
        if event.state().has(Flag::Stoppable) {
            return Err(error!(InvalidArgument, "event {id} has a stop callback already"));
        }
        event.set(Flag::Stoppable, true);
        event.on_stop = Some(tell);
        self.stop_if_faulted(event);
        Ok(())
    }

    /// Whether the work that `event` stands for is no longer wanted, or the event has ended.
    pub fn should_stop(&self, TaskId(id): TaskId) -> bool {
        self.graph.table.state(id).is_none_or(|state| state.has(Flag::Faulted))
    }
}

fn not_open(id: u64) -> Error {
    error!(
        InvalidArgument,
        "{id} is no open event: it is a task, or was completed, cancelled or timed out"
    )
}
