//! The geometry of an argument: a run of bytes, repeated along up to eight dimensions.
//!
//! No question here takes time for each row of tiles that come from one tensor. `overlap.rs` and
//! `cut.rs` say what tiles of unrelated strides cost.

mod cut;
mod overlap;
#[cfg(test)]
pub(crate) mod tests;
mod view;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

pub(crate) use self::cut::Side;
use self::view::View;
use crate::call::Arg;
use crate::limits::MAX_DIMS;

/// `count` copies of what lies inside, `stride` bytes apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Dim {
    pub count: usize,
    pub stride: usize,
}

/// A run of `bytes`, repeated along each of its dimensions. With none it is *contiguous*, with one
/// it is part of a matrix, and with more it is a *box*.
///
/// A tile is never empty. Its dimensions *nest*: each has at least two copies, and a stride that is at
/// least the length of one copy from its first byte to its last. Dimensions that could be one are one.
#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub start: usize,
    pub bytes: usize,
    pub dims: Dims,
}

/// The dimensions of a tile, the innermost first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dims {
    len: usize,
    all: [Dim; MAX_DIMS],
}

impl std::ops::Deref for Dims {
    type Target = [Dim];

    #[inline]
    fn deref(&self) -> &[Dim] {
        &self.all[..self.len]
    }
}

/// Something that lies between two addresses.
pub(crate) trait Hull {
    /// From its first byte to its last.
    fn hull(&self) -> Range<usize>;
}

impl Hull for Tile {
    #[inline]
    fn hull(&self) -> Range<usize> {
        self.start..self.end()
    }
}

impl Tile {
    /// The bytes of a validated argument, if it has any.
    #[inline]
    pub fn of(arg: &Arg) -> Option<Tile> {
        match arg.bytes {
            0 => None,
            _ if arg.is_box() => Tile::of_box(arg),
            bytes => Some(Tile::new(arg.ptr.addr(), bytes, arg.rows, arg.stride)),
        }
    }

    #[inline]
    fn of_box(arg: &Arg) -> Option<Tile> {
        // SAFETY: the shape of a validated argument lives as long as the argument is in use.
        let dims = unsafe { arg.dims() }.map(|(count, stride)| Dim { count, stride });
        Tile::of_dims(arg.ptr.addr(), arg.bytes, dims).expect("it was validated")
    }

    /// The union of all copies of an element of `bytes` along up to [`MAX_DIMS`] `dims`, which come in
    /// any order and may overlap. Their reach must not overflow. The error is a dimension whose
    /// copies interleave with one another.
    #[inline]
    pub fn of_dims(
        start: usize,
        bytes: usize,
        dims: impl DoubleEndedIterator<Item = Dim> + Clone,
    ) -> Result<Option<Tile>, Dim> {
        // Most shapes list the strides in falling order.
        let (mut tile, mut least) = (Tile::span(start, bytes), 0);
        let is_sorted = dims.clone().rev().all(|dim| {
            dim.count != 0
                && std::mem::replace(&mut least, dim.stride) <= dim.stride
                && tile.repeat(dim)
        });
        if is_sorted { Ok(Some(tile)) } else { Tile::of_unsorted(start, bytes, dims.collect()) }
    }

    fn of_unsorted(
        start: usize,
        bytes: usize,
        mut dims: SmallVec<[Dim; MAX_DIMS]>,
    ) -> Result<Option<Tile>, Dim> {
        if dims.iter().any(|dim| dim.count == 0) {
            return Ok(None);
        }
        dims.sort_unstable_by_key(|dim| dim.stride);
        let mut tile = Tile::span(start, bytes);
        dims.into_iter().find(|&dim| !tile.repeat(dim)).map_or(Ok(Some(tile)), Err)
    }

    /// Contiguous bytes, at least one.
    #[inline]
    pub fn span(start: usize, bytes: usize) -> Tile {
        Tile { start, bytes, dims: Dims::default() }
    }

    /// Rows that are not empty and do not overlap. 0 rows means 1.
    #[inline]
    pub fn new(start: usize, bytes: usize, rows: usize, stride: usize) -> Tile {
        let mut tile = Tile::span(start, bytes);
        tile.set(start, bytes, rows, stride);
        tile
    }

    /// [`Tile::new`] in place, which writes only the few words that count.
    #[inline]
    pub fn set(&mut self, start: usize, bytes: usize, rows: usize, stride: usize) {
        (self.start, self.bytes, self.dims.len) = (start, bytes, 0);
        if rows > 1 && stride == bytes {
            self.bytes *= rows;
        } else if rows > 1 {
            (self.dims.len, self.dims.all[0]) = (1, Dim { count: rows, stride });
        }
    }

    /// Makes this the union of its copies along `dim`. False, with no change, if that is no tile.
    #[inline]
    fn repeat(&mut self, dim @ Dim { count, stride }: Dim) -> bool {
        let Dims { len, ref mut all } = self.dims;
        match all[..len].last().copied() {
            _ if count == 1 || stride == 0 => {}
            None if stride <= self.bytes => self.bytes += (count - 1) * stride,
            Some(last)
                if stride <= last.count.saturating_mul(last.stride)
                    && stride.is_multiple_of(last.stride) =>
            {
                all[len - 1].count += (count - 1) * (stride / last.stride);
            }
            _ if len == MAX_DIMS => return false,
            // The first test is implied by the second, and is quicker.
            Some(last)
                if stride < last.count.saturating_mul(last.stride)
                    && stride < reach(self.bytes, &all[..len]) =>
            {
                return false;
            }
            _ => (all[len], self.dims.len) = (dim, len + 1),
        }
        true
    }

