// GraphEngine's own hccl/hccl.h before CANN 9: it has few functions, and short enums.
#pragma once

#include <acl/acl.h>
#include <stdint.h>

typedef enum { HCCL_SUCCESS, HCCL_E_PARA, HCCL_E_RESERVED } HcclResult;
typedef enum { HCCL_REDUCE_SUM, HCCL_REDUCE_RESERVED = 4 } HcclReduceOp;
typedef enum { HCCL_DATA_TYPE_INT8, HCCL_DATA_TYPE_RESERVED = 7 } HcclDataType;
typedef void *HcclComm;

extern "C" {
HcclResult HcclCommInitClusterInfo(const char *, uint32_t, HcclComm *);
HcclResult HcclAllReduce(void *, void *, uint64_t, HcclDataType, HcclReduceOp, HcclComm, aclrtStream);
HcclResult HcclCommDestroy(HcclComm);
}
