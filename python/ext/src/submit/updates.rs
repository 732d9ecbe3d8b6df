//! The calls on threads that have a `Use` among their arguments.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Request, Submission, Values};
use crate::future::LocalCall;
use crate::message::Item;
use crate::package::package;
use crate::updates::{Late, LateCall, Use, is_reducing};

impl<'py> Request<'_, 'py> {
    /// Each `Use`, with its index or its keyword.
    fn uses(&self) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, Use>)>> {
        let mut uses = Vec::new();
        for (index, value) in self.args.iter().enumerate() {
            if let Ok(it) = value.cast::<Use>() {
                uses.push((index.into_bound_py_any(value.py())?, it.clone()));
            }
        }
        let named = self.keywords.into_iter().flatten();
        uses.extend(named.filter_map(|(name, value)| Some((name, value.cast_into().ok()?))));
        Ok(uses)
    }
}

impl<'py> Submission<'_, 'py> {
    fn late(&mut self, value: &Bound<'py, Use>) -> PyResult<Late> {
        let (py, Use { target, access, .. }) = (value.py(), value.get());
        let target = target.clone_ref(py);
        Ok(match self.arguments.add_use(value)? {
            None => Late::Chunk,
            Some(Item::Array(array)) if array.slices.is_some() => {
                let begin = self.options.indices.map_or(0, |indices| indices.begin);
                match array.is_readonly {
                    true => Late::Slice(package().read_only.call1(py, (target,))?, array, begin),
                    false => Late::Slice(target, array, begin),
                }
            }
            Some(item) if access.is_some_and(is_reducing) => {
                let own = self.arguments.list.last().map_or(0, |arg| arg.ptr.addr());
                Late::Reduced(target, item, own)
            }
            Some(_) => Late::Whole(target),
        })
    }

    /// The call of a request that has a `Use`; None for any other.
    pub(super) fn late_call(
        &mut self,
        submitter: &Bound<'py, PyAny>,
        stand_in: Option<&Py<PyAny>>,
        request: &Request<'_, 'py>,
    ) -> PyResult<Option<LocalCall>> {
        let (py, uses) = (submitter.py(), request.uses()?);
        if uses.is_empty() {
            return Ok(None);
        }
        let mut args: Values<'py> = request.args.iter().cloned().collect();
        let keywords = request.keywords.map(PyDictMethods::copy).transpose()?;
        let mut late = Vec::new();
        for (place, value) in uses {
            match (place.extract::<usize>(), &keywords) {
                (Ok(index), _) => args[index] = PyTuple::empty(py).into_any(),
                (_, named) => named.iter().try_for_each(|named| named.set_item(&place, ()))?,
            }
            late.push((place.unbind(), self.late(&value)?));
        }
        // Through a `partial`, Python still finds the arrays and futures that the function refers to.
        let late = Py::new(py, LateCall { late })?;
        let wrap = |function| package().partial.call1(py, (&late, function));
        let stand_in = stand_in.map(|it| wrap(it.bind(py))).transpose()?;
        let function = wrap(request.function)?.into_bound(py);
        let others =
            Request { function: &function, args: &args, keywords: keywords.as_ref(), ..*request };
        self.local_call(submitter, stand_in.as_ref(), &others).map(Some)
    }
}
