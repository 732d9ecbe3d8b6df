//! Group tasks. A group is posted only when it can have all its children at once, each with an
//! empty ring, so no member ever waits for a peer that is behind another task.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::child_queue::Entry;
use super::{Ended, PoolState};
use crate::clock::{self, MS};
use crate::exec::threads::{Ranked, Reservation};
use crate::graph::{Flag, Hold, Node, Phase};

/// How long the members of a failed group have to return by themselves.
pub(crate) const STOP_GRACE: u64 = 100 * MS;

/// Waiting groups that each need `size` of the same `eligible` children. If the first cannot start,
/// none of them can.
struct WaitList {
    eligible: Range<usize>,
    size: usize,
    /// Each with its number in the order of arrival.
    groups: Ranked<(u64, Hold)>,
}

/// The ready groups that wait for children.
#[derive(Default)]
pub(super) struct Groups {
    /// One for each combination of size and eligible children. None is empty.
    lists: Vec<WaitList>,
    /// The allocation of a list that has become empty, kept for the next list.
    spare: Ranked<(u64, Hold)>,
    arrivals: u64,
    /// While the most urgent group has to wait: alternates between keeping children idle for it and
    /// letting other tasks use them.
    pub(super) reservation: Option<Reservation>,
}

impl Groups {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    /// Adds a group that may run on the `eligible` children.
    pub(super) fn push(&mut self, group: Hold, eligible: Range<usize>) {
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

    /// Sorts the lists by their first groups: by priority, and then by arrival.
    fn sort(&mut self) {
        self.lists.sort_unstable_by_key(|list| {
            list.groups.peek().map(|(priority, &(arrival, _))| (Reverse(priority), arrival))
        });
    }

    fn pop(&mut self, at: usize) -> Hold {
        let (_, group) = self.lists[at].groups.pop().expect("no queue is empty");
        if self.lists[at].groups.is_empty() {
            self.spare = self.lists.remove(at).groups;
        }
        group
    }

    /// Moves the groups that `unwanted` picks to `out`.
    pub(super) fn extract(
        &mut self,
        unwanted: impl Fn(&Hold) -> bool,
        out: &mut impl Extend<Hold>,
    ) {
        let mut gone = Vec::new();
        self.lists.retain_mut(|list| {
            list.groups.extract(|(_, group)| unwanted(group), &mut gone);
            !list.groups.is_empty()
        });
        out.extend(gone.into_iter().map(|(_, group)| group));
        if self.is_empty() {
            self.reservation = None;
        }
    }

    /// Whether child `index` is being kept idle for a group in one of the first `count` lists.
    #[inline]
    fn keeps(&self, count: usize, index: usize) -> bool {
        self.reservation.as_ref().is_some_and(Reservation::holding)
            && self.lists.iter().take(count).any(|list| list.eligible.contains(&index))
    }
}

/// The indices of the children that `node` may run on, in a pool of `count`.
pub(super) fn eligible_children(node: &Node, count: usize) -> Range<usize> {
    let options = node.options();
    options.pin.map_or(0..count, |first| first as usize..(first + options.group_size) as usize)
}

impl PoolState {
    #[inline]
    pub(super) fn is_kept_for_group(&self, index: usize) -> bool {
        self.groups.keeps(usize::MAX, index)
    }

    /// Posts every group for which enough children are idle, the most urgent first.
    pub(super) fn start_groups(&mut self, ended: &mut Ended) {
        while !self.groups.is_empty() {
            self.groups.sort();
            let mut started = self.try_group(0, ended).then_some(0);
            if started.is_none() {
                self.make_way_for_groups(ended);
                started = (0..self.groups.lists.len()).find(|&at| self.try_group(at, ended));
            }
            match started {
                Some(0) => self.groups.reservation = None,
                Some(_) => {}
                None => return,
            }
        }
    }

    /// Takes back the tasks that wait in the rings of the children that are kept for groups.
    fn make_way_for_groups(&mut self, ended: &mut Ended) {
        if self.groups.reservation.is_none() {
            self.groups.reservation = Some(Reservation::new(clock::now()));
            self.supervision.notify();
        }
        for index in 0..self.queues.len() {
            if self.is_kept_for_group(index) && self.queues[index].is_ready() {
                self.shorten(index, self.queues[index].immovable(), ended);
            }
        }
    }

    /// Posts the first group of the list at `at`, if enough children are idle.
    fn try_group(&mut self, at: usize, ended: &mut Ended) -> bool {
        let WaitList { ref eligible, size, .. } = self.groups.lists[at];
        let is_idle = |&index: &usize| {
            let queue = &self.queues[index];
            queue.is_ready()
                && queue.len() == 0
                && self.has_room(queue)
                && !self.groups.keeps(at, index)
        };
        let idle: SmallVec<[_; 16]> = eligible.clone().filter(is_idle).take(size).collect();
        // A member of a failed group may still be writing to the rank slot of one that has
        // returned.
        let is_stopping =
            |entry: &Entry| entry.is_member() && entry.hold.state().has(Flag::Faulted);
        if idle.len() < size
            || self.queues.iter().filter_map(|it| it.entries.front()).any(is_stopping)
        {
            return false;
        }
        let group = self.groups.pop(at);
        if !group.enter(Phase::Running) {
            ended.push(group);
            return true;
        }
        self.control.assign_group(idle.iter().map(|&index| self.queues[index].child));
        let members: SmallVec<[_; 16]> = (1..size).map(|_| group.share()).collect();
        for (rank, (index, hold)) in
            idle.into_iter().zip(members.into_iter().chain([group])).enumerate()
        {
            assert!(
                self.post(index, hold, rank as u32, 0).is_ok(),
                "any task fits in an empty ring"
            );
        }
        true
    }

    /// Stops the other members of the group `id`, which has failed.
    pub(super) fn stop_members(&mut self, id: u64, ended: &mut Ended) {
        for index in 0..self.queues.len() {
            let is_member = |pool: &Self| {
                pool.queues[index].entries.front().is_some_and(|entry| entry.hold.id() == id)
            };
            if is_member(self) && self.queues[index].is_ready() {
                // Take back the tasks behind the member too, since the child may soon be killed.
                self.take_back(index, 0, ended);
                if is_member(self) {
                    let queue = &mut self.queues[index];
                    queue.ring.ask_to_stop();
                    queue.kill_at = queue.kill_at.min(clock::now() + STOP_GRACE);
                    self.supervision.notify();
                }
            }
        }
    }
}
