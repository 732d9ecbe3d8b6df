//! What every entry point shares: pointers in, statuses out, and no panic across.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::time::Duration;
use std::{ptr, slice};

use abi::DistStatus;

use crate::error::{contain_panic, ensure, error};
use crate::{Error, ErrorKind, Result, WorkerType};

const LAST_ERROR_BYTES: usize = 8192;

thread_local! {
    /// A fixed buffer has no destructor, so it still works inside `atexit` handlers.
    static LAST_ERROR: RefCell<[u8; LAST_ERROR_BYTES]> = const { RefCell::new([0; LAST_ERROR_BYTES]) };
}

pub(super) fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

pub(super) fn status_of(error: &Error) -> DistStatus {
    match error.kind() {
        ErrorKind::InvalidArgument => DistStatus::DIST_INVALID_ARGUMENT,
        ErrorKind::OutOfMemory => DistStatus::DIST_OUT_OF_MEMORY,
        ErrorKind::TaskFailed => DistStatus::DIST_TASK_FAILED,
        ErrorKind::WorkerDied => DistStatus::DIST_WORKER_DIED,
        ErrorKind::Timeout => DistStatus::DIST_TIMEOUT,
        ErrorKind::Cancelled => DistStatus::DIST_CANCELLED,
        ErrorKind::NotReady => DistStatus::DIST_NOT_READY,
        ErrorKind::System => DistStatus::DIST_SYSTEM_ERROR,
        ErrorKind::Unsupported => DistStatus::DIST_UNSUPPORTED,
        ErrorKind::Internal => DistStatus::DIST_INTERNAL_ERROR,
        ErrorKind::Device => DistStatus::DIST_DEVICE_ERROR,
        ErrorKind::Served => DistStatus::DIST_SERVED,
        ErrorKind::Expired => DistStatus::DIST_EXPIRED,
        ErrorKind::Interrupted => DistStatus::DIST_INTERRUPTED,
    }
}

#[cold]
fn report(error: &Error) -> DistStatus {
    let message = error.message();
    let message = &message[..message.floor_char_boundary(LAST_ERROR_BYTES - 1)];
    LAST_ERROR.with_borrow_mut(|text| {
        text[..message.len()].copy_from_slice(message.as_bytes());
        text[message.len()] = 0;
    });
    super::exceptions::replace_last(error.exception().cloned());
    status_of(error)
}

/// Runs the body of an entry point.
#[inline(always)]
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> DistStatus {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => DistStatus::DIST_OK,
        Ok(Err(error)) => report(&error),
        Err(panic) => {
            report(&error!(Internal, "internal error: {}", crate::error::panic_text(&*panic)))
        }
    }
}

#[inline]
pub(super) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| error!(InvalidArgument, "`{name}` is NULL"))
}

/// The member of the C enum `kind` that has this `number`. `all` lists them from 0.
#[inline]
pub(super) fn numbered<T: Copy>(all: &[T], number: i32, field: &str, kind: &str) -> Result<T> {
    let known = all.get(number as usize).copied();
    known.ok_or_else(|| error!(InvalidArgument, "`{field}` is {number}, which is no {kind}"))
}

/// Refuses `flags` with a bit above `last`, the highest that this version knows.
#[inline]
pub(super) fn check_flags(flags: u32, last: u32) -> Result<()> {
    ensure!(flags / 2 < last, "`flags` is {flags:#x}, which has an unknown bit");
    Ok(())
}

/// A number from C, where 0 means the default.
pub(super) fn nonzero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline]
pub(super) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    ensure!(pointer.is_aligned(), "`{name}` is not aligned");
    // SAFETY: by the contract.
    required(unsafe { pointer.as_ref() }, name)
}

/// A place for a result, set to `empty` so that it is defined after a failure too.
///
/// # Safety
/// `pointer` is null or writable for `'a`.
#[inline]
pub(super) unsafe fn output<'a, T>(pointer: *mut T, name: &str, empty: T) -> Result<&'a mut T> {
    // SAFETY: by the contract; `MaybeUninit` makes no claim about the old content.
    unsafe {
        borrow(pointer.cast::<MaybeUninit<T>>(), name)?;
        pointer.write(empty);
        Ok(&mut *pointer)
    }
}

/// Runs the body of an entry point that has one result. `*out` is `empty` after a failure.
///
/// # Safety
/// `out` is null or writable.
#[inline]
pub(super) unsafe fn guard_out<T>(
    out: *mut T,
    name: &str,
    empty: T,
    body: impl FnOnce() -> Result<T>,
) -> DistStatus {
    // SAFETY: by the contract.
    guard(|| unsafe { output(out, name, empty) }.and_then(|out| body().map(|made| *out = made)))
}

/// The same for one that makes a handle, which the caller then owns.
///
/// # Safety
/// `out` is null or writable.
pub(super) unsafe fn create<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> DistStatus {
    // SAFETY: by the contract.
    unsafe { guard_out(out, "out", ptr::null_mut(), || Ok(Box::into_raw(Box::new(make()?)))) }
}

/// # Safety
/// `handle` is null, or comes from [`create`] and is not used again.
pub(super) unsafe fn destroy<T>(handle: *mut T) {
    // SAFETY: by the contract.
    contain_panic(|| drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })));
}

/// Runs `body` and stores the id it gives, or 0 if it fails, unless `out` is null. `out` is written
/// last, because callers pass the same variable in `after`.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(super) unsafe fn guard_id(out: *mut u64, body: impl FnOnce() -> Result<u64>) -> DistStatus {
    let mut id = 0;
    let status = guard(|| body().map(|made| id = made));
    if !out.is_null() {
        // SAFETY: by the contract.
        unsafe { out.write_unaligned(id) };
    }
    status
}

