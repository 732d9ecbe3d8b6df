//! How much work each child has, as far as the scheduler knows.

use rustc_hash::FxHashMap;

use super::wire::Hello;
use crate::clock::{MS, NEVER};
use crate::engine::IdleWorkers;
use crate::graph::Node;
use crate::{Error, WorkerType};

/// The work that a child is sent ahead, and the most tasks that this may be.
pub(super) const LOOKAHEAD: u64 = 2 * MS;
pub(super) const MAX_DEPTH: u32 = 4096;

pub(super) enum Health {
    Up,
    Starting,
    GivenUp(Error),
}

/// A child's tasks and workers of one type.
#[derive(Default)]
pub(super) struct Load {
    pub(super) workers: u32,
    /// The number of workers that its ready tasks need, and the number of its pipelined tasks.
    pub(super) wanted: u32,
    pub(super) pipelined: u32,
    /// How many of its tasks are pinned to each worker, by host and index. Those of one worker
    /// count once in `wanted`.
    pinned: FxHashMap<(Option<u16>, u32), u32>,
    /// When a task last ended, or when the child went from no task to one.
    pub(super) progressed: u64,
    /// The first `movable_at` of the tasks sent since the last take-back.
    pub(super) movable_at: u64,
    /// By the latest poll: the idle workers, less those that may be waiting for a task's data or
    /// have been sent a task since; and the most idle workers on one host.
    pub(super) unclaimed: u32,
    pub(super) most_idle: u32,
    /// Whether that poll found every worker busy, and no task of the child has ended since.
    pub(super) is_saturated: bool,
}

impl Load {
    pub(super) fn occupied(&self) -> u32 {
        self.wanted.max(self.pipelined.min(1)).max(if self.is_saturated { self.workers } else { 0 })
    }

    /// The largest group that would start at once, by the latest poll.
    pub(super) fn room(&self) -> u32 {
        self.unclaimed.min(self.most_idle)
    }

    /// Adds `task`, with a `change` of 1, or removes it, with -1.
    pub(super) fn count(&mut self, task: &Node, is_pipelined: bool, change: i32, now: u64) {
        let options = task.options();
        if change < 0 || self.wanted + self.pipelined == 0 {
            self.progressed = now;
        }
        let (count, weight) = match options.pin {
            _ if is_pipelined => (&mut self.pipelined, 1),
            None => (&mut self.wanted, options.group_size),
            Some(index) => {
                let others = self.pinned.entry((options.host, index)).or_default();
                *others = others.saturating_add_signed(change);
                (&mut self.wanted, u32::from(*others == change.max(0) as u32))
            }
        };
        *count = count.saturating_add_signed(change * weight as i32);
        if self.wanted + self.pipelined == 0 {
            self.movable_at = NEVER;
        } else if change > 0 && !is_pipelined {
            self.unclaimed = self.unclaimed.saturating_sub(options.group_size);
        }
    }
}

pub(super) struct Child {
    pub(super) health: Health,
    /// By type.
    pub(super) loads: [Load; 4],
    /// The nanoseconds between the ends of its tasks; 0 if that is not known.
    pub(super) task_interval: u64,
    /// When the latest poll was sent, and when the latest that it has answered was.
    pub(super) polled_at: u64,
    pub(super) answered_poll: u64,
    /// Whether it has had no room for a task's data since the last answer from any child.
    pub(super) is_full: bool,
}

impl Child {
    pub(super) fn new(Hello { workers, .. }: &Hello) -> Self {
        let loads = std::array::from_fn(|kind| {
            // Orchestrations run in the child's own process.
            let hosts = if kind == WorkerType::Dist as usize { &workers[..1] } else { workers };
            let workers = hosts.iter().map(|host| host[kind]).sum();
            Load { workers, movable_at: NEVER, ..Load::default() }
        });
        let (task_interval, polled_at, answered_poll, is_full) = Default::default();
        Self { health: Health::Up, loads, task_interval, polled_at, answered_poll, is_full }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.health, Health::Up)
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_up() && !self.is_full
    }

    pub(super) fn is_idle(&self, kind: usize) -> bool {
        self.is_open() && self.loads[kind].occupied() < self.loads[kind].workers
    }

    /// How many tasks of type `kind` it may be sent.
    pub(super) fn depth(&self, kind: usize) -> u32 {
        let by_interval = LOOKAHEAD.checked_div(self.task_interval).unwrap_or(0);
        (by_interval.min(MAX_DEPTH.into()) as u32).max(2 * self.loads[kind].workers)
    }

    /// Takes its answer to a poll.
    pub(super) fn note_idle(&mut self, hosts: &[IdleWorkers]) {
        self.answered_poll = self.polled_at;
        let has_tasks = self.loads.iter().any(|load| load.wanted + load.pipelined != 0);
        for (kind, load) in self.loads.iter_mut().enumerate() {
            let count = |host: &IdleWorkers| host.by_type[kind].min(load.workers);
            load.unclaimed = hosts.iter().filter(|host| !host.is_receiving).map(count).sum();
            load.most_idle = hosts.iter().map(count).max().unwrap_or(0);
            load.is_saturated = has_tasks && load.most_idle == 0;
        }
    }
}

/// The type of the workers that `task` needs, as an index.
pub(super) fn kind_of(task: &Node) -> usize {
    task.options().target as usize
}
