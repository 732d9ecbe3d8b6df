//! Which chips hold which bytes: the directory, with what devices have to know of each piece.

use std::ops::Range;
use std::sync::Arc;

use super::losses::{Loss, Writer};
use super::transfers::{Operation, Serial, Transfers};
use super::{DeviceCounters, hull, span};
use crate::Result;
use crate::graph::tile::Tile;
use crate::memory::device::Direction;
use crate::memory::directory::{Directory, HOME, Ids, Piece, Residence};

/// What is known of a piece besides its holders.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Status {
    /// The arguments of `Reserved` and `Posted` tasks that have it.
    users: u32,
    /// How many of those write it and are `Posted`, and on which chip.
    writers: u32,
    writers_chip: u16,
    transfer: Option<Serial>,
    /// The task that has written it, while only a chip holds it.
    writer: Option<Writer>,
    /// Set if its only copy has gone. Home then counts as its holder.
    loss: Option<Arc<Loss>>,
}

/// The transfer to wait for before looking again; `None` if nothing is missing.
pub(super) type Pending = Option<Serial>;

/// One argument of a device task, on the chip of the member that has it.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) tile: Tile,
    pub(super) member: u16,
    pub(super) reads: bool,
    pub(super) writes: bool,
}

pub(super) struct Copies {
    directory: Directory<Status>,
    pub(super) transfers: Transfers,
    pub(super) counters: DeviceCounters,
    /// Ranges in which segments may have lost their last copies.
    pub(super) vacated: Vec<Range<usize>>,
    /// A range around the buffers that were released since the last write-back. Their segments are
    /// kept until the next, since the arena is likely to give out the same addresses again.
    unused: Option<Range<usize>>,
}

/// The number by which the directory knows a chip.
fn place(chip: usize) -> usize {
    chip + 1
}

/// Refuses a piece that is lost, unless that was reported before `epoch`.
fn check_intact(piece: &Piece<Status>, epoch: u32) -> Result<()> {
    piece.status.loss.as_ref().map_or(Ok(()), |loss| loss.check(epoch))
}

impl Copies {
    pub(super) fn new(chips: usize) -> Self {
        Self {
            directory: Directory::default(),
            transfers: Transfers::new(chips),
            counters: DeviceCounters::default(),
            vacated: Vec::new(),
            unused: None,
        }
    }

    pub(super) fn is_clean(&self) -> bool {
        self.directory.is_clean() && self.unused.is_none()
    }

    /// Starts to copy piece `id`, unless it has a transfer already.
    fn start(&mut self, id: u32, chip: usize, direction: Direction, task: u64) -> Pending {
        let piece = self.directory.piece(id);
        let operation = Operation::Copy(direction, piece.tile());
        Some(
            *piece.status.transfer.get_or_insert_with(|| self.transfers.add(chip, operation, task)),
        )
    }

    /// Starts to bring piece `id` home, unless it is there or is being written.
    fn download(&mut self, id: u32) -> Pending {
        let piece = self.directory.piece(id);
        let holder = piece.places().next().filter(|_| !piece.is_at(HOME));
        let chip = holder.filter(|_| piece.status.writers == 0)? - place(0);
        self.start(id, chip, Direction::Out, 0)
    }

    /// Starts what `task` lacks for an argument on `chip`. If it `keeps_inputs`, they have to be at
    /// home too.
    pub(super) fn fetch(
        &mut self,
        task: u64,
        chip: usize,
        arg: &Use,
        (epoch, keeps_inputs): (u32, bool),
    ) -> Result<Pending> {
        let mut pending = None;
        for id in self.directory.cover(arg.tile) {
            let piece = self.directory.piece(id);
            if piece.status.writers != 0 && usize::from(piece.status.writers_chip) == chip {
                continue;
            }
            pending = pending.max(piece.status.transfer.filter(|_| arg.writes));
            if arg.reads {
                check_intact(piece, epoch)?;
                pending = pending.max(match (piece.is_at(place(chip)), piece.is_at(HOME)) {
                    (false, true) => self.start(id, chip, Direction::In, task),
                    (true, _) if !keeps_inputs => None,
                    _ => self.download(id),
                });
            }
        }
        Ok(pending)
    }

    /// Starts to zero what `chip` lacks of `tile`, which `task` writes without reading it. The bytes
    /// there could be those of any buffer.
    pub(super) fn clear_missing(&mut self, task: u64, chip: usize, tile: Tile) -> Pending {
        let mut pending = None;
        for id in self.directory.cut(tile) {
            let piece = self.directory.piece(id);
            if !piece.is_at(place(chip)) && piece.status.writers == 0 {
                pending = Some(self.transfers.add(chip, Operation::Clear(piece.tile()), task));
            }
        }
        pending
    }

    /// Counts a task among the users of an argument's pieces.
    pub(super) fn add_user(&mut self, arg: &Use) {
        for id in self.directory.cover(arg.tile) {
            self.directory.piece(id).status.users += 1;
        }
    }

