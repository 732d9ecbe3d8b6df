//! The seam between the graph and whatever runs its tasks.
//!
//! The rest of the engine hands a task on, stops it and learns of its end only through [`Executor`].
//! There are three kinds: the threads, a pool of child processes, and the hosts of a worker of level
//! 4 or above. A new kind needs a `graph::Kind` for its tasks, an [`ExecutorId`], a field of
//! [`Executors`] with an arm in `on_executor`, and a route in `submitter/check.rs`.

mod hosts;
mod pool;
mod threads;

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use self::threads::ThreadExecutor;
use super::config::Config;
use super::hosts::{Hosts, Note};
use super::shards::shards_for;
use crate::call::Place;
use crate::clock::{self, MS, NEVER};
use crate::exec::pool::{Collector, Ended, Pool};
use crate::exec::process::ControlRegion;
use crate::exec::threads::{InjectorWriter, WaitQueue};
use crate::graph::{Domain, Flag, Guard, Hold, Kind, Node, Options, Table};
use crate::limits::MAX_WORKERS;
use crate::memory::{Arena, Staging};
use crate::os::{self, Region};
use crate::spin::SpinBudget;
use crate::{Result, WorkerType};

/// In a node's whereabouts, threads are numbered from here on, after the children.
pub(super) const FIRST_THREAD: u32 = 2 * MAX_WORKERS;

/// Runs tasks. A method that finds a task to be over, because it has run or never will, adds its hold
/// to `ended`. The caller ends those once the executor's locks are released.
pub(crate) trait Executor {
    /// Takes tasks that wait for nothing, in submit order, each with its last hold. One may have a
    /// fault. `submitted` if they come straight from a caller's submit.
    fn dispatch(&self, ready: impl Iterator<Item = Hold>, submitted: bool, ended: &mut Ended);

    /// Takes one such task that is new, if that needs no queue. Otherwise it gives `hold` back.
    fn try_dispatch(&self, hold: Hold, _submitted: bool) -> Option<Hold> {
        Some(hold)
    }

    /// Whether the task that `domain` has just published may be sent ahead, behind its unfinished
    /// predecessors. `has_after` if it follows some of them by their ids.
    fn may_go_ahead(&self, _table: &Table, _domain: &Domain, _has_after: bool) -> bool {
        false
    }

    /// Sends such a task ahead. It gives back the submitter's `hold`, unless it has taken the task.
    fn dispatch_ahead(&self, _table: &Table, hold: Hold, _predecessors: &[u64]) -> Option<Hold> {
        Some(hold)
    }

    /// Stops the tasks `ids`, which have been given a fault, if it has them.
    fn cancel(&self, table: &Table, ids: Vec<u64>, ended: &mut Ended);

    /// Takes task `id` back if it has it and has not started it, and then calls `condemn(true)`. If
    /// the task is not with it, it calls `condemn(false)`. [`Executor::cancel`] must follow.
    fn withdraw(&self, _id: u64, _ended: &mut Ended, condemn: impl FnOnce(bool)) {
        condemn(false);
    }

    /// Collects a batch of the tasks that have ended, and gives the number that it still has. `None`
    /// if it is idle, or if it ends its tasks by itself.
    fn poll(&self, _collector: Collector, _ended: &mut Ended) -> Option<usize> {
        None
    }

    /// Does what is due at `now`, on the supervisor's thread, and gives the time of the next call.
    fn tick(&self, _now: u64, _ended: &mut Ended) -> u64 {
        NEVER
    }

    /// Notes that a caller stops polling and goes to sleep.
    fn caller_sleeps(&self) {}
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ExecutorId {
    Chips,
    SubWorkers,
    Threads,
    Hosts,
}

impl ExecutorId {
    pub(super) const ALL: [Self; 4] = [Self::Chips, Self::SubWorkers, Self::Threads, Self::Hosts];

