/* distworker: libhccl.so of the CPU device.
 *
 * Any thread may call any function. `dist_cpu_last_error` has the reason for a failure. A call that
 * takes a stream checks its arguments, copies its arrays and queues a task, which a model records;
 * NULL is the default stream. Counts and displacements are in elements. Buffers are device or host
 * memory, at any alignment, and may overlap. Synchronising the stream gives a task's failure.
 *
 * A bad call of a collective counts as that rank's call, and fails the collective on the other ranks.
 * After a bad send or receive, every message to or from that rank fails.
 *
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_HCCL_HCCL_H
#define DISTWORKER_HCCL_HCCL_H

#include <string.h>

/* Those on the include path come first: a caller that has the vendor's must not get ours as well. */
#if __has_include(<acl/acl.h>)
#include <acl/acl.h>
#else
#include "../acl/acl.h"
#endif
#if __has_include(<hccl/hccl_types.h>)
#include <hccl/hccl_types.h>
#else
#include "hccl_types.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/** Names a new meeting. It opens nothing, so the process that calls it need not be a rank. */
HcclResult HcclGetRootInfo(HcclRootInfo *rootInfo);

/* Each of these two returns when every rank has called it. `clusterInfo` is a rank table's path. */
HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank, HcclComm *comm);
HcclResult HcclCommInitClusterInfo(const char *clusterInfo, uint32_t rank, HcclComm *comm);

/** Makes every rank of a communicator in this process, one for each of `devices`. */
HcclResult HcclCommInitAll(uint32_t ndev, int32_t *devices, HcclComm *comms);

/** Until `HcclCommResume`, calls that take a stream give `HCCL_E_SUSPENDING`. */
HcclResult HcclCommSuspend(HcclComm comm);
/** Makes the communicator usable again after any failure. Every rank calls it, when its tasks have
 * ended. It does not wait for the others; the next task does. A sub-communicator needs its parent. */
HcclResult HcclCommResume(HcclComm comm);

/* Between these two, which nest, a thread's sends and receives are gathered into one batch for each
 * communicator and stream, and the calls that make a communicator return at once. The outermost end
 * queues the batches, and waits until the ranks have met. Collectives are queued as they are called. */
HcclResult HcclGroupStart(void);
HcclResult HcclGroupEnd(void);

/** Ends the handle. Tasks that are queued or recorded keep the communicator until they have gone. */
HcclResult HcclCommDestroy(HcclComm comm);

HcclResult HcclGetRankSize(HcclComm comm, uint32_t *rankSize);
HcclResult HcclGetRankId(HcclComm comm, uint32_t *rank);
/** `commName` has room for `COMM_NAME_MAX_LENGTH` bytes. */
HcclResult HcclGetCommName(HcclComm comm, char *commName);
/** Gives the first failure of a task of this rank, or `HCCL_SUCCESS`. */
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *asyncError);
const char *HcclGetErrorString(HcclResult code);
uint32_t HcclGetCommConfigCapability(void);

