//! Kernels: loading and launching them, directly or as chip tasks.

use std::ffi::{c_char, c_void};

use abi::{
    DistDeviceTensor, DistKernelId, DistKernelInfo, DistKernelTask, DistLaunch, DistLaunchArg,
    DistStatus,
};

use super::on;
use crate::device::hooks::runtime_key;
use crate::device::task::{self, KernelParams};
use crate::device::{CoreBuffer, Device, Launch, Slot, Tensor};
use crate::error::ensure;
use crate::ffi::boundary::{
    array, checked_array, fill_sized, guard, numbered, optional_text, output, path, text,
    with_sized,
};
use crate::limits::{MAX_ARGS, MAX_KERNEL_BYTES, MAX_LAUNCH_BYTES, MAX_PARAMS_BYTES};
use crate::{Call, Result};

/// Loads the kernel of `NAME.o` and `NAME.json`. `file` is either of them, or `NAME`. `*out` is 0
/// after a failure.
///
/// Errors: `DIST_SYSTEM_ERROR` if one cannot be read; `DIST_INVALID_ARGUMENT`, with the file and the
/// key, for a bad description.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_kernel_load(
    device: *mut Device,
    file: *const c_char,
    out: *mut DistKernelId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        let out = output(out, "out", 0);
        on(device, |device| {
            let out = out?;
            device.load_kernel(path(text(file, "file")?)).map(|id| *out = id)
        })
    }
}

/// The same with the contents of the two files, which are copied.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_kernel_register(
    device: *mut Device,
    binary: *const c_void,
    bytes: usize,
    json: *const c_char,
    out: *mut DistKernelId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        let out = output(out, "out", 0);
        on(device, |device| {
            let (out, binary) = (out?, array(binary.cast(), bytes, MAX_KERNEL_BYTES, "binary")?);
            device.register_kernel(binary, text(json, "json")?.to_bytes()).map(|id| *out = id)
        })
    }
}

/// Fills the caller's `*info`, whose `size` must be set.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_kernel_info(
    device: *mut Device,
    kernel: DistKernelId,
    info: *mut DistKernelInfo,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            let from = &device.kernel(kernel)?.description;
            fill_sized(info, "info", |to| {
                (to.name, to.json, to.block_dim) =
                    (from.name.as_ptr(), from.text.as_ptr(), from.block_dim);
                (to.workspaces, to.num_workspaces) =
                    (from.workspaces.as_ptr(), from.workspaces.len());
                (to.is_mix, to.has_tiling_keys) = (from.is_mix, !from.variants.is_empty());
            })
        })
    }
}

/// Unloads a kernel: synchronise the streams that run it first.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_kernel_unload(
    device: *mut Device,
    kernel: DistKernelId,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.unload_kernel(kernel)) }
}

/// # Safety
/// `args` and the pointers in it are null or valid for `'a`.
unsafe fn slots<'a>(args: *const DistLaunchArg, count: usize, name: &str) -> Result<Vec<Slot<'a>>> {
    // What is left of the limit, in words, so that no list is built that must be refused.
    let mut room = MAX_LAUNCH_BYTES / 8;
    // SAFETY: by the contract.
    unsafe {
        let tensor = |from: &DistDeviceTensor| {
            let shape = array(from.shape, from.ndims, MAX_LAUNCH_BYTES / 8, "shape")?;
            Ok(Tensor { address: from.address.addr(), shape })
        };
        let slot = |from: &DistLaunchArg| {
            let tensors = array(from.tensors, from.num_tensors, room, "tensors")?;
            room -= tensors.len();
            match from.tensors.is_null() {
                true => Ok(Slot::Value(from.value)),
                false => tensors.iter().map(tensor).collect::<Result<_>>().map(Slot::List),
            }
        };
        array(args, count, MAX_ARGS, name)?.iter().map(slot).collect()
    }
}

