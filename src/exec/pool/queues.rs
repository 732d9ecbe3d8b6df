//! The tasks of a pool that need one child each: those in the backlog, and those in the rings. This
//! part moves them between the two and collects their answers; the others decide when.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::child_queue::{ChildQueue, Entry, State};
use super::child_set::ChildSet;
use super::{COLLECT_BATCH, Ended, Policy, Reprieve, is_faulted};
use crate::Error;
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::mailbox::{Answer, Mark, Overlap, Request};
use crate::exec::pipeline::{self, Backlog, TakenBack, can_pipeline};
use crate::exec::process::{ControlRegion, ProcessTree};
use crate::graph::{Flag, Hold, Spec};
use crate::trace::{TraceWriter, Tracer};

/// How long the members of a failed group have to return by themselves.
pub(crate) const STOP_GRACE: u64 = 100 * MS;

/// It dereferences to the children's queues.
pub(super) struct Queues {
    children: Vec<ChildQueue>,
    pub(super) backlog: Backlog<Hold>,
    /// Whether the supervisor has a new task or deadline to plan for.
    pub(super) needs_supervisor: bool,
    /// Since the last top-up: about how many tasks have become ready or been answered, and whether any
    /// was taken back.
    pub(super) turnover: usize,
    pub(super) has_taken_back: bool,
    /// The children that have a task in their ring, and the number of those tasks.
    busy: ChildSet,
    in_rings: usize,
    /// The children that were posted to since the lock was taken, to be woken once it is released.
    to_wake: Vec<usize>,
    /// The child that the latest collection began with. It rotates, so that one child cannot fill
    /// every batch.
    collect_first: usize,
    /// For a function that was registered again after the children started: by its new id, the id
    /// under which they know it.
    first_ids: Vec<Option<u32>>,
    policy: Policy,
    processes: Arc<ProcessTree>,
    control: Arc<ControlRegion>,
    tracer: Arc<Tracer>,
    trace_writer: TraceWriter,
}

impl Deref for Queues {
    type Target = [ChildQueue];

    #[inline]
    fn deref(&self) -> &[ChildQueue] {
        &self.children
    }
}

impl DerefMut for Queues {
    #[inline]
    fn deref_mut(&mut self) -> &mut [ChildQueue] {
        &mut self.children
    }
}

impl Queues {
    pub(super) fn new(
        children: Vec<ChildQueue>,
        policy: Policy,
        processes: Arc<ProcessTree>,
        control: Arc<ControlRegion>,
        tracer: Arc<Tracer>,
    ) -> Self {
        Self {
            backlog: Backlog::new(children.len()),
            needs_supervisor: false,
            turnover: 0,
            has_taken_back: false,
            busy: ChildSet::new(children.len()),
            in_rings: 0,
            to_wake: Vec::with_capacity(children.len()),
            collect_first: 0,
            first_ids: Vec::new(),
            children,
            policy,
            processes,
            control,
            tracer,
            trace_writer: TraceWriter::default(),
        }
    }

    pub(super) fn alias(&mut self, id: u32, first: u32) {
        self.first_ids.resize(self.first_ids.len().max(id as usize + 1), None);
        self.first_ids[id as usize] = Some(first);
    }

    #[inline]
    pub(super) fn busy(&self) -> u32 {
        self.busy.len() as u32
    }

    /// The indices of the children that have a task.
    #[inline]
    pub(super) fn busy_children(&self) -> impl Iterator<Item = usize> {
        self.busy.iter()
    }

    /// The number of tasks in all rings.
    #[inline]
    pub(super) fn in_rings(&self) -> usize {
        self.in_rings
    }

