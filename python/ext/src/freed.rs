//! The arrays that failed tasks should have written, and that have been freed since.
//!
//! Their bytes are poisoned until the failure is reported, and NumPy may give them to a new array.
//! An event that writes them ends the poison, before any task can be submitted with that array.

use std::sync::OnceLock;
use std::{mem, ptr};

use pyo3::prelude::*;
use pyo3::types::PyList;
use sys::DistAccess::DIST_OUT;
use sys::DistArgFlags::DIST_ARG_NO_COPY;
use sys::DistStatus::DIST_OK;
use sys::{Arg, DistTask};

use crate::future::Task;
use crate::handle::Handle;
use crate::interpreter::without_gil;
use crate::memory::pointer;
use crate::package::{check, package};

/// The bounds of those arrays, which `_freed.py` adds.
#[derive(Default)]
pub struct Freed(OnceLock<Py<PyList>>);

impl Freed {
    /// Has a failed task hold the arrays that it should have written only as long as the caller does.
    #[cold]
    pub fn hold_weakly(&self, py: Python<'_>, task: &Task) {
        // A nested task's poison is its parent's, where no event from outside can end it.
        let mut state = task.state.get(py);
        if state.held.written.is_empty() || state.is_nested {
            return;
        }
        let written = mem::take(&mut state.held.written);
        drop(state);
        let empty = PyList::empty(py).unbind();
        let list = self.0.get_or_init(|| empty);
        let weaken =
            |array: Py<PyAny>| package().hold_weakly.call1(py, (&array, list)).unwrap_or(array);
        let written: Vec<_> = written.into_iter().map(weaken).collect();
        task.state.get(py).held.written.extend(written);
    }

    #[inline]
    pub fn end_poison(&self, py: Python<'_>, worker: &Handle) -> PyResult<()> {
        match self.0.get().map(|list| list.bind(py)) {
            Some(list) if !list.is_empty() && !worker.is_inside() => overwrite(list, worker),
            _ => Ok(()),
        }
    }
}

#[cold]
fn overwrite(list: &Bound<'_, PyList>, worker: &Handle) -> PyResult<()> {
    let py = list.py();
    // An entry stays until its event is in, so another thread that submits meanwhile sees it too.
    while let Ok(entry) = list.get_item(0) {
        let (start, end): (usize, usize) = entry.extract()?;
        let mut bytes = Arg {
            ptr: pointer(start).cast(),
            bytes: end - start,
            access: DIST_OUT as u32,
            flags: DIST_ARG_NO_COPY as u32,
            ..Arg::default()
        };
        let (event, mut id) =
            (DistTask { args: &raw mut bytes, num_args: 1, ..DistTask::default() }, 0);
        // SAFETY: the worker is live, and the bytes of a token are never read.
        let status = without_gil(py, || unsafe {
            match sys::dist_worker_submit_event(worker.raw(), &event, &mut id) {
                DIST_OK => sys::dist_worker_complete_event(worker.raw(), id, ptr::null()),
                refusal => refusal,
            }
        });
        check(py, status)?;
        if list.get_item(0).is_ok_and(|first| first.is(&entry)) {
            list.del_item(0)?;
        }
    }
    Ok(())
}
