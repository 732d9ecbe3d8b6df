//! Starting a worker: first the children, before the library has a thread, and then the threads.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use super::lifecycle::Stage;
use super::supervisor::Supervisor;
use super::{CallableId, Courier, Engine};
use crate::call::Function;
use crate::chip::Recipe;
use crate::clock::{self, NEVER};
use crate::error::{ensure, error};
use crate::exec::devices::Opener;
use crate::exec::pool::Policy;
use crate::exec::process::{
    CallableEntry, ChildSpec, Event, ForkHooks, Plan, ProcessTree, Start, Symbol,
};
use crate::graph::{Kind, TaskId};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result, WorkerType, log, os};

/// The supervisor runs completion callbacks, which are user code.
const SUPERVISOR_STACK_BYTES: usize = 2 << 20;

/// What may be set between `new` and `init`.
#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub(super) fork_hooks: ForkHooks,
    start_hook: Option<CallableId>,
    pub(super) stop_hook: Option<CallableId>,
    pub(super) courier: Option<Arc<dyn Courier>>,
    /// How the chips' devices are opened, and `DistDeviceMemory.max_bytes`.
    device_memory: Option<(Option<Opener>, usize)>,
    affinities: Vec<(WorkerType, u32, Vec<u32>)>,
}

/// What `init` is given and starts, besides the pool threads, and `close` ends.
#[derive(Default)]
pub(crate) struct Services {
    pub(super) setup: Mutex<Setup>,
    pub(super) processes: Mutex<Option<Arc<ProcessTree>>>,
    /// Events of the process tree that the supervisor has not handled yet.
    pub(super) news: Arc<Mutex<Vec<Event>>>,
    pub(super) supervisor: Mutex<Option<JoinHandle<()>>>,
    /// Whether the chip of a level 2 worker has been started.
    pub(super) has_local_chip: AtomicBool,
}

impl Setup {
    fn cpus_of(&self, worker_type: WorkerType, index: u32) -> Option<Vec<u32>> {
        let latest = self
            .affinities
            .iter()
            .rfind(|(kind, number, _)| (*kind, *number) == (worker_type, index));
        latest.map(|(.., cpus)| cpus.clone())
    }
}

impl Engine {
    fn change_setup<R>(&self, change: impl FnOnce(&mut Setup) -> R) -> Result<R> {
        self.life.check_usable()?;
        let mut setup = self.services.setup.lock();
        ensure!(self.life.is(Stage::Created), "this has to be set before init");
        Ok(change(&mut setup))
    }

    /// Sets what runs around each fork.
    ///
    /// # Safety
    /// The hooks may be called with their `user`, in this process and in its forks.
    pub unsafe fn set_fork_hooks(&self, hooks: ForkHooks) -> Result<()> {
        self.change_setup(|setup| setup.fork_hooks = hooks)
    }

    /// Names the callables that each child runs before its first task and after its last.
    pub fn set_child_hooks(
        &self,
        start: Option<CallableId>,
        stop: Option<CallableId>,
    ) -> Result<()> {
        start.iter().chain(&stop).try_for_each(|&id| self.registry.callable(id).map(drop))?;
        self.change_setup(|setup| (setup.start_hook, setup.stop_hook) = (start, stop))
    }

    /// Sets what is told of each node that fails, dies or times out, with its parameters. It runs
    /// as a completion callback does.
    pub fn set_failure_hook(
        &self,
        hook: impl Fn(TaskId, &Error, &[u8]) + Send + Sync + 'static,
    ) -> Result<()> {
        self.change_setup(|_| *self.completion.failure_hook.lock() = Some(Arc::new(hook)))
    }

    pub(crate) fn set_courier(&self, courier: Arc<dyn Courier>) -> Result<()> {
        self.registry.callable(courier.callable())?;
        self.change_setup(|setup| {
            ensure!(setup.courier.is_none(), "the worker has a courier already");
            setup.courier = Some(courier);
            Ok(())
        })?
    }

