//! The allocator of the staging pool, whose blocks are allocated and freed with each task. Small
//! freed blocks are cached by size, which saves the next task the tree searches and allocations of
//! [`Extents`].

use super::extents::{Extents, GRAIN};

/// Blocks of fewer grains than this are cached.
const SIZE_CLASSES: usize = 64;
/// Past this many bytes the cache is flushed, so that its blocks can merge with their neighbours.
const MAX_CACHED_BYTES: usize = 4 << 20;

pub(super) struct Blocks {
    extents: Extents,
    /// Offsets, by the number of grains.
    cached: [Vec<usize>; SIZE_CLASSES],
    cached_bytes: usize,
}

impl Blocks {
    pub(super) fn new(bytes: usize) -> Self {
        Self {
            extents: Extents::new(bytes),
            cached: [const { Vec::new() }; SIZE_CLASSES],
            cached_bytes: 0,
        }
    }

    /// Takes `bytes`, a multiple of `GRAIN`, and gives their offset.
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        if let Some(offset) = self.cached.get_mut(bytes / GRAIN).and_then(Vec::pop) {
            self.cached_bytes -= bytes;
            return Some(offset);
        }
        self.extents.take(bytes).or_else(|| {
            self.flush_cache();
            self.extents.take(bytes)
        })
    }

    pub(super) fn give(&mut self, offset: usize, bytes: usize) {
        if self.cached_bytes > MAX_CACHED_BYTES {
            self.flush_cache();
        }
        match self.cached.get_mut(bytes / GRAIN) {
            Some(cached) => {
                cached.push(offset);
                self.cached_bytes += bytes;
            }
            None => self.extents.give(offset..offset + bytes),
        }
    }

    fn flush_cache(&mut self) {
        for (grains, cached) in self.cached.iter_mut().enumerate() {
            cached.drain(..).for_each(|offset| self.extents.give(offset..offset + grains * GRAIN));
        }
        self.cached_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::{Blocks, GRAIN};

    #[test]
    fn kept_blocks_make_way_for_a_large_one() {
        let mut blocks = Blocks::new(100 * GRAIN);
        let offsets: Vec<_> = std::iter::from_fn(|| blocks.take(GRAIN)).collect();
        assert_eq!(offsets.len(), 100);
        offsets.iter().for_each(|&offset| blocks.give(offset, GRAIN));
        assert_eq!(blocks.take(GRAIN), offsets.last().copied());
        blocks.give(offsets[99], GRAIN);
        assert_eq!(blocks.take(100 * GRAIN), Some(0));
    }
}
