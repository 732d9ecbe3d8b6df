//! The engine: a task graph, with the threads, processes and memory that run it.
//!
//! [`Engine`] only holds its parts, and starts and stops them. Each part owns its state, and is given
//! the parts that it needs, which come after it in the struct. A front end calls the part that does
//! the work, as in `engine.waits.drain(None)`. Any thread may call any of them.

mod buffers;
mod call_sites;
mod chip_process;
mod completion;
mod config;
mod context;
mod courier;
mod executors;
mod hosts;
mod inspector;
mod job;
mod kernel_engine;
mod lifecycle;
mod lineage;
mod payloads;
mod reductions;
mod registry;
mod replay;
mod runner;
mod shards;
mod shared_loop;
mod start;
mod stop;
mod submitter;
mod supervisor;
mod task;
mod task_graph;
mod tokens;
mod waits;

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use self::buffers::Buffers;
pub use self::chip_process::ChipProcess;
pub(crate) use self::completion::taken_back;
use self::completion::{Completion, Timers};
pub use self::config::Config;
pub(crate) use self::courier::{Courier, Put};
use self::executors::Executors;
pub(crate) use self::hosts::{Findings, Hosts, IdleWorkers, Note, Question, Then};
use self::inspector::Inspector;
pub use self::job::Job;
pub(crate) use self::kernel_engine::start_kernel_engine;
use self::lifecycle::Lifecycle;
pub(crate) use self::lineage::{Position, Registrations};
use self::payloads::Payloads;
pub(crate) use self::reductions::register_reduction;
pub use self::registry::CallableId;
use self::registry::{Callable, Registry};
pub use self::replay::Graph;
use self::replay::{Captures, Launches};
use self::runner::Runner;
use self::start::Services;
use self::submitter::Submitter;
pub(crate) use self::submitter::{PlainTask, Timing};
pub use self::task::Task;
use self::task_graph::TaskGraph;
use self::tokens::Tokens;
use self::waits::Waits;
use crate::builtin::Builtin;
use crate::memory::{Arena, Results};
use crate::os::Region;
use crate::{Result, chip, os};

/// The owner of an [`Engine`]. Dropping it ends the engine.
pub struct Worker(Arc<Engine>);

/// The parts of a worker. `include/distworker/distworker.h` describes each call in full.
pub struct Engine {
    /// Turns PyPTO's payloads into tasks.
    pub(crate) payloads: Payloads,
    /// Counters, dumps and traces.
    pub(crate) inspector: Inspector,
    /// Checks tasks, and adds them to the graph or to a capture.
    pub(crate) submitter: Arc<Submitter>,
    /// Blocks a caller or a task until its goal is reached.
    pub(crate) waits: Arc<Waits>,
    /// Polls the tokens of thread tasks that finish later.
    pub(crate) tokens: Arc<Tokens>,
    /// Runs thread tasks.
    pub(crate) runner: Arc<Runner>,
    /// The arena and the results, with frees and scopes.
    pub(crate) buffers: Arc<Buffers>,
    /// Ends and cancels nodes, and sends on those that become ready.
    pub(crate) completion: Arc<Completion>,
    /// The functions that tasks can call.
    pub(crate) registry: Arc<Registry>,
    /// The threads, children and hosts that tasks are sent to.
    pub(crate) executors: Arc<Executors>,
    /// The nodes and their failures.
    pub(crate) graph: Arc<TaskGraph>,
    pub(crate) life: Arc<Lifecycle>,
    pub(crate) config: Arc<Config>,
    services: Services,
    /// The number that it shares with the workers above and below it; 0 if there are none.
    cluster_id: u64,
    /// The worker handle that its tasks are given.
    handle: OnceLock<ManuallyDrop<Worker>>,
    this: Weak<Engine>,
}

/// Makes the part `name`: with shared references to the parts `uses`, the given fields, and `own`
/// state that starts from its default.
macro_rules! part {
    ($name:ident { uses: $($part:ident),*; own: $($own:ident),* $(; $($field:ident: $value:expr),*)? }) => {
        $name { $($part: $part.clone(),)* $($own: Default::default(),)* $($($field: $value,)*)? }
    };
}

