//! The way of a device task from `Queued` to its end.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::copies::{Effect, Pending};
use super::losses::Writer;
use super::placement::Balance;
use super::segments::{Claim, Room};
use super::task::{DeviceTask, Rank, Stage};
use super::transfers::Waiter;
use super::{Shared, State};
use crate::error::error;
use crate::exec::pipeline::{self, can_pipeline};
use crate::graph::tile::Tile;
use crate::graph::{Flag, Hold, Node};
use crate::{Error, Result};

/// The most ready tasks whose bytes are fetched to one chip at a time. More would only be fetched
/// in vain if another chip falls idle.
const PREFETCH_DEPTH: usize = 64;
/// How many of a posted task's newest successors are examined.
const MOST_SUCCESSORS: usize = 32;

pub(super) type Ids = SmallVec<[u64; 4]>;

#[derive(Default)]
pub(super) struct Chip {
    queue: BTreeMap<Rank, u64>,
    /// Its tasks, and how many of them have been given room without being pipelined.
    pub(super) tasks: usize,
    prefetched: usize,
    /// When the pool began to keep its process alive for its bytes. It takes no task meanwhile.
    pub(super) closing_since: Option<u64>,
}

pub(super) struct Admission {
    pub(super) tasks: FxHashMap<u64, DeviceTask>,
    pub(super) chips: Box<[Chip]>,
    /// The number of `Queued` tasks.
    queued: usize,
    /// For a device task that is not ready: those of its predecessors that have been seen `Posted`.
    pub(super) predecessors: FxHashMap<u64, Ids>,
    /// Such tasks whose list has grown.
    pub(super) candidates: VecDeque<u64>,
    arrivals: u64,
    pub(super) balance: Balance,
}

impl Admission {
    pub(super) fn new(chips: usize) -> Self {
        Self {
            tasks: FxHashMap::default(),
            chips: (0..chips).map(|_| Chip::default()).collect(),
            queued: 0,
            predecessors: FxHashMap::default(),
            candidates: VecDeque::new(),
            arrivals: 0,
            balance: Balance::default(),
        }
    }

    pub(super) fn has_queued(&self, chip: usize) -> bool {
        !self.chips[chip].queue.is_empty()
    }

    /// The task `id`, if another may be pipelined behind it.
    fn leader(&self, id: u64) -> Option<&DeviceTask> {
        let task = self.tasks.get(&id).filter(|it| it.stage == Stage::Posted && it.lost.is_empty());
        task.filter(|it| it.may_lead)
    }

    /// Notes that task `id` has an edge from each of `predecessors` that has not ended.
    pub(super) fn expect(&mut self, id: u64, predecessors: &[u64]) {
        for &predecessor in predecessors {
            if self.leader(predecessor).is_some() {
                let known = self.predecessors.entry(id).or_default();
                if !known.contains(&predecessor) {
                    known.retain(|it| self.tasks.contains_key(it));
                    known.push(predecessor);
                }
            }
        }
        if self.predecessors.contains_key(&id) {
            self.candidates.push_back(id);
        }
    }

    /// A hold on task `id`, its predecessors and their chip, if it waits for nothing but tasks that
    /// are `Posted` there. The hold is to be posted or shed.
    fn hold_successor(&self, shared: &Shared, id: u64) -> Option<(Hold, Ids, usize)> {
        let mut leaders = self.predecessors.get(&id)?.clone();
        leaders.retain(|it| self.leader(*it).is_some());
        let chip = self.tasks[leaders.first()?].chip;
        let locked = shared.surroundings.table().lock(id)?;
        if locked.state().has(Flag::Faulted) || leaders.iter().any(|it| self.tasks[it].chip != chip)
        {
            return None;
        }
        // SAFETY: a task keeps its edges until it has left, which needs the gate's lock.
        let hold = unsafe { Hold::of_successor(locked.node(), leaders.len() as u32) }?;
        Some((hold, leaders, chip))
    }

