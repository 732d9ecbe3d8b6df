//! Starting a worker: first the children, before the library has a thread, and then the threads.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::frame::Context;
use super::run::Parker;
use super::task::{CheckedTask, Task};
use super::{CallableId, Courier, Engine, Services, Stage};
use crate::chip::Recipe;
use crate::clock::{self, NEVER};
use crate::error::{ensure, error};
use crate::exec::pool::Policy;
use crate::exec::process::{
    CallableEntry, ChildSpec, Event, ForkHooks, Plan, ProcessTree, Start, Symbol,
};
use crate::graph::{Kind, Options, TaskId};
use crate::{Error, ErrorKind, Result, WorkerType, log, os};

/// The supervisor runs completion callbacks, which are user code.
const SUPERVISOR_STACK_BYTES: usize = 2 << 20;

pub(super) type FailureHook = dyn Fn(TaskId, &Error, &[u8]) + Send + Sync;

/// What may be set between `new` and `init`.
#[derive(Clone, Default)]
pub(super) struct Setup {
    pub(super) fork_hooks: ForkHooks,
    start_hook: Option<CallableId>,
    pub(super) stop_hook: Option<CallableId>,
    pub(super) courier: Option<Arc<dyn Courier>>,
    affinities: Vec<(WorkerType, u32, Vec<u32>)>,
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
        self.check_usable()?;
        let mut setup = self.setup.lock();
        ensure!(self.is(Stage::Created), "this has to be set before init");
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
        start.iter().chain(&stop).try_for_each(|&id| self.callable(id).map(drop))?;
        self.change_setup(|setup| (setup.start_hook, setup.stop_hook) = (start, stop))
    }

    /// Sets what is told of each node that fails, dies or times out, with its parameters. It runs
    /// as a completion callback does.
    pub fn set_failure_hook(
        &self,
        hook: impl Fn(TaskId, &Error, &[u8]) + Send + Sync + 'static,
    ) -> Result<()> {
        self.change_setup(|_| *self.failure_hook.lock() = Some(Arc::new(hook)))
    }

    pub(crate) fn set_courier(&self, courier: Arc<dyn Courier>) -> Result<()> {
        self.callable(courier.callable())?;
        self.change_setup(|setup| {
            ensure!(setup.courier.is_none(), "the worker has a courier already");
            setup.courier = Some(courier);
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
        self.check_usable()?;
        let is_first = self
            .stage
            .compare_exchange(Stage::Created as u8, Stage::Starting as u8, AcqRel, Acquire)
            .is_ok();
        ensure!(is_first, "the worker has been started already");
        let setup = self.setup.lock().clone();
        let started = self.start(&setup);
        match started {
            Ok(()) => log::info!(
                "started {} threads, {} chips and {} sub workers",
                self.threads.len(),
                self.children[Kind::Chip as usize],
                self.children[Kind::Sub as usize]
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
        let has_chips = self.config.level == 2 || self.children[Kind::Chip as usize] != 0;
        let chip = has_chips.then(|| self.config.chip_platform().recipe()).transpose()?;
        if self.children != [0, 0] {
            self.start_children(setup, chip)?;
        }
        if let Some(hosts) = &self.hosts {
            hosts.start(&self.share(), self.export_registrations())?;
        }
        self.start_relays()?;
        // While the children start.
        let mut services = self.services.lock();
        for index in 0..self.threads.len() as u32 {
            self.spawn_pool_thread(
                &mut services,
                setup.cpus_of(WorkerType::Thread, index).unwrap_or_default(),
            )?;
        }
        drop(services);
        self.await_children()?;
        let engine = self.share();
        self.services.lock().supervisor =
            Some(os::spawn_thread("dw-supervisor", SUPERVISOR_STACK_BYTES, move || {
                engine.supervise()
            })?);
        if self.config.level == 2 {
            self.switch_local_chip(true).map_err(|error| match error.kind() {
                ErrorKind::Timeout => {
                    error.within("the chip was not ready in time (`init_timeout_ms`)")
                }
                _ => error!(WorkerDied, "the chip could not start: {error}"),
            })?;
            let hook = setup
                .start_hook
                .map_or(Ok(()), |hook| self.run_local_hook(hook, self.config.init_timeout));
            hook.map_err(|error| match error.kind() {
                ErrorKind::Timeout => {
                    error.within("the chip was not ready in time (`init_timeout_ms`)")
                }
                _ => error!(WorkerDied, "the chip could not start: its start hook, {error}"),
            })?;
            self.services.lock().has_local_chip = true;
        }
        self.stage.store(Stage::Running as u8, Release);
        Ok(())
    }

    fn share(&self) -> Arc<Engine> {
        self.this.upgrade().expect("an engine is only reached through its `Arc`")
    }

    fn start_children(&self, setup: &Setup, chip: Option<Recipe>) -> Result<()> {
        let config = &self.config;
        let callables: Vec<_> = (self.callables.iter())
            .map(|callable| {
                let symbol = config
                    .spawn
                    .then(|| callable.symbol.clone().or_else(|| Symbol::of(&callable.function)))
                    .flatten();
                callable.is_inherited.store(!config.spawn || symbol.is_some(), Relaxed);
                CallableEntry { function: callable.function, symbol }
            })
            .collect();
        self.inherited.store(callables.len(), Relaxed);
        for &hook in setup.start_hook.iter().chain(&setup.stop_hook) {
            let callable = self.callable(hook)?;
            if !callable.is_inherited.load(Relaxed) {
                return Err(self.not_inherited(hook, &callable.name));
            }
        }
        let places: Vec<_> = self.child_places().collect();
        let mailboxes: Vec<_> =
            (0..places.len()).map(|child| self.control.reset_mailbox(child)).collect();
        let spec = |&place: &crate::call::Place| ChildSpec {
            place,
            cpus: setup.cpus_of(place.worker_type, place.index).unwrap_or_default(),
        };
        let asked = std::env::var_os("DISTWORKER_CHECK_WRITES")
            .is_some_and(|value| !value.is_empty() && value != "0");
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
            control: &self.control,
            arena: &self.arena.region().whole(),
            staging: self.staging.region(),
            spin_budget: self.spin_budget,
            check_writes: config.check_writes || asked,
            chip,
        })?);
        self.services.lock().processes = Some(processes.clone());
        let policy = Policy {
            init_timeout: clock::nanos(config.init_timeout),
            grace: clock::nanos(config.grace),
            max_tasks_per_child: config.max_tasks_per_child.unwrap_or(NEVER),
            cpus: self.cpus,
        };
        let mut children = places
            .into_iter()
            .zip(mailboxes)
            .enumerate()
            .map(|(child, (place, mailbox))| (child, place, mailbox));
        for (pool, count) in self.pools.iter().zip(self.children) {
            pool.open(
                children.by_ref().take(count),
                policy,
                &processes,
                &self.control,
                &self.tracer,
            );
        }
        let (news, control) = (self.news.clone(), self.control.clone());
        processes.watch(Box::new(move |event| {
            news.lock().push(event);
            control.doorbell().ring();
        }))
    }

    fn await_children(&self) -> Result<()> {
        let deadline = clock::now().saturating_add(clock::nanos(self.config.init_timeout));
        loop {
            let (rings, now) = (self.control.doorbell().count(), clock::now());
            let news = self.news.lock();
            let dead = news.iter().find_map(|event| match event {
                Event::Exited { index, how } => Some((*index, how.as_str())),
                Event::ForkServerLost { .. } => None,
            });
            if self.pools.iter().try_fold(true, |ready, pool| {
                Ok::<_, Error>(pool.check_start(now, dead)? && ready)
            })? {
                return Ok(());
            }
            drop(news);
            self.control.doorbell().wait(rings, clock::until(deadline));
        }
    }

    /// Starts one more pool thread.
    pub(super) fn spawn_pool_thread(&self, services: &mut Services, cpus: Vec<u32>) -> Result<()> {
        let index = services.threads.len();
        let (engine, parker) = (self.share(), Parker::new(index));
        let (report, pinned) = (!cpus.is_empty()).then(mpsc::channel).unzip();
        let own = parker.clone();
        services.threads.push(os::spawn_thread(
            &format!("dw-thread-{index}"),
            self.config.thread_stack_bytes,
            move || {
                report.map(|report| report.send(os::pin_to_cpus(&cpus)));
                engine.serve(&own);
            },
        )?);
        self.threads.park(&parker, None);
        let pinned = pinned.and_then(|pinned| pinned.recv().ok()).unwrap_or(Ok(()));
        pinned.map_err(|error| error.within(format_args!("thread {index}")))
    }

    /// Runs a hook of a level 2 worker's chip on that chip's thread. No other task is unfinished.
    pub(super) fn run_local_hook(&self, hook: CallableId, limit: Duration) -> Result<()> {
        let checked = CheckedTask::new(
            Kind::LocalChip,
            hook.0 as u32,
            Options { pin: Some(0), ..Options::NONE },
        );
        self.uncounted.fetch_add(1, Relaxed);
        let id = self.add(Context::Guest, checked, &mut Task::default())?;
        let outcome = self.wait(id, Some(limit));
        self.failures.forget(id.0);
        outcome.map_err(|error| match error.kind() {
            ErrorKind::NotReady => {
                self.cancel(id).err().unwrap_or(error!(Timeout, "its hook did not return"))
            }
            _ => error,
        })
    }
}
