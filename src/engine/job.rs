//! Jobs: sets of tasks with one outcome.
//!
//! A task that ends never touches its job. The job lists the ids of its tasks, and its wait looks at
//! their slots; the failures are found by the job's [`Client`], which each of its tasks carries.

use std::sync::Weak;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;

use super::Engine;
use super::completion::Reach;
use super::context::Context;
use super::lifecycle::Lifecycle;
use super::task_graph::{belongs_to, is_over};
use super::waits::{Goal, deadline};
use crate::error::{ensure, error};
use crate::exec::devices::{Asker, Awaited};
use crate::graph::{Client, Node, SubmittedBy, Table};
use crate::limits::MAX_NAME_BYTES;
use crate::sync::{Mutex, MutexGuard};
use crate::{Error, Result};

/// The tasks that a job lists without an allocation, and before it first looks for ended ones.
const FEW: usize = 16;

/// A set of tasks, launches and events with its own wait, cancel and first failure. Dropping it
/// neither waits nor cancels.
pub struct Job {
    engine: Weak<Engine>,
    client: Client,
    name: Option<Box<str>>,
    /// Set from a cancel to the next wait. It changes only while `state` is locked.
    is_cancelled: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that may be unfinished, in submit order.
    tasks: SmallVec<[u64; FEW]>,
    /// How many were left when the ended ones were last removed.
    kept: usize,
    /// The number of failures that waits have reported, and the latest. Every wait that had begun
    /// by then gives it too.
    reported: (u64, Option<Error>),
}

impl State {
    /// The latest task that a wait has yet to see the end of.
    fn last_unfinished(&mut self, table: &Table) -> Option<u64> {
        while self.tasks.last().is_some_and(|&id| is_over(table, id)) {
            self.tasks.pop();
        }
        self.tasks.last().copied()
    }
}

/// The end of all of a job's tasks. It follows the latest, which is likely to be the last to end.
struct AllOfJob<'a> {
    job: &'a Job,
    table: &'a Table,
    latest: Option<u64>,
}

impl Goal for AllOfJob<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        if self.latest.is_some_and(|id| is_over(self.table, id)) {
            self.latest = self.job.state.lock().last_unfinished(self.table);
            self.latest.inspect(|&id| self.table.link(id));
        }
        self.latest.is_none()
    }

    fn task(&self) -> Option<u64> {
        self.latest
    }

    #[inline]
    fn includes(&self, node: &Node) -> bool {
        belongs_to(node, self.job.client)
    }
}

impl Engine {
    /// Makes an empty job. Errors show its `name`.
    pub fn job(&self, name: Option<&str>) -> Result<Job> {
        self.life.check_usable()?;
        let bytes = name.map_or(0, str::len);
        ensure!(
            bytes <= MAX_NAME_BYTES,
            "the job's name has {bytes} bytes; the limit is {MAX_NAME_BYTES}"
        );
        Ok(Job {
            engine: self.this.clone(),
            client: Client::new_job(),
            name: name.map(Box::from),
            is_cancelled: AtomicBool::new(false),
            state: Mutex::default(),
        })
    }
}

/// A job that is locked while a task is being published in it. So a wait or a cancel finds every
/// task that may have started, and the submitter has let go of the job before that task can end.
pub(crate) struct Joining<'a>(&'a Job, MutexGuard<'a, State>);

impl<'a> Joining<'a> {
    /// `None` unless the task that is submitted `by` a client joins `job` by itself.
    #[inline(always)]
    pub(super) fn begin(job: Option<&'a Job>, by: SubmittedBy) -> Option<Self> {
        job.filter(|job| job.client == by.client).map(|job| Self(job, job.state.lock()))
    }

    /// Lists the task, which has been published. True if the job is cancelled.
    #[inline(never)]
    pub(super) fn finish(self, table: &Table, id: u64) -> bool {
        let Self(job, mut state) = self;
        if state.tasks.len() >= (2 * state.kept).max(FEW) {
            state.tasks.retain(|id| !is_over(table, *id));
            state.kept = state.tasks.len();
        }
        state.tasks.push(id);
        job.is_cancelled()
    }
}

impl Job {
    /// Who submits a task of `job` in `context`.
    #[inline(always)]
    pub(super) fn submitted_by(
        job: Option<&Job>,
        life: &Lifecycle,
        context: Context<'_>,
    ) -> Result<SubmittedBy> {
        let Some(job) = job else { return Ok(life.submitted_by(context)) };
        ensure!(
            std::ptr::addr_eq(job.engine.as_ptr(), life.owner.as_ptr()),
            "the task's `job` belongs to another worker"
        );
        // A task nested in a task of the same job belongs to the job through its parent, which may
        // handle its failure.
        let is_implied = context.task().is_some_and(|parent| belongs_to(parent.hold, job.client));
        Ok(SubmittedBy {
            client: if is_implied { Client::NONE } else { job.client },
            never_waits: false,
        })
    }

