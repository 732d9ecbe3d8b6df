/* distworker: libruntime.so of the CPU device.
 *
 * Each function returns 0 or an ACL_ERROR_RT_ code. Any thread may call any of them; the device and
 * the context are per thread. A pointer is borrowed for the call unless the function says otherwise.
 *
 * Generated from dropins/; do not edit.
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_RUNTIME_RT_H
#define DISTWORKER_RUNTIME_RT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include "../acl/error_codes/rt_error_codes.h"

#ifdef __cplusplus
#define RT_OPTIONAL = 0
#else
#define RT_OPTIONAL
#endif

typedef struct rtSmDesc_t rtSmDesc_t;

#define RT_ERROR_NONE 0

#define RT_MEMORY_DEFAULT 0

#define RT_MEMORY_HBM 2

#define RT_MEMORY_DDR 4

#define RT_MEMORY_SPM 8

#define RT_MEMORY_POLICY_HUGE_PAGE_FIRST 1024

#define RT_MEMORY_POLICY_HUGE_PAGE_ONLY 2048

#define RT_MEMORY_POLICY_DEFAULT_PAGE_ONLY 4096

#define RT_STREAM_DEFAULT 0

#define RT_STREAM_PERSISTENT 1

#define RT_STREAM_FORCE_COPY 2

/**
 * A bind flag: the stream starts with its model. With any other it waits to be activated.
 */
#define RT_HEAD_STREAM 0

#define RT_WAIT_ACTIVE_STREAM 1

#define RT_INVALID_FLAG 2147483647

/**
 * An event flag: it may be waited for before it is recorded.
 */
#define RT_EVENT_WITH_FLAG 1

/**
 * The same, and a capture records it as it is, so that a plain stream can signal the model.
 */
#define RT_EVENT_EXTERNAL 32

#define RT_KERNEL_DEFAULT 0

#define RT_KERNEL_DUMPFLAG 2

#define RT_DEV_BINARY_MAGIC_ELF 1129660997

#define RT_DEV_BINARY_MAGIC_ELF_AICPU 1094799939

#define RT_DEV_BINARY_MAGIC_ELF_AIVEC 1094799942

#define RT_DEV_BINARY_MAGIC_ELF_AICUBE 1095320387

/**
 * What the oldest generation calls `RT_DEV_BINARY_MAGIC_ELF_AICUBE`.
 */
#define RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD 1094799943

#define RT_DEV_BINARY_MAGIC_PLAIN 2882465104

#define RT_DEV_BINARY_MAGIC_PLAIN_AICPU 2882465105

#define RT_DEV_BINARY_MAGIC_PLAIN_AIVEC 2882465106

#define PROF_COMMANDHANDLE_TYPE_START 1

#define PROF_COMMANDHANDLE_TYPE_STOP 2

#define MSPROF_MODULE_RUNTIME 4

#define MSPROF_REPORTER_REPORT 0

#define MSPROF_REPORTER_INIT 1

#define MSPROF_REPORTER_UNINIT 2

typedef enum rtCondition_t {
  RT_EQUAL = 0,
  RT_NOT_EQUAL = 1,
  RT_GREATER = 2,
  RT_GREATER_OR_EQUAL = 3,
  RT_LESS = 4,
  RT_LESS_OR_EQUAL = 5,
} rtCondition_t;

typedef enum rtCtxMode_t {
  RT_CTX_NORMAL_MODE = 0,
  RT_CTX_GEN_MODE = 1,
} rtCtxMode_t;

typedef enum rtFloatOverflowMode_t {
  RT_OVERFLOW_MODE_SATURATION = 0,
  RT_OVERFLOW_MODE_INFNAN = 1,
} rtFloatOverflowMode_t;

typedef enum rtLimitType_t {
  RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE = 1,
  RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE = 2,
} rtLimitType_t;

