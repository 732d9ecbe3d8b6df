//! The device layer's functions. A `Handle` here is a `DistDevice *`. Device addresses, streams and
//! contexts are pointers in C, which nobody follows on the host, and so they are `usize`.

use std::ffi::{c_char, c_void};

use crate::*;

unsafe extern "C" {
    pub fn dist_device_create(config: &DistDeviceConfig, out: &mut Handle) -> DistStatus;
    pub fn dist_device_reset(device: Handle) -> DistStatus;
    pub fn dist_device_destroy(device: Handle) -> DistStatus;
    pub fn dist_device_info(device: Handle, info: &mut DistDeviceInfo) -> DistStatus;
    pub fn dist_device_last_fault(fault: &mut DistDeviceFault) -> DistStatus;
    pub fn dist_device_set_failure_hook(
        device: Handle,
        hook: DistDeviceFailureFn,
        user: *const c_void,
    ) -> DistStatus;

    pub fn dist_device_context_create(device: Handle, mode: u32, out: &mut usize) -> DistStatus;
    pub fn dist_device_context_set(device: Handle, context: usize) -> DistStatus;
    pub fn dist_device_context_destroy(device: Handle, context: usize) -> DistStatus;
    pub fn dist_device_stream_create(device: Handle, priority: i32, out: &mut usize) -> DistStatus;
    pub fn dist_device_stream_destroy(device: Handle, stream: usize, force: bool) -> DistStatus;
    pub fn dist_device_stream_synchronize(
        device: Handle,
        stream: usize,
        timeout_ms: u64,
    ) -> DistStatus;

    pub fn dist_device_overflow_address(device: Handle, out: &mut usize) -> DistStatus;
    pub fn dist_device_set_saturation(device: Handle, mode: u32) -> DistStatus;
    pub fn dist_device_set_stack_limit(device: Handle, stack: u32, bytes: u32) -> DistStatus;
    pub fn dist_device_profiler_start(device: Handle) -> DistStatus;
    pub fn dist_device_profiler_stop(device: Handle) -> DistStatus;

    pub fn dist_device_alloc(
        device: Handle,
        bytes: usize,
        config: &DistDeviceBufferConfig,
        out: &mut usize,
    ) -> DistStatus;
    pub fn dist_device_upload(
        device: Handle,
        data: *const u8,
        bytes: usize,
        config: &DistDeviceBufferConfig,
        out: &mut usize,
    ) -> DistStatus;
    pub fn dist_device_upload_file(
        device: Handle,
        file: *const c_char,
        config: &DistDeviceBufferConfig,
        out: &mut usize,
        bytes: &mut usize,
    ) -> DistStatus;
    pub fn dist_device_write(
        device: Handle,
        to: usize,
        from: *const u8,
        bytes: usize,
    ) -> DistStatus;
    pub fn dist_device_read(
        device: Handle,
        to: *mut c_void,
        from: usize,
        bytes: usize,
    ) -> DistStatus;
    pub fn dist_device_copy(device: Handle, to: usize, from: usize, bytes: usize) -> DistStatus;
    pub fn dist_device_download_file(
        device: Handle,
        file: *const c_char,
        from: usize,
        bytes: usize,
    ) -> DistStatus;
    pub fn dist_device_free(device: Handle, address: usize) -> DistStatus;
    pub fn dist_device_check_guards(
        device: Handle,
        out: *mut DistOverrun,
        capacity: usize,
        count: &mut usize,
    ) -> DistStatus;

    pub fn dist_device_kernel_load(
        device: Handle,
        file: *const c_char,
        out: &mut DistKernelId,
    ) -> DistStatus;
    pub fn dist_device_kernel_register(
        device: Handle,
        binary: *const u8,
        bytes: usize,
        json: *const c_char,
        out: &mut DistKernelId,
    ) -> DistStatus;
    pub fn dist_device_kernel_info(
        device: Handle,
        kernel: DistKernelId,
        info: &mut DistKernelInfo,
    ) -> DistStatus;
    pub fn dist_device_kernel_unload(device: Handle, kernel: DistKernelId) -> DistStatus;
    pub fn dist_device_launch(device: Handle, launch: &DistLaunch) -> DistStatus;
    pub fn dist_device_warm_up(device: Handle, directory: *const c_char) -> DistStatus;
    pub fn dist_device_clear_core(
        device: Handle,
        directory: *const c_char,
        buffer: u32,
        value: *const u8,
        bytes: usize,
    ) -> DistStatus;
    pub fn dist_device_peek_ub(
        device: Handle,
        directory: *const c_char,
        out: &mut [u8; 64],
    ) -> DistStatus;

    pub fn dist_kernel_task_pack(
        task: &DistKernelTask,
        params: *mut u8,
        capacity: usize,
        bytes: &mut usize,
    ) -> DistStatus;
    pub fn dist_kernel_task_run(call: *const Call) -> i32;
}
