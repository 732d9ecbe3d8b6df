//! Filled slots with their edges in place, which can be made live again and again. The rules are
//! those of the parent module.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Edge, Flag, Guard, Hold, Node, Phase, Slot, Vacant, prefetch_slot};
use crate::call::Arg;
use crate::graph::{Options, Order, Spec};

/// A slot is prefetched this many nodes before it is made live.
const AHEAD: usize = 8;

/// The nodes of a captured graph, in submit order. A launch makes them live all at once, with their
/// edges. An inline replay makes them live one at a time, without edges. The right to the slots
/// that an inline replay has not reached belongs to whoever has locked its live node, and then to
/// whoever closes that node.
pub(crate) struct InstantiatedGraph(Vec<Part>);

struct Part {
    slot: NonNull<Slot>,
    successors: *mut Edge,
    predecessors: u32,
    /// The nodes without successors, from this one on.
    sinks: u32,
    payload_bytes: usize,
}

// SAFETY: its pointers lead into the slots that it has the right to, and each method that uses that
// right says who may call it.
unsafe impl Send for InstantiatedGraph {}
// SAFETY: as above.
unsafe impl Sync for InstantiatedGraph {}

impl Part {
    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: the table outlives this.
        unsafe { self.slot.as_ref() }
    }

    /// Makes the node live, nested in `parent`, with those of the traits of a launch in `traits`.
    ///
    /// # Safety
    /// The caller has the right to the slot, and its last node has ended.
    #[inline(always)]
    unsafe fn go_live(&self, parent: &Node, traits: u8, phase: Phase, holds: u32) -> Hold {
        let slot = self.slot();
        // SAFETY: by the contract.
        let (fixed, vacant) = unsafe { (&mut *slot.fixed.get(), Vacant::new(slot, slot.id())) };
        fixed.parent = &parent.0;
        let traits_now =
            fixed.spec.traits & !(Spec::HOLDS_PARENT | Spec::TRACED | Spec::INLINE_REPLAY) | traits;
        // Loading the spec just after a store to one byte of it waits for every earlier store.
        if fixed.spec.traits != traits_now {
            std::hint::cold_path();
            fixed.spec.traits = traits_now;
        }
        let successors =
            if traits & Spec::INLINE_REPLAY == 0 { self.successors } else { ptr::null_mut() };
        slot.successors.store(successors, Relaxed);
        vacant.go_live(phase, holds, 0);
        Hold(self.slot)
    }
}

/// The right to change a node between two launches.
pub(crate) struct NodeEditor<'a>(&'a Node);

impl NodeEditor<'_> {
    pub(crate) fn params(&mut self) -> &mut [u8] {
        // SAFETY: rule 1.
        unsafe { slice::from_raw_parts_mut(self.0.payload().cast_mut(), self.0.params().len()) }
    }

    pub(crate) fn args(&self) -> &[Arg] {
        self.0.args()
    }

    #[inline]
    pub(crate) fn set_address(&mut self, arg: usize, address: usize) {
        let offset = ptr::from_ref(&self.args()[arg]).addr() - self.0.payload().addr();
        // SAFETY: rule 1, and the argument lies there.
        let arg = unsafe { &mut *self.0.payload().cast_mut().add(offset).cast::<Arg>() };
        arg.ptr = ptr::with_exposed_provenance_mut(address);
    }

    /// Gives it `options`, and the traits of `spec` that say whether it has any and is staged.
    pub(crate) fn set_options(&mut self, spec: Spec, options: &Options) {
        // SAFETY: rule 1.
        let (fixed, own) = unsafe { (&mut *self.0.0.fixed.get(), &mut *self.0.0.options.get()) };
        for changed in [Spec::OPTIONS, Spec::STAGED] {
            fixed.spec.set(changed, spec.has(changed));
        }
        *own = *options;
    }
}

