//! The partition of the bytes seen so far into disjoint pieces, and its cutting and merging.

mod grouped;
mod uncut;

use std::hash::BuildHasher;
use std::mem;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

pub(super) use self::grouped::WIDE;
use super::groups::Group;
use super::history::History;
use super::overlays::OverlayId;
use super::stored::{Boxes, Outline};
use super::{Depend, Progress, Spans, Strided, TaskRef};
use crate::graph::tile::{Side, Tile};

/// The index of a piece's slot.
pub(super) type PieceId = u32;

/// A piece, for as long as its slot keeps this version.
///
/// One word, because loading two fresh half-word stores at once waits for every earlier store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link(u64);

impl Link {
    pub const NONE: Self = Self(u64::MAX);

    #[inline]
    fn new(piece: PieceId, version: u32) -> Self {
        Self(u64::from(version) << 32 | u64::from(piece))
    }

    #[inline]
    fn piece(self) -> PieceId {
        self.0 as PieceId
    }

    #[inline]
    fn version(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The pieces that make up a shape. Empty before its first use.
pub(super) type Links = SmallVec<[Link; 2]>;

/// The links of a shape that met a group at its last use, which spares it the search for pieces.
const GROUPED: [Link; 2] = [Link::NONE; 2];

pub(super) fn is_grouped(links: &Links) -> bool {
    links[..] == GROUPED
}

/// The links of a shape whose uses go through an overlay.
pub(super) fn overlaid(overlay: OverlayId) -> Links {
    [Link::NONE, Link::new(overlay, 0)].into()
}

/// The inverse of [`overlaid`].
#[inline]
pub(super) fn overlay_in(links: &Links) -> Option<OverlayId> {
    match links[..] {
        [Link::NONE, link] if link != Link::NONE => Some(link.piece()),
        _ => None,
    }
}

/// A slot whose piece has this version is not used again before the next collection.
const LAST_VERSION: u32 = u32::MAX - 1;

/// What the use of a known shape touches of a piece.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    /// Empty in a free slot.
    history: History,
    version: u32,
    /// The wide reads of it since it was written.
    wide_reads: u8,
    is_group: bool,
}

const _: () = assert!(size_of::<Slot>() == 64);

#[derive(Default)]
pub(super) struct Pieces {
    slots: Vec<Slot>,
    /// The bytes of the piece in each slot.
    outlines: Vec<Outline>,
    boxes: Boxes,
    /// What is in the slots that are groups.
    groups: FxHashMap<PieceId, Box<Group>>,
    free: Vec<PieceId>,
    spans: Spans,
    strided: Strided,
    /// What survived the last collection plus what was allocated since, in units of about 100
    /// bytes. Freeing does not lower it, so copying a long list of finished readers from piece to
    /// piece soon brings on the collection that prunes it.
    load: usize,
    /// Scratch space, empty between calls.
    found: Vec<PieceId>,
    regions: Vec<Tile>,
}

impl Pieces {
    #[inline]
    pub fn load(&self) -> usize {
        self.load
    }

    #[inline]
    pub fn add_load(&mut self, load: usize) {
        self.load += load;
    }

    #[inline]
    fn tile(&self, piece: PieceId) -> Tile {
        self.boxes.load(piece as usize, &self.outlines[piece as usize])
    }

    #[inline]
    fn lend<'a>(&'a self, piece: PieceId, room: &'a mut Tile) -> &'a Tile {
        self.boxes.lend(piece as usize, &self.outlines[piece as usize], room)
    }

    #[inline]
    pub fn read(
        &mut self,
        link: Link,
        task: TaskRef,
        progress: &impl Progress,
        depend: &mut impl Depend,
    ) {
        self.slots[link.piece() as usize].history.read(task, progress, &mut self.load, depend);
    }

    #[inline]
    pub fn write(&mut self, link: Link, task: TaskRef, also_reads: bool, depend: &mut impl Depend) {
        self.slots[link.piece() as usize].history.write(task, also_reads, depend);
    }

