//! All the slots of a worker, by id.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::slot::{INDEX_BITS, LOW, Slot, State, prefetch_slot, take_extras, take_slot};
use super::{AppendVec, EndedRange, Flag, Guard, Hold, Node, Options, Phase, Spec, Start, Vacant};
use crate::Result;
use crate::error::ensure;
use crate::limits::MAX_LIVE_TASKS;
use crate::sync::Mutex;

const _: () = assert!(MAX_LIVE_TASKS == 1 << INDEX_BITS);

pub(crate) struct Table {
    slots: AppendVec<Slot>,
    has_had_failures: AtomicBool,
    /// How many of the nodes so far have been joins.
    joins: AtomicU64,
    /// Slots that no domain has.
    spare: Mutex<Vec<Vacant>>,
}

#[inline]
fn needs_notes(spec: Spec, options: &Options) -> bool {
    spec.has(Spec::CALLS_BACK) || !options.is_timing_only()
}

impl Table {
    pub(crate) fn new() -> Self {
        let slots = AppendVec::new(MAX_LIVE_TASKS, "unfinished tasks");
        Self {
            slots,
            has_had_failures: AtomicBool::new(false),
            joins: AtomicU64::new(0),
            spare: Mutex::default(),
        }
    }

    #[inline(always)]
    pub(super) fn slot(&self, id: u64) -> Option<&Slot> {
        self.slots.get((id & LOW) as usize)
    }

    /// Refuses an id that no node has had.
    #[inline]
    pub(crate) fn check_issued(&self, id: u64) -> Result<()> {
        let issued = id > LOW && self.slot(id).is_some_and(|slot| id <= slot.id());
        ensure!(issued, "task id {id} was never issued by this worker");
        Ok(())
    }

    /// The state of `id`; `None` once it has ended.
    #[inline(always)]
    pub(crate) fn state(&self, id: u64) -> Option<State> {
        Some(self.slot(id)?.state()).filter(|state| state.is_of(id))
    }

    #[inline(always)]
    pub(crate) fn has_ended(&self, id: u64) -> bool {
        self.state(id).is_none()
    }

    #[inline]
    pub(crate) fn has_had_failures(&self) -> bool {
        self.has_had_failures.load(Relaxed)
    }

    /// False if no failure of `id` has been recorded, which spares a look at the records.
    #[inline]
    pub(crate) fn may_have_failed(&self, id: u64) -> bool {
        self.has_had_failures()
            && self.slot(id).is_some_and(|it| id <= it.last_failed.load(Relaxed))
    }

    /// Must be called before a failure of `id` is recorded.
    pub(super) fn note_failure(&self, id: u64) {
        if !self.has_had_failures() {
            self.has_had_failures.store(true, Relaxed);
        }
        self.slot(id).map(|slot| slot.last_failed.fetch_max(id, Relaxed));
    }