typedef enum rtMemcpyKind_t {
  RT_MEMCPY_HOST_TO_HOST = 0,
  RT_MEMCPY_HOST_TO_DEVICE = 1,
  RT_MEMCPY_DEVICE_TO_HOST = 2,
  RT_MEMCPY_DEVICE_TO_DEVICE = 3,
  RT_MEMCPY_MANAGED = 4,
  /**
   * Both sides are device addresses that hold the addresses to copy between.
   */
  RT_MEMCPY_ADDR_DEVICE_TO_DEVICE = 5,
  RT_MEMCPY_HOST_TO_DEVICE_EX = 6,
  RT_MEMCPY_DEVICE_TO_HOST_EX = 7,
  RT_MEMCPY_DEFAULT = 8,
} rtMemcpyKind_t;

typedef enum rtSwitchDataType_t {
  RT_SWITCH_INT32 = 0,
  RT_SWITCH_INT64 = 1,
} rtSwitchDataType_t;

/**
 * An `int32_t` in C. Some callers read the whole register, so it is returned zero-extended.
 */
typedef int32_t rtError_t;

typedef void *rtContext_t;

typedef int32_t (*MsprofReporterCallback)(uint32_t module, uint32_t kind, void *data, uint32_t bytes);

typedef struct rtDevBinary_t {
  uint32_t magic;
  uint32_t version;
  const void *data;
  uint64_t length;
} rtDevBinary_t;

/**
 * NULL is the default stream of the current context.
 */
typedef void *rtStream_t;

/**
 * The runtime points the slot at `addrOffset` of its copy of the arguments at `dataOffset`.
 */
typedef struct rtHostInputInfo_t {
  uint32_t addrOffset;
  uint32_t dataOffset;
} rtHostInputInfo_t;

typedef struct rtArgsEx_t {
  void *args;
  struct rtHostInputInfo_t *hostInputInfoPtr;
  uint32_t argsSize;
  uint32_t tilingAddrOffset;
  uint32_t tilingDataOffset;
  uint16_t hostInputInfoNum;
  uint8_t hasTiling;
  /**
   * `args` is device memory, which the kernel reads in place.
   */
  uint8_t isNoNeedH2DCopy;
  uint8_t reserved[8];
} rtArgsEx_t;

typedef struct rtTaskCfgInfo_t {
  uint8_t qos;
  uint8_t partId;
  /**
   * 0 normal, 1 batch, 2 sync.
   */
  uint8_t schemMode;
  uint8_t reserved0;
  /**
   * The index of the first block.
   */
  uint32_t blockDimOffset;
  uint8_t dumpflag;
  uint8_t reserved1[3];
  uint32_t localMemorySize;
} rtTaskCfgInfo_t;

typedef struct rtArgsSizeInfo_t {
  void *infoAddr;
  uint32_t atomicIndex;
} rtArgsSizeInfo_t;

/**
 * A failed task. The oldest generation ends after `retcode`.
 */
typedef struct rtExceptionInfo {
  uint32_t taskid;
  uint32_t streamid;
  uint32_t tid;
  uint32_t deviceid;
  uint32_t retcode;
  uint32_t reserved0[3];
  uint32_t argsize;
  void *argAddr;
  struct rtArgsSizeInfo_t sizeInfo;
  uint8_t reserved1[2048];
} rtExceptionInfo;

typedef void (*rtTaskFailCallback)(struct rtExceptionInfo *info);

typedef uint32_t rtMemType_t;

typedef void *rtModel_t;

typedef void *rtLabel_t;

typedef void *rtEvent_t;

typedef void *rtNotify_t;

/**
 * What a reporter is given for a task, with the type `MSPROF_REPORTER_REPORT`.
 */
typedef struct ReporterData {
  char tag[32];
  int32_t deviceId;
  size_t dataLen;
  uint8_t *data;
} ReporterData;

/**
 * The room that a label takes in a table for `rtLabelListCpy`. Any size from 6 bytes works.
 */
