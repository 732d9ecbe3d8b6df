//! Memory and copies.

use std::ffi::c_void;

use cann::*;

use super::Out;
use crate::api::guard;
use crate::error::{Result, error};
use crate::memory::{self, Source, allocate, free};
use crate::runtime::{runtime, start};
use crate::transfer::Transfer;

pub fn copy(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
) -> Result<Option<Transfer>> {
    Transfer::copy(to.expose_provenance(), room, from.expose_provenance(), bytes, kind)
}

pub fn fill(to: *mut c_void, room: usize, value: u32, bytes: usize) -> Result<Option<Transfer>> {
    Transfer::fill(to.expose_provenance(), room, value as u8, bytes)
}

/// Adds the copy of this `kind` that `make` gives to `stream`.
pub fn copy_on(
    stream: rtStream_t,
    kind: u32,
    make: impl FnOnce(u32) -> Result<Option<Transfer>>,
) -> Result<()> {
    let stream = runtime().own_stream(stream)?;
    let Some(copy) = make(kind)? else { return Ok(()) };
    let is_buffered = kind == rtMemcpyKind_t::RT_MEMCPY_HOST_TO_DEVICE_EX as u32;
    stream.transfer(if is_buffered { copy.staged()? } else { copy })
}

pub fn run_now(transfer: Option<Transfer>) -> Result<()> {
    transfer.map_or(Ok(()), |it| runtime().check_immediate_call().and_then(|()| it.run()))
}

/// Allocates device memory, aligned to 64, of any type. Older callers may omit `module`.
#[unsafe(no_mangle)]
pub extern "C" fn rtMalloc(
    out: Out<*mut c_void>,
    bytes: u64,
    _type: rtMemType_t,
    _module: u16,
) -> rtError_t {
    guard(|| {
        out.set_handle(|| allocate(bytes as usize, Source::Device, runtime().current()?.device))
    })
}

/// Frees memory, with or without a context. Copies that are queued keep it until they end.
#[unsafe(no_mangle)]
pub extern "C" fn rtFree(address: *mut c_void) -> rtError_t {
    guard(|| free(address.addr(), Source::Device))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtMemAllocManaged(
    out: Out<*mut c_void>,
    bytes: u64,
    _flags: u32,
    _module: u16,
) -> rtError_t {
    guard(|| {
        out.set_handle(|| allocate(bytes as usize, Source::Managed, runtime().current()?.device))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtMemFreeManaged(address: *mut c_void) -> rtError_t {
    guard(|| free(address.addr(), Source::Managed))
}

/// Allocates host memory that kernels can reach. It outlives a reset.
#[unsafe(no_mangle)]
pub extern "C" fn rtMallocHost(out: Out<*mut c_void>, bytes: u64, _module: u16) -> rtError_t {
    guard(|| out.set_handle(|| start().and_then(|_| allocate(bytes as usize, Source::Host, 0))))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtFreeHost(address: *mut c_void) -> rtError_t {
    guard(|| free(address.addr(), Source::Host))
}

/// Gives the free and the total bytes of the memory that all devices share.
#[unsafe(no_mangle)]
pub extern "C" fn rtMemGetInfo(free: Out<usize>, total: Out<usize>) -> rtError_t {
    guard(|| {
        let (unused, all) = runtime().current().and_then(|_| memory::usage())?;
        free.set(unused as usize)?;
        total.set(all as usize)
    })
}

/// Copies now, with an `rtMemcpyKind_t`, and waits for no stream. The direction is found from the
/// addresses. Device memory must lie in one live allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtMemcpy(
    to: *mut c_void,
    room: u64,
    from: *const c_void,
    bytes: u64,
    kind: u32,
) -> rtError_t {
    guard(|| run_now(copy(to, room as usize, from, bytes as usize, kind)?))
}

/// The same as a task of `stream`. With host memory that is not pinned, it synchronises the stream
/// and has copied when it returns. `RT_MEMCPY_HOST_TO_DEVICE_EX` reads its source at once, and does
/// not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtMemcpyAsync(
    to: *mut c_void,
    room: u64,
    from: *const c_void,
    bytes: u64,
    kind: u32,
    stream: rtStream_t,
) -> rtError_t {
    guard(|| copy_on(stream, kind, |kind| copy(to, room as usize, from, bytes as usize, kind)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtMemset(to: *mut c_void, room: u64, value: u32, bytes: u64) -> rtError_t {
    guard(|| run_now(fill(to, room as usize, value, bytes as usize)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtMemsetAsync(
    to: *mut c_void,
    room: u64,
    value: u32,
    bytes: u64,
    stream: rtStream_t,
) -> rtError_t {
    guard(|| {
        runtime().own_stream(stream)?.transfer(fill(to, room as usize, value, bytes as usize)?)
    })
}

/// Not supported. Callers look for it to learn the layout of `rtTaskCfgInfo_t`.
#[unsafe(no_mangle)]
pub extern "C" fn rtMemcpyAsyncPtrV2(
    _descriptor: *mut c_void,
    _room: u64,
    _bytes: u64,
    _kind: u32,
    _stream: rtStream_t,
    _config: *const rtTaskCfgInfo_t,
) -> rtError_t {
    guard(|| Err(error!(FEATURE_NOT_SUPPORT, "copies by descriptor are not supported")))
}
