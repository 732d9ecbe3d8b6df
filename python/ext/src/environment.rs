//! Notices a change to the environment or the working directory. Only then does `_environment.py`
//! work out what a child has to do, or whether a task on a thread has to fail.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::interpreter::GilCell;
use crate::package::package;
use crate::routes::packer;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// The address of each `NAME=value`. `setenv` never frees one, so another text has another address.
fn variables() -> impl Iterator<Item = usize> {
    // SAFETY: it is null, or an array that ends with null. Python changes it only under the GIL.
    let first = unsafe { environ };
    // SAFETY: as above.
    let entry = move |at| if first.is_null() { 0 } else { unsafe { *first.add(at) }.addr() };
    (0..).map(entry).take_while(|&address| address != 0)
}

/// Lends `work` the working directory. It is empty if that has been deleted, or its path is too long.
fn with_directory<T>(work: impl FnOnce(&[u8]) -> T) -> T {
    let mut room = MaybeUninit::<[c_char; libc::PATH_MAX as usize]>::uninit();
    // SAFETY: it writes no more than that length, and gives null or a text that ends with a NUL.
    work(unsafe {
        let path = libc::getcwd(room.as_mut_ptr().cast(), size_of_val(&room));
        if path.is_null() { &[] } else { CStr::from_ptr(path).to_bytes() }
    })
}

/// What a worker's calls say of the environment.
#[derive(Default)]
pub struct Environment(GilCell<Option<Arc<Known>>>);

struct Known {
    variables: Vec<usize>,
    directory: Vec<u8>,
    changes: Py<PyBytes>,
    /// All of it, as `_environment.py` has read it.
    values: Py<PyAny>,
}

impl Known {
    fn is_current(&self, _: Python<'_>) -> bool {
        with_directory(|it| it == self.directory) && variables().eq(self.variables.iter().copied())
    }
}

/// The environment that a task on a thread was submitted in. A thread has only the process's own.
pub struct AtSubmit {
    known: Arc<Known>,
    /// The function and its arguments.
    call: Py<PyAny>,
}

impl AtSubmit {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { known: self.known.clone(), call: self.call.clone_ref(py) }
    }

    /// Raises if it has changed in a way that the task may notice.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        if !self.known.is_current(py) {
            package().check_environment.call1(py, (&self.known.values, &self.call))?;
        }
        Ok(())
    }
}

impl Environment {
    fn current(&self, submitter: &Bound<'_, PyAny>) -> PyResult<Arc<Known>> {
        let py = submitter.py();
        if let Some(known) = self.0.get(py).as_ref().filter(|it| it.is_current(py)) {
            return Ok(known.clone());
        }
        let (variables, directory) = (variables().collect(), with_directory(<[u8]>::to_vec));
        let (changes, values) =
            packer(submitter)?.call_method0(intern!(py, "read_environment"))?.extract()?;
        let known = Arc::new(Known { variables, directory, changes, values });
        *self.0.get(py) = Some(known.clone());
        Ok(known)
    }

    /// How it differs from what it was at the worker's start.
    pub fn changes<'py>(&self, submitter: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(self.current(submitter)?.changes.bind(submitter.py()).clone())
    }

    pub fn at_submit(&self, submitter: &Bound<'_, PyAny>, call: Py<PyAny>) -> PyResult<AtSubmit> {
        Ok(AtSubmit { known: self.current(submitter)?, call })
    }

    pub fn forget(&self, py: Python<'_>) {
        *self.0.get(py) = None;
    }
}

/// The changes that this process has applied last.
static APPLIED: GilCell<Vec<u8>> = GilCell::new(Vec::new());

pub fn forget_parent(py: Python<'_>) {
    APPLIED.get(py).clear();
}

pub fn apply(py: Python<'_>, changes: &[u8]) -> PyResult<()> {
    if *APPLIED.get(py) != changes {
        // If it fails half-way, this is no later task's either.
        *APPLIED.get(py) = vec![0];
        package().apply_environment.call1(py, (PyBytes::new(py, changes),))?;
        *APPLIED.get(py) = changes.into();
    }
    Ok(())
}
