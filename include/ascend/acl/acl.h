/* distworker: libascendcl.so of the CPU device. runtime/rt.h describes the calls that begin with rt,
 * whose streams, events and memory are the same.
 *
 * Generated from dropins/; do not edit.
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_ACL_ACL_H
#define DISTWORKER_ACL_ACL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include "error_codes/rt_error_codes.h"

#define ACL_SUCCESS 0

#define ACL_ERROR_NONE 0

#define ACL_ERROR_INVALID_PARAM 100000

#define ACL_ERROR_REPEAT_INITIALIZE 100002

#define ACL_ERROR_INVALID_FILE 100003

#define ACL_ERROR_REPEAT_FINALIZE 100037

#define ACL_ERROR_PARSE_FILE 100006

#define ACL_ERROR_INVALID_QUEUE_ID 100032

#define ACL_ERROR_PROF_ALREADY_RUN 100042

#define ACL_ERROR_PROF_NOT_RUN 100043

#define ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED 507910

#define ACL_ERROR_HOST_MEMORY_NOT_REGISTERED 507911

#define ACL_ERROR_UNINITIALIZE 100001

#define ACL_ERROR_BAD_ALLOC 200000

#define ACL_ERROR_API_NOT_SUPPORT 200001

#define ACL_ERROR_INVALID_DEVICE 200002

#define ACL_ERROR_FEATURE_UNSUPPORTED 200006

#define ACL_ERROR_INTERNAL_ERROR 500000

#define ACL_ERROR_FAILURE 500001

/**
 * The event may be waited for before it is recorded.
 */
#define ACL_EVENT_SYNC 1

#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 2

#define ACL_EVENT_TIME_LINE 8

#define ACL_EVENT_DEVICE_USE_ONLY 16

#define ACL_EVENT_EXTERNAL 32

#define ACL_EVENT_IPC 64

#define ACL_EVENT_RECORD_DEFAULT 0

#define ACL_EVENT_RECORD_EXTERNAL 1

#define ACL_EVENT_WAIT_DEFAULT 0

#define ACL_EVENT_WAIT_EXTERNAL 1

#define ACL_IPC_EVENT_HANDLE_SIZE 64

#define ACL_STREAM_FAST_LAUNCH 1

#define ACL_STREAM_FAST_SYNC 2

#define ACL_STREAM_PERSISTENT 4

#define ACL_STREAM_HUGE 8

#define ACL_STREAM_CPU_SCHEDULE 16

#define ACL_STREAM_DEVICE_USE_ONLY 32

#define ACL_STREAM_WAIT_VALUE_GEQ 0

#define ACL_STREAM_WAIT_VALUE_EQ 1

#define ACL_STREAM_WAIT_VALUE_AND 2

#define ACL_STREAM_WAIT_VALUE_NOR 3

#define ACL_MODEL_STREAM_FLAG_HEAD 0

#define ACL_MODEL_STREAM_FLAG_DEFAULT 2147483647

#define ACL_CONTINUE_ON_FAILURE 0

#define ACL_STOP_ON_FAILURE 1

#define ACL_HOST_REG_MAPPED 2

#define ACL_HOST_REG_PINNED 268435456

#define ACL_RT_MEM_ATTACH_GLOBAL 1

#define ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT 0

#define ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION 1

#define ACL_RT_IPC_MEM_IMPORT_FLAG_DEFAULT 0

#define ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS 1

#define ACL_RT_VMM_EXPORT_FLAG_DEFAULT 0

#define ACL_RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION 1

#define ACL_DEV_FEATURE_NOT_SUPPORT 0

#define ACL_DEV_FEATURE_SUPPORT 1

#define ACL_PKG_VERSION_MAX_SIZE 128

#define ACL_PKG_VERSION_PARTS_MAX_SIZE 64

#define ACL_PROF_ACL_API 1

#define ACL_PROF_TASK_TIME 2

#define ACL_PROF_AICORE_METRICS 4

#define ACL_PROF_AICPU 8

#define ACL_PROF_L2CACHE 16

#define ACL_PROF_HCCL_TRACE 32

#define ACL_PROF_TRAINING_TRACE 64

#define ACL_PROF_MSPROFTX 128

#define ACL_PROF_RUNTIME_API 256

typedef enum aclrtReduceKind {
  ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM = 10,
  ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX = 11,
  ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN = 12,
  ACL_RT_MEMCPY_SDMA_AUTOMATIC_EQUAL = 13,
} aclrtReduceKind;

typedef enum aclDataType {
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
} aclDataType;

typedef enum aclrtRandomNumFuncType {
  ACL_RT_RANDOM_NUM_FUNC_TYPE_DROPOUT_BITMASK = 0,
  ACL_RT_RANDOM_NUM_FUNC_TYPE_UNIFORM_DIS = 1,
  ACL_RT_RANDOM_NUM_FUNC_TYPE_NORMAL_DIS = 2,
  ACL_RT_RANDOM_NUM_FUNC_TYPE_TRUNCATED_NORMAL_DIS = 3,
} aclrtRandomNumFuncType;

typedef enum aclrtCallbackBlockType {
  ACL_CALLBACK_NO_BLOCK = 0,
  ACL_CALLBACK_BLOCK = 1,
} aclrtCallbackBlockType;

typedef enum aclrtMemLocationType {
  ACL_MEM_LOCATION_TYPE_HOST = 0,
  ACL_MEM_LOCATION_TYPE_DEVICE = 1,
  ACL_MEM_LOCATION_TYPE_UNREGISTERED = 2,
  ACL_MEM_LOCATION_TYPE_MANAGED = 3,
  ACL_MEM_LOCATION_TYPE_HOST_NUMA = 4,
} aclrtMemLocationType;

typedef enum aclrtFloatOverflowMode {
  ACL_RT_OVERFLOW_MODE_SATURATION = 0,
  ACL_RT_OVERFLOW_MODE_INFNAN = 1,
  ACL_RT_OVERFLOW_MODE_UNDEF = 2,
} aclrtFloatOverflowMode;

typedef enum aclrtDeviceStatus {
  ACL_RT_DEVICE_STATUS_NORMAL = 0,
  ACL_RT_DEVICE_STATUS_ABNORMAL = 1,
} aclrtDeviceStatus;

typedef enum aclrtDevAttr {
  ACL_DEV_ATTR_AICPU_CORE_NUM = 1,
  ACL_DEV_ATTR_AICORE_CORE_NUM = 101,
  ACL_DEV_ATTR_CUBE_CORE_NUM = 102,
  ACL_DEV_ATTR_VECTOR_CORE_NUM = 201,
  ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE = 301,
  ACL_DEV_ATTR_L2_CACHE_SIZE = 302,
  ACL_DEV_ATTR_SMP_ID = 401,
  ACL_DEV_ATTR_PHY_CHIP_ID = 402,
  ACL_DEV_ATTR_IS_VIRTUAL = 501,
} aclrtDevAttr;

typedef enum aclDeviceInfo {
  ACL_DEVICE_INFO_UNDEFINED = -1,
  ACL_DEVICE_INFO_AI_CORE_NUM = 0,
  ACL_DEVICE_INFO_VECTOR_CORE_NUM = 1,
  ACL_DEVICE_INFO_L2_SIZE = 2,
} aclDeviceInfo;

typedef enum aclrtDevFeatureType {
  ACL_FEATURE_TSCPU_TASK_UPDATE_SUPPORT_AIC_AIV = 1,
  ACL_FEATURE_SYSTEM_MEMQ_EVENT_CROSS_DEV = 21,
} aclrtDevFeatureType;

typedef enum aclrtDevResLimitType {
  ACL_RT_DEV_RES_CUBE_CORE = 0,
  ACL_RT_DEV_RES_VECTOR_CORE = 1,
} aclrtDevResLimitType;

typedef enum aclSysParamOpt {
  ACL_OPT_DETERMINISTIC = 0,
  ACL_OPT_ENABLE_DEBUG_KERNEL = 1,
  ACL_OPT_STRONG_CONSISTENCY = 2,
  ACL_OPT_ENABLE_KERNEL_EARLY_START = 3,
} aclSysParamOpt;

typedef enum aclrtEventRecordedStatus {
  ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
  ACL_EVENT_RECORDED_STATUS_COMPLETE = 1,
} aclrtEventRecordedStatus;

typedef enum aclrtEventStatus {
  ACL_EVENT_STATUS_COMPLETE = 0,
  ACL_EVENT_STATUS_NOT_READY = 1,
  ACL_EVENT_STATUS_RESERVED = 2,
} aclrtEventStatus;

typedef enum aclrtEventWaitStatus {
  ACL_EVENT_WAIT_STATUS_COMPLETE = 0,
  ACL_EVENT_WAIT_STATUS_NOT_READY = 1,
  ACL_EVENT_WAIT_STATUS_RESERVED = 65535,
} aclrtEventWaitStatus;