/// Adds a kernel to a stream, by its name or, if it has a `kernelList`, by its tiling key. It does
/// not wait: the kernel's own failure comes from `dist_device_stream_synchronize`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_launch(
    device: *mut Device,
    launch: *const DistLaunch,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            with_sized(launch, "launch", |from| {
                ensure!(from.reserved == 0, "`reserved` is not 0");
                let tiling =
                    array(from.tiling.cast(), from.tiling_bytes, MAX_LAUNCH_BYTES, "tiling")?;
                device.launch(&Launch {
                    kernel: from.kernel,
                    stream: from.stream.addr(),
                    slots: &slots(from.args, from.num_args, "args")?,
                    debug_slots: &slots(from.debug_args, from.num_debug_args, "debug_args")?,
                    tiling,
                    tiling_key: from.tiling_key,
                    block_dim: from.block_dim,
                    schedule_mode: from.schedule_mode,
                    local_memory_bytes: from.local_memory_bytes,
                })
            })
        })
    }
}

/// Runs the kernel `warmup` of `directory` on a stream of its own, and waits for it.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_warm_up(
    device: *mut Device,
    directory: *const c_char,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { on(device, |device| device.warm_up(path(text(directory, "directory")?))) }
}

/// The same with the kernel that fills a `DistCoreBuffer` with copies of `value`, whose size is a
/// power of two up to 32.
///
/// Errors: `DIST_UNSUPPORTED` on a simulator.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_clear_core(
    device: *mut Device,
    directory: *const c_char,
    buffer: u32,
    value: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            let all = [CoreBuffer::L1, CoreBuffer::Unified];
            let cache = numbered(&all, buffer as i32, "buffer", "DistCoreBuffer")?;
            let value = array(value.cast(), bytes, 32, "value")?;
            device.clear(path(text(directory, "directory")?), cache, value)
        })
    }
}

/// The same with the kernel `test_clear_ub`, which copies 64 bytes of the unified buffer to `out`.
///
/// Errors: `DIST_UNSUPPORTED` on a simulator.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_peek_ub(
    device: *mut Device,
    directory: *const c_char,
    out: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            let out = output(out.cast(), "out", [0; 64])?;
            device.peek_unified(path(text(directory, "directory")?)).map(|found| *out = found)
        })
    }
}

/// Writes the `params` of a task that runs `dist_kernel_task_run` to the caller's `params`, and their
/// size to `*bytes`. `DIST_MAX_PARAMS_BYTES` is always room enough. They hold no pointer.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also if they do not fit `capacity`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_kernel_task_pack(
    task: *const DistKernelTask,
    params: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `capacity` bytes are written.
    guard(|| unsafe {
        let bytes = output(bytes, "bytes", 0)?;
        let packed = with_sized(task, "task", |from| {
            ensure!(from.reserved == 0, "`reserved` is not 0");
            let [runtime, soc] = [from.runtime, from.soc].map(|it| optional_text(it));
            let task = KernelParams {
                path: text(from.path, "path")?.to_bytes(),
                runtime_key: &runtime_key(runtime.unwrap_or_default(), soc.unwrap_or_default())?,
                tiling: array(from.tiling.cast(), from.tiling_bytes, MAX_PARAMS_BYTES, "tiling")?,
                tiling_key: from.tiling_key,
                block_dim: from.block_dim,
            };
            task.pack()
        })?;
        *bytes = packed.len();
        ensure!(
            *bytes <= capacity,
            "`capacity` is {capacity}, and the parameters take {bytes} bytes"
        );
        checked_array(params.cast::<u8>(), *bytes, capacity, "params")?
            .cast::<u8>()
            .copy_from(packed.as_ptr(), *bytes);
        Ok(())
    })
}

/// A `DistTaskFn` for chip tasks, which runs a kernel on the chip's device. Register it, under any
/// names, and submit it with `params` from `dist_kernel_task_pack`.
///
/// The kernel gets the task's arguments, then its workspaces of known size, then its tiling data.
/// Each argument is given on the device, as if it had `DIST_ARG_DEVICE`; a tile or a box
/// becomes dense, with its last index running fastest. One with `DIST_ARG_NO_COPY` is passed as it is:
/// a device address or, with 0 bytes, any value. An overrun of an output or a workspace
/// fails the task, as a fault of the device does.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_kernel_task_run(call: *const Call) -> i32 {
    // SAFETY: the engine passes a live call.
    let Some(call) = (unsafe { call.as_ref() }) else { return 1 };
    call.run(|| task::run(call).map_err(|error| error.to_string()))
}
