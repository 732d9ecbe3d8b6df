//! `In`, `Out` and `InOut`, which say how a task uses an array; `PerRank`; and `Token`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use sys::DistAccess::{DIST_IN, DIST_INOUT, DIST_OUT};

use crate::options::to_count;

#[pyclass(frozen, subclass, module = "distworker._native")]
pub struct Mark {
    /// What is marked.
    #[pyo3(get)]
    pub target: Py<PyAny>,
    /// A `DistAccess`, or None for `PerRank`.
    pub access: Option<u32>,
}

#[pymethods]
impl Mark {
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("{}({})", this.get_type().name()?, this.get().target.bind(this.py()).repr()?))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.target)
    }
}

macro_rules! marks {
    ($($(#[$doc:meta])+ $name:ident = $access:expr;)+) => {$(
        $(#[$doc])+
        #[pyclass(frozen, extends = Mark, module = "distworker")]
        pub struct $name;

        #[pymethods]
        impl $name {
            #[new]
            #[pyo3(signature = (target, /))]
            fn new(target: Py<PyAny>) -> PyClassInitializer<Self> {
                PyClassInitializer::from(Mark { target, access: $access }).add_subclass(Self)
            }
        }
    )+};
}

marks! {
    /// An array that the task reads, or an object whose arrays it reads.
    In = Some(DIST_IN as u32);
    /// An array that the task writes in full, and does not read first.
    Out = Some(DIST_OUT as u32);
    /// An array that the task reads and writes, or an object whose arrays it does.
    InOut = Some(DIST_INOUT as u32);
    /// An argument of a group task, of which each member gets `target[rank]`.
    ///
    /// It is a sequence or an array, marked or not, with an item for each member.
    PerRank = None;
}

/// `value` without its `In`, `Out` or `InOut`, and the access of that.
pub fn unmark<'a, 'py>(value: &'a Bound<'py, PyAny>) -> (&'a Bound<'py, PyAny>, Option<u32>) {
    match value.cast::<Mark>().map(Bound::get) {
        Ok(Mark { target, access: Some(access) }) => (target.bind(value.py()), Some(*access)),
        _ => (value, None),
    }
}

/// The items of a `PerRank`.
pub fn per_rank<'a, 'py>(value: &'a Bound<'py, PyAny>) -> Option<&'a Bound<'py, PyAny>> {
    let mark = value.cast_exact::<PerRank>().ok()?.as_super().get();
    Some(mark.target.bind(value.py()))
}

/// Addresses that order tasks, and are never read or copied.
#[pyclass(frozen, get_all, module = "distworker")]
pub struct Token {
    pub address: usize,
    pub nbytes: usize,
}

#[pymethods]
impl Token {
    #[new]
    #[pyo3(signature = (address, nbytes = None), text_signature = "(address, nbytes=1)")]
    fn new(address: &Bound<'_, PyAny>, nbytes: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let address = to_count(address, "address", isize::MAX as usize)?;
        let nbytes =
            nbytes.map_or(Ok(1), |it| to_count(it, "nbytes", sys::limits::MAX_ARG_BYTES))?;
        if address == 0 {
            return Err(PyValueError::new_err("a token's `address` cannot be 0"));
        }
        Ok(Self { address, nbytes })
    }

    fn __repr__(&self) -> String {
        format!("Token({:#x}, {})", self.address, self.nbytes)
    }
}
