//! The types and values of `acl/acl.h`.

#![allow(dead_code, reason = "many are here only for the header")]
#![allow(non_camel_case_types, clippy::enum_variant_names, reason = "the names are the vendor's")]

use std::ffi::{c_char, c_void};

use crate::api::args::{Enum, Out, c_enums};

/// `ACL_SUCCESS`, or an `ACL_ERROR_` code.
pub type aclError = i32;
pub type aclrtContext = *mut c_void;
/// NULL is the default stream of the current context.
pub type aclrtStream = *mut c_void;
pub type aclrtEvent = *mut c_void;
pub type aclrtDrvMemHandle = *mut c_void;
pub type aclrtNotify = *mut c_void;
pub type aclrtLabel = *mut c_void;
pub type aclrtLabelList = *mut c_void;
pub type aclmdlRI = *mut c_void;
pub type aclmdlRICondHandle = *mut c_void;
pub type aclrtTaskGrp = *mut c_void;
pub type aclrtAllocatorDesc = *mut c_void;
pub type aclrtAllocator = *mut c_void;
pub type aclrtAllocatorBlock = *mut c_void;
pub type aclrtAllocatorAddr = *mut c_void;
pub type aclFloat16 = u16;

pub struct aclrtExceptionInfo;
pub struct aclrtUtilizationExtendInfo;
pub struct acltdtDataItem;
pub struct acltdtDataset;
pub struct acltdtChannelHandle;
pub struct acltdtQueueAttr;
pub struct acltdtQueueRoute;
pub struct acltdtQueueRouteList;
pub struct acltdtQueueRouteQueryInfo;
pub struct aclprofStepInfo;
pub struct aclprofConfig;
pub struct aclprofAicoreEvents;

pub const ACL_SUCCESS: i32 = 0;
pub const ACL_ERROR_NONE: i32 = 0;
pub const ACL_ERROR_INVALID_PARAM: i32 = 100_000;
pub const ACL_ERROR_REPEAT_INITIALIZE: i32 = 100_002;
pub const ACL_ERROR_INVALID_FILE: i32 = 100_003;
pub const ACL_ERROR_REPEAT_FINALIZE: i32 = 100_037;
pub const ACL_ERROR_PARSE_FILE: i32 = 100_006;
pub const ACL_ERROR_INVALID_QUEUE_ID: i32 = 100_032;
pub const ACL_ERROR_PROF_ALREADY_RUN: i32 = 100_042;
pub const ACL_ERROR_PROF_NOT_RUN: i32 = 100_043;
pub const ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED: i32 = 507_910;
pub const ACL_ERROR_HOST_MEMORY_NOT_REGISTERED: i32 = 507_911;
// The CPU device gives none of these, but programs return them and compare with them.
pub const ACL_ERROR_UNINITIALIZE: i32 = 100_001;
pub const ACL_ERROR_BAD_ALLOC: i32 = 200_000;
pub const ACL_ERROR_API_NOT_SUPPORT: i32 = 200_001;
pub const ACL_ERROR_INVALID_DEVICE: i32 = 200_002;
pub const ACL_ERROR_FEATURE_UNSUPPORTED: i32 = 200_006;
pub const ACL_ERROR_INTERNAL_ERROR: i32 = 500_000;
pub const ACL_ERROR_FAILURE: i32 = 500_001;

/// The event may be waited for before it is recorded.
pub const ACL_EVENT_SYNC: u32 = 1;
pub const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;
pub const ACL_EVENT_TIME_LINE: u32 = 8;
pub const ACL_EVENT_DEVICE_USE_ONLY: u32 = 0x10;
pub const ACL_EVENT_EXTERNAL: u32 = 0x20;
pub const ACL_EVENT_IPC: u32 = 0x40;
pub const ACL_EVENT_RECORD_DEFAULT: u32 = 0;
pub const ACL_EVENT_RECORD_EXTERNAL: u32 = 1;
pub const ACL_EVENT_WAIT_DEFAULT: u32 = 0;
pub const ACL_EVENT_WAIT_EXTERNAL: u32 = 1;
pub const ACL_IPC_EVENT_HANDLE_SIZE: usize = 64;

