//! Which children hold a current copy of which bytes, once they have executed all commands so far.
//!
//! The bytes that tasks have used are cut into disjoint *pieces*. Child 0 works on the caller's own
//! memory, which is *home*; bytes that are in no piece are there and nowhere else.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::graph::tile::{Side, Tile};
use crate::graph::tracker::{Spans, Strided};
use crate::{Arg, Residence};

pub(super) const HOME: usize = 0;

/// When an argument has more pieces than this, neighbours in the same state are merged.
const MERGE_ABOVE: usize = if cfg!(test) { 2 } else { 16 };

type Ids = SmallVec<[u32; 4]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) tile: Tile,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    child: u16,
    /// The arguments of its unanswered tasks that have the bytes.
    users: u32,
}

#[derive(Clone)]
struct Piece {
    tile: Tile,
    /// Empty only in a free entry.
    holders: SmallVec<[Holder; 2]>,
    /// How many of the holders' users write.
    writers: u32,
    residence: Residence,
    /// Whether a task has used it. Bytes that only the caller has had do not count in placement.
    is_placed: bool,
    /// Whether it is in `dirty`.
    is_dirty: bool,
}

impl Piece {
    fn at(child: usize, tile: Tile) -> Self {
        let holders = smallvec![Holder { child: child as u16, users: 0 }];
        Self {
            tile,
            holders,
            writers: 0,
            residence: Residence::Home,
            is_placed: false,
            is_dirty: false,
        }
    }

    fn holder(&mut self, child: usize) -> Option<&mut Holder> {
        self.holders.iter_mut().find(|holder| usize::from(holder.child) == child)
    }

    fn is_used(&self) -> bool {
        self.holders.iter().any(|holder| holder.users != 0)
    }

    /// Whether the two differ only in their bytes.
    fn is_like(&self, other: &Self) -> bool {
        let state = |it: &Self| (it.writers, it.residence, it.is_placed, it.holders.len());
        state(self) == state(other) && self.holders.iter().all(|it| other.holders.contains(it))
    }

    /// Gives `to` a copy. The holders take turns to send one, and home sends only if it is the sole
    /// holder.
    fn copy(&mut self, to: usize, moves: &mut Vec<Move>) {
        if self.holder(to).is_none() {
            let away =
                || self.holders.iter().map(|it| usize::from(it.child)).filter(|&it| it != HOME);
            let from = away().nth(self.holders.len() / 2).or_else(|| away().next()).unwrap_or(HOME);
            moves.push(Move { from, to, tile: self.tile });
            self.holders.push(Holder { child: to as u16, users: 0 });
        }
    }
}

#[derive(Default)]
pub(super) struct Directory {
    pieces: Vec<Piece>,
    free: Vec<u32>,
    by_tile: FxHashMap<Tile, u32>,
    spans: Spans,
    strided: Strided,
    /// The pieces that have changed since the last `write_back`, and some that have gone.
    dirty: Vec<u32>,
}

/// The arguments that stand for data, each with its bytes.
pub(super) fn data(args: &[Arg]) -> impl Iterator<Item = (&Arg, Tile)> + Clone {
    args.iter().filter(|arg| arg.is_data()).filter_map(|arg| Some((arg, Tile::of(arg)?)))
}

