//! From arrays, tokens and results to the `DistArg`s that order a task.

mod extent;

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use smallvec::SmallVec;
use sys::DistAccess::{DIST_IN, DIST_INOUT, DIST_OUT};
use sys::DistArgFlags::{DIST_ARG_NO_COPY, DIST_ARG_RESULT};
use sys::limits::MAX_ROWS;
use sys::{Arg, DistShape};

use self::extent::Extent;
use crate::future::Held;
use crate::graph::Rebound;
use crate::handle::Handle;
use crate::marks::{Token, unmark};
use crate::memory::{Buffer, pointer};
use crate::message::{Array, Element, Item, Slices};
use crate::package::package;
use crate::reply::StoredResult;
use crate::updates::{Use, is_reducing};

/// An argument of this size may take the engine a while to copy.
const LARGE: usize = 1 << 20;

pub struct Arguments<'a> {
    worker: &'a Handle,
    pub list: SmallVec<[Arg; 2]>,
    /// Those of the boxes in `list`.
    shapes: Vec<Arc<DistShape>>,
    /// What keeps them valid until the task has ended.
    pub held: Held,
    pub has_large: bool,
    /// In a capture, the memory that each launch replaces.
    pub rebound: Rebound,
    /// How many indices it has, if the task is a loop.
    pub num_indices: Option<usize>,
    /// `DistLoop.steps`, as far as the last sliced argument.
    pub steps: Vec<usize>,
}

impl<'a> Arguments<'a> {
    pub fn new(worker: &'a Handle) -> Self {
        let (list, shapes, held, rebound, steps) = Default::default();
        Self { worker, list, shapes, held, has_large: false, rebound, num_indices: None, steps }
    }

    /// Whether a launch replaces the memory of one of them.
    pub fn has_rebound(&self) -> bool {
        self.list.iter().any(|arg| self.rebound.contains(arg.ptr.addr()))
    }

    fn next_index(&self) -> u32 {
        self.list.len() as u32
    }

