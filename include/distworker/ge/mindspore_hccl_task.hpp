// distworker: an HCCL task for MindSpore's copy of ge_runtime. In the place of its hccl_task.cc, compile
//
//   #include <distworker/ge/mindspore_hccl_task.hpp>
//   DISTWORKER_REGISTER_MINDSPORE_HCCL_TASK
//
// with MindSpore's own include paths and flags, and link to libdistworker.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "detail/runtime_gaps.hpp"

#if __has_include("plugin/device/ascend/hal/device/ge_runtime/task/task.h")
#include "plugin/device/ascend/hal/device/ge_runtime/task/task.h"
#include "plugin/device/ascend/hal/device/ge_runtime/task/task_factory.h"
#else
#include "runtime/device/ascend/ge_runtime/task/task.h"
#include "runtime/device/ascend/ge_runtime/task/task_factory.h"
#endif

#include "detail/task.hpp"

// `DebugString` overrides only where the base class has it.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsuggest-override"
#ifdef __clang__
#pragma GCC diagnostic ignored "-Winconsistent-missing-override"
#endif

// MindSpore's log macros work only in its namespace.
namespace mindspore::distworker_adapter {

/// A failure is an exception from `MS_LOG(EXCEPTION)`, and leaves nothing behind.
class HcclTask : public ge::model_runner::Task {
  public:
    using Info = ge::model_runner::HcclTaskInfo;

    /// Gets the secondary streams, and with `ENABLE_ASYNC_LINK` has the store prepare the task.
    HcclTask(const ge::model_runner::ModelContext &context, const std::shared_ptr<Info> &info)
        : info_(info), task_(context, info, next_id_++) {
        require(task_.acquire());
#ifdef ENABLE_ASYNC_LINK
        require(task_.tell_store(&::ge::OpsKernelInfoStore::PrepareTaskAsync));
#endif
    }

    ~HcclTask() override {
        if (!task_.release()) MS_LOG(ERROR) << "HCCL task " << info_->op_name() << ": " << task_.error();
    }

    void Distribute() override { require(task_.load()); }

    /// MindSpore refuses a model in which two tasks have one name.
    std::string task_name() const override { return info_->op_name(); }

    std::string DebugString() const {
        return "HcclTask " + info_->op_name() + ": " + info_->hccl_type() + " of " + std::to_string(info_->count()) + " elements";
    }

  private:
    void require(bool has_worked) const {
        if (!has_worked) MS_LOG(EXCEPTION) << "HCCL task " << (info_ ? info_->op_name() : "") << ": " << task_.error();
    }

    static inline std::atomic<uint32_t> next_id_{0};
    std::shared_ptr<Info> info_;
    ::distworker::ge_detail::HcclTask<Info> task_;
};

}  // namespace mindspore::distworker_adapter

#pragma GCC diagnostic pop

namespace distworker {
using MindSporeHcclTask = ::mindspore::distworker_adapter::HcclTask;
}

/// Makes `MindSporeHcclTask` MindSpore's HCCL task. Write it once, outside any namespace.
#define DISTWORKER_REGISTER_MINDSPORE_HCCL_TASK                         \
    namespace mindspore::ge::model_runner {                             \
    using ::distworker::MindSporeHcclTask;                              \
    REGISTER_TASK(TaskInfoType::HCCL, MindSporeHcclTask, HcclTaskInfo); \
    }
