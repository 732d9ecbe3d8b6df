//! A Python call as a task's parameters. The commonest values need no pickler.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyString, PyTuple};
use serde::{Deserialize, Serialize};

use crate::memory::Bytes;
use crate::package::package;

/// The start of the parameters. A `Call` follows, unless the task runs in the submitter's process, or
/// the call is too large and is the task's last argument.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Header {
    /// The `Task` that is given the outcome of a local call. Each launch puts its own here.
    pub reporter: usize,
    /// The `Task` that holds a local call; 0 for any other.
    pub holder: usize,
    /// The `Handle::id` and the level of the worker that the task was submitted to.
    pub submitter: u64,
    pub level: i32,
    pub is_captured: u32,
}

impl Header {
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: it is integers with no padding.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }

    /// Splits the parameters of a Python task.
    pub fn split(params: &[u8]) -> (Self, &[u8]) {
        let (header, rest) = params.split_at(size_of::<Self>());
        // SAFETY: any bytes of that length are a header.
        (unsafe { header.as_ptr().cast::<Self>().read_unaligned() }, rest)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Call<'a> {
    #[serde(borrow)]
    pub function: Value<'a>,
    pub args: Vec<Value<'a>>,
    pub keywords: Vec<(Value<'a>, Value<'a>)>,
    /// The values that need a pickler share one pickle, with the items that it refers to.
    pub pickle: Option<(Pickle<'a>, Vec<Item>)>,
    /// How the submitter's environment differs from what it was at the start. None for a call that
    /// can neither see that nor print.
    #[serde(with = "serde_bytes")]
    pub environment: Option<&'a [u8]>,
}

#[derive(Serialize, Deserialize)]
pub enum Pickle<'a> {
    Inline(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The index of the task's argument that holds it.
    Argument(u32),
}

#[derive(Serialize, Deserialize)]
pub enum Value<'a> {
    Plain(#[serde(borrow)] Plain<'a>),
    Item(Item),
    /// The next of the pickled values.
    Pickled,
    /// A function that a child unpickles once: its key, of 8 bytes, and then its pickle.
    Known(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Each member of a group takes its own element.
    PerRank(Box<Value<'a>>),
    /// The indices of a loop's chunk.
    Chunk,
}

/// What stands for one or more of the task's `DistArg`s.
#[derive(Serialize, Deserialize)]
pub enum Item {
    Array(Array),
    Token {
        address: usize,
        nbytes: usize,
    },
    /// The result of another task, in one argument for each of its members.
    Result {
        first: u32,
        group_size: Option<u32>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Array {
    pub argument: u32,
    /// From the argument's first byte to element 0.
    pub offset: usize,
    /// The length and the stride of each dimension.
    pub axes: Vec<(usize, isize)>,
    pub element: Element,
    pub is_readonly: bool,
    /// Whether it is the submitter's own memory wherever it goes, and never a copy.
    pub is_shared: bool,
    /// With these, `axes` has only the length of the halo along their axis.
    pub slices: Option<Slices>,
}

impl Array {
    /// The shape that the task of `call` is given.
    pub fn lengths(&self, call: &sys::Call) -> impl ExactSizeIterator<Item = usize> {
        let Slices { axis, count } = self.slices.unwrap_or_default();
        let more = (call.end - call.begin) as usize * count;
        self.axes.iter().enumerate().map(move |(at, it)| it.0 + if at == axis { more } else { 0 })
    }
}

/// A chunk is given `count` items along `axis` for each of its indices.
#[derive(Serialize, Deserialize, Clone, Copy, Default)]
pub struct Slices {
    pub axis: usize,
    pub count: usize,
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub enum Element {
    /// An index into `builtin_dtypes`.
    Builtin(u8),
    /// So many bytes. The pickle has the dtype.
    Opaque(usize),
}

#[derive(Serialize, Deserialize)]
pub enum Plain<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    Bytes(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A NumPy number: an index into `builtin_dtypes`, and its bytes.
    Scalar(u8, [u8; 16]),
    Tuple(Vec<Plain<'a>>),
}

// Past these, pickle is as quick, and it keeps shared objects shared.
const MAX_TEXT: usize = 4096;
const MAX_ITEMS: usize = 16;
const MAX_DEPTH: usize = 2;

impl<'a> Plain<'a> {
    pub fn of(value: &'a Bound<'_, PyAny>) -> Option<Self> {
        Self::nested(value, 0)
    }

    fn nested(value: &'a Bound<'_, PyAny>, depth: usize) -> Option<Self> {
        if value.is_none() {
            Some(Self::None)
        } else if value.is_exact_instance_of::<PyInt>() {
            value.extract().ok().map(Self::Int)
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            Some(Self::Float(number.value()))
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            Some(Self::Bool(flag.is_true()))
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            // A lone surrogate has no UTF-8.
            (value.len().ok()? <= MAX_TEXT).then(|| text.to_str().ok().map(Self::Text))?
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            (bytes.as_bytes().len() <= MAX_TEXT).then(|| Self::Bytes(bytes.as_bytes()))
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            if tuple.len() > MAX_ITEMS || depth == MAX_DEPTH {
                return None;
            }
            let items = tuple.iter_borrowed().map(|item| {
                let plain = Plain::nested(&item, depth + 1)?;
                // SAFETY: it borrows from an item, which the tuple holds for `'a`.
                Some(unsafe { std::mem::transmute::<Plain<'_>, Plain<'a>>(plain) })
            });
            items.collect::<Option<_>>().map(Self::Tuple)
        } else {
            let index =
                package().scalar_types.bind(value.py()).get_item(value.get_type()).ok()??;
            let (source, mut bytes) = (Bytes::of(value).ok()?, [0; 16]);
            bytes.get_mut(..source.len())?.copy_from_slice(&source);
            Some(Self::Scalar(index.extract().ok()?, bytes))
        }
    }

    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::None => Ok(py.None().into_bound(py)),
            Self::Bool(flag) => flag.into_bound_py_any(py),
            Self::Int(number) => number.into_bound_py_any(py),
            Self::Float(number) => number.into_bound_py_any(py),
            Self::Text(text) => text.into_bound_py_any(py),
            Self::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
            Self::Scalar(index, bytes) => {
                let dtype = package().builtin_dtypes.bind(py).get_item((*index).into())?;
                package()
                    .frombuffer
                    .bind(py)
                    .call1((PyBytes::new(py, bytes), dtype, 1))?
                    .get_item(0)
            }
            Self::Tuple(items) => {
                let items = items.iter().map(|item| item.to_python(py));
                PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
            }
        }
    }
}

/// A message that is being written.
#[derive(Default)]
pub struct Encoded(pub Vec<u8>);

impl Encoded {
    /// Most messages fit in this, and a vector that grew by steps would cost more than their task.
    const USUAL_BYTES: usize = 256;

    pub fn starting_with(header: &Header) -> Self {
        let mut bytes = Vec::with_capacity(Self::USUAL_BYTES);
        bytes.extend_from_slice(header.as_bytes());
        Self(bytes)
    }

    pub fn append(&mut self, value: &impl Serialize) {
        if self.0.capacity() == 0 {
            self.0 = Vec::with_capacity(Self::USUAL_BYTES);
        }
        postcard::serialize_with_flavor(value, self)
            .expect("it takes any length, and each length is known");
    }
}

impl postcard::ser_flavors::Flavor for &mut Encoded {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Gives the value at the start of `bytes`, and what follows it.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> PyResult<(T, &'a [u8])> {
    postcard::take_from_bytes(bytes).map_err(|_| overwritten())
}

#[cold]
pub fn overwritten() -> PyErr {
    PyRuntimeError::new_err("a task's message was overwritten in shared memory")
}
