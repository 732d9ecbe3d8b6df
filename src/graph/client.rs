//! Whom a task's failure belongs to.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A job, or a thread that submits without one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Client(u64);

const JOB: u64 = 1 << 63;

impl Client {
    /// Of a task without a job that is nested, or that a callback submits.
    pub(crate) const NONE: Self = Self(0);

    /// The thread with this key, which is not 0.
    #[inline]
    pub(crate) fn thread(key: u64) -> Self {
        Self(key)
    }

    pub(crate) fn new_job() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(JOB);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub(crate) fn is_job(self) -> bool {
        self.0 & JOB != 0
    }
}

/// Who submits a task.
#[derive(Clone, Copy, Default)]
pub(crate) struct SubmittedBy {
    pub(crate) client: Client,
    /// Whether it is a thread that has never waited for this worker, and so may be relying on
    /// another thread's drain.
    pub(crate) never_waits: bool,
}
