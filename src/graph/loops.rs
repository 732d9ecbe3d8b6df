//! Parallel loops: the index range, and the slice of each argument that a chunk is given.
//!
//! Both ride behind a task's own arguments, as arguments without bytes that have [`Arg::LOOP`], so
//! slots, captures, rings and links carry them unchanged. A loop has its range and its steps there,
//! three numbers in each. A chunk has one such argument, with its part of the range. Only the
//! task's [`Output`](crate::result_cell::Output) comes later.

use std::ops::Range;
use std::ptr;

use abi::DistShape;
use smallvec::SmallVec;

use super::tile::Tile;
use crate::Result;
use crate::call::{Access, Arg};
use crate::error::{ensure, error};
use crate::result_cell::Output;

/// The indices of a loop.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    pub(crate) begin: i64,
    pub(crate) count: u64,
    /// At least 1. The indices are handed out in *blocks* of this many.
    pub(crate) grain: u64,
}

impl Indices {
    pub(crate) fn new(Range { start, end }: Range<i64>, grain: u64) -> Result<Self> {
        ensure!(start <= end, "the loop's `end`, {end}, is before its `begin`, {start}");
        let count = end.checked_sub(start).ok_or_else(|| {
            error!(InvalidArgument, "the loop has too many indices; the limit is {}", i64::MAX)
        })?;
        Ok(Self { begin: start, count: count as u64, grain: grain.clamp(1, i64::MAX as u64) })
    }

    pub(crate) fn blocks(self) -> u64 {
        self.count.div_ceil(self.grain)
    }

    /// The arguments that stand for these indices and the `steps` of the task's own arguments.
    pub(crate) fn encode(self, steps: &[usize]) -> impl Iterator<Item = Arg> {
        let header = numbers([self.begin as usize, self.count as usize, self.grain as usize]);
        let three = |some: &[usize]| std::array::from_fn(|at| some.get(at).copied().unwrap_or(0));
        std::iter::once(header).chain(steps.chunks(3).map(three).map(numbers))
    }
}

fn numbers([first, rows, stride]: [usize; 3]) -> Arg {
    let arg = Arg::new(ptr::without_provenance_mut(first), 0, Access::In);
    Arg { flags: Arg::LOOP, rows, stride, ..arg }
}

/// The count of an argument that is smaller in a slice.
#[derive(Clone, Copy)]
enum Axis {
    Bytes,
    Rows,
    /// A dimension of a box.
    Dim(usize),
}

/// How one argument is sliced.
#[derive(Clone, Copy)]
struct Slicing {
    /// The argument's index.
    arg: usize,
    /// The bytes from one index to the next.
    step: usize,
    axis: Axis,
    /// How far that is along the axis.
    per_index: usize,
}

impl Slicing {
    /// Slices along the axis that has `count` steps. Only in an argument whose elements overlap can
    /// there be two, and the step does not say which is meant.
    fn find(index: usize, arg: &Arg, step: usize, count: u64) -> Result<Self> {
        // SAFETY: the argument has been checked, and its shape lives as long as it does.
        let dims = unsafe { arg.dims() }.enumerate();
        let axis_of = |dim| if arg.is_box() { Axis::Dim(dim) } else { Axis::Rows };
        let axes = (dims.map(|(dim, (extent, stride))| (axis_of(dim), extent, stride)))
            .chain((!arg.is_box()).then_some((Axis::Bytes, arg.bytes, 1)));
        let fits = |&(_, extent, stride): &(Axis, usize, usize)| {
            step.is_multiple_of(stride) && extent / (step / stride) >= count as usize
        };
        let mut fitting = axes.filter(fits);
        let (axis, _, stride) = fitting.next().ok_or_else(|| {
            error!(
                InvalidArgument,
                "argument {index} is too short for {count} steps of {step} bytes"
            )
        })?;
        ensure!(
            fitting.next().is_none(),
            "argument {index} overlaps itself, and two of its dimensions have {count} steps of {step} \
             bytes; slice the bytes behind it instead, with a halo"
        );
        Ok(Self { arg: index, step, axis, per_index: step / stride })
    }

    /// Makes `arg` the slice that begins at index `first`, counted from 0, and lacks `omitted`
    /// indices. A box gets its extents in `shape`.
    fn apply(self, arg: &mut Arg, first: u64, omitted: u64, shape: &mut DistShape) {
        arg.ptr = arg.ptr.wrapping_byte_add(first as usize * self.step);
        let less = omitted as usize * self.per_index;
        match self.axis {
            Axis::Bytes => arg.bytes -= less,
            Axis::Rows => arg.rows -= less,
            Axis::Dim(dim) => {
                // SAFETY: as in `find`.
                *shape = unsafe { *arg.shape };
                shape.extents[dim] -= less;
                arg.shape = shape;
            }
        }
    }
}

/// A loop, as its node's arguments describe it.
pub(crate) struct Loop<'a> {
    pub(crate) indices: Indices,
    own: &'a [Arg],
    steps: &'a [Arg],
    /// Where it leaves a result, if it has or takes any.
    pub(crate) output: Option<&'a Arg>,
}

impl<'a> Loop<'a> {
    pub(crate) fn of(args: &'a [Arg]) -> Self {
        let (args, output) = args.split_at(args.len() - usize::from(Output::is_among(args)));
        let encoded = args.iter().rev().take_while(|arg| arg.flags == Arg::LOOP).count();
        let (own, [header, steps @ ..]) = args.split_at(args.len() - encoded) else {
            unreachable!("a loop's node has its indices");
        };
        let (begin, count, grain) = (header.ptr.addr(), header.rows, header.stride);
        let indices = Indices { begin: begin as i64, count: count as u64, grain: grain as u64 };
        Self { indices, own, steps, output: output.first() }
    }

