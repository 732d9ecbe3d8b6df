//! An owned slice in the arena.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use crate::error::error;
use crate::{Engine, Result};

/// A slice in the memory that a worker shares with its children, from
/// [`Worker::alloc`](crate::Worker::alloc). It may outlive the worker.
///
/// # Panics
/// If it is used in a forked copy of the process, where it would alias the original.
pub struct Buffer<T> {
    /// It keeps the arena mapped.
    engine: Arc<Engine>,
    elements: NonNull<[T]>,
}

// SAFETY: it owns its elements, as a `Box` would, and any thread may free them.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    pub(super) fn new(engine: Arc<Engine>, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 64, "the arena aligns to 64 bytes") };
        let size = size_of::<T>();
        let bytes = len.checked_mul(size).ok_or_else(|| {
            error!(OutOfMemory, "{len} elements of {size} bytes overflow the address space")
        })?;
        let elements = NonNull::slice_from_raw_parts(engine.waits.alloc(bytes.max(1))?.cast(), len);
        Ok(Self { engine, elements })
    }
}

impl<T> Buffer<T> {
    fn elements(&self) -> NonNull<[T]> {
        assert!(!self.engine.life.is_forked(), "the buffer belongs to another process");
        self.elements
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is this buffer's, aligned, and any bytes are a `T`.
        unsafe { self.elements().as_ref() }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.elements().as_mut() }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // It is refused once the worker has ended. The whole arena then goes with its last buffer.
        let _ = self.engine.buffers.free(self.elements.as_ptr().cast());
    }
}

impl<T: fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
