//! The children's lives: start, timeouts, death and replacement.

use super::groups::lanes_for;
use super::lane::{Lane, State};
use super::{Crew, Ended};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::graph::{Fault, Hold};
use crate::mailbox::Life;
use crate::{Result, log};

/// A child that dies before it is ready earns this many strikes; one that dies young and without
/// having started a task earns one. Any other death wipes them out.
const FAILED_START: u32 = 4;
const YOUNG: u64 = 1000 * MS;
/// From this many strikes on a replacement is delayed, and at this many the lane is given up.
const STRIKES: (u32, u32) = (8, 20);
/// A lane that was given up this long ago is tried again when a task needs it.
const SECOND_CHANCE: u64 = 1000 * MS;
/// The shortest and the longest time between two checkups of a child that shows no progress.
const CHECKUP: (u64, u64) = (10 * MS, 500 * MS);

impl Lane {
    /// Why a child that never became ready has gone.
    fn start_failure(&self, how: &str) -> String {
        match self.ring.life() {
            Life::Failed(why) => format!("could not start: {why}"),
            _ if how.starts_with("could not") => how.into(),
            _ => format!("{how} before it was ready"),
        }
    }
}

impl Crew {
    pub(super) fn check_start(&mut self, now: u64, dead: Option<(usize, &str)>) -> Result<bool> {
        for lane in &mut self.lanes {
            if let Some((_, how)) = dead.filter(|&(child, _)| child == lane.child) {
                return Err(error!(WorkerDied, "{} {}", lane.place, lane.start_failure(how)));
            }
            let State::Starting { deadline } = lane.state else { continue };
            match lane.ring.life() {
                Life::Ready => lane.state = State::Ready,
                Life::Failed(_) => {
                    return Err(error!(WorkerDied, "{} {}", lane.place, lane.start_failure("")));
                }
                Life::Starting if now >= deadline => {
                    let ms = self.policy.init_timeout / MS;
                    return Err(error!(
                        Timeout,
                        "{} was not ready after {ms} ms (`init_timeout_ms`)", lane.place
                    ));
                }
                Life::Starting => {}
            }
        }
        Ok(self.lanes.iter().all(Lane::is_ready))
    }

    /// Does what is due for lane `index` at `now`, and gives the time of the next look.
    pub(super) fn care_for(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let lane = &mut self.lanes[index];
        match lane.state {
            State::Starting { .. } if lane.ring.life() == Life::Ready => {
                lane.state = State::Ready;
                now
            }
            State::Starting { deadline } | State::Leaving { deadline } if now < deadline => {
                deadline.min(self.check_up(index, now, ended))
            }
            State::Starting { .. } | State::Leaving { .. } => {
                self.kill(index, "was killed for taking too long to start or stop".into(), ended);
                NEVER
            }
            State::Ready if lane.len() != 0 => {
                let limit = self.enforce_limits(index, now, ended);
                limit.min(self.check_up(index, now, ended))
            }
            State::Down { until } if now >= until => {
                self.replace(index, now);
                now
            }
            State::Down { until } => until,
            State::Ready | State::Dying { .. } | State::Retired { .. } => NEVER,
        }
    }

    /// Kills the running task if its time is up.
    fn enforce_limits(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let lane = &mut self.lanes[index];
        if now >= lane.kill_at {
            lane.kill_at = NEVER;
            self.kill_running(
                index,
                "was killed because another member of its group failed",
                ended,
            );
            return now;
        }
        // No task that has yet to start can time out sooner than this.
        let next = lane.kill_at.min(now.saturating_add(lane.shortest_timeout));
        let timeout = lane.entries[0].hold.options().timeout;
        if timeout == 0 || !lane.ring.is_running() {
            return next;
        }
        let position = lane.ring.answered();
        if lane.seen_running.0 != position {
            lane.seen_running = (position, now);
        }
        let seen = lane.seen_running.1;
        // The child's own word is believed only as far as it is possible.
        let started = Some(lane.ring.started())
            .filter(|started| (lane.born..seen).contains(started))
            .unwrap_or(seen);
        let deadline = started.saturating_add(timeout);
        if now < deadline {
            return if lane.len() == 1 { lane.kill_at } else { next }.min(deadline);
        }
        let (ms, doing) = (timeout / MS, lane.ring.activity());
        let error = error!(Timeout, "timed out after {ms} ms on {}{doing}", lane.place);
        if self.kill_running(index, "was killed because its task timed out", ended) {
            let hold = &self.lanes[index].entries[0].hold;
            hold.lock().fail(Fault::own(error));
        }
        now
    }

