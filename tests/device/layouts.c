/* The sizes, offsets and values of the installed headers are those of Ascend's. */
#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <runtime/rt_model.h>

#define IS(what, value) _Static_assert((what) == (value), #what);
#define SIZE(type, bytes) IS(sizeof(type), bytes)
#define AT(type, field, offset) IS(offsetof(type, field), offset)

SIZE(rtError_t, 4) SIZE(aclError, 4) SIZE(rtMemcpyKind_t, 4) SIZE(rtStream_t, 8) SIZE(rtLabelDevInfo, 20)
SIZE(rtDevBinary_t, 24) AT(rtDevBinary_t, version, 4) AT(rtDevBinary_t, data, 8) AT(rtDevBinary_t, length, 16)
SIZE(rtArgsEx_t, 40) AT(rtArgsEx_t, hostInputInfoPtr, 8) AT(rtArgsEx_t, argsSize, 16)
AT(rtArgsEx_t, tilingAddrOffset, 20) AT(rtArgsEx_t, tilingDataOffset, 24) AT(rtArgsEx_t, hostInputInfoNum, 28)
AT(rtArgsEx_t, hasTiling, 30) AT(rtArgsEx_t, isNoNeedH2DCopy, 31)
SIZE(rtHostInputInfo_t, 8) AT(rtHostInputInfo_t, dataOffset, 4)
SIZE(rtTaskCfgInfo_t, 16) AT(rtTaskCfgInfo_t, schemMode, 2) AT(rtTaskCfgInfo_t, blockDimOffset, 4)
AT(rtTaskCfgInfo_t, dumpflag, 8) AT(rtTaskCfgInfo_t, localMemorySize, 12)
SIZE(rtArgsSizeInfo_t, 16) AT(rtArgsSizeInfo_t, atomicIndex, 8)
SIZE(rtExceptionInfo, 2112) AT(rtExceptionInfo, streamid, 4) AT(rtExceptionInfo, tid, 8) AT(rtExceptionInfo, deviceid, 12)
AT(rtExceptionInfo, retcode, 16) AT(rtExceptionInfo, argsize, 32) AT(rtExceptionInfo, argAddr, 40)
AT(rtExceptionInfo, sizeInfo, 48)
SIZE(rtProfCommandHandle_t, 5424) AT(rtProfCommandHandle_t, devNums, 16) AT(rtProfCommandHandle_t, devIdList, 20)
AT(rtProfCommandHandle_t, modelId, 276) AT(rtProfCommandHandle_t, type, 280) AT(rtProfCommandHandle_t, cacheFlag, 284)
AT(rtProfCommandHandle_t, commandHandleParams, 288)

IS(RT_MEMORY_DEFAULT, 0) IS(RT_MEMORY_HBM, 2) IS(RT_MEMORY_DDR, 4) IS(RT_MEMORY_SPM, 8)
IS(RT_MEMORY_POLICY_HUGE_PAGE_FIRST, 0x400) IS(RT_MEMORY_POLICY_HUGE_PAGE_ONLY, 0x800)
IS(RT_MEMORY_POLICY_DEFAULT_PAGE_ONLY, 0x1000)
IS(RT_MEMCPY_HOST_TO_HOST, 0) IS(RT_MEMCPY_HOST_TO_DEVICE, 1) IS(RT_MEMCPY_DEVICE_TO_HOST, 2)
IS(RT_MEMCPY_DEVICE_TO_DEVICE, 3) IS(RT_MEMCPY_MANAGED, 4) IS(RT_MEMCPY_ADDR_DEVICE_TO_DEVICE, 5)
IS(RT_MEMCPY_HOST_TO_DEVICE_EX, 6) IS(RT_MEMCPY_DEVICE_TO_HOST_EX, 7) IS(RT_MEMCPY_DEFAULT, 8)
IS(RT_DEV_BINARY_MAGIC_ELF, 0x43554245) IS(RT_DEV_BINARY_MAGIC_ELF_AICPU, 0x41415243)
IS(RT_DEV_BINARY_MAGIC_ELF_AIVEC, 0x41415246) IS(RT_DEV_BINARY_MAGIC_ELF_AICUBE, 0x41494343)
IS(RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD, 0x41415247) IS(RT_DEV_BINARY_MAGIC_PLAIN, 0xabceed50)
IS(RT_DEV_BINARY_MAGIC_PLAIN_AICPU, 0xabceed51) IS(RT_DEV_BINARY_MAGIC_PLAIN_AIVEC, 0xabceed52)
IS(RT_STREAM_PERSISTENT, 1) IS(RT_STREAM_FORCE_COPY, 2) IS(RT_HEAD_STREAM, 0) IS(RT_INVALID_FLAG, 0x7fffffff)
IS(RT_KERNEL_DUMPFLAG, 2) IS(RT_CTX_GEN_MODE, 1) IS(RT_OVERFLOW_MODE_INFNAN, 1)
IS(RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE, 1) IS(RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE, 2)
IS(RT_EQUAL, 0) IS(RT_NOT_EQUAL, 1) IS(RT_GREATER, 2) IS(RT_GREATER_OR_EQUAL, 3) IS(RT_LESS, 4) IS(RT_LESS_OR_EQUAL, 5)
IS(RT_SWITCH_INT32, 0) IS(RT_SWITCH_INT64, 1) IS(PROF_COMMANDHANDLE_TYPE_START, 1) IS(PROF_COMMANDHANDLE_TYPE_STOP, 2)
IS(ACL_EVENT_SYNC, 1) IS(ACL_MEMCPY_DEVICE_TO_DEVICE, 3) IS(ACL_MEMCPY_DEFAULT, 4) IS(ACL_MEM_MALLOC_HUGE1G_ONLY_P2P, 7)

#define CODE(name, value) IS(ACL_ERROR_RT_##name, value)
CODE(PARAM_INVALID, 107000) CODE(INVALID_DEVICEID, 107001) CODE(CONTEXT_NULL, 107002) CODE(STREAM_CONTEXT, 107003)
CODE(STREAM_MODEL, 107005) CODE(INVALID_HANDLE, 107017) CODE(FEATURE_NOT_SUPPORT, 207000) CODE(MEMORY_ALLOCATION, 207001)
CODE(INTERNAL_ERROR, 507000) CODE(END_OF_SEQUENCE, 507005) CODE(LOST_HEARTBEAT, 507010) CODE(MODEL_EXECUTE, 507011)
CODE(AICORE_TIMEOUT, 507014) CODE(AICORE_EXCEPTION, 507015) CODE(AICORE_TRAP_EXCEPTION, 507016) CODE(KERNEL_LOOKUP, 507027)
CODE(KERNEL_DUPLICATE, 507028) CODE(VECTOR_CORE_TIMEOUT, 507034) CODE(VECTOR_CORE_EXCEPTION, 507035)
CODE(VECTOR_CORE_TRAP_EXCEPTION, 507036) CODE(STREAM_SYNC_TIMEOUT, 507046)
