//! The one mapping that the workers of a machine share. Each has its arena in it, so a buffer of a
//! worker above reaches every child below without a copy. Each arena comes after the results of its
//! worker.
//!
//! ```text
//!   hosts on one machine:   arena | staging | the part of each child
//!   an MPI rank:            mirror | arena | the part of the first child
//! ```

use super::tree::Subtree;
use crate::memory::Results;
use crate::os::{self, Region};
use crate::{Config, Result};

/// The address space of a mirror, and of all the arenas below the top. It is committed on use.
const MIRROR: usize = 1 << 42;
const ARENAS: usize = 1 << 42;

/// The part of the mapping that is left for the workers below some worker.
#[derive(Clone)]
pub(super) struct SharedMapping {
    rest: Region,
    /// The sizes that each of those workers gets.
    pub(super) arena_bytes: usize,
    pub(super) result_bytes: usize,
    staging_bytes: usize,
    is_local: bool,
}

/// The parts of one worker.
pub(super) struct Share {
    /// For its results and its arena.
    pub(super) memory: Region,
    /// `None` unless it has children in other processes of this machine.
    pub(super) staging: Option<Region>,
    pub(super) below: SharedMapping,
}

fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(Region::ALIGNMENT)
}

/// The size of [`Share::memory`].
fn memory_bytes(arena_bytes: usize, result_bytes: usize) -> usize {
    Results::region_bytes(result_bytes) + aligned(arena_bytes)
}

/// The number of arenas and of staging pools in the part of the mapping for `subtree`.
fn count_regions(subtree: Subtree, is_local: bool) -> [usize; 2] {
    if !is_local {
        return [subtree.level as usize - 2, 0];
    }
    let own = [1, usize::from(subtree.width() > 1)];
    subtree.children().map(|it| count_regions(it, true)).fold(own, |[a, b], [c, d]| [a + c, b + d])
}

impl SharedMapping {
    /// Reserves the memory of `top`, and sets the sizes in its `config`. Gives its share, and for
    /// ranks a mirror.
    pub(super) fn reserve(
        config: &mut Config,
        top: Subtree,
        is_local: bool,
    ) -> Result<(Share, Option<Region>)> {
        let ([arenas, pools], default) =
            (count_regions(top, is_local), os::default_region_bytes(config.spawn));
        let parts = arenas + pools + usize::from(!is_local);
        let attempt = |own: usize, each: usize, mirror: usize| -> Result<_> {
            let (own, mirror) =
                (config.arena_bytes.unwrap_or(own), if is_local { 0 } else { mirror });
            let (arena_bytes, staging_bytes) =
                (config.arena_bytes.unwrap_or(each), config.staging_bytes.unwrap_or(each));
            let result_bytes = config.result_bytes.unwrap_or_else(|| Results::default_bytes(each));
            let bytes = aligned(mirror)
                + memory_bytes(own, result_bytes)
                + (arenas - 1) * memory_bytes(arena_bytes, result_bytes)
                + pools * aligned(staging_bytes);
            let mut rest = Region::new("arena", bytes)?;
            let mirror = (mirror != 0).then(|| rest.take(mirror));
            let mapping = Self { rest, arena_bytes, result_bytes, staging_bytes, is_local };
            Ok((mapping.share(top, memory_bytes(own, result_bytes)), own, result_bytes, mirror))
        };
        let at_full_size =
            (!os::is_cramped()).then(|| attempt(default, default.min(ARENAS / parts), MIRROR));
        let (share, arena_bytes, result_bytes, mirror) = at_full_size
            .and_then(Result::ok)
            .map_or_else(|| attempt(default / parts, default / parts, default / parts), Ok)?;
        (config.arena_bytes, config.result_bytes) = (Some(arena_bytes), Some(result_bytes));
        Ok((share, mirror))
    }

    fn share(mut self, subtree: Subtree, memory_bytes: usize) -> Share {
        let memory = self.rest.take(memory_bytes);
        let staging =
            (self.is_local && subtree.width() > 1).then(|| self.rest.take(self.staging_bytes));
        Share { memory, staging, below: self }
    }

    /// Splits off the part of the mapping for the next child.
    pub(super) fn take(&mut self, child: Subtree) -> Self {
        let [arenas, pools] = count_regions(child, self.is_local);
        let each = memory_bytes(self.arena_bytes, self.result_bytes);
        let rest = self.rest.take(arenas * each + pools * aligned(self.staging_bytes));
        Self { rest, ..*self }
    }

    /// Makes it all zeros again.
    ///
    /// # Safety
    /// No worker uses it.
    pub(super) unsafe fn wipe(&self) {
        // SAFETY: by the contract.
        unsafe { self.rest.discard(0..self.rest.len()) };
    }

    /// Splits this part, which is that of `subtree`, into its worker's own memory and what is left
    /// for its children.
    pub(super) fn into_share(self, subtree: Subtree) -> Share {
        let bytes = memory_bytes(self.arena_bytes, self.result_bytes);
        self.share(subtree, bytes)
    }
}
