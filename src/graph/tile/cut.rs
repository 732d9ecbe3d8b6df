//! Cutting one tile at the edges of another.
//!
//! Rows that meet the other tile in the same way are cut once, and the parts are repeated. So tiles
//! of one tensor give a few parts for each dimension. If the strides do not divide one another, no two
//! neighbouring rows are alike, and each that overlaps gives parts of its own:
//! [`Tile::is_cut_cheaply_by`] tells beforehand.

use std::cmp::Ordering;
use std::ops::{ControlFlow, Range};

use super::overlap::{next_near_row, overlap};
use super::view::View;
use super::{Dim, Tile};
use crate::limits::MAX_DIMS;

/// Cutting so many rows one by one is still cheap.
const FEW_ROWS: usize = 2;

type Flow = ControlFlow<()>;

/// Where a part lies with respect to the tile that cut it off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Inside,
    Outside,
}

pub(super) fn stop_if(is_found: bool) -> Flow {
    if is_found { Flow::Break(()) } else { Flow::Continue(()) }
}

impl Tile {
    /// Partitions this tile into parts that lie wholly inside or wholly outside `by`.
    #[inline]
    pub fn cut(&self, by: &Tile, part: &mut impl FnMut(Tile, Side)) {
        self.any_part(by, &mut |tile, side| {
            part(*tile, side);
            false
        });
    }

    /// Whether a part that [`Tile::cut`] gives `is_wanted`. It stops at the first.
    pub fn any_part(&self, by: &Tile, is_wanted: &mut dyn FnMut(&Tile, Side) -> bool) -> bool {
        let room = &mut Tile::span(0, 1);
        let mut part = |part: View<'_>, repeats: Repeats<'_>, side| {
            part.write_to(room);
            repeats.tiles(room, &mut |tile| stop_if(is_wanted(tile, side)))
        };
        Cut(&mut part).cut(self.view(), by.view(), Repeats::ONCE).is_break()
    }

    /// The number of bytes that belong to both tiles. Costs what [`Tile::cut`] does.
    #[inline]
    pub fn shared_area(&self, other: &Tile) -> usize {
        let hull = self.end().min(other.end()).saturating_sub(self.start.max(other.start));
        if hull == 0 || self.is_contiguous() && other.is_contiguous() {
            return hull;
        }
        let mut area = 0;
        let mut count = |part: View<'_>, repeats: Repeats<'_>, side| {
            area += if side == Side::Inside { part.area() * repeats.count() } else { 0 };
            Flow::Continue(())
        };
        _ = Cut(&mut count).cut(self.view(), other.view(), Repeats::ONCE);
        area
    }

    /// Whether every byte of `other` belongs to this tile.
    #[inline]
    pub fn contains(&self, other: &Tile) -> bool {
        match (&*self.dims, &*other.dims) {
            // Parts of one matrix, the commonest case, need no views.
            ([rows], [others]) if rows.stride == others.stride => {
                other.start.checked_sub(self.start).is_some_and(|distance| {
                    distance % rows.stride + other.bytes <= self.bytes
                        && distance / rows.stride + others.count <= rows.count
                })
            }
            _ => contains(self.view(), other.view()),
        }
    }

    /// Whether the number of parts that either tile cuts the other into is independent of their rows.
    #[inline]
    pub fn is_cut_cheaply_by(&self, other: &Tile) -> bool {
        match (&*self.dims, &*other.dims) {
            ([], _) | (_, []) => true,
            ([ours], [theirs]) if ours.stride == theirs.stride => true,
            _ => rows_recur(self.view(), other.view()),
        }
    }
}

#[inline]
fn contains<'a>(mut outer: View<'a>, mut inner: View<'a>) -> bool {
    while outer.start <= inner.start && inner.end() <= outer.end() {
        if outer.is_contiguous() {
            return true;
        }
        let distance = inner.start - outer.start;
        let first = if inner.stride == outer.stride { inner.row(0) } else { inner };
        if distance % outer.stride + first.hull().len() > outer.stride {
            let mut is_outside = |_: View<'_>, _: Repeats<'_>, side| stop_if(side == Side::Outside);
            let has_gap = first.is_contiguous() && outer.row_len < outer.stride;
            return !has_gap && Cut(&mut is_outside).cut(inner, outer, Repeats::ONCE).is_continue();
        }
        // Each row of `inner` lies by one of `outer`, all in the same way.
        (outer, inner) = (outer.row(distance / outer.stride), first);
    }
    false
}

