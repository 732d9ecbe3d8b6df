//! Pipelining: posting tasks that are already in the graph behind their unfinished predecessors.
//!
//! When a ring runs empty, the next task costs a round trip through the parent, and perhaps two
//! sleeps. So a ring with few tasks is topped up with successors whose unfinished predecessors are
//! all in that ring. A well-filled ring is not: following chains departs from submit order, which
//! the layout of the data usually follows, while ready tasks arrive roughly in that order.

use smallvec::SmallVec;

use super::PoolState;
use super::placement::can_pipeline;
use crate::graph::{Flag, Hold, Node};

/// No successors are pipelined for a child whose ring and share of the backlog hold this many
/// tasks.
const ENOUGH_TASKS: usize = 64;
/// How many of a task's newest successors `pipeline_chain` examines. It runs for every posted task,
/// so it looks at few.
const CHAIN_CANDIDATES: usize = 4;
/// How many of a task's newest successors `pipeline_all` examines.
const FAN_OUT_CANDIDATES: usize = 32;

impl PoolState {
    fn is_short_of_tasks(&self, index: usize) -> bool {
        self.queues[index].len() + self.backlog.plain_len() / self.queues.len() < ENOUGH_TASKS
    }

    /// Posts, behind the newest task of child `index`, a successor that waits for nothing else, and
    /// repeats that along the chain. No other child could have started those tasks sooner.
    #[inline]
    pub(super) fn pipeline_chain(&mut self, index: usize) {
        let mut may_go_on = self.is_short_of_tasks(index);
        while may_go_on {
            let at = self.queues[index].len() - 1;
            // SAFETY: the entry holds a predecessor.
            let hold = |next| unsafe { Hold::of_successor(next, 1) };
            let next = self.pipeline_candidates(index, at, CHAIN_CANDIDATES).find_map(hold);
            may_go_on = next.is_some_and(|next| self.post_successor(index, at, next));
        }
    }

    /// If `index` is the only active child, posts every successor whose unfinished predecessors are
    /// all in its ring, and their successors in turn, until the ring is full.
    pub(super) fn pipeline_all(&mut self, index: usize) {
        if !self.is_short_of_tasks(index) || self.active_count() != 1 {
            return;
        }
        let (mut edges, mut found) =
            (std::mem::take(&mut self.edges), SmallVec::<[_; FAN_OUT_CANDIDATES]>::new());
        let mut at = 0;
        while at < self.queues[index].len() {
            for next in self.pipeline_candidates(index, at, FAN_OUT_CANDIDATES) {
                let count = edges.entry(next.id()).and_modify(|count| *count += 1).or_insert(1);
                // SAFETY: each edge was counted once, and its entry is still in the queue.
                found.extend(unsafe { Hold::of_successor(next, *count) });
            }
            while let Some(next) = found.pop() {
                self.post_successor(index, at, next);
            }
            at += 1;
        }
        edges.clear();
        self.edges = edges;
    }

    /// Of the `most` newest successors of entry `at`, those that may be posted to the same ring.
    #[inline]
    fn pipeline_candidates(
        &self,
        index: usize,
        at: usize,
        most: usize,
    ) -> impl Iterator<Item = &Node> {
        let node = &self.queues[index].entries[at].hold;
        let successors = node.successors().take(if can_pipeline(node) { most } else { 0 });
        successors.filter(move |next| self.may_post_early(index, next))
    }

    /// Posts `next`, whose latest predecessor is entry `at`. Returns false if it was not posted; it
    /// then becomes ready in the usual way, when its predecessors end.
    fn post_successor(&mut self, index: usize, at: usize, next: Hold) -> bool {
        let free_after = self.queues[index].ring.answered() + at as u64 + 1;
        let refused = match next.state().has(Flag::Faulted) || !self.has_room(&self.queues[index]) {
            true => Err(next),
            false => self.post(index, next, 0, free_after),
        };
        refused.map_err(|next| next.shed(1)).is_ok()
    }
}
