//! Which ring a task goes to, and when it is taken back.
//!
//! Tasks are posted eagerly, to the shortest ring or behind their predecessors, because a child
//! that finds its next task waiting needs no round trip to the parent. A poor placement is
//! corrected afterwards: when a child is idle, tasks that another child has not started are taken
//! back and placed again.

use super::child_queue::{ChildQueue, Entry};
use super::groups::eligible_children;
use super::{Ended, PoolState};
use crate::clock::{self, NEVER, US};
use crate::exec::mailbox::{CELLS, Request};
use crate::graph::{Flag, Hold, Node, Options, Phase, Spec, Table};

/// This many submits with no wait between them make a *stream*, which is placed for throughput and
/// not for latency.
const STREAM_THRESHOLD: u32 = 16;
/// A stream is posted to one ring for this many tasks, so that the child receives them as a batch.
const STREAM_BATCH: u32 = 64;
/// The most tasks in a ring while tasks have priorities. An urgent task takes back all that are
/// less urgent, which must stay cheap.
const PRIORITY_DEPTH: usize = 16;
/// When a task is posted, the one this many places behind it in the backlog is prefetched.
const PREFETCH_DISTANCE: usize = 4;
/// The time between two searches for tasks to steal.
const STEAL_INTERVAL: u64 = 20 * US;
/// The same during a stream, whose batches a steal would break up.
const STREAM_STEAL_INTERVAL: u64 = 200 * US;

/// Whether other tasks may be posted behind `node`, and it behind others. A staged task's results
/// are not in place when the child answers, and a group's not when one member does.
#[inline(always)]
pub(super) fn can_pipeline(node: &Node) -> bool {
    !node.spec().has(Spec::STAGED) && node.options().group_size == 1
}