    pub(super) fn enqueue(&mut self, id: u64, task: DeviceTask) {
        for chip in &mut self.chips[task.chips()] {
            chip.queue.insert(task.rank, id);
            chip.tasks += 1;
        }
        self.queued += 1;
        self.tasks.insert(id, task);
    }

    fn new_task(&mut self, node: &Node) -> DeviceTask {
        self.arrivals += 1;
        DeviceTask::new(node, self.arrivals)
    }
}

impl State {
    /// See [`super::Devices::admit`].
    pub(super) fn admit(&mut self, shared: &Shared, hold: Hold) {
        let id = hold.id();
        self.admission.predecessors.remove(&id);
        // A cancel that came before this lock has found nothing to purge.
        if hold.state().has(Flag::Faulted) {
            return self.released.ended.push(hold);
        }
        match self.admission.tasks.get_mut(&id) {
            // It was pipelined, and the pool has taken it back.
            Some(task) if task.stage == Stage::Posted => self.hand_over(shared, hold),
            Some(task) => {
                task.hold = Some(hold);
                self.fetch(shared, id);
            }
            None => {
                let mut task = self.admission.new_task(&hold);
                task.hold = Some(hold);
                self.place(shared, id, task);
            }
        }
    }

    /// Admits task `id` behind its predecessors, if they are all `Posted` on one chip.
    pub(super) fn pipeline(&mut self, shared: &Shared, id: u64) {
        if self.admission.tasks.contains_key(&id) {
            return self.fetch(shared, id);
        }
        let Some((hold, leaders, chip)) = self.admission.hold_successor(shared, id) else { return };
        let (options, task) = (hold.options(), self.admission.new_task(&hold));
        let mut on_host = hold.args().iter().filter(|it| !it.is_on_device()).filter_map(Tile::of);
        let mut written = leaders.iter().flat_map(|it| &self.admission.tasks[it].host_writes);
        let may_follow = can_pipeline(&hold)
            && !task.has_retries
            && options.pin.is_none_or(|pin| pin as usize == chip)
            && self.admission.chips[chip].closing_since.is_none()
            && on_host.all(|tile| self.copies.is_untouched(tile))
            && !written.any(|tile| task.uses.iter().any(|arg| arg.tile.overlaps(tile)));
        let mut locked = hold.lock();
        let is_admitted = may_follow && !locked.state().has(Flag::Faulted);
        if is_admitted {
            locked.set(Flag::Prefetched, true);
            self.admission.enqueue(id, DeviceTask { chip, is_pipelined: true, ..task });
        }
        drop(locked);
        hold.shed(1);
    }

    /// Gives room to the first task of some queue, or removes it. False if none can go on.
    pub(super) fn reserve_next(&mut self, shared: &Shared) -> bool {
        self.admission.queued != 0 && (0..self.chips.len()).any(|chip| self.reserve(shared, chip))
    }

    fn reserve(&mut self, shared: &Shared, chip: usize) -> bool {
        let Admission { tasks, chips, queued, .. } = &mut self.admission;
        let Some((_, &id)) = chips[chip].queue.first_key_value() else { return false };
        let task = tasks.get_mut(&id).expect("it is queued");
        let has_turn = |it: &Chip| {
            it.queue.first_key_value().is_some_and(|(_, &first)| first == id)
                && it.closing_since.is_none()
                && (task.is_pipelined || it.prefetched < PREFETCH_DEPTH)
        };
        if task.chip != chip || !chips[task.chips()].iter().all(has_turn) {
            return false;
        }
        let max_bytes = shared.max_bytes.load(Relaxed);
        let mut is_ready = true;
        for chip in task.chips() {
            let (hulls, may_save) = (&task.hulls(chip), task.hold.is_some());
            let bytes = hulls.iter().map(|hull| hull.len()).sum::<usize>();
            if max_bytes != 0 && bytes > max_bytes {
                let error = error!(
                    OutOfMemory,
                    "cannot run: its device arguments span {bytes} bytes, but `max_bytes` is {max_bytes}"
                );
                self.fail(id, error);
                return true;
            }
            let claim = Claim { task: id, chip, hulls, max_bytes, may_save };
            match self.chips[chip].make_room(&mut self.copies, &claim) {
                Room::Ready => {}
                // It tries again when it is ready, and holds up no other task meanwhile.
                Room::Taken if !may_save => {
                    self.withdraw(id, Effect::NotPosted);
                    return true;
                }
                Room::Coming | Room::Taken => is_ready = false,
            }
        }
        if !is_ready {
            return false;
        }
        for chip in task.chips() {
            task.hulls(chip).iter().for_each(|hull| self.chips[chip].set_pinned(hull, true));
            chips[chip].queue.pop_first();
            chips[chip].prefetched += usize::from(!task.is_pipelined);
        }
        task.uses.iter().for_each(|arg| self.copies.add_user(arg));
        (task.stage, task.clears, *queued) = (Stage::Reserved, None, *queued - 1);
        self.fetch(shared, id);
        true
    }

