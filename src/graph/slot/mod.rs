//! The memory of one node, and who may touch it when.
//!
//! A node's id is its slot's generation above the slot's index. The `state` word has the same
//! generation above a [`Phase`], some [`Flag`]s and a lock bit, so one load tells whether an id has
//! ended, and a stale id can change nothing.
//!
//! 1. A slot whose phase is `Done` belongs to whoever has its [`Vacant`]. Others read only atomics.
//! 2. `fixed`, `options`, `order` and the payload are written before the node is published, and
//!    do not change until it is `Done`. A [`Node`] is a reference that may read them. Only the arguments
//!    of a member of an update set change, through the last hold and under the lock.
//! 3. `holds` counts the reasons why the node cannot move on: an edge from each unfinished
//!    predecessor, a place in a ring, a running member, a nested task. Each is a [`Hold`]. Whoever
//!    lets go of the last one gets it back, and must move the node on. Only that one can end it.
//! 4. While the phase is `Queued` or `Unlinked`, the holds are lent to the state word, and whoever
//!    changes the phase has them. Queues hold ids, and may hold stale ones.
//! 5. The lock bit keeps the node from ending, and guards `notes` and changes to `successors`.
//!    Every write to `state` waits for it. No user code runs under it, and whoever has it locks
//!    no other slot, except that of a predecessor in `Linker::follow`.
//! 6. An edge lies in its successor's slot. It is valid until its hold is let go.
//! 7. `staged` is written only through the last hold, and read through any.

mod hold;
mod instantiated;
mod lazy_edges;
#[cfg(all(test, loom))]
mod model;
mod state;
mod turns;
mod vacant;

use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::slice;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use smallvec::SmallVec;

pub(crate) use self::hold::{Closed, Hold};
pub(crate) use self::instantiated::{InstantiatedGraph, NodeEditor};
pub(super) use self::lazy_edges::MOST_UNLINKED;
pub(crate) use self::lazy_edges::{EndedRange, Start};
use self::state::LOCKED;
pub(crate) use self::state::{Flag, Phase, State};
pub(super) use self::state::{ID_BITS, INDEX_BITS, LOW};
pub(crate) use self::vacant::Vacant;
use super::tracker::MOST_CAUSES;
use super::{
    Domain, Fault, Gate, Kind, Label, Memberships, NestedSets, OnComplete, Options, Order, Spec,
};
use crate::call::{Arg, Work};
use crate::sync::{
    AtomicPtr, AtomicU16, AtomicU32, AtomicU64, backoff, fence, prefetch, prefetch_to_read,
};

#[derive(Clone, Copy)]
struct Edge {
    next: *const Edge,
    /// The successor. The lowest bit says that it needs the output, not only the order.
    owner: *const Slot,
}

const NO_EDGE: Edge = Edge { next: ptr::null(), owner: ptr::null() };
/// The edges that share one line, and those that fit in the slot at all.
const INLINE_EDGES: usize = 4;
const SPARE_EDGES: usize = 12;
const INLINE_BYTES: usize = 256;
/// A slot keeps heap blocks up to this size for its next node.
const KEPT_BYTES: usize = 2048;

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Block([u8; 16]);

#[derive(Clone, Copy)]
#[repr(C)]
struct Fixed {
    parent: *const Slot,
    spec: Spec,
    /// If it is `Unlinked`: how many tasks before it were not known to have ended, saturating.
    reach: u16,
    params_bytes: u32,
    /// The slot that will probably be needed a few tasks later.
    ahead: u32,
}

