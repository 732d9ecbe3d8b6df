//! Group tasks. A group is posted only when it can have all its children at once, each with an
//! empty ring, so no member ever waits for a peer that is behind another task.

use std::ops::Range;

use smallvec::SmallVec;

use super::lane::Entry;
use super::{Crew, Ended};
use crate::clock::{self, MS};
use crate::graph::{Flag, Node, Phase};
use crate::sched::Turns;

/// How many groups may start ahead of one that has to wait.
const LOOKAHEAD: usize = 8;
/// How long the members of a failed group have to return by themselves.
const STOP_GRACE: u64 = 100 * MS;

impl Crew {
    /// The lanes that `node` may run on.
    pub(super) fn lanes_for(&self, node: &Node) -> Range<usize> {
        let options = node.options();
        options.pin.map_or(0..self.lanes.len(), |first| {
            first as usize..(first + options.group_size) as usize
        })
    }

    #[inline]
    pub(super) fn is_kept_for_group(&self, index: usize) -> bool {
        self.turns.as_ref().is_some_and(Turns::holding)
            && self.groups.front().is_some_and(|group| self.lanes_for(group).contains(&index))
    }

    pub(super) fn seat_groups(&mut self, ended: &mut Ended) {
        while !self.groups.is_empty() {
            if !self.try_group(0, ended) {
                if self.turns.is_none() {
                    self.turns = Some(Turns::new(clock::now()));
                    self.watch.call();
                }
                for index in 0..self.lanes.len() {
                    if self.is_kept_for_group(index) && self.lanes[index].is_ready() {
                        self.shorten(index, self.lanes[index].fixed(), ended);
                    }
                }
                if !self.try_group(0, ended) {
                    while (1..self.groups.len().min(LOOKAHEAD)).any(|at| self.try_group(at, ended))
                    {
                    }
                    return;
                }
            }
            self.turns = None;
        }
    }

    /// Posts the group at `at` in the queue, if enough children are idle.
    fn try_group(&mut self, at: usize, ended: &mut Ended) -> bool {
        let group = &self.groups[at];
        let size = group.options().group_size as usize;
        let is_idle = |&index: &usize| {
            let lane = &self.lanes[index];
            lane.is_ready()
                && lane.len() == 0
                && self.has_room(lane)
                && (at == 0 || !self.is_kept_for_group(index))
        };
        let idle: SmallVec<[_; 16]> = self.lanes_for(group).filter(is_idle).take(size).collect();
        // A member of a failed group may still be writing to the desk of one that has returned.
        let is_winding_up =
            |entry: &Entry| entry.is_member() && entry.hold.state().has(Flag::Faulted);
        if idle.len() < size
            || self.lanes.iter().filter_map(|it| it.entries.front()).any(is_winding_up)
        {
            return false;
        }
        let group = self.groups.remove(at).expect("it was indexed");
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
