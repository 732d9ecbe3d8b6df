//! Allocations that wait for unfinished tasks to release the room.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use super::Waits;
use super::goal::{Goal, One};
use crate::Result;
use crate::clock::{self, MS, NEVER};
use crate::engine::context::Context;
use crate::exec::threads::Topic;
use crate::graph::{Kind, Node};
use crate::memory::{Arena, Buffer};

/// How long a submitter waits for a cached temporary when the cache is full, before it takes new memory.
const TEMPORARY_WAIT: u64 = 2 * MS;
/// It waits only if this many buffers for each worker are busy, so that the wait leaves no worker idle.
const BUSY_PER_WORKER: usize = 4;

/// The next release of arena memory, or the next wait that could keep one from coming.
struct Release<'a> {
    waits: &'a Waits,
    seen: (u64, u64),
}

impl<'a> Release<'a> {
    fn new(waits: &'a Waits) -> Self {
        Self { waits, seen: (waits.buffers.arena.releases(), waits.wait_graph.version()) }
    }
}

impl Goal for Release<'_> {
    fn is_reached(&mut self) -> bool {
        Self::new(self.waits).seen != self.seen
    }

    fn topic(&self) -> Topic {
        Topic::Memory
    }

    fn includes(&self, node: &Node) -> bool {
        node.kind() == Kind::Free
    }
}

impl Waits {
    /// Allocates zeroed memory that every child shares. If unfinished tasks will release the room,
    /// it waits for them.
    pub fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.life.check_usable()?;
        let address = self.allocate(bytes)?.address;
        Ok(NonNull::new(ptr::with_exposed_provenance_mut(address)).expect("the arena is not at 0"))
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_with(bytes, Arena::try_alloc)
    }

    /// Memory that need not be zero, for a new task that follows `predecessors`. The flag says whether
    /// those may still use it.
    pub(crate) fn allocate_temporary(
        &self,
        bytes: usize,
        predecessors: &[u64],
        may_wait: bool,
    ) -> Result<(Buffer, bool)> {
        if !self.completion.may_cache_temporaries() {
            return Ok((self.allocate(bytes)?, false));
        }
        let (arena, table) = (&self.buffers.arena, &self.graph.table);
        let reuse = || arena.reuse_temporary(bytes, table, predecessors);
        if let Some(buffer) = reuse() {
            return Ok(buffer);
        }
        let workers = self.executors.own_workers();
        let stalled_on = self.buffers.stalled_on.load(Relaxed);
        // The submitter is far ahead of the tasks. It runs none of them meanwhile, since one may be
        // waiting for what the submitter does next.
        if may_wait
            && (stalled_on == 0 || table.has_ended(stalled_on))
            && let Some(id) = arena.task_to_wait_for(bytes, BUSY_PER_WORKER * workers)
        {
            table.link(id);
            self.block(
                Context::Outside,
                &mut One(table, id),
                clock::now() + TEMPORARY_WAIT,
                false,
            )?;
            arena.sweep_temporaries(table);
            if let Some(buffer) = reuse() {
                return Ok(buffer);
            }
            self.buffers.stalled_on.store(id, Relaxed);
        }
        Ok((self.allocate_with(bytes, Arena::try_alloc_temporary)?, false))
    }

    fn allocate_with(
        &self,
        bytes: usize,
        try_alloc: impl Fn(&Arena, usize) -> Option<Buffer>,
    ) -> Result<Buffer> {
        if let Some(buffer) = try_alloc(&self.buffers.arena, bytes) {
            return Ok(buffer);
        }
        let context = self.life.context();
        let _suspension = self.completion.flush_temporaries(context.task());
        let _waiting = context.task().map(|running| self.wait_for_memory_in(running));
        loop {
            self.completion.launches.shrink(&self.completion);
            let mut release = Release::new(self);
            if let Some(buffer) = try_alloc(&self.buffers.arena, bytes) {
                return Ok(buffer);
            }
            // While all shards are locked, every freed buffer has its node.
            let mut shards = self.graph.lock_shards();
            shards.domains_mut().for_each(|domain| domain.link_all(&self.graph.table));
            // A task cannot count on memory that is released only after it, or after another task
            // that is waiting for memory too.
            let stuck = context.task().map(|_| self.held_up_by_allocations()).unwrap_or_default();
            let will_fit = self.buffers.arena.will_fit(bytes, |node| !stuck.contains_key(&node));
            drop(shards);
            if !will_fit || matches!(context, Context::Callback(_)) {
                return Err(self.buffers.arena.out_of_memory(bytes));
            }
            self.block(context, &mut release, NEVER, context.task().is_some())?;
        }
    }
}
