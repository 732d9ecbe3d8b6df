//! A tile seen as *rows*: the copies along its outermost dimension. Each row is a tile with one
//! dimension less, so every algorithm deals with one dimension and recurses into the rows.

use std::ops::{ControlFlow, Range};

use super::{Dim, Dims, Tile, reach};

/// Some rows of a tile, or of one of its rows.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub start: usize,
    bytes: usize,
    /// The dimensions of a row.
    inner: &'a [Dim],
    /// A contiguous view has one row and a stride of 0. Any other has at least two.
    pub count: usize,
    pub stride: usize,
    /// The bytes from the first of a row to its last.
    pub row_len: usize,
}

impl<'a> View<'a> {
    #[inline]
    pub fn new(start: usize, bytes: usize, dims: &'a [Dim]) -> Self {
        let (&Dim { count, stride }, inner) =
            dims.split_last().unwrap_or((&Dim { count: 1, stride: 0 }, &[]));
        Self { start, bytes, inner, count, stride, row_len: reach(bytes, inner) }
    }

    #[inline]
    pub fn span(bytes: Range<usize>) -> Self {
        Self::new(bytes.start, bytes.len(), &[])
    }

    /// Makes `tile` these bytes.
    #[inline]
    pub fn write_to(self, tile: &mut Tile) {
        let Dims { len, all } = &mut tile.dims;
        (tile.start, tile.bytes) = (self.start, self.bytes);
        *len = if self.is_contiguous() { 0 } else { self.inner.len() + 1 };
        if !self.inner.is_empty() {
            all[..self.inner.len()].copy_from_slice(self.inner);
        }
        all[self.inner.len()] = Dim { count: self.count, stride: self.stride };
    }

    #[inline]
    pub fn is_contiguous(self) -> bool {
        self.stride == 0
    }

    #[inline]
    pub fn end(self) -> usize {
        self.start + (self.count - 1) * self.stride + self.row_len
    }

    #[inline]
    pub fn hull(self) -> Range<usize> {
        self.start..self.end()
    }

    #[inline]
    pub fn area(self) -> usize {
        self.inner.iter().fold(self.bytes * self.count, |area, dim| area * dim.count)
    }

    /// The same shape, `distance` bytes further on.
    #[inline]
    pub fn moved(self, distance: usize) -> Self {
        Self { start: self.start + distance, ..self }
    }

    #[inline]
    pub fn row(self, index: usize) -> Self {
        Self::new(self.start + index * self.stride, self.bytes, self.inner)
    }

    /// At least one row.
    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        match rows.len() {
            1 => self.row(rows.start),
            count => Self { count, ..self.moved(rows.start * self.stride) },
        }
    }

    /// The number of rows that start before `address`. This and the next three need a stride.
    #[inline]
    pub fn rows_starting_before(self, address: usize) -> usize {
        address.saturating_sub(self.start).div_ceil(self.stride).min(self.count)
    }

    /// The number of rows that have no byte at or after `address`.
    #[inline]
    fn rows_ending_by(self, address: usize) -> usize {
        let after_first = address.checked_sub(self.start + self.row_len);
        after_first.map_or(0, |distance| (distance / self.stride + 1).min(self.count))
    }

    /// The rows whose hulls meet `bytes`.
    #[inline]
    pub fn rows_meeting(self, bytes: Range<usize>) -> Range<usize> {
        self.rows_ending_by(bytes.start)..self.rows_starting_before(bytes.end)
    }

    /// The rows that lie wholly within `bytes`.
    #[inline]
    pub fn rows_within(self, bytes: Range<usize>) -> Range<usize> {
        self.rows_starting_before(bytes.start)..self.rows_ending_by(bytes.end)
    }

    /// The first run that has bytes at or after `from`, without those before it.
    #[inline]
    pub fn run_from(mut self, from: usize) -> Option<Range<usize>> {
        if from >= self.end() {
            return None;
        }
        while !self.is_contiguous() {
            self = self.row(self.rows_ending_by(from));
        }
        Some(self.start.max(from)..self.end())
    }

    /// Gives the parts within `bytes`: the end of a row, whole rows, and the start of a row.
    pub fn clip(
        self,
        bytes: Range<usize>,
        part: &mut dyn FnMut(View<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let bytes = bytes.start.max(self.start)..bytes.end.min(self.end());
        if bytes.is_empty() {
            return ControlFlow::Continue(());
        } else if bytes == self.hull() {
            return part(self);
        } else if self.is_contiguous() {
            return part(View::span(bytes));
        }
        let (met, whole) = (self.rows_meeting(bytes.clone()), self.rows_within(bytes.clone()));
        let mut at = met.start;
        while at < met.end {
            if whole.contains(&at) {
                part(self.rows(whole.clone()))?;
                at = whole.end;
            } else {
                self.row(at).clip(bytes.clone(), part)?;
                at += 1;
            }
        }
        ControlFlow::Continue(())
    }
}
