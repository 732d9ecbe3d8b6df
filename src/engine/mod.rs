//! The worker: the graph, the threads, the pools and the memory, put together.

mod blocking;
mod cancel;
mod chip_process;
mod collectives;
mod completion_batch;
mod completion_queue;
mod config;
mod courier;
mod describe;
mod dump;
mod events;
mod fast_path;
mod frame;
mod goal;
mod helping;
mod hosts;
mod inline_replay;
mod inspect;
mod job;
mod kernel_engine;
mod lineage;
mod memory;
mod payloads;
mod registry;
mod relay;
mod replay;
mod results;
mod run;
mod start;
mod stop;
mod submit;
mod supervisor;
mod task;
mod timers;
mod wait;
mod wait_graph;
mod withdraw;

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use crossbeam_utils::CachePadded;

pub use self::chip_process::ChipProcess;
pub use self::config::Config;
pub(crate) use self::courier::{Courier, Put};
#[cfg(feature = "capi")]
pub(crate) use self::fast_path::Plain;
pub use self::hosts::Residence;
pub(crate) use self::hosts::{Findings, Hosts, IdleWorkers, Note, Question, Then};
pub use self::job::Job;
pub(crate) use self::kernel_engine::start_kernel_engine;
pub(crate) use self::lineage::{Position, Registrations};
pub use self::registry::CallableId;
pub use self::replay::{Graph, ParamUpdate};
pub use self::task::{Args, Task};
pub(crate) use self::withdraw::taken_back;
use crate::collective::ThreadGroups;
use crate::error::error;
use crate::exec::pool::Pool;
use crate::exec::process::{ControlRegion, Event, ProcessTree};
use crate::exec::threads::{InjectorWriter, Threads, WaitQueue};
use crate::graph::{AppendVec, Domain, Failures, Table};
use crate::memory::{Arena, Results, Staging};
use crate::os::Region;
use crate::spin::SpinBudget;
use crate::sync::Mutex;
use crate::trace::{TraceWriter, Tracer};
use crate::{Error, Result, os};

/// The owner of an [`Engine`], which has the methods. Dropping it ends the engine.
pub struct Worker(Arc<Engine>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Created,
    Starting,
    Running,
    Closing,
    Closed,
}

/// What callers outside any task share, under one lock.
struct Root {
    domain: Domain,
    injector: InjectorWriter,
    trace_writer: TraceWriter,
}

/// The processes and threads that `init` starts and `close` ends.
#[derive(Default)]
struct Services {
    processes: Option<Arc<ProcessTree>>,
    supervisor: Option<JoinHandle<()>>,
    threads: Vec<JoinHandle<()>>,
    /// Whether the chip of a level 2 worker has been started.
    has_local_chip: bool,
}

/// A task graph, with the threads, processes and memory that run it. Any thread may call any
/// method; `include/distworker/distworker.h` describes each in full.
pub struct Engine {
    config: Config,
    /// Where its tasks go, from level 4 on.
    hosts: Option<Box<dyn Hosts>>,
    /// The number that it shares with the workers above and below it; 0 if there are none.
    cluster_id: u64,
    /// The number of its first host, among those of the topmost worker.
    first_host: u32,
    /// The worker handle that its tasks are given.
    handle: OnceLock<ManuallyDrop<Worker>>,
    cpus: usize,
    /// The numbers of chips and of sub workers that are processes.
    children: [usize; 2],
    spin_budget: SpinBudget,
    fork_generation: u32,
    /// No other worker of this process has had the same.
    serial: u64,
    stage: AtomicU8,
    this: Weak<Engine>,

    callables: AppendVec<registry::Callable>,
    /// How many of them the children know.
    inherited: AtomicUsize,
    setup: Mutex<start::Setup>,
    payloads: payloads::Payloads,
    failure_hook: Mutex<Option<Arc<start::FailureHook>>>,

    table: Table,
    failures: CachePadded<Failures>,
    root: CachePadded<Mutex<Root>>,
    threads: Threads<run::Local>,
    pools: [CachePadded<Pool>; 2],
    waiters: CachePadded<WaitQueue>,
    wait_graph: wait_graph::WaitGraph,
    interrupt_hook: OnceLock<helping::InterruptHook>,
    thread_groups: ThreadGroups,
    /// The pool threads that are blocked inside a task.
    blocked: AtomicUsize,
    /// Whether a group of threads has ever been pinned.
    has_pinned_gangs: AtomicBool,

    arena: Arena,
    staging: Staging,
    results: Arc<Results>,
    scopes: Mutex<memory::Scopes>,
    captures: replay::Captures,
    inline_replays: Mutex<inline_replay::InlineReplays>,

    control: Arc<ControlRegion>,
    /// Events of the process tree that the supervisor has not handled yet.
    news: Arc<Mutex<Vec<Event>>>,
    timers: timers::Timers,
    completion_queue: completion_queue::CompletionQueue,
    services: Mutex<Services>,

    tracer: Arc<Tracer>,
    /// The trace writer of the threads that have no permit.
    trace_writer: Mutex<TraceWriter>,
    trace_prefix: Option<PathBuf>,
    /// Nodes that users did not submit.
    uncounted: AtomicU64,
    retried: AtomicU64,
}

