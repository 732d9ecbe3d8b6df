//! The life cycle of the children: start, timeouts, death and replacement.

use super::child_queue::{ChildQueue, State};
use super::groups::eligible_children;
use super::{Ended, PoolState};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::mailbox::Readiness;
use crate::graph::{Fault, Hold};
use crate::{Result, log};

/// What a death before the child is ready adds to `crash_score`. Five in a row reach
/// `RETIRE_SCORE`.
const FAILED_START_SCORE: u32 = 4;
/// A child that dies within this time, and without having started a task, adds one to
/// `crash_score`. Any other death of a ready child resets the score.
const MIN_LIFETIME: u64 = 1000 * MS;
/// From this `crash_score` on, the replacement is delayed, twice as long for each further point, so
/// that a child that cannot start is not forked in a tight loop.
const BACKOFF_SCORE: u32 = 8;
/// At this `crash_score` the child is given up, and the tasks that need it fail.
const RETIRE_SCORE: u32 = 20;
/// A child that was given up this long ago is started again when a task needs it.
const RETRY_AFTER: u64 = 1000 * MS;
/// A child that shows no progress is checked every quarter of the grace period, but within these
/// bounds.
const MIN_STALL_CHECK: u64 = 10 * MS;
const MAX_STALL_CHECK: u64 = 500 * MS;

impl ChildQueue {
    /// Explains why a child exited before it became ready.
    fn start_failure(&self, how: &str) -> String {
        match self.ring.readiness() {
            Readiness::Failed(why) => format!("could not start: {why}"),
            _ if how.starts_with("could not") => how.into(),
            _ => format!("{how} before it was ready"),
        }
    }
}

impl PoolState {
    pub(super) fn check_start(&mut self, now: u64, dead: Option<(usize, &str)>) -> Result<bool> {
        for queue in &mut self.queues {
            if let Some((_, how)) = dead.filter(|&(child, _)| child == queue.child) {
                return Err(error!(WorkerDied, "{} {}", queue.place, queue.start_failure(how)));
            }
            let State::Starting { deadline } = queue.state else { continue };
            match queue.ring.readiness() {
                Readiness::Ready => queue.state = State::Ready,
                Readiness::Failed(_) => {
                    return Err(error!(WorkerDied, "{} {}", queue.place, queue.start_failure("")));
                }
                Readiness::Starting if now >= deadline => {
                    let ms = self.policy.init_timeout / MS;
                    return Err(error!(
                        Timeout,
                        "{} was not ready after {ms} ms (`init_timeout_ms`)", queue.place
                    ));
                }
                Readiness::Starting => {}
            }
        }
        Ok(self.queues.iter().all(ChildQueue::is_ready))
    }

    /// Does what is due for child `index` at `now`. Returns the time at which to call it again.
    pub(super) fn supervise_child(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let queue = &mut self.queues[index];
        match queue.state {
            State::Starting { .. } if queue.ring.readiness() == Readiness::Ready => {
                queue.state = State::Ready;
                now
            }
            State::Starting { deadline } | State::Exiting { deadline } if now < deadline => {
                deadline.min(self.check_stalled(index, now, ended))
            }
            State::Starting { .. } | State::Exiting { .. } => {
                self.kill(index, "was killed for taking too long to start or stop".into(), ended);
                NEVER
            }
            State::Ready if queue.len() != 0 => {
                let limit = self.enforce_limits(index, now, ended);
                limit.min(self.check_stalled(index, now, ended))
            }
            State::Down { until } if now >= until => {
                self.replace(index, now);
                now
            }
            State::Down { until } => until,
            State::Ready | State::Dying { .. } | State::Retired { .. } => NEVER,
        }
    }

