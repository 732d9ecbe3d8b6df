// distworker: a store that runs GraphEngine's HCCL tasks on a communicator of any libhccl.so. Compile it
// with your GraphEngine's own include paths and flags, before or after ours; it adapts to the headers of
// every generation from r1.1 to CANN 9. docs/graphengine.md is the manual.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <hccl/hccl.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/opskernel/ge_task_info.h"
#include "common/opskernel/ops_kernel_info_store.h"
#include "detail/collective.hpp"

// `UnloadTask` overrides only where the base class has it.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsuggest-override"
#ifdef __clang__
#pragma GCC diagnostic ignored "-Winconsistent-missing-override"
#endif

namespace distworker {

/// Any thread may call any method.
class GeHcclStore : public ::ge::OpsKernelInfoStore {
  public:
    /// A store that knows only the groups of `add_group`.
    GeHcclStore() = default;

    /// `comm` serves the first group that a task names and `add_group` does not, and the tasks that name
    /// none. It stays the caller's, and must be live while tasks are loaded.
    explicit GeHcclStore(HcclComm comm) {
        state_->has_default = true;
        state_->default_comm = comm;
    }

    /// Has `comm` serve the tasks whose `privateDef` names `group`. It stays the caller's too.
    void add_group(const std::string &group, HcclComm comm) {
        std::lock_guard<std::mutex> lock(state_->mutex);
        state_->groups[group] = comm;
    }

    /// The `private_def` of a send or a receive, or of a task of another group than the default.
    static std::vector<uint8_t> private_def(uint32_t peer, const std::string &group = "hccl_world_group") {
        return ge_detail::PrivateDef::write(peer, group);
    }

    /// Why this thread's last failed call of a store has failed.
    static const std::string &error() { return ge_detail::last_error(); }

    /// Queues or records the task's collectives on its stream. Gives an `HcclResult`.
    ::ge::Status LoadTask(::ge::GETaskInfo &task) override {
        const uint32_t result = load(task);
#ifdef GELOGE
        if (result) GELOGE(::ge::FAILED, "HCCL store: %s", error().c_str());
#endif
        return result;
    }

    /// Frees what the tasks with this id hold, whether or not they were loaded. They must not run again.
    ::ge::Status UnloadTask(::ge::GETaskInfo &task) {
        state_->staging.release(task.id);
        return ge_detail::kOk;
    }

    ::ge::Status Initialize(const std::map<std::string, std::string> &) override { return ge_detail::kOk; }

    /// Unloads every task.
    ::ge::Status Finalize() override {
        state_->staging.release_all();
        return ge_detail::kOk;
    }

    // It serves models that are compiled already, and offers the compiler no operator.
    void GetAllOpsKernelInfo(std::map<std::string, ::ge::OpInfo> &) const override {}
    using ::ge::OpsKernelInfoStore::CheckSupported;
    bool CheckSupported(const ::ge::OpDescPtr &, std::string &reason) const override {
        reason = "this store only loads tasks";
        return false;
    }

  private:
    struct State {
        std::mutex mutex;
        std::map<std::string, HcclComm> groups;
        bool has_default = false, is_default_named = false;
        HcclComm default_comm = nullptr;
        ge_detail::StagingPool staging;
    };

    template <class Task>
    static auto needs_refresh(const Task &task, int) -> decltype(task.needRefresh) { return task.needRefresh; }
    static bool needs_refresh(const ::ge::GETaskInfo &, ...) { return false; }

    /// Two groups never share the default communicator, on which one of them would have the wrong ranks.
    bool find_comm(const std::string &group, HcclComm &comm) {
        State &state = *state_;
        std::lock_guard<std::mutex> lock(state.mutex);
        const auto known = state.groups.find(group);
        comm = known == state.groups.end() ? state.default_comm : known->second;
        if (known != state.groups.end()) return true;
        if (!state.has_default || group.empty()) return state.has_default;
        if (state.is_default_named) return false;
        state.groups[group] = comm;
        return state.is_default_named = true;
    }

    uint32_t load(const ::ge::GETaskInfo &task) {
        using namespace ge_detail;
        if (task.kernelHcclInfo.empty()) return fail(kBadArgument, "the task has no collective");
        const PrivateDef extra(task.privateDef, task.privateDefLen);
        HcclComm comm = extra.comm;
        if (!comm && !find_comm(extra.group, comm))
            return fail(kNotFound, "the group \"" + extra.group + "\" has no communicator; give it one with add_group");
        for (const auto &info : task.kernelHcclInfo) {
            Collective collective(info, extra, comm, task.stream);
            const uint32_t result = needs_refresh(task, 0) ? collective.load_through_slots(state_->staging, task.id) : collective.load();
            if (result) return result;
        }
        return kOk;
    }

    // Shared, so that the store can be copied where its base class can.
    std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace distworker

#pragma GCC diagnostic pop
