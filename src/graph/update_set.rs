//! *Update sets*: tasks that commute on the same bytes, or reduce into them with one operation.
//!
//! No edge joins two members (see `tracker/writer_sets.rs`). A member that is ready waits in its set
//! for a *turn*, which is the sole use of an accumulator:
//!
//! - the *target*, which is the bytes themselves. A commuting set has no other;
//! - in a reduction, a [`PrivateCopy`] if the target is taken. A copy passes from member to member
//!   for as long as some are waiting. Then it is combined into the target, which takes a turn too.
//!
//! A task gets its turns in all its sets at once or waits with none, so sets cannot deadlock. A copy
//! holds the members that have used it, so none of them ends before its part is in the target.
//!
//! This file has the state of a set; `engine/completion/turns.rs` moves the tasks. A node's lock comes
//! before those of its sets, which are taken in the order of their addresses.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Hold;
use super::tile::Tile;
use crate::Error;
use crate::call::Arg;
use crate::sync::{Mutex, MutexGuard, prefetch};

#[derive(Default)]
pub(crate) struct UpdateSet {
    /// Set when a member gets a fault. Whether that cancels a later task is then decided by the
    /// failure's record, as for any reader of its bytes.
    is_closed: AtomicBool,
    state: Mutex<SetState>,
}

impl UpdateSet {
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Keeps new tasks out.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, SetState> {
        self.state.lock()
    }
}

/// An accumulator in the arena, with the strides of the target.
pub(crate) struct PrivateCopy {
    /// The arena buffer, and the address in it that stands for the target's first byte.
    pub(crate) buffer: usize,
    pub(crate) start: usize,
    /// The members that have used it, each with the index of its argument.
    pub(crate) contributors: Vec<(Hold, usize)>,
    /// From this time on it is combined at the first chance, even if members are waiting.
    pub(crate) due_at: u64,
    /// Whether that time had come when it was last given back.
    pub(crate) is_due: bool,
}

/// What a node has of a set.
#[derive(Default)]
pub(crate) enum Turn {
    #[default]
    None,
    Target,
    Copy(PrivateCopy),
    /// The target, for a node that combines these copies into it.
    Combining(Vec<PrivateCopy>),
}

/// What a set can give a member now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Offer {
    Target,
    /// The idle copy with this index.
    Idle(usize),
    NewCopy,
}

/// What is to be done for a set.
pub(crate) enum Step {
    /// Try to start this member, which has been waiting.
    Start(Hold),
    /// The target has been taken for these.
    Combine(Vec<PrivateCopy>),
    /// These are of no use, since the reduction has failed.
    Discard(Vec<PrivateCopy>),
}

/// The failed member that cancels others.
#[derive(Clone)]
pub(crate) struct FailedMember {
    pub(crate) id: u64,
    pub(crate) cause: Error,
    /// It cancels the members whose `seq` is above this.
    pub(crate) after_seq: u64,
}

/// A member that waits for a turn. The greatest has the highest priority, and then the lowest `seq`.
struct Waiting {
    hold: Hold,
    rank: (i32, Reverse<u64>),
    /// The address of its [`Memberships`], only to prefetch them.
    memberships: usize,
}

impl Ord for Waiting {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.rank.cmp(&other.rank)
    }
}

impl PartialOrd for Waiting {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank
    }
}

impl Eq for Waiting {}

/// The members that wait for a turn. Most arrive in the order in which they leave, and skip the heap:
/// its `pop` would move a cache line between cores for each of its levels, under the set's lock.
#[derive(Default)]
struct WaitQueue {
    in_order: VecDeque<Waiting>,
    out_of_order: BinaryHeap<Waiting>,
}

impl WaitQueue {
    fn is_empty(&self) -> bool {
        self.in_order.is_empty() && self.out_of_order.is_empty()
    }

    fn push(&mut self, member: Waiting) {
        match self.in_order.back().is_none_or(|last| *last >= member) {
            true => self.in_order.push_back(member),
            false => self.out_of_order.push(member),
        }
    }

