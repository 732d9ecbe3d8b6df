//! Counters, process ids and traces.

mod dump;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::Buffers;
use super::completion::Completion;
use super::executors::Executors;
use super::hosts::{HostInfo, Note, Question};
use super::lifecycle::Lifecycle;
use super::registry::Registry;
use super::task_graph::TaskGraph;
use super::waits::Waits;
use crate::call::Place;
use crate::error::error;
use crate::exec::devices::DeviceCounters;
use crate::graph::{Flag, Kind, Phase};
use crate::trace::{Excerpt, Trace, Tracer};
use crate::{Result, TraceFormat, WorkerType, os};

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
    /// What has been copied to and from the chips' devices.
    pub devices: DeviceCounters,
}

pub(crate) struct Inspector {
    pub(super) life: Arc<Lifecycle>,
    pub(super) registry: Arc<Registry>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) waits: Arc<Waits>,
    /// Where the trace that the environment has asked for is written at the end.
    pub(super) trace_prefix: Option<PathBuf>,
}

impl Inspector {
    /// The number of hosts; 1 below level 4.
    pub fn num_hosts(&self) -> Result<u32> {
        self.life.check_running()?;
        self.executors.hosts.as_ref().map_or(Ok(1), |hosts| Ok(hosts.size()?.0))
    }

    /// What each host has done. One that is being replaced has no name and no process.
    pub fn host_info(&self) -> Result<Vec<HostInfo>> {
        let mut all = vec![HostInfo::default(); self.num_hosts()? as usize];
        if self.executors.hosts.is_none() {
            let counters = self.own_counters();
            return Ok(vec![HostInfo {
                tasks: counters.succeeded + counters.failed,
                ..self.own_info()
            }]);
        }
        for (host, info) in self.waits.survey(Question::Info)?.hosts {
            if let Some(entry) = all.get_mut(host.wrapping_sub(self.executors.first_host) as usize)
            {
                *entry = info;
            }
        }
        Ok(all)
    }

    /// What a host's own worker knows of it.
    pub(crate) fn own_info(&self) -> HostInfo {
        let Counters { running, respawned, devices, .. } = self.own_counters();
        let (name, pid) = (os::host_name(), std::process::id() as i32);
        HostInfo { name, pid, running, respawned, devices, ..HostInfo::default() }
    }

    /// Counts what the worker has done. It looks at every task slot, so that tasks count nothing.
    pub fn counters(&self) -> Result<Counters> {
        self.life.check_usable()?;
        let mut counters = self.own_counters();
        if self.executors.hosts.is_some() {
            for host in self.host_info().unwrap_or_default() {
                counters.running += host.running;
                counters.respawned += host.respawned;
                counters.devices += host.devices;
            }
        }
        Ok(counters)
    }

    /// Without what only its hosts know.
    pub(crate) fn own_counters(&self) -> Counters {
        let submitted = self
            .graph
            .table
            .issued()
            .saturating_sub(self.graph.uncounted.load(Relaxed) + self.graph.table.joins());
        let (mut unfinished, mut running, mut respawned) = (0, 0, 0);
        for locked in self.graph.table.unfinished().filter_map(|id| self.graph.table.lock(id)) {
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
        for (children, replaced) in self.executors.pools.iter().map(|pool| pool.inspect()) {
            running += children.iter().filter(|child| child.running.is_some()).count() as u64;
            respawned += replaced;
        }
        let (failed, cancelled) = self.graph.failures.totals();
        self.buffers.arena.sweep_temporaries(&self.graph.table);
        Counters {
            submitted,
            running,
            succeeded: submitted.saturating_sub(unfinished + failed + cancelled),
            failed,
            cancelled,
            retried: self.completion.retried.load(Relaxed),
            respawned,
            arena_in_use: self.buffers.arena.in_use() as u64,
            arena_bytes: self.buffers.arena.region().len() as u64,
            staging_in_use: self.executors.staging.in_use() as u64,
            results: self.buffers.results.count() as u64,
            result_bytes_in_use: self.buffers.results.in_use() as u64,
            devices: self.completion.devices.counters(),
        }
    }

    /// The process id of a chip or a sub worker.
    pub fn child_pid(&self, worker_type: WorkerType, index: u32) -> Result<i32> {
        self.life.check_usable()?;
        if let Some(first) = self.executors.hosts.as_ref().and_then(|hosts| hosts.first()) {
            return first.inspector.child_pid(worker_type, index);
        }
        let is_it = |place: &Place| (place.worker_type, place.index) == (worker_type, index);
        let place = self.executors.child_places().find(is_it);
        let place = place.ok_or_else(|| {
            error!(InvalidArgument, "the worker has no process for {worker_type} {index}")
        })?;
        let mut children = self.executors.pools.iter().flat_map(|pool| pool.inspect().0);
        let pid = children.find(|child| is_it(&child.place)).and_then(|child| child.pid);
        pid.ok_or_else(|| error!(NotReady, "{place} has no process at the moment"))
    }

    /// Drops any earlier trace, and traces the tasks submitted from now on.
    pub fn trace_start(&self, max_events: Option<usize>) -> Result<()> {
        self.life.check_usable()?;
        if self.executors.hosts.is_some() {
            Tracer::capacity(max_events)?;
            // First, so that no traced task reaches a host before this does.
            self.executors.tell_hosts(Note::StartTrace(max_events));
        }
        self.graph.tracer.start(max_events)
    }

    /// Traces no further tasks.
    pub fn trace_stop(&self) -> Result<()> {
        self.life.check_usable()?;
        self.graph.tracer.stop();
        Ok(())
    }

    /// Writes what has been traced so far.
    pub fn trace_write(&self, format: TraceFormat, path: &Path) -> Result<()> {
        self.life.check_usable()?;
        self.trace_so_far()?.write(format, path)
    }

    pub(super) fn trace_so_far(&self) -> Result<Trace> {
        let mut parts = vec![self.own_trace()?];
        if self.executors.hosts.as_ref().is_some_and(|hosts| hosts.is_started()) {
            parts.extend(self.waits.survey(Question::Trace)?.traces);
        }
        Ok(Trace::new(parts, self.registry.names()))
    }

    /// Without what its hosts have recorded.
    pub(crate) fn own_trace(&self) -> Result<Excerpt> {
        let threads =
            if self.executors.hosts.is_some() { 0 } else { self.executors.threads.len() as u32 };
        let threads = (0..threads).map(|index| self.executors.place(Kind::Thread, index));
        self.graph.tracer.excerpt(
            self.executors.first_host,
            threads.chain(self.executors.child_places()).collect(),
        )
    }
}
