//! A capture in progress.

use super::block::{Block, Conditional, EdgeFinder, Recorded, Subgraph, Visibility};
use super::buffers::{Buffers, Declared, Role};
use super::footprint::Footprint;
use super::liveness::{self, Lifetime};
use super::plan::{NodeRef, Outline, Plan};
use crate::call::Arg;
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::graph::{Kind, Options, Spec, TaskId};
use crate::limits::{MAX_CAPTURED_TASKS, MAX_SUBGRAPH_DEPTH};
use crate::result_cell::Output;
use crate::{Error, Result};

/// The block that nodes are added to, or one around it.
#[derive(Default)]
struct OpenBlock {
    index: usize,
    edges: EdgeFinder,
    temporaries: Vec<Lifetime>,
}

/// The subgraph of each open block but the first.
struct OpenSubgraph {
    node: Recorded,
    subgraph: Subgraph,
    /// Of its bodies that have ended.
    footprints: Vec<Footprint>,
    /// The most that the temporaries of one of those take.
    scratch_bytes: usize,
}

/// Where the temporaries of a block lie.
#[derive(Default)]
struct Layout {
    offsets: Vec<usize>,
    /// In a body, they all count as one temporary of the block around it: that block, and the index.
    within: Option<(usize, usize)>,
}

pub(crate) struct Recording {
    /// What the plan will have. A block comes after the one around it.
    outline: Outline,
    buffers: Buffers,
    open: Vec<OpenBlock>,
    open_subgraphs: Vec<OpenSubgraph>,
    /// By the index of the block, and of the subgraph.
    layouts: Vec<Layout>,
    footprints: Vec<Footprint>,
    /// Why it can never become a plan: a subgraph is faulty or has been recorded only in part.
    pub(super) fault: Option<Error>,
}

/// The number of a subgraph that has yet to end.
const UNPLACED: u32 = u32::MAX;

impl Recording {
    /// Begins a graph with these contiguous arguments. One that is NULL has only a placeholder.
    pub(crate) fn new(args: &[Arg], visibility: Visibility) -> Result<Self> {
        let (mut buffers, mut starts) = (Buffers::new(), Vec::new());
        for (index, &declared) in args.iter().enumerate() {
            let role = Role::Argument { index, is_writable: declared.writes() };
            starts.push(buffers.declare(declared.ptr.addr(), declared.bytes, role)?);
        }
        let (blocks, subgraphs, by_id, open, open_subgraphs, layouts, footprints) =
            Default::default();
        let outline =
            Outline { blocks, subgraphs, by_id, arguments: args.to_vec(), starts, visibility };
        let mut new =
            Self { outline, buffers, open, open_subgraphs, layouts, footprints, fault: None };
        new.open_block();
        Ok(new)
    }

    /// The placeholder of the graph's argument `index`.
    pub(super) fn argument(&self, index: usize) -> usize {
        self.outline.starts[index]
    }

    /// How many ids it has given out.
    pub(super) fn id_count(&self) -> u32 {
        self.outline.by_id.len() as u32
    }

    /// Whether `tile` names an argument or a temporary, and so no memory that a launch will use.
    pub(crate) fn is_declared(&self, tile: &Tile) -> bool {
        self.buffers.is_declared(tile)
    }

    /// Gives the placeholder of a new temporary, which lasts to the end of the current block. Tasks
    /// may also name it by `stand_in`, unless that is 0.
    pub(crate) fn add_temporary(&mut self, stand_in: usize, bytes: usize) -> Result<usize> {
        let open = self.open.last_mut().expect("the graph's own block is open");
        let role = Role::Temporary { block: open.index, index: open.temporaries.len() };
        let start = self.buffers.declare(stand_in, bytes, role)?;
        open.temporaries.push(Lifetime { bytes, users: Vec::new() });
        Ok(start)
    }

    /// Adds a task that has passed the checks of a submit. An error changes nothing.
    pub(crate) fn add_task(
        &mut self,
        (spec, options): (Spec, Options),
        args: &[Arg],
        params: &[u8],
        after: &[TaskId],
    ) -> Result<TaskId> {
        let mut node = self.new_node(spec, options, args, after)?;
        node.params = params.to_vec();
        node.spec.set(Spec::STAGED, self.outline.visibility.needs_staging(spec.kind, &node.args));
        for arg in node.args.iter_mut().filter(|arg| Output::is_of_launch(arg)) {
            *arg = Output::of_launch(node.id);
        }
        let (id, uses) = (node.id, node.args.clone());
        self.place(node, &uses);
        Ok(TaskId(id.into()))
    }

    /// Begins a branch or a loop, and its first body. `condition` reads its integer.
    pub(crate) fn begin_conditional(&mut self, kind: Conditional, condition: Arg) -> Result<()> {
        self.begin_subgraph(Some(kind), Options::NONE, &[condition], &[])
    }

