//! What every ACL call is wrapped in.

use std::any::type_name_of_val;
use std::ptr;

use super::types::aclError;
use crate::api::guard_named;
use crate::error::Result;
use crate::runtime::{AclState, runtime};

pub fn acl() -> &'static AclState {
    &runtime().acl
}

/// Runs the body of an entry point, which is a closure written in it.
#[inline(always)]
pub fn call(body: impl FnOnce() -> Result<()>) -> aclError {
    let closure = type_name_of_val(&body);
    guard_named(|| entry_of(closure), body) as aclError
}

/// The same for one that returns a value, and `failed` after an error.
pub fn call_or<T>(failed: T, body: impl FnOnce() -> Result<T>) -> T {
    let (closure, mut result) = (type_name_of_val(&body), failed);
    guard_named(|| entry_of(closure), || body().map(|value| result = value));
    result
}

/// The same for one that returns a handle, or null.
pub fn call_for_handle<T>(body: impl FnOnce() -> Result<usize>) -> *mut T {
    ptr::with_exposed_provenance_mut(call_or(0, body))
}

/// The name of the entry point in the path of a closure.
fn entry_of(closure: &str) -> &str {
    closure.rsplit("::").find(|part| part.starts_with("acl")).unwrap_or(closure)
}
