/* distworker: libascendcl.so of the CPU device. runtime/rt.h describes the calls that it forwards.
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

/**
 * The event may be waited for before it is recorded.
 */
#define ACL_EVENT_SYNC 1

#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 2

#define ACL_EVENT_TIME_LINE 8

#define ACL_CONTINUE_ON_FAILURE 0

#define ACL_STOP_ON_FAILURE 1

#define ACL_PROF_ACL_API 1

#define ACL_PROF_TASK_TIME 2

#define ACL_PROF_AICORE_METRICS 4

#define ACL_PROF_AICPU 8

#define ACL_PROF_L2CACHE 16

#define ACL_PROF_HCCL_TRACE 32

#define ACL_PROF_TRAINING_TRACE 64

#define ACL_PROF_MSPROFTX 128

#define ACL_PROF_RUNTIME_API 256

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
} aclrtMemAttr;

typedef enum aclrtMemLocationType {
  ACL_MEM_LOCATION_TYPE_HOST = 0,
  ACL_MEM_LOCATION_TYPE_DEVICE = 1,
} aclrtMemLocationType;

typedef enum aclprofAicoreMetrics {
  ACL_AICORE_ARITHMETIC_UTILIZATION = 0,
  ACL_AICORE_PIPE_UTILIZATION = 1,
  ACL_AICORE_NONE = 255,
} aclprofAicoreMetrics;

typedef enum aclrtFloatOverflowMode {
  ACL_RT_OVERFLOW_MODE_SATURATION = 0,
  ACL_RT_OVERFLOW_MODE_INFNAN = 1,
  ACL_RT_OVERFLOW_MODE_UNDEF = 2,
} aclrtFloatOverflowMode;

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
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_HOST = 0,
  ACL_MEMCPY_HOST_TO_DEVICE = 1,
  ACL_MEMCPY_DEVICE_TO_HOST = 2,
  ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
  ACL_MEMCPY_DEFAULT = 4,
} aclrtMemcpyKind;

typedef struct aclprofAicoreEvents aclprofAicoreEvents;

typedef struct aclprofConfig aclprofConfig;

/**
 * `ACL_SUCCESS`, or an `ACL_ERROR_` code.
 */
typedef int32_t aclError;

/**
 * NULL is the default stream of the current context.
 */
typedef void *aclrtStream;

typedef void *aclrtContext;

typedef void *aclrtEvent;

typedef void *aclrtDrvMemHandle;

typedef struct aclrtMemLocation {
  uint32_t id;
  enum aclrtMemLocationType type;
} aclrtMemLocation;

typedef struct aclrtPhysicalMemProp {
  enum aclrtMemHandleType handleType;
  enum aclrtMemAllocationType allocationType;
  enum aclrtMemAttr memAttr;
  struct aclrtMemLocation location;
  uint64_t reserve;
} aclrtPhysicalMemProp;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Checks the settings. `config` may be NULL or empty; a file must exist, and has no effect.
 */
aclError aclInit(const char *config);

/**
 * Undoes `aclInit`. Devices are released by `aclrtResetDevice`.
 */
aclError aclFinalize(void);

/**
 * The reason for this thread's last error. Never NULL.
 */
const char *aclGetRecentErrMsg(void);

/**
 * As `rtGetSocVersion`. Never NULL: it is empty if the settings are bad.
 */
const char *aclrtGetSocName(void);

/**
 * As `rtMalloc`. The `aclrtMemMallocPolicy` has no effect.
 */
aclError aclrtMalloc(void **out, size_t bytes, uint32_t policy);

/**
 * As `rtMemcpy`, with an `aclrtMemcpyKind`.
 */
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes, uint32_t kind);

/**
 * As `rtMemcpyAsync`, with an `aclrtMemcpyKind`.
 */