typedef struct rtLabelDevInfo {
  uint16_t opaque[10];
} rtLabelDevInfo;

typedef struct rtProfCommandHandle_t {
  uint64_t profSwitch;
  uint64_t profSwitchHi;
  uint32_t devNums;
  uint32_t devIdList[64];
  uint32_t modelId;
  uint32_t type;
  uint32_t cacheFlag;
  uint8_t commandHandleParams[5136];
} rtProfCommandHandle_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Gives `DISTWORKER_CPU_DEVICES`, or 8, unless `ASCEND_RT_VISIBLE_DEVICES` names fewer. It starts
 * nothing.
 */
rtError_t rtGetDeviceCount(int32_t *count);

/**
 * Copies `DISTWORKER_CPU_SOC`, or `Ascend910B1`, into `room` bytes at `name`.
 */
rtError_t rtGetSocVersion(char *name, uint32_t room);

/**
 * Makes the device's default context this thread's. A thread that never chooses is on device 0.
 */
rtError_t rtSetDevice(int32_t device);

/**
 * Gives the device that this thread has chosen.
 */
rtError_t rtGetDevice(int32_t *device);

/**
 * Undoes one `rtSetDevice` of any thread. The last waits for the device's tasks, and releases all
 * that is on it.
 */
rtError_t rtDeviceReset(int32_t device);

/**
 * The same, however often the device has been set.
 */
rtError_t rtDeviceResetForce(int32_t device);

/**
 * Synchronises every stream of this thread's context, and gives the first failure.
 */
rtError_t rtDeviceSynchronize(void);

/**
 * Makes a context, with an `rtCtxMode_t`, and makes it this thread's.
 */
rtError_t rtCtxCreate(rtContext_t *context, uint32_t mode, int32_t device);

rtError_t rtCtxSetCurrent(rtContext_t context);

rtError_t rtCtxGetCurrent(rtContext_t *context);

/**
 * Stops and destroys the context's streams, models and labels. Memory, binaries and events are the
 * device's, and stay.
 */
rtError_t rtCtxDestroy(rtContext_t context);

/**
 * Gives the context's 512 bytes, which kernels get as `DistBlock.overflow`.
 */
rtError_t rtCtxGetOverflowAddr(void **address);

/**
 * Gives zeroed device memory through which the blocks of a mix kernel can signal.
 */
rtError_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *bytes);

/**
 * Sets the `rtFloatOverflowMode_t` that kernels are told on the streams of this thread's device
 * that are made later, and on its default streams.
 */
rtError_t rtSetDeviceSatMode(uint32_t mode);

/**
 * Sets an `rtLimitType_t` that later launches are told. Only an Ascend950 has them.
 */
rtError_t rtDeviceSetLimit(int32_t device, uint32_t limit, uint32_t value);

/**
 * Starts or stops the profiler. `command` is an `rtProfCommandHandle_t`, with or without its
 * `cacheFlag`. Other types of command are not supported.
 */
rtError_t rtProfSetProSwitch(void *command, uint32_t bytes);

/**
 * Times every task of `count` devices, or with -1 of all, whatever the mask.
 */
rtError_t rtProfilerStart(uint64_t mask, int32_t count, uint32_t *devices);

/**
 * Gives the tasks that have ended to the reporter, and writes them to `DISTWORKER_CPU_PROFILE`.
 */
rtError_t rtProfilerStop(uint64_t mask, int32_t count, uint32_t *devices);

/**
 * Sets who is told of a profile's start and end, and given each task as a Chrome trace event in a
 * `ReporterData`.
 */
rtError_t rtSetMsprofReporterCallback(MsprofReporterCallback reporter);

/**
 * Registers a shared object of the host: see `distworker/cpu_kernel.h`. Its bytes are copied. An
 * Ascend binary gives `ACL_ERROR_RT_FEATURE_NOT_SUPPORT`.
 */
rtError_t rtDevBinaryRegister(const struct rtDevBinary_t *binary, void **handle);

