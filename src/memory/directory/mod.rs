//! The directory of copies: which *places* hold a current copy of which bytes.
//!
//! A place is a memory in which tasks run, such as that of another host, and is known here only by
//! its number. Place 0 is *home*, the caller's own memory. The directory copies nothing itself: it
//! gives the [`Move`]s that are needed, and describes the state once all of them have been made, in
//! order.
//!
//! The bytes that tasks have used are cut into disjoint *pieces*. Bytes that are in no piece are at
//! home and nowhere else.
//!
//! A device may die between an order and its end. So `exec/devices` does not plan ahead: it changes
//! the holders of each [`Piece`] itself when a copy has arrived, and keeps a *status* with it.

#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::Arg;
use crate::graph::tile::{Side, Tile};
use crate::graph::tracker::{Spans, Strided};

/// The place that is the caller's own memory.
pub(crate) const HOME: usize = 0;

/// When an argument has more pieces than this, neighbours in the same state are merged.
const MERGE_ABOVE: usize = if cfg!(test) { 2 } else { 16 };

/// Sending this many bytes costs about as much as the pieces into which one row cuts another tile.
const BYTES_WORTH_A_ROW: usize = 1024;

pub(crate) type Ids = SmallVec<[u32; 4]>;

/// What the caller does with a buffer between tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Residence {
    /// It may read and write it. A wait brings it home, and drops the copies elsewhere.
    #[default]
    Home = 0,
    /// It only reads it. A wait brings it home, and the copies stay.
    Constant = 1,
    /// It leaves it to the tasks. A wait moves nothing.
    Resident = 2,
}

/// cbindgen:ignore
impl Residence {
    /// By discriminant.
    pub(crate) const ALL: [Self; 3] = [Self::Home, Self::Constant, Self::Resident];
}

/// An order to copy `tile`, given by its addresses at home, from one place to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) tile: Tile,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    place: u16,
    /// The arguments of its unfinished tasks that have the bytes.
    users: u32,
}

#[derive(Clone)]
pub(crate) struct Piece<S> {
    tile: Tile,
    /// Empty only in a free entry.
    holders: SmallVec<[Holder; 2]>,
    /// How many of the holders' users write.
    writers: u32,
    pub(crate) residence: Residence,
    /// Both parts of a piece that is cut get a copy of it.
    pub(crate) status: S,
    /// Whether a task has used it. Bytes that only the caller has had do not count in placement.
    has_been_used: bool,
    /// Whether it is in `dirty`.
    is_dirty: bool,
}

impl<S: Default + PartialEq> Piece<S> {
    fn at(place: usize, tile: Tile) -> Self {
        let holders = smallvec![Holder { place: place as u16, users: 0 }];
        Self {
            tile,
            holders,
            writers: 0,
            residence: Residence::Home,
            status: S::default(),
            has_been_used: false,
            is_dirty: false,
        }
    }

    pub(crate) fn tile(&self) -> Tile {
        self.tile
    }

    /// Those that hold a current copy.
    pub(crate) fn places(&self) -> impl Iterator<Item = usize> {
        self.holders.iter().map(|holder| holder.place.into())
    }

    pub(crate) fn is_at(&self, place: usize) -> bool {
        self.places().any(|holder| holder == place)
    }

    pub(crate) fn add_holder(&mut self, place: usize) {
        if !self.is_at(place) {
            self.holders.push(Holder { place: place as u16, users: 0 });
        }
    }

    /// Another must be left.
    pub(crate) fn remove_holder(&mut self, place: usize) {
        self.holders.retain(|holder| usize::from(holder.place) != place);
    }

    pub(crate) fn set_sole_holder(&mut self, place: usize) {
        let users = self.holder(place).map_or(0, |holder| holder.users);
        self.holders = smallvec![Holder { place: place as u16, users }];
    }

    fn holder(&mut self, place: usize) -> Option<&mut Holder> {
        self.holders.iter_mut().find(|holder| usize::from(holder.place) == place)
    }

    fn is_used(&self) -> bool {
        self.holders.iter().any(|holder| holder.users != 0)
    }

    /// Whether the two differ only in their bytes.
    fn is_like(&self, other: &Self) -> bool {
        let state = |it: &Self| (it.writers, it.residence, it.has_been_used, it.holders.len());
        state(self) == state(other)
            && self.status == other.status
            && self.holders.iter().all(|it| other.holders.contains(it))
    }

