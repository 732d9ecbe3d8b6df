//! A device's life, its contexts and streams, its faults and its settings.

mod hccl;
pub(super) mod kernels;
pub(super) mod memory;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use abi::{
    DistDeviceConfig, DistDeviceFailureFn, DistDeviceFault, DistDeviceFlags, DistDeviceInfo,
    DistStatus,
};

use super::library::log_panics;
use crate::Result;
use crate::device::{Device, DeviceConfig, Fault, Listener};
use crate::ffi::boundary::{
    borrow, check_flags, fill_sized, guard, millis, optional_text, output, with_optional,
};

thread_local! {
    static LAST_FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
}

/// Runs the body of an entry point, and keeps the fault behind its failure.
fn guard_fault(body: impl FnOnce() -> Result<()>) -> DistStatus {
    guard(|| body().inspect_err(|error| LAST_FAULT.set(error.device_fault())))
}

/// # Safety
/// `device` is null or live.
unsafe fn on(device: *mut Device, body: impl FnOnce(&Device) -> Result<()>) -> DistStatus {
    // SAFETY: by the contract.
    guard_fault(|| body(unsafe { borrow(device, "device") }?))
}

/// The same for a call that gives a handle or an address.
///
/// # Safety
/// `device` and `out` are null or live.
unsafe fn make(
    device: *mut Device,
    out: *mut *mut c_void,
    body: impl FnOnce(&Device) -> Result<usize>,
) -> DistStatus {
    // SAFETY: by the contract.
    guard_fault(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        *out = ptr::with_exposed_provenance_mut(body(borrow(device, "device")?)?);
        Ok(())
    })
}

fn describe(fault: Option<Fault>) -> DistDeviceFault {
    let decoded = fault.map(Fault::decode);
    DistDeviceFault {
        size: size_of::<DistDeviceFault>(),
        code: fault.map_or(0, |fault| fault.code),
        fault_class: decoded.map_or(0, |(_, class)| class as u32),
        name: decoded.map_or(c"", |(name, _)| name).as_ptr(),
        call: fault.map_or(c"", |fault| fault.call).as_ptr(),
    }
}

/// Opens a device through a `libruntime.so`, which stays loaded, and makes a context on it. `config`
/// may be NULL for the defaults, and is not kept. The caller owns `*out`, which is NULL after a
/// failure, and ends it with `dist_device_destroy`.
///
/// Every `dist_device_` call makes the device's context the calling thread's. Each gives
/// `DIST_DEVICE_ERROR` for what the runtime refuses, `DIST_UNSUPPORTED` if it needs a function that
/// the runtime lacks, and `DIST_INVALID_ARGUMENT` for a stale handle or in a forked process.
///
/// Errors: `DIST_INVALID_ARGUMENT`, with the loader's words, if there is no such runtime.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_create(
    config: *const DistDeviceConfig,
    out: *mut *mut Device,
) -> DistStatus {
    log_panics();
    // SAFETY: the caller passes null or live pointers.
    guard_fault(|| unsafe {
        let out = output(out, "out", ptr::null_mut())?;
        let open = |from: &DistDeviceConfig| {
            check_flags(from.flags, DistDeviceFlags::DIST_DEVICE_NO_TEARDOWN as u32)?;
            Device::open(DeviceConfig {
                runtime: optional_text(from.runtime).unwrap_or_default(),
                soc: optional_text(from.soc).filter(|name| !name.is_empty()),
                id: from.device_id,
                is_attached: from.flags & DistDeviceFlags::DIST_DEVICE_ATTACH as u32 != 0,
                skips_teardown: from.flags & DistDeviceFlags::DIST_DEVICE_NO_TEARDOWN as u32 != 0,
            })
        };
        *out = Box::into_raw(with_optional(config, "config", open)?);
        Ok(())
    })
}

/// Stops the streams, releases all that was made through `device`, and resets the device unless this
/// process has it open again. `device` stays usable, with a new context. No other call on it may
/// run beside this one.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_reset(device: *mut Device) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, Device::reset) }
}

/// Like `dist_device_reset`, but ends the handle, even if the runtime refuses a step. NULL is ignored.
/// In a forked process or a failure hook it is refused, and does nothing.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_destroy(device: *mut Device) -> DistStatus {
    if device.is_null() {
        return DistStatus::DIST_OK;
    }
    // SAFETY: the caller gives up a live device.
    guard_fault(|| unsafe {
        borrow(device, "device")?.check_usable()?;
        Box::from_raw(device).close()
    })
}

