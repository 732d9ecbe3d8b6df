//! The buffers that a task asks for with a null `DIST_OUT` argument.

use std::ptr;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::Submitter;
use crate::Result;
use crate::call::{Access, Arg};
use crate::engine::context::Context;
use crate::engine::task::{Args, CheckedTask, Task};
use crate::graph::tile::Tile;
use crate::graph::{Domain, Kind, TaskId};
use crate::memory::Buffer;

/// The most predecessors that are noted in the search for a buffer to reuse.
const MOST_PREDECESSORS: usize = 16;

impl Submitter {
    /// Allocates the buffers that `task` asks for, and adds it. If either fails, the task and the
    /// arena are left as they were.
    #[inline(never)]
    pub(super) fn submit_with_buffers(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        mut task: Task<'_>,
    ) -> Result<TaskId> {
        let mut buffers = SmallVec::<[Buffer; 4]>::new();
        let added = (self.allocate_for(context, checked.spec.kind, &mut task, &mut buffers))
            .and_then(|borrows| {
                self.add_node(context, checked, &mut task, None, |vacant| {
                    if borrows {
                        vacant.notes().borrower = vacant.id();
                    }
                })
            });
        if added.is_ok() {
            self.buffers.adopt_into_scope(context, &buffers);
            return added;
        }
        if let Args::Mutable(args) = &mut task.args {
            let new: FxHashSet<_> = buffers.iter().map(|buffer| buffer.address).collect();
            let is_new = |arg: &&mut Arg| new.contains(&arg.ptr.addr());
            args.iter_mut().filter(is_new).for_each(|arg| arg.ptr = ptr::null_mut());
        }
        self.buffers.free_scope(None, buffers);
        added
    }

    /// True if one of them is memory that the task's predecessors may still use.
    fn allocate_for(
        &self,
        context: Context<'_>,
        kind: Kind,
        task: &mut Task<'_>,
        buffers: &mut SmallVec<[Buffer; 4]>,
    ) -> Result<bool> {
        let may_wait = !task.never_waits && matches!(context, Context::Outside);
        // The holder of an event writes to its buffers at once, whatever the event follows, and a
        // streamed task is called before the work of its predecessors has ended.
        let starts_early = kind == Kind::Event || task.is_streamed;
        let predecessors = match starts_early {
            true => SmallVec::new(),
            false => self.writers_of_inputs(context, &task.args),
        };
        let Args::Mutable(args) = &mut task.args else { return Ok(false) };
        let mut borrows = false;
        for arg in args.iter_mut().filter(|arg| arg.asks_for_buffer()) {
            let Some(tile) = Tile::of(arg) else { continue };
            let (buffer, is_busy) = match tile.is_contiguous() {
                true => self.waits.allocate_temporary(tile.end(), &predecessors, may_wait)?,
                // The task does not write the bytes between its rows.
                false => (self.waits.allocate(tile.end())?, false),
            };
            arg.ptr = ptr::with_exposed_provenance_mut(buffer.address);
            buffers.push(buffer);
            borrows |= is_busy;
        }
        Ok(borrows)
    }

    /// Some of the tasks that one with `args` will follow, however many others are added before it.
    fn writers_of_inputs(&self, context: Context<'_>, args: &[Arg]) -> SmallVec<[u64; 4]> {
        let is_input = |arg: &&Arg| {
            (arg.access == Access::In as u32 || arg.access == Access::InOut as u32)
                && self.buffers.arena.contains(arg.ptr.addr())
        };
        let mut writers = SmallVec::new();
        if !args.iter().any(|arg| is_input(&arg)) {
            return writers;
        }
        let inputs: SmallVec<[Arg; 8]> = args.iter().filter(is_input).copied().collect();
        let mut look_up = |domain: &Domain| {
            for tile in inputs.iter().filter_map(Tile::of) {
                domain.recent_writers(tile, |id| {
                    if writers.len() < MOST_PREDECESSORS {
                        writers.push(id);
                    }
                });
            }
        };
        match context.task() {
            Some(running) => running.domain.borrow().iter().for_each(|domain| look_up(domain)),
            None => look_up(&self.graph.lock_shard_for(&inputs).domain),
        }
        writers
    }
}
