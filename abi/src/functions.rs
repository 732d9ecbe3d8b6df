//! The prototypes of those C functions that Rust code outside the library calls.
//!
//! They may be stricter than the header: a reference for a pointer that is never NULL, and `usize`
//! for an address that the host never follows. `src/ffi/prototypes.rs` checks each against its
//! definition when the library is compiled.

use std::ffi::{c_char, c_void};

use crate::*;

/// Gives the list of prototypes to the macro `$then`.
#[macro_export]
macro_rules! with_prototypes { ($then:ident) => { $then! {
    // src/ffi/library.rs
    safe fn dist_version() -> u32;
    safe fn dist_last_error() -> *const c_char;
    unsafe fn dist_child_main(argv: *const *const c_char);
    unsafe fn dist_set_log_sink(sink: DistLogFn, user: *mut c_void, level: i32) -> DistStatus;

    // src/ffi/worker.rs
    unsafe fn dist_worker_create(config: &DistWorkerConfig, out: &mut Handle) -> DistStatus;
    unsafe fn dist_worker_register(
        worker: Handle, name: *const c_char, function: TaskFn, user: *const c_void,
        callable_id: &mut i32
    ) -> DistStatus;
    unsafe fn dist_worker_register_symbol(
        worker: Handle, library: *const c_char, symbol: *const c_char, callable_id: &mut i32
    ) -> DistStatus;
    unsafe fn dist_worker_set_child_hooks(
        worker: Handle, start_id: i32, stop_id: i32
    ) -> DistStatus;
    unsafe fn dist_worker_set_failure_hook(
        worker: Handle, hook: DistFailureFn, user: *mut c_void
    ) -> DistStatus;
    unsafe fn dist_worker_init(worker: Handle) -> DistStatus;
    unsafe fn dist_worker_close(worker: Handle) -> DistStatus;
    unsafe fn dist_worker_destroy(worker: Handle);

    // src/ffi/memory.rs
    unsafe fn dist_worker_alloc(worker: Handle, bytes: usize, out: &mut usize) -> DistStatus;
    unsafe fn dist_worker_free(worker: Handle, address: usize) -> DistStatus;

    // src/ffi/tasks.rs
    unsafe fn dist_worker_submit(
        worker: Handle, task: &DistTask, out: &mut DistTaskId
    ) -> DistStatus;
    unsafe fn dist_worker_submit_loop(
        worker: Handle, task: &DistTask, range: &DistLoop, out: &mut DistTaskId
    ) -> DistStatus;
    unsafe fn dist_reduction_register(reduction: &DistReduction, access: &mut u32) -> DistStatus;
    unsafe fn dist_worker_submit_event(
        worker: Handle, event: &DistTask, out: &mut DistTaskId
    ) -> DistStatus;
    unsafe fn dist_worker_complete_event(
        worker: Handle, event: DistTaskId, failure: *const c_char
    ) -> DistStatus;
    unsafe fn dist_worker_on_stop(
        worker: Handle, event: DistTaskId, on_stop: DistStopFn, user: *mut c_void
    ) -> DistStatus;
    unsafe fn dist_worker_should_stop(worker: Handle, event: DistTaskId) -> bool;
    unsafe fn dist_worker_wait(worker: Handle, task: DistTaskId, timeout_ms: u64) -> DistStatus;
    unsafe fn dist_worker_poll(worker: Handle, task: DistTaskId) -> DistStatus;
    unsafe fn dist_worker_has_ended(
        worker: Handle, task: DistTaskId, wait_ms: u64, ended: &mut bool
    ) -> DistStatus;
    unsafe fn dist_worker_drain_for(worker: Handle, timeout_ms: u64) -> DistStatus;
    unsafe fn dist_worker_finish(worker: Handle, timeout_ms: u64) -> DistStatus;
    unsafe fn dist_worker_set_interrupt_hook(
        worker: Handle, hook: Option<unsafe extern "C" fn(*mut c_void
    ) -> bool>,
        user: *mut c_void,
    ) -> DistStatus;
    unsafe fn dist_worker_cancel(worker: Handle, task: DistTaskId) -> DistStatus;
    unsafe fn dist_worker_cancel_all(worker: Handle) -> DistStatus;

    // src/ffi/jobs.rs
    unsafe fn dist_job_create(
        worker: Handle, config: *const DistJobConfig, out: &mut *mut DistJob
    ) -> DistStatus;
    unsafe fn dist_job_wait(job: *mut DistJob, timeout_ms: u64) -> DistStatus;
    unsafe fn dist_job_cancel(job: *mut DistJob) -> DistStatus;
    unsafe fn dist_job_destroy(job: *mut DistJob);

    // src/ffi/call.rs
    unsafe fn dist_call_fail(call: *const Call, message: *const c_char) -> i32;
    unsafe fn dist_call_should_stop(call: *const Call) -> bool;

    // src/ffi/device_memory.rs
    unsafe fn dist_worker_set_device_memory(worker: Handle, memory: *const DistDeviceMemory) -> DistStatus;
    unsafe fn dist_call_finish_later(call: *const Call, token: *const DistToken) -> DistStatus;

    // src/ffi/results.rs
    unsafe fn dist_call_result_alloc(
        call: &Call, bytes: usize, out: &mut *mut c_void
    ) -> DistStatus;
    unsafe fn dist_call_result_set(call: &Call, data: *const c_void, bytes: usize) -> DistStatus;
    unsafe fn dist_result_has_started(result: *const DistResult) -> bool;
    unsafe fn dist_result_data(
        result: *const DistResult, data: &mut *mut c_void, bytes: &mut usize
    ) -> DistStatus;
    unsafe fn dist_result_retain(result: *mut DistResult);
    unsafe fn dist_result_release(result: *mut DistResult);
    unsafe fn dist_worker_try_cancel(
        worker: Handle, result: *const DistResult, cancelled: &mut bool
    ) -> DistStatus;

    // src/ffi/graph.rs
    unsafe fn dist_worker_capture_begin(worker: Handle) -> DistStatus;
    unsafe fn dist_worker_capture_begin_with(
        worker: Handle, args: *const Arg, num_args: usize
    ) -> DistStatus;
    unsafe fn dist_worker_capture_temporary(worker: Handle, buffer: &mut Arg) -> DistStatus;
    unsafe fn dist_worker_conditional_begin(
        worker: Handle, kind: u32, condition: *const i32
    ) -> DistStatus;
    unsafe fn dist_worker_conditional_next(worker: Handle) -> DistStatus;
    unsafe fn dist_worker_conditional_end(worker: Handle, out: &mut DistTaskId) -> DistStatus;
    unsafe fn dist_worker_capture_end(worker: Handle, out: &mut Handle) -> DistStatus;
    unsafe fn dist_graph_launch(
        graph: Handle, options: &DistTask, updates: *const DistParamUpdate, num_updates: usize,
        out: &mut DistTaskId
    ) -> DistStatus;
    unsafe fn dist_graph_destroy(graph: Handle);

    // src/ffi/hosts.rs
    unsafe fn dist_worker_num_hosts(worker: Handle, count: &mut u32) -> DistStatus;
    unsafe fn dist_worker_host_info(
        worker: Handle, host: u32, info: &mut DistHostInfo
    ) -> DistStatus;
    unsafe fn dist_worker_set_residence(
        worker: Handle, ptr: *const c_void, bytes: usize, residence: i32
    ) -> DistStatus;
    unsafe fn dist_worker_has_ranks(worker: Handle, has_ranks: &mut bool) -> DistStatus;
    unsafe fn dist_worker_set_courier(worker: Handle, courier: &DistCourier) -> DistStatus;

    // src/ffi/inspect.rs
    unsafe fn dist_worker_counters(worker: Handle, counters: &mut DistCounters) -> DistStatus;
    unsafe fn dist_worker_child_pid(
        worker: Handle, worker_type: i32, worker_index: u32, pid: &mut i32
    ) -> DistStatus;
    unsafe fn dist_worker_dump(worker: Handle, sink: DistTextFn, user: *mut c_void) -> DistStatus;
    unsafe fn dist_worker_trace_start(worker: Handle, max_events: usize) -> DistStatus;
    unsafe fn dist_worker_trace_stop(worker: Handle) -> DistStatus;
    unsafe fn dist_worker_trace_write(
        worker: Handle, format: i32, path: *const c_char
    ) -> DistStatus;

    // src/ffi/collective.rs
    unsafe fn dist_call_comm(call: *const Call, out: &mut Handle) -> DistStatus;
    unsafe fn dist_comm_join(config: &DistCommConfig, out: &mut Handle) -> DistStatus;
    unsafe fn dist_comm_destroy(comm: Handle);
    unsafe fn dist_comm_run(comm: Handle, call: &DistCollective, wait: &DistCommWait) -> DistStatus;
    unsafe fn dist_comm_exchange(
        comm: Handle, transfers: *const DistTransfer, num_transfers: usize, wait: &DistCommWait
    ) -> DistStatus;
    unsafe fn dist_comm_fail(
        comm: Handle, what: i32, reason: *const c_char, wait: &DistCommWait
    ) -> DistStatus;

    // src/ffi/callable.rs
    unsafe fn dist_core_callable_build(
        signature: *const i32, num_directions: usize, binary: *const c_void, binary_bytes: usize,
        out: *mut c_void, capacity: usize, bytes: &mut usize
    ) -> DistStatus;
    unsafe fn dist_chip_callable_build(
        signature: *const i32, num_directions: usize, func_name: *const c_char,
        binary: *const c_void, binary_bytes: usize, kernels: *const DistChipKernel,
        num_kernels: usize, out: *mut c_void, capacity: usize, bytes: &mut usize
    ) -> DistStatus;

    // src/ffi/chip.rs
    unsafe fn dist_platform_probe(config: &DistWorkerConfig) -> DistStatus;
    unsafe fn dist_worker_submit_payloads(
        worker: Handle, task: &DistTask, payloads: *const Payload, num_payloads: usize,
        out: &mut DistTaskId
    ) -> DistStatus;
    unsafe fn dist_worker_add_executor(
        worker: Handle, worker_type: i32, function: TaskFn, user: *mut c_void
    ) -> DistStatus;
    unsafe fn dist_worker_add_mailbox(worker: Handle, mailbox: &DistMailbox) -> DistStatus;
    unsafe fn dist_mailbox_shutdown(mailbox: &DistMailbox) -> DistStatus;

    // src/ffi/device/mod.rs
    unsafe fn dist_device_create(config: &DistDeviceConfig, out: &mut Handle) -> DistStatus;
    unsafe fn dist_device_reset(device: Handle) -> DistStatus;
    unsafe fn dist_device_destroy(device: Handle) -> DistStatus;
    unsafe fn dist_device_info(device: Handle, info: &mut DistDeviceInfo) -> DistStatus;
    unsafe fn dist_device_last_fault(fault: &mut DistDeviceFault) -> DistStatus;
    unsafe fn dist_device_set_failure_hook(
        device: Handle, hook: DistDeviceFailureFn, user: *const c_void
    ) -> DistStatus;
    unsafe fn dist_device_context_create(device: Handle, mode: u32, out: &mut usize) -> DistStatus;
    unsafe fn dist_device_context_set(device: Handle, context: usize) -> DistStatus;
    unsafe fn dist_device_context_destroy(device: Handle, context: usize) -> DistStatus;
    unsafe fn dist_device_stream_create(
        device: Handle, priority: i32, out: &mut usize
    ) -> DistStatus;
    unsafe fn dist_device_stream_destroy(device: Handle, stream: usize, force: bool) -> DistStatus;
    unsafe fn dist_device_stream_synchronize(
        device: Handle, stream: usize, timeout_ms: u64
    ) -> DistStatus;
    unsafe fn dist_device_overflow_address(device: Handle, out: &mut usize) -> DistStatus;
    unsafe fn dist_device_set_saturation(device: Handle, mode: u32) -> DistStatus;
    unsafe fn dist_device_set_stack_limit(device: Handle, stack: u32, bytes: u32) -> DistStatus;
    unsafe fn dist_device_profiler_start(device: Handle) -> DistStatus;
    unsafe fn dist_device_profiler_stop(device: Handle) -> DistStatus;

    // src/ffi/device/memory.rs
    unsafe fn dist_device_alloc(
        device: Handle, bytes: usize, config: &DistDeviceBufferConfig, out: &mut usize
    ) -> DistStatus;
    unsafe fn dist_device_upload(
        device: Handle, data: *const u8, bytes: usize, config: &DistDeviceBufferConfig,
        out: &mut usize
    ) -> DistStatus;
    unsafe fn dist_device_upload_file(
        device: Handle, file: *const c_char, config: &DistDeviceBufferConfig, out: &mut usize,
        bytes: &mut usize
    ) -> DistStatus;
    unsafe fn dist_device_write(
        device: Handle, to: usize, from: *const u8, bytes: usize
    ) -> DistStatus;
    unsafe fn dist_device_read(
        device: Handle, to: *mut c_void, from: usize, bytes: usize
    ) -> DistStatus;
    unsafe fn dist_device_copy(device: Handle, to: usize, from: usize, bytes: usize) -> DistStatus;
    unsafe fn dist_device_download_file(
        device: Handle, file: *const c_char, from: usize, bytes: usize
    ) -> DistStatus;
    unsafe fn dist_device_free(device: Handle, address: usize) -> DistStatus;
    unsafe fn dist_device_check_guards(
        device: Handle, out: *mut DistOverrun, capacity: usize, count: &mut usize
    ) -> DistStatus;

    // src/ffi/device/kernels.rs
    unsafe fn dist_device_kernel_load(
        device: Handle, file: *const c_char, out: &mut DistKernelId
    ) -> DistStatus;
    unsafe fn dist_device_kernel_register(
        device: Handle, binary: *const u8, bytes: usize, json: *const c_char, out: &mut DistKernelId
    ) -> DistStatus;
    unsafe fn dist_device_kernel_info(
        device: Handle, kernel: DistKernelId, info: &mut DistKernelInfo
    ) -> DistStatus;
    unsafe fn dist_device_kernel_unload(device: Handle, kernel: DistKernelId) -> DistStatus;
    unsafe fn dist_device_launch(device: Handle, launch: &DistLaunch) -> DistStatus;
    unsafe fn dist_device_warm_up(device: Handle, directory: *const c_char) -> DistStatus;
    unsafe fn dist_device_clear_core(
        device: Handle, directory: *const c_char, buffer: u32, value: *const u8, bytes: usize
    ) -> DistStatus;
    unsafe fn dist_device_peek_ub(
        device: Handle, directory: *const c_char, out: &mut [u8; 64]
    ) -> DistStatus;
    unsafe fn dist_kernel_task_pack(
        task: &DistKernelTask, params: *mut u8, capacity: usize, bytes: &mut usize
    ) -> DistStatus;
    unsafe fn dist_kernel_task_run(call: *const Call) -> i32;
}}}

macro_rules! declare {
    ($($safety:ident fn $name:ident $parameters:tt $(-> $result:ty)?;)*) => {
        unsafe extern "C" {
            $(pub $safety fn $name $parameters $(-> $result)?;)*
        }
    };
}
with_prototypes!(declare);
