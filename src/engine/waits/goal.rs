//! What a thread can wait for, and which tasks that takes.

use crate::engine::task_graph::{TaskGraph, belongs_to, is_over};
use crate::exec::threads::Topic;
use crate::graph::{Client, Flag, Node, Table};

pub(crate) trait Goal {
    fn is_reached(&mut self) -> bool;

    /// The task whose end it waits for next, if there is one.
    fn task(&self) -> Option<u64> {
        None
    }

    /// What is woken when the goal may have been reached, once it is being watched.
    fn topic(&self) -> Topic {
        self.task().map_or(Topic::AnyTask, Topic::Task)
    }

    /// Sees to it that the topic will be woken. False if the goal has to be looked at again first.
    fn watch(&mut self, table: &Table) -> bool {
        let task = self.task();
        task.is_none_or(|id| table.watch(id)) && !self.is_reached() && self.task() == task
    }

    /// Whether `node` is a part of the work that is waited for. A waiter runs only such tasks, and
    /// those that they cannot end without.
    fn includes(&self, _node: &Node) -> bool {
        false
    }

    /// False if no queued task can be of use at the moment.
    fn may_need_queued_tasks(&self) -> bool {
        true
    }
}

/// The end of one task.
pub(crate) struct One<'a>(pub(crate) &'a Table, pub(in crate::engine) u64);

impl Goal for One<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        is_over(self.0, self.1)
    }

    fn task(&self) -> Option<u64> {
        Some(self.1)
    }

    #[inline]
    fn includes(&self, node: &Node) -> bool {
        node.lineage().any(|outer| outer.id() == self.1)
    }

    fn may_need_queued_tasks(&self) -> bool {
        use crate::graph::Phase::{Running, Waiting};
        let state = self.0.state(self.1).map(|state| (state.phase(), state.has(Flag::Nests)));
        matches!(state, Some((Waiting, _) | (Running, true)))
    }
}

/// The end of all root tasks up to `seq`. It follows the latest unfinished one, which is likely to
/// be the last to end.
pub(crate) struct All<'a> {
    graph: &'a TaskGraph,
    pub(crate) seq: u64,
    latest: Option<u64>,
}

impl<'a> All<'a> {
    /// All that have been submitted so far.
    pub(crate) fn new(graph: &'a TaskGraph) -> Self {
        Self::until(graph, u64::MAX)
    }

    /// Those of them up to `seq`.
    pub(crate) fn until(graph: &'a TaskGraph, seq: u64) -> Self {
        let domain = &mut graph.root.lock().domain;
        let seq = seq.min(domain.seq());
        Self { graph, seq, latest: domain.last_unfinished(&graph.table, seq) }
    }
}

impl Goal for All<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        let TaskGraph { table, root, .. } = self.graph;
        if self.latest.is_some_and(|id| table.has_ended(id)) {
            self.latest = root.lock().domain.last_unfinished(table, self.seq);
        }
        self.latest.is_none()
    }

    fn topic(&self) -> Topic {
        self.latest.map_or(Topic::AnyTask, Topic::Task)
    }

    fn watch(&mut self, table: &Table) -> bool {
        self.latest.is_some_and(|id| table.watch(id))
    }

    #[inline(always)]
    fn includes(&self, node: &Node) -> bool {
        node.root_seq() <= self.seq
    }
}

/// Space in the window for a task of `client`. It is reached when any of `tasks` has ended.
pub(crate) struct WindowSpace<'a> {
    pub(crate) table: &'a Table,
    pub(crate) tasks: &'a [u64],
    pub(crate) client: Client,
}

impl Goal for WindowSpace<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        self.tasks.iter().any(|&id| self.table.has_ended(id))
    }

    fn watch(&mut self, table: &Table) -> bool {
        self.tasks.iter().all(|&id| table.watch(id))
    }

    #[inline(always)]
    fn includes(&self, node: &Node) -> bool {
        belongs_to(node, self.client)
    }

    fn may_need_queued_tasks(&self) -> bool {
        self.tasks.len() <= 2
    }
}
