//! A copy of a large argument in a file in memory, which children map copy-on-write.
//!
//! The file never changes, and lasts as long as any process maps it. So tasks can share one, each
//! can write to its own view, and what a task keeps stays valid.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{io, thread};

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use pyo3::prelude::*;

use crate::interpreter::without_gil;
use crate::memory::{Bytes, Memory, page_bytes};

/// The submitter's side.
#[pyclass(frozen, weakref, module = "distworker._native")]
pub struct Snapshot {
    file: File,
    view: MmapMut,
}

fn create_file() -> io::Result<File> {
    // SAFETY: the first call only reads. A new descriptor has no other owner.
    unsafe {
        // After `setuid`, no other process may open this one's descriptors.
        if libc::prctl(libc::PR_GET_DUMPABLE, 0usize, 0usize, 0usize, 0usize) != 1 {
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

/// Fills `file` with `bytes`. Most of the time goes to getting new pages, so several threads do it.
fn fill(file: &File, bytes: &[u8]) -> io::Result<MmapMut> {
    const MOST_THREADS: usize = 4;
    const LEAST_SHARE: usize = 4 << 20;
    fn copy(to: &mut [u8], from: &[u8]) -> io::Result<()> {
        // SAFETY: the advice changes no byte. It maps all pages at once, or says that it cannot.
        let code =
            unsafe { libc::madvise(to.as_mut_ptr().cast(), to.len(), libc::MADV_POPULATE_WRITE) };
        match (code, io::Error::last_os_error()) {
            // A kernel before 5.14 does not know it.
            (-1, cause) if cause.raw_os_error() != Some(libc::EINVAL) => return Err(cause),
            _ => to.copy_from_slice(from),
        }
        Ok(())
    }
    file.set_len(bytes.len() as u64)?;
    // SAFETY: the file is new, and nobody else has it.
    let mut view = unsafe { MmapMut::map_mut(file) }?;
    let threads = thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MOST_THREADS));
    let share = bytes.len().div_ceil(threads).next_multiple_of(LEAST_SHARE).max(LEAST_SHARE);
    let mut parts = view.chunks_mut(share).zip(bytes.chunks(share));
    thread::scope(|scope| {
        let own = parts.next();
        let helpers =
            parts.map(|(to, from)| thread::Builder::new().spawn_scoped(scope, || copy(to, from)));
        let helpers = helpers.collect::<io::Result<Vec<_>>>()?;
        own.map_or(Ok(()), |(to, from)| copy(to, from))?;
        helpers.into_iter().try_for_each(|helper| helper.join().expect("a copy does not panic"))
    })?;
    Ok(view)
}

#[pymethods]
impl Snapshot {
    #[new]
    #[pyo3(signature = (data, /))]
    fn new(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (bytes, file) = (Bytes::of(data)?, create_file()?);
        let view = without_gil(data.py(), || fill(&file, &bytes))?;
        Ok(Self { file, view })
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
        Ok(without_gil(data.py(), || *self.view == *bytes))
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
