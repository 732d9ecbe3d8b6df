//! How tasks share the CPUs with their OpenMP loops.
//!
//! There is a task thread per CPU, and a task that may open regions takes cores from a common pool
//! for its team. Tasks at one depth of a graph are independent, so the CPUs are divided by the
//! unfinished tasks at that depth, or by those that threads have taken up if they are more: a lone
//! task gets the machine, and one of many gets a core.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::lock;
use crate::openmp::OpenMp;
use crate::settings::Settings;

/// The first task of a burst seems to be alone only because the others have not been created yet.
/// So it takes more than one core only once the caller waits, or after this long.
const BURST: Duration = Duration::from_millis(1);

pub(crate) struct Cores {
    settings: Settings,
    /// Whether any task has been able to open a region. Until then no task takes a lock here.
    is_shared: AtomicBool,
    /// Held by whoever waits for cores, so that small teams cannot starve a large one.
    turn: Mutex<()>,
    pool: Mutex<CorePool>,
    /// Only the thread that holds `turn` waits on it.
    changed: Condvar,
}

struct CorePool {
    free: u32,
    /// The tasks that have cores or wait for them.
    claimants: u32,
    /// When the first task was created since a caller last waited.
    burst: Option<Instant>,
    /// The unfinished tasks that may open regions, by depth.
    widths: FxHashMap<u32, u32>,
}

/// The cores of a running task.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    cores: u32,
    /// The task's depth, if it is counted in `widths`.
    depth: Option<u32>,
}

impl Cores {
    pub(crate) fn new(settings: Settings) -> Self {
        let (is_shared, turn, changed, widths) = Default::default();
        let pool = Mutex::new(CorePool { free: settings.cpus, claimants: 0, burst: None, widths });
        Self { settings, is_shared, turn, pool, changed }
    }

    /// Counts a task that will `begin` with an OpenMP runtime.
    pub(crate) fn add_task(&self, depth: u32) {
        // With a given number of task threads the shares are fixed, and nobody waits.
        if self.settings.task_threads.is_none() {
            self.is_shared.store(true, Relaxed);
            let mut pool = lock(&self.pool);
            pool.burst.get_or_insert_with(Instant::now);
            let width = pool.widths.entry(depth).or_default();
            *width += 1;
            // With this many tasks the share is one core, so the task that waits for the burst to
            // end can start.
            if *width == self.settings.cpus / 2 + 1 {
                self.changed.notify_one();
            }
        }
    }

    /// Notes that a caller has created all the tasks that it can for now.
    pub(crate) fn end_burst(&self) {
        if self.is_shared.load(Relaxed) && lock(&self.pool).burst.take().is_some() {
            self.changed.notify_one();
        }
    }

    /// Sets the team size of this thread for a task, once there are cores for it.
    #[inline]
    pub(crate) fn begin(&self, openmp: Option<&OpenMp>, depth: u32) -> Option<Team> {
        match openmp {
            Some(openmp) => self.begin_team(openmp, depth),
            None if self.is_shared.load(Relaxed) => {
                Some(Team { cores: self.take(|_| (1, 1)), depth: None })
            }
            None => None,
        }
    }

    fn begin_team(&self, openmp: &OpenMp, depth: u32) -> Option<Team> {
        let Settings { cpus, task_threads, openmp_threads, .. } = self.settings;
        let cores = match (task_threads, openmp_threads) {
            (Some(threads), _) => (cpus / threads).max(1),
            (None, Some(given)) => self.take(|_| (given.min(cpus), given.min(cpus))),
            // Start with half a share, if no more is free, rather than leave those cores idle.
            (None, None) => self.take(|pool| {
                let share = (cpus / pool.widths[&depth].max(pool.claimants)).max(1);
                (share.div_ceil(2), share)
            }),
        };
        self.settings.set_team(openmp, cores);
        task_threads.is_none().then_some(Team { cores, depth: Some(depth) })
    }

    /// Waits until the least number of cores that is `wanted` is free, and takes up to the most.
    fn take(&self, wanted: impl Fn(&CorePool) -> (u32, u32)) -> u32 {
        lock(&self.pool).claimants += 1;
        self.changed.notify_one();
        let _turn = lock(&self.turn);
        let mut pool = lock(&self.pool);
        loop {
            let (least, most) = wanted(&pool);
            let burst = pool.burst.filter(|_| least < most);
            if let Some(rest) = burst.and_then(|began| BURST.checked_sub(began.elapsed())) {
                let waited = self.changed.wait_timeout(pool, rest);
                pool = waited.unwrap_or_else(PoisonError::into_inner).0;
            } else if pool.free < least {
                pool = self.changed.wait(pool).unwrap_or_else(PoisonError::into_inner);
            } else {
                let cores = pool.free.min(most);
                pool.free -= cores;
                return cores;
            }
        }
    }

    pub(crate) fn end(&self, team: &Team) {
        let mut pool = lock(&self.pool);
        pool.free += team.cores;
        pool.claimants -= 1;
        if let Some(depth) = team.depth {
            match pool.widths.get_mut(&depth) {
                Some(width @ 2..) => *width -= 1,
                _ => drop(pool.widths.remove(&depth)),
            }
        }
        self.changed.notify_one();
    }

    /// Lets others have the cores during `wait`.
    pub(crate) fn lend(&self, team: &Team, wait: impl FnOnce()) {
        self.end(&Team { depth: None, ..*team });
        wait();
        self.take(|_| (team.cores, team.cores));
    }
}
