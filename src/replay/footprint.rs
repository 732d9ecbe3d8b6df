//! The bytes that a block or a subgraph uses as a whole, by which it is ordered as one node.

use rustc_hash::FxHashSet;

use super::block::Block;
use crate::call::Arg;
use crate::graph::tile::Tile;
use crate::graph::tracker::TileSet;
use crate::graph::{ArgList, Kind};

#[derive(Default)]
pub(super) struct Footprint {
    /// Those that it may read before it has written them.
    pub(super) reads: Vec<Tile>,
    /// Those that it always writes.
    writes: Vec<Tile>,
    /// The others that it writes, if a condition says so.
    may_write: Vec<Tile>,
}

fn union(tiles: impl IntoIterator<Item = Tile>) -> TileSet {
    let mut set = TileSet::default();
    tiles.into_iter().for_each(|tile| set.insert(tile));
    set
}

fn difference(tiles: impl IntoIterator<Item = Tile>, others: &[Tile]) -> Vec<Tile> {
    let mut set = union(tiles);
    others.iter().for_each(|&tile| set.remove(tile));
    set.into_tiles()
}

fn tiles(args: &[Arg], wanted: fn(&Arg) -> bool) -> impl Iterator<Item = Tile> {
    args.iter().filter(move |arg| wanted(arg)).filter_map(Tile::of)
}

impl Footprint {
    /// `subgraphs` has the footprints of the plan's subgraphs, by index.
    pub(super) fn of_block(block: &Block, subgraphs: &[Self]) -> Self {
        let (mut reads, mut writes, mut may_write) =
            (TileSet::default(), TileSet::default(), Vec::new());
        let none = Self::default();
        for node in block.nodes.iter().rev() {
            let is_subgraph = node.spec.kind == Kind::Launch;
            let inner = if is_subgraph { &subgraphs[node.spec.callable as usize] } else { &none };
            for tile in tiles(&node.args, Arg::writes).chain(inner.writes.iter().copied()) {
                reads.remove(tile);
                writes.insert(tile);
            }
            let read = tiles(&node.args, Arg::reads).chain(inner.reads.iter().copied());
            read.for_each(|tile| reads.insert(tile));
            may_write.extend_from_slice(&inner.may_write);
        }
        let writes = writes.into_tiles();
        Self { reads: reads.into_tiles(), may_write: difference(may_write, &writes), writes }
    }

    /// That of a choice among `bodies`. Unless one of them `always_runs`, none may be chosen.
    pub(super) fn of_choice(bodies: &[Self], always_runs: bool) -> Self {
        let common = |ours: Vec<Tile>, theirs: Vec<Tile>| {
            difference(ours.iter().copied(), &difference(ours.iter().copied(), &theirs))
        };
        let writes = bodies.iter().filter(|_| always_runs).map(|body| body.writes.clone());
        let writes = writes.reduce(common).unwrap_or_default();
        let reads = union(bodies.iter().flat_map(|body| body.reads.iter().copied())).into_tiles();
        Self {
            reads,
            may_write: difference(bodies.iter().flat_map(Self::written), &writes),
            writes,
        }
    }

    /// All that it may write.
    pub(super) fn written(&self) -> impl Iterator<Item = Tile> {
        self.writes.iter().chain(&self.may_write).copied()
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Tile) -> bool) {
        for tiles in [&mut self.reads, &mut self.writes, &mut self.may_write] {
            tiles.retain(&keep);
        }
    }

    /// Arguments that order a node as it needs. Bytes that it may leave as they were count as read,
    /// so that their poison is passed on.
    pub(super) fn as_args(&self) -> ArgList {
        let (mut args, mut only_read) = (ArgList::default(), FxHashSet::from_iter(&self.reads));
        self.writes.iter().for_each(|tile| args.push_tile(tile, only_read.remove(tile), true));
        for tile in &self.may_write {
            only_read.remove(tile);
            args.push_tile(tile, true, true);
        }
        let only_read = self.reads.iter().filter(|tile| only_read.contains(tile));
        only_read.for_each(|tile| args.push_tile(tile, true, false));
        args
    }
}
