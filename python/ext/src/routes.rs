//! How a function reaches the place where it runs. `_functions.py` works that out, and this
//! remembers the answer for as long as all that it rests on is unchanged.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use rustc_hash::FxHashMap;

use crate::interpreter::GilCell;
use crate::options::{NAMES, Options};

const MAX_ROUTES: usize = 4096;

/// `Route` in `_functions.py`.
#[derive(FromPyObject)]
struct Answer<'py>(i32, bool, Bound<'py, PyAny>, Option<Vec<Guard>>, bool);

pub enum Way {
    Native,
    /// Python deals with the function in each call, together with the arguments.
    WithEachCall,
    /// A key and a pickle, which a child loads once.
    Known(Py<PyBytes>),
    /// What a thread calls in its place.
    Local(Py<PyAny>),
}

/// `Guard` in `_code.py`: a mapping, or an object, has a value under a name. With the name None,
/// the value is its length.
#[derive(FromPyObject)]
struct Guard(Py<PyAny>, Option<Py<PyAny>>, Py<PyAny>, bool);

impl Guard {
    fn holds(&self, py: Python<'_>) -> bool {
        let Self(owner, name, value, is_attribute) = self;
        let owner = owner.bind(py);
        let Some(name) = name else { return owner.len().ok() == value.extract(py).ok() };
        let found = if *is_attribute {
            name.cast_bound(py)
                .ok()
                .and_then(|name: &Bound<'_, pyo3::types::PyString>| owner.getattr(name).ok())
        } else if let Ok(dict) = owner.cast_exact::<PyDict>() {
            dict.get_item(name).ok().flatten()
        } else {
            owner.get_item(name).ok()
        };
        // `Ellipsis` stands for a name that is not bound.
        found.map_or_else(|| value.is(py.Ellipsis()), |found| found.is(value))
    }
}

/// What a remembered answer rests on.
#[pyclass(frozen, module = "distworker._native")]
pub struct Guards(Vec<Guard>);

#[pymethods]
impl Guards {
    #[new]
    #[pyo3(signature = (guards, /))]
    fn new(guards: Vec<Guard>) -> Self {
        Self(guards)
    }

    fn hold(&self, py: Python<'_>) -> bool {
        self.0.iter().all(|guard| guard.holds(py))
    }
}

pub struct Route {
    pub callable_id: i32,
    pub way: Way,
    /// The function only computes with its arguments.
    pub is_closed: bool,
    guards: Guards,
    /// The options that are known to be no parameters of the function.
    foreign_options: AtomicU16,
    /// Holds it, so that its address is not used again.
    function: Py<PyAny>,
}

/// Where a function runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    ThisProcess,
    AnyChild,
    /// The caller has said which children, so the task may leave state in them.
    ChosenChild,
}

/// By the address of the function, and its place.
#[derive(Default)]
pub struct Routes(GilCell<FxHashMap<(usize, Place), Arc<Route>>>);

impl Routes {
    pub fn find(
        &self,
        submitter: &Bound<'_, PyAny>,
        function: &Bound<'_, PyAny>,
        place: Place,
    ) -> PyResult<Arc<Route>> {
        let (py, key) = (function.py(), (function.as_ptr().addr(), place));
        let known = self.0.get(py).get(&key).cloned();
        if let Some(route) = known.filter(|route| route.guards.hold(py)) {
            return Ok(route);
        }
        let is_local = place == Place::ThisProcess;
        let question = (function, is_local, place == Place::ChosenChild);
        let answer = packer(submitter)?.call_method1(intern!(py, "route"), question)?;
        let Answer(callable_id, is_native, stand_in, guards, is_closed) = answer.extract()?;
        let way = match () {
            () if is_native => Way::Native,
            () if stand_in.is_none() => Way::WithEachCall,
            () if is_local => Way::Local(stand_in.unbind()),
            () => Way::Known(stand_in.cast_into()?.unbind()),
        };
        let (is_lasting, guards) = (guards.is_some(), Guards(guards.unwrap_or_default()));
        let function = function.clone().unbind();
        let route = Arc::new(Route {
            callable_id,
            way,
            is_closed,
            guards,
            foreign_options: AtomicU16::new(0),
            function,
        });
        if self.0.get(py).len() >= MAX_ROUTES {
            self.clear(py);
        }
        let former = match is_lasting {
            true => self.0.get(py).insert(key, route.clone()),
            false => self.0.get(py).remove(&key),
        };
        drop(former);
        Ok(route)
    }

    pub fn clear(&self, py: Python<'_>) {
        let routes = std::mem::take(&mut *self.0.get(py));
        drop(routes);
    }
}

impl Route {
    /// Raises if the caller has given an option that the function would take too.
    pub fn check_options(
        &self,
        submitter: &Bound<'_, PyAny>,
        options: &Options,
        num_args: usize,
    ) -> PyResult<()> {
        let unchecked = options.given & !self.foreign_options.load(Relaxed);
        if unchecked != 0 && !matches!(self.way, Way::Native) {
            let names: Vec<_> = (0..)
                .zip(NAMES)
                .filter(|(bit, _)| unchecked >> bit & 1 != 0)
                .map(|it| it.1)
                .collect();
            let check = intern!(submitter.py(), "check_options");
            if packer(submitter)?
                .call_method1(check, (&self.function, names, num_args))?
                .is_truthy()?
            {
                self.foreign_options.fetch_or(unchecked, Relaxed);
            }
        }
        Ok(())
    }
}

/// The `Packer` of `_functions.py`, which does what takes Python.
pub fn packer<'py>(submitter: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    submitter.getattr(intern!(submitter.py(), "_packer"))
}
