//! A launch from its turn to its end, with the branches, loops and captured launches in it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Executable, Launch, Launches};
use crate::engine::completion::CompletionBatch;
use crate::error::error;
use crate::graph::tile::Tile;
use crate::graph::{Fault, Flag, Guard, Hold, Kind, Node, Phase, Spec};
use crate::memory::directory::Residence;
use crate::replay::{Admission, Conditional, Instance, Slots};
use crate::{ErrorKind, log};

impl Launches {
    /// Starts a node of `Kind::Launch` whose turn has come, or leaves it to wait for an instance.
    pub(crate) fn start(&self, hold: Hold, batch: &mut CompletionBatch<'_>) {
        let mut locked = hold.lock();
        locked.set(Flag::Nests, true);
        let Some(launch) = Launch::of(&mut locked) else {
            drop(locked);
            batch.completion.start_timer(&hold);
            let skipped = self.run_subgraph(hold, false, batch);
            return batch.ended.extend(skipped);
        };
        let (graph, rank) = (launch.graph.clone(), (launch.bindings.priority, launch.is_recursive));
        drop(locked);
        let make = || self.another_instance(&graph);
        match graph.pool.admit(hold, rank, make, || self.watch(&graph)) {
            Admission::Starts(hold, instance) => self.run_launch(hold, instance, batch),
            Admission::Waits => {}
            Admission::Ends(hold) => batch.ended.push(hold),
            Admission::Fails(hold, why) => {
                hold.lock().fail(Fault::own(why.within("could not start")));
                batch.ended.push(hold);
            }
        }
        graph.let_go(batch.completion);
    }

    /// Starts the launches of `graph` that have waited, for as long as there is room.
    pub(super) fn start_waiting(&self, graph: &Executable, batch: &mut CompletionBatch<'_>) {
        while let Some((hold, instance)) = graph.pool.next(|| self.another_instance(graph)) {
            hold.mark_started();
            batch.in_submit_order(|batch| self.run_launch(hold, instance, batch));
        }
    }

    /// Binds `instance`, and makes the tasks of the launch live.
    fn run_launch(&self, hold: Hold, mut instance: Box<Instance>, batch: &mut CompletionBatch<'_>) {
        // A device task before this launch, or in it, has activated the gate by now.
        let devices = &batch.completion.devices;
        let is_gated = devices.is_active();
        if let Some(scratch) = instance.scratch.filter(|_| is_gated && !instance.is_gated) {
            // A wait need not bring temporaries home.
            let bytes = instance.slots.plan.scratch_bytes();
            devices.set_residence(Tile::span(scratch.address, bytes), Residence::Resident);
        }
        let mut locked = hold.lock();
        let is_faulted = locked.state().has(Flag::Faulted);
        let launch = Launch::of(&mut locked).expect("a launch has its graph");
        // SAFETY: the pool has an instance only between launches.
        unsafe { instance.bind(&launch.bindings, is_gated) };
        let (slots, priority) = (instance.slots.clone(), launch.bindings.priority);
        launch.instance = Some(instance);
        let may_run =
            !is_faulted && launch.result.as_ref().is_none_or(|it| it.lease().cell().start());
        drop(locked);
        if may_run {
            batch.completion.start_timer(&hold);
            if slots.timing.begin(!hold.spec().has(Spec::TRACED) && priority == 0 && !is_gated) {
                self.watch_inline_replay(hold.id());
                // SAFETY: this launch has the instance, and has not started any of its nodes.
                batch.ready(unsafe {
                    slots.blocks[0].start_inline(0, hold.share(), Phase::Waiting)
                });
                pass_on_interruption(&hold, batch);
            } else {
                // SAFETY: as above.
                unsafe { self.start_block(&slots, 0, &hold, batch) };
            }
        }
        // The instance has the slots too, and `hold` keeps that.
        drop(slots);
        batch.advance(hold);
    }

    /// Makes the nodes of a block live, nested in `parent`.
    ///
    /// # Safety
    /// `parent` is the launch that has `slots`, or its subgraph with this block, and none of the
    /// block's nodes is live.
    unsafe fn start_block(
        &self,
        slots: &Slots,
        index: usize,
        parent: &Hold,
        batch: &mut CompletionBatch<'_>,
    ) {
        let (block, instantiated) = (slots.plan.block(index), &slots.blocks[index]);
        let traced = parent.spec().has(Spec::TRACED);
        self.graph.table.count_joins(block.joins_from(0));
        // SAFETY: by the contract.
        unsafe { instantiated.launch(parent, traced, |root| batch.ready(root)) };
        if traced {
            let tracer = &self.graph.tracer;
            batch.with_trace_writer(|writer| {
                for (number, node) in block.nodes.iter().enumerate() {
                    let id = instantiated.id(number);
                    let before = node.before.iter().map(|edge| instantiated.id(edge.0 as usize));
                    if node.spec.kind == Kind::Join {
                        before.for_each(|member| writer.join(tracer, member, id));
                    } else {
                        writer.nest(tracer, parent.id(), id);
                        before.for_each(|earlier| writer.edge(tracer, earlier, id));
                    }
                }
            });
        }
        pass_on_interruption(parent, batch);
    }