    /// Kills the child if its running task has timed out, or belongs to a failed group and has not
    /// returned in time. Returns the time of the next check.
    fn enforce_limits(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let queue = &mut self.queues[index];
        if now >= queue.kill_at {
            queue.kill_at = NEVER;
            self.kill_running(
                index,
                "was killed because another member of its group failed",
                ended,
            );
            return now;
        }
        // No task that has yet to start can time out sooner than this.
        let next = queue.kill_at.min(now.saturating_add(queue.shortest_timeout));
        let timeout = queue.entries[0].hold.options().timeout;
        if timeout == 0 || !queue.ring.is_running() {
            return next;
        }
        let position = queue.ring.answered();
        if queue.seen_running.0 != position {
            queue.seen_running = (position, now);
        }
        let seen = queue.seen_running.1;
        // The child may have written anything as its start time. Use it only if it lies between the
        // child's start and the moment when the task was first seen running.
        let started = Some(queue.ring.started())
            .filter(|started| (queue.spawned_at..seen).contains(started))
            .unwrap_or(seen);
        let deadline = started.saturating_add(timeout);
        if now < deadline {
            return if queue.len() == 1 { queue.kill_at } else { next }.min(deadline);
        }
        let (ms, doing) = (timeout / MS, queue.ring.activity());
        let error = error!(Timeout, "timed out after {ms} ms on {}{doing}", queue.place);
        if self.kill_running(index, "was killed because its task timed out", ended) {
            let hold = &self.queues[index].entries[0].hold;
            hold.lock().fail(Fault::own(error));
        }
        now
    }

    /// Checks a child that shows no progress. It is woken, since a stray write may have cleared its
    /// sleep flag, and killed if a signal has kept it stopped for the grace period. The stopped
    /// time is counted in checks, not by the clock, so that it does not grow while the host is
    /// stopped too.
    fn check_stalled(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let interval = (self.policy.grace / 4).clamp(MIN_STALL_CHECK, MAX_STALL_CHECK);
        let queue = &mut self.queues[index];
        if now < queue.since + interval {
            queue.stopped_for = 0;
        }
        let due = queue.next_stall_check.max(queue.since + interval);
        if now < due {
            return due;
        }
        queue.next_stall_check = now + interval;
        queue.ring.force_wake();
        queue.stopped_for =
            if self.processes.is_stopped(queue.child) { queue.stopped_for + interval } else { 0 };
        if queue.stopped_for > self.policy.grace {
            let why = format!(
                "was killed after a signal had stopped it for {} ms",
                self.policy.grace / MS
            );
            self.kill(index, why, ended);
        }
        now + interval
    }

    /// Kills the child if it is still running its oldest task.
    pub(super) fn kill_running(&mut self, index: usize, why: &str, ended: &mut Ended) -> bool {
        let claimed = self.queues[index].is_ready() && self.queues[index].ring.claim_running();
        if claimed {
            self.kill(index, why.into(), ended);
        }
        claimed
    }

    fn kill(&mut self, index: usize, why: String, ended: &mut Ended) {
        let queue = &mut self.queues[index];
        let was_ready = !matches!(queue.state, State::Starting { .. });
        queue.state = State::Dying { why, was_ready, ring_is_broken: false };
        self.processes.kill(queue.child);
        let keep = queue.immovable();
        self.take_back(index, keep, ended);
    }

    /// Kills a child whose ring is corrupt. All its tasks fail once it is dead.
    #[cold]
    pub(super) fn break_ring(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        let why = "was killed because something had overwritten its mailbox".into();
        queue.state = State::Dying { why, was_ready: true, ring_is_broken: true };
        self.processes.kill(queue.child);
    }