impl Directory {
    fn add(&mut self, piece: Piece) -> u32 {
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

    fn remove(&mut self, id: u32) -> Piece {
        let entry = &mut self.pieces[id as usize];
        let piece = Piece { holders: std::mem::take(&mut entry.holders), ..*entry };
        self.by_tile.remove(&piece.tile);
        match piece.tile.is_contiguous() {
            true => self.spans.remove(piece.tile.start),
            false => self.strided.remove(&piece.tile, id),
        }
        self.free.push(id);
        piece
    }

    fn mark_dirty(&mut self, id: u32) -> &mut Piece {
        let piece = &mut self.pieces[id as usize];
        if !std::mem::replace(&mut piece.is_dirty, true) {
            self.dirty.push(id);
        }
        piece
    }

    /// Cuts the pieces at the edges of `tile`, and gives those inside it.
    fn cut(&mut self, tile: Tile) -> Ids {
        if let Some(&id) = self.by_tile.get(&tile) {
            return smallvec![id];
        }
        let (mut near, mut inside, mut parts) = (Ids::new(), Ids::new(), SmallVec::<[_; 9]>::new());
        self.spans.overlapping(&tile, &mut |id| near.push(id));
        self.strided.near(&tile, &mut |id| {
            near.extend(self.pieces[id as usize].tile.overlaps(&tile).then_some(id))
        });
        for id in near {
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
    fn cover(&mut self, tile: Tile) -> Ids {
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

    /// Adds to the entry of each child the bytes of the inputs among `args` that it holds.
    pub(super) fn count_held(&mut self, args: &[Arg], held: &mut [usize]) {
        for (_, tile) in data(args).filter(|(arg, _)| arg.reads()) {
            for id in self.cut(tile) {
                let piece = &self.pieces[id as usize];
                let holders = piece.holders.iter().filter(|_| piece.is_placed);
                holders.for_each(|holder| held[usize::from(holder.child)] += piece.tile.area());
            }
        }
    }

    /// Notes that a task with `args` goes to `child`, and gives what has to move first.
    pub(super) fn acquire(&mut self, child: usize, args: &[Arg], moves: &mut Vec<Move>) {
        for (_, tile) in data(args).filter(|(arg, _)| arg.reads()) {
            self.cover(tile).into_iter().for_each(|id| self.pieces[id as usize].copy(child, moves));
        }
        data(args)
            .filter(|(arg, _)| arg.writes())
            .for_each(|(_, tile)| self.overwrite(child, tile));
        self.count(child, args, 1);
    }

    /// Notes that `child` has answered for the task with `args`.
    pub(super) fn release(&mut self, child: usize, args: &[Arg]) {
        self.count(child, args, -1);
    }

    fn overwrite(&mut self, child: usize, tile: Tile) {
        let ids = self.cover(tile);
        let residence = self.pieces[ids[0] as usize].residence;
        let is_alike = |id: &u32| {
            let piece = &self.pieces[*id as usize];
            !piece.is_used() && piece.residence == residence
        };
        if ids.len() > 1 && ids.iter().all(is_alike) {
            ids.into_iter().for_each(|id| drop(self.remove(id)));
            self.add(Piece { residence, ..Piece::at(child, tile) });
            return;
        }
        for id in ids {
            let piece = &mut self.pieces[id as usize];
            let users = piece.holder(child).map_or(0, |holder| holder.users);
            piece.holders = smallvec![Holder { child: child as u16, users }];
        }
    }

    fn count(&mut self, child: usize, args: &[Arg], change: i32) {
        for (arg, tile) in data(args) {
            let ids = self.cut(tile);
            for &id in &ids {
                let piece = self.mark_dirty(id);
                piece.is_placed = true;
                piece.writers =
                    piece.writers.saturating_add_signed(if arg.writes() { change } else { 0 });
                if let Some(holder) = piece.holder(child) {
                    holder.users = holder.users.saturating_add_signed(change);
                }
            }
            if ids.len() > MERGE_ABOVE {
                self.merge_neighbours(ids);
            }
        }
    }

    /// Merges adjacent pieces in the same state. Otherwise every reader of a range that was written
    /// in many pieces would have to visit them all.
    fn merge_neighbours(&mut self, mut ids: Ids) {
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
    pub(super) fn is_clean(&self) -> bool {
        self.dirty.is_empty()
    }

    /// Brings home what the caller may now read, and forgets the copies of what it may now write.
    pub(super) fn write_back(&mut self, moves: &mut Vec<Move>) {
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
                    .retain(|holder| usize::from(holder.child) == HOME || holder.users != 0);
                if !piece.is_used() {
                    self.remove(id);
                }
            }
        }
        if self.by_tile.is_empty() && !self.pieces.is_empty() {
            *self = Self::default();
        }
    }

    pub(super) fn set_residence(&mut self, tile: Tile, residence: Residence) {
        self.cover(tile).into_iter().for_each(|id| self.mark_dirty(id).residence = residence);
    }

    /// The parts of `tile` of which `child` has no current copy.
    pub(super) fn missing(&mut self, child: usize, tile: Tile) -> impl Iterator<Item = Tile> {
        self.cover(tile).into_iter().filter_map(move |id| {
            let piece = &mut self.pieces[id as usize];
            piece.holder(child).is_none().then_some(piece.tile)
        })
    }

    /// Declares the bytes at home to be the only current copy, wherever no task uses `tile`.
    pub(super) fn discard_copies(&mut self, tile: Tile) {
        for id in self.cut(tile) {
            let piece = self.mark_dirty(id);
            if !piece.is_used() {
                piece.holders = Piece::at(HOME, tile).holders;
            }
        }
    }

    /// Forgets `tile`, which no task uses and nobody will read.
    pub(super) fn forget(&mut self, tile: Tile) {
        self.cut(tile).into_iter().for_each(|id| drop(self.remove(id)));
    }

    /// Drops the copy that `child` has of `tile`, which none of its tasks uses. Bytes that only it
    /// has are sent home first.
    pub(super) fn evict(&mut self, child: usize, tile: Tile, moves: &mut Vec<Move>) {
        for id in self.cut(tile) {
            let piece = self.mark_dirty(id);
            if piece.holders.len() == 1 && piece.holder(child).is_some() {
                piece.copy(HOME, moves);
            }
            piece.holders.retain(|holder| usize::from(holder.child) != child);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Directory, HOME, Move, Tile};
    use crate::{Arg, Residence};

    const BYTES: usize = 600;

    fn random_tile(random: &mut fastrand::Rng) -> Tile {
        let stride = [20, 20, 30][random.usize(..3)];
        let rows = if random.bool() { 1 } else { random.usize(2..8) };
        let bytes = random.usize(1..if rows == 1 { 200 } else { stride });
        Tile::new(1 + random.usize(..BYTES - 1 - (rows - 1) * stride - bytes), bytes, rows, stride)
    }

    #[test]
    fn a_prefix_that_grows_stays_in_few_pieces() {
        let (mut directory, mut moves) = (Directory::default(), Vec::new());
        for at in 1..1000 {
            let (prefix, next) = (Tile::span(8, 8 * at), Tile::span(8 + 8 * at, 8));
            let args = [prefix.as_arg(true, false), next.as_arg(false, true)]
                .map(|arg| Arg { flags: 0, ..arg });
            directory.acquire(at % 3, &args, &mut moves);
            directory.release(at % 3, &args);
            assert!(directory.by_tile.len() <= 8, "{at}");
        }
        assert!(moves.len() <= 3 * 1000);
    }

    /// Plays the moves on real bytes: every task sees the latest, and nothing moves in vain.
    #[test]
    fn each_task_finds_its_bytes_current() {
        for seed in 0..200 {
            let (mut random, mut directory) =
                (fastrand::Rng::with_seed(seed), Directory::default());
            let (mut memory, mut truth, mut resident) =
                ([[0; BYTES]; 4], [0; BYTES], [false; BYTES]);
            memory[1..].fill([u32::MAX; BYTES]);
            let play = |moves: Vec<Move>, memory: &mut [[u32; BYTES]; 4]| {
                for Move { from, to, tile } in moves {
                    tile.runs().flatten().for_each(|at| memory[to][at] = memory[from][at]);
                }
            };
            for step in 1..200 {
                let (child, tile, mut moves) =
                    (random.usize(..4), random_tile(&mut random), Vec::new());
                match random.u32(..20) {
                    0 => {
                        directory.write_back(&mut moves);
                        play(moves, &mut memory);
                        assert!(
                            (0..BYTES).all(|at| resident[at] || memory[HOME][at] == truth[at]),
                            "{seed}"
                        );
                    }
                    1 if child != HOME => {
                        directory.evict(child, tile, &mut moves);
                        play(moves, &mut memory);
                        tile.runs().flatten().for_each(|at| memory[child][at] = u32::MAX);
                    }
                    2 => {
                        let residence = Residence::ALL[random.usize(..3)];
                        directory.set_residence(tile, residence);
                        tile.runs()
                            .flatten()
                            .for_each(|at| resident[at] = residence == Residence::Resident);
                    }
                    _ => {
                        let written = random_tile(&mut random);
                        let args = [tile.as_arg(true, false), written.as_arg(false, true)]
                            .map(|arg| Arg { flags: 0, ..arg });
                        directory.acquire(child, &args, &mut moves);
                        play(moves, &mut memory);
                        assert!(
                            tile.runs().flatten().all(|at| memory[child][at] == truth[at]),
                            "{seed}"
                        );
                        written
                            .runs()
                            .flatten()
                            .for_each(|at| (memory[child][at], truth[at]) = (step, step));
                        directory.release(child, &args);
                        let mut again = Vec::new();
                        directory.acquire(child, &args[..1], &mut again);
                        directory.release(child, &args[..1]);
                        assert_eq!(again, [], "{seed}");
                    }
                }
            }
        }
    }
}
