//! What every ACL call is wrapped in.

use std::any::type_name_of_val;
use std::ptr;

use super::types::aclError;
use crate::api::{entry_of, guard, guard_named};
use crate::error::Result;
use crate::runtime::{AclState, runtime};

pub fn acl() -> &'static AclState {
    &runtime().acl
}

/// Runs the body of an entry point, which is a closure written in it.
#[inline(always)]
pub fn call(body: impl FnOnce() -> Result<()>) -> aclError {
    guard(body) as aclError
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

/// Defines a call of ACL that is another name for one of the runtime. Write each on one line, since
/// `tests/device_headers.rs` declares it in the header from that.
macro_rules! alias {
    ($name:ident($($parameter:ident: $type:ty),*) => $target:ident) => {
        pub extern "C" fn $name($($parameter: $type),*) -> aclError {
            $target($($parameter),*) as aclError
        }
    };
}
pub(super) use alias;