    /// Looks in on a child that shows no progress: a stray write may have cost it a wake-up, or a
    /// signal may have stopped it. Stopped time is counted in checkups, so that it does not pass
    /// while the host is stopped too.
    fn check_up(&mut self, index: usize, now: u64, ended: &mut Ended) -> u64 {
        let interval = (self.policy.grace / 4).clamp(CHECKUP.0, CHECKUP.1);
        let lane = &mut self.lanes[index];
        if now < lane.since + interval {
            lane.stopped_for = 0;
        }
        let due = lane.next_checkup.max(lane.since + interval);
        if now < due {
            return due;
        }
        lane.next_checkup = now + interval;
        lane.ring.rouse();
        lane.stopped_for =
            if self.family.is_stopped(lane.child) { lane.stopped_for + interval } else { 0 };
        if lane.stopped_for > self.policy.grace {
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
        let claimed = self.lanes[index].is_ready() && self.lanes[index].ring.claim_running();
        if claimed {
            self.kill(index, why.into(), ended);
        }
        claimed
    }

    fn kill(&mut self, index: usize, why: String, ended: &mut Ended) {
        let lane = &mut self.lanes[index];
        let was_ready = !matches!(lane.state, State::Starting { .. });
        lane.state = State::Dying { why, was_ready, ring_is_broken: false };
        self.family.kill(lane.child);
        let keep = lane.fixed();
        self.take_back(index, keep, ended);
    }

    /// Kills a child whose ring cannot be believed. All its tasks fail once it is dead.
    #[cold]
    pub(super) fn break_ring(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let why = "was killed because something had overwritten its mailbox".into();
        lane.state = State::Dying { why, was_ready: true, ring_is_broken: true };
        self.family.kill(lane.child);
    }

    pub(super) fn bury(&mut self, child: usize, how: &str, ended: &mut Ended) {
        let Some(index) = self.lanes.iter().position(|lane| lane.child == child) else { return };
        self.lanes[index].log_farewell();
        self.harvest(index, usize::MAX, ended);
        let (now, lane) = (clock::now(), &mut self.lanes[index]);
        let (how, was_ready, is_broken) =
            match std::mem::replace(&mut lane.state, State::Down { until: now }) {
                State::Dying { why, was_ready, ring_is_broken } => (why, was_ready, ring_is_broken),
                State::Starting { .. } => (how.into(), lane.ring.life() == Life::Ready, false),
                State::Leaving { .. } => ("was recycled".into(), true, false),
                _ => (how.into(), true, false),
            };
        let how = if was_ready { how + &lane.ring.activity() } else { lane.start_failure(&how) };
        let place = lane.place;
        log::log!(
            if how == "was recycled" { log::Level::Info } else { log::Level::Warn },
            "{place} {how}"
        );
        if !is_broken {
            let keep = lane.fixed();
            self.take_back(index, keep, ended);
        }
        let lane = &mut self.lanes[index];
        let lost = std::mem::take(&mut lane.entries);
        self.busy -= u32::from(!lost.is_empty());
        let was_useful = lane.ring.answered() != 0 || !lost.is_empty() || now > lane.born + YOUNG;
        lane.strikes = match was_ready {
            false => lane.strikes + FAILED_START,
            true if was_useful => 0,
            true => lane.strikes + 1,
        };
        if lane.strikes >= STRIKES.1 {
            self.retire(index, format!("it keeps dying; the last time it {how}"));
        } else if lane.strikes >= STRIKES.0 {
            lane.state = State::Down { until: now + ((MS / 4) << (lane.strikes - STRIKES.0)) };
        } else {
            self.replace(index, now);
        }
        for entry in lost {
            self.fail(entry.hold, error!(WorkerDied, "was lost: {place} {how}"), ended);
        }
        self.pump(ended);
    }

    /// Starts a new child in lane `index`, which is empty.
    fn replace(&mut self, index: usize, now: u64) {
        let old = &mut self.lanes[index];
        let new = Lane::new(old.child, old.place, self.post.fresh(old.child), &self.policy);
        *old = Lane {
            pinned: std::mem::take(&mut old.pinned),
            strikes: old.strikes,
            born: now,
            ..new
        };
        match self.family.restart(old.child) {
            Ok(()) => self.respawned += 1,
            Err(error) => self.retire(index, format!("it died, and {error}")),
        }
        self.watch.call();
    }

    fn retire(&mut self, index: usize, why: String) {
        log::error!("{} is given up: {why}", self.lanes[index].place);
        self.lanes[index].state = State::Retired { since: clock::now(), why };
        self.has_retired = true;
    }

    /// Fails the queued tasks that need children which were given up, unless it is time to try
    /// those again.
    #[cold]
    pub(super) fn fail_hopeless(&mut self, ended: &mut Ended) {
        let now = clock::now();
        let is_wanted = !self.backlog.is_empty() || !self.groups.is_empty();
        for index in 0..self.lanes.len() {
            let lane = &self.lanes[index];
            if matches!(lane.state, State::Retired { since, .. } if now > since + SECOND_CHANCE)
                && (is_wanted || !lane.pinned.is_empty())
            {
                self.replace(index, now);
            }
        }
        self.has_retired = self.lanes.iter().any(Lane::is_retired);
        let mut hopeless: Vec<Hold> = Vec::new();
        for lane in self.lanes.iter_mut().filter(|lane| lane.is_retired()) {
            lane.pinned.extract(|_| true, &mut hopeless);
        }
        if self.lanes.iter().all(Lane::is_retired) {
            self.backlog.extract(|_| true, &mut hopeless);
        }
        let lanes = |hold: &Hold| self.lanes[lanes_for(hold, self.lanes.len())].iter();
        let lacks_lanes = |group: &Hold| {
            let left = lanes(group).filter(|lane| !lane.is_retired()).count();
            left < group.options().group_size as usize
        };
        self.groups.extract(lacks_lanes, &mut hopeless);
        for hold in hopeless {
            let error =
                self.lanes[lanes_for(&hold, self.lanes.len())].iter().find_map(|lane| match &lane
                    .state
                {
                    State::Retired { why, .. } => {
                        Some(error!(WorkerDied, "cannot run: {} is given up: {why}", lane.place))
                    }
                    _ => None,
                });
            self.fail(hold, error.expect("one of its lanes is retired"), ended);
        }
    }
}
