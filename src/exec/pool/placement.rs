//! Which ring a task goes to, and when tasks are stolen.
//!
//! A ready task is posted at once, to the shortest ring. When a child is idle, tasks that another
//! child has not started are taken back and placed again.

use super::active_limit::ActiveLimit;
use super::child_queue::{ChildQueue, Entry};
use super::queues::Queues;
use super::{COLLECT_EVERY, Ended, is_faulted};
use crate::clock::{self, NEVER, US};
use crate::exec::mailbox::{CELLS, Mark};
use crate::graph::{Hold, Phase};
use crate::spin::StreamDetector;
use crate::sync::this_thread;

/// So many tasks keep a child busy for longer than a round trip. A stream goes to one ring for this
/// many, so that the child receives them as a batch, and a ring with this many is not topped up.
pub(super) const BATCH: usize = 64;
/// The most tasks in a ring while priorities differ. An urgent task takes back all that are
/// less urgent, which must stay cheap.
const PRIORITY_DEPTH: usize = 16;
/// When a task is posted, the one this many places behind it in the backlog is prefetched.
const PREFETCH_DISTANCE: usize = 4;
/// The time between two searches for tasks to steal.
const STEAL_INTERVAL: u64 = 20 * US;
/// The same during a stream, whose batches a steal would break up.
const STREAM_STEAL_INTERVAL: u64 = 200 * US;
/// A child that leaves a task unstarted for this long probably lacks a CPU. A wake-up takes less.
const STARVATION: u64 = 50 * US;
/// A submitter that has not collected for this long has stopped, or gains little from a stream.
const STREAM_PAUSE: u64 = 50 * US;

pub(super) struct Placement {
    pub(super) active_limit: ActiveLimit,
    /// Whether the tasks since the pool was last idle have had different priorities. If not, they all
    /// have `priority`, and are placed like tasks that have none.
    pub(super) priorities_differ: bool,
    pub(super) priority: i32,
    pub(super) stream: StreamDetector,
    /// The thread that has last collected between two submits, and when.
    streamer: Option<(usize, u64)>,
    /// `stream.submits()` at the last such collection.
    submits_seen: u64,
    /// The child that a stream is being posted to, and how many more tasks it gets.
    stream_target: (usize, usize),
    /// The earliest time of the next search for tasks to steal.
    next_steal: u64,
    /// The same for a starved child. `NEVER` once the current stream has one.
    next_starvation_check: u64,
}

impl Placement {
    pub(super) fn new(children: usize, cpus: usize) -> Self {
        Self {
            active_limit: ActiveLimit::new(children, cpus),
            priorities_differ: false,
            priority: 0,
            stream: StreamDetector::default(),
            streamer: None,
            submits_seen: 0,
            stream_target: (0, 0),
            next_steal: 0,
            next_starvation_check: 0,
        }
    }

    /// Notes the `priority` of a task that is about to enter the pool.
    #[inline]
    pub(super) fn note_priority(&mut self, queues: &Queues, priority: i32) {
        if priority != self.priority {
            self.priorities_differ = !queues.is_idle();
            self.priority = if self.priorities_differ { self.priority } else { priority };
        }
    }

    /// Notes that this thread collects between two submits, unless those mostly go to other executors.
    #[inline]
    pub(super) fn note_streamer(&mut self) {
        let before = std::mem::replace(&mut self.submits_seen, self.stream.submits());
        if self.submits_seen >= before + COLLECT_EVERY as u64 / 4 {
            self.streamer = Some((this_thread(), clock::now()));
        }
    }

    /// Ends the stream for a caller that wants a result, unless another thread keeps it up.
    #[inline]
    pub(super) fn end_own_stream(&mut self, queues: &mut Queues) {
        self.streamer.take_if(|&mut (thread, at)| {
            thread == this_thread() || clock::now() > at + STREAM_PAUSE
        });
        if self.streamer.is_none() {
            self.end_stream(queues);
        }
    }

    pub(super) fn end_stream(&mut self, queues: &mut Queues) {
        if self.stream.end() {
            self.next_starvation_check = 0;
            for queue in queues.iter_mut() {
                queue.ring.set_streaming(false);
                (queue.is_starved, queue.seen_unstarted) = (false, None);
            }
        }
    }

