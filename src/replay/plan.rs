//! A captured graph, and what each launch puts into it.

use std::ops::Range;

use smallvec::SmallVec;

use super::block::{Block, Recorded, Subgraph, Visibility};
use super::footprint::Footprint;
use crate::Result;
use crate::call::{Access, Arg};
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::graph::tracker::TileIndex;
use crate::graph::{ArgList, Kind, Spec, TaskId};
use crate::memory::is_placeholder;
use crate::result_cell::Output;

/// New parameter bytes for one launch.
#[derive(Clone, Copy, Debug)]
pub struct ParamUpdate<'a> {
    /// The id that the task was given at capture; `None` for every task that has those bytes.
    pub task: Option<TaskId>,
    /// Where in the task's parameters the new bytes go.
    pub offset: usize,
    /// The new bytes.
    pub data: &'a [u8],
}

/// A [`ParamUpdate`] that has been checked and copied.
pub(super) struct Patch {
    task: Option<TaskId>,
    offset: usize,
    data: SmallVec<[u8; 16]>,
}

impl Patch {
    /// Changes the `params` of the task with this `id`, if it applies to them.
    pub(super) fn apply_to(&self, id: u32, params: &mut [u8]) {
        if self.task.is_none_or(|task| task.0 == u64::from(id))
            && let Some(bytes) = params.get_mut(self.offset..self.offset + self.data.len())
        {
            bytes.copy_from_slice(&self.data);
        }
    }
}

/// All in which one launch differs from another.
#[derive(Default)]
pub(crate) struct Bindings {
    /// The start of each argument.
    pub(crate) addresses: SmallVec<[usize; 4]>,
    pub(super) patches: Vec<Patch>,
    /// It is added to that of each task.
    pub(crate) priority: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NodeRef {
    pub(super) block: u32,
    pub(super) number: u32,
}

/// An argument of a node that points into a buffer which each launch or instance has its own of.
pub(super) struct Relocation {
    pub(super) node: NodeRef,
    pub(super) arg: usize,
    pub(super) offset: usize,
}

/// The part of a plan that a capture builds up.
pub(super) struct Outline {
    /// The first is the graph's own.
    pub(super) blocks: Vec<Block>,
    pub(super) subgraphs: Vec<Subgraph>,
    /// The node that has each id, from 1.
    pub(super) by_id: Vec<NodeRef>,
    /// The graph's arguments as the capture declared them, and the first placeholder of each.
    pub(super) arguments: Vec<Arg>,
    pub(super) starts: Vec<usize>,
    pub(super) visibility: Visibility,
}

impl Outline {
    pub(super) fn node(&self, TaskId(id): TaskId) -> Option<NodeRef> {
        self.by_id.get((id as usize).wrapping_sub(1)).copied()
    }
}

pub(crate) struct Plan {
    pub(super) outline: Outline,
    /// Whether it has nodes, and all are thread tasks with no option, or joins.
    pub(crate) is_plain: bool,
    /// The placeholders of the memory that the temporaries share.
    scratch: Range<usize>,
    /// The uses of each argument, then those of the scratch.
    pub(super) relocations: Vec<Vec<Relocation>>,
    /// The arguments through which tasks give a launch its result.
    pub(super) outputs: Vec<Relocation>,
    /// Whether a task may write each argument.
    is_written: Vec<bool>,
    /// The footprint within the arguments, with offsets for addresses, and the index of each one's.
    bound_uses: ArgList,
    bound_to: Vec<usize>,
    /// The rest of the footprint, which is the same for all launches.
    fixed_uses: ArgList,
    fixed_reads: TileIndex,
    fixed_writes: TileIndex,
}

impl Plan {
    pub(super) fn new(outline: Outline, scratch: Range<usize>, footprint: &Footprint) -> Self {
        let (bound, fixed_uses): (ArgList, ArgList) =
            footprint.as_args().iter().copied().partition(|arg| is_placeholder(arg.ptr.addr()));
        let fixed = |writes| {
            let wanted = fixed_uses.iter().filter(move |arg| arg.writes() == writes);
            // Only arguments are looked up in it.
            TileIndex::new(wanted.filter(|_| !outline.arguments.is_empty()).filter_map(Tile::of))
        };
        let (fixed_reads, fixed_writes, count) =
            (fixed(false), fixed(true), outline.arguments.len());
        let (own, is_plain) = (&outline.blocks[0].nodes, |node: &Recorded| {
            node.spec.is_plain_thread() || node.spec.kind == Kind::Join
        });
        let mut plan = Self {
            is_plain: !own.is_empty() && own.iter().all(is_plain),
            outline,
            scratch,
            relocations: Vec::new(),
            outputs: Vec::new(),
            is_written: vec![false; count],
            bound_uses: ArgList::default(),
            bound_to: Vec::new(),
            fixed_reads,
            fixed_writes,
            fixed_uses,
        };
        for arg in bound.iter() {
            let (index, offset) = plan.locate(arg).expect("it has a placeholder");
            plan.is_written[index] |= arg.writes();
            plan.bound_uses.push(arg.at(offset));
            plan.bound_to.push(index);
        }
        let (mut relocations, mut outputs) = (Vec::new(), Vec::new());
        relocations.resize_with(count + 1, Vec::new);
        for (node, recorded) in plan.nodes() {
            for (at, arg) in recorded.args.iter().enumerate() {
                if let Some((index, offset)) = plan.locate(arg) {
                    relocations[index].push(Relocation { node, arg: at, offset });
                } else if Output::is_of_launch(arg) {
                    outputs.push(Relocation { node, arg: at, offset: 0 });
                }
            }
        }
        Self { relocations, outputs, ..plan }
    }

