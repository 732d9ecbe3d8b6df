//! The tiles that arguments have named, each with the pieces it was last made of.

use std::hash::BuildHasher;
use std::mem;
use std::ops::{Index, IndexMut};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::pieces::Links;
use super::stored::{Boxes, Outline};
use crate::call::Arg;
use crate::graph::tile::Tile;

/// The misses in a row after which the first guess is given up. A prime, so that each argument of
/// a loop gets its turn.
const MOST_MISSES: u32 = 7;

/// The most entries of `Shapes::recent`, which is of use only while it stays in the cache.
const MOST_RECENT: usize = 16384;
const GOLDEN: usize = 0x9E37_79B9_7F4A_7C15;

/// A tile that the tracker knows.
#[derive(Clone, Copy, Debug)]
pub(super) struct ShapeId(u32);

#[repr(align(64))]
pub(super) struct Shape {
    pub outline: Outline,
    pub stamp: u64,
    pub links: Links,
}

const _: () = assert!(size_of::<Shape>() == 64);

#[derive(Default)]
pub(super) struct Shapes {
    /// In order of first use, which a loop repeats.
    shapes: Vec<Shape>,
    boxes: Boxes,
    /// The boxes that have been written.
    written_boxes: Vec<bool>,
    by_tile: HashTable<u32>,
    /// The shapes after two recent ones, the last to be right first. A sweep over many buffers
    /// follows one of them and never touches the hash table, which would not be in the cache; the
    /// other takes the misses of arguments that every task has.
    guesses: [usize; 2],
    /// By a hash of the tile, with no check for collisions: the last shape that the guesses missed.
    /// Its length is 0 or a power of two.
    recent: Vec<u32>,
    /// Lookups since a guess was last right.
    misses: u32,
}

/// Gives up to eight neighbours of one size neighbouring buckets, so that they share cache misses.
/// The table takes the bucket from the low bits and a tag from the top seven.
#[inline]
fn hash(tile: &Outline) -> u64 {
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

    pub fn outlines(&self) -> impl Iterator<Item = Outline> {
        self.shapes.iter().map(|shape| shape.outline)
    }

    /// The bytes of a shape, and its links.
    #[inline]
    pub fn open(&mut self, ShapeId(id): ShapeId) -> (Tile, &mut Links) {
        let shape = &mut self.shapes[id as usize];
        (self.boxes.load(id as usize, &shape.outline), &mut shape.links)
    }

    /// Notes a write of a shape. True if it is a box, and this is the first.
    #[inline]
    pub fn note_write(&mut self, id: ShapeId) -> bool {
        self[id].outline.is_box() && !mem::replace(&mut self.written_boxes[id.0 as usize], true)
    }

    #[inline(always)]
    fn is(&self, id: usize, tile: &Outline) -> bool {
        self.shapes.get(id).is_some_and(|Shape { outline: known, .. }| {
            known.start == tile.start
                && known.bytes == tile.bytes
                && known.stride == tile.stride
                && (tile.stride == 0 || known.rows == tile.rows)
        })
    }

    /// The shape of a tile that is no box.
    #[inline(always)]
    pub fn intern(&mut self, tile: Outline) -> (ShapeId, &mut Shape) {
        let id = self.id_of(tile);
        // SAFETY: each way to an id has found it in the list, or put it there.
        (id, unsafe { self.shapes.get_unchecked_mut(id.0 as usize) })
    }

    /// The shape of an argument that is given as a box, unless it is empty.
    #[inline(never)]
    pub fn intern_box(&mut self, arg: &Arg) -> Option<(ShapeId, &mut Shape)> {
        Some(self.intern_any(Tile::of(arg).as_ref()?))
    }

    #[inline]
    pub fn intern_any(&mut self, tile: &Tile) -> (ShapeId, &mut Shape) {
        let outline = Outline::of(tile);
        if !outline.is_box() {
            return self.intern(outline);
        }
        let is_it = |&id: &u32| self.is(id as usize, &outline) && self.boxes.is(id as usize, tile);
        let hash = hash(&outline);
        let guess = Some(self.guesses[0] as u32).filter(is_it);
        let id = match guess.or_else(|| self.by_tile.find(hash, is_it).copied()) {
            Some(id) => ShapeId(id),
            None => {
                self.boxes.store(self.shapes.len(), tile);
                self.written_boxes.resize(self.shapes.len() + 1, false);
                self.add(outline, hash)
            }
        };
        self.guesses[0] = id.0 as usize + 1;
        (id, &mut self[id])
    }

    #[inline(always)]
    fn id_of(&mut self, tile: Outline) -> ShapeId {
        let first = self.guesses[0];
        if self.is(first, &tile) {
            self.guesses[0] = first + 1;
            self.misses = 0;
            return ShapeId(first as u32);
        }
        let place = (tile.start.wrapping_add(tile.bytes << 32).wrapping_mul(GOLDEN) >> 40)
            & self.recent.len().wrapping_sub(1);
        match self.recent.get(place) {
            Some(&id) if self.is(id as usize, &tile) => ShapeId(id),
            _ => self.search(tile.start, tile.bytes, tile.rows, tile.stride, place),
        }
    }

    /// The tile comes in pieces so that the caller can keep it in registers.
    #[inline(never)]
    fn search(
        &mut self,
        start: usize,
        bytes: usize,
        rows: usize,
        stride: usize,
        place: usize,
    ) -> ShapeId {
        let tile = Outline { start, bytes, rows, stride };
        let is_it = |id: usize| self.is(id, &tile);
        let [first, second] = self.guesses;
        if is_it(second) {
            self.guesses = [second + 1, first];
            self.misses = 0;
            return ShapeId(second as u32);
        }
        let hash = hash(&tile);
        match self.by_tile.find(hash, |&id| is_it(id as usize)) {
            Some(&id) => {
                self.remember(place, id);
                self.misses += 1;
                self.guesses[1] = id as usize + 1;
                if self.misses == MOST_MISSES {
                    self.guesses[0] = id as usize + 1;
                    self.misses = 0;
                }
                ShapeId(id)
            }
            None => self.add(tile, hash),
        }
    }

    fn remember(&mut self, place: usize, id: u32) {
        let wanted = (4 * self.shapes.len()).next_power_of_two().min(MOST_RECENT);
        match self.recent.len() < wanted {
            true => self.recent.resize(wanted, 0),
            false => self.recent[place] = id,
        }
    }

    #[inline]
    fn add(&mut self, outline: Outline, tile_hash: u64) -> ShapeId {
        let id = self.shapes.len() as u32;
        self.by_tile.insert_unique(tile_hash, id, |&id| hash(&self.shapes[id as usize].outline));
        self.shapes.push(Shape { outline, stamp: 0, links: Links::new() });
        ShapeId(id)
    }

    /// Drops every shape, and the room for more than about `capacity`.
    pub fn clear(&mut self, capacity: usize) {
        self.shapes.clear();
        self.shapes.shrink_to(capacity);
        self.boxes.trim(0, capacity);
        self.written_boxes = Vec::new();
        if self.by_tile.capacity() > 2 * capacity {
            self.by_tile = HashTable::new();
        }
        self.by_tile.clear();
        self.recent.clear();
        self.recent.shrink_to(4 * capacity);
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
