// distworker: an HCCL task for the ge_runtime of GraphEngine r1.1 to r1.3. In the place of its
// hccl_task.cc, compile
//
//   #include <distworker/ge/hccl_task.hpp>
//   DISTWORKER_REGISTER_HCCL_TASK
//
// with GraphEngine's own include paths and flags, since the layout of its strings depends on them, and
// link to libdistworker.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "detail/runtime_gaps.hpp"
#include "detail/task.hpp"
#include "ge_runtime/task/task.h"
#include "ge_runtime/task/task_factory.h"

namespace distworker {

class GeHcclTask : public ::ge::model_runner::Task {
  public:
    using Info = ::ge::model_runner::HcclTaskInfo;

    /// Every task of these generations has the id 0.
    GeHcclTask(const ::ge::model_runner::ModelContext &context, std::shared_ptr<Info> info) : task_(context, std::move(info), 0) {}

    ~GeHcclTask() override { logged(task_.release()); }

    /// After a failure, `error` has the reason, which is also in GraphEngine's log.
    bool Distribute() override { return logged(task_.load()); }

    const std::string &error() const { return task_.error(); }

  private:
    bool logged(bool has_worked) const {
#ifdef GELOGE
        if (!has_worked) GELOGE(::ge::FAILED, "HCCL task: %s", error().c_str());
#endif
        return has_worked;
    }

    ge_detail::HcclTask<Info> task_;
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