    /// Collects a dead child's last answers, requeues the tasks that it had not started, and fails
    /// the rest. Then replaces it, at once or after a delay, or gives it up.
    pub(super) fn on_child_exit(&mut self, child: usize, how: &str, ended: &mut Ended) {
        let Some(index) = self.queues.iter().position(|queue| queue.child == child) else { return };
        self.queues[index].log_stop_failure();
        self.collect_from(index, usize::MAX, ended);
        let (now, queue) = (clock::now(), &mut self.queues[index]);
        let (how, was_ready, is_broken) =
            match std::mem::replace(&mut queue.state, State::Down { until: now }) {
                State::Dying { why, was_ready, ring_is_broken } => (why, was_ready, ring_is_broken),
                State::Starting { .. } => {
                    (how.into(), queue.ring.readiness() == Readiness::Ready, false)
                }
                State::Exiting { .. } => ("was recycled".into(), true, false),
                _ => (how.into(), true, false),
            };
        let how = if was_ready { how + &queue.ring.activity() } else { queue.start_failure(&how) };
        let place = queue.place;
        log::log!(
            if how == "was recycled" { log::Level::Info } else { log::Level::Warn },
            "{place} {how}"
        );
        if !is_broken {
            let keep = queue.immovable();
            self.take_back(index, keep, ended);
        }
        let queue = &mut self.queues[index];
        let lost = std::mem::take(&mut queue.entries);
        self.busy -= u32::from(!lost.is_empty());
        let was_useful =
            queue.ring.answered() != 0 || !lost.is_empty() || now > queue.spawned_at + MIN_LIFETIME;
        queue.crash_score = match was_ready {
            false => queue.crash_score + FAILED_START_SCORE,
            true if was_useful => 0,
            true => queue.crash_score + 1,
        };
        if queue.crash_score >= RETIRE_SCORE {
            self.retire(index, format!("it keeps dying; the last time it {how}"));
        } else if queue.crash_score >= BACKOFF_SCORE {
            queue.state =
                State::Down { until: now + ((MS / 4) << (queue.crash_score - BACKOFF_SCORE)) };
        } else {
            self.replace(index, now);
        }
        for entry in lost {
            self.fail(entry.hold, error!(WorkerDied, "was lost: {place} {how}"), ended);
        }
        self.post_queued(ended);
    }

    /// Starts a new child for queue `index`, whose ring is empty.
    fn replace(&mut self, index: usize, now: u64) {
        let old = &mut self.queues[index];
        let new = ChildQueue::new(
            old.child,
            old.place,
            self.control.reset_mailbox(old.child),
            &self.policy,
        );
        *old = ChildQueue {
            pinned: std::mem::take(&mut old.pinned),
            crash_score: old.crash_score,
            spawned_at: now,
            ..new
        };
        match self.processes.restart(old.child) {
            Ok(()) => self.respawned += 1,
            Err(error) => self.retire(index, format!("it died, and {error}")),
        }
        self.supervision.notify();
    }

    fn retire(&mut self, index: usize, why: String) {
        log::error!("{} is given up: {why}", self.queues[index].place);
        self.queues[index].state = State::Retired { since: clock::now(), why };
        self.has_retired = true;
    }

    /// Fails the queued tasks that need children which were given up, unless it is time to try
    /// those again.
    #[cold]
    pub(super) fn fail_unrunnable(&mut self, ended: &mut Ended) {
        let now = clock::now();
        let is_wanted = !self.backlog.is_empty() || !self.groups.is_empty();
        for index in 0..self.queues.len() {
            let queue = &self.queues[index];
            if matches!(queue.state, State::Retired { since, .. } if now > since + RETRY_AFTER)
                && (is_wanted || !queue.pinned.is_empty())
            {
                self.replace(index, now);
            }
        }
        self.has_retired = self.queues.iter().any(ChildQueue::is_retired);
        let mut unrunnable: Vec<Hold> = Vec::new();
        for queue in self.queues.iter_mut().filter(|queue| queue.is_retired()) {
            queue.pinned.extract(|_| true, &mut unrunnable);
        }
        if self.queues.iter().all(ChildQueue::is_retired) {
            self.backlog.extract(|_| true, &mut unrunnable);
        }
        let eligible = |hold: &Hold| self.queues[eligible_children(hold, self.queues.len())].iter();
        let lacks_children = |group: &Hold| {
            let left = eligible(group).filter(|queue| !queue.is_retired()).count();
            left < group.options().group_size as usize
        };
        self.groups.extract(lacks_children, &mut unrunnable);
        for hold in unrunnable {
            let error =
                self.queues[eligible_children(&hold, self.queues.len())].iter().find_map(|queue| {
                    match &queue.state {
                        State::Retired { why, .. } => Some(error!(
                            WorkerDied,
                            "cannot run: {} is given up: {why}", queue.place
                        )),
                        _ => None,
                    }
                });
            self.fail(hold, error.expect("one of its children is retired"), ended);
        }
    }
}
