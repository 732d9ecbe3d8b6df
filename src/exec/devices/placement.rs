//! Which chip a device task goes to, and what becomes of the tasks of a chip that has too many, is
//! about to be stopped, or has died.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::copies::{Contents, Effect};
use super::task::{DeviceTask, Stage};
use super::{Shared, State, span};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::pool::{ChipLoad, Reprieve};
use crate::graph::{Flag, Phase};

/// The bounds of the time between two searches for tasks to move. It doubles while they find none.
const MIN_INTERVAL: u64 = MS;
const MAX_INTERVAL: u64 = 32 * MS;
/// A task moves once it has waited as long as moving its inputs would take, at this rate.
const BYTES_PER_NANOSECOND: u64 = 2;

/// A task fails when this many processes have died while they fetched its bytes, since a hook may
/// be what kills them.
const MOST_DEATHS: u8 = 3;

#[derive(Default)]
pub(super) struct Balance {
    next: u64,
    interval: u64,
}

type ByChip = SmallVec<[usize; 16]>;

impl State {
    /// By chip, the bytes of the inputs of `task` that it holds.
    fn held(&mut self, task: &DeviceTask, member: usize) -> ByChip {
        let mut held = smallvec![0; self.chips.len()];
        let inputs = task.uses.iter().filter(|arg| arg.reads && usize::from(arg.member) == member);
        inputs.for_each(|arg| self.copies.count_held(arg.tile, &mut held));
        held
    }

    /// Queues a ready task for the chip that holds most of its inputs, or else has least to do.
    pub(super) fn place(&mut self, shared: &Shared, id: u64, mut task: DeviceTask) {
        let choices = self.chips.len() - task.members + 1;
        if let Some(pool) = shared.pool().filter(|_| task.is_movable && choices > 1) {
            let loads = pool.loads();
            let held: SmallVec<[_; 1]> = (0..task.members).map(|it| self.held(&task, it)).collect();
            let cost = |&first: &usize| {
                let (chips, ours) = (first..first + task.members, &self.admission.chips);
                let is_out = |it: usize| loads[it].is_retired || ours[it].closing_since.is_some();
                let held = chips.clone().zip(&held).map(|(chip, held)| held[chip]).sum::<usize>();
                let load = chips.clone().map(|it| ours[it].tasks.max(loads[it].in_ring));
                (chips.clone().any(is_out), Reverse(held), load.sum::<usize>())
            };
            task.chip = (0..choices.min(loads.len())).min_by_key(cost).unwrap_or(0);
        }
        self.admission.enqueue(id, task);
    }

    /// Withdraws the tasks of `chip` that have not started, and gives those that are ready, oldest
    /// first. The others are admitted again when they are.
    fn recall(&mut self, shared: &Shared, chip: usize) -> Vec<(u64, DeviceTask)> {
        let recalled = shared.pool().map(|it| it.recall(chip, &mut self.released.ended));
        let mut holds: FxHashMap<_, _> =
            recalled.into_iter().flatten().map(|hold| (hold.id(), hold)).collect();
        let on_chip = self.admission.tasks.iter().filter(|(_, task)| task.chips().contains(&chip));
        let mut ready = Vec::new();
        for id in on_chip.map(|(&id, _)| id).collect::<Vec<_>>() {
            let (task, hold) =
                (self.admission.tasks.get_mut(&id).expect("it was listed"), holds.remove(&id));
            let effect = match task.stage {
                Stage::Posted if hold.is_none() => {
                    let locked = shared.surroundings.table().lock(id).expect("it has not left");
                    let (state, is_in_ring) =
                        (locked.state(), locked.node().whereabouts().is_some());
                    if !task.is_pipelined || is_in_ring || state.phase() == Phase::Running {
                        task.is_movable = false;
                        continue;
                    }
                    // The pool has taken it back, or it has failed and will leave in a moment.
                    if state.has(Flag::Faulted) { Effect::Spoilt } else { Effect::None }
                }
                _ => Effect::None,
            };
            let mut task = self.withdraw(id, effect).expect("it was listed");
            if let Some(hold) = hold.or(task.hold.take()) {
                let (stage, is_pipelined, lost) = (Stage::Queued, false, Vec::new());
                ready
                    .push((id, DeviceTask { stage, hold: Some(hold), is_pipelined, lost, ..task }));
            }
        }
        ready.sort_unstable_by_key(|(_, task)| task.rank);
        ready
    }

    /// See [`super::Devices::on_child_exit`].
    pub(super) fn lose_chip(&mut self, shared: &Shared, chip: usize, how: &str) {
        shared.ports[chip].reset();
        let error = error!(WorkerDied, "was lost: {} {how}", shared.place(chip));
        if let Some(id) = self.abandon_operations(chip)
            && let Some(task) = self.admission.tasks.get_mut(&id)
        {
            task.deaths += 1;
            if task.deaths >= MOST_DEATHS {
                self.fail(id, error.clone());
            }
        }
        let ready = self.recall(shared, chip);
        for task in self.admission.tasks.values_mut().filter(|task| task.chips().contains(&chip)) {
            task.lost.push((chip, error.clone()));
        }
        let segments = std::mem::take(&mut self.chips[chip]);
        for range in segments.ranges() {
            self.losses.lose(shared, &mut self.copies, (chip, span(&range)), how);
        }
        self.admission.chips[chip].closing_since = None;
        ready.into_iter().for_each(|(id, task)| self.place(shared, id, task));
    }

