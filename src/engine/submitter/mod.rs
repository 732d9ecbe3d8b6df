//! The way of a task into the graph. Every task, event and launch takes it: [`Submitter::submit`]
//! checks it (`check.rs`), and [`Submitter::add_node`] inserts it (`insert.rs`) and hands it on.

mod check;
mod collectives;
mod devices;
mod insert;
mod loops;
mod new_buffers;
mod plain;
mod results;

use std::sync::Arc;

pub(super) use self::collectives::run as run_collective;
pub(super) use self::insert::Footprint;
pub(crate) use self::plain::{PlainTask, Timing};
use super::buffers::Buffers;
use super::completion::Completion;
use super::config::Config;
use super::context::Context;
use super::executors::Executors;
use super::job::Job;
use super::lifecycle::Lifecycle;
use super::registry::{CallableId, Registry};
use super::replay::Captures;
use super::shards::Shard;
use super::task::{Args, CheckedTask, Task};
use super::task_graph::TaskGraph;
use super::waits::Waits;
use crate::Result;
use crate::builtin::Builtin;
use crate::call::Arg;
use crate::error::error;
use crate::graph::{Client, Kind, TaskId};
use crate::sync::MutexGuard;

pub(crate) struct Submitter {
    pub(super) config: Arc<Config>,
    pub(super) life: Arc<Lifecycle>,
    pub(super) registry: Arc<Registry>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) waits: Arc<Waits>,
    pub(crate) captures: Captures,
}

impl Submitter {
    /// Adds a task to the graph, or to this thread's capture.
    ///
    /// # Safety
    /// The memory that its arguments name stays valid, and is left to the tasks, until a wait or a
    /// drain has covered it.
    #[inline(never)]
    pub unsafe fn submit(&self, task: Task<'_>) -> Result<TaskId> {
        self.life.check_running()?;
        if !task.has_updates && task.args.iter().any(Arg::is_update) {
            // SAFETY: by the contract.
            return unsafe { self.submit_with_updates(task) };
        }
        if task.needs_cells() {
            // SAFETY: by the contract.
            return unsafe { self.submit_with_results(task) };
        }
        let callable = self.registry.callable(task.callable)?;
        if task.may_need_device() {
            return self.submit_to_device(callable, task);
        }
        self.submit_checked(self.check_task(callable, &task)?, task)
    }

    /// [`Submitter::submit`] for one of the engine's own callables.
    ///
    /// # Safety
    /// As there, and the parameters are what `builtin` expects.
    pub(crate) unsafe fn submit_builtin(&self, builtin: Builtin, task: Task<'_>) -> Result<TaskId> {
        self.life.check_running()?;
        let task = Task { callable: CallableId(builtin.id() as i32), ..task };
        let callable =
            self.registry.callable_of_node(builtin.id()).expect("the registry has them all");
        self.submit_checked(self.check_task(callable, &task)?, task)
    }

    /// Adds a node that ends once [`Completion::complete_event`] has been called for it and what it
    /// follows has ended. Its memory is never touched.
    pub fn submit_event(&self, event: Task<'_>) -> Result<TaskId> {
        self.life.check_running()?;
        self.submit_checked(self.check_node(Kind::Event, &event)?, event)
    }

    #[inline(always)]
    fn submit_checked(&self, checked: CheckedTask, mut task: Task<'_>) -> Result<TaskId> {
        let context = self.life.context();
        if self.captures.is_on(context) {
            self.captures.add_task(checked, task)
        } else if let Args::Mutable(_) = task.args {
            self.submit_with_buffers(context, checked, task)
        } else {
            self.add_node(context, checked, &mut task, None, |_| ())
        }
    }

    /// Refuses a task while too much has piled up that the caller has yet to collect.
    #[inline(always)]
    pub(super) fn check_backlogs(&self, task: &Task<'_>) -> Result<()> {
        if self.graph.failures.is_crowded() {
            self.graph.trim_failures();
            if !task.is_relayed {
                self.graph.failures.check_backlog(task.job.map_or(Client::NONE, Job::client))?;
            }
        }
        if task.notify { self.completion.queue.check_capacity() } else { Ok(()) }
    }

    /// Locks the shard for a node that has these `uses`. Tasks and callbacks never wait for the window: it
    /// may be waiting for them.
    #[inline(always)]
    pub(super) fn lock_shard_with_space(
        &self,
        context: Context<'_>,
        uses: &[Arg],
        client: Client,
        never_waits: bool,
    ) -> Result<MutexGuard<'_, Shard>> {
        let shard = self.graph.lock_shard_for(uses);
        match shard.has_space() || context.is_inside() {
            true => Ok(shard),
            false => self.make_space(shard, (context, uses), client, never_waits),
        }
    }

    /// Forgets the tasks that have ended, or gets `shard` a larger share of the window.
    #[cold]
    fn make_space<'a>(
        &'a self,
        mut shard: MutexGuard<'a, Shard>,
        (context, uses): (Context<'_>, &[Arg]),
        client: Client,
        never_waits: bool,
    ) -> Result<MutexGuard<'a, Shard>> {
        loop {
            shard.domain.reap(&self.graph.table);
            if shard.has_space() {
                return Ok(shard);
            }
            let index = shard.index();
            drop(shard);
            if !never_waits {
                self.waits.wait_for_window_space(context, client, index)?;
            } else if !self.graph.lock_shards().try_share_window(index) {
                return Err(error!(NotReady, "the window of {} tasks is full", self.config.window));
            }
            shard = self.graph.lock_shard_for(uses);
        }
    }
}
