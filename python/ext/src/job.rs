//! The owner of a `DistJob`.

use std::ptr;
use std::sync::Arc;

use pyo3::prelude::*;
use sys::DistJob;

use crate::failures::{Covered, Failures};
use crate::interpreter::without_gil;
use crate::memory::pointer;
use crate::package::check;
use crate::worker::Core;

#[pyclass(frozen, module = "distworker._native")]
pub struct JobHandle {
    job: usize,
    core: Py<Core>,
    pub failures: Arc<Failures>,
}

impl JobHandle {
    pub fn raw(&self) -> *mut DistJob {
        pointer(self.job).cast()
    }
}

#[pymethods]
impl JobHandle {
    #[new]
    #[pyo3(signature = (core, /))]
    fn new(py: Python<'_>, core: Py<Core>) -> PyResult<Self> {
        let (worker, mut job) = (&core.get().handle, ptr::null_mut());
        worker.check_open()?;
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_job_create(worker.raw(), ptr::null(), &mut job) })?;
        Ok(Self { job: job.expose_provenance(), core, failures: Arc::default() })
    }

    /// The engine's status and message, and the futures that have failed. None after `timeout`.
    #[pyo3(signature = (timeout, /))]
    fn wait(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(i32, String, Covered)>> {
        // SAFETY: the job is live.
        let wait = |timeout_ms| unsafe { sys::dist_job_wait(self.raw(), timeout_ms) };
        self.core.get().wait_for_all(py, &self.failures, timeout, wait)
    }

    /// Whether the caller has cancelled the job, or one of its tasks, since the last call.
    fn take_cancel(&self, py: Python<'_>) -> bool {
        self.failures.take_cancel(py)
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let worker = &self.core.get().handle;
        if worker.is_ours() && worker.is_closed() {
            return Ok(());
        }
        worker.check_open()?;
        self.failures.note_cancel(py);
        // SAFETY: the job is live.
        check(py, without_gil(py, || unsafe { sys::dist_job_cancel(self.raw()) }))
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if self.core.get().handle.is_ours() {
            // SAFETY: the job is this object's.
            unsafe { sys::dist_job_destroy(self.raw()) };
        }
    }
}