typedef enum aclrtMallocAttrType {
  ACL_RT_MEM_ATTR_RSV = 0,
  ACL_RT_MEM_ATTR_MODULE_ID = 1,
  ACL_RT_MEM_ATTR_DEVICE_ID = 2,
  ACL_RT_MEM_ATTR_VA_FLAG = 3,
} aclrtMallocAttrType;

typedef enum aclrtHostRegisterType {
  ACL_HOST_REGISTER_MAPPED = 0,
} aclrtHostRegisterType;

typedef enum aclrtCondition {
  ACL_RT_EQUAL = 0,
  ACL_RT_NOT_EQUAL = 1,
  ACL_RT_GREATER = 2,
  ACL_RT_GREATER_OR_EQUAL = 3,
  ACL_RT_LESS = 4,
  ACL_RT_LESS_OR_EQUAL = 5,
} aclrtCondition;

typedef enum aclrtCompareDataType {
  ACL_RT_SWITCH_INT32 = 0,
  ACL_RT_SWITCH_INT64 = 1,
} aclrtCompareDataType;

typedef enum aclmdlRICaptureMode {
  ACL_MODEL_RI_CAPTURE_MODE_GLOBAL = 0,
  ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1,
  ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2,
} aclmdlRICaptureMode;

typedef enum aclmdlRICaptureStatus {
  ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
  ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1,
  ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED = 2,
} aclmdlRICaptureStatus;

typedef enum aclmdlRICondHandleFlag {
  ACL_MODEL_RI_COND_HANDLE_ASSIGN_DEFAULT = 1,
} aclmdlRICondHandleFlag;

typedef enum aclmdlRICondTaskType {
  ACL_MODEL_RI_COND_TYPE_IF = 0,
  ACL_MODEL_RI_COND_TYPE_WHILE = 1,
  ACL_MODEL_RI_COND_TYPE_SWITCH = 2,
} aclmdlRICondTaskType;

typedef enum aclprofConfigType {
  ACL_PROF_STORAGE_LIMIT = 1,
  ACL_PROF_SYS_HARDWARE_MEM_FREQ = 3,
  ACL_PROF_LLC_MODE = 4,
  ACL_PROF_SYS_IO_FREQ = 5,
  ACL_PROF_SYS_INTERCONNECTION_FREQ = 6,
  ACL_PROF_DVPP_FREQ = 7,
  ACL_PROF_HOST_SYS = 8,
  ACL_PROF_HOST_SYS_USAGE = 9,
  ACL_PROF_HOST_SYS_USAGE_FREQ = 10,
} aclprofConfigType;

typedef enum aclprofStepTag {
  ACL_STEP_START = 0,
  ACL_STEP_END = 1,
} aclprofStepTag;

typedef enum aclrtStreamConfigAttr {
  ACL_RT_STREAM_WORK_ADDR_PTR = 0,
  ACL_RT_STREAM_WORK_SIZE = 1,
  ACL_RT_STREAM_FLAG = 2,
  ACL_RT_STREAM_PRIORITY = 3,
} aclrtStreamConfigAttr;

typedef enum aclrtStreamStatus {
  ACL_STREAM_STATUS_COMPLETE = 0,
  ACL_STREAM_STATUS_NOT_READY = 1,
  ACL_STREAM_STATUS_RESERVED = 65535,
} aclrtStreamStatus;

typedef enum aclrtStreamAttr {
  ACL_STREAM_ATTR_FAILURE_MODE = 1,
  ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK = 2,
  ACL_STREAM_ATTR_USER_CUSTOM_TAG = 3,
  ACL_STREAM_ATTR_CACHE_OP_INFO = 4,
  ACL_STREAM_ATTR_PRIORITY = 5,
} aclrtStreamAttr;

typedef enum aclrtStreamState {
  ACL_RT_STREAM_STATE_CREATE_POST = 1,
  ACL_RT_STREAM_STATE_DESTROY_PRE = 2,
} aclrtStreamState;

typedef enum aclrtLastErrLevel {
  ACL_RT_THREAD_LEVEL = 0,
} aclrtLastErrLevel;

typedef enum aclrtErrorType {
  ACL_RT_NO_ERROR = 0,
  ACL_RT_ERROR_MEMORY = 1,
  ACL_RT_ERROR_L2 = 2,
  ACL_RT_ERROR_AICORE = 3,
  ACL_RT_ERROR_LINK = 4,
  ACL_RT_ERROR_L3_PORT = 5,
  ACL_RT_ERROR_OTHERS = 65535,
} aclrtErrorType;

typedef enum aclrtAicoreErrorType {
  ACL_RT_AICORE_ERROR_UNKNOWN = 0,
  ACL_RT_AICORE_ERROR_SW = 1,
  ACL_RT_AICORE_ERROR_HW_LOCAL = 2,
} aclrtAicoreErrorType;

typedef enum aclrtRunMode {
  ACL_DEVICE = 0,
  ACL_HOST = 1,
} aclrtRunMode;

typedef enum aclCANNPackageName {
  ACL_PKG_NAME_CANN = 0,
  ACL_PKG_NAME_RUNTIME = 1,
  ACL_PKG_NAME_COMPILER = 2,
  ACL_PKG_NAME_HCCL = 3,
  ACL_PKG_NAME_TOOLKIT = 4,
  ACL_PKG_NAME_OPP = 5,
  ACL_PKG_NAME_OPP_KERNEL = 6,
  ACL_PKG_NAME_DRIVER = 7,
} aclCANNPackageName;

typedef enum aclCannAttr {
  ACL_CANN_ATTR_UNDEFINED = -1,
  ACL_CANN_ATTR_INF_NAN = 0,
  ACL_CANN_ATTR_BF16 = 1,
  ACL_CANN_ATTR_JIT_COMPILE = 2,
} aclCannAttr;

typedef enum acltdtQueueAttrType {
  ACL_TDT_QUEUE_NAME_PTR = 0,
  ACL_TDT_QUEUE_DEPTH_UINT32 = 1,
} acltdtQueueAttrType;

typedef enum acltdtQueueRouteParamType {
  ACL_TDT_QUEUE_ROUTE_SRC_UINT32 = 0,
  ACL_TDT_QUEUE_ROUTE_DST_UINT32 = 1,
  ACL_TDT_QUEUE_ROUTE_STATUS_INT32 = 2,
} acltdtQueueRouteParamType;

typedef enum acltdtQueueRouteQueryInfoParamType {
  ACL_TDT_QUEUE_ROUTE_QUERY_MODE_ENUM = 0,
  ACL_TDT_QUEUE_ROUTE_QUERY_SRC_ID_UINT32 = 1,
  ACL_TDT_QUEUE_ROUTE_QUERY_DST_ID_UINT32 = 2,
} acltdtQueueRouteQueryInfoParamType;

typedef enum acltdtTensorType {
  ACL_TENSOR_DATA_UNDEFINED = -1,
  ACL_TENSOR_DATA_TENSOR = 0,
  ACL_TENSOR_DATA_END_OF_SEQUENCE = 1,
  ACL_TENSOR_DATA_ABNORMAL = 2,
  ACL_TENSOR_DATA_SLICE_TENSOR = 3,
  ACL_TENSOR_DATA_END_TENSOR = 4,
} acltdtTensorType;

typedef enum aclrtMemHandleType {
  ACL_MEM_HANDLE_TYPE_NONE = 0,
} aclrtMemHandleType;

typedef enum aclrtMemAllocationType {
  ACL_MEM_ALLOCATION_TYPE_PINNED = 0,
} aclrtMemAllocationType;

typedef enum aclrtMemAttr {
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
} aclrtMemAttr;

typedef enum aclrtMemAccessFlags {
  ACL_RT_MEM_ACCESS_FLAGS_NONE = 0,
  ACL_RT_MEM_ACCESS_FLAGS_READ = 1,
  ACL_RT_MEM_ACCESS_FLAGS_READWRITE = 3,
} aclrtMemAccessFlags;

typedef enum aclprofAicoreMetrics {
  ACL_AICORE_ARITHMETIC_UTILIZATION = 0,
  ACL_AICORE_PIPE_UTILIZATION = 1,
  ACL_AICORE_MEMORY_BANDWIDTH = 2,
  ACL_AICORE_L0B_AND_WIDTH = 3,
  ACL_AICORE_RESOURCE_CONFLICT_RATIO = 4,
  ACL_AICORE_MEMORY_UB = 5,
  ACL_AICORE_L2_CACHE = 6,
  ACL_AICORE_PIPE_EXECUTE_UTILIZATION = 7,
  ACL_AICORE_MEMORY_ACCESS = 8,
  ACL_AICORE_NONE = 255,
} aclprofAicoreMetrics;

typedef enum aclrtMemGranularityOptions {
  ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
  ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
} aclrtMemGranularityOptions;

