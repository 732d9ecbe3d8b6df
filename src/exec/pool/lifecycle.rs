//! The life cycle of the children: start, timeouts, death and replacement.

use std::sync::Arc;

use super::child_queue::{ChildQueue, State};
use super::groups::{Groups, eligible_children};
use super::queues::Queues;
use super::{Ended, Policy, is_faulted};
use crate::call::Place;
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::mailbox::Readiness;
use crate::exec::process::{ControlRegion, ProcessTree};
use crate::graph::{Fault, Hold, Label};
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

/// What a child is doing, for dumps and counters.
pub(crate) struct ChildStatus {
    pub(crate) place: Place,
    pub(crate) pid: Option<i32>,
    pub(crate) state: String,
    /// Its task, and that task's age in nanoseconds.
    pub(crate) running: Option<(Label, u64)>,
    pub(crate) in_ring: usize,
}

/// What has been observed of one child's process.
#[derive(Default)]
struct History {
    spawned_at: u64,
    /// Rises when this child and its replacements die without having run a task.
    crash_score: u32,
    /// For each of `ChildQueue::current`: the ring position of a task with a timeout that was seen
    /// there, and when it first was.
    seen_running: [Option<(u64, u64)>; 2],
    next_stall_check: u64,
    /// How long the stall checks have found the process stopped by a signal.
    stopped_for: u64,
}

pub(super) struct Lifecycle {
    children: Vec<History>,
    /// Whether some child may be in `State::Retired`.
    has_retired: bool,
    respawned: u64,
    policy: Policy,
    processes: Arc<ProcessTree>,
    control: Arc<ControlRegion>,
}

/// Explains why a child exited before it became ready.
fn start_failure(queue: &ChildQueue, how: &str) -> String {
    match queue.ring.readiness() {
        Readiness::Failed(why) => format!("could not start: {why}"),
        _ if how.starts_with("could not") => how.into(),
        _ => format!("{how} before it was ready"),
    }
}

impl Lifecycle {
    pub(super) fn new(
        queues: &[ChildQueue],
        policy: Policy,
        processes: Arc<ProcessTree>,
        control: Arc<ControlRegion>,
    ) -> Self {
        let history =
            |queue: &ChildQueue| History { spawned_at: queue.since, ..History::default() };
        let children = queues.iter().map(history).collect();
        Self { children, has_retired: false, respawned: 0, policy, processes, control }
    }

    pub(super) fn inspect(&self, queues: &Queues) -> (Vec<ChildStatus>, u64) {
        let status = |(queue, history): (&ChildQueue, &History)| {
            let state = match &queue.state {
                State::Starting { .. } => "starting".into(),
                State::Ready if history.stopped_for != 0 => "stopped by a signal".into(),
                State::Ready => "ready".into(),
                State::Exiting { .. } => "being recycled".into(),
                State::Dying { why, .. } => format!("dying: it {why}"),
                State::Down { .. } => "dead, and about to be replaced".into(),
                State::Retired { why, .. } => format!("given up: {why}"),
            };

            let running = queue.entries.front().filter(|_| queue.ring.is_running());
            let age = clock::coarse().saturating_sub(queue.since);
            let has_process = !matches!(queue.state, State::Down { .. } | State::Retired { .. });
            ChildStatus {
                place: queue.place,
                pid: self.processes.pid(queue.child).filter(|_| has_process),
                state,
                running: running.map(|entry| (entry.hold.label(), age)),
                in_ring: queue.len(),
            }
        };
        (queues.iter().zip(&self.children).map(status).collect(), self.respawned)
    }

