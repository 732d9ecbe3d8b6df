//! The memory of one node, and who may touch it when.
//!
//! A node's id is its slot's generation above the slot's index. The `state` word has the same
//! generation above a [`Phase`], some [`Flag`]s and a lock bit, so one load tells whether an id has
//! ended, and a stale id can change nothing.
//!
//! 1. A slot whose phase is `Done` belongs to whoever has its [`Vacant`]. Others read only atomics.
//! 2. `fixed`, `options`, `order` and the payload are written before the node is published, and
//!    do not change until it is `Done`. A [`Node`] is a reference that may read them.
//! 3. `holds` counts the reasons why the node cannot move on: an edge from each unfinished
//!    predecessor, a place in a ring, a running member, a nested task. Each is a [`Hold`]. Whoever
//!    lets go of the last one gets it back, and must move the node on. Only that one can end it.
//! 4. While the phase is `Queued`, the last hold is lent to the state word, and whoever changes
//!    the phase has it. Queues hold ids, and may hold stale ones.
//! 5. The lock bit keeps the node from ending, and guards `notes` and changes to `successors`.
//!    Every write to `state` waits for it. No slot is locked while another is, but for a moment in
//!    `Linker::follow`, and no user code runs under it.
//! 6. An edge lies in its successor's slot. It is valid until its hold is let go.
//! 7. `staged` is written only through the last hold, and read through any.

use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64};

use crossbeam_utils::Backoff;

use super::{Domain, Fault, Kind, Label, OnComplete, Options, Order, Spec};
use crate::call::{Arg, Work};
use crate::sync::prefetch;

pub(super) const INDEX_BITS: u32 = 24;
/// The index in an id; the phase and flags in a state.
pub(super) const LOW: u64 = (1 << INDEX_BITS) - 1;
const PHASE: u64 = 7;
const LOCKED: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Done,
    /// For its predecessors, possibly behind them in a ring.
    Waiting,
    /// With a pool of children, the staging pool or a forming group.
    Ready,
    /// In a queue of the threads: see rule 4.
    Queued,
    /// It has started. When its last hold goes, it ends.
    Running,
}

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// Somebody may be asleep until it ends.
    Waited = 1 << 4,
    /// `notes` has a fault. If it has not started, it never will.
    Faulted = 1 << 5,
    /// Its outcome is decided; further faults are ignored.
    Sealed = 1 << 6,
    /// Its outcome is recorded, so a poll can give it.
    Known = 1 << 7,
    /// It was cancelled and will touch nothing, so a wait need not sit out its predecessors.
    Released = 1 << 8,
    /// Tasks are nested in it.
    Nests = 1 << 9,
    /// It was cancelled, so it is not tried again.
    Cancelled = 1 << 10,
    /// Its function has returned, or is blocked in a wait.
    Resting = 1 << 11,
    /// Its callback runs ahead of its end, which has to be put off until that has returned.
    Calling = 1 << 12,
}

/// A copy of a state word.
#[derive(Clone, Copy)]
pub(crate) struct State(pub(super) u64);

impl State {
    #[inline]
    pub(crate) fn phase(self) -> Phase {
        match self.0 & PHASE {
            0 => Phase::Done,
            1 => Phase::Waiting,
            2 => Phase::Ready,
            3 => Phase::Queued,
            _ => Phase::Running,
        }
    }

    #[inline]
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.0 & flag as u64 != 0
    }

    /// Whether this is the state of `id`, unfinished.
    #[inline]
    pub(super) fn is_of(self, id: u64) -> bool {
        (self.0 ^ id) <= LOW && self.0 & PHASE != 0
    }

    #[inline]
    fn in_phase(self, phase: Phase) -> u64 {
        self.0 & !PHASE | phase as u64
    }
}

#[derive(Clone, Copy)]
struct Edge {
    next: *const Edge,
    /// The successor. The lowest bit says that it needs the output, not only the order.
    owner: *const Slot,
}

const NO_EDGE: Edge = Edge { next: ptr::null(), owner: ptr::null() };
const INLINE_EDGES: usize = 4;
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
    params_bytes: u32,
    /// The slot that will probably be needed a few tasks later.
    ahead: u32,
}

