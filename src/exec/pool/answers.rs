//! Collecting what the children have answered, and ending tasks that they will not answer.

use super::child_queue::{Entry, State};
use super::{COLLECT_BATCH, Collector, Ended, PoolState};
use crate::Error;
use crate::clock::{self, NEVER};
use crate::error::error;
use crate::exec::mailbox::Answer;
use crate::graph::{Fault, Flag, Hold, Node, Spec};
use crate::sync::prefetch;

/// When a task is collected, the one this many entries behind it is prefetched.
const PREFETCH_DISTANCE: usize = 12;

impl PoolState {
    #[inline]
    pub(super) fn collect(&mut self, collector: Collector, ended: &mut Ended) -> usize {
        self.supervision.note_collection(collector);
        if collector == Collector::Waiter {
            self.end_stream();
        }
        let count = self.queues.len();
        self.collect_first =
            if self.collect_first + 1 == count { 0 } else { self.collect_first + 1 };
        for index in (self.collect_first..count).chain(0..self.collect_first) {
            if self.queues[index].len() != 0 {
                self.collect_from(index, COLLECT_BATCH, ended);
            }
        }
        if !ended.is_empty() {
            self.post_queued(ended);
        }
        // Tasks that have just ended are about to make others ready, which idle children will get.
        if ended.is_empty() || collector == Collector::Submitter {
            self.rebalance(false, ended);
        }
        self.queues.iter().map(|queue| queue.len()).sum()
    }

    /// Collects the answers of child `index`, until `ended` holds `most` tasks. A child that has
    /// run `max_tasks_per_child` tasks is then told to exit.
    #[inline]
    pub(super) fn collect_from(&mut self, index: usize, most: usize, ended: &mut Ended) {
        if matches!(self.queues[index].state, State::Dying { ring_is_broken: true, .. }) {
            return;
        }
        let before = self.queues[index].ring.answered();
        while ended.len() < most {
            match self.queues[index].ring.poll() {
                Answer::Done => ended.push(self.pop_answered(index, true).hold),
                Answer::Failed(cause) => self.take_failure(index, &cause, ended),
                Answer::Broken => return self.break_ring(index),
                Answer::None | Answer::Waiting | Answer::Running => break,
            }
        }
        let queue = &mut self.queues[index];
        if queue.ring.answered() != before {
            queue.kill_at = NEVER;
            if queue.len() != 0 {
                queue.since = clock::coarse();
            } else if queue.ring.answered() >= self.policy.max_tasks_per_child && queue.is_ready() {
                queue.ring.quit();
                queue.state =
                    State::Exiting { deadline: clock::now().saturating_add(self.policy.grace) };
                self.supervision.notify();
            }
        }
    }

    #[inline(always)]
    fn pop_answered(&mut self, index: usize, ok: bool) -> Entry {
        let queue = &mut self.queues[index];
        let entry = queue.entries.pop_front().expect("the ring has a cell for each entry");
        queue.entries.get(PREFETCH_DISTANCE).inspect(|later| prefetch::<Node>(&*later.hold));
        self.busy -= u32::from(queue.entries.is_empty());
        let spec = entry.hold.spec();
        if spec.has(Spec::STAGED) {
            // A staged task records no ring position, so only this flag shows that it has run and
            // must not be withdrawn.
            entry.hold.mark_started();
        }
        if spec.has(Spec::TRACED) {
            self.trace_writer.run(
                &self.tracer,
                entry.hold.id(),
                spec.callable,
                queue.place,
                queue.ring.last_ticks(),
                ok,
            );
        }
        entry
    }

    #[cold]
    fn take_failure(&mut self, index: usize, cause: &str, ended: &mut Ended) {
        let hold = self.pop_answered(index, false).hold;
        // The child stops after a failure. The tasks behind this one may need its output, so they
        // are all taken back.
        if !self.take_back(index, 0, ended) {
            self.break_ring(index);
        }
        self.fail(
            hold,
            error!(TaskFailed, "failed on {}: {cause}", self.queues[index].place),
            ended,
        );
    }

    /// Ends a task, or one member of it, with `error`.
    pub(super) fn fail(&mut self, hold: Hold, error: Error, ended: &mut Ended) {
        hold.set_whereabouts(None);
        hold.lock().fail(Fault::own(error));
        if hold.options().group_size > 1 {
            self.stop_members(hold.id(), ended);
        }
        ended.push(hold);
    }

    pub(super) fn purge(&mut self, ended: &mut Ended) {
        let is_faulted = |hold: &Hold| hold.state().has(Flag::Faulted);
        self.backlog.extract(is_faulted, ended);
        self.groups.extract(is_faulted, ended);
        for index in 0..self.queues.len() {
            self.queues[index].pinned.extract(is_faulted, ended);
            // The members of a failed group have a fault too, but are given time to return.
            let is_unwanted = |entry: &Entry| entry.hold.state().has(Flag::Cancelled);
            let queue = &self.queues[index];
            if let Some(at) =
                queue.entries.iter().position(is_unwanted).filter(|_| queue.is_ready())
            {
                self.shorten(index, at, ended);
                if self.queues[index].entries.front().is_some_and(is_unwanted) {
                    self.kill_running(index, "was killed because its task was cancelled", ended);
                }
            }
        }
        self.post_queued(ended);
    }
}
