//! Building PTO callables and their arguments.

use std::ffi::{c_char, c_void};

use abi::{DistChipKernel, DistStatus};

use super::boundary::{array, borrow, guard, output, text};
use crate::chip::{ArgList, new_tensor};
use crate::error::ensure;
use crate::limits::{MAX_CHIP_CALLABLE_BYTES, MAX_CHIP_KERNELS, MAX_CHIP_TENSORS, MAX_TENSOR_DIMS};
use crate::{ChipArgs, ChipCallable, CoreCallable, DataType, Direction, Result};

/// # Safety
/// `codes` is null or has `count` elements.
unsafe fn directions(codes: *const i32, count: usize) -> Result<Vec<Direction>> {
    // SAFETY: by the contract.
    let codes = unsafe { array(codes, count, MAX_CHIP_TENSORS, "signature") }?;
    codes.iter().map(|&code| Direction::from_code(code)).collect()
}

/// # Safety
/// `start` is null or has `bytes` for `'a`.
unsafe fn blob<'a>(start: *const c_void, bytes: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: by the contract.
    unsafe { array(start.cast(), bytes, MAX_CHIP_CALLABLE_BYTES, name) }
}

/// # Safety
/// `bytes` is null or writable, and `out` is null or has room for `capacity`.
unsafe fn hand_over(
    out: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
    build: impl FnOnce() -> Result<Vec<u8>>,
) -> DistStatus {
    // SAFETY: by the contract.
    guard(|| unsafe {
        let (bytes, blob) = (output(bytes, "bytes", 0)?, build()?);
        *bytes = blob.len();
        if !out.is_null() {
            ensure!(capacity >= *bytes, "`capacity` is {capacity}, but {bytes} bytes are needed");
            out.cast::<u8>().copy_from_nonoverlapping(blob.as_ptr(), blob.len());
        }
        Ok(())
    })
}

/// Builds PyPTO's CoreCallable for a kernel. `signature` holds `DistArgDirection`s, and may be
/// empty. `binary` is a shared object that exports `kernel_entry`, or on hardware an object's
/// `.text`. `*bytes` gets the size of the result, which is written to `out` unless that is NULL.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also if `capacity` is too small.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_core_callable_build(
    signature: *const i32,
    num_directions: usize,
    binary: *const c_void,
    binary_bytes: usize,
    out: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        hand_over(out, capacity, bytes, || {
            let signature = directions(signature, num_directions)?;
            CoreCallable::build(&signature, blob(binary, binary_bytes, "binary")?)
        })
    }
}

/// Like `dist_core_callable_build`, for PyPTO's ChipCallable: the orchestration's shared object
/// `binary`, which exports `func_name`, and its kernels. The name is cut to 63 bytes.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_callable_build(
    signature: *const i32,
    num_directions: usize,
    func_name: *const c_char,
    binary: *const c_void,
    binary_bytes: usize,
    kernels: *const DistChipKernel,
    num_kernels: usize,
    out: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        hand_over(out, capacity, bytes, || {
            let kernels =
                array(kernels, num_kernels, MAX_CHIP_KERNELS, "kernels")?.iter().map(|it| {
                    ensure!(it.reserved == 0, "func_id {}: `reserved` is not zero", it.func_id);
                    let kernel =
                        blob(it.callable, it.bytes, "callable").and_then(CoreCallable::read);
                    Ok((
                        it.func_id,
                        kernel.map_err(|why| why.within(format_args!("func_id {}", it.func_id)))?,
                    ))
                });
            ChipCallable::build(
                &directions(signature, num_directions)?,
                text(func_name, "func_name")?.to_bytes(),
                blob(binary, binary_bytes, "binary")?,
                &kernels.collect::<Result<Vec<_>>>()?,
            )
        })
    }
}

/// Checks that `bytes` hold a whole ChipCallable that could run: every count, offset, size and
/// `func_id`. A payload gives no length, so call this for one that comes from a file.
///
/// Errors: `DIST_INVALID_ARGUMENT`, naming the field.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_callable_check(
    callable: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| ChipCallable::read(unsafe { blob(callable, bytes, "callable") }?)?.check_runnable())
}

/// Appends a tensor of the `DistDataType` `dtype` to `args`. Tensors come before scalars.
///
/// Errors: `DIST_INVALID_ARGUMENT` past `DIST_MAX_CHIP_TENSORS` or `DIST_MAX_TENSOR_DIMS`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_args_add_tensor(
    args: *mut ChipArgs,
    data: *const c_void,
    shapes: *const u32,
    ndims: usize,
    dtype: i32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        borrow(args, "args")?;
        let shapes = array(shapes, ndims, MAX_TENSOR_DIMS, "shapes")?;
        let data = data.expose_provenance() as u64;
        (*args).add_tensor(new_tensor(data, shapes, DataType::from_code(dtype)?)?)
    })
}

/// Appends a scalar to `args`. A `float` is passed as its 32 bits.
///
/// Errors: `DIST_INVALID_ARGUMENT` past `DIST_MAX_CHIP_SCALARS`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_args_add_scalar(args: *mut ChipArgs, bits: u64) -> DistStatus {
    // SAFETY: the caller passes null or a live pointer.
    guard(|| unsafe {
        borrow(args, "args")?;
        (*args).add_scalar(bits)
    })
}