    /// Starts the transfers that task `id` lacks, if it is `Reserved`, or else posts it.
    pub(super) fn fetch(&mut self, shared: &Shared, id: u64) {
        let Some(task) = self.admission.tasks.get(&id).filter(|it| it.stage == Stage::Reserved)
        else {
            return;
        };
        let terms = (task.epoch, task.has_retries);
        let pending = task.uses.iter().try_fold(None, |latest, arg| {
            Ok(latest.max(self.copies.fetch(id, task.chip_of(arg), arg, terms)?))
        });
        match pending.map(|pending| pending.or_else(|| self.clear_outputs(id))) {
            Ok(Some(transfer)) => self.copies.transfers.wait_for(transfer, Waiter::Task(id)),
            Ok(None) => self.post(shared, id),
            Err(loss) => self.fail(id, loss),
        }
    }

    /// Has zeros put where task `id` would otherwise find the bytes of some other buffer.
    fn clear_outputs(&mut self, id: u64) -> Pending {
        let task = self.admission.tasks.get_mut(&id).expect("it is reserved");
        let clears = task.clears.get_or_insert_with(|| {
            let outputs = task.uses.iter().filter(|arg| !arg.reads);
            let outputs = outputs.map(|arg| (task.chip + usize::from(arg.member), arg.tile));
            let outputs = outputs.filter(|&(chip, _)| self.chips[chip].can_clear());
            outputs.filter_map(|(chip, tile)| self.copies.clear_missing(id, chip, tile)).collect()
        });
        clears.iter().copied().rfind(|&it| self.copies.transfers.is_under_way(it))
    }

    /// Gives the pool task `id`, which has its bytes. One that is not ready, and cannot be posted
    /// behind its predecessors, stays `Reserved`.
    fn post(&mut self, shared: &Shared, id: u64) {
        let task = self.admission.tasks.get_mut(&id).expect("it is reserved");
        let (chip, ready) = (task.chip, task.hold.take());
        let (hold, leaders) = match ready {
            Some(hold) => (hold, Ids::new()),
            None => match self.admission.hold_successor(shared, id) {
                Some((hold, leaders, _)) => (hold, leaders),
                None => return,
            },
        };
        hold.assign_chip(chip);
        // Once the pool has the hold, the task may run, but it cannot leave and lose its edges.
        let successors = hold.successors().take(MOST_SUCCESSORS);
        let successors: Ids = successors.filter(|it| it.is_device_task()).map(Node::id).collect();
        match shared.pool().filter(|_| !leaders.is_empty()) {
            None => self.hand_over(shared, hold),
            Some(pool) => {
                if let Some(refused) = pool.post_behind(shared.surroundings.table(), hold, &leaders)
                {
                    return refused.shed(1);
                }
            }
        }
        let task = self.admission.tasks.get_mut(&id).expect("it is reserved");
        task.stage = Stage::Posted;
        for arg in task.uses.iter().filter(|arg| arg.writes) {
            self.copies.add_writer(task.chip_of(arg), arg.tile);
        }
        if shared.pool().is_some() {
            successors.iter().rev().for_each(|&next| self.admission.expect(next, &[id]));
        }
    }

