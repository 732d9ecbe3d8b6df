//! What an agent keeps count of for the worker above: its pace, its clock, and for a trace what its
//! tasks are called there.

use rustc_hash::FxHashMap;

use super::tree::Branch;
use crate::clock::MS;
use crate::trace::{Excerpt, Tracer};
use crate::{Engine, TaskId, log};

/// The pace is that of about this much work, or of this many tasks.
const MEMORY: (u64, u64) = (8 * MS, 1024);

pub(super) struct Tally {
    /// Those that have run in this process or its children.
    pub(super) tasks: u64,
    open: usize,
    /// Recent nanoseconds with an open task, up to `since`, and the tasks that have run in them.
    busy: u64,
    since: u64,
    ended: u64,
    /// The least difference between when a beat came and when it was sent, by the other's clock.
    pub(super) lag: i64,
    /// By id, the ticket and the callable of a traced node; `None` if it is to be left out.
    names: FxHashMap<u64, Option<(u64, u32)>>,
    most_names: usize,
}

impl Default for Tally {
    fn default() -> Self {
        let names = FxHashMap::default();
        Self { tasks: 0, open: 0, busy: 0, since: 0, ended: 0, lag: i64::MAX, names, most_names: 0 }
    }
}

impl Tally {
    pub(super) fn is_busy(&self) -> bool {
        self.open != 0
    }

    fn catch_up(&mut self, now: u64) {
        self.busy += if self.is_busy() { now.saturating_sub(self.since) } else { 0 };
        self.since = now;
    }

    pub(super) fn begin(&mut self, now: u64) {
        self.catch_up(now);
        self.open += 1;
    }

    /// `ran` is the ticket and the callable of task `id`, unless it has been returned.
    pub(super) fn end(
        &mut self,
        TaskId(id): TaskId,
        ran: Option<(u64, u32)>,
        is_here: bool,
        now: u64,
    ) {
        self.catch_up(now);
        self.open -= 1;
        self.ended += u64::from(ran.is_some());
        self.tasks += u64::from(ran.is_some() && is_here);
        if self.names.len() < self.most_names {
            self.names.insert(id, ran);
        }
    }

    /// The nanoseconds between the ends of two tasks; 0 if none has ended.
    pub(super) fn pace(&mut self, now: u64) -> u64 {
        self.catch_up(now);
        let pace = self.busy.checked_div(self.ended).map_or(0, |pace| pace.max(1));
        while self.ended > 1 && (self.busy > MEMORY.0 || self.ended > MEMORY.1) {
            self.ended /= 2;
            self.busy = pace * self.ended;
        }
        pace
    }

    pub(super) fn note_lag(&mut self, came: u64, sent: u64) {
        self.lag = self.lag.min(came.wrapping_sub(sent) as i64);
    }

    pub(super) fn start_trace(&mut self, worker: &Engine, most: Option<usize>) {
        (self.lag, self.names) = (i64::MAX, FxHashMap::default());
        self.most_names = Tracer::capacity(most).unwrap_or(0);
        worker.trace_start(most).unwrap_or_else(|why| log::error!("a host is not traced: {why}"));
    }

    /// Leaves the agent's own event `id` out of the trace.
    pub(super) fn hide(&mut self, worker: &Engine, TaskId(id): TaskId) {
        if worker.tracer().is_on() && self.names.len() < self.most_names {
            self.names.insert(id, None);
        }
    }

    /// Gives the tasks in `traces` the ids that they have above, and nested ones new ids that no
    /// other worker is likely to give.
    pub(super) fn rename(
        &self,
        traces: &mut [Excerpt],
        unfinished: impl Iterator<Item = (TaskId, (u64, u32))>,
        branch: Branch,
    ) {
        let unfinished: FxHashMap<_, _> =
            unfinished.map(|(TaskId(id), name)| (id, Some(name))).collect();
        let key = (u64::from(branch.first) << 3 | branch.level as u64) << 44;
        let new = |id| match self.names.get(&id).or_else(|| unfinished.get(&id)) {
            Some(name) => name.map(|(ticket, callable)| (ticket, Some(callable))),
            None => Some(((id ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63, None)),
        };
        traces.iter_mut().for_each(|trace| trace.rename(new));
    }
}
