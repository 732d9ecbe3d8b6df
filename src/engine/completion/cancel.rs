//! Stopping nodes before their end: by request, or because their time is up.

use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::events::{self, Reach, Stop};
use super::{Completion, CompletionBatch};
use crate::engine::executors::{ExecutorId, on_executor};
use crate::error::error;
use crate::graph::{Fault, Flag, Kind, Phase, Spec, TaskId};
use crate::{Error, Result};

/// Bounds the stack when each completion callback cancels another task. Beyond this depth, a
/// callback runs when its task ends instead of at the cancel.
const MOST_EARLY_CALLBACKS: usize = 128;

/// The places where interrupted nodes may be waiting, and from which they have to be removed.
#[derive(Default)]
pub(crate) struct WaitSites {
    by_executor: [Vec<u64>; ExecutorId::ALL.len()],
    pub(crate) staging: bool,
    /// Those that wait for an instance of their graph.
    launches: Vec<u64>,
    events: Vec<Stop>,
    /// Those that have tasks nested in them.
    parents: FxHashSet<u64>,
}

impl WaitSites {
    /// Notes that node `id` may be with its executor.
    pub(crate) fn add(&mut self, kind: Kind, id: u64) {
        ExecutorId::of(kind).inspect(|&executor| self.by_executor[executor as usize].push(id));
    }
}

pub(crate) fn cancelled() -> Error {
    error!(Cancelled, "was cancelled")
}

impl Completion {
    /// Cancels a node, with those nested in it. It does not wait.
    pub fn cancel(&self, TaskId(id): TaskId) -> Result<()> {
        self.life.check_usable()?;
        self.graph.table.check_issued(id)?;
        self.cancel_each(&[id], Reach::Named);
        Ok(())
    }

    /// Cancels `ids`, and gives the outcome at once for those that only wait for their predecessors.
    pub(crate) fn cancel_each(&self, ids: &[u64], reach: Reach) {
        ids.iter().for_each(|&id| self.graph.table.link(id));
        self.interrupt(ids.iter().copied(), &cancelled(), reach);
        ids.iter().for_each(|&id| self.release_waiters_of(id));
    }

    /// Cancels all that has not ended. It does not wait.
    pub fn cancel_all(&self) -> Result<()> {
        self.life.check_usable()?;
        self.cancel_unfinished(Reach::Indirect);
        Ok(())
    }

    pub(crate) fn cancel_unfinished(&self, reach: Reach) {
        self.graph.link_all();
        self.interrupt(self.graph.table.unfinished(), &cancelled(), reach);
    }

    /// Cancels the nodes nested in `parent`.
    pub(crate) fn cancel_nested(&self, parent: u64) {
        let nested = self.graph.nested_in(&FxHashSet::from_iter([parent]));
        self.interrupt(nested, &cancelled(), Reach::Indirect);
    }

    /// Fails `ids` with `error`, cancels what is nested in them, and ends those that can be ended.
    pub(crate) fn interrupt(
        &self,
        ids: impl IntoIterator<Item = u64>,
        error: &Error,
        reach: Reach,
    ) {
        let (mut batch, mut sites) = (CompletionBatch::here(self), WaitSites::default());
        self.mark_all(ids, error, reach, &mut batch, &mut sites);
        let cancelled = cancelled();
        // A task goes on nesting until it is marked, which may be after the search has passed.
        while !sites.parents.is_empty() {
            let nested = self.graph.nested_in(&std::mem::take(&mut sites.parents));
            self.mark_all(nested, &cancelled, Reach::Indirect, &mut batch, &mut sites);
        }
        self.end_interrupted(sites, batch);
    }

    /// Ends the nodes that have been given a fault, wherever they wait.
    pub(crate) fn end_interrupted(&self, sites: WaitSites, mut batch: CompletionBatch<'_>) {
        let with_tasks = ExecutorId::ALL.into_iter().zip(sites.by_executor);
        for (id, tasks) in with_tasks.filter(|(_, tasks)| !tasks.is_empty()) {
            self.devices.purge(&tasks);
            on_executor!(self.executors, id, |it| it.cancel(
                &self.graph.table,
                tasks,
                &mut batch.ended
            ));
        }
        if sites.staging {
            let purged = self.executors.staging.purge(|staged| batch.send(staged));
            batch.ended.extend(purged);
        }
        self.launches.purge(&sites.launches, &mut batch);
        sites.events.into_iter().for_each(|stop| stop.carry_out(self, &mut batch));
        batch.finish();
    }

