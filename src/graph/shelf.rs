//! A vector that only grows, whose elements never move and are read without a lock.

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::Result;
use crate::error::error;
use crate::sync::Mutex;

/// The first segment holds `1 << FIRST` elements, and each further one twice as many.
const FIRST: u32 = 6;
const SEGMENTS: usize = 24;

/// Unlike the crates of this kind it keeps no flag beside each element, which would cost a task
/// slot another cache line.
pub(crate) struct Shelf<T> {
    segments: [AtomicPtr<T>; SEGMENTS],
    len: AtomicUsize,
    growing: Mutex<()>,
    owns: PhantomData<T>,
}

#[inline]
fn locate(index: usize) -> (usize, usize) {
    let shifted = index + (1 << FIRST);
    let bit = shifted.ilog2();
    ((bit - FIRST) as usize % SEGMENTS, shifted - (1 << bit))
}

impl<T: Send + Sync> Shelf<T> {
    pub(crate) fn new() -> Self {
        let segments = Default::default();
        Self { segments, len: AtomicUsize::new(0), growing: Mutex::new(()), owns: PhantomData }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: elements below `len` were written before it was raised, and are never removed.
        (index < self.len()).then(|| unsafe { &*self.address(index) })
    }

    /// Where element `index` is or will be. Good for a prefetch whatever the index.
    #[inline]
    pub(crate) fn address(&self, index: usize) -> *const T {
        let (segment, offset) = locate(index);
        self.segments[segment].load(Relaxed).wrapping_add(offset)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// Appends what `make` makes of the next index, unless there are `most` of `what` already.
    pub(crate) fn push(
        &self,
        most: usize,
        what: &str,
        make: impl FnOnce(usize) -> T,
    ) -> Result<&T> {
        let _growing = self.growing.lock();
        let index = self.len.load(Relaxed);
        if index >= most {
            return Err(error!(InvalidArgument, "too many {what}; the limit is {most}"));
        }
        let (segment, offset) = locate(index);
        if offset == 0 {
            // SAFETY: the layout is not empty, as no `T` in use is.
            let memory = unsafe { alloc::alloc(Self::layout(segment)) };
            if memory.is_null() {
                return Err(error!(OutOfMemory, "no memory for more {what}; check RLIMIT_AS"));
            }
            self.segments[segment].store(memory.cast(), Relaxed);
        }
        let place = self.address(index).cast_mut();
        // SAFETY: the place is allocated, and nobody reads it until `len` is raised.
        unsafe { place.write(make(index)) };
        self.len.store(index + 1, Release);
        // SAFETY: just written.
        Ok(unsafe { &*place })
    }
}

impl<T> Shelf<T> {
    fn layout(segment: usize) -> Layout {
        Layout::array::<T>(1 << (segment as u32 + FIRST)).expect("the segments are small")
    }
}

impl<T> Drop for Shelf<T> {
    fn drop(&mut self) {
        let mut left = *self.len.get_mut();
        for (segment, memory) in self.segments.iter_mut().enumerate() {
            let memory = *memory.get_mut();
            let filled = left.min(1 << (segment as u32 + FIRST));
            left -= filled;
            if !memory.is_null() {
                // SAFETY: `push` allocated this segment with this layout and filled this much.
                unsafe {
                    std::ptr::slice_from_raw_parts_mut(memory, filled).drop_in_place();
                    alloc::dealloc(memory.cast(), Self::layout(segment));
                }
            }
        }
    }
}
