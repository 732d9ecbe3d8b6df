//! What a thread can wait for, and which tasks that takes.

use smallvec::SmallVec;

use crate::engine::task_graph::{TaskGraph, belongs_to, is_over};
use crate::exec::threads::Topic;
use crate::graph::{Client, Flag, Node, Table, shard_of};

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

/// The end of all root tasks up to `root_seq`. In one shard after another it follows the latest
/// unfinished one, which is likely to be the last to end.
pub(crate) struct All<'a> {
    graph: &'a TaskGraph,
    pub(crate) root_seq: u64,
    /// For each shard, the `seq` up to which its tasks are included.
    last_seqs: SmallVec<[u64; 4]>,
    shard: usize,
    latest: Option<u64>,
}

impl<'a> All<'a> {
    /// All that have been submitted so far.
    pub(crate) fn new(graph: &'a TaskGraph) -> Self {
        Self::until(graph, u64::MAX)
    }

    /// Those of them up to `root_seq`.
    pub(crate) fn until(graph: &'a TaskGraph, root_seq: u64) -> Self {
        let mut shards = graph.lock_shards();
        let root_seq = root_seq.min(shards.align_clocks());
        let last_seqs = shards.domains().map(|it| it.seq_at(&graph.table, root_seq)).collect();
        drop(shards);
        let mut all = Self { graph, root_seq, last_seqs, shard: 0, latest: None };
        all.find_latest();
        all
    }

    fn find_latest(&mut self) {
        let TaskGraph { table, shards, .. } = self.graph;
        while let Some(&seq) = self.last_seqs.get(self.shard) {
            self.latest = shards.lock(self.shard).domain.last_unfinished(table, seq);
            if self.latest.is_some() {
                return;
            }
            self.shard += 1;
        }
    }
}

impl Goal for All<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        if self.latest.is_some_and(|id| self.graph.table.has_ended(id)) {
            self.find_latest();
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
        match node.quick_seq() {
            Some(seq) => self.last_seqs.get(shard_of(seq)).is_some_and(|&last| seq <= last),
            None => node.order().root_seq <= self.root_seq,
        }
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
