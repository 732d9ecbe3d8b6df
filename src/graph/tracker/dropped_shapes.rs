//! A sample of the shapes that have been dropped, which tells whether they come back.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::stored::Outline;

/// One shape in this many is sampled.
const SAMPLE: usize = 32;
/// With `SAMPLE`, enough for twice the shapes that the tracker ever keeps.
const PLACES: usize = 8192;

/// Fingerprints, by another part of the hash. Empty until shapes have been dropped.
#[derive(Default)]
pub(super) struct DroppedShapes(Vec<u32>);

fn sample(tiles: impl Iterator<Item = Outline>) -> impl Iterator<Item = (usize, u32)> {
    let hashes = tiles.map(|tile| FxBuildHasher.hash_one((tile.start, tile.bytes)) as usize);
    hashes
        .filter(|hash| hash % SAMPLE == 0)
        .map(|hash| (hash / SAMPLE % PLACES, (hash >> 32) as u32 | 1))
}

impl DroppedShapes {
    /// About how many of `tiles` have been dropped before.
    pub fn count_returned(&self, tiles: impl Iterator<Item = Outline>) -> usize {
        SAMPLE * sample(tiles).filter(|(place, print)| self.0.get(*place) == Some(print)).count()
    }

    pub fn add(&mut self, tiles: impl Iterator<Item = Outline>) {
        self.0.resize(PLACES, 0);
        sample(tiles).for_each(|(place, print)| self.0[place] = print);
    }
}
