//! Levels 4 to 6: a worker whose children are workers of the level below.
//!
//! The worker keeps the graph, as at any level. One thread, the [`coordinator`], takes the ready
//! tasks. Its [`scheduler`] chooses a child for each, orders the transfers of its data and sends it.
//! At the other end an [`agent`] submits it to an ordinary worker.
//!
//! ```text
//!   graph -- coordinator --+-- agent -- child 0             in this thread, on the caller's memory
//!                          +-- rings -- agent -- child 1    a process here, which shares the arena
//!                          '-- ranks -- agent -- child 2    an MPI rank, which works on copies
//! ```
//!
//! A child of level 4 or 5 has a coordinator of its own. The children after the first are either
//! all processes of this machine or all ranks.
//!
//! The caller's memory is called *home*. A *write-back* brings what tasks have written on other
//! ranks there. A task's *remote id* is its id in the worker that sent it.

mod agent;
mod bootstrap;
mod coordinator;
mod copies;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod id_map;
mod in_flight;
mod launcher;
mod link;
mod load;
mod mapping;
mod mover;
mod outcomes;
mod placement;
mod ranks;
mod rebalance;
mod results;
mod rings;
mod scheduler;
mod serve;
mod stats;
mod successors;
mod tree;
mod wire;
mod zones;

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustc_hash::FxBuildHasher;

use self::coordinator::Coordinator;
use self::link::{Inbox, SharedWaiters};
use self::mapping::{Share, SharedMapping};
use self::tree::Subtree;
use crate::engine::{Hosts, Note, Position, Registrations, Worker};
use crate::error::{ensure, error};
use crate::limits::{MAX_WINDOW, MAX_WORKERS};
use crate::mpi::{self, Session};
use crate::os::{self, Region};
use crate::sync::Mutex;
use crate::{Config, Engine, Error, Result};

/// The coordinator runs completion callbacks, which are user code.
const COORDINATOR_STACK_BYTES: usize = 2 << 20;

/// What other threads tell the coordinator.
enum ToCoordinator {
    Note(Note),
    /// The process of this child has ended, and the error says how.
    Lost(usize, Error),
    Stop,
}

/// What the coordinator shares with the worker's other threads.
struct Shared {
    inbox: Inbox<ToCoordinator>,
    /// Whether the caller's buffers hold the results of all tasks that have ended.
    is_written_back: AtomicBool,
    /// The workers as `Hosts::size` and `Hosts::workers_by_host` give them.
    workers: OnceLock<([u32; 4], Vec<[u32; 4]>)>,
    /// Why no task can run any more.
    broken: OnceLock<Error>,
}

/// What all workers below the top are made from.
#[derive(Clone)]
struct ChildConfig {
    config: Config,
    cluster_id: u64,
    registrations: Registrations,
    /// `None` unless the hosts are ranks.
    session: Option<Arc<Session>>,
    early_host: EarlyHost,
}

/// A rank starts its worker of level 3 before it starts MPI. The worker, or the error of its start,
/// waits here until the worker above takes it as a child.
type EarlyHost = Arc<Mutex<Option<Result<Worker>>>>;

/// Which hosts a worker has.
enum Topology {
    /// The topmost worker of a rank, with its mirror. It learns of the other ranks at `init`.
    FromMpi(Region),
    Known(Subtree, Option<Arc<Session>>, EarlyHost),
}

struct Cluster {
    shared: Arc<Shared>,
    topology: Topology,
    cluster_id: u64,
    mapping: SharedMapping,
    staged_at_once: usize,
    /// The coordinator's thread, and the engine of the first child.
    running: Mutex<Option<(JoinHandle<()>, Arc<Engine>)>>,
}

