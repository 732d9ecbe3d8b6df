//! Levels 4 to 6: a worker whose children are workers of the level below.
//!
//! The worker keeps the graph, as at any level. One thread, the [`leader`], takes the tasks whose
//! turn has come, chooses a child for each ([`placement`]), sees to its data ([`copies`]) and sends
//! it ([`flights`], [`followers`]). At the other end an [`agent`] submits it to an ordinary worker.
//!
//! ```text
//!   graph -- leader --+-- agent -- child 0     in the leader's thread, on the caller's memory
//!                     +-- pipes -- agent -- child 1     a process here, which shares the arena
//!                     '-- ranks -- agent -- child 2     an MPI rank, which works on copies
//! ```
//!
//! A child of level 4 or 5 has a leader in turn. All children but the first are of one sort.

mod agent;
mod copies;
mod directory;
mod estate;
mod flights;
mod followers;
mod keeper;
mod leader;
mod link;
mod mover;
mod muster;
mod parcels;
mod pipes;
mod placement;
mod ranks;
mod rebalance;
mod recall;
mod results;
mod serve;
mod tally;
mod tickets;
mod tree;
mod wire;
mod zones;

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustc_hash::FxBuildHasher;

use self::estate::{Estate, Share};
use self::leader::Leader;
use self::link::{Doorbell, Pigeonhole};
use self::tree::Branch;
use crate::error::{ensure, error};
use crate::limits::{MAX_WINDOW, MAX_WORKERS};
use crate::mpi::{self, Session};
use crate::os::{self, Region};
use crate::sync::Mutex;
use crate::worker::{Heritage, Hosts, Note, Station, Worker};
use crate::{Config, Engine, Error, Result};

/// The leader runs completion callbacks, which are user code.
const LEADER_STACK_BYTES: usize = 2 << 20;

enum Letter {
    Note(Note),
    /// The process of this child has ended, for this cause.
    Lost(usize, Error),
    Stop,
}

/// What the leader shares with the worker's other threads.
struct Hub {
    inbox: Pigeonhole<Letter>,
    is_settled: AtomicBool,
    /// The workers as `Hosts::size` and `Hosts::workers_by_host` give them.
    workers: OnceLock<([u32; 4], Vec<[u32; 4]>)>,
    /// Why no task can run any more.
    broken: OnceLock<Error>,
}

/// What all workers below the top are made from.
#[derive(Clone)]
struct Kin {
    config: Config,
    clan: u64,
    heritage: Heritage,
    /// If the hosts are ranks.
    session: Option<Arc<Session>>,
    early_host: EarlyHost,
}

/// A rank's worker of level 3, or why that has failed, from its start before MPI's until the worker
/// above takes it.
type EarlyHost = Arc<Mutex<Option<Result<Worker>>>>;

enum Site {
    /// The topmost worker of a rank, with its mirror. It learns of the other ranks at `init`.
    Rank(Region),
    Known(Branch, Option<Arc<Session>>, EarlyHost),
}

struct Cluster {
    hub: Arc<Hub>,
    site: Site,
    clan: u64,
    estate: Estate,
    staged_at_once: usize,
    /// The leader, and the first child.
    running: Mutex<Option<(JoinHandle<()>, Arc<Engine>)>>,
}

impl Worker {
    /// Makes a worker and reserves its memory. It starts nothing.
    pub fn new(mut config: Config) -> Result<Self> {
        static CLANS: AtomicU64 = AtomicU64::new(1);
        config.check()?;
        if config.level < 4 {
            return Self::at(Station::ALONE, config);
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
        let top = Branch::top(&config, count)?;
        let (share, mirror) = Estate::reserve(&mut config, top, is_local)?;
        let site = mirror.map_or(Site::Known(top, None, Arc::default()), Site::Rank);
        let station = Cluster::station(&config, top, site, CLANS.fetch_add(1, Relaxed), share)?;
        Self::at(Station { is_topmost: true, ..station }, config)
    }
}

impl Kin {
    /// Makes and starts the worker of `branch`.
    fn raise(&self, branch: Branch, estate: Estate) -> Result<Worker> {
        if let Some(host) = self.early_host.lock().take_if(|_| branch.level == 3) {
            return host;
        }
        let config = Config {
            level: branch.level,
            arena_bytes: Some(estate.arena_bytes),
            result_bytes: Some(estate.result_bytes),
            // The window above bounds it, and its agent must not wait.
            window: MAX_WINDOW,
            stall: None,
            exit_when_served: false,
            is_internal: true,
            ..self.config.clone()
        };
        let site = Site::Known(branch, self.session.clone(), self.early_host.clone());
        let worker = Worker::at(
            Cluster::station(&config, branch, site, self.clan, estate.settle(branch))?,
            config,
        )?;
        worker.inherit(&self.heritage)?;
        worker.init().map(|()| worker)
    }
}

impl Cluster {
    fn station(
        config: &Config,
        branch: Branch,
        site: Site,
        clan: u64,
        share: Share,
    ) -> Result<Station> {
        let Share { memory, staging, below: estate } = share;
        let workers = config.threads() + config.device_ids.len() + config.num_sub_workers as usize;
        let staged_at_once = if staging.is_some() { workers * branch.count as usize } else { 0 };
        let hosts = (branch.level > 3).then(|| -> Result<Box<dyn Hosts>> {
            let (inbox, (workers, broken, running)) =
                (Pigeonhole::new(Doorbell::new()?), Default::default());
            let hub = Arc::new(Hub { inbox, is_settled: AtomicBool::new(true), workers, broken });
            Ok(Box::new(Self { hub, site, clan, estate, staged_at_once, running }))
        });
        let (hosts, memory) = (hosts.transpose()?, Some(memory));
        Ok(Station { hosts, clan, first_host: branch.first, memory, staging, is_topmost: false })
    }

