// The layouts of GraphEngine r1.1. This also builds against its own headers.
#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "common/opskernel/ge_task_info.h"
#include "common/opskernel/ops_kernel_info_store.h"

#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define AT(type, field, offset) static_assert(offsetof(ge::type, field) == (offset), #field)
#define INFO_AT(field, offset) AT(GETaskKernelHcclInfo, field, (offset) + 2 * LONGER)

/// By how much a string is longer than 8 bytes.
constexpr size_t LONGER = _GLIBCXX_USE_CXX11_ABI ? 24 : 0;

static_assert(sizeof(ge::GETaskInfo) == 80 && sizeof(ge::GETaskKernelHcclInfo) == 120 + 2 * LONGER, "sizes");
AT(GETaskInfo, type, 4); AT(GETaskInfo, streamID, 8); AT(GETaskInfo, stream, 16); AT(GETaskInfo, event, 24);
AT(GETaskInfo, privateDef, 32); AT(GETaskInfo, privateDefLen, 40); AT(GETaskInfo, opsKernelStorePtr, 48);
AT(GETaskInfo, kernelHcclInfo, 56); AT(GETaskKernelHcclInfo, hccl_type, 8 + LONGER);
INFO_AT(inputDataAddr, 16); INFO_AT(outputDataAddr, 24); INFO_AT(workSpaceAddr, 32); INFO_AT(count, 40);
INFO_AT(dataType, 44); INFO_AT(opType, 48); INFO_AT(rootId, 56); INFO_AT(workSpaceMemSize, 64);
INFO_AT(dims, 72); INFO_AT(hcclStreamList, 96);

/// A pointer to a virtual function begins with its offset in the table, plus 1 on x86-64.
size_t slot_of_load_task() {
    auto member = &ge::OpsKernelInfoStore::LoadTask;
    size_t offset;
    std::memcpy(&offset, &member, sizeof offset);
    return offset / sizeof(void *);
}
