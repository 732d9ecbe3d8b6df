//! Tiles in 32 bytes. Few are boxes, so the others should not pay for eight dimensions.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use crate::graph::tile::{Dim, Hull, Tile};

/// All of a tile that is no box. Of a box it has the hull, no `rows`, and a hash in `stride`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Outline {
    pub(super) start: usize,
    pub(super) bytes: usize,
    pub(super) rows: usize,
    /// 0 only if it is contiguous.
    pub(super) stride: usize,
}

impl Outline {
    #[inline]
    pub(super) fn span(start: usize, bytes: usize) -> Self {
        Self { start, bytes, rows: 1, stride: 0 }
    }

    /// That of [`Tile::new`], for several rows.
    #[inline]
    pub(super) fn rows(start: usize, bytes: usize, rows: usize, stride: usize) -> Self {
        match stride == bytes {
            true => Self::span(start, bytes * rows),
            false => Self { start, bytes, rows, stride },
        }
    }

    #[inline]
    pub(super) fn of(tile: &Tile) -> Self {
        let Tile { start, bytes, .. } = *tile;
        match *tile.dims {
            [] => Self::span(start, bytes),
            [Dim { count, stride }] => Self { start, bytes, rows: count, stride },
            _ => {
                let stride = FxBuildHasher.hash_one(tile) as usize | 1;
                Self { start, bytes: tile.hull().len(), rows: 0, stride }
            }
        }
    }

    #[inline]
    pub(super) fn is_box(&self) -> bool {
        self.rows == 0
    }
}

impl Hull for Outline {
    #[inline]
    fn hull(&self) -> Range<usize> {
        self.start..self.start + self.rows.saturating_sub(1) * self.stride + self.bytes
    }
}

/// The boxes among a list of outlines, at the same indices. It ends at the last box.
#[derive(Default)]
pub(super) struct Boxes(Vec<Tile>);

impl Boxes {
    /// Gives the outline, which the caller keeps at `index`.
    #[inline]
    pub fn store(&mut self, index: usize, tile: &Tile) -> Outline {
        if tile.is_box() {
            self.store_box(index, tile);
        }
        Outline::of(tile)
    }

    #[inline(never)]
    fn store_box(&mut self, index: usize, tile: &Tile) {
        if self.0.len() <= index {
            self.0.resize(index + 1, *tile);
        }
        self.0[index] = *tile;
    }

    #[inline]
    pub fn load(&self, index: usize, outline: &Outline) -> Tile {
        let Outline { start, bytes, rows, stride } = *outline;
        if outline.is_box() { self.0[index] } else { Tile::new(start, bytes, rows, stride) }
    }

    /// [`Boxes::load`] without a copy. `room` serves for a tile that is no box.
    #[inline]
    pub fn lend<'a>(&'a self, index: usize, outline: &Outline, room: &'a mut Tile) -> &'a Tile {
        if outline.is_box() {
            return &self.0[index];
        }
        room.set(outline.start, outline.bytes, outline.rows, outline.stride);
        room
    }

    /// Whether the box at `index` is `tile`.
    #[inline]
    pub fn is(&self, index: usize, tile: &Tile) -> bool {
        self.0[index] == *tile
    }

    /// Keeps the first `len`, and room for up to `capacity`.
    pub fn trim(&mut self, len: usize, capacity: usize) {
        self.0.truncate(len);
        self.0.shrink_to(capacity);
    }
}
