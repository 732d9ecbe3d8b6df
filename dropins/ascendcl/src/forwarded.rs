//! The calls that are the runtime's under another name.

use std::ffi::c_void;

use crate::types::*;

#[allow(unused_doc_comments, reason = "it is for cbindgen")]
/// cbindgen:ignore
unsafe extern "C" {
    fn rtGetDeviceCount(count: *mut u32) -> aclError;
    fn rtSetDevice(device: i32) -> aclError;
    fn rtGetDevice(device: *mut i32) -> aclError;
    fn rtDeviceReset(device: i32) -> aclError;
    fn rtDeviceSynchronize() -> aclError;
    fn rtSetDeviceSatMode(mode: u32) -> aclError;
    fn rtCtxCreate(context: *mut aclrtContext, mode: u32, device: i32) -> aclError;
    fn rtCtxDestroy(context: aclrtContext) -> aclError;
    fn rtCtxSetCurrent(context: aclrtContext) -> aclError;
    fn rtCtxGetCurrent(context: *mut aclrtContext) -> aclError;
    fn rtFree(address: *mut c_void) -> aclError;
    fn rtMallocHost(out: *mut *mut c_void, bytes: usize, module: u16) -> aclError;
    fn rtFreeHost(address: *mut c_void) -> aclError;
    fn rtMemset(to: *mut c_void, room: usize, value: i32, bytes: usize) -> aclError;
    fn rtMemsetAsync(
        to: *mut c_void,
        room: usize,
        value: i32,
        bytes: usize,
        stream: aclrtStream,
    ) -> aclError;
    fn rtMemGetInfo(free: *mut usize, total: *mut usize) -> aclError;
    fn rtStreamCreate(stream: *mut aclrtStream, priority: i32) -> aclError;
    fn rtStreamDestroy(stream: aclrtStream) -> aclError;
    fn rtStreamDestroyForce(stream: aclrtStream) -> aclError;
    fn rtStreamSynchronize(stream: aclrtStream) -> aclError;
    fn rtStreamSynchronizeWithTimeout(stream: aclrtStream, timeout_ms: i32) -> aclError;
    fn rtStreamSetMode(stream: aclrtStream, mode: u64) -> aclError;
    fn rtEventCreate(event: *mut aclrtEvent) -> aclError;
    fn rtEventCreateWithFlag(event: *mut aclrtEvent, flags: u32) -> aclError;
    fn rtEventDestroy(event: aclrtEvent) -> aclError;
    fn rtEventRecord(event: aclrtEvent, stream: aclrtStream) -> aclError;
    fn rtEventReset(event: aclrtEvent, stream: aclrtStream) -> aclError;
    fn rtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
    fn rtEventSynchronize(event: aclrtEvent) -> aclError;
    fn rtEventElapsedTime(ms: *mut f32, start: aclrtEvent, end: aclrtEvent) -> aclError;
}

/// As `rtGetDeviceCount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetDeviceCount(count: *mut u32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtGetDeviceCount(count) }
}

/// As `rtSetDevice`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSetDevice(device: i32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtSetDevice(device) }
}

/// As `rtGetDevice`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetDevice(device: *mut i32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtGetDevice(device) }
}

/// As `rtDeviceReset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtResetDevice(device: i32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtDeviceReset(device) }
}

/// As `rtDeviceSynchronize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSynchronizeDevice() -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtDeviceSynchronize() }
}

/// As `rtSetDeviceSatMode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSetDeviceSatMode(mode: u32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtSetDeviceSatMode(mode) }
}

/// As `rtCtxCreate`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateContext(context: *mut aclrtContext, device: i32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtCtxCreate(context, 0, device) }
}

/// As `rtCtxDestroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtDestroyContext(context: aclrtContext) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtCtxDestroy(context) }
}

/// As `rtCtxSetCurrent`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSetCurrentContext(context: aclrtContext) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtCtxSetCurrent(context) }
}

/// As `rtCtxGetCurrent`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtCtxGetCurrent(context) }
}

/// As `rtFree`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtFree(address: *mut c_void) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtFree(address) }
}

/// As `rtMallocHost`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMallocHost(out: *mut *mut c_void, bytes: usize) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtMallocHost(out, bytes, 0) }
}

/// As `rtFreeHost`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtFreeHost(address: *mut c_void) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtFreeHost(address) }
}

/// As `rtMemset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemset(
    to: *mut c_void,
    room: usize,
    value: i32,
    bytes: usize,
) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtMemset(to, room, value, bytes) }
}

/// As `rtMemsetAsync`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemsetAsync(
    to: *mut c_void,
    room: usize,
    value: i32,
    bytes: usize,
    stream: aclrtStream,
) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtMemsetAsync(to, room, value, bytes, stream) }
}

/// As `rtMemGetInfo`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetMemInfo(
    _attribute: u32,
    free: *mut usize,
    total: *mut usize,
) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtMemGetInfo(free, total) }
}

/// As `rtStreamCreate`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamCreate(stream, 0) }
}

/// As `rtStreamDestroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtDestroyStream(stream: aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamDestroy(stream) }
}

/// As `rtStreamDestroyForce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtDestroyStreamForce(stream: aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamDestroyForce(stream) }
}

/// As `rtStreamSynchronize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamSynchronize(stream) }
}

/// As `rtStreamSynchronizeWithTimeout`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSynchronizeStreamWithTimeout(
    stream: aclrtStream,
    timeout_ms: i32,
) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamSynchronizeWithTimeout(stream, timeout_ms) }
}

/// As `rtStreamSetMode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSetStreamFailureMode(stream: aclrtStream, mode: u64) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamSetMode(stream, mode) }
}

/// As `rtEventCreate`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateEvent(event: *mut aclrtEvent) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventCreate(event) }
}

/// As `rtEventCreateWithFlag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateEventWithFlag(event: *mut aclrtEvent, flags: u32) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventCreateWithFlag(event, flags) }
}

/// As `rtEventDestroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtDestroyEvent(event: aclrtEvent) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventDestroy(event) }
}

/// As `rtEventRecord`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventRecord(event, stream) }
}

/// As `rtEventReset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtResetEvent(event: aclrtEvent, stream: aclrtStream) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventReset(event, stream) }
}

/// As `rtStreamWaitEvent`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtStreamWaitEvent(stream, event) }
}

/// As `rtEventSynchronize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventSynchronize(event) }
}

/// As `rtEventElapsedTime`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtEventElapsedTime(
    ms: *mut f32,
    start: aclrtEvent,
    end: aclrtEvent,
) -> aclError {
    // SAFETY: the two have the same contract.
    unsafe { rtEventElapsedTime(ms, start, end) }
}
