//! Collecting what the children have answered, and ending tasks that they will not answer.

use super::lane::{Entry, State};
use super::{Crew, Ended, HARVEST, Visitor};
use crate::Error;
use crate::clock::{self, NEVER};
use crate::error::error;
use crate::graph::{Fault, Flag, Hold, Node, Spec};
use crate::mailbox::Answer;
use crate::sync::prefetch;

/// How many answers later a task is ended than it is prefetched.
const AHEAD: usize = 12;

impl Crew {
    #[inline]
    pub(super) fn collect(&mut self, visitor: Visitor, ended: &mut Ended) -> usize {
        self.watch.note(visitor);
        if visitor == Visitor::Waiter {
            self.end_stream();
        }
        let count = self.lanes.len();
        self.first = if self.first + 1 == count { 0 } else { self.first + 1 };
        for index in (self.first..count).chain(0..self.first) {
            if self.lanes[index].len() != 0 {
                self.harvest(index, HARVEST, ended);
            }
        }
        if !ended.is_empty() {
            self.pump(ended);
        }
        // Tasks that have just ended are about to make others ready, which idle children will get.
        if ended.is_empty() || visitor == Visitor::Submitter {
            self.share_out(false, ended);
        }
        self.lanes.iter().map(|lane| lane.len()).sum()
    }

    /// Takes the answers of lane `index`, until `ended` has `most`.
    #[inline]
    pub(super) fn harvest(&mut self, index: usize, most: usize, ended: &mut Ended) {
        if matches!(self.lanes[index].state, State::Dying { ring_is_broken: true, .. }) {
            return;
        }
        let before = self.lanes[index].ring.answered();
        while ended.len() < most {
            match self.lanes[index].ring.poll() {
                Answer::Done => ended.push(self.pop_answered(index, true).hold),
                Answer::Failed(cause) => self.take_failure(index, &cause, ended),
                Answer::Broken => return self.break_ring(index),
                Answer::None | Answer::Waiting | Answer::Running => break,
            }
        }
        let lane = &mut self.lanes[index];
        if lane.ring.answered() != before {
            lane.kill_at = NEVER;
            if lane.len() != 0 {
                lane.since = clock::coarse();
            } else if lane.ring.answered() >= self.policy.max_tasks_per_child && lane.is_ready() {
                lane.ring.quit();
                lane.state =
                    State::Leaving { deadline: clock::now().saturating_add(self.policy.grace) };
                self.watch.call();
            }
        }
    }

    #[inline(always)]
    fn pop_answered(&mut self, index: usize, ok: bool) -> Entry {
        let lane = &mut self.lanes[index];
        let entry = lane.entries.pop_front().expect("the ring has a cell for each entry");
        lane.entries.get(AHEAD).inspect(|later| prefetch::<Node>(&*later.hold));
        self.busy -= u32::from(lane.entries.is_empty());
        let spec = entry.hold.spec();
        if spec.has(Spec::STAGED) {
            // It has no whereabouts to show that it has run, and must not be withdrawn now.
            entry.hold.mark_started();
        }
        if spec.has(Spec::TRACED) {
            self.pen.run(
                &self.tracer,
                entry.hold.id(),
                spec.callable,
                lane.place,
                lane.ring.last_ticks(),
                ok,
            );
        }
        entry
    }

    #[cold]
    fn take_failure(&mut self, index: usize, cause: &str, ended: &mut Ended) {
        let hold = self.pop_answered(index, false).hold;
        // The child has halted, and the rest may need what this task did not write.
        if !self.take_back(index, 0, ended) {
            self.break_ring(index);
        }
        self.fail(
            hold,
            error!(TaskFailed, "failed on {}: {cause}", self.lanes[index].place),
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
        for index in 0..self.lanes.len() {
            self.lanes[index].pinned.extract(is_faulted, ended);
            // The members of a failed group have a fault too, but are given time to return.
            let is_unwanted = |entry: &Entry| entry.hold.state().has(Flag::Cancelled);
            let lane = &self.lanes[index];
            if let Some(at) = lane.entries.iter().position(is_unwanted).filter(|_| lane.is_ready())
            {
                self.shorten(index, at, ended);
                if self.lanes[index].entries.front().is_some_and(is_unwanted) {
                    self.kill_running(index, "was killed because its task was cancelled", ended);
                }
            }
        }
        self.pump(ended);
    }
}
