//! The memory of graphs: making instances, and giving up those that are no longer needed.

use std::sync::{Arc, Weak};

use super::{Executable, KeptBuffers, Launches};
use crate::clock::{MS, NEVER};
use crate::engine::completion::{Completion, CompletionBatch};
use crate::engine::hosts::Note;
use crate::memory::directory::Residence;
use crate::memory::{Buffer, Owner};
use crate::replay::{Instance, Plan};
use crate::{Result, log};

/// The period of `InstancePool::tick`.
const TICK: u64 = 100 * MS;

/// The graphs that have several instances, or launches that wait for one.
#[derive(Default)]
pub(crate) struct WatchedGraphs {
    graphs: Vec<Weak<Executable>>,
    /// The time of the next tick, if there are any.
    next: u64,
}

fn let_go_of_each(owners: impl IntoIterator<Item = Owner>, completion: &Completion) {
    for owner in owners {
        completion.let_go(None, owner).unwrap_or_else(|why| log::error!("a buffer is lost: {why}"));
    }
}

fn give_up(instances: impl IntoIterator<Item = Instance>, completion: &Completion) {
    for Instance { slots, scratch, .. } in instances {
        slots.let_go(&completion.graph.table);
        let_go_of_each(scratch.map(Owner::Scope), completion);
    }
}

impl Executable {
    /// Gives up its instances if this is the last reference to it.
    pub(super) fn let_go(self: Arc<Self>, completion: &Completion) {
        if let Some(Self { pool, .. }) = Arc::into_inner(self) {
            give_up(pool.into_instances(), completion);
        }
    }
}

impl Drop for KeptBuffers {
    fn drop(&mut self) {
        if let Some(completion) = self.completion.upgrade()
            && completion.life.check_usable().is_ok()
        {
            let all = self.used.iter().chain(&self.own);
            let_go_of_each(all.copied().map(Owner::Graph), &completion);
        }
    }
}

impl Launches {
    /// `allocate` gives the memory for its temporaries.
    pub(super) fn new_instance(
        &self,
        plan: &Arc<Plan>,
        allocate: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<Box<Instance>> {
        let bytes = plan.scratch_bytes();
        let scratch = (bytes != 0).then(|| allocate(bytes)).transpose()?;
        let instance = Instance::new(plan, &self.graph.table, &self.results, scratch);
        match scratch {
            // No task has seen it.
            Some(scratch) if instance.is_err() => {
                self.arena.drop_owner(Owner::Scope(scratch))?.inspect(|&it| self.arena.release(it));
            }
            // A wait need not bring temporaries home.
            Some(Buffer { address, .. }) if self.executors.has_copies() => self
                .executors
                .tell_hosts(Note::Reside(address..address + bytes, Residence::Resident)),
            _ => {}
        }
        instance.map(Box::new)
    }

    /// One more instance of `graph`, if there is memory for it now.
    pub(super) fn another_instance(&self, graph: &Executable) -> Result<Box<Instance>> {
        let allocate =
            |bytes| self.arena.try_alloc(bytes).ok_or_else(|| self.arena.out_of_memory(bytes));
        self.new_instance(&graph.plan, allocate)
    }

    /// Has the supervisor tick the pool of `graph`.
    pub(super) fn watch(&self, graph: &Arc<Executable>) {
        let mut watched = self.watched.lock();
        watched.graphs.push(Arc::downgrade(graph));
        if watched.graphs.len() == 1 {
            self.executors.control.doorbell().ring();
        }
    }

    /// Ticks the pools that need it. Returns the time of the next call.
    pub(super) fn tick_pools(&self, now: u64, batch: &mut CompletionBatch<'_>) -> u64 {
        let mut watched = self.watched.lock();
        if watched.graphs.is_empty() || now < watched.next {
            return if watched.graphs.is_empty() { NEVER } else { watched.next };
        }
        watched.next = now + TICK;
        // They stay listed meanwhile, so that an allocation still finds their idle instances.
        let graphs = watched.graphs.clone();
        drop(watched);
        let mut needs_ticks = Vec::new();
        for graph in graphs.iter().map(Weak::upgrade) {
            let (unused, is_watched) = graph.as_ref().map(|it| it.pool.tick()).unwrap_or_default();
            needs_ticks.push(is_watched);
            give_up(unused, batch.completion);
            if let Some(graph) = graph {
                self.start_waiting(&graph, batch);
                batch.flush();
                graph.let_go(batch.completion);
            }
        }
        // Others only add to the end of the list.
        let mut needs_ticks = needs_ticks.into_iter();
        self.watched.lock().graphs.retain(|_| needs_ticks.next().unwrap_or(true));
        now + TICK
    }

    /// Gives up the idle instances that graphs can spare, for an allocation that has found no room.
    pub(crate) fn shrink(&self, completion: &Completion) {
        let graphs = self.watched.lock().graphs.clone();
        for graph in graphs.iter().filter_map(Weak::upgrade) {
            give_up(graph.pool.shrink(), completion);
            graph.let_go(completion);
        }
    }
}
