//! Sets of bytes, for questions about all the arguments of a task or of a graph at once.

use smallvec::SmallVec;

use super::{Spans, Strided};
use crate::graph::tile::{Side, Tile};

/// Up to this many tiles are quicker to scan than to index.
const FEW: usize = 8;

/// Tiles that may overlap, searched by their bytes.
#[derive(Default)]
pub(crate) struct TileIndex {
    tiles: SmallVec<[Tile; FEW]>,
    /// Both are empty if the tiles are few.
    spans: Spans,
    strided: Strided,
}

impl TileIndex {
    pub fn new(tiles: impl Iterator<Item = Tile>) -> Self {
        let mut index = Self { tiles: tiles.collect(), ..Self::default() };
        if index.tiles.len() <= FEW {
            return index;
        }
        index.tiles.sort_unstable_by_key(|tile| tile.start);
        let mut end = 0;
        for (tile, id) in index.tiles.iter().zip(0..) {
            if !tile.is_contiguous() {
                index.strided.insert(tile, id);
            } else if tile.end() > end {
                // Spans must be disjoint, and an earlier one answers for the bytes that it shares.
                index.spans.insert(tile.start.max(end)..tile.end(), id);
                end = tile.end();
            }
        }
        index
    }

    /// Whether one of them shares a byte with `tile`.
    pub fn overlaps(&self, tile: &Tile) -> bool {
        if self.tiles.len() <= FEW {
            return self.tiles.iter().any(|it| it.overlaps(tile));
        }
        let mut overlaps = false;
        self.spans.overlapping(tile, &mut |_| overlaps = true);
        self.strided.near(tile, &mut |id| {
            overlaps = overlaps || self.tiles[id as usize].overlaps(tile);
        });
        overlaps
    }
}

/// The most parts into which a set cuts one of its tiles, if that goes row by row.
const MOST_PARTS: usize = 256;

/// A set of bytes, as tiles. They are disjoint, except where one of unrelated strides would have to be
/// cut into more than [`MOST_PARTS`]: that one stays whole, even if some of its bytes are removed.
#[derive(Default)]
pub(crate) struct TileSet {
    /// `None` at the indices in `free`.
    tiles: Vec<Option<Tile>>,
    free: Vec<u32>,
    spans: Spans,
    strided: Strided,
}

impl TileSet {
    pub fn insert(&mut self, tile: Tile) {
        let found = self.overlapping(&tile);
        let holds_it = |id| self.tile(id).contains(&tile);
        if !matches!(found[..], [only] if holds_it(only)) {
            self.cut_out(&tile, found);
            self.add(tile);
        }
    }

    pub fn remove(&mut self, tile: Tile) {
        self.cut_out(&tile, self.overlapping(&tile));
    }

    /// Its tiles, with ranges that touch joined.
    pub fn into_tiles(self) -> Vec<Tile> {
        let mut tiles: Vec<_> = self.tiles.into_iter().flatten().collect();
        tiles.sort_unstable_by_key(|tile| (!tile.is_contiguous(), tile.start));
        tiles.dedup_by(|next, last| {
            let touches = next.is_contiguous() && last.is_contiguous() && next.start == last.end();
            last.bytes += if touches { next.bytes } else { 0 };
            touches
        });
        tiles
    }

    fn tile(&self, id: u32) -> Tile {
        self.tiles[id as usize].expect("it is indexed")
    }

    fn overlapping(&self, tile: &Tile) -> Vec<u32> {
        let mut found = Vec::new();
        self.spans.overlapping(tile, &mut |id| found.push(id));
        self.strided.near(tile, &mut |id| found.extend(self.tile(id).overlaps(tile).then_some(id)));
        found
    }

    /// Takes `tile` out of the tiles that were `found` to overlap it.
    fn cut_out(&mut self, tile: &Tile, found: Vec<u32>) {
        for id in found {
            let old = self.tile(id);
            let mut parts = 0..MOST_PARTS;
            if !old.is_cut_cheaply_by(tile)
                && old.any_part(tile, &mut |_, _| parts.next().is_none())
            {
                continue;
            }
            match old.is_contiguous() {
                true => self.spans.remove(old.start),
                false => self.strided.remove(&old, id),
            }
            self.tiles[id as usize] = None;
            self.free.push(id);
            old.cut(tile, &mut |part, side| {
                if side == Side::Outside {
                    self.add(part);
                }
            });
        }
    }

    fn add(&mut self, tile: Tile) {
        let id = self.free.pop().unwrap_or_else(|| {
            self.tiles.push(None);
            self.tiles.len() as u32 - 1
        });
        self.tiles[id as usize] = Some(tile);
        match tile.is_contiguous() {
            true => self.spans.insert(tile.start..tile.end(), id),
            false => _ = self.strided.insert(&tile, id),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;
    use crate::graph::tile::tests::{random_strides, random_tile};

    /// A scan of all tiles for each question would take ten billion steps.
    #[test]
    fn many_tiles_are_searched_and_not_scanned() {
        const COUNT: usize = 100_000;
        let shapes: [fn(usize) -> Tile; 2] =
            [|at| Tile::span(8 * at, 8), |at| Tile::new(8 * at, 8, 100, 16 * COUNT)];
        for tile in shapes {
            let index = TileIndex::new((0..COUNT).map(|at| tile(2 * at)));
            assert!((0..2 * COUNT).all(|at| index.overlaps(&tile(at)) == (at % 2 == 0)));
        }
    }

    #[test]
    fn a_set_and_an_index_match_their_bytes() {
        for seed in 0..500 {
            let mut rng = Rng::with_seed(seed);
            let strides = random_strides(&mut rng, 3);
            let tiles: Vec<_> = (0..20).map(|_| random_tile(&mut rng, 7, 250, &strides)).collect();
            let (mut set, mut bytes) = (TileSet::default(), BTreeSet::new());
            for (at, tile) in tiles.iter().enumerate() {
                let index = TileIndex::new(tiles[..at].iter().copied());
                assert_eq!(index.overlaps(tile), tiles[..at].iter().any(|it| it.overlaps(tile)));
                if rng.bool() {
                    set.insert(*tile);
                    bytes.extend(tile.runs().flatten());
                } else {
                    set.remove(*tile);
                    tile.runs().flatten().for_each(|byte| _ = bytes.remove(&byte));
                }
            }
            let mut held: Vec<_> = set.into_tiles().iter().flat_map(Tile::runs).flatten().collect();
            held.sort_unstable();
            assert_eq!(held, Vec::from_iter(bytes), "{seed}");
        }
    }
}