    /// Marks the running nodes last. One that stops frees its thread, which would otherwise start
    /// the queued tasks that have yet to be marked.
    fn mark_all(
        &self,
        ids: impl IntoIterator<Item = u64>,
        error: &Error,
        reach: Reach,
        batch: &mut CompletionBatch<'_>,
        sites: &mut WaitSites,
    ) {
        let mut running = Vec::new();
        for id in ids {
            match self.graph.table.state(id).map(|state| state.phase()) {
                Some(Phase::Running) => running.push(id),
                _ => self.mark_interrupted(id, error, reach, batch, sites),
            }
        }
        running.into_iter().for_each(|id| self.mark_interrupted(id, error, reach, batch, sites));
    }

    fn mark_interrupted(
        &self,
        id: u64,
        error: &Error,
        reach: Reach,
        batch: &mut CompletionBatch<'_>,
        sites: &mut WaitSites,
    ) {
        let Some(mut locked) = self.graph.table.lock(id) else { return };
        let (node, state) = (locked.node(), locked.state());
        let spec = node.spec();
        if matches!(spec.kind, Kind::Free | Kind::Join) || state.has(Flag::Sealed) {
            return;
        }
        node.stop_flag().store(1, Relaxed);
        locked.fail(Fault::own(error.clone()));
        if error.kind() == crate::ErrorKind::Cancelled {
            locked.set(Flag::Cancelled, true);
        }
        sites.events.extend(events::stop(&mut locked, reach));
        drop(locked);
        sites.add(spec.kind, id);
        sites.staging |= spec.has(Spec::STAGED) && state.phase() == Phase::Ready;
        if spec.kind == Kind::Launch && state.phase() == Phase::Ready {
            sites.launches.push(id);
        } else if state.has(Flag::Nests) {
            sites.parents.insert(id);
        }
        batch.ended.extend(self.graph.table.claim(id));
    }

    /// A cancelled node has to stay in the graph until its predecessors have ended, since later
    /// tasks are ordered through it. Its outcome need not wait for that, unless the caller could then
    /// write to memory that they use.
    pub(crate) fn release_waiters_of(&self, id: u64) {
        let is_idle = |locked: &crate::graph::Guard<'_>| {
            let (state, node) = (locked.state(), locked.node());
            state.phase() == Phase::Waiting
                && ![Flag::Sealed, Flag::Known, Flag::Prefetched]
                    .into_iter()
                    .any(|it| state.has(it))
                && node.whereabouts().is_none()
                && locked.borrower != id
                && !(state.has(Flag::Stoppable) && locked.signal.is_some())
        };
        if self.life.contexts().count() >= MOST_EARLY_CALLBACKS {
            return;
        }
        let Some(mut locked) = self.graph.table.lock(id).filter(is_idle) else { return };
        let Some(fault) = locked.fault().cloned() else { return };
        // Recorded under the lock: a drain must not pass the node before this.
        let upstream = std::mem::take(&mut locked.upstream);
        let failure = self.record_failure(locked.node(), fault, upstream);
        let (callback, notify) = (locked.callback.take(), locked.node().options().notify);
        locked.set(Flag::Known, true);
        locked.set(Flag::Calling, true);
        drop(locked);
        let mut batch = CompletionBatch::here(self);
        batch.report(id, Some(&failure), callback, notify);
        let mut locked =
            self.graph.table.lock(id).expect("a node does not end while it is `Calling`");
        locked.set(Flag::Calling, false);
        locked.set(Flag::Released, true);
        batch.ended.extend(locked.put_off.take());
        drop(locked);
        self.graph.waiters.wake_for_task(id);
        batch.finish();
    }
}
