//! Notices a change to the environment or the working directory. Only then does `_environment.py`
//! work out what a child has to do.

use std::ffi::{CStr, c_char};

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

/// Empty if the directory has been deleted, or its path is longer than `room`.
fn directory(room: &mut [u8]) -> &[u8] {
    // SAFETY: it writes no more than that length.
    if unsafe { libc::getcwd(room.as_mut_ptr().cast(), room.len()) }.is_null() {
        return &[];
    }
    CStr::from_bytes_until_nul(room).map_or(&[], CStr::to_bytes)
}

/// What a worker's calls say of the environment.
#[derive(Default)]
pub struct Environment(GilCell<Option<Known>>);

struct Known {
    variables: Vec<usize>,
    directory: Vec<u8>,
    changes: Py<PyBytes>,
}

impl Environment {
    /// How it differs from what it was at the worker's start.
    pub fn changes<'py>(&self, submitter: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let (py, room) = (submitter.py(), &mut [0; libc::PATH_MAX as usize]);
        let directory = directory(room);
        if let Some(known) = &*self.0.get(py)
            && known.directory == directory
            && variables().eq(known.variables.iter().copied())
        {
            return Ok(known.changes.bind(py).clone());
        }
        let (variables, directory) = (variables().collect(), directory.into());
        let changes = packer(submitter)?.call_method0(intern!(py, "dump_environment"))?;
        let changes = changes.cast_into::<PyBytes>()?;
        *self.0.get(py) = Some(Known { variables, directory, changes: changes.clone().unbind() });
        Ok(changes)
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
