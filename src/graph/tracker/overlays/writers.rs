//! The uses that meet a written overlay, or become one.
//!
//! A write through an overlay takes no bytes away from the pieces and overlays beneath it. A reader
//! *needs* one of their writers only if some byte that both have is not hidden by a later one.

use std::cell::Cell;
use std::cmp::Reverse;

use super::{Ids, Overlay, OverlayId, Overlays};
use crate::graph::tile::{Side, Tile};
use crate::graph::tracker::groups::{Use, Visit};
use crate::graph::tracker::pieces::Pieces;
use crate::graph::tracker::{Progress, TaskRef};

/// Whether tiles of unrelated strides cover one another has no quick answer in general. So there is a
/// limit on the comparisons for one writer, on those for all writers that are not known to have failed,
/// and on the cuts within cuts. Past one, a writer counts as needed, which errs towards cancelling.
const MOST_COMPARISONS: usize = 4096;
const MOST_COMPARISONS_IN_ALL: usize = 4 * MOST_COMPARISONS;
const MOST_DEPTH: usize = 48;

/// The written overlays that overlap `tile`.
struct Layers<'a> {
    tile: &'a Tile,
    /// The latest first.
    all: Vec<(&'a Tile, TaskRef)>,
    /// The `seq` of the latest that hides all of the tile, or 0.
    floor: u64,
    budget: Cell<usize>,
}

impl Layers<'_> {
    /// Whether `writer`, which wrote `written`, is the last writer of some byte of the tile. The two
    /// overlap.
    fn shows(&self, written: &Tile, writer: TaskRef, has_failed: bool) -> bool {
        let later = &self.all[..self.all.partition_point(|(_, it)| it.seq > writer.seq)];
        let granted =
            if has_failed { MOST_COMPARISONS } else { self.budget.get().min(MOST_COMPARISONS) };
        let mut budget = granted;
        let shows = writer.seq >= self.floor
            && (later.is_empty()
                || budget == 0
                || written.any_part(self.tile, &mut |part, side| {
                    side == Side::Inside && is_uncovered(part, later, &mut budget, 0)
                }));
        self.budget.update(|left| left.saturating_sub(granted - budget));
        shows
    }
}

/// Whether some byte of `tile` is in none of `layers`.
fn is_uncovered(
    tile: &Tile,
    layers: &[(&Tile, TaskRef)],
    budget: &mut usize,
    depth: usize,
) -> bool {
    let Some(at) = layers.iter().position(|(it, _)| it.overlaps(tile)) else { return true };
    *budget = budget.saturating_sub(at + 1);
    *budget == 0
        || depth == MOST_DEPTH
        || tile.any_part(layers[at].0, &mut |part, side| {
            *budget = budget.saturating_sub(1);
            *budget == 0
                || side == Side::Outside && is_uncovered(part, &layers[at + 1..], budget, depth + 1)
        })
}

impl Overlays {
    fn layers<'a>(&'a self, tile: &'a Tile, written: &[OverlayId]) -> Layers<'a> {
        let overlays = written.iter().map(|&id| &self.all[id as usize]);
        let mut all: Vec<_> = overlays.filter_map(|it| Some((&it.tile, it.writer?))).collect();
        all.sort_unstable_by_key(|(_, writer)| Reverse(writer.seq));
        let floor = all.iter().find(|(it, _)| it.contains(tile)).map_or(0, |(_, it)| it.seq);
        Layers { tile, all, floor, budget: Cell::new(MOST_COMPARISONS_IN_ALL) }
    }

    /// Gives the last writers of the bytes of `tile`, in pieces and overlays.
    pub fn writers(&self, tile: &Tile, pieces: &Pieces, each: &mut impl FnMut(TaskRef)) {
        let layers = self.layers(tile, &self.find(&self.written, tile));
        let mut give = |written: &Tile, writer| {
            if layers.shows(written, writer, false) {
                each(writer);
            }
        };
        pieces.histories(tile, &mut |part, history| {
            history.writer().into_iter().for_each(|writer| give(part, writer))
        });
        layers.all.iter().for_each(|&(written, writer)| give(written, writer));
    }

    /// The written overlays that overlap overlay `id`, once those that order nothing are dropped.
    #[inline]
    pub(super) fn written_over(
        &mut self,
        id: OverlayId,
        pieces: &mut Pieces,
        visit: &Visit<'_>,
    ) -> Ids {
        if self.written.is_unused() {
            return Ids::new();
        }
        let mut written = self.find(&self.written, &self.all[id as usize].tile);
        self.drop_spent_writers(&mut written, pieces, Some(visit.task), visit.progress);
        written
    }

