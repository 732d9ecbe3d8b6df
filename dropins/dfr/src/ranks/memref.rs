//! A value as it travels: its cell, and for a memref the bytes from its first element to its last.

use std::ffi::c_void;
use std::{ptr, slice};

use serde::{Deserialize, Serialize};

use crate::future::{ALIGNED, ALLOCATED, DESCRIPTOR_BYTES, MEMREF};
use crate::report::{fatal, require};

const OFFSET: usize = 2;
/// The alignment of the data that a work function allocates.
const ALIGNMENT: usize = 64;

/// The size of a cell, and the type word.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Shape {
    pub(super) size: usize,
    pub(super) kind: usize,
}

impl Shape {
    pub(super) fn is_memref(self) -> bool {
        self.kind & 0xff == MEMREF
    }

    /// Whether it can be sent to another rank: a scalar can, and so can a memref whose elements
    /// have a known size.
    pub(super) fn can_be_sent(self) -> bool {
        let is_whole = self.size.checked_sub(DESCRIPTOR_BYTES).is_some_and(|rest| rest % 16 == 0);
        self.kind & 0xff == 0 || self.is_memref() && self.kind >> 8 != 0 && is_whole
    }

    /// The elements before the one at `offset`, which negative strides reach, and the bytes of all.
    ///
    /// # Safety
    /// `cell` is a descriptor of this shape, which can be sent.
    unsafe fn extent(self, cell: *const c_void) -> (usize, usize) {
        // SAFETY: by the contract.
        let words = unsafe { slice::from_raw_parts(cell.cast::<isize>(), self.size / 8) };
        let (sizes, strides) = words[3..].split_at((words.len() - 3) / 2);
        if words[ALIGNED] == 0 || sizes.iter().any(|&size| size <= 0) {
            return (0, 0);
        }
        let measure = || {
            let (mut before, mut all) = (0_usize, 1_usize);
            for (&size, &stride) in sizes.iter().zip(strides) {
                let reach = (size as usize - 1).checked_mul(stride.unsigned_abs())?;
                all = all.checked_add(reach)?;
                before += if stride < 0 { reach } else { 0 };
            }
            Some((before, all.checked_mul(self.kind >> 8)?))
                .filter(|it| it.1 <= isize::MAX as usize)
        };
        measure().unwrap_or_else(|| fatal!("a memref has sizes {sizes:?} and strides {strides:?}"))
    }

    /// The data of the memref in `cell`.
    ///
    /// # Safety
    /// As for `extent`, and the data stays as it is while the result is used.
    pub(super) unsafe fn data<'a>(self, cell: *const c_void) -> &'a [u8] {
        // SAFETY: by the contract, these are the elements that the descriptor names.
        unsafe {
            let (before, bytes @ 1..) = self.extent(cell) else { return &[] };
            let first = cell.cast::<isize>().add(OFFSET).read() - before as isize;
            let aligned = cell.cast::<*const u8>().add(ALIGNED).read();
            slice::from_raw_parts(aligned.offset(first * (self.kind >> 8) as isize), bytes)
        }
    }

    /// Makes a descriptor from another rank name `data`, which is what [`Shape::data`] gave there.
    ///
    /// # Safety
    /// As for `extent`.
    pub(super) unsafe fn point_at(
        self,
        cell: *mut c_void,
        data: *const u8,
        allocated: *mut c_void,
    ) {
        // SAFETY: by the contract.
        unsafe {
            cell.cast::<usize>().add(OFFSET).write(self.extent(cell).0);
            cell.cast::<*const u8>().add(ALIGNED).write(data);
            cell.cast::<*mut c_void>().add(ALLOCATED).write(allocated);
        }
    }

    /// The same with a copy of `data`, allocated as a work function would.
    ///
    /// # Safety
    /// As for `extent`.
    pub(super) unsafe fn give_copy(self, cell: *mut c_void, data: &[u8]) {
        // SAFETY: the block has room for the data after its first aligned address.
        unsafe {
            let allocated = libc::malloc(data.len() + ALIGNMENT);
            require!(!allocated.is_null(), "no memory for an output of {} bytes", data.len());
            let aligned = allocated.cast::<u8>().add(allocated.addr().wrapping_neg() % ALIGNMENT);
            ptr::copy_nonoverlapping(data.as_ptr(), aligned, data.len());
            self.point_at(cell, aligned, allocated);
        }
    }
}