    /// Who runs the nodes of `kind`, if anyone does.
    #[inline]
    pub(super) fn of(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Chip => Some(Self::Chips),
            Kind::Sub => Some(Self::SubWorkers),
            Kind::Thread | Kind::LocalChip | Kind::Orchestration => Some(Self::Threads),
            Kind::Hosted => Some(Self::Hosts),
            Kind::Event | Kind::Free | Kind::Launch | Kind::Join => None,
        }
    }
}

/// Evaluates `body` with `executor` bound to the executor `id` of `all`. The calls are static.
macro_rules! on_executor {
    ($all:expr, $id:expr, |$executor:ident| $body:expr) => {{
        use $crate::engine::executors::{Executor as _, ExecutorId};
        match $id {
            id @ (ExecutorId::Chips | ExecutorId::SubWorkers) => {
                let $executor = &*$all.pools[id as usize];
                $body
            }
            ExecutorId::Threads => {
                let $executor = &$all.threads;
                $body
            }
            ExecutorId::Hosts => {
                let $executor = &$all.hosts;
                $body
            }
        }
    }};
}
pub(super) use on_executor;

pub(crate) struct Executors {
    pub(super) threads: ThreadExecutor,
    /// The chips, and the sub workers.
    pub(super) pools: [CachePadded<Pool>; 2],
    /// The number of processes in each of `pools`.
    pub(super) children: [usize; 2],
    /// Where the tasks go, from level 4 on.
    pub(super) hosts: Option<Box<dyn Hosts>>,
    /// Copies of arguments, for the executors that cannot see the caller's memory.
    pub(crate) staging: Staging,
    /// The children's rings, and the supervisor's doorbell.
    pub(super) control: Arc<ControlRegion>,
    /// The number of the worker's first host, among those of the topmost worker.
    pub(super) first_host: u32,
    pub(super) cpus: usize,
    /// How long a child, or a caller that waits for one, spins before it sleeps.
    pub(super) spin_budget: SpinBudget,
    config: Arc<Config>,
}

impl Executors {
    /// Starts nothing. Also gives the submitters' ends of the threads' injectors.
    pub(super) fn new(
        config: Arc<Config>,
        (hosts, first_host): (Option<Box<dyn Hosts>>, u32),
        num_threads: usize,
        (arena, staging): (&Arena, Option<Region>),
        waiters: Arc<CachePadded<WaitQueue>>,
    ) -> Result<(Self, Vec<InjectorWriter>)> {
        let children = match config.level {
            2 => [0, config.num_sub_workers as usize],
            3 => [config.device_ids.len(), config.num_sub_workers as usize],
            _ => [0, 0],
        };
        let (num_children, cpus) = (children[0] + children[1], os::cpus());
        let staging_bytes =
            || config.staging_bytes.unwrap_or_else(|| os::default_region_bytes(config.spawn));
        let staging = match staging {
            Some(region) => region,
            None => Region::new("staging", if num_children == 0 { 1 } else { staging_bytes() })?,
        };
        let on_hosts = hosts.as_ref().map_or(0, |hosts| hosts.staged_at_once());
        let control = ControlRegion::new(num_children, children[0])?;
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
        // One thread talks to the hosts, so its submitters would gain nothing from more shards.
        let shards = if hosts.is_some() { 1 } else { shards_for(cpus) };
        let (threads, injectors) =
            ThreadExecutor::new(num_threads, cpus, shards, control.alarm(), waiters);
        let pools = [(); 2].map(|()| CachePadded::new(Pool::new(control.clone())));
        let spin_budget = SpinBudget::for_load(num_children, cpus);
        let all = Self {
            threads,
            pools,
            children,
            hosts,
            staging,
            control,
            first_host,
            cpus,
            spin_budget,
            config,
        };
        Ok((all, injectors))
    }

    /// [`Executor::caller_sleeps`], for all of them.
    pub(crate) fn caller_sleeps(&self) {
        for id in ExecutorId::ALL {
            on_executor!(self, id, |executor| executor.caller_sleeps());
        }
    }

