//! Memory of the engine's as a Python buffer, and Python's buffers as addresses.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::ffi;
use pyo3::prelude::*;

pub fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

pub fn page_bytes() -> usize {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// What keeps the bytes of a `Memory` valid.
pub type Owner = Arc<dyn Send + Sync>;

/// The base of an array in the arena, in a task's arguments or in its result.
#[pyclass(frozen, module = "distworker._native")]
pub struct Memory {
    range: Range<usize>,
    is_readonly: bool,
    _owner: Option<Owner>,
}

impl Memory {
    pub fn new(range: Range<usize>, is_readonly: bool, owner: Option<Owner>) -> Self {
        Self { range, is_readonly, _owner: owner }
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { range, is_readonly, .. } = this.get();
        let (start, bytes) = (pointer(range.start).cast(), range.len() as isize);
        // SAFETY: Python provides `view`, which holds `this`, and so the bytes.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, bytes, (*is_readonly).into(), flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// In a child, a part of the arena that its host holds for as long as the child lives.
#[pyfunction]
#[pyo3(signature = (address, nbytes, /))]
pub fn borrow_memory(address: usize, nbytes: usize) -> Memory {
    Memory::new(address..address + nbytes, false, None)
}

/// The buffer of an object. Unlike PyO3's it asks for no format, which NumPy is slow to make, and
/// cannot make for every dtype.
pub struct Buffer<'py>(Box<ffi::Py_buffer>, Python<'py>);

impl<'py> Buffer<'py> {
    fn new(object: &Bound<'py, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(MaybeUninit::uninit());
        // SAFETY: the call fills `view` if it succeeds, and the box keeps it in place.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) {
                0 => Ok(Self(view.assume_init(), object.py())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    pub fn strided(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::new(object, ffi::PyBUF_STRIDES)
    }

    /// The length and the stride of each dimension.
    pub fn axes(&self) -> impl Iterator<Item = (usize, isize)> {
        // SAFETY: with `PyBUF_STRIDES`, both arrays have `ndim` entries.
        (0..self.ndim as usize)
            .map(|at| unsafe { (*self.shape.add(at) as usize, *self.strides.add(at)) })
    }
}

impl Deref for Buffer<'_> {
    type Target = ffi::Py_buffer;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and this thread has the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

/// The bytes of a contiguous object.
pub struct Bytes<'py>(Buffer<'py>);

impl<'py> Bytes<'py> {
    pub fn of(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Buffer::new(object, ffi::PyBUF_SIMPLE).map(Self)
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.0.len as usize {
            0 => &[],
            // SAFETY: a simple buffer is so many bytes, which stay until it is released.
            bytes => unsafe { slice::from_raw_parts(self.0.buf.cast(), bytes) },
        }
    }
}

/// The first byte of a contiguous array.
#[pyfunction]
#[pyo3(signature = (array, /))]
pub fn address_of(array: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(Bytes::of(array)?.0.buf.expose_provenance())
}

/// Has `malloc` keep what a task frees, up to a bound, for the next task's temporary arrays. By
/// default it gives most of that back to the kernel, and each task then faults the pages in again.
#[pyfunction]
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set thresholds. The first is the most that its own tuning would choose.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 20);
    }
}
