//! Waiting for one task, for all of them, and for room in the window.

use std::time::Duration;

use super::frame::Context;
use super::helping::{Goal, Help};
use super::{Engine, Root};
use crate::Result;
use crate::clock::{self, MS, NEVER};
use crate::error::{ensure, error};
use crate::graph::{Flag, Phase, TaskId};
use crate::pool::Visitor;
use crate::sync::MutexGuard;

/// How long a submitter at a full window waits for much room before it settles for any.
const PATIENCE_FOR_ROOM: u64 = 5 * MS;

pub(super) fn deadline(timeout: Option<Duration>) -> u64 {
    timeout
        .map_or(NEVER, |timeout| clock::now().saturating_add(clock::nanos(timeout)).min(NEVER - 1))
}

/// The end of one task.
struct One<'a>(&'a Engine, u64);

impl Goal for One<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        self.0.table.state(self.1).is_none_or(|state| state.has(Flag::Released))
    }

    fn watch(&mut self) -> bool {
        self.0.table.watch(self.1) && !self.is_reached()
    }

    /// Other tasks are run only if this one may need them: one of those might never return.
    fn help(&self) -> Help {
        let Self(engine, id) = *self;
        let is_unpinned =
            || engine.table.lock(id).is_some_and(|task| task.node().options().pin.is_none());
        match engine.table.state(id).map(|state| (state.phase(), state.has(Flag::Nests))) {
            Some((Phase::Waiting, _) | (Phase::Running, true)) => Help::Any,
            Some((Phase::Queued, _)) if !engine.threads.is_unranked() => Help::Any,
            Some((Phase::Queued, _)) if is_unpinned() => Help::Only(id),
            _ => Help::None,
        }
    }

    fn task(&self) -> Option<u64> {
        Some(self.1)
    }
}

/// The end of all root tasks up to `seq`. It follows the latest unfinished one, which is likely to
/// be the last to end.
pub(super) struct All<'a> {
    engine: &'a Engine,
    seq: u64,
    latest: Option<u64>,
}

impl<'a> All<'a> {
    /// All that have been submitted so far.
    pub(super) fn new(engine: &'a Engine) -> Self {
        Self::until(engine, u64::MAX)
    }

    /// Those of them up to `seq`.
    fn until(engine: &'a Engine, seq: u64) -> Self {
        let domain = &mut engine.root.lock().domain;
        let seq = seq.min(domain.seq());
        Self { engine, seq, latest: domain.last_unfinished(&engine.table, seq) }
    }

    fn move_on(&mut self) {
        self.latest = self.engine.root.lock().domain.last_unfinished(&self.engine.table, self.seq);
    }
}

impl Goal for All<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        if self.latest.is_some_and(|id| self.engine.table.has_ended(id)) {
            self.move_on();
        }
        self.latest.is_none()
    }

    fn watch(&mut self) -> bool {
        while self.latest.is_some_and(|id| !self.engine.table.watch(id)) {
            self.move_on();
        }
        self.latest.is_some()
    }

    fn help(&self) -> Help {
        Help::Any
    }
}

/// The end of any of some tasks.
struct Room<'a> {
    engine: &'a Engine,
    tasks: &'a [u64],
}

impl Goal for Room<'_> {
    #[inline]
    fn is_reached(&mut self) -> bool {
        self.tasks.iter().any(|&id| self.engine.table.has_ended(id))
    }

    fn watch(&mut self) -> bool {
        self.tasks.iter().all(|&id| self.engine.table.watch(id))
    }

    fn help(&self) -> Help {
        if self.tasks.len() <= 2 { Help::Any } else { Help::None }
    }
}

impl Engine {
    /// Waits for a task and gives its outcome. Without a `timeout` it may run thread tasks.
    pub fn wait(&self, TaskId(id): TaskId, timeout: Option<Duration>) -> Result<()> {
        self.check_usable()?;
        self.table.check_issued(id)?;
        // Its phase then says which tasks it is safe to help with.
        self.table.link(id);
        let (context, drains) = (self.context(), self.failures.drains());
        // A callback may ask about its own task, which ends only after it.
        if matches!(context, Context::Callback(_)) && self.is_known(id) {
            return self.poll(TaskId(id));
        }
        let deadline = deadline(timeout);
        if self.block(context, &mut One(self, id), deadline, timeout.is_none())?
            && self.settle(deadline)?
        {
            return self.outcome(id, drains);
        }
        Err(error!(
            NotReady,
            "task {id} had not ended after {} ms",
            timeout.unwrap_or_default().as_millis()
        ))
    }

