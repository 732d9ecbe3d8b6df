//! The tasks of a pool that need one child each: those in the backlog, and those in the rings. This
//! part moves them between the two and collects their answers; the others decide when.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::child_queue::{ChildQueue, Entry, State};
use super::{COLLECT_BATCH, Ended, Policy, Reprieve, is_faulted};
use crate::Error;
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::mailbox::{Answer, Overlap, Request};
use crate::exec::pipeline::{self, Backlog, TakenBack, can_pipeline};
use crate::exec::process::ProcessTree;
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
    /// The number of children that have a task in their ring.
    busy: u32,
    /// The children that were posted to since the lock was taken, to be woken before it is released.
    to_wake: Vec<usize>,
    /// The child that the latest collection began with. It rotates, so that one child cannot fill
    /// every batch.
    collect_first: usize,
    /// For a function that was registered again after the children started: by its new id, the id
    /// under which they know it.
    first_ids: Vec<Option<u32>>,
    policy: Policy,
    processes: Arc<ProcessTree>,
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
        tracer: Arc<Tracer>,
    ) -> Self {
        Self {
            backlog: Backlog::new(children.len()),
            needs_supervisor: false,
            busy: 0,
            to_wake: Vec::with_capacity(children.len()),
            collect_first: 0,
            first_ids: Vec::new(),
            children,
            policy,
            processes,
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
        self.busy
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
    pub(super) fn post(
        &mut self,
        index: usize,
        hold: Hold,
        rank: u32,
        free_after: u64,
    ) -> Result<(), Hold> {
        let (queue, spec, options) = (&mut self.children[index], hold.spec(), hold.options());
        let (position, timed, traced) =
            (queue.tail(), options.timeout != 0, spec.has(Spec::TRACED));
        let first_id = self.first_ids.get(spec.callable as usize).copied().flatten();
        let callable = first_id.unwrap_or(spec.callable);
        // What has run behind a task could not be taken back if that were run again, or stopped.
        let is_barrier = options.max_retries != 0 || options.group_size > 1;
        let overlap = Overlap { is_streamed: options.is_streamed, is_barrier };
        if !queue.ring.post(Request { callable, work: hold.work(rank), timed, traced, overlap }) {
            return Err(hold);
        }
        if can_pipeline(&hold) {
            hold.set_whereabouts(Some((queue.child as u32, position as u32)));
        }
        if queue.entries.is_empty() {
            (queue.since, queue.shortest_timeout) = (clock::coarse(), NEVER);
            self.busy += 1;
        }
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

    #[inline]
    pub(super) fn wake_children(&mut self) {
        while let Some(index) = self.to_wake.pop() {
            self[index].needs_wake = false;
            self[index].ring.wake();
        }
    }

    /// Collects answers from all children, until `ended` holds a batch.
    #[inline]
    pub(super) fn collect(&mut self, ended: &mut Ended) {
        let first = if self.collect_first + 1 == self.len() { 0 } else { self.collect_first + 1 };
        self.collect_first = first;
        for index in (first..self.len()).chain(0..first) {
            if self[index].len() != 0 {
                self.collect_from(index, COLLECT_BATCH, ended);
            }
        }
    }

    /// Collects the answers of child `index`, until `ended` holds `most` tasks. A child that has
    /// run `max_tasks_per_child` tasks is then told to exit.
    #[inline]
    pub(super) fn collect_from(&mut self, index: usize, most: usize, ended: &mut Ended) {
        if matches!(self[index].state, State::Dying { ring_is_broken: true, .. }) {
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

    #[inline(always)]
    fn pop_answered(&mut self, index: usize, ok: bool) -> Hold {
        let queue = &mut self.children[index];
        let hold = queue.entries.pop_front().expect("the ring has a cell for each entry").hold;
        self.busy -= u32::from(queue.entries.is_empty());
        let spec = hold.spec();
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

    /// Takes back the newest tasks of child `index` until `keep` are left. False if one of them
    /// could not be, because it has started or its cell is damaged.
    pub(super) fn take_back(&mut self, index: usize, keep: usize, ended: &mut Ended) -> bool {
        while self[index].len() > keep {
            if !self[index].ring.take_back() {
                return false;
            }
            let entry = self[index].entries.pop_back().expect("it is longer than `keep`");
            self.busy -= u32::from(self[index].entries.is_empty());
            self.requeue(entry.hold, ended);
        }
        true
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

    /// Removes the tasks of child `index`, which is dead.
    pub(super) fn take_all(&mut self, index: usize) -> VecDeque<Entry> {
        self.busy -= u32::from(self[index].len() != 0);
        std::mem::take(&mut self[index].entries)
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

    /// Kills a child whose ring is corrupt. All its tasks fail once it is dead.
    #[cold]
    fn break_ring(&mut self, index: usize) {
        let why = "was killed because something had overwritten its mailbox".into();
        self[index].state = State::Dying { why, was_ready: true, ring_is_broken: true };
        self[index].reprieve = None;
        self.processes.kill(self[index].child);
    }
}