/**
 * The same, and each function `NAME_KEY` can be launched by its decimal tiling key.
 */
rtError_t rtRegisterAllKernel(const struct rtDevBinary_t *binary, void **handle);

/**
 * Drops the binary's stubs and their names. Launches that are queued still run.
 */
rtError_t rtDevBinaryUnRegister(void *handle);

/**
 * Lets `symbol` be launched by `stub`, which is never read, and found by `name`.
 */
rtError_t rtFunctionRegister(void *handle,
                             const void *stub,
                             const char *name,
                             const void *symbol,
                             uint32_t mode);

rtError_t rtGetFunctionByName(const char *name, void **stub);

/**
 * Adds a kernel to the stream. Arguments in host memory are copied now. Those in device memory are
 * read when it runs, unless the stream has `RT_STREAM_FORCE_COPY`.
 */
rtError_t rtKernelLaunch(const void *stub,
                         uint32_t blocks,
                         void *args,
                         uint32_t bytes,
                         void *sm,
                         rtStream_t stream);

/**
 * The same. It also takes the later form, in which one `rtArgsEx_t *` replaces `args` and `bytes`.
 * The flags have no effect.
 */
rtError_t rtKernelLaunchWithFlag(const void *stub,
                                 uint32_t blocks,
                                 void *args,
                                 uint32_t bytes,
                                 void *sm,
                                 rtStream_t stream,
                                 uint32_t flags);

/**
 * Runs `uint32_t symbol(void *args)` of `library`, which is found as by `dlopen`. It takes both
 * forms of `rtKernelLaunchWithFlag`.
 */
rtError_t rtCpuKernelLaunchWithFlag(const void *library,
                                    const void *symbol,
                                    uint32_t blocks,
                                    void *args,
                                    uint32_t bytes,
                                    void *sm,
                                    rtStream_t stream,
                                    uint32_t flags);

/**
 * Adds a kernel with a copy of `args`, in which the slots of the tiling data and of each host
 * input point to their data. `config` may be NULL. With a schedule mode other than 0 all blocks run
 * at once, and so can wait for each other.
 */
rtError_t rtKernelLaunchWithFlagV2(const void *stub,
                                   uint32_t blocks,
                                   struct rtArgsEx_t *args,
                                   void *sm,
                                   rtStream_t stream,
                                   uint32_t flags,
                                   const struct rtTaskCfgInfo_t *config);

/**
 * The same, by tiling key.
 */
rtError_t rtKernelLaunchWithHandleV2(void *handle,
                                     uint64_t tiling_key,
                                     uint32_t blocks,
                                     struct rtArgsEx_t *args,
                                     void *sm,
                                     rtStream_t stream,
                                     const struct rtTaskCfgInfo_t *config);

/**
 * Makes an `rtArgsEx_t` for the `bytes + host_bytes` at `data`, with `isNoNeedH2DCopy` set.
 * Callers read it to learn the layout.
 */
rtError_t rtCreateLaunchArgs(size_t bytes,
                             size_t host_bytes,
                             size_t host_inputs,
                             void *data,
                             void **handle);

rtError_t rtDestroyLaunchArgs(void *handle);

/**
 * Sets who is told of each failed task, on any thread, before a synchronise reports it. The
 * callback may copy memory, but not use streams. NULL removes it.
 */
rtError_t rtSetTaskFailCallback(rtTaskFailCallback callback);

/**
 * Sets the `sizeInfo` with which the failures of this thread's later tasks are reported.
 */
rtError_t rtSetExceptionExtInfo(const struct rtArgsSizeInfo_t *info);

/**
 * Allocates device memory, aligned to 64, of any type. Older callers may omit `module`.
 */
rtError_t rtMalloc(void **out, uint64_t bytes, rtMemType_t type, uint16_t module_id RT_OPTIONAL);

/**
 * Frees memory, with or without a context. Copies that are queued keep it until they end.
 */
