// distworker: what GraphEngine's HCCL task and MindSpore's have in common.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <distworker/distworker.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/opskernel/ge_task_info.h"
#include "common/opskernel/ops_kernel_info_store.h"

namespace distworker {
namespace ge_detail {

// What only some generations have. Called with 0, the first of each pair is chosen if it compiles.

template <class Info>
auto workspace_of(const Info &info, int) -> decltype(info.workspace_addr()) { return info.workspace_addr(); }
template <class Info>
void *workspace_of(const Info &, long) { return nullptr; }

template <class Info, class Call>
auto copy_global_workspace(const Info &info, Call &call, int) -> decltype(void(call.global_workspace_addr = info.global_workspace_addr())) {
    call.global_workspace_addr = info.global_workspace_addr();
}
template <class Info, class Call>
void copy_global_workspace(const Info &, Call &, long) {}

template <class Store>
auto unload_task(Store &store, ::ge::GETaskInfo &task, int) -> decltype(store.UnloadTask(task)) { return store.UnloadTask(task); }
template <class Store>
::ge::Status unload_task(Store &, ::ge::GETaskInfo &, long) { return 0; }

/// A task's secondary streams and workspace, and its calls of the store. `Info` is an `HcclTaskInfo`.
/// A method that fails gives false, and `error` has the reason.
template <class Info>
class HcclTask {
  public:
    template <class Context>
    HcclTask(const Context &context, std::shared_ptr<Info> info, uint32_t id)
        : info_(std::move(info)), streams_(context.stream_list()), model_(context.rt_model_handle()),
          device_id_(static_cast<int32_t>(context.device_id())), priority_(context.priority()) {
        task_.id = id;
    }
    HcclTask(const HcclTask &) = delete;
    HcclTask &operator=(const HcclTask &) = delete;

    ~HcclTask() {
        release();
        if (device_) dist_device_destroy(device_);
    }

    /// Gets the secondary streams, and a workspace unless the caller supplies one.
    bool acquire() {
        if (!info_) return fail("the task has no info");
        if (!info_->ops_kernel_store()) return fail("the task has no store");
        if (resources_) return true;
        DistDeviceConfig device = {};
        device.size = sizeof device;
        device.runtime = "ascend";
        device.device_id = device_id_;
        device.flags = DIST_DEVICE_ATTACH;
        if (!device_ && dist_device_create(&device, &device_) != DIST_OK) return fail(dist_last_error());

        describe();
        DistHcclTaskConfig config = {};
        config.size = sizeof config;
        config.model = model_;
        config.streams = streams_.data();
        config.num_streams = streams_.size();
        config.stream_id = info_->stream_id();
        config.priority = priority_;
        config.num_secondary_streams = info_->hccl_stream_num();
        config.workspace_bytes = info_->workspace_size();
        config.workspace = config.workspace_bytes > 0 ? workspace_of(*info_, 0) : nullptr;
        config.load = note_resources;
        config.store = &task_;
        return dist_hccl_task_distribute(device_, &config, &resources_) == DIST_OK || fail(dist_last_error());
    }

    /// Gives the task to a method of the store, which must be followed by `UnloadTask`.
    bool tell_store(::ge::Status (::ge::OpsKernelInfoStore::*method)(::ge::GETaskInfo &)) {
        is_known_to_store_ = true;
        return call_store([&](::ge::OpsKernelInfoStore &store) { return (store.*method)(task_); });
    }

    /// Has the store record the collective. After a failure nothing is held, unless it was loaded before.
    bool load() {
        if (is_loaded_) return fail("the task is distributed already");
        is_loaded_ = acquire() && tell_store(&::ge::OpsKernelInfoStore::LoadTask);
        if (is_loaded_) return true;
        const std::string cause = error_;
        release();
        return fail(cause);
    }

    /// Unloads the task, and then gives up the streams and the workspace, whatever fails.
    bool release() {
        const auto unload = [&](::ge::OpsKernelInfoStore &store) { return unload_task(store, task_, 0); };
        const bool is_unloaded = !is_known_to_store_ || call_store(unload);
        const DistStatus status = dist_hccl_task_destroy(resources_);
        resources_ = nullptr;
        is_known_to_store_ = is_loaded_ = false;
        return is_unloaded && (status == DIST_OK || fail(dist_last_error()));
    }

    const std::string &error() const { return error_; }

  private:
    bool fail(const std::string &why) {
        error_ = why;
        return false;
    }

    template <class Call>
    bool call_store(Call call) {
        try {
            const auto status = static_cast<unsigned>(call(*static_cast<::ge::OpsKernelInfoStore *>(task_.opsKernelStorePtr)));
            char text[64];
            std::snprintf(text, sizeof text, "the store refused the task with status %#x", status);
            return status == 0 || fail(text);
        } catch (const std::exception &error) {
            return fail(std::string("the store threw: ") + error.what());
        } catch (...) {
            return fail("the store threw");
        }
    }

    /// Fills all of `task_` but what `note_resources` does.
    void describe() {
        task_.type = 6;  // RT_MODEL_TASK_HCCL
        task_.streamID = info_->stream_id();
        task_.privateDef = const_cast<uint8_t *>(info_->private_def().data());
        task_.privateDefLen = static_cast<uint32_t>(info_->private_def().size());
        task_.opsKernelStorePtr = info_->ops_kernel_store();
        task_.kernelHcclInfo.resize(1);
        ::ge::GETaskKernelHcclInfo &call = task_.kernelHcclInfo[0];
        call.hccl_type = info_->hccl_type();
        call.count = info_->count();
        call.dataType = static_cast<int32_t>(info_->data_type());
        call.opType = static_cast<int32_t>(info_->op_type());
        call.rootId = info_->root_id();
        call.inputDataAddr = info_->input_data_addr();
        call.outputDataAddr = info_->output_data_addr();
        // So that `note_resources`, which the library calls, has no cause to throw.
        call.hcclStreamList.reserve(std::min<size_t>(static_cast<size_t>(info_->hccl_stream_num()), DIST_MAX_SECONDARY_STREAMS));
        copy_global_workspace(*info_, call, 0);
    }

    static uint32_t note_resources(void *target, const DistHcclLoad *given) {
        auto &task = *static_cast<::ge::GETaskInfo *>(target);
        ::ge::GETaskKernelHcclInfo &call = task.kernelHcclInfo[0];
        task.stream = given->stream;
        call.workSpaceAddr = given->workspace;
        call.workSpaceMemSize = given->workspace_bytes;
        call.hcclStreamList.assign(given->secondary_streams, given->secondary_streams + given->num_secondary_streams);
        return 0;
    }

    std::shared_ptr<Info> info_;
    std::vector<void *> streams_;
    void *model_;
    int32_t device_id_, priority_;
    ::ge::GETaskInfo task_ = ::ge::GETaskInfo();
    DistDevice *device_ = nullptr;
    DistHcclTask *resources_ = nullptr;
    bool is_known_to_store_ = false, is_loaded_ = false;
    std::string error_;
};

}  // namespace ge_detail
}  // namespace distworker
