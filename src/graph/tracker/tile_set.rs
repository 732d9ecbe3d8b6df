//! Sets of bytes, for questions about all the arguments of a task or of a graph at once.

use smallvec::SmallVec;

use super::{Spans, Strided};
use crate::graph::tile::Tile;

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

#[cfg(test)]
mod tests {
    use super::*;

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
}
