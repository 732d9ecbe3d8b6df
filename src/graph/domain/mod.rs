//! A *domain* is a dependency scope: a set of tasks that are ordered among themselves. The tasks nested
//! in one task form one. Those from outside are in *root* domains, of which there is one for each shard,
//! and which pass the history of bytes to each other. One thread at a time uses a domain. A task that ends
//! never touches it: the submitter finds out later, by looking at the slot.

mod handover;

use std::collections::VecDeque;
use std::ops::Range;

use self::handover::ForeignTasks;
use super::dependencies::{Dependency, Gatherer, merge_duplicates};
use super::joins::{JoinNodes, Joiner};
use super::poison::PoisonCheck;
use super::slot::MOST_UNLINKED;
use super::tile::Tile;
use super::tracker::{Footprint, Outline, Progress, TaskRef, Tracker};
use super::{
    Failures, Hold, Label, Node, Order, SubmittedBy, Table, TaskId, Users, Vacant, first_seq,
};
use crate::Result;
use crate::call::Arg;

/// A slot is prefetched this many submits before it is filled.
const AHEAD: usize = 6;
/// How many slots are prefetched together, before they are looked at for their end.
const REAP_CHUNK: usize = 32;
/// The most slots taken from the table at once.
const GROWTH: usize = 64;
/// Ended tasks are looked for after this many submits, so that the slots in use stay few and warm.
const REAP_EVERY: u64 = 256;
/// This many unfinished tasks are a burst, whose memory is given back when most of them have ended.
const BURST: usize = 1024;

#[derive(Default)]
pub(crate) struct Domain {
    tracker: Tracker,
    /// Whether a task has had arguments since the last `reset`.
    has_used_tracker: bool,
    /// The tasks not yet seen to have ended, in submit order.
    live: VecDeque<TaskRef>,
    /// The next to be used is last.
    free: Vec<Vacant>,
    foreign: ForeignTasks,
    /// That of the latest task.
    seq: u64,
    /// What is added to a `seq` to give its `Order::root_seq`, wrapping around.
    skew: u64,
    /// All tasks up to this `seq` have left `live` and `foreign`.
    reaped: u64,
    /// The length of `live` after the last sweep.
    swept: usize,
    /// About the greatest length of `live` since the last burst ended.
    peak: usize,
    joins: JoinNodes,
    /// No task before this `seq` is `Unlinked`.
    linked_before: u64,
    /// The `seq` of the latest task with a completion callback.
    last_with_callback: u64,
    /// The priority and the `seq` of the latest task that has one.
    last_ranked: (i32, u64),
    /// Of the task being added.
    footprint: Footprint,
    dependencies: Vec<Dependency>,
    poison: PoisonCheck,
}

struct Outcomes<'a> {
    table: &'a Table,
    failures: &'a Failures,
    /// Every task before this one has ended.
    oldest: u64,
}

impl Progress for Outcomes<'_> {
    #[inline]
    fn finished(&self, task: TaskRef) -> bool {
        task.seq < self.oldest || self.table.has_ended(task.id)
    }

    fn poisoned(&self, task: TaskRef) -> bool {
        self.failures.poisons(self.table, task.id)
    }

    fn failed(&self, task: TaskRef) -> bool {
        self.failures.get(self.table, task.id).is_some()
    }
}

impl Domain {
    /// The root domain of `shard`.
    pub(crate) fn root(shard: usize) -> Self {
        let seq = first_seq(shard);
        Self { seq, reaped: seq, skew: seq.wrapping_neg(), ..Self::default() }
    }

    /// No task here has a later `Order::root_seq`, and the next one will.
    #[inline]
    pub(crate) fn clock(&self) -> u64 {
        self.seq.wrapping_add(self.skew)
    }

    #[inline]
    pub(crate) fn advance_clock(&mut self, to: u64) {
        self.skew = self.clock().max(to).wrapping_sub(self.seq);
    }

    /// The `seq` that divides its unfinished tasks as the `Order::root_seq` `clock` does.
    pub(crate) fn seq_at(&self, table: &Table, clock: u64) -> u64 {
        if clock >= self.clock() {
            return self.seq;
        }
        // SAFETY: an entry of `live` stands for the slot's only `Vacant`.
        let is_due = |task: &TaskRef| unsafe { table.root_seq_of(task.id) } <= clock;
        self.live.get(self.live.partition_point(is_due)).map_or(self.seq, |later| later.seq - 1)
    }

