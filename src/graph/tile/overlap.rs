//! Whether two tiles share a byte.
//!
//! That takes a few steps for each dimension if the strides divide one another, and those of Euclid's
//! algorithm for any two parts of matrices. Only for a box whose rows interleave with those of
//! another stride may it take time for each row, until their pattern repeats.

use std::ops::Range;

use super::Tile;
use super::view::View;

impl Tile {
    /// Whether the tiles have a byte in common.
    #[inline]
    pub fn overlaps(&self, other: &Tile) -> bool {
        let (first, second) = if self.start <= other.start { (self, other) } else { (other, self) };
        match (&*first.dims, &*second.dims) {
            // Parts of one matrix, the commonest case, need no views.
            ([rows], [others]) if rows.stride == others.stride => {
                let distance = second.start - first.start;
                let (at, offset) = (distance / rows.stride, distance % rows.stride);
                offset < first.bytes && at < rows.count
                    || offset + second.bytes > rows.stride && at + 1 < rows.count
            }
            _ => overlap(self.view(), other.view()),
        }
    }

    /// The lowest bytes that belong to one run of each tile.
    pub fn first_overlap(&self, other: &Tile) -> Option<Range<usize>> {
        if !self.overlaps(other) {
            return None;
        }
        // A search by halves, since the runs before the answer may be very many.
        let (mut none_before, mut some_before) = (self.start, self.end());
        while some_before - none_before > 1 {
            let middle = none_before.midpoint(some_before);
            let found = self.view().clip(none_before..middle, &mut |part| {
                super::cut::stop_if(overlap(part, other.view()))
            });
            *(if found.is_break() { &mut some_before } else { &mut none_before }) = middle;
        }
        Some(none_before..self.run_from(none_before)?.end.min(other.run_from(none_before)?.end))
    }
}

#[inline]
pub(super) fn overlap(a: View<'_>, b: View<'_>) -> bool {
    a.start < b.end()
        && b.start < a.end()
        && match (a.stride, b.stride) {
            (0, 0) => true,
            _ if (a.stride, b.start) > (b.stride, a.start) => rows_overlap(a, b),
            _ => rows_overlap(b, a),
        }
}

/// `a` has the longer stride, or else starts no later. Their hulls meet.
#[inline]
fn rows_overlap(a: View<'_>, b: View<'_>) -> bool {
    if b.is_contiguous() {
        return a.run_from(b.start).is_some_and(|run| run.start < b.end());
    }
    if a.stride == b.stride {
        // Each later row of `b` meets what its first does, or less: at most two rows of `a`.
        let (at, offset) = ((b.start - a.start) / a.stride, (b.start - a.start) % a.stride);
        let meets = |at| overlap(a.row(at), b.row(0));
        return offset < a.row_len && meets(at)
            || offset + b.row_len > a.stride && at + 1 < a.count && meets(at + 1);
    }
    unlike_rows_overlap(a, b)
}

/// The same for a stride of `b` that is shorter, and not 0.
#[inline(never)]
fn unlike_rows_overlap(a: View<'_>, b: View<'_>) -> bool {
    // The rows within the hull of `b` meet it in the same way again after a period, and the
    // others meet it in a part of one of those ways.
    let (within, period) = (a.rows_within(b.hull()), b.stride / gcd(a.stride, b.stride));
    let mut rows = a.rows_meeting(b.hull());
    if within.len() > period {
        rows = within.start..within.start + period;
    }
    while let Some(at) = next_near_row(a, rows.clone(), b) {
        if overlap(a.row(at), b) {
            return true;
        }
        rows.start = at + 1;
    }
    false
}

/// The first of `rows` of `a`, which all meet the hull of `b`, that meets the hull of a row of `b`.
pub(super) fn next_near_row(a: View<'_>, rows: Range<usize>, b: View<'_>) -> Option<usize> {
    if rows.is_empty() || b.is_contiguous() {
        return rows.min();
    }
    // The last byte of such a row lies less than `near` past the start of a row of `b`.
    let near = a.row_len + b.row_len - 1;
    let past = (a.start + rows.start * a.stride + (a.row_len - 1) - b.start) % b.stride;
    if past < near {
        return Some(rows.start);
    }
    let least = b.stride - past;
    let steps = first_multiple_within(a.stride, b.stride, least, least + near - 1)?;
    (steps < rows.len()).then(|| rows.start + steps)
}

/// The least `n` for which `n * step % modulus` is from `least` to `most`, which are above 0 and
/// below `modulus`. As in Euclid's algorithm, the number of wraps solves the same problem for a smaller
/// modulus.
fn first_multiple_within(step: usize, modulus: usize, least: usize, most: usize) -> Option<usize> {
    let step = Some(step % modulus).filter(|&step| step != 0)?;
    if least.div_ceil(step) <= most / step {
        return Some(least.div_ceil(step));
    }
    let wraps = first_multiple_within(modulus, step, step - most % step, step - least % step)?;
    Some((least as u128 + wraps as u128 * modulus as u128).div_ceil(step as u128) as usize)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
