//! The entry points: check, convert, call.

#![allow(non_snake_case, reason = "the names are the vendor's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod acl;
mod args;
mod cpu_stream;
mod rt;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use cann::code::{
    EVENT_SYNC_TIMEOUT, QUEUE_EMPTY, QUEUE_FULL, REPORT_TIMEOUT, STREAM_SYNC_TIMEOUT,
};

use crate::error::{Error, Result, ensure, error, log};
use crate::lock;
use crate::runtime::runtime;
use crate::settings::MAX_NAME_BYTES;

thread_local! {
    /// A fixed buffer has no destructor, so it still works inside exit hooks.
    static LAST_ERROR: RefCell<[u8; 2048]> = const { RefCell::new([0; 2048]) };
    /// The code of that error until `aclrtGetLastError` takes it.
    static LAST_CODE: Cell<i32> = const { Cell::new(0) };
    /// Whether `aclGetRecentErrMsg` has yet to give its text.
    static IS_UNREAD: Cell<bool> = const { Cell::new(false) };
}

fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

/// As much of `text` as fits, as a C string.
fn c_text(text: &str) -> [u8; 2048] {
    let (mut buffer, kept) = ([0; 2048], text.floor_char_boundary(2047));
    buffer[..kept].copy_from_slice(&text.as_bytes()[..kept]);
    buffer
}

#[cold]
fn refuse(call: &str, error: &Error) -> u64 {
    // A caller that polls is no cause for a line.
    if !matches!(
        error.code,
        STREAM_SYNC_TIMEOUT | EVENT_SYNC_TIMEOUT | REPORT_TIMEOUT | QUEUE_FULL | QUEUE_EMPTY
    ) {
        error.log(call);
    }
    LAST_CODE.set(error.code);
    IS_UNREAD.set(true);
    LAST_ERROR.set(c_text(&error.reason));
    let acl = &runtime().acl;
    if acl.shares_errors.load(Relaxed) {
        *lock(&acl.shared_error) = Some(error.reason.clone());
    }
    (error.code as u32).into()
}

/// Runs the body of the entry point `call`.
#[inline(always)]
fn guard(call: &str, body: impl FnOnce() -> Result<()>) -> u64 {
    guard_named(|| call, body)
}

/// The same, with a name that is only worked out for an error.
#[inline(always)]
fn guard_named<'a>(call: impl FnOnce() -> &'a str, body: impl FnOnce() -> Result<()>) -> u64 {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| panic::set_hook(Box::new(|panic| log(panic))));
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => refuse(call(), &error),
        Err(_) => refuse(call(), &error!(INTERNAL_ERROR, "a defect in the CPU device")),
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
unsafe fn read<T>(pointer: *const T, what: &str) -> Result<T> {
    ensure!(!pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    Ok(unsafe { pointer.read_unaligned() })
}

/// # Safety
/// `pointer` is null or readable for `count` elements.
unsafe fn read_all<T>(pointer: *const T, count: usize, what: &str) -> Result<Vec<T>> {
    ensure!(count == 0 || !pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    Ok((0..count).map(|index| unsafe { pointer.add(index).read_unaligned() }).collect())
}

/// # Safety
/// `pointer` is null or a C string that is valid for `'a`.
unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), PARAM_INVALID, "{what} is null");
    // SAFETY: by the contract.
    let text = unsafe { CStr::from_ptr(pointer) };
    let fits = text.count_bytes() <= MAX_NAME_BYTES;
    ensure!(fits, PARAM_INVALID, "{what} is too long; the limit is {MAX_NAME_BYTES} bytes");
    Ok(text)
}

/// A timeout in milliseconds, of which -1 is no limit.
fn timeout(ms: i32) -> Result<Option<u64>> {
    ensure!(ms >= -1, PARAM_INVALID, "the timeout is {ms}");
    Ok(ms.try_into().ok())
}

/// The same, where 0 is not allowed.
fn positive_timeout(ms: i32) -> Result<Option<u64>> {
    ensure!(ms != 0, PARAM_INVALID, "the timeout is 0");
    timeout(ms)
}
