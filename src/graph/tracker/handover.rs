//! Taking the history of some bytes out of one tracker, as a list of uses that another can enter.

use super::history::History;
use super::writer_sets::is_stand_in;
use super::{Progress, TaskRef, Tracker};
use crate::graph::tile::{Side, Tile};

/// What a tracker knows of some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Unused,
    /// A new reader would follow no task, and no failure would cancel it.
    Readable,
    /// A last writer is unfinished or poisoned.
    Written,
    /// The same, and some of the bytes belong to an update set, which cannot leave its tracker.
    Updated,
}

/// That `task`, which may be a join of readers, has read or written `tile`.
pub(crate) struct PastUse {
    pub task: TaskRef,
    pub tile: Tile,
    pub writes: bool,
}

impl Tracker {
    pub fn usage(&self, span: Tile, progress: &impl Progress) -> Usage {
        let (mut is_used, mut is_written, mut has_set) = (self.overlays.meet(&span), false, false);
        self.pieces.histories(&span, &mut |_, history| is_used |= !history.is_empty());
        self.writers(span, |writer| is_written = is_written || progress.matters(writer));
        if is_written && self.sets.is_some() {
            self.entered_users(span, |user| has_set |= is_stand_in(user));
        }
        match (is_used, is_written, has_set) {
            (_, true, true) => Usage::Updated,
            (_, true, false) => Usage::Written,
            (true, ..) => Usage::Readable,
            (false, ..) => Usage::Unused,
        }
    }

    /// Forgets the bytes of `span`, and gives the uses of them that still matter, in submit order. Those
    /// are only reads, unless the bytes are [`Usage::Written`], which `has_writers` says.
    pub fn take_uses(
        &mut self,
        span: Tile,
        has_writers: bool,
        progress: &impl Progress,
    ) -> Vec<PastUse> {
        let mut uses = Vec::new();
        let mut add = |tile: &Tile, writer: Option<TaskRef>, readers: &History| {
            let writer = writer.map(|task| (task, true));
            let readers = readers.readers_in_any_order().filter(|&it| !progress.finished(it));
            for (task, writes) in readers.map(|task| (task, false)).chain(writer) {
                tile.cut(&span, &mut |tile, side| {
                    uses.extend((side == Side::Inside).then_some(PastUse { task, tile, writes }));
                });
            }
        };
        self.pieces.histories(&span, &mut |tile, history| {
            add(tile, history.writer().filter(|&it| has_writers && progress.matters(it)), history);
        });
        // An overlay's writer is kept even if it has succeeded, since it may hide one that has failed.
        self.overlays.histories(&span, &mut |tile, writer, readers| {
            add(tile, writer.filter(|_| has_writers), readers)
        });
        self.forget(span);
        // A task's reads are entered before its writes.
        uses.sort_by_key(|it| (it.task.seq, it.writes));
        uses
    }
}
