// The headers of ge_runtime: GraphEngine's of the generation GENERATION, or with MINDSPORE that project's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "external/runtime/rt_error_codes.h"
#include "runtime/rt.h"

#ifdef MINDSPORE
namespace mindspore {

struct Log {
    bool throws;
    std::ostringstream text;
    template <class Value>
    Log &operator<<(const Value &value) { return text << value, *this; }
    ~Log() noexcept(false) {
        if (throws) throw std::runtime_error(text.str());
    }
};
#define MS_LOG(level) Log{std::string(#level) == "EXCEPTION", {}}
#endif

namespace ge {
namespace model_runner {

#define PROPERTY(type, name) \
    type name##_{};          \
    type const &name() const { return name##_; }

struct KernelTaskInfo {
    rtL2Ctrl_t cache;
};

struct ModelContext {
    PROPERTY(uint64_t, device_id)
    PROPERTY(int32_t, priority)
    PROPERTY(void *, rt_model_handle)
    PROPERTY(std::vector<void *>, stream_list)
};

struct HcclTaskInfo {
    PROPERTY(std::string, op_name)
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
#if GENERATION >= 102
    PROPERTY(void *, workspace_addr)
#endif
#ifdef MINDSPORE
    PROPERTY(std::vector<void *>, global_workspace_addr)
#endif
};

struct Task {
    virtual ~Task() = default;
#ifdef MINDSPORE
    virtual void Distribute() = 0;
    virtual std::string task_name() const { return ""; }
#else
    virtual bool Distribute() = 0;
#endif
};

enum class TaskInfoType { HCCL };

/// The one entry of the task factory.
extern std::function<std::shared_ptr<Task>(const ModelContext &, std::shared_ptr<HcclTaskInfo>)> create_task;

#define REGISTER_TASK(type, Class, Info)                                                          \
    static_assert(type == TaskInfoType::HCCL, "");                                                \
    decltype(create_task) create_task = [](const ModelContext &context, std::shared_ptr<Info> info) { \
        return std::make_shared<Class>(context, info);                                            \
    }

}  // namespace model_runner
}  // namespace ge

#ifdef MINDSPORE
}  // namespace mindspore
#endif