    pub(super) fn check_start(
        &self,
        queues: &mut Queues,
        now: u64,
        dead: Option<(usize, &str)>,
    ) -> Result<bool> {
        for queue in queues.iter_mut() {
            if let Some((_, how)) = dead.filter(|&(child, _)| child == queue.child) {
                return Err(error!(WorkerDied, "{} {}", queue.place, start_failure(queue, how)));
            }
            let State::Starting { deadline } = queue.state else { continue };
            match queue.ring.readiness() {
                Readiness::Ready => queue.state = State::Ready,
                Readiness::Failed(_) => {
                    return Err(error!(WorkerDied, "{} {}", queue.place, start_failure(queue, "")));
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
        Ok(queues.iter().all(ChildQueue::is_ready))
    }

    /// Does what is due at `now`. Returns the time at which to call it again.
    pub(super) fn supervise(&mut self, queues: &mut Queues, now: u64, ended: &mut Ended) -> u64 {
        (0..queues.len())
            .map(|index| self.supervise_child(queues, index, now, ended))
            .fold(NEVER, u64::min)
    }

    fn supervise_child(
        &mut self,
        queues: &mut Queues,
        index: usize,
        now: u64,
        ended: &mut Ended,
    ) -> u64 {
        let queue = &mut queues[index];
        match queue.state {
            State::Starting { .. } if queue.ring.readiness() == Readiness::Ready => {
                queue.state = State::Ready;
                now
            }
            State::Starting { deadline } | State::Exiting { deadline } if now < deadline => {
                deadline.min(self.check_stalled(queues, index, now, ended))
            }
            State::Starting { .. } | State::Exiting { .. } => {
                queues.kill(index, "was killed for taking too long to start or stop".into(), ended);
                NEVER
            }
            State::Ready if queue.len() != 0 => {
                let limit = self.enforce_limits(queues, index, now, ended);
                limit.min(self.check_stalled(queues, index, now, ended))
            }
            State::Down { until } if now >= until => {
                self.replace(queues, index, now);
                now
            }
            State::Down { until } => until,
            State::Ready | State::Dying { .. } | State::Retired { .. } => NEVER,
        }
    }

    /// Stops the child's task if it has timed out, and kills the child if a task that was asked to stop
    /// has not done so in time. Returns the time of the next check.
    fn enforce_limits(
        &mut self,
        queues: &mut Queues,
        index: usize,
        now: u64,
        ended: &mut Ended,
    ) -> u64 {
        let queue = &mut queues[index];
        let current = queue.current();
        let is_stopping = |&at: &usize| is_faulted(&queue.entries[at].hold);
        if let Some(at) = current.into_iter().rev().flatten().find(is_stopping) {
            queue.kill_at = queue.kill_at.min(now.saturating_add(self.policy.grace));
            if now < queue.kill_at {
                return queue.kill_at;
            }
            let why = match queue.entries[at].is_member() {
                true => "was killed because another member of its group failed",
                false => "was killed because its task did not stop when it was asked to",
            };
            queues.kill_if_busy(index, at, why, ended);
            return now;
        }
        // No task that has yet to start can time out sooner than this.
        let later = now.saturating_add(queue.shortest_timeout);
        let deadlines = current
            .into_iter()
            .flatten()
            .map(|at| self.enforce_timeout(queues, index, at, now, ended));
        match deadlines.fold(NEVER, u64::min) {
            deadline if deadline != NEVER && queues[index].len() == 1 => deadline,
            deadline => deadline.min(later),
        }
    }

    /// Stops the task at `at`, which has started, if its time is up. Returns its deadline.
    fn enforce_timeout(
        &mut self,
        queues: &mut Queues,
        index: usize,
        at: usize,
        now: u64,
        ended: &mut Ended,
    ) -> u64 {
        let (queue, history) = (&queues[index], &mut self.children[index]);
        let timeout = queue.entries.get(at).map_or(0, |entry| entry.hold.options().timeout);
        if timeout == 0 {
            return NEVER;
        }
        let (position, seen) =
            (queue.ring.answered() + at as u64, &mut history.seen_running[at.min(1)]);
        seen.take_if(|(earlier, _)| *earlier != position);
        let (_, seen) = *seen.get_or_insert((position, now));
        // The child may have written anything as its start time. Use it only if it lies between the
        // child's start and the moment when the task was first seen running.
        let started = Some(queue.ring.started(at))
            .filter(|started| (history.spawned_at..seen).contains(started))
            .unwrap_or(seen);
        let deadline = started.saturating_add(timeout);
        if now < deadline {
            return deadline;
        }
        let (ms, doing) = (timeout / MS, queue.ring.activity());
        let error = error!(Timeout, "timed out after {ms} ms on {}{doing}", queue.place);
        if queues.stop(index, at, "was killed because its task timed out", ended) {
            queues[index].entries[at].hold.lock().fail(Fault::own(error));
        }
        now
    }

    /// Checks a child that shows no progress. It is woken, since a stray write may have cleared its
    /// sleep flag, and killed if a signal has kept it stopped for the grace period. The stopped
    /// time is counted in checks, not by the clock, so that it does not grow while the host is
    /// stopped too.
    fn check_stalled(
        &mut self,
        queues: &mut Queues,
        index: usize,
        now: u64,
        ended: &mut Ended,
    ) -> u64 {
        let interval = (self.policy.grace / 4).clamp(MIN_STALL_CHECK, MAX_STALL_CHECK);
        let (queue, history) = (&queues[index], &mut self.children[index]);
        if now < queue.since + interval {
            history.stopped_for = 0;
        }
        let due = history.next_stall_check.max(queue.since + interval);
        if now < due {
            return due;
        }
        history.next_stall_check = now + interval;
        queue.ring.force_wake();
        history.stopped_for =
            if self.processes.is_stopped(queue.child) { history.stopped_for + interval } else { 0 };
        if history.stopped_for > self.policy.grace {
            let why = format!(
                "was killed after a signal had stopped it for {} ms",
                self.policy.grace / MS
            );
            queues.kill(index, why, ended);
        }
        now + interval
    }

    /// Collects a dead child's last answers, requeues the tasks that it had not started, and fails
    /// the rest. Then replaces it, at once or after a delay, or gives it up.
    pub(super) fn on_exit(
        &mut self,
        queues: &mut Queues,
        index: usize,
        how: &str,
        ended: &mut Ended,
    ) {
        queues[index].log_stop_failure();
        queues.collect_from(index, usize::MAX, ended);
        let (now, queue) = (clock::now(), &mut queues[index]);
        (queue.keeps_data, queue.reprieve) = (false, None);
        let (how, was_ready, is_broken) =
            match std::mem::replace(&mut queue.state, State::Down { until: now }) {
                State::Dying { why, was_ready, ring_is_broken } => (why, was_ready, ring_is_broken),
                State::Starting { .. } => {
                    (how.into(), queue.ring.readiness() == Readiness::Ready, false)
                }
                State::Exiting { .. } => ("was recycled".into(), true, false),
                _ => (how.into(), true, false),
            };
        let how = if was_ready { how + &queue.ring.activity() } else { start_failure(queue, &how) };
        let place = queue.place;
        log::log!(
            if how == "was recycled" { log::Level::Info } else { log::Level::Warn },
            "{place} {how}"
        );
        if is_broken {
            queues.collect_published(index, ended);
        } else {
            let keep = queue.immovable();
            queues.take_back(index, keep, ended);
        }
        let lost = queues.take_all(index, ended);
        let (queue, history) = (&mut queues[index], &mut self.children[index]);
        let was_useful = queue.ring.answered() != 0
            || !lost.is_empty()
            || now > history.spawned_at + MIN_LIFETIME;
        history.crash_score = match was_ready {
            false => history.crash_score + FAILED_START_SCORE,
            true if was_useful => 0,
            true => history.crash_score + 1,
        };
        if history.crash_score >= RETIRE_SCORE {
            self.retire(queue, format!("it keeps dying; the last time it {how}"));
        } else if history.crash_score >= BACKOFF_SCORE {
            queue.state =
                State::Down { until: now + ((MS / 4) << (history.crash_score - BACKOFF_SCORE)) };
        } else {
            self.replace(queues, index, now);
        }
        for entry in lost {
            queues.fail(entry.hold, error!(WorkerDied, "was lost: {place} {how}"), ended);
        }
    }

    /// Starts a new child for queue `index`, whose ring is empty.
    fn replace(&mut self, queues: &mut Queues, index: usize, now: u64) {
        let (queue, crash_score) = (&mut queues[index], self.children[index].crash_score);
        let ChildQueue { child, place, is_reserved, .. } = *queue;
        let new = ChildQueue::new(child, place, self.control.reset_mailbox(child), &self.policy);
        let old = std::mem::replace(queue, new);
        queue.ring.succeed(&old.ring);
        queue.is_reserved = is_reserved;
        self.children[index] = History { spawned_at: now, crash_score, ..History::default() };
        match self.processes.restart(child) {
            Ok(()) => self.respawned += 1,
            Err(error) => self.retire(queue, format!("it died, and {error}")),
        }
        queues.needs_supervisor = true;
    }

    fn retire(&mut self, queue: &mut ChildQueue, why: String) {
        log::error!("{} is given up: {why}", queue.place);
        queue.state = State::Retired { since: clock::now(), why };
        self.has_retired = true;
    }

    /// Fails the queued tasks that need children which were given up, unless it is time to try
    /// those again.
    #[inline]
    pub(super) fn fail_unrunnable(
        &mut self,
        queues: &mut Queues,
        groups: &mut Groups,
        ended: &mut Ended,
    ) {
        if self.has_retired {
            self.retry_retired(queues, !groups.is_empty());
            fail_tasks_of_retired(queues, groups, ended);
        }
    }

    /// Starts child `index` again if it was given up long enough ago.
    pub(super) fn revive(&mut self, queues: &mut Queues, index: usize, now: u64) {
        if matches!(queues[index].state, State::Retired { since, .. } if now > since + RETRY_AFTER)
        {
            self.replace(queues, index, now);
        }
    }

    #[cold]
    fn retry_retired(&mut self, queues: &mut Queues, has_groups: bool) {
        let now = clock::now();
        for index in 0..queues.len() {
            let has_tasks = |child| !queues.backlog.of(child).is_empty();
            if has_groups || has_tasks(None) || has_tasks(Some(index)) {
                self.revive(queues, index, now);
            }
        }
        self.has_retired = queues.iter().any(ChildQueue::is_retired);
    }
}

#[cold]
fn fail_tasks_of_retired(queues: &mut Queues, groups: &mut Groups, ended: &mut Ended) {
    let retired = |queue: &ChildQueue| match &queue.state {
        State::Retired { why, .. } => {
            Some(error!(WorkerDied, "cannot run: {} is given up: {why}", queue.place))
        }
        _ => None,
    };
    let errors: Vec<_> = queues.iter().map(retired).collect();
    let eligible = |hold: &Hold| errors[eligible_children(hold, errors.len())].iter();
    let lacks_children = |hold: &Hold| {
        eligible(hold).filter(|error| error.is_none()).count() < hold.options().group_size as usize
    };
    // The backlog may be long, so it is searched only if it has such a task.
    let is_stuck =
        |child| queues.backlog.of(child).peek().is_some_and(|(_, it)| lacks_children(it));
    let is_any_stuck = (0..queues.len()).map(Some).chain([None]).any(is_stuck);
    let tasks = if is_any_stuck { queues.backlog.extract(lacks_children) } else { Vec::new() };
    for hold in tasks.into_iter().chain(groups.extract(queues, lacks_children)) {
        let error = eligible(&hold).find_map(Clone::clone).expect("one of its children is retired");
        queues.fail(hold, error, ended);
    }
}