/// What may change while a node lives. Empty when it has ended, but for the fault of a join.
#[derive(Default)]
pub(crate) struct Notes {
    fault: Option<Fault>,
    /// The failed tasks that have cancelled it.
    pub(crate) upstream: Vec<u64>,
    /// The hold that an event's completion lets go.
    pub(crate) signal: Option<Hold>,
    /// Tells the holder of an event to stop.
    pub(crate) on_stop: Option<Box<dyn FnOnce() + Send>>,
    pub(crate) callback: Option<OnComplete>,
    /// The last hold, if its end came while it was `Calling`.
    pub(crate) put_off: Option<Hold>,
    /// When its timer fires; 0 if it has none.
    pub(crate) deadline: u64,
    pub(crate) retries: u32,
    /// Its own id, if one of its new buffers is memory that its predecessors may still use.
    pub(crate) borrower: u64,
    /// Those of the tasks nested in it, once its function has returned.
    pub(crate) domains: SmallVec<[Box<Domain>; 1]>,
    /// Its update sets, and those of the nodes that no domain has nested in it.
    pub(crate) memberships: Option<Box<Memberships>>,
    pub(crate) nested_sets: Option<Box<NestedSets>>,
    /// A launch's graph.
    pub(crate) attachment: Option<Box<dyn Any + Send>>,
}

impl Notes {
    /// The failed tasks that have cancelled it, and the first cause.
    pub(crate) fn upstream_failure(&self) -> Option<(&[u64], &crate::Error)> {
        match &self.fault {
            Some(Fault::Upstream(cause)) => Some((&self.upstream, cause)),
            _ => None,
        }
    }

    pub(crate) fn clear_failure(&mut self) {
        (self.fault, self.upstream) = (None, Vec::new());
    }
}

/// A node's copy in the staging pool.
#[derive(Default)]
pub(crate) struct Staged {
    /// Its offset and size; no bytes if there is no copy now.
    pub(crate) block: (usize, usize),
    /// The arguments as the child sees them.
    pub(crate) args: Vec<Arg>,
}

/// The first line is all that passes between cores for a task without edges or arguments.
#[repr(C, align(64))]
pub(super) struct Slot {
    state: AtomicU64,
    successors: AtomicPtr<Edge>,
    fixed: UnsafeCell<Fixed>,
    holds: AtomicU32,
    /// The task's function reads it too, so it is never loom's.
    stop: std::sync::atomic::AtomicU32,
    /// Who has the node, and since when: see `Node::set_whereabouts`. Before that, `since` and `era`
    /// are the halves of `Node::serial`.
    since: AtomicU32,
    era: AtomicU32,
    place: AtomicU16,
    num_args: UnsafeCell<u16>,
    index: u32,
    edges: Line<UnsafeCell<[Edge; INLINE_EDGES]>>,
    /// The parameters, then the arguments.
    inline: UnsafeCell<MaybeUninit<[Block; INLINE_BYTES / 16]>>,
    order: UnsafeCell<Order>,
    spare_edges: UnsafeCell<MaybeUninit<[Edge; SPARE_EDGES]>>,
    spill: UnsafeCell<Vec<MaybeUninit<Block>>>,
    /// See `Node::cursor`.
    cursor: AtomicU64,
    /// They begin a line, and fit in it.
    options: UnsafeCell<Options>,
    /// See `Node::assign_chip`.
    chip: AtomicU16,
    more_edges: UnsafeCell<Vec<Edge>>,
    staged: UnsafeCell<Staged>,
    notes: UnsafeCell<Notes>,
    /// The latest id in this slot that has failed.
    pub(super) last_failed: AtomicU64,
}

#[repr(C, align(64))]
struct Line<T>(T);

const _: () = assert!(cfg!(loom) || std::mem::offset_of!(Slot, edges) == 64);
const _: () = assert!(cfg!(loom) || std::mem::offset_of!(Slot, options) % 64 == 0);
// With an even number of lines, the first lines of all slots would compete for a few sets of the cache.
const _: () = assert!(cfg!(loom) || size_of::<Slot>() / 64 % 2 == 1);

// SAFETY: the rules of this module say who may touch each cell.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