    /// If the children and a submitter are more than the CPUs, the submitter keeps one child off its
    /// CPU for a whole time slice, and the others soon wait for that child's tasks. So those are taken
    /// back, and for the rest of the stream the child is left out where another will do. True if that
    /// was done; [`Placement::post_backlog`] must then follow.
    #[inline]
    pub(super) fn relieve_starved(&mut self, queues: &mut Queues, ended: &mut Ended) -> bool {
        let active = self.active_count(queues);
        if active <= self.active_limit.beside_caller() || !self.stream.is_streaming() {
            return false;
        }
        let now = clock::now();
        if now < self.next_starvation_check {
            return false;
        }
        self.next_starvation_check = now + STARVATION;
        let starved = (0..active).find(|&index| queues.is_still_unstarted(index));
        let lacks_work = |index: usize| {
            self.accepts(queues, index)
                && (queues[index].len() == 0 || queues[index].ring.is_blocked())
        };
        let is_awaited = |&starved: &usize| (0..active).any(|it| it != starved && lacks_work(it));
        let Some(index) = starved.filter(is_awaited) else { return false };
        (self.next_starvation_check, self.stream_target.1) = (NEVER, 0);
        queues[index].is_starved = true;
        queues.shorten(index, 0, ended);
        true
    }

    /// The number of children, counted from the first, that take tasks which may run anywhere.
    #[inline]
    pub(super) fn active_count(&self, queues: &Queues) -> usize {
        if self.priorities_differ { queues.len() } else { self.active_limit.count(queues) }
    }

    #[inline]
    pub(super) fn accepts(&self, queues: &Queues, index: usize) -> bool {
        let depth = if self.priorities_differ { PRIORITY_DEPTH } else { CELLS };
        queues[index].is_open() && queues.has_room(index, depth)
    }

    /// Whether child `index` is given a task that could go to another.
    #[inline]
    fn is_eligible(&self, queues: &Queues, index: usize) -> bool {
        self.accepts(queues, index) && !queues[index].is_starved
    }

    pub(super) fn has_idle_child(&self, queues: &Queues) -> bool {
        let is_idle = |index: usize| queues[index].len() == 0 && self.is_eligible(queues, index);
        (queues.busy() as usize) < queues.len() && (0..self.active_count(queues)).any(is_idle)
    }

    /// Whether to search for tasks to steal. That is done at most once in a steal interval, unless
    /// it `is_urgent` and there is no stream.
    #[inline]
    pub(super) fn should_steal(&mut self, queues: &Queues, is_urgent: bool) -> bool {
        if queues.in_rings() == queues.busy() as usize || !self.has_idle_child(queues) {
            return false;
        }
        let (now, is_streaming) = (clock::now(), self.stream.is_streaming());
        let is_due = now >= self.next_steal || is_urgent && !is_streaming;
        if is_due {
            self.next_steal =
                now + if is_streaming { STREAM_STEAL_INTERVAL } else { STEAL_INTERVAL };
        }
        is_due
    }

    /// As [`Queues::post`], and tells the child whether more tasks are about to follow.
    #[inline]
    pub(super) fn post(
        &self,
        queues: &mut Queues,
        index: usize,
        hold: Hold,
        free_after: u64,
        marks: &[Mark],
    ) -> Result<(), Hold> {
        queues.post(index, hold, 0, free_after, marks)?;
        queues[index].ring.set_streaming(self.stream.is_streaming());
        Ok(())
    }

    /// See [`super::Pool::post_new`].
    #[inline]
    pub(super) fn post_new(
        &mut self,
        queues: &mut Queues,
        hold: Hold,
        is_submit: bool,
    ) -> Option<Hold> {
        self.note_priority(queues, hold.options().priority);
        let is_first = queues.backlog.is_empty() && !self.priorities_differ;
        let index = is_first.then(|| self.pick(queues, self.priority)).flatten();
        let Some(index) = index.filter(|_| hold.enter(Phase::Ready)) else { return Some(hold) };
        if is_submit {
            self.stream.count_submit();
        }
        self.post(queues, index, hold, 0, &[]).err()
    }

