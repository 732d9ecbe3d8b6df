//! Data follows tasks: the commands that bring a task's bytes to its child, keep each child's copies
//! under its cap, and bring results home.

use std::ops::Range;
use std::slice;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::link::Turn;
use super::tree::Subtree;
use super::wire::Command;
use super::zones::{BLOCK, Zones};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::memory::directory::{Directory, HOME, Move, data_args};
use crate::{Arg, Error, Residence};

#[derive(Default)]
struct Block {
    /// The arguments of unanswered tasks that reach into it.
    users: u32,
    /// When such a task was last answered, by `Copies::clock`; 0 if the block holds nothing yet.
    used: u64,
}

/// The part of a child's mirror that takes up memory.
struct Store {
    /// By the caller's address, divided by [`BLOCK`].
    blocks: FxHashMap<usize, Block>,
    /// How many blocks have users, and the most blocks that the child may hold.
    busy: usize,
    cap: usize,
}

/// Why a task cannot go to a child.
pub(super) enum Refusal {
    /// Not until another task has been answered.
    Later,
    /// Not until the child has answered for a task that was cancelled in flight, and whose bytes
    /// this one needs there.
    Blocked,
    /// Not before its predecessors have ended.
    NotAhead,
    /// It has a fault.
    Faulted,
    Never(Error),
}

pub(super) struct Copies {
    subtree: Subtree,
    directory: Directory,
    zones: Zones,
    /// By child. That of the first stays empty.
    stores: Vec<Store>,
    /// Whether a task waits for the zones to be laid out anew. That needs every mirror to be
    /// unused, so meanwhile no other task is given room.
    is_closing: bool,
    clock: u64,
    /// Scratch space.
    moves: Vec<Move>,
    args: Vec<Arg>,
}

fn blocks(tile: Tile) -> impl Iterator<Item = usize> {
    let next =
        move |block: &usize| Some(tile.run_from((block + 1).checked_mul(BLOCK)?)?.start / BLOCK);
    std::iter::successors(Some(tile.start / BLOCK), next)
}

impl Store {
    /// Counts `args` as users of their blocks, which cannot be evicted then.
    fn pin(&mut self, args: &[Arg]) {
        for index in data_args(args).flat_map(|(_, tile)| blocks(tile)) {
            let block = self.blocks.entry(index).or_default();
            self.busy += usize::from(block.users == 0);
            block.users += 1;
        }
    }

    /// Undoes [`Store::pin`]. With `now`, the task has been sent.
    fn unpin(&mut self, args: &[Arg], now: Option<u64>) {
        for index in data_args(args).flat_map(|(_, tile)| blocks(tile)) {
            let block = self.blocks.get_mut(&index).expect("it was pinned");
            block.users -= 1;
            block.used = now.unwrap_or(block.used);
            self.busy -= usize::from(block.users == 0);
            if block.users == 0 && block.used == 0 {
                self.blocks.remove(&index);
            }
        }
    }
}

impl Copies {
    /// `caps` has the `copy_bytes` of each child.
    pub(super) fn new(
        subtree: Subtree,
        mirror_bytes: usize,
        caps: impl Iterator<Item = usize>,
    ) -> Self {
        let store = |bytes| Store { blocks: FxHashMap::default(), busy: 0, cap: bytes / BLOCK };
        let (zones, stores) = (Zones::new(mirror_bytes), caps.map(store).collect());
        let (directory, moves, args) = Default::default();
        Self { subtree, directory, zones, stores, is_closing: false, clock: 0, moves, args }
    }

    /// The address at which `child` has the byte that the caller has at `address`, less its base.
    fn address_at(&self, child: usize, address: usize) -> usize {
        if child == HOME { address } else { self.zones.locate(address).0 }
    }

    /// `args` as `child` is given them.
    pub(super) fn translate(&mut self, child: usize, args: &[Arg]) -> &[Arg] {
        self.args.clear();
        for &arg in args {
            let moved =
                |address| if arg.is_data() { self.address_at(child, address) } else { address };
            self.args.push(Arg { ptr: arg.ptr.map_addr(moved), ..arg });
        }
        &self.args
    }

