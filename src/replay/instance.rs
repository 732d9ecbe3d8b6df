//! What one launch needs while it runs, and how it is bound to that launch's buffers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::block::{Block, Recorded};
use super::plan::{Bindings, NodeRef, Plan, Relocation};
use super::timing::ReplayTiming;
use crate::Result;
use crate::graph::{Gate, InstantiatedGraph, NodeEditor, Spec, Table};
use crate::memory::{Buffer, Lease, Results};

/// A slot is prefetched this many tasks before it is run.
const AHEAD: usize = 4;

/// The slots of an instance. Whoever makes more of its nodes live shares them.
pub(crate) struct Slots {
    pub(crate) plan: Arc<Plan>,
    /// By the index of the block.
    pub(crate) blocks: Vec<InstantiatedGraph>,
    pub(crate) timing: ReplayTiming,
    /// How many bodies with tasks have been started.
    bodies_started: AtomicU64,
    /// For each subgraph, that count when it last started a body.
    last_started: Box<[AtomicU64]>,
}

impl Slots {
    /// Takes slots from `table`, and fills and links them.
    fn new(plan: &Arc<Plan>, table: &Table) -> Result<Self> {
        let (outline, mut vacant) = (&plan.outline, Vec::new());
        let count = outline.blocks.iter().map(|block| block.nodes.len()).sum();
        if let Err(error) = table.lend(count, &mut vacant) {
            table.take_back(vacant.into_iter());
            return Err(error);
        }
        let mut vacant = vacant.into_iter();
        let instantiate = |Block { nodes, .. }: &Block| {
            let mut slots: Vec<_> = vacant.by_ref().take(nodes.len()).collect();
            for (number, Recorded { spec, options, args, params, .. }) in nodes.iter().enumerate() {
                let ahead = slots.get(number + AHEAD).map(|slot| slot.id());
                slots[number].fill(*spec, options, args, params, ahead);
            }
            InstantiatedGraph::new(slots, |number| &nodes[number].before)
        };
        Ok(Self {
            plan: plan.clone(),
            blocks: outline.blocks.iter().map(instantiate).collect(),
            timing: ReplayTiming::new(plan.block(0).nodes.len(), plan.is_plain),
            bodies_started: AtomicU64::new(0),
            last_started: outline.subgraphs.iter().map(|_| AtomicU64::new(0)).collect(),
        })
    }

    /// Notes that the subgraph with this `spec` starts `body`. False if no task has been started since
    /// it last did so.
    pub(crate) fn note_body(&self, spec: Spec, body: &Block) -> bool {
        let before = self.bodies_started.fetch_add(body.has_tasks.into(), Relaxed);
        self.last_started[spec.callable as usize].swap(before, Relaxed) != before
    }

    /// Gives the slots back to `table`, if this is the last reference. Its instance gives up its own
    /// only when its last launch has ended.
    pub(crate) fn let_go(self: Arc<Self>, table: &Table) {
        for block in Arc::into_inner(self).into_iter().flat_map(|slots| slots.blocks) {
            // SAFETY: the instance is gone, and each launch has kept that until its nodes had ended.
            table.take_back(unsafe { block.into_slots() });
        }
    }

    /// # Safety
    /// No launch is using the slots, and nobody else edits them.
    unsafe fn edit(&self, node: NodeRef) -> NodeEditor<'_> {
        // SAFETY: by the contract.
        unsafe { self.blocks[node.block as usize].edit(node.number as usize) }
    }

    /// # Safety
    /// As for [`Slots::edit`].
    unsafe fn relocate(&self, uses: &[Relocation], address: usize) {
        for &Relocation { node, arg, offset } in uses {
            // SAFETY: by the contract.
            unsafe { self.edit(node) }.set_address(arg, address + offset);
        }
    }

    /// Gives a node its `priority` and its gate, and decides whether the arguments that it has now are staged.
    ///
    /// # Safety
    /// As for [`Slots::edit`].
    unsafe fn configure(&self, node: NodeRef, (priority, is_gated): (i32, bool)) {
        let (mut spec, mut options) = self.plan.node(node).with_priority(priority);
        if is_gated && self.plan.node(node).gate() != Gate::None {
            options.gate = self.plan.node(node).gate();
            spec.set(Spec::OPTIONS, true);
        }
        // SAFETY: by the contract.
        let mut editor = unsafe { self.edit(node) };
        spec.set(Spec::STAGED, self.plan.visibility().needs_staging(spec.kind, editor.args()));
        editor.set_options(spec, &options);
    }
}

pub(crate) struct Instance {
    pub(crate) slots: Arc<Slots>,
    /// The memory of the temporaries.
    pub(crate) scratch: Option<Buffer>,
    /// Where the tasks leave the result of the launch, if any may.
    pub(crate) result: Option<Lease>,
    /// Those of the latest launch, which the slots still have.
    addresses: Vec<usize>,
    priority: i32,
    pub(crate) is_gated: bool,
    /// The tasks whose parameters the latest launch has changed.
    patched: Vec<NodeRef>,
}

impl Instance {
    /// `scratch` has room for the plan's temporaries.
    pub(crate) fn new(
        plan: &Arc<Plan>,
        table: &Table,
        results: &Arc<Results>,
        scratch: Option<Buffer>,
    ) -> Result<Self> {
        let result = (!plan.outputs.is_empty()).then(|| results.lease(|_| 0)).transpose()?;
        let cell =
            result.as_ref().map(|lease| std::ptr::from_ref(lease.cell()).expose_provenance());
        let slots = Arc::new(Slots::new(plan, table)?);
        let in_scratch = plan.relocations.last().expect("the scratch comes last");
        // SAFETY: the slots are new.
        unsafe {
            cell.inspect(|&cell| slots.relocate(&plan.outputs, cell));
            scratch.inspect(|scratch| slots.relocate(in_scratch, scratch.address));
        }
        let addresses = plan.outline.starts.clone();
        Ok(Self {
            slots,
            scratch,
            result,
            addresses,
            priority: 0,
            is_gated: false,
            patched: Vec::new(),
        })
    }

    /// Makes the slots those of a launch with `bindings`. It changes only what differs from the last.
    /// The launch `is_gated` if tasks use the chips' devices.
    ///
    /// # Safety
    /// The nodes of the last launch have ended.
    pub(crate) unsafe fn bind(&mut self, bindings: &Bindings, is_gated: bool) {
        let (slots, plan) = (&*self.slots, &*self.slots.plan);
        let settings = (bindings.priority, is_gated);
        // SAFETY: by the contract, and since `self` is borrowed exclusively.
        unsafe {
            let arguments = self.addresses.iter_mut().zip(&bindings.addresses);
            for ((old, &new), uses) in arguments.zip(&plan.relocations) {
                if *old != new {
                    slots.relocate(uses, new);
                }
                if plan.visibility().is_foreign(*old) != plan.visibility().is_foreign(new) {
                    uses.iter().for_each(|it| slots.configure(it.node, settings));
                }
                *old = new;
            }
            if (self.priority, self.is_gated) != settings {
                (self.priority, self.is_gated) = settings;
                plan.nodes().for_each(|(node, _)| slots.configure(node, settings));
            }
            for node in self.patched.drain(..) {
                slots.edit(node).params().copy_from_slice(&plan.node(node).params);
            }
            for patch in &bindings.patches {
                for &node in plan.targets(patch) {
                    patch.apply_to(plan.node(node).id, slots.edit(node).params());
                    self.patched.push(node);
                }
            }
        }
        self.result.iter().for_each(Lease::renew);
    }
}