    /// Gives `to` a copy. The holders take turns to send one, and home sends only if it is the sole
    /// holder.
    fn copy(&mut self, to: usize, moves: &mut Vec<Move>) {
        if self.holder(to).is_none() {
            let away = || self.places().filter(|&it| it != HOME);
            let from = away().nth(self.holders.len() / 2).or_else(|| away().next()).unwrap_or(HOME);
            moves.push(Move { from, to, tile: self.tile });
            self.add_holder(to);
        }
    }
}

#[derive(Default)]
pub(crate) struct Directory<S = ()> {
    pieces: Vec<Piece<S>>,
    free: Vec<u32>,
    by_tile: FxHashMap<Tile, u32>,
    spans: Spans,
    strided: Strided,
    /// The pieces that have changed since the last `write_back`, and some that have gone.
    dirty: Vec<u32>,
}

/// The arguments that stand for data, each with its bytes.
pub(crate) fn data_args(args: &[Arg]) -> impl Iterator<Item = (&Arg, Tile)> + Clone {
    args.iter().filter(|arg| arg.is_data()).filter_map(|arg| Some((arg, Tile::of(arg)?)))
}

impl<S: Clone + Default + PartialEq> Directory<S> {
    fn add(&mut self, piece: Piece<S>) -> u32 {
        let (tile, id) = (piece.tile, self.free.pop().unwrap_or(self.pieces.len() as u32));
        match self.pieces.get_mut(id as usize) {
            // A free entry may still be in `dirty`.
            Some(entry) => *entry = Piece { is_dirty: entry.is_dirty, ..piece },
            None => self.pieces.push(Piece { is_dirty: false, ..piece }),
        }
        self.by_tile.insert(tile, id);
        match tile.is_contiguous() {
            true => self.spans.insert(tile.start..tile.end(), id),
            false => _ = self.strided.insert(&tile, id),
        }
        self.mark_dirty(id);
        id
    }

    pub(crate) fn remove(&mut self, id: u32) -> Piece<S> {
        let entry = &mut self.pieces[id as usize];
        let (holders, status) =
            (std::mem::take(&mut entry.holders), std::mem::take(&mut entry.status));
        let piece = Piece { holders, status, ..*entry };
        self.by_tile.remove(&piece.tile);
        match piece.tile.is_contiguous() {
            true => self.spans.remove(piece.tile.start),
            false => self.strided.remove(&piece.tile, id),
        }
        self.free.push(id);
        piece
    }

    pub(crate) fn piece(&mut self, id: u32) -> &mut Piece<S> {
        &mut self.pieces[id as usize]
    }

    /// The number of pieces.
    pub(crate) fn len(&self) -> usize {
        self.by_tile.len()
    }

    pub(crate) fn pieces(&self) -> impl Iterator<Item = &Piece<S>> {
        self.pieces.iter().filter(|piece| !piece.holders.is_empty())
    }