    /// Adds `value` if it is a token or a plain array of numbers, marked or not. Anything else
    /// takes Python to look into.
    pub fn add_simple(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Option<Item>> {
        let (target, access) = unmark(value);
        if let Ok(token) = target.cast_exact::<Token>() {
            return Ok(Some(self.add_token(token.get(), access)));
        }
        builtin_dtype(target)?
            .map(|dtype| self.add_array(target, access, Some(dtype), None))
            .transpose()
    }

    /// Adds what Python has found in a value: a token, any buffer, or the result of another task.
    pub fn add_found(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Item> {
        if let Ok(result) = value.cast_exact::<StoredResult>() {
            return Ok(self.add_result(result));
        }
        let (target, access) = unmark(value);
        self.add_simple(value)?.map_or_else(|| self.add_array(target, access, None, None), Ok)
    }

    /// Adds an argument of a native function or an event.
    pub fn add_bare(&mut self, value: &Bound<'_, PyAny>, refusal: &'static str) -> PyResult<()> {
        if self.add_simple(value)?.is_none() && self.add_on_device(value)?.is_none() {
            if let Ok(value) = value.cast() {
                return self.add_use(value).map(drop);
            }
            let (target, access) = unmark(value);
            let array = package().as_array.bind(value.py()).call1((target, access.is_some()))?;
            if array.is_none() {
                return Err(PyTypeError::new_err(refusal));
            }
            self.add_array(&array, access, None, None)?;
        }
        Ok(())
    }

    /// Adds what a `Use` stands for. The indices of a chunk are no argument, and give None.
    pub fn add_use(&mut self, value: &Bound<'_, Use>) -> PyResult<Option<Item>> {
        let (py, Use { target, access, slices }) = (value.py(), value.get());
        let target = target.bind(py);
        if let Ok(token) = target.cast_exact::<Token>() {
            return Ok(Some(self.add_token(token.get(), *access)));
        }
        let dtype = builtin_dtype(target)?;
        if dtype.is_none() && !target.is_none() {
            return Err(PyTypeError::new_err("the array no longer has a dtype of plain numbers"));
        }
        dtype.map(|_| self.add_array(target, *access, dtype, *slices)).transpose()
    }

    /// Notes the step of the next argument, and leaves only the halo along its axis in `axes`.
    fn slice(
        &mut self,
        buffer: &Buffer<'_>,
        axes: &mut [(usize, isize)],
        Slices { axis, count }: Slices,
    ) -> PyResult<Extent> {
        let indices = (self.num_indices)
            .ok_or_else(|| PyTypeError::new_err("only parallel_for takes a Sliced array"))?;
        let (length, stride) = axes.get(axis).copied().unwrap_or_default();
        let halo = indices.checked_mul(count).and_then(|all| length.checked_sub(all));
        let Some(halo) = halo.filter(|_| axis < axes.len()) else {
            return Err(PyValueError::new_err(format!(
                "a Sliced array has {length} items along its axis: too few for {indices} times {count}"
            )));
        };
        axes[axis].0 = halo;
        let (extent, step) = match usize::try_from(stride) {
            _ if indices <= 1 || buffer.len == 0 => (Some(Extent::of(buffer)), 1),
            Ok(stride @ 1..) => (Extent::for_slices(buffer, stride), stride * count),
            _ => (None, 0),
        };
        self.steps.resize(self.list.len(), 0);
        self.steps.push(step);
        extent.ok_or_else(|| {
            PyValueError::new_err(
                "a Sliced array needs a positive stride along its axis, and at most 8 axes that do \
                 not interleave",
            )
        })
    }

    /// Adds bytes to be staged, and gives their index.
    pub fn add_bytes(&mut self, bytes: &Bound<'_, PyBytes>) -> u32 {
        self.has_large |= bytes.as_bytes().len() >= LARGE;
        self.held.others.push(bytes.clone().into_any().unbind());
        self.list.push(Arg::input(bytes.as_bytes()));
        self.next_index() - 1
    }

    fn add_token(&mut self, token: &Token, access: Option<u32>) -> Item {
        let Token { address, nbytes } = *token;
        self.list.push(Arg {
            ptr: pointer(address).cast(),
            bytes: nbytes,
            access: access.unwrap_or(DIST_INOUT as u32),
            flags: DIST_ARG_NO_COPY as u32,
            ..Arg::default()
        });
        Item::Token { address, nbytes }
    }

    /// The caller holds `result` until the task has been submitted, and the engine does from then on.
    fn add_result(&mut self, result: &Bound<'_, StoredResult>) -> Item {
        let (first, stored) = (self.next_index(), result.get());
        self.list.extend(stored.members.iter().map(|member| Arg {
            ptr: member.as_ptr().cast(),
            flags: DIST_ARG_RESULT as u32,
            ..Arg::default()
        }));
        Item::Result { first, group_size: stored.is_group.then_some(stored.members.len() as u32) }
    }

    /// Without an `access`, the array is read, and written if it can be.
    fn add_array(
        &mut self,
        array: &Bound<'_, PyAny>,
        access: Option<u32>,
        dtype: Option<u8>,
        slices: Option<Slices>,
    ) -> PyResult<Item> {
        let buffer = Buffer::strided(array)?;
        let usual = if buffer.readonly != 0 { DIST_IN } else { DIST_INOUT };
        let access = access.unwrap_or(usual as u32);
        let is_readonly = access == DIST_IN as u32;
        if buffer.readonly != 0 && !is_readonly {
            return Err(PyValueError::new_err("a read-only array cannot be Out or InOut"));
        }
        let mut axes: Vec<_> = buffer.axes().collect();
        let extent = match slices {
            None => Extent::of(&buffer),
            Some(slices) => self.slice(&buffer, &mut axes, slices)?,
        };
        let start = buffer.buf.expose_provenance() - extent.offset;
        // The gaps in a run have to come back as they were.
        let has_gaps = extent.has_gaps && access == DIST_OUT as u32;
        let access = if has_gaps { DIST_INOUT as u32 } else { access };
        let is_in_arena = self.worker.allocation_at(start).is_some();
        self.has_large |= extent.hull >= LARGE && !is_in_arena;
        let held =
            if is_readonly || is_in_arena { &mut self.held.others } else { &mut self.held.written };
        held.push(array.clone().unbind());
        let argument = self.next_index();
        let run = Arg { ptr: pointer(start).cast(), bytes: extent.run, access, ..Arg::default() };
        self.list.push(match extent.dims[..] {
            [] => run,
            [(rows @ ..=MAX_ROWS, stride)] => run.tile(rows, stride),
            _ => run.boxed(self.shapes.push_mut(Arc::new(extent.dims.iter().copied().collect()))),
        });
        Ok(Item::Array(Array {
            argument,
            offset: extent.offset,
            axes,
            element: dtype.map_or(Element::Opaque(buffer.itemsize as usize), Element::Builtin),
            is_readonly,
            is_shared: is_in_arena
                && !self.worker.has_ranks
                && !self.rebound.contains(start)
                && !is_reducing(access),
            slices,
        }))
    }
}

/// The index in `builtin_dtypes` of the dtype of an exact `ndarray`. It goes by identity, since
/// equal dtypes may differ in their metadata.
fn builtin_dtype(value: &Bound<'_, PyAny>) -> PyResult<Option<u8>> {
    let py = value.py();
    if !value.is_exact_instance(package().ndarray.bind(py)) {
        return Ok(None);
    }
    let dtype = value.getattr(intern!(py, "dtype"))?;
    Ok(package()
        .builtin_dtypes
        .bind(py)
        .iter_borrowed()
        .position(|it| it.is(&dtype))
        .map(|it| it as u8))
}
