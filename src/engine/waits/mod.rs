//! Waiting for one task, for all of them, and for room in the window. A wait has a [`Goal`]; `caller.rs`
//! pursues it outside the tasks, and `task.rs` inside one.

mod caller;
mod devices;
mod goal;
mod hosts;
mod memory;
mod rivals;
mod task;
mod wait_graph;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::caller::InterruptHook;
pub(super) use self::goal::{All, Goal};
use self::goal::{One, WindowSpace};
use self::wait_graph::WaitGraph;
use super::buffers::Buffers;
use super::completion::Completion;
use super::config::Config;
use super::context::{Context, thread_key};
use super::executors::Executors;
use super::lifecycle::Lifecycle;
use super::registry::Registry;
use super::runner::Runner;
use super::task_graph::TaskGraph;
use crate::Result;
use crate::clock::{self, MS, NEVER};
use crate::error::{ensure, error};
use crate::exec::devices::{Asker, Awaited};
use crate::exec::pool::Collector;
use crate::graph::{Client, Domain, Outcome, TaskId, Waiter, expired};

/// How long a submitter at a full window waits for a quarter of it to empty, before it accepts any
/// free place.
const WINDOW_SPACE_WAIT: u64 = 5 * MS;

pub(super) fn deadline(timeout: Option<Duration>) -> u64 {
    timeout
        .map_or(NEVER, |timeout| clock::now().saturating_add(clock::nanos(timeout)).min(NEVER - 1))
}

pub(crate) struct Waits {
    pub(super) config: Arc<Config>,
    pub(super) life: Arc<Lifecycle>,
    pub(super) registry: Arc<Registry>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) runner: Arc<Runner>,
    pub(super) wait_graph: WaitGraph,
    pub(super) interrupt_hook: OnceLock<InterruptHook>,
}

impl Waits {
    /// Waits for a task and reports its outcome. Without a `timeout` it may run the thread tasks that
    /// this one needs.
    #[inline]
    pub fn wait(&self, TaskId(id): TaskId, timeout: Option<Duration>) -> Result<()> {
        let context = self.life.context();
        self.await_end(context, id, timeout)?;
        self.report(context, id)
    }

    /// Reports the outcome of a task, or gives [`ErrorKind::NotReady`](crate::ErrorKind::NotReady).
    pub fn poll(&self, TaskId(id): TaskId) -> Result<()> {
        let context = self.life.context();
        self.check_end(context, id)?;
        self.report(context, id)
    }

    /// Whether a task has ended, however it did, after waiting for up to `timeout`. It reports nothing.
    pub fn has_ended(&self, TaskId(id): TaskId, timeout: Option<Duration>) -> Result<bool> {
        let ended = match timeout {
            Some(_) => self.await_end(self.life.context(), id, timeout),
            None => self.check_end(self.life.context(), id),
        };
        match ended {
            Err(error) if error.kind() == crate::ErrorKind::NotReady => Ok(false),
            ended => ended.map(|()| true),
        }
    }

    #[inline]
    fn await_end(&self, context: Context<'_>, id: u64, timeout: Option<Duration>) -> Result<()> {
        self.life.check_usable()?;
        self.graph.table.check_issued(id)?;
        // Its phase then says which tasks it is safe to help with.
        self.graph.table.link(id);
        // A callback may ask about its own task, which ends only after it.
        if matches!(context, Context::Callback(_)) && self.graph.is_known(id) {
            return self.check_end(context, id);
        }
        let deadline = deadline(timeout);
        if self.block(context, &mut One(&self.graph.table, id), deadline, timeout.is_none())?
            && self.write_back(Awaited::Task(id), deadline)?
        {
            return Ok(());
        }
        let ms = timeout.unwrap_or_default().as_millis();
        Err(error!(NotReady, "task {id} had not ended after {ms} ms"))
    }

    fn check_end(&self, context: Context<'_>, id: u64) -> Result<()> {
        self.life.check_usable()?;
        self.graph.table.check_issued(id)?;
        if !self.graph.is_known(id) && !context.is_inside() {
            self.executors.threads.end_stream(self.graph.shards.home());
            self.completion.collect(None, Collector::Waiter);
        }
        if !self.graph.is_known(id) {
            return Err(error!(NotReady, "task {id} has not ended"));
        }
        // One that has not ended is the callback's own, or was cancelled before it began.
        if !self.write_back(Awaited::Task(id), NEVER)? && self.graph.table.has_ended(id) {
            return Err(error!(
                NotReady,
                "a callback cannot wait for the data of task {id} to come home"
            ));
        }
        Ok(())
    }

