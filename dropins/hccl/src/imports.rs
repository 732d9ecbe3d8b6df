//! What is used of `libruntime.so`. `cpu_stream.h` describes it.

use std::ffi::{c_char, c_void};

#[repr(C)]
pub struct CpuTask {
    pub size: usize,
    pub name: *const c_char,
    pub run: unsafe extern "C" fn(*mut c_void, *const c_void) -> i32,
    pub release: unsafe extern "C" fn(*mut c_void),
    pub user: *mut c_void,
    pub dropped: unsafe extern "C" fn(*mut c_void),
}

unsafe extern "C" {
    pub safe fn rtGetDeviceCount(count: &mut u32) -> i32;
    pub safe fn dist_cpu_last_error() -> *const c_char;
    pub safe fn dist_cpu_check_memory(
        address: *const c_void,
        bytes: usize,
        may_be_host: bool,
    ) -> i32;
    pub fn dist_cpu_stream_enqueue(stream: *mut c_void, task: &CpuTask) -> i32;
    pub fn dist_cpu_run_should_stop(run: *mut c_void) -> bool;
    pub fn dist_cpu_run_explain(run: *const c_void, reason: *const c_char);
    pub fn dist_cpu_report(call: *const c_char, code: i32, reason: *const c_char) -> i32;
}
