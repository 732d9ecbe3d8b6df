//! Ending a worker, in bounded time whatever its tasks do.

use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use super::events::Reach;
use super::frame::Context;
use super::goal::All;
use super::wait::deadline;
use super::{Engine, Stage};
use crate::clock::{self, MS};
use crate::error::{ensure, error};
use crate::graph::{Flag, Phase};
use crate::{Result, log};

/// Between two looks at the tasks that are left.
const POLL_INTERVAL: u64 = 10 * MS;

impl Engine {
    /// Whether this thread may end the worker. If not, that is logged.
    pub fn may_close(&self) -> bool {
        if self.is_forked() {
            return false;
        }
        let is_inside = self.contexts().any(Context::is_inside);
        if is_inside {
            log::error!(
                "destroy was called from inside one of the worker's tasks or callbacks, and is ignored"
            );
        }
        !is_inside
    }

    /// Whether no task is left that could still use the worker.
    pub fn is_quiet(&self) -> bool {
        self.table.unfinished().next().is_none()
    }

    /// Waits until no task is left, those submitted meanwhile included, and reports no failure. It
    /// gives up if for a whole grace period all that is left has waited for events that nothing is
    /// known to be working on.
    pub fn finish(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_usable()?;
        ensure!(
            !self.contexts().any(Context::is_inside),
            "a worker cannot be finished from inside one of its tasks or callbacks"
        );
        let (deadline, grace) = (deadline(timeout), clock::nanos(self.config.grace));
        let (mut last_seen, mut since) = (None, 0);
        while !self.is_quiet() {
            let until = deadline.min(clock::now() + 5 * POLL_INTERVAL);
            if self.block(self.context(), &mut All::new(self), until, false)? {
                continue;
            }
            let now = clock::now();
            let stalled = self.count_if_all_await_events().filter(|_| !self.has_work_in_flight());
            let seen = stalled.map(|count| (count, self.table.issued()));
            if seen.is_none() || std::mem::replace(&mut last_seen, seen) != seen {
                since = now;
            } else if now - since >= grace {
                let ms = grace / MS;
                log::warn!(
                    "the tasks that are left have waited {ms} ms for events that nobody completes"
                );
                return Err(error!(
                    Cancelled,
                    "all that is left has waited {ms} ms for events that nobody completes"
                ));
            }
            if now >= deadline {
                let ms = timeout.unwrap_or_default().as_millis();
                return Err(error!(NotReady, "tasks were still unfinished after {ms} ms"));
            }
        }
        Ok(())
    }

    /// Lets the tasks finish within the grace period, cancels the rest, and ends the children and
    /// the threads. Later calls do nothing.
    pub fn close(&self) {
        if self.is_forked() || self.is(Stage::Closed) {
            return;
        }
        let grace = clock::nanos(self.config.grace);
        let mut last_seen = None;
        self.outwait(grace, || {
            let seen = self.count_if_all_await_events();
            seen.is_none() || std::mem::replace(&mut last_seen, seen) != seen
        });
        self.stage.store(Stage::Closing as u8, Release);
        let cancel = || {
            self.cancel_unfinished(Reach::Final);
            true
        };
        if !self.is_quiet() && cancel() {
            // Long enough for killed children to die, however short the grace.
            self.outwait(grace.max(100 * POLL_INTERVAL), cancel);
        }
        if self.was_started()
            && let Err(error) =
                self.write_back(clock::now().saturating_add(clock::nanos(self.config.host_timeout)))
        {
            log::warn!("results are lost: {error}");
        }
        let stop_hook = self
            .setup
            .lock()
            .stop_hook
            .filter(|_| self.services.lock().has_local_chip && self.is_quiet());
        if let Some(Err(error)) = stop_hook.map(|hook| self.run_local_hook(hook, self.config.grace))
        {
            log::warn!("the chip did not stop cleanly: {error}");
        }
        if !self.is_quiet() {
            let dump = self.dump().unwrap_or_default();
            log::error!(
                "tasks ignored the request to stop, and are left running: {}",
                dump.trim_end()
            );
        }
        // The other ranks of a job would overwrite the files of the first.
        if let Some(prefix) = self.trace_prefix.as_ref().filter(|_| self.was_started()) {
            let written = self.trace_so_far().and_then(|trace| trace.write_all(prefix));
            written.unwrap_or_else(|error| log::error!("{error}"));
        }
        self.stop_services(Stage::Closed, clock::now().saturating_add(grace));
        log::info!("stopped");
    }

    /// False for a worker with hosts that has none running.
    fn was_started(&self) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.is_started())
    }

    /// Waits up to `limit` for every task to end, for as long as it is `worthwhile`.
    fn outwait(&self, limit: u64, mut worthwhile: impl FnMut() -> bool) {
        let deadline = clock::now().saturating_add(limit);
        while !self.is_quiet() && clock::now() < deadline {
            let ended = self.block(
                Context::Guest,
                &mut All::new(self),
                deadline.min(clock::now() + POLL_INTERVAL),
                false,
            );
            if !matches!(ended, Ok(true)) && !worthwhile() {
                return;
            }
        }
    }

    /// Whether a timeout is due, or an event stands for work that has been started: a task has
    /// submitted it, or its holder has asked to be told when to stop.
    fn has_work_in_flight(&self) -> bool {
        let mut nodes = self.table.unfinished().filter_map(|id| self.table.lock(id));
        !self.timers.is_empty()
            || nodes.any(|it| {
                it.signal.is_some()
                    && (it.node().parent().is_some() || it.state().has(Flag::Stoppable))
            })
    }

    /// The number of unfinished nodes, if an event is open and none of them can move without one.
    fn count_if_all_await_events(&self) -> Option<usize> {
        let (mut count, mut has_event) = (0, false);
        for locked in self.table.unfinished().filter_map(|id| self.table.lock(id)) {
            let state = locked.state();
            let waits = state.phase() == Phase::Waiting && locked.node().whereabouts().is_none();
            (waits || state.has(Flag::Resting)).then_some(())?;
            count += 1;
            has_event |= locked.signal.is_some();
        }
        has_event.then_some(count)
    }

    /// Ends the threads, and the children, which have until `deadline`. The worker is then `stage`.
    pub(super) fn stop_services(&self, stage: Stage, deadline: u64) {
        if self.is_quiet()
            && let Err(error) = self.switch_local_chip(false)
        {
            log::warn!("the chip did not release its device: {error}");
        }
        self.payloads.relays.stop();
        self.hosts.iter().for_each(|hosts| hosts.stop());
        let services = std::mem::take(&mut *self.services.lock());
        let is_quiet = self.is_quiet();
        // Threads that are left running keep their indices, so the worker cannot start again.
        self.stage.store(if is_quiet { stage } else { Stage::Closed } as u8, Release);
        self.waiters.wake_all();
        self.control.doorbell().ring();
        self.threads.permits.set_quit(true);
        self.pools.iter().for_each(|pool| pool.request_exit());
        // It has to have gone before the children do, or it would replace them.
        services.supervisor.filter(|_| is_quiet).map(std::thread::JoinHandle::join);
        services.processes.inspect(|processes| processes.shutdown(deadline));
        self.pools.iter().for_each(|pool| pool.close());
        self.news.lock().clear();
        if is_quiet {
            services.threads.into_iter().for_each(|thread| drop(thread.join()));
            self.threads.permits.set_quit(false);
        }
    }
}