    /// Tells the code that runs in `context` of the outcome of `id`, which is known.
    #[inline]
    fn report(&self, context: Context<'_>, id: u64) -> Result<()> {
        if !context.is_inside() {
            self.life.note_wait();
        }
        let may_have_failed = self.graph.table.may_have_failed(id);
        let outcome = if may_have_failed { self.report_from_records(context, id) } else { Ok(()) };
        self.with_losses(outcome, || devices::asker(context, id))
    }

    #[cold]
    fn report_from_records(&self, context: Context<'_>, id: u64) -> Result<()> {
        let seq = self.graph.lock_shards().align_clocks();
        let waiter = match context {
            Context::Task(running) => Some(Waiter::Task(running.hold.id(), seq)),
            // A callback runs while the submitter goes on, so what it learns does not count as
            // reported to the submitter.
            Context::Callback(_) => None,
            Context::Outside | Context::Guest => {
                Some(Waiter::Thread(Client::thread(thread_key()), seq))
            }
        };
        match self.graph.failures.report(id, waiter) {
            Outcome::Succeeded => Ok(()),
            Outcome::Failed(failure) => Err(self.registry.describe(failure.label, &failure.fault)),
            Outcome::Expired => Err(expired(id)),
        }
    }

    /// Waits for all that has been submitted, reports the failures outside jobs, and gives the first
    /// in submit order. Without a `timeout` it may run those thread tasks.
    pub fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.drain_until(&mut 0, timeout)
    }

    /// A [`drain`](Self::drain) that can be taken up again. With a `mark` of 0 it covers all that has
    /// been submitted, and sets `mark`; with that value it covers the same tasks and no later one.
    pub fn drain_until(&self, mark: &mut u64, timeout: Option<Duration>) -> Result<()> {
        self.life.check_running()?;
        ensure!(
            !self.life.contexts().any(Context::is_inside),
            "drain cannot be called from inside a task or a callback: it would wait for its caller"
        );
        let epoch = self.completion.devices.epoch();
        let mut all = All::until(&self.graph, mark.wrapping_sub(1));
        *mark = all.root_seq + 1;
        let deadline = deadline(timeout);
        if !self.block(self.life.context(), &mut all, deadline, timeout.is_none())?
            || !self.write_back(Awaited::All, deadline)?
        {
            let ms = timeout.unwrap_or_default().as_millis();
            return Err(error!(NotReady, "tasks were still unfinished after {ms} ms"));
        }
        self.life.note_wait();
        let TaskGraph { table, failures, shards, .. } = &*self.graph;
        let first = failures.drain(table, Client::thread(thread_key()), all.root_seq);
        shards.for_each(|domain| domain.shrink(table, failures));
        let outcome =
            first.map_or(Ok(()), |first| Err(self.registry.describe(first.label, &first.fault)));
        self.with_losses(outcome, || Asker::Drain(Client::thread(thread_key()), epoch))
    }

    /// Runs tasks of `client`, or waits, until the window has room, and gives `shard` a share of that.
    #[cold]
    pub(super) fn wait_for_window_space(
        &self,
        context: Context<'_>,
        client: Client,
        shard: usize,
    ) -> Result<()> {
        let (window, table) = (self.config.window as usize, &self.graph.table);
        let (mut shards, mut is_stuck) = (self.graph.lock_shards(), false);
        while !shards.try_share_window(shard) {
            let tasks: smallvec::SmallVec<[u64; 2]> = match is_stuck {
                // A quarter of the tasks are worth a wake-up. The newest task covers a window that
                // is full of tasks that wait for something else.
                false => {
                    let longest = shards.domains().max_by_key(|it| it.len()).expect("there is one");
                    let own = shards.domains().nth(shard).filter(|it| it.len() != 0);
                    let newest = own.unwrap_or(longest).ids().next_back();
                    longest.ids().nth(longest.len() / 4).into_iter().chain(newest).collect()
                }
                true => shards.domains().flat_map(Domain::ids).collect(),
            };
            drop(shards);
            let deadline = if is_stuck { NEVER } else { clock::now() + WINDOW_SPACE_WAIT };
            let mut space = WindowSpace { table, tasks: &tasks, client };
            is_stuck = !self.block(context, &mut space, deadline, true)?;
            self.life.check_running()?;
            shards = self.graph.lock_shards();
            // Tasks that end in order, only slowly, leave nothing for a sweep to find.
            if shards.reap() >= if is_stuck { window } else { window - window / 8 } {
                shards.domains_mut().for_each(|domain| domain.sweep(table));
            }
        }
        Ok(())
    }
}