aclError aclrtMemcpyAsync(void *to,
                          size_t room,
                          const void *from,
                          size_t bytes,
                          uint32_t kind,
                          aclrtStream stream);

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
 * As `rtDeviceSynchronize`.
 */
aclError aclrtSynchronizeDevice(void);

/**
 * As `rtSetDeviceSatMode`.
 */
aclError aclrtSetDeviceSatMode(uint32_t mode);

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

/**
 * As `rtFree`.
 */
aclError aclrtFree(void *address);

/**
 * As `rtMallocHost`.
 */
aclError aclrtMallocHost(void **out, size_t bytes);

/**
 * As `rtFreeHost`.
 */
aclError aclrtFreeHost(void *address);

/**
 * As `rtMemset`.
 */
aclError aclrtMemset(void *to, size_t room, int32_t value, size_t bytes);

/**
 * As `rtMemsetAsync`.
 */
aclError aclrtMemsetAsync(void *to, size_t room, int32_t value, size_t bytes, aclrtStream stream);

/**
 * As `rtMemGetInfo`.
 */
aclError aclrtGetMemInfo(uint32_t attribute, size_t *free, size_t *total);

/**
 * As `rtStreamCreate`.
 */
aclError aclrtCreateStream(aclrtStream *stream);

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
 * As `rtStreamSetMode`.
 */
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode);

/**
 * As `rtEventCreate`.
 */
aclError aclrtCreateEvent(aclrtEvent *event);

/**
 * As `rtEventCreateWithFlag`.
 */
aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t flags);

/**
 * As `rtEventDestroy`.
 */
aclError aclrtDestroyEvent(aclrtEvent event);

/**
 * As `rtEventRecord`.
 */
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);

/**
 * As `rtEventReset`.
 */
aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream);

/**
 * As `rtStreamWaitEvent`.
 */
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);

/**
 * As `rtEventSynchronize`.
 */
aclError aclrtSynchronizeEvent(aclrtEvent event);

/**
 * As `rtEventElapsedTime`.
 */
aclError aclrtEventElapsedTime(float *ms, aclrtEvent start, aclrtEvent end);

/**
 * Not supported.
 */
aclError aclrtReserveMemAddress(void **out,
                                size_t bytes,
                                size_t alignment,
                                void *wanted,
                                uint64_t flags);

/**
 * Not supported.
 */
aclError aclrtReleaseMemAddress(void *address);

/**
 * Not supported.
 */
aclError aclrtMallocPhysical(aclrtDrvMemHandle *handle,
                             size_t bytes,
                             const struct aclrtPhysicalMemProp *properties,
                             uint64_t flags);

/**
 * Not supported.
 */
aclError aclrtFreePhysical(aclrtDrvMemHandle handle);

/**
 * Not supported.
 */
aclError aclrtMapMem(void *address,
                     size_t bytes,
                     size_t offset,
                     aclrtDrvMemHandle handle,
                     uint64_t flags);

/**
 * Not supported.
 */
aclError aclrtUnmapMem(void *address);

/**
 * Not supported.
 */
aclError aclrtMemGetAllocationGranularity(struct aclrtPhysicalMemProp *properties,
                                          uint32_t option,
                                          size_t *granularity);

/**
 * Not supported.
 */
aclError aclprofInit(const char *path, size_t length);

/**
 * Not supported.
 */
aclError aclprofStart(const struct aclprofConfig *config);

/**
 * Not supported.
 */
aclError aclprofStop(const struct aclprofConfig *config);

/**
 * Not supported.
 */
aclError aclprofDestroyConfig(const struct aclprofConfig *config);

/**
 * Not supported.
 */
aclError aclprofFinalize(void);

/**
 * Not supported: it gives NULL.
 */
struct aclprofConfig *aclprofCreateConfig(uint32_t *devices,
                                          uint32_t count,
                                          uint32_t metrics,
                                          struct aclprofAicoreEvents *events,
                                          uint64_t types);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DISTWORKER_ACL_ACL_H */
