//! A worker as the child of another: what it inherits, and how it is given tasks.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::lifecycle::Lifecycle;
use super::start::Setup;
use super::{CallableId, Config, Courier, Engine, Hosts, Task, Worker};
use crate::Result;
use crate::builtin::Builtin;
use crate::call::Function;
use crate::exec::pool::Collector;
use crate::exec::process::{ForkHooks, Symbol};
use crate::graph::{Fault, Table, TaskId};
use crate::os::Region;
use crate::trace::Tracer;

/// A worker's place among those above and below it.
pub(crate) struct Position {
    pub(crate) hosts: Option<Box<dyn Hosts>>,
    /// See `Engine::cluster_id` and `Executors::first_host`.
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
    pub(crate) fn current<'a>() -> Option<&'a Worker> {
        let engine = Engine::innermost().filter(|engine| !engine.life.is_forked())?;
        // SAFETY: the engine lies in an `Arc`. This copy owns no count, and is never dropped.
        let alias = || ManuallyDrop::new(Worker(unsafe { Arc::from_raw(engine.this.as_ptr()) }));
        Some(engine.handle.get_or_init(alias))
    }
}

impl Engine {
    /// The engine that `life` is a part of.
    pub(super) fn of(life: &Lifecycle) -> Weak<Engine> {
        Arc::downgrade(&life.keep_alive().downcast().expect("its owner is an engine"))
    }

    /// The engine whose task or callback this thread is in. It must not be kept beyond the current
    /// call.
    fn innermost<'a>() -> Option<&'a Engine> {
        // SAFETY: the owner of a lifecycle is an engine, which outlives its tasks.
        Lifecycle::innermost().map(|life| unsafe { &*life.owner.as_ptr().cast() })
    }

    /// The worker below this one whose task the thread is in, or else this one.
    #[inline(never)]
    pub(super) fn acting(&self) -> &Engine {
        let is_below =
            |it: &&Engine| it.cluster_id == self.cluster_id && it.config.level < self.config.level;
        Self::innermost().filter(is_below).unwrap_or(self)
    }

    pub(super) fn export_registrations(&self) -> Registrations {
        let callables: Arc<[_]> = (self.registry.callables.iter())
            .inspect(|callable| callable.is_inherited.store(true, Relaxed))
            .map(|callable| (callable.name.clone(), callable.function, callable.symbol.clone()))
            .collect();
        self.registry.inherited.store(callables.len(), Relaxed);
        Registrations { callables, setup: self.services.setup.lock().clone() }
    }

    /// Takes over the callables and settings of the worker above. It has none of its own.
    pub(crate) fn inherit(&self, registrations: &Registrations) -> Result<()> {
        *self.services.setup.lock() = registrations.setup.clone();
        self.registry.from_above.store(registrations.callables.len(), Relaxed);
        registrations.callables.iter().try_for_each(|(name, function, symbol)| {
            self.registry.add_callable(name, *function, symbol.clone(), None).map(drop)
        })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn table(&self) -> &Table {
        &self.graph.table
    }

    pub(crate) fn tracer(&self) -> &Tracer {
        &self.graph.tracer
    }

    /// Submits a task of the worker above, whose callable may be one of the engine's own.
    ///
    /// # Safety
    /// As for `Submitter::submit`.
    pub(crate) unsafe fn submit_relayed_task(&self, task: Task<'_>) -> Result<TaskId> {
        let CallableId(callable) = task.callable;
        // SAFETY: by the contract.
        unsafe {
            match Builtin::of(callable as u32) {
                Some(builtin) => self.submitter.submit_builtin(builtin, task),
                None => self.submitter.submit(task),
            }
        }
    }

    /// Why task `id`, whose callback has been called, did not succeed.
    pub(crate) fn fault_of(&self, TaskId(id): TaskId) -> Option<Fault> {
        self.graph.failures.get(&self.graph.table, id).map(|failure| failure.fault)
    }

    /// Lets later tasks use what task `id` has failed to write. False if it has not ended yet.
    pub(crate) fn forgive(&self, TaskId(id): TaskId) -> bool {
        let has_ended = self.graph.table.has_ended(id);
        if has_ended {
            self.graph.failures.forget(id);
        }
        has_ended
    }

    /// For a submitter that never waits: it has no more tasks for now, and collects what has ended.
    pub(crate) fn attend(&self) {
        self.executors.threads.end_stream(self.graph.shards.home());
        self.executors.threads.caller_leaves();
        self.completion.collect(None, Collector::Waiter);
    }

    pub(crate) fn has_hosts(&self) -> bool {
        self.executors.hosts.is_some()
    }

    pub(crate) fn has_failed(&self, id: u64) -> bool {
        self.graph.failures.get(&self.graph.table, id).is_some()
    }
}