    /// Counts a user among the writers of `tile`, as it is posted to `chip`.
    pub(super) fn add_writer(&mut self, chip: usize, tile: Tile) {
        for id in self.directory.cut(tile) {
            let status = &mut self.directory.piece(id).status;
            (status.writers, status.writers_chip) = (status.writers + 1, chip as u16);
        }
    }

    /// Undoes [`Copies::add_user`], and says what has become of the bytes on `chip`.
    pub(super) fn remove_user(&mut self, chip: usize, arg: &Use, effect: Effect) {
        let ids = self.directory.cut(arg.tile);
        for &id in &ids {
            let piece = self.directory.mark_dirty(id);
            piece.status.users = piece.status.users.saturating_sub(1);
            if !arg.writes || effect == Effect::NotPosted {
                continue;
            }
            piece.status.writers = piece.status.writers.saturating_sub(1);
            match effect {
                Effect::Written(writer) => {
                    piece.set_sole_holder(place(chip));
                    (piece.status.writer, piece.status.loss) = (Some(writer), None);
                }
                // If it is the only copy, it stays, as what a failed task has written does at home.
                Effect::Spoilt if piece.is_at(HOME) => piece.remove_holder(place(chip)),
                _ => {}
            }
        }
        self.directory.merge_if_many(ids);
    }

    /// Adds to the entry of each chip the bytes of `tile` that it holds.
    pub(super) fn count_held(&mut self, tile: Tile, held: &mut [usize]) {
        for id in self.directory.cut(tile) {
            let piece = self.directory.piece(id);
            let chips = piece.places().filter_map(|it| it.checked_sub(place(0)));
            chips.for_each(|chip| held[chip] += piece.tile().area());
        }
    }

    /// Whether no device task has used any of `tile` since it was last at home alone.
    pub(super) fn is_untouched(&mut self, tile: Tile) -> bool {
        self.directory.cut(tile).into_iter().all(|id| {
            let piece = self.directory.piece(id);
            piece.places().eq([HOME]) && piece.status == Status::default()
        })
    }

    /// Prepares `tile` for code on the host, submitted at `epoch`. Unless it `keeps_values`, the
    /// bytes are not fetched.
    pub(super) fn use_at_home(
        &mut self,
        tile: Tile,
        (reads, writes, keeps_values): (bool, bool, bool),
        epoch: u32,
    ) -> Result<Pending> {
        let mut pending = None;
        for id in self.directory.cut(tile) {
            if reads {
                check_intact(self.directory.piece(id), epoch)?;
            }
            let download = if keeps_values { self.download(id) } else { None };
            let piece = self.directory.piece(id);
            // Only a task that waits for some of its nested tasks finds users here.
            let may_write = writes && piece.status.users == 0;
            let transfer = download.or(piece.status.transfer.filter(|_| may_write));
            if may_write && transfer.is_none() {
                piece.set_sole_holder(HOME);
                piece.status = Status::default();
                self.directory.mark_dirty(id);
            }
            pending = pending.max(transfer);
        }
        Ok(pending)
    }

    /// Drops the chips' copies of the parts of `tile` that are at home.
    pub(super) fn invalidate(&mut self, tile: Tile) {
        for id in self.directory.cut(tile) {
            if self.directory.piece(id).is_at(HOME) {
                self.directory.mark_dirty(id).set_sole_holder(HOME);
            }
        }
    }

    /// The tiles that a write-back for all tasks has to settle.
    pub(super) fn take_dirty(&mut self) -> Vec<Tile> {
        self.directory.take_dirty()
    }

    /// Lets the chips free the segments of released buffers.
    pub(super) fn vacate_unused(&mut self) {
        self.vacated.extend(self.unused.take());
    }

    /// Brings `tile` home and drops its copies, as far as its residence and its users allow.
    pub(super) fn settle(&mut self, tile: Tile) -> Pending {
        let mut pending = None;
        for id in self.directory.cut(tile) {
            let residence = self.directory.piece(id).residence;
            let download = if residence == Residence::Resident { None } else { self.download(id) };
            let piece = self.directory.piece(id);
            let is_idle = piece.status.users == 0;
            let transfer = download.or(piece.status.transfer.filter(|_| is_idle));
            if is_idle && transfer.is_none() {
                self.vacated.push(hull(&piece.tile()));
                if residence == Residence::Home {
                    piece.set_sole_holder(HOME);
                    self.remove_if_plain(id);
                }
            }
            pending = pending.max(transfer);
        }
        pending
    }

    /// Forgets piece `id` if it says no more than its absence would.
    fn remove_if_plain(&mut self, id: u32) {
        let piece = self.directory.piece(id);
        let status = Status { writers_chip: 0, ..piece.status.clone() };
        let is_plain = piece.residence == Residence::Home && status == Status::default();
        if is_plain && piece.places().eq([HOME]) {
            self.directory.remove(id);
        }
    }

    pub(super) fn set_residence(&mut self, tile: Tile, residence: Residence) {
        self.directory.set_residence(tile, residence);
    }