    pub(super) fn count_held(&mut self, args: &[Arg], held: &mut [usize]) {
        self.directory.count_held(args, held);
    }

    pub(super) fn is_clean(&self) -> bool {
        self.directory.is_clean()
    }

    pub(super) fn bytes_of(&self, child: usize) -> usize {
        self.stores[child].blocks.len() * BLOCK
    }

    /// Makes room at `child` for a task with `args`, and sends what it lacks. One that `is_pipelined`
    /// is refused if it would cut the bytes of another task row by row.
    pub(super) fn acquire(
        &mut self,
        child: usize,
        args: &[Arg],
        is_pipelined: bool,
        turn: &mut Turn,
    ) -> Result<(), Refusal> {
        let is_clear = self.directory.recall_unrelated(args, &mut self.moves);
        self.send_moves(turn);
        if is_pipelined && !is_clear {
            return Err(Refusal::NotAhead);
        }
        if child != HOME && args.iter().any(Arg::is_data) {
            // A block that the child has not used is zero already.
            let used = &self.stores[child].blocks;
            let outputs = data_args(args).filter(|(arg, _)| !arg.reads()).map(|(_, tile)| tile);
            let stale: SmallVec<[_; 4]> =
                outputs.filter(|&tile| blocks(tile).any(|it| used.contains_key(&it))).collect();
            self.make_room(child, args, turn)?;
            stale.into_iter().for_each(|tile| self.clear_missing(child, tile, turn));
        }
        self.directory.acquire(child, args, &mut self.moves);
        self.send_moves(turn);
        Ok(())
    }

    /// Has `child` clear the parts of an output of which it has no current copy. Whatever the task
    /// leaves unwritten there would otherwise come home with the bytes of an earlier task.
    fn clear_missing(&mut self, child: usize, output: Tile, turn: &mut Turn) {
        for tile in self.directory.missing(child, output) {
            turn.send(
                child,
                Command::Clear(Tile { start: self.zones.locate(tile.start).0, ..tile }),
            );
        }
    }

    /// Whether some of `tile` would have to be sent to `child`.
    pub(super) fn lacks(&mut self, child: usize, tile: Tile) -> bool {
        self.directory.missing(child, tile).next().is_some()
    }

    /// Notes that the task will never start, though `child` has yet to answer for it.
    pub(super) fn release_inputs(&mut self, child: usize, args: &[Arg]) {
        let inputs = args.iter().filter(|arg| !arg.writes());
        inputs.for_each(|arg| self.directory.release(child, slice::from_ref(arg)));
    }

    /// Notes that `child` has answered for the task with `args`. If it `was_cancelled` in flight,
    /// its inputs have been released already, and its outputs are never written back, since the
    /// caller may have reused those buffers.
    pub(super) fn release(&mut self, child: usize, args: &[Arg], was_cancelled: bool) {
        match was_cancelled {
            true => data_args(args).filter(|(arg, _)| arg.writes()).for_each(|(arg, tile)| {
                self.directory.release(child, slice::from_ref(arg));
                self.directory.discard_copies(tile);
            }),
            false => self.directory.release(child, args),
        }
        if child != HOME {
            self.clock += 1;
            self.stores[child].unpin(args, Some(self.clock));
        }
    }

