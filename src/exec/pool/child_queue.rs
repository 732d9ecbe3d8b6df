//! A pool's record of one child: its ring, the tasks in it, and the state of its process.

use std::collections::VecDeque;

use super::{Policy, Reprieve};
use crate::call::Place;
use crate::clock::{self, NEVER};
use crate::exec::mailbox::{Mark, Producer, Readiness};
use crate::exec::process::MailboxRef;
use crate::graph::Hold;
use crate::log;

/// The parent's record of one cell of the ring.
pub(super) struct Entry {
    pub(super) hold: Hold,
    /// Once the child has answered this many tasks, this one has no unfinished predecessor in
    /// the same ring. `NEVER` if it is pinned or a member of a group.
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
    pub(super) state: State,
    /// The child's index in the process tree.
    pub(super) child: usize,
    pub(super) place: Place,
    /// Whether it is in `Queues::to_wake`.
    pub(super) needs_wake: bool,
    /// Whether it is being kept idle for a group.
    pub(super) is_reserved: bool,
    /// Whether it has lacked a CPU during the current stream: see `Placement::relieve_starved`.
    pub(super) is_starved: bool,
    /// The position of a task that it was free to start, but had not, at the last check for that.
    pub(super) seen_unstarted: Option<u64>,
    /// When the oldest entry became the oldest, by the coarse clock.
    pub(super) since: u64,
    /// The shortest timeout among the entries, or less.
    pub(super) shortest_timeout: u64,
    /// When the child is to be killed, since a task that was asked to stop still holds it up.
    pub(super) kill_at: u64,
    /// Whether its device may hold the only copy of some bytes, and whether it lives on only for that.
    pub(super) keeps_data: bool,
    pub(super) reprieve: Option<Reprieve>,
    /// The position of a task at which the supervisor has seen the child blocked, and when it first did.
    pub(super) blocked_since: Option<(u64, u64)>,
    /// `ring.answered()` when the child last kept another blocked for too long.
    pub(super) stalled_at: Option<u64>,
    /// `ring.answered()` when `Queues::steal_point` last ran.
    pub(super) answered_at_steal: u64,
    /// `ring.answered()` at the supervisor's last pass.
    pub(super) answered_at_pass: u64,
    /// `ring.answered()`, and whether the ring had a task, when `ActiveLimit::adjust` last ran.
    pub(super) seen_at_adjustment: (u64, bool),
}

impl ChildQueue {
    pub(super) fn new(child: usize, place: Place, mailbox: MailboxRef, policy: &Policy) -> Self {
        let now = clock::now();
        Self {
            ring: Producer::new(mailbox),
            entries: VecDeque::new(),
            state: State::Starting { deadline: now.saturating_add(policy.init_timeout) },
            child,
            place,
            needs_wake: false,
            is_reserved: false,
            is_starved: false,
            seen_unstarted: None,
            since: now,
            shortest_timeout: NEVER,
            kill_at: NEVER,
            keeps_data: false,
            reprieve: None,
            blocked_since: None,
            stalled_at: None,
            answered_at_steal: 0,
            answered_at_pass: 0,
            seen_at_adjustment: (0, false),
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

    /// Whether it is ready, and not reserved.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_ready() && !self.is_reserved
    }

    /// The ring position that the next task gets.
    #[inline]
    pub(super) fn tail(&self) -> u64 {
        self.ring.answered() + self.len() as u64
    }

    /// The mark that the child reaches with the success of its first `tasks` tasks.
    #[inline]
    pub(super) fn mark(&self, tasks: u64) -> Mark {
        self.ring.mark(self.child, tasks)
    }

    /// Whether nothing in its ring can be trusted.
    #[inline]
    pub(super) fn is_broken(&self) -> bool {
        matches!(self.state, State::Dying { ring_is_broken: true, .. })
    }

    pub(super) fn is_retired(&self) -> bool {
        matches!(self.state, State::Retired { .. })
    }

    /// The number of entries at the front that are never taken back to be placed again: 1 if the
    /// oldest is a member of a group, and otherwise 0.
    pub(super) fn immovable(&self) -> usize {
        self.entries.front().is_some_and(Entry::is_member).into()
    }

    /// The places of the tasks that the child is busy with: the oldest, and one whose function runs
    /// while that is launched.
    pub(super) fn current(&self) -> [Option<usize>; 2] {
        [self.ring.is_running().then_some(0), self.ring.running_behind()]
    }

    /// Whether the task at `at` is stopped by a request and not by a kill, which would take the work of
    /// other tasks with it.
    pub(super) fn is_asked_first(&self, at: usize) -> bool {
        self.entries[at].hold.options().is_streamed || self.ring.is_launched(at)
    }

    /// Logs the failure of the stop hook of a child that has exited.
    pub(super) fn log_stop_failure(&self) {
        if let (State::Ready | State::Exiting { .. }, Readiness::Failed(why)) =
            (&self.state, self.ring.readiness())
        {
            log::warn!("{} did not stop cleanly: {why}", self.place);
        }
    }
}
