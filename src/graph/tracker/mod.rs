//! Finds the tasks that a new task must follow, from the bytes that it reads and writes.
//!
//! The bytes seen so far are partitioned into disjoint *pieces*, each a [`Tile`] whose bytes have
//! the same last writer and the same readers since. A *shape* is a tile that an argument has named.
//! It remembers the pieces that make it up, so using it again takes no search: one cache line for
//! the shape and one for each piece. A piece never changes its bytes. Cutting or merging replaces
//! it, and the shapes that remember it notice at their next use.
//!
//! Where many tasks would each follow the same many others, they follow a *join* instead: a node that
//! ends when its members have. A long list of readers becomes one before a cut copies it, and pieces
//! that are often read together become a tree with one for each subtree: see `groups.rs`.
//!
//! A use that would cut the pieces into too many is kept whole instead: see `overlays`.
//!
//! Tasks that commute or reduce are one writer together: see `writer_sets.rs`.
//!
//! The edges are sufficient only transitively, so a task must not count as finished, even if it is
//! cancelled, before the tasks that it follows.

mod dropped_shapes;
mod followed;
mod footprint;
mod groups;
mod handover;
mod history;
mod overlays;
mod pieces;
mod shapes;
mod sorted_keys;
mod spans;
mod stored;
mod strided;
#[cfg(test)]
mod tests;
mod tile_set;
mod writer_sets;

use std::ops::Range;

use super::tile::Tile;
use dropped_shapes::DroppedShapes;
pub(crate) use footprint::Footprint;
use groups::{Use, Visit};
pub(crate) use handover::{PastUse, Usage};
use history::History;
use overlays::Overlays;
use pieces::{Pieces, WIDE, is_grouped, overlaid, overlay_in};
use shapes::{Shape, ShapeId, Shapes};
pub(crate) use spans::Spans;
pub(crate) use stored::Outline;
pub(crate) use strided::Strided;
pub(crate) use tile_set::{TileIndex, TileSet};
use writer_sets::WriterSets;

/// The least and the most load, in units of about 100 bytes, that is kept in case its shapes come
/// again. A buffer takes a shape and a piece. The least stays in the cache, which suits a stream of
/// ever new addresses; it grows for as long as dropped shapes come back.
const ALLOWANCE: (usize, usize) = (4000, 256_000);

/// A shape of more pieces is merged into one as soon as their histories agree. Fewer are left
/// apart, since whatever cut them is likely to come again.
const MERGE_ABOVE: usize = 8;

/// The entries of each table that [`Tracker::clear`] keeps room for.
const KEPT_CAPACITY: usize = 256;

/// A tuning constant, with a lower value at which the small cases of the model test reach it.
struct Threshold(usize, #[cfg(test)] usize);

impl Threshold {
    const fn new(value: usize, _lower: usize) -> Self {
        Self(
            value,
            #[cfg(test)]
            _lower,
        )
    }

    #[inline]
    fn get(&self) -> usize {
        #[cfg(test)]
        if tests::HAS_LOW_THRESHOLDS.get() {
            return self.1;
        }
        self.0
    }
}

/// A task or a join, as the tracker remembers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TaskRef {
    pub id: u64,
    /// At least 1, and rising in submit order. A join has that of its latest member.
    pub seq: u64,
}

/// An unfinished writer, or a join of such.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub task: TaskRef,
    pub kind: SourceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SourceKind {
    Task,
    /// A task that is already known to fail. It only orders: whether it cancels is asked each time.
    Failed,
    Join,
}

/// A task that has been given this many failed writers that cancel it is spared the others.
pub(crate) const MOST_CAUSES: usize = 32;

/// Makes joins for the task that is being added. It may decline, and the members are then followed
/// one by one.
pub(crate) trait Joins {
    /// A node that ends after `members`, however they end.
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef>;
    /// A node that ends after `members`, and fails if one of them does that is not `Failed` yet.
    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef>;
    /// Whether the task that is being added may follow such a `join` in the place of its members:
    /// it is unfinished, and none of them has failed since it was made.
    fn is_intact(&mut self, join: TaskRef) -> bool;
    /// Whether a poisoned `writer` of bytes that the task reads cancels it. A yes is final.
    fn is_cancelled_by(&mut self, writer: TaskRef) -> bool;
}

/// What has become of earlier tasks. Never asked about the task that is being added.
pub(crate) trait Progress {
    /// May cost a cache miss, so it is asked only when pruning or collecting.
    fn finished(&self, task: TaskRef) -> bool;
    /// Whether the bytes that the task was the last to write could cancel a new task.
    fn poisoned(&self, task: TaskRef) -> bool;
    /// Whether it is known that the task does not succeed. It may not have finished yet.
    fn failed(&self, task: TaskRef) -> bool;

    /// Whether a new user of the bytes that `writer` has written may have to wait, or be cancelled.
    #[inline]
    fn matters(&self, writer: TaskRef) -> bool {
        !self.finished(writer) || self.poisoned(writer)
    }
}

