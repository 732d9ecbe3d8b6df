//! A pool's record of one child: its ring, the tasks in it, and the state of its process.

use std::collections::VecDeque;

use super::Policy;
use crate::call::Place;
use crate::clock::{self, NEVER};
use crate::exec::mailbox::{Producer, Readiness};
use crate::exec::process::{MailboxRef, ProcessTree};
use crate::exec::threads::Ranked;
use crate::graph::{Hold, Label};
use crate::log;

/// The parent's record of one cell of the ring.
pub(super) struct Entry {
    pub(super) hold: Hold,
    /// Once the child has answered this many tasks, this one has no unfinished predecessor and
    /// could be moved to another child. `NEVER` if it is pinned or a member of a group.
    pub(super) free_after: u64,
}

impl Entry {
    #[inline]
    pub(super) fn is_member(&self) -> bool {
        self.hold.options().group_size > 1
    }
}

pub(super) enum State {
    Starting {
        deadline: u64,
    },
    Ready,
    /// It has run `max_tasks_per_child` tasks, and was told to exit.
    Exiting {
        deadline: u64,
    },
    /// It was sent `SIGKILL`. Its tasks stay until it is dead and can write no more.
    Dying {
        why: String,
        was_ready: bool,
        ring_is_broken: bool,
    },
    /// It is dead, and will be replaced.
    Down {
        until: u64,
    },
    /// It is dead, and was given up.
    Retired {
        since: u64,
        why: String,
    },
}

pub(super) struct ChildQueue {
    pub(super) ring: Producer<MailboxRef>,
    pub(super) entries: VecDeque<Entry>,
    /// Ready tasks that must run here, and that are not in the ring.
    pub(super) pinned: Ranked<Hold>,
    pub(super) state: State,
    /// The child's index in the process tree.
    pub(super) child: usize,
    pub(super) place: Place,
    /// Whether it is in `PoolState::to_wake`.
    pub(super) needs_wake: bool,
    /// When the oldest entry became the oldest, by the coarse clock.
    pub(super) since: u64,
    /// The shortest timeout among the entries, or less.
    pub(super) shortest_timeout: u64,
    /// When the oldest entry, a member of a failed group, is to be killed.
    pub(super) kill_at: u64,
    pub(super) spawned_at: u64,
    /// Rises when this child and its replacements die without having run a task: see
    /// `lifecycle.rs`.
    pub(super) crash_score: u32,
    /// `ring.answered()` when `steal` last ran.
    pub(super) answered_at_steal: u64,
    /// `ring.answered()` when `arm` last ran.
    pub(super) answered_at_arm: u64,
    /// `ring.answered()`, and whether the ring had a task, when `adjust_active_limit` last ran.
    pub(super) seen_at_adjustment: (u64, bool),
    /// The ring position of a task with a timeout that was seen running, and when it was first
    /// seen.
    pub(super) seen_running: (u64, u64),
    pub(super) next_stall_check: u64,
    /// How long the stall checks have found the process stopped by a signal.
    pub(super) stopped_for: u64,
}

/// What a child is doing, for dumps and counters.
pub(crate) struct ChildStatus {
    pub(crate) place: Place,
    pub(crate) pid: Option<i32>,
    pub(crate) state: String,
    /// Its task, and that task's age in nanoseconds.
    pub(crate) running: Option<(Label, u64)>,
    pub(crate) in_ring: usize,
}

impl ChildQueue {
    pub(super) fn new(child: usize, place: Place, mailbox: MailboxRef, policy: &Policy) -> Self {
        let now = clock::now();
        Self {
            ring: Producer::new(mailbox),
            entries: VecDeque::new(),
            pinned: Ranked::default(),
            state: State::Starting { deadline: now.saturating_add(policy.init_timeout) },
            child,
            place,
            needs_wake: false,
            since: now,
            shortest_timeout: NEVER,
            kill_at: NEVER,
            spawned_at: now,
            crash_score: 0,
            answered_at_steal: 0,
            answered_at_arm: 0,
            seen_at_adjustment: (0, false),
            seen_running: (NEVER, 0),
            next_stall_check: 0,
            stopped_for: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    pub(super) fn is_retired(&self) -> bool {
        matches!(self.state, State::Retired { .. })
    }

    /// The number of entries at the front that are never taken back to be placed again: 1 if the
    /// oldest is a member of a group, and otherwise 0.
    pub(super) fn immovable(&self) -> usize {
        self.entries.front().is_some_and(Entry::is_member).into()
    }

    /// Logs the failure of the stop hook of a child that has exited.
    pub(super) fn log_stop_failure(&self) {
        if let (State::Ready | State::Exiting { .. }, Readiness::Failed(why)) =
            (&self.state, self.ring.readiness())
        {
            log::warn!("{} did not stop cleanly: {why}", self.place);
        }
    }

    pub(super) fn status(&self, processes: &ProcessTree) -> ChildStatus {
        let state = match &self.state {
            State::Starting { .. } => "starting".into(),
            State::Ready if self.stopped_for != 0 => "stopped by a signal".into(),
            State::Ready => "ready".into(),
            State::Exiting { .. } => "being recycled".into(),
            State::Dying { why, .. } => format!("dying: it {why}"),
            State::Down { .. } => "dead, and about to be replaced".into(),
            State::Retired { why, .. } => format!("given up: {why}"),
        };
        let running = self.entries.front().filter(|_| self.ring.is_running());
        let has_process = !matches!(self.state, State::Down { .. } | State::Retired { .. });
        ChildStatus {
            place: self.place,
            pid: processes.pid(self.child).filter(|_| has_process),
            state,
            running: running
                .map(|entry| (entry.hold.label(), clock::coarse().saturating_sub(self.since))),
            in_ring: self.len(),
        }
    }
}