HcclResult HcclAllReduce(void *sendBuf, void *recvBuf, uint64_t count, HcclDataType dataType, HcclReduceOp op,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclReduce(void *sendBuf, void *recvBuf, uint64_t count, HcclDataType dataType, HcclReduceOp op,
                      uint32_t root, HcclComm comm, aclrtStream stream);
HcclResult HcclReduceScatter(void *sendBuf, void *recvBuf, uint64_t recvCount, HcclDataType dataType,
                             HcclReduceOp op, HcclComm comm, aclrtStream stream);
HcclResult HcclBroadcast(void *buf, uint64_t count, HcclDataType dataType, uint32_t root, HcclComm comm,
                         aclrtStream stream);
HcclResult HcclAllGather(void *sendBuf, void *recvBuf, uint64_t sendCount, HcclDataType dataType, HcclComm comm,
                         aclrtStream stream);
HcclResult HcclScatter(void *sendBuf, void *recvBuf, uint64_t recvCount, HcclDataType dataType, uint32_t root,
                       HcclComm comm, aclrtStream stream);
/** The two counts, and the two types, must be the same. */
HcclResult HcclAlltoAll(const void *sendBuf, uint64_t sendCount, HcclDataType sendType, const void *recvBuf,
                        uint64_t recvCount, HcclDataType recvType, HcclComm comm, aclrtStream stream);
HcclResult HcclBarrier(HcclComm comm, aclrtStream stream);

/* Counts and displacements are host arrays of uint64_t, by rank. The matrix has a row for each
 * sender, and its parts lie end to end. */
HcclResult HcclAlltoAllV(const void *sendBuf, const void *sendCounts, const void *sdispls, HcclDataType sendType,
                         const void *recvBuf, const void *recvCounts, const void *rdispls, HcclDataType recvType,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclAlltoAllVC(const void *sendBuf, const void *sendCountMatrix, HcclDataType sendType,
                          const void *recvBuf, HcclDataType recvType, HcclComm comm, aclrtStream stream);
HcclResult HcclAllGatherV(void *sendBuf, uint64_t sendCount, void *recvBuf, const void *recvCounts,
                          const void *recvDispls, HcclDataType dataType, HcclComm comm, aclrtStream stream);
HcclResult HcclReduceScatterV(void *sendBuf, const void *sendCounts, const void *sendDispls, void *recvBuf,
                              uint64_t recvCount, HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                              aclrtStream stream);

/* A send ends when it has been received. Ranks that send to each other use a batch, a group or two
 * streams. A message of no elements is dropped, and needs no counterpart. */
HcclResult HcclSend(void *sendBuf, uint64_t count, HcclDataType dataType, uint32_t destRank, HcclComm comm,
                    aclrtStream stream);
HcclResult HcclRecv(void *recvBuf, uint64_t count, HcclDataType dataType, uint32_t srcRank, HcclComm comm,
                    aclrtStream stream);

/* The hccl_types.h that a GraphEngine puts first on the include path may lack the types of the rest. */
#ifdef DISTWORKER_HCCL_HCCL_TYPES_H

static inline void HcclCommConfigInit(HcclCommConfig *config) {
  /* The size as 64 bits, the magic number and the version. */
  const uint32_t head[4] = {sizeof *config, 0, HCCL_COMM_CONFIG_MAGIC_WORD, HCCL_COMM_CONFIG_VERSION};
  if (!config) return;
  memset(config, 0, sizeof *config);
  memcpy(config->reserved, head, sizeof head);
  config->hcclBufferSize = HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;
  config->hcclDeterministic = HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET;
  config->hcclRdmaTrafficClass = HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET;
  config->hcclRdmaServiceLevel = HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET;
  config->hcclExecTimeOut = HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET;
  config->hcclQos = HCCL_COMM_QOS_CONFIG_NOT_SET;
  config->hcclSymWinMaxMemSizePerRank = HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE;
  config->hcclChannelSqDepth = HCCL_COMM_SQ_DEPTH_CONFIG_NOT_SET;
}

/* Like the calls without `Config`. */
HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCommInitClusterInfoConfig(const char *clusterInfo, uint32_t rank, HcclCommConfig *config,
                                         HcclComm *comm);

/** Makes a communicator of the ranks `rankIds` of `*comm`, in that order, of which this one is number
 * `subCommRankId`. It does not wait for the others; its first task does. Unless `config` names it, its
 * name is `PARENT_sub_ID`. A rank that is not among them need not call, or passes NULL for `rankIds` and
 * 0xFFFFFFFF for `subCommId`, which does nothing. */
HcclResult HcclCreateSubCommConfig(HcclComm *comm, uint32_t rankNum, uint32_t *rankIds, uint64_t subCommId,
                                   uint32_t subCommRankId, HcclCommConfig *config, HcclComm *subComm);

HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);
HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue *configValue);

HcclResult HcclBatchSendRecv(HcclSendRecvItem *sendRecvInfo, uint32_t itemNum, HcclComm comm, aclrtStream stream);

/* These give HCCL_E_NOT_SUPPORT. */
HcclResult HcclCommSetMemoryRange(HcclComm comm, void *base, size_t size, size_t alignment, uint64_t flags);
HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void *base);
HcclResult HcclCommActivateCommMemory(HcclComm comm, void *address, size_t size, size_t offset, void *handle,
                                      uint64_t flags);
HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void *address);
HcclResult HcclCommSymWinRegister(HcclComm comm, void *address, uint64_t size, HcclCommSymWindow *window,
                                  uint32_t flags);
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow window);

#endif

#ifdef __cplusplus
}  /* extern "C" */
#endif

#endif  /* DISTWORKER_HCCL_HCCL_H */
