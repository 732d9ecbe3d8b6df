// What a host_build_graph orchestration is compiled against. C++17; it needs no library.
// SPDX-License-Identifier: Apache-2.0
//
// An orchestration is a shared object that exports
//
//   extern "C" int NAME(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args);
//
// It allocates device memory, copies the inputs there and describes a graph of kernel calls. If it
// returns 0 the graph runs, the recorded pairs are copied back, and all device memory is freed.
// Call these functions from the orchestration's own thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

enum class CoreType : int32_t { AIC, AIV };

enum class DataType : uint8_t { FLOAT32, FLOAT16, INT32, INT16, INT8, UINT8, BFLOAT16, INT64, UINT64 };

/// The bytes of one element; 0 for an unknown type.
constexpr uint64_t get_element_size(DataType dtype) {
  constexpr uint8_t sizes[] = {4, 2, 4, 2, 1, 1, 2, 8, 8};
  return static_cast<size_t>(dtype) < sizeof sizes ? sizes[static_cast<size_t>(dtype)] : 0;
}

/// The bits of `value`, as a kernel argument.
template <class T>
inline uint64_t to_u64(T value) {
  static_assert(sizeof(T) <= 8 && std::is_trivially_copyable<T>::value, "it must fit in a word");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

/// The inverse of `to_u64`.
template <class T>
inline T from_u64(uint64_t bits) {
  static_assert(sizeof(T) <= 8 && std::is_trivially_copyable<T>::value, "it must fit in a word");
  T value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// Contiguous elements in host memory.
struct ContinuousTensor {
  uint64_t data;
  uint32_t shapes[5];
  uint32_t ndims;
  DataType dtype;

  uint64_t nbytes() const {
    uint64_t bytes = get_element_size(dtype);
    for (uint32_t dim = 0; dim < ndims; ++dim) bytes *= shapes[dim];
    return bytes;
  }

  template <class T>
  T* data_as() const {
    return reinterpret_cast<T*>(static_cast<uintptr_t>(data));
  }
};

/// The arguments of a run. Asking for one that is not there ends the process.
class ChipStorageTaskArgs {
 public:
  int32_t tensor_count() const { return num_tensors_; }
  int32_t scalar_count() const { return num_scalars_; }
  const ContinuousTensor& tensor(int32_t index) const { return tensors_[checked(index, num_tensors_, "tensor")]; }
  uint64_t scalar(int32_t index) const { return scalars_[checked(index, num_scalars_, "scalar")]; }

 private:
  static int32_t checked(int32_t index, int32_t count, const char* kind) {
    if (index >= 0 && index < count) return index;
    std::fprintf(stderr, "the orchestration asks for %s %d, but was given %d\n", kind, index, count);
    std::abort();
  }

  ContinuousTensor tensors_[16];
  uint64_t scalars_[128];
  int32_t num_tensors_, num_scalars_;
};

static_assert(sizeof(ContinuousTensor) == 40 && sizeof(ChipStorageTaskArgs) == 1672, "PTO's layout");

/// The engine's side of a run. Use the functions below.
struct OrchestrationRuntime {
  using Self = OrchestrationRuntime*;
  const struct Table {
    int (*add_task)(Self, const uint64_t*, int, int, CoreType);
    void (*add_successor)(Self, int, int);
    void (*record_tensor_pair)(Self, void*, void*, size_t);
    int (*get_task_count)(Self);
    void (*print_runtime)(Self);
    void* (*device_malloc)(Self, size_t);
    void (*device_free)(Self, void*);
    int (*copy_to_device)(Self, void*, const void*, size_t);
  }* table;
};

/// Adds a call of kernel `func_id` with a copy of up to 16 words. Gives its id, from 0, or -1.
inline int add_task(OrchestrationRuntime* runtime, const uint64_t* args, int count, int func_id, CoreType core) {
  return runtime->table->add_task(runtime, args, count, func_id, core);
}

/// Makes task `to` wait for task `from`. Nothing else orders tasks.
inline void add_successor(OrchestrationRuntime* runtime, int from, int to) {
  runtime->table->add_successor(runtime, from, to);
}

/// Has `bytes` copied from `device` to `host` once the graph has run.
inline void record_tensor_pair(OrchestrationRuntime* runtime, void* host, void* device, size_t bytes) {
  runtime->table->record_tensor_pair(runtime, host, device, bytes);
}

/// The number of tasks added so far.
inline int get_task_count(OrchestrationRuntime* runtime) { return runtime->table->get_task_count(runtime); }

/// Writes a line about the graph to the debug log.
inline void print_runtime(OrchestrationRuntime* runtime) { runtime->table->print_runtime(runtime); }

/// Device memory, which is not zeroed; null if there is no room.
inline void* device_malloc(OrchestrationRuntime* runtime, size_t bytes) {
  return runtime->table->device_malloc(runtime, bytes);
}

/// Frees device memory now, before any kernel has run. Null is ignored.
inline void device_free(OrchestrationRuntime* runtime, void* device) { runtime->table->device_free(runtime, device); }

/// Copies now. Gives 0, or -1.
inline int copy_to_device(OrchestrationRuntime* runtime, void* device, const void* host, size_t bytes) {
  return runtime->table->copy_to_device(runtime, device, host, bytes);
}
