//! Posting tasks that are already in the graph behind their unfinished predecessors.
//!
//! A ring that runs dry costs a round trip through the parent, and perhaps two sleeps. So a short
//! ring is topped up with tasks that wait only for what is in it. A long one is left alone: ready
//! tasks come in about submit order, which their data usually follows too.

use smallvec::SmallVec;

use super::Crew;
use super::placement::can_chain;
use crate::graph::{Flag, Hold, Node};

/// With this many tasks at hand for a child, it can do without followers.
const PLENTY: usize = 64;
/// How many of a task's newest successors are considered: in a chain, and otherwise.
const FOLLOWERS: (usize, usize) = (4, 32);

impl Crew {
    fn is_short_of_tasks(&self, index: usize) -> bool {
        self.lanes[index].len() + self.backlog.plain_len() / self.lanes.len() < PLENTY
    }

    /// Posts behind the newest task of lane `index` a successor that waits for nothing else, and
    /// so on. That takes no work from other children.
    #[inline]
    pub(super) fn follow_chain(&mut self, index: usize) {
        let mut may_go_on = self.is_short_of_tasks(index);
        while may_go_on {
            let at = self.lanes[index].len() - 1;
            // SAFETY: the entry holds a predecessor.
            let hold = |next| unsafe { Hold::of_successor(next, 1) };
            let next = self.followers(index, at, FOLLOWERS.0).find_map(hold);
            may_go_on = next.is_some_and(|next| self.post_follower(index, at, next));
        }
    }

    /// If lane `index` is the only one in use, posts all that waits for nothing outside its ring,
    /// and so on until the ring is full.
    pub(super) fn follow_all(&mut self, index: usize) {
        if !self.is_short_of_tasks(index) || self.width() != 1 {
            return;
        }
        let (mut edges, mut found) =
            (std::mem::take(&mut self.edges), SmallVec::<[_; FOLLOWERS.1]>::new());
        let mut at = 0;
        while at < self.lanes[index].len() {
            for next in self.followers(index, at, FOLLOWERS.1) {
                let count = edges.entry(next.id()).and_modify(|count| *count += 1).or_insert(1);
                // SAFETY: each edge was counted once, and its entry is still in the lane.
                found.extend(unsafe { Hold::of_successor(next, *count) });
            }
            while let Some(next) = found.pop() {
                self.post_follower(index, at, next);
            }
            at += 1;
        }
        edges.clear();
        self.edges = edges;
    }

    /// Those of the `most` newest successors of entry `at` that could go to its ring.
    #[inline]
    fn followers(&self, index: usize, at: usize, most: usize) -> impl Iterator<Item = &Node> {
        let node = &self.lanes[index].entries[at].hold;
        let successors = node.successors().take(if can_chain(node) { most } else { 0 });
        successors.filter(move |next| self.may_go_early(index, next))
    }

    /// Posts `next`, whose latest predecessor is entry `at`. False if it is left to its edges.
    fn post_follower(&mut self, index: usize, at: usize, next: Hold) -> bool {
        let free_after = self.lanes[index].ring.answered() + at as u64 + 1;
        let refused = match next.state().has(Flag::Faulted) || !self.has_room(&self.lanes[index]) {
            true => Err(next),
            false => self.post(index, next, 0, free_after),
        };
        refused.map_err(|next| next.shed(1)).is_ok()
    }
}
