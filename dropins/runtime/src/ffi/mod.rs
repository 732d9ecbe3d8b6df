//! The exports: check, convert, call. The comments on them become `runtime/rt.h`.

#![allow(non_snake_case, reason = "the names are the vendor's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod device;
mod kernel;
mod memory;
mod model;
mod stream;

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::fault::{Fault, Result, ensure, fault, log};
use crate::settings::MAX_NAME_BYTES;

thread_local! {
    /// A fixed buffer has no destructor, so it still works inside exit hooks.
    static LAST_ERROR: RefCell<[u8; 2048]> = const { RefCell::new([0; 2048]) };
}

pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

#[cold]
fn refuse(call: &str, fault: &Fault) -> u64 {
    // A caller that polls is no cause for a line.
    if fault.code != cann::code::STREAM_SYNC_TIMEOUT {
        fault.log(call);
    }
    let kept = fault.reason.floor_char_boundary(2047);
    LAST_ERROR.with_borrow_mut(|text| {
        text[..kept].copy_from_slice(&fault.reason.as_bytes()[..kept]);
        text[kept] = 0;
    });
    (fault.code as u32).into()
}

/// Runs the body of the entry point `call`.
#[inline(always)]
pub(crate) fn guard(call: &str, body: impl FnOnce() -> Result<()>) -> u64 {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| panic::set_hook(Box::new(|panic| log(panic))));
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(fault)) => refuse(call, &fault),
        Err(_) => refuse(call, &fault!(INTERNAL_ERROR, "a defect in the CPU device")),
    }
}

/// Stores what `make` gives, having checked first that there is a place for it.
///
/// # Safety
/// `place` is null or writable.
unsafe fn output<T>(place: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    ensure!(!place.is_null(), PARAM_INVALID, "the place for the result is null");
    // SAFETY: by the contract.
    make().map(|value| unsafe { place.write_unaligned(value) })
}

/// Like [`output`], for a handle or an address.
///
/// # Safety
/// As for [`output`].
unsafe fn output_handle<T>(place: *mut *mut T, make: impl FnOnce() -> Result<usize>) -> Result<()> {
    // SAFETY: by the contract.
    unsafe { output(place.cast(), make) }
}

/// # Safety
/// `pointer` is null or readable.
#[inline]
pub(crate) unsafe fn read<T>(pointer: *const T, what: &str) -> Result<T> {
    ensure!(!pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    Ok(unsafe { pointer.read_unaligned() })
}

/// # Safety
/// `pointer` is null or readable for `count` elements.
pub(crate) unsafe fn read_all<T>(pointer: *const T, count: usize, what: &str) -> Result<Vec<T>> {
    ensure!(count == 0 || !pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    Ok((0..count).map(|index| unsafe { pointer.add(index).read_unaligned() }).collect())
}

/// # Safety
/// `pointer` is null or a C string that is valid for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    let text = unsafe { CStr::from_ptr(pointer) };
    let fits = text.count_bytes() <= MAX_NAME_BYTES;
    ensure!(fits, PARAM_INVALID, "{what} is too long; the limit is {MAX_NAME_BYTES} bytes");
    Ok(text)
}