    fn hand_over(&mut self, shared: &Shared, hold: Hold) {
        match shared.pool() {
            Some(pool) => pool.enqueue([hold].into_iter(), false, &mut self.released.ended),
            None => self.released.local.push(hold),
        }
    }

    /// Removes task `id`, and gives back all that it has.
    pub(super) fn withdraw(&mut self, id: u64, effect: Effect) -> Option<DeviceTask> {
        let task = self.admission.tasks.remove(&id)?;
        for index in task.chips() {
            let chip = &mut self.admission.chips[index];
            chip.tasks -= 1;
            if task.stage == Stage::Queued {
                chip.queue.remove(&task.rank);
                continue;
            }
            chip.prefetched -= usize::from(!task.is_pipelined);
            if !task.has_lost(index) {
                task.hulls(index).iter().for_each(|it| self.chips[index].set_pinned(it, false));
            }
        }
        if task.stage == Stage::Queued {
            self.admission.queued -= 1;
            // Segments may have been made for it.
            self.copies.note_unused(task.uses.iter().map(|arg| arg.tile));
            return Some(task);
        }
        for arg in &task.uses {
            let effect = match task.stage {
                Stage::Posted if task.has_lost(task.chip_of(arg)) => Effect::None,
                Stage::Posted => effect,
                _ => Effect::NotPosted,
            };
            self.copies.remove_user(task.chip_of(arg), arg, effect);
        }
        Some(task)
    }

    /// Ends task `id` with `error`, unless it has been posted. One that is not ready is only
    /// withdrawn: if the cause remains, it fails when its turn comes.
    pub(super) fn fail(&mut self, id: u64, error: Error) {
        if self.admission.tasks.get(&id).is_some_and(|task| task.stage != Stage::Posted)
            && let Some(hold) = self.withdraw(id, Effect::NotPosted).and_then(|task| task.hold)
        {
            pipeline::fail(hold, error, &mut self.released.ended);
        }
    }

    /// See [`super::Devices::purge`].
    pub(super) fn purge(&mut self, id: u64) {
        let hold = self.admission.tasks.get(&id).and_then(|task| task.hold.as_ref());
        if hold.is_some_and(|hold| hold.state().has(Flag::Faulted)) {
            let task = self.withdraw(id, Effect::NotPosted);
            self.released.ended.extend(task.and_then(|task| task.hold));
        }
    }

    /// See [`super::Devices::activity`].
    pub(super) fn activity(&self, shared: &Shared, id: u64) -> Option<String> {
        let task = self.admission.tasks.get(&id).filter(|task| task.hold.is_some())?;
        let lack = if task.stage == Stage::Queued { "room" } else { "its arguments to arrive" };
        Some(format!("is ready, and waits for {lack} on {}", shared.place(task.chip)))
    }

    /// See [`super::Devices::leave`].
    pub(super) fn leave(&mut self, node: &Node, has_succeeded: bool) -> Result<()> {
        let id = node.id();
        self.admission.predecessors.remove(&id);
        self.losses.note_client(node);
        self.home.coverage.note(node);
        let lost = self.admission.tasks.get(&id).and_then(|task| task.lost.first());
        let error = lost.map(|(_, error)| error.clone()).filter(|_| has_succeeded);
        let effect = match has_succeeded && error.is_none() {
            true => Effect::Written(Writer::of(node)),
            false => Effect::Spoilt,
        };
        // It may have written bytes on the host that it has also read on the device.
        let host_writes = self.withdraw(id, effect).map(|task| task.host_writes);
        host_writes.into_iter().flatten().for_each(|tile| self.copies.invalidate(tile));
        error.map_or(Ok(()), Err)
    }
}
