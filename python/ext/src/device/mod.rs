//! The `dist_device_` functions, for `distworker.device`. A method has the name of its function.
//! Shapes, dtypes and the lives of buffers, streams and kernels are in Python.

mod arguments;
mod faults;
mod owner;
pub mod task;

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{ptr, slice};

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sys::DistCoreBuffer::{DIST_CORE_L1, DIST_CORE_UB};
use sys::DistDeviceFlags::{DIST_DEVICE_ATTACH, DIST_DEVICE_NO_TEARDOWN};
use sys::DistFaultClass::DIST_FAULT_OVERRUN;
use sys::DistSaturation::{DIST_SATURATION_CLAMP, DIST_SATURATION_INF_NAN};
use sys::DistStack::{DIST_STACK_DIVERGENCE, DIST_STACK_WARP};
use sys::DistStatus::{DIST_DEVICE_ERROR, DIST_OK};
use sys::{
    DistDeviceConfig, DistDeviceInfo, DistKernelId, DistKernelInfo, DistLaunch, DistOverrun,
};

use self::arguments::{LaunchArgs, Slot, Text, buffer_config, to_u32, to_u64};
use self::owner::Owner;
use crate::interpreter::text_of;
use crate::memory::{Bytes, pointer};
use crate::options::to_count;

/// The name, the description, the workspaces, `block_dim`, `is_mix` and `has_tiling_keys`.
type KernelInfo = (String, String, Vec<i64>, u32, bool, bool);

#[pyclass(frozen, module = "distworker._native")]
pub struct DeviceHandle(Owner);

