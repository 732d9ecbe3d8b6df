//! From Python's values to what the device layer's structs hold.

use std::ffi::{CString, c_char};
use std::ptr;

use pyo3::prelude::*;
use sys::DistDeviceBufferFlags::DIST_DEVICE_BUFFER_GUARDED;
use sys::{DistDeviceBufferConfig, DistDeviceTensor, DistLaunchArg};

use crate::config::to_text;
use crate::memory::pointer;
use crate::options::to_count;

/// A `str`, `bytes` or path as a C string, or None as null.
pub struct Text(Option<CString>);

impl<'py> FromPyObject<'_, 'py> for Text {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        (!value.is_none()).then(|| to_text(&value)).transpose().map(Self)
    }
}

impl Text {
    pub fn as_ptr(&self) -> *const c_char {
        self.0.as_ref().map_or(ptr::null(), |text| text.as_ptr())
    }
}

/// An argument that is a `uint32_t`. An error calls it `name`.
pub fn to_u32(value: &Bound<'_, PyAny>, name: &str) -> PyResult<u32> {
    to_count(value, name, u32::MAX)
}

/// The same for a `uint64_t`. `to_count` reads only 63 bits, and so it only words the error.
pub fn to_u64(value: &Bound<'_, PyAny>, name: &str) -> PyResult<u64> {
    value.extract().or_else(|_| to_count(value, name, u64::MAX))
}

/// It points to `name`.
pub fn buffer_config(name: &Text, guarded: bool) -> DistDeviceBufferConfig {
    let flags = if guarded { DIST_DEVICE_BUFFER_GUARDED as u32 } else { 0 };
    DistDeviceBufferConfig { name: name.as_ptr(), flags, ..Default::default() }
}

/// An argument of a kernel.
#[derive(FromPyObject)]
pub enum Slot {
    Value(u64),
    /// The address and the shape of each member.
    TensorList(Vec<(usize, Vec<i64>)>),
}

/// Slots as `DistLaunchArg`s, with the memory that those point to.
pub struct LaunchArgs {
    pub args: Vec<DistLaunchArg>,
    _lists: Vec<Vec<DistDeviceTensor>>,
    _slots: Vec<Slot>,
}

impl LaunchArgs {
    pub fn new(slots: Vec<Slot>) -> Self {
        let tensor = |(address, shape): &(usize, Vec<i64>)| DistDeviceTensor {
            address: pointer(*address).cast(),
            shape: shape.as_ptr(),
            ndims: shape.len(),
        };
        let mut lists = Vec::new();
        let arg = |slot: &Slot| match slot {
            &Slot::Value(value) => DistLaunchArg { value, tensors: ptr::null(), num_tensors: 0 },
            Slot::TensorList(members) => {
                let list: Vec<_> = members.iter().map(tensor).collect();
                let arg =
                    DistLaunchArg { value: 0, tensors: list.as_ptr(), num_tensors: list.len() };
                lists.push(list);
                arg
            }
        };
        Self { args: slots.iter().map(arg).collect(), _lists: lists, _slots: slots }
    }
}
