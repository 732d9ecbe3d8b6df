//! The rest of the worker's functions, which a language's whole binding needs.

use std::ffi::{c_char, c_void};

use crate::*;

unsafe extern "C" {
    pub safe fn dist_version() -> u32;
    pub fn dist_set_log_sink(sink: DistLogFn, user: *mut c_void, level: i32) -> DistStatus;
    pub fn dist_child_main(argv: *const *const c_char);

    pub fn dist_worker_register_symbol(
        worker: Handle,
        library: *const c_char,
        symbol: *const c_char,
        callable_id: &mut i32,
    ) -> DistStatus;
    pub fn dist_worker_set_child_hooks(worker: Handle, start_id: i32, stop_id: i32) -> DistStatus;
    pub fn dist_worker_set_interrupt_hook(
        worker: Handle,
        hook: Option<unsafe extern "C" fn(*mut c_void) -> bool>,
        user: *mut c_void,
    ) -> DistStatus;
    pub fn dist_worker_finish(worker: Handle, timeout_ms: u64) -> DistStatus;
    pub fn dist_worker_close(worker: Handle) -> DistStatus;
    pub fn dist_worker_has_ended(
        worker: Handle,
        task: DistTaskId,
        wait_ms: u64,
        ended: &mut bool,
    ) -> DistStatus;
    pub fn dist_worker_try_cancel(
        worker: Handle,
        result: *const DistResult,
        cancelled: &mut bool,
    ) -> DistStatus;
    pub fn dist_worker_cancel_all(worker: Handle) -> DistStatus;
    pub fn dist_worker_should_stop(worker: Handle, event: DistTaskId) -> bool;
    pub fn dist_worker_on_stop(
        worker: Handle,
        event: DistTaskId,
        on_stop: Option<unsafe extern "C" fn(*mut c_void, DistTaskId)>,
        user: *mut c_void,
    ) -> DistStatus;

    pub fn dist_job_create(
        worker: Handle,
        config: *const c_void,
        out: &mut *mut DistJob,
    ) -> DistStatus;
    pub fn dist_job_wait(job: *mut DistJob, timeout_ms: u64) -> DistStatus;
    pub fn dist_job_cancel(job: *mut DistJob) -> DistStatus;
    pub fn dist_job_destroy(job: *mut DistJob);

    pub fn dist_call_comm(call: *const Call, out: &mut Handle) -> DistStatus;
    pub fn dist_call_result_alloc(call: &Call, bytes: usize, out: &mut *mut c_void) -> DistStatus;
    pub fn dist_call_result_set(call: &Call, data: *const c_void, bytes: usize) -> DistStatus;
    pub fn dist_result_data(
        result: *const DistResult,
        data: &mut *mut c_void,
        bytes: &mut usize,
    ) -> DistStatus;
    pub fn dist_result_has_started(result: *const DistResult) -> bool;
    pub fn dist_result_retain(result: *mut DistResult);
    pub fn dist_result_release(result: *mut DistResult);

    pub fn dist_worker_capture_begin(worker: Handle) -> DistStatus;
    pub fn dist_worker_capture_end(worker: Handle, out: &mut Handle) -> DistStatus;
    pub fn dist_graph_launch(
        graph: Handle,
        options: &DistTask,
        updates: *const DistParamUpdate,
        num_updates: usize,
        out: &mut DistTaskId,
    ) -> DistStatus;
    pub fn dist_graph_destroy(graph: Handle);

    pub fn dist_worker_has_ranks(worker: Handle, has_ranks: &mut bool) -> DistStatus;
    pub fn dist_worker_host_info(worker: Handle, host: u32, info: &mut DistHostInfo) -> DistStatus;
    pub fn dist_worker_set_residence(
        worker: Handle,
        ptr: *const c_void,
        bytes: usize,
        residence: i32,
    ) -> DistStatus;
    pub fn dist_worker_child_pid(
        worker: Handle,
        worker_type: i32,
        worker_index: u32,
        pid: &mut i32,
    ) -> DistStatus;
    pub fn dist_worker_dump(worker: Handle, sink: DistTextFn, user: *mut c_void) -> DistStatus;
    pub fn dist_worker_trace_start(worker: Handle, max_events: usize) -> DistStatus;
    pub fn dist_worker_trace_stop(worker: Handle) -> DistStatus;
    pub fn dist_worker_trace_write(worker: Handle, format: i32, path: *const c_char) -> DistStatus;

    pub fn dist_core_callable_build(
        signature: *const i32,
        num_directions: usize,
        binary: *const c_void,
        binary_bytes: usize,
        out: *mut c_void,
        capacity: usize,
        bytes: &mut usize,
    ) -> DistStatus;
    pub fn dist_chip_callable_build(
        signature: *const i32,
        num_directions: usize,
        func_name: *const c_char,
        binary: *const c_void,
        binary_bytes: usize,
        kernels: *const DistChipKernel,
        num_kernels: usize,
        out: *mut c_void,
        capacity: usize,
        bytes: &mut usize,
    ) -> DistStatus;
    pub fn dist_platform_probe(config: &DistWorkerConfig) -> DistStatus;
    pub fn dist_worker_submit_payloads(
        worker: Handle,
        task: &DistTask,
        payloads: *const Payload,
        num_payloads: usize,
        out: &mut DistTaskId,
    ) -> DistStatus;
    pub fn dist_worker_add_executor(
        worker: Handle,
        worker_type: i32,
        function: TaskFn,
        user: *mut c_void,
    ) -> DistStatus;
    pub fn dist_worker_add_mailbox(worker: Handle, mailbox: &DistMailbox) -> DistStatus;
    pub fn dist_mailbox_shutdown(mailbox: &DistMailbox) -> DistStatus;
}
