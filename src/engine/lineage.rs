//! A worker as the child of another: what it inherits, and how it is given tasks.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::start::Setup;
use super::{CallableId, Config, Courier, Engine, Hosts, Task, Worker};
use crate::Result;
use crate::builtin::Builtin;
use crate::call::Function;
use crate::exec::pool::Collector;
use crate::exec::process::{ForkHooks, Symbol};
use crate::graph::{Fault, TaskId};
use crate::os::Region;
use crate::trace::Tracer;

/// A worker's place among those above and below it.
pub(crate) struct Position {
    pub(crate) hosts: Option<Box<dyn Hosts>>,
    /// See `Engine::cluster_id` and `Engine::first_host`.
    pub(crate) cluster_id: u64,
    pub(crate) first_host: u32,
    /// Parts of the memory that the workers of one machine share. Default: mappings of its own.
    /// The first has the results, and then the arena.
    pub(crate) memory: Option<Region>,
    pub(crate) staging: Option<Region>,
    pub(crate) is_topmost: bool,
}

impl Position {
    pub(crate) const ALONE: Self = Self {
        hosts: None,
        cluster_id: 0,
        first_host: 0,
        memory: None,
        staging: None,
        is_topmost: true,
    };
}

/// The callables and settings that a worker was given before `init`, for its children. The worker
/// outlives them.
#[derive(Clone)]
pub(crate) struct Registrations {
    callables: Arc<[(String, Function, Option<Symbol>)]>,
    setup: Setup,
}

impl Registrations {
    /// The names of the callables, by id.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.callables.iter().map(|(name, ..)| name.as_str())
    }

    pub(crate) fn courier(&self) -> Option<&Arc<dyn Courier>> {
        self.setup.courier.as_ref()
    }

    pub(crate) fn fork_hooks(&self) -> ForkHooks {
        self.setup.fork_hooks
    }
}

impl Worker {
    /// The worker whose thread task or callback this thread is in, until that returns.
    #[cfg(feature = "capi")]
    pub(crate) fn current<'a>() -> Option<&'a Worker> {
        let engine = Engine::innermost().filter(|engine| !engine.is_forked())?;
        // SAFETY: the engine lies in an `Arc`. This copy owns no count, and is never dropped.
        let alias = || ManuallyDrop::new(Worker(unsafe { Arc::from_raw(engine.this.as_ptr()) }));
        Some(engine.handle.get_or_init(alias))
    }
}

impl Engine {
    /// The worker below this one whose task the thread is in, or else this one.
    #[inline(never)]
    pub(super) fn acting(&self) -> &Engine {
        let is_below =
            |it: &&Engine| it.cluster_id == self.cluster_id && it.config.level < self.config.level;
        Self::innermost().filter(is_below).unwrap_or(self)
    }

    pub(super) fn export_registrations(&self) -> Registrations {
        let callables: Arc<[_]> = (self.callables.iter())
            .inspect(|callable| callable.is_inherited.store(true, Relaxed))
            .map(|callable| (callable.name.clone(), callable.function, callable.symbol.clone()))
            .collect();
        self.inherited.store(callables.len(), Relaxed);
        Registrations { callables, setup: self.setup.lock().clone() }
    }

    /// Takes over the callables and settings of the worker above. It has none of its own.
    pub(crate) fn inherit(&self, registrations: &Registrations) -> Result<()> {
        *self.setup.lock() = registrations.setup.clone();
        registrations.callables.iter().try_for_each(|(name, function, symbol)| {
            self.add_callable(name, *function, symbol.clone(), None).map(drop)
        })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// The number of its hosts, and for each type the fewest workers on a host that has any.
    pub(crate) fn size(&self) -> Result<(u32, [u32; 4])> {
        let ([chips, subs], threads) = (self.children, self.threads.len());
        let own = [chips, subs, threads, threads].map(|count| count as u32);
        self.hosts.as_ref().map_or(Ok((1, own)), |hosts| hosts.size())
    }

    /// Submits a task of the worker above, whose callable may be one of the engine's own.
    ///
    /// # Safety
    /// As for [`Engine::submit`].
    pub(crate) unsafe fn submit_relayed_task(&self, task: Task<'_>) -> Result<TaskId> {
        let CallableId(callable) = task.callable;
        // SAFETY: by the contract.
        unsafe {
            match Builtin::of(callable as u32) {
                Some(builtin) => self.submit_builtin(builtin, task),
                None => self.submit_any(task),
            }
        }
    }

    /// Why task `id`, whose callback has been called, did not succeed.
    pub(crate) fn fault_of(&self, TaskId(id): TaskId) -> Option<Fault> {
        self.failures.get(&self.table, id).map(|failure| failure.fault)
    }

    /// Lets later tasks use what task `id` has failed to write. False if it has not ended yet.
    pub(crate) fn forgive(&self, TaskId(id): TaskId) -> bool {
        let has_ended = self.table.has_ended(id);
        if has_ended {
            self.failures.forget(id);
        }
        has_ended
    }

    /// For a submitter that never waits: it has no more tasks for now, and collects what has ended.
    pub(crate) fn attend(&self) {
        self.threads.caller_leaves();
        self.collect(None, Collector::Waiter);
    }

    /// Notes that such a submitter is going to sleep.
    pub(crate) fn leave(&self) {
        self.pools.iter().for_each(|pool| pool.caller_leaves());
    }
}