    /// Drops the writers that order, cancel and hide nothing, and leaves in `overlays` those that still
    /// have one. Does not ask about `current`.
    pub(super) fn drop_spent_writers(
        &mut self,
        overlays: &mut Ids,
        pieces: &mut Pieces,
        current: Option<TaskRef>,
        progress: &dyn Progress,
    ) {
        let seq = |overlay: &Overlay| overlay.writer.map(|it| it.seq);
        overlays.sort_unstable_by_key(|&id| seq(&self.all[id as usize]));
        overlays.retain(|&mut id| {
            let overlay @ &Overlay { ref tile, writer: Some(writer), .. } = &self.all[id as usize]
            else {
                return false;
            };
            let is_earlier = |&other: &OverlayId| seq(&self.all[other as usize]) < seq(overlay);
            let mut matters = Some(writer) == current
                || progress.matters(writer)
                || self.find(&self.written, tile).iter().any(is_earlier);
            if !matters {
                pieces.histories_mut(tile, &mut |_, history| {
                    history.prune(current, progress);
                    matters |= history.writer().is_some();
                });
            }
            matters || self.take_writer(id).is_none()
        });
    }

    /// Enters any use of overlay `id`, which these `written` overlays overlap.
    pub(super) fn enter_by_search(
        &mut self,
        id: OverlayId,
        mut written: Ids,
        pieces: &mut Pieces,
        how: Use,
        visit: &mut Visit<'_>,
    ) {
        let tile = self.get(id).tile;
        self.follow_users(id, &written, pieces, how, visit);
        if how != Use::Read {
            written.retain(|&mut other| {
                !(tile.contains(&self.get(other).tile) && self.take_writer(other).is_some())
            });
        }
        // What was in the way may be gone now, and the tile can then be a piece again.
        if pieces.drop_superseded(&tile, how, visit) && written.is_empty() {
            self.get(id).has_new_pieces = true;
            let is_entered = pieces.use_any(&tile, &mut self.get(id).links, how, visit);
            assert!(is_entered, "no piece is in the way");
        } else if how == Use::Read {
            self.add_reader(id, pieces, visit);
        } else {
            self.set_writer(id, visit.task, pieces);
        }
    }

    /// Gives the task the writers of the pieces and of the `written` overlays, and if it writes, the
    /// readers of the pieces.
    fn follow_users(
        &self,
        id: OverlayId,
        written: &[OverlayId],
        pieces: &mut Pieces,
        how: Use,
        visit: &mut Visit<'_>,
    ) {
        let Overlay { ref tile, last_write, .. } = self.all[id as usize];
        let layers = self.layers(tile, written);
        let follow_writer = |written: &Tile, writer: TaskRef, visit: &mut Visit<'_>| {
            let is_moot =
                writer == visit.task || writer.seq < last_write || !visit.progress.matters(writer);
            match how {
                _ if is_moot => {}
                Use::Write { also_reads: false } => visit.follow(writer, false),
                _ if layers.shows(written, writer, visit.progress.failed(writer)) => {
                    visit.follow(writer, true)
                }
                _ => {}
            }
        };
        pieces.histories_mut(tile, &mut |part, history| {
            history.writer().into_iter().for_each(|writer| follow_writer(part, writer, visit));
            if how != Use::Read {
                visit.condense(history);
                let readers = history.readers_in_any_order();
                readers.filter(|it| it.seq > last_write).for_each(|it| visit.follow(it, false));
            }
        });
        layers.all.iter().for_each(|&(written, writer)| follow_writer(written, writer, visit));
    }

    /// For an overlay that has no writer.
    pub(super) fn set_writer(&mut self, id: OverlayId, task: TaskRef, pieces: &mut Pieces) {
        let Overlay { tile, writer, .. } = &mut self.all[id as usize];
        *writer = Some(task);
        pieces.add_load(self.written.insert(tile, id));
        pieces.unlink(tile);
    }

    pub(super) fn take_writer(&mut self, id: OverlayId) -> Option<TaskRef> {
        let Overlay { tile, writer, .. } = &mut self.all[id as usize];
        writer.take().inspect(|_| self.written.remove(tile, id))
    }
}
