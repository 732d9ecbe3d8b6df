//! The nodes of a captured graph, and the edges among them.

use std::convert::Infallible;
use std::ops::Range;

use crate::call::Arg;
use crate::graph::tracker::{Footprint, Joins, Progress, Source, TaskRef, Tracker};
use crate::graph::{ArgList, Gate, Kind, Options, Spec};
use crate::memory::is_placeholder;

/// How a 32-bit integer in a graph's data chooses among bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conditional {
    /// The first body runs if the integer is not 0. Otherwise the second does, if there is one.
    If = 0,
    /// The body runs again and again while the integer is not 0.
    While = 1,
    /// The body with that index runs, if there is one.
    Switch = 2,
}

/// What a node of `Kind::Launch` in a block runs. The node's `Spec::callable` is its index in the
/// plan, and the node's one argument is the condition.
pub(crate) struct Subgraph {
    /// `None` for a captured launch, whose one body runs once.
    pub(crate) conditional: Option<Conditional>,
    /// The indices of its blocks.
    pub(super) bodies: Vec<usize>,
}

impl Subgraph {
    /// The block to run, if any, when `condition` gives the value of the condition.
    pub(crate) fn choose(&self, condition: impl FnOnce() -> i32) -> Option<usize> {
        let index = match self.conditional {
            None => 0,
            Some(Conditional::If | Conditional::While) => usize::from(condition() == 0),
            Some(Conditional::Switch) => usize::try_from(condition()).ok()?,
        };
        self.bodies.get(index).copied()
    }

    /// Whether one of its bodies runs, whatever the condition is.
    pub(super) fn always_runs(&self) -> bool {
        self.conditional.is_none_or(|it| it == Conditional::If && self.bodies.len() == 2)
    }
}

/// Which memory the workers reach without a staged copy.
#[derive(Clone)]
pub(crate) struct Visibility {
    /// The addresses that children share with this process.
    pub(crate) shared: Range<usize>,
    /// Whether tasks for hosts are staged like those for children.
    pub(crate) hosts_stage: bool,
}

impl Visibility {
    /// A placeholder counts as shared until it is bound.
    pub(super) fn is_foreign(&self, address: usize) -> bool {
        !self.shared.contains(&address) && !is_placeholder(address)
    }

    pub(super) fn needs_staging(&self, kind: Kind, args: &[Arg]) -> bool {
        let is_read_there =
            |arg: &&Arg| arg.is_data() && (kind == Kind::Hosted || !arg.is_on_device());
        (kind.pool().is_some() || kind == Kind::Hosted && self.hosts_stage)
            && args.iter().filter(is_read_there).any(|arg| self.is_foreign(arg.ptr.addr()))
    }
}

/// A task, a subgraph, a join, or the event that brings a condition home from another host. Its
/// *number* is its index in its block.
#[derive(Clone)]
pub(crate) struct Recorded {
    pub(crate) spec: Spec,
    pub(super) options: Options,
    pub(super) args: ArgList,
    pub(super) params: Vec<u8>,
    /// The id that the capture gave out for it; 0 for a join or an event.
    pub(super) id: u32,
    /// The ids that it follows by name.
    pub(super) after: Vec<u32>,
    /// The earlier nodes that it follows, by rising number, and whether it needs their output.
    pub(crate) before: Vec<(u32, bool)>,
}

impl Recorded {
    pub(super) fn new(spec: Spec, options: Options, args: &[Arg]) -> Self {
        let (params, after, before) = Default::default();
        Self { spec, options, args: args.into(), params, id: 0, after, before }
    }

    pub(super) fn is_task(&self) -> bool {
        !matches!(self.spec.kind, Kind::Join | Kind::Event | Kind::Launch)
    }

    /// The gate that it needs once tasks use the chips' devices.
    pub(super) fn gate(&self) -> Gate {
        match self.options.gate {
            Gate::None if !self.after.is_empty() => Gate::HostAfter,
            Gate::None if !self.args.is_empty() && self.spec.kind != Kind::Launch => Gate::Host,
            gate => gate,
        }
    }

