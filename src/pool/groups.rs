//! Group tasks. A group is posted only when it can have all its children at once, each with an
//! empty ring, so no member ever waits for a peer that is behind another task.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::lane::Entry;
use super::{Crew, Ended};
use crate::clock::{self, MS};
use crate::graph::{Flag, Hold, Node, Phase};
use crate::sched::{Ranked, Turns};

/// How long the members of a failed group have to return by themselves.
pub(crate) const STOP_GRACE: u64 = 100 * MS;

/// Groups that need `size` of the same `lanes`. If the first cannot start, none of them can.
struct Queue {
    lanes: Range<usize>,
    size: usize,
    /// Each with its number in the order of arrival.
    groups: Ranked<(u64, Hold)>,
}

/// The ready groups that wait for children.
#[derive(Default)]
pub(super) struct Groups {
    /// None is empty.
    queues: Vec<Queue>,
    /// The memory of a queue that has run empty.
    spare: Ranked<(u64, Hold)>,
    arrivals: u64,
    /// Those of the most urgent group, while it has to wait.
    pub(super) turns: Option<Turns>,
}

impl Groups {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Adds a group that may run on `lanes`.
    pub(super) fn push(&mut self, group: Hold, lanes: Range<usize>) {
        let (size, priority) = (group.options().group_size as usize, group.options().priority);
        let queue = match self.queues.iter().position(|it| it.lanes == lanes && it.size == size) {
            Some(at) => &mut self.queues[at],
            None => {
                let groups = std::mem::take(&mut self.spare);
                self.queues.push_mut(Queue { lanes, size, groups })
            }
        };
        self.arrivals += 1;
        queue.groups.push(priority, (self.arrivals, group));
    }

    /// Puts the queues in the order of their first groups: by priority, and then by arrival.
    fn sort(&mut self) {
        self.queues.sort_unstable_by_key(|queue| {
            queue.groups.peek().map(|(priority, &(arrival, _))| (Reverse(priority), arrival))
        });
    }

    fn pop(&mut self, at: usize) -> Hold {
        let (_, group) = self.queues[at].groups.pop().expect("no queue is empty");
        if self.queues[at].groups.is_empty() {
            self.spare = self.queues.remove(at).groups;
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
        self.queues.retain_mut(|queue| {
            queue.groups.extract(|(_, group)| unwanted(group), &mut gone);
            !queue.groups.is_empty()
        });
        out.extend(gone.into_iter().map(|(_, group)| group));
        if self.is_empty() {
            self.turns = None;
        }
    }

    /// Whether lane `index` is being kept idle for one of the first `count` queues.
    #[inline]
    fn keeps(&self, count: usize, index: usize) -> bool {
        self.turns.as_ref().is_some_and(Turns::holding)
            && self.queues.iter().take(count).any(|queue| queue.lanes.contains(&index))
    }
}

/// The lanes, among `count`, that `node` may run on.
pub(super) fn lanes_for(node: &Node, count: usize) -> Range<usize> {
    let options = node.options();
    options.pin.map_or(0..count, |first| first as usize..(first + options.group_size) as usize)
}

impl Crew {
    #[inline]
    pub(super) fn is_kept_for_group(&self, index: usize) -> bool {
        self.groups.keeps(usize::MAX, index)
    }

    /// Posts every group for which enough children are idle, the most urgent first.
    pub(super) fn seat_groups(&mut self, ended: &mut Ended) {
        while !self.groups.is_empty() {
            self.groups.sort();
            let mut seated = self.try_group(0, ended).then_some(0);
            if seated.is_none() {
                self.make_way_for_groups(ended);
                seated = (0..self.groups.queues.len()).find(|&at| self.try_group(at, ended));
            }
            match seated {
                Some(0) => self.groups.turns = None,
                Some(_) => {}
                None => return,
            }
        }
    }

    /// Takes back the tasks that wait in the rings of the lanes that are kept for groups.
    fn make_way_for_groups(&mut self, ended: &mut Ended) {
        if self.groups.turns.is_none() {
            self.groups.turns = Some(Turns::new(clock::now()));
            self.watch.call();
        }
        for index in 0..self.lanes.len() {
            if self.is_kept_for_group(index) && self.lanes[index].is_ready() {
                self.shorten(index, self.lanes[index].fixed(), ended);
            }
        }
    }

    /// Posts the first group of the queue at `at`, if enough children are idle.
    fn try_group(&mut self, at: usize, ended: &mut Ended) -> bool {
        let Queue { ref lanes, size, .. } = self.groups.queues[at];
        let is_idle = |&index: &usize| {
            let lane = &self.lanes[index];
            lane.is_ready()
                && lane.len() == 0
                && self.has_room(lane)
                && !self.groups.keeps(at, index)
        };
        let idle: SmallVec<[_; 16]> = lanes.clone().filter(is_idle).take(size).collect();
        // A member of a failed group may still be writing to the desk of one that has returned.
        let is_winding_up =
            |entry: &Entry| entry.is_member() && entry.hold.state().has(Flag::Faulted);
        if idle.len() < size
            || self.lanes.iter().filter_map(|it| it.entries.front()).any(is_winding_up)
        {
            return false;
        }
        let group = self.groups.pop(at);
        if !group.enter(Phase::Running) {
            ended.push(group);
            return true;
        }
        self.post.seat_group(idle.iter().map(|&index| self.lanes[index].child));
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
        for index in 0..self.lanes.len() {
            let is_member = |crew: &Self| {
                crew.lanes[index].entries.front().is_some_and(|entry| entry.hold.id() == id)
            };
            if is_member(self) && self.lanes[index].is_ready() {
                // What is behind it goes too: the child may be about to be killed.
                self.take_back(index, 0, ended);
                if is_member(self) {
                    let lane = &mut self.lanes[index];
                    lane.ring.ask_to_stop();
                    lane.kill_at = lane.kill_at.min(clock::now() + STOP_GRACE);
                    self.watch.call();
                }
            }
        }
    }
}
