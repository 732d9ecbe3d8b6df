// distworker: an HCCL task for GraphEngine r1.1's ge_runtime. In the place of its hccl_task.cc, compile
//
//   #include <distworker/ge/hccl_task.hpp>
//   DISTWORKER_REGISTER_HCCL_TASK
//
// with GraphEngine's own include paths and flags, since the layout of its strings depends on them, and
// link to libdistworker.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <distworker/distworker.h>

#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/opskernel/ge_task_info.h"
#include "common/opskernel/ops_kernel_info_store.h"
#include "ge_runtime/task/task.h"
#include "ge_runtime/task/task_factory.h"

namespace distworker {

class GeHcclTask : public ge::model_runner::Task {
  public:
    using Info = ge::model_runner::HcclTaskInfo;

    GeHcclTask(const ge::model_runner::ModelContext &context, std::shared_ptr<Info> info)
        : info_(std::move(info)), streams_(context.stream_list()), model_(context.rt_model_handle()),
          device_id_(static_cast<int32_t>(context.device_id())), priority_(context.priority()) {}
    GeHcclTask(const GeHcclTask &) = delete;
    GeHcclTask &operator=(const GeHcclTask &) = delete;

    ~GeHcclTask() override {
        if (dist_hccl_task_destroy(task_) != DIST_OK) fail(dist_last_error());
        if (device_) dist_device_destroy(device_);
    }

    /// After a failure, `error` has the reason, which is also in GraphEngine's log.
    bool Distribute() override {
        if (!info_) return fail("the task has no info");
        if (!info_->ops_kernel_store()) return fail("the task has no store");
        DistDeviceConfig device = {};
        device.size = sizeof device;
        device.runtime = "ascend";
        device.device_id = device_id_;
        device.flags = DIST_DEVICE_ATTACH;
        if (!device_ && dist_device_create(&device, &device_) != DIST_OK) return fail(dist_last_error());

        DistHcclTaskConfig config = {};
        config.size = sizeof config;
        config.model = model_;
        config.streams = streams_.data();
        config.num_streams = streams_.size();
        config.stream_id = info_->stream_id();
        config.priority = priority_;
        config.num_secondary_streams = info_->hccl_stream_num();
        config.workspace_bytes = info_->workspace_size();
        config.load = load;
        config.store = this;
        thrown_.clear();
        if (dist_hccl_task_distribute(device_, &config, &task_) == DIST_OK) return true;
        return fail(thrown_.empty() ? dist_last_error() : thrown_);
    }

    const std::string &error() const { return error_; }

  private:
    static constexpr uint16_t HCCL_TASK_TYPE = 6;

    bool fail(const std::string &why) {
        error_ = why;
#ifdef GELOGE
        GELOGE(ge::FAILED, "HCCL task: %s", why.c_str());
#endif
        return false;
    }

    static uint32_t load(void *self, const DistHcclLoad *given) {
        auto *task = static_cast<GeHcclTask *>(self);
        try {
            return task->call_store(*given);
        } catch (const std::exception &error) {
            task->thrown_ = std::string("the store threw: ") + error.what();
        } catch (...) {
            task->thrown_ = "the store threw";
        }
        return 1;
    }

    uint32_t call_store(const DistHcclLoad &given) const {
        ge::GETaskInfo task = {};
        task.type = HCCL_TASK_TYPE;
        task.streamID = info_->stream_id();
        task.stream = given.stream;
        task.privateDef = const_cast<uint8_t *>(info_->private_def().data());
        task.privateDefLen = static_cast<uint32_t>(info_->private_def().size());
        task.opsKernelStorePtr = info_->ops_kernel_store();
        task.kernelHcclInfo.resize(1);
        ge::GETaskKernelHcclInfo &call = task.kernelHcclInfo[0];
        call.hccl_type = info_->hccl_type();
        call.count = info_->count();
        call.dataType = static_cast<int32_t>(info_->data_type());
        call.opType = static_cast<int32_t>(info_->op_type());
        call.rootId = info_->root_id();
        call.inputDataAddr = info_->input_data_addr();
        call.outputDataAddr = info_->output_data_addr();
        call.workSpaceAddr = given.workspace;
        call.workSpaceMemSize = given.workspace_bytes;
        call.hcclStreamList.assign(given.secondary_streams, given.secondary_streams + given.num_secondary_streams);
        return static_cast<ge::OpsKernelInfoStore *>(task.opsKernelStorePtr)->LoadTask(task);
    }

    std::shared_ptr<Info> info_;
    std::vector<void *> streams_;
    void *model_;
    int32_t device_id_, priority_;
    DistDevice *device_ = nullptr;
    DistHcclTask *task_ = nullptr;
    std::string error_, thrown_;
};

}  // namespace distworker

/// Makes `GeHcclTask` GraphEngine's HCCL task. Write it once, outside any namespace.
#define DISTWORKER_REGISTER_HCCL_TASK                            \
    namespace ge {                                               \
    namespace model_runner {                                     \
    using ::distworker::GeHcclTask;                              \
    REGISTER_TASK(TaskInfoType::HCCL, GeHcclTask, HcclTaskInfo); \
    }                                                            \
    }