impl Worker {
    /// Makes a worker from a checked `config`, for its `position` among others.
    pub(crate) fn at(position: Position, config: Config) -> Result<Self> {
        os::watch_forks()?;
        let Position { hosts, cluster_id, first_host, memory, staging, is_topmost } = position;
        let (arena_bytes, result_bytes) =
            config.memory_bytes(|| os::default_region_bytes(config.spawn));
        let for_results = Results::region_bytes(result_bytes);
        let mut region =
            memory.map_or_else(|| Region::new("arena", for_results + arena_bytes), Ok)?;
        let results = Results::new(region.take(for_results), result_bytes);
        let arena = Arc::new(Arena::new(region, arena_bytes, is_topmost));
        // The threads of a worker with hosts run only the orchestrations that it is sent.
        let num_threads = if is_topmost && hosts.is_some() { 1 } else { config.threads() };
        let (config, waiters) = (Arc::new(config), Arc::default());
        let (hosts, memory) = ((hosts, first_host), (&*arena, staging));
        let (executors, injectors) =
            Executors::new(config.clone(), hosts, num_threads, memory, Arc::clone(&waiters))?;
        let executors = Arc::new(executors);
        let (addresses, window) = (arena.region().mapping_addresses(), config.window as usize);
        let graph = Arc::new(TaskGraph::new(addresses, injectors, window, waiters));
        let trace_prefix =
            (!config.is_internal).then(|| graph.tracer.start_from_environment()).flatten();
        Ok(Self(Arc::new_cyclic(|this: &Weak<Engine>| {
            let life = Arc::new(Lifecycle::new(this.clone()));
            let registry =
                Arc::new(Registry::new(life.clone(), executors.clone(), is_topmost, |it| {
                    builtin(this, it)
                }));
            let devices = completion::new_devices(&config, (&registry, &graph, &executors), &arena);
            let launches = part!(Launches {
                uses: graph, executors, arena, results;
                own: watched, inline_replays
            });
            let completion = Arc::new(part!(Completion {
                uses: life, registry, graph, executors, devices, arena;
                own: queue, failure_hook, trace_writer, retried, internal_nodes;
                launches: launches, timers: Timers::new(num_threads)
            }));
            let buffers = Arc::new(part!(Buffers {
                uses: life, completion, arena, results;
                own: scopes, stalled_on
            }));
            let runner = Arc::new(part!(Runner {
                uses: life, registry, graph, executors, completion, buffers;
                own: handles, thread_groups, exceptions;
                stack_bytes: config.thread_stack_bytes
            }));
            let tokens = Arc::new(part!(Tokens { uses: completion; own: state }));
            let waits = Arc::new(part!(Waits {
                uses: config, life, registry, graph, executors, completion, buffers, runner;
                own: wait_graph, interrupt_hook
            }));
            let captures = part!(Captures {
                uses: life, executors, completion, buffers, waits;
                own: open, count, graphs
            });
            let submitter = Arc::new(part!(Submitter {
                uses: config, life, registry, graph, executors, completion, buffers, waits;
                own: ;
                captures: captures
            }));
            let inspector = part!(Inspector {
                uses: life, registry, graph, executors, completion, buffers, waits;
                own: ;
                trace_prefix: trace_prefix
            });
            let payloads = part!(Payloads {
                uses: config, life, graph, executors, completion, buffers, waits, submitter;
                own: stored, local_chip, relays
            });
            part!(Engine {
                uses: submitter, waits, tokens, runner, buffers, completion, registry, executors, graph, life,
                    config, this;
                own: services, handle;
                payloads: payloads, inspector: inspector, cluster_id: cluster_id
            })
        })))
    }
}

/// One of the engine's own callables. Like a user's function, it is a client of the engine.
fn builtin(engine: &Weak<Engine>, builtin: Builtin) -> Callable {
    let engine = engine.clone();
    Callable::builtin(builtin, move |call| {
        let engine = || engine.upgrade().expect("an engine outlives its tasks");
        let outcome = match builtin {
            Builtin::Kernel => {
                chip::run_kernel(call);
                Ok(())
            }
            Builtin::Collective => submitter::run_collective(call),
            Builtin::Combine => reductions::combine(call),
            Builtin::Relay => engine().payloads.relay(call),
            _ => engine().payloads.use_local_chip(builtin, call),
        };
        outcome.map_err(|why| why.to_string())
    })
}

impl Deref for Worker {
    type Target = Engine;

    /// Inside a task on one of its hosts, a worker stands for the one that runs the task.
    #[inline]
    fn deref(&self) -> &Engine {
        if self.0.executors.hosts.is_none() { &self.0 } else { self.0.acting() }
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
    /// A reference that stays valid after the worker is dropped; its calls then give errors.
    pub fn share(&self) -> Arc<Engine> {
        self.this.upgrade().expect("an engine is only reached through its `Arc`")
    }

    /// What a wait must hold, since another thread may drop the worker meanwhile. A task needs nothing:
    /// its thread has a reference, and in a recursive program all cores would contend for the count.
    #[inline]
    pub(crate) fn keep_for_wait(&self) -> Option<Arc<Engine>> {
        self.life.context().task().is_none().then(|| self.share())
    }
}
