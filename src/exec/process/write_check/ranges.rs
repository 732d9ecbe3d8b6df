//! Sets of addresses.

use std::ops::Range;

/// Ranges in order, none empty, with a gap between any two.
#[derive(Debug, Default)]
pub(super) struct Ranges(Vec<Range<usize>>);

impl Ranges {
    pub(super) fn new(ranges: impl Iterator<Item = Range<usize>>) -> Self {
        let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        Self(ranges).bridged(0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Range<usize>> {
        self.0.iter()
    }

    /// With the gaps of up to `gap` bytes filled.
    fn bridged(mut self, gap: usize) -> Self {
        self.0.dedup_by(|next, kept| {
            let joins = next.start.saturating_sub(kept.end) <= gap;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self
    }

    /// With the smallest gaps filled, until there are at most `count` ranges.
    pub(super) fn coarsened(mut self, count: usize) -> Self {
        let mut gap = 1;
        while self.0.len() > count {
            gap *= 2;
            self = self.bridged(gap);
        }
        self
    }

    /// The pages that the set touches.
    pub(super) fn widened(&self, page: usize) -> Self {
        Self::new(self.iter().map(|it| it.start / page * page..it.end.next_multiple_of(page)))
    }

    /// The first `count` runs of pages, at least `shortest` bytes long, that the set covers.
    pub(super) fn narrowed(&self, page: usize, shortest: usize, count: usize) -> Self {
        let pages = self.iter().map(|it| it.start.next_multiple_of(page)..it.end / page * page);
        Self::new(pages.filter(|pages| pages.len() >= shortest).take(count))
    }

    pub(super) fn without(&self, holes: &Self) -> Self {
        let mut left = Vec::new();
        for range in self.iter() {
            let first = holes.0.partition_point(|hole| hole.end <= range.start);
            let mut start = range.start;
            for hole in holes.0[first..].iter().take_while(|hole| hole.start < range.end) {
                left.push(start..hole.start);
                start = hole.end;
            }
            left.push(start..range.end);
        }
        left.retain(|range| !range.is_empty());
        Self(left)
    }
}
