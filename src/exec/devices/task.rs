//! The gate's record of one device task.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::copies::Use;
use super::hull;
use super::transfers::Serial;
use crate::graph::tile::Tile;
use crate::graph::{Hold, Kind, Node, Spec};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// In the queues of its chips.
    Queued,
    /// Its segments are pinned, and it counts among the users of its pieces.
    Reserved,
    /// The pool has it, or has had it, and it counts among the writers.
    Posted,
}

/// A task's place in a queue.
pub(super) type Rank = (Reverse<i32>, u64);

pub(super) type Hulls = SmallVec<[Range<usize>; 4]>;

pub(super) struct DeviceTask {
    pub(super) stage: Stage,
    /// The last hold, while the task is ready and the pool does not have it.
    pub(super) hold: Option<Hold>,
    /// Its chip, or that of its first member. The others have the next ones.
    pub(super) chip: usize,
    pub(super) members: usize,
    pub(super) uses: SmallVec<[Use; 3]>,
    /// The bytes on the host that it writes. A task that needs them on the device cannot be pipelined.
    pub(super) host_writes: Vec<Tile>,
    pub(super) rank: Rank,
    pub(super) epoch: u32,
    /// Whether it may be run again, by itself or as a chunk of a loop.
    pub(super) has_retries: bool,
    /// Whether another task may be pipelined behind it.
    pub(super) may_lead: bool,
    /// Once it is `Reserved` and has its inputs: the operations that clear its outputs.
    pub(super) clears: Option<SmallVec<[Serial; 2]>>,
    /// Whether it was admitted behind its predecessors.
    pub(super) is_pipelined: bool,
    /// Whether it may be sent to another chip.
    pub(super) is_movable: bool,
    /// Its chips that have died since it was posted, each with the cause.
    pub(super) lost: Vec<(usize, crate::Error)>,
    /// How many processes have died in a hook that was called for it.
    pub(super) deaths: u8,
    /// When it was admitted, by the coarse clock.
    pub(super) since: u64,
}

/// The epoch at which `node` was submitted, or the launch that it is part of.
pub(crate) fn epoch_of(node: &Node) -> u32 {
    let is_submitted = |it: &&Node| it.parent().is_none_or(|parent| parent.kind() != Kind::Launch);
    node.lineage().find(is_submitted).unwrap_or(node).options().epoch
}

/// Whether a callback or a notification of its own tells of the end of `node`, with its data at home.
pub(super) fn calls_back(node: &Node) -> bool {
    (node.spec().has(Spec::CALLS_BACK) || node.options().notify) && !node.options().leaves_data
}

impl DeviceTask {
    pub(super) fn new(node: &Node, arrival: u64) -> Self {
        let (options, args) = (node.options(), node.args());
        let members = options.group_size as usize;
        let mut uses = SmallVec::new();
        for member in 0..members {
            let each = args.len() / members;
            let own = if options.split_args { &args[each * member..][..each] } else { args };
            uses.extend(own.iter().filter(|arg| arg.is_on_device()).map(|arg| Use {
                tile: Tile::of(arg).expect("it has bytes"),
                member: member as u16,
                reads: arg.reads(),
                writes: arg.writes(),
            }));
        }
        let on_host = args.iter().filter(|arg| arg.writes() && !arg.is_on_device());
        let as_whole = node.parent().filter(|it| it.options().is_loop).unwrap_or(node);
        let has_retries = as_whole.options().max_retries != 0;
        Self {
            stage: Stage::Queued,
            hold: None,
            chip: options.pin.unwrap_or(0) as usize,
            members,
            uses,
            host_writes: on_host.filter_map(Tile::of).collect(),
            rank: (Reverse(options.priority), arrival),
            epoch: epoch_of(node),
            has_retries,
            // A callback brings its outputs home, which no later task may be writing then. The end
            // of a member of a set may wait for tasks that need room.
            may_lead: members == 1 && !has_retries && !calls_back(node) && !options.is_in_set,
            clears: None,
            is_pipelined: false,
            is_movable: options.pin.is_none(),
            lost: Vec::new(),
            deaths: 0,
            since: crate::clock::coarse(),
        }
    }

    pub(super) fn chips(&self) -> Range<usize> {
        self.chip..self.chip + self.members
    }

    pub(super) fn chip_of(&self, arg: &Use) -> usize {
        self.chip + usize::from(arg.member)
    }

    pub(super) fn has_lost(&self, chip: usize) -> bool {
        self.lost.iter().any(|(dead, _)| *dead == chip)
    }

    /// The ranges that have to lie within one segment each on `chip`, sorted. Arguments whose hulls
    /// overlap share one, so that they alias as they do at home.
    pub(super) fn hulls(&self, chip: usize) -> Hulls {
        let own = self.uses.iter().filter(|arg| self.chip_of(arg) == chip);
        let mut hulls: Hulls = own.map(|arg| hull(&arg.tile)).collect();
        hulls.sort_unstable_by_key(|hull| hull.start);
        hulls.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps { last.end.max(next.end) } else { last.end };
            overlaps
        });
        hulls
    }
}
