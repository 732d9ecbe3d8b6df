//! The partition of the bytes seen so far into disjoint pieces, and its cutting and merging.

mod grouped;

use std::hash::BuildHasher;
use std::mem;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

pub(super) use self::grouped::WIDE;
use super::groups::Group;
use super::history::History;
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
    tiles: Vec<Tile>,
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
    #[inline(always)]
    pub fn history(&mut self, link: Link) -> (&mut History, &mut usize) {
        (&mut self.slots[link.piece() as usize].history, &mut self.load)
    }

    /// Gives the history of each piece and group that has bytes in `tile`.
    pub fn histories(&self, tile: &Tile, each: &mut impl FnMut(&History)) {
        self.overlapping(tile, |piece| {
            each(&self.slots[piece as usize].history);
            self.groups.get(&piece).inspect(|group| group.histories(tile, each));
        });
    }

    /// Makes `links` the pieces whose union is exactly `tile`, unless they still are. False
    /// if the tile is a case for [`Pieces::use_any`].
    #[inline]
    pub fn resolve(&mut self, tile: &Tile, links: &mut Links) -> bool {
        let current = |link: &Link| {
            self.slots.get(link.piece() as usize).is_some_and(|it| it.version == link.version())
        };
        !links.is_empty() && links.iter().all(current) || self.relink(tile, links)
    }

    #[inline(never)]
    fn relink(&mut self, tile: &Tile, links: &mut Links) -> bool {
        if links[..] == GROUPED {
            return false;
        }
        links.clear();
        if tile.is_contiguous() && self.is_vacant(tile) {
            links.push(self.add(*tile, History::default()));
            return true;
        }
        let mut found = self.find(tile);
        let is_plain = found.iter().all(|&piece| {
            let slot = &self.slots[piece as usize];
            !slot.is_group && (!slot.history.is_long() || self.tiles[piece as usize] == *tile)
        });
        if !is_plain {
            found.clear();
        } else if found.is_empty() {
            links.push(self.add(*tile, History::default()));
        } else {
            let capacity = links.capacity();
            for piece in found.drain(..) {
                self.cut(piece, tile, |link| links.push(link));
            }
            let covered: usize =
                links.iter().map(|link| self.tiles[link.piece() as usize].area()).sum();
            if covered < tile.area() {
                self.fill_gaps(tile, &mut found, links);
            }
            self.load += (links.capacity() - capacity) / 12;
        }
        self.found = found;
        is_plain
    }

    /// Replaces a piece that straddles the edge of `by` with parts that do not, and gives those
    /// inside.
    fn cut(&mut self, piece: PieceId, by: &Tile, mut inside: impl FnMut(Link)) {
        let tile = self.tiles[piece as usize];
        let mut straddles = false;
        if tile != *by {
            tile.cut(by, &mut |_, side| straddles |= side == Side::Outside);
        }
        if !straddles {
            return inside(Link::new(piece, self.slots[piece as usize].version));
        }
        let (wide_reads, history) = (self.slots[piece as usize].wide_reads, self.remove(piece));
        tile.cut(by, &mut |part, side| {
            let link = self.add(part, history.clone());
            self.slots[link.piece() as usize].wide_reads = wide_reads;
            if side == Side::Inside {
                inside(link);
            }
        });
    }

    /// Adds pieces for the bytes of `tile` that have none.
    fn fill_gaps(&mut self, tile: &Tile, found: &mut Vec<PieceId>, links: &mut Links) {
        self.regions.push(*tile);
        while let Some(region) = self.regions.pop() {
            self.overlapping(&region, |piece| found.push(piece));
            if found.is_empty() {
                links.push(self.add(region, History::default()));
                continue;
            }
            // As in quicksort, a pivot at random keeps the depth logarithmic.
            let pivot = found[FxBuildHasher.hash_one(region) as usize % found.len()];
            found.clear();
            region.cut(&self.tiles[pivot as usize], &mut |part, side| {
                if side == Side::Outside {
                    self.regions.push(part);
                }
            });
        }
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
    pub fn merge(&mut self, tile: Tile, links: &mut Links) {
        let mut history = History::default();
        // Backwards, so that the slots are reused in address order.
        for link in mem::take(links).iter().rev() {
            history = self.remove(link.piece());
        }
        links.push(self.add(tile, history));
    }

    pub fn forget(&mut self, tile: &Tile) {
        let mut found = self.find(tile);
        while let Some(piece) = found.pop() {
            let old = self.tiles[piece as usize];
            if self.slots[piece as usize].is_group {
                if old.shared_area(tile) < old.area() {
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
                    self.add(part, history.clone());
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
                self.tiles.swap(kept, at);
                kept += 1;
            }
        }
        self.keep_unindexed(kept, capacity.max(2 * kept));
        self.load = load;
        for at in 0..kept {
            self.slots[at].version = 0;
            self.load += 1 + self.slots[at].history.load();
            self.index(at as PieceId, self.tiles[at]);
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
        trim(&mut self.tiles, slots, capacity);
        trim(&mut self.free, 0, capacity);
        trim(&mut self.found, 0, capacity);
        trim(&mut self.regions, 0, capacity);
        self.spans.clear(capacity);
        self.strided.clear();
        self.load = 0;
    }

    /// A short cut for new contiguous bytes. Says no if a strided piece is merely near.
    #[inline(always)]
    fn is_vacant(&mut self, tile: &Tile) -> bool {
        let mut vacant = self.spans.move_to(tile.start).is_none_or(|next| next >= tile.end());
        if vacant {
            self.strided.near(tile, &mut |_| vacant = false);
        }
        vacant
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
        self.strided.near(tile, &mut |piece| {
            if self.tiles[piece as usize].overlaps(tile) {
                each(piece);
            }
        });
    }

    #[inline(always)]
    fn add(&mut self, tile: Tile, history: History) -> Link {
        self.load += history.load();
        let link = if let Some(piece) = self.free.pop() {
            let slot = &mut self.slots[piece as usize];
            slot.history = history;
            self.tiles[piece as usize] = tile;
            Link::new(piece, slot.version)
        } else {
            let piece = self.slots.len() as PieceId;
            self.slots.push(Slot { history, ..Slot::default() });
            self.tiles.push(tile);
            self.load += 1;
            Link::new(piece, 0)
        };
        self.index(link.piece(), tile);
        link
    }

    #[inline(always)]
    fn index(&mut self, piece: PieceId, tile: Tile) {
        if tile.is_contiguous() {
            self.spans.insert(tile.start..tile.end(), piece);
        } else {
            self.load += self.strided.insert(&tile, piece);
        }
    }

    fn remove(&mut self, piece: PieceId) -> History {
        let tile = &self.tiles[piece as usize];
        if tile.is_contiguous() {
            self.spans.remove(tile.start);
        } else {
            self.strided.remove(tile, piece);
        }
        let slot = &mut self.slots[piece as usize];
        (slot.version, slot.wide_reads) = (slot.version + 1, 0);
        // A slot that has run out of versions waits for the next collection.
        if slot.version != u32::MAX {
            self.free.push(piece);
        }
        mem::take(&mut slot.history)
    }
}
