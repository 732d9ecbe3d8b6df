//! Which tasks a pool pipelines: see [`crate::exec::pipeline`].
//!
//! A new task is posted behind its predecessors at once, if they are in one ring.
//!
//! When a ring runs empty, the next task costs a round trip through the parent, and perhaps two
//! sleeps. So in a ring with few tasks, a ready task is followed by the chain of successors that wait
//! only for it. In a well-filled ring it is not: following chains departs from submit order, which
//! the layout of the data usually follows, while ready tasks arrive roughly in that order.
//!
//! Tasks with several predecessors, in any rings, are left to `lookahead.rs`.

use super::child_queue::ChildQueue;
use super::is_faulted;
use super::placement::{BATCH, Placement};
use super::queues::Queues;
use crate::exec::pipeline::{Predecessor, can_pipeline, common_worker};
use crate::graph::{Gate, Hold, Node, Table};

/// How many of a task's newest successors `pipeline_chain` examines. It runs for every posted task,
/// so it looks at few.
const CHAIN_CANDIDATES: usize = 4;

/// Whether `node` may be posted before its predecessors have ended, in the pool that has `queue` and
/// whose tasks have `priority`.
#[inline]
fn may_post_early(node: &Node, queue: &ChildQueue, priority: i32) -> bool {
    can_pipeline(node)
        && node.kind().pool().is_some()
        && node.kind().worker_type() == queue.place.worker_type
        && node.options().priority == priority
}

/// The same for a successor that the pool finds by itself. One with a gate needs its bytes moved
/// first: see `exec/devices`.
#[inline]
pub(super) fn may_follow(node: &Node, queue: &ChildQueue, priority: i32) -> bool {
    node.options().gate == Gate::None && may_post_early(node, queue, priority)
}

/// Whether the ring of child `index` and its share of the backlog are less than a batch.
fn is_short_of_tasks(queues: &Queues, index: usize) -> bool {
    queues[index].len() + queues.backlog.of(None).top().len() / queues.len() < BATCH
}

impl Placement {
    /// Whether child `index` takes `node`, which is not ready.
    #[inline]
    fn accepts_early(&self, queues: &Queues, index: usize, node: &Node) -> bool {
        node.pin().is_none_or(|pin| pin == index)
            && self.accepts(queues, index)
            && !self.priorities_differ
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
        let suits = |&index: &usize| {
            may_post_early(&hold, &queues[index], self.priority)
                && self.accepts_early(queues, index, &hold)
        };
        let Some(index) = index.filter(suits) else { return Some(hold) };
        self.stream.count_submit();
        let would_be_stolen = gap != 0
            && !hold.is_device_task()
            && !self.stream.is_streaming()
            && self.has_idle_child(queues);
        if would_be_stolen || is_faulted(&hold) {
            return Some(hold);
        }
        let free_after = queues[index].tail().saturating_sub(gap.into());
        self.post(queues, index, hold, free_after, &[]).err()
    }

    /// Posts, behind the newest task of child `index`, a successor that waits for nothing else, and
    /// repeats that along the chain. No other child could have started those tasks sooner.
    #[inline]
    pub(super) fn pipeline_chain(&self, queues: &mut Queues, index: usize) {
        let mut may_go_on = is_short_of_tasks(queues, index);
        while may_go_on {
            let queue = &queues[index];
            let newest = &queue.entries.back().expect("a task was just posted").hold;
            let most = if can_pipeline(newest) { CHAIN_CANDIDATES } else { 0 };
            let suits = |it: &&Node| {
                may_follow(it, queue, self.priority) && self.accepts_early(queues, index, it)
            };
            // SAFETY: the entry holds a predecessor.
            let hold = |next| unsafe { Hold::of_successor(next, 1) };
            let Some(next) = newest.successors().take(most).filter(suits).find_map(hold) else {
                return;
            };
            let free_after = queue.tail();
            let refused = match is_faulted(&next) {
                true => Err(next),
                false => self.post(queues, index, next, free_after, &[]),
            };
            // One that is refused becomes ready in the usual way, when its predecessor ends.
            may_go_on = refused.map_err(|next| next.shed(1)).is_ok();
        }
    }
}