pub const ACL_STREAM_FAST_LAUNCH: u32 = 1;
pub const ACL_STREAM_FAST_SYNC: u32 = 2;
pub const ACL_STREAM_PERSISTENT: u32 = 4;
pub const ACL_STREAM_HUGE: u32 = 8;
pub const ACL_STREAM_CPU_SCHEDULE: u32 = 0x10;
pub const ACL_STREAM_DEVICE_USE_ONLY: u32 = 0x20;
pub const ACL_STREAM_WAIT_VALUE_GEQ: u32 = 0;
pub const ACL_STREAM_WAIT_VALUE_EQ: u32 = 1;
pub const ACL_STREAM_WAIT_VALUE_AND: u32 = 2;
pub const ACL_STREAM_WAIT_VALUE_NOR: u32 = 3;
pub const ACL_MODEL_STREAM_FLAG_HEAD: u32 = 0;
pub const ACL_MODEL_STREAM_FLAG_DEFAULT: u32 = 0x7FFF_FFFF;
pub const ACL_CONTINUE_ON_FAILURE: u32 = 0;
pub const ACL_STOP_ON_FAILURE: u32 = 1;

pub const ACL_HOST_REG_MAPPED: u32 = 2;
pub const ACL_HOST_REG_PINNED: u32 = 0x1000_0000;
pub const ACL_RT_MEM_ATTACH_GLOBAL: u32 = 1;
pub const ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT: u32 = 0;
pub const ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION: u32 = 1;
pub const ACL_RT_IPC_MEM_IMPORT_FLAG_DEFAULT: u32 = 0;
pub const ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS: u32 = 1;
pub const ACL_RT_VMM_EXPORT_FLAG_DEFAULT: u32 = 0;
pub const ACL_RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION: u32 = 1;

pub const ACL_DEV_FEATURE_NOT_SUPPORT: i32 = 0;
pub const ACL_DEV_FEATURE_SUPPORT: i32 = 1;
pub const ACL_PKG_VERSION_MAX_SIZE: usize = 128;
pub const ACL_PKG_VERSION_PARTS_MAX_SIZE: usize = 64;

pub const ACL_PROF_ACL_API: u32 = 0x1;
pub const ACL_PROF_TASK_TIME: u32 = 0x2;
pub const ACL_PROF_AICORE_METRICS: u32 = 0x4;
pub const ACL_PROF_AICPU: u32 = 0x8;
pub const ACL_PROF_L2CACHE: u32 = 0x10;
pub const ACL_PROF_HCCL_TRACE: u32 = 0x20;
pub const ACL_PROF_TRAINING_TRACE: u32 = 0x40;
pub const ACL_PROF_MSPROFTX: u32 = 0x80;
pub const ACL_PROF_RUNTIME_API: u32 = 0x100;

