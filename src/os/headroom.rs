//! Address space that is left to `malloc`, whose failure in Rust would abort the host.

use std::io;

use memmap2::MmapOptions;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The bytes that must stay free below the limit.
const HEADROOM: usize = 8 << 20;

/// Fails if mapping `bytes` would bring the process close to its `RLIMIT_AS`.
pub(super) fn check(bytes: usize) -> io::Result<()> {
    if getrlimit(Resource::RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY) {
        MmapOptions::new().len(bytes.saturating_add(HEADROOM)).no_reserve_swap().map_anon()?;
    }
    Ok(())
}