    /// Gives the outcome of a task, or [`ErrorKind::NotReady`](crate::ErrorKind::NotReady).
    pub fn poll(&self, TaskId(id): TaskId) -> Result<()> {
        self.check_usable()?;
        self.table.check_issued(id)?;
        let drains = self.failures.drains();
        if !self.is_known(id) && !self.context().is_inside() {
            self.threads.end_stream();
            self.collect(None, Visitor::Waiter);
        }
        if !self.is_known(id) {
            return Err(error!(NotReady, "task {id} has not ended"));
        }
        // One that has not ended is the callback's own, or was cancelled before it began.
        if !self.settle(NEVER)? && self.table.has_ended(id) {
            return Err(error!(
                NotReady,
                "a callback cannot wait for the data of task {id} to come home"
            ));
        }
        self.outcome(id, drains)
    }

    fn is_known(&self, id: u64) -> bool {
        self.table.state(id).is_none_or(|state| state.has(Flag::Known))
    }

    /// `drains` is the count at the start of the call: another thread's drain may have come since.
    #[inline]
    fn outcome(&self, id: u64, drains: usize) -> Result<()> {
        self.failures
            .get_since(id, drains)
            .map_or(Ok(()), |failure| Err(self.describe(failure.label, &failure.fault)))
    }

    /// Waits for all that has been submitted, gives the first failure in submit order and forgets
    /// them all. Without a `timeout` it may run thread tasks.
    pub fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.drain_until(&mut 0, timeout)
    }

    /// A [`drain`](Self::drain) that can be taken up again. With a `mark` of 0 it covers all that has
    /// been submitted, and sets `mark`; with that value it covers the same tasks and no later one.
    pub fn drain_until(&self, mark: &mut u64, timeout: Option<Duration>) -> Result<()> {
        self.check_running()?;
        ensure!(
            !self.contexts().any(Context::is_inside),
            "drain cannot be called from inside a task or a callback: it would wait for its caller"
        );
        let mut all = All::until(self, mark.wrapping_sub(1));
        *mark = all.seq + 1;
        let deadline = deadline(timeout);
        if !self.block(self.context(), &mut all, deadline, timeout.is_none())?
            || !self.settle(deadline)?
        {
            let ms = timeout.unwrap_or_default().as_millis();
            return Err(error!(NotReady, "tasks were still unfinished after {ms} ms"));
        }
        self.failures
            .take_until(all.seq)
            .map_or(Ok(()), |first| Err(self.describe(first.label, &first.fault)))
    }

    /// Helps or waits until the window has room, and gives the lock back.
    #[cold]
    pub(super) fn make_room<'a>(
        &'a self,
        context: Context<'_>,
        mut root: MutexGuard<'a, Root>,
    ) -> Result<MutexGuard<'a, Root>> {
        let window = self.config.window as usize;
        root.domain.reap(&self.table);
        let mut is_stuck = false;
        while root.domain.len() >= window {
            let tasks: smallvec::SmallVec<[u64; 2]> = match is_stuck {
                // A quarter of the window is worth a wake-up. The newest task covers a window that
                // is full of tasks that wait for something else.
                false => root
                    .domain
                    .ids()
                    .nth(window / 4)
                    .into_iter()
                    .chain(root.domain.ids().next_back())
                    .collect(),
                true => root.domain.ids().collect(),
            };
            drop(root);
            let deadline = if is_stuck { NEVER } else { clock::now() + PATIENCE_FOR_ROOM };
            is_stuck =
                !self.block(context, &mut Room { engine: self, tasks: &tasks }, deadline, true)?;
            self.check_running()?;
            root = self.root.lock();
            root.domain.reap(&self.table);
            // Tasks that end in order, only slowly, leave nothing for a sweep to find.
            if root.domain.len() >= if is_stuck { window } else { window - window / 8 } {
                root.domain.sweep(&self.table);
            }
        }
        Ok(root)
    }
}