    /// The one piece that `links` names, if it is still there.
    #[inline(always)]
    pub fn lone(&self, links: &Links) -> Option<(Link, &History)> {
        let [link] = *(!links.spilled()).then(|| links.as_slice())? else { return None };
        let slot = self.slots.get(link.piece() as usize)?;
        (slot.version == link.version()).then_some((link, &slot.history))
    }

    /// The history of a piece that is still there, and the load.
    #[inline]
    pub fn history(&mut self, link: Link) -> (&mut History, &mut usize) {
        (&mut self.slots[link.piece() as usize].history, &mut self.load)
    }

    /// Gives the history of each piece and group that has bytes in `tile`.
    pub fn histories(&self, tile: &Tile, each: &mut impl FnMut(&Tile, &History)) {
        self.overlapping(tile, |piece| {
            each(&self.tile(piece), &self.slots[piece as usize].history);
            self.groups.get(&piece).inspect(|group| group.histories(tile, each));
        });
    }

    /// Whether `links` names pieces, which are all still there.
    #[inline]
    pub fn is_linked(&self, links: &Links) -> bool {
        let current = |link: &Link| {
            self.slots.get(link.piece() as usize).is_some_and(|it| it.version == link.version())
        };
        !links.is_empty() && links.iter().all(current)
    }

    /// Makes `links` the pieces whose union is exactly `tile`. False if the tile is a case for
    /// [`Pieces::use_any`].
    #[inline(never)]
    pub fn relink(&mut self, tile: &Tile, links: &mut Links) -> bool {
        if is_grouped(links) {
            return false;
        }
        links.clear();
        let mut found = self.find(tile);
        let mut is_plain = found.iter().all(|&piece| {
            let slot = &self.slots[piece as usize];
            !slot.is_group && (!slot.history.is_long() || self.tile(piece) == *tile)
        }) && self.are_cut_cheaply(&found, tile);
        if !is_plain {
            found.clear();
        } else if found.is_empty() {
            links.push(self.add(tile, History::default()));
        } else {
            let (capacity, mut covered) = (links.capacity(), 0);
            for piece in found.drain(..) {
                covered += self.cut(piece, tile, links);
            }
            is_plain = covered == tile.area() || self.fill_gaps(tile, &mut found, links);
            self.load += (links.capacity() - capacity) / 12;
        }
        self.found = found;
        is_plain
    }

    /// Whether `tile` cuts these pieces, and the parts of those that are groups, into few parts each.
    fn are_cut_cheaply(&self, pieces: &[PieceId], tile: &Tile) -> bool {
        let room = &mut Tile::span(0, 1);
        tile.is_contiguous()
            || pieces.iter().all(|piece| {
                let own = self.lend(*piece, room);
                own.is_cut_cheaply_by(tile)
                    && (!self.slots[*piece as usize].is_group
                        || tile.contains(own)
                        || self.groups[piece].is_cut_cheaply_by(tile))
            })
    }

    /// Replaces a piece that straddles the edge of `by` with parts that do not. Adds those inside to
    /// `links`, and gives their area.
    fn cut(&mut self, piece: PieceId, by: &Tile, links: &mut Links) -> usize {
        let tile = self.tile(piece);
        if by.contains(&tile) {
            links.push(Link::new(piece, self.slots[piece as usize].version));
            return tile.area();
        }
        let (wide_reads, history) = (self.slots[piece as usize].wide_reads, self.remove(piece));
        let mut area = 0;
        tile.cut(by, &mut |part, side| {
            let link = self.add(&part, history.clone());
            self.slots[link.piece() as usize].wide_reads = wide_reads;
            if side == Side::Inside {
                links.push(link);
                area += part.area();
            }
        });
        area
    }