impl Slot {
    pub(super) fn new(index: usize) -> Self {
        let fixed = Fixed {
            parent: ptr::null(),
            spec: Spec::default(),
            reach: 0,
            params_bytes: 0,
            ahead: 0,
        };
        Self {
            state: AtomicU64::new(0),
            successors: AtomicPtr::default(),
            fixed: UnsafeCell::new(fixed),
            holds: AtomicU32::new(0),
            stop: Default::default(),
            since: AtomicU32::new(0),
            era: AtomicU32::new(0),
            place: AtomicU16::new(0),
            num_args: UnsafeCell::new(0),
            index: index as u32,
            edges: Line(UnsafeCell::new([NO_EDGE; INLINE_EDGES])),
            inline: UnsafeCell::new(MaybeUninit::uninit()),
            order: UnsafeCell::default(),
            options: UnsafeCell::new(Options::NONE),
            chip: AtomicU16::new(0),
            spill: UnsafeCell::default(),
            more_edges: UnsafeCell::default(),
            staged: UnsafeCell::default(),
            notes: UnsafeCell::default(),
            cursor: AtomicU64::new(0),
            last_failed: AtomicU64::new(0),
            spare_edges: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    /// Acquire "ended": all that the node wrote, and the record of its failure.
    #[inline]
    pub(super) fn state(&self) -> State {
        State(self.state.load(Acquire))
    }

    /// The id of the latest node in this slot.
    #[inline]
    pub(super) fn id(&self) -> u64 {
        self.state.load(Relaxed) & !LOW | u64::from(self.index)
    }

    /// The order with which the latest node in this slot was published.
    ///
    /// # Safety
    /// No new node is put in the slot meanwhile.
    #[inline]
    pub(super) unsafe fn own_order(&self) -> Order {
        // SAFETY: only a `Vacant` writes it.
        unsafe { *self.order.get() }
    }

    /// The `Node::whereabouts` of `id`, even if it has ended, unless the slot has a new node.
    #[inline]
    pub(super) fn whereabouts_of(&self, id: u64) -> Option<(u32, u32)> {
        let found = self.whereabouts();
        // A new node's whereabouts are set after its state, so seeing them means seeing that.
        fence(Acquire);
        found.filter(|_| self.id() == id)
    }

    #[inline]
    fn whereabouts(&self) -> Option<(u32, u32)> {
        Some((self.place.load(Relaxed).checked_sub(1)?.into(), self.since.load(Relaxed)))
    }

    /// Replaces the state with what `change` makes of it, once it is not locked. Gives the old one.
    #[inline(always)]
    fn update(&self, change: impl Fn(State) -> Option<u64>) -> Option<State> {
        let state = self.state();
        let new = change(state)?;
        if state.0 & LOCKED == 0
            && self.state.compare_exchange(state.0, new, AcqRel, Relaxed).is_ok()
        {
            return Some(state);
        }
        self.update_in_turn(&change)
    }

    #[cold]
    fn update_in_turn(&self, change: &dyn Fn(State) -> Option<u64>) -> Option<State> {
        let pause = backoff();
        loop {
            let state = self.state();
            let new = change(state)?;
            if state.0 & LOCKED == 0
                && self.state.compare_exchange_weak(state.0, new, AcqRel, Relaxed).is_ok()
            {
                return Some(state);
            }
            pause();
        }
    }

    /// Locks `id`, unless it has ended.
    #[inline(always)]
    pub(super) fn lock(&self, id: u64) -> Option<Guard<'_>> {
        let state = self.update(|state| state.is_of(id).then_some(state.0 | LOCKED))?;
        // SAFETY: the node cannot end while it is locked.
        Some(Guard { node: unsafe { self.as_node() }, state })
    }

    /// Starts `id` if it is `Queued`. It may have a fault.
    #[inline(always)]
    pub(super) fn claim(&self, id: u64) -> Option<Hold> {
        let queued = |state: State| state.is_of(id) && state.phase() == Phase::Queued;
        self.update(|state| queued(state).then(|| state.in_phase(Phase::Running)))?;
        Some(Hold(self.into()))
    }

    /// The same if the node also `suits`, which sees it locked.
    #[inline(always)]
    pub(super) fn claim_if(&self, id: u64, suits: impl FnOnce(&Node) -> bool) -> Option<Hold> {
        let queued = |state: State| state.is_of(id) && state.phase() == Phase::Queued;
        let state = self.update(|state| queued(state).then_some(state.0 | LOCKED))?;
        // SAFETY: the node cannot end while it is locked.
        let mut locked = Guard { node: unsafe { self.as_node() }, state };
        suits(locked.node).then(|| {
            locked.state.0 = state.in_phase(Phase::Running);
            Hold(self.into())
        })
    }

    /// # Safety
    /// The node must not end while the result lives.
    #[inline]
    unsafe fn as_node(&self) -> &Node {
        // SAFETY: `Node` is transparent.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

/// Fetches the lines of the slot at `slot` that are needed to run a task with a payload of `bytes`.
#[inline(always)]
pub(super) fn prefetch_slot(slot: *const Slot, bytes: usize) {
    prefetch(slot);
    payload_lines(slot, bytes, prefetch_to_read);
}

/// The same for writing. A line that the submitter still shares is slower for it to fill again.
#[inline(always)]
pub(super) fn take_slot(slot: *const Slot, bytes: usize) {
    prefetch(slot);
    payload_lines(slot, bytes, prefetch);
}

/// Fetches the options of `slot`, and perhaps its notes.
#[inline(always)]
pub(super) fn take_extras(slot: &Slot, needs_notes: bool) {
    prefetch(slot.options.get());
    if needs_notes {
        prefetch(slot.notes.get());
        prefetch(slot.notes.get().wrapping_add(1).wrapping_byte_sub(1));
    }
}

#[inline(always)]
fn payload_lines(slot: *const Slot, bytes: usize, each: impl Fn(*const Slot)) {
    let first = slot.wrapping_byte_add(std::mem::offset_of!(Slot, inline));
    for offset in [0, 64, 128, 192] {
        if offset >= bytes {
            return;
        }
        each(first.wrapping_byte_add(offset));
    }
}

/// An unfinished node.
#[repr(transparent)]
pub(crate) struct Node(Slot);

impl Node {
    #[inline]
    fn fixed(&self) -> &Fixed {
        // SAFETY: rule 2.
        unsafe { &*self.0.fixed.get() }
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.id()
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        self.0.state()
    }

    #[inline]
    pub(crate) fn spec(&self) -> Spec {
        self.fixed().spec
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.fixed().spec.kind
    }

    #[inline]
    pub(super) fn ahead(&self) -> usize {
        self.fixed().ahead as usize
    }

    pub(crate) fn label(&self) -> Label {
        Label { id: self.id(), kind: self.kind(), callable: self.spec().callable }
    }

    #[inline]
    pub(crate) fn options(&self) -> &Options {
        if self.spec().has(Spec::OPTIONS | Spec::TIMED) {
            // SAFETY: rule 2.
            unsafe { &*self.0.options.get() }
        } else {
            &Options::NONE
        }
    }

    /// Whether it has arguments in the memory of a device.
    #[inline]
    pub(crate) fn is_device_task(&self) -> bool {
        self.options().gate == Gate::Device
    }

    /// Pins a device task to the chip that has its bytes, before it is given to the pool.
    pub(crate) fn assign_chip(&self, chip: usize) {
        self.0.chip.store(chip as u16, Relaxed);
    }

    /// The child that has to run it, or its first member.
    #[inline]
    pub(crate) fn pin(&self) -> Option<usize> {
        match self.is_device_task() {
            true => Some(self.0.chip.load(Relaxed).into()),
            false => self.options().pin.map(|pin| pin as usize),
        }
    }

    #[inline]
    pub(crate) fn order(&self) -> Order {
        // SAFETY: rule 2.
        let order = unsafe { self.0.own_order() };
        if order.root_seq == 0 { self.order_in_launch(order) } else { order }
    }

    /// A node of an instantiated graph is part of one launch after another.
    #[inline(never)]
    fn order_in_launch(&self, own: Order) -> Order {
        let Some(Order { root_seq, depth, .. }) = self.parent().map(Node::order) else {
            return own;
        };
        Order { root_seq, depth: depth + 1, ..own }
    }

    /// The `seq` of a task from outside, if that is still in the line that its thread has anyway.
    #[inline(always)]
    pub(crate) fn quick_seq(&self) -> Option<u64> {
        // Another member of a group may be writing the whereabouts, which share their place with it.
        // Clearing them leaves the low half 0.
        Some(self.serial()).filter(|&it| {
            it as u32 != 0 && !self.spec().has(Spec::OPTIONS) && self.whereabouts().is_none()
        })
    }

    /// The node that this one is nested in.
    #[inline]
    pub(crate) fn parent(&self) -> Option<&Node> {
        // SAFETY: a parent ends after the nodes nested in it.
        unsafe { Some(self.fixed().parent.as_ref()?.as_node()) }
    }

    /// This node, its parent, and so on outwards.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(self), |node| node.parent())
    }

    #[inline]
    fn payload(&self) -> *const u8 {
        match self.spec().has(Spec::SPILLED) {
            // SAFETY: rule 2.
            true => unsafe { (*self.0.spill.get()).as_ptr().cast() },
            false => self.0.inline.get().cast(),
        }
    }

    #[inline]
    pub(crate) fn params(&self) -> &[u8] {
        // SAFETY: `Vacant::fill` wrote them there; rule 2.
        unsafe { slice::from_raw_parts(self.payload(), self.fixed().params_bytes as usize) }
    }

    #[inline]
    pub(crate) fn args(&self) -> &[Arg] {
        let start = self.payload().wrapping_add(self.params().len().next_multiple_of(8));
        // SAFETY: `Vacant::fill` wrote them there, aligned; rule 2.
        unsafe { slice::from_raw_parts(start.cast(), (*self.0.num_args.get()).into()) }
    }

    /// About the size of its arguments and parameters.
    #[inline]
    pub(super) fn payload_bytes(&self) -> usize {
        self.params().len() + size_of_val(self.args())
    }

    /// Fetches its slot, taking its payload to be as large as that of `other`.
    #[inline(always)]
    pub(crate) fn prefetch_like(&self, other: &Node) {
        prefetch_slot(&self.0, other.payload_bytes());
    }

    /// Fetches the edge to its newest successor, and the line before that. Unless the successor has
    /// many edges, that is its first line.
    #[inline]
    pub(crate) fn prefetch_newest_edge(&self) {
        let edge = self.0.successors.load(Relaxed);
        prefetch_to_read(edge);
        prefetch(edge.wrapping_byte_sub(64));
    }

    /// What its function is given, with `args`, if it has no option and is not staged.
    #[inline]
    pub(crate) fn plain_work<'a>(&'a self, args: &'a [Arg]) -> Work<'a> {
        Work { args, params: self.params(), ..Work::NONE }
    }

    /// Not zero once its function should return.
    #[inline]
    pub(crate) fn stop_flag(&self) -> &std::sync::atomic::AtomicU32 {
        &self.0.stop
    }

    /// Until it has whereabouts, its `Order::serial`, from the line that its thread has anyway.
    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        u64::from(self.0.era.load(Relaxed)) << 32 | u64::from(self.0.since.load(Relaxed))
    }

    /// Notes who has the node: a permit and the millisecond at which it started there, or a ring
    /// and its position in it.
    #[inline]
    pub(crate) fn set_whereabouts(&self, whereabouts: Option<(u32, u32)>) {
        let (place, since) = whereabouts.map_or((0, 0), |(place, since)| (place + 1, since));
        self.0.since.store(since, Relaxed);
        self.0.place.store(place as u16, Release);
    }

    #[inline]
    pub(crate) fn whereabouts(&self) -> Option<(u32, u32)> {
        self.0.whereabouts()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        let state = self.0.update(|state| Some(state.0 | LOCKED)).expect("the change is total");
        Guard { node: self, state }
    }

    /// The nodes that wait for this one, newest first.
    #[inline]
    pub(crate) fn successors(&self) -> impl Iterator<Item = &Node> {
        // Acquire "edge".
        let mut edge = self.0.successors.load(Acquire).cast_const();
        // SAFETY: this node is unfinished, so its edges hold their successors (rule 6).
        std::iter::from_fn(move || unsafe {
            let Edge { next, owner } = *edge.as_ref()?;
            edge = next;
            Some((*owner.map_addr(|address| address & !1)).as_node())
        })
    }
}

/// Fetches the edges and the successors of `nodes`. A list of edges is one cache miss after another,
/// so several are walked abreast.
pub(crate) fn prefetch_edges(nodes: &[Hold]) {
    let mut lists: SmallVec<[_; 16]> = nodes.iter().map(|node| node.successors()).collect();
    while lists.len() > 1 {
        lists.retain(|list| list.next().inspect(|&next| prefetch(next)).is_some());
    }
}

/// A locked node.
pub(crate) struct Guard<'a> {
    node: &'a Node,
    state: State,
}