    /// The step of argument `index`; 0 if it is not sliced.
    fn step(&self, index: usize) -> usize {
        let step = |it: &Arg| [it.ptr.addr(), it.rows, it.stride][index % 3];
        // SAFETY: as in `Slicing::find`.
        let has_bytes = unsafe { self.own[index].span() } != Some(0);
        self.steps.get(index / 3).filter(|_| has_bytes).map_or(0, step)
    }

    /// Whether its chunks commute on an argument, or reduce into one.
    pub(crate) fn has_shared_updates(&self) -> bool {
        self.own.iter().enumerate().any(|(index, arg)| arg.is_update() && self.step(index) == 0)
    }

    /// The arguments that differ from chunk to chunk.
    fn slicings(&self) -> impl Iterator<Item = Result<Slicing>> {
        let count = self.indices.count;
        let sliced = (0..self.own.len()).map(|index| (index, self.step(index)));
        let sliced = sliced.filter(move |&(_, step)| step != 0 && count > 1);
        sliced.map(move |(at, step)| Slicing::find(at, &self.own[at], step, count))
    }

    /// Refuses a loop whose chunks would lack bytes, or would conflict. Each argument is valid.
    pub(crate) fn check(&self) -> Result<()> {
        let count = self.indices.count;
        for slicing in self.slicings() {
            let slicing = slicing?;
            let (index, whole) = (slicing.arg, &self.own[slicing.arg]);
            if whole.writes() {
                let (mut one, shape) = (*whole, &mut DistShape::default());
                slicing.apply(&mut one, 0, count - 1, shape);
                let area = |arg| Tile::of(arg).map_or(0, |tile| tile.area());
                ensure!(
                    area(&one).checked_mul(count as usize) == Some(area(whole)),
                    "argument {index} is written, so it must be exactly {count} slices that share no \
                     byte; its step is {}",
                    slicing.step
                );
            }
        }
        let is_written =
            |&(_, arg): &(usize, &Arg)| arg.is_data() && arg.writes() && Tile::of(arg).is_some();
        for (index, arg) in self.own.iter().enumerate().filter(is_written) {
            ensure!(
                self.step(index) != 0 || arg.is_update(),
                "every chunk would write all of argument {index}: give it a step, commuting or \
                 reducing access, or DIST_ARG_NO_COPY"
            );
            self.check_overlaps(index, arg)?;
        }
        Ok(())
    }

    /// Refuses another argument through which one chunk could see what another writes to `written`.
    fn check_overlaps(&self, index: usize, written: &Arg) -> Result<()> {
        let tile_of = |arg: &Arg| Tile::of(arg).filter(|_| arg.is_data() && !arg.ptr.is_null());
        let Some(tile) = tile_of(written) else { return Ok(()) };
        for (other, arg) in self.own.iter().enumerate().filter(|&(other, _)| other != index) {
            let is_safe = |its: Tile| match (self.step(index), self.step(other)) {
                (0, 0) if arg.is_update() => true,
                (step @ 1.., its_step) if step == its_step && its == tile => true,
                _ => !its.overlaps(&tile),
            };
            ensure!(
                tile_of(arg).is_none_or(is_safe),
                "argument {index} is written and overlaps argument {other}, so the chunks would race; \
                 the two must have the same bytes and the same step"
            );
        }
        Ok(())
    }
}

/// Makes the arguments of one chunk after another of a loop that has been checked.
pub(crate) struct Slicer<'a> {
    of: &'a Loop<'a>,
    slicings: SmallVec<[Slicing; 4]>,
    args: SmallVec<[Arg; 6]>,
    /// The shapes of the sliced boxes in `args`.
    shapes: Vec<DistShape>,
}

impl<'a> Slicer<'a> {
    pub(crate) fn new(of: &'a Loop<'a>) -> Self {
        let slicings: SmallVec<[_; 4]> = of.slicings().flatten().collect();
        let has_boxes = slicings.iter().any(|it| matches!(it.axis, Axis::Dim(_)));
        let shapes = vec![DistShape::default(); if has_boxes { slicings.len() } else { 0 }];
        Self { of, slicings, args: SmallVec::new(), shapes }
    }

    /// The arguments of the chunk that has these `blocks`, as far as the loop has them.
    pub(crate) fn chunk(&mut self, blocks: Range<u64>) -> &mut [Arg] {
        let Indices { begin, count, grain } = self.of.indices;
        let [first, end] = [blocks.start, blocks.end].map(|it| it.saturating_mul(grain).min(count));
        self.args.clear();
        self.args.extend_from_slice(self.of.own);
        for (index, arg) in self.args.iter_mut().enumerate() {
            // No other chunk has a byte of its slice.
            if arg.is_update() && self.of.step(index) != 0 {
                arg.access = Access::InOut as u32;
            }
        }
        let (unused, mut shapes) = (&mut DistShape::default(), self.shapes.iter_mut());
        for slicing in &self.slicings {
            let shape = shapes.next().unwrap_or(unused);
            slicing.apply(&mut self.args[slicing.arg], first, count - (end - first), shape);
        }
        let [first, end] = [first, end].map(|offset| (begin + offset as i64) as usize);
        self.args.push(numbers([0, first, end]));
        self.args.extend(self.of.output.copied());
        &mut self.args
    }
}
