//! Uses that are kept whole, over the partition, because cutting it for them would cost too much.
//!
//! An *overlay* is a tile with users of its own. It may overlap pieces and other overlays, and the
//! submit order of their users says who came last. Two kinds of use stay in one:
//!
//! - A read that would cut a few pieces, such as that of a block with its halo. Cuts would leave
//!   each block of `d` dimensions in `3^d` pieces, and its reader would visit `5^d`.
//! - A use whose stride is unrelated to those of the pieces, which would be cut row by row.
//!
//! Every shape that overlaps a used overlay has an overlay too, so that it finds those users, but its
//! own uses go to the partition if they can. A use that overlaps a *written* overlay never can. So no
//! piece has a later writer than an overlay above it, and pieces need not know about overlays.

mod writers;

use std::mem;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::groups::{Use, Visit};
use super::history::History;
use super::pieces::{Links, Pieces};
use super::{MERGE_ABOVE, Progress, Strided, TaskRef};
use crate::graph::tile::{Side, Tile};

pub(super) type OverlayId = u32;
type Ids = SmallVec<[OverlayId; 8]>;

/// The memory of an overlay, in units of load.
const OVERLAY_LOAD: usize = 4;

struct Overlay {
    tile: Tile,
    /// Some of its bytes may have been written since, through other overlays.
    writer: Option<TaskRef>,
    /// It names no writer. A writer of some of the bytes follows these readers, and they stay listed.
    readers: History,
    /// Whether it is in [`Overlays::read`].
    is_read: bool,
    /// The `seq` of the last task that wrote this very tile, which follows all earlier users of its
    /// bytes.
    last_write: u64,
    /// The pieces that make up the tile, or those that its reads leave uncut. Either may be stale.
    links: Links,
    beneath: Links,
    /// Whether `links` may have pieces where the `beneath` of a neighbour has found none.
    has_new_pieces: bool,
    /// The read overlays that overlapped it in `epoch`, and whether each lies within it.
    neighbours: Vec<(OverlayId, bool)>,
    epoch: u64,
}

#[derive(Default)]
pub(super) struct Overlays {
    all: Vec<Overlay>,
    by_tile: FxHashMap<Tile, OverlayId>,
    /// Those that may have readers, and those that have a writer.
    read: Strided,
    written: Strided,
    /// Rises with each addition to `read`.
    epoch: u64,
}

impl Overlays {
    #[inline]
    fn get(&mut self, id: OverlayId) -> &mut Overlay {
        &mut self.all[id as usize]
    }

