//! The deadlines of thread tasks, events and launches. Those of children's tasks are their pool's.
//!
//! Most timers never fire. So that of a `Spec::TIMED` task starts in a cell of the task's permit, which
//! no other thread writes and the task's end leaves alone. It moves to the shared agenda only if the
//! task is still unfinished when it is due, or when the permit needs its cell again.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::{Completion, Reach};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::graph::{Flag, Kind, Node};
use crate::sync::Mutex;

/// A deadline, and the id of its node.
type Timer = (u64, u64);

pub(crate) struct Timers {
    agenda: Mutex<BTreeSet<Timer>>,
    by_permit: Box<[CachePadded<Mutex<Option<Timer>>>]>,
    /// When the supervisor will next look. It raises this before it takes the locks above, and others
    /// read it after they have taken one, so no timer is missed.
    planned: CachePadded<AtomicU64>,
}

impl Timers {
    pub(crate) fn new(permits: usize) -> Self {
        let by_permit = (0..permits).map(|_| CachePadded::default()).collect();
        Self { agenda: Mutex::default(), by_permit, planned: CachePadded::new(NEVER.into()) }
    }

    pub(crate) fn remove(&self, deadline: u64, id: u64) {
        self.agenda.lock().remove(&(deadline, id));
    }
}

impl Completion {
    /// Whether an unfinished node has a timer.
    pub(crate) fn has_timers(&self) -> bool {
        let mut cells = self.timers.by_permit.iter().filter_map(|cell| *cell.lock());
        cells.any(|(_, id)| !self.graph.table.has_ended(id))
            || !self.timers.agenda.lock().is_empty()
    }

    /// Starts the timeout of `node`, if it has one.
    pub(crate) fn start_timer(&self, node: &Node) {
        let timeout = node.options().timeout;
        if timeout == 0 {
            return;
        }
        let deadline = clock::now().saturating_add(timeout);
        node.lock().deadline = deadline;
        self.timers.agenda.lock().insert((deadline, node.id()));
        self.plan(deadline);
    }

    /// Starts the timeout of a `Spec::TIMED` task that `permit` runs. Task `ended` is known to be over.
    pub(crate) fn start_permit_timer(&self, permit: u32, ended: u64, node: &Node) {
        let deadline = clock::now().saturating_add(node.options().timeout);
        let mut cell = self.timers.by_permit[permit as usize].lock();
        if let Some(earlier) = cell.replace((deadline, node.id())).filter(|&(_, id)| id != ended) {
            self.move_to_agenda(earlier);
        }
        drop(cell);
        self.plan(deadline);
    }

    /// The timer's cell is locked, so the supervisor finds it in one place or the other.
    fn move_to_agenda(&self, timer @ (deadline, id): Timer) {
        let locked = self.graph.table.lock(id);
        if let Some(mut locked) = locked.filter(|it| !it.state().has(Flag::Sealed)) {
            locked.deadline = deadline;
            locked.set(Flag::OnAgenda, true);
            self.timers.agenda.lock().insert(timer);
        }
    }

    /// Sees to it that the supervisor looks by `deadline`.
    fn plan(&self, deadline: u64) {
        let planned = &self.timers.planned;
        if deadline < planned.load(Relaxed) && deadline < planned.fetch_min(deadline, Relaxed) {
            self.executors.control.doorbell().ring();
        }
    }

    /// Times out the nodes that are due at `now`, and gives the time of the next call.
    pub(crate) fn fire_timers(&self, now: u64) -> u64 {
        let Timers { agenda, by_permit, planned } = &self.timers;
        // A plan that is still ahead is kept, so that short tasks do not each ring the doorbell.
        if planned.load(Relaxed) > now {
            return planned.load(Relaxed);
        }
        planned.store(NEVER, Relaxed);
        let mut next = NEVER;
        for cell in by_permit {
            let mut cell = cell.lock();
            match *cell {
                Some((deadline, _)) if deadline > now => next = next.min(deadline),
                _ => cell.take().into_iter().for_each(|due| self.move_to_agenda(due)),
            }
        }
        let due: Vec<_> = agenda.lock().extract_if(..=(now, u64::MAX), |_| true).collect();
        due.into_iter().for_each(|timer| self.time_out(timer));
        next = agenda.lock().first().map_or(next, |&(deadline, _)| next.min(deadline));
        next.min(planned.fetch_min(next, Relaxed))
    }

    fn time_out(&self, (deadline, id): Timer) {
        let locked = self.graph.table.lock(id);
        let Some(locked) = locked.filter(|locked| locked.deadline == deadline) else { return };
        let node = locked.node();
        let (ms, has_thread) =
            (node.options().timeout / MS, !matches!(node.kind(), Kind::Event | Kind::Launch));
        let error = match self.executors.thread_of(node).filter(|_| has_thread) {
            Some((place, _)) => error!(Timeout, "timed out after {ms} ms on {place}"),
            None => error!(Timeout, "timed out after {ms} ms"),
        };
        drop(locked);
        self.interrupt([id], &error, Reach::Named);
    }
}
