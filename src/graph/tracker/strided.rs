//! Tiles that may overlap or interleave, by where they lie in their tensor.
//!
//! The hulls of a matrix's column tiles all overlap, so address order cannot tell them apart.
//! Instead, tiles of the same strides and about one size form a *class*, which sees memory as a tensor
//! of those strides and sorts its tiles by three coordinates of their first byte: the band of rows along
//! the outermost stride, the place within such a row, and the column within the innermost stride. A
//! tile can then only overlap another if it starts at most its own size before it in each of them.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::pieces::PieceId;
use super::sorted_keys::SortedKeys;
use crate::graph::tile::{Dim, Hull, Tile};

/// Up to this many classes are quicker to scan than to search.
const FEW_CLASSES: usize = if cfg!(test) { 4 } else { 32 };

/// The memory of a class, in units of load.
const CLASS_LOAD: usize = 4;

/// What the tiles of a class have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Grid {
    /// The outermost and the innermost stride. Contiguous bytes count as rows of one byte.
    strides: [usize; 2],
    /// The logarithms of the rows, of the bytes that a row spans, and of those in a run.
    sizes: [u8; 3],
}

impl Hash for Grid {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let [rows, row, run] = self.sizes;
        (self.strides[0], self.strides[1], u32::from_le_bytes([rows, row, run, 0])).hash(state);
    }
}

impl Grid {
    #[inline]
    fn of(tile: &Tile) -> Self {
        if let [Dim { count, stride }] = *tile.dims {
            let [rows, run] = [count, tile.bytes].map(|size| size.ilog2() as u8);
            return Self { strides: [stride; 2], sizes: [rows, run, run] };
        }
        let Some((&outer, inner)) = tile.dims.last().zip(tile.dims.first()) else {
            return Self { strides: [1; 2], sizes: [tile.bytes.ilog2() as u8, 0, 0] };
        };
        let row = tile.hull().len() - (outer.count - 1) * outer.stride;
        let sizes = [outer.count, row, tile.bytes].map(|size| size.ilog2() as u8);
        Self { strides: [outer.stride, inner.stride], sizes }
    }

    fn band(&self, address: usize) -> usize {
        (address / self.strides[0]) >> self.sizes[0]
    }

    /// Whether the column says all that the place within a row would.
    fn is_flat(&self) -> bool {
        self.strides[0] == self.strides[1]
    }

    /// The bits of a column, and those of a place and a column together.
    fn bits(&self) -> [u32; 2] {
        [self.strides[1].ilog2() + 1, self.strides[0].ilog2() + 3]
    }

    /// The least key at these coordinates. A band and what follows it take at most 67 bits, and the
    /// piece takes the lowest.
    #[inline]
    fn first_key(&self, band: usize, place: usize, column: usize) -> u128 {
        let [column_bits, row_bits] = self.bits();
        ((band as u128) << row_bits | (place << column_bits | column) as u128) << PieceId::BITS
    }

    #[inline]
    fn coordinates(&self, key: u128) -> [usize; 3] {
        let ([column_bits, row_bits], key) = (self.bits(), key >> PieceId::BITS);
        let low = |bits: u32| key as usize & ((1 << bits) - 1);
        [(key >> row_bits) as usize, low(row_bits) >> column_bits, low(column_bits)]
    }

    #[inline]
    fn key(&self, address: usize, piece: PieceId) -> u128 {
        let place = if self.is_flat() { 0 } else { (address % self.strides[0]) >> self.sizes[1] };
        self.first_key(self.band(address), place, address % self.strides[1]) | u128::from(piece)
    }
}

/// How many remainders of `modulus`, from that of its first byte on, the bytes of `tile` span.
#[inline]
fn width(tile: &Tile, modulus: usize) -> usize {
    let is_whole = |dim: &Dim| dim.stride == modulus || dim.stride.is_multiple_of(modulus);
    let reach = |dim: &Dim| if is_whole(dim) { 0 } else { (dim.count - 1) * dim.stride };
    match &*tile.dims {
        [dim] => tile.bytes + reach(dim),
        dims => tile.bytes + dims.iter().map(reach).sum::<usize>(),
    }
}

/// The bounds cover every tile that the class has ever had.
struct Class {
    grid: Grid,
    longest: usize,
    /// The greatest [`width`] for each stride of the grid.
    widest: [usize; 2],
    hull: Range<usize>,
    /// By [`Grid::key`].
    pieces: SortedKeys,
}

impl Class {
    /// The logarithm of a cell size that is at least the hull's, and the cell where the hull starts.
    fn cell(&self) -> (u32, usize) {
        let level = (self.hull.len().ilog2() + 1).min(usize::BITS - 1);
        (level, self.hull.start >> level)
    }

    #[inline]
    fn near(&self, tile: &Tile, hull: &Range<usize>, each: &mut impl FnMut(PieceId)) {
        if self.hull.start < hull.end && hull.start < self.hull.end && !self.pieces.is_empty() {
            self.search(tile, hull, each);
        }
    }

