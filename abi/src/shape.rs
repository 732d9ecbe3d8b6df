//! The shape of an argument that is a box.

use std::slice::from_ref;

use crate::Arg;
use crate::limits::MAX_DIMS;

/// The dimensions of a box: any slice of a tensor. The element at index `i`, `j`, ... lies
/// `i * strides[0] + j * strides[1] + ...` bytes after the argument's `ptr`.
///
/// The dimensions may come in any order, so a transposed tensor is a box, and may repeat elements, as
/// a broadcast and a sliding window do. But they may not interleave: each stride must either reach
/// past all that the shorter strides span, or continue the next shorter one without a gap.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DistShape {
    /// At most `DIST_MAX_DIMS`. With none, the box is one element. Later entries are ignored.
    pub num_dims: usize,
    /// The number of elements along each dimension. With a 0, the box orders nothing.
    pub extents: [usize; MAX_DIMS],
    /// The bytes from one element to the next along each dimension.
    pub strides: [usize; MAX_DIMS],
}

/// cbindgen:ignore
impl DistShape {
    /// The extent and the stride of each dimension.
    #[inline]
    pub fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        self.extents.iter().copied().zip(self.strides.iter().copied()).take(self.num_dims)
    }
}

/// cbindgen:ignore
impl FromIterator<(usize, usize)> for DistShape {
    /// # Panics
    /// If there are more than `MAX_DIMS` pairs of an extent and a stride.
    #[inline]
    fn from_iter<I: IntoIterator<Item = (usize, usize)>>(dims: I) -> Self {
        let mut shape = Self::default();
        for dim in dims {
            (shape.extents[shape.num_dims], shape.strides[shape.num_dims]) = dim;
            shape.num_dims += 1;
        }
        shape
    }
}

/// cbindgen:ignore
impl Arg {
    /// This argument as the first element of a box. `shape` has to outlive every use of the result.
    #[inline]
    pub const fn boxed(self, shape: &DistShape) -> Self {
        Self { shape, rows: 0, stride: 0, flags: self.flags | Self::BOX, ..self }
    }

    #[inline]
    pub fn is_box(&self) -> bool {
        self.flags & Self::BOX != 0
    }

    /// Its shape, if it is a box.
    ///
    /// # Safety
    /// The `shape` of a box is NULL or alive.
    #[inline]
    pub unsafe fn box_shape(&self) -> Option<&DistShape> {
        // SAFETY: by the contract.
        if self.is_box() { unsafe { self.shape.as_ref() } } else { None }
    }

    /// The extent and the stride of each dimension along which `bytes` are repeated: those of a box,
    /// or the rows of a tile.
    ///
    /// # Safety
    /// As for [`Arg::box_shape`].
    #[inline]
    pub unsafe fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        // SAFETY: by the contract.
        let (extents, strides) = match unsafe { self.box_shape() } {
            Some(shape) => (&shape.extents[..shape.num_dims.min(MAX_DIMS)], &shape.strides[..]),
            None if self.rows > 1 => (from_ref(&self.rows), from_ref(&self.stride)),
            None => (&[][..], &[][..]),
        };
        extents.iter().copied().zip(strides.iter().copied())
    }

    /// The bytes from its first to its last, unless that overflows.
    ///
    /// # Safety
    /// As for [`Arg::box_shape`].
    #[inline]
    pub unsafe fn span(&self) -> Option<usize> {
        // SAFETY: by the contract.
        let mut dims = unsafe { self.dims() };
        if self.bytes == 0 || dims.clone().any(|(extent, _)| extent == 0) {
            return Some(0);
        }
        dims.try_fold(self.bytes, |span, (extent, stride)| {
            (extent - 1).checked_mul(stride)?.checked_add(span)
        })
    }

    /// The offset from `ptr` and the length of each run of elements, with the last index running
    /// fastest. Their concatenation is a dense copy.
    ///
    /// # Safety
    /// As for [`Arg::box_shape`], and the argument has been validated.
    pub unsafe fn runs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        // SAFETY: by the contract.
        let (mut shape, mut run) = (unsafe { self.dims() }.collect::<DistShape>(), self.bytes);
        while let Some(last) = shape.num_dims.checked_sub(1)
            && (shape.extents[last] == 1 || shape.strides[last] == run)
        {
            (run, shape.num_dims) = (run * shape.extents[last], last);
        }
        let count =
            shape.dims().fold(run.min(1), |count, (extent, _)| count.saturating_mul(extent));
        (0..count).map(move |index| {
            let step =
                |(offset, rest), (extent, stride)| (offset + rest % extent * stride, rest / extent);
            (shape.dims().rev().fold((0, index), step).0, run)
        })
    }
}