    fn pop(&mut self) -> Option<Waiting> {
        match self.out_of_order.peek() > self.in_order.front() {
            true => self.out_of_order.pop(),
            false => self.in_order.pop_front(),
        }
    }
}

/// The most copies that one node combines.
const MOST_COMBINED: usize = 256;

#[derive(Default)]
pub(crate) struct SetState {
    waiting: WaitQueue,
    /// The members that have a turn, and how many may have one at once.
    running: usize,
    width: usize,
    is_target_taken: bool,
    /// The number of copies, and those that nobody is using.
    copies: usize,
    idle: Vec<PrivateCopy>,
    /// Whether the arena has had no room for a copy since the target was last given back.
    lacks_memory: bool,
    /// Whether a failed node may have left an accumulator half updated.
    is_spoiled: bool,
    failed: Option<FailedMember>,
}

impl SetState {
    /// Lets up to `width` members have a turn at once, unless more may already.
    pub(crate) fn widen(&mut self, width: usize) {
        self.width = self.width.max(width);
    }

    pub(crate) fn offer(&self) -> Option<Offer> {
        // A copy that is due waits for the target, and another takes its place meanwhile.
        let may_grow = self.width > 1 && self.copies < 2 * self.width && !self.lacks_memory;
        match self.idle.iter().rposition(|copy| !copy.is_due) {
            _ if self.running >= self.width => None,
            Some(index) => Some(Offer::Idle(index)),
            None if !self.is_target_taken => Some(Offer::Target),
            None if may_grow => Some(Offer::NewCopy),
            None => self.idle.len().checked_sub(1).map(Offer::Idle),
        }
    }

    pub(crate) fn note_lack_of_memory(&mut self) {
        self.lacks_memory = true;
    }

    /// Takes up `offer`. `new` gives the copy if one is needed.
    pub(crate) fn accept(&mut self, offer: Offer, new: impl FnOnce() -> PrivateCopy) -> Turn {
        self.running += 1;
        match offer {
            Offer::Target => {
                self.is_target_taken = true;
                Turn::Target
            }
            Offer::Idle(index) => Turn::Copy(self.idle.swap_remove(index)),
            Offer::NewCopy => {
                self.copies += 1;
                Turn::Copy(new())
            }
        }
    }

    /// Queues a member for which there is no offer, given its last hold.
    pub(crate) fn wait(&mut self, hold: Hold, memberships: &Memberships) {
        let rank = (hold.options().priority, Reverse(hold.order().seq));
        self.waiting.push(Waiting { hold, rank, memberships: ptr::from_ref(memberships).addr() });
    }

    /// Ends a turn of a node that `has_failed` or not. Gives the copies that have been combined.
    pub(crate) fn give_back(&mut self, turn: Turn, has_failed: bool) -> Vec<PrivateCopy> {
        self.is_spoiled |= has_failed && !matches!(turn, Turn::None);
        self.running -= usize::from(matches!(turn, Turn::Target | Turn::Copy(_)));
        if matches!(turn, Turn::Target | Turn::Combining(_)) {
            (self.is_target_taken, self.lacks_memory) = (false, false);
        }
        match turn {
            Turn::Copy(copy) => self.idle.push(copy),
            Turn::Combining(copies) => return copies,
            Turn::None | Turn::Target => {}
        }
        Vec::new()
    }

    /// The next thing to do after a change. It is asked until it gives `None`.
    pub(crate) fn next_step(&mut self) -> Option<Step> {
        let is_last_chance = self.waiting.is_empty() || self.is_spoiled;
        if self.is_spoiled || !self.is_target_taken {
            let due = self.idle.extract_if(.., |copy| is_last_chance || copy.is_due);
            let due: Vec<_> = due.take(MOST_COMBINED).collect();
            if !due.is_empty() {
                self.copies -= due.len();
                self.is_target_taken |= !self.is_spoiled;
                return Some(if self.is_spoiled { Step::Discard(due) } else { Step::Combine(due) });
            }
        }
        self.offer()?;
        let first = self.waiting.pop()?;
        // If the workers keep in step, this one is the next for the same worker.
        if let Some(Waiting { hold, memberships, .. }) = self.waiting.in_order.get(self.width - 1) {
            hold.prefetch_member();
            let lines = (*memberships..memberships + size_of::<Memberships>()).step_by(64);
            lines.for_each(|line| prefetch(ptr::without_provenance::<u8>(line)));
        }
        Some(Step::Start(first.hold))
    }

