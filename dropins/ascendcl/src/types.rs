//! The types and values of `acl/acl.h`.

#![allow(dead_code, reason = "they are here for the header")]
#![allow(clippy::enum_variant_names, reason = "the names are the vendor's")]

use std::ffi::c_void;

/// `ACL_SUCCESS`, or an `ACL_ERROR_` code.
pub type aclError = i32;
pub type aclrtContext = *mut c_void;
/// NULL is the default stream of the current context.
pub type aclrtStream = *mut c_void;
pub type aclrtEvent = *mut c_void;
pub type aclrtDrvMemHandle = *mut c_void;

pub struct aclprofConfig;
pub struct aclprofAicoreEvents;

pub const ACL_SUCCESS: i32 = 0;
pub const ACL_ERROR_NONE: i32 = 0;
pub const ACL_ERROR_INVALID_PARAM: i32 = 100_000;
pub const ACL_ERROR_REPEAT_INITIALIZE: i32 = 100_002;
pub const ACL_ERROR_INVALID_FILE: i32 = 100_003;
pub const ACL_ERROR_REPEAT_FINALIZE: i32 = 100_037;

/// The event may be waited for before it is recorded.
pub const ACL_EVENT_SYNC: u32 = 1;
pub const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;
pub const ACL_EVENT_TIME_LINE: u32 = 8;
pub const ACL_CONTINUE_ON_FAILURE: u32 = 0;
pub const ACL_STOP_ON_FAILURE: u32 = 1;

pub const ACL_PROF_ACL_API: u32 = 0x1;
pub const ACL_PROF_TASK_TIME: u32 = 0x2;
pub const ACL_PROF_AICORE_METRICS: u32 = 0x4;
pub const ACL_PROF_AICPU: u32 = 0x8;
pub const ACL_PROF_L2CACHE: u32 = 0x10;
pub const ACL_PROF_HCCL_TRACE: u32 = 0x20;
pub const ACL_PROF_TRAINING_TRACE: u32 = 0x40;
pub const ACL_PROF_MSPROFTX: u32 = 0x80;
pub const ACL_PROF_RUNTIME_API: u32 = 0x100;

#[repr(C)]
pub enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_HOST = 0,
    ACL_MEMCPY_HOST_TO_DEVICE = 1,
    ACL_MEMCPY_DEVICE_TO_HOST = 2,
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
    ACL_MEMCPY_DEFAULT = 4,
}

#[repr(C)]
pub enum aclrtMemMallocPolicy {
    ACL_MEM_MALLOC_HUGE_FIRST = 0,
    ACL_MEM_MALLOC_HUGE_ONLY = 1,
    ACL_MEM_MALLOC_NORMAL_ONLY = 2,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
    ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
    ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
    ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
    ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
}

#[repr(C)]
pub enum aclrtFloatOverflowMode {
    ACL_RT_OVERFLOW_MODE_SATURATION = 0,
    ACL_RT_OVERFLOW_MODE_INFNAN = 1,
    ACL_RT_OVERFLOW_MODE_UNDEF = 2,
}

#[repr(C)]
pub enum aclrtMemAttr {
    ACL_DDR_MEM = 0,
    ACL_HBM_MEM = 1,
    ACL_DDR_MEM_HUGE = 2,
    ACL_DDR_MEM_NORMAL = 3,
    ACL_HBM_MEM_HUGE = 4,
    ACL_HBM_MEM_NORMAL = 5,
}

#[repr(C)]
pub enum aclrtMemHandleType {
    ACL_MEM_HANDLE_TYPE_NONE = 0,
}

#[repr(C)]
pub enum aclrtMemAllocationType {
    ACL_MEM_ALLOCATION_TYPE_PINNED = 0,
}

#[repr(C)]
pub enum aclrtMemLocationType {
    ACL_MEM_LOCATION_TYPE_HOST = 0,
    ACL_MEM_LOCATION_TYPE_DEVICE = 1,
}

#[repr(C)]
pub enum aclrtMemGranularityOptions {
    ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
    ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
}

#[repr(C)]
pub enum aclprofAicoreMetrics {
    ACL_AICORE_ARITHMETIC_UTILIZATION = 0,
    ACL_AICORE_PIPE_UTILIZATION = 1,
    ACL_AICORE_NONE = 0xFF,
}

#[repr(C)]
pub struct aclrtMemLocation {
    pub id: u32,
    pub r#type: aclrtMemLocationType,
}

#[repr(C)]
pub struct aclrtPhysicalMemProp {
    pub handleType: aclrtMemHandleType,
    pub allocationType: aclrtMemAllocationType,
    pub memAttr: aclrtMemAttr,
    pub location: aclrtMemLocation,
    pub reserve: u64,
}
