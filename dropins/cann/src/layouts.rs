//! Types and values, in their newest generation.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are the vendor's")]

use core::ffi::{c_char, c_void};

/// An `int32_t` in C. Some callers read the whole register, so it is returned zero-extended.
pub type rtError_t = u64;
pub type rtContext_t = *mut c_void;
/// NULL is the default stream of the current context.
pub type rtStream_t = *mut c_void;
pub type rtEvent_t = *mut c_void;
pub type rtNotify_t = *mut c_void;
pub type rtModel_t = *mut c_void;
pub type rtLabel_t = *mut c_void;
pub type rtMemType_t = u32;

pub const RT_ERROR_NONE: i32 = 0;

pub const RT_MEMORY_DEFAULT: u32 = 0;
pub const RT_MEMORY_HBM: u32 = 2;
pub const RT_MEMORY_DDR: u32 = 4;
pub const RT_MEMORY_SPM: u32 = 8;
pub const RT_MEMORY_POLICY_HUGE_PAGE_FIRST: u32 = 0x400;
pub const RT_MEMORY_POLICY_HUGE_PAGE_ONLY: u32 = 0x800;
pub const RT_MEMORY_POLICY_DEFAULT_PAGE_ONLY: u32 = 0x1000;

pub const RT_STREAM_DEFAULT: u32 = 0;
pub const RT_STREAM_PERSISTENT: u32 = 1;
pub const RT_STREAM_FORCE_COPY: u32 = 2;
/// A bind flag: the stream starts with its model. With any other it waits to be activated.
pub const RT_HEAD_STREAM: u32 = 0;
pub const RT_WAIT_ACTIVE_STREAM: u32 = 1;
pub const RT_INVALID_FLAG: u32 = 0x7FFF_FFFF;
/// An event flag: it may be waited for before it is recorded.
pub const RT_EVENT_WITH_FLAG: u32 = 1;
/// The same, and a capture records it as it is, so that a plain stream can signal the model.
pub const RT_EVENT_EXTERNAL: u32 = 0x20;
pub const RT_KERNEL_DEFAULT: u32 = 0;
pub const RT_KERNEL_DUMPFLAG: u32 = 2;

pub const RT_DEV_BINARY_MAGIC_ELF: u32 = 0x4355_4245;
pub const RT_DEV_BINARY_MAGIC_ELF_AICPU: u32 = 0x4141_5243;
pub const RT_DEV_BINARY_MAGIC_ELF_AIVEC: u32 = 0x4141_5246;
pub const RT_DEV_BINARY_MAGIC_ELF_AICUBE: u32 = 0x4149_4343;
/// What the oldest generation calls `RT_DEV_BINARY_MAGIC_ELF_AICUBE`.
pub const RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD: u32 = 0x4141_5247;
pub const RT_DEV_BINARY_MAGIC_PLAIN: u32 = 0xabce_ed50;
pub const RT_DEV_BINARY_MAGIC_PLAIN_AICPU: u32 = 0xabce_ed51;
pub const RT_DEV_BINARY_MAGIC_PLAIN_AIVEC: u32 = 0xabce_ed52;

pub const PROF_COMMANDHANDLE_TYPE_START: u32 = 1;
pub const PROF_COMMANDHANDLE_TYPE_STOP: u32 = 2;

#[repr(C)]
pub enum rtMemcpyKind_t {
    RT_MEMCPY_HOST_TO_HOST = 0,
    RT_MEMCPY_HOST_TO_DEVICE = 1,
    RT_MEMCPY_DEVICE_TO_HOST = 2,
    RT_MEMCPY_DEVICE_TO_DEVICE = 3,
    RT_MEMCPY_MANAGED = 4,
    /// Both sides are device addresses that hold the addresses to copy between.
    RT_MEMCPY_ADDR_DEVICE_TO_DEVICE = 5,
    RT_MEMCPY_HOST_TO_DEVICE_EX = 6,
    RT_MEMCPY_DEVICE_TO_HOST_EX = 7,
    RT_MEMCPY_DEFAULT = 8,
}