    /// The size of `arg`, if it can be an argument of a graph.
    pub(crate) fn contiguous_bytes(arg: &Arg) -> Option<usize> {
        let is_contiguous = !arg.is_box() && (arg.rows <= 1 || arg.stride == arg.bytes);
        arg.bytes.checked_mul(arg.rows.max(1)).filter(|_| is_contiguous)
    }

    /// Those that the capture declared.
    pub(crate) fn arguments(&self) -> &[Arg] {
        &self.outline.arguments
    }

    pub(crate) fn block(&self, index: usize) -> &Block {
        &self.outline.blocks[index]
    }

    /// What the node with this `spec`, of `Kind::Launch`, runs.
    pub(crate) fn subgraph(&self, spec: Spec) -> &Subgraph {
        &self.outline.subgraphs[spec.callable as usize]
    }

    pub(super) fn visibility(&self) -> &Visibility {
        &self.outline.visibility
    }

    /// The memory that the temporaries of one launch take.
    pub(crate) fn scratch_bytes(&self) -> usize {
        self.scratch.len()
    }

    pub(super) fn node(&self, at: NodeRef) -> &Recorded {
        &self.block(at.block as usize).nodes[at.number as usize]
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = (NodeRef, &Recorded)> {
        self.outline.blocks.iter().zip(0..).flat_map(|(Block { nodes, .. }, block)| {
            nodes.iter().zip(0..).map(move |(node, number)| (NodeRef { block, number }, node))
        })
    }

    /// Where each of its tasks runs: its kind, and for one that goes to a host, the worker there.
    pub(crate) fn worker_types(&self) -> impl Iterator<Item = crate::WorkerType> {
        self.nodes().filter(|(_, node)| node.is_task()).map(|(_, node)| match node.spec.kind {
            crate::graph::Kind::Hosted => node.options.target,
            kind => kind.worker_type(),
        })
    }

    /// The graph's argument that `arg` points into, with the scratch as the last, and the offset.
    fn locate(&self, arg: &Arg) -> Option<(usize, usize)> {
        let (starts, address) = (&self.outline.starts, arg.ptr.addr());
        if !is_placeholder(address) || Tile::of(arg).is_none() {
            return None;
        }
        if self.scratch.contains(&address) {
            return Some((starts.len(), address - self.scratch.start));
        }
        let index = starts.partition_point(|&start| start <= address) - 1;
        Some((index, address - starts[index]))
    }

    /// `args` with `addresses` for the graph's arguments and, if there is one more, for the scratch.
    pub(super) fn relocated(&self, args: &[Arg], addresses: &[usize]) -> impl Iterator<Item = Arg> {
        args.iter().map(|arg| match self.locate(arg) {
            Some((index, offset)) if index < addresses.len() => arg.at(addresses[index] + offset),
            _ => *arg,
        })
    }

    /// Checks what a launch is given. Its `args` are valid as those of a task.
    pub(crate) fn bind(
        &self,
        args: &[Arg],
        updates: &[ParamUpdate<'_>],
        priority: i32,
    ) -> Result<Bindings> {
        let declared = self.arguments();
        ensure!(
            args.len() == declared.len(),
            "the launch has {} `args`, but its graph was captured with {}",
            args.len(),
            declared.len()
        );
        let mut bindings = Bindings { priority, ..Bindings::default() };
        for (index, (arg, declared)) in args.iter().zip(declared).enumerate() {
            let bytes = Self::contiguous_bytes(arg);
            ensure!(
                bytes == Some(declared.bytes) && arg.flags == declared.flags,
                "argument {index} must be as at capture: {} contiguous bytes, with `flags` {:#x}",
                declared.bytes,
                declared.flags
            );
            ensure!(!arg.ptr.is_null() || arg.bytes == 0, "argument {index} is NULL");
            ensure!(
                arg.writes() || !self.is_written[index],
                "argument {index} is DIST_IN, but the graph writes it"
            );
            bindings.addresses.push(arg.ptr.addr());
        }
        for update in updates {
            bindings.patches.push(self.patch(update)?);
        }
        Ok(bindings)
    }

    fn patch(&self, &ParamUpdate { task, offset, data }: &ParamUpdate<'_>) -> Result<Patch> {
        let end = offset.saturating_add(data.len());
        match task {
            Some(TaskId(id)) => {
                let node = self.outline.node(TaskId(id)).ok_or_else(|| {
                    error!(InvalidArgument, "an update names task {id}, which is not in the graph")
                })?;
                let bytes = self.node(node).params.len();
                ensure!(
                    end <= bytes,
                    "an update reaches to byte {end}, but task {id} has {bytes} parameter bytes"
                );
            }
            None => ensure!(
                self.nodes().any(|(_, node)| end <= node.params.len()),
                "an update reaches to byte {end}, but no task has that many parameter bytes"
            ),
        }
        Ok(Patch { task, offset, data: data.into() })
    }

    /// The nodes that `patch` may apply to.
    pub(super) fn targets(&self, patch: &Patch) -> &[NodeRef] {
        let all = &self.outline.by_id[..];
        patch.task.map_or(all, |TaskId(id)| &all[id as usize - 1..id as usize])
    }

    /// What its nodes name: fixed bytes, and the placeholders of its arguments and temporaries.
    pub(crate) fn tiles(&self) -> impl Iterator<Item = Tile> {
        let nodes = self.outline.blocks.iter().flat_map(|block| &block.nodes);
        nodes.filter(|node| node.id != 0).flat_map(|node| node.args.iter()).filter_map(Tile::of)
    }

    /// The whole arguments of a launch, each written only if a task may write some of it.
    pub(crate) fn bound_arguments(&self, bindings: &Bindings) -> impl Iterator<Item = Arg> {
        let arguments = self.arguments().iter().zip(&self.is_written);
        arguments.zip(&bindings.addresses).map(|((declared, &is_written), &address)| {
            let access = if is_written { Access::InOut } else { Access::In };
            Arg { access: access as u32, ..declared.at(address) }
        })
    }

    /// The footprint of a launch: first that within its arguments, then the fixed part.
    pub(crate) fn footprint(
        &self,
        bindings: &Bindings,
    ) -> (impl ExactSizeIterator<Item = Arg>, &[Arg]) {
        let bind =
            |(arg, index): (&Arg, &usize)| arg.at(bindings.addresses[*index] + arg.ptr.addr());
        (self.bound_uses.iter().zip(&self.bound_to).map(bind), &self.fixed_uses)
    }

    /// Whether `arg` shares a byte with the fixed footprint, and one of the two writes it.
    pub(super) fn conflicts_with_fixed(&self, arg: &Arg) -> bool {
        Tile::of(arg).is_some_and(|tile| {
            self.fixed_writes.overlaps(&tile) || arg.writes() && self.fixed_reads.overlaps(&tile)
        })
    }

    /// The nodes that use an argument which lies outside shared memory, some more than once.
    fn users_of_foreign(&self, addresses: &[usize]) -> impl Iterator<Item = NodeRef> {
        let arguments = addresses.iter().zip(&self.relocations);
        let foreign = arguments.filter(|&(&address, _)| self.visibility().is_foreign(address));
        foreign.flat_map(|(_, uses)| uses.chunk_by(|a, b| a.node == b.node).map(|it| it[0].node))
    }

    /// Gives `check` the arguments of each task that has to be staged because of `bindings`.
    pub(crate) fn check_staging(
        &self,
        bindings: &Bindings,
        check: impl Fn(&[Arg]) -> Result<()>,
    ) -> Result<()> {
        self.users_of_foreign(&bindings.addresses).map(|at| self.node(at)).try_for_each(|node| {
            let args: SmallVec<[_; 8]> = self.relocated(&node.args, &bindings.addresses).collect();
            if self.visibility().needs_staging(node.spec.kind, &args) {
                check(&args)
            } else {
                Ok(())
            }
        })
    }
}