/// Follows a cut from the outermost dimension inwards. Each stride may become a dimension of a part.
fn rows_recur<'a>(mut a: View<'a>, mut b: View<'a>) -> bool {
    for _ in 0..MAX_DIMS {
        if a.stride < b.stride {
            (a, b) = (b, a);
        }
        if a.stride == b.stride {
            b = b.row(0);
        } else if !b.is_contiguous()
            && !a.stride.is_multiple_of(b.stride)
            && a.count.min(b.hull().len() / a.stride) > FEW_ROWS
        {
            return false;
        }
        a = a.row(0);
        if a.is_contiguous() && b.is_contiguous() {
            return true;
        }
    }
    false
}

/// The dimensions along which the parts of the row that is being cut are repeated, the innermost first.
#[derive(Clone, Copy)]
struct Repeats<'a>(Option<(Dim, &'a Repeats<'a>)>);

impl<'a> Repeats<'a> {
    const ONCE: Self = Self(None);

    fn and(&'a self, count: usize, stride: usize) -> Self {
        Self(Some((Dim { count, stride }, self)))
    }

    fn count(self) -> usize {
        self.0.map_or(1, |(dim, outer)| dim.count * outer.count())
    }

    /// Gives all copies of `tile`: as one tile, unless that would have too many dimensions.
    fn tiles(mut self, tile: &mut Tile, each: &mut impl FnMut(&Tile) -> Flow) -> Flow {
        while let Some((dim, &outer)) = self.0 {
            if !tile.repeat(dim) {
                let copy = |at| Tile { start: tile.start + at * dim.stride, ..*tile };
                return (0..dim.count).try_for_each(|at| outer.tiles(&mut copy(at), each));
            }
            self = outer;
        }
        each(tile)
    }
}

/// Takes the parts.
struct Cut<'a>(&'a mut dyn FnMut(View<'_>, Repeats<'_>, Side) -> Flow);