#[repr(C)]
pub enum rtCtxMode_t {
    RT_CTX_NORMAL_MODE = 0,
    RT_CTX_GEN_MODE = 1,
}

#[repr(C)]
pub enum rtFloatOverflowMode_t {
    RT_OVERFLOW_MODE_SATURATION = 0,
    RT_OVERFLOW_MODE_INFNAN = 1,
}

#[repr(C)]
pub enum rtLimitType_t {
    RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE = 1,
    RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE = 2,
}

#[repr(C)]
pub enum rtCondition_t {
    RT_EQUAL = 0,
    RT_NOT_EQUAL = 1,
    RT_GREATER = 2,
    RT_GREATER_OR_EQUAL = 3,
    RT_LESS = 4,
    RT_LESS_OR_EQUAL = 5,
}

#[repr(C)]
pub enum rtSwitchDataType_t {
    RT_SWITCH_INT32 = 0,
    RT_SWITCH_INT64 = 1,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct rtDevBinary_t {
    pub magic: u32,
    pub version: u32,
    pub data: *const c_void,
    pub length: u64,
}

/// The runtime points the slot at `addrOffset` of its copy of the arguments at `dataOffset`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rtHostInputInfo_t {
    pub addrOffset: u32,
    pub dataOffset: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct rtArgsEx_t {
    pub args: *mut c_void,
    pub hostInputInfoPtr: *mut rtHostInputInfo_t,
    pub argsSize: u32,
    pub tilingAddrOffset: u32,
    pub tilingDataOffset: u32,
    pub hostInputInfoNum: u16,
    pub hasTiling: u8,
    /// `args` is device memory, which the kernel reads in place.
    pub isNoNeedH2DCopy: u8,
    pub reserved: [u8; 8],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct rtTaskCfgInfo_t {
    pub qos: u8,
    pub partId: u8,
    /// 0 normal, 1 batch, 2 sync.
    pub schemMode: u8,
    pub reserved0: u8,
    /// The index of the first block.
    pub blockDimOffset: u32,
    pub dumpflag: u8,
    pub reserved1: [u8; 3],
    pub localMemorySize: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct rtArgsSizeInfo_t {
    pub infoAddr: *mut c_void,
    pub atomicIndex: u32,
}

/// A failed task. The oldest generation ends after `retcode`.
#[repr(C)]
pub struct rtExceptionInfo {
    pub taskid: u32,
    pub streamid: u32,
    pub tid: u32,
    pub deviceid: u32,
    pub retcode: u32,
    pub reserved0: [u32; 3],
    pub argsize: u32,
    pub argAddr: *mut c_void,
    pub sizeInfo: rtArgsSizeInfo_t,
    pub reserved1: [u8; 2048],
}

#[repr(C)]
pub struct rtProfCommandHandle_t {
    pub profSwitch: u64,
    pub profSwitchHi: u64,
    pub devNums: u32,
    pub devIdList: [u32; 64],
    pub modelId: u32,
    pub r#type: u32,
    pub cacheFlag: u32,
    pub commandHandleParams: [u8; 5136],
}

/// The room that a label takes in a table for `rtLabelListCpy`. Any size from 6 bytes works.
#[repr(C)]
pub struct rtLabelDevInfo {
    pub opaque: [u16; 10],
}

/// What a reporter is given for a task, with the type `MSPROF_REPORTER_REPORT`.
#[repr(C)]
pub struct ReporterData {
    pub tag: [c_char; 32],
    pub deviceId: i32,
    pub dataLen: usize,
    pub data: *mut u8,
}

pub const MSPROF_MODULE_RUNTIME: u32 = 4;
pub const MSPROF_REPORTER_REPORT: u32 = 0;
pub const MSPROF_REPORTER_INIT: u32 = 1;
pub const MSPROF_REPORTER_UNINIT: u32 = 2;

pub type rtTaskFailCallback = Option<unsafe extern "C" fn(info: *mut rtExceptionInfo)>;
pub type MsprofReporterCallback =
    Option<unsafe extern "C" fn(module: u32, kind: u32, data: *mut c_void, bytes: u32) -> i32>;
