//! The free ranges of a region: best fit, lowest address first, neighbours joined.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The alignment of every range, and the unit of its size: no two share a cache line.
pub(crate) const GRAIN: usize = 64;

#[derive(Clone)]
pub(super) struct Extents {
    ends: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Extents {
    pub(super) fn new(bytes: usize) -> Self {
        let mut extents = Self { ends: BTreeMap::new(), by_size: BTreeSet::new() };
        extents.add(0..bytes / GRAIN * GRAIN);
        extents
    }

    fn add(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_size.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.ends.remove(&range.start);
        self.by_size.remove(&(range.len(), range.start));
    }

    /// Takes `bytes`, a multiple of `GRAIN`, and gives their offset.
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(size, start) = self.by_size.range((bytes, 0)..).next()?;
        self.remove(start..start + size);
        self.add(start + bytes..start + size);
        Some(start)
    }

    pub(super) fn give(&mut self, mut range: Range<usize>) {
        if let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.add(range);
    }

    pub(super) fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |&(size, _)| size)
    }

    /// The free ranges of at least `bytes`.
    pub(super) fn at_least(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        self.by_size.range((bytes, 0)..).map(|&(size, start)| start..start + size)
    }
}

#[cfg(test)]
mod tests {
    use super::{Extents, GRAIN};

    #[test]
    fn ranges_never_overlap_and_all_join_up_again() {
        const UNITS: usize = 256;
        let mut random = fastrand::Rng::with_seed(1);
        let mut extents = Extents::new(UNITS * GRAIN);
        let (mut used, mut taken) = ([false; UNITS], Vec::new());
        for _ in 0..20_000 {
            let units = random.usize(1..24);
            if random.bool() && !taken.is_empty() {
                let (first, units) = taken.swap_remove(random.usize(..taken.len()));
                used[first..first + units].fill(false);
                extents.give(first * GRAIN..(first + units) * GRAIN);
            } else if let Some(offset) = extents.take(units * GRAIN) {
                let first = offset / GRAIN;
                assert!(!used[first..first + units].contains(&true));
                used[first..first + units].fill(true);
                taken.push((first, units));
            } else {
                assert!(used.windows(units).all(|window| window.contains(&true)));
            }
        }
        taken
            .iter()
            .for_each(|(first, units)| extents.give(first * GRAIN..(first + units) * GRAIN));
        assert_eq!(extents.largest(), UNITS * GRAIN);
    }
}