c_enums! {
    pub enum aclrtMemcpyKind {
        ACL_MEMCPY_HOST_TO_HOST = 0,
        ACL_MEMCPY_HOST_TO_DEVICE = 1,
        ACL_MEMCPY_DEVICE_TO_HOST = 2,
        ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
        ACL_MEMCPY_DEFAULT = 4,
        ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE = 5,
        ACL_MEMCPY_INNER_DEVICE_TO_DEVICE = 6,
        ACL_MEMCPY_INTER_DEVICE_TO_DEVICE = 7,
    }

    pub enum aclrtMemMallocPolicy {
        ACL_MEM_MALLOC_HUGE_FIRST = 0,
        ACL_MEM_MALLOC_HUGE_ONLY = 1,
        ACL_MEM_MALLOC_NORMAL_ONLY = 2,
        ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
        ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
        ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
        ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
        ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
        ACL_MEM_TYPE_LOW_BAND_WIDTH = 0x100,
        ACL_MEM_TYPE_HIGH_BAND_WIDTH = 0x1000,
    }

    pub enum aclrtFloatOverflowMode {
        ACL_RT_OVERFLOW_MODE_SATURATION = 0,
        ACL_RT_OVERFLOW_MODE_INFNAN = 1,
        ACL_RT_OVERFLOW_MODE_UNDEF = 2,
    }

    pub enum aclrtMemAttr {
        ACL_DDR_MEM = 0,
        ACL_HBM_MEM = 1,
        ACL_DDR_MEM_HUGE = 2,
        ACL_DDR_MEM_NORMAL = 3,
        ACL_HBM_MEM_HUGE = 4,
        ACL_HBM_MEM_NORMAL = 5,
        ACL_DDR_MEM_P2P_HUGE = 6,
        ACL_DDR_MEM_P2P_NORMAL = 7,
        ACL_HBM_MEM_P2P_HUGE = 8,
        ACL_HBM_MEM_P2P_NORMAL = 9,
        ACL_HBM_MEM_HUGE1G = 10,
        ACL_HBM_MEM_P2P_HUGE1G = 11,
        ACL_MEM_NORMAL = 12,
        ACL_MEM_HUGE = 13,
        ACL_MEM_HUGE1G = 14,
        ACL_MEM_P2P_NORMAL = 15,
        ACL_MEM_P2P_HUGE = 16,
        ACL_MEM_P2P_HUGE1G = 17,
    }

    pub enum aclrtMemHandleType {
        ACL_MEM_HANDLE_TYPE_NONE = 0,
    }

    pub enum aclrtMemAllocationType {
        ACL_MEM_ALLOCATION_TYPE_PINNED = 0,
    }

    pub enum aclrtMemLocationType {
        ACL_MEM_LOCATION_TYPE_HOST = 0,
        ACL_MEM_LOCATION_TYPE_DEVICE = 1,
        ACL_MEM_LOCATION_TYPE_UNREGISTERED = 2,
        ACL_MEM_LOCATION_TYPE_MANAGED = 3,
        ACL_MEM_LOCATION_TYPE_HOST_NUMA = 4,
    }

    pub enum aclrtMemGranularityOptions {
        ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
        ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
    }

    pub enum aclprofAicoreMetrics {
        ACL_AICORE_ARITHMETIC_UTILIZATION = 0,
        ACL_AICORE_PIPE_UTILIZATION = 1,
        ACL_AICORE_MEMORY_BANDWIDTH = 2,
        ACL_AICORE_L0B_AND_WIDTH = 3,
        ACL_AICORE_RESOURCE_CONFLICT_RATIO = 4,
        ACL_AICORE_MEMORY_UB = 5,
        ACL_AICORE_L2_CACHE = 6,
        ACL_AICORE_PIPE_EXECUTE_UTILIZATION = 7,
        ACL_AICORE_MEMORY_ACCESS = 8,
        ACL_AICORE_NONE = 0xFF,
    }

    pub enum aclDataType {
        ACL_DT_UNDEFINED = -1,
        ACL_FLOAT = 0,
        ACL_FLOAT16 = 1,
        ACL_INT8 = 2,
        ACL_INT32 = 3,
        ACL_UINT8 = 4,
        ACL_INT16 = 6,
        ACL_UINT16 = 7,
        ACL_UINT32 = 8,
        ACL_INT64 = 9,
        ACL_UINT64 = 10,
        ACL_DOUBLE = 11,
        ACL_BOOL = 12,
        ACL_STRING = 13,
        ACL_COMPLEX64 = 16,
        ACL_COMPLEX128 = 17,
        ACL_BF16 = 27,
        ACL_INT4 = 29,
        ACL_UINT1 = 30,
        ACL_COMPLEX32 = 33,
        ACL_HIFLOAT8 = 34,
        ACL_FLOAT8_E5M2 = 35,
        ACL_FLOAT8_E4M3FN = 36,
        ACL_FLOAT8_E8M0 = 37,
        ACL_FLOAT6_E3M2 = 38,
        ACL_FLOAT6_E2M3 = 39,
        ACL_FLOAT4_E2M1 = 40,
        ACL_FLOAT4_E1M2 = 41,
    }

    pub enum aclrtRunMode {
        ACL_DEVICE = 0,
        ACL_HOST = 1,
    }

    pub enum aclrtLastErrLevel {
        ACL_RT_THREAD_LEVEL = 0,
    }

    pub enum aclrtErrorType {
        ACL_RT_NO_ERROR = 0,
        ACL_RT_ERROR_MEMORY = 1,
        ACL_RT_ERROR_L2 = 2,
        ACL_RT_ERROR_AICORE = 3,
        ACL_RT_ERROR_LINK = 4,
        ACL_RT_ERROR_L3_PORT = 5,
        ACL_RT_ERROR_OTHERS = 0xFFFF,
    }

    pub enum aclrtAicoreErrorType {
        ACL_RT_AICORE_ERROR_UNKNOWN = 0,
        ACL_RT_AICORE_ERROR_SW = 1,
        ACL_RT_AICORE_ERROR_HW_LOCAL = 2,
    }

    pub enum aclCANNPackageName {
        ACL_PKG_NAME_CANN = 0,
        ACL_PKG_NAME_RUNTIME = 1,
        ACL_PKG_NAME_COMPILER = 2,
        ACL_PKG_NAME_HCCL = 3,
        ACL_PKG_NAME_TOOLKIT = 4,
        ACL_PKG_NAME_OPP = 5,
        ACL_PKG_NAME_OPP_KERNEL = 6,
        ACL_PKG_NAME_DRIVER = 7,
    }

    pub enum aclCannAttr {
        ACL_CANN_ATTR_UNDEFINED = -1,
        ACL_CANN_ATTR_INF_NAN = 0,
        ACL_CANN_ATTR_BF16 = 1,
        ACL_CANN_ATTR_JIT_COMPILE = 2,
    }

    pub enum aclDeviceInfo {
        ACL_DEVICE_INFO_UNDEFINED = -1,
        ACL_DEVICE_INFO_AI_CORE_NUM = 0,
        ACL_DEVICE_INFO_VECTOR_CORE_NUM = 1,
        ACL_DEVICE_INFO_L2_SIZE = 2,
    }

    pub enum aclrtDevFeatureType {
        ACL_FEATURE_TSCPU_TASK_UPDATE_SUPPORT_AIC_AIV = 1,
        ACL_FEATURE_SYSTEM_MEMQ_EVENT_CROSS_DEV = 21,
    }

    pub enum aclrtDevResLimitType {
        ACL_RT_DEV_RES_CUBE_CORE = 0,
        ACL_RT_DEV_RES_VECTOR_CORE = 1,
    }

    pub enum aclrtDevAttr {
        ACL_DEV_ATTR_AICPU_CORE_NUM = 1,
        ACL_DEV_ATTR_AICORE_CORE_NUM = 101,
        ACL_DEV_ATTR_CUBE_CORE_NUM = 102,
        ACL_DEV_ATTR_VECTOR_CORE_NUM = 201,
        ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE = 301,
        ACL_DEV_ATTR_L2_CACHE_SIZE = 302,
        ACL_DEV_ATTR_SMP_ID = 401,
        ACL_DEV_ATTR_PHY_CHIP_ID = 402,
        ACL_DEV_ATTR_IS_VIRTUAL = 501,
    }

    pub enum aclrtDeviceStatus {
        ACL_RT_DEVICE_STATUS_NORMAL = 0,
        ACL_RT_DEVICE_STATUS_ABNORMAL = 1,
    }

    pub enum aclSysParamOpt {
        ACL_OPT_DETERMINISTIC = 0,
        ACL_OPT_ENABLE_DEBUG_KERNEL = 1,
        ACL_OPT_STRONG_CONSISTENCY = 2,
        ACL_OPT_ENABLE_KERNEL_EARLY_START = 3,
    }

    pub enum aclrtEventRecordedStatus {
        ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
        ACL_EVENT_RECORDED_STATUS_COMPLETE = 1,
    }

    pub enum aclrtEventWaitStatus {
        ACL_EVENT_WAIT_STATUS_COMPLETE = 0,
        ACL_EVENT_WAIT_STATUS_NOT_READY = 1,
        ACL_EVENT_WAIT_STATUS_RESERVED = 0xFFFF,
    }

    pub enum aclrtEventStatus {
        ACL_EVENT_STATUS_COMPLETE = 0,
        ACL_EVENT_STATUS_NOT_READY = 1,
        ACL_EVENT_STATUS_RESERVED = 2,
    }

    pub enum aclrtStreamStatus {
        ACL_STREAM_STATUS_COMPLETE = 0,
        ACL_STREAM_STATUS_NOT_READY = 1,
        ACL_STREAM_STATUS_RESERVED = 0xFFFF,
    }

    pub enum aclrtStreamConfigAttr {
        ACL_RT_STREAM_WORK_ADDR_PTR = 0,
        ACL_RT_STREAM_WORK_SIZE = 1,
        ACL_RT_STREAM_FLAG = 2,
        ACL_RT_STREAM_PRIORITY = 3,
    }

    pub enum aclrtStreamAttr {
        ACL_STREAM_ATTR_FAILURE_MODE = 1,
        ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK = 2,
        ACL_STREAM_ATTR_USER_CUSTOM_TAG = 3,
        ACL_STREAM_ATTR_CACHE_OP_INFO = 4,
        ACL_STREAM_ATTR_PRIORITY = 5,
    }

    pub enum aclrtStreamState {
        ACL_RT_STREAM_STATE_CREATE_POST = 1,
        ACL_RT_STREAM_STATE_DESTROY_PRE = 2,
    }

    pub enum aclrtCallbackBlockType {
        ACL_CALLBACK_NO_BLOCK = 0,
        ACL_CALLBACK_BLOCK = 1,
    }

    pub enum aclrtReduceKind {
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM = 10,
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX = 11,
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN = 12,
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_EQUAL = 13,
    }

    pub enum aclrtRandomNumFuncType {
        ACL_RT_RANDOM_NUM_FUNC_TYPE_DROPOUT_BITMASK = 0,
        ACL_RT_RANDOM_NUM_FUNC_TYPE_UNIFORM_DIS = 1,
        ACL_RT_RANDOM_NUM_FUNC_TYPE_NORMAL_DIS = 2,
        ACL_RT_RANDOM_NUM_FUNC_TYPE_TRUNCATED_NORMAL_DIS = 3,
    }

    pub enum aclmdlRICaptureMode {
        ACL_MODEL_RI_CAPTURE_MODE_GLOBAL = 0,
        ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1,
        ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2,
    }

    pub enum aclmdlRICaptureStatus {
        ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
        ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1,
        ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED = 2,
    }

    pub enum aclrtCondition {
        ACL_RT_EQUAL = 0,
        ACL_RT_NOT_EQUAL = 1,
        ACL_RT_GREATER = 2,
        ACL_RT_GREATER_OR_EQUAL = 3,
        ACL_RT_LESS = 4,
        ACL_RT_LESS_OR_EQUAL = 5,
    }

    pub enum aclrtCompareDataType {
        ACL_RT_SWITCH_INT32 = 0,
        ACL_RT_SWITCH_INT64 = 1,
    }

    pub enum aclrtMemAccessFlags {
        ACL_RT_MEM_ACCESS_FLAGS_NONE = 0,
        ACL_RT_MEM_ACCESS_FLAGS_READ = 1,
        ACL_RT_MEM_ACCESS_FLAGS_READWRITE = 3,
    }

    pub enum aclrtHostRegisterType {
        ACL_HOST_REGISTER_MAPPED = 0,
    }

    pub enum aclrtMallocAttrType {
        ACL_RT_MEM_ATTR_RSV = 0,
        ACL_RT_MEM_ATTR_MODULE_ID = 1,
        ACL_RT_MEM_ATTR_DEVICE_ID = 2,
        ACL_RT_MEM_ATTR_VA_FLAG = 3,
    }

    pub enum acltdtTensorType {
        ACL_TENSOR_DATA_UNDEFINED = -1,
        ACL_TENSOR_DATA_TENSOR = 0,
        ACL_TENSOR_DATA_END_OF_SEQUENCE = 1,
        ACL_TENSOR_DATA_ABNORMAL = 2,
        ACL_TENSOR_DATA_SLICE_TENSOR = 3,
        ACL_TENSOR_DATA_END_TENSOR = 4,
    }

    pub enum acltdtQueueAttrType {
        ACL_TDT_QUEUE_NAME_PTR = 0,
        ACL_TDT_QUEUE_DEPTH_UINT32 = 1,
    }

    pub enum acltdtQueueRouteParamType {
        ACL_TDT_QUEUE_ROUTE_SRC_UINT32 = 0,
        ACL_TDT_QUEUE_ROUTE_DST_UINT32 = 1,
        ACL_TDT_QUEUE_ROUTE_STATUS_INT32 = 2,
    }

    pub enum acltdtQueueRouteQueryMode {
        ACL_TDT_QUEUE_ROUTE_QUERY_SRC = 0,
        ACL_TDT_QUEUE_ROUTE_QUERY_DST = 1,
        ACL_TDT_QUEUE_ROUTE_QUERY_SRC_AND_DST = 2,
        ACL_TDT_QUEUE_ROUTE_QUERY_ABNORMAL = 100,
    }

    pub enum acltdtQueueRouteQueryInfoParamType {
        ACL_TDT_QUEUE_ROUTE_QUERY_MODE_ENUM = 0,
        ACL_TDT_QUEUE_ROUTE_QUERY_SRC_ID_UINT32 = 1,
        ACL_TDT_QUEUE_ROUTE_QUERY_DST_ID_UINT32 = 2,
    }

    pub enum aclprofConfigType {
        ACL_PROF_STORAGE_LIMIT = 1,
        ACL_PROF_SYS_HARDWARE_MEM_FREQ = 3,
        ACL_PROF_LLC_MODE = 4,
        ACL_PROF_SYS_IO_FREQ = 5,
        ACL_PROF_SYS_INTERCONNECTION_FREQ = 6,
        ACL_PROF_DVPP_FREQ = 7,
        ACL_PROF_HOST_SYS = 8,
        ACL_PROF_HOST_SYS_USAGE = 9,
        ACL_PROF_HOST_SYS_USAGE_FREQ = 10,
    }

    pub enum aclprofStepTag {
        ACL_STEP_START = 0,
        ACL_STEP_END = 1,
    }

    pub enum aclmdlRICondHandleFlag {
        ACL_MODEL_RI_COND_HANDLE_ASSIGN_DEFAULT = 1,
    }

    pub enum aclmdlRICondTaskType {
        ACL_MODEL_RI_COND_TYPE_IF = 0,
        ACL_MODEL_RI_COND_TYPE_WHILE = 1,
        ACL_MODEL_RI_COND_TYPE_SWITCH = 2,
    }
}