    #[inline]
    fn view(&self) -> View<'_> {
        View::new(self.start, self.bytes, &self.dims)
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.dims.len == 0
    }

    #[inline]
    pub fn is_box(&self) -> bool {
        self.dims.len > 1
    }

    /// One past the last byte.
    #[inline]
    pub fn end(&self) -> usize {
        self.start + reach(self.bytes, &self.dims)
    }

    /// The number of bytes in all runs.
    #[inline]
    pub fn area(&self) -> usize {
        self.dims.iter().fold(self.bytes, |area, dim| area * dim.count)
    }

    /// The runs, in address order.
    pub fn runs(&self) -> Runs {
        self.runs_after(0)
    }

    /// All runs but the first `skipped`, in address order.
    pub fn runs_after(&self, skipped: usize) -> Runs {
        let left = (self.area() / self.bytes).saturating_sub(skipped);
        let (mut runs, mut rest) = (Runs { tile: *self, index: [0; _], left }, skipped);
        for (dim, index) in self.dims.iter().zip(&mut runs.index) {
            (*index, rest) = (rest % dim.count, rest / dim.count);
            runs.tile.start += *index * dim.stride;
        }
        runs
    }

    /// The first run that has bytes at or after `from`, without those before it.
    #[inline]
    pub fn run_from(&self, from: usize) -> Option<Range<usize>> {
        self.view().run_from(from)
    }

    /// The union with a disjoint tile that starts later, if `next` continues this one along its runs
    /// or along one of their dimensions.
    pub fn followed_by(&self, next: &Tile) -> Option<Tile> {
        let distance = next.start - self.start;
        if distance == self.bytes && *self.dims == *next.dims {
            let dims = self.dims.iter().rev().copied();
            return Tile::of_dims(self.start, self.bytes + next.bytes, dims).ok()?;
        }
        if self.bytes != next.bytes {
            return None;
        }
        let along = |stride: usize| {
            let count = |tile: &Tile| {
                tile.dims.iter().find(|dim| dim.stride == stride).map_or(1, |dim| dim.count)
            };
            let is_other = |dim: &&Dim| dim.stride != stride;
            let others = self.dims.iter().filter(is_other);
            let is_continued = count(self).checked_mul(stride) == Some(distance)
                && others.clone().eq(next.dims.iter().filter(is_other));
            let dim = is_continued.then(|| Dim { count: count(self) + count(next), stride })?;
            Tile::of_dims(self.start, self.bytes, others.copied().chain([dim]).rev()).ok()?
        };
        match self.is_contiguous() && next.is_contiguous() {
            // Two single runs set the stride by their distance.
            true => along(distance),
            false => self.dims.iter().chain(&*next.dims).find_map(|dim| along(dim.stride)),
        }
    }
}

/// The bytes from the first to the last of a run of `bytes` that is repeated along `dims`.
#[inline]
fn reach(bytes: usize, dims: &[Dim]) -> usize {
    let add = |reach, dim: &Dim| reach + (dim.count - 1) * dim.stride;
    match dims {
        [] => bytes,
        [dim] => add(bytes, dim),
        _ => dims.iter().fold(bytes, add),
    }
}

/// The runs of a tile.
pub(crate) struct Runs {
    /// Its `start` is that of the next run, which has this `index`.
    tile: Tile,
    index: [usize; MAX_DIMS],
    left: usize,
}

impl Iterator for Runs {
    type Item = Range<usize>;

    #[inline]
    fn next(&mut self) -> Option<Range<usize>> {
        self.left = self.left.checked_sub(1)?;
        let run = self.tile.start..self.tile.start + self.tile.bytes;
        for (dim, index) in self.tile.dims.iter().zip(&mut self.index) {
            if *index + 1 < dim.count {
                *index += 1;
                self.tile.start += dim.stride;
                break;
            }
            self.tile.start -= std::mem::take(index) * dim.stride;
        }
        Some(run)
    }
}

impl PartialEq for Tile {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.start, self.bytes) == (other.start, other.bytes) && *self.dims == *other.dims
    }
}

impl Eq for Tile {}

impl Hash for Tile {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.start, self.bytes).hash(state);
        self.dims.iter().for_each(|dim| dim.hash(state));
    }
}

impl fmt::Debug for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {}", self.bytes, self.start)?;
        self.dims.iter().try_for_each(|dim| write!(f, ", {} by {}", dim.count, dim.stride))
    }
}

impl Serialize for Tile {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.start, self.bytes, &*self.dims).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Tile {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (start, bytes, dims) = <(usize, usize, Vec<Dim>)>::deserialize(from)?;
        let end = dims.iter().fold(start.saturating_add(bytes), |end, dim| {
            end.saturating_add(dim.count.saturating_sub(1).saturating_mul(dim.stride))
        });
        if end > isize::MAX as usize {
            return Err(de::Error::custom("it reaches past the address space"));
        }
        let mut tile = Tile::span(start, bytes);
        let is_tile = bytes != 0 && dims.into_iter().all(|dim| dim.count != 0 && tile.repeat(dim));
        is_tile.then_some(tile).ok_or_else(|| de::Error::custom("its dimensions do not nest"))
    }
}
