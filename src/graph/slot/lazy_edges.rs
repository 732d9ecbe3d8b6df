//! Lazy edges: a node is queued before its predecessors have ended, in the phase `Unlinked`, and
//! gets edges only to those that are still unfinished when a thread takes it. The rules are those
//! of the parent module.
//!
//! An edge costs a locked instruction at each end, on cache lines that the submitter and the threads
//! take from each other. While no thread is free, a task could not start before those queued ahead
//! of it anyway, and by then most of its predecessors have ended.
//!
//! An `Unlinked` node lists its dependencies in the memory that its edges will use, and `holds`
//! already counts one for each. Anyone may link it, under its lock; so whoever has locked it and
//! found another phase sees all its edges.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::state::LOCKED;
use super::vacant::Linker;
use super::{Edge, Hold, Node, Phase, SPARE_EDGES, Slot, State, Vacant, take_slot};
use crate::graph::dependencies::{Dependency, merge_duplicates};
use crate::graph::{Order, Table};
use crate::sync::prefetch;

/// The most dependencies of an `Unlinked` node.
pub(in crate::graph) const MOST_UNLINKED: usize = 16;
const _: () = assert!(size_of::<[Dependency; MOST_UNLINKED]>() <= size_of::<[Edge; SPARE_EDGES]>());

/// A range of consecutive tasks from outside, by `Node::serial`, that one thread has ended. If it
/// covers all the predecessors of a task, the thread need not read their slots, which the submitter
/// may be reusing.
#[derive(Default)]
pub(crate) struct EndedRange {
    first: u64,
    end: u64,
}

impl EndedRange {
    /// Notes that the task with this `serial` has ended.
    #[inline]
    pub(crate) fn extend(&mut self, serial: u64) {
        if serial != 0 {
            self.first = if serial == self.end { self.first } else { serial };
            self.end = serial + 1;
        }
    }

    /// The number of tasks in it.
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.end - self.first
    }

    /// Whether every task that the `Unlinked` node may depend on is in the range.
    #[inline]
    fn covers(&self, node: &Node) -> bool {
        let reach = node.fixed().reach;
        node.serial() == self.end && u64::from(reach) <= self.len() && reach != u16::MAX
    }
}

/// What came of an id from a queue.
pub(crate) enum Start {
    /// Its node is `Running`. It may have a fault.
    Started(Hold),
    /// Its node has unfinished predecessors. It now has edges, and the last of them to end makes it
    /// ready.
    Early,
    Stale,
}

impl Vacant {
    /// Makes the filled node live and `Unlinked`. Its `dependencies`, of which there are at most
    /// [`MOST_UNLINKED`], are among the `reach` tasks before it.
    #[inline(always)]
    pub(in crate::graph) fn publish_unlinked(
        self,
        order: Order,
        dependencies: &[Dependency],
        reach: u64,
    ) {
        assert!(dependencies.len() <= MOST_UNLINKED);
        // SAFETY: rule 1, and there is room for that many.
        unsafe {
            let memory = self.slot().dependency_memory();
            match dependencies {
                [only] => memory.write(*only),
                _ => memory.copy_from_nonoverlapping(dependencies.as_ptr(), dependencies.len()),
            }
            (*self.slot().fixed.get()).reach = reach.try_into().unwrap_or(u16::MAX);
        }
        self.set_order(order);
        self.go_live(Phase::Unlinked, dependencies.len() as u32 + 1, order.serial());
    }
}

impl Slot {
    /// Where the dependencies are noted: out of the way of a thread that does not need them.
    #[inline(always)]
    fn dependency_memory(&self) -> *mut Dependency {
        self.spare_edges.get().cast()
    }

    /// Fetches what [`Slot::start`] and a small task need.
    #[inline(always)]
    pub(in crate::graph) fn prefetch_queued(&self) {
        take_slot(self, 1);
        prefetch(self.dependency_memory());
        prefetch(self.dependency_memory().wrapping_byte_add(64));
    }

    /// Starts `id`, which was taken from a queue, if it waits for nothing.
    #[inline(always)]
    pub(in crate::graph) fn start(
        &self,
        id: u64,
        table: &Table,
        ended_range: &EndedRange,
    ) -> Start {
        let taken = self.update(
            #[inline(always)]
            move |state| match state.phase() {
                _ if !state.is_of(id) => None,
                Phase::Queued => Some(state.in_phase(Phase::Running)),
                Phase::Unlinked => Some(state.0 | LOCKED),
                _ => None,
            },
        );
        let Some(state) = taken else { return Start::Stale };
        if state.phase() == Phase::Unlinked {
            // SAFETY: the node is locked, and `Unlinked`.
            unsafe {
                if ended_range.covers(self.as_node()) {
                    self.holds.store(1, Relaxed);
                    self.state.store(state.in_phase(Phase::Running), Release);
                } else if !self.link_locked(state, table, Phase::Running) {
                    return Start::Early;
                }
            }
        }
        Start::Started(Hold(self.into()))
    }

    /// Gives `id` its edges, if it is `Unlinked`. If it needs none it keeps its place in its queue.
    pub(in crate::graph) fn link(&self, id: u64, table: &Table) {
        let is_unlinked = |state: State| state.is_of(id) && state.phase() == Phase::Unlinked;
        if let Some(state) = self.update(|state| is_unlinked(state).then_some(state.0 | LOCKED)) {
            // SAFETY: the node is locked, and `Unlinked`.
            unsafe { self.link_locked(state, table, Phase::Queued) };
        }
    }

    /// Links the node and unlocks it. True if it waits for nothing, and is now in the phase `ready`.
    ///
    /// # Safety
    /// The caller has locked the node, whose `state` is `Unlinked`.
    #[inline(never)]
    unsafe fn link_locked(&self, state: State, table: &Table, ready: Phase) -> bool {
        let count = self.holds.load(Relaxed) as usize - 1;
        let (mut list, mut len) = ([Dependency::default(); MOST_UNLINKED], 0);
        for at in 0..count {
            // SAFETY: `publish_unlinked` wrote that many.
            list[len] = unsafe { self.dependency_memory().add(at).read() };
            // One that has ended has succeeded: see `Domain::link_all`.
            len += usize::from(!table.has_ended(list[len].on()));
        }
        let len = merge_duplicates(&mut list[..len]);
        self.holds.store(len as u32 + 1, Relaxed);
        // SAFETY: by the contract no edge is in a list.
        let mut linker = Linker::new(Hold(self.into()), unsafe { self.edge_memory(len) }, len);
        for dependency in &list[..len] {
            linker.follow(table, *dependency);
        }
        // A predecessor that gets the last hold waits for the lock before it moves the node on.
        let is_ready = linker.finish().release().is_some();
        self.state.store(state.in_phase(if is_ready { ready } else { Phase::Waiting }), Release);
        is_ready
    }
}