    /// Its spec and options in a launch of this `priority`.
    pub(super) fn with_priority(&self, priority: i32) -> (Spec, Options) {
        let (mut spec, mut options) = (self.spec, self.options);
        if priority != 0 && self.is_task() {
            options.priority = options.priority.saturating_add(priority);
            spec.set(Spec::OPTIONS, true);
        }
        (spec, options)
    }
}

/// Nodes that are ordered among themselves, in submit order, with each join before the first node
/// that follows it.
#[derive(Default)]
pub(crate) struct Block {
    pub(crate) nodes: Vec<Recorded>,
    /// The numbers of the joins.
    joins: Vec<u32>,
    /// Whether a node of its own is a task.
    pub(crate) has_tasks: bool,
}

impl Block {
    /// How many of the nodes from number `first` on are joins.
    pub(crate) fn joins_from(&self, first: usize) -> usize {
        self.joins.len() - self.joins.partition_point(|&it| (it as usize) < first)
    }

    /// How many of the nodes that node `number` follows are at `from` or later.
    pub(crate) fn predecessors(&self, number: usize, from: usize) -> u32 {
        let before = &self.nodes[number].before;
        (before.len() - before.partition_point(|&(earlier, _)| (earlier as usize) < from)) as u32
    }

    /// Gives its number.
    fn push(&mut self, mut node: Recorded) -> u32 {
        node.before.sort_unstable_by_key(|&(earlier, needs)| (earlier, !needs));
        node.before.dedup_by_key(|&mut (earlier, _)| earlier);
        node.before.shrink_to_fit();
        self.has_tasks |= node.is_task();
        self.nodes.push(node);
        self.nodes.len() as u32 - 1
    }
}

/// Finds the edges of the nodes that are added to one block.
#[derive(Default)]
pub(super) struct EdgeFinder {
    tracker: Tracker,
    uses: Footprint,
    /// The number of each node but the joins. The tracker knows it by its index here, plus one.
    numbers: Vec<u32>,
}

/// Marks an id in the tracker as the number of a join.
const JOIN: u64 = 1 << 32;

impl EdgeFinder {
    /// Adds `node` to `block`, behind the nodes whose bytes conflict with `uses`. Gives its number.
    pub(super) fn add(&mut self, block: &mut Block, mut node: Recorded, uses: &[Arg]) -> u32 {
        let (id, mut found) = (self.numbers.len() as u64 + 1, Vec::new());
        let Ok(()) = self.tracker.look_up(uses, &mut self.uses, |_, _| Ok::<_, Infallible>(()));
        let joiner = &mut Joiner { block, numbers: &self.numbers };
        let depend = &mut |on: TaskRef, needs| found.push((on, needs));
        self.tracker.enter(&mut self.uses, TaskRef { id, seq: id }, &NothingEnds, joiner, depend);
        node.before.extend(found.into_iter().map(|(on, needs)| (joiner.number_of(on), needs)));
        let number = block.push(node);
        self.numbers.push(number);
        number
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

struct Joiner<'a> {
    block: &'a mut Block,
    numbers: &'a [u32],
}

impl Joiner<'_> {
    fn number_of(&self, TaskRef { id, .. }: TaskRef) -> u32 {
        id.checked_sub(JOIN).map_or_else(|| self.numbers[id as usize - 1], |number| number as u32)
    }

    fn join(
        &mut self,
        members: impl Iterator<Item = TaskRef> + Clone,
        needs: bool,
    ) -> Option<TaskRef> {
        let seq = members.clone().map(|member| member.seq).max()?;
        let before = members.map(|member| (self.number_of(member), needs)).collect();
        let join = Recorded { before, ..Recorded::new(Spec::JOIN, Options::NONE, &[]) };
        let number = self.block.push(join);
        self.block.joins.push(number);
        Some(TaskRef { id: JOIN + u64::from(number), seq })
    }
}

impl Joins for Joiner<'_> {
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