    pub(super) fn begin_subgraph(
        &mut self,
        conditional: Option<Conditional>,
        options: Options,
        args: &[Arg],
        after: &[TaskId],
    ) -> Result<()> {
        ensure!(
            self.open_subgraphs.len() < MAX_SUBGRAPH_DEPTH,
            "branches, loops and captured launches are nested too deep; the limit is \
             {MAX_SUBGRAPH_DEPTH}"
        );
        let mut spec = Spec { callable: 0, kind: Kind::Launch, traits: 0 };
        spec.set(Spec::OPTIONS, options != Options::NONE);
        let node = self.new_node(spec, options, args, after)?;
        let subgraph = Subgraph { conditional, bodies: vec![self.open_block()] };
        let open = OpenSubgraph { node, subgraph, footprints: Vec::new(), scratch_bytes: 0 };
        self.open_subgraphs.push(open);
        Ok(())
    }

    /// Ends a body of the innermost conditional, and begins its next.
    pub(crate) fn next_body(&mut self) -> Result<()> {
        let Subgraph { conditional, bodies } = &self.innermost()?.subgraph;
        match conditional {
            Some(Conditional::Switch) => ensure!(
                self.outline.blocks.len() < MAX_CAPTURED_TASKS,
                "the capture has too many bodies; the limit is {MAX_CAPTURED_TASKS}"
            ),
            Some(Conditional::If) => ensure!(bodies.len() < 2, "an `if` has at most two bodies"),
            Some(Conditional::While) | None => ensure!(false, "a loop has only one body"),
        }
        self.end_body();
        let body = self.open_block();
        self.innermost()?.subgraph.bodies.push(body);
        Ok(())
    }

    /// Ends the innermost subgraph, and gives its id.
    pub(crate) fn end_subgraph(&mut self) -> Result<TaskId> {
        let OpenSubgraph { node, subgraph, .. } = self.innermost()?;
        let (condition, is_loop) =
            (node.args.first().copied(), subgraph.conditional == Some(Conditional::While));
        if is_loop {
            self.fetch(condition);
        }
        self.end_body();
        let OpenSubgraph { mut node, subgraph, footprints, scratch_bytes } =
            self.open_subgraphs.pop().expect("it was found");
        let footprint = Footprint::of_choice(&footprints, subgraph.always_runs());
        if let Some(condition) = condition.as_ref().and_then(Tile::of).filter(|_| is_loop)
            && !footprint.written().any(|tile| tile.overlaps(&condition))
        {
            let endless = error!(InvalidArgument, "no task of a loop's body writes its condition");
            self.fault.get_or_insert(endless);
        }

        let fetch = self.fetch(condition);
        node.before.extend(fetch.map(|number| (number, true)));
        node.spec.callable = self.outline.subgraphs.len() as u32;
        let (id, mut uses) = (node.id, footprint.as_args());
        uses.extend(condition);
        let number = self.place(node, &uses);
        let open = self.open.last_mut().expect("the graph's own block is open");
        for &body in &subgraph.bodies {
            self.layouts[body].within = Some((open.index, open.temporaries.len()));
        }
        let users = Vec::from_iter((scratch_bytes != 0).then_some(number));
        open.temporaries.push(Lifetime { bytes: scratch_bytes, users });
        self.outline.subgraphs.push(subgraph);
        self.footprints.push(footprint);
        self.fault.clone().map_or(Ok(TaskId(id.into())), Err)
    }

    /// Ends the capture.
    pub(crate) fn finish(mut self) -> Result<Plan> {
        self.fault.take().map_or(Ok(()), Err)?;
        ensure!(self.open_subgraphs.is_empty(), "a branch or a loop of the capture has not ended");
        let (footprint, scratch_bytes) = self.close_block();
        self.fault.take().map_or(Ok(()), Err)?;

        // From here on all temporaries are parts of one buffer, the scratch.
        let scratch = self.buffers.reserve(scratch_bytes)?;
        let mut starts: Vec<usize> = Vec::new();
        for Layout { within, .. } in &self.layouts {
            let start_in = |(block, index): (usize, usize)| -> usize {
                starts[block] + self.layouts[block].offsets[index]
            };
            starts.push(within.map_or(scratch, start_in));
        }
        let nodes = self.outline.blocks.iter_mut().flat_map(|block| &mut block.nodes);
        for arg in nodes.flat_map(|node| node.args.iter_mut()).filter(|arg| Tile::of(arg).is_some())
        {
            if let Some(Declared { start, role: Role::Temporary { block, index }, .. }) =
                self.buffers.at(arg.ptr.addr())
            {
                let offset = self.layouts[block].offsets[index] + (arg.ptr.addr() - start);
                *arg = arg.at(starts[block] + offset);
            }
        }
        Ok(Plan::new(self.outline, scratch..scratch + scratch_bytes, &footprint))
    }

    fn innermost(&mut self) -> Result<&mut OpenSubgraph> {
        let open = self.open_subgraphs.last_mut();
        open.ok_or_else(|| error!(InvalidArgument, "the capture is in no branch or loop"))
    }

