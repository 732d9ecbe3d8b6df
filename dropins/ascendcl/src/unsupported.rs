//! What programs link to for options that the CPU device lacks.

use std::ffi::{c_char, c_void};

use crate::refuse;
use crate::types::*;

fn unsupported(call: &str) -> aclError {
    refuse(call, cann::code::FEATURE_NOT_SUPPORT, "the CPU device does not support it")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtReserveMemAddress(
    _out: *mut *mut c_void,
    _bytes: usize,
    _alignment: usize,
    _wanted: *mut c_void,
    _flags: u64,
) -> aclError {
    unsupported("aclrtReserveMemAddress")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtReleaseMemAddress(_address: *mut c_void) -> aclError {
    unsupported("aclrtReleaseMemAddress")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocPhysical(
    _handle: *mut aclrtDrvMemHandle,
    _bytes: usize,
    _properties: *const aclrtPhysicalMemProp,
    _flags: u64,
) -> aclError {
    unsupported("aclrtMallocPhysical")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtFreePhysical(_handle: aclrtDrvMemHandle) -> aclError {
    unsupported("aclrtFreePhysical")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMapMem(
    _address: *mut c_void,
    _bytes: usize,
    _offset: usize,
    _handle: aclrtDrvMemHandle,
    _flags: u64,
) -> aclError {
    unsupported("aclrtMapMem")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtUnmapMem(_address: *mut c_void) -> aclError {
    unsupported("aclrtUnmapMem")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMemGetAllocationGranularity(
    _properties: *mut aclrtPhysicalMemProp,
    _option: u32,
    _granularity: *mut usize,
) -> aclError {
    unsupported("aclrtMemGetAllocationGranularity")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofInit(_path: *const c_char, _length: usize) -> aclError {
    unsupported("aclprofInit")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofStart(_config: *const aclprofConfig) -> aclError {
    unsupported("aclprofStart")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofStop(_config: *const aclprofConfig) -> aclError {
    unsupported("aclprofStop")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofDestroyConfig(_config: *const aclprofConfig) -> aclError {
    unsupported("aclprofDestroyConfig")
}

/// Not supported.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofFinalize() -> aclError {
    unsupported("aclprofFinalize")
}

/// Not supported: it gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn aclprofCreateConfig(
    _devices: *mut u32,
    _count: u32,
    _metrics: u32,
    _events: *mut aclprofAicoreEvents,
    _types: u64,
) -> *mut aclprofConfig {
    unsupported("aclprofCreateConfig");
    std::ptr::null_mut()
}
