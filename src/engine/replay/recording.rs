//! The tasks of a capture, the edges among them, and the bytes that they use as a whole.

use std::convert::Infallible;

use rustc_hash::FxHashSet;

use crate::engine::task::{CheckedTask, Task};
use crate::graph::tile::Tile;
use crate::graph::tracker::{Footprint, Joins, Progress, Source, TaskRef, TileSet, Tracker};
use crate::graph::{ArgList, Kind, Options, Spec, TaskId};

/// A task or a join. Its *number* is its place among both.
pub(crate) struct Recorded {
    pub(super) checked: CheckedTask,
    pub(super) args: ArgList,
    pub(super) params: Vec<u8>,
    /// The earlier nodes that it follows, by rising number, and whether it needs their output.
    pub(super) before: Vec<(u32, bool)>,
}

impl Recorded {
    pub(super) fn is_join(&self) -> bool {
        self.checked.spec.kind == Kind::Join
    }
}

/// In submit order, with each join before the first task that follows it.
#[derive(Default)]
pub(crate) struct Nodes {
    pub(super) all: Vec<Recorded>,
    /// The number of each task. Its id is its index here plus one.
    tasks: Vec<u32>,
}

impl Nodes {
    pub(super) fn task_count(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn number_of(&self, TaskId(id): TaskId) -> Option<usize> {
        self.tasks.get((id as usize).wrapping_sub(1)).map(|&number| number as usize)
    }

    /// How many of the nodes from number `first` on are joins.
    pub(super) fn joins_from(&self, first: usize) -> usize {
        let tasks = self.tasks.len() - self.tasks.partition_point(|&it| (it as usize) < first);
        self.all.len() - first - tasks
    }

    /// Arguments that read the bytes which a task reads before any has written them, and write all
    /// that the tasks write.
    pub(super) fn footprint(&self) -> ArgList {
        let (mut inputs, mut outputs) = (TileSet::default(), TileSet::default());
        for Recorded { args, .. } in self.all.iter().rev() {
            for tile in args.iter().filter(|arg| arg.writes()).filter_map(Tile::of) {
                inputs.remove(tile);
                outputs.insert(tile);
            }
            args.iter()
                .filter(|arg| arg.reads())
                .filter_map(Tile::of)
                .for_each(|it| inputs.insert(it));
        }
        let inputs = inputs.into_tiles();
        let mut only_read: FxHashSet<_> = inputs.iter().collect();
        let mut args = ArgList::default();
        for tile in outputs.into_tiles() {
            args.push_tile(&tile, only_read.remove(&tile), true);
        }
        for tile in inputs.iter().filter(|it| only_read.contains(it)) {
            args.push_tile(tile, true, false);
        }
        args
    }

    /// Gives its number.
    fn push(&mut self, mut node: Recorded) -> u32 {
        node.before.sort_unstable_by_key(|&(earlier, needs)| (earlier, !needs));
        node.before.dedup_by_key(|&mut (earlier, _)| earlier);
        node.before.shrink_to_fit();
        self.all.push(node);
        self.all.len() as u32 - 1
    }
}

#[derive(Default)]
pub(crate) struct Recording {
    pub(super) nodes: Nodes,
    /// The `seq` of a task is its id.
    tracker: Tracker,
    /// Of the task being recorded.
    uses: Footprint,
}

/// Marks an id in the tracker as the number of a join. Without it, it is the id of a task.
const JOIN: u64 = 1 << 32;

impl Recording {
    /// Adds `task`, whose `after` has been checked.
    pub(super) fn record(&mut self, checked: CheckedTask, task: &Task<'_>) -> TaskId {
        let Self { nodes, tracker, uses } = self;
        let id = nodes.task_count() as u64 + 1;
        let mut before: Vec<_> = task.after.iter().map(|after| (after.0, true)).collect();
        let Ok(()) = tracker.look_up(&task.args, uses, |_, _| Ok::<_, Infallible>(()));
        let depend = &mut |on: TaskRef, needs| before.push((on.id, needs));
        tracker.enter(uses, TaskRef { id, seq: id }, &NothingEnds, nodes, depend);
        let before = before.into_iter().map(|(id, needs)| (nodes.resolve(id), needs)).collect();
        let (args, params) = (task.args[..].into(), task.params.to_vec());
        let number = nodes.push(Recorded { checked, args, params, before });
        nodes.tasks.push(number);
        TaskId(id)
    }

    pub(super) fn into_nodes(self) -> Nodes {
        self.nodes
    }
}

struct NothingEnds;

impl Progress for NothingEnds {
    fn finished(&self, _: TaskRef) -> bool {
        false
    }

    fn poisoned(&self, _: TaskRef) -> bool {
        false
    }

    fn failed(&self, _: TaskRef) -> bool {
        false
    }
}

impl Nodes {
    /// The number of the node that the tracker knows as `id`.
    fn resolve(&self, id: u64) -> u32 {
        id.checked_sub(JOIN).map_or_else(|| self.tasks[id as usize - 1], |number| number as u32)
    }

    fn join(
        &mut self,
        members: impl Iterator<Item = TaskRef> + Clone,
        needs: bool,
    ) -> Option<TaskRef> {
        let before = members.clone().map(|member| (self.resolve(member.id), needs)).collect();
        let checked = CheckedTask { spec: Spec::JOIN, options: Options::NONE };
        let number =
            self.push(Recorded { checked, args: ArgList::default(), params: Vec::new(), before });
        Some(TaskRef { id: JOIN + u64::from(number), seq: members.map(|it| it.seq).max()? })
    }
}

impl Joins for Nodes {
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef> {
        self.join(members.iter().copied(), false)
    }

    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef> {
        self.join(members.iter().map(|member| member.task), true)
    }

    fn is_intact(&mut self, _: TaskRef) -> bool {
        true
    }

    fn is_cancelled_by(&mut self, _: TaskRef) -> bool {
        false
    }
}
