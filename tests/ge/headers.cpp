// Every header that serves this generation compiles, and the stand-in has the generation's layouts.
#include <distworker/ge/hccl_plugin.hpp>
#ifdef MINDSPORE
#include <distworker/ge/mindspore_hccl_task.hpp>
#elif GENERATION <= 103
#include <distworker/ge/hccl_task.hpp>
#endif

#include <cstddef>

DISTWORKER_EXPORT_HCCL_STORE

#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define AT(type, field, offset) static_assert(offsetof(ge::type, field) == (offset), #field)
#define INFO_AT(field, offset) AT(GETaskKernelHcclInfo, field, (offset) + 2 * LONGER)

/// By how much a string is longer than 8 bytes, and the count than 4.
constexpr size_t LONGER = _GLIBCXX_USE_CXX11_ABI ? 24 : 0, WIDER = GENERATION >= 115 ? 4 : 0;

static_assert(sizeof(ge::GETaskInfo) == (GENERATION >= 900 ? 216 : GENERATION >= 115 ? 192 : GENERATION >= 111 ? 184 : 80), "");
static_assert(sizeof(ge::GETaskKernelHcclInfo) == (GENERATION >= 113 ? 320 : GENERATION >= 108 ? 168 : 120) + 2 * LONGER, "");
AT(GETaskInfo, type, 4); AT(GETaskInfo, streamID, 8); AT(GETaskInfo, stream, 16); AT(GETaskInfo, event, 24);
AT(GETaskInfo, privateDef, 32); AT(GETaskInfo, privateDefLen, 40); AT(GETaskInfo, opsKernelStorePtr, 48);
AT(GETaskInfo, kernelHcclInfo, 56); AT(GETaskKernelHcclInfo, hccl_type, 8 + LONGER);
INFO_AT(inputDataAddr, 16); INFO_AT(outputDataAddr, 24); INFO_AT(workSpaceAddr, 32); INFO_AT(count, 40);
INFO_AT(dataType, 44 + WIDER); INFO_AT(opType, 48 + WIDER); INFO_AT(rootId, 56); INFO_AT(workSpaceMemSize, 64);
INFO_AT(dims, 72); INFO_AT(hcclStreamList, 96);
#if GENERATION >= 115
AT(GETaskInfo, needRefresh, 184);
#endif
