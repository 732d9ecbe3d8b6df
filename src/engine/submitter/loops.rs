//! Submitting a loop, and the checks of commuting and reducing arguments.

use smallvec::SmallVec;

use super::Submitter;
use crate::Result;
use crate::call::Arg;
use crate::engine::reductions::Reduction;
use crate::engine::task::{Args, Task};
use crate::error::{ensure, error};
use crate::graph::loops::Indices;
use crate::graph::tile::Tile;
use crate::graph::{TaskId, check_reduced_apart};
use crate::limits::MAX_LOOP_ARGS;

impl Submitter {
    /// [`Submitter::submit`] for a task that commutes or reduces.
    ///
    /// # Safety
    /// As there.
    #[inline(never)]
    pub(super) unsafe fn submit_with_updates(&self, task: Task<'_>) -> Result<TaskId> {
        // SAFETY: by the contract.
        unsafe { self.submit(Task { has_updates: true, ..task }) }
    }

    /// Adds a loop over `indices`. `steps` is empty, or has one for each argument of `task`.
    ///
    /// # Safety
    /// As for [`Submitter::submit`].
    pub(crate) unsafe fn submit_loop(
        &self,
        mut task: Task<'_>,
        indices: Indices,
        steps: &[usize],
    ) -> Result<TaskId> {
        let count = task.args.len();
        ensure!(
            count <= MAX_LOOP_ARGS,
            "the loop has {count} arguments; the limit is {MAX_LOOP_ARGS}"
        );
        for (option, is_set) in [
            ("DIST_TASK_PINNED", task.worker_index.is_some()),
            ("DIST_TASK_SPLIT_ARGS", task.split_args),
            ("`group_size`", task.group_size > 1),
        ] {
            ensure!(!is_set, "{option} does not apply to a loop");
        }
        if let Some(index) = task.args.iter().position(|arg| arg.flags & Arg::LOOP != 0) {
            let flags = task.args[index].flags;
            return Err(error!(
                InvalidArgument,
                "argument {index} has `flags` {flags:#x}, with an unknown bit"
            ));
        }
        let mut all: SmallVec<[Arg; 8]> =
            task.args.iter().copied().chain(indices.encode(steps)).collect();
        let mut own = std::mem::replace(&mut task.args, Args::Shared(&[]));
        let args =
            if let Args::Mutable(_) = own { Args::Mutable(&mut all) } else { Args::Shared(&all) };
        // SAFETY: by the contract.
        let id = unsafe { self.submit(Task { args, is_loop: true, ..task }) }?;
        if let Args::Mutable(own) = &mut own {
            own.copy_from_slice(&all[..count]);
        }
        Ok(id)
    }
}

/// Checks the reducing ones among `args`, whose sizes are valid.
#[inline(never)]
pub(super) fn check_reductions(args: &[Arg]) -> Result<()> {
    for (index, arg) in args.iter().enumerate().filter(|(_, arg)| arg.is_reduced()) {
        let reduction = Reduction::of(arg.access).ok_or_else(|| {
            error!(
                InvalidArgument,
                "argument {index} has `access` {}, which is no DistAccess and no reduction",
                arg.access
            )
        })?;
        let Some(tile) = Tile::of(arg) else { continue };
        ensure!(arg.is_data(), "argument {index} is reduced, so it cannot have DIST_ARG_NO_COPY");
        let element_bytes = reduction.element_bytes();
        ensure!(
            arg.bytes.is_multiple_of(element_bytes) && tile.bytes.is_multiple_of(element_bytes),
            "argument {index} is reduced in elements of {element_bytes} bytes, but has {} `bytes`",
            arg.bytes
        );
    }
    check_reduced_apart(args)
}
