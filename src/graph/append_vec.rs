//! A vector that only grows, whose elements never move and are read without a lock.

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::Result;
use crate::error::error;
use crate::sync::Mutex;

/// The elements of one segment. Its pages are touched only as they fill.
const SEGMENT: usize = 2048;
const HUGE_PAGE: usize = 2 << 20;

/// Unlike the crates of this kind it keeps no flag beside each element, which would cost a task
/// slot another cache line, and finds an element with a shift and a mask.
pub(crate) struct AppendVec<T> {
    segments: Box<[AtomicPtr<T>]>,
    len: AtomicUsize,
    growing: Mutex<()>,
    /// The elements' name, for errors.
    what: &'static str,
    owns: PhantomData<T>,
}

impl<T: Send + Sync> AppendVec<T> {
    /// Room for `most` of `what`.
    pub(crate) fn new(most: usize, what: &'static str) -> Self {
        assert!(most.is_multiple_of(SEGMENT));
        // SAFETY: zero bytes are a null pointer.
        let segments = unsafe { Box::new_zeroed_slice(most / SEGMENT).assume_init() };
        Self {
            segments,
            len: AtomicUsize::new(0),
            growing: Mutex::new(()),
            what,
            owns: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        if index >= self.len() {
            return None;
        }
        // SAFETY: elements below `len` were written before it was raised, and are never removed.
        unsafe {
            let segment = self.segments.get_unchecked(index / SEGMENT).load(Relaxed);
            Some(NonNull::new_unchecked(segment).add(index % SEGMENT).as_ref())
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// Appends what `make` makes of the next index.
    pub(crate) fn push(&self, make: impl FnOnce(usize) -> T) -> Result<&T> {
        let _growing = self.growing.lock();
        let (index, what) = (self.len.load(Relaxed), self.what);
        let Some(segment) = self.segments.get(index / SEGMENT) else {
            return Err(error!(InvalidArgument, "too many {what}; the limit is {index}"));
        };
        if index.is_multiple_of(SEGMENT) {
            // SAFETY: the layout is not empty, as no `T` in use is.
            let memory = unsafe { alloc::alloc(Self::layout(index)) };
            if memory.is_null() {
                return Err(error!(OutOfMemory, "no memory for more {what}; check RLIMIT_AS"));
            }
            if Self::layout(index).align() == HUGE_PAGE {
                crate::os::prefer_huge_pages(memory, Self::layout(index).size());
            }
            segment.store(memory.cast(), Relaxed);
        }
        let place = segment.load(Relaxed).wrapping_add(index % SEGMENT);
        // SAFETY: the place is allocated, and nobody reads it until `len` is raised.
        unsafe { place.write(make(index)) };
        self.len.store(index + 1, Release);
        // SAFETY: just written.
        Ok(unsafe { &*place })
    }
}

impl<T> AppendVec<T> {
    /// That of the segment which begins at `first`. Large elements that outgrow one segment would
    /// outgrow the TLB too, so they get huge pages.
    fn layout(first: usize) -> Layout {
        let layout = Layout::new::<[T; SEGMENT]>();
        let is_huge = first != 0 && layout.size() > HUGE_PAGE / 2;
        layout.align_to(if is_huge { HUGE_PAGE } else { 1 }).expect("it is small").pad_to_align()
    }
}

impl<T> Drop for AppendVec<T> {
    fn drop(&mut self) {
        let len = *self.len.get_mut();
        for (first, memory) in (0..len).step_by(SEGMENT).zip(&mut self.segments) {
            let memory = *memory.get_mut();
            // SAFETY: `push` allocated this segment with this layout and filled this much.
            unsafe {
                std::ptr::slice_from_raw_parts_mut(memory, SEGMENT.min(len - first))
                    .drop_in_place();
                alloc::dealloc(memory.cast(), Self::layout(first));
            }
        }
    }
}