    /// Posts the tasks of the backlog for as long as rings take them.
    #[inline]
    pub(super) fn post_backlog(&mut self, queues: &mut Queues, ended: &mut Ended) {
        loop {
            if queues.backlog.has_assigned() {
                self.post_pinned(queues, ended);
            }
            let priority = queues.backlog.of(None).peek().map(|(priority, _)| priority);
            let Some(index) = priority.and_then(|it| self.pick(queues, it)) else { break };
            let hold = queues.backlog.pop(None).expect("it was peeked at");
            let later = queues.backlog.of(None).top().get(PREFETCH_DISTANCE);
            later.inspect(|later| later.prefetch_like(&hold));
            if !self.place(queues, index, hold, ended) {
                return;
            }
        }
    }

    fn post_pinned(&self, queues: &mut Queues, ended: &mut Ended) {
        for index in 0..queues.len() {
            while queues[index].is_open()
                && let Some(hold) = queues.backlog.pop(Some(index))
                && self.place(queues, index, hold, ended)
            {}
        }
    }

    /// Chooses the child for a task that may run anywhere.
    #[inline]
    fn pick(&mut self, queues: &Queues, priority: i32) -> Option<usize> {
        match self.stream_target {
            _ if self.priorities_differ => pick_by_priority(queues, priority),
            (index, left @ 1..) if self.stream.is_streaming() && self.accepts(queues, index) => {
                self.stream_target.1 = left - 1;
                Some(index)
            }
            _ if queues[0].len() == 0 && !self.stream.is_streaming() && self.accepts(queues, 0) => {
                Some(0)
            }
            _ => self.pick_shortest(queues),
        }
    }

    #[inline(never)]
    fn pick_shortest(&mut self, queues: &Queues) -> Option<usize> {
        let shortest = |count: usize| {
            let open = (0..count).filter(|&it| self.is_eligible(queues, it));
            let idle = open.clone().find(|&it| queues[it].len() == 0);
            idle.or_else(|| open.min_by_key(|&it| queues[it].len()))
        };
        let active = self.active_count(queues);
        if !self.stream.is_streaming() {
            return shortest(active);
        }
        // The children that would take the submitter's CPU get only what the others have no room for.
        let index =
            shortest(active.min(self.active_limit.beside_caller())).or_else(|| shortest(active))?;
        self.stream_target = (index, BATCH - 1);
        Some(index)
    }

    /// Posts a ready task, ahead of those of lower priority, and then the chain of successors that
    /// wait only for it. False if the task has gone back to the backlog.
    #[inline]
    fn place(&self, queues: &mut Queues, index: usize, hold: Hold, ended: &mut Ended) -> bool {
        if is_faulted(&hold) {
            ended.push(hold);
            return true;
        }
        if self.priorities_differ {
            let (queue, priority) = (&queues[index], hold.options().priority);
            let stays = queue.entries.iter().rposition(|it| it.hold.options().priority >= priority);
            queues.shorten(index, stays.map_or(queue.immovable(), |last| last + 1), ended);
        }
        let posted = if self.accepts(queues, index) {
            self.post(queues, index, hold, 0, &[])
        } else {
            Err(hold)
        };
        posted
            .map(|()| self.pipeline_chain(queues, index))
            .map_err(|hold| queues.requeue(hold, ended))
            .is_ok()
    }
}

/// The child in whose ring a task of `priority` would have the fewest tasks before it.
#[inline(never)]
fn pick_by_priority(queues: &Queues, priority: i32) -> Option<usize> {
    let stays = |entry: &&Entry| entry.hold.options().priority >= priority;
    let ahead = |queue: &ChildQueue| queue.entries.iter().skip(1).filter(stays).count();
    let can_make_room = |index: usize| {
        queues.has_room(index, PRIORITY_DEPTH) || ahead(&queues[index]) + 1 < queues[index].len()
    };
    (0..queues.len())
        .filter(|&index| queues[index].is_open() && can_make_room(index))
        .min_by_key(|&index| ahead(&queues[index]) + queues[index].len().min(1))
}
