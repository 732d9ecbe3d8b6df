//! The geometry of an argument: equal runs of bytes, a fixed distance apart.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::call::{Access, Arg};

/// `rows` runs of `bytes`, `stride` apart.
///
/// A tile is never empty, and a set of bytes has one spelling: a contiguous tile has `rows` 1 and
/// `stride` 0, and any other has `stride > bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Tile {
    pub start: usize,
    pub bytes: usize,
    pub rows: usize,
    pub stride: usize,
}

/// Where a part lies with respect to the tile that cut it off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Inside,
    Outside,
}

impl Tile {
    /// The bytes of a validated argument, if it has any.
    #[inline(always)]
    pub fn of(arg: &Arg) -> Option<Tile> {
        (arg.bytes != 0).then(|| Tile::new(arg.ptr.addr(), arg.bytes, arg.rows, arg.stride))
    }

    /// An argument for ordering alone, that `reads` or `writes` these bytes, or both.
    pub fn as_arg(self, reads: bool, writes: bool) -> Arg {
        let access = match (reads, writes) {
            (true, true) => Access::InOut,
            (true, false) => Access::In,
            (false, _) => Access::Out,
        };
        let start = std::ptr::without_provenance_mut(self.start);
        Arg::new(start, self.bytes, access).tile(self.rows, self.stride).no_copy()
    }

    /// Contiguous bytes, at least one.
    #[inline]
    pub fn span(start: usize, bytes: usize) -> Tile {
        Tile { start, bytes, rows: 1, stride: 0 }
    }

    /// Normalises rows that are not empty and do not overlap. 0 rows means 1.
    #[inline]
    pub fn new(start: usize, bytes: usize, rows: usize, stride: usize) -> Tile {
        if rows <= 1 {
            Tile::span(start, bytes)
        } else if stride == bytes {
            Tile::span(start, bytes * rows)
        } else {
            Tile { start, bytes, rows, stride }
        }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.rows == 1
    }

    /// One past the last byte.
    #[inline]
    pub fn end(&self) -> usize {
        self.start + (self.rows - 1) * self.stride + self.bytes
    }

    /// The number of bytes in all rows.
    pub fn area(&self) -> usize {
        self.rows * self.bytes
    }

