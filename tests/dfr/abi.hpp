// Concrete's dataflow interface, as its compiler and its host call it.
#pragma once

#include <cstddef>
#include <cstdint>

using WorkFunction = void (*)(...);

extern "C" {
void *_dfr_make_ready_future(void *cell, size_t owns_data);
void _dfr_create_async_task(WorkFunction work, void *context, size_t inputs, size_t outputs, ...);
void *_dfr_await_future(void *future);
void _dfr_deallocate_future(void *future);
void _dfr_start(int64_t use_dfr, bool use_omp, void *context);
void _dfr_stop(int64_t use_dfr);
void _dfr_terminate();
void _dfr_register_work_function(WorkFunction work);
size_t _dfr_debug_get_node_id();
size_t _dfr_debug_get_worker_id();
void _dfr_debug_print_task(const char *name, size_t inputs, size_t outputs);
void _dfr_print_debug(size_t value);
}

void _dfr_try_initialize();
void _dfr_create_async_task_vec(WorkFunction work, void *context, size_t inputs, size_t outputs, ...);

namespace mlir::concretelang::dfr {
void _dfr_set_required(bool);
void _dfr_set_jit(bool);
bool _dfr_is_jit();
void _dfr_set_use_omp(bool);
bool _dfr_use_omp();
bool _dfr_is_root_node();
bool _dfr_is_distributed();
void _dfr_register_lib(void *handle);
void _dfr_run_remote_scheduler();
}  // namespace mlir::concretelang::dfr

/// Type words, and the size of a scalar.
constexpr size_t SCALAR = 0, TENSOR = 0x801, WORD = 8;

template <class F>
WorkFunction work(F *function) {
    return reinterpret_cast<WorkFunction>(reinterpret_cast<void (*)()>(function));
}
