// distworker: what the HCCL store calls in libhccl.so and libruntime.so.
//
// Each generation of GraphEngine brings its own hccl/hccl.h and runtime/rt.h, which lack functions and
// values, and differ in their types. Whichever is on the include path, these declarations do not
// depend on it or clash with it: they have names of their own, bound to the libraries' symbols.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>

namespace distworker {
namespace ge_detail {

// A weak one is null unless the program has it: early releases of libhccl.so lack some, and the
// runtime's are needed only for `needRefresh`.
#define DISTWORKER_IMPORT(symbol) __asm__(#symbol) __attribute__((visibility("default")))
#define DISTWORKER_IMPORT_WEAK(symbol) __asm__(#symbol) __attribute__((visibility("default"), weak))

int32_t hccl_all_reduce(void *in, void *out, uint64_t count, int32_t type, int32_t op, void *comm, void *stream)
    DISTWORKER_IMPORT(HcclAllReduce);
int32_t hccl_reduce_scatter(void *in, void *out, uint64_t count, int32_t type, int32_t op, void *comm, void *stream)
    DISTWORKER_IMPORT(HcclReduceScatter);
int32_t hccl_all_gather(void *in, void *out, uint64_t count, int32_t type, void *comm, void *stream)
    DISTWORKER_IMPORT(HcclAllGather);
int32_t hccl_broadcast(void *buffer, uint64_t count, int32_t type, uint32_t root, void *comm, void *stream)
    DISTWORKER_IMPORT(HcclBroadcast);
int32_t hccl_reduce(void *in, void *out, uint64_t count, int32_t type, int32_t op, uint32_t root, void *comm, void *stream)
    DISTWORKER_IMPORT_WEAK(HcclReduce);
int32_t hccl_all_to_all(void *in, uint64_t in_count, int32_t in_type, void *out, uint64_t out_count, int32_t out_type,
                        void *comm, void *stream) DISTWORKER_IMPORT_WEAK(HcclAlltoAll);
int32_t hccl_send(void *in, uint64_t count, int32_t type, uint32_t peer, void *comm, void *stream)
    DISTWORKER_IMPORT_WEAK(HcclSend);
int32_t hccl_receive(void *out, uint64_t count, int32_t type, uint32_t peer, void *comm, void *stream)
    DISTWORKER_IMPORT_WEAK(HcclRecv);
int32_t hccl_rank_size(void *comm, uint32_t *size) DISTWORKER_IMPORT_WEAK(HcclGetRankSize);
int32_t hccl_rank_id(void *comm, uint32_t *rank) DISTWORKER_IMPORT_WEAK(HcclGetRankId);

int32_t rt_malloc(void **out, uint64_t bytes, uint32_t type, uint16_t module) DISTWORKER_IMPORT_WEAK(rtMalloc);
int32_t rt_free(void *address) DISTWORKER_IMPORT_WEAK(rtFree);
int32_t rt_memcpy(void *to, uint64_t room, const void *from, uint64_t bytes, uint32_t kind) DISTWORKER_IMPORT_WEAK(rtMemcpy);
int32_t rt_memcpy_async(void *to, uint64_t room, const void *from, uint64_t bytes, uint32_t kind, void *stream)
    DISTWORKER_IMPORT_WEAK(rtMemcpyAsync);

#undef DISTWORKER_IMPORT
#undef DISTWORKER_IMPORT_WEAK

}  // namespace ge_detail
}  // namespace distworker
