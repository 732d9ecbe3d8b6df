//! What the gate of `exec/devices` needs of the pool of chips.

use super::child_queue::{ChildQueue, State};
use super::{Ended, Pool, PoolState};
use crate::error::error;
use crate::graph::Hold;
use crate::{Result, clock};

/// Why a child that has been told nothing yet is about to end. It is kept alive until the only copies
/// on its device have been saved.
#[derive(Clone, Copy)]
pub(crate) enum Reprieve {
    FromKill,
    FromRecycling,
}

pub(crate) struct ChipLoad {
    pub(crate) in_ring: usize,
    /// The id of the oldest task in its ring.
    pub(crate) oldest: Option<u64>,
    pub(crate) is_ready: bool,
    pub(crate) is_retired: bool,
    pub(crate) reprieve: Option<Reprieve>,
}

impl Pool {
    /// By chip.
    pub(crate) fn loads(&self) -> Vec<ChipLoad> {
        let load = |queue: &ChildQueue| ChipLoad {
            in_ring: queue.len(),
            oldest: queue.entries.front().map(|entry| entry.hold.id()),
            is_ready: queue.is_ready(),
            is_retired: queue.is_retired(),
            reprieve: queue.reprieve,
        };
        self.with(|pool| pool.queues.iter().map(load).collect()).unwrap_or_default()
    }

    pub(crate) fn has_reprieves(&self) -> bool {
        self.with(|pool| pool.queues.iter().any(|queue| queue.reprieve.is_some())).unwrap_or(false)
    }

    pub(crate) fn device_tasks_in_ring(&self, index: usize) -> usize {
        let count = |pool: &mut PoolState| {
            pool.queues[index].entries.iter().filter(|entry| entry.hold.is_device_task()).count()
        };
        self.with(count).unwrap_or(0)
    }

    /// Gives the present process of child `index` a reprieve before it is killed or recycled.
    pub(crate) fn set_keeps_data(&self, index: usize) {
        self.with(|pool| pool.queues[index].keeps_data = true);
    }

    /// Ends the reprieve of child `index`.
    pub(crate) fn let_go(&self, index: usize) {
        self.with(|pool| pool.queues.end_reprieve(index));
    }

    /// Kills child `index` with no reprieve.
    pub(crate) fn kill(&self, index: usize, why: String) {
        self.with(|pool| pool.queues.kill_at_once(index, why));
    }

    /// Has child `index` look at its link. An error if it has been given up.
    pub(crate) fn wake_child(&self, index: usize) -> Result<()> {
        let wake = |PoolState { queues, lifecycle, .. }: &mut PoolState| {
            lifecycle.revive(queues, index, clock::now());
            let queue = &queues[index];
            queue.ring.force_wake();
            match &queue.state {
                State::Retired { why, .. } => {
                    Err(error!(WorkerDied, "cannot run: {} is given up: {why}", queue.place))
                }
                _ => Ok(()),
            }
        };
        self.with(wake).unwrap_or(Ok(()))
    }

    /// Takes back what child `index` has not started, and gives up the ready device tasks that were
    /// meant for it.
    pub(crate) fn recall(&self, index: usize, ended: &mut Ended) -> Vec<Hold> {
        let is_recalled = |hold: &Hold| {
            let size = hold.options().group_size as usize;
            hold.is_device_task()
                && hold.pin().is_some_and(|first| (first..first + size).contains(&index))
        };
        let recall = |pool: &mut PoolState| {
            if !pool.queues[index].is_broken() {
                let keep = pool.queues[index].immovable();
                pool.queues.take_back(index, keep, ended);
            }
            let mut holds = pool.queues.backlog.extract(is_recalled);
            holds.extend(pool.groups.extract(&mut pool.queues, is_recalled));
            pool.post_queued(ended);
            holds
        };
        self.with(recall).unwrap_or_default()
    }
}