rtError_t rtFree(void *address);

rtError_t rtMemAllocManaged(void **out, uint64_t bytes, uint32_t flags, uint16_t module_id RT_OPTIONAL);

rtError_t rtMemFreeManaged(void *address);

/**
 * Allocates host memory that kernels can reach. It outlives a reset.
 */
rtError_t rtMallocHost(void **out, uint64_t bytes, uint16_t module_id RT_OPTIONAL);

rtError_t rtFreeHost(void *address);

/**
 * Gives the free and the total bytes of the memory that all devices share.
 */
rtError_t rtMemGetInfo(size_t *free, size_t *total);

/**
 * Copies now, with an `rtMemcpyKind_t`, and waits for no stream. The direction is found from the
 * addresses. Device memory must lie in one live allocation.
 */
rtError_t rtMemcpy(void *to, uint64_t room, const void *from, uint64_t bytes, uint32_t kind);

/**
 * The same as a task of `stream`. With host memory that is not pinned, it synchronises the stream
 * and has copied when it returns. `RT_MEMCPY_HOST_TO_DEVICE_EX` reads its source at once, and does
 * not wait.
 */
rtError_t rtMemcpyAsync(void *to,
                        uint64_t room,
                        const void *from,
                        uint64_t bytes,
                        uint32_t kind,
                        rtStream_t stream);

rtError_t rtMemset(void *to, uint64_t room, uint32_t value, uint64_t bytes);

rtError_t rtMemsetAsync(void *to, uint64_t room, uint32_t value, uint64_t bytes, rtStream_t stream);

/**
 * Not supported. Callers look for it to learn the layout of `rtTaskCfgInfo_t`.
 */
rtError_t rtMemcpyAsyncPtrV2(void *descriptor,
                             uint64_t room,
                             uint64_t bytes,
                             uint32_t kind,
                             rtStream_t stream,
                             const struct rtTaskCfgInfo_t *config);

rtError_t rtModelCreate(rtModel_t *model, uint32_t flags);

/**
 * Unbinds the streams that are still bound. It is refused while the model executes.
 */
rtError_t rtModelDestroy(rtModel_t model);

/**
 * From now on the stream records its tasks. With `RT_HEAD_STREAM` it starts with the model, and
 * with any other flag when it is activated.
 */
rtError_t rtModelBindStream(rtModel_t model, rtStream_t stream, uint32_t flag);

/**
 * Drops the stream's tasks. A loaded model cannot be executed after that.
 */
rtError_t rtModelUnbindStream(rtModel_t model, rtStream_t stream);

/**
 * Ends the recording. It refuses a jump to nowhere, and a loop that has no way out.
 */
rtError_t rtModelLoadComplete(rtModel_t model);

/**
 * Adds a run of the model to a plain stream. It ends when none of its streams is active, or with
 * `ACL_ERROR_RT_MODEL_EXECUTE` at the first failure or when it can never finish.
 */
rtError_t rtModelExecute(rtModel_t model, rtStream_t stream, uint32_t flags);

/**
 * Gives the ids of the task that was recorded last, or zeros.
 */
rtError_t rtModelGetTaskId(rtModel_t model, uint32_t *task, uint32_t *stream);

/**
 * Starts `target` from its first task: at once, or if it is active, when it has stopped.
 */
rtError_t rtStreamActive(rtStream_t target, rtStream_t stream);

/**
 * Compares two integers in device memory, of an `rtSwitchDataType_t`, by an `rtCondition_t`. If it
 * holds, this stream stops and `target` starts.
 */
rtError_t rtStreamSwitchEx(void *left,
                           uint32_t condition,
                           void *right,
                           rtStream_t target,
                           rtStream_t stream,
                           uint32_t data_type);

/**
 * Makes a label that will be set on `stream`.
 */
rtError_t rtLabelCreateEx(rtLabel_t *label, rtStream_t stream);

rtError_t rtLabelDestroy(rtLabel_t label);

