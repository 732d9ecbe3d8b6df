//! What is used of `distworker.h` and `cpu_stream.h`, which describe it.

use std::ffi::{c_char, c_void};

/// A `DistPattern`.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Scatter,
    AllToAll,
    Barrier,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Part {
    pub offset: u64,
    pub count: u64,
}

#[repr(C)]
pub struct Collective {
    pub size: usize,
    pub pattern: Pattern,
    pub dtype: i32,
    pub op: i32,
    pub root: u32,
    pub count: u64,
    pub send: *const c_void,
    pub recv: *mut c_void,
    pub send_parts: *const Part,
    pub recv_parts: *const Part,
}

#[repr(C)]
pub struct Wait {
    pub size: usize,
    pub timeout_ms: u64,
    pub should_stop: unsafe extern "C" fn(*const c_void) -> bool,
    pub user: *const c_void,
}

#[repr(C)]
pub struct Transfer {
    pub buffer: *mut c_void,
    pub count: u64,
    pub dtype: i32,
    pub peer: u32,
    pub is_send: bool,
}

#[repr(C)]
pub struct CpuTask {
    pub size: usize,
    pub name: *const c_char,
    pub run: unsafe extern "C" fn(*mut c_void, *const c_void) -> i32,
    pub release: unsafe extern "C" fn(*mut c_void),
    pub user: *mut c_void,
}

pub const MAX_RANKS: u32 = 1024;
pub const MAX_TRANSFERS: u32 = 65536;

unsafe extern "C" {
    pub safe fn dist_last_error() -> *const c_char;
    pub fn dist_comm_join(
        name: *const c_char,
        rank: u32,
        size: u32,
        timeout_ms: u64,
        out: &mut *mut c_void,
    ) -> i32;
    pub fn dist_comm_destroy(comm: *mut c_void);
    pub fn dist_comm_run(comm: *mut c_void, collective: &Collective, wait: &Wait) -> i32;
    pub fn dist_comm_exchange(
        comm: *mut c_void,
        transfers: *const Transfer,
        count: usize,
        wait: &Wait,
    ) -> i32;

    pub safe fn rtGetDeviceCount(count: &mut u32) -> i32;
    pub safe fn dist_cpu_last_error() -> *const c_char;
    pub safe fn dist_cpu_check_memory(
        address: *const c_void,
        bytes: usize,
        may_be_host: bool,
    ) -> i32;
    pub fn dist_cpu_stream_enqueue(stream: *mut c_void, task: &CpuTask) -> i32;
    pub fn dist_cpu_run_should_stop(run: *const c_void) -> bool;
    pub fn dist_cpu_run_explain(run: *const c_void, reason: *const c_char);
    pub fn dist_cpu_report(call: *const c_char, code: i32, reason: *const c_char) -> i32;
}
