//! The pieces that have several rows, by where they lie in their matrix.
//!
//! The hulls of a matrix's column tiles all overlap, so address order cannot tell them apart.
//! Instead, pieces of one stride and about one size form a *class*, which sees memory as a matrix
//! of that stride and sorts its pieces by the band of rows and the column of their first byte. A
//! piece can then only overlap a tile if it starts at most one piece's size above or left of it.

use std::collections::BTreeSet;
use std::ops::Range;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::pieces::PieceId;
use crate::graph::tile::Tile;

/// Up to this many classes are quicker to scan than to search.
const FEW_CLASSES: usize = if cfg!(test) { 4 } else { 32 };

/// The memory of a class, in units of load.
const CLASS_LOAD: usize = 4;

/// The stride, and the logarithms of the rows and of the bytes in a row.
type ClassKey = (usize, u32, u32);

fn class_key(tile: &Tile) -> ClassKey {
    (tile.stride, tile.rows.ilog2(), tile.bytes.ilog2())
}

/// The bounds cover every piece that the class has ever had.
struct Class {
    stride: usize,
    /// The logarithm of the rows in a band.
    band_shift: u32,
    max_rows: usize,
    max_bytes: usize,
    hull: Range<usize>,
    /// Band, column and piece.
    pieces: BTreeSet<(usize, usize, PieceId)>,
}

impl Class {
    fn key(&self, tile: &Tile, piece: PieceId) -> (usize, usize, PieceId) {
        ((tile.start / self.stride) >> self.band_shift, tile.start % self.stride, piece)
    }

    /// The logarithm of a cell size that is at least the hull's, and the cell where the hull starts.
    fn cell(&self) -> (u32, usize) {
        let level = (self.hull.len().ilog2() + 1).min(usize::BITS - 1);
        (level, self.hull.start >> level)
    }

    #[inline]
    fn near(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        if self.hull.start < tile.end() && tile.start < self.hull.end && !self.pieces.is_empty() {
            self.search(tile, each);
        }
    }

    fn search(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        let stride = self.stride;
        let reach = (self.max_rows - 1) * stride + self.max_bytes - 1;
        let band = |address: usize| (address / stride) >> self.band_shift;
        let bands = band(tile.start.saturating_sub(reach))..band(tile.end() - 1) + 1;
        let width = tile.bytes + self.max_bytes - 1;
        if width >= stride || !tile.stride.is_multiple_of(stride) {
            return self.scan(bands, 0..stride, each);
        }
        let left = (tile.start % stride + stride - (self.max_bytes - 1)) % stride;
        self.scan(bands.clone(), left..stride.min(left + width), each);
        if left + width > stride {
            self.scan(bands, 0..left + width - stride, each);
        }
    }

    /// Gives the pieces that start in a rectangle. Empty bands cost nothing.
    fn scan(&self, bands: Range<usize>, columns: Range<usize>, each: &mut impl FnMut(PieceId)) {
        let mut next = bands.start;
        'seek: while next < bands.end {
            for &(band, column, piece) in self.pieces.range((next, columns.start, 0)..) {
                if band >= bands.end {
                    return;
                }
                if !columns.contains(&column) {
                    next = if column < columns.start { band } else { band + 1 };
                    continue 'seek;
                }
                each(piece);
            }
            return;
        }
    }
}

#[derive(Default)]
pub(crate) struct Strided {
    classes: Vec<Class>,
    by_key: HashMap<ClassKey, usize, FxBuildHasher>,
    /// [`Class::cell`] and the class, so that many matrices of different widths stay cheap.
    by_cell: BTreeSet<((u32, usize), usize)>,
}

impl Strided {
    /// Gives each piece that overlaps `tile` once, and some of their neighbours.
    #[inline]
    pub fn near(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        if self.classes.len() <= FEW_CLASSES {
            self.classes.iter().for_each(|class| class.near(tile, each));
        } else {
            self.near_by_cell(tile, each);
        }
    }

    fn near_by_cell(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        let mut next = 0;
        while let Some(&((level, _), _)) = self.by_cell.range(((next, 0), 0)..).next() {
            let first = (level, (tile.start >> level).saturating_sub(1));
            let last = (level, tile.end() >> level);
            for &(_, class) in self.by_cell.range((first, 0)..=(last, usize::MAX)) {
                self.classes[class].near(tile, each);
            }
            next = level + 1;
        }
    }

    /// Adds a piece, and returns the load of the class if it is new.
    pub fn insert(&mut self, tile: &Tile, piece: PieceId) -> usize {
        let count = self.classes.len();
        let id = *self.by_key.entry(class_key(tile)).or_insert(count);
        if id == count {
            let class = Class {
                stride: tile.stride,
                band_shift: tile.rows.ilog2(),
                max_rows: tile.rows,
                max_bytes: tile.bytes,
                hull: tile.start..tile.end(),
                pieces: BTreeSet::new(),
            };
            self.by_cell.insert((class.cell(), id));
            self.classes.push(class);
        }
        let class = &mut self.classes[id];
        let cell = class.cell();
        class.max_rows = class.max_rows.max(tile.rows);
        class.max_bytes = class.max_bytes.max(tile.bytes);
        class.hull = class.hull.start.min(tile.start)..class.hull.end.max(tile.end());
        class.pieces.insert(class.key(tile, piece));
        if class.cell() != cell {
            self.by_cell.remove(&(cell, id));
            self.by_cell.insert((class.cell(), id));
        }
        if id == count { CLASS_LOAD } else { 0 }
    }

    pub fn remove(&mut self, tile: &Tile, piece: PieceId) {
        let class = &mut self.classes[self.by_key[&class_key(tile)]];
        let removed = class.pieces.remove(&class.key(tile, piece));
        debug_assert!(removed);
    }

    pub fn clear(&mut self) {
        if !self.classes.is_empty() {
            *self = Self::default();
        }
    }
}
