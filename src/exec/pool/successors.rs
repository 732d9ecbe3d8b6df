//! Which tasks a pool pipelines: see [`crate::exec::pipeline`].
//!
//! A new task is posted behind its predecessors at once, if they are in one ring.
//!
//! When a ring runs empty, the next task costs a round trip through the parent, and perhaps two
//! sleeps. So a ring with few tasks is topped up with successors whose unfinished predecessors are
//! all in that ring. A well-filled ring is not: following chains departs from submit order, which
//! the layout of the data usually follows, while ready tasks arrive roughly in that order.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::is_faulted;
use super::placement::{BATCH, Placement};
use super::queues::Queues;
use crate::exec::pipeline::{Predecessor, can_pipeline, common_worker};
use crate::graph::{Gate, Hold, Node, Table};

/// How many of a task's newest successors `pipeline_chain` examines. It runs for every posted task,
/// so it looks at few.
const CHAIN_CANDIDATES: usize = 4;
/// How many of a task's newest successors `pipeline_all` examines.
const FAN_OUT_CANDIDATES: usize = 32;

/// Scratch space of `pipeline_all`: by task id, how many of its predecessors were found in the ring.
pub(super) type EdgeCounts = FxHashMap<u64, u32>;

/// Whether the ring of child `index` and its share of the backlog are less than a batch.
fn is_short_of_tasks(queues: &Queues, index: usize) -> bool {
    queues[index].len() + queues.backlog.of(None).plain_len() / queues.len() < BATCH
}

impl Placement {
    /// Whether `node` may be posted to child `index` before its predecessors have ended.
    #[inline]
    fn may_post_early(&self, queues: &Queues, index: usize, node: &Node) -> bool {
        let options = node.options();
        can_pipeline(node)
            && node.kind().pool().is_some()
            && node.kind().worker_type() == queues[index].place.worker_type
            && node.pin().is_none_or(|pin| pin == index)
            && self.accepts(queues, index)
            && options.priority == 0
            && !self.has_priorities
    }

    /// See [`super::Pool::post_behind`].
    #[inline]
    pub(super) fn post_behind(
        &mut self,
        queues: &mut Queues,
        table: &Table,
        hold: Hold,
        predecessors: &[u64],
    ) -> Option<Hold> {
        // The number of tasks behind the latest predecessor.
        let mut gap = u32::MAX;
        // A task keeps its whereabouts only while it is in the ring, or has succeeded there.
        let locate = |id| {
            let (child, position) = table.whereabouts(id)?;
            let index = queues.index_of(child as usize)?;
            gap = gap.min((queues[index].tail() as u32).wrapping_sub(position).wrapping_sub(1));
            Some(Predecessor::Posted(index))
        };
        let index = common_worker(predecessors, locate);
        let Some(index) = index.filter(|&index| self.may_post_early(queues, index, &hold)) else {
            return Some(hold);
        };
        self.stream.count_submit();
        let would_be_stolen = gap != 0
            && !hold.is_device_task()
            && !self.stream.is_streaming()
            && self.has_idle_child(queues);
        if would_be_stolen || is_faulted(&hold) {
            return Some(hold);
        }
        let free_after = queues[index].tail().saturating_sub(gap.into());
        self.post(queues, index, hold, free_after).err()
    }

    /// Posts, behind the newest task of child `index`, a successor that waits for nothing else, and
    /// repeats that along the chain. No other child could have started those tasks sooner.
    #[inline]
    pub(super) fn pipeline_chain(&self, queues: &mut Queues, index: usize) {
        let mut may_go_on = is_short_of_tasks(queues, index);
        while may_go_on {
            let at = queues[index].len() - 1;
            // SAFETY: the entry holds a predecessor.
            let hold = |next| unsafe { Hold::of_successor(next, 1) };
            let next = self.candidates(queues, index, at, CHAIN_CANDIDATES).find_map(hold);
            may_go_on = next.is_some_and(|next| self.post_successor(queues, index, at, next));
        }
    }

    /// If `index` is the only active child, posts every successor whose unfinished predecessors are
    /// all in its ring, and their successors in turn, until the ring is full.
    pub(super) fn pipeline_all(&mut self, queues: &mut Queues, index: usize) {
        if !is_short_of_tasks(queues, index) || self.active_count(queues) != 1 {
            return;
        }
        let (mut edges, mut found) =
            (std::mem::take(&mut self.edges), SmallVec::<[_; FAN_OUT_CANDIDATES]>::new());
        let mut at = 0;
        while at < queues[index].len() {
            for next in self.candidates(queues, index, at, FAN_OUT_CANDIDATES) {
                let count = edges.entry(next.id()).and_modify(|count| *count += 1).or_insert(1);
                // SAFETY: each edge was counted once, and its entry is still in the queue.
                found.extend(unsafe { Hold::of_successor(next, *count) });
            }
            while let Some(next) = found.pop() {
                self.post_successor(queues, index, at, next);
            }
            at += 1;
        }
        edges.clear();
        self.edges = edges;
    }

    /// Of the `most` newest successors of entry `at`, those that may be posted to the same ring.
    #[inline]
    fn candidates<'a>(
        &self,
        queues: &'a Queues,
        index: usize,
        at: usize,
        most: usize,
    ) -> impl Iterator<Item = &'a Node> {
        let node = &queues[index].entries[at].hold;
        let successors = node.successors().take(if can_pipeline(node) { most } else { 0 });
        // One with a gate needs its bytes moved first: see `exec/devices`.
        successors.filter(move |next| {
            next.options().gate == Gate::None && self.may_post_early(queues, index, next)
        })
    }

    /// Posts `next`, whose latest predecessor is entry `at`. Returns false if it was not posted; it
    /// then becomes ready in the usual way, when its predecessors end.
    fn post_successor(&self, queues: &mut Queues, index: usize, at: usize, next: Hold) -> bool {
        let free_after = queues[index].ring.answered() + at as u64 + 1;
        let refused = match is_faulted(&next) || !self.accepts(queues, index) {
            true => Err(next),
            false => self.post(queues, index, next, free_after),
        };
        refused.map_err(|next| next.shed(1)).is_ok()
    }
}