    pub(crate) fn note_failure(&mut self, failed: FailedMember) {
        if self.failed.as_ref().is_none_or(|first| failed.after_seq < first.after_seq) {
            self.failed = Some(failed);
        }
    }

    /// The failure that cancels the member `seq`, if any does.
    pub(crate) fn failure_before(&self, seq: u64) -> Option<FailedMember> {
        self.failed.as_ref().filter(|failed| failed.after_seq < seq).cloned()
    }
}

/// A node's place in one set.
pub(crate) struct Membership {
    pub(crate) set: Arc<UpdateSet>,
    /// The index of its argument.
    pub(crate) arg: usize,
    /// In a reduction, the member that was submitted before it, unless that is known to have ended.
    pub(crate) previous: Option<u64>,
    pub(crate) turn: Turn,
}

impl Membership {
    pub(crate) fn new(set: Arc<UpdateSet>, previous: Option<u64>) -> Self {
        Self { set, arg: 0, previous, turn: Turn::None }
    }
}

/// How far a member has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum MemberPhase {
    /// It has not been given its sets. One that no domain has seen finds them when it is ready.
    #[default]
    Outside,
    Waiting,
    /// It has its turns, and its arguments name their accumulators.
    Started,
    /// It will not run again, and waits until the copies that it has used are combined.
    Returned,
    /// It waits until the reducing members that were submitted before it have ended.
    Combined,
}

/// The sets of one node. A slot keeps this, empty, for its next node.
#[derive(Default)]
pub(crate) struct Memberships {
    pub(crate) phase: MemberPhase,
    /// In the order in which the sets are locked.
    pub(crate) all: SmallVec<[Membership; 1]>,
    /// While it is `Started`: the index, address and `access` with which each commuting or reducing
    /// argument was submitted.
    pub(crate) originals: SmallVec<[(usize, usize, u32); 1]>,
}

impl Memberships {
    /// Enters the node in `sets`, one for each of its `args` that updates some bytes.
    pub(crate) fn join(&mut self, sets: impl Iterator<Item = Membership>, args: &[Arg]) {
        let indices =
            (0..args.len()).filter(|&at| args[at].is_update() && Tile::of(&args[at]).is_some());
        self.all
            .extend(sets.zip(indices).map(|(membership, arg)| Membership { arg, ..membership }));
        self.all.sort_by_key(|it| Arc::as_ptr(&it.set));
        self.all.dedup_by_key(|it| Arc::as_ptr(&it.set));
        self.phase = MemberPhase::Waiting;
    }

    /// Keeps new tasks out of its sets.
    pub(super) fn close(&self) {
        self.all.iter().for_each(|it| it.set.close());
    }
}

/// The sets of the nodes that are nested in a launch or a loop, whose edges no domain has found.
/// Those edges keep the members of different sets on the same bytes apart, so the bytes name the set.
#[derive(Default)]
pub(crate) struct NestedSets(FxHashMap<(Tile, u32), Arc<UpdateSet>>);

impl NestedSets {
    /// What [`Memberships::join`] needs for a node with these `args`.
    pub(crate) fn find(&mut self, args: &[Arg]) -> SmallVec<[Membership; 1]> {
        let keys = args.iter().filter(|arg| arg.is_update());
        let keys = keys.filter_map(|arg| Some((Tile::of(arg)?, arg.access)));
        keys.map(|key| Membership::new(self.0.entry(key).or_default().clone(), None)).collect()
    }
}
