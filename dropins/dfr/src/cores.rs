//! How tasks share the CPUs with their OpenMP loops.
//!
//! There is a task thread per CPU, and a task that may open regions takes cores from a common
//! stock for its team. Tasks at one depth of a graph are independent, so the CPUs are divided by the
//! unfinished tasks at that depth: a lone task gets the machine, and one of many gets a core.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use crate::openmp::OpenMp;
use crate::runtime::lock;
use crate::settings::Settings;

pub(crate) struct Cores {
    settings: Settings,
    /// Whether any task has been able to open a region. Until then no task takes a lock here.
    is_shared: AtomicBool,
    /// Held by whoever waits for cores, so that small teams cannot starve a large one.
    turn: Mutex<()>,
    stock: Mutex<Stock>,
    returned: Condvar,
}

struct Stock {
    free: u32,
    /// The unfinished tasks that may open regions, by depth.
    widths: FxHashMap<u32, u32>,
}

/// The cores of a running task.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    cores: u32,
    /// If it is counted in `widths`.
    depth: Option<u32>,
}

impl Cores {
    pub(crate) fn new(settings: Settings) -> Self {
        let stock = Mutex::new(Stock { free: settings.cpus, widths: FxHashMap::default() });
        let (is_shared, turn, returned) = Default::default();
        Self { settings, is_shared, turn, stock, returned }
    }

    /// Counts a task that will `begin` with an OpenMP runtime.
    pub(crate) fn announce(&self, depth: u32) {
        // With a given number of task threads the shares are fixed, and nobody waits.
        if self.settings.task_threads.is_none() {
            self.is_shared.store(true, Relaxed);
            *lock(&self.stock).widths.entry(depth).or_default() += 1;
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
        let Settings { cpus, task_threads, openmp_threads, has_wait_policy } = self.settings;
        let cores = match (task_threads, openmp_threads) {
            (Some(threads), _) => (cpus / threads).max(1),
            (None, Some(given)) => self.take(|_| (given.min(cpus), given.min(cpus))),
            // Half a share now is better than idle cores.
            (None, None) => self.take(|stock| {
                let share = (cpus / stock.widths[&depth]).max(1);
                (share.div_ceil(2), share)
            }),
        };
        if openmp_threads.is_none() {
            openmp.set_team_size(cores);
        }
        if !has_wait_policy {
            openmp.shorten_spinning();
        }
        task_threads.is_none().then_some(Team { cores, depth: Some(depth) })
    }

    /// Takes from the least to the most that are `wanted`.
    fn take(&self, wanted: impl Fn(&Stock) -> (u32, u32)) -> u32 {
        let _turn = lock(&self.turn);
        let waited = self.returned.wait_while(lock(&self.stock), |it| it.free < wanted(it).0);
        let mut stock = waited.unwrap_or_else(PoisonError::into_inner);
        let cores = stock.free.min(wanted(&stock).1);
        stock.free -= cores;
        cores
    }

    pub(crate) fn end(&self, team: &Team) {
        let mut stock = lock(&self.stock);
        stock.free += team.cores;
        if let Some(depth) = team.depth {
            match stock.widths.get_mut(&depth) {
                Some(width @ 2..) => *width -= 1,
                _ => drop(stock.widths.remove(&depth)),
            }
        }
        self.returned.notify_one();
    }

    /// Lets others have the cores during `wait`.
    pub(crate) fn lend(&self, team: &Team, wait: impl FnOnce()) {
        self.end(&Team { depth: None, ..*team });
        wait();
        self.take(|_| (team.cores, team.cores));
    }
}
