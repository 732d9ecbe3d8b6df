//! Putting a new node in a slot. The rules are those of the parent module.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::{Relaxed, Release};

use abi::DistShape;

use super::{
    Block, Edge, Fixed, Hold, ID_BITS, INDEX_BITS, INLINE_BYTES, KEPT_BYTES, LOW, Node, Notes,
    Phase, Slot, reserve, take_slot,
};
use crate::call::Arg;
use crate::graph::dependencies::Dependency;
use crate::graph::{Options, Order, Spec, Table};
use crate::sync::prefetch;

/// With a larger payload, the dependencies of an `Unlinked` node are likely to reach a second line.
const MANY_ARGS_BYTES: usize = 48;

/// One slot in this many is checked for large heap blocks. It is a prime, so that the sample does
/// not keep skipping one kind of task in a loop.
const SAMPLE: usize = 61;

/// The right to put a node in a slot: rule 1. It must not outlive the table.
pub(crate) struct Vacant {
    pub(super) slot: NonNull<Slot>,
    /// The id of the last node in it.
    last: u64,
}

// SAFETY: it is an exclusive right to a `Slot`, which is `Send`.
unsafe impl Send for Vacant {}

/// Out of line, since the compiler vectorises it, which slows a task of one or two arguments.
#[inline(never)]
fn count_boxes(args: &[Arg]) -> usize {
    args.iter().filter(|arg| arg.is_box()).count()
}

/// Points each box among `args` to a copy of its shape. One that is empty is left with no `bytes` and
/// is on no device, like every other argument that orders nothing.
///
/// # Safety
/// The arguments are valid, and `room` has a place for each box.
#[inline(never)]
unsafe fn copy_shapes(args: &mut [Arg], room: *mut DistShape) {
    for (at, arg) in args.iter_mut().filter(|arg| arg.is_box()).enumerate() {
        // SAFETY: by the contract.
        unsafe {
            room.add(at).copy_from_nonoverlapping(arg.shape, 1);
            arg.shape = room.add(at);
            if (*arg.shape).dims().any(|(extent, _)| extent == 0) {
                (arg.bytes, arg.flags) = (0, arg.flags & !Arg::DEVICE);
            }
        }
    }
}

impl Vacant {
    /// # Safety
    /// `last` is the slot's latest id, that node has ended, and there is no other `Vacant` for it.
    #[inline]
    pub(in crate::graph) unsafe fn new(slot: &Slot, last: u64) -> Self {
        Self { slot: slot.into(), last }
    }

    #[inline]
    pub(super) fn slot(&self) -> &Slot {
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
    pub(in crate::graph) fn is_worn(&self) -> bool {
        self.last >= (1 << ID_BITS) - (1 << INDEX_BITS)
    }

    #[inline(always)]
    pub(in crate::graph) fn prefetch(&self, bytes: usize) {
        take_slot(self.slot.as_ptr(), bytes);
        prefetch(self.slot().edges.0.get());
        prefetch(self.slot().order.get());
        if bytes > MANY_ARGS_BYTES {
            prefetch(self.slot().order.get().wrapping_byte_add(64));
        }
    }

    /// Whether the node that has been written has its payload in a heap block.
    #[inline(always)]
    pub(crate) fn is_spilled(&self) -> bool {
        // SAFETY: rule 1.
        unsafe { (*self.slot().fixed.get()).spec.has(Spec::SPILLED) }
    }

    /// Fetches the start of the heap block that an earlier node has left.
    pub(in crate::graph) fn prefetch_spill(&self) {
        // SAFETY: rule 1.
        let spill = unsafe { &*self.slot().spill.get() };
        let lines = (0..(spill.capacity() * size_of::<Block>()).min(3 * INLINE_BYTES)).step_by(64);
        lines.for_each(|offset| prefetch(spill.as_ptr().wrapping_byte_add(offset)));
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
        let boxes = if args.iter().any(Arg::is_box) { count_boxes(args) } else { 0 };
        let bytes = offset + size_of_val(args) + boxes * size_of::<DistShape>();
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
            if boxes != 0 {
                copy_shapes(slice::from_raw_parts_mut(to, args.len()), to.add(args.len()).cast());
            }
            if spec.has(Spec::OPTIONS | Spec::TIMED) {
                *slot.options.get() = *options;
            }
            let (params_bytes, ahead) =
                (params.len() as u32, (ahead.unwrap_or(self.last) & LOW) as u32);
            *slot.fixed.get() = Fixed { parent: ptr::null(), spec, reach: 0, params_bytes, ahead };
            *slot.num_args.get() = args.len() as u16;
        }
        slot.successors.store(ptr::null_mut(), Relaxed);
    }