    /// Who a task of `kind` is run by, on thread `index`.
    #[inline(always)]
    pub(crate) fn place(&self, kind: Kind, index: u32) -> Place {
        let device_id = match kind {
            Kind::LocalChip => self.config.device_ids.first().copied().unwrap_or(0),
            _ => -1,
        };
        Place { worker_type: kind.worker_type(), index, device_id, host: self.first_host }
    }

    /// The children, in the order of their indices in the process tree.
    pub(crate) fn child_places(&self) -> impl Iterator<Item = Place> {
        let host = self.first_host;
        let chips = self.config.device_ids.iter().take(self.children[Kind::Chip as usize]).zip(0..);
        let chips = chips.map(move |(&device_id, index)| Place {
            worker_type: WorkerType::Chip,
            index,
            device_id,
            host,
        });
        chips.chain((0..self.children[Kind::Sub as usize] as u32).map(move |index| Place {
            worker_type: WorkerType::Sub,
            index,
            device_id: -1,
            host,
        }))
    }

    /// The thread that `node` has started on, and how many milliseconds ago.
    pub(crate) fn thread_of(&self, node: &Node) -> Option<(Place, u32)> {
        let (place, since) = node.whereabouts()?;
        Some((
            self.place(node.kind(), place.checked_sub(FIRST_THREAD)?),
            ((clock::coarse() / MS) as u32).wrapping_sub(since),
        ))
    }

    pub(crate) fn busy_children(&self) -> usize {
        (self.pools[0].busy() + self.pools[1].busy()) as usize
    }

    /// Whether a CPU is left for a waiter to spin on.
    pub(crate) fn has_spare_cpu(&self) -> bool {
        self.busy_children() < self.cpus
    }

    /// The number of its hosts, and for each type the fewest workers on a host that has any.
    pub(crate) fn size(&self) -> Result<(u32, [u32; 4])> {
        let ([chips, subs], threads) = (self.children, self.threads.len());
        let own = [chips, subs, threads, threads].map(|count| count as u32);
        self.hosts.as_ref().map_or(Ok((1, own)), |hosts| hosts.size())
    }

    /// The number of its own threads and children.
    pub(crate) fn own_workers(&self) -> usize {
        self.threads.len() + self.children.iter().sum::<usize>()
    }

    /// The number of workers that could run `node`.
    pub(crate) fn workers_for(&self, node: &Node) -> usize {
        let Options { pin, target, host, .. } = *node.options();
        let Some(hosts) = self.hosts.as_ref().filter(|_| node.kind() == Kind::Hosted) else {
            let pool = node.kind().pool().map(|pool| self.children[pool]);
            return pool.unwrap_or(if pin.is_some() { 1 } else { self.threads.len() });
        };
        let all = hosts.workers_by_host().iter().zip(0..);
        let eligible = all.filter(|&(_, index)| host.is_none_or(|host| host == index));
        eligible.map(|(workers, _)| workers[target as usize] as usize).sum::<usize>().max(1)
    }

    pub(crate) fn tell_hosts(&self, note: Note) {
        self.hosts.as_ref().expect("only a worker with hosts has notes").tell(note);
    }

    #[inline]
    pub(crate) fn has_copies(&self) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| hosts.has_copies())
    }

    /// Whether the caller is about to hear of the end of `node`, and its buffers may be stale.
    #[inline]
    pub(crate) fn must_write_back(&self, node: &Guard<'_>) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| {
            let options = node.node().options();
            (node.callback.is_some() || options.notify)
                && !options.is_relayed
                && !node.state().has(Flag::WrittenBack)
                && !hosts.is_written_back()
        })
    }

    pub(crate) fn workers_by_host(&self) -> Vec<[u32; 4]> {
        match &self.hosts {
            Some(hosts) => hosts.workers_by_host().to_vec(),
            None => self.size().into_iter().map(|(_, own)| own).collect(),
        }
    }

    /// By type, the workers of its own that could start a task at once.
    pub(crate) fn idle_workers(&self) -> [u32; 4] {
        let threads = self.threads.permits.free_permits() as u32;
        [self.pools[0].idle(), self.pools[1].idle(), threads, threads]
    }
}