/// Takes the tasks that a new one must follow. `needs` says that it reads bytes whose last writer
/// is `task`.
pub(crate) trait Depend {
    fn on(&mut self, task: TaskRef, needs: bool);
}

impl<F: FnMut(TaskRef, bool)> Depend for F {
    fn on(&mut self, task: TaskRef, needs: bool) {
        self(task, needs);
    }
}

/// The last writer and the readers of every byte.
///
/// For each task, call [`tidy`](Self::tidy), [`look_up`](Self::look_up) and [`enter`](Self::enter).
/// A predecessor may be given twice. One that has finished may be left out, unless it is needed and
/// poisoned; and even then after [`MOST_CAUSES`] others.
pub(crate) struct Tracker {
    shapes: Shapes,
    pieces: Pieces,
    overlays: Overlays,
    /// `None` if no history has a stand-in for one.
    sets: Option<Box<WriterSets>>,
    /// The load above which [`Tracker::tidy`] collects.
    limit: usize,
    allowance: usize,
    dropped_shapes: DroppedShapes,
}

impl Default for Tracker {
    fn default() -> Self {
        let (shapes, pieces, overlays, dropped_shapes) = Default::default();
        Self {
            shapes,
            pieces,
            overlays,
            sets: None,
            limit: ALLOWANCE.0,
            allowance: ALLOWANCE.0,
            dropped_shapes,
        }
    }
}

impl Tracker {
    /// Links `shape` to the pieces that make it up, unless it still is. False if its use is a case
    /// for [`Tracker::use_any`].
    #[inline]
    fn resolve(&mut self, shape: ShapeId, is_read: bool) -> bool {
        let Shape { outline: Outline { start, bytes, stride, .. }, ref mut links, .. } =
            self.shapes[shape];
        if links.is_empty() {
            stride == 0 && self.overlays.is_empty() && self.pieces.link_vacant(start, bytes, links)
                || self.relink(shape, is_read)
        } else {
            self.pieces.is_linked(links)
                || overlay_in(links).is_none() && self.relink(shape, is_read)
        }
    }

    #[inline(never)]
    fn relink(&mut self, shape: ShapeId, is_read: bool) -> bool {
        let (ref tile, links) = self.shapes.open(shape);
        // A part of a matrix cuts the pieces, which makes its reads quickest, unless it finds that a
        // writer has merged them again.
        let may_stay_uncut = is_read && (tile.is_box() || !links.is_empty() && !is_grouped(links));
        if self.overlays.meet(tile) || may_stay_uncut && self.pieces.link_uncut(tile, links) {
            *links = overlaid(self.overlays.of(tile, &mut self.pieces));
            return false;
        }
        self.pieces.relink(tile, links)
    }

    /// Records a use that takes more than a visit to each piece of `shape`.
    #[inline(never)]
    fn use_any(&mut self, shape: ShapeId, how: Use, visit: &mut Visit<'_>) {
        if overlay_in(&self.shapes[shape].links).is_none() {
            let (ref tile, links) = self.shapes.open(shape);
            if !self.pieces.use_any(tile, links, how, visit) {
                *links = overlaid(self.overlays.of(tile, &mut self.pieces));
            }
        }
        if let Some(overlay) = overlay_in(&self.shapes[shape].links) {
            self.overlays.enter(overlay, &mut self.pieces, how, visit);
        }
    }

    fn merge(&mut self, shape: ShapeId) {
        let (ref tile, links) = self.shapes.open(shape);
        self.pieces.merge(tile, links);
    }

    /// Records that `task` reads `shape`.
    fn read(
        &mut self,
        shape: ShapeId,
        task: TaskRef,
        progress: &impl Progress,
        joins: &mut impl Joins,
        depend: &mut impl Depend,
    ) {
        let is_plain = self.resolve(shape, true);
        let links = &self.shapes[shape].links;
        if links.len() > MERGE_ABOVE && self.pieces.have_converged(links, task, progress) {
            self.merge(shape);
        }
        let links = &self.shapes[shape].links;
        if !is_plain || links.len() > WIDE.get() && self.pieces.count_wide_read(links) {
            return self.use_any(shape, Use::Read, &mut Visit::new(task, progress, joins, depend));
        }
        for &link in links {
            self.pieces.read(link, task, progress, depend);
        }
    }

    /// Records that `task` writes `shape`, after reading it if `also_reads`.
    fn write(
        &mut self,
        shape: ShapeId,
        task: TaskRef,
        also_reads: bool,
        progress: &impl Progress,
        joins: &mut impl Joins,
        depend: &mut impl Depend,
    ) {
        if !self.resolve(shape, false) {
            let visit = &mut Visit::new(task, progress, joins, depend);
            return self.use_any(shape, Use::Write { also_reads }, visit);
        }
        let links = &self.shapes[shape].links;
        for &link in links {
            self.pieces.write(link, task, also_reads, depend);
        }
        // The pieces of a new box are what is left of earlier cuts, since the reads of boxes make none.
        if links.len() > MERGE_ABOVE || links.len() > 1 && self.shapes.note_write(shape) {
            self.merge(shape);
        }
    }