typedef enum aclrtMemMallocPolicy {
  ACL_MEM_MALLOC_HUGE_FIRST = 0,
  ACL_MEM_MALLOC_HUGE_ONLY = 1,
  ACL_MEM_MALLOC_NORMAL_ONLY = 2,
  ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
  ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
  ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
  ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
  ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
  ACL_MEM_TYPE_LOW_BAND_WIDTH = 256,
  ACL_MEM_TYPE_HIGH_BAND_WIDTH = 4096,
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_HOST = 0,
  ACL_MEMCPY_HOST_TO_DEVICE = 1,
  ACL_MEMCPY_DEVICE_TO_HOST = 2,
  ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
  ACL_MEMCPY_DEFAULT = 4,
  ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE = 5,
  ACL_MEMCPY_INNER_DEVICE_TO_DEVICE = 6,
  ACL_MEMCPY_INTER_DEVICE_TO_DEVICE = 7,
} aclrtMemcpyKind;

typedef enum acltdtQueueRouteQueryMode {
  ACL_TDT_QUEUE_ROUTE_QUERY_SRC = 0,
  ACL_TDT_QUEUE_ROUTE_QUERY_DST = 1,
  ACL_TDT_QUEUE_ROUTE_QUERY_SRC_AND_DST = 2,
  ACL_TDT_QUEUE_ROUTE_QUERY_ABNORMAL = 100,
} acltdtQueueRouteQueryMode;

typedef struct aclprofAicoreEvents aclprofAicoreEvents;

typedef struct aclprofConfig aclprofConfig;

typedef struct aclprofStepInfo aclprofStepInfo;

typedef struct aclrtExceptionInfo aclrtExceptionInfo;

typedef struct aclrtUtilizationExtendInfo aclrtUtilizationExtendInfo;

typedef struct acltdtChannelHandle acltdtChannelHandle;

typedef struct acltdtDataItem acltdtDataItem;

typedef struct acltdtDataset acltdtDataset;

typedef struct acltdtQueueAttr acltdtQueueAttr;

typedef struct acltdtQueueRoute acltdtQueueRoute;

typedef struct acltdtQueueRouteList acltdtQueueRouteList;

typedef struct acltdtQueueRouteQueryInfo acltdtQueueRouteQueryInfo;

typedef void *aclrtAllocatorDesc;

/**
 * `ACL_SUCCESS`, or an `ACL_ERROR_` code.
 */
typedef int32_t aclError;

typedef void *aclrtAllocator;

typedef void *(*aclrtAllocatorAllocFunc)(aclrtAllocator allocator, size_t bytes);

typedef void *aclrtAllocatorBlock;

typedef void (*aclrtAllocatorFreeFunc)(aclrtAllocator allocator, aclrtAllocatorBlock block);

typedef void *aclrtAllocatorAddr;

typedef void *(*aclrtAllocatorAllocAdviseFunc)(aclrtAllocator allocator,
                                               size_t bytes,
                                               aclrtAllocatorAddr near);

typedef void *(*aclrtAllocatorGetAddrFromBlockFunc)(aclrtAllocatorBlock block);

/**
 * NULL is the default stream of the current context.
 */
typedef void *aclrtStream;

/**
 * A value, or with `isAddr` the device address of one, which is read when the task runs.
 */
typedef struct aclrtRandomParaInfo {
  uint8_t isAddr;
  uint8_t valueOrAddr[8];
  uint8_t size;
  uint8_t rsv[6];
} aclrtRandomParaInfo;

typedef struct aclrtDropoutBitmaskInfo {
  struct aclrtRandomParaInfo dropoutRation;
} aclrtDropoutBitmaskInfo;

typedef struct aclrtUniformDisInfo {
  struct aclrtRandomParaInfo min;
  struct aclrtRandomParaInfo max;
} aclrtUniformDisInfo;

typedef struct aclrtNormalDisInfo {
  struct aclrtRandomParaInfo mean;
  struct aclrtRandomParaInfo stddev;
} aclrtNormalDisInfo;

typedef union aclrtRandomNumParams {
  struct aclrtDropoutBitmaskInfo dropoutBitmaskInfo;
  struct aclrtUniformDisInfo uniformDisInfo;
  struct aclrtNormalDisInfo normalDisInfo;
} aclrtRandomNumParams;

typedef struct aclrtRandomNumFuncParaInfo {
  enum aclrtRandomNumFuncType funcType;
  union aclrtRandomNumParams paramInfo;
} aclrtRandomNumFuncParaInfo;

typedef struct aclrtRandomNumTaskInfo {
  enum aclDataType dataType;
  struct aclrtRandomNumFuncParaInfo randomNumFuncParaInfo;
  void *randomParaAddr;
  void *randomResultAddr;
  void *randomCounterAddr;
  struct aclrtRandomParaInfo randomSeed;
  struct aclrtRandomParaInfo randomNum;
  uint8_t rsv[8];
} aclrtRandomNumTaskInfo;

typedef void (*aclrtHostFunc)(void *user);

typedef void (*aclrtCallback)(void *user);

typedef void (*aclrtExceptionInfoCallback)(struct aclrtExceptionInfo *info);

typedef struct aclrtMemLocation {
  uint32_t id;
  enum aclrtMemLocationType type;
} aclrtMemLocation;

typedef struct aclrtMemcpyBatchAttr {
  struct aclrtMemLocation dstLoc;
  struct aclrtMemLocation srcLoc;
  uint8_t rsv[16];
} aclrtMemcpyBatchAttr;

typedef struct aclrtUuid {
  char bytes[16];
} aclrtUuid;

typedef struct aclrtUtilizationInfo {
  int32_t cubeUtilization;
  int32_t vectorUtilization;
  int32_t aicpuUtilization;
  int32_t memoryUtilization;
  struct aclrtUtilizationExtendInfo *utilizationExtend;
} aclrtUtilizationInfo;

typedef void *aclrtContext;

typedef void *aclrtEvent;

typedef struct aclrtIpcEventHandle {
  char reserved[ACL_IPC_EVENT_HANDLE_SIZE];
} aclrtIpcEventHandle;

typedef void *aclrtNotify;

typedef union aclrtMallocAttrValue {
  uint16_t moduleId;
  uint32_t deviceId;
  uint32_t vaFlag;
  uint8_t rsv[8];
} aclrtMallocAttrValue;

typedef struct aclrtMallocAttribute {
  enum aclrtMallocAttrType attr;
  union aclrtMallocAttrValue value;
} aclrtMallocAttribute;

typedef struct aclrtMallocConfig {
  struct aclrtMallocAttribute *attrs;
  size_t numAttrs;
} aclrtMallocConfig;

typedef struct aclrtPtrAttributes {
  struct aclrtMemLocation location;
  uint32_t pageSize;
  uint32_t rsv[4];
} aclrtPtrAttributes;

typedef void *aclmdlRI;

typedef void *aclrtLabel;

typedef void *aclrtLabelList;

typedef void *aclrtTaskGrp;

typedef void *aclmdlRICondHandle;

typedef struct aclmdlRICondTaskParams {
  aclmdlRICondHandle handle;
  enum aclmdlRICondTaskType type;
  uint32_t size;
  aclmdlRI *modelRIArray;
} aclmdlRICondTaskParams;

typedef struct aclrtStreamConfigHandle {
  void *workptr;
  size_t workSize;
  size_t flag;
  uint32_t priority;
} aclrtStreamConfigHandle;

typedef union aclrtStreamAttrValue {
  uint64_t failureMode;
  uint32_t overflowSwitch;
  uint32_t userCustomTag;
  uint32_t cacheOpInfoSwitch;
  uint32_t streamPriority;
  uint32_t reserve[4];
} aclrtStreamAttrValue;

typedef void (*aclrtStreamStateCallback)(aclrtStream stream, enum aclrtStreamState state, void *user);

typedef struct aclrtMemUceInfo {
  void *addr;
  size_t len;
  size_t reserved[14];
} aclrtMemUceInfo;

typedef struct aclrtMemUceInfoArray {
  size_t arraySize;
  struct aclrtMemUceInfo memUceInfoArray[20];
} aclrtMemUceInfoArray;

typedef union aclrtErrorInfoDetail {
  struct aclrtMemUceInfoArray uceInfo;
  enum aclrtAicoreErrorType aicoreErrType;
} aclrtErrorInfoDetail;

typedef struct aclrtErrorInfo {
  uint8_t tryRepair;
  uint8_t hasDetail;
  uint8_t reserved[2];
  enum aclrtErrorType errorType;
  union aclrtErrorInfoDetail detail;
} aclrtErrorInfo;

typedef struct aclCANNPackageVersion {
  char version[ACL_PKG_VERSION_MAX_SIZE];
  char majorVersion[ACL_PKG_VERSION_PARTS_MAX_SIZE];
  char minorVersion[ACL_PKG_VERSION_PARTS_MAX_SIZE];
  char releaseVersion[ACL_PKG_VERSION_PARTS_MAX_SIZE];
  char patchVersion[ACL_PKG_VERSION_PARTS_MAX_SIZE];
  char reserved[ACL_PKG_VERSION_MAX_SIZE];
} aclCANNPackageVersion;