/// Checks an array from C, of at most `most` elements.
#[inline]
pub(super) fn checked_array<T>(
    pointer: *const T,
    len: usize,
    most: usize,
    name: &str,
) -> Result<*mut [T]> {
    if len == 0 {
        return Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0));
    }
    ensure!(len <= most, "the length of `{name}` is {len}; the limit is {most}");
    ensure!(!pointer.is_null(), "`{name}` is NULL but its length is {len}");
    ensure!(pointer.is_aligned(), "`{name}` is not aligned");
    Ok(ptr::slice_from_raw_parts_mut(pointer.cast_mut(), len))
}

/// # Safety
/// `pointer` is null, or valid for `len` elements for `'a` if `len` is at most `most`.
#[inline]
pub(super) unsafe fn array<'a, T>(
    pointer: *const T,
    len: usize,
    most: usize,
    name: &str,
) -> Result<&'a [T]> {
    // SAFETY: by the contract.
    Ok(unsafe { &*checked_array(pointer, len, most, name)? })
}

/// A short array that [`array`] would accept, with no error message to build for any other.
///
/// # Safety
/// As for [`array`].
#[inline(always)]
pub(super) unsafe fn plain_array<'a, T>(pointer: *const T, len: usize) -> Option<&'a [T]> {
    const SHORT: usize = 1024;
    match len {
        0 => Some(&[]),
        // SAFETY: by the contract.
        ..=SHORT if !pointer.is_null() && pointer.is_aligned() => unsafe {
            Some(slice::from_raw_parts(pointer, len))
        },
        _ => None,
    }
}

/// # Safety
/// `pointer` is null or a C string that is valid for `'a`.
pub(super) unsafe fn optional_text<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: by the contract.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// # Safety
/// As for [`optional_text`].
pub(super) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: by the contract.
    required(unsafe { optional_text(pointer) }, name)
}

pub(super) fn path(text: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(text.to_bytes()))
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// The size that a struct from any header gives for itself.
///
/// # Safety
/// `pointer` is null or points to a struct that begins with its size.
#[inline]
pub(super) unsafe fn declared_size<T>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: by the contract.
    let size = *unsafe { borrow(pointer.cast::<usize>(), name) }?;
    ensure!(
        (size_of::<usize>()..=4096).contains(&size) && size.is_multiple_of(4),
        "`{name}->size` is {size}; set it to the size of the struct, which is {} in this version",
        size_of::<T>()
    );
    Ok(size)
}

/// Lends `body` a struct from an older or a newer header as this version's. Missing fields are
/// zero; unknown ones must be.
///
/// # Safety
/// As for [`declared_size`], and any bytes, zeros included, are a valid `T`.
#[inline(always)]
pub(super) unsafe fn with_sized<T, R>(
    pointer: *const T,
    name: &str,
    body: impl FnOnce(&T) -> Result<R>,
) -> Result<R> {
    let mut copy = MaybeUninit::<T>::uninit();
    // SAFETY: the caller's struct has `size` bytes, and `copy` is filled before it is read.
    body(unsafe {
        let size = declared_size(pointer, name)?;
        if size == size_of::<T>() {
            &*pointer
        } else {
            let bytes = slice::from_raw_parts(pointer.cast::<u8>(), size);
            let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
            if newer.iter().any(|&byte| byte != 0) {
                return Err(error!(
                    InvalidArgument,
                    "`{name}` sets a field from a newer header; this library is version {}",
                    env!("CARGO_PKG_VERSION")
                ));
            }
            copy.as_mut_ptr().write_bytes(0, 1);
            ptr::copy_nonoverlapping(known.as_ptr(), copy.as_mut_ptr().cast(), known.len());
            copy.assume_init_ref()
        }
    })
}

/// The same where null means a struct of defaults.
///
/// # Safety
/// As for [`with_sized`].
#[inline]
pub(super) unsafe fn with_optional<T: Default, R>(
    pointer: *const T,
    name: &str,
    body: impl FnOnce(&T) -> Result<R>,
) -> Result<R> {
    // SAFETY: by the contract.
    if pointer.is_null() { body(&T::default()) } else { unsafe { with_sized(pointer, name, body) } }
}

/// Fills a struct from an older or a newer header. What `fill` does not set becomes zero.
///
/// # Safety
/// As for [`with_sized`], and the struct is writable.
pub(super) unsafe fn fill_sized<T>(
    pointer: *mut T,
    name: &str,
    fill: impl FnOnce(&mut T),
) -> Result<()> {
    // SAFETY: the caller's struct has `size` bytes, and begins with that size.
    unsafe {
        let (size, mut whole) = (declared_size(pointer, name)?, MaybeUninit::<T>::zeroed());
        fill(whole.assume_init_mut());
        let out = pointer.cast::<u8>();
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(whole.as_ptr().cast(), size.min(size_of::<T>()));
        out.cast::<usize>().write(size);
    }
    Ok(())
}

/// A time from C, where 0 means none.
#[inline]
pub(super) fn millis(ms: u64) -> Option<Duration> {
    (ms != 0).then(|| Duration::from_millis(ms))
}

#[inline]
pub(super) fn worker_type(value: i32) -> Result<WorkerType> {
    numbered(&WorkerType::ALL, value, "worker_type", "DistWorkerType")
}