    /// The rows, in address order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let tile = *self;
        (0..tile.rows).map(move |row| tile.run(row))
    }

    fn run(&self, row: usize) -> Range<usize> {
        let start = self.start + row * self.stride;
        start..start + self.bytes
    }

    /// The first run that has bytes at or after `from`, without those before it.
    #[inline]
    pub fn run_from(&self, from: usize) -> Option<Range<usize>> {
        if from >= self.end() {
            return None;
        }
        let run = if self.is_contiguous() || from <= self.start {
            self.run(0)
        } else {
            self.run((from - self.start + self.stride - self.bytes) / self.stride)
        };
        Some(run.start.max(from)..run.end)
    }

    /// The lowest run of bytes that belong to both tiles.
    ///
    /// Takes constant time if the strides are equal or a side is contiguous. Otherwise it is
    /// linear in the rows of the side that has fewer where the hulls meet.
    pub fn first_overlap(&self, other: &Tile) -> Option<Range<usize>> {
        let mut from = self.start.max(other.start);
        let mut until = self.end().min(other.end());
        let (short, long) = (self.stride.min(other.stride), self.stride.max(other.stride));
        if from < until && short != 0 && (long == short || long.is_multiple_of(short)) {
            // Both patterns repeat after the longer stride.
            until = until.min(from.saturating_add(long));
        }
        while from < until {
            let ours = self.run_from(from)?;
            let theirs = other.run_from(ours.start)?;
            if theirs.start < ours.end {
                return Some(theirs.start..ours.end.min(theirs.end));
            }
            from = theirs.start;
        }
        None
    }

    /// Whether the tiles have a byte in common. Costs what [`Tile::first_overlap`] does.
    pub fn overlaps(&self, other: &Tile) -> bool {
        self.first_overlap(other).is_some()
    }

    /// The number of bytes that belong to both tiles. Costs what [`Tile::cut`] does.
    pub fn shared_area(&self, other: &Tile) -> usize {
        let hull = self.end().min(other.end()).saturating_sub(self.start.max(other.start));
        if hull == 0 || self.is_contiguous() && other.is_contiguous() {
            return hull;
        }
        let mut area = 0;
        self.cut(other, &mut |part, side| {
            area += if side == Side::Inside { part.area() } else { 0 }
        });
        area
    }

    /// The union with a disjoint tile that starts later, if `next` lies right beside or below this one.
    pub fn followed_by(&self, next: &Tile) -> Option<Tile> {
        let Tile { start, bytes, rows, stride } = *self;
        let distance = next.start - start;
        if distance == bytes && (rows, stride) == (next.rows, next.stride) {
            return Some(Tile::new(start, bytes + next.bytes, rows, stride));
        }
        // Two single rows set the stride by their distance.
        let stride = Some(stride.max(next.stride)).filter(|&it| it != 0).unwrap_or(distance);
        let has_stride = |tile: &Tile| tile.is_contiguous() || tile.stride == stride;
        let is_below = rows.checked_mul(stride) == Some(distance);
        (bytes == next.bytes && has_stride(self) && has_stride(next) && is_below)
            .then(|| Tile::new(start, bytes, rows + next.rows, stride))
    }

    /// Partitions this tile into parts that lie wholly inside or wholly outside `by`.
    ///
    /// There are at most nine if the strides are equal or a side is contiguous. Otherwise there
    /// are a few for each row of the side that has fewer where the hulls meet.
    pub fn cut(&self, by: &Tile, part: &mut impl FnMut(Tile, Side)) {
        if by.is_contiguous() {
            self.cut_by_runs([by.run(0)], part);
        } else if self.is_contiguous() {
            by.cut_span(self.run(0), part);
        } else if self.stride == by.stride {
            self.cut_columns(by, part);
        } else if self.stride < by.stride {
            self.cut_by_runs(by.runs_within(self.start..self.end()), part);
        } else {
            self.cut_rows(by, part);
        }
    }

    /// Cuts by ascending, disjoint runs.
    fn cut_by_runs(
        &self,
        runs: impl IntoIterator<Item = Range<usize>>,
        part: &mut impl FnMut(Tile, Side),
    ) {
        let mut done = 0;
        for run in runs {
            self.clip(done..run.start, |tile| part(tile, Side::Outside));
            done = run.end;
            self.clip(run, |tile| part(tile, Side::Inside));
        }
        self.clip(done..usize::MAX, |tile| part(tile, Side::Outside));
    }

    /// Cuts `span` by this strided tile.
    fn cut_span(&self, span: Range<usize>, part: &mut impl FnMut(Tile, Side)) {
        // The gap after the last row goes with the other gaps, so that the next tile of the same
        // rows of a matrix finds all of itself in one part.
        let gaps =
            Tile { start: self.start + self.bytes, bytes: self.stride - self.bytes, ..*self };
        let after_gaps = self.start.saturating_add(self.rows * self.stride);
        let whole = Tile::span(span.start, span.len());
        whole.clip(0..self.start, |tile| part(tile, Side::Outside));
        self.clip(span.clone(), |tile| part(tile, Side::Inside));
        gaps.clip(span, |tile| part(tile, Side::Outside));
        whole.clip(after_gaps..usize::MAX, |tile| part(tile, Side::Outside));
    }

    /// Cuts by a tile of the same stride. A row of ours may meet two rows of `by`.
    fn cut_columns(&self, by: &Tile, part: &mut impl FnMut(Tile, Side)) {
        let stride = self.stride;
        let mut column = (self.start % stride + stride - by.start % stride) % stride;
        let mut done = 0;
        while done < self.bytes {
            let shared = column < by.bytes;
            let edge = if shared { by.bytes } else { stride };
            let bytes = (edge - column).min(self.bytes - done);
            let strip = Tile { start: self.start + done, bytes, ..*self };
            if shared {
                strip.cut_by_runs(std::iter::once(by.start..by.end()), part);
            } else {
                part(strip, Side::Outside);
            }
            done += bytes;
            column = edge % stride;
        }
    }

    /// Cuts row by row. Neighbouring rows that `by` misses stay together.
    fn cut_rows(&self, by: &Tile, part: &mut impl FnMut(Tile, Side)) {
        let mut done = 0;
        for run in self.runs_within(by.start..by.end()) {
            if by.run_from(run.start).is_some_and(|theirs| theirs.start < run.end) {
                self.clip(done..run.start, |tile| part(tile, Side::Outside));
                done = run.end;
                by.cut_span(run, part);
            }
        }
        self.clip(done..usize::MAX, |tile| part(tile, Side::Outside));
    }

    fn runs_within(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::successors(self.run_from(range.start), |run| self.run_from(run.end))
            .take_while(move |run| run.start < range.end)
    }

    /// Gives the bytes within `range`: the end of a row, whole rows, and the start of a row.
    ///
    /// Works in offsets, because the gaps of a tile may reach past the end of the address space.
    fn clip(&self, range: Range<usize>, mut part: impl FnMut(Tile)) {
        let Tile { start, bytes, rows, stride } = *self;
        let mut from = range.start.saturating_sub(start);
        let until = range.end.saturating_sub(start).min((rows - 1) * stride + bytes);
        if from >= until {
            return;
        }
        if self.is_contiguous() {
            return part(Tile::span(start + from, until - from));
        }
        let column = from % stride;
        if column != 0 {
            if column < bytes {
                part(Tile::span(start + from, (bytes - column).min(until - from)));
            }
            from += stride - column;
        }
        if from + bytes <= until {
            let whole = (until - from - bytes) / stride + 1;
            part(Tile::new(start + from, bytes, whole, stride));
            from += whole * stride;
        }
        if from < until {
            part(Tile::span(start + from, until - from));
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;
    use crate::call::Access;

    /// A tile within the `size` bytes at `base`, with one of `strides` unless it is contiguous.
    pub fn random_tile(rng: &mut Rng, base: usize, size: usize, strides: &[usize]) -> Tile {
        let (bytes, rows, stride) = match rng.choice(strides) {
            Some(&stride) if rng.u8(..3) != 0 => {
                (rng.usize(1..=stride), rng.usize(1..=size / stride), stride)
            }
            _ if rng.u8(..4) == 0 => (rng.usize(1..=size), 1, 0),
            _ => (rng.usize(1..=6), 1, 0),
        };
        let hull = Tile::new(0, bytes, rows, stride).end();
        Tile::new(base + rng.usize(0..=size - hull), bytes, rows, stride)
    }

    fn bytes(tile: &Tile) -> BTreeSet<usize> {
        tile.runs().flatten().collect()
    }

    /// Pairs at the bottom, in the middle and at the top of the address space.
    fn pairs() -> impl Iterator<Item = (Tile, Tile)> {
        let mut rng = Rng::with_seed(1);
        (0..30_000).map(move |round| {
            let base = [0, 1000, usize::MAX - 80][round % 3];
            let strides = [rng.usize(2..20), rng.usize(2..20)];
            (random_tile(&mut rng, base, 80, &strides), random_tile(&mut rng, base, 80, &strides))
        })
    }

    #[test]
    fn an_argument_has_one_spelling() {
        let arg = |bytes| Arg::new(std::ptr::without_provenance_mut(64), bytes, Access::In);
        assert_eq!(Tile::of(&arg(0).tile(3, 8)), None);
        assert_eq!(Tile::of(&arg(8)), Some(Tile::span(64, 8)));
        assert_eq!(Tile::of(&arg(8).tile(1, 99)), Some(Tile::span(64, 8)));
        assert_eq!(Tile::of(&arg(8).tile(3, 8)), Some(Tile::span(64, 24)));
        assert_eq!(
            Tile::of(&arg(8).tile(2, 9)).unwrap().runs().collect::<Vec<_>>(),
            [64..72, 73..81]
        );
    }

    #[test]
    fn the_first_overlap_is_the_lowest_common_run() {
        for (a, b) in pairs() {
            let common = &bytes(&a) & &bytes(&b);
            let expected = common
                .first()
                .map(|&start| start..(start..=usize::MAX).find(|at| !common.contains(at)).unwrap());
            assert_eq!(a.first_overlap(&b), expected, "{a:?} {b:?}");
        }
    }

    #[test]
    fn a_cut_is_a_partition() {
        for (a, b) in pairs() {
            let (theirs, mut left, mut parts) = (bytes(&b), bytes(&a), 0);
            a.cut(&b, &mut |part, side| {
                assert!(part.bytes > 0 && part.rows > 0);
                assert_eq!(part, Tile::new(part.start, part.bytes, part.rows, part.stride));
                for byte in bytes(&part) {
                    assert!(left.remove(&byte), "{a:?} {b:?}");
                    assert_eq!(theirs.contains(&byte), side == Side::Inside, "{a:?} {b:?}");
                }
                parts += 1;
            });
            assert!(left.is_empty(), "{a:?} {b:?}");
            assert!(
                parts <= 9 || (a.stride != b.stride && a.rows > 1 && b.rows > 1),
                "{a:?} {b:?}"
            );
        }
    }

    #[test]
    fn areas_and_unions_match_the_bytes() {
        let mut unions = 0;
        for (a, b) in pairs() {
            let shared = (&bytes(&a) & &bytes(&b)).len();
            assert_eq!(a.shared_area(&b), shared, "{a:?} {b:?}");
            if shared == 0
                && a.start < b.start
                && let Some(union) = a.followed_by(&b)
            {
                assert_eq!(bytes(&union), &bytes(&a) | &bytes(&b), "{a:?} {b:?}");
                unions += 1;
            }
        }
        assert!(unions > 100);
    }

    #[test]
    fn tall_columns_are_compared_without_visiting_their_rows() {
        let column = |start, stride| Tile::new(start, 8, u32::MAX as usize, stride);
        assert!(!column(0, 64).overlaps(&column(8, 64)));
        assert!(!column(0, 64).overlaps(&column(8, 128)));
        assert_eq!(column(0, 64).first_overlap(&column(60, 64)), Some(64..68));
    }
}