    /// Those in `index` that overlap `tile`.
    fn find(&self, index: &Strided, tile: &Tile) -> Ids {
        let mut found = Ids::new();
        index.near(tile, &mut |id| {
            found.extend(self.all[id as usize].tile.overlaps(tile).then_some(id))
        });
        found
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether one that has users overlaps `tile`.
    #[inline]
    pub fn meet(&self, tile: &Tile) -> bool {
        !self.is_empty() && self.search(tile)
    }

    #[inline(never)]
    fn search(&self, tile: &Tile) -> bool {
        let mut meets = false;
        for index in [&self.read, &self.written] {
            index.near(tile, &mut |id| meets = meets || self.all[id as usize].tile.overlaps(tile));
        }
        meets
    }

    /// The overlay for the uses of `tile`.
    pub fn of(&mut self, tile: &Tile, pieces: &mut Pieces) -> OverlayId {
        self.by_tile.get(tile).copied().unwrap_or_else(|| {
            let id = self.add(*tile, pieces);
            self.by_tile.insert(*tile, id);
            id
        })
    }

    fn add(&mut self, tile: Tile, pieces: &mut Pieces) -> OverlayId {
        let (writer, readers, is_read, last_write, links, beneath, neighbours, epoch) =
            Default::default();
        self.all.push(Overlay {
            tile,
            writer,
            readers,
            is_read,
            last_write,
            links,
            beneath,
            has_new_pieces: false,
            neighbours,
            epoch,
        });
        pieces.add_load(OVERLAY_LOAD);
        self.all.len() as OverlayId - 1
    }

    /// Enters the task as a user of the tile of overlay `id`.
    pub fn enter(&mut self, id: OverlayId, pieces: &mut Pieces, how: Use, visit: &mut Visit<'_>) {
        if how != Use::Read {
            self.follow_readers(id, visit);
        }
        let written = self.written_over(id, pieces, visit);
        if !(written.is_empty() && self.enter_by_links(id, pieces, how, visit)) {
            self.enter_by_search(id, written, pieces, how, visit);
        }
        if how != Use::Read {
            self.get(id).last_write = visit.task.seq;
            if mem::take(&mut self.get(id).has_new_pieces) {
                for (other, _) in self.get(id).neighbours.clone() {
                    self.get(other).beneath.clear();
                }
            }
        }
        pieces.add_load(mem::take(&mut visit.load));
    }

    /// Enters a use that overlaps no written overlay. False if the pieces cannot cover its tile cheaply.
    fn enter_by_links(
        &mut self,
        id: OverlayId,
        pieces: &mut Pieces,
        how: Use,
        visit: &mut Visit<'_>,
    ) -> bool {
        let Overlay { tile, links, beneath, has_new_pieces, last_write, .. } = self.get(id);
        if !pieces.is_linked(links) {
            if how == Use::Read && (pieces.is_linked(beneath) || pieces.link_uncut(tile, beneath)) {
                pieces.writers(beneath).for_each(|writer| visit.follow(writer, true));
                self.add_reader(id, pieces, visit);
                return true;
            }
            *has_new_pieces = true;
            pieces.relink(tile, links);
        }
        let is_entered = pieces.use_any(tile, links, how, visit);
        if how != Use::Read && *last_write == 0 && tile.is_box() {
            pieces.merge_first_write(tile, links);
        }
        is_entered
    }

    fn add_reader(&mut self, id: OverlayId, pieces: &mut Pieces, visit: &mut Visit<'_>) {
        visit.read(&mut self.get(id).readers);
        self.list_as_read(id, pieces);
    }

    fn list_as_read(&mut self, id: OverlayId, pieces: &mut Pieces) {
        let Overlay { tile, is_read, .. } = &mut self.all[id as usize];
        if !mem::replace(is_read, true) {
            pieces.add_load(self.read.insert(tile, id));
            pieces.unlink(tile);
            self.epoch += 1;
        }
    }

    /// Gives its readers, and leaves it none.
    fn take_readers(&mut self, id: OverlayId) -> History {
        let Overlay { tile, is_read, readers, beneath, .. } = &mut self.all[id as usize];
        beneath.clear();
        if mem::take(is_read) {
            self.read.remove(tile, id);
        }
        mem::take(readers)
    }

    /// Gives a writer of overlay `id` those who have read some of its bytes through an overlay.
    fn follow_readers(&mut self, id: OverlayId, visit: &mut Visit<'_>) {
        let mut neighbours = mem::take(&mut self.get(id).neighbours);
        let Overlay { ref tile, last_write, epoch, .. } = self.all[id as usize];
        if epoch != self.epoch {
            let capacity = neighbours.capacity();
            let is_within = |other: OverlayId| tile.contains(&self.all[other as usize].tile);
            neighbours.clear();
            neighbours
                .extend(self.find(&self.read, tile).into_iter().map(|it| (it, is_within(it))));
            visit.load += (neighbours.capacity() - capacity) / 12;
        }
        // Among many neighbours, those that are no longer read would slow every later write.
        let are_many = neighbours.len() > MERGE_ABOVE;
        neighbours.retain(|&(other, is_within)| {
            let readers = &mut self.get(other).readers;
            if readers.has_many_after(last_write) {
                visit.condense(readers);
            }
            let followed = readers.readers_after(last_write).map(|it| visit.follow(it, false));
            let is_dropped = followed.count() == 0 && is_within && are_many;
            if is_dropped {
                self.take_readers(other);
            }
            !is_dropped
        });
        (self.get(id).neighbours, self.get(id).epoch) = (neighbours, self.epoch);
    }

    /// Gives the tile, the writer and the readers of each overlay that overlaps `tile` and has users.
    pub fn histories(&self, tile: &Tile, each: &mut impl FnMut(&Tile, Option<TaskRef>, &History)) {
        let unread = self.find(&self.written, tile).into_iter();
        let unread = unread.filter(|&id| !self.all[id as usize].is_read);
        for id in self.find(&self.read, tile).into_iter().chain(unread) {
            let Overlay { tile, writer, readers, .. } = &self.all[id as usize];
            each(tile, *writer, readers);
        }
    }

    /// Takes the bytes of `tile` out of every overlay.
    pub fn forget(&mut self, tile: &Tile, pieces: &mut Pieces) {
        for id in self.find(&self.read, tile).into_iter().chain(self.find(&self.written, tile)) {
            let (readers, writer) = (self.take_readers(id), self.take_writer(id));
            if writer.is_some() || !readers.is_empty() {
                { self.get(id).tile }.cut(tile, &mut |part, side| {
                    if side == Side::Outside {
                        let id = self.add(part, pieces);
                        self.restore(id, writer, readers.clone(), pieces);
                    }
                });
            }
        }
    }

    /// Gives a new overlay its users.
    fn restore(
        &mut self,
        id: OverlayId,
        writer: Option<TaskRef>,
        readers: History,
        pieces: &mut Pieces,
    ) {
        if let Some(writer) = writer {
            self.set_writer(id, writer, pieces);
        }
        if !readers.is_empty() {
            pieces.add_load(readers.load());
            self.get(id).readers = readers;
            self.list_as_read(id, pieces);
        }
    }

    /// Drops the overlays that order nothing and renumbers the rest. It comes after the pieces have
    /// been collected.
    pub fn collect(&mut self, pieces: &mut Pieces, progress: &impl Progress) {
        let mut all = (0..self.all.len() as OverlayId).collect();
        self.drop_spent_writers(&mut all, pieces, None, progress);
        for Overlay { tile, writer, mut readers, .. } in mem::take(self).all {
            readers.prune(None, progress);
            readers.shrink();
            if writer.is_some() || !readers.is_empty() {
                let id = self.add(tile, pieces);
                self.by_tile.insert(tile, id);
                self.restore(id, writer, readers, pieces);
            }
        }
    }
}
