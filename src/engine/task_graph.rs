//! The nodes of one engine, their failures, and the threads that sleep until a node has ended.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashSet;

use super::shards::Shards;
use crate::exec::threads::{InjectorWriter, WaitQueue};
use crate::graph::{Client, Failures, Flag, Kind, Node, Phase, Table};
use crate::trace::Tracer;

pub(crate) struct TaskGraph {
    pub(crate) table: Table,
    pub(super) failures: CachePadded<Failures>,
    pub(super) shards: Shards,
    pub(super) waiters: Arc<CachePadded<WaitQueue>>,
    pub(crate) tracer: Arc<Tracer>,
    /// The number of nodes that users did not submit.
    pub(super) uncounted: AtomicU64,
}

impl TaskGraph {
    /// `arena` has the addresses of the arena's mapping. There is a shard for each of the `injectors`.
    pub(super) fn new(
        arena: Range<usize>,
        injectors: Vec<InjectorWriter>,
        window: usize,
        waiters: Arc<CachePadded<WaitQueue>>,
    ) -> Self {
        let (tracer, uncounted) = Default::default();
        let (failures, shards) =
            (CachePadded::new(Failures::new(arena)), Shards::new(injectors, window));
        Self { table: Table::new(), failures, shards, waiters, tracer, uncounted }
    }

    /// Whether no task is left that could still use the worker.
    pub fn is_quiet(&self) -> bool {
        self.table.unfinished().next().is_none()
    }

    /// Gives every task its edges. No shard may be locked.
    pub(super) fn link_all(&self) {
        self.shards.for_each(|domain| domain.link_all(&self.table));
    }

    /// Bounds the memory of the failures that have been reported.
    pub(super) fn trim_failures(&self) {
        if self.failures.is_overfull() {
            let (all, mut writers) = (self.lock_shards(), FxHashSet::default());
            all.domains().for_each(|domain| domain.all_writers(|id| _ = writers.insert(id)));
            self.failures.trim(&writers);
        }
    }

    /// Whether `id` is nested in `ancestor`, or has ended.
    #[inline]
    pub(super) fn descends(&self, id: u64, ancestor: u64) -> bool {
        self.table.lock(id).is_none_or(|other| is_nested_in(other.node(), ancestor))
    }

    #[inline]
    pub(super) fn is_queued(&self, id: u64) -> bool {
        self.table.state(id).is_some_and(|it| matches!(it.phase(), Phase::Queued | Phase::Unlinked))
    }

    pub(super) fn is_known(&self, id: u64) -> bool {
        self.table.state(id).is_none_or(|state| state.has(Flag::Known))
    }

    /// The nodes in `parents`, at any depth, that have not been cancelled.
    pub(super) fn nested_in(&self, parents: &FxHashSet<u64>) -> Vec<u64> {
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
}

#[inline]
pub(super) fn is_nested_in(node: &Node, ancestor: u64) -> bool {
    node.parent().is_some_and(|parent| parent.lineage().any(|outer| outer.id() == ancestor))
}

/// How deep `node` is nested in tasks. A launch has no function that could block, so the tasks of a
/// launch have the depth of the launch.
pub(super) fn task_depth(node: &Node) -> u32 {
    let launches = node.lineage().skip(1).take_while(|outer| outer.kind() == Kind::Launch);
    launches.last().unwrap_or(node).order().depth
}

/// Whether a wait for `id` is over: it has ended, or was cancelled and will touch nothing.
#[inline]
pub(super) fn is_over(table: &Table, id: u64) -> bool {
    table.state(id).is_none_or(|state| state.has(Flag::Released))
}

/// Whether `node`, or a task that it is nested in, belongs to `client`.
#[inline]
pub(super) fn belongs_to(node: &Node, client: Client) -> bool {
    node.lineage().any(|outer| outer.order().client == client)
}