    /// Adds pieces for the bytes of `tile` that have none, and adds them to `links`. If those between
    /// pieces of unrelated strides would be many, it empties `links` instead and gives false.
    fn fill_gaps(&mut self, tile: &Tile, found: &mut Vec<PieceId>, links: &mut Links) -> bool {
        self.regions.push(*tile);
        while let Some(region) = self.regions.pop() {
            self.overlapping(&region, |piece| found.push(piece));
            if found.is_empty() {
                links.push(self.add(&region, History::default()));
                continue;
            }
            // As in quicksort, a pivot at random keeps the depth logarithmic.
            let pivot = self.tile(found[FxBuildHasher.hash_one(region) as usize % found.len()]);
            found.clear();
            if !region.is_cut_cheaply_by(&pivot) {
                self.regions.clear();
                links.clear();
                return false;
            }
            region.cut(&pivot, &mut |part, side| {
                if side == Side::Outside {
                    self.regions.push(part);
                }
            });
        }
        true
    }

    /// Whether the pieces have the same history, once finished tasks are left out.
    ///
    /// Looks only when the first piece is due for pruning, which spreads the cost over its readers.
    #[inline(never)]
    pub fn have_converged(
        &mut self,
        links: &[Link],
        current: TaskRef,
        progress: &impl Progress,
    ) -> bool {
        self.slots[links[0].piece() as usize].history.is_full()
            && self.are_alike(links, current, progress)
    }

    fn are_alike(
        &mut self,
        links: &[Link],
        current: TaskRef,
        progress: &(impl Progress + ?Sized),
    ) -> bool {
        let first = links[0].piece() as usize;
        links.iter().all(|link| {
            self.slots[link.piece() as usize].history.prune(Some(current), progress);
            self.slots[link.piece() as usize].history == self.slots[first].history
        })
    }

    /// Replaces the pieces of `tile`, which have the same history, with one.
    #[inline(never)]
    pub fn merge(&mut self, tile: &Tile, links: &mut Links) {
        let mut history = History::default();
        // Backwards, so that the slots are reused in address order.
        for link in mem::take(links).iter().rev() {
            history = self.remove(link.piece());
        }
        links.push(self.add(tile, history));
    }

    /// Merges the pieces of a box that has just been written for the first time. They are what is left
    /// of earlier cuts, since the reads of boxes make none.
    pub fn merge_first_write(&mut self, tile: &Tile, links: &mut Links) {
        if links.len() > 1 && self.is_linked(links) {
            self.merge(tile, links);
        }
    }

    /// A short cut for [`Pieces::forget`], if `bytes` are one piece. It gives their history.
    #[inline]
    pub fn take_history(&mut self, bytes: &Range<usize>) -> Option<History> {
        let slot = &mut self.slots[self.spans.exact(bytes)? as usize];
        (!slot.is_group).then(|| mem::take(&mut slot.history))
    }

    pub fn forget(&mut self, tile: &Tile) {
        let mut found = self.find(tile);
        while let Some(piece) = found.pop() {
            let old = self.tile(piece);
            if self.slots[piece as usize].is_group {
                if !tile.contains(&old) {
                    self.dissolve(piece, tile, &mut found);
                    continue;
                }
                self.flatten(piece);
            }
            if old == *tile {
                // An allocator soon hands out the same bytes again, and their shape stays linked.
                self.slots[piece as usize].history = History::default();
                continue;
            }
            let history = self.remove(piece);
            old.cut(tile, &mut |part, side| {
                if side == Side::Outside {
                    self.add(&part, history.clone());
                }
            });
        }
        self.found = found;
    }

    /// Drops the pieces that order nothing and renumbers the rest, which voids every link.
    /// Keeps room for `capacity` pieces.
    pub fn collect(&mut self, progress: &impl Progress, capacity: usize) {
        let (mut kept, mut groups, mut load) = (0, mem::take(&mut self.groups), 0);
        for at in 0..self.slots.len() {
            let Slot { history, is_group, .. } = &mut self.slots[at];
            if mem::take(is_group)
                && let Some(mut group) = groups.remove(&(at as PieceId))
                && let Some(its_load) = group.prune(progress)
            {
                self.groups.insert(kept as PieceId, group);
                (*is_group, load) = (true, load + its_load);
            }
            history.prune(None, progress);
            if !history.is_empty() || *is_group {
                history.shrink();
                self.slots.swap(kept, at);
                self.outlines[kept] = self.outlines[at];
                if self.outlines[at].is_box() {
                    self.boxes.store(kept, &self.tile(at as PieceId));
                }
                kept += 1;
            }
        }
        self.keep_unindexed(kept, capacity.max(2 * kept));
        self.load = load;
        for at in 0..kept {
            self.slots[at].version = 0;
            self.load += 1 + self.slots[at].history.load();
            match self.outlines[at] {
                Outline { start, bytes, stride: 0, .. } => {
                    self.spans.insert(start..start + bytes, at as PieceId)
                }
                _ => self.index(at as PieceId, &self.tile(at as PieceId)),
            }
        }
    }