typedef uint16_t aclFloat16;

typedef struct aclrtPhysicalMemProp {
  enum aclrtMemHandleType handleType;
  enum aclrtMemAllocationType allocationType;
  enum aclrtMemAttr memAttr;
  struct aclrtMemLocation location;
  uint64_t reserve;
} aclrtPhysicalMemProp;

typedef void *aclrtDrvMemHandle;

typedef struct aclrtMemAccessDesc {
  enum aclrtMemAccessFlags flags;
  struct aclrtMemLocation location;
  uint8_t rsv[12];
} aclrtMemAccessDesc;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

aclrtAllocatorDesc aclrtAllocatorCreateDesc(void);

aclError aclrtAllocatorDestroyDesc(aclrtAllocatorDesc descriptor);

aclError aclrtAllocatorSetObjToDesc(aclrtAllocatorDesc descriptor, aclrtAllocator allocator);

aclError aclrtAllocatorSetAllocFuncToDesc(aclrtAllocatorDesc descriptor,
                                          aclrtAllocatorAllocFunc function);

aclError aclrtAllocatorSetFreeFuncToDesc(aclrtAllocatorDesc descriptor,
                                         aclrtAllocatorFreeFunc function);

/**
 * This one need not be set.
 */
aclError aclrtAllocatorSetAllocAdviseFuncToDesc(aclrtAllocatorDesc descriptor,
                                                aclrtAllocatorAllocAdviseFunc function);

aclError aclrtAllocatorSetGetAddrFromBlockFuncToDesc(aclrtAllocatorDesc descriptor,
                                                     aclrtAllocatorGetAddrFromBlockFunc function);

/**
 * Keeps a copy of the descriptor with the stream. The device itself does not call it.
 */
aclError aclrtAllocatorRegister(aclrtStream stream, aclrtAllocatorDesc descriptor);

/**
 * All places but the first may be NULL.
 */
aclError aclrtAllocatorGetByStream(aclrtStream stream,
                                   aclrtAllocatorDesc *descriptor,
                                   aclrtAllocator *allocator,
                                   aclrtAllocatorAllocFunc *alloc,
                                   aclrtAllocatorFreeFunc *free,
                                   aclrtAllocatorAllocAdviseFunc *advise,
                                   aclrtAllocatorGetAddrFromBlockFunc *get_address);

/**
 * It succeeds for a stream that is gone, too.
 */
aclError aclrtAllocatorUnregister(aclrtStream stream);

/**
 * Adds a task that writes a word of device memory.
 */
aclError aclrtValueWrite(void *address, uint64_t value, uint32_t flags, aclrtStream stream);

/**
 * Makes the stream wait until a word of device memory and `value` meet an `ACL_STREAM_WAIT_VALUE_`
 * condition, for at most `DISTWORKER_CPU_WAIT_TIMEOUT_MS`. It looks at least once a millisecond.
 */
aclError aclrtValueWait(void *address, uint64_t value, uint32_t condition, aclrtStream stream);

/**
 * Adds a task that combines each element of `from` into that of `to`: by sum, maximum or minimum.
 * Integers wrap around.
 */
aclError aclrtReduceAsync(void *to,
                          const void *from,
                          uint64_t bytes,
                          enum aclrtReduceKind kind,
                          enum aclDataType data_type,
                          aclrtStream stream,
                          void *reserved);

/**
 * Adds a task that draws random numbers. They depend only on the seed and on the first word of the
 * counter, to which the task adds their count. They are not the numbers that hardware draws.
 */
aclError aclrtRandomNumAsync(const struct aclrtRandomNumTaskInfo *info,
                             aclrtStream stream,
                             void *reserved);

/**
 * Adds a task that copies the first 64 of the bytes that the context's kernels have as
 * `DistBlock.overflow` to device memory.
 */
aclError aclrtGetOverflowStatus(void *to, size_t bytes, aclrtStream stream);

/**
 * Adds a task that clears them.
 */
aclError aclrtResetOverflowStatus(aclrtStream stream);

/**
 * Adds a task that calls `function` on a thread that serves only this stream. It must not use
 * streams.
 */
aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc function, void *user);

/**
 * Has the stream's callbacks run by `thread`, a `pthread_t`, when it calls `aclrtProcessReport`.
 */
aclError aclrtSubscribeReport(uint64_t thread, aclrtStream stream);

aclError aclrtUnSubscribeReport(uint64_t thread, aclrtStream stream);

/**
 * Adds a task that hands `function` to the stream's subscriber. With `ACL_CALLBACK_BLOCK` the stream
 * waits until it has run. It must not use streams.
 */
aclError aclrtLaunchCallback(aclrtCallback function,
                             void *user,
                             enum aclrtCallbackBlockType blocking,
                             aclrtStream stream);

/**
 * Runs this thread's next callback, or gives `ACL_ERROR_RT_REPORT_TIMEOUT`; -1 is no limit.
 */
aclError aclrtProcessReport(int32_t timeout_ms);

/**
 * As `rtSetTaskFailCallback`, whose place it takes.
 */
aclError aclrtSetExceptionInfoCallback(aclrtExceptionInfoCallback callback);

/**
 * This and the next four give `UINT32_MAX` for NULL.
 */
uint32_t aclrtGetTaskIdFromExceptionInfo(const struct aclrtExceptionInfo *info);

uint32_t aclrtGetStreamIdFromExceptionInfo(const struct aclrtExceptionInfo *info);

uint32_t aclrtGetThreadIdFromExceptionInfo(const struct aclrtExceptionInfo *info);

uint32_t aclrtGetDeviceIdFromExceptionInfo(const struct aclrtExceptionInfo *info);

uint32_t aclrtGetErrorCodeFromExceptionInfo(const struct aclrtExceptionInfo *info);

/**
 * Gives a copy of the kernel's arguments, which is valid until the callback returns.
 */
aclError aclrtGetArgsFromExceptionInfo(const struct aclrtExceptionInfo *info,
                                       void **args,
                                       uint32_t *bytes);

/**
 * As `rtMemcpy`, with an `aclrtMemcpyKind`.
 */
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes, uint32_t kind);

/**
 * As `rtMemcpyAsync`: with host memory that is not pinned it has copied when it returns.
 * `ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE` reads its source at once, and does not wait.
 */
aclError aclrtMemcpyAsync(void *to,
                          size_t room,
                          const void *from,
                          size_t bytes,
                          uint32_t kind,
                          aclrtStream stream);

/**
 * An older name of the same.
 */
aclError aclrtMemcpyAsyncWithCondition(void *to,
                                       size_t room,
                                       const void *from,
                                       size_t bytes,
                                       uint32_t kind,
                                       aclrtStream stream);

/**
 * Copies `height` rows of `width` bytes now. A pitch is the distance from one row to the next.
 */
aclError aclrtMemcpy2d(void *to,
                       size_t to_pitch,
                       const void *from,
                       size_t from_pitch,
                       size_t width,
                       size_t height,
                       uint32_t kind);

/**
 * The same, in the manner of `aclrtMemcpyAsync`.
 */
aclError aclrtMemcpy2dAsync(void *to,
                            size_t to_pitch,
                            const void *from,
                            size_t from_pitch,
                            size_t width,
                            size_t height,
                            uint32_t kind,
                            aclrtStream stream);

/**
 * Makes `count` copies now, or if one is refused none, and gives its index in `failed`. The
 * directions are found from the addresses, so the attributes have no effect.
 */
aclError aclrtMemcpyBatch(void **to,
                          size_t *rooms,
                          void **from,
                          size_t *sizes,
                          size_t count,
                          struct aclrtMemcpyBatchAttr *attributes,
                          size_t *starts,
                          size_t num_attributes,
                          size_t *failed);

/**
 * The same, in the manner of `aclrtMemcpyAsync`.
 */
aclError aclrtMemcpyBatchAsync(void **to,
                               size_t *rooms,
                               void **from,
                               size_t *sizes,
                               size_t count,
                               struct aclrtMemcpyBatchAttr *attributes,
                               size_t *starts,
                               size_t num_attributes,
                               size_t *failed,
                               aclrtStream stream);

/**
 * As `rtMemset`.
 */
aclError aclrtMemset(void *to, size_t room, int32_t value, size_t bytes);

/**
 * As `rtMemsetAsync`.
 */
aclError aclrtMemsetAsync(void *to, size_t room, int32_t value, size_t bytes, aclrtStream stream);

/**
 * As `rtGetDeviceCount`.
 */
aclError aclrtGetDeviceCount(uint32_t *count);

/**
 * As `rtSetDevice`.
 */
aclError aclrtSetDevice(int32_t device);

/**
 * As `rtGetDevice`.
 */
aclError aclrtGetDevice(int32_t *device);

/**
 * As `rtDeviceReset`.
 */
aclError aclrtResetDevice(int32_t device);

/**
 * As `rtDeviceResetForce`.
 */