impl Guard<'_> {
    /// The node, for as long as the lock is held.
    #[inline]
    pub(crate) fn node(&self) -> &Node {
        self.node
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub(crate) fn set(&mut self, flag: Flag, value: bool) {
        self.state.0 = self.state.0 & !(flag as u64) | if value { flag as u64 } else { 0 };
    }

    /// Gives the node a fault, unless its outcome is decided.
    pub(crate) fn fail(&mut self, fault: Fault) {
        if !self.state.has(Flag::Sealed) {
            self.fault = Some(match self.fault.take() {
                Some(first) => first.merge(fault),
                None => fault,
            });
            self.set(Flag::Faulted, true);
            self.memberships.iter().for_each(|memberships| memberships.close());
        }
    }

    /// Cancels the node because it needs the output of `failed`, whose first cause is `cause`.
    pub(crate) fn cancel_for(&mut self, failed: u64, cause: crate::Error) {
        if !self.state.has(Flag::Sealed) {
            self.upstream.push(failed);
            self.fail(Fault::Upstream(cause));
        }
    }

    /// The same for several. It notes no more than it takes to reach `MOST_CAUSES`, but at least one.
    pub(crate) fn cancel_for_all(&mut self, failed: &[u64], cause: &crate::Error) {
        let room = MOST_CAUSES.saturating_sub(self.upstream.len()).max(1);
        failed.iter().take(room).for_each(|&failed| self.cancel_for(failed, cause.clone()));
    }

    /// Another hold on the node that this one is nested in, which one of its tasks is holding.
    pub(crate) fn hold_parent(&self) -> Option<Hold> {
        let parent = &self.node.parent()?.0;
        parent.holds.fetch_add(1, Relaxed);
        Some(Hold(parent.into()))
    }

    /// A hold on the node.
    ///
    /// # Safety
    /// It has an edge from a node that the caller keeps from ending.
    pub(crate) unsafe fn hold_successor(&self) -> Hold {
        self.node.0.holds.fetch_add(1, Relaxed);
        Hold((&self.node.0).into())
    }

    pub(crate) fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    pub(crate) fn take_fault(&mut self) -> Option<Fault> {
        self.set(Flag::Faulted, false);
        self.fault.take()
    }
}

