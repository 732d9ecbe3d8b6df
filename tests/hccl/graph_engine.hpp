// A stand-in for GraphEngine r1.1, with the names and layouts that the adapter and the store rely on.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace ge {

using Status = uint32_t;
using OpDescPtr = std::shared_ptr<struct OpDesc>;
struct OpInfo {};

struct GETaskKernelHcclInfo {
    std::string input_name, hccl_type;
    void *inputDataAddr, *outputDataAddr, *workSpaceAddr;
    int32_t count, dataType, opType;
    int64_t rootId;
    uint64_t workSpaceMemSize;
    std::vector<int64_t> dims;
    std::vector<void *> hcclStreamList;
};

struct GETaskInfo {
    uint32_t id;
    uint16_t type;
    uint32_t streamID;
    void *stream, *event, *privateDef;
    uint32_t privateDefLen;
    void *opsKernelStorePtr;
    std::vector<GETaskKernelHcclInfo> kernelHcclInfo;
};

#define UNUSED_SLOT(number) virtual void slot##number() {}

struct OpsKernelInfoStore {
    virtual ~OpsKernelInfoStore() = default;
    virtual Status Initialize(const std::map<std::string, std::string> &) = 0;
    virtual Status Finalize() = 0;
    UNUSED_SLOT(4) UNUSED_SLOT(5)
    virtual void GetAllOpsKernelInfo(std::map<std::string, OpInfo> &) const = 0;
    virtual bool CheckSupported(const OpDescPtr &, std::string &) const = 0;
    UNUSED_SLOT(8) UNUSED_SLOT(9) UNUSED_SLOT(10) UNUSED_SLOT(11)
    virtual Status LoadTask(GETaskInfo &) = 0;
};

namespace model_runner {

#define PROPERTY(type, name) \
    type name##_{};          \
    type const &name() const { return name##_; }

struct ModelContext {
    PROPERTY(uint64_t, device_id)
    PROPERTY(int32_t, priority)
    PROPERTY(void *, rt_model_handle)
    PROPERTY(std::vector<void *>, stream_list)
};

struct HcclTaskInfo {
    PROPERTY(std::string, hccl_type)
    PROPERTY(void *, input_data_addr)
    PROPERTY(void *, output_data_addr)
    PROPERTY(int32_t, count)
    PROPERTY(std::vector<uint8_t>, private_def)
    PROPERTY(uint32_t, stream_id)
    PROPERTY(int64_t, workspace_size)
    PROPERTY(int64_t, hccl_stream_num)
    PROPERTY(void *, ops_kernel_store)
    PROPERTY(int64_t, root_id)
    PROPERTY(int64_t, op_type)
    PROPERTY(int64_t, data_type)
};

struct Task {
    virtual ~Task() = default;
    virtual bool Distribute() = 0;
};

}  // namespace model_runner
}  // namespace ge
