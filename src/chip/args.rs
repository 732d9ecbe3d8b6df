//! The checks on PyPTO's arguments, and their layouts.

use abi::{ChipArgs, ContinuousTensor, Payload};

use crate::Result;
use crate::error::{ensure, error};
use crate::limits::{MAX_CHIP_SCALARS, MAX_CHIP_TENSORS, MAX_TENSOR_DIMS};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Float32,
    Float16,
    Int32,
    Int16,
    Int8,
    UInt8,
    BFloat16,
    Int64,
    UInt64,
}

impl DataType {
    /// The type with this number.
    pub fn from_code(code: i32) -> Result<Self> {
        use DataType::*;
        let all = [Float32, Float16, Int32, Int16, Int8, UInt8, BFloat16, Int64, UInt64];
        let known = all.get(code as usize).copied();
        known.ok_or_else(|| {
            error!(
                InvalidArgument,
                "`dtype` is {code}, which is no DistDataType that a PTO tensor can have"
            )
        })
    }

    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Int8 | Self::UInt8 => 1,
            Self::Float16 | Self::BFloat16 | Self::Int16 => 2,
            Self::Float32 | Self::Int32 => 4,
            Self::Int64 | Self::UInt64 => 8,
        }
    }
}

/// One entry of a callable's signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// A plain value.
    Scalar,
    /// A tensor that is read.
    In,
    /// A tensor that is written.
    Out,
    /// A tensor that is read and written.
    InOut,
}

impl Direction {
    /// The direction with this number.
    pub fn from_code(code: i32) -> Result<Self> {
        let known = [Self::Scalar, Self::In, Self::Out, Self::InOut].get(code as usize).copied();
        known.ok_or_else(|| error!(InvalidArgument, "{code} in a signature is no DistArgDirection"))
    }
}

/// The tensor at the address `data`.
pub(crate) fn new_tensor(data: u64, shapes: &[u32], dtype: DataType) -> Result<ContinuousTensor> {
    check_dims(shapes.len())?;
    let ndims = shapes.len() as u32;
    let mut tensor = ContinuousTensor { data, ndims, dtype: dtype as u8, ..Default::default() };
    tensor.shapes[..shapes.len()].copy_from_slice(shapes);
    Ok(tensor)
}

/// The size of the elements together.
pub(super) fn tensor_bytes(tensor: &ContinuousTensor) -> Result<usize> {
    check_dims(tensor.ndims as usize)?;
    let element = DataType::from_code(tensor.dtype.into())?.bytes();
    let shapes = &tensor.shapes[..tensor.ndims as usize];
    let bytes = shapes.iter().try_fold(element, |bytes, &len| bytes.checked_mul(len as usize));
    bytes.ok_or_else(|| error!(InvalidArgument, "the size of shape {shapes:?} overflows"))
}

fn check_dims(count: usize) -> Result<()> {
    ensure!(count <= MAX_TENSOR_DIMS, "it has {count} dimensions; the limit is {MAX_TENSOR_DIMS}");
    Ok(())
}

pub(super) fn counted<'a, T>(all: &'a [T], count: i32, name: &str) -> Result<&'a [T]> {
    let most = all.len();
    let some = all.get(..count as usize);
    some.ok_or_else(|| error!(InvalidArgument, "`{name}` is {count}; it must be 0 to {most}"))
}

/// Reads and fills a [`ChipArgs`], checking its counts. All tensors come before the first scalar.
pub(crate) trait ArgList {
    fn tensors(&self) -> Result<&[ContinuousTensor]>;
    fn scalars(&self) -> Result<&[u64]>;
    fn add_tensor(&mut self, tensor: ContinuousTensor) -> Result<()>;
    fn add_scalar(&mut self, bits: u64) -> Result<()>;
}

impl ArgList for ChipArgs {
    fn tensors(&self) -> Result<&[ContinuousTensor]> {
        counted(&self.tensors, self.tensor_count, "tensor_count")
    }

    fn scalars(&self) -> Result<&[u64]> {
        counted(&self.scalars, self.scalar_count, "scalar_count")
    }

    fn add_tensor(&mut self, tensor: ContinuousTensor) -> Result<()> {
        let count = self.tensors()?.len();
        ensure!(self.scalar_count == 0, "a tensor cannot be added after a scalar");
        ensure!(count < MAX_CHIP_TENSORS, "too many tensors; the limit is {MAX_CHIP_TENSORS}");
        self.tensors[count] = tensor;
        self.tensor_count += 1;
        Ok(())
    }

    fn add_scalar(&mut self, bits: u64) -> Result<()> {
        let count = self.scalars()?.len();
        ensure!(count < MAX_CHIP_SCALARS, "too many scalars; the limit is {MAX_CHIP_SCALARS}");
        self.scalars[count] = bits;
        self.scalar_count += 1;
        Ok(())
    }
}

/// Asserts the size of a struct and the offsets of its fields.
macro_rules! assert_layout {
    ($type:ty, $size:expr, $($field:ident @ $offset:expr),+) => {
        const _: () = assert!(size_of::<$type>() == $size $(&& std::mem::offset_of!($type, $field) == $offset)+);
    };
}
pub(super) use assert_layout;

/// Lets structs of integers be read from bytes and as bytes.
macro_rules! plain_data {
    ($($type:ty),+) => {$(
        // SAFETY: it holds only integers, and its asserted layout leaves no room for padding.
        unsafe impl bytemuck::Zeroable for $type {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $type {}
    )+};
}
pub(super) use plain_data;

const _: () = assert!(cfg!(target_endian = "little"));
assert_layout!(ContinuousTensor, 40, data @ 0, shapes @ 8, ndims @ 28, dtype @ 32);
assert_layout!(ChipArgs, 1672, tensors @ 0, scalars @ 640, tensor_count @ 1664, scalar_count @ 1668);
assert_layout!(Payload, 40, task_slot @ 0, worker_type @ 4, callable @ 8, args @ 16, block_dim @ 24);
assert_layout!(Payload, 40, aicpu_thread_num @ 28, enable_profiling @ 32, callable_id @ 36);
