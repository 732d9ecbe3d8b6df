// distworker: a store that runs GraphEngine's HCCL tasks on a communicator of any libhccl.so. Compile it
// with GraphEngine's own include paths and flags.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <hccl/hccl.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "common/opskernel/ge_task_info.h"
#include "common/opskernel/ops_kernel_info_store.h"

namespace distworker {

class GeHcclStore : public ge::OpsKernelInfoStore {
  public:
    /// `comm` stays the caller's, and must be live while tasks are loaded.
    explicit GeHcclStore(HcclComm comm) : comm_(comm) {}

    /// The `private_def` of a send or a receive: the group's name, a NUL, and the peer as four bytes,
    /// the lowest first. Messages between two ranks match in order, so there is no tag.
    static std::vector<uint8_t> private_def(uint32_t peer, const std::string &group = "hccl_world_group") {
        std::vector<uint8_t> bytes(group.c_str(), group.c_str() + std::strlen(group.c_str()) + 1);
        for (int shift = 0; shift < 32; shift += 8) bytes.push_back(static_cast<uint8_t>(peer >> shift));
        return bytes;
    }

    /// Queues or records the task's collectives on its stream. Gives an `HcclResult`.
    ge::Status LoadTask(ge::GETaskInfo &task) override {
        if (task.kernelHcclInfo.empty()) return HCCL_E_PARA;
        for (const ge::GETaskKernelHcclInfo &call : task.kernelHcclInfo)
            if (HcclResult result = load(task, call)) return result;
        return HCCL_SUCCESS;
    }

    ge::Status Initialize(const std::map<std::string, std::string> &) override { return HCCL_SUCCESS; }
    ge::Status Finalize() override { return HCCL_SUCCESS; }

    // It serves models that are compiled already, and offers the compiler no operator.
    void GetAllOpsKernelInfo(std::map<std::string, ge::OpInfo> &) const override {}
    bool CheckSupported(const ge::OpDescPtr &, std::string &reason) const override {
        reason = "this store only loads tasks";
        return false;
    }

  private:
    static bool read_peer(const ge::GETaskInfo &task, uint32_t &peer) {
        auto *bytes = static_cast<const uint8_t *>(task.privateDef);
        if (!bytes || task.privateDefLen < 5) return false;
        const uint8_t *end_of_name = bytes + task.privateDefLen - 5;
        peer = 0;
        for (int at = 4; at > 0; at--) peer = peer << 8 | end_of_name[at];
        return std::memchr(bytes, 0, task.privateDefLen) == end_of_name;
    }

    HcclResult load(const ge::GETaskInfo &task, const ge::GETaskKernelHcclInfo &call) const {
        const std::string &name = call.hccl_type;
        if (call.count < 0 || call.dataType < 0 || call.dataType > HCCL_DATA_TYPE_RESERVED) return HCCL_E_PARA;
        void *in = call.inputDataAddr, *out = call.outputDataAddr, *stream = task.stream;
        auto count = static_cast<uint64_t>(call.count);
        auto type = static_cast<HcclDataType>(call.dataType);
        // A value out of range is refused only by the calls that use it.
        auto op = call.opType < 0 || call.opType > HCCL_REDUCE_MIN ? HCCL_REDUCE_RESERVED : static_cast<HcclReduceOp>(call.opType);
        uint32_t root = call.rootId < 0 || call.rootId > UINT32_MAX ? UINT32_MAX : static_cast<uint32_t>(call.rootId);

        if (name == "HcomAllReduce") return HcclAllReduce(in, out, count, type, op, comm_, stream);
        if (name == "HcomReduce") return HcclReduce(in, out, count, type, op, root, comm_, stream);
        if (name == "HcomReduceScatter") return HcclReduceScatter(in, out, count, type, op, comm_, stream);
        if (name == "HcomAllGather") return HcclAllGather(in, out, count, type, comm_, stream);
        if (name == "HcomBroadcast") return HcclBroadcast(in, count, type, root, comm_, stream);
        if (name != "HcomSend" && name != "HcomReceive") return HCCL_E_NOT_SUPPORT;
        uint32_t peer;
        if (!read_peer(task, peer)) return HCCL_E_PARA;
        return name == "HcomSend" ? HcclSend(in, count, type, peer, comm_, stream) : HcclRecv(out, count, type, peer, comm_, stream);
    }

    HcclComm comm_;
};

}  // namespace distworker
