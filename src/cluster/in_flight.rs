//! Tasks that have been sent to a child and not yet answered.
//!
//! A child can return a pipelined task only when all its predecessors have ended there, and until
//! then whatever uses its bytes in that child waits for it, transfers too. Two rules keep that wait
//! short:
//! - A predecessor that can be taken back must be the task's only unfinished one. Then the two come
//!   back together, and the predecessor is *parked*, keeping its data in the child, until its
//!   successors are back too.
//! - A pipelined task that is cancelled is *cancelled in flight* until the child answers for it.
//!   The caller has its buffers back at once, and no transfer touches its bytes in the child.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::copies::Copies;
use super::id_map::IdMap;
use crate::Arg;
use crate::clock::NEVER;
use crate::graph::Hold;
use crate::graph::tracker::TileIndex;
use crate::memory::directory::data_args;

pub(super) type Predecessors = SmallVec<[u64; 4]>;

pub(super) struct SentTask {
    pub(super) hold: Hold,
    pub(super) child: usize,
    /// The predecessors that it was pipelined behind; empty if it was ready when it was sent.
    pub(super) predecessors: Predecessors,
    /// The one among those that can be taken back, if there is one.
    pub(super) movable_predecessor: Option<u64>,
    /// How many tasks in flight have this one as their `movable_predecessor`.
    pub(super) successors: u32,
    /// From when on it may move to another child; `NEVER` if it has to run in this one.
    pub(super) movable_at: u64,
    /// Its place in the order of sending.
    serial: u64,
    pub(super) sent_at: u64,
    /// Whether the child has been asked to return it.
    pub(super) is_asked_back: bool,
    /// Whether it goes back to the worker above if it is returned.
    pub(super) is_wanted_above: bool,
}

impl SentTask {
    /// Even a task that must run in this child comes back with its predecessor, since it may not
    /// run without it.
    pub(super) fn can_be_taken_back(&self) -> bool {
        self.movable_at != NEVER || self.movable_predecessor.is_some()
    }
}

#[derive(Default)]
pub(super) struct InFlight {
    pub(super) tasks: IdMap<SentTask>,
    pub(super) parked: FxHashMap<u64, SentTask>,
    pub(super) cancelled: FxHashSet<u64>,
    /// The number of tasks sent so far.
    serial: u64,
}

impl InFlight {
    pub(super) fn insert(
        &mut self,
        hold: Hold,
        child: usize,
        predecessors: Predecessors,
        movable_at: u64,
        now: u64,
    ) {
        let movable_predecessor = predecessors.iter().copied().find(|&id| {
            let predecessor = self.tasks.get_mut(id).filter(|it| it.can_be_taken_back());
            predecessor.map(|it| it.successors += 1).is_some()
        });
        self.serial += 1;
        let sent = SentTask {
            hold,
            child,
            predecessors,
            movable_predecessor,
            successors: 0,
            movable_at,
            serial: self.serial,
            sent_at: now,
            is_asked_back: false,
            is_wanted_above: false,
        };
        self.tasks.insert(sent.hold.id(), sent);
    }

    /// Task `id`, if `child` has it.
    pub(super) fn at(&self, child: usize, id: u64) -> Option<&SentTask> {
        self.tasks.get(id).filter(|sent| sent.child == child)
    }

    /// Task `id`, which may be parked.
    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut SentTask> {
        self.tasks.get_mut(id).or_else(|| self.parked.get_mut(&id))
    }

    /// The ids of the tasks that are `wanted`, in the order of sending.
    pub(super) fn select(&self, wanted: impl Fn(&SentTask) -> bool) -> Vec<u64> {
        let found = self.tasks.iter().filter(|(_, sent)| wanted(sent));
        let mut found: Vec<_> = found.map(|(id, sent)| (sent.serial, id)).collect();
        found.sort_unstable();
        found.into_iter().map(|(_, id)| id).collect()
    }

    /// Counts one pipelined successor less for task `id`. Gives the task if it is parked and has
    /// none left.
    pub(super) fn unlink(&mut self, id: Option<u64>) -> Option<SentTask> {
        let sent = self.get_mut(id?)?;
        sent.successors = sent.successors.saturating_sub(1);
        if sent.successors == 0 { self.parked.remove(&id?) } else { None }
    }

    /// Whether a task with `args` needs bytes sent to `child` that a task cancelled in flight still
    /// has there.
    pub(super) fn blocks(&self, child: usize, args: &[Arg], copies: &mut Copies) -> bool {
        if self.cancelled.is_empty() {
            return false;
        }
        let cancelled = self.cancelled.iter().filter_map(|&id| self.at(child, id));
        let theirs = cancelled.flat_map(|sent| data_args(sent.hold.args()));
        let theirs = TileIndex::new(theirs.map(|(_, tile)| tile));
        data_args(args)
            .any(|(arg, tile)| arg.reads() && copies.lacks(child, tile) && theirs.overlaps(&tile))
    }
}