/// What may change while a node lives. Empty when it has ended.
#[derive(Default)]
pub(crate) struct Notes {
    fault: Option<Fault>,
    /// The hold that an event's completion lets go.
    pub(crate) signal: Option<Hold>,
    pub(crate) callback: Option<OnComplete>,
    /// The last hold, if its end came while it was `Calling`.
    pub(crate) put_off: Option<Hold>,
    /// When its timer fires; 0 if it has none.
    pub(crate) deadline: u64,
    pub(crate) retries: u32,
    /// Those of the tasks nested in it, once its function has returned.
    pub(crate) domains: smallvec::SmallVec<[Box<Domain>; 1]>,
    /// A launch's graph.
    pub(crate) attachment: Option<Box<dyn Any + Send>>,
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
    stop: AtomicU32,
    /// Who has the node, and since when: see `Node::set_whereabouts`.
    since: AtomicU32,
    place: AtomicU16,
    num_args: UnsafeCell<u16>,
    index: u32,
    edges: Line<UnsafeCell<[Edge; INLINE_EDGES]>>,
    /// The parameters, then the arguments.
    inline: UnsafeCell<MaybeUninit<[Block; INLINE_BYTES / 16]>>,
    order: UnsafeCell<Order>,
    options: UnsafeCell<Options>,
    spill: UnsafeCell<Vec<MaybeUninit<Block>>>,
    more_edges: UnsafeCell<Vec<Edge>>,
    staged: UnsafeCell<Staged>,
    notes: UnsafeCell<Notes>,
}

#[repr(C, align(64))]
struct Line<T>(T);

const _: () = assert!(std::mem::offset_of!(Slot, edges) == 64);

// SAFETY: the rules of this module say who may touch each cell.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

