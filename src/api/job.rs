//! A set of tasks with one outcome.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use super::{Scope, Worker};
use crate::{Result, engine};

/// The tasks of one client, such as one request. Jobs of one worker run side by side, on any
/// threads, and neither the failure nor the cancellation of one reaches another.
pub struct Job<'worker> {
    pub(super) worker: &'worker Worker,
    pub(super) tasks: Arc<engine::Job>,
}

/// Cancels a [`Job`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<engine::Job>);

impl Canceller {
    /// Cancels the tasks of the job's current scope, or else of its next one, which then gives
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). A task that is running on a thread goes
    /// on to its end, and a child that is running one is killed and replaced. It does not wait.
    pub fn cancel(&self) {
        // It is refused only if the worker is gone, and with it the tasks.
        let _ = self.0.cancel();
    }
}

/// Ends the process if it is dropped. A defect that unwinds past it would leave tasks with borrows
/// of memory that is gone.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort()
    }
}

impl Job<'_> {
    /// A handle that cancels this job.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.tasks.clone())
    }

    /// [`Worker::scope`], with the tasks in this job. The job can be used again afterwards.
    pub fn scope<'env, R>(
        &'env mut self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.worker.run_scope(&self.tasks, body)
    }
}

impl Worker {
    pub(super) fn run_scope<'env, R>(
        &self,
        job: &engine::Job,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.engine.life.check_may_wait()?;
        let scope = Scope::new(self, job);
        let guard = AbortOnUnwind;
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let mut waited = job.wait(None);
        // A wait inside a task is refused if no thread can be started to take its place.
        while !job.is_idle() {
            std::thread::sleep(Duration::from_millis(1));
            waited = job.wait(None);
        }
        std::mem::forget(guard);
        waited.and(result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }
}

impl fmt::Debug for Job<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tasks.fmt(f)
    }
}
