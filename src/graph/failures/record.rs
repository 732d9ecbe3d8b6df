//! One failure, and the rules for whom its poison cancels.

use crate::Error;
use crate::graph::{Client, Failure, Fault, SubmittedBy};

/// What an earlier task's failure means for a new task that needs it.
pub(crate) enum Verdict {
    Runs,
    /// It is cancelled for this first cause.
    Cancelled(Error),
    /// Another thread has drained the failure, and the submitter has never waited. If that thread
    /// drains on its behalf, the task has to run. If not, the submitter's own wait must not say that
    /// all is well. So the task runs, and counts as failed for its own client alone.
    Tainted(Error),
}

pub(super) struct Record {
    pub(super) failure: Failure,
    writes_arena: bool,
    writes_heap: bool,
    /// The failed tasks that have cancelled it, until it has been reported with them.
    pub(super) upstream: Vec<u64>,
    /// The tasks of its client that it has cancelled, likewise.
    pub(super) downstream: Vec<u64>,
    /// The task that it is nested in, until that has been told of it or has ended.
    pub(super) parent: Option<u64>,
    /// Its task did not fail: see [`Verdict::Tainted`].
    pub(super) is_tainted: bool,
    /// Its node has not ended, so a new edge from it would still carry the failure.
    pub(super) is_live: bool,
    /// If a wait has reported it: the `root_seq` of the latest root task at that time.
    pub(super) seen_at: Option<u64>,
    /// Whether that was a wait of its own client.
    pub(super) is_told: bool,
    pub(super) is_drained: bool,
    /// Nothing is left of it but the outcome.
    pub(super) is_closed: bool,
}

/// How many records are in each state.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) poisoning: usize,
    /// Those that poison only the part of their output that lies in the arena.
    pub(super) partial: usize,
    /// Outside jobs, those that nothing has reported.
    pub(super) unreported: usize,
    /// Those that their job's wait has yet to report.
    pub(super) in_jobs: usize,
}

impl Counts {
    /// Adds `record` to the counts `times` times.
    pub(super) fn add(&mut self, record: &Record, times: isize) {
        let is_job = record.client().is_job();
        for (count, applies) in [
            (&mut self.poisoning, record.is_live || record.is_poisoning()),
            (&mut self.partial, record.is_partial()),
            (&mut self.unreported, !is_job && !record.is_reported()),
            (&mut self.in_jobs, is_job && !record.is_reported()),
        ] {
            *count = count.wrapping_add_signed(times * isize::from(applies));
        }
    }
}

impl Record {
    pub(super) fn failed(
        failure: Failure,
        writes_arena: bool,
        writes_heap: bool,
        upstream: Vec<u64>,
    ) -> Self {
        Self {
            // A task that had failed by itself is not reported as the result of another's failure.
            upstream: if matches!(failure.fault, Fault::Upstream(_)) { upstream } else { vec![] },
            failure,
            writes_arena,
            writes_heap,
            downstream: Vec::new(),
            parent: None,
            is_tainted: false,
            is_live: true,
            seen_at: None,
            is_told: false,
            is_drained: false,
            is_closed: false,
        }
    }

    pub(super) fn tainted(failure: Failure) -> Self {
        let record = Self::failed(failure, true, true, Vec::new());
        Self { is_tainted: true, is_live: false, is_drained: true, ..record }
    }

    pub(super) fn client(&self) -> Client {
        self.failure.order.client
    }

    /// Its place in submit order. Tasks that are nested in different parents may share a `seq`.
    pub(super) fn rank(&self) -> Rank {
        let order = self.failure.order;
        (order.root_seq, order.seq, self.failure.label.id)
    }

    /// Whether it has reached somebody, so that the record may be dropped when it is old.
    pub(super) fn is_reported(&self) -> bool {
        let awaits_job_or_parent = self.client().is_job() || self.failure.order.depth != 0;
        self.is_closed || !awaits_job_or_parent && (self.is_drained || self.seen_at.is_some())
    }

    /// Whether it poisons its bytes in the arena, and has others that it does not poison.
    pub(super) fn is_partial(&self) -> bool {
        self.seen_at.is_some() && self.writes_arena && self.writes_heap && !self.is_closed
    }

    /// Whether it could cancel any new task by its bytes.
    pub(super) fn is_poisoning(&self) -> bool {
        let keeps_heap = self.seen_at.is_none() || self.client().is_job();
        !self.is_closed && (self.writes_arena || self.writes_heap && keeps_heap)
    }

    pub(super) fn verdict_on_bytes(&self, submitter: SubmittedBy, in_arena: bool) -> Verdict {
        let is_own = submitter.client == self.client();
        // After a wait the caller may have freed its own memory, and `malloc` given it to anyone.
        let is_given_back = self.seen_at.is_some()
            && !(is_own && self.client().is_job())
            && !(self.writes_arena && (in_arena || !self.writes_heap));
        let cause = || self.failure.origin.clone();
        match self.is_drained {
            _ if self.is_closed || is_given_back => Verdict::Runs,
            true if !is_own => Verdict::Runs,
            true if submitter.never_waits => Verdict::Tainted(cause()),
            _ => Verdict::Cancelled(cause()),
        }
    }

    pub(super) fn verdict_on_after(&self, submitter: SubmittedBy) -> Verdict {
        match self.is_tainted {
            true => self.verdict_on_bytes(submitter, true),
            false => Verdict::Cancelled(self.failure.origin.clone()),
        }
    }
}

/// Orders failures as their tasks were submitted. The last part is the id.
pub(super) type Rank = (u64, u64, u64);