    fn make_room(&mut self, child: usize, args: &[Arg], turn: &mut Turn) -> Result<(), Refusal> {
        let (cap, host) = (self.stores[child].cap, self.subtree.child(child).first);
        let too_large = || {
            let bytes = cap * BLOCK;
            Refusal::Never(error!(
                OutOfMemory,
                "cannot run on host {host}: its arguments take more than the {bytes} of `copy_bytes`"
            ))
        };
        if data_args(args).any(|(_, tile)| tile.area() / BLOCK > cap) {
            return Err(too_large());
        }
        let hulls = || data_args(args).map(|(_, tile)| tile.start..tile.end());
        let is_idle = || self.stores.iter().all(|store| store.busy == 0);
        if self.is_closing && !is_idle() {
            return Err(Refusal::Later);
        }
        self.is_closing = false;
        if !self.zones.admit(hulls()) {
            let why = || {
                error!(
                    OutOfMemory,
                    "cannot run on host {host}: its arguments span more address space than that has"
                )
            };
            let zones = self.zones.rebuilt_for(hulls()).ok_or_else(|| Refusal::Never(why()))?;
            self.is_closing = self.stores.iter().any(|store| store.busy != 0);
            if self.is_closing {
                return Err(Refusal::Later);
            }
            (1..self.stores.len()).for_each(|child| self.shrink(child, 0, turn));
            self.zones = zones;
        }
        let store = &mut self.stores[child];
        store.pin(args);
        if store.busy > cap {
            store.unpin(args, None);
            return Err(if store.busy == 0 { too_large() } else { Refusal::Later });
        }
        if store.blocks.len() > cap {
            // Evict an eighth more than is needed, so that the search for idle blocks is seldom
            // made.
            self.shrink(child, cap - cap / 8, turn);
        }
        Ok(())
    }

    /// Evicts the blocks that `child` has used least recently, until it has `most` or none is idle.
    fn shrink(&mut self, child: usize, most: usize, turn: &mut Turn) {
        let blocks = &self.stores[child].blocks;
        let mut idle: Vec<_> = blocks
            .iter()
            .filter(|(_, it)| it.users == 0)
            .map(|(&index, it)| (it.used, index))
            .collect();
        idle.sort_unstable();
        idle.truncate(blocks.len().saturating_sub(most));
        self.evict(child, idle.into_iter().map(|(_, index)| index).collect(), turn);
    }

    fn evict(&mut self, child: usize, mut indices: Vec<usize>, turn: &mut Turn) {
        indices.sort_unstable();
        indices.iter().for_each(|index| _ = self.stores[child].blocks.remove(index));
        for run in indices.chunk_by(|a, b| a + 1 == *b) {
            let mut left = run[0] * BLOCK..(run[0] + run.len()) * BLOCK;
            while !left.is_empty() {
                let (offset, zone_end) = self.zones.locate(left.start);
                let tile = Tile::span(left.start, left.end.min(zone_end) - left.start);
                self.directory.evict(child, tile, &mut self.moves);
                self.send_moves(turn);
                turn.send(child, Command::Discard(Tile { start: offset, ..tile }));
                left.start = tile.end();
            }
        }
    }

    /// Drops all that is known of a buffer that is being freed, and the blocks that lie within it.
    pub(super) fn free(&mut self, buffer: Tile, turn: &mut Turn) {
        self.directory.forget(buffer);
        let inside = buffer.start.div_ceil(BLOCK)..buffer.end() / BLOCK;
        for child in (1..self.stores.len()).filter(|_| !inside.is_empty()) {
            let blocks = &self.stores[child].blocks;
            let is_idle = |index: &usize| {
                inside.contains(index) && blocks.get(index).is_some_and(|it| it.users == 0)
            };
            let found = match inside.len() < blocks.len() {
                true => inside.clone().filter(is_idle).collect(),
                false => blocks.keys().copied().filter(is_idle).collect(),
            };
            self.evict(child, found, turn);
        }
    }

    pub(super) fn set_residence(&mut self, bytes: Range<usize>, residence: Residence) {
        self.directory.set_residence(Tile::span(bytes.start, bytes.len()), residence);
    }

    /// Brings home what the caller may now read.
    pub(super) fn write_back(&mut self, turn: &mut Turn) {
        self.directory.write_back(&mut self.moves);
        self.send_moves(turn);
    }

    /// Writes a `Send` and a `Receive` for each pending move.
    fn send_moves(&mut self, turn: &mut Turn) {
        for &Move { from, to, tile } in &self.moves {
            let at = |child| Tile { start: self.address_at(child, tile.start), ..tile };
            turn.send(from, Command::Send(self.subtree.child(to).first, at(from)));
            turn.send(to, Command::Receive(self.subtree.child(from).first, at(to)));
        }
        self.moves.clear();
    }
}
