//! The C API of `libdistworker.so.0`, for Rust. Its types and limits are defined here, and their
//! comments become `distworker.h`. Enums arrive from C as integers, which the library checks.
//!
//! The library defines the functions, in `src/ffi`. The drop-in libraries and the Python module
//! import this crate as `sys` and call them through the shared library, so a process has one engine.

#![allow(non_camel_case_types, reason = "the names are C's")]

mod arg;
mod call;
mod chip;
mod collective;
mod device;
mod device_memory;
/// cbindgen:ignore
mod functions;
mod graph;
mod hosts;
/// cbindgen:ignore
pub mod launcher;
pub mod limits;
mod loops;
mod reduction;
mod shape;
mod status;
mod task;
mod token;
mod worker;

use std::ffi::{CStr, c_void};

pub use self::{
    arg::*, call::*, chip::*, collective::*, device::*, device_memory::*, functions::*,
};
pub use self::{graph::*, hosts::*, loops::*, reduction::*, shape::*, status::*, task::*};
pub use self::{token::*, worker::*};

/// A `DistWorker *`, `DistGraph *`, `DistComm *` or `DistDevice *`.
pub type Handle = *mut c_void;

/// Implements `Default` for structs that begin with `size`: all other fields are zero.
macro_rules! sized {
    ($($name:ident)+) => {$(
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: zero is a value of every field of such a struct.
                Self { size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
            }
        }
    )+};
}
sized!(DistCollective DistCommConfig DistCommWait DistCounters DistCourier);
sized!(DistDeviceBufferConfig DistDeviceConfig DistDeviceFault DistDeviceInfo DistHcclLoad);
sized!(DistHcclTaskConfig DistHostInfo DistJobConfig DistKernelInfo DistKernelTask DistLaunch);
sized!(DistDeviceHooks DistDeviceMemory DistToken DistLoop DistReduction);
sized!(DistMailbox DistPtoFiles DistTask DistWorkerConfig);

/// This thread's last failure, in words.
#[cold]
#[inline] // So that a program that embeds the engine without its C API gets no reference to it.
pub fn last_error() -> String {
    // SAFETY: the text is never null, and stays until this thread's next failure.
    unsafe { CStr::from_ptr(dist_last_error()) }.to_string_lossy().into_owned()
}