    pub(super) fn client(&self) -> Client {
        self.client
    }

    /// Whether a task that is submitted now must not start.
    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    fn engine(&self) -> Result<std::sync::Arc<Engine>> {
        let engine = self.engine.upgrade();
        let engine =
            engine.ok_or_else(|| error!(InvalidArgument, "the job's worker has been destroyed"))?;
        engine.life.check_usable()?;
        Ok(engine)
    }

    /// Whether none of its tasks can run in this process any more.
    pub fn is_idle(&self) -> bool {
        self.engine()
            .map_or(true, |engine| self.state.lock().last_unfinished(&engine.graph.table).is_none())
    }

    fn title(&self) -> String {
        self.name.as_ref().map_or("the job".into(), |name| format!("job '{name}'"))
    }

    /// Waits until the job has no unfinished task, and gives its first failure in submit order. The
    /// job is then as new. Without a `timeout` it may run the thread tasks that the job needs.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (engine, state) = (self.engine()?, self.state.lock());
        let reports_before = state.reported.0;
        let mut state = self.await_tasks(&engine, state, timeout)?;
        let outcome = self.take_failure(&engine).map_or(Ok(()), Err);
        if let Err(error) = engine.waits.with_losses(outcome, || Asker::Job(self.client)) {
            state.reported = (state.reported.0 + 1, Some(error));
        }
        match &state.reported {
            (reports, Some(error)) if *reports != reports_before => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Waits until the job has no unfinished task, and reports nothing.
    pub fn finish(&self) -> Result<()> {
        self.await_tasks(&*self.engine()?, self.state.lock(), None).map(drop)
    }

    /// Gives the lock back once no task is unfinished.
    fn await_tasks<'a>(
        &'a self,
        engine: &Engine,
        mut state: MutexGuard<'a, State>,
        timeout: Option<Duration>,
    ) -> Result<MutexGuard<'a, State>> {
        let (table, deadline) = (&engine.graph.table, deadline(timeout));
        loop {
            let mut goal = AllOfJob { job: self, table, latest: state.last_unfinished(table) };
            drop(state);
            goal.latest.inspect(|&id| table.link(id));
            let has_ended = goal.latest.is_none()
                || engine.waits.block(
                    engine.life.context(),
                    &mut goal,
                    deadline,
                    timeout.is_none(),
                )?;
            if !has_ended || !engine.waits.write_back(Awaited::Job(self.client), deadline)? {
                let (title, ms) = (self.title(), timeout.unwrap_or_default().as_millis());
                return Err(error!(NotReady, "{title} had not ended after {ms} ms"));
            }
            state = self.state.lock();
            // Another thread may have added a task since.
            if state.last_unfinished(table).is_none() {
                state.kept = 0;
                return Ok(state);
            }
        }
    }

    /// Ends the job's failures and its cancellation, and gives what its wait reports.
    fn take_failure(&self, engine: &Engine) -> Option<Error> {
        let waiter = engine.life.context().task().map(|running| running.hold.id());
        let first = engine.graph.failures.end_job(self.client, waiter);
        let first = first.map(|first| engine.registry.describe(first.label, &first.fault));
        if !self.is_cancelled() {
            return first
                .map(|error| if self.name.is_some() { error.within(self.title()) } else { error });
        }
        self.is_cancelled.store(false, Relaxed);
        Some(match first.filter(|error| error.kind() != crate::ErrorKind::Cancelled) {
            Some(error) => error!(Cancelled, "{} was cancelled, after {error}", self.title()),
            None => error!(Cancelled, "{} was cancelled", self.title()),
        })
    }

    /// Cancels the job's unfinished tasks, and those that are added before its next wait returns.
    /// It does not wait.
    pub fn cancel(&self) -> Result<()> {
        let engine = self.engine()?;
        let state = self.state.lock();
        self.is_cancelled.store(true, Relaxed);
        // The latest first, so that no task is let go by the end of another before it is marked.
        let tasks: Vec<_> = state.tasks.iter().rev().copied().collect();
        drop(state);
        engine.completion.cancel_each(&tasks, Reach::Indirect);
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let Some(engine) = self.engine.upgrade().filter(|it| it.life.check_usable().is_ok()) else {
            return;
        };
        let mut state = self.state.lock();
        if state.last_unfinished(&engine.graph.table).is_some() {
            engine.graph.failures.orphan(&engine.graph.table, state.tasks.iter().copied());
        }
        engine.graph.failures.end_job(self.client, None);
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job").field("name", &self.name).finish_non_exhaustive()
    }
}