    /// Says how each chip opens the memory of its device: by `open`, which is given `params`.
    ///
    /// # Safety
    /// As for `Registry::register_raw`.
    pub(crate) unsafe fn set_device_memory(
        &self,
        open: Option<Function>,
        params: &[u8],
        max_bytes: usize,
    ) -> Result<()> {
        self.change_setup(|setup| {
            ensure!(
                setup.device_memory.is_none(),
                "the worker's device memory has been set already"
            );
            let register = |function| {
                let id = self.registry.add_callable("open device", function, None, None);
                let params = params.into();
                id.map(|id| Opener { callable: id.0 as u32, function, params, is_explicit: true })
            };
            setup.device_memory = Some((open.map(register).transpose()?, max_bytes));
            Ok(())
        })?
    }

    /// Confines one chip, sub worker or thread to `cpus`; none means no confinement.
    pub fn set_affinity(&self, worker_type: WorkerType, index: u32, cpus: &[u32]) -> Result<()> {
        let (worker_type, count) = match worker_type {
            WorkerType::Chip if self.config.level == 2 => (WorkerType::Thread, 1),
            WorkerType::Thread => (worker_type, self.config.threads()),
            WorkerType::Chip => (worker_type, self.config.device_ids.len()),
            WorkerType::Sub => (worker_type, self.config.num_sub_workers as usize),
            WorkerType::Dist => (worker_type, 0),
        };
        ensure!(
            (index as usize) < count,
            "`worker_index` is {index}, but the worker has {count} of type {worker_type}"
        );
        self.change_setup(|setup| setup.affinities.push((worker_type, index, cpus.to_vec())))
    }

    /// Starts the children and the threads, and returns when all are ready. After a failure none of
    /// them is left.
    pub fn init(&self) -> Result<()> {
        self.life.check_usable()?;
        ensure!(self.life.begin_start(), "the worker has been started already");
        let setup = self.services.setup.lock().clone();
        let started = self.start(&setup);
        match started {
            Ok(()) => log::info!(
                "started {} threads, {} chips and {} sub workers",
                self.executors.threads.len(),
                self.executors.children[Kind::Chip as usize],
                self.executors.children[Kind::Sub as usize]
            ),
            Err(_) => self.stop_services(Stage::Created, 0),
        }
        if self.config.exit_when_served
            && started.as_ref().is_err_and(|end| end.kind() == ErrorKind::Served)
        {
            std::process::exit(0);
        }
        started
    }

    fn start(&self, setup: &Setup) -> Result<()> {
        let has_chips = self.config.level == 2 || self.executors.children[Kind::Chip as usize] != 0;
        let chip = has_chips.then(|| self.config.chip_platform().recipe()).transpose()?;
        let forks = self.executors.children != [0, 0] || self.executors.hosts.is_some();
        *self.registry.code_at_init.lock() = forks.then(os::LoadedCode::now);
        if let Some((opener, max_bytes)) = &setup.device_memory {
            self.completion.devices.set_max_bytes(*max_bytes);
            let _ = opener.clone().map(|opener| self.completion.devices.opener().set(opener));
        }
        if self.executors.children != [0, 0] {
            self.start_children(setup, chip)?;
        }
        if let Some(hosts) = &self.executors.hosts {
            hosts.start(&self.share(), self.export_registrations())?;
        }
        self.payloads.start_relays()?;
        // While the children start.
        for index in 0..self.executors.threads.len() as u32 {
            let cpus = setup.cpus_of(WorkerType::Thread, index).unwrap_or_default();
            self.runner.spawn_thread(&mut self.runner.handles.lock(), cpus)?;
        }
        self.await_children()?;
        let engine = self.share();
        *self.services.supervisor.lock() =
            Some(os::spawn_thread("dw-supervisor", SUPERVISOR_STACK_BYTES, move || {
                let Engine { completion, inspector, services, config, .. } = &*engine;
                Supervisor { completion, inspector, news: &services.news, stall: config.stall }
                    .run()
            })?);
        if self.config.level == 2 {
            let explain = |step: &str, error: Error| match error.kind() {
                ErrorKind::Timeout => {
                    error.within("the chip was not ready in time (`init_timeout_ms`)")
                }
                _ => error!(WorkerDied, "the chip could not start: {step}{error}"),
            };
            self.payloads.switch_local_chip(true).map_err(|error| explain("", error))?;
            let hook = setup
                .start_hook
                .map(|it| self.payloads.run_local_hook(it, self.config.init_timeout));
            hook.transpose().map_err(|error| explain("its start hook, ", error))?;
            self.services.has_local_chip.store(true, Relaxed);
        }
        self.life.enter(Stage::Running);
        Ok(())
    }