    /// Takes the last hold on a node that is about to end. If it is a loop that goes on, this starts its
    /// body again, and otherwise gives the hold back.
    #[inline]
    pub(crate) fn repeat(&self, hold: Hold, batch: &mut CompletionBatch<'_>) -> Option<Hold> {
        let may_repeat = hold.spec().is_subgraph() && !hold.state().has(Flag::Faulted);
        if may_repeat { self.run_subgraph(hold, true, batch) } else { Some(hold) }
    }

    /// Starts the body of a subgraph that its condition chooses. If there is none, it gives the hold
    /// back. Only a loop has one that `is_repeated`.
    fn run_subgraph(
        &self,
        hold: Hold,
        is_repeated: bool,
        batch: &mut CompletionBatch<'_>,
    ) -> Option<Hold> {
        let launch = hold.lineage().find(|node| !node.spec().is_subgraph());
        let slots = launch.and_then(|launch| slots_of(&mut launch.lock()));
        let slots = slots.expect("a subgraph is part of a running launch");
        let subgraph = slots.plan.subgraph(hold.spec());
        if is_repeated && subgraph.conditional != Some(Conditional::While) {
            return Some(hold);
        }
        // SAFETY: the launch's caller keeps the condition valid. The node is ordered as its reader,
        // none of its tasks is live, and an event before it has brought the value home.
        let condition = || unsafe { hold.args()[0].ptr.cast::<i32>().read_unaligned() };
        let Some(body) = subgraph.choose(condition) else { return Some(hold) };
        if !slots.note_body(hold.spec(), slots.plan.block(body)) && is_repeated {
            let endless =
                error!(TaskFailed, "would never end: a round of its loop has run no task");
            hold.lock().fail(Fault::own(endless));
            return Some(hold);
        }
        // SAFETY: this is the last hold, so the nodes of an earlier round have ended.
        unsafe { self.start_block(&slots, body, &hold, batch) };
        drop(slots);
        batch.advance(hold);
        None
    }

    /// Lends `borrower` the slots of `launch`, unless that is ending.
    pub(super) fn with_slots<R>(
        &self,
        launch: u64,
        borrower: impl FnOnce(&Slots) -> R,
    ) -> Option<R> {
        let slots = slots_of(&mut self.graph.table.lock(launch)?)?;
        let result = borrower(&slots);
        slots.let_go(&self.graph.table);
        Some(result)
    }

    /// Ends those of `launches`, which have been given a fault, that wait for an instance.
    pub(crate) fn purge(&self, launches: &[u64], batch: &mut CompletionBatch<'_>) {
        let mut graphs: Vec<Arc<Executable>> = Vec::new();
        for mut locked in launches.iter().filter_map(|&id| self.graph.table.lock(id)) {
            let graph = Launch::of(&mut locked).map(|launch| &launch.graph);
            let is_new = |new: &&Arc<_>| !graphs.iter().any(|known| Arc::ptr_eq(known, new));
            graphs.extend(graph.filter(is_new).cloned());
        }
        for graph in graphs {
            graph.pool.purge(&mut batch.ended);
            graph.let_go(batch.completion);
        }
    }

    /// Takes the result of a launch that is ending with `fault`, and passes its instance on.
    pub(crate) fn end(
        &self,
        attachment: Box<dyn Any + Send>,
        fault: Option<&Fault>,
        batch: &mut CompletionBatch<'_>,
    ) {
        let Launch { graph, bindings, result, buffers, instance, .. } =
            *attachment.downcast().expect("it was attached as a `Launch`");
        if let Some(instance) = instance {
            instance.slots.timing.end(self.executors.threads.len());
            let has_returned = fault.is_none_or(|fault| fault.kind() == ErrorKind::TaskFailed);
            let left = instance.result.as_ref().filter(|_| has_returned).and_then(|it| it.data());
            if let Some((result, data)) = result.zip(left) {
                // SAFETY: the tasks of this launch have ended, and it still has the instance.
                let copied = result.lease().set(unsafe { data.as_ref() });
                copied.unwrap_or_else(|why| log::error!("the result of a launch is lost: {why}"));
            }
            if graph.pool.release(instance, bindings.priority) {
                self.start_waiting(&graph, batch);
            }
        }
        graph.let_go(batch.completion);
        drop(buffers);
    }
}

fn slots_of(launch: &mut Guard<'_>) -> Option<Arc<Slots>> {
    Some(Launch::of(launch)?.instance.as_ref()?.slots.clone())
}

/// Cancels the tasks of `launch` that an interruption has missed, as they were not live yet.
pub(super) fn pass_on_interruption(launch: &Node, batch: &CompletionBatch<'_>) {
    std::sync::atomic::fence(SeqCst);
    if launch.stop_flag().load(Relaxed) != 0 {
        batch.completion.cancel_nested(launch.id());
    }
}
