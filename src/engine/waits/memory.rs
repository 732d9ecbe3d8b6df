//! Allocations that wait for unfinished tasks to release the room.

use std::ptr::{self, NonNull};

use super::Waits;
use super::goal::Goal;
use crate::Result;
use crate::clock::NEVER;
use crate::engine::context::Context;
use crate::exec::threads::Topic;
use crate::graph::{Kind, Node};
use crate::memory::Buffer;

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
        if let Some(buffer) = self.buffers.arena.try_alloc(bytes) {
            return Ok(buffer);
        }
        let context = self.life.context();
        let _waiting = context.task().map(|running| self.wait_for_memory_in(running));
        loop {
            self.completion.launches.shrink(&self.completion);
            let mut release = Release::new(self);
            if let Some(buffer) = self.buffers.arena.try_alloc(bytes) {
                return Ok(buffer);
            }
            // Under the root lock every freed buffer has its node.
            let mut root = self.graph.root.lock();
            root.domain.link_all(&self.graph.table);
            // A task cannot count on memory that is released only after it, or after another task
            // that is waiting for memory too.
            let stuck = context.task().map(|_| self.held_up_by_allocations()).unwrap_or_default();
            let will_fit = self.buffers.arena.will_fit(bytes, |node| !stuck.contains_key(&node));
            drop(root);
            if !will_fit || matches!(context, Context::Callback(_)) {
                return Err(self.buffers.arena.out_of_memory(bytes));
            }
            self.block(context, &mut release, NEVER, context.task().is_some())?;
        }
    }
}