    /// Drops every piece, and the room for more than `capacity`.
    pub fn clear(&mut self, capacity: usize) {
        self.keep_unindexed(0, capacity);
        self.groups = FxHashMap::default();
    }

    fn keep_unindexed(&mut self, slots: usize, capacity: usize) {
        fn trim<T>(items: &mut Vec<T>, len: usize, capacity: usize) {
            items.truncate(len);
            items.shrink_to(capacity);
        }
        trim(&mut self.slots, slots, capacity);
        trim(&mut self.outlines, slots, capacity);
        self.boxes.trim(slots, capacity);
        trim(&mut self.free, 0, capacity);
        trim(&mut self.found, 0, capacity);
        trim(&mut self.regions, 0, capacity / 4);
        self.spans.clear(capacity);
        self.strided.clear();
        self.load = 0;
    }

    /// A short cut for a new shape of contiguous bytes that have no piece. It declines if a strided
    /// piece is merely near.
    #[inline]
    pub fn link_vacant(&mut self, start: usize, bytes: usize, links: &mut Links) -> bool {
        let mut is_vacant = self.spans.move_to(start).is_none_or(|next| next >= start + bytes);
        if is_vacant && !self.strided.is_unused() {
            self.strided.near(&Tile::span(start, bytes), &mut |_| is_vacant = false);
        }
        if is_vacant {
            links.push(self.add(&Tile::span(start, bytes), History::default()));
        }
        is_vacant
    }

    /// The pieces that overlap `tile`, in the scratch list, which the caller puts back.
    #[inline]
    fn find(&mut self, tile: &Tile) -> Vec<PieceId> {
        let mut found = mem::take(&mut self.found);
        self.spans.move_to(tile.start);
        self.overlapping(tile, |piece| found.push(piece));
        found
    }

    #[inline]
    fn overlapping(&self, tile: &Tile, mut each: impl FnMut(PieceId)) {
        self.spans.overlapping(tile, &mut each);
        let room = &mut Tile::span(0, 1);
        self.strided.near(tile, &mut |piece| {
            if self.lend(piece, room).overlaps(tile) {
                each(piece);
            }
        });
    }

    #[inline(always)]
    fn add(&mut self, tile: &Tile, history: History) -> Link {
        self.load += history.load();
        let link = if let Some(piece) = self.free.pop() {
            let slot = &mut self.slots[piece as usize];
            slot.history = history;
            self.outlines[piece as usize] = self.boxes.store(piece as usize, tile);
            Link::new(piece, slot.version)
        } else {
            let piece = self.slots.len() as PieceId;
            self.slots.push(Slot { history, ..Slot::default() });
            self.outlines.push(self.boxes.store(piece as usize, tile));
            self.load += 1;
            Link::new(piece, 0)
        };
        self.index(link.piece(), tile);
        link
    }

    #[inline]
    fn index(&mut self, piece: PieceId, tile: &Tile) {
        if tile.is_contiguous() {
            self.spans.insert(tile.start..tile.end(), piece);
        } else {
            self.load += self.strided.insert(tile, piece);
        }
    }

    fn remove(&mut self, piece: PieceId) -> History {
        match self.outlines[piece as usize] {
            Outline { start, stride: 0, .. } => self.spans.remove(start),
            _ => self.strided.remove(&self.tile(piece), piece),
        }
        let slot = &mut self.slots[piece as usize];
        (slot.version, slot.wide_reads) = (slot.version + 1, 0);
        if slot.version <= LAST_VERSION {
            self.free.push(piece);
        }
        mem::take(&mut slot.history)
    }
}