#[repr(C)]
pub struct aclrtMemLocation {
    pub id: u32,
    pub r#type: Enum<aclrtMemLocationType>,
}

#[repr(C)]
pub struct aclrtPhysicalMemProp {
    pub handleType: Enum<aclrtMemHandleType>,
    pub allocationType: Enum<aclrtMemAllocationType>,
    pub memAttr: Enum<aclrtMemAttr>,
    pub location: aclrtMemLocation,
    pub reserve: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtMemUceInfo {
    pub addr: *mut c_void,
    pub len: usize,
    pub reserved: [usize; 14],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtMemUceInfoArray {
    pub arraySize: usize,
    pub memUceInfoArray: [aclrtMemUceInfo; 20],
}

#[repr(C)]
pub union aclrtErrorInfoDetail {
    pub uceInfo: aclrtMemUceInfoArray,
    pub aicoreErrType: Enum<aclrtAicoreErrorType>,
}

#[repr(C)]
pub struct aclrtErrorInfo {
    pub tryRepair: u8,
    pub hasDetail: u8,
    pub reserved: [u8; 2],
    pub errorType: Enum<aclrtErrorType>,
    pub detail: aclrtErrorInfoDetail,
}

#[repr(C)]
pub struct aclCANNPackageVersion {
    pub version: [c_char; ACL_PKG_VERSION_MAX_SIZE],
    pub majorVersion: [c_char; ACL_PKG_VERSION_PARTS_MAX_SIZE],
    pub minorVersion: [c_char; ACL_PKG_VERSION_PARTS_MAX_SIZE],
    pub releaseVersion: [c_char; ACL_PKG_VERSION_PARTS_MAX_SIZE],
    pub patchVersion: [c_char; ACL_PKG_VERSION_PARTS_MAX_SIZE],
    pub reserved: [c_char; ACL_PKG_VERSION_MAX_SIZE],
}

#[repr(C)]
pub struct aclrtUtilizationInfo {
    pub cubeUtilization: i32,
    pub vectorUtilization: i32,
    pub aicpuUtilization: i32,
    pub memoryUtilization: i32,
    pub utilizationExtend: *mut aclrtUtilizationExtendInfo,
}

#[repr(C)]
pub struct aclrtUuid {
    pub bytes: [c_char; 16],
}

#[repr(C)]
pub struct aclrtStreamConfigHandle {
    pub workptr: *mut c_void,
    pub workSize: usize,
    pub flag: usize,
    pub priority: u32,
}

#[repr(C)]
pub union aclrtStreamAttrValue {
    pub failureMode: u64,
    pub overflowSwitch: u32,
    pub userCustomTag: u32,
    pub cacheOpInfoSwitch: u32,
    pub streamPriority: u32,
    pub reserve: [u32; 4],
}

#[repr(C)]
pub struct aclrtIpcEventHandle {
    pub reserved: [c_char; ACL_IPC_EVENT_HANDLE_SIZE],
}

#[repr(C)]
pub struct aclrtMemAccessDesc {
    pub flags: Enum<aclrtMemAccessFlags>,
    pub location: aclrtMemLocation,
    pub rsv: [u8; 12],
}

#[repr(C)]
pub struct aclrtPtrAttributes {
    pub location: aclrtMemLocation,
    pub pageSize: u32,
    pub rsv: [u32; 4],
}

#[repr(C)]
pub struct aclrtMemcpyBatchAttr {
    pub dstLoc: aclrtMemLocation,
    pub srcLoc: aclrtMemLocation,
    pub rsv: [u8; 16],
}

#[repr(C)]
pub union aclrtMallocAttrValue {
    pub moduleId: u16,
    pub deviceId: u32,
    pub vaFlag: u32,
    pub rsv: [u8; 8],
}

#[repr(C)]
pub struct aclrtMallocAttribute {
    pub attr: Enum<aclrtMallocAttrType>,
    pub value: aclrtMallocAttrValue,
}

#[repr(C)]
pub struct aclrtMallocConfig {
    pub attrs: Out<aclrtMallocAttribute>,
    pub numAttrs: usize,
}

/// A value, or with `isAddr` the device address of one, which is read when the task runs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtRandomParaInfo {
    pub isAddr: u8,
    pub valueOrAddr: [u8; 8],
    pub size: u8,
    pub rsv: [u8; 6],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtDropoutBitmaskInfo {
    pub dropoutRation: aclrtRandomParaInfo,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtUniformDisInfo {
    pub min: aclrtRandomParaInfo,
    pub max: aclrtRandomParaInfo,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct aclrtNormalDisInfo {
    pub mean: aclrtRandomParaInfo,
    pub stddev: aclrtRandomParaInfo,
}

#[repr(C)]
pub union aclrtRandomNumParams {
    pub dropoutBitmaskInfo: aclrtDropoutBitmaskInfo,
    pub uniformDisInfo: aclrtUniformDisInfo,
    pub normalDisInfo: aclrtNormalDisInfo,
}

#[repr(C)]
pub struct aclrtRandomNumFuncParaInfo {
    pub funcType: Enum<aclrtRandomNumFuncType>,
    pub paramInfo: aclrtRandomNumParams,
}

#[repr(C)]
pub struct aclrtRandomNumTaskInfo {
    pub dataType: Enum<aclDataType>,
    pub randomNumFuncParaInfo: aclrtRandomNumFuncParaInfo,
    pub randomParaAddr: *mut c_void,
    pub randomResultAddr: *mut c_void,
    pub randomCounterAddr: *mut c_void,
    pub randomSeed: aclrtRandomParaInfo,
    pub randomNum: aclrtRandomParaInfo,
    pub rsv: [u8; 8],
}

#[repr(C)]
pub struct aclmdlRICondTaskParams {
    pub handle: aclmdlRICondHandle,
    pub r#type: Enum<aclmdlRICondTaskType>,
    pub size: u32,
    pub modelRIArray: Out<aclmdlRI>,
}

pub type aclrtCallback = Option<unsafe extern "C" fn(user: *mut c_void)>;
pub type aclrtHostFunc = Option<unsafe extern "C" fn(user: *mut c_void)>;
pub type aclrtExceptionInfoCallback = Option<unsafe extern "C" fn(info: *mut aclrtExceptionInfo)>;
pub type aclrtStreamStateCallback =
    Option<unsafe extern "C" fn(stream: aclrtStream, state: aclrtStreamState, user: *mut c_void)>;
pub type aclrtAllocatorAllocFunc =
    Option<unsafe extern "C" fn(allocator: aclrtAllocator, bytes: usize) -> *mut c_void>;
pub type aclrtAllocatorFreeFunc =
    Option<unsafe extern "C" fn(allocator: aclrtAllocator, block: aclrtAllocatorBlock)>;
pub type aclrtAllocatorAllocAdviseFunc = Option<
    unsafe extern "C" fn(
        allocator: aclrtAllocator,
        bytes: usize,
        near: aclrtAllocatorAddr,
    ) -> *mut c_void,
>;
pub type aclrtAllocatorGetAddrFromBlockFunc =
    Option<unsafe extern "C" fn(block: aclrtAllocatorBlock) -> *mut c_void>;