    /// Whether no task is in a ring or in the backlog.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.in_rings == 0 && self.backlog.is_empty()
    }

    /// Notes that `count` tasks have left the ring of child `index`.
    #[inline]
    fn note_removal(&mut self, index: usize, count: usize) {
        self.in_rings -= count;
        if self[index].len() == 0 {
            self.busy.set(index, false);
        }
    }

    /// The child that has to reach `mark`, unless its answers up to there have been collected.
    pub(super) fn awaited_child(&self, mark: Mark) -> Option<usize> {
        let is_behind = |queue: &ChildQueue| mark.is_after(queue.mark(queue.ring.answered()));
        self.index_of(mark.child()).filter(|&index| is_behind(&self[index]))
    }

    /// How many tasks to leave in the ring of child `index`, so that an idle child gets half of those
    /// that could start elsewhere; `None` if there are none. A child that keeps up with a stream is
    /// left alone.
    pub(super) fn steal_point(&mut self, index: usize, is_streaming: bool) -> Option<usize> {
        let answered = self[index].ring.answered();
        let is_moving = std::mem::replace(&mut self[index].answered_at_steal, answered) != answered;
        let queue = &self[index];
        if is_streaming && is_moving || !queue.is_ready() {
            return None;
        }
        let mut free = (1..queue.len()).filter(|&at| self.is_free(index, at));
        free.nth(free.clone().count() / 2)
    }

    /// Whether the task at `at` in the ring of child `index` could start on any child.
    fn is_free(&self, index: usize, at: usize) -> bool {
        let queue = &self[index];
        queue.entries[at].free_after <= queue.ring.answered()
            && queue.ring.marks_of(at).all(|mark| self.awaited_child(mark).is_none())
    }

    /// Whether the oldest task of child `index` is free and has not started, as at the previous call.
    pub(super) fn is_still_unstarted(&mut self, index: usize) -> bool {
        let queue = &self[index];
        let is_unstarted = queue.len() != 0
            && queue.is_ready()
            && self.is_free(index, 0)
            && !queue.ring.has_started(0);
        let position = is_unstarted.then(|| queue.ring.answered());
        std::mem::replace(&mut self[index].seen_unstarted, position) == position && is_unstarted
    }

    /// The index in this pool of the process tree's `child`.
    #[inline]
    pub(super) fn index_of(&self, child: usize) -> Option<usize> {
        Some(child.wrapping_sub(self[0].child)).filter(|&index| index < self.len())
    }

    /// The first child that has task `id`, and the task's place in its ring.
    pub(super) fn find(&self, id: u64) -> Option<(usize, usize)> {
        let find = |queue: &ChildQueue| queue.entries.iter().rposition(|it| it.hold.id() == id);
        self.iter().enumerate().find_map(|(index, queue)| Some((index, find(queue)?)))
    }

    /// Whether child `index` has fewer than `depth` tasks, and may run another before it is recycled.
    #[inline]
    pub(super) fn has_room(&self, index: usize, depth: usize) -> bool {
        let queue = &self[index];
        queue.len() < depth
            && queue.tail() < self.policy.max_tasks_per_child
            && !queue.ring.is_halted()
    }

    /// Puts member `rank` of a task in the ring of child `index`. For `free_after`, see [`Entry`].
    /// The task also waits for the `marks` of other children.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        index: usize,
        hold: Hold,
        rank: u32,
        free_after: u64,
        marks: &[Mark],
    ) -> Result<(), Hold> {
        let (queue, spec, options) = (&mut self.children[index], hold.spec(), hold.options());
        let (position, timed, traced) =
            (queue.tail(), options.timeout != 0, spec.has(Spec::TRACED));
        let first_id = self.first_ids.get(spec.callable as usize).copied().flatten();
        let callable = first_id.unwrap_or(spec.callable);
        // What has run behind a task could not be taken back if that were run again, or stopped.
        let is_barrier = options.max_retries != 0 || options.group_size > 1;
        let overlap = Overlap { is_streamed: options.is_streamed, is_barrier };
        let work = hold.work(rank);
        if !queue.ring.post(Request { callable, work, timed, traced, overlap, marks }) {
            return Err(hold);
        }
        if can_pipeline(&hold) {
            hold.set_whereabouts(Some((queue.child as u32, position as u32)));
        }
        if queue.entries.is_empty() {
            (queue.since, queue.shortest_timeout) = (clock::coarse(), NEVER);
            self.busy.set(index, true);
        }
        self.in_rings += 1;
        self.turnover += usize::from(free_after == 0 && marks.is_empty());
        if timed {
            queue.shortest_timeout = queue.shortest_timeout.min(options.timeout);
        }
        let is_bound = hold.pin().is_some() || options.group_size > 1;
        let free_after = if is_bound { NEVER } else { free_after };
        queue.entries.push_back(Entry { hold, free_after });
        if !std::mem::replace(&mut queue.needs_wake, true) {
            self.to_wake.push(index);
        }
        self.needs_supervisor = true;
        Ok(())
    }

    /// Adds the children that have to be woken to `children`, by their indices in the process tree.
    #[inline(always)]
    pub(super) fn take_sleepers(&mut self, children: &mut impl Extend<usize>) {
        while let Some(index) = self.to_wake.pop() {
            let queue = &mut self.children[index];
            queue.needs_wake = false;
            if queue.ring.needs_wake() {
                children.extend([queue.child]);
            }
        }
    }

    /// Collects answers from all children, until `ended` holds a batch.
    #[inline]
    pub(super) fn collect(&mut self, ended: &mut Ended) {
        let first = self.busy.first_from(self.collect_first + 1).unwrap_or(0);
        self.collect_first = first;
        for Range { mut start, end } in [first..self.len(), 0..first] {
            while let Some(index) = self.busy.first_from(start).filter(|&index| index < end) {
                self.collect_from(index, COLLECT_BATCH, ended);
                start = index + 1;
            }
        }
    }

    /// Collects the answers of child `index`, until `ended` holds `most` tasks. A child that has
    /// run `max_tasks_per_child` tasks is then told to exit.
    #[inline]
    pub(super) fn collect_from(&mut self, index: usize, most: usize, ended: &mut Ended) {
        if self[index].is_broken() {
            return;
        }
        let before = self[index].ring.answered();
        while ended.len() < most {
            match self[index].ring.poll() {
                Answer::Done => ended.push(self.pop_answered(index, true)),
                Answer::Failed(cause) => self.take_failure(index, &cause, ended),
                Answer::Broken => return self.break_ring(index),
                Answer::None | Answer::Waiting | Answer::Running => break,
            }
        }
        let queue = &mut self.children[index];
        if queue.ring.answered() != before {
            queue.kill_at = NEVER;
            if queue.len() != 0 {
                queue.since = clock::coarse();
            } else if queue.ring.answered() >= self.policy.max_tasks_per_child && queue.is_ready() {
                (queue.state, queue.reprieve) =
                    (State::Exiting { deadline: NEVER }, Some(Reprieve::FromRecycling));
                self.end_reprieve_unless_needed(index);
            }
        }
    }

    /// Collects the successes that child `index` has published, for a dead child whose ring is broken.
    /// Other children may have run their successors, so they must not be lost and then retried.
    pub(super) fn collect_published(&mut self, index: usize, ended: &mut Ended) {
        loop {
            let queue = &mut self.children[index];
            if !queue.ring.pop_published(queue.child, &self.control.progress()[queue.child]) {
                return;
            }
            ended.push(self.pop_answered(index, true));
        }
    }

    #[inline(always)]
    fn pop_answered(&mut self, index: usize, ok: bool) -> Hold {
        let hold =
            self[index].entries.pop_front().expect("the ring has a cell for each entry").hold;
        self.note_removal(index, 1);
        self.turnover += 1;
        let (queue, spec) = (&self.children[index], hold.spec());
        if spec.has(Spec::STAGED) {
            // A staged task records no ring position, so only this flag shows that it has run and
            // must not be withdrawn.
            hold.mark_started();
        }
        if spec.has(Spec::TRACED) {
            let ticks = queue.ring.last_ticks();
            self.trace_writer.run(&self.tracer, hold.id(), spec.callable, queue.place, ticks, ok);
        }
        hold
    }

    #[cold]
    fn take_failure(&mut self, index: usize, cause: &str, ended: &mut Ended) {
        let hold = self.pop_answered(index, false);
        // The child stops after a failure. The tasks behind this one may need its output, so they
        // are all taken back.
        if !self.take_back(index, 0, ended) && !self[index].ring.has_oldest_returned() {
            self.break_ring(index);
        }
        self.take_back_waiting(index, self[index].ring.answered() - 1, ended);
        // Those that it has launched already may be cancelled in the end, so none is posted behind them.
        for Entry { hold, .. } in &self[index].entries {
            hold.mark_started();
            hold.set_whereabouts(None);
        }
        self.fail(hold, error!(TaskFailed, "failed on {}: {cause}", self[index].place), ended);
    }

    /// Ends a task, or one member of it, with `error`, and stops the other members.
    pub(super) fn fail(&mut self, hold: Hold, error: Error, ended: &mut Ended) {
        let (id, is_group) = (hold.id(), hold.options().group_size > 1);
        pipeline::fail(hold, error, ended);
        let is_member =
            |queue: &ChildQueue| queue.entries.front().is_some_and(|it| it.hold.id() == id);
        for index in (0..self.len()).filter(|_| is_group) {
            if is_member(&self[index]) && self[index].is_ready() {
                // Take back the tasks behind the member too, since the child may soon be killed.
                self.take_back(index, 0, ended);
                let queue = &mut self.children[index];
                if is_member(queue) {
                    queue.ring.ask_to_stop(0);
                    queue.kill_at = queue.kill_at.min(clock::now() + STOP_GRACE);
                    self.needs_supervisor = true;
                }
            }
        }
    }

    /// Ends the queued tasks that have a fault, and stops the cancelled tasks that have started.
    pub(super) fn purge(&mut self, ended: &mut Ended) {
        ended.extend(self.backlog.extract(is_faulted));
        // The members of a failed group have a fault too, but are given time to return.
        let is_cancelled = |entry: &Entry| entry.hold.state().has(Flag::Cancelled);
        for index in 0..self.len() {
            let first = self[index].entries.iter().position(is_cancelled);
            if let Some(at) = first.filter(|_| self[index].is_ready()) {
                self.shorten(index, at, ended);
                for at in 0..self[index].len() {
                    if self[index].entries.get(at).is_some_and(is_cancelled) {
                        self.stop(index, at, "was killed because its task was cancelled", ended);
                    }
                }
            }
        }
    }

    /// Stops the task at `at`, which has started, unless it is over. True if it has been killed or
    /// asked; `Lifecycle` kills one that does not comply.
    pub(super) fn stop(&mut self, index: usize, at: usize, why: &str, ended: &mut Ended) -> bool {
        let queue = &mut self.children[index];
        if queue.is_ready() && !queue.is_asked_first(at) && queue.ring.claim_running(at) {
            self.kill_with_reprieve(index, at, why, ended);
            return true;
        }
        let is_asked = queue.is_ready() && queue.is_asked_first(at);
        if is_asked {
            queue.ring.ask_to_stop(at);
            self.needs_supervisor = true;
        }
        is_asked
    }

    /// Returns a task that was taken back, or could not be posted, to the front of the backlog if
    /// it is ready. A member of a group is ended instead.
    pub(super) fn requeue(&mut self, hold: Hold, ended: &mut Ended) {
        if hold.options().group_size > 1 {
            ended.push(hold);
        } else if let TakenBack::Ready(hold) = pipeline::take_back(hold, ended) {
            self.backlog.push_front(hold.pin(), hold);
        }
    }

    /// Takes back the newest tasks of child `index` until `keep` are left, and the tasks in other rings
    /// that wait for them. False if one could not be, because it has started or its cell is damaged.
    pub(super) fn take_back(&mut self, index: usize, keep: usize, ended: &mut Ended) -> bool {
        if self.truncate(index, keep, ended) {
            self.take_back_waiting(index, self[index].tail(), ended);
        }
        self[index].len() <= keep
    }

    /// [`Queues::take_back`] in one ring. True if it has taken any.
    fn truncate(&mut self, index: usize, keep: usize, ended: &mut Ended) -> bool {
        let before = self[index].len();
        while self[index].len() > keep
            && self.children[index].ring.take_back(self.control.progress())
        {
            let entry = self[index].entries.pop_back().expect("it is longer than `keep`");
            self.note_removal(index, 1);
            // If it is ready and the caller does not post it again, the supervisor will.
            (self.has_taken_back, self.needs_supervisor) = (true, true);
            self.requeue(entry.hold, ended);
        }
        self[index].len() != before
    }

    /// Takes back the tasks that wait for any but the first `kept` of child `index`, and those that wait
    /// for them in turn: rule 2 of `mailbox/progress.rs`.
    fn take_back_waiting(&mut self, index: usize, kept: u64, ended: &mut Ended) {
        let mut cuts: SmallVec<[Mark; 8]> = smallvec![self[index].mark(kept)];
        while let Some(cut) = cuts.pop() {
            for other in self.busy.clone().iter() {
                let first = self[other].ring.first_waiting_after(cut);
                let Some(at) = first.filter(|_| !self[other].is_broken()) else { continue };
                if self.truncate(other, at, ended) {
                    cuts.push(self[other].mark(self[other].tail()));
                }
                // One has started only if it follows a success of which stray writes have erased both
                // the answer and the mark. It is cancelled when it is answered.
                let queue = &self[other];
                if queue.len() > at && queue.is_ready() && !queue.ring.has_started(queue.len() - 1)
                {
                    self.break_ring(other);
                }
            }
        }
    }

    /// Takes back the task at `at` and those behind it, if that task can still be placed again.
    pub(super) fn withdraw(&mut self, index: usize, at: usize, ended: &mut Ended) -> bool {
        at >= self[index].immovable() && self[index].is_ready() && self.take_back(index, at, ended)
    }

    /// Takes back tasks until child `index` has at most `keep`, or only those that it has started.
    pub(super) fn shorten(&mut self, index: usize, keep: usize, ended: &mut Ended) {
        if !self.take_back(index, keep, ended) {
            // The newest has started, so the functions of all before it must have returned.
            self.collect_from(index, usize::MAX, ended);
            if self[index].len() > 1 && !self[index].ring.has_oldest_returned() {
                self.break_ring(index);
            }
        }
    }

    /// Removes the tasks of child `index`, which is dead, and takes back those that wait for them.
    pub(super) fn take_all(&mut self, index: usize, ended: &mut Ended) -> VecDeque<Entry> {
        let lost = std::mem::take(&mut self[index].entries);
        self.note_removal(index, lost.len());
        self.take_back_waiting(index, self[index].ring.answered(), ended);
        lost
    }

    /// Kills the child if it is still busy with the task at `at`.
    pub(super) fn kill_if_busy(&mut self, index: usize, at: usize, why: &str, ended: &mut Ended) {
        let ring = &mut self[index].ring;
        if ring.claim_running(at) || at == 0 && ring.claim_launched() {
            self.kill_with_reprieve(index, at, why, ended);
        }
    }

    /// Kills a child whose task at `at` has been claimed, once its device holds no only copy.
    fn kill_with_reprieve(&mut self, index: usize, at: usize, why: &str, ended: &mut Ended) {
        let queue = &mut self[index];
        if !queue.keeps_data {
            return self.kill(index, why.into(), ended);
        }
        queue.ring.ask_to_stop(at);
        queue.state = State::Dying { why: why.into(), was_ready: true, ring_is_broken: false };
        (queue.reprieve, self.needs_supervisor) = (Some(Reprieve::FromKill), true);
        self.take_back(index, self[index].immovable(), ended);
    }

    fn end_reprieve_unless_needed(&mut self, index: usize) {
        self.needs_supervisor = true;
        if !self[index].keeps_data {
            self.end_reprieve(index);
        }
    }

    pub(super) fn end_reprieve(&mut self, index: usize) {
        let queue = &mut self.children[index];
        match queue.reprieve.take() {
            Some(Reprieve::FromKill) => self.processes.kill(queue.child),
            Some(Reprieve::FromRecycling) => {
                queue.ring.quit();
                queue.state =
                    State::Exiting { deadline: clock::now().saturating_add(self.policy.grace) };
                self.needs_supervisor = true;
            }
            None => {}
        }
    }

    pub(super) fn kill(&mut self, index: usize, why: String, ended: &mut Ended) {
        self.kill_at_once(index, why);
        self.take_back(index, self[index].immovable(), ended);
    }

    /// The tasks that the child has not started are taken back when it is dead.
    pub(super) fn kill_at_once(&mut self, index: usize, why: String) {
        let queue = &mut self.children[index];
        let was_ready = match queue.state {
            State::Down { .. } | State::Retired { .. } => return,
            State::Dying { .. } => return self.end_reprieve(index),
            State::Starting { .. } => false,
            State::Ready | State::Exiting { .. } => true,
        };
        (queue.state, queue.reprieve) =
            (State::Dying { why, was_ready, ring_is_broken: false }, None);
        self.processes.kill(queue.child);
    }

    /// Kills a child whose ring is corrupt. Once it is dead, all its tasks fail but the published ones.
    #[cold]
    fn break_ring(&mut self, index: usize) {
        let why = "was killed because something had overwritten its mailbox".into();
        self[index].state = State::Dying { why, was_ready: true, ring_is_broken: true };
        self[index].reprieve = None;
        self.processes.kill(self[index].child);
    }
}
