//! How tasks share the CPUs with their OpenMP loops.
//!
//! There is a task thread per CPU, and a task that may open regions takes cores from a common
//! stock for its team. Tasks at one depth of a graph are independent, so the CPUs are divided by the
//! unfinished tasks at that depth, or by those that threads have taken up if they are more: a lone
//! task gets the machine, and one of many gets a core.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::openmp::OpenMp;
use crate::runtime::lock;
use crate::settings::Settings;

/// The first task of a burst looks lonelier than it is. So it takes more than one core only once
/// the caller waits, or after this long.
const BURST: Duration = Duration::from_millis(1);

pub(crate) struct Cores {
    settings: Settings,
    /// Whether any task has been able to open a region. Until then no task takes a lock here.
    is_shared: AtomicBool,
    /// Held by whoever waits for cores, so that small teams cannot starve a large one.
    turn: Mutex<()>,
    stock: Mutex<Stock>,
    /// Only the holder of the turn waits on it.
    changed: Condvar,
}

struct Stock {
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
    /// If it is counted in `widths`.
    depth: Option<u32>,
}

impl Cores {
    pub(crate) fn new(settings: Settings) -> Self {
        let (is_shared, turn, changed, widths) = Default::default();
        let stock = Mutex::new(Stock { free: settings.cpus, claimants: 0, burst: None, widths });
        Self { settings, is_shared, turn, stock, changed }
    }

    /// Counts a task that will `begin` with an OpenMP runtime.
    pub(crate) fn announce(&self, depth: u32) {
        // With a given number of task threads the shares are fixed, and nobody waits.
        if self.settings.task_threads.is_none() {
            self.is_shared.store(true, Relaxed);
            let mut stock = lock(&self.stock);
            stock.burst.get_or_insert_with(Instant::now);
            let width = stock.widths.entry(depth).or_default();
            *width += 1;
            // The share has come down to one core.
            if *width == self.settings.cpus / 2 + 1 {
                self.changed.notify_one();
            }
        }
    }

    /// Notes that a caller has created all the tasks that it can for now.
    pub(crate) fn end_burst(&self) {
        if self.is_shared.load(Relaxed) && lock(&self.stock).burst.take().is_some() {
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
            // Half a share now is better than idle cores.
            (None, None) => self.take(|stock| {
                let share = (cpus / stock.widths[&depth].max(stock.claimants)).max(1);
                (share.div_ceil(2), share)
            }),
        };
        self.settings.set_team(openmp, cores);
        task_threads.is_none().then_some(Team { cores, depth: Some(depth) })
    }

    /// Takes from the least to the most that are `wanted`.
    fn take(&self, wanted: impl Fn(&Stock) -> (u32, u32)) -> u32 {
        lock(&self.stock).claimants += 1;
        self.changed.notify_one();
        let _turn = lock(&self.turn);
        let mut stock = lock(&self.stock);
        loop {
            let (least, most) = wanted(&stock);
            let burst = stock.burst.filter(|_| least < most);
            if let Some(rest) = burst.and_then(|began| BURST.checked_sub(began.elapsed())) {
                let waited = self.changed.wait_timeout(stock, rest);
                stock = waited.unwrap_or_else(PoisonError::into_inner).0;
            } else if stock.free < least {
                stock = self.changed.wait(stock).unwrap_or_else(PoisonError::into_inner);
            } else {
                let cores = stock.free.min(most);
                stock.free -= cores;
                return cores;
            }
        }
    }

    pub(crate) fn end(&self, team: &Team) {
        let mut stock = lock(&self.stock);
        stock.free += team.cores;
        stock.claimants -= 1;
        if let Some(depth) = team.depth {
            match stock.widths.get_mut(&depth) {
                Some(width @ 2..) => *width -= 1,
                _ => drop(stock.widths.remove(&depth)),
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