impl Worker {
    /// Makes a worker and reserves its memory. It starts nothing.
    pub fn new(mut config: Config) -> Result<Self> {
        static NEXT_CLUSTER_ID: AtomicU64 = AtomicU64::new(1);
        config.check()?;
        if config.level < 4 {
            return Self::at(Position::ALONE, config);
        }
        let is_local =
            config.mpi_comm.is_none() && (config.num_hosts.is_some() || !mpi::is_launched());
        let count = config.num_hosts.filter(|_| is_local).unwrap_or(1);
        ensure!(
            count <= MAX_WORKERS,
            "`num_hosts` is {count}; on one machine the limit is {MAX_WORKERS}"
        );
        if config.spawn && count > 1 {
            return Err(error!(
                Unsupported,
                "hosts on one machine are forked; in spawn mode, start them as MPI ranks"
            ));
        }
        let top = Subtree::top(&config, count)?;
        let (share, mirror) = SharedMapping::reserve(&mut config, top, is_local)?;
        let topology = mirror.map_or(Topology::Known(top, None, Arc::default()), Topology::FromMpi);
        let cluster_id = NEXT_CLUSTER_ID.fetch_add(1, Relaxed);
        let position = Cluster::position(&config, top, topology, cluster_id, share)?;
        Self::at(Position { is_topmost: true, ..position }, config)
    }
}

impl ChildConfig {
    /// Makes and starts the worker of `subtree`.
    fn start_worker(&self, subtree: Subtree, mapping: SharedMapping) -> Result<Worker> {
        if let Some(host) = self.early_host.lock().take_if(|_| subtree.level == 3) {
            return host;
        }
        let config = Config {
            level: subtree.level,
            arena_bytes: Some(mapping.arena_bytes),
            result_bytes: Some(mapping.result_bytes),
            // The window of the worker above already limits its tasks, and its agent must never
            // block in a submit.
            window: MAX_WINDOW,
            stall: None,
            exit_when_served: false,
            is_internal: true,
            ..self.config.clone()
        };
        let topology = Topology::Known(subtree, self.session.clone(), self.early_host.clone());
        let share = mapping.into_share(subtree);
        let position = Cluster::position(&config, subtree, topology, self.cluster_id, share)?;
        let worker = Worker::at(position, config)?;
        worker.inherit(&self.registrations)?;
        worker.init().map(|()| worker)
    }
}

impl Cluster {
    fn position(
        config: &Config,
        subtree: Subtree,
        topology: Topology,
        cluster_id: u64,
        share: Share,
    ) -> Result<Position> {
        let Share { memory, staging, below: mapping } = share;
        let workers = config.threads() + config.device_ids.len() + config.num_sub_workers as usize;
        let staged_at_once = if staging.is_some() { workers * subtree.count as usize } else { 0 };
        let hosts = (subtree.level > 3).then(|| -> Result<Box<dyn Hosts>> {
            let (inbox, (workers, broken, running)) =
                (Inbox::new(SharedWaiters::new()?), Default::default());
            let shared =
                Arc::new(Shared { inbox, is_written_back: AtomicBool::new(true), workers, broken });
            Ok(Box::new(Self { shared, topology, cluster_id, mapping, staged_at_once, running }))
        });
        let (hosts, memory, first_host) = (hosts.transpose()?, Some(memory), subtree.first);
        Ok(Position { hosts, cluster_id, first_host, memory, staging, is_topmost: false })
    }

    /// Starts the level 3 worker of `rank`. The rank does not know yet whether it will also have
    /// workers of the levels between that and the top, so room is left for them in the mapping.
    fn start_host(&self, child_config: &ChildConfig, rank: u32) -> Result<Worker> {
        let host = Subtree::one_host(3, rank);
        let mut mapping = self.mapping.clone();
        for level in 4..child_config.config.level {
            mapping = mapping.into_share(Subtree::one_host(level, rank)).below;
        }
        child_config.start_worker(host, mapping)
    }

