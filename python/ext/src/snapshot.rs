//! A copy of a large argument in a file in memory, which children map copy-on-write.
//!
//! The file never changes, and lasts as long as any process maps it. So tasks can share one, each
//! can write to its own view, and what a task keeps stays valid.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use memmap2::{Advice, Mmap, MmapOptions, MmapRaw};
use pyo3::prelude::*;

use crate::interpreter::without_gil;
use crate::memory::{Bytes, Memory, page_bytes};

/// The submitter's side.
#[pyclass(frozen, weakref, module = "distworker._native")]
pub struct Snapshot {
    file: File,
    /// Made for the first comparison.
    view: OnceLock<Mmap>,
}

fn create_file() -> io::Result<File> {
    // SAFETY: the first call only reads. A new descriptor has no other owner.
    unsafe {
        // After `setuid`, no other process may open this one's descriptors.
        if libc::prctl(libc::PR_GET_DUMPABLE) != 1 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        match libc::syscall(
            libc::SYS_memfd_create,
            c"distworker argument".as_ptr(),
            libc::MFD_CLOEXEC,
        ) {
            -1 => Err(io::Error::last_os_error()),
            // A closed standard stream must not come to mean this file. A clone has a higher number.
            fd => File::from_raw_fd(fd as i32).try_clone(),
        }
    }
}

#[pymethods]
impl Snapshot {
    #[new]
    #[pyo3(signature = (data, /))]
    fn new(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (bytes, mut file) = (Bytes::of(data)?, create_file()?);
        without_gil(data.py(), || file.write_all(&bytes))?;
        Ok(Self { file, view: OnceLock::new() })
    }

    /// Where another process opens it, while this object lives.
    #[getter]
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// Whether it has the same bytes as `data`.
    #[pyo3(signature = (data, /))]
    fn equals(&self, data: &Bound<'_, PyAny>) -> PyResult<bool> {
        let bytes = Bytes::of(data)?;
        without_gil(data.py(), || {
            if self.view.get().is_none() {
                // SAFETY: nobody changes the file.
                let _ = self.view.set(unsafe { Mmap::map(&self.file) }?);
            }
            Ok(self.view.get().is_some_and(|view| **view == *bytes))
        })
    }
}

/// A child's view of a snapshot.
#[pyclass(frozen, module = "distworker._native")]
pub struct SnapshotView(Arc<MmapRaw>);

impl SnapshotView {
    /// Whether every page is mapped and is still the file's. A write gives the process its own.
    fn is_intact(&self) -> io::Result<bool> {
        const PRESENT_FILE_PAGE: u64 = 1 << 63 | 1 << 61;
        let page = page_bytes();
        let mut entries = vec![0; self.0.len().div_ceil(page) * 8];
        let offset = (self.0.as_ptr().addr() / page * 8) as u64;
        File::open("/proc/self/pagemap")?.read_exact_at(&mut entries, offset)?;
        let mut entries = entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
        Ok(entries.all(|entry| entry & PRESENT_FILE_PAGE == PRESENT_FILE_PAGE))
    }
}

#[pymethods]
impl SnapshotView {
    #[new]
    #[pyo3(signature = (path, /))]
    fn new(path: &str) -> PyResult<Self> {
        // SAFETY: nobody changes the file.
        let view = unsafe { MmapOptions::new().map_copy(&File::open(path)?) }?;
        // One call in place of many faults. A refusal only costs time.
        let _ = view.advise(Advice::PopulateRead);
        Ok(Self(Arc::new(view.into())))
    }

    /// Its bytes, which are writable, and valid for as long as that object lives.
    fn memory(&self) -> Memory {
        let start = self.0.as_mut_ptr().expose_provenance();
        Memory::new(start..start + self.0.len(), false, Some(self.0.clone()))
    }

    /// Whether it is as new: no task has kept it or written to it.
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.is_intact().unwrap_or(false)
    }
}
