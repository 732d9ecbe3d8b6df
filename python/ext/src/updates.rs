//! The arguments that `_updates.py` makes: `Commute`, `Reduce`, `Sliced`, and the chunk of a loop.
//!
//! What a task is given for one is known only when it runs. A message says so with `Value::Chunk` and
//! `Array::slices`. A call on a thread is wrapped in a [`LateCall`].

use std::ffi::c_void;
use std::slice;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyRange, PySlice, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use sys::{Call, DistReduction};

use crate::interpreter::{call_task, with_gil};
use crate::loans::Loans;
use crate::message::{Array, Item, Slices};
use crate::package::check;
use crate::running;

/// A whole argument of a task, with an access that no `Mark` has, or with slices.
#[pyclass(frozen, subclass, module = "distworker._native")]
pub struct Use {
    /// An array or a token. None stands for the indices of a chunk.
    #[pyo3(get)]
    pub target: Py<PyAny>,
    #[pyo3(get, name = "_access")]
    pub access: Option<u32>,
    pub slices: Option<Slices>,
}

#[pymethods]
impl Use {
    #[new]
    #[pyo3(signature = (target, access, slices = None, /))]
    fn new(target: Py<PyAny>, access: Option<u32>, slices: Option<(usize, usize)>) -> Self {
        Self { target, access, slices: slices.map(|(axis, count)| Slices { axis, count }) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.target)
    }
}

pub fn is_reducing(access: u32) -> bool {
    access & 0xff == sys::REDUCING
}

pub fn chunk_of<'py>(py: Python<'py>, call: &Call) -> PyResult<Bound<'py, PyAny>> {
    PyRange::new(py, call.begin as isize, call.end as isize).map(Bound::into_any)
}

/// What a thread is given for a `Use`.
pub enum Late {
    Chunk,
    Whole(Py<PyAny>),
    /// The array, and the first index of the loop.
    Slice(Py<PyAny>, Array, i64),
    /// The array, and the address that the task has unless it is given a private copy.
    Reduced(Py<PyAny>, Item, usize),
}

/// Calls a function on a thread, with the right value in the place of each `Use`.
#[pyclass(frozen, module = "distworker._native")]
pub struct LateCall {
    /// Each has the index or the keyword of its argument.
    pub late: Vec<(Py<PyAny>, Late)>,
}

impl Late {
    /// Its item, if the task of `call` accumulates in a private copy.
    fn private(&self, call: &Call) -> Option<&Item> {
        let Self::Reduced(_, item @ Item::Array(array), own) = self else { return None };
        (call.args()[array.argument as usize].ptr.addr() != *own).then_some(item)
    }

    fn value<'py>(
        &self,
        py: Python<'py>,
        call: &Call,
        loans: &Loans<'_>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(Item::Array(array)) = self.private(call) {
            return loans.array(py, array);
        }
        match self {
            Self::Chunk => chunk_of(py, call),
            Self::Whole(value) | Self::Reduced(value, ..) => Ok(value.bind(py).clone()),
            Self::Slice(whole, array, begin) => {
                let Slices { axis, count } = array.slices.expect("it is sliced");
                let start = (call.begin - begin) as isize * count as isize;
                let length = array.lengths(call).nth(axis).unwrap_or(0) as isize;
                let mut index = vec![PySlice::full(py); axis];
                index.push(PySlice::new(py, start, start + length, 1));
                whole.bind(py).get_item(PyTuple::new(py, index)?)
            }
        }
    }
}

impl LateCall {
    fn call<'py>(
        &self,
        call: &Call,
        loans: &Loans<'_>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, args) = (args.py(), args.to_list());
        let keywords = keywords.map_or_else(|| Ok(PyDict::new(py)), PyDictMethods::copy)?;
        for (place, late) in &self.late {
            match place.extract(py) {
                Ok(index) => args.set_item(index, late.value(py, call, loans)?)?,
                Err(_) => keywords.set_item(place, late.value(py, call, loans)?)?,
            }
        }
        call_task(function, &args.to_tuple(), Some(&keywords))
    }
}

#[pymethods]
impl LateCall {
    #[pyo3(signature = (function, /, *args, **keywords))]
    fn __call__<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        // SAFETY: the call is live while its frame is the current one.
        let call = unsafe { running::frame().call.as_ref() };
        let call = call.ok_or_else(|| PyRuntimeError::new_err("only its task can call this"))?;
        let (py, mut loans) = (args.py(), Loans::of_private_copies(call));
        loans.borrow(self.late.iter().filter_map(|(_, late)| late.private(call)))?;
        let returned = self.call(call, &loans, function, args, keywords).and_then(|value| {
            if running::frame().has_nested_tasks && loans.is_any_kept() {
                return Err(PyRuntimeError::new_err(
                    "a task must wait for the nested tasks that use its Reduce array",
                ));
            }
            loans.write_back();
            Ok((call.begin == call.end).then_some(value))
        });
        loans.finish(py)?;
        returned
    }
}

/// `user` is a function from the bytes of two arrays to those of their combination.
unsafe extern "C" fn combine(
    user: *mut c_void,
    into: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> i32 {
    // SAFETY: `register_reduction` has leaked `user`, and the engine lends two ranges of that length.
    let (function, into, from) = unsafe {
        let into = slice::from_raw_parts_mut(into.cast::<u8>(), bytes);
        (&*user.cast::<Py<PyAny>>(), into, slice::from_raw_parts(from.cast::<u8>(), bytes))
    };
    let mut combine = |py: Python<'_>| {
        let both = function.bind(py).call1((PyBytes::new(py, into), PyBytes::new(py, from)))?;
        match both.cast::<PyBytes>()?.as_bytes() {
            both if both.len() == bytes => into.copy_from_slice(both),
            _ => return Err(PyValueError::new_err("a reduction has changed the length")),
        }
        Ok(())
    };
    let combined =
        with_gil(|py| combine(py).map_err(|it| it.write_unraisable(py, Some(function.bind(py)))));
    i32::from(combined != Some(Ok(())))
}

/// Gives the access of a new reduction. `function` is held until the process ends.
#[pyfunction]
#[pyo3(signature = (identity, function, /))]
pub fn register_reduction(py: Python<'_>, identity: &[u8], function: Py<PyAny>) -> PyResult<u32> {
    let reduction = DistReduction {
        size: size_of::<DistReduction>(),
        element_bytes: identity.len(),
        identity: identity.as_ptr().cast(),
        combine: Some(combine),
        user: Box::into_raw(Box::new(function)).cast(),
    };
    let mut access = 0;
    // SAFETY: the identity is copied, and `user` is never freed.
    check(py, unsafe { sys::dist_reduction_register(&reduction, &mut access) })?;
    Ok(access)
}
