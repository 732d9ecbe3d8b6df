//! Stopping nodes before their end: by request, or because their time is up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustc_hash::FxHashSet;

use super::completion_batch::CompletionBatch;
use super::events::{self, Reach, Stop};
use super::{Engine, Note};
use crate::error::error;
use crate::graph::{Fault, Flag, Kind, Phase, Spec, TaskId};
use crate::{Error, Result};

/// Bounds the stack when each completion callback cancels another task. Beyond this depth, a
/// callback runs when its task ends instead of at the cancel.
const MOST_EARLY_CALLBACKS: usize = 128;

/// The places where interrupted nodes may be waiting, and from which they have to be removed.
#[derive(Default)]
pub(super) struct WaitSites {
    pub(super) pools: [Vec<u64>; 2],
    pub(super) hosts: Vec<u64>,
    pub(super) staging: bool,
    gangs: bool,
    events: Vec<Stop>,
    /// Those that have tasks nested in them.
    parents: FxHashSet<u64>,
}

pub(super) fn cancelled() -> Error {
    error!(Cancelled, "was cancelled")
}

impl Engine {
    /// Cancels a node, with those nested in it. It does not wait.
    pub fn cancel(&self, TaskId(id): TaskId) -> Result<()> {
        self.check_usable()?;
        self.table.check_issued(id)?;
        self.cancel_each(&[id], Reach::Named);
        Ok(())
    }

    /// Cancels `ids`, and gives the outcome at once for those that only wait for their predecessors.
    pub(super) fn cancel_each(&self, ids: &[u64], reach: Reach) {
        ids.iter().for_each(|&id| self.table.link(id));
        self.interrupt(ids.iter().copied(), &cancelled(), reach);
        ids.iter().for_each(|&id| self.release_waiters_of(id));
    }

    /// Cancels all that has not ended. It does not wait.
    pub fn cancel_all(&self) -> Result<()> {
        self.check_usable()?;
        self.cancel_unfinished(Reach::Indirect);
        Ok(())
    }

    pub(super) fn cancel_unfinished(&self, reach: Reach) {
        self.link_all();
        self.interrupt(self.table.unfinished(), &cancelled(), reach);
    }

    /// Cancels the nodes nested in `parent`.
    pub(super) fn cancel_nested(&self, parent: u64) {
        let nested = self.nested_in(&FxHashSet::from_iter([parent]));
        self.interrupt(nested, &cancelled(), Reach::Indirect);
    }

    /// The nodes in `parents`, at any depth, that have not been cancelled.
    fn nested_in(&self, parents: &FxHashSet<u64>) -> Vec<u64> {
        let is_nested = |&id: &u64| {
            self.table.lock(id).is_some_and(|task| {
                !task.state().has(Flag::Cancelled)
                    && task.node().lineage().skip(1).any(|outer| parents.contains(&outer.id()))
            })
        };
        // Either this sees a new node, or its submitter sees the parent's stop flag.
        fence(SeqCst);
        self.table.unfinished().filter(is_nested).collect()
    }

    /// Fails `ids` with `error`, cancels what is nested in them, and ends those that can be ended.
    pub(super) fn interrupt(
        &self,
        ids: impl IntoIterator<Item = u64>,
        error: &Error,
        reach: Reach,
    ) {
        let (mut batch, mut sites) = (CompletionBatch::here(self), WaitSites::default());
        ids.into_iter()
            .for_each(|id| self.mark_interrupted(id, error, reach, &mut batch, &mut sites));
        let cancelled = cancelled();
        // A task goes on nesting until it is marked, which may be after the search has passed.
        while !sites.parents.is_empty() {
            for id in self.nested_in(&std::mem::take(&mut sites.parents)) {
                self.mark_interrupted(id, &cancelled, Reach::Indirect, &mut batch, &mut sites);
            }
        }
        self.end_interrupted(sites, batch);
    }

    /// Ends the nodes that have been given a fault, wherever they wait.
    pub(super) fn end_interrupted(&self, sites: WaitSites, mut batch: CompletionBatch<'_>) {
        // A pool checks for a fault when it takes or posts a task, under its lock. So under that
        // lock each of these is either in the pool or never will be.
        for (pool, ids) in self.pools.iter().zip(&sites.pools).filter(|(_, ids)| !ids.is_empty()) {
            let is_there = |&id: &u64| {
                self.table.state(id).is_some_and(|state| state.phase() != Phase::Waiting)
                    || self.table.whereabouts(id).is_some()
            };
            pool.purge(|| ids.iter().any(is_there), &mut batch.ended);
        }
        if !sites.hosts.is_empty() {
            self.tell_hosts(Note::Interrupted(sites.hosts));
        }
        if sites.staging {
            let purged = self.staging.purge(|staged| batch.send_staged(staged));
            batch.ended.extend(purged);
        }
        if sites.gangs {
            let threads = &self.threads;
            let members = threads.permits.purge_gangs(
                |member| member.hold.state().has(Flag::Faulted),
                || threads.has_work(),
            );
            batch.ended.extend(members.into_iter().map(|member| member.hold));
        }
        sites.events.into_iter().for_each(|stop| stop.carry_out(self, &mut batch));
        batch.finish();
    }

    fn mark_interrupted(
        &self,
        id: u64,
        error: &Error,
        reach: Reach,
        batch: &mut CompletionBatch<'_>,
        sites: &mut WaitSites,
    ) {
        let Some(mut locked) = self.table.lock(id) else { return };
        let (node, state) = (locked.node(), locked.state());
        let (spec, is_group) = (node.spec(), node.options().group_size > 1);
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
        match spec.kind.pool() {
            Some(pool) => sites.pools[pool].push(id),
            None if spec.kind == Kind::Hosted => sites.hosts.push(id),
            None => sites.gangs |= is_group,
        }
        sites.staging |= spec.has(Spec::STAGED) && state.phase() == Phase::Ready;
        if state.has(Flag::Nests) {
            sites.parents.insert(id);
        }
        batch.ended.extend(self.table.claim(id));
    }

    /// A cancelled node has to stay in the graph until its predecessors have ended, since later
    /// tasks are ordered through it. Its outcome need not wait for that.
    pub(crate) fn release_waiters_of(&self, id: u64) {
        let is_idle = |locked: &crate::graph::Guard<'_>| {
            let (state, node) = (locked.state(), locked.node());
            state.phase() == Phase::Waiting
                && !state.has(Flag::Sealed)
                && !state.has(Flag::Known)
                && node.whereabouts().is_none()
                && !(state.has(Flag::Stoppable) && locked.signal.is_some())
        };
        if self.contexts().count() >= MOST_EARLY_CALLBACKS {
            return;
        }
        let Some(mut locked) = self.table.lock(id).filter(is_idle) else { return };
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
        let mut locked = self.table.lock(id).expect("a node does not end while it is `Calling`");
        locked.set(Flag::Calling, false);
        locked.set(Flag::Released, true);
        batch.ended.extend(locked.put_off.take());
        drop(locked);
        self.waiters.wake_for_task(id);
        batch.finish();
    }
}
