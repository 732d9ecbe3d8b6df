//! Which bytes a wait has to settle: those that the awaited tasks, or any before them in the graph,
//! have used on a device. It leaves the data of other tasks where it is, and does not wait for it.
//!
//! Bytes that are used on a device get one of 64 *marks*, until they have been settled. A task has
//! the marks of its own device arguments and of the tasks before it. It finds the latter on its
//! bytes, where those tasks have left them, since edges to tasks that have ended do not exist.
//!
//! Every shortcut errs towards settling more: marks are shared when there are too few, a task that
//! follows others by their ids or has nested ones gets all marks, and after a launch or with too many
//! pieces the next wait settles everything.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::losses::client_of;
use crate::graph::tile::Tile;
use crate::graph::{Client, Flag, Kind, Node, Table};
use crate::memory::directory::{Directory, Piece};

/// The most pieces and jobs that are told apart. A wait looks at each.
const MOST_ENTRIES: usize = 1024;

/// A bit for each.
type Marks = u64;

/// The tasks whose bytes the caller is about to get back.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Task(u64),
    Job(Client),
    All,
}

#[derive(Clone, Default, PartialEq)]
struct Label {
    /// Under which the bytes themselves have to be settled.
    own: Marks,
    /// Those of the tasks that have written them, and of those that have used them in any way.
    of_writers: Marks,
    of_users: Marks,
}

#[derive(Default)]
pub(super) struct Coverage {
    labels: Directory<Label>,
    /// Has every `Label::own`.
    live: Marks,
    /// The number of the mark that was given out last.
    turn: u32,
    /// By slot, the latest node that has had marks.
    by_slot: Vec<(u64, Marks)>,
    by_job: FxHashMap<Client, Marks>,
    /// Whether tasks go unnoted, so that a wait has to settle everything.
    is_blind: bool,
}

impl Coverage {
    /// Gives `node` its marks. Its predecessors have ended, and it has yet to be seen to.
    pub(super) fn note(&mut self, node: &Node) {
        if self.is_blind || self.live == 0 && !node.is_device_task() {
            return;
        }
        let has_hidden_edges = node.options().follows_by_id || node.state().has(Flag::Nests);
        let mut marks = if has_hidden_edges { Marks::MAX } else { 0 };
        let args = node.args().iter().filter_map(|arg| Some((arg, Tile::of(arg)?)));
        let args: SmallVec<[_; 4]> = args.collect();
        for &(arg, tile) in &args {
            let is_on_device = arg.is_on_device();
            let ids = if is_on_device { self.labels.cover(tile) } else { self.labels.cut(tile) };
            let mut new = None;
            for id in ids {
                if is_on_device && self.labels.piece(id).status.own == 0 {
                    self.labels.piece(id).status.own = *new.get_or_insert_with(|| self.new_mark());
                }
                let label = &self.labels.piece(id).status;
                marks |= if arg.writes() { label.of_users } else { label.of_writers };
                marks |= if is_on_device { label.own } else { 0 };
            }
        }
        if marks == 0 && node.kind() != Kind::Launch {
            return;
        }
        for &(arg, tile) in &args {
            for id in self.labels.cover(tile) {
                let label = &mut self.labels.piece(id).status;
                label.of_users |= marks;
                label.of_writers |= if arg.writes() { marks } else { 0 };
            }
        }
        self.remember(node, marks);
        // A launch is ordered by bytes that are not among its arguments.
        self.is_blind =
            node.kind() == Kind::Launch || self.labels.len() + self.by_job.len() > MOST_ENTRIES;
    }

    /// The next mark that is free, or else just the next.
    fn new_mark(&mut self) -> Marks {
        let taken = self.live.rotate_right(self.turn + 1).trailing_ones();
        self.turn = (self.turn + 1 + taken) % Marks::BITS;
        self.live |= 1 << self.turn;
        1 << self.turn
    }

    fn remember(&mut self, node: &Node, marks: Marks) {
        let (id, slot, client) = (node.id(), Table::index_of(node.id()), client_of(node));
        if self.by_slot.len() <= slot {
            self.by_slot.resize(slot + 1, (0, 0));
        }
        let (last, known) = self.by_slot[slot];
        self.by_slot[slot] = (id, if last == id { known | marks } else { marks });
        if client.is_job() {
            *self.by_job.entry(client).or_default() |= marks;
        }
    }

    /// `None` if everything has to be settled.
    pub(super) fn marks_of(&self, awaited: Awaited) -> Option<Marks> {
        let marks = match awaited {
            Awaited::Task(id) => match self.by_slot.get(Table::index_of(id)) {
                Some(&(last, marks)) if last == id => marks,
                Some(&(last, _)) if last > id => Marks::MAX,
                _ => 0,
            },
            Awaited::Job(client) => self.by_job.get(&client).copied().unwrap_or(0),
            Awaited::All => return None,
        };
        Some(marks).filter(|_| !self.is_blind)
    }

    pub(super) fn are_all(&self, marks: Marks) -> bool {
        self.live & !marks == 0
    }

    /// The bytes that have one of `marks`.
    pub(super) fn tiles(&self, marks: Marks) -> Vec<Tile> {
        let is_marked = |it: &&Piece<Label>| it.status.own & marks != 0;
        match self.live & marks {
            0 => Vec::new(),
            _ => self.labels.pieces().filter(is_marked).map(|piece| piece.tile()).collect(),
        }
    }

    /// Notes that `tile` has been settled. A task that is still using it will mark it again.
    pub(super) fn settled(&mut self, tile: Tile) {
        for id in self.labels.cut(tile) {
            self.labels.piece(id).status.own = 0;
        }
    }

    /// Frees the marks that no bytes have any more.
    pub(super) fn sweep(&mut self) {
        let live = self.labels.pieces().fold(0, |live, piece| live | piece.status.own);
        self.labels.retain(|label| {
            (label.of_writers, label.of_users) = (label.of_writers & live, label.of_users & live);
            *label != Label::default()
        });
        self.by_job.retain(|_, marks| {
            *marks &= live;
            *marks != 0
        });
        self.live = live;
    }

    /// Begins anew if it has been blind, as everything is about to be settled. True if it has been.
    pub(super) fn recover(&mut self) -> bool {
        let was_blind = std::mem::take(&mut self.is_blind);
        if was_blind {
            (self.labels, self.live, self.by_job) = Default::default();
        }
        was_blind
    }
}
