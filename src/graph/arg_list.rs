//! Arguments that are kept beyond the call that gave them.

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;

use abi::DistShape;

use super::tile::Tile;
use crate::call::{Access, Arg};

/// A list of validated arguments. An [`Arg`] only points to the shape of its box, and this keeps a copy
/// of each.
#[derive(Clone, Debug, Default)]
pub(crate) struct ArgList {
    args: Vec<Arg>,
    shapes: Vec<Arc<DistShape>>,
}

impl ArgList {
    /// The one argument that [`ArgList::push_tile`] adds.
    pub(crate) fn of_tile(tile: &Tile, reads: bool, writes: bool) -> Self {
        let mut list = Self::default();
        list.push_tile(tile, reads, writes);
        list
    }

    #[inline]
    pub(crate) fn push(&mut self, mut arg: Arg) {
        // SAFETY: the shape of a validated argument lives as long as the argument is in use.
        if let Some(shape) = unsafe { arg.box_shape() } {
            arg.shape = self.keep(shape);
        }
        self.args.push(arg);
    }

    #[inline(never)]
    fn keep(&mut self, shape: &DistShape) -> *const DistShape {
        Arc::as_ptr(self.shapes.push_mut(Arc::new(shape.dims().collect())))
    }

    /// Adds an argument for ordering alone, that `reads` or `writes` the bytes of `tile`, or both.
    pub(crate) fn push_tile(&mut self, tile: &Tile, reads: bool, writes: bool) {
        let access = match (reads, writes) {
            (true, true) => Access::InOut,
            (true, false) => Access::In,
            (false, _) => Access::Out,
        };
        let arg = Arg::new(ptr::without_provenance_mut(tile.start), tile.bytes, access).no_copy();
        match *tile.dims {
            [] => self.push(arg),
            [rows] => self.push(arg.tile(rows.count, rows.stride)),
            _ => self
                .push(arg.boxed(&tile.dims.iter().rev().map(|it| (it.count, it.stride)).collect())),
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.args.clear();
        self.shapes.clear();
    }
}

#[cfg(test)]
impl Tile {
    /// [`ArgList::of_tile`] for a tile that is no box.
    pub(crate) fn as_arg(self, reads: bool, writes: bool) -> Arg {
        assert!(!self.is_box());
        ArgList::of_tile(&self, reads, writes)[0]
    }
}

impl Deref for ArgList {
    type Target = [Arg];

    #[inline]
    fn deref(&self) -> &[Arg] {
        &self.args
    }
}

impl DerefMut for ArgList {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Arg] {
        &mut self.args
    }
}

impl Extend<Arg> for ArgList {
    #[inline]
    fn extend<I: IntoIterator<Item = Arg>>(&mut self, args: I) {
        let args = args.into_iter();
        self.args.reserve_exact(args.size_hint().0);
        args.for_each(|arg| self.push(arg));
    }
}

impl FromIterator<Arg> for ArgList {
    fn from_iter<I: IntoIterator<Item = Arg>>(args: I) -> Self {
        let mut list = Self::default();
        list.extend(args);
        list
    }
}

impl From<&[Arg]> for ArgList {
    fn from(args: &[Arg]) -> Self {
        args.iter().copied().collect()
    }
}