    /// Forgets the pieces whose status `keep` refuses.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut S) -> bool) {
        for id in 0..self.pieces.len() as u32 {
            let piece = self.piece(id);
            if !piece.holders.is_empty() && !keep(&mut piece.status) {
                self.remove(id);
            }
        }
    }

    pub(crate) fn mark_dirty(&mut self, id: u32) -> &mut Piece<S> {
        let piece = &mut self.pieces[id as usize];
        if !std::mem::replace(&mut piece.is_dirty, true) {
            self.dirty.push(id);
        }
        piece
    }

    /// The pieces that share a byte with `tile`.
    fn overlapping(&self, tile: &Tile) -> Ids {
        if let Some(&id) = self.by_tile.get(tile) {
            return smallvec![id];
        }
        let mut ids = Ids::new();
        self.spans.overlapping(tile, &mut |id| ids.push(id));
        self.strided.near(tile, &mut |id| {
            ids.extend(self.pieces[id as usize].tile.overlaps(tile).then_some(id))
        });
        ids
    }

    /// Clears the way for `args` where their strides are unrelated to those of a piece. They would cut
    /// it row by row, so it goes home whole and is forgotten, if that is cheaper. False if one of those
    /// pieces has to stay, since a task is using it.
    pub(crate) fn recall_unrelated(&mut self, args: &[Arg], moves: &mut Vec<Move>) -> bool {
        let mut is_clear = true;
        for (_, tile) in data_args(args).filter(|(_, tile)| !tile.is_contiguous()) {
            let worth = (tile.area() / tile.bytes).saturating_mul(BYTES_WORTH_A_ROW);
            for id in self.overlapping(&tile) {
                let piece = &mut self.pieces[id as usize];
                if piece.residence != Residence::Home
                    || piece.tile.area() > worth
                    || piece.tile.is_cut_cheaply_by(&tile)
                {
                    continue;
                }
                if piece.is_used() {
                    is_clear = false;
                } else {
                    piece.copy(HOME, moves);
                    self.remove(id);
                }
            }
        }
        is_clear
    }

    /// Cuts the pieces at the edges of `tile`, and gives those inside it.
    pub(crate) fn cut(&mut self, tile: Tile) -> Ids {
        if let Some(&id) = self.by_tile.get(&tile) {
            return smallvec![id];
        }
        let (mut inside, mut parts) = (Ids::new(), SmallVec::<[_; 9]>::new());
        for id in self.overlapping(&tile) {
            self.pieces[id as usize].tile.cut(&tile, &mut |part, side| parts.push((part, side)));
            if parts.iter().all(|&(_, side)| side == Side::Inside) {
                parts.clear();
                inside.push(id);
                continue;
            }
            let whole = self.remove(id);
            for (tile, side) in parts.drain(..) {
                let id = self.add(Piece { tile, ..whole.clone() });
                inside.extend((side == Side::Inside).then_some(id));
            }
        }
        inside
    }

    /// The pieces whose union is exactly `tile`.
    pub(crate) fn cover(&mut self, tile: Tile) -> Ids {
        let mut ids = self.cut(tile);
        let tiles = ids.iter().map(|&id| self.pieces[id as usize].tile);
        if tiles.clone().map(|tile| tile.area()).sum::<usize>() == tile.area() {
            return ids;
        }
        // Each entry is a gap and the pieces that reach into it. Cutting a gap by its middle piece
        // halves that list, which keeps the search short.
        let mut gaps = vec![(tile, tiles.collect::<Vec<_>>())];
        while let Some((gap, taken)) = gaps.pop() {
            let Some(middle) = taken.get(taken.len() / 2) else {
                ids.push(self.add(Piece::at(HOME, gap)));
                continue;
            };
            gap.cut(middle, &mut |part, side| {
                if side == Side::Outside {
                    gaps.push((
                        part,
                        taken.iter().filter(|it| it.overlaps(&part)).copied().collect(),
                    ));
                }
            });
        }
        ids
    }

    /// Adds to the entry of each place the bytes of the inputs among `args` that it holds.
    pub(crate) fn count_held(&mut self, args: &[Arg], held: &mut [usize]) {
        for (_, tile) in data_args(args).filter(|(arg, _)| arg.reads()) {
            for id in self.overlapping(&tile) {
                let piece = &self.pieces[id as usize];
                // Otherwise counting would take time for each row, so the piece counts as all that it could be.
                let area = match piece.tile.is_cut_cheaply_by(&tile) {
                    true => piece.tile.shared_area(&tile),
                    false => piece.tile.area().min(tile.area()),
                };
                piece.places().filter(|_| piece.has_been_used).for_each(|it| held[it] += area);
            }
        }
    }

    /// Notes that a task with `args` goes to `place`, and gives what has to move first.
    pub(crate) fn acquire(&mut self, place: usize, args: &[Arg], moves: &mut Vec<Move>) {
        for (_, tile) in data_args(args).filter(|(arg, _)| arg.reads()) {
            self.cover(tile).into_iter().for_each(|id| self.pieces[id as usize].copy(place, moves));
        }
        data_args(args)
            .filter(|(arg, _)| arg.writes())
            .for_each(|(_, tile)| self.overwrite(place, tile));
        self.count(place, args, 1);
    }

    /// Notes that the task with `args` has ended at `place`.
    pub(crate) fn release(&mut self, place: usize, args: &[Arg]) {
        self.count(place, args, -1);
    }

    fn overwrite(&mut self, place: usize, tile: Tile) {
        let ids = self.cover(tile);
        let residence = self.pieces[ids[0] as usize].residence;
        let is_alike = |id: &u32| {
            let piece = &self.pieces[*id as usize];
            !piece.is_used() && piece.residence == residence
        };
        if ids.len() > 1 && ids.iter().all(is_alike) {
            ids.into_iter().for_each(|id| drop(self.remove(id)));
            self.add(Piece { residence, ..Piece::at(place, tile) });
            return;
        }
        ids.into_iter().for_each(|id| self.piece(id).set_sole_holder(place));
    }

    fn count(&mut self, place: usize, args: &[Arg], change: i32) {
        for (arg, tile) in data_args(args) {
            let ids = self.cut(tile);
            for &id in &ids {
                let piece = self.mark_dirty(id);
                piece.has_been_used = true;
                piece.writers =
                    piece.writers.saturating_add_signed(if arg.writes() { change } else { 0 });
                if let Some(holder) = piece.holder(place) {
                    holder.users = holder.users.saturating_add_signed(change);
                }
            }
            self.merge_if_many(ids);
        }
    }

    /// Merges adjacent pieces in the same state. Otherwise every reader of a range that was written
    /// in many pieces would have to visit them all.
    pub(crate) fn merge_if_many(&mut self, mut ids: Ids) {
        if ids.len() <= MERGE_ABOVE {
            return;
        }
        ids.sort_unstable_by_key(|&id| self.pieces[id as usize].tile.start);
        let mut last = ids[0];
        for &id in &ids[1..] {
            let (earlier, piece) = (&self.pieces[last as usize], &self.pieces[id as usize]);
            last = match earlier.tile.followed_by(&piece.tile).filter(|_| earlier.is_like(piece)) {
                Some(tile) => {
                    self.remove(last);
                    let piece = self.remove(id);
                    self.add(Piece { tile, ..piece })
                }
                None => id,
            };
        }
    }

    /// Whether [`Directory::write_back`] has nothing to do.
    pub(crate) fn is_clean(&self) -> bool {
        self.dirty.is_empty()
    }

    /// The pieces that have changed since the last call, for a caller that writes them back itself.
    pub(crate) fn take_dirty(&mut self) -> Vec<Tile> {
        let dirty = std::mem::take(&mut self.dirty).into_iter().filter_map(|id| {
            let piece = &mut self.pieces[id as usize];
            piece.is_dirty = false;
            (!piece.holders.is_empty()).then_some(piece.tile)
        });
        dirty.collect()
    }

    /// Brings home what the caller may now read, and forgets the copies of what it may now write.
    pub(crate) fn write_back(&mut self, moves: &mut Vec<Move>) {
        for id in std::mem::take(&mut self.dirty) {
            let piece = &mut self.pieces[id as usize];
            piece.is_dirty = false;
            if piece.holders.is_empty()
                || piece.writers != 0
                || piece.residence == Residence::Resident
            {
                continue;
            }
            piece.copy(HOME, moves);
            if piece.residence == Residence::Home {
                piece
                    .holders
                    .retain(|holder| usize::from(holder.place) == HOME || holder.users != 0);
                if !piece.is_used() {
                    self.remove(id);
                }
            }
        }
        if self.by_tile.is_empty() && !self.pieces.is_empty() {
            *self = Self::default();
        }
    }

    pub(crate) fn set_residence(&mut self, tile: Tile, residence: Residence) {
        self.cover(tile).into_iter().for_each(|id| self.mark_dirty(id).residence = residence);
    }

    /// The parts of `tile` of which `place` has no current copy.
    pub(crate) fn missing(&mut self, place: usize, tile: Tile) -> impl Iterator<Item = Tile> {
        self.cover(tile).into_iter().filter_map(move |id| {
            let piece = &mut self.pieces[id as usize];
            piece.holder(place).is_none().then_some(piece.tile)
        })
    }

    /// Declares the bytes at home to be the only current copy, wherever no task uses `tile`.
    pub(crate) fn discard_copies(&mut self, tile: Tile) {
        for id in self.cut(tile) {
            let piece = self.mark_dirty(id);
            if !piece.is_used() {
                piece.holders = Piece::<S>::at(HOME, tile).holders;
            }
        }
    }

    /// Forgets `tile`, which no task uses and nobody will read.
    pub(crate) fn forget(&mut self, tile: Tile) {
        self.cut(tile).into_iter().for_each(|id| drop(self.remove(id)));
    }

    /// Drops the copy that `place` has of `tile`, which none of its tasks uses. Bytes that only it
    /// has are sent home first.
    pub(crate) fn evict(&mut self, place: usize, tile: Tile, moves: &mut Vec<Move>) {
        for id in self.cut(tile) {
            let piece = self.mark_dirty(id);
            if piece.holders.len() == 1 && piece.holder(place).is_some() {
                piece.copy(HOME, moves);
            }
            piece.remove_holder(place);
        }
    }
}