    fn search(&self, tile: &Tile, hull: &Range<usize>, each: &mut impl FnMut(PieceId)) {
        let grid = &self.grid;
        let first = grid.band(hull.start.saturating_sub(self.longest - 1));
        let bands = first..grid.band(hull.end - 1) + 1;
        let [columns, wrapped_columns] = &self.window(tile, 1, 0);
        let mut scan = |places| {
            self.scan([&bands, places, columns], each);
            if !wrapped_columns.is_empty() {
                self.scan([&bands, places, wrapped_columns], each);
            }
        };
        if grid.is_flat() {
            return scan(&(0..1));
        }
        self.window(tile, 0, grid.sizes[1]).iter().filter(|it| !it.is_empty()).for_each(scan);
    }

    /// The remainders of one of the strides, less their lowest `shift` bits, at which a piece that
    /// overlaps `tile` can start. They may wrap around.
    #[inline]
    fn window(&self, tile: &Tile, which: usize, shift: u8) -> [Range<usize>; 2] {
        let (stride, before) = (self.grid.strides[which], self.widest[which] - 1);
        let cells = |bytes: usize| bytes.div_ceil(1 << shift);
        let width = width(tile, stride).saturating_add(before);
        if width >= stride {
            return [0..cells(stride), 0..0];
        }
        let left = (tile.start % stride + stride - before) % stride;
        let (first, wrapped) = (left >> shift, (left + width).saturating_sub(stride));
        [first..cells(stride.min(left + width)), 0..cells(wrapped).min(first)]
    }

    /// Gives the pieces that start in these bands, places and columns. Empty bands cost nothing.
    fn scan(&self, [bands, places, columns]: [&Range<usize>; 3], each: &mut impl FnMut(PieceId)) {
        let grid = &self.grid;
        let mut next = grid.first_key(bands.start, places.start, columns.start);
        let end = grid.first_key(bands.end, 0, 0);
        let mut keys = self.pieces.next_from(next);
        while let Some(&key) = keys.first().filter(|&&key| key < end) {
            let [mut band, mut place, column] = grid.coordinates(key);
            if places.contains(&place) && columns.contains(&column) {
                let until = grid.first_key(band, place, columns.end);
                while let [key, rest @ ..] = keys
                    && *key < until
                {
                    each(*key as PieceId);
                    (next, keys) = (key + 1, rest);
                }
            } else {
                place = places.start.max(place + usize::from(column >= columns.end));
                if place >= places.end {
                    (band, place) = (band + 1, places.start);
                }
                next = grid.first_key(band, place, columns.start);
                if next >= end {
                    return;
                }
                keys = &keys[keys.partition_point(|&key| key < next)..];
            }
            if keys.is_empty() {
                keys = self.pieces.next_from(next);
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Strided {
    classes: Vec<Class>,
    by_grid: HashMap<Grid, usize, FxBuildHasher>,
    /// [`Class::cell`] and the class, so that many matrices of different widths stay cheap.
    by_cell: BTreeSet<((u32, usize), usize)>,
}

impl Strided {
    /// Whether it has had no piece since it was cleared.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.classes.is_empty()
    }

    /// Gives each piece that overlaps `tile` once, and some of their neighbours.
    #[inline]
    pub fn near(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        if self.is_unused() {
            return;
        }
        let hull = &tile.hull();
        if self.classes.len() <= FEW_CLASSES {
            self.classes.iter().for_each(|class| class.near(tile, hull, each));
        } else {
            self.near_by_cell(tile, hull, each);
        }
    }

    fn near_by_cell(&self, tile: &Tile, hull: &Range<usize>, each: &mut impl FnMut(PieceId)) {
        let mut next = 0;
        while let Some(&((level, _), _)) = self.by_cell.range(((next, 0), 0)..).next() {
            let first = (level, (hull.start >> level).saturating_sub(1));
            let last = (level, hull.end >> level);
            for &(_, class) in self.by_cell.range((first, 0)..=(last, usize::MAX)) {
                self.classes[class].near(tile, hull, each);
            }
            next = level + 1;
        }
    }

    /// Adds a piece, and returns the load of the class if it is new.
    pub fn insert(&mut self, tile: &Tile, piece: PieceId) -> usize {
        let (count, grid, hull) = (self.classes.len(), Grid::of(tile), tile.hull());
        let id = *self.by_grid.entry(grid).or_insert(count);
        if id == count {
            let (hull, pieces) = (hull.clone(), SortedKeys::default());
            let class = Class { grid, longest: 0, widest: [0; 2], hull, pieces };
            self.by_cell.insert((class.cell(), id));
            self.classes.push(class);
        }
        let class = &mut self.classes[id];
        let cell = class.cell();
        class.longest = class.longest.max(hull.len());
        for (widest, stride) in class.widest.iter_mut().zip(grid.strides) {
            *widest = width(tile, stride).max(*widest);
        }
        class.hull = class.hull.start.min(hull.start)..class.hull.end.max(hull.end);
        class.pieces.insert(grid.key(tile.start, piece));
        if class.cell() != cell {
            self.by_cell.remove(&(cell, id));
            self.by_cell.insert((class.cell(), id));
        }
        if id == count { CLASS_LOAD } else { 0 }
    }

    pub fn remove(&mut self, tile: &Tile, piece: PieceId) {
        let grid = Grid::of(tile);
        let class = &mut self.classes[self.by_grid[&grid]];
        class.pieces.remove(grid.key(tile.start, piece));
    }

    pub fn clear(&mut self) {
        if !self.is_unused() {
            *self = Self::default();
        }
    }
}