    /// The number of tasks that may be unfinished.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.live.len()
    }

    /// The `seq` of the latest task.
    #[inline]
    pub(crate) fn seq(&self) -> u64 {
        self.seq
    }

    /// The ids of the tasks that may be unfinished, in submit order.
    pub(crate) fn ids(&self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        self.live.iter().map(|task| task.id)
    }

    /// Every task before this one has ended.
    #[inline]
    fn oldest(&self) -> u64 {
        self.reaped + 1
    }

    #[inline]
    fn outcomes<'a>(&self, table: &'a Table, failures: &'a Failures) -> Outcomes<'a> {
        Outcomes { table, failures, oldest: self.oldest() }
    }

    /// Called after tasks have been removed from the front of `live`. Their slots are in `free`,
    /// from index `first` on.
    fn note_removal(&mut self, table: &Table, first: usize) {
        self.free[first..].reverse();
        let oldest = self.live.front().map_or(self.seq + 1, |task| task.seq);
        self.reaped = self.foreign.oldest(table).map_or(oldest, |seq| seq.min(oldest)) - 1;
    }

    /// The right to the slot of `task` if it has ended, after which it must leave `live`.
    #[inline(always)]
    fn vacate(table: &Table, task: &TaskRef) -> Option<Vacant> {
        // SAFETY: an entry of `live` stands for the slot's only `Vacant`.
        unsafe { table.vacate(task.id) }
    }

    /// Takes back the slots of the oldest tasks, up to the first unfinished one.
    pub(crate) fn reap(&mut self, table: &Table) {
        let first = self.free.len();
        let mut count = 0;
        while let Some(task) = self.live.get(count) {
            if count % REAP_CHUNK == 1 {
                // For writing: a line that has only been read would have to be fetched again.
                self.live.range(count..).take(REAP_CHUNK).for_each(|task| table.prefetch(task.id));
            }
            let Some(vacant) = Self::vacate(table, task) else { break };
            self.free.push(vacant);
            count += 1;
        }
        self.live.drain(..count);
        self.note_removal(table, first);
    }

    /// Takes back the slots of all tasks that have ended.
    pub(crate) fn sweep(&mut self, table: &Table) {
        let first = self.free.len();
        self.live.retain(|task| {
            Self::vacate(table, task).map(|vacant| self.free.push(vacant)).is_none()
        });
        self.note_removal(table, first);
        self.swept = self.live.len();
    }

    /// The latest unfinished task up to `seq`.
    pub(crate) fn last_unfinished(&mut self, table: &Table, seq: u64) -> Option<u64> {
        self.reap(table);
        let mut end = self.live.partition_point(|task| task.seq <= seq);
        let old_end = end;
        while let Some(vacant) =
            end.checked_sub(1).and_then(|last| Self::vacate(table, &self.live[last]))
        {
            self.free.push(vacant);
            end -= 1;
        }
        self.live.drain(end..old_end);
        end.checked_sub(1).map(|last| self.live[last].id)
    }

    /// Makes the domain as new. All its tasks have ended.
    pub(crate) fn reset(&mut self, table: &Table) {
        while let Some(task) = self.live.pop_back() {
            self.free.push(Self::vacate(table, &task).expect("it has ended"));
        }
        self.reaped = self.seq;
        if std::mem::take(&mut self.has_used_tracker) {
            self.tracker.clear();
        }
        self.joins.shrink(table);
        self.dependencies.clear();
        self.dependencies.shrink_to(BURST);
        (self.swept, self.peak) = (0, 0);
        if self.free.len() > GROWTH {
            table.take_back(self.free.drain(GROWTH..));
            self.free.shrink_to(4 * GROWTH);
            self.live.shrink_to(4 * GROWTH);
        }
    }

    /// Gives back the free slots that it does not need for `most` unfinished tasks.
    pub(crate) fn keep_slots_for(&mut self, table: &Table, most: usize) {
        let spare = (self.free.len() + self.live.len()).saturating_sub(most + 2 * GROWTH);
        if spare != 0 {
            table.take_back(self.free.drain(..spare.min(self.free.len())));
        }
    }

    /// Gives all its slots back. All its tasks have ended.
    pub(crate) fn dissolve(mut self, table: &Table) {
        self.reap(table);
        self.joins.shrink(table);
        table.take_back(self.free.into_iter());
    }

    /// Gives back the memory of a burst of tasks, if that is over.
    pub(crate) fn shrink(&mut self, table: &Table, failures: &Failures) {
        if self.end_burst(table) {
            self.tracker.tidy(&self.outcomes(table, failures));
        }
    }

    #[inline(always)]
    fn tidy_tracker(&mut self, table: &Table, failures: &Failures) {
        if self.tracker.is_untidy() {
            // The tracker then has fewer slots to look at, one cache miss after another.
            self.reap(table);
            self.tracker.tidy(&self.outcomes(table, failures));
        }
    }

    /// The same, but the tracker's memory waits for its next `tidy`. True if a burst has ended.
    fn end_burst(&mut self, table: &Table) -> bool {
        self.peak = self.peak.max(self.live.len());
        let has_ended = self.peak >= BURST && self.live.len() <= self.peak / 8;
        if has_ended {
            self.peak = 0;
            self.tracker.end_burst();
            self.joins.shrink(table);
            Vacant::shrink_all(&mut self.free, self.dependencies.capacity() > BURST);
            self.dependencies.clear();
            self.dependencies.shrink_to(BURST);
        }
        has_ended
    }

    /// Starts on a new task: looks up its `args`, and finds a slot. `check` sees each tile, with a
    /// word of its own that is kept with the tile. Nothing has changed after an error.
    #[inline(always)]
    pub(crate) fn prepare(
        &mut self,
        table: &Table,
        failures: &Failures,
        args: &[Arg],
        check: impl FnMut(&Outline, &mut u64) -> Result<()>,
    ) -> Result<Vacant> {
        self.tidy_tracker(table, failures);
        self.dependencies.clear();
        self.poison.begin(failures, &self.tracker, args);
        match args {
            [] => self.footprint.clear(),
            _ => {
                self.has_used_tracker = true;
                self.tracker.look_up(args, &mut self.footprint, check)?
            }
        }
        loop {
            if self.free.len() <= AHEAD.min(self.live.len()) || self.seq.is_multiple_of(REAP_EVERY)
            {
                self.restock(table)?;
            }
            if let Some(vacant) = self.free.pop().filter(|vacant| !vacant.is_worn()) {
                return Ok(vacant);
            }
        }
    }

    #[cold]
    fn restock(&mut self, table: &Table) -> Result<()> {
        self.reap(table);
        // One long task at the front must not keep the slots of all later ones.
        if self.live.len() >= 2 * self.swept.max(8192) {
            self.sweep(table);
        }
        self.end_burst(table);
        let wanted = (self.live.len() + 2).min(GROWTH);
        if self.free.len() < wanted {
            let kept = self.free.len();
            table.lend(wanted, &mut self.free)?;
            self.free[kept..].reverse();
            self.free.rotate_left(kept);
        }
        Ok(())
    }

    /// Fetches the slot that will be used a few tasks from now, for a payload of `bytes`, and gives
    /// its next id.
    #[inline(always)]
    pub(crate) fn look_ahead(&self, bytes: usize) -> Option<u64> {
        let vacant = &self.free[self.free.len().checked_sub(AHEAD)?];
        vacant.prefetch(bytes);
        Some(vacant.id())
    }

    /// Fetches the heap block of that slot, whose lines are still with the thread that has read them.
    #[inline(never)]
    pub(crate) fn prefetch_spill_ahead(&self) {
        self.free.len().checked_sub(AHEAD).inspect(|&at| self.free[at].prefetch_spill());
    }

    /// Makes the prepared task follow `id` too.
    #[inline]
    pub(crate) fn depend_on(&mut self, id: u64, needs: bool) {
        self.dependencies.push(Dependency::new(id, needs, false));
    }

    /// Notes that the prepared task has a completion callback.
    #[inline]
    pub(crate) fn note_callback(&mut self) {
        self.last_with_callback = self.seq + 1;
    }

    /// Notes that the prepared task has a `priority`. True if the task just before it had the same.
    #[inline]
    pub(crate) fn repeats_priority(&mut self, priority: i32) -> bool {
        std::mem::replace(&mut self.last_ranked, (priority, self.seq + 1)) == (priority, self.seq)
    }

    /// Enters the prepared task, which will have `label`, as a user of its bytes. `witness`, if any,
    /// sees all that it follows, even tasks that ended long ago, and the members of each new join with
    /// that join. True if it is known to wait for none.
    #[inline(always)]
    pub(crate) fn analyse(
        &mut self,
        table: &Table,
        failures: &Failures,
        label: Label,
        (parent, submitter): (Option<&Hold>, SubmittedBy),
        witness: Option<impl FnMut(u64, Option<u64>)>,
    ) -> bool {
        self.poison.submitter = submitter;
        if witness.is_none() && !failures.has_poison() {
            if !self.footprint.is_empty() {
                self.enter_uses::<false>(table, failures, label.id, parent);
            }
            return self.dependencies.is_empty();
        }
        self.analyse_completely(table, failures, label, parent, witness);
        self.dependencies.is_empty() && !self.joins.is_used_by(self.seq + 1)
    }

    #[inline(never)]
    fn analyse_completely(
        &mut self,
        table: &Table,
        failures: &Failures,
        label: Label,
        parent: Option<&Hold>,
        witness: Option<impl FnMut(u64, Option<u64>)>,
    ) {
        self.enter_uses::<true>(table, failures, label.id, parent);
        if let Some(mut witness) = witness {
            self.merge_duplicates();
            self.predecessors().for_each(|earlier| witness(earlier, None));
            for &(member, join) in self.joins.members(self.seq + 1) {
                witness(member, Some(join));
            }
        }
        // Only a task from outside can be tainted, which is what needs the order.
        let task = (label, self.next_order(None));
        self.poison.screen(table, failures, &self.tracker, task, &mut self.dependencies);
    }

    #[inline(never)]
    fn enter_uses<const COMPLETE: bool>(
        &mut self,
        table: &Table,
        failures: &Failures,
        id: u64,
        parent: Option<&Hold>,
    ) {
        let (task, oldest) = (TaskRef { id, seq: self.seq + 1 }, self.oldest());
        let Self { tracker, footprint, dependencies, joins, poison, skew, .. } = self;
        let outcomes = Outcomes { table, failures, oldest };
        if let Some(most) = footprint.direct_bound() {
            // SAFETY: the bound is the footprint's, and nothing has used the tracker since.
            let mut found =
                unsafe { Gatherer::<COMPLETE>::new(dependencies, most, task.seq, oldest) };
            tracker.enter_direct(footprint, task, &outcomes, &mut found);
            return found.finish();
        }
        let (seq, root_seq) = (task.seq, task.seq.wrapping_add(*skew));
        let joiner = &mut Joiner { nodes: joins, table, failures, poison, parent, seq, root_seq };
        tracker.enter(footprint, task, &outcomes, joiner, &mut |other: TaskRef, needs| {
            let is_old = other.seq < oldest;
            if COMPLETE || !is_old {
                dependencies.push(Dependency::new(other.id, needs, is_old));
            }
        });
    }

    #[inline]
    fn merge_duplicates(&mut self) {
        let kept = merge_duplicates(&mut self.dependencies);
        self.dependencies.truncate(kept);
    }

    /// Enters the analysed task, which has these `args`, in the update sets that they have joined.
    #[inline(never)]
    pub(crate) fn join_sets(&mut self, vacant: &mut Vacant, args: &[Arg]) {
        let memberships = vacant.notes().memberships.get_or_insert_default();
        memberships.join(self.footprint.take_memberships(), args);
    }

    /// Whether a join of writers may be among the predecessors of the published task.
    pub(crate) fn may_follow_join(&self) -> bool {
        self.joins.is_used_by(self.seq)
    }

    /// The ids that the published task still waits for.
    #[inline]
    pub(crate) fn predecessors(&self) -> impl ExactSizeIterator<Item = u64> {
        self.dependencies.iter().map(|dependency| dependency.on())
    }

    #[inline(always)]
    fn next_order(&self, parent: Option<&Node>) -> Order {
        Order::new(self.seq + 1, self.clock() + 1, parent, self.poison.submitter.client)
    }

    #[inline(always)]
    fn enter(&mut self, vacant: &Vacant, parent: Option<&Node>) -> Order {
        let order = self.next_order(parent);
        self.seq = order.seq;
        self.live.push_back(TaskRef { id: vacant.id(), seq: self.seq });
        order
    }

    /// Makes the analysed task, which waits for nothing, live and `Queued`.
    #[inline(always)]
    pub(crate) fn publish_queued(&mut self, vacant: Vacant, parent: Option<&Node>) {
        let order = self.enter(&vacant, parent);
        vacant.publish_queued(order);
    }

    /// Whether the analysed task may be `Unlinked`.
    #[inline(always)]
    pub(crate) fn may_put_off_edges(&self, table: &Table, failures: &Failures) -> bool {
        let may_cancel = |it: &Dependency| it.needs() && table.may_have_failed(it.on());
        self.dependencies.len() <= MOST_UNLINKED
            && !self.joins.is_used_by(self.seq + 1)
            && !(failures.has_poison() && self.dependencies.iter().any(may_cancel))
    }

    /// Makes such a task live and `Unlinked`. It is not nested, and follows only tasks in the tracker.
    #[inline(always)]
    pub(crate) fn publish_unlinked(&mut self, vacant: Vacant) {
        let reach = self.seq - self.reaped;
        let order = self.enter(&vacant, None);
        vacant.publish_unlinked(order, &self.dependencies, reach);
    }

    /// Gives all its tasks their edges. That must come between the record of a failure and the end
    /// of its task, which then reaches all that need it, and before any walk along the edges.
    pub(crate) fn link_all(&mut self, table: &Table) {
        let first = self.live.partition_point(|task| task.seq < self.linked_before);
        self.live.range(first..).for_each(|task| table.link(task.id));
        self.linked_before = self.seq + 1;
    }

    /// Makes the analysed task live, behind its dependencies.
    #[inline(always)]
    pub(crate) fn publish(
        &mut self,
        table: &Table,
        failures: &Failures,
        vacant: Vacant,
        parent: Option<&Node>,
    ) -> Hold {
        let order = self.enter(&vacant, parent);
        self.merge_duplicates();
        let dependencies = &mut self.dependencies[..];
        let mut linker = vacant.publish(order, dependencies.len());
        for at in 0..dependencies.len() {
            let (dependency, linked) = (dependencies[at], linker.linked());
            if linker.follow(table, dependency) {
                dependencies[linked] = dependency;
            }
            if dependency.needs() && failures.has_poison() {
                self.poison.inherit(table, failures, linker.node(), dependency.on());
            }
        }
        self.dependencies.truncate(linker.linked());
        if self.joins.is_used_by(order.seq) {
            self.joins.pass_on_failures(table, linker.node());
        }
        linker.finish()
    }

    /// Cancels the `node` that has just been published if a task in its `after` has failed.
    #[inline]
    pub(crate) fn check_after(
        &self,
        table: &Table,
        failures: &Failures,
        node: &Node,
        after: &[TaskId],
    ) {
        if !after.is_empty() && table.has_had_failures() {
            self.poison.inherit_after(table, failures, node, after);
        }
    }

    /// Gives the last writers of all bytes.
    pub(crate) fn all_writers(&self, mut writer: impl FnMut(u64)) {
        self.tracker.writers(Tile::span(1, usize::MAX - 1), |task| writer(task.id));
    }

    /// Gives the last writers of the bytes of `tile` that may be unfinished. A later reader of those
    /// bytes follows them.
    pub(crate) fn recent_writers(&self, tile: Tile, mut writer: impl FnMut(u64)) {
        self.tracker.writers(tile, |task| {
            if task.seq >= self.oldest() {
                writer(task.id);
            }
        });
    }

    /// Forgets the history of a buffer that is being freed, and adds its unfinished users to `users`.
    pub(crate) fn retire_bytes(&mut self, table: &Table, buffer: Range<usize>, users: &mut Users) {
        let (oldest, mut followed) = (self.oldest(), 0);
        self.tracker.retire(buffer, |task, is_followed| {
            if task.seq < oldest {
                return;
            }
            users.may_call_back |= task.seq <= self.last_with_callback;
            if is_followed {
                followed = task.id;
            } else if !table.has_ended(task.id) {
                users.ids.push(task.id);
            }
        });
        // It is still listed for the bytes that nothing has read.
        if followed != 0 {
            users.ids.retain(|id| *id != followed);
        }
    }
}
