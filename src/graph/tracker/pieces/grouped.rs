//! The uses that meet a group, or a long list of readers that a cut would copy.
//!
//! A topmost group takes the place of its pieces in the partition, and has a slot like one. No shape
//! keeps a link to it, so the path for known shapes never meets it.

use std::mem;

use super::{GROUPED, Link, Links, PieceId, Pieces};
use crate::graph::tile::Tile;
use crate::graph::tracker::groups::{Part, Use, Visit, gather};
use crate::graph::tracker::{MERGE_ABOVE, Progress, TaskRef, Threshold};

/// A read of more pieces than this is *wide*.
pub(in crate::graph::tracker) const WIDE: Threshold = Threshold::new(16, 3);
/// Grouping a piece costs about as much as this many wide reads of it, so those come first.
const READS_BEFORE_GROUPING: Threshold = Threshold::new(8, 2);

impl Pieces {
    /// Enters the task as a user of `tile`. It leaves in `links` the pieces that make up the tile, unless
    /// it has met a group. False, with nothing entered, if cutting the pieces for it is too dear.
    #[inline(never)]
    pub fn use_any(
        &mut self,
        tile: &Tile,
        links: &mut Links,
        how: Use,
        visit: &mut Visit<'_>,
    ) -> bool {
        let straddlers = match self.is_linked(links) {
            true => Some(Vec::new()),
            false => self.open(tile, links, visit),
        };
        let Some(straddlers) = straddlers else { return false };
        for &piece in &straddlers {
            let group = self.groups.get_mut(&piece).expect("only groups are left uncut");
            group.use_some(&mut self.slots[piece as usize].history, tile, how, visit);
        }
        let mut is_plain = straddlers.is_empty();
        if how == Use::Read {
            if is_plain && self.have_groups_converged(links, visit.task, visit.progress) {
                self.merge(tile, links);
            } else if links.len() > WIDE.get() && self.count_wide_read(links) {
                self.regroup(is_plain.then_some(*tile), links);
            }
        }
        for link in links.iter() {
            let slot = &mut self.slots[link.piece() as usize];
            match (slot.is_group, how) {
                (false, Use::Read) => visit.read(&mut slot.history),
                (false, Use::Write { also_reads }) => visit.write(&mut slot.history, also_reads),
                (true, _) => {
                    let group = self.groups.get_mut(&link.piece()).expect("it is a group");
                    group.use_all(&mut slot.history, how, visit);
                    match how {
                        Use::Read => is_plain = false,
                        Use::Write { .. } => self.flatten(link.piece()),
                    }
                }
            }
        }
        if !is_plain {
            *links = GROUPED.into();
        } else if how != Use::Read && links.len() > MERGE_ABOVE {
            self.merge(tile, links);
        }
        self.load += mem::take(&mut visit.load);
        true
    }

    /// Makes `links` the pieces and groups inside `tile`, and gives the groups that straddle its
    /// edge. Together they cover it. `None` if that takes too many cuts.
    fn open(
        &mut self,
        tile: &Tile,
        links: &mut Links,
        visit: &mut Visit<'_>,
    ) -> Option<Vec<PieceId>> {
        links.clear();
        let (mut found, mut straddlers) = (self.find(tile), Vec::new());
        let (mut at, mut covered, room) = (0, 0, &mut Tile::span(0, 1));
        let is_cheap = self.are_cut_cheaply(&found, tile);
        while is_cheap && let Some(&piece) = found.get(at) {
            at += 1;
            let own = self.lend(piece, room);
            let is_inside = tile.contains(own);
            let shared = if is_inside { own.area() } else { own.shared_area(tile) };
            let slot = &mut self.slots[piece as usize];
            if is_inside {
                links.push(Link::new(piece, slot.version));
            } else if !slot.is_group {
                visit.condense(&mut slot.history);
                self.cut(piece, tile, links);
            } else if self.groups[&piece].is_worn() {
                visit.condense(&mut slot.history);
                self.dissolve(piece, tile, &mut found);
                continue;
            } else {
                straddlers.push(piece);
            }
            covered += shared;
        }
        found.clear();
        let is_covered =
            is_cheap && (covered == tile.area() || self.fill_gaps(tile, &mut found, links));
        self.found = found;
        is_covered.then_some(straddlers)
    }

    /// Counts a wide read of `links` that is about to be entered. True if they are due for grouping.
    #[inline(never)]
    pub fn count_wide_read(&mut self, links: &[Link]) -> bool {
        let mut reads = 0;
        for link in links {
            let slot = &mut self.slots[link.piece() as usize];
            let is_just_written = slot.history.readers() == 0;
            slot.wide_reads = if is_just_written { 0 } else { slot.wide_reads.saturating_add(1) };
            reads += usize::from(slot.wide_reads);
        }
        reads >= READS_BEFORE_GROUPING.get() * links.len()
    }

    /// Replaces `links` with groups of them, as far as they are neighbours. `union` is their tile,
    /// if they are known to form one.
    fn regroup(&mut self, union: Option<Tile>, links: &mut Links) {
        let parts = mem::take(links).iter().map(|link| self.take_part(link.piece())).collect();
        links.extend(gather(union, parts).into_iter().map(|part| self.add_part(part)));
        self.load += links.len();
    }

    /// Whether `links` have a group among them and the same history, once finished tasks are left
    /// out. They are then all pieces. Looks only when the first group is due for pruning.
    fn have_groups_converged(
        &mut self,
        links: &[Link],
        current: TaskRef,
        progress: &dyn Progress,
    ) -> bool {
        let mut pieces = links.iter().map(|link| link.piece());
        let first = pieces.clone().find(|&piece| self.slots[piece as usize].is_group);
        let has_converged = first.is_some_and(|it| self.slots[it as usize].history.is_full())
            && pieces.all(|piece| {
                self.groups.get_mut(&piece).is_none_or(|group| group.is_spent(current, progress))
            })
            && self.are_alike(links, current, progress);
        if has_converged {
            links.iter().for_each(|link| self.flatten(link.piece()));
        }
        has_converged
    }

    /// Makes a group whose parts have nothing to add to its history one piece.
    pub(super) fn flatten(&mut self, piece: PieceId) {
        self.slots[piece as usize].is_group = false;
        self.groups.remove(&piece);
    }

    /// Replaces a group with its parts, and adds those that overlap `tile` to `found`.
    pub(super) fn dissolve(&mut self, piece: PieceId, tile: &Tile, found: &mut Vec<PieceId>) {
        let Part { history, group, .. } = self.take_part(piece);
        for part in group.expect("it is a group").dissolve(&history) {
            let overlaps = part.tile.overlaps(tile);
            found.extend(Some(self.add_part(part).piece()).filter(|_| overlaps));
        }
    }

    pub(super) fn take_part(&mut self, piece: PieceId) -> Part {
        let is_group = mem::take(&mut self.slots[piece as usize].is_group);
        let group = is_group.then(|| self.groups.remove(&piece)).flatten();
        Part { tile: self.tile(piece), history: self.remove(piece), group }
    }

    pub(super) fn add_part(&mut self, Part { tile, history, group }: Part) -> Link {
        let link = self.add(&tile, history);
        if let Some(group) = group {
            self.slots[link.piece() as usize].is_group = true;
            self.groups.insert(link.piece(), group);
        }
        link
    }
}
