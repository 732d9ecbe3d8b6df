//! The deadlines of thread tasks, events and launches. Those of children's tasks are their pool's.

use std::collections::BTreeSet;

use super::{Completion, Reach};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::graph::{Kind, Node};
use crate::sync::Mutex;

#[derive(Default)]
struct Agenda {
    deadlines: BTreeSet<(u64, u64)>,
    /// When the supervisor will next look, if it will.
    planned: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Timers(Mutex<Agenda>);

impl Timers {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().deadlines.is_empty()
    }

    pub(crate) fn remove(&self, deadline: u64, id: u64) {
        self.0.lock().deadlines.remove(&(deadline, id));
    }
}

impl Completion {
    /// Starts the timeout of `node`, if it has one.
    pub(crate) fn start_timer(&self, node: &Node) {
        let timeout = node.options().timeout;
        if timeout == 0 {
            return;
        }
        let deadline = clock::now().saturating_add(timeout);
        node.lock().deadline = deadline;
        let mut agenda = self.timers.0.lock();
        agenda.deadlines.insert((deadline, node.id()));
        if agenda.planned.is_none_or(|planned| deadline < planned) {
            agenda.planned = Some(deadline);
            drop(agenda);
            self.executors.control.doorbell().ring();
        }
    }

    /// Times out the nodes that are due at `now`, and gives the next deadline.
    pub(crate) fn fire_timers(&self, now: u64) -> u64 {
        loop {
            let mut agenda = self.timers.0.lock();
            let first = agenda.deadlines.first().copied();
            let Some((deadline, id)) = first.filter(|&(deadline, _)| deadline <= now) else {
                // A plan that is still ahead is kept, so that short tasks do not each ring the doorbell.
                let kept = agenda.planned.filter(|&planned| planned > now);
                agenda.planned = first.map(|(deadline, _)| deadline).into_iter().chain(kept).min();
                return agenda.planned.unwrap_or(NEVER);
            };
            agenda.deadlines.pop_first();
            drop(agenda);
            let error = self.graph.table.lock(id).filter(|locked| locked.deadline == deadline).map(
                |locked| {
                    let node = locked.node();
                    let ms = node.options().timeout / MS;
                    match self
                        .executors
                        .thread_of(node)
                        .filter(|_| !matches!(node.kind(), Kind::Event | Kind::Launch))
                    {
                        Some((place, _)) => error!(Timeout, "timed out after {ms} ms on {place}"),
                        None => error!(Timeout, "timed out after {ms} ms"),
                    }
                },
            );
            error.inspect(|error| self.interrupt([id], error, Reach::Named));
        }
    }
}