    /// See [`super::Devices::retire`].
    pub(super) fn retire(&mut self, buffer: Tile, has_users: bool) -> bool {
        let is_known = !self.directory.cut(buffer).is_empty();
        // The callback of a user may still read it.
        if is_known && !has_users {
            self.directory.set_residence(buffer, Residence::Resident);
        }
        is_known || has_users
    }

    /// Forgets `buffer`, which no task uses and nobody will read, once it has no transfer.
    pub(super) fn release(&mut self, buffer: Tile) -> Pending {
        let ids = self.directory.cut(buffer);
        let pending = self.latest_transfer(&ids);
        if pending.is_none() {
            ids.into_iter().for_each(|id| drop(self.directory.remove(id)));
            self.note_unused([buffer]);
        }
        pending
    }

    /// Has the next write-back free the segments at `tiles`, if they are empty then.
    pub(super) fn note_unused(&mut self, tiles: impl IntoIterator<Item = Tile>) {
        let ranges = tiles.into_iter().map(|tile| hull(&tile)).chain(self.unused.take());
        self.unused = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    }

    fn latest_transfer(&mut self, ids: &Ids) -> Pending {
        ids.iter().filter_map(|&id| self.directory.piece(id).status.transfer).max()
    }

    /// What `chip` holds of `range`.
    pub(super) fn contents(&mut self, chip: usize, range: &Range<usize>) -> Contents {
        let ids = self.directory.cut(span(range));
        let of_piece = |id| {
            let piece = self.directory.piece(id);
            match (piece.is_at(place(chip)), piece.is_at(HOME)) {
                _ if piece.status.transfer.is_some() => Contents::InTransit,
                (true, false) => Contents::OnlyCopies,
                (true, true) => Contents::Copies,
                (false, _) => Contents::Empty,
            }
        };
        ids.into_iter().map(of_piece).max().unwrap_or(Contents::Empty)
    }

    /// Starts to bring home what only `chip` holds of `range`, even if a task is to overwrite it,
    /// since that may fail. No task that is still writing there can succeed.
    pub(super) fn save(&mut self, chip: usize, range: &Range<usize>) {
        for id in self.directory.cut(span(range)) {
            let piece = self.directory.piece(id);
            if piece.is_at(place(chip)) && !piece.is_at(HOME) {
                self.start(id, chip, Direction::Out, 0);
            }
        }
    }

    /// Notes that `chip` no longer holds any of `tile`. For each piece that nobody else holds,
    /// `lose` is given the tile and its writer.
    pub(super) fn drop_copies(
        &mut self,
        chip: usize,
        tile: Tile,
        mut lose: impl FnMut(Tile, Writer) -> Arc<Loss>,
    ) {
        for id in self.directory.cut(tile) {
            let piece = self.directory.piece(id);
            if piece.is_at(HOME) {
                piece.remove_holder(place(chip));
            } else if piece.is_at(place(chip)) {
                piece.set_sole_holder(HOME);
                piece.status.loss =
                    piece.status.writer.take().map(|writer| lose(piece.tile(), writer));
            }
            self.remove_if_plain(id);
        }
    }

    /// Notes that the transfer of `tile` is over, and whether it has arrived at `chip` or at home.
    pub(super) fn end_transfer(&mut self, tile: Tile, chip: usize, arrived: Option<Direction>) {
        for id in self.directory.cut(tile) {
            let piece = self.directory.piece(id);
            piece.status.transfer = None;
            match arrived {
                Some(Direction::In) => piece.add_holder(place(chip)),
                // Otherwise a task on another chip has overwritten it meanwhile.
                Some(Direction::Out) if piece.is_at(place(chip)) => {
                    piece.add_holder(HOME);
                    piece.status.writer = None;
                }
                _ => {}
            }
        }
        let bytes = match arrived {
            Some(Direction::In) => &mut self.counters.bytes_in,
            Some(Direction::Out) => &mut self.counters.bytes_out,
            None => return,
        };
        *bytes += tile.area() as u64;
        self.counters.transfers += 1;
    }

    /// The residences of the pieces of `tile` that still bear `loss`.
    pub(super) fn marked(&mut self, tile: Tile, loss: &Arc<Loss>) -> Vec<(u32, Residence)> {
        let ids = self.directory.cut(tile);
        let if_marked = |id| {
            let piece = self.directory.piece(id);
            (piece.status.loss.as_ref() == Some(loss)).then_some((id, piece.residence))
        };
        ids.into_iter().filter_map(if_marked).collect()
    }

    /// Gives the bytes of `tile` that bear `loss` back to the caller.
    pub(super) fn clear_loss(&mut self, tile: Tile, loss: &Arc<Loss>) {
        for (id, _) in self.marked(tile, loss) {
            self.directory.piece(id).status.loss = None;
            self.remove_if_plain(id);
        }
    }
}

/// What a task that leaves has done to the bytes that it was to write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    NotPosted,
    /// It was posted, but has not started, or its chip has died.
    None,
    /// It may have written anything.
    Spoilt,
    Written(Writer),
}

/// What a segment holds, from the cheapest to evict to the dearest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Contents {
    Empty,
    Copies,
    InTransit,
    OnlyCopies,
}