/// Fills the caller's `*info`, whose `size` must be set.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_info(
    device: *mut Device,
    info: *mut DistDeviceInfo,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            fill_sized(info, "info", |to| {
                (to.path, to.soc) = (device.path.as_ptr(), device.soc.name.as_ptr());
                (to.is_cpu, to.is_simulator) =
                    (device.runtime.is_cpu(), device.runtime.is_simulator());
                to.generation = device.generation as u32;
            })
        })
    }
}

/// Fills the caller's `*fault`, whose `size` must be set, with what was behind the last failure of a
/// `dist_device_` call on this thread. Its class is `DIST_FAULT_NONE` unless that gave
/// `DIST_DEVICE_ERROR`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_last_fault(fault: *mut DistDeviceFault) -> DistStatus {
    // SAFETY: the caller passes null or a live pointer.
    guard(|| unsafe { fill_sized(fault, "fault", |to| *to = describe(LAST_FAULT.get())) })
}

/// The same for any `code` of the runtime's.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_decode_fault(
    code: u32,
    fault: *mut DistDeviceFault,
) -> DistStatus {
    let decoded = describe((code != 0).then_some(Fault { code, call: c"" }));
    // SAFETY: the caller passes null or a live pointer.
    guard(|| unsafe { fill_sized(fault, "fault", |to| *to = decoded) })
}

/// Has `hook` told of each task that fails on the device. After NULL, the former one is neither
/// running nor called again. It takes the place of any callback set directly with the runtime.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_set_failure_hook(
    device: *mut Device,
    hook: DistDeviceFailureFn,
    user: *mut c_void,
) -> DistStatus {
    let user = user.expose_provenance();
    let listener = hook.map(|hook| -> Listener {
        // SAFETY: the caller vouches for the pair.
        Box::new(move |fault, task, stream| unsafe {
            hook(user as *mut _, &describe(Some(fault)), task, stream)
        })
    });
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.set_listener(listener)) }
}

/// Makes a further context, with the runtime's `rtCtxMode_t`, and makes it the current one of
/// `device`, in which new streams and memory are made.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_context_create(
    device: *mut Device,
    mode: u32,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { make(device, out, |device| device.create_context(mode)) }
}

/// Makes `context` the current one of `device`. NULL names its first.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_context_set(
    device: *mut Device,
    context: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.set_context(context.addr())) }
}

/// Destroys a further context and its streams. If it was the current one, the first is again.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_context_destroy(
    device: *mut Device,
    context: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.destroy_context(context.addr())) }
}

/// Makes a stream. `*out` is the runtime's own `rtStream_t`. Wherever a stream is taken, NULL names
/// a default one of the current context.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_stream_create(
    device: *mut Device,
    priority: i32,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { make(device, out, |device| device.create_stream(priority)) }
}

/// Destroys a stream: after its tasks, or with `force` at once.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_stream_destroy(
    device: *mut Device,
    stream: *mut c_void,
    force: bool,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.destroy_stream(stream.addr(), force)) }
}

/// Waits for a stream's tasks, without limit if `timeout_ms` is 0, and gives the failure of any.
/// Running out of time is a fault of the class `DIST_FAULT_TIMEOUT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_stream_synchronize(
    device: *mut Device,
    stream: *mut c_void,
    timeout_ms: u64,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.synchronize(stream.addr(), millis(timeout_ms))) }
}

/// Gives the device address of the current context's 512 bytes of overflow flags.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_overflow_address(
    device: *mut Device,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { make(device, out, Device::overflow_address) }
}

/// Sets the `DistSaturation` of later launches on the default stream, and on streams made later.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_set_saturation(device: *mut Device, mode: u32) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.set_saturation(mode)) }
}

/// Sets the size of a `DistStack`.
///
/// Errors: `DIST_UNSUPPORTED` on any chip but an Ascend950.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_set_stack_limit(
    device: *mut Device,
    stack: u32,
    bytes: u32,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.set_stack_limit(stack, bytes)) }
}

/// Starts the runtime's profiler on the device, in the first of three ways that works.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_profiler_start(device: *mut Device) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, Device::start_profiler) }
}

/// Stops it, in the same way.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_profiler_stop(device: *mut Device) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, Device::stop_profiler) }
}