aclError aclrtResetDeviceForce(int32_t device);

/**
 * As `rtDeviceSynchronize`.
 */
aclError aclrtSynchronizeDevice(void);

/**
 * The same, for at most `timeout_ms`; -1 is no limit.
 */
aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout_ms);

/**
 * Does `aclrtStreamAbort` for every plain stream of the device. A timeout of 0 is no limit.
 */
aclError aclrtDeviceTaskAbort(int32_t device, uint32_t timeout_ms);

/**
 * As `rtSetDeviceSatMode`.
 */
aclError aclrtSetDeviceSatMode(uint32_t mode);

aclError aclrtGetDeviceSatMode(enum aclrtFloatOverflowMode *mode);

/**
 * Gives the number that `ASCEND_RT_VISIBLE_DEVICES` has for `device`.
 */
aclError aclrtGetLogicDevIdByUserDevId(int32_t device, int32_t *logic_id);

/**
 * Gives `distworker-cpu` and that number.
 */
aclError aclrtDeviceGetUuid(int32_t device, struct aclrtUuid *uuid);

/**
 * Gives the id of this process.
 */
aclError aclrtDeviceGetBareTgid(int32_t *pid);

/**
 * Gives `ACL_RT_DEVICE_STATUS_NORMAL`: a device's process is replaced when it dies.
 */
aclError aclrtQueryDeviceStatus(int32_t device, enum aclrtDeviceStatus *status);

/**
 * The number of cube or vector cores is `DISTWORKER_CPU_CORES`. There is no L2 cache to manage.
 */
aclError aclrtGetDeviceInfo(uint32_t device, enum aclrtDevAttr attribute, int64_t *value);

/**
 * An older form of the same.
 */
aclError aclGetDeviceCapability(uint32_t device, enum aclDeviceInfo info, int64_t *value);

/**
 * Captured tasks can be updated. The device has none of the other features.
 */
aclError aclrtGetDeviceCapability(int32_t device, enum aclrtDevFeatureType feature, int32_t *value);

/**
 * Gives the percentage of the memory that is in use, and -1, for unknown, for the cores.
 */
aclError aclrtGetDeviceUtilizationRate(int32_t device, struct aclrtUtilizationInfo *info);

/**
 * Gives 1 for any two different devices.
 */
aclError aclrtDeviceCanAccessPeer(int32_t *can_access, int32_t device, int32_t peer);

/**
 * Devices reach each other's memory whether or not this is called. `flags` must be 0.
 */
aclError aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags);

aclError aclrtDeviceDisablePeerAccess(int32_t peer);

/**
 * Gives 1 if access from `device` to `peer` has been enabled, and otherwise 0.
 */
aclError aclrtDevicePeerAccessStatus(int32_t device, int32_t peer, int32_t *status);

/**
 * Sets how many cores operators should plan for. As in CANN it is they who keep to it.
 */
aclError aclrtSetDeviceResLimit(int32_t device, enum aclrtDevResLimitType kind, uint32_t cores);

aclError aclrtGetDeviceResLimit(int32_t device, enum aclrtDevResLimitType kind, uint32_t *cores);

aclError aclrtResetDeviceResLimit(int32_t device);

/**
 * A stream's limit comes before its device's.
 */
aclError aclrtSetStreamResLimit(aclrtStream stream, enum aclrtDevResLimitType kind, uint32_t cores);

aclError aclrtGetStreamResLimit(aclrtStream stream,
                                enum aclrtDevResLimitType kind,
                                uint32_t *cores);

aclError aclrtResetStreamResLimit(aclrtStream stream);

/**
 * Makes `aclrtGetResInCurrentThread` give the limits of `stream`.
 */
aclError aclrtUseStreamResInCurrentThread(aclrtStream stream);

aclError aclrtUnuseStreamResInCurrentThread(aclrtStream stream);

aclError aclrtGetResInCurrentThread(enum aclrtDevResLimitType kind, uint32_t *cores);

/**
 * Replaces `DISTWORKER_CPU_KERNEL_TIMEOUT_MS` for later launches. 0 is no limit.
 */
aclError aclrtSetOpExecuteTimeOut(uint32_t seconds);

/**
 * The same in microseconds. It gives what has been set, which is whole milliseconds, or
 * `UINT64_MAX` for no limit.
 */
aclError aclrtSetOpExecuteTimeOutV2(uint64_t microseconds, uint64_t *actual);

/**
 * Limits every later `aclrtStreamWaitEvent`. 0 is no limit.
 */
aclError aclrtSetOpWaitTimeout(uint32_t seconds);

/**
 * As `rtCtxCreate`.
 */
aclError aclrtCreateContext(aclrtContext *context, int32_t device);

/**
 * As `rtCtxDestroy`.
 */
aclError aclrtDestroyContext(aclrtContext context);

/**
 * As `rtCtxSetCurrent`.
 */
aclError aclrtSetCurrentContext(aclrtContext context);

/**
 * As `rtCtxGetCurrent`.
 */
aclError aclrtGetCurrentContext(aclrtContext *context);

aclError aclrtCtxGetCurrentDefaultStream(aclrtStream *stream);

/**
 * Gives 1 if the device has its default context, and otherwise 0. `flags` may be NULL.
 */
aclError aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *is_active);

/**
 * Keeps an option of this thread's context for operators to read. The device itself is always
 * deterministic.
 */
aclError aclrtCtxSetSysParamOpt(enum aclSysParamOpt option, int64_t value);

aclError aclrtCtxGetSysParamOpt(enum aclSysParamOpt option, int64_t *value);

/**
 * As `rtEventCreate`.
 */
aclError aclrtCreateEvent(aclrtEvent *event);

/**
 * As `rtEventCreateWithFlag`.
 */
aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t flags);

/**
 * Makes an event that counts as reached until it is first recorded. With `ACL_EVENT_IPC` other
 * processes can use it too.
 */
aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flags);

/**
 * Gives the bytes by which a process of the same user opens the event, while this one runs.
 */
aclError aclrtIpcGetEventHandle(aclrtEvent event, struct aclrtIpcEventHandle *handle);

aclError aclrtIpcOpenEventHandle(struct aclrtIpcEventHandle handle, aclrtEvent *event);

/**
 * As `rtEventDestroy`.
 */
aclError aclrtDestroyEvent(aclrtEvent event);

/**
 * As `rtEventRecord`.
 */
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);

/**
 * With `ACL_EVENT_RECORD_EXTERNAL`, during a capture: each `aclmdlRIExecuteAsync` of the model
 * records the event anew, and it is reached when the run comes here.
 */
aclError aclrtRecordEventWithFlag(aclrtEvent event, aclrtStream stream, uint32_t flag);

/**
 * As `rtEventReset`.
 */
aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream);

/**
 * As `rtStreamWaitEvent`.
 */
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);

/**
 * The same, with a limit unless that is 0. With `ACL_EVENT_WAIT_EXTERNAL`, during a capture: each
 * run waits for the record that was the latest at its `aclmdlRIExecuteAsync`.
 */
aclError aclrtStreamWaitEventWithFlag(aclrtStream stream,
                                      aclrtEvent event,
                                      uint32_t seconds,
                                      uint32_t flag);

/**
 * As `rtEventSynchronize`.
 */
aclError aclrtSynchronizeEvent(aclrtEvent event);

/**
 * The same, for at most `timeout_ms`; -1 is no limit.
 */
aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout_ms);

/**
 * Tells whether the latest record has been reached.
 */
aclError aclrtQueryEventStatus(aclrtEvent event, enum aclrtEventRecordedStatus *status);

/**
 * An older form of the same.
 */
aclError aclrtQueryEvent(aclrtEvent event, enum aclrtEventStatus *status);

/**
 * Tells whether all waits of plain streams for the event have ended.
 */
aclError aclrtQueryEventWaitStatus(aclrtEvent event, enum aclrtEventWaitStatus *status);

/**
 * As `rtEventElapsedTime`.
 */
aclError aclrtEventElapsedTime(float *ms, aclrtEvent start, aclrtEvent end);

/**
 * Gives the time at which the latest record was reached, in microseconds of `CLOCK_MONOTONIC`.
 */
aclError aclrtEventGetTimestamp(aclrtEvent event, uint64_t *microseconds);

/**
 * As `rtNotifyCreate`, on this thread's device. The flags have no effect.
 */
aclError aclrtCreateNotify(aclrtNotify *notify, uint64_t flags);

/**
 * As `rtNotifyDestroy`.
 */
aclError aclrtDestroyNotify(aclrtNotify notify);

/**
 * As `rtNotifyRecord`.
 */
aclError aclrtRecordNotify(aclrtNotify notify, aclrtStream stream);

/**
 * As `rtNotifyWait`, with a limit of its own unless that is 0.
 */
aclError aclrtWaitAndResetNotify(aclrtNotify notify, aclrtStream stream, uint32_t seconds);

/**
 * As `rtMalloc`. The size is rounded up to 32, and 32 bytes are added. The policy has no effect.
 */