    /// Locks `id`, unless it has ended.
    #[inline]
    pub(crate) fn lock(&self, id: u64) -> Option<Guard<'_>> {
        self.slot(id)?.lock(id)
    }

    /// Starts `id` if it is still queued. It may have a fault.
    #[inline(always)]
    pub(crate) fn claim(&self, id: u64) -> Option<Hold> {
        self.slot(id)?.claim(id)
    }

    /// The same if the node also `suits`.
    #[inline(always)]
    pub(crate) fn claim_if(&self, id: u64, suits: impl FnOnce(&Node) -> bool) -> Option<Hold> {
        self.slot(id)?.claim_if(id, suits)
    }

    /// [`Table::claim`] for an id from a queue, which may be `Unlinked`.
    #[inline(always)]
    pub(crate) fn start(&self, id: u64, ended_range: &EndedRange) -> Start {
        let Some(slot) = self.slot(id) else { return Start::Stale };
        slot.start(id, self, ended_range)
    }

    /// Gives `id` its edges, if it is `Unlinked`.
    #[inline]
    pub(crate) fn link(&self, id: u64) {
        self.slot(id).inspect(|slot| slot.link(id, self));
    }

    /// Makes the end of `id` wake sleepers. False if it has ended.
    pub(crate) fn watch(&self, id: u64) -> bool {
        self.lock(id).map(|mut node| node.set(Flag::Waited, true)).is_some()
    }

    /// The last `Node::whereabouts` of `id`, if they are still known.
    #[inline(always)]
    pub(crate) fn whereabouts(&self, id: u64) -> Option<(u32, u32)> {
        self.slot(id)?.whereabouts_of(id)
    }

    /// Fetches the state of `id`.
    #[inline(always)]
    pub(super) fn prefetch(&self, id: u64) {
        self.slot(id).inspect(|&slot| prefetch_slot(slot, 0));
    }

    /// Fetches the slot that will probably be run a few tasks after `node`.
    #[inline(always)]
    pub(crate) fn prefetch_after(&self, node: &Node) {
        let Some(slot) = self.slots.get(node.ahead()) else { return };
        match node.parent() {
            None => take_slot(slot, node.payload_bytes()),
            // A captured task's payload is not written again, so every core can keep it.
            Some(_) => prefetch_slot(slot, node.payload_bytes()),
        }
    }

    /// The same, if that one too will have options or a callback.
    #[inline]
    pub(crate) fn prefetch_all_after(&self, node: &Node) {
        let Some(slot) = self.slots.get(node.ahead()) else { return };
        take_slot(slot, node.payload_bytes());
        take_extras(slot, needs_notes(node.spec(), node.options()));
    }

    /// Fetches what only a node with options or a callback uses of the slot of `id`.
    #[inline]
    pub(crate) fn prefetch_extras(&self, id: u64, spec: Spec, options: &Options) {
        self.slot(id).inspect(|slot| take_extras(slot, needs_notes(spec, options)));
    }

    /// No two unfinished nodes have the same.
    #[inline]
    pub(crate) fn index_of(id: u64) -> usize {
        (id & LOW) as usize
    }

    /// Fetches what [`Table::start`] and a small task need of the slot of `id`.
    #[inline(always)]
    pub(crate) fn prefetch_queued(&self, id: u64) {
        self.slot(id).inspect(|slot| slot.prefetch_queued());
    }

    /// The ids of the unfinished nodes.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().filter(|slot| slot.state().phase() != Phase::Done).map(Slot::id)
    }

    /// How many nodes there have been. The generations count them, so no hot path has to.
    pub(crate) fn issued(&self) -> u64 {
        self.slots.iter().map(|slot| slot.id() >> INDEX_BITS).sum()
    }

    pub(crate) fn joins(&self) -> u64 {
        self.joins.load(Relaxed)
    }

    /// Notes that `count` joins are being made live.
    pub(crate) fn count_joins(&self, count: usize) {
        if count != 0 {
            self.joins.fetch_add(count as u64, Relaxed);
        }
    }

    /// The right to the slot of `id`, if that has ended.
    ///
    /// # Safety
    /// The caller had the slot's `Vacant` when `id` was made, and there has been no other since.
    #[inline(always)]
    pub(super) unsafe fn vacate(&self, id: u64) -> Option<Vacant> {
        let slot = self.slot(id)?;
        // SAFETY: by the contract.
        (!slot.state().is_of(id)).then(|| unsafe { Vacant::new(slot, id) })
    }

    /// The `Order::root_seq` of the root node `id`, even if it has ended.
    ///
    /// # Safety
    /// As for [`Table::vacate`].
    pub(super) unsafe fn root_seq_of(&self, id: u64) -> u64 {
        // SAFETY: by the contract, the slot has no later node.
        unsafe { self.slot(id).expect("it was issued").own_order() }.root_seq
    }

    /// Adds `count` vacant slots to `to`.
    pub(crate) fn lend(&self, count: usize, to: &mut Vec<Vacant>) -> Result<()> {
        let (first, mut spare) = (to.len(), self.spare.lock());
        let kept = spare.len().saturating_sub(count);
        to.extend(spare.drain(kept..));
        while to.len() < first + count {
            let slot = self.slots.push(Slot::new)?;
            // SAFETY: the slot is new.
            to.push(unsafe { Vacant::new(slot, slot.id()) });
        }
        Ok(())
    }

    pub(crate) fn take_back(&self, slots: impl Iterator<Item = Vacant>) {
        let mut spare = self.spare.lock();
        let first = spare.len();
        spare.extend(slots);
        Vacant::shrink_all(&mut spare[first..], false);
    }
}