    fn start_children(&self, setup: &Setup, chip: Option<Recipe>) -> Result<()> {
        let config = &self.config;
        let callables: Vec<_> = (self.registry.callables.iter())
            .map(|callable| {
                let symbol = config
                    .spawn
                    .then(|| callable.symbol.clone().or_else(|| Symbol::of(&callable.function)))
                    .flatten();
                callable.is_inherited.store(!config.spawn || symbol.is_some(), Relaxed);
                CallableEntry { function: callable.function, symbol }
            })
            .collect();
        self.registry.inherited.store(callables.len(), Relaxed);
        let open = self.completion.devices.opener().get().map(|it| CallableId(it.callable as i32));
        for hook in [setup.start_hook, setup.stop_hook, open].into_iter().flatten() {
            let callable = self.registry.callable(hook)?;
            if !callable.is_inherited.load(Relaxed) {
                return Err(self.registry.not_inherited(hook, &callable.name));
            }
        }
        let places: Vec<_> = self.executors.child_places().collect();
        let mailboxes: Vec<_> =
            (0..places.len()).map(|child| self.executors.control.reset_mailbox(child)).collect();
        let spec = |&place: &crate::call::Place| ChildSpec {
            place,
            cpus: setup.cpus_of(place.worker_type, place.index).unwrap_or_default(),
        };
        let processes = Arc::new(ProcessTree::launch(Plan {
            start: match config.spawn {
                true => Start::Spawn {
                    program: config.child_program.clone(),
                    arguments: config.child_arguments.clone(),
                },
                false => Start::Fork(setup.fork_hooks),
            },
            children: places.iter().map(spec).collect(),
            callables,
            start_hook: setup.start_hook.map(|hook| hook.0 as u32),
            stop_hook: setup.stop_hook.map(|hook| hook.0 as u32),
            control: &self.executors.control,
            arena: &self.buffers.arena.region().whole(),
            staging: self.executors.staging.region(),
            spin_budget: self.executors.spin_budget,
            check_writes: config.checks_writes(),
            chip,
        })?);
        *self.services.processes.lock() = Some(processes.clone());
        let policy = Policy {
            init_timeout: clock::nanos(config.init_timeout),
            grace: clock::nanos(config.grace),
            max_tasks_per_child: config.max_tasks_per_child.unwrap_or(NEVER),
            cpus: self.executors.cpus,
        };
        let mut children = places
            .into_iter()
            .zip(mailboxes)
            .enumerate()
            .map(|(child, (place, mailbox))| (child, place, mailbox));
        for (pool, count) in self.executors.pools.iter().zip(self.executors.children) {
            pool.open(children.by_ref().take(count), policy, &processes, &self.graph.tracer);
        }
        let (news, control) = (self.services.news.clone(), self.executors.control.clone());
        processes.watch(Box::new(move |event| {
            news.lock().push(event);
            control.doorbell().ring();
        }))
    }

    fn await_children(&self) -> Result<()> {
        let deadline = clock::now().saturating_add(clock::nanos(self.config.init_timeout));
        loop {
            let (rings, now) = (self.executors.control.doorbell().count(), clock::now());
            let news = self.services.news.lock();
            let dead = news.iter().find_map(|event| match event {
                Event::Exited { index, how } => Some((*index, how.as_str())),
                Event::ForkServerLost { .. } => None,
            });
            if self.executors.pools.iter().try_fold(true, |ready, pool| {
                Ok::<_, Error>(pool.check_start(now, dead)? && ready)
            })? {
                return Ok(());
            }
            drop(news);
            self.executors.control.doorbell().wait(rings, clock::until(deadline));
        }
    }
}