aclError aclrtMalloc(void **out, size_t bytes, uint32_t policy);

/**
 * The same, without the added bytes.
 */
aclError aclrtMallocAlign32(void **out, size_t bytes, uint32_t policy);

/**
 * The same. Of the attributes only the device has an effect. `config` may be NULL.
 */
aclError aclrtMallocWithCfg(void **out,
                            size_t bytes,
                            uint32_t policy,
                            struct aclrtMallocConfig *config);

/**
 * As `rtMemAllocManaged`, rounded up to 2 MiB. `aclrtFree` frees it.
 */
aclError aclrtMemAllocManaged(void **out, uint64_t bytes, uint32_t flags);

/**
 * As `rtFree`.
 */
aclError aclrtFree(void *address);

/**
 * As `rtMallocHost`.
 */
aclError aclrtMallocHost(void **out, size_t bytes);

/**
 * The same. `config` has no effect.
 */
aclError aclrtMallocHostWithCfg(void **out, uint64_t bytes, struct aclrtMallocConfig *config);

/**
 * As `rtFreeHost`.
 */
aclError aclrtFreeHost(void *address);

/**
 * As `rtMemGetInfo`, for every `aclrtMemAttr`.
 */
aclError aclrtGetMemInfo(uint32_t attribute, size_t *free, size_t *total);

/**
 * Tells where an address is: on a device, in managed or pinned memory, or unregistered.
 */
aclError aclrtPointerGetAttributes(const void *address, struct aclrtPtrAttributes *attributes);

/**
 * Makes host memory count as pinned, so that copies with it are asynchronous.
 * `ACL_HOST_REG_MAPPED` needs memory from `aclrtMallocHost`.
 */
aclError aclrtHostRegisterV2(void *address, uint64_t bytes, uint32_t flags);

/**
 * The same with `ACL_HOST_REG_MAPPED`, and then `aclrtHostGetDevicePointer`.
 */
aclError aclrtHostRegister(void *address,
                           uint64_t bytes,
                           enum aclrtHostRegisterType kind,
                           void **on_device);

/**
 * Gives the address that kernels use for registered memory, which is the host's.
 */
aclError aclrtHostGetDevicePointer(void *address, void **on_device, uint32_t flags);

aclError aclrtHostUnregister(void *address);

/**
 * Gives a key by which processes of the same user import memory from `aclrtMalloc`: those that
 * `aclrtIpcMemSetImportPid` names, or with `ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION` all.
 * The memory stays until `aclrtIpcMemClose`, which must come after theirs.
 */
aclError aclrtIpcMemGetExportKey(void *address,
                                 size_t bytes,
                                 char *key,
                                 size_t room,
                                 uint64_t flags);

aclError aclrtIpcMemSetImportPid(const char *key, int32_t *pids, size_t count);

/**
 * Makes the exported memory device memory of this process. The flags have no effect.
 */
aclError aclrtIpcMemImportByKey(void **out, const char *key, uint64_t flags);

/**
 * Undoes this process's latest import of the key, or if there is none its export.
 */
aclError aclrtIpcMemClose(const char *key);

/**
 * As `rtModelCreate`.
 */
aclError aclmdlRIBuildBegin(aclmdlRI *model, uint32_t flags);

/**
 * As `rtModelBindStream`, with an `ACL_MODEL_STREAM_FLAG_`.
 */
aclError aclmdlRIBindStream(aclmdlRI model, aclrtStream stream, uint32_t flag);

/**
 * As `rtModelUnbindStream`.
 */
aclError aclmdlRIUnbindStream(aclmdlRI model, aclrtStream stream);

/**
 * Checks that the stream is the model's. A run ends when none of its streams is active.
 */
aclError aclmdlRIEndTask(aclmdlRI model, aclrtStream stream);

/**
 * As `rtModelLoadComplete`.
 */
aclError aclmdlRIBuildEnd(aclmdlRI model, void *reserved);

/**
 * As `rtModelExecute`.
 */
aclError aclmdlRIExecuteAsync(aclmdlRI model, aclrtStream stream);

/**
 * As `rtModelDestroy`.
 */
aclError aclmdlRIDestroy(aclmdlRI model);

aclError aclmdlRIGetId(aclmdlRI model, uint32_t *id);

/**
 * As `rtStreamActive`.
 */
aclError aclrtActiveStream(aclrtStream target, aclrtStream stream);

/**
 * As `rtStreamSwitchEx`. `if_false` must be NULL.
 */
aclError aclrtSwitchStream(void *left,
                           enum aclrtCondition condition,
                           void *right,
                           enum aclrtCompareDataType data_type,
                           aclrtStream if_true,
                           aclrtStream if_false,
                           aclrtStream stream);

/**
 * Makes a label that can be set on any stream.
 */
aclError aclrtCreateLabel(aclrtLabel *label);

/**
 * As `rtLabelSet`.
 */
aclError aclrtSetLabel(aclrtLabel label, aclrtStream stream);

/**
 * As `rtLabelDestroy`.
 */
aclError aclrtDestroyLabel(aclrtLabel label);

/**
 * Makes a table for `aclrtSwitchLabelByIndex`.
 */
aclError aclrtCreateLabelList(aclrtLabel *labels, size_t count, aclrtLabelList *list);

aclError aclrtDestroyLabelList(aclrtLabelList list);

/**
 * As `rtLabelSwitchByIndex`.
 */
aclError aclrtSwitchLabelByIndex(void *index,
                                 uint32_t count,
                                 aclrtLabelList list,
                                 aclrtStream stream);

/**
 * From now on the stream records its tasks into a new model. So does each stream that waits for an
 * event recorded meanwhile. The mode says which threads may not copy or fill synchronously.
 */
aclError aclmdlRICaptureBegin(aclrtStream stream, enum aclmdlRICaptureMode mode);

/**
 * Gives the model. The tasks of the other streams must have been waited for. After a failure there
 * is no model, and the streams are plain again.
 */
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *model);

/**
 * Either place may be NULL.
 */
aclError aclmdlRICaptureGetInfo(aclrtStream stream,
                                enum aclmdlRICaptureStatus *status,
                                aclmdlRI *model);

/**
 * Swaps this thread's mode, which is global at first, with `*mode`.
 */
aclError aclmdlRICaptureThreadExchangeMode(enum aclmdlRICaptureMode *mode);

/**
 * Begins a group of captured tasks that can be replaced later.
 */
aclError aclmdlRICaptureTaskGrpBegin(aclrtStream stream);

/**
 * The group lives as long as its model.
 */
aclError aclmdlRICaptureTaskGrpEnd(aclrtStream stream, aclrtTaskGrp *group);

/**
 * The tasks that a plain stream gets from now on do not run, but are to replace those of `group`.
 */
aclError aclmdlRICaptureTaskUpdateBegin(aclrtStream stream, aclrtTaskGrp group);

/**
 * Replaces them, if the new tasks are as many. That holds for a run under way too, if it is waiting
 * for an event before them.
 */
aclError aclmdlRICaptureTaskUpdateEnd(aclrtStream stream);

/**
 * Makes the word that a conditional task of a model reads, while that is being captured. With
 * `ACL_MODEL_RI_COND_HANDLE_ASSIGN_DEFAULT` each run of the model first sets it to `initial`.
 */
aclError aclmdlRICondHandleCreate(aclmdlRI model,
                                  uint32_t initial,
                                  enum aclmdlRICondHandleFlag flag,
                                  aclmdlRICondHandle *condition);

/**
 * Gives the word's address in device memory.
 */
aclError aclmdlRICondHandleGetCondPtr(aclmdlRICondHandle condition, uint64_t **word);

/**
 * Adds a task that runs the branch which the word picks then, and fills the array with the `size`
 * branches, for `aclmdlRICaptureToModelRIBegin`. An if runs its first unless the word is 0, and
 * otherwise its second; a while repeats its one until the word is 0; a switch runs the one with that
 * number. If there is no such branch, none runs.
 */
aclError aclmdlRIAddCondTask(struct aclmdlRICondTaskParams params,
                             aclrtStream stream,
                             uint32_t flags);

/**
 * As `aclmdlRICaptureBegin`, into a branch of a conditional task.
 */
aclError aclmdlRICaptureToModelRIBegin(aclrtStream stream,
                                       aclmdlRI branch,
                                       enum aclmdlRICaptureMode mode);

/**
 * Makes the directory. Each `aclprofStop` writes `PROF_<process id>.json` there, for Perfetto.
 */
aclError aclprofInit(const char *directory, size_t length);

/**
 * Stops the profiler if it still runs, and undoes `aclprofInit`.
 */
aclError aclprofFinalize(void);

/**
 * Every task of those devices is timed. The metrics, events and types have no effect.
 */
struct aclprofConfig *aclprofCreateConfig(uint32_t *devices,
                                          uint32_t count,
                                          uint32_t metrics,
                                          struct aclprofAicoreEvents *events,
                                          uint64_t types);

