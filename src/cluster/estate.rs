//! The one mapping that the workers of a machine share. Each has its arena in it, so a buffer of a
//! worker above reaches every child below without a copy.
//!
//! ```text
//!   hosts on one machine:   arena | staging | the estate of each child
//!   an MPI rank:            mirror | arena | the estate of the first child
//! ```

use super::tree::Branch;
use crate::os::{self, Region};
use crate::{Config, Result};

/// The address space of a mirror, and of all the arenas below the top. It is committed on use.
const MIRROR: usize = 1 << 42;
const ARENAS: usize = 1 << 42;

/// What is left for the workers below some worker.
#[derive(Clone)]
pub(super) struct Estate {
    rest: Region,
    /// Of each of them.
    pub(super) arena_bytes: usize,
    staging_bytes: usize,
    is_local: bool,
}

/// The parts of one worker.
pub(super) struct Share {
    pub(super) arena: Region,
    /// If it has children in other processes of this machine.
    pub(super) staging: Option<Region>,
    pub(super) below: Estate,
}

fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(Region::ALIGNMENT)
}

/// The number of arenas and of staging pools in the estate of `branch`.
fn census(branch: Branch, is_local: bool) -> [usize; 2] {
    if !is_local {
        return [branch.level as usize - 2, 0];
    }
    let own = [1, usize::from(branch.width() > 1)];
    branch.children().map(|it| census(it, true)).fold(own, |[a, b], [c, d]| [a + c, b + d])
}

impl Estate {
    /// Reserves the memory of `top`. Gives its share, its `arena_bytes`, and for ranks a mirror.
    pub(super) fn reserve(
        config: &Config,
        top: Branch,
        is_local: bool,
    ) -> Result<(Share, usize, Option<Region>)> {
        let ([arenas, pools], default) = (census(top, is_local), os::default_region_bytes());
        let parts = arenas + pools + usize::from(!is_local);
        let attempt = |own: usize, each: usize, mirror: usize| -> Result<_> {
            let (own, mirror) =
                (config.arena_bytes.unwrap_or(own), if is_local { 0 } else { mirror });
            let (arena_bytes, staging_bytes) =
                (config.arena_bytes.unwrap_or(each), config.staging_bytes.unwrap_or(each));
            let bytes = aligned(mirror)
                + aligned(own)
                + (arenas - 1) * aligned(arena_bytes)
                + pools * aligned(staging_bytes);
            let mut rest = Region::new("arena", bytes)?;
            let mirror = (mirror != 0).then(|| rest.take(mirror));
            Ok((Self { rest, arena_bytes, staging_bytes, is_local }.share(top, own), own, mirror))
        };
        let roomy =
            (!os::is_cramped()).then(|| attempt(default, default.min(ARENAS / parts), MIRROR));
        roomy
            .and_then(Result::ok)
            .map_or_else(|| attempt(default / parts, default / parts, default / parts), Ok)
    }

    fn share(mut self, branch: Branch, arena_bytes: usize) -> Share {
        let arena = self.rest.take(arena_bytes);
        let staging =
            (self.is_local && branch.width() > 1).then(|| self.rest.take(self.staging_bytes));
        Share { arena, staging, below: self }
    }

    /// Splits off the estate of the next child.
    pub(super) fn take(&mut self, child: Branch) -> Self {
        let [arenas, pools] = census(child, self.is_local);
        let rest = self
            .rest
            .take(arenas * aligned(self.arena_bytes) + pools * aligned(self.staging_bytes));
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

    /// Gives the estate of `branch` to its worker.
    pub(super) fn settle(self, branch: Branch) -> Share {
        let arena_bytes = self.arena_bytes;
        self.share(branch, arena_bytes)
    }
}