    /// Frees the large heap blocks that earlier nodes have left in `slots`. A look at each is a cache
    /// miss, so unless there `surely` are some, a sample comes first.
    pub(in crate::graph) fn shrink_all(slots: &mut [Self], surely: bool) {
        fn shrink<T>(memory: &mut Vec<T>) -> bool {
            let is_large = memory.capacity() * size_of::<T>() > KEPT_BYTES;
            is_large.then(|| *memory = Vec::new()).is_some()
        }
        let shrink = |vacant: &mut Self| {
            let slot = vacant.slot();
            // SAFETY: rule 1.
            unsafe {
                shrink(&mut *slot.spill.get())
                    | shrink(&mut *slot.more_edges.get())
                    | shrink(&mut (*slot.staged.get()).args)
            }
        };
        if surely || slots.iter_mut().step_by(SAMPLE).any(shrink) {
            slots.iter_mut().for_each(|vacant| _ = shrink(vacant));
        }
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
    pub(super) fn set_order(&self, order: Order) {
        // SAFETY: rule 1.
        unsafe { *self.slot().order.get() = order };
    }

    #[inline(always)]
    pub(super) fn go_live(&self, phase: Phase, holds: u32, serial: u64) {
        let slot = self.slot();
        slot.since.store(serial as u32, Relaxed);
        slot.era.store((serial >> 32) as u32, Relaxed);
        slot.holds.store(holds, Relaxed);
        slot.stop.store(0, Relaxed);
        slot.place.store(0, Relaxed);
        slot.state.store(self.id() & !LOW | phase as u64, Release);
    }

    /// Makes the filled node live and `Waiting`, for up to `edges` predecessors.
    #[inline(always)]
    pub(in crate::graph) fn publish(self, order: Order, edges: usize) -> Linker {
        // SAFETY: rule 1.
        let memory = unsafe { self.slot().edge_memory(edges) };
        self.set_order(order);
        self.go_live(Phase::Waiting, edges as u32 + 1, order.serial());
        Linker::new(Hold(self.slot), memory, edges)
    }

    /// Makes the filled node live and `Queued`.
    #[inline(always)]
    pub(in crate::graph) fn publish_queued(self, order: Order) {
        self.set_order(order);
        self.go_live(Phase::Queued, 1, order.serial());
    }
}

/// A new node, which is being put behind its predecessors.
pub(in crate::graph) struct Linker {
    hold: Hold,
    memory: *mut Edge,
    /// The edges that there is memory and a hold for.
    capacity: usize,
    linked: usize,
}

impl Linker {
    #[inline(always)]
    pub(super) fn new(hold: Hold, memory: *mut Edge, capacity: usize) -> Self {
        Self { hold, memory, capacity, linked: 0 }
    }

    pub(in crate::graph) fn node(&self) -> &Node {
        &self.hold
    }

    #[inline]
    pub(in crate::graph) fn linked(&self) -> usize {
        self.linked
    }

    /// Adds the edge for `dependency`. False if its task has ended.
    #[inline(always)]
    pub(in crate::graph) fn follow(&mut self, table: &Table, dependency: Dependency) -> bool {
        assert!(self.linked < self.capacity);
        let (id, needs) = (dependency.on(), dependency.needs());
        let slot = table.slot(id).expect("the id was issued");
        let Some(_locked) = slot.lock(id) else { return false };
        // SAFETY: there is unused memory for the edge, and the lock keeps others off the list.
        unsafe { slot.push_edge(self.memory.add(self.linked), self.hold.slot(), needs) };
        self.linked += 1;
        true
    }

    /// Lets go of the holds that no edge has taken, but for the caller's.
    #[inline(always)]
    pub(in crate::graph) fn finish(self) -> Hold {
        match (self.linked, self.capacity - self.linked) {
            (_, 0) => {}
            (0, _) => self.hold.slot().holds.store(1, Relaxed),
            (_, unused) => self.hold.shed(unused as u32),
        }
        self.hold
    }
}