impl Deref for Guard<'_> {
    type Target = Notes;

    fn deref(&self) -> &Notes {
        // SAFETY: rule 5.
        unsafe { &*self.node.0.notes.get() }
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Notes {
        // SAFETY: rule 5.
        unsafe { &mut *self.node.0.notes.get() }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.node.0.state.store(self.state.0, Release);
    }
}

impl Slot {
    /// # Safety
    /// No edge of this slot is in a list.
    #[inline(always)]
    unsafe fn edge_memory(&self, count: usize) -> *mut Edge {
        if count <= INLINE_EDGES {
            return self.edges.0.get().cast();
        }
        if count <= SPARE_EDGES {
            return self.spare_edges.get().cast();
        }
        // SAFETY: by the contract.
        let edges = unsafe { &mut *self.more_edges.get() };
        reserve(edges, count);
        edges.as_mut_ptr()
    }

    /// # Safety
    /// `edge` is unused memory of `owner`, and nobody else changes this slot's list.
    #[inline]
    unsafe fn push_edge(&self, edge: *mut Edge, owner: &Slot, needs: bool) {
        let owner = ptr::from_ref(owner).map_addr(|address| address | usize::from(needs));
        // SAFETY: by the contract.
        unsafe { edge.write(Edge { next: self.successors.load(Relaxed), owner }) };
        // Release "edge".
        self.successors.store(edge, Release);
    }
}

/// Gives the empty `memory` room for `count` elements, and drops an earlier, much larger block.
#[inline(never)]
fn reserve<T>(memory: &mut Vec<T>, count: usize) {
    if memory.capacity() > (2 * count).max(KEPT_BYTES / size_of::<T>()) {
        *memory = Vec::new();
    }
    memory.reserve(count);
}