// `Owner` gives each closure a live device. The library checks streams, contexts, kernels and device
// addresses itself, and keeps no pointer to the host's memory.
#[pymethods]
impl DeviceHandle {
    #[new]
    fn new(
        runtime: Text,
        device_id: &Bound<'_, PyAny>,
        soc: Text,
        attach: bool,
        teardown: bool,
    ) -> PyResult<Self> {
        let config = DistDeviceConfig {
            runtime: runtime.as_ptr(),
            device_id: to_count(device_id, "device_id", i32::MAX)?,
            flags: if attach { DIST_DEVICE_ATTACH as u32 } else { 0 }
                | if teardown { 0 } else { DIST_DEVICE_NO_TEARDOWN as u32 },
            soc: soc.as_ptr(),
            ..Default::default()
        };
        // SAFETY: the texts are this function's arguments.
        unsafe { Owner::open(device_id.py(), &config) }.map(Self)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_reset(device) })
    }

    /// The runtime's file, the kind of chip, `is_cpu` and `is_simulator`.
    fn info(&self, py: Python<'_>) -> PyResult<(PathBuf, String, bool, bool)> {
        // SAFETY: the device is live, and with it the texts, which are copied here.
        self.0.make(py, |device, out| unsafe {
            let mut info = DistDeviceInfo::default();
            let status = sys::dist_device_info(device, &mut info);
            if status == DIST_OK {
                let path = OsStr::from_bytes(CStr::from_ptr(info.path).to_bytes());
                *out = (path.into(), text_of(info.soc), info.is_cpu, info.is_simulator);
            }
            status
        })
    }

    /// `callback` takes the fields of a `Fault`.
    fn set_failure_hook(&self, py: Python<'_>, callback: Option<Py<PyAny>>) -> PyResult<()> {
        self.0.set_listener(py, callback)
    }

    fn context_create(&self, py: Python<'_>, mode: &Bound<'_, PyAny>) -> PyResult<usize> {
        let mode = to_u32(mode, "mode")?;
        // SAFETY: the device is live.
        self.0.make(py, |device, out| unsafe { sys::dist_device_context_create(device, mode, out) })
    }

    fn context_set(&self, py: Python<'_>, context: usize) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_context_set(device, context) })
    }

    fn context_destroy(&self, py: Python<'_>, context: usize) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_context_destroy(device, context) })
    }

    fn stream_create(&self, py: Python<'_>, priority: &Bound<'_, PyAny>) -> PyResult<usize> {
        let priority = to_count(priority, "priority", i32::MAX)?;
        // SAFETY: the device is live.
        self.0.make(py, |device, out| unsafe {
            sys::dist_device_stream_create(device, priority, out)
        })
    }

    fn stream_destroy(&self, py: Python<'_>, stream: usize, force: bool) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_stream_destroy(device, stream, force) })
    }

    fn stream_synchronize(&self, py: Python<'_>, stream: usize, timeout_ms: u64) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe {
            sys::dist_device_stream_synchronize(device, stream, timeout_ms)
        })
    }

    fn overflow_address(&self, py: Python<'_>) -> PyResult<usize> {
        // SAFETY: the device is live.
        self.0.make(py, |device, out| unsafe { sys::dist_device_overflow_address(device, out) })
    }

    fn set_saturation(&self, py: Python<'_>, saturate: bool) -> PyResult<()> {
        let mode = if saturate { DIST_SATURATION_CLAMP } else { DIST_SATURATION_INF_NAN };
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_set_saturation(device, mode as u32) })
    }

    /// None leaves a stack as it is.
    fn set_stack_limits(
        &self,
        py: Python<'_>,
        warp: &Bound<'_, PyAny>,
        divergence: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let stacks =
            [(DIST_STACK_WARP, "warp", warp), (DIST_STACK_DIVERGENCE, "divergence", divergence)];
        for (stack, name, size) in stacks.into_iter().filter(|it| !it.2.is_none()) {
            let bytes = to_u32(size, name)?;
            // SAFETY: the device is live.
            self.0.call(py, |device| unsafe {
                sys::dist_device_set_stack_limit(device, stack as u32, bytes)
            })?;
        }
        Ok(())
    }

    fn profiler_start(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_profiler_start(device) })
    }

    fn profiler_stop(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_profiler_stop(device) })
    }

    fn alloc(
        &self,
        py: Python<'_>,
        nbytes: &Bound<'_, PyAny>,
        name: Text,
        guarded: bool,
        memory_type: &Bound<'_, PyAny>,
    ) -> PyResult<usize> {
        let bytes = to_count(nbytes, "the size", usize::MAX)?;
        let mut config = buffer_config(&name, guarded);
        config.memory_type = to_u32(memory_type, "memory_type")?;
        // SAFETY: the device and the name are live.
        self.0
            .make(py, |device, out| unsafe { sys::dist_device_alloc(device, bytes, &config, out) })
    }

    fn upload(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        name: Text,
        guarded: bool,
    ) -> PyResult<usize> {
        let (data, config) = (&*Bytes::of(data)?, buffer_config(&name, guarded));
        // SAFETY: the device, the data and the name are live.
        self.0.make(py, |device, out| unsafe {
            sys::dist_device_upload(device, data.as_ptr(), data.len(), &config, out)
        })
    }

    /// Gives the address and the size.
    fn upload_file(
        &self,
        py: Python<'_>,
        path: Text,
        name: Text,
        guarded: bool,
    ) -> PyResult<(usize, usize)> {
        let config = buffer_config(&name, guarded);
        // SAFETY: the device and the texts are live.
        self.0.make(py, |device, (address, bytes): &mut (usize, usize)| unsafe {
            sys::dist_device_upload_file(device, path.as_ptr(), &config, address, bytes)
        })
    }

    fn write(&self, py: Python<'_>, to: usize, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let data = &*Bytes::of(data)?;
        // SAFETY: the device and the data are live.
        self.0.call(py, |device| unsafe {
            sys::dist_device_write(device, to, data.as_ptr(), data.len())
        })
    }

    /// Fills `room`.
    fn read(&self, py: Python<'_>, room: PyBuffer<u8>, address: &Bound<'_, PyAny>) -> PyResult<()> {
        if room.readonly() || !room.is_c_contiguous() {
            return Err(PyValueError::new_err("`room` must be writable and contiguous"));
        }
        let (to, bytes, from) =
            (room.buf_ptr(), room.len_bytes(), to_u64(address, "address")? as usize);
        // SAFETY: the device is live, and `room` holds so many writable bytes.
        self.0.call(py, |device| unsafe { sys::dist_device_read(device, to, from, bytes) })
    }

    fn copy(&self, py: Python<'_>, to: usize, source: usize, nbytes: usize) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_copy(device, to, source, nbytes) })
    }

    fn download_file(
        &self,
        py: Python<'_>,
        path: Text,
        address: usize,
        nbytes: usize,
    ) -> PyResult<()> {
        // SAFETY: the device and the path are live.
        self.0.call(py, |device| unsafe {
            sys::dist_device_download_file(device, path.as_ptr(), address, nbytes)
        })
    }

    fn free(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_free(device, address) })
    }

    fn check_guards(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the device is live, and no overrun is asked for.
        self.0.call(py, |device| unsafe {
            sys::dist_device_check_guards(device, ptr::null_mut(), 0, &mut 0)
        })
    }

    /// The address and the excess of up to `most` of the buffers for which `check_guards` raises.
    fn overruns(&self, py: Python<'_>, most: usize) -> PyResult<Vec<(usize, usize)>> {
        let mut found = Vec::<DistOverrun>::with_capacity(most);
        let count = self.0.make(py, |device, count| {
            let room = found.as_mut_ptr();
            // SAFETY: the device is live, and there is room for `most`.
            let status = unsafe { sys::dist_device_check_guards(device, room, most, count) };
            let is_overrun = || faults::last_fault().fault_class == DIST_FAULT_OVERRUN as u32;
            if status == DIST_DEVICE_ERROR && is_overrun() { DIST_OK } else { status }
        })?;
        // SAFETY: the call has written so many.
        unsafe { found.set_len(most.min(count)) };
        Ok(found.iter().map(|it| (it.address.addr(), it.excess)).collect())
    }

    fn kernel_load(&self, py: Python<'_>, path: Text) -> PyResult<DistKernelId> {
        // SAFETY: the device and the path are live.
        self.0.make(py, |device, out| unsafe {
            sys::dist_device_kernel_load(device, path.as_ptr(), out)
        })
    }

    fn kernel_register(
        &self,
        py: Python<'_>,
        binary: &[u8],
        json: CString,
    ) -> PyResult<DistKernelId> {
        // SAFETY: the device, the binary and the description are live.
        self.0.make(py, |device, out| unsafe {
            sys::dist_device_kernel_register(
                device,
                binary.as_ptr(),
                binary.len(),
                json.as_ptr(),
                out,
            )
        })
    }

    fn kernel_info(&self, py: Python<'_>, kernel: DistKernelId) -> PyResult<KernelInfo> {
        // SAFETY: the device is live. So is what `info` points to, since the caller has only just loaded
        // the kernel, and no reset may run beside another call.
        self.0.make(py, |device, out| unsafe {
            let mut info = DistKernelInfo::default();
            let status = sys::dist_device_kernel_info(device, kernel, &mut info);
            let workspaces = match info.num_workspaces {
                0 => Vec::new(),
                count => slice::from_raw_parts(info.workspaces, count).to_vec(),
            };
            let (name, json) = (text_of(info.name), text_of(info.json));
            *out = (name, json, workspaces, info.block_dim, info.is_mix, info.has_tiling_keys);
            status
        })
    }

    fn kernel_unload(&self, py: Python<'_>, kernel: DistKernelId) -> PyResult<()> {
        // SAFETY: the device is live.
        self.0.call(py, |device| unsafe { sys::dist_device_kernel_unload(device, kernel) })
    }

    #[expect(clippy::too_many_arguments, reason = "they are the fields of `DistLaunch`")]
    fn launch(
        &self,
        py: Python<'_>,
        kernel: DistKernelId,
        stream: usize,
        args: Vec<Slot>,
        tiling: &[u8],
        debug_args: Vec<Slot>,
        tiling_key: &Bound<'_, PyAny>,
        block_dim: &Bound<'_, PyAny>,
        schedule_mode: &Bound<'_, PyAny>,
        local_memory_bytes: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (main, debug) = (LaunchArgs::new(args), LaunchArgs::new(debug_args));
        let launch = DistLaunch {
            kernel,
            stream: pointer(stream).cast(),
            args: main.args.as_ptr(),
            num_args: main.args.len(),
            tiling: tiling.as_ptr().cast(),
            tiling_bytes: tiling.len(),
            debug_args: debug.args.as_ptr(),
            num_debug_args: debug.args.len(),
            tiling_key: to_u64(tiling_key, "tiling_key")?,
            block_dim: to_u32(block_dim, "block_dim")?,
            schedule_mode: to_u32(schedule_mode, "schedule_mode")?,
            local_memory_bytes: to_u32(local_memory_bytes, "local_memory_bytes")?,
            ..Default::default()
        };
        // SAFETY: the device is live, and this function holds all that `launch` points to.
        self.0.call(py, |device| unsafe { sys::dist_device_launch(device, &launch) })
    }

    fn warm_up(&self, py: Python<'_>, directory: Text) -> PyResult<()> {
        // SAFETY: the device and the path are live.
        self.0.call(py, |device| unsafe { sys::dist_device_warm_up(device, directory.as_ptr()) })
    }

    fn clear_core(
        &self,
        py: Python<'_>,
        directory: Text,
        is_unified: bool,
        value: &[u8],
    ) -> PyResult<()> {
        let buffer = if is_unified { DIST_CORE_UB } else { DIST_CORE_L1 } as u32;
        // SAFETY: the device, the path and the value are live.
        self.0.call(py, |device| unsafe {
            sys::dist_device_clear_core(
                device,
                directory.as_ptr(),
                buffer,
                value.as_ptr(),
                value.len(),
            )
        })
    }

    fn peek_ub(&self, py: Python<'_>, directory: Text) -> PyResult<[u8; 64]> {
        let mut found = [0; 64];
        // SAFETY: the device and the path are live.
        self.0.call(py, |device| unsafe {
            sys::dist_device_peek_ub(device, directory.as_ptr(), &mut found)
        })?;
        Ok(found)
    }
}