aclError aclprofDestroyConfig(const struct aclprofConfig *config);

/**
 * Checks the value. These options tune the sampling of hardware, and have no effect.
 */
aclError aclprofSetConfig(enum aclprofConfigType option, const char *value, size_t length);

/**
 * As `rtProfilerStart`.
 */
aclError aclprofStart(const struct aclprofConfig *config);

/**
 * As `rtProfilerStop`.
 */
aclError aclprofStop(const struct aclprofConfig *config);

/**
 * A stamp has the message for marks and ranges.
 */
void *aclprofCreateStamp(void);

void aclprofDestroyStamp(void *stamp);

aclError aclprofSetStampTraceMessage(void *stamp, const char *message, uint32_t length);

/**
 * Marks this moment in the profile.
 */
aclError aclprofMark(void *stamp);

/**
 * Begins a range of time, which this thread's matching `aclprofPop` ends.
 */
aclError aclprofPush(void *stamp);

aclError aclprofPop(void);

/**
 * Begins a range of time that any thread can end.
 */
aclError aclprofRangeStart(void *stamp, uint32_t *id);

aclError aclprofRangeStop(uint32_t id);

struct aclprofStepInfo *aclprofCreateStepInfo(void);

void aclprofDestroyStepInfo(struct aclprofStepInfo *info);

/**
 * Adds a task that shows in a profile as `step N start` or `step N end`, counting from 1.
 */
aclError aclprofGetStepTimestamp(struct aclprofStepInfo *info,
                                 enum aclprofStepTag tag,
                                 aclrtStream stream);

/**
 * As `rtStreamCreate`.
 */
aclError aclrtCreateStream(aclrtStream *stream);

/**
 * Of the `ACL_STREAM_` flags only `ACL_STREAM_PERSISTENT` has an effect, and the priority has none.
 */
aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t priority, uint32_t flags);

struct aclrtStreamConfigHandle *aclrtCreateStreamConfigHandle(void);

aclError aclrtDestroyStreamConfigHandle(struct aclrtStreamConfigHandle *config);

/**
 * Sets a field of `config`. The flags may have 4 bytes or 8.
 */
aclError aclrtSetStreamConfigOpt(struct aclrtStreamConfigHandle *config,
                                 enum aclrtStreamConfigAttr attribute,
                                 const void *value,
                                 size_t bytes);

/**
 * As `aclrtCreateStreamWithConfig`.
 */
aclError aclrtCreateStreamV2(aclrtStream *stream, const struct aclrtStreamConfigHandle *config);

/**
 * As `rtStreamDestroy`.
 */
aclError aclrtDestroyStream(aclrtStream stream);

/**
 * As `rtStreamDestroyForce`.
 */
aclError aclrtDestroyStreamForce(aclrtStream stream);

/**
 * As `rtStreamSynchronize`.
 */
aclError aclrtSynchronizeStream(aclrtStream stream);

/**
 * As `rtStreamSynchronizeWithTimeout`.
 */
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout_ms);

/**
 * Tells whether the stream's tasks have ended. A failure is left for the next synchronise.
 */
aclError aclrtStreamQuery(aclrtStream stream, enum aclrtStreamStatus *status);

/**
 * Drops the stream's tasks, kills a kernel that is running, and forgets a failure. A synchronise
 * that is under way gives `ACL_ERROR_RT_STREAM_ABORT`. The stream then takes tasks again.
 */
aclError aclrtStreamAbort(aclrtStream stream);

/**
 * The same, and the next synchronise gives that code too.
 */
aclError aclrtStreamStop(aclrtStream stream);

/**
 * As `rtStreamSetMode`.
 */
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode);

/**
 * As `rtGetStreamId`.
 */
aclError aclrtStreamGetId(aclrtStream stream, int32_t *id);

aclError aclrtStreamGetFlags(aclrtStream stream, uint32_t *flags);

aclError aclrtStreamGetPriority(aclrtStream stream, uint32_t *priority);

/**
 * Gives 7 and 0. Either place may be NULL.
 */
aclError aclrtDeviceGetStreamPriorityRange(int32_t *least, int32_t *greatest);

/**
 * Only the failure mode has an effect. The others are kept for those who ask.
 */
aclError aclrtSetStreamAttribute(aclrtStream stream,
                                 enum aclrtStreamAttr attribute,
                                 union aclrtStreamAttrValue *value);

aclError aclrtGetStreamAttribute(aclrtStream stream,
                                 enum aclrtStreamAttr attribute,
                                 union aclrtStreamAttrValue *value);

/**
 * It is only kept: kernels set the overflow flags whatever it is.
 */
aclError aclrtSetStreamOverflowSwitch(aclrtStream stream, uint32_t is_on);

aclError aclrtGetStreamOverflowSwitch(aclrtStream stream, uint32_t *is_on);

/**
 * Has `callback` told of each stream after it is made and before it is destroyed. It must not use
 * streams. NULL removes the callback with that name.
 */
aclError aclrtRegStreamStateCallback(const char *name,
                                     aclrtStreamStateCallback callback,
                                     void *user);

/**
 * Checks the settings. `config` is NULL, empty or the path of a JSON file, of which `defaultDevice`
 * and `err_msg_mode` have an effect. A repeated call gives `ACL_ERROR_REPEAT_INITIALIZE`, and counts
 * for `aclFinalizeReference`.
 */
aclError aclInit(const char *config);

/**
 * Undoes every `aclInit`. Devices are released by `aclrtResetDevice`.
 */
aclError aclFinalize(void);

/**
 * Undoes one `aclInit`, and gives the number that are left unless `left` is NULL.
 */
aclError aclFinalizeReference(uint64_t *left);

/**
 * Takes the reason for this thread's last error, or with `err_msg_mode` 1 for that of any thread.
 * NULL if there has been none since. It is valid until this thread calls again.
 */
const char *aclGetRecentErrMsg(void);

/**
 * Gives the code of this thread's last error, or `ACL_SUCCESS`.
 */
aclError aclrtPeekAtLastError(enum aclrtLastErrLevel level);

/**
 * The same, and clears it.
 */
aclError aclrtGetLastError(enum aclrtLastErrLevel level);

/**
 * Gives `ACL_RT_NO_ERROR`: it is about faults of the hardware.
 */
aclError aclrtGetErrorVerbose(int32_t device, struct aclrtErrorInfo *info);

/**
 * Gives `ACL_HOST`.
 */
aclError aclrtGetRunMode(enum aclrtRunMode *mode);

/**
 * Gives the release of CANN that the device follows, for the package `runtime` or `hccl`, in
 * `ACL_PKG_VERSION_MAX_SIZE` bytes.
 */
aclError aclsysGetVersionStr(char *package, char *version);

/**
 * The same, as a number that grows with each release.
 */
aclError aclsysGetVersionNum(char *package, int32_t *version);

/**
 * The same, in parts.
 */
aclError aclsysGetCANNVersion(enum aclCANNPackageName package,
                              struct aclCANNPackageVersion *version);

aclError aclGetCannAttributeList(const enum aclCannAttr **list, size_t *count);

/**
 * Gives 1 for infinities and bfloat16, and 0 for the compiler.
 */
aclError aclGetCannAttribute(enum aclCannAttr attribute, int32_t *value);

/**
 * As `rtGetSocVersion`. NULL if the settings are bad.
 */
const char *aclrtGetSocName(void);

/**
 * Gives 1 if `soc` is of the family that `aclrtGetSocName` names, and otherwise 0.
 */
aclError aclrtCheckArchCompatibility(const char *soc, int32_t *is_compatible);

/**
 * The bytes of an element; 0 for a type that has no whole number of them.
 */
size_t aclDataTypeSize(enum aclDataType data_type);

/**
 * As in CANN, the bits of an infinity or a NaN count as a number, from 65536 on.
 */
float aclFloat16ToFloat(aclFloat16 value);

/**
 * Rounds to the nearest. As in CANN, what is too large, infinite or NaN gives the largest number with
 * its sign.
 */
aclFloat16 aclFloatToFloat16(float value);

/**
 * It starts with no name and a depth of 8.
 */
struct acltdtQueueAttr *acltdtCreateQueueAttr(void);

aclError acltdtDestroyQueueAttr(const struct acltdtQueueAttr *attributes);

aclError acltdtSetQueueAttr(struct acltdtQueueAttr *attributes,
                            enum acltdtQueueAttrType which,
                            size_t bytes,
                            const void *value);

/**
 * The name is valid until it is set again, or the attributes are destroyed.
 */
aclError acltdtGetQueueAttr(const struct acltdtQueueAttr *attributes,
                            enum acltdtQueueAttrType which,
                            size_t room,
                            size_t *bytes,
                            void *value);

/**
 * Makes a queue with a depth of 2 to 8,192. `attributes` may be NULL.
 */
aclError acltdtCreateQueue(const struct acltdtQueueAttr *attributes, uint32_t *id);

