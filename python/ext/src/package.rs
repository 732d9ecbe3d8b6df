//! What this module takes from the Python side of the package, and its exceptions.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use sys::DistStatus;

use crate::interpreter;

/// The names of `_bridge.py`, which says what each is for.
#[derive(FromPyObject)]
pub struct Package {
    #[pyo3(attribute("Future"))]
    pub future: Py<PyType>,
    pub ndarray: Py<PyType>,
    pub builtin_dtypes: Py<PyTuple>,
    pub scalar_types: Py<PyDict>,
    pub frombuffer: Py<PyAny>,
    pub as_array: Py<PyAny>,
    pub read_only: Py<PyAny>,
    pub own_result: Py<PyAny>,
    pub hold_weakly: Py<PyAny>,
    pub apply_environment: Py<PyAny>,
    pub check_environment: Py<PyAny>,
    pub from_status: Py<PyAny>,
    pub from_fault: Py<PyAny>,
    pub known_functions: Py<PyDict>,
    pub load_function: Py<PyAny>,
    pub load_call: Py<PyAny>,
    pub dump_result: Py<PyAny>,
    pub load_result: Py<PyAny>,
    pub dump_error: Py<PyAny>,
    pub summarize: Py<PyAny>,
    pub start_child: Py<PyAny>,
    pub stop_child: Py<PyAny>,
    pub start_host: Py<PyAny>,
    pub partial: Py<PyAny>,
    pub log: Py<PyAny>,
}

static PACKAGE: OnceLock<Package> = OnceLock::new();

#[pyfunction]
#[pyo3(signature = (bridge, /))]
pub fn bind(bridge: Package) {
    PACKAGE.get_or_init(|| bridge);
}

pub fn package() -> &'static Package {
    PACKAGE.get().expect("importing distworker binds it")
}

/// The exception for a status that a call has just given on this thread.
#[cold]
pub fn error_of(py: Python<'_>, status: DistStatus) -> PyErr {
    if status == DistStatus::DIST_INTERRUPTED
        && let Some(error) = interpreter::take_interruption()
    {
        return error;
    }
    let made = package().from_status.bind(py).call1((status as i32, sys::last_error()));
    made.map_or_else(|error| error, PyErr::from_value)
}

#[inline]
pub fn check(py: Python<'_>, status: DistStatus) -> PyResult<()> {
    if status == DistStatus::DIST_OK { Ok(()) } else { Err(error_of(py, status)) }
}
