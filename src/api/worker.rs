//! A started worker, and how to make one.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Buffer, Job, Scope, scope};
use crate::{CallableId, Config, Result, engine};

/// How to make a [`Worker`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder(Config);

impl Builder {
    /// The most thread tasks that run at once. Default: the CPUs that this process may use.
    pub fn num_threads(mut self, count: u32) -> Self {
        self.0.num_threads = Some(count);
        self
    }

    /// The number of child processes for [`Scope::submit_to`]. Default: none.
    ///
    /// They are forks of this process as it is in [`build`](Self::build). A lock that another
    /// thread holds at that moment stays locked in them, so build the worker early.
    pub fn num_sub_workers(mut self, count: u32) -> Self {
        self.0.num_sub_workers = count;
        self
    }

    /// The room for [`Worker::alloc`]. Only what is used takes memory. The default suits the
    /// machine.
    pub fn arena_bytes(mut self, bytes: usize) -> Self {
        self.0.arena_bytes = Some(bytes);
        self
    }

    /// Starts the threads and the children, and returns when all are ready.
    pub fn build(self) -> Result<Worker> {
        let engine = engine::Worker::new(self.0)?;
        let closure = engine.registry.register("closure", scope::run)?;
        engine.init()?;
        Ok(Worker { engine, closure })
    }
}

/// Threads and child processes that run tasks. Dropping it ends them.
pub struct Worker {
    pub(super) engine: engine::Worker,
    /// The one callable. A task's parameters say what it runs.
    pub(super) closure: CallableId,
}

impl Worker {
    /// The default settings, to be changed and built.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// `len` zeroed elements in memory that the children share, so that it reaches them without
    /// a copy.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self.engine.share(), len)
    }

    /// A new job, for a scope that another thread may cancel. Its errors begin with its `name`.
    pub fn job(&self, name: &str) -> Result<Job<'_>> {
        Ok(Job { worker: self, tasks: Arc::new(self.engine.job(Some(name))?) })
    }

    /// Runs `body`, which submits tasks, and waits until all of them have ended, even if it fails
    /// or panics. This thread may run some of them.
    ///
    /// The error is that of the first task to fail in submit order, or else that of `body`. Tasks
    /// that need the output of a failed one are cancelled, and the others finish. The worker can
    /// be used again. Each scope is a job of its own, so several threads may have one at once, and
    /// so may a task.
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.run_scope(&self.engine.job(None)?, body)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
