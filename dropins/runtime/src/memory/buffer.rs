//! Buffers of the arena.

use std::slice;

use crate::engine::engine;
use crate::error::Result;

/// Zeroed memory at the same address in every chip process.
pub struct ArenaBuffer {
    pub address: usize,
    pub bytes: usize,
}

impl ArenaBuffer {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { address: engine().alloc(bytes)?, bytes })
    }

    pub fn copy_of(parts: &[&[u8]]) -> Result<Self> {
        let mut shared = Self::new(parts.iter().map(|part| part.len()).sum())?;
        parts.iter().fold(shared.as_mut(), |room, part| {
            let (filled, rest) = room.split_at_mut(part.len());
            filled.copy_from_slice(part);
            rest
        });
        Ok(shared)
    }

    pub fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is ours, and no task is given it while it is borrowed.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }
}

impl Drop for ArenaBuffer {
    fn drop(&mut self) {
        engine().free(self.address);
    }
}