impl Slot {
    pub(super) fn new(index: usize) -> Self {
        let fixed = Fixed { parent: ptr::null(), spec: Spec::default(), params_bytes: 0, ahead: 0 };
        Self {
            state: AtomicU64::new(0),
            successors: AtomicPtr::default(),
            fixed: UnsafeCell::new(fixed),
            holds: AtomicU32::new(0),
            stop: AtomicU32::new(0),
            since: AtomicU32::new(0),
            place: AtomicU16::new(0),
            num_args: UnsafeCell::new(0),
            index: index as u32,
            edges: Line(UnsafeCell::new([NO_EDGE; INLINE_EDGES])),
            inline: UnsafeCell::new(MaybeUninit::uninit()),
            order: UnsafeCell::default(),
            options: UnsafeCell::new(Options::NONE),
            spill: UnsafeCell::default(),
            more_edges: UnsafeCell::default(),
            staged: UnsafeCell::default(),
            notes: UnsafeCell::default(),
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

    /// The `Node::whereabouts` of `id`, even if it has ended, unless the slot has a new node.
    #[inline]
    pub(super) fn whereabouts_of(&self, id: u64) -> Option<(u32, u32)> {
        let found = self.whereabouts();
        // A new node's whereabouts are set after its state, so seeing them means seeing that.
        std::sync::atomic::fence(Acquire);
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
        let backoff = Backoff::new();
        loop {
            let state = self.state();
            let new = change(state)?;
            if state.0 & LOCKED == 0
                && self.state.compare_exchange_weak(state.0, new, AcqRel, Relaxed).is_ok()
            {
                return Some(state);
            }
            backoff.snooze();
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

    /// # Safety
    /// The node must not end while the result lives.
    #[inline]
    unsafe fn as_node(&self) -> &Node {
        // SAFETY: `Node` is transparent.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

/// Fetches the lines of the slot at `slot` that most tasks use.
#[inline]
pub(super) fn prefetch_slot(slot: *const Slot, lines: usize) {
    for line in 0..lines {
        prefetch(slot.wrapping_byte_add(64 * line));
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
        if self.spec().has(Spec::OPTIONS) {
            // SAFETY: rule 2.
            unsafe { &*self.0.options.get() }
        } else {
            &Options::NONE
        }
    }

    pub(crate) fn order(&self) -> Order {
        // SAFETY: rule 2.
        let order = unsafe { *self.0.order.get() };
        match self.parent() {
            // A rigged node is part of one launch after another.
            Some(launch) if order.root_seq == 0 => {
                Order { root_seq: launch.order().root_seq, ..order }
            }
            _ => order,
        }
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
        let offset = (self.fixed().params_bytes as usize).next_multiple_of(8);
        // SAFETY: `Vacant::fill` wrote them there, aligned; rule 2.
        unsafe {
            slice::from_raw_parts(
                self.payload().add(offset).cast(),
                (*self.0.num_args.get()).into(),
            )
        }
    }

    /// What its function is given, if it has no option and is not staged.
    #[inline(always)]
    pub(crate) fn plain_work(&self) -> Work<'_> {
        Work { args: self.args(), params: self.params(), rank: 0, group_size: 1 }
    }

    /// Not zero once its function should return.
    #[inline]
    pub(crate) fn stop_flag(&self) -> &AtomicU32 {
        &self.0.stop
    }

    /// Notes who has the node: a seat and the millisecond at which it started there, or a ring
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
        }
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

/// One reason why a node cannot move on: rule 3. It must not outlive the table.
#[must_use = "a hold that is dropped is a task that never ends"]
pub(crate) struct Hold(NonNull<Slot>);

// SAFETY: it is a counted reference to a `Slot`, which is `Sync`.
unsafe impl Send for Hold {}

impl Deref for Hold {
    type Target = Node;

    #[inline]
    fn deref(&self) -> &Node {
        // SAFETY: rule 3.
        unsafe { self.0.as_ref().as_node() }
    }
}

impl Hold {
    #[inline]
    fn slot(&self) -> &Slot {
        &(**self).0
    }

    /// Another hold.
    #[inline]
    pub(crate) fn share(&self) -> Hold {
        self.slot().holds.fetch_add(1, Relaxed);
        Hold(self.0)
    }

    /// Acquire "held": all that the former holders wrote.
    #[inline]
    pub(crate) fn is_last(&self) -> bool {
        self.slot().holds.load(Acquire) == 1
    }

    /// Lets go, unless this is the last hold, which is given back.
    #[inline(always)]
    pub(crate) fn release(self) -> Option<Hold> {
        if self.is_last() {
            return Some(self);
        }
        // SAFETY: the table outlives its holds. Unlike `self.slot()`, this stays valid when the
        // node has ended, which it may once the count is lowered.
        let holds = unsafe { &self.0.as_ref().holds };
        // Release "held".
        (holds.fetch_sub(1, AcqRel) == 1).then(|| {
            holds.store(1, Relaxed);
            self
        })
    }

    /// Lets go of `count` holds that were merged into this one by [`Hold::absorb`].
    #[inline]
    pub(crate) fn shed(&self, count: u32) {
        self.slot().holds.fetch_sub(count, AcqRel);
    }

    /// Takes `other` if it holds the same node; the caller counts it for [`Hold::shed`].
    #[inline]
    pub(crate) fn absorb(&self, other: Hold) -> Result<(), Hold> {
        if self.0 == other.0 { Ok(()) } else { Err(other) }
    }

    /// Changes the phase, which must not be `Queued` or `Done`, unless the node has a fault.
    #[inline]
    pub(crate) fn enter(&self, phase: Phase) -> bool {
        debug_assert!(!matches!(phase, Phase::Queued | Phase::Done));
        self.slot()
            .update(|state| (!state.has(Flag::Faulted)).then(|| state.in_phase(phase)))
            .is_some()
    }

    /// Makes the node end when its last hold goes.
    #[inline(always)]
    pub(crate) fn mark_started(&self) {
        self.slot().update(|state| Some(state.in_phase(Phase::Running)));
    }

    /// Lends the last hold to the state word (rule 4), and gives the id, unless there is a fault.
    #[inline(always)]
    pub(crate) fn enqueue(self) -> Result<u64, Hold> {
        let id = self.id();
        // SAFETY: as in `release`.
        let slot = unsafe { self.0.as_ref() };
        let queued =
            slot.update(|state| (!state.has(Flag::Faulted)).then(|| state.in_phase(Phase::Queued)));
        queued.map(|_| id).ok_or(self)
    }

    /// A hold on `successor`, if this node is all that it waits for.
    #[inline]
    pub(crate) fn hold_lone_successor(&self, successor: &Node) -> Option<Hold> {
        let holds = &successor.0.holds;
        // Acquire "held". The one hold is this node's edge, which cannot go meanwhile.
        (holds.load(Acquire) == 1).then(|| {
            holds.store(2, Relaxed);
            Hold((&successor.0).into())
        })
    }

    /// Leaves this, the last hold, in the notes if the node is `Calling`.
    pub(crate) fn put_off_if_calling(self) -> Option<Hold> {
        // SAFETY: the table outlives its holds, and the node cannot end while it is locked.
        let mut locked = unsafe { self.0.as_ref().as_node() }.lock();
        if !locked.state().has(Flag::Calling) {
            return Some(self);
        }
        locked.put_off = Some(self);
        None
    }

    /// The share of member `rank`, with the addresses that its worker sees.
    #[inline]
    pub(crate) fn work(&self, rank: u32) -> Work<'_> {
        let mut args =
            if self.spec().has(Spec::STAGED) { &self.staged().args } else { self.args() };
        let options = self.options();
        if options.split_args {
            let each = args.len() / options.group_size as usize;
            args = &args[each * rank as usize..][..each];
        }
        Work { args, params: self.params(), rank, group_size: options.group_size }
    }

    pub(crate) fn staged(&self) -> &Staged {
        // SAFETY: rule 7.
        unsafe { &*self.slot().staged.get() }
    }

    /// The node, and its copy to change. This must be the last hold.
    pub(crate) fn staged_mut(&mut self) -> (&Node, &mut Staged) {
        assert!(self.is_last());
        // SAFETY: rule 7.
        (self, unsafe { &mut *self.slot().staged.get() })
    }

    /// Ends the node, if it has no fault and nothing nested. This must be the last hold.
    #[inline(always)]
    pub(crate) fn try_close(self) -> Result<Closed, Hold> {
        let plain = |state: State| !state.has(Flag::Faulted) && !state.has(Flag::Nests);
        match self.slot().update(|state| plain(state).then_some(state.0 | LOCKED)) {
            Some(state) => Ok(self.close_locked(state)),
            None => Err(self),
        }
    }

    /// Ends the node, whose notes are empty. This must be the last hold.
    pub(crate) fn close(self) -> Closed {
        let state = ManuallyDrop::new(self.lock()).state;
        self.close_locked(state)
    }

    #[inline(always)]
    fn close_locked(self, state: State) -> Closed {
        debug_assert!(self.is_last());
        let parent = NonNull::new(self.fixed().parent.cast_mut());
        let closed = Closed {
            edge: self.slot().successors.load(Relaxed),
            parent: parent.filter(|_| self.spec().has(Spec::HOLDS_PARENT)).map(Hold),
            waited: state.has(Flag::Waited),
        };
        // Release "ended". From here on the slot may have a new node.
        // SAFETY: as in `release`.
        unsafe { self.0.as_ref() }.state.store(state.0 & !LOW, Release);
        closed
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
        // SAFETY: by the contract.
        let edges = unsafe { &mut *self.more_edges.get() };
        reserve(edges, count);
        edges.as_mut_ptr()
    }

    /// # Safety
    /// `edge` is unused memory of `owner`, and nobody else changes this slot's list.
    #[inline(always)]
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

/// What is left to do for a node that has ended. It yields a hold on each successor, newest first,
/// and whether that one needed the output.
#[must_use = "its holds must be let go"]
pub(crate) struct Closed {
    edge: *const Edge,
    pub(crate) parent: Option<Hold>,
    /// Whether sleepers must be woken.
    pub(crate) waited: bool,
}

impl Closed {
    /// Whether there is a next successor, and it `suits`.
    #[inline(always)]
    pub(crate) fn next_is(&self, suits: impl FnOnce(Spec) -> bool) -> bool {
        // SAFETY: rule 6, and the edge holds its successor.
        unsafe { self.edge.as_ref() }.is_some_and(|edge| unsafe {
            suits((*edge.owner.map_addr(|address| address & !1)).as_node().spec())
        })
    }
}

impl Iterator for Closed {
    type Item = (Hold, bool);

    #[inline]
    fn next(&mut self) -> Option<(Hold, bool)> {
        // SAFETY: rule 6. The edge is copied before its hold is given away.
        let Edge { next, owner } = *unsafe { self.edge.as_ref() }?;
        self.edge = next;
        let slot = NonNull::new(owner.map_addr(|address| address & !1).cast_mut())?;
        Some((Hold(slot), owner.addr() & 1 != 0))
    }
}

/// The right to put a node in a slot: rule 1. It must not outlive the table.
pub(crate) struct Vacant {
    slot: NonNull<Slot>,
    /// The id of the last node in it.
    last: u64,
}

// SAFETY: it is an exclusive right to a `Slot`, which is `Send`.
unsafe impl Send for Vacant {}

impl Vacant {
    /// # Safety
    /// `last` is the slot's latest id, that node has ended, and there is no other `Vacant` for it.
    #[inline]
    pub(super) unsafe fn new(slot: &Slot, last: u64) -> Self {
        Self { slot: slot.into(), last }
    }

    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: the table outlives this.
        unsafe { self.slot.as_ref() }
    }

    /// The id that the next node gets.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        match self.is_worn() {
            false => self.last + (1 << INDEX_BITS),
            true => {
                std::hint::cold_path();
                self.last & LOW | 1 << INDEX_BITS
            }
        }
    }

    /// Whether the slot has used up its generations.
    #[inline]
    pub(super) fn is_worn(&self) -> bool {
        self.last > !LOW - (1 << INDEX_BITS)
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch_slot(self.slot.as_ptr(), 4);
    }

    /// Writes a node. `ahead` is the slot that will probably be used a few nodes later.
    #[inline(always)]
    pub(crate) fn fill(
        &mut self,
        mut spec: Spec,
        options: &Options,
        args: &[Arg],
        params: &[u8],
        ahead: Option<u64>,
    ) {
        let slot = self.slot();
        let offset = params.len().next_multiple_of(8);
        let bytes = offset + size_of_val(args);
        spec.set(Spec::SPILLED, bytes > INLINE_BYTES);
        // SAFETY: rule 1; the payload has room for `bytes`, and is aligned to 16.
        unsafe {
            let payload: *mut u8 = if bytes > INLINE_BYTES {
                reserve(&mut *slot.spill.get(), bytes.div_ceil(16));
                (*slot.spill.get()).as_mut_ptr().cast()
            } else {
                slot.inline.get().cast()
            };
            // A call of `memcpy` costs more than the usual few bytes do.
            match params.len() {
                0 => {}
                len @ 8..=16 => {
                    payload.copy_from_nonoverlapping(params.as_ptr(), 8);
                    payload.add(len - 8).copy_from_nonoverlapping(params.as_ptr().add(len - 8), 8);
                }
                len => payload.copy_from_nonoverlapping(params.as_ptr(), len),
            }
            let to = payload.add(offset).cast::<Arg>();
            match args {
                [only] => to.write(*only),
                _ => to.copy_from_nonoverlapping(args.as_ptr(), args.len()),
            }
            if spec.has(Spec::OPTIONS) {
                *slot.options.get() = *options;
            }
            let (params_bytes, ahead) =
                (params.len() as u32, (ahead.unwrap_or(self.last) & LOW) as u32);
            *slot.fixed.get() = Fixed { parent: ptr::null(), spec, params_bytes, ahead };
            *slot.num_args.get() = args.len() as u16;
        }
        slot.successors.store(ptr::null_mut(), Relaxed);
    }

    /// What the node starts with.
    pub(crate) fn notes(&mut self) -> &mut Notes {
        // SAFETY: rule 1.
        unsafe { &mut *self.slot().notes.get() }
    }

    /// Nests the node in `parent`, and keeps that hold until it ends.
    #[inline]
    pub(crate) fn nest_in(&mut self, parent: Hold) {
        // SAFETY: rule 1.
        let fixed = unsafe { &mut *self.slot().fixed.get() };
        fixed.parent = parent.0.as_ptr();
        fixed.spec.set(Spec::HOLDS_PARENT, true);
    }

    #[inline]
    fn set_order(&self, order: Order) {
        // SAFETY: rule 1.
        unsafe { *self.slot().order.get() = order };
    }

    #[inline(always)]
    fn go_live(&self, phase: Phase, holds: u32) {
        let slot = self.slot();
        slot.holds.store(holds, Relaxed);
        slot.stop.store(0, Relaxed);
        slot.place.store(0, Relaxed);
        slot.state.store(self.id() & !LOW | phase as u64, Release);
    }

    /// Makes the filled node live and `Waiting`, for up to `edges` predecessors.
    #[inline(always)]
    pub(super) fn publish(self, order: Order, edges: usize) -> Linker {
        // SAFETY: rule 1.
        let memory = unsafe { self.slot().edge_memory(edges) };
        self.set_order(order);
        self.go_live(Phase::Waiting, edges as u32 + 1);
        Linker { hold: Hold(self.slot), memory, room: edges, linked: 0 }
    }

    /// Makes the filled node live and `Queued`.
    #[inline(always)]
    pub(super) fn publish_queued(self, order: Order) {
        self.set_order(order);
        self.go_live(Phase::Queued, 1);
    }
}

/// A new node, which is being put behind its predecessors.
pub(super) struct Linker {
    hold: Hold,
    memory: *mut Edge,
    /// The edges that there is memory and a hold for.
    room: usize,
    linked: usize,
}

impl Linker {
    pub(super) fn node(&self) -> &Node {
        &self.hold
    }

    #[inline(always)]
    pub(super) fn linked(&self) -> usize {
        self.linked
    }

    /// Adds an edge from the node `id` in `slot`, whose output it `needs` or not. False if that has
    /// ended.
    #[inline(always)]
    pub(super) fn follow(&mut self, slot: &Slot, id: u64, needs: bool) -> bool {
        assert!(self.linked < self.room);
        let Some(_locked) = slot.lock(id) else { return false };
        // SAFETY: there is unused memory for the edge, and the lock keeps others off the list.
        unsafe { slot.push_edge(self.memory.add(self.linked), self.hold.slot(), needs) };
        self.linked += 1;
        true
    }

    /// Lets go of the holds that no edge has taken, but for the caller's.
    #[inline(always)]
    pub(super) fn finish(self) -> Hold {
        match (self.linked, self.room - self.linked) {
            (_, 0) => {}
            (0, _) => self.hold.slot().holds.store(1, Relaxed),
            (_, unused) => self.hold.shed(unused as u32),
        }
        self.hold
    }
}

/// Filled slots with their edges in place, which can be made live again and again.
pub(crate) struct Rigged {
    parts: Vec<Part>,
    sinks: u32,
}

struct Part {
    vacant: Vacant,
    successors: *mut Edge,
    predecessors: u32,
}

// SAFETY: its pointers lead into the slots that it has the right to.
unsafe impl Send for Rigged {}

impl Rigged {
    /// Joins filled slots. `before` gives the earlier ones that one follows, and whether it needs
    /// their output.
    pub(crate) fn new<'a>(slots: Vec<Vacant>, before: impl Fn(usize) -> &'a [(u32, bool)]) -> Self {
        for (number, vacant) in slots.iter().enumerate() {
            vacant.set_order(Order { seq: number as u64 + 1, root_seq: 0, depth: 1 });
            // SAFETY: rule 1, for every slot involved.
            unsafe {
                let edges = vacant.slot().edge_memory(before(number).len());
                for (edge, &(earlier, needs)) in before(number).iter().enumerate() {
                    slots[..number][earlier as usize].slot().push_edge(
                        edges.add(edge),
                        vacant.slot(),
                        needs,
                    );
                }
            }
        }
        let parts = slots.into_iter().enumerate().map(|(number, vacant)| Part {
            successors: vacant.slot().successors.load(Relaxed),
            predecessors: before(number).len() as u32,
            vacant,
        });
        let parts: Vec<_> = parts.collect();
        Self { sinks: parts.iter().filter(|part| part.successors.is_null()).count() as u32, parts }
    }

    /// The id of node `number` in the latest launch.
    pub(crate) fn id(&self, number: usize) -> u64 {
        self.parts[number].vacant.last
    }

    /// # Safety
    /// The nodes of the previous launch have ended.
    pub(crate) unsafe fn params_mut(&mut self, number: usize) -> &mut [u8] {
        // SAFETY: by the contract the slot is vacant, and it is filled.
        unsafe {
            let node = self.parts[number].vacant.slot().as_node();
            slice::from_raw_parts_mut(node.payload().cast_mut(), node.params().len())
        }
    }

    /// Makes every node live, nested in `parent`, and gives `root` those that follow none, last
    /// first. Only nodes without successors hold the parent: the others end before one of those.
    ///
    /// # Safety
    /// The nodes of the previous launch have ended.
    pub(crate) unsafe fn launch(
        &mut self,
        parent: &Hold,
        traced: bool,
        mut root: impl FnMut(Hold),
    ) {
        parent.slot().holds.fetch_add(self.sinks, Relaxed);
        // Backwards, so that all that follows a node is live before the node can start.
        for number in (0..self.parts.len()).rev() {
            prefetch_slot(self.parts[number.saturating_sub(8)].vacant.slot.as_ptr(), 1);
            let Part { vacant, successors, predecessors } = &mut self.parts[number];
            // SAFETY: by the contract the slot is vacant.
            let fixed = unsafe { &mut *vacant.slot().fixed.get() };
            fixed.parent = parent.0.as_ptr();
            fixed.spec.set(Spec::HOLDS_PARENT, successors.is_null());
            fixed.spec.set(Spec::TRACED, traced);
            vacant.slot().successors.store(*successors, Relaxed);
            vacant.go_live(Phase::Waiting, (*predecessors).max(1));
            vacant.last = vacant.id();
            if *predecessors == 0 {
                root(Hold(vacant.slot));
            }
        }
    }

    /// # Safety
    /// The nodes of the last launch have ended.
    pub(crate) unsafe fn into_slots(self) -> impl Iterator<Item = Vacant> {
        self.parts.into_iter().map(|part| part.vacant)
    }
}
