//! Free ranges for blocks that come and go with each task. Small ones are kept by size for the next
//! task, which spares it the trees of [`Extents`] and their allocations.

use super::extents::{Extents, GRAIN};

/// Blocks of fewer grains than this are kept.
const SIZES: usize = 64;
/// The most bytes in kept blocks.
const KEPT_BYTES: usize = 4 << 20;

pub(super) struct Blocks {
    extents: Extents,
    /// Offsets, by the number of grains.
    kept: [Vec<usize>; SIZES],
    kept_bytes: usize,
}

impl Blocks {
    pub(super) fn new(bytes: usize) -> Self {
        Self { extents: Extents::new(bytes), kept: [const { Vec::new() }; SIZES], kept_bytes: 0 }
    }

    /// Takes `bytes`, a multiple of `GRAIN`, and gives their offset.
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        if let Some(offset) = self.kept.get_mut(bytes / GRAIN).and_then(Vec::pop) {
            self.kept_bytes -= bytes;
            return Some(offset);
        }
        self.extents.take(bytes).or_else(|| {
            self.let_go_of_kept();
            self.extents.take(bytes)
        })
    }

    pub(super) fn give(&mut self, offset: usize, bytes: usize) {
        if self.kept_bytes > KEPT_BYTES {
            self.let_go_of_kept();
        }
        match self.kept.get_mut(bytes / GRAIN) {
            Some(kept) => {
                kept.push(offset);
                self.kept_bytes += bytes;
            }
            None => self.extents.give(offset..offset + bytes),
        }
    }

    fn let_go_of_kept(&mut self) {
        for (grains, kept) in self.kept.iter_mut().enumerate() {
            kept.drain(..).for_each(|offset| self.extents.give(offset..offset + grains * GRAIN));
        }
        self.kept_bytes = 0;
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