impl Cut<'_> {
    fn cut(&mut self, a: View<'_>, by: View<'_>, repeats: Repeats<'_>) -> Flow {
        if a.is_contiguous() && by.is_contiguous() {
            let [from, until] = [by.start, by.end()].map(|edge| edge.clamp(a.start, a.end()));
            let parts = [
                (a.start..from, Side::Outside),
                (from..until, Side::Inside),
                (until..a.end(), Side::Outside),
            ];
            let mut parts = parts.into_iter().filter(|(bytes, _)| !bytes.is_empty());
            return parts.try_for_each(|(bytes, side)| self.0(View::span(bytes), repeats, side));
        }
        if a.end() <= by.start || by.end() <= a.start || a.stride != by.stride && !overlap(a, by) {
            return self.0(a, repeats, Side::Outside);
        }
        if by.is_contiguous() {
            a.clip(0..by.start, &mut |part| self.0(part, repeats, Side::Outside))?;
            a.clip(by.hull(), &mut |part| self.0(part, repeats, Side::Inside))?;
            return a.clip(by.end()..usize::MAX, &mut |part| self.0(part, repeats, Side::Outside));
        }
        match a.stride.cmp(&by.stride) {
            Ordering::Equal => self.cut_strip(a.row(0), a.count, by, repeats),
            Ordering::Greater => self.cut_each_row(a, by, repeats),
            Ordering::Less => self.cut_folded(a, by, repeats),
        }
    }

    /// Gives the copies of `row` at these multiples of `stride`, which miss the other tile.
    fn skip(
        &mut self,
        row: View<'_>,
        copies: Range<usize>,
        stride: usize,
        repeats: Repeats<'_>,
    ) -> Flow {
        if copies.is_empty() {
            return Flow::Continue(());
        }
        self.0(row.moved(copies.start * stride), repeats.and(copies.len(), stride), Side::Outside)
    }

    /// Cuts `count` copies of `row` that have the stride of `by`.
    fn cut_strip(
        &mut self,
        row: View<'_>,
        count: usize,
        by: View<'_>,
        repeats: Repeats<'_>,
    ) -> Flow {
        let stride = by.stride;
        // The copies that overlap the row of `by` whose index is `lead` above their own, and the first
        // such pair of rows.
        let pairs = |lead: isize| {
            let until = by.count.saturating_add_signed(-lead).min(count);
            let copies = Some(0_usize.saturating_add_signed(-lead)..until);
            let copies = copies.filter(|copies| !copies.is_empty())?;
            let ours = row.moved(copies.start * stride);
            let theirs = by.row(copies.start.wrapping_add_signed(lead));
            overlap(ours, theirs).then_some((copies, ours, theirs))
        };
        let distance = row.start.wrapping_sub(by.start) as isize;
        let lead = distance.div_euclid(stride as isize);
        let offset = distance.rem_euclid(stride as isize) as usize;
        let first = (offset < by.row_len).then(|| pairs(lead)).flatten();
        let second = (offset + row.hull().len() > stride).then(|| pairs(lead + 1)).flatten();
        match (first, second) {
            (None, None) => self.skip(row, 0..count, stride, repeats),
            (Some((copies, ours, theirs)), None) | (None, Some((copies, ours, theirs))) => {
                self.skip(row, 0..copies.start, stride, repeats)?;
                self.cut(ours, theirs, repeats.and(copies.len(), stride))?;
                self.skip(row, copies.end..count, stride, repeats)
            }
            // The row meets two rows of `by`, so it is first split where the second begins.
            (Some(_), Some(_)) => {
                let edge = row.start + (stride - offset);
                row.clip(0..edge, &mut |part| self.cut_strip(part, count, by, repeats))?;
                row.clip(edge..usize::MAX, &mut |part| self.cut_strip(part, count, by, repeats))
            }
        }
    }

    /// Cuts by a tile of a shorter stride. Neighbouring rows that it misses stay together.
    fn cut_each_row(&mut self, a: View<'_>, by: View<'_>, repeats: Repeats<'_>) -> Flow {
        let alike =
            if a.stride.is_multiple_of(by.stride) { a.rows_within(by.hull()) } else { 0..0 };
        let (mut rows, mut done) = (a.rows_meeting(by.hull()), 0);
        while let Some(at) = next_near_row(a, rows.clone(), by) {
            rows.start = if alike.contains(&at) { alike.end } else { at + 1 };
            if overlap(a.row(at), by) {
                self.skip(a.row(0), done..at, a.stride, repeats)?;
                self.cut(a.row(at), by, repeats.and(rows.start - at, a.stride))?;
                done = rows.start;
            }
        }
        self.skip(a.row(0), done..a.count, a.stride, repeats)
    }

    /// Cuts by a tile of a longer stride. As far as it can be, `a` is first folded into rows of that
    /// stride.
    fn cut_folded(&mut self, a: View<'_>, by: View<'_>, repeats: Repeats<'_>) -> Flow {
        let Some((row, count)) = fold(a, by) else { return self.cut_by_each_row(a, by, repeats) };
        let after = row.start.saturating_add(count * by.stride);
        a.clip(0..row.start, &mut |part| self.cut_by_each_row(part, by, repeats))?;
        self.cut_strip(row, count, by, repeats)?;
        a.clip(after..usize::MAX, &mut |part| self.cut_by_each_row(part, by, repeats))
    }

    /// Splits `a` between the rows of `by` that overlap it, and cuts each part by its row.
    fn cut_by_each_row(&mut self, a: View<'_>, by: View<'_>, repeats: Repeats<'_>) -> Flow {
        let mut rest = by.rows_meeting(a.hull());
        let near = std::iter::from_fn(|| {
            let at = next_near_row(by, rest.clone(), a)?;
            rest.start = at + 1;
            Some(by.row(at))
        });
        let mut rows = near.filter(|&row| overlap(a, row)).peekable();
        if rows.peek().is_none() {
            return self.0(a, repeats, Side::Outside);
        }
        let mut done = 0;
        while let Some(row) = rows.next() {
            let until = rows.peek().map_or(usize::MAX, |next| next.start);
            a.clip(done..until, &mut |part| self.cut(part, row, repeats))?;
            done = until;
        }
        Flow::Continue(())
    }
}

/// The bytes of `a` beside whole rows of `by` and the gaps after them, as one row and the number of its
/// copies at the stride of `by`. `None` unless there are several, and they are alike.
fn fold<'a>(a: View<'a>, by: View<'_>) -> Option<(View<'a>, usize)> {
    let first = by.rows_starting_before(a.start);
    let rows_left = Some(by.count - first).filter(|&rows| rows > 1)?;
    let start = by.row(first).start;
    if a.is_contiguous() {
        let count = (a.end().saturating_sub(start) / by.stride).min(rows_left);
        return (count > 1).then(|| (View::span(start..start + by.stride), count));
    }
    let each = by.stride.is_multiple_of(a.stride).then(|| by.stride / a.stride)?;
    let first = a.rows_starting_before(start);
    let count = ((a.count - first) / each).min(rows_left);
    (count > 1).then(|| (a.rows(first..first + each), count))
}