    /// Joins the other ranks. On rank 0 it gives the tree of all hosts. Every other rank serves
    /// tasks here until it is told to stop, and then gives an error.
    fn join_ranks(&self, child_config: &mut ChildConfig, mirror: &Region) -> Result<Subtree> {
        // Some fabrics abort a process that forks once MPI runs. The host forks its children and their
        // fork server as it starts, so it starts first if the launcher says which host it is.
        let comm = child_config.config.mpi_comm.unwrap_or(0);
        let announced = mpi::launcher::rank().filter(|_| comm == 0);
        let early = announced.map(|rank| self.start_host(child_config, rank));
        let session = Session::open(comm, child_config.config.init_timeout)?;
        let (rank, size) = (session.rank, session.size);
        if announced == Some(rank) {
            *child_config.early_host.lock() = early;
        } else if early.map(drop).is_some() {
            // SAFETY: the only worker that has used it has gone.
            unsafe { self.mapping.wipe() };
        }
        let Config { level, num_hosts, pod_size, supernode_size, init_timeout, .. } =
            child_config.config;
        let shape = FxBuildHasher.hash_one((level, num_hosts, pod_size, supernode_size));
        ensure!(
            ranks::all_have(&session, shape, init_timeout)?,
            "the ranks differ in `level`, `num_hosts`, `pod_size` or `supernode_size`"
        );
        child_config.session = Some(session);
        let asked = num_hosts.unwrap_or(size);
        ensure!(asked == size, "`num_hosts` is {asked}, but there are {size} ranks");
        let top = Subtree::top(&child_config.config, size)?;
        if rank == 0 {
            return Ok(top);
        }
        serve::as_rank(child_config, top.highest_on(rank), self.mapping.clone(), mirror.clone())?;
        Err(error!(Served, "rank {rank} has served rank 0, which is done"))
    }
}

impl Hosts for Cluster {
    fn start(&self, engine: &Arc<Engine>, registrations: Registrations) -> Result<()> {
        let (config, cluster_id) = (engine.config().clone(), self.cluster_id);
        let (session, early_host) = Default::default();
        let mut child_config =
            ChildConfig { config, cluster_id, registrations, session, early_host };
        let subtree = match &self.topology {
            Topology::FromMpi(mirror) => self.join_ranks(&mut child_config, mirror)?,
            Topology::Known(subtree, session, early_host) => {
                (child_config.session, child_config.early_host) =
                    (session.clone(), early_host.clone());
                *subtree
            }
        };
        let coordinator =
            Coordinator::start(engine, &self.shared, child_config, subtree, self.mapping.clone())?;
        let first = coordinator.agent.worker.share();
        let thread =
            os::spawn_thread("dw-coordinator", COORDINATOR_STACK_BYTES, move || coordinator.run())?;
        *self.running.lock() = Some((thread, first));
        Ok(())
    }

    fn stop(&self) {
        let running = self.running.lock().take();
        if let Some((thread, _)) = running {
            self.shared.inbox.put(ToCoordinator::Stop);
            let _ = thread.join();
        }
    }

    fn is_started(&self) -> bool {
        self.running.lock().is_some()
    }

    fn size(&self) -> Result<(u32, [u32; 4])> {
        let size = self.shared.workers.get().map(|(least, hosts)| (hosts.len() as u32, *least));
        self.shared.broken.get().cloned().map_or(Ok(size.unwrap_or_default()), Err)
    }

    fn workers_by_host(&self) -> &[[u32; 4]] {
        self.shared.workers.get().map_or(&[], |(_, hosts)| hosts)
    }

    fn has_copies(&self) -> bool {
        !matches!(self.topology, Topology::Known(_, None, _))
    }

    fn staged_at_once(&self) -> usize {
        self.staged_at_once
    }

    fn is_written_back(&self) -> bool {
        // Acquire "home": the bytes that the write-back has put in the caller's buffers.
        self.shared.is_written_back.load(Acquire)
    }

    fn first(&self) -> Option<Arc<Engine>> {
        self.running.lock().as_ref().map(|(_, first)| first.clone())
    }

    fn tell(&self, note: Note) {
        self.shared.inbox.put(ToCoordinator::Note(note));
    }
}