/**
 * It must be part of no route.
 */
aclError acltdtDestroyQueue(uint32_t id);

/**
 * Adds a copy to the queue, or if routes leave it to each queue at which they end. It gives
 * `ACL_ERROR_RT_QUEUE_FULL` after `timeout_ms`; -1 is no limit.
 */
aclError acltdtEnqueueData(uint32_t id,
                           const void *data,
                           size_t bytes,
                           const void *user_data,
                           size_t user_bytes,
                           int32_t timeout_ms,
                           uint32_t reserved);

/**
 * Takes the oldest entry, or gives `ACL_ERROR_RT_QUEUE_EMPTY` after `timeout_ms`; -1 is no limit.
 * One that does not fit stays, and `bytes` has its size.
 */
aclError acltdtDequeueData(uint32_t id,
                           void *data,
                           size_t room,
                           size_t *bytes,
                           void *user_data,
                           size_t user_room,
                           int32_t timeout_ms);

struct acltdtQueueRoute *acltdtCreateQueueRoute(uint32_t from, uint32_t to);

aclError acltdtDestroyQueueRoute(const struct acltdtQueueRoute *route);

/**
 * The status is 1 for a route that is bound, and otherwise 0.
 */
aclError acltdtGetQueueRouteParam(const struct acltdtQueueRoute *route,
                                  enum acltdtQueueRouteParamType which,
                                  size_t room,
                                  size_t *bytes,
                                  void *value);

struct acltdtQueueRouteList *acltdtCreateQueueRouteList(void);

aclError acltdtDestroyQueueRouteList(const struct acltdtQueueRouteList *list);

/**
 * Adds a copy of `route`.
 */
aclError acltdtAddQueueRoute(struct acltdtQueueRouteList *list,
                             const struct acltdtQueueRoute *route);

size_t acltdtGetQueueRouteNum(const struct acltdtQueueRouteList *list);

/**
 * Copies one of the list into `route`.
 */
aclError acltdtGetQueueRoute(const struct acltdtQueueRouteList *list,
                             size_t index,
                             struct acltdtQueueRoute *route);

/**
 * Routes must make no circle, and their sources must be empty.
 */
aclError acltdtBindQueueRoutes(struct acltdtQueueRouteList *list);

aclError acltdtUnbindQueueRoutes(struct acltdtQueueRouteList *list);

struct acltdtQueueRouteQueryInfo *acltdtCreateQueueRouteQueryInfo(void);

aclError acltdtDestroyQueueRouteQueryInfo(const struct acltdtQueueRouteQueryInfo *query);

aclError acltdtSetQueueRouteQueryInfo(struct acltdtQueueRouteQueryInfo *query,
                                      enum acltdtQueueRouteQueryInfoParamType which,
                                      size_t bytes,
                                      const void *value);

/**
 * Fills the list with the bound routes that match. None is ever abnormal.
 */
aclError acltdtQueryQueueRoutes(const struct acltdtQueueRouteQueryInfo *query,
                                struct acltdtQueueRouteList *list);

/**
 * Describes a tensor. `data` is borrowed until the item is destroyed, and is copied by each send.
 */
struct acltdtDataItem *acltdtCreateDataItem(enum acltdtTensorType kind,
                                            const int64_t *dims,
                                            size_t num_dims,
                                            enum aclDataType data_type,
                                            void *data,
                                            size_t bytes);

aclError acltdtDestroyDataItem(struct acltdtDataItem *item);

enum acltdtTensorType acltdtGetTensorTypeFromItem(const struct acltdtDataItem *item);

enum aclDataType acltdtGetDataTypeFromItem(const struct acltdtDataItem *item);

void *acltdtGetDataAddrFromItem(const struct acltdtDataItem *item);

size_t acltdtGetDataSizeFromItem(const struct acltdtDataItem *item);

size_t acltdtGetDimNumFromItem(const struct acltdtDataItem *item);

aclError acltdtGetDimsFromItem(const struct acltdtDataItem *item, int64_t *dims, size_t room);

/**
 * Gives zeros: tensors are never sliced.
 */
aclError acltdtGetSliceInfoFromItem(const struct acltdtDataItem *item,
                                    size_t *slices,
                                    size_t *index);

struct acltdtDataset *acltdtCreateDataset(void);

/**
 * Destroys the items that have been received into it too, but not those that have been added.
 */
aclError acltdtDestroyDataset(struct acltdtDataset *dataset);

aclError acltdtAddDataItem(struct acltdtDataset *dataset, struct acltdtDataItem *item);

struct acltdtDataItem *acltdtGetDataItem(const struct acltdtDataset *dataset, size_t index);

size_t acltdtGetDatasetSize(const struct acltdtDataset *dataset);

/**
 * It is empty: only operators name datasets.
 */
const char *acltdtGetDatasetName(const struct acltdtDataset *dataset);

/**
 * Opens a channel for 2 to 8,192 datasets. Handles with the same device and name share one.
 */
struct acltdtChannelHandle *acltdtCreateChannelWithCapacity(uint32_t device,
                                                            const char *name,
                                                            size_t capacity);

/**
 * The same, with the largest capacity.
 */
struct acltdtChannelHandle *acltdtCreateChannel(uint32_t device, const char *name);

/**
 * Wakes the threads that wait to send or to receive, with an error. The channel takes no more.
 */
aclError acltdtStopChannel(struct acltdtChannelHandle *handle);

/**
 * Drops the datasets that it holds.
 */
aclError acltdtCleanChannel(struct acltdtChannelHandle *handle);

aclError acltdtDestroyChannel(struct acltdtChannelHandle *handle);

aclError acltdtQueryChannelSize(const struct acltdtChannelHandle *handle, size_t *datasets);

/**
 * Sends a copy, or gives `ACL_ERROR_RT_QUEUE_FULL` after `timeout_ms`; -1 is no limit.
 */
aclError acltdtSendTensor(const struct acltdtChannelHandle *handle,
                          const struct acltdtDataset *dataset,
                          int32_t timeout_ms);

/**
 * Replaces what `dataset` has received before by the oldest dataset, or gives
 * `ACL_ERROR_RT_QUEUE_EMPTY` after `timeout_ms`; -1 is no limit.
 */
aclError acltdtReceiveTensor(const struct acltdtChannelHandle *handle,
                             struct acltdtDataset *dataset,
                             int32_t timeout_ms);

/**
 * Gives 2 MiB.
 */
aclError aclrtMemGetAllocationGranularity(struct aclrtPhysicalMemProp *properties,
                                          uint32_t option,
                                          size_t *granularity);

/**
 * Reserves addresses, at `wanted` unless that is NULL. They take no memory, and outlive a reset.
 * `alignment` must be 0, and the flags have no effect.
 */
aclError aclrtReserveMemAddress(void **out,
                                size_t bytes,
                                size_t alignment,
                                void *wanted,
                                uint64_t flags);

/**
 * Nothing may be mapped there.
 */
aclError aclrtReleaseMemAddress(void *address);

/**
 * Allocates zeroed memory that has no address yet, rounded up to the granularity. Of the properties
 * only the location has an effect.
 */
aclError aclrtMallocPhysical(aclrtDrvMemHandle *handle,
                             size_t bytes,
                             const struct aclrtPhysicalMemProp *properties,
                             uint64_t flags);

/**
 * The memory goes when it is no longer mapped, and no other process has it.
 */
aclError aclrtFreePhysical(aclrtDrvMemHandle handle);

/**
 * Maps all of `handle` at reserved addresses, for the host and for kernels. It may be mapped several
 * times. `offset` must be 0.
 */
aclError aclrtMapMem(void *address,
                     size_t bytes,
                     size_t offset,
                     aclrtDrvMemHandle handle,
                     uint64_t flags);

/**
 * Undoes the `aclrtMapMem` at that address.
 */
aclError aclrtUnmapMem(void *address);

/**
 * Checks that the range is mapped. Everyone can read and write that already, and any other access
 * gives `ACL_ERROR_RT_FEATURE_NOT_SUPPORT`.
 */
aclError aclrtMemSetAccess(void *address,
                           size_t bytes,
                           struct aclrtMemAccessDesc *access,
                           size_t count);

/**
 * Gives the number by which processes of the same user import the memory while this one runs: those
 * that `aclrtMemSetPidToShareableHandle` names, or with
 * `ACL_RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION` all.
 */
aclError aclrtMemExportToShareableHandle(aclrtDrvMemHandle handle,
                                         enum aclrtMemHandleType kind,
                                         uint64_t flags,
                                         uint64_t *shareable);

aclError aclrtMemSetPidToShareableHandle(uint64_t shareable, int32_t *pids, size_t count);

/**
 * The handle is freed with `aclrtFreePhysical`.
 */
aclError aclrtMemImportFromShareableHandle(uint64_t shareable,
                                           int32_t device,
                                           aclrtDrvMemHandle *handle);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DISTWORKER_ACL_ACL_H */
