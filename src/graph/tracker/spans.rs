//! The contiguous pieces, in address order.
//!
//! A sorted list in two levels, with a cursor. New addresses mostly come next to the last one,
//! where this takes neither a search nor an allocation; `BTreeMap` has no stable cursor.

use std::ops::Range;

use super::pieces::PieceId;
use crate::graph::tile::Tile;

const LEAF: usize = if cfg!(test) { 4 } else { 64 };

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    piece: PieceId,
}

/// The place of a span, or the end of a leaf.
#[derive(Clone, Copy, Default)]
struct Cursor {
    leaf: usize,
    at: usize,
}

#[derive(Default)]
pub(crate) struct Spans {
    /// None is empty.
    leaves: Vec<Vec<Span>>,
    /// The end of the last span of each leaf.
    ends: Vec<usize>,
    spare: Vec<Vec<Span>>,
    /// Only a hint: it may point anywhere.
    cursor: Cursor,
    /// Where the cursor was before it last changed leaf, for tasks that walk two arrays.
    previous: Cursor,
}

impl Spans {
    /// The first span that ends after `address`, or else the end of the last leaf, which must exist.
    #[inline(always)]
    fn seek(&self, address: usize, hint: Cursor) -> Cursor {
        let last = self.ends.len() - 1;
        if self.ends[last] <= address {
            return Cursor { leaf: last, at: self.leaves[last].len() };
        }
        let holds = |leaf: usize| {
            leaf <= last
                && self.ends[leaf] > address
                && (leaf == 0 || self.ends[leaf - 1] <= address)
        };
        let Cursor { leaf, at } = if holds(hint.leaf) {
            hint
        } else if holds(self.previous.leaf) {
            self.previous
        } else {
            Cursor { leaf: self.ends.partition_point(|&end| end <= address), at: 0 }
        };
        let spans = &self.leaves[leaf];
        let is_it = |at: usize| {
            spans.get(at).is_some_and(|span| span.end > address)
                && (at == 0 || spans[at - 1].end <= address)
        };
        let at = if is_it(at) {
            at
        } else if is_it(at + 1) {
            at + 1
        } else {
            spans.partition_point(|span| span.end <= address)
        };
        Cursor { leaf, at }
    }

    /// Speeds up the calls that follow, if they are about `address`. Returns the start of the first
    /// span that ends after it.
    #[inline(always)]
    pub fn move_to(&mut self, address: usize) -> Option<usize> {
        if self.leaves.is_empty() {
            return None;
        }
        let cursor = self.seek(address, self.cursor);
        if cursor.leaf != self.cursor.leaf {
            self.previous = self.cursor;
        }
        self.cursor = cursor;
        self.leaves[cursor.leaf].get(cursor.at).map(|span| span.start)
    }

    /// The piece that has exactly these bytes. It moves the cursor there.
    #[inline]
    pub fn exact(&mut self, bytes: &Range<usize>) -> Option<PieceId> {
        self.move_to(bytes.start)?;
        let span = self.leaves[self.cursor.leaf][self.cursor.at];
        (*bytes == (span.start..span.end)).then_some(span.piece)
    }

    /// Gives each piece that shares a byte with `tile`, once. Skips in turn to the next span and to
    /// the next row, so the cost follows whichever are fewer.
    #[inline]
    pub fn overlapping(&self, tile: &Tile, each: &mut impl FnMut(PieceId)) {
        if self.leaves.is_empty() {
            return;
        }
        let (mut from, mut cursor) = (tile.start, self.cursor);
        while from < tile.end() {
            cursor = self.seek(from, cursor);
            let Some(span) = self.leaves[cursor.leaf].get(cursor.at) else { return };
            let Some(run) = tile.run_from(span.start) else { return };
            if run.start < span.end {
                each(span.piece);
            }
            from = run.start.max(span.end);
        }
    }

    /// Adds a piece that overlaps no other.
    #[inline]
    pub fn insert(&mut self, Range { start, end }: Range<usize>, piece: PieceId) {
        let mut cursor = if self.leaves.is_empty() {
            self.add_leaf(0, end);
            Cursor::default()
        } else {
            self.seek(start, self.cursor)
        };
        if self.leaves[cursor.leaf].len() == LEAF {
            cursor = self.split(cursor);
        }
        self.leaves[cursor.leaf].insert(cursor.at, Span { start, end, piece });
        self.ends[cursor.leaf] = self.ends[cursor.leaf].max(end);
        self.cursor = cursor;
    }

    /// Makes room in a full leaf, and says where `cursor` is then.
    #[cold]
    fn split(&mut self, Cursor { leaf, at }: Cursor) -> Cursor {
        // Appending to the whole list leaves full leaves behind.
        let kept = if at == LEAF { LEAF } else { LEAF / 2 };
        self.add_leaf(leaf + 1, self.ends[leaf]);
        let (before, after) = self.leaves.split_at_mut(leaf + 1);
        after[0].extend(before[leaf].drain(kept..));
        self.ends[leaf] = before[leaf][kept - 1].end;
        if at < kept { Cursor { leaf, at } } else { Cursor { leaf: leaf + 1, at: at - kept } }
    }

    fn add_leaf(&mut self, leaf: usize, end: usize) {
        self.leaves.insert(leaf, self.spare.pop().unwrap_or_else(|| Vec::with_capacity(LEAF)));
        self.ends.insert(leaf, end);
    }

    /// Removes the piece that begins at `start`.
    pub fn remove(&mut self, start: usize) {
        self.cursor = self.seek(start, self.cursor);
        let Cursor { leaf, at } = self.cursor;
        let removed = self.leaves[leaf].remove(at);
        debug_assert_eq!(removed.start, start);
        if let Some(last) = self.leaves[leaf].last() {
            self.ends[leaf] = last.end;
        } else {
            self.ends.remove(leaf);
            self.spare.push(self.leaves.remove(leaf));
        }
    }

    /// Drops every piece, and the room for more than `capacity`.
    pub fn clear(&mut self, capacity: usize) {
        let leaves = capacity / LEAF;
        self.leaves.iter_mut().for_each(Vec::clear);
        self.spare.append(&mut self.leaves);
        self.spare.truncate(leaves);
        self.ends.clear();
        self.spare.shrink_to(leaves);
        self.leaves.shrink_to(leaves);
        self.ends.shrink_to(leaves);
    }
}