    /// Brings home the only copies on the chips that the pool is about to kill or recycle, and then
    /// lets it. So the cancel of one task loses no result of another. Gives the time of the next call.
    pub(super) fn evacuate(&mut self, shared: &Shared, now: u64) -> u64 {
        let Some(pool) = shared.pool().filter(|pool| pool.has_reprieves()) else { return NEVER };
        for (chip, ChipLoad { in_ring, reprieve, .. }) in pool.loads().into_iter().enumerate() {
            let Some(reprieve) = reprieve else { continue };
            if self.admission.chips[chip].closing_since.is_none() {
                self.admission.chips[chip].closing_since = Some(now);
                let ready = self.recall(shared, chip);
                ready.into_iter().for_each(|(id, task)| self.place(shared, id, task));
            }
            let is_posted =
                |it: &&DeviceTask| it.stage == Stage::Posted && it.chips().contains(&chip);
            // What a task has written counts only once it has left.
            let mut is_saved = self.admission.tasks.values().filter(is_posted).count()
                <= if in_ring == 0 { 0 } else { pool.device_tasks_in_ring(chip) };
            for range in self.chips[chip].ranges() {
                self.copies.save(chip, &range);
                is_saved &= self.copies.contents(chip, &range) <= Contents::Copies;
            }
            let since = self.admission.chips[chip].closing_since.unwrap_or(now);
            if is_saved
                || matches!(reprieve, Reprieve::FromKill)
                    && now >= since.saturating_add(shared.grace)
            {
                pool.let_go(chip);
            }
        }
        now + MIN_INTERVAL
    }

    /// Moves tasks that wait behind others to a chip that is idle. Gives the time of the next call.
    pub(super) fn rebalance(&mut self, shared: &Shared, now: u64) -> u64 {
        let pool = shared.pool().filter(|_| self.chips.len() > 1);
        let Some(pool) = pool.filter(|_| !self.admission.tasks.is_empty()) else {
            self.admission.balance = Balance::default();
            return NEVER;
        };
        if now >= self.admission.balance.next {
            let loads = pool.loads();
            let is_idle = |&chip: &usize| {
                let (ours, load) = (&self.admission.chips[chip], &loads[chip]);
                ours.tasks + load.in_ring == 0 && load.is_ready
            };
            let idle: ByChip = (0..loads.len()).filter(is_idle).collect();
            let has_moved = !idle.is_empty() && self.steal(shared, &loads, &idle);
            let Balance { next, interval } = &mut self.admission.balance;
            *interval = if has_moved { 0 } else { 2 * *interval }.clamp(MIN_INTERVAL, MAX_INTERVAL);
            *next = now + *interval;
        }
        self.admission.balance.next
    }

    /// Shares the tasks that could start elsewhere, of the chip that has most of them, with the
    /// `idle` chips. False if there are none.
    fn steal(&mut self, shared: &Shared, loads: &[ChipLoad], idle: &[usize]) -> bool {
        let (now, tasks) = (clock::coarse(), &self.admission.tasks);
        let mut by_chip = vec![Vec::new(); loads.len()];
        for (&id, task) in tasks.iter().filter(|(_, task)| task.is_movable && task.members == 1) {
            let leaders = self.admission.predecessors.get(&id).into_iter().flatten();
            let is_ready = !leaders.into_iter().any(|it| tasks.contains_key(it));
            if !is_ready || loads[task.chip].oldest.is_none_or(|oldest| oldest == id) {
                continue;
            }
            let mut held: ByChip = smallvec![0; loads.len()];
            let inputs = task.uses.iter().filter(|arg| arg.reads);
            inputs.for_each(|arg| self.copies.count_held(arg.tile, &mut held));
            let bytes = held[task.chip].saturating_sub(held[idle[0]]) as u64;
            if now >= task.since + MIN_INTERVAL + bytes / BYTES_PER_NANOSECOND {
                by_chip[task.chip].push((task.rank, id));
            }
        }
        let busiest = by_chip.into_iter().enumerate().max_by_key(|(_, tasks)| tasks.len());
        let Some((chip, mut waiting)) = busiest.filter(|(_, tasks)| !tasks.is_empty()) else {
            return false;
        };
        waiting.sort_unstable();
        let staying = waiting.len() / (idle.len() + 1);
        let moving: FxHashSet<_> = waiting[staying..].iter().map(|&(_, id)| id).collect();
        let mut targets = idle.iter().cycle();
        let mut has_moved = false;
        for (id, mut task) in self.recall(shared, chip) {
            if moving.contains(&id) {
                (task.chip, task.since) = (*targets.next().expect("some are idle"), now);
                has_moved = true;
            }
            self.admission.enqueue(id, task);
        }
        has_moved
    }
}
