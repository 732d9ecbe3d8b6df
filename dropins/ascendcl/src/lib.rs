//! Ascend's `libascendcl.so` on the CPU device. All state is in `libruntime.so`, so streams and
//! events can be passed between the two. The comments on the exports become `acl/acl.h`.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are the vendor's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod forwarded;
mod types;
mod unsupported;

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use types::*;

#[allow(unused_doc_comments, reason = "it is for cbindgen")]
/// cbindgen:ignore
unsafe extern "C" {
    fn dist_cpu_report(call: *const c_char, code: i32, reason: *const c_char) -> i32;
    safe fn dist_cpu_last_error() -> *const c_char;
    fn rtGetDeviceCount(count: *mut u32) -> aclError;
    fn rtGetSocVersion(name: *mut c_char, room: u32) -> aclError;
    fn rtMalloc(out: *mut *mut c_void, bytes: usize, kind: u32, module: u16) -> aclError;
    fn rtMemcpy(
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        bytes: usize,
        kind: u32,
    ) -> aclError;
    fn rtMemcpyAsync(
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        bytes: usize,
        kind: u32,
        stream: aclrtStream,
    ) -> aclError;
}

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

fn refuse(call: &str, code: aclError, reason: &str) -> aclError {
    let [call, reason] = [call, reason].map(|text| CString::new(text).unwrap_or_default());
    // SAFETY: both are C strings.
    unsafe { dist_cpu_report(call.as_ptr(), code, reason.as_ptr()) }
}

/// Runs `copy` with the runtime's word for an `aclrtMemcpyKind`.
fn with_kind(call: &str, kind: u32, copy: impl FnOnce(u32) -> aclError) -> aclError {
    match kind {
        0..=3 => copy(kind),
        4 => copy(cann::rtMemcpyKind_t::RT_MEMCPY_DEFAULT as u32),
        _ => refuse(call, ACL_ERROR_INVALID_PARAM, &format!("{kind} is no aclrtMemcpyKind")),
    }
}

/// Checks the settings. `config` may be NULL or empty; a file must exist, and has no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclInit(config: *const c_char) -> aclError {
    // SAFETY: the caller passes null or a C string.
    let path = if config.is_null() { c"" } else { unsafe { CStr::from_ptr(config) } };
    if !path.is_empty()
        && let Err(cause) = std::fs::File::open(OsStr::from_bytes(path.to_bytes()))
    {
        return refuse(
            "aclInit",
            ACL_ERROR_INVALID_FILE,
            &format!("cannot open {path:?}: {cause}"),
        );
    }
    // SAFETY: the place is live.
    match unsafe { rtGetDeviceCount(&mut 0) } {
        ACL_SUCCESS if IS_INITIALISED.swap(true, Relaxed) => {
            refuse("aclInit", ACL_ERROR_REPEAT_INITIALIZE, "it has been called already")
        }
        code => code,
    }
}

/// Undoes `aclInit`. Devices are released by `aclrtResetDevice`.
#[unsafe(no_mangle)]
pub extern "C" fn aclFinalize() -> aclError {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    // A first call needs no `aclInit`, as on the device.
    match IS_INITIALISED.swap(false, Relaxed) | !HAS_RUN.swap(true, Relaxed) {
        true => ACL_SUCCESS,
        false => refuse("aclFinalize", ACL_ERROR_REPEAT_FINALIZE, "it has been called already"),
    }
}

/// The reason for this thread's last error. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    dist_cpu_last_error()
}

/// As `rtGetSocVersion`. Never NULL: it is empty if the settings are bad.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetSocName() -> *const c_char {
    static NAME: LazyLock<[c_char; 64]> = LazyLock::new(|| {
        let mut name = [0; 64];
        // SAFETY: the room is as stated.
        unsafe { rtGetSocVersion(name.as_mut_ptr(), 64) };
        name
    });
    NAME.as_ptr()
}

/// As `rtMalloc`. The `aclrtMemMallocPolicy` has no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMalloc(out: *mut *mut c_void, bytes: usize, policy: u32) -> aclError {
    // The bits above the policy are hints.
    if policy & 0xff > 7 {
        let reason = format!("{policy} is no aclrtMemMallocPolicy");
        return refuse("aclrtMalloc", ACL_ERROR_INVALID_PARAM, &reason);
    }
    // SAFETY: the two have the same contract.
    unsafe { rtMalloc(out, bytes, cann::RT_MEMORY_HBM, 0) }
}

/// As `rtMemcpy`, with an `aclrtMemcpyKind`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
) -> aclError {
    // SAFETY: the two have the same contract.
    with_kind("aclrtMemcpy", kind, |kind| unsafe { rtMemcpy(to, room, from, bytes, kind) })
}

/// As `rtMemcpyAsync`, with an `aclrtMemcpyKind`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpyAsync(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
    stream: aclrtStream,
) -> aclError {
    // SAFETY: the two have the same contract.
    with_kind("aclrtMemcpyAsync", kind, |kind| unsafe {
        rtMemcpyAsync(to, room, from, bytes, kind, stream)
    })
}
