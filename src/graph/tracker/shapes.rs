//! The tiles that arguments have named, each with the pieces it was last made of.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::pieces::Links;
use crate::graph::tile::Tile;

/// The misses in a row after which the first guess is given up. A prime, so that each argument of
/// a loop gets its turn.
const PATIENCE: u32 = 7;

/// A tile that the tracker knows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShapeId(u32);

#[repr(align(64))]
pub(super) struct Shape {
    pub tile: Tile,
    pub stamp: u64,
    pub links: Links,
}

const _: () = assert!(size_of::<Shape>() == 64);

#[derive(Default)]
pub(super) struct Shapes {
    /// In order of first use, which a loop repeats.
    shapes: Vec<Shape>,
    by_tile: HashTable<u32>,
    /// The shapes after two recent ones, the last to be right first. A sweep over many buffers
    /// follows one of them and never touches the hash table, which would not be in the cache; the
    /// other takes the misses of arguments that every task has.
    guesses: [usize; 2],
    /// Lookups since a guess was last right.
    misses: u32,
}

/// Gives up to eight neighbours of one size neighbouring buckets, so that they share cache misses.
/// The table takes the bucket from the low bits and a tag from the top seven.
#[inline]
fn hash(tile: &Tile) -> u64 {
    let shift = tile.bytes.trailing_zeros() % usize::BITS;
    let place = (tile.start >> shift) & 7;
    let size = tile.bytes ^ tile.rows.rotate_left(24) ^ tile.stride.rotate_left(40);
    let group = FxBuildHasher.hash_one((size, tile.start ^ (place << shift)));
    group.wrapping_add(place as u64 * (1 << 57 | 1))
}

impl Shapes {
    #[inline]
    pub fn len(&self) -> usize {
        self.shapes.len()
    }

    #[inline]
    pub fn intern(&mut self, tile: Tile) -> ShapeId {
        let is_it = |id: usize| self.shapes.get(id).is_some_and(|shape| shape.tile == tile);
        let [first, second] = self.guesses;
        if is_it(first) {
            self.guesses[0] = first + 1;
            self.misses = 0;
            return ShapeId(first as u32);
        }
        if is_it(second) {
            self.guesses = [second + 1, first];
            self.misses = 0;
            return ShapeId(second as u32);
        }
        let hash = hash(&tile);
        match self.by_tile.find(hash, |&id| is_it(id as usize)) {
            Some(&id) => {
                self.misses += 1;
                self.guesses[1] = id as usize + 1;
                if self.misses == PATIENCE {
                    self.guesses[0] = id as usize + 1;
                    self.misses = 0;
                }
                ShapeId(id)
            }
            None => self.add(tile, hash),
        }
    }

    #[inline]
    fn add(&mut self, tile: Tile, tile_hash: u64) -> ShapeId {
        let id = self.shapes.len() as u32;
        self.by_tile.insert_unique(tile_hash, id, |&id| hash(&self.shapes[id as usize].tile));
        self.shapes.push(Shape { tile, stamp: 0, links: Links::new() });
        ShapeId(id)
    }

    /// Drops every shape, and the room for more than about `capacity`.
    pub fn clear(&mut self, capacity: usize) {
        self.shapes.clear();
        self.shapes.shrink_to(capacity);
        if self.by_tile.capacity() > 2 * capacity {
            self.by_tile = HashTable::new();
        }
        self.by_tile.clear();
        self.guesses = [0; 2];
    }
}

impl Index<ShapeId> for Shapes {
    type Output = Shape;

    #[inline]
    fn index(&self, id: ShapeId) -> &Shape {
        &self.shapes[id.0 as usize]
    }
}

impl IndexMut<ShapeId> for Shapes {
    #[inline]
    fn index_mut(&mut self, id: ShapeId) -> &mut Shape {
        &mut self.shapes[id.0 as usize]
    }
}