/**
 * Places the label after the tasks so far.
 */
rtError_t rtLabelSet(rtLabel_t label, rtStream_t stream);

/**
 * Stops this stream and goes on at the label, on its stream.
 */
rtError_t rtLabelGotoEx(rtLabel_t label, rtStream_t stream);

/**
 * Fills a table in device memory for `rtLabelSwitchByIndex`.
 */
rtError_t rtLabelListCpy(rtLabel_t *labels, uint32_t count, void *table, uint32_t table_bytes);

/**
 * Jumps to the label that the `uint32_t` at `index` picks then, or if it is too large to the last.
 */
rtError_t rtLabelSwitchByIndex(void *index, uint32_t count, void *table, rtStream_t stream);

/**
 * The priority has no effect.
 */
rtError_t rtStreamCreate(rtStream_t *stream, int32_t priority);

/**
 * Flags other than `RT_STREAM_PERSISTENT` and `RT_STREAM_FORCE_COPY` have no effect.
 */
rtError_t rtStreamCreateWithFlags(rtStream_t *stream, int32_t priority, uint32_t flags);

/**
 * Waits for the stream's tasks, and destroys it.
 */
rtError_t rtStreamDestroy(rtStream_t stream);

/**
 * Drops the stream's tasks, kills a kernel that is running, and destroys it.
 */
rtError_t rtStreamDestroyForce(rtStream_t stream);

/**
 * Waits for the stream's tasks, and reports the first that failed since the last report.
 */
rtError_t rtStreamSynchronize(rtStream_t stream);

/**
 * The same, for at most `timeout_ms`; -1 is no limit.
 */
rtError_t rtStreamSynchronizeWithTimeout(rtStream_t stream, int32_t timeout_ms);

/**
 * With 0, the default, tasks go on after a failure. With 1 they are dropped, and new ones refused,
 * until the stream has been synchronised. The mode is that of all streams of the context.
 */
rtError_t rtStreamSetMode(rtStream_t stream, uint64_t mode);

/**
 * Gives the id by which `rtExceptionInfo` and profiles name the stream.
 */
rtError_t rtGetStreamId(rtStream_t stream, int32_t *id);

/**
 * Adds a task that shows in a profile as `marker ID`.
 */
rtError_t rtProfilerTrace(uint64_t id, bool notify, uint32_t flags, rtStream_t stream);

rtError_t rtEventCreate(rtEvent_t *event);

/**
 * Flags other than `RT_EVENT_WITH_FLAG` and `RT_EVENT_EXTERNAL` have no effect.
 */
rtError_t rtEventCreateWithFlag(rtEvent_t *event, uint32_t flags);

/**
 * Waits that depend on a later record fail.
 */
rtError_t rtEventDestroy(rtEvent_t event);

rtError_t rtEventRecord(rtEvent_t event, rtStream_t stream);

rtError_t rtEventReset(rtEvent_t event, rtStream_t stream);

/**
 * Makes the stream wait for the event's latest record. In a model an event is a flag, and this
 * waits until it is set.
 */
rtError_t rtStreamWaitEvent(rtStream_t stream, rtEvent_t event);

/**
 * Waits for the event's latest record on a plain stream, if it has one.
 */
rtError_t rtEventSynchronize(rtEvent_t event);

/**
 * Gives the milliseconds between two records that have been reached.
 */
rtError_t rtEventElapsedTime(float *ms, rtEvent_t start, rtEvent_t end);

/**
 * Makes a flag that a record sets, and a wait waits for and clears.
 */
rtError_t rtNotifyCreate(int32_t device, rtNotify_t *notify);

rtError_t rtNotifyDestroy(rtNotify_t notify);

rtError_t rtNotifyRecord(rtNotify_t notify, rtStream_t stream);

rtError_t rtNotifyWait(rtNotify_t notify, rtStream_t stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* DISTWORKER_RUNTIME_RT_H */
