//! The bytes that a strided array covers, as a range, a tile or a box.

use smallvec::SmallVec;
use sys::limits::MAX_DIMS;

use crate::memory::Buffer;

#[derive(Default)]
pub struct Extent {
    /// From the lowest byte to element 0, and to the byte after the highest.
    pub offset: usize,
    pub hull: usize,
    /// A run of this many bytes is repeated along `dims`: counts and strides, the outermost first.
    pub run: usize,
    pub dims: SmallVec<[(usize, usize); 4]>,
    /// Whether the runs include bytes that are in no element. They do where axes interleave, or are too
    /// many.
    pub has_gaps: bool,
}

impl Extent {
    pub fn of(array: &Buffer<'_>) -> Self {
        let (mut extent, axes) = Self::of_element(array);
        axes.into_iter().for_each(|(count, stride)| extent.repeat(count, stride));
        while extent.dims.len() > MAX_DIMS {
            extent.fill_innermost();
        }
        extent
    }

    /// The same, but the axis that has the stride `along` can still be sliced. None if axes
    /// interleave, or are too many.
    pub fn for_slices(array: &Buffer<'_>, along: usize) -> Option<Self> {
        let (mut extent, axes) = Self::of_element(array);
        let is_outermost = axes.last().is_some_and(|&(_, stride)| stride == along);
        for (count, stride) in axes {
            if stride < extent.hull {
                return None;
            } else if stride < along || is_outermost {
                extent.repeat(count, stride);
            } else {
                extent.dims.insert(0, (count, stride));
                extent.hull += (count - 1) * stride;
            }
        }
        (extent.dims.len() <= MAX_DIMS).then_some(extent)
    }

    /// That of one element, and the axes that repeat it, the innermost first.
    fn of_element(array: &Buffer<'_>) -> (Self, SmallVec<[(usize, usize); 8]>) {
        let (mut extent, mut axes) = (Self::default(), SmallVec::new());
        if array.len == 0 {
            return (extent, axes);
        }
        (extent.run, extent.hull) = (array.itemsize as usize, array.itemsize as usize);
        for (count, stride) in array.axes().filter(|&(count, stride)| count > 1 && stride != 0) {
            extent.offset += if stride < 0 { (count - 1) * stride.unsigned_abs() } else { 0 };
            axes.push((count, stride.unsigned_abs()));
        }
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        (extent, axes)
    }

    /// Adds an axis whose stride is at least those so far.
    fn repeat(&mut self, count: usize, stride: usize) {
        match self.dims.first_mut() {
            None if stride <= self.run => self.run += (count - 1) * stride,
            Some((rows, step)) if stride <= *rows * *step && stride.is_multiple_of(*step) => {
                *rows += (count - 1) * (stride / *step);
            }
            _ if stride >= self.hull => self.dims.insert(0, (count, stride)),
            _ => {
                self.fill_innermost();
                return self.repeat(count, stride);
            }
        }
        self.hull += (count - 1) * stride;
    }

    /// Makes the innermost dimension part of the run.
    fn fill_innermost(&mut self) {
        let (count, stride) = self.dims.pop().expect("a run alone is never in the way");
        self.run += (count - 1) * stride;
        self.has_gaps = true;
    }
}