impl InstantiatedGraph {
    /// Joins filled slots. `before` gives the earlier ones that one follows, and whether it needs
    /// their output.
    pub(crate) fn new<'a>(slots: Vec<Vacant>, before: impl Fn(usize) -> &'a [(u32, bool)]) -> Self {
        for (number, vacant) in slots.iter().enumerate() {
            vacant.set_order(Order { seq: number as u64 + 1, ..Order::default() });
            // SAFETY: rule 1, for every slot involved.
            unsafe {
                let edges = vacant.slot().edge_memory(before(number).len());
                for (edge, &(earlier, needs)) in before(number).iter().enumerate() {
                    let earlier = slots[..number][earlier as usize].slot();
                    earlier.push_edge(edges.add(edge), vacant.slot(), needs);
                }
            }
        }
        let mut sinks = 0;
        let parts = slots.iter().enumerate().rev().map(|(number, vacant)| {
            let successors = vacant.slot().successors.load(Relaxed);
            sinks += u32::from(successors.is_null());
            // SAFETY: rule 1, and the slot is filled.
            let payload_bytes = unsafe { vacant.slot().as_node() }.payload_bytes();
            let predecessors = before(number).len() as u32;
            Part { slot: vacant.slot, successors, predecessors, sinks, payload_bytes }
        });
        let mut parts: Vec<_> = parts.collect();
        parts.reverse();
        Self(parts)
    }

    /// The id of the latest node with this `number`.
    pub(crate) fn id(&self, number: usize) -> u64 {
        self.0[number].slot().id()
    }

    /// # Safety
    /// The nodes of the previous launch have ended, and nothing else uses node `number` meanwhile.
    #[inline]
    pub(crate) unsafe fn edit(&self, number: usize) -> NodeEditor<'_> {
        // SAFETY: by the contract the slot is vacant, and it is filled.
        NodeEditor(unsafe { self.0[number].slot().as_node() })
    }

    /// Makes every node live, nested in `parent`, and gives `root` those that follow none, last first.
    ///
    /// # Safety
    /// The nodes of the previous launch have ended, and no other is being started.
    pub(crate) unsafe fn launch(&self, parent: &Hold, traced: bool, root: impl FnMut(Hold)) {
        let traits = if traced { Spec::TRACED } else { 0 };
        // SAFETY: by the contract.
        unsafe { self.launch_from(0, parent, traits, |number| self.0[number].predecessors, root) }
    }

    /// Only nodes without successors hold the parent: the others end before one of those.
    ///
    /// # Safety
    /// The caller has the right to the slots from `first` on, and something holds `parent`.
    #[inline]
    unsafe fn launch_from(
        &self,
        first: usize,
        parent: &Node,
        traits: u8,
        predecessors: impl Fn(usize) -> u32,
        mut root: impl FnMut(Hold),
    ) {
        parent.0.holds.fetch_add(self.0.get(first).map_or(0, |part| part.sinks), Relaxed);
        // Backwards, so that all that follows a node is live before the node can start.
        for (number, part) in self.0.iter().enumerate().skip(first).rev() {
            prefetch_slot(self.0[number.saturating_sub(AHEAD).max(first)].slot.as_ptr(), 0);
            let traits = traits | if part.successors.is_null() { Spec::HOLDS_PARENT } else { 0 };
            let edges = predecessors(number);
            // SAFETY: by the contract. With edges, the hold is theirs.
            let hold = unsafe { part.go_live(parent, traits, Phase::Waiting, edges.max(1)) };
            if edges == 0 {
                root(hold);
            }
        }
    }

    /// Makes node `number` of an inline replay live. The node keeps the hold on `parent`.
    ///
    /// # Safety
    /// As for [`InstantiatedGraph::launch`] if it is the first; otherwise the caller has closed the one before.
    #[inline(always)]
    pub(crate) unsafe fn start_inline(&self, number: usize, parent: Hold, phase: Phase) -> Hold {
        if let Some(later) = self.0.get(number + AHEAD) {
            prefetch_slot(later.slot.as_ptr(), later.payload_bytes);
        }
        // SAFETY: by the contract.
        unsafe {
            self.0[number].go_live(&parent, Spec::INLINE_REPLAY | Spec::HOLDS_PARENT, phase, 1)
        }
    }

    /// Ends an inline replay at its `live` node: makes the later nodes live, with their edges, and
    /// returns those that have no predecessor, last first. `predecessors(number, from)` counts the
    /// predecessors of node `number` whose own number is at least `from`.
    ///
    /// # Safety
    /// `live` is a node of this graph.
    pub(crate) unsafe fn fall_back(
        &self,
        live: &mut Guard<'_>,
        predecessors: impl Fn(usize, usize) -> u32,
    ) -> Vec<Hold> {
        let (node, mut roots) = (live.node, Vec::new());
        if node.spec().has(Spec::INLINE_REPLAY) && !live.state().has(Flag::FellBack) {
            live.set(Flag::FellBack, true);
            let (at, parent) =
                (node.order().seq as usize - 1, node.parent().expect("it has a launch"));
            // SAFETY: the right to the later slots goes with the lock, and the flag ends it.
            unsafe {
                self.launch_from(
                    at + 1,
                    parent,
                    0,
                    |number| predecessors(number, at),
                    |root| roots.push(root),
                );
            }
            // Release "edge".
            node.0.successors.store(self.0[at].successors, Release);
        }
        roots
    }

    /// # Safety
    /// The nodes of the last launch have ended.
    pub(crate) unsafe fn into_slots(self) -> impl Iterator<Item = Vacant> {
        // SAFETY: by the contract.
        self.0.into_iter().map(|part| unsafe { Vacant::new(part.slot(), part.slot().id()) })
    }
}
