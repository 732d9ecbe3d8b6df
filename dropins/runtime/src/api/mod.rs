//! The entry points: check, convert, call.

#![allow(non_snake_case, reason = "the names are the vendor's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod acl;
mod args;
mod cpu_stream;
mod rt;

use std::any::type_name_of_val;
use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use cann::code::{
    EVENT_SYNC_TIMEOUT, QUEUE_EMPTY, QUEUE_FULL, REPORT_TIMEOUT, STREAM_SYNC_TIMEOUT,
};

use crate::error::{Error, Result, ensure, error, log};
use crate::lock;
use crate::runtime::runtime;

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
    // Programs poll with these codes, so they are not logged.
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

/// Runs the body of an entry point. That is a closure written in it, whose type gives the name of
/// the entry point for the log.
#[inline(always)]
fn guard(body: impl FnOnce() -> Result<()>) -> u64 {
    let closure = type_name_of_val(&body);
    guard_named(|| entry_of(closure), body)
}

/// The name of the function in the path of a closure.
fn entry_of(closure: &str) -> &str {
    closure.rsplit("::").find(|part| !part.starts_with('{')).unwrap_or(closure)
}

/// Like [`guard`], with a name that is only worked out for an error.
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
