//! Counters, process ids and traces.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Note, Question};
use crate::call::Place;
use crate::error::error;
use crate::graph::{Flag, Kind, Phase};
use crate::trace::{Excerpt, Trace, Tracer};
use crate::{Result, TraceFormat, WorkerType};

/// What a worker has done. While tasks run, the fields are not all from the same instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Tasks, events and launches submitted, nested and replayed tasks included.
    pub submitted: u64,
    /// Workers that are running a task now.
    pub running: u64,
    /// Those submitted that have succeeded.
    pub succeeded: u64,
    /// Those that have failed, died or timed out.
    pub failed: u64,
    /// Those that were cancelled.
    pub cancelled: u64,
    /// Further attempts at tasks that had failed.
    pub retried: u64,
    /// Children started in the place of others.
    pub respawned: u64,
    /// The bytes of the arena that are allocated.
    pub arena_in_use: u64,
    /// The size of the arena.
    pub arena_bytes: u64,
    /// The bytes of the staging pool that hold copies now.
    pub staging_in_use: u64,
    /// The results that have not been freed.
    pub results: u64,
    /// How much of `result_bytes` those of them take whose tasks have ended.
    pub result_bytes_in_use: u64,
}

impl Engine {
    /// Counts what the worker has done. It looks at every task slot, so that tasks count nothing.
    pub fn counters(&self) -> Result<Counters> {
        self.check_usable()?;
        let mut counters = self.own_counters();
        if self.hosts.is_some() {
            for host in self.host_info().unwrap_or_default() {
                counters.running += host.running;
                counters.respawned += host.respawned;
            }
        }
        Ok(counters)
    }

    /// Without what only its hosts know.
    pub(crate) fn own_counters(&self) -> Counters {
        let submitted =
            self.table.issued().saturating_sub(self.uncounted.load(Relaxed) + self.table.joins());
        let (mut unfinished, mut running, mut respawned) = (0, 0, 0);
        for locked in self.table.unfinished().filter_map(|id| self.table.lock(id)) {
            let (state, node) = (locked.state(), locked.node());
            unfinished += u64::from(
                !matches!(node.kind(), Kind::Free | Kind::Join) && !state.has(Flag::Known),
            );
            if matches!(node.kind(), Kind::Thread | Kind::LocalChip | Kind::Orchestration)
                && state.phase() == Phase::Running
                && !state.has(Flag::Resting)
            {
                running += u64::from(node.options().group_size);
            }
        }
        for (children, replaced) in self.pools.iter().map(|pool| pool.inspect()) {
            running += children.iter().filter(|child| child.running.is_some()).count() as u64;
            respawned += replaced;
        }
        let (failed, cancelled) = self.failures.totals();
        Counters {
            submitted,
            running,
            succeeded: submitted.saturating_sub(unfinished + failed + cancelled),
            failed,
            cancelled,
            retried: self.retried.load(Relaxed),
            respawned,
            arena_in_use: self.arena.in_use() as u64,
            arena_bytes: self.arena.region().len() as u64,
            staging_in_use: self.staging.in_use() as u64,
            results: self.results.count() as u64,
            result_bytes_in_use: self.results.in_use() as u64,
        }
    }

    /// The process id of a chip or a sub worker.
    pub fn child_pid(&self, worker_type: WorkerType, index: u32) -> Result<i32> {
        self.check_usable()?;
        if let Some(first) = self.hosts.as_ref().and_then(|hosts| hosts.first()) {
            return first.child_pid(worker_type, index);
        }
        let is_it = |place: &Place| (place.worker_type, place.index) == (worker_type, index);
        let place = self.child_places().find(is_it);
        let place = place.ok_or_else(|| {
            error!(InvalidArgument, "the worker has no process for {worker_type} {index}")
        })?;
        let mut children = self.pools.iter().flat_map(|pool| pool.inspect().0);
        let pid = children.find(|child| is_it(&child.place)).and_then(|child| child.pid);
        pid.ok_or_else(|| error!(NotReady, "{place} has no process at the moment"))
    }

    /// The children, in the order of their indices in the process tree.
    pub(super) fn child_places(&self) -> impl Iterator<Item = Place> {
        let host = self.first_host;
        let chips = self.config.device_ids.iter().take(self.children[Kind::Chip as usize]).zip(0..);
        let chips = chips.map(move |(&device_id, index)| Place {
            worker_type: WorkerType::Chip,
            index,
            device_id,
            host,
        });
        chips.chain((0..self.children[Kind::Sub as usize] as u32).map(move |index| Place {
            worker_type: WorkerType::Sub,
            index,
            device_id: -1,
            host,
        }))
    }

    /// Drops any earlier trace, and traces the tasks submitted from now on.
    pub fn trace_start(&self, max_events: Option<usize>) -> Result<()> {
        self.check_usable()?;
        if self.hosts.is_some() {
            Tracer::capacity(max_events)?;
            // First, so that no traced task reaches a host before this does.
            self.tell_hosts(Note::StartTrace(max_events));
        }
        self.tracer.start(max_events)
    }

    /// Traces no further tasks.
    pub fn trace_stop(&self) -> Result<()> {
        self.check_usable()?;
        self.tracer.stop();
        Ok(())
    }

    /// Writes what has been traced so far.
    pub fn trace_write(&self, format: TraceFormat, path: &Path) -> Result<()> {
        self.check_usable()?;
        self.trace_so_far()?.write(format, path)
    }

    pub(super) fn trace_so_far(&self) -> Result<Trace> {
        let mut parts = vec![self.own_trace()?];
        if self.hosts.as_ref().is_some_and(|hosts| hosts.is_started()) {
            parts.extend(self.survey(Question::Trace)?.traces);
        }
        Ok(Trace::new(parts, self.callables.iter().map(|callable| callable.name.clone()).collect()))
    }

    /// Without what its hosts have recorded.
    pub(crate) fn own_trace(&self) -> Result<Excerpt> {
        let threads = if self.hosts.is_some() { 0 } else { self.threads.len() as u32 };
        let threads = (0..threads).map(|index| self.place(Kind::Thread, index));
        self.tracer.excerpt(self.first_host, threads.chain(self.child_places()).collect())
    }
}