impl PoolState {
    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        self.submits_in_a_row >= STREAM_THRESHOLD
    }

    pub(super) fn end_stream(&mut self) {
        if self.is_streaming() {
            self.queues.iter_mut().for_each(|queue| queue.ring.set_streaming(false));
        }
        self.submits_in_a_row = 0;
    }

    /// Queues a ready task, given the last reference to it. `post_queued` must follow.
    #[inline]
    pub(super) fn admit(&mut self, hold: Hold, ended: &mut Ended) {
        let options = *hold.options();
        self.has_priorities |= options.priority != 0;
        match options.pin {
            _ if hold.state().has(Flag::Faulted) => ended.push(hold),
            _ if options.group_size > 1 => {
                let eligible = eligible_children(&hold, self.queues.len());
                self.groups.push(hold, eligible);
            }
            Some(pin) => {
                self.has_pinned = true;
                self.queues[pin as usize].pinned.push(options.priority, hold);
            }
            None => self.backlog.push(options.priority, hold),
        }
    }

    /// Whether child `index` is ready, and is not being kept idle for a group.
    #[inline(always)]
    pub(super) fn is_open(&self, index: usize) -> bool {
        self.queues[index].is_ready() && !self.is_kept_for_group(index)
    }

    #[inline(always)]
    pub(super) fn has_room(&self, queue: &ChildQueue) -> bool {
        queue.len() < if self.has_priorities { PRIORITY_DEPTH } else { CELLS }
            && queue.ring.answered() + (queue.len() as u64) < self.policy.max_tasks_per_child
    }

    #[inline(always)]
    fn accepts(&self, index: usize) -> bool {
        self.is_open(index) && self.has_room(&self.queues[index])
    }

    fn has_idle_child(&self) -> bool {
        (self.busy as usize) < self.queues.len()
            && (0..self.active_count())
                .any(|index| self.queues[index].len() == 0 && self.accepts(index))
    }

    /// Posts queued tasks for as long as rings take them.
    #[inline]
    pub(super) fn post_queued(&mut self, ended: &mut Ended) {
        if self.has_retired {
            self.fail_unrunnable(ended);
        }
        if !self.groups.is_empty() {
            self.start_groups(ended);
        }
        let mut last = None;
        loop {
            if self.has_pinned {
                self.post_pinned(ended);
            }
            let priority = self.backlog.peek().map(|(priority, _)| priority);
            let Some(index) = priority.and_then(|priority| self.pick(priority)) else { break };
            let hold = self.backlog.pop().expect("it was peeked at");
            self.backlog.peek_plain(PREFETCH_DISTANCE).inspect(|later| later.prefetch_like(&hold));
            if let Err(hold) = self.place(index, hold, ended) {
                return self.requeue(hold, ended);
            }
            last = Some(index);
        }
        if let Some(index) = last {
            self.pipeline_all(index);
        }
    }

    fn post_pinned(&mut self, ended: &mut Ended) {
        self.has_pinned = false;
        for index in 0..self.queues.len() {
            while self.is_open(index)
                && let Some(hold) = self.queues[index].pinned.pop()
            {
                if let Err(hold) = self.place(index, hold, ended) {
                    self.requeue(hold, ended);
                    break;
                }
            }
            self.has_pinned |= !self.queues[index].pinned.is_empty();
        }
    }

    /// Chooses the child for a task that may run anywhere.
    #[inline(always)]
    fn pick(&mut self, priority: i32) -> Option<usize> {
        match self.stream_target {
            _ if self.has_priorities => self.pick_anew(priority),
            (index, left @ 1..) if self.is_streaming() && self.accepts(index) => {
                self.stream_target.1 = left - 1;
                Some(index)
            }
            _ if self.queues[0].len() == 0 && !self.is_streaming() && self.accepts(0) => Some(0),
            _ => self.pick_anew(priority),
        }
    }

    #[inline(never)]
    fn pick_anew(&mut self, priority: i32) -> Option<usize> {
        let shortest = |pool: &Self, count: usize| {
            (0..count)
                .filter(|&index| pool.accepts(index))
                .min_by_key(|&index| pool.queues[index].len())
        };
        if self.has_priorities {
            let ahead = |queue: &ChildQueue| {
                queue
                    .entries
                    .iter()
                    .skip(1)
                    .filter(|entry| entry.hold.options().priority >= priority)
                    .count()
            };
            let yields =
                |queue: &ChildQueue| self.has_room(queue) || ahead(queue) + 1 < queue.len();
            let open = (0..self.queues.len())
                .filter(|&index| self.is_open(index) && yields(&self.queues[index]));
            return open
                .min_by_key(|&index| ahead(&self.queues[index]) + self.queues[index].len().min(1));
        }
        let active = self.active_count();
        if !self.is_streaming() {
            return shortest(self, active);
        }
        // The submitter needs a CPU too, so children beyond `cpus - 1` get only what the others
        // have no room for.
        let spare = active.min(self.policy.cpus.max(2) - 1);
        self.stream_target =
            (shortest(self, spare).or_else(|| shortest(self, active))?, STREAM_BATCH - 1);
        Some(self.stream_target.0)
    }

    /// Posts a ready task, ahead of those of lower priority, and then the chain of successors that
    /// wait only for it.
    #[inline]
    fn place(&mut self, index: usize, hold: Hold, ended: &mut Ended) -> Result<(), Hold> {
        if hold.state().has(Flag::Faulted) {
            ended.push(hold);
            return Ok(());
        }
        if self.has_priorities {
            let (queue, priority) = (&self.queues[index], hold.options().priority);
            let stays =
                queue.entries.iter().rposition(|entry| entry.hold.options().priority >= priority);
            self.shorten(index, stays.map_or(queue.immovable(), |last| last + 1), ended);
        }
        if !self.accepts(index) {
            return Err(hold);
        }
        self.post(index, hold, 0, 0)?;
        self.pipeline_chain(index);
        Ok(())
    }

    /// Whether `node` may be posted to child `index` before its predecessors have ended.
    #[inline(always)]
    pub(super) fn may_post_early(&self, index: usize, node: &Node) -> bool {
        let (queue, options) = (&self.queues[index], node.options());
        can_pipeline(node)
            && node.kind().worker_type() == queue.place.worker_type
            && node.kind().pool().is_some()
            && options.pin.is_none_or(|pin| pin as usize == index)
            && self.accepts(index)
            && options.priority == 0
            && !self.has_priorities
    }

    #[inline(always)]
    pub(super) fn post_new(&mut self, hold: Hold, submitted: bool) -> Option<Hold> {
        let is_first = self.backlog.is_empty()
            && self.groups.is_empty()
            && !self.has_pinned
            && !self.has_priorities;
        let Some(index) = is_first.then(|| self.pick(0)).flatten() else { return Some(hold) };
        if !hold.enter(Phase::Ready) {
            return Some(hold);
        }
        self.submits_in_a_row = self.submits_in_a_row.saturating_add(submitted.into());
        self.post_plain(index, hold, 0).err()
    }

    #[inline]
    pub(super) fn post_behind(
        &mut self,
        table: &Table,
        hold: Hold,
        predecessors: &[u64],
    ) -> Option<Hold> {
        let Some((child, _)) = table.whereabouts(predecessors[0]) else { return Some(hold) };
        let index = (child as usize).wrapping_sub(self.queues[0].child);
        if index >= self.queues.len() || !self.may_post_early(index, &hold) {
            return Some(hold);
        }
        let queue = &self.queues[index];
        let tail = queue.ring.answered() + queue.len() as u64;
        // The number of tasks behind the latest predecessor. A predecessor keeps its recorded ring
        // position only while it is in the ring or has succeeded there.
        let mut gap = u32::MAX;
        for &id in predecessors {
            match table.whereabouts(id) {
                Some((ring, position)) if ring == child => {
                    gap = gap.min((tail as u32).wrapping_sub(position).wrapping_sub(1))
                }
                _ => return Some(hold),
            }
        }
        self.submits_in_a_row = self.submits_in_a_row.saturating_add(1);
        let would_be_stolen = gap != 0 && !self.is_streaming() && self.has_idle_child();
        if would_be_stolen || hold.state().has(Flag::Faulted) {
            return Some(hold);
        }
        self.post(index, hold, 0, tail.saturating_sub(gap.into())).err()
    }

    /// Puts member `rank` of a task in the ring of child `index`.
    #[inline]
    pub(super) fn post(
        &mut self,
        index: usize,
        hold: Hold,
        rank: u32,
        free_after: u64,
    ) -> Result<(), Hold> {
        match hold.spec().has(Spec::OPTIONS | Spec::STAGED) {
            true => self.post_as::<false>(index, hold, rank, free_after),
            false => self.post_plain(index, hold, free_after),
        }
    }

    #[inline]
    fn post_plain(&mut self, index: usize, hold: Hold, free_after: u64) -> Result<(), Hold> {
        self.post_as::<true>(index, hold, 0, free_after)
    }

    /// `PLAIN` says that the task has no option and is not staged.
    #[inline(never)]
    fn post_as<const PLAIN: bool>(
        &mut self,
        index: usize,
        hold: Hold,
        rank: u32,
        free_after: u64,
    ) -> Result<(), Hold> {
        let streaming = self.is_streaming();
        let queue = &mut self.queues[index];
        let (options, work) = match PLAIN {
            true => (&Options::NONE, hold.plain_work(hold.args())),
            false => (hold.options(), hold.work(rank)),
        };
        let spec = hold.spec();
        let position = queue.ring.answered() + queue.len() as u64;
        let (timed, traced) = (options.timeout != 0, spec.has(Spec::TRACED));
        let first_id = self.first_ids.get(spec.callable as usize).copied().flatten();
        let callable = first_id.unwrap_or(spec.callable);
        if !queue.ring.post(Request { callable, work, timed, traced }) {
            return Err(hold);
        }
        if PLAIN || can_pipeline(&hold) {
            hold.set_whereabouts(Some((queue.child as u32, position as u32)));
        }
        if queue.entries.is_empty() {
            (queue.since, queue.shortest_timeout) = (clock::coarse(), NEVER);
            self.busy += 1;
        }
        if timed {
            queue.shortest_timeout = queue.shortest_timeout.min(options.timeout);
        }
        let is_bound = options.pin.is_some() || options.group_size > 1;
        queue
            .entries
            .push_back(Entry { hold, free_after: if is_bound { NEVER } else { free_after } });
        queue.ring.set_streaming(streaming);
        if !std::mem::replace(&mut queue.needs_wake, true) {
            self.to_wake.push(index);
        }
        self.supervision.notify();
        Ok(())
    }

    #[inline]
    pub(super) fn wake_children(&mut self) {
        while let Some(index) = self.to_wake.pop() {
            self.queues[index].needs_wake = false;
            self.queues[index].ring.wake();
        }
    }

    /// Returns a task that was taken back, or could not be posted, to the front of its queue. If it
    /// has unfinished predecessors, it waits in the graph again.
    pub(super) fn requeue(&mut self, hold: Hold, ended: &mut Ended) {
        hold.set_whereabouts(None);
        if hold.options().group_size > 1 {
            return ended.push(hold);
        }
        let Some(hold) = hold.release() else { return };
        let options = *hold.options();
        match options.pin {
            _ if !hold.enter(Phase::Ready) => ended.push(hold),
            Some(pin) => {
                self.has_pinned = true;
                self.queues[pin as usize].pinned.push_front(options.priority, hold);
            }
            None => self.backlog.push_front(options.priority, hold),
        }
    }

    /// Takes back the newest tasks of child `index` until `keep` are left. False if one of them
    /// could not be, because it has started or its cell is damaged.
    pub(super) fn take_back(&mut self, index: usize, keep: usize, ended: &mut Ended) -> bool {
        while self.queues[index].len() > keep {
            let queue = &mut self.queues[index];
            if !queue.ring.take_back() {
                return false;
            }
            let entry = queue.entries.pop_back().expect("it is longer than `keep`");
            self.busy -= u32::from(queue.entries.is_empty());
            self.requeue(entry.hold, ended);
        }
        true
    }

    /// Takes back tasks until child `index` has at most `keep`, or only the one that it is running.
    pub(super) fn shorten(&mut self, index: usize, keep: usize, ended: &mut Ended) {
        if !self.take_back(index, keep, ended) {
            // The newest has started, so all before it must have been answered.
            self.collect_from(index, usize::MAX, ended);
            if self.queues[index].len() > 1 {
                self.break_ring(index);
            }
        }
    }

    /// Moves tasks that wait in one child's ring to an idle child. It searches at most once in a
    /// steal interval, unless it is `urgent` and there is no stream.
    #[inline]
    pub(super) fn rebalance(&mut self, urgent: bool, ended: &mut Ended) {
        if self.queues.iter().any(|queue| queue.len() > 1) && self.has_idle_child() {
            self.steal(urgent, ended);
        }
    }

    fn steal(&mut self, urgent: bool, ended: &mut Ended) {
        let (now, streaming) = (clock::now(), self.is_streaming());
        if now < self.next_steal && (streaming || !urgent) {
            return;
        }
        self.next_steal = now + if streaming { STREAM_STEAL_INTERVAL } else { STEAL_INTERVAL };
        for index in 0..self.queues.len() {
            let queue = &mut self.queues[index];
            let answered = queue.ring.answered();
            // A child that keeps up with a stream is left alone.
            let is_moving = std::mem::replace(&mut queue.answered_at_steal, answered) != answered;
            if streaming && is_moving || !queue.is_ready() {
                continue;
            }
            let mut free = (1..queue.len()).filter(|&at| queue.entries[at].free_after <= answered);
            if let Some(middle) = free.nth(free.clone().count() / 2) {
                self.shorten(index, middle, ended);
                self.end_stream();
                self.post_queued(ended);
                if !self.has_idle_child() {
                    return;
                }
            }
        }
    }
}
