//! The owner of a `DistWorker`, and the buffers of its arena. Arrays hold this and not the `Worker`,
//! so the arena outlives the children.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::{mem, process, ptr};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
pub use support::lock;
use sys::DistStatus::{self, DIST_CANCELLED, DIST_OK};

use crate::interpreter::{fork_generation, without_gil};
use crate::{memory, running};

pub struct Handle {
    worker: usize,
    generation: u32,
    /// Tells the workers of this machine apart.
    pub id: u64,
    pub level: i32,
    pub has_ranks: bool,
    /// From level 4 on, a task submits to the worker of its host through an *inner* handle. That has
    /// the pointer of the topmost worker, which inside a task stands for the one that runs it.
    pub outer: Option<Arc<Handle>>,
    pub is_closed: AtomicBool,
    /// Whether it is below level 4, and a task has had arrays on a device.
    pub uses_devices: AtomicBool,
    /// By their first addresses. It is locked only under the GIL, and so never during a fork.
    allocations: Mutex<BTreeMap<usize, (usize, Weak<Allocation>)>>,
    /// The buffers that were dropped where the worker could not be reached.
    to_free: Mutex<Vec<usize>>,
}

impl Handle {
    pub fn new(worker: sys::Handle, level: i32, has_ranks: bool, outer: Option<Arc<Self>>) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self {
            worker: worker.expose_provenance(),
            generation: fork_generation(),
            id: u64::from(process::id()) << 32 | u64::from(MADE.fetch_add(1, Relaxed)),
            level,
            has_ranks,
            outer,
            is_closed: AtomicBool::new(false),
            uses_devices: AtomicBool::new(false),
            allocations: Mutex::default(),
            to_free: Mutex::default(),
        }
    }

    /// The `DistWorker *`, which is valid for as long as `self` is.
    #[inline]
    pub fn raw(&self) -> sys::Handle {
        ptr::with_exposed_provenance_mut(self.worker)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// False in a forked copy of the process.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.generation == fork_generation()
    }

    /// Whether this thread is running one of the worker's tasks.
    #[inline]
    pub fn is_inside(&self) -> bool {
        running::frame().worker == self.worker
    }

    /// Whether the pointer stands for this worker, on this thread.
    #[inline]
    pub fn is_reachable(&self) -> bool {
        self.is_ours()
            && match self.outer {
                Some(_) => self.is_inside() && running::frame().level == Some(self.level),
                None => self.level < 4 || !self.is_inside(),
            }
    }

    /// Whether its tasks end while their data may be on other ranks, or on devices.
    #[inline]
    pub fn leaves_data(&self) -> bool {
        self.has_ranks && self.outer.is_none() || self.uses_devices.load(Relaxed)
    }

    /// Raises if the worker is closed, or cannot be reached from here.
    #[inline]
    pub fn check_open(&self) -> PyResult<()> {
        if !self.is_closed() && self.is_reachable() { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    fn refusal(&self) -> PyErr {
        let is_on_host = self.is_inside() && running::frame().level.is_some();
        PyRuntimeError::new_err(if self.outer.is_none() && self.level > 3 && is_on_host {
            "a task on a host cannot use the topmost worker; use distworker.current_worker()"
        } else if !self.is_ours() {
            "the worker belongs to another process; a child or a forked copy cannot use it"
        } else if self.is_closed() {
            "the worker is closed"
        } else {
            "a host's worker can be used only by the tasks that it is running"
        })
    }

    /// Takes zeroed bytes from the arena, without waiting for Python to drop any.
    pub fn allocate(
        self: &Arc<Self>,
        py: Python<'_>,
        bytes: usize,
    ) -> Result<Arc<Allocation>, DistStatus> {
        /// Up to here, an allocation is quicker than a release of the GIL.
        const SMALL: usize = 1 << 16;
        for address in mem::take(&mut *lock(&self.to_free)) {
            // SAFETY: the worker is live, and nothing refers to the buffer.
            unsafe { sys::dist_worker_free(self.raw(), address) };
        }
        let mut start = 0;
        // SAFETY: the worker is live. It can wait only for buffers that were freed before their tasks
        // ended, and a Python task holds its arrays, so a wait with the GIL is for native code alone.
        let mut take = || unsafe { sys::dist_worker_alloc(self.raw(), bytes.max(1), &mut start) };
        match if bytes <= SMALL { take() } else { without_gil(py, take) } {
            DIST_OK => {}
            status => return Err(status),
        }
        let allocation = Arc::new(Allocation { handle: self.clone(), range: start..start + bytes });
        lock(&self.allocations).insert(start, (start + bytes, Arc::downgrade(&allocation)));
        Ok(allocation)
    }

    /// The buffer of the arena that has the byte at `address`.
    pub fn allocation_at(&self, address: usize) -> Option<Arc<Allocation>> {
        let allocations = lock(&self.allocations);
        let (_, (end, allocation)) = allocations.range(..=address).next_back()?;
        (address < *end).then(|| allocation.upgrade())?
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_ours() && self.outer.is_none() {
            // SAFETY: nothing else refers to the worker.
            let destroy = || unsafe { sys::dist_worker_destroy(self.raw()) };
            // Its threads need the GIL to end.
            Python::try_attach(|py| without_gil(py, destroy)).unwrap_or_else(destroy);
        }
    }
}

/// A buffer of the arena.
pub struct Allocation {
    handle: Arc<Handle>,
    pub range: Range<usize>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (handle, start) = (&self.handle, self.range.start);
        lock(&handle.allocations).remove(&start);
        if !handle.is_ours() {
            return;
        }
        if !handle.is_closed() && !handle.is_reachable() {
            return lock(&handle.to_free).push(start);
        }
        // SAFETY: the worker is live, and nothing refers to the buffer.
        let free = || unsafe { sys::dist_worker_free(handle.raw(), start) };
        if handle.is_closed() || free() == DIST_CANCELLED {
            // A closed worker frees nothing, and another array may keep its arena mapped for long.
            let page = memory::page_bytes();
            let (first, end) = (start.next_multiple_of(page), self.range.end / page * page);
            if first < end {
                // SAFETY: these whole pages are this buffer's own.
                unsafe {
                    libc::madvise(memory::pointer(first).cast(), end - first, libc::MADV_REMOVE)
                };
            }
        }
    }
}