    /// Starts the worker of level 3 of `rank`. Its memory lies after that of the workers between it and
    /// the top, whether this rank comes to have those or not.
    fn start_host(&self, kin: &Kin, rank: u32) -> Result<Worker> {
        let host = Branch::one_host(3, rank);
        let mut estate = self.estate.clone();
        for level in 4..kin.config.level {
            estate = estate.settle(Branch::one_host(level, rank)).below;
        }
        kin.raise(host, estate)
    }

    /// Joins the other ranks. All but the first serve, and then give an error.
    fn join(&self, kin: &mut Kin, mirror: &Region) -> Result<Branch> {
        // Some fabrics abort a process that forks once MPI runs. The host forks its children and their
        // fork server as it starts, so it starts first if the launcher says which host it is.
        let comm = kin.config.mpi_comm.unwrap_or(0);
        let announced = mpi::launcher::rank().filter(|_| comm == 0);
        let early = announced.map(|rank| self.start_host(kin, rank));
        let session = Session::open(comm, kin.config.init_timeout)?;
        let (rank, size) = (session.rank, session.size);
        if announced == Some(rank) {
            *kin.early_host.lock() = early;
        } else if early.map(drop).is_some() {
            // SAFETY: the only worker that has used it has gone.
            unsafe { self.estate.wipe() };
        }
        let Config { level, num_hosts, pod_size, supernode_size, init_timeout, .. } = kin.config;
        let shape = FxBuildHasher.hash_one((level, num_hosts, pod_size, supernode_size));
        ensure!(
            ranks::all_have(&session, shape, init_timeout)?,
            "the ranks differ in `level`, `num_hosts`, `pod_size` or `supernode_size`"
        );
        kin.session = Some(session);
        let asked = num_hosts.unwrap_or(size);
        ensure!(asked == size, "`num_hosts` is {asked}, but there are {size} ranks");
        let top = Branch::top(&kin.config, size)?;
        if rank == 0 {
            return Ok(top);
        }
        serve::as_rank(kin, top.led_by(rank), self.estate.clone(), mirror.clone())?;
        Err(error!(Served, "rank {rank} has served rank 0, which is done"))
    }
}

impl Hosts for Cluster {
    fn start(&self, engine: &Arc<Engine>, heritage: Heritage) -> Result<()> {
        let (config, early_host) = (engine.config().clone(), Arc::default());
        let mut kin = Kin { config, clan: self.clan, heritage, session: None, early_host };
        let branch = match &self.site {
            Site::Rank(mirror) => self.join(&mut kin, mirror)?,
            Site::Known(branch, session, early_host) => {
                (kin.session, kin.early_host) = (session.clone(), early_host.clone());
                *branch
            }
        };
        let leader = Leader::muster(engine, &self.hub, kin, branch, self.estate.clone())?;
        let first = leader.agent.worker.share();
        let thread = os::spawn_thread("dw-leader", LEADER_STACK_BYTES, move || leader.run())?;
        *self.running.lock() = Some((thread, first));
        Ok(())
    }

    fn stop(&self) {
        let running = self.running.lock().take();
        if let Some((thread, _)) = running {
            self.hub.inbox.put(Letter::Stop);
            let _ = thread.join();
        }
    }

    fn is_started(&self) -> bool {
        self.running.lock().is_some()
    }

    fn size(&self) -> Result<(u32, [u32; 4])> {
        match self.hub.broken.get() {
            Some(why) => Err(why.clone()),
            None => {
                let size =
                    self.hub.workers.get().map(|(least, hosts)| (hosts.len() as u32, *least));
                Ok(size.unwrap_or_default())
            }
        }
    }

    fn workers_by_host(&self) -> &[[u32; 4]] {
        self.hub.workers.get().map_or(&[], |(_, hosts)| hosts)
    }

    fn has_copies(&self) -> bool {
        !matches!(self.site, Site::Known(_, None, _))
    }

    fn staged_at_once(&self) -> usize {
        self.staged_at_once
    }

    fn is_settled(&self) -> bool {
        // Acquire "home": what has been received there.
        self.hub.is_settled.load(Acquire)
    }

    fn first(&self) -> Option<Arc<Engine>> {
        self.running.lock().as_ref().map(|(_, first)| first.clone())
    }

    fn tell(&self, note: Note) {
        self.hub.inbox.put(Letter::Note(note));
    }
}
