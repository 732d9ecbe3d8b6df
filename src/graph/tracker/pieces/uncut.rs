//! What overlays ask of the pieces beneath them, which they do not cut.

use super::{Link, Links, Pieces};
use crate::graph::tile::Tile;
use crate::graph::tracker::TaskRef;
use crate::graph::tracker::groups::{Use, Visit};
use crate::graph::tracker::history::History;

/// A read of more pieces than this cuts them whatever its dimensions, so that they can be grouped.
const MOST_UNCUT: usize = 1024;

impl Pieces {
    /// Makes `links` the pieces that overlap `tile`, if a read of it had better leave them as they are:
    /// they do not make it up exactly, and are no more than a block's neighbours on all sides, with room
    /// for some fragments. Otherwise it empties `links` and gives false.
    pub fn link_uncut(&mut self, tile: &Tile, links: &mut Links) -> bool {
        links.clear();
        if tile.is_contiguous() {
            return false;
        }
        let mut found = self.find(tile);
        let inside = |area, &piece| {
            let own = self.tile(piece);
            tile.contains(&own).then(|| area + own.area())
        };
        if found.len() <= MOST_UNCUT.min(8 << (2 * tile.dims.len()))
            && found.iter().all(|&piece| !self.slots[piece as usize].is_group)
            && found.iter().try_fold(0, inside) != Some(tile.area())
        {
            let capacity = links.capacity();
            links.extend(found.iter().map(|&it| Link::new(it, self.slots[it as usize].version)));
            self.load += (links.capacity() - capacity) / 12;
        }
        found.clear();
        self.found = found;
        !links.is_empty()
    }

    pub fn writers(&self, links: &Links) -> impl Iterator<Item = TaskRef> {
        links.iter().filter_map(|link| self.slots[link.piece() as usize].history.writer())
    }

    /// Voids the links to the pieces that overlap `tile`, so that their shapes find a new overlay there.
    pub fn unlink(&mut self, tile: &Tile) {
        let mut found = self.find(tile);
        for piece in found.drain(..) {
            let slot = &self.slots[piece as usize];
            if slot.version < super::LAST_VERSION {
                self.slots[piece as usize].version += 1;
            } else {
                let part = self.take_part(piece);
                self.add_part(part);
            }
        }
        self.found = found;
    }

    /// [`Pieces::histories`], to change them.
    pub fn histories_mut(&mut self, tile: &Tile, each: &mut impl FnMut(&Tile, &mut History)) {
        let mut found = self.find(tile);
        for piece in found.drain(..) {
            each(&self.tile(piece), &mut self.slots[piece as usize].history);
            self.groups.get_mut(&piece).into_iter().for_each(|it| it.histories_mut(tile, each));
        }
        self.found = found;
    }

    /// Drops the pieces that overlap `tile` and order nothing, and those that the task overwrites. True
    /// if no piece overlaps it then.
    pub fn drop_superseded(&mut self, tile: &Tile, how: Use, visit: &Visit<'_>) -> bool {
        let (mut found, mut is_vacant) = (self.find(tile), true);
        for piece in found.drain(..) {
            let (task, progress) = (visit.task, visit.progress);
            let is_superseded = how != Use::Read && tile.contains(&self.tile(piece))
                || self.slots[piece as usize].history.is_spent(task, progress)
                    && self.groups.get_mut(&piece).is_none_or(|it| it.is_spent(task, progress));
            if is_superseded {
                self.take_part(piece);
            }
            is_vacant &= is_superseded;
        }
        self.found = found;
        is_vacant
    }
}