    /// How many open blocks lie around `block`, if it is open itself.
    fn depth_of(&self, block: usize) -> Option<usize> {
        self.open.iter().rposition(|open| open.index == block)
    }

    /// Checks a node of the current block, and gives it its id. An error changes nothing.
    fn new_node(
        &mut self,
        spec: Spec,
        options: Options,
        args: &[Arg],
        after: &[TaskId],
    ) -> Result<Recorded> {
        ensure!(
            self.outline.by_id.len() < MAX_CAPTURED_TASKS,
            "the capture has too many tasks; the limit is {MAX_CAPTURED_TASKS}"
        );
        let mut node = Recorded::new(spec, options, args);
        for (index, arg) in node.args.iter_mut().enumerate() {
            self.translate(arg).map_err(|why| why.within(format_args!("argument {index}")))?;
        }
        let mut followed = Vec::new();
        for &TaskId(id) in after {
            let earlier = self.outline.node(TaskId(id)).filter(|it| it.number != UNPLACED);
            let Some((earlier, depth)) =
                earlier.and_then(|it| Some((it, self.depth_of(it.block as usize)?)))
            else {
                return Err(error!(
                    InvalidArgument,
                    "`after` names task {id}, which is not in this capture, or is in a body that \
                     has ended"
                ));
            };
            followed.push((id as u32, earlier.number, depth));
        }
        for (id, number, depth) in followed {
            // A node follows one of an outer block through the subgraph that it is in.
            let follower = self.open_subgraphs.get_mut(depth).map_or(&mut node, |it| &mut it.node);
            follower.after.push(id);
            follower.before.push((number, true));
        }
        let block = self.open.last().expect("the graph's own block is open").index as u32;
        self.outline.by_id.push(NodeRef { block, number: UNPLACED });
        node.id = self.id_count();
        Ok(node)
    }

    /// Points `arg` at its placeholder, if it has one.
    pub(super) fn translate(&self, arg: &mut Arg) -> Result<()> {
        if let Some(Role::Temporary { block, .. }) = self.buffers.translate(arg)? {
            ensure!(self.depth_of(block).is_some(), "it is a temporary of a body that has ended");
        }
        Ok(())
    }

    /// Adds `node` to the current block, ordered by `uses`. Gives its number.
    fn place(&mut self, node: Recorded, uses: &[Arg]) -> u32 {
        let (open, id) = (self.open.last_mut().expect("the graph's own block is open"), node.id);
        let number = open.edges.add(&mut self.outline.blocks[open.index], node, uses);
        if let Some(index) = id.checked_sub(1) {
            self.outline.by_id[index as usize].number = number;
        }
        for buffer in uses.iter().filter_map(|arg| self.buffers.at(Tile::of(arg)?.start)) {
            if let Role::Temporary { block, index } = buffer.role
                && block == open.index
                && open.temporaries[index].users.last() != Some(&number)
            {
                open.temporaries[index].users.push(number);
            }
        }
        number
    }

    /// Adds an event that reads `condition`, which brings its latest value into this process.
    fn fetch(&mut self, condition: Option<Arg>) -> Option<u32> {
        let spec = Spec { kind: Kind::Event, ..Spec::JOIN };
        condition.map(|arg| self.place(Recorded::new(spec, Options::NONE, &[arg]), &[arg]))
    }

    fn open_block(&mut self) -> usize {
        let index = self.outline.blocks.len();
        self.outline.blocks.push(Block::default());
        self.layouts.push(Layout::default());
        self.open.push(OpenBlock { index, ..OpenBlock::default() });
        index
    }

    fn end_body(&mut self) {
        let (footprint, scratch_bytes) = self.close_block();
        let open = self.open_subgraphs.last_mut().expect("a body has a subgraph");
        open.footprints.push(footprint);
        open.scratch_bytes = open.scratch_bytes.max(scratch_bytes);
    }

    /// Gives the footprint of the current block without its own temporaries, and the size of those.
    fn close_block(&mut self) -> (Footprint, usize) {
        let open = self.open.pop().expect("a block is open");
        let block = &self.outline.blocks[open.index];
        let own = |tile: &Tile| {
            let is_own =
                |role| matches!(role, Role::Temporary { block, .. } if block == open.index);
            self.buffers.at(tile.start).filter(|buffer| is_own(buffer.role))
        };
        let mut footprint = Footprint::of_block(block, &self.footprints);
        // It would see what another launch or another temporary has left there.
        if let Some((tile, buffer)) = footprint.reads.iter().find_map(|it| Some((it, own(it)?))) {
            self.fault.get_or_insert(error!(
                InvalidArgument,
                "the graph may read byte {} of a temporary of {} bytes before a task has written it",
                tile.start - buffer.start,
                buffer.bytes
            ));
        }
        footprint.retain(|tile| own(tile).is_none());
        let (offsets, bytes) = liveness::lay_out(block, &open.temporaries);
        self.layouts[open.index].offsets = offsets;
        (footprint, bytes)
    }
}
