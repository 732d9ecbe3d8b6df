//! The nodes of one engine, their failures, and the threads that sleep until a node has ended.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashSet;

use crate::clock::{self, US};
use crate::exec::threads::{InjectorWriter, WaitQueue};
use crate::graph::{Client, Domain, Failures, Flag, Kind, Node, Phase, Table};
use crate::spin::{Spin, SpinBudget};
use crate::sync::{Mutex, MutexGuard};
use crate::trace::{TraceWriter, Tracer};

/// A submitter that finds the root locked twice within this time competes with another stream.
const RIVALRY: u64 = 5 * US;
/// The nanoseconds for which it then leaves the root to each of the others, and the most such turns.
const TURN: u32 = 40_000;
const MOST_TURNS: u32 = 16;

thread_local! {
    /// When this thread last got a root that it had found locked.
    static LAST_COLLISION: Cell<u64> = const { Cell::new(0) };
}

/// What callers outside any task share, under one lock.
pub(crate) struct Root {
    pub(super) domain: Domain,
    pub(super) injector: InjectorWriter,
    pub(super) trace_writer: TraceWriter,
}

pub(crate) struct TaskGraph {
    pub(crate) table: Table,
    pub(super) failures: CachePadded<Failures>,
    pub(super) root: CachePadded<Mutex<Root>>,
    /// The submitters that are waiting for their turn at the root.
    rivals: CachePadded<AtomicU32>,
    pub(super) waiters: Arc<CachePadded<WaitQueue>>,
    pub(crate) tracer: Arc<Tracer>,
    /// The number of nodes that users did not submit.
    pub(super) uncounted: AtomicU64,
}

impl TaskGraph {
    /// `arena` has the addresses of the arena's mapping.
    pub(super) fn new(
        arena: Range<usize>,
        injector: InjectorWriter,
        waiters: Arc<CachePadded<WaitQueue>>,
    ) -> Self {
        let (domain, trace_writer, tracer, uncounted, rivals) = Default::default();
        let root = CachePadded::new(Mutex::new(Root { domain, injector, trace_writer }));
        let failures = CachePadded::new(Failures::new(arena));
        Self { table: Table::new(), failures, root, rivals, waiters, tracer, uncounted }
    }

    /// Locks the root. Streams from several threads get it in turns of many tasks: if they alternated,
    /// each task would move the domain's cache lines to another core, at four times the cost.
    #[inline(always)]
    pub(super) fn lock_root_to_submit(&self) -> MutexGuard<'_, Root> {
        self.root.try_lock().unwrap_or_else(|| self.lock_root_in_turn())
    }

    #[cold]
    fn lock_root_in_turn(&self) -> MutexGuard<'_, Root> {
        if clock::now() - LAST_COLLISION.get() < RIVALRY {
            let rivals = self.rivals.fetch_add(1, Relaxed) + 1;
            let mut pause = Spin::new(SpinBudget(TURN * rivals.min(MOST_TURNS)));
            while pause.again() {}
            self.rivals.fetch_sub(1, Relaxed);
        }
        // A thread that slept at once would cost the other a system call.
        let mut spin = Spin::new(SpinBudget(RIVALRY as u32));
        let root =
            std::iter::from_fn(|| spin.again().then(|| self.root.try_lock())).flatten().next();
        let root = root.unwrap_or_else(|| self.root.lock());
        LAST_COLLISION.set(clock::now());
        root
    }

    /// Whether no task is left that could still use the worker.
    pub fn is_quiet(&self) -> bool {
        self.table.unfinished().next().is_none()
    }

    /// Gives every task its edges. The root must not be locked.
    pub(super) fn link_all(&self) {
        self.root.lock().domain.link_all(&self.table);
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