impl Worker {
    /// Makes a worker from a checked `config`, for its `position` among others.
    pub(crate) fn at(position: Position, config: Config) -> Result<Self> {
        os::watch_forks()?;
        let Position { hosts, cluster_id, first_host, memory, staging, is_topmost } = position;
        let cpus = os::cpus();
        let children = match config.level {
            2 => [0, config.num_sub_workers as usize],
            3 => [config.device_ids.len(), config.num_sub_workers as usize],
            _ => [0, 0],
        };
        let num_children = children[0] + children[1];
        let default_bytes = std::cell::LazyCell::new(os::default_region_bytes);
        let (arena_bytes, result_bytes) = config.memory_bytes(|| *default_bytes);
        let for_results = Results::region_bytes(result_bytes);
        let mut region =
            memory.map_or_else(|| Region::new("arena", for_results + arena_bytes), Ok)?;
        let results = Results::new(region.take(for_results), result_bytes);
        let arena = Arena::new(region, arena_bytes, is_topmost);
        let staging = match staging {
            Some(region) => region,
            None if num_children == 0 => Region::new("staging", 1)?,
            None => Region::new("staging", config.staging_bytes.unwrap_or_else(|| *default_bytes))?,
        };
        let on_hosts = hosts.as_ref().map_or(0, |hosts| hosts.staged_at_once());
        let control = ControlRegion::new(num_children)?;
        let workers = [children[0], children[1], on_hosts];
        let staging = Staging::new(staging, arena.region(), workers, control.alarm());
        if config.spawn && num_children != 0 {
            // Here, since a region cannot be given its file later, however often `init` is tried.
            for region in [arena.region(), staging.region(), control.region()] {
                region
                    .file()
                    .map_err(|why| why.within("spawn mode needs shared memory with a file"))?;
            }
        }
        // The threads of a worker with hosts run only the orchestrations that it is sent.
        let num_threads = if is_topmost && hosts.is_some() { 1 } else { config.threads() };
        let (threads, injector) = Threads::new(num_threads, cpus, control.alarm());
        let tracer = Arc::<Tracer>::default();
        let trace_prefix = (!config.is_internal).then(|| tracer.start_from_environment()).flatten();
        Ok(Self(Arc::new_cyclic(|this| Engine {
            config,
            hosts,
            cluster_id,
            first_host,
            handle: OnceLock::new(),
            cpus,
            children,
            spin_budget: SpinBudget::for_load(num_children, cpus),
            fork_generation: os::fork_generation(),
            serial: frame::new_key(),
            stage: AtomicU8::new(Stage::Created as u8),
            this: this.clone(),
            callables: AppendVec::new(crate::limits::MAX_CALLABLES, "callables"),
            inherited: AtomicUsize::new(0),
            setup: Mutex::default(),
            payloads: payloads::Payloads::new(this),
            failure_hook: Mutex::default(),
            table: Table::new(),
            failures: CachePadded::new(Failures::new(arena.region().mapping_addresses())),
            root: CachePadded::new(Mutex::new(Root {
                domain: Domain::default(),
                injector,
                trace_writer: TraceWriter::default(),
            })),
            threads,
            pools: [(); 2].map(|()| CachePadded::new(Pool::new())),
            waiters: CachePadded::default(),
            wait_graph: wait_graph::WaitGraph::default(),
            interrupt_hook: OnceLock::new(),
            thread_groups: ThreadGroups::default(),
            blocked: AtomicUsize::new(0),
            has_pinned_gangs: AtomicBool::new(false),
            arena,
            staging,
            results,
            scopes: Mutex::default(),
            captures: replay::Captures::default(),
            inline_replays: Mutex::default(),
            control,
            news: Arc::default(),
            timers: timers::Timers::default(),
            completion_queue: completion_queue::CompletionQueue::default(),
            services: Mutex::default(),
            trace_prefix,
            tracer,
            trace_writer: Mutex::default(),
            uncounted: AtomicU64::new(0),
            retried: AtomicU64::new(0),
        })))
    }

    /// A reference that stays valid after the worker is dropped; its calls then give errors.
    pub fn share(&self) -> Arc<Engine> {
        self.this.upgrade().expect("it has an owner")
    }
}

impl Deref for Worker {
    type Target = Engine;

    /// Inside a task on one of its hosts, a worker stands for the one that runs the task.
    #[inline(always)]
    fn deref(&self) -> &Engine {
        if self.0.hosts.is_none() { &self.0 } else { self.0.acting() }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        match self.may_close() {
            true => self.0.close(),
            // The memory and descriptors are still in use, by a task or by the original process.
            false => std::mem::forget(self.0.clone()),
        }
    }
}

impl Engine {
    #[inline]
    fn is(&self, stage: Stage) -> bool {
        self.stage.load(Acquire) == stage as u8
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.fork_generation != os::fork_generation()
    }

    /// Refuses a copy of the worker in a forked process, where no thread serves it and any lock
    /// may be held.
    #[inline]
    fn check_usable(&self) -> Result<()> {
        if self.is_forked() || self.is(Stage::Closed) { Err(self.refusal()) } else { Ok(()) }
    }

    #[inline]
    fn check_running(&self) -> Result<()> {
        if self.is_forked() || !self.is(Stage::Running) { Err(self.refusal()) } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.is_forked() {
            error!(
                InvalidArgument,
                "the worker belongs to another process; a child or a forked copy cannot use it"
            )
        } else if self.is(Stage::Closing) || self.is(Stage::Closed) {
            error!(Cancelled, "the worker is being destroyed")
        } else {
            error!(
                InvalidArgument,
                "the worker has not been started; call `dist_worker_init` first"
            )
        }
    }
}
