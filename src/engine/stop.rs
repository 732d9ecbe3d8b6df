//! Ending a worker, in bounded time whatever its tasks do.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Engine;
use super::completion::Reach;
use super::context::Context;
use super::lifecycle::Stage;
use super::waits::{All, deadline};
use crate::clock::{self, MS};
use crate::error::{ensure, error};
use crate::exec::devices::Awaited;
use crate::graph::{Flag, Phase};
use crate::{Result, log};

/// Between two looks at the tasks that are left.
const POLL_INTERVAL: u64 = 10 * MS;

/// A state in which all unfinished nodes wait for open events.
#[derive(Clone, Copy, PartialEq)]
struct Stall {
    nodes: usize,
    issued: u64,
    /// Whether a timeout is due, or an event stands for work that has been started: a task has
    /// submitted it, or its holder has asked to be told when to stop.
    may_resolve: bool,
}

impl Engine {
    /// Whether this thread may end the worker. If not, that is logged.
    pub fn may_close(&self) -> bool {
        if self.life.is_forked() {
            return false;
        }
        let is_inside = self.life.contexts().any(Context::is_inside);
        if is_inside {
            log::error!(
                "destroy was called from inside one of the worker's tasks or callbacks, and is ignored"
            );
        }
        !is_inside
    }

    /// Waits until no task is left, those submitted meanwhile included, and reports no failure. It
    /// gives up if for a whole grace period all that is left has waited for events that nothing is
    /// known to be working on.
    pub fn finish(&self, timeout: Option<Duration>) -> Result<()> {
        self.life.check_usable()?;
        ensure!(
            !self.life.contexts().any(Context::is_inside),
            "a worker cannot be finished from inside one of its tasks or callbacks"
        );
        let (deadline, grace) = (deadline(timeout), clock::nanos(self.config.grace));
        let (mut last_seen, mut since) = (None, 0);
        while !self.graph.is_quiet() {
            let until = deadline.min(clock::now() + 5 * POLL_INTERVAL);
            if self.waits.block(self.life.context(), &mut All::new(&self.graph), until, false)? {
                continue;
            }
            let now = clock::now();
            let seen = self.stall().filter(|stall| !stall.may_resolve);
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
        if self.life.is_forked() || self.life.is(Stage::Closed) {
            return;
        }
        let grace = clock::nanos(self.config.grace);
        let mut last_seen = None;
        self.outwait(grace, || {
            let seen = self.stall().map(|stall| stall.nodes);
            seen.is_none() || std::mem::replace(&mut last_seen, seen) != seen
        });
        self.life.enter(Stage::Closing);
        let cancel = || {
            self.completion.cancel_unfinished(Reach::Final);
            true
        };
        if !self.graph.is_quiet() && cancel() {
            // Long enough for killed children to die, however short the grace.
            self.outwait(grace.max(100 * POLL_INTERVAL), cancel);
        }
        if self.was_started()
            && let Err(error) = self.waits.write_back(
                Awaited::All,
                clock::now().saturating_add(clock::nanos(self.config.host_timeout)),
            )
        {
            log::warn!("results are lost: {error}");
        }
        self.completion.devices.stop(self.graph.is_quiet());
        let stop_hook = self
            .services
            .setup
            .lock()
            .stop_hook
            .filter(|_| self.services.has_local_chip.load(Relaxed) && self.graph.is_quiet());
        if let Some(Err(error)) =
            stop_hook.map(|hook| self.payloads.run_local_hook(hook, self.config.grace))
        {
            log::warn!("the chip did not stop cleanly: {error}");
        }
        if !self.graph.is_quiet() {
            let dump = self.inspector.dump().unwrap_or_default();
            log::error!(
                "tasks ignored the request to stop, and are left running: {}",
                dump.trim_end()
            );
        }
        // The other ranks of a job would overwrite the files of the first.
        if let Some(prefix) = self.inspector.trace_prefix.as_ref().filter(|_| self.was_started()) {
            let written = self.inspector.trace_so_far().and_then(|trace| trace.write_all(prefix));
            written.unwrap_or_else(|error| log::error!("{error}"));
        }
        self.stop_services(Stage::Closed, clock::now().saturating_add(grace));
        self.runner.exceptions.release_all();
        log::info!("stopped");
    }

    /// False for a worker with hosts that has none running.
    fn was_started(&self) -> bool {
        self.executors.hosts.as_ref().is_none_or(|hosts| hosts.is_started())
    }

    /// Waits up to `limit` for every task to end, for as long as it is `worthwhile`.
    fn outwait(&self, limit: u64, mut worthwhile: impl FnMut() -> bool) {
        let deadline = clock::now().saturating_add(limit);
        while !self.graph.is_quiet() && clock::now() < deadline {
            let ended = self.waits.block(
                Context::Guest,
                &mut All::new(&self.graph),
                deadline.min(clock::now() + POLL_INTERVAL),
                false,
            );
            if !matches!(ended, Ok(true)) && !worthwhile() {
                return;
            }
        }
    }

    /// `None` unless an event is open, and no unfinished node can move without one.
    fn stall(&self) -> Option<Stall> {
        let (mut nodes, mut has_event, mut may_resolve) = (0, false, self.completion.has_timers());
        for locked in self.graph.table.unfinished().filter_map(|id| self.graph.table.lock(id)) {
            let (state, node) = (locked.state(), locked.node());
            let waits = state.phase() == Phase::Waiting && node.whereabouts().is_none();
            (waits || state.has(Flag::Resting)).then_some(())?;
            nodes += 1;
            if locked.signal.is_some() {
                has_event = true;
                may_resolve |= node.parent().is_some() || state.has(Flag::Stoppable);
            }
        }
        has_event.then(|| Stall { nodes, issued: self.graph.table.issued(), may_resolve })
    }

    /// Ends the threads, and the children, which have until `deadline`. The worker is then `stage`.
    pub(super) fn stop_services(&self, stage: Stage, deadline: u64) {
        if self.graph.is_quiet()
            && let Err(error) = self.payloads.switch_local_chip(false)
        {
            log::warn!("the chip did not release its device: {error}");
        }
        self.payloads.relays.stop();
        self.executors.hosts.iter().for_each(|hosts| hosts.stop());
        let threads = std::mem::take(&mut *self.runner.handles.lock());
        let supervisor = self.services.supervisor.lock().take();
        let processes = self.services.processes.lock().take();
        self.services.has_local_chip.store(false, Relaxed);
        let is_quiet = self.graph.is_quiet();
        // Threads that are left running keep their indices, so the worker cannot start again.
        self.life.enter(if is_quiet { stage } else { Stage::Closed });
        self.graph.waiters.wake_all();
        self.executors.control.doorbell().ring();
        self.executors.threads.permits.set_quit(true);
        self.executors.pools.iter().for_each(|pool| pool.request_exit());
        self.tokens.stop(is_quiet);
        // It has to have gone before the children do, or it would replace them.
        supervisor.filter(|_| is_quiet).map(std::thread::JoinHandle::join);
        processes.inspect(|processes| processes.shutdown(deadline));
        self.executors.pools.iter().for_each(|pool| pool.close());
        self.services.news.lock().clear();
        if is_quiet {
            threads.into_iter().for_each(|thread| drop(thread.join()));
            self.executors.threads.permits.set_quit(false);
        }
    }
}
