//! Group tasks. A group is posted only when it can have all its children at once, each with an
//! empty ring, so no member ever waits for a peer that is behind another task.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::child_queue::Entry;
use super::queues::Queues;
use super::{Ended, is_faulted};
use crate::clock::{self, NEVER};
use crate::exec::process::ControlRegion;
use crate::exec::threads::{Ranked, Reservation};
use crate::graph::{Hold, Node, Phase};

/// Waiting groups that each need `size` of the same `eligible` children. If the first cannot start,
/// none of them can.
struct WaitList {
    eligible: Range<usize>,
    size: usize,
    /// Each with its number in the order of arrival.
    groups: Ranked<(u64, Hold)>,
}

/// The ready groups that wait for children.
pub(super) struct Groups {
    /// One for each combination of size and eligible children. None is empty.
    lists: Vec<WaitList>,
    /// The allocation of a list that has become empty, kept for the next list.
    spare: Ranked<(u64, Hold)>,
    arrivals: u64,
    /// While the most urgent group has to wait: alternates between keeping children idle for it and
    /// letting other tasks use them.
    reservation: Option<Reservation>,
    control: Arc<ControlRegion>,
}

/// The indices of the children that `node` may run on, in a pool of `count`.
pub(super) fn eligible_children(node: &Node, count: usize) -> Range<usize> {
    node.pin().map_or(0..count, |first| first..first + node.options().group_size as usize)
}

impl Groups {
    pub(super) fn new(control: Arc<ControlRegion>) -> Self {
        Self {
            lists: Vec::new(),
            spare: Ranked::default(),
            arrivals: 0,
            reservation: None,
            control,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub(super) fn has_reservation(&self) -> bool {
        self.reservation.is_some()
    }

    /// Gives the time at which the reservation next changes. [`Groups::start`] must follow.
    pub(super) fn advance_reservation(&mut self, now: u64) -> u64 {
        self.reservation.as_mut().map_or(NEVER, |reservation| reservation.advance(now))
    }

    /// Adds a group, in a pool of `count` children. [`Groups::start`] must follow.
    pub(super) fn push(&mut self, group: Hold, count: usize) {
        let eligible = eligible_children(&group, count);
        let (size, priority) = (group.options().group_size as usize, group.options().priority);
        let list = match self.lists.iter().position(|it| it.eligible == eligible && it.size == size)
        {
            Some(at) => &mut self.lists[at],
            None => {
                let groups = std::mem::take(&mut self.spare);
                self.lists.push_mut(WaitList { eligible, size, groups })
            }
        };
        self.arrivals += 1;
        list.groups.push(priority, (self.arrivals, group));
    }

    /// Removes the groups that are `unwanted`.
    pub(super) fn extract(
        &mut self,
        queues: &mut Queues,
        unwanted: impl Fn(&Hold) -> bool,
    ) -> Vec<Hold> {
        let mut gone = Vec::new();
        self.lists.retain_mut(|list| {
            list.groups.extract(|(_, group)| unwanted(group), &mut gone);
            !list.groups.is_empty()
        });
        self.reservation.take_if(|_| self.lists.is_empty());
        self.mark_reserved(queues);
        gone.into_iter().map(|(_, group)| group).collect()
    }

    /// Whether child `index` is being kept idle for a group in one of the first `count` lists.
    fn reserves(&self, count: usize, index: usize) -> bool {
        self.reservation.as_ref().is_some_and(Reservation::holding)
            && self.lists.iter().take(count).any(|list| list.eligible.contains(&index))
    }

    fn mark_reserved(&self, queues: &mut Queues) {
        for (index, queue) in queues.iter_mut().enumerate() {
            queue.is_reserved = self.reserves(usize::MAX, index);
        }
    }

    /// Posts every group for which enough children are idle, the most urgent first.
    #[inline]
    pub(super) fn start(&mut self, queues: &mut Queues, ended: &mut Ended) {
        while !self.is_empty() && self.start_one(queues, ended) {
            self.mark_reserved(queues);
        }
    }

    /// Posts the most urgent group that can start. If that is not the first, or there is none, it
    /// reserves children for the waiting groups, and takes back the tasks that wait in their rings.
    fn start_one(&mut self, queues: &mut Queues, ended: &mut Ended) -> bool {
        self.lists.sort_unstable_by_key(|list| {
            list.groups.peek().map(|(priority, &(arrival, _))| (Reverse(priority), arrival))
        });
        if self.try_list(queues, 0, ended) {
            return true;
        }
        queues.needs_supervisor |= self.reservation.is_none();
        self.reservation.get_or_insert_with(|| Reservation::new(clock::now()));
        self.mark_reserved(queues);
        for index in 0..queues.len() {
            if queues[index].is_reserved && queues[index].is_ready() {
                queues.shorten(index, queues[index].immovable(), ended);
            }
        }
        (0..self.lists.len()).any(|at| self.try_list(queues, at, ended))
    }

    /// Posts the first group of the list at `at`, if enough children are idle.
    fn try_list(&mut self, queues: &mut Queues, at: usize, ended: &mut Ended) -> bool {
        let WaitList { ref eligible, size, .. } = self.lists[at];
        let is_idle = |&index: &usize| {
            queues[index].is_ready() && queues.has_room(index, 1) && !self.reserves(at, index)
        };
        let idle: SmallVec<[_; 16]> = eligible.clone().filter(is_idle).take(size).collect();
        // A member of a failed group may still be writing to the rank slot of one that has
        // returned.
        let is_stopping = |entry: &Entry| entry.is_member() && is_faulted(&entry.hold);
        if idle.len() < size || queues.busy_children().any(|it| is_stopping(&queues[it].entries[0]))
        {
            return false;
        }
        let (_, group) = self.lists[at].groups.pop().expect("no list is empty");
        if self.lists[at].groups.is_empty() {
            self.spare = self.lists.remove(at).groups;
        }
        self.reservation.take_if(|_| at == 0);
        if !group.enter(Phase::Running) {
            ended.push(group);
            return true;
        }
        self.control.assign_group(idle.iter().map(|&index| queues[index].child));
        let members: SmallVec<[_; 16]> = (1..size).map(|_| group.share()).collect();
        for ((index, hold), rank) in
            idle.into_iter().zip(members.into_iter().chain([group])).zip(0..)
        {
            assert!(
                queues.post(index, hold, rank, 0, &[]).is_ok(),
                "any task fits in an empty ring"
            );
        }
        true
    }
}
