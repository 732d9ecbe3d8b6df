//! What an agent measures for the worker above: how often its tasks end and how its clock differs.
//! For a trace, it also keeps the ids that its tasks have there.

use rustc_hash::FxHashMap;

use super::tree::Subtree;
use crate::clock::MS;
use crate::trace::{Excerpt, Names, Tracer};
use crate::{Engine, TaskId, log};

/// The task interval is averaged over about this much work, or this many tasks.
const AVERAGED_OVER: (u64, u64) = (8 * MS, 1024);

#[derive(Default)]
pub(super) struct Stats {
    /// The tasks that have run in this process or its children.
    pub(super) tasks: u64,
    open: usize,
    /// Recent nanoseconds with an open task, up to `since`, and the tasks that have run in them.
    busy: u64,
    since: u64,
    ended: u64,
    /// The least delay of a heartbeat from above: when it came by this clock, less when it was sent
    /// by the sender's.
    pub(super) min_delay: i64,
    /// By id, the remote id and the callable of a traced node; `None` if it is to be left out.
    names: FxHashMap<u64, Option<(u64, u32)>>,
    most_names: usize,
}

impl Stats {
    pub(super) fn new() -> Self {
        Self { min_delay: i64::MAX, ..Self::default() }
    }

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

    /// `ran` is the remote id and the callable of task `id`, unless it has been returned.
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
    pub(super) fn task_interval(&mut self, now: u64) -> u64 {
        self.catch_up(now);
        let task_interval =
            self.busy.checked_div(self.ended).map_or(0, |task_interval| task_interval.max(1));
        while self.ended > 1 && (self.busy > AVERAGED_OVER.0 || self.ended > AVERAGED_OVER.1) {
            self.ended /= 2;
            self.busy = task_interval * self.ended;
        }
        task_interval
    }

    pub(super) fn note_delay(&mut self, came: u64, sent: u64) {
        self.min_delay = self.min_delay.min(came.wrapping_sub(sent) as i64);
    }

    pub(super) fn start_trace(&mut self, worker: &Engine, most: Option<usize>) {
        (self.min_delay, self.names) = (i64::MAX, FxHashMap::default());
        self.most_names = Tracer::capacity(most).unwrap_or(0);
        worker
            .inspector
            .trace_start(most)
            .unwrap_or_else(|why| log::error!("a host is not traced: {why}"));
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
        subtree: Subtree,
        local: &Names,
    ) {
        let unfinished: FxHashMap<_, _> =
            unfinished.map(|(TaskId(id), name)| (id, Some(name))).collect();
        let key = (u64::from(subtree.first) << 3 | subtree.level as u64) << 44;
        let new = |id| match self.names.get(&id).or_else(|| unfinished.get(&id)) {
            Some(name) => name.map(|(remote_id, callable)| (remote_id, Some(callable))),
            None => Some(((id ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63, None)),
        };
        traces.iter_mut().for_each(|trace| trace.rename(new, local));
    }
}
