// GraphEngine's common/opskernel headers, with the names and layouts of the generation GENERATION:
// 101 for r1.1, 113 for r1.13 and so on, and 900 for CANN 9.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/rt.h"
#if GENERATION >= 900
#include "acl/acl.h"
#endif

namespace ge {

using Status = uint32_t;
using OpDescPtr = std::shared_ptr<struct OpDesc>;
struct OpInfo {};

struct GETaskKernelHcclInfo {
    std::string input_name, hccl_type;
    void *inputDataAddr, *outputDataAddr, *workSpaceAddr;
#if GENERATION >= 115
    int64_t count;
#else
    int32_t count;
#endif
    int32_t dataType, opType;
    int64_t rootId;
    uint64_t workSpaceMemSize;
    std::vector<int64_t> dims;
    std::vector<rtStream_t> hcclStreamList;
#if GENERATION >= 108
    std::vector<void *> dump_info, global_workspace_addr;
#endif
#if GENERATION >= 113
    uint32_t quality_of_service;
    std::vector<void *> more_lists[6];
#endif
};

struct GETaskInfo {
    uint32_t id;
    uint16_t type;
    uint32_t streamID;
    void *stream, *event, *privateDef;
    uint32_t privateDefLen;
    void *opsKernelStorePtr;
    std::vector<GETaskKernelHcclInfo> kernelHcclInfo;
#if GENERATION >= 111
    uint64_t dvpp_info[13];
#endif
#if GENERATION >= 115
    bool needRefresh;
#endif
#if GENERATION >= 900
    std::vector<void *> attached_streams;
#endif
};

#define UNUSED_SLOT(name) virtual void slot_##name() {}

struct OpsKernelInfoStore {
    virtual ~OpsKernelInfoStore() = default;
    virtual Status Initialize(const std::map<std::string, std::string> &) = 0;
    virtual Status Finalize() = 0;
    UNUSED_SLOT(a) UNUSED_SLOT(b)
    virtual void GetAllOpsKernelInfo(std::map<std::string, OpInfo> &) const = 0;
    virtual bool CheckSupported(const OpDescPtr &, std::string &) const = 0;
    UNUSED_SLOT(c) UNUSED_SLOT(d) UNUSED_SLOT(e) UNUSED_SLOT(f)
#if GENERATION >= 113
    virtual Status PrepareTaskAsync(GETaskInfo &) { return 0; }
#endif
    virtual Status LoadTask(GETaskInfo &) { return 0; }
#if GENERATION >= 108
    virtual bool CheckSupported(const std::shared_ptr<struct Node> &, std::string &) const { return false; }
    UNUSED_SLOT(g) UNUSED_SLOT(h)
    virtual Status UnloadTask(GETaskInfo &) { return 0; }
#endif
};

}  // namespace ge