    /// Gives the last writers of the bytes of `tile` and their readers since, some perhaps twice. A
    /// join may stand for readers, and some earlier readers may be given too.
    pub fn users(&self, tile: Tile, mut each: impl FnMut(TaskRef)) {
        self.entered_users(tile, |task| self.expand(task, &mut each));
    }

    /// Gives the [`users`](Self::users) of a freed `buffer`, each with whether another of them is known
    /// to follow it, and [`forget`](Self::forget)s them.
    pub fn retire(&mut self, buffer: Range<usize>, mut each: impl FnMut(TaskRef, bool)) {
        let tile = || Tile::span(buffer.start, buffer.len());
        let mut give = |history: &History| {
            let writer = history.writer();
            let is_read = writer.is_some_and(|it| history.readers_after(it.seq).next().is_some());
            writer.into_iter().for_each(|task| each(task, is_read));
            history.readers_in_any_order().for_each(|task| each(task, false));
        };
        if self.sets.is_some() || !self.overlays.is_empty() {
            self.users(tile(), |task| each(task, false));
        } else if let Some(history) = self.pieces.take_history(&buffer) {
            return give(&history);
        } else {
            self.pieces.histories(&tile(), &mut |_, history| give(history));
        }
        self.forget(tile());
    }

    /// [`Tracker::users`], with a stand-in for each set of writers.
    fn entered_users(&self, tile: Tile, mut each: impl FnMut(TaskRef)) {
        self.pieces.histories(&tile, &mut |_, history| history.users().for_each(&mut each));
        self.overlays.histories(&tile, &mut |_, writer, readers| {
            readers.users().chain(writer).for_each(&mut each)
        });
    }

    /// Gives the last writers of the bytes of `tile`, some perhaps twice. None is a join.
    pub fn writers(&self, tile: Tile, mut each: impl FnMut(TaskRef)) {
        self.entered_writers(tile, |task| self.expand(task, &mut each));
    }

    /// The same, with a stand-in for each set of writers.
    fn entered_writers(&self, tile: Tile, mut each: impl FnMut(TaskRef)) {
        self.overlays.writers(&tile, &self.pieces, &mut each);
    }

    /// Drops the history of the bytes of `tile`, poison included.
    pub fn forget(&mut self, tile: Tile) {
        self.close_sets(tile);
        self.pieces.forget(&tile);
        self.overlays.forget(&tile, &mut self.pieces);
    }

    /// Whether [`tidy`](Self::tidy) would do anything.
    #[inline]
    pub fn is_untidy(&self) -> bool {
        self.is_over_limit() || self.sets.as_ref().is_some_and(|sets| sets.is_untidy())
    }

    #[inline]
    fn is_over_limit(&self) -> bool {
        self.shapes.len() + self.pieces.load() > self.limit
    }

    /// Bounds the memory. Over the limit, drops every shape, and the pieces that order nothing.
    #[inline]
    pub fn tidy(&mut self, progress: &impl Progress) {
        if self.is_over_limit() {
            self.adapt();
        }
        if self.is_untidy() {
            self.collect_with_sets(progress, |this, progress| this.collect(progress));
        }
    }

    #[cold]
    fn adapt(&mut self) {
        let returned = self.dropped_shapes.count_returned(self.shapes.outlines());
        self.allowance = match 8 * returned > self.shapes.len() {
            true => (2 * self.limit).min(ALLOWANCE.1),
            false => (self.allowance / 2).max(ALLOWANCE.0),
        };
        self.limit = self.limit.max(self.allowance);
    }

    #[cold]
    fn collect(&mut self, progress: &impl Progress) {
        self.dropped_shapes.add(self.shapes.outlines());
        let capacity = 2 * self.limit.min(ALLOWANCE.1);
        self.shapes.clear(capacity);
        self.pieces.collect(progress, capacity);
        self.overlays.collect(&mut self.pieces, progress);
        // Each survivor may get its shape back, and as much again must be new before the next pass.
        self.limit = self.allowance.max(3 * self.pieces.load());
    }

    /// Makes the next [`tidy`](Self::tidy) give back what a burst of unfinished tasks has taken.
    pub fn end_burst(&mut self) {
        self.limit = self.allowance;
    }

    /// Forgets everything, and gives back all but a little memory.
    pub fn clear(&mut self) {
        self.shapes.clear(KEPT_CAPACITY);
        self.pieces.clear(KEPT_CAPACITY);
        (self.overlays, self.sets) = Default::default();
        (self.limit, self.allowance, self.dropped_shapes) =
            (ALLOWANCE.0, ALLOWANCE.0, DroppedShapes::default());
    }
}
