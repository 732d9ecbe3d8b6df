//! From arrays, tokens and results to the `DistArg`s that order a task.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use smallvec::SmallVec;
use sys::Arg;
use sys::DistAccess::{DIST_IN, DIST_INOUT, DIST_OUT};
use sys::DistArgFlags::{DIST_ARG_NO_COPY, DIST_ARG_RESULT};

use crate::future::Held;
use crate::handle::Handle;
use crate::marks::{Token, unmark};
use crate::memory::{Buffer, pointer};
use crate::message::{Array, Element, Item};
use crate::package::package;
use crate::reply::StoredResult;

/// An argument of this size may take the engine a while to copy.
const LARGE: usize = 1 << 20;

pub struct Arguments<'a> {
    worker: &'a Handle,
    pub list: SmallVec<[Arg; 2]>,
    /// What keeps them valid until the task has ended.
    pub held: Held,
    pub has_large: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(worker: &'a Handle) -> Self {
        Self { worker, list: SmallVec::new(), held: Held::default(), has_large: false }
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
        builtin_dtype(target)?.map(|dtype| self.add_array(target, access, Some(dtype))).transpose()
    }

    /// Adds what Python has found in a value: a token, any buffer, or the result of another task.
    pub fn add_found(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Item> {
        if let Ok(result) = value.cast_exact::<StoredResult>() {
            return Ok(self.add_result(result));
        }
        let (target, access) = unmark(value);
        self.add_simple(value)?.map_or_else(|| self.add_array(target, access, None), Ok)
    }

    /// Adds an argument of a native function or an event.
    pub fn add_bare(&mut self, value: &Bound<'_, PyAny>, refusal: &'static str) -> PyResult<()> {
        if self.add_simple(value)?.is_none() {
            let (target, access) = unmark(value);
            let array = package().as_array.bind(value.py()).call1((target, access.is_some()))?;
            if array.is_none() {
                return Err(PyTypeError::new_err(refusal));
            }
            self.add_array(&array, access, None)?;
        }
        Ok(())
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
    ) -> PyResult<Item> {
        let buffer = Buffer::strided(array)?;
        let usual = if buffer.readonly != 0 { DIST_IN } else { DIST_INOUT };
        let access = access.unwrap_or(usual as u32);
        let is_readonly = access == DIST_IN as u32;
        if buffer.readonly != 0 && !is_readonly {
            return Err(PyValueError::new_err("a read-only array cannot be Out or InOut"));
        }
        let extent = Extent::of(&buffer);
        let start = buffer.buf.expose_provenance() - extent.offset;
        let (bytes, rows, stride) = extent.tile.unwrap_or((extent.hull, 0, 0));
        // The gaps of a hull have to come back as they were.
        let has_gaps = extent.tile.is_none() && access == DIST_OUT as u32;
        let access = if has_gaps { DIST_INOUT as u32 } else { access };
        let is_in_arena = self.worker.allocation_at(start).is_some();
        self.has_large |= extent.hull >= LARGE && !is_in_arena;
        let held =
            if is_readonly || is_in_arena { &mut self.held.others } else { &mut self.held.written };
        held.push(array.clone().unbind());
        let argument = self.next_index();
        self.list.push(Arg {
            ptr: pointer(start).cast(),
            bytes,
            access,
            rows,
            stride,
            ..Arg::default()
        });
        Ok(Item::Array(Array {
            argument,
            offset: extent.offset,
            axes: buffer.axes().collect(),
            element: dtype.map_or(Element::Opaque(buffer.itemsize as usize), Element::Builtin),
            is_readonly,
            is_shared: is_in_arena && !self.worker.has_ranks,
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

/// The bytes that a strided array covers.
#[derive(Default)]
struct Extent {
    /// From the lowest byte to element 0, and to the byte after the highest.
    offset: usize,
    hull: usize,
    /// The `bytes`, `rows` and `stride` of a `DistArg`, if those describe it exactly.
    tile: Option<(usize, usize, usize)>,
}

impl Extent {
    fn of(array: &Buffer<'_>) -> Self {
        if array.len == 0 {
            return Self::default();
        }
        let mut run = array.itemsize as usize;
        let (mut offset, mut hull) = (0, run);
        let mut axes = SmallVec::<[_; 8]>::new();
        for (count, stride) in array.axes().filter(|&(count, stride)| count > 1 && stride != 0) {
            let reach = (count - 1) * stride.unsigned_abs();
            hull += reach;
            offset += if stride < 0 { reach } else { 0 };
            axes.push((stride.unsigned_abs(), count));
        }
        axes.sort_unstable();
        let mut axes = axes.into_iter().peekable();
        while let Some((stride, count)) = axes.next_if(|&(stride, _)| stride <= run) {
            run += (count - 1) * stride;
        }
        let (stride, mut rows) = (axes.peek().map_or(0, |axis| axis.0), 1);
        while let Some((_, count)) = axes.next_if(|axis| axis.0 == rows * stride) {
            rows *= count;
        }
        let is_tile = axes.next().is_none() && rows <= sys::limits::MAX_ROWS;
        Self { offset, hull, tile: is_tile.then_some((run, rows, stride)) }
    }
}
