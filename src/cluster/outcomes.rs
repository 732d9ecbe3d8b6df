//! The nodes that the coordinator has finished with. They go to the graph in batches.

use std::sync::Arc;

use crate::error::error;
use crate::exec::pipeline;
use crate::graph::{Flag, Hold, Kind, Node};
use crate::{Engine, Error};

pub(super) struct Outcomes {
    engine: Arc<Engine>,
    pub(super) ended: Vec<Hold>,
    /// Tasks that are cancelled in flight, whose waits can return.
    released: Vec<u64>,
    /// Takes those instead if they belong to a worker above.
    pub(super) above: Option<Box<dyn Fn(u64) + Send>>,
}

impl Outcomes {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        Self { engine, ended: Vec::new(), released: Vec::new(), above: None }
    }

    /// Pipelined successors may have used the task's output, so a cancel that came meanwhile is
    /// dropped.
    pub(super) fn succeed(&mut self, hold: Hold) {
        if hold.kind() == Kind::Hosted {
            let mut locked = hold.lock();
            locked.take_fault();
            locked.set(Flag::Sealed, true);
        }
        self.ended.push(hold);
    }

    pub(super) fn fail(&mut self, hold: Hold, error: Error) {
        pipeline::fail(hold, error, &mut self.ended);
    }

    pub(super) fn lose(&mut self, hold: Hold, why: &Error) {
        self.fail(hold, error!(WorkerDied, "was lost: {why}"));
    }

    pub(super) fn release(&mut self, task: &Node) {
        task.set_whereabouts(None);
        match self.above.as_ref().filter(|_| task.parent().is_none()) {
            Some(tell) => tell(task.id()),
            None => self.released.push(task.id()),
        }
    }

    /// Hands everything to the graph. True if there was anything.
    pub(super) fn flush(&mut self) -> bool {
        let has_any = !(self.ended.is_empty() && self.released.is_empty());
        if has_any {
            self.engine.completion.end_all(self.ended.drain(..));
            self.released.drain(..).for_each(|id| self.engine.completion.release_waiters_of(id));
        }
        has_any
    }
}
