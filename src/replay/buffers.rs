//! The arguments and temporaries of a capture, and the placeholders that stand for them.

use std::collections::BTreeMap;

use crate::Result;
use crate::call::Arg;
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::memory::{Placeholders, is_placeholder};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The graph's argument with this index.
    Argument { index: usize, is_writable: bool },
    /// The temporary with this index among those of this block.
    Temporary { block: usize, index: usize },
}

#[derive(Clone, Copy)]
pub(super) struct Declared {
    /// Its first placeholder.
    pub(super) start: usize,
    pub(super) bytes: usize,
    pub(super) role: Role,
}

pub(super) struct Buffers {
    placeholders: Placeholders,
    /// By rising `start`.
    declared: Vec<Declared>,
    /// The real memory that stands for some of them: its start, and the index in `declared`.
    stand_ins: BTreeMap<usize, usize>,
}

impl Buffers {
    pub(super) fn new() -> Self {
        Self { placeholders: Placeholders::new(), declared: Vec::new(), stand_ins: BTreeMap::new() }
    }

    /// Gives the placeholder of a new buffer. Tasks may also name it by `stand_in`, unless that is 0.
    pub(super) fn declare(&mut self, stand_in: usize, bytes: usize, role: Role) -> Result<usize> {
        let real = (stand_in != 0 && bytes != 0).then(|| Tile::span(stand_in, bytes));
        ensure!(
            real.is_none_or(|tile| !is_placeholder(stand_in) && self.stand_in_for(&tile).is_none()),
            "the buffer at {stand_in:#x} overlaps another argument or temporary of the graph"
        );
        let start = self.placeholders.take(bytes)?;
        self.stand_ins.extend(real.map(|_| (stand_in, self.declared.len())));
        self.declared.push(Declared { start, bytes, role });
        Ok(start)
    }

    /// Placeholders that belong to no buffer.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<usize> {
        self.placeholders.take(bytes)
    }

    /// The buffer that has the placeholder `address`.
    pub(super) fn at(&self, address: usize) -> Option<Declared> {
        let after = self.declared.partition_point(|buffer| buffer.start <= address);
        let buffer = self.declared[after.checked_sub(1)?];
        (address - buffer.start < buffer.bytes).then_some(buffer)
    }

    /// A buffer whose stand-in shares a byte with `tile`, and the start of that stand-in.
    fn stand_in_for(&self, tile: &Tile) -> Option<(usize, Declared)> {
        let before = self.stand_ins.range(..tile.end()).rev();
        before
            .map(|(&start, &index)| (start, self.declared[index]))
            .take_while(|(start, buffer)| start + buffer.bytes > tile.start)
            .find(|&(start, buffer)| Tile::span(start, buffer.bytes).overlaps(tile))
    }

    /// Whether `tile` names an argument or a temporary, and so no memory that a launch will use.
    pub(super) fn is_declared(&self, tile: &Tile) -> bool {
        is_placeholder(tile.start) || self.stand_in_for(tile).is_some()
    }

    /// If `arg` is part of a declared buffer, this points it at its placeholder and gives the role.
    pub(super) fn translate(&self, arg: &mut Arg) -> Result<Option<Role>> {
        let Some(tile) = Tile::of(arg) else { return Ok(None) };
        let (start, buffer) = if is_placeholder(tile.start) {
            self.at(tile.start).map(|buffer| (buffer.start, buffer)).ok_or_else(|| {
                error!(InvalidArgument, "it is a temporary of another capture, or lies beyond one")
            })?
        } else {
            let Some(found) = self.stand_in_for(&tile) else { return Ok(None) };
            found
        };
        ensure!(
            start <= tile.start && tile.end() <= start + buffer.bytes,
            "it lies only in part within an argument or temporary of the graph, of {} bytes",
            buffer.bytes
        );
        if let Role::Argument { index, is_writable: false } = buffer.role {
            ensure!(!arg.writes(), "it writes the graph's argument {index}, which is DIST_IN");
        }
        *arg = arg.at(buffer.start + (tile.start - start));
        Ok(Some(buffer.role))
    }
}
