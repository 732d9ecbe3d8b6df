//! Devices, contexts and the profiler.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use cann::*;

use super::Out;
use crate::api::args::In;
use crate::api::guard;
use crate::context::C2C_BYTES;
use crate::error::{Result, ensure, error};
use crate::profiler::{self, PROFILER};
use crate::runtime::runtime;
use crate::settings::{self, MAX_DEVICES, settings};
use crate::{lock, thread};

/// A bit for each of `count` devices; for all if the count is -1 or 0.
pub fn device_bits(count: i64, devices: In<u32>) -> Result<u64> {
    let fits = (-1..=MAX_DEVICES as i64).contains(&count);
    ensure!(fits, PARAM_INVALID, "the number of devices is {count}; the limit is {MAX_DEVICES}");
    let ids = devices.read_all(count.max(0) as usize, "the list of devices")?;
    let none = if ids.is_empty() { u64::MAX } else { 0 };
    ids.iter().try_fold(none, |bits, &id| Ok(bits | 1 << settings::device(id)?))
}

/// Gives `DISTWORKER_CPU_DEVICES`, or 8, unless `ASCEND_RT_VISIBLE_DEVICES` names fewer. It starts
/// nothing.
#[unsafe(no_mangle)]
pub extern "C" fn rtGetDeviceCount(count: Out<i32>) -> rtError_t {
    guard(|| count.set_with(|| Ok(settings()?.devices.len() as i32)))
}

/// Copies `DISTWORKER_CPU_SOC`, or `Ascend910B1`, into `room` bytes at `name`.
#[unsafe(no_mangle)]
pub extern "C" fn rtGetSocVersion(name: Out<c_char>, room: u32) -> rtError_t {
    guard(|| {
        let soc = settings()?.soc.as_bytes_with_nul();
        let fits = !name.is_null() && soc.len() <= room as usize;
        ensure!(fits, PARAM_INVALID, "the name needs room for {} bytes", soc.len());
        name.cast().set_all(soc, soc.len())
    })
}

/// Makes the device's default context this thread's. A thread that never chooses is on device 0.
#[unsafe(no_mangle)]
pub extern "C" fn rtSetDevice(device: i32) -> rtError_t {
    guard(|| runtime().select_device(settings::device(device)?))
}

/// Gives the device that this thread has chosen.
#[unsafe(no_mangle)]
pub extern "C" fn rtGetDevice(device: Out<i32>) -> rtError_t {
    guard(|| device.set_with(|| Ok(runtime().chosen()?.device as i32)))
}

/// Undoes one `rtSetDevice` of any thread. The last waits for the device's tasks, and releases all
/// that is on it.
#[unsafe(no_mangle)]
pub extern "C" fn rtDeviceReset(device: i32) -> rtError_t {
    guard(|| runtime().reset_device(settings::device(device)?, false))
}

/// The same, however often the device has been set.
#[unsafe(no_mangle)]
pub extern "C" fn rtDeviceResetForce(device: i32) -> rtError_t {
    guard(|| runtime().reset_device(settings::device(device)?, true))
}

/// Synchronises every stream of this thread's context, and gives the first failure.
#[unsafe(no_mangle)]
pub extern "C" fn rtDeviceSynchronize() -> rtError_t {
    guard(|| runtime().synchronize_context(None))
}

/// Makes a context, with an `rtCtxMode_t`, and makes it this thread's.
#[unsafe(no_mangle)]
pub extern "C" fn rtCtxCreate(context: Out<rtContext_t>, mode: u32, device: i32) -> rtError_t {
    guard(|| {
        ensure!(mode <= 1, PARAM_INVALID, "the mode is {mode}, which is no rtCtxMode_t");
        context.set_handle(|| runtime().create_context(settings::device(device)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtCtxSetCurrent(context: rtContext_t) -> rtError_t {
    guard(|| runtime().contexts.get(context).map(|it| thread::set_context(it.handle)))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtCtxGetCurrent(context: Out<rtContext_t>) -> rtError_t {
    guard(|| context.set_handle(|| Ok(runtime().chosen()?.handle)))
}

/// Stops and destroys the context's streams, models and labels. Memory, binaries and events are the
/// device's, and stay.
#[unsafe(no_mangle)]
pub extern "C" fn rtCtxDestroy(context: rtContext_t) -> rtError_t {
    guard(|| runtime().destroy_context(context.addr()))
}

/// Gives the context's 512 bytes, which kernels get as `DistBlock.overflow`.
#[unsafe(no_mangle)]
pub extern "C" fn rtCtxGetOverflowAddr(address: Out<*mut c_void>) -> rtError_t {
    guard(|| address.set_handle(|| Ok(runtime().current()?.overflow)))
}

/// Gives zeroed device memory through which the blocks of a mix kernel can signal.
#[unsafe(no_mangle)]
pub extern "C" fn rtGetC2cCtrlAddr(address: Out<u64>, bytes: Out<u32>) -> rtError_t {
    guard(|| {
        address.set_with(|| Ok(runtime().current()?.c2c as u64))?;
        bytes.set(C2C_BYTES as u32)
    })
}

/// Sets the `rtFloatOverflowMode_t` that kernels are told on the streams of this thread's device
/// that are made later, and on its default streams.
#[unsafe(no_mangle)]
pub extern "C" fn rtSetDeviceSatMode(mode: u32) -> rtError_t {
    guard(|| {
        ensure!(mode <= 1, PARAM_INVALID, "the mode is {mode}, which is no rtFloatOverflowMode_t");
        runtime().current()?.device_state.saturation.store(mode, Relaxed);
        Ok(())
    })
}

/// Sets an `rtLimitType_t` that later launches are told. Only an Ascend950 has them.
#[unsafe(no_mangle)]
pub extern "C" fn rtDeviceSetLimit(device: i32, limit: u32, value: u32) -> rtError_t {
    guard(|| {
        let (device, soc) = (settings::device(device)?, &settings()?.soc);
        let is_known = matches!(limit, 1 | 2);
        ensure!(is_known, PARAM_INVALID, "the limit is {limit}, which is no rtLimitType_t");
        let has_limits = soc.to_bytes().starts_with(b"Ascend950");
        ensure!(has_limits, FEATURE_NOT_SUPPORT, "{soc:?} has no SIMT stacks (DISTWORKER_CPU_SOC)");
        runtime().devices[device as usize].stacks[limit as usize - 1].store(value, Relaxed);
        Ok(())
    })
}

/// Starts or stops the profiler. `command` is an `rtProfCommandHandle_t`, with or without its
/// `cacheFlag`. Other types of command are not supported.
#[unsafe(no_mangle)]
pub extern "C" fn rtProfSetProSwitch(command: Out<c_void>, bytes: u32) -> rtError_t {
    guard(|| {
        type Command = rtProfCommandHandle_t;
        let is_known = [size_of::<Command>(), size_of::<Command>() - 8].contains(&(bytes as usize));
        ensure!(is_known, PARAM_INVALID, "no rtProfCommandHandle_t has {bytes} bytes");
        let start: [u32; 71] = command.input().cast().read("the command")?;
        let count = start[offset_of!(Command, devNums) / 4].into();
        // SAFETY: the list has room for the most devices.
        let ids = unsafe { In::new(start[offset_of!(Command, devIdList) / 4..].as_ptr()) };
        let devices = device_bits(count, ids)?;
        match start[offset_of!(Command, r#type) / 4] {
            PROF_COMMANDHANDLE_TYPE_START => profiler::start(devices),
            PROF_COMMANDHANDLE_TYPE_STOP => profiler::stop(devices)?,
            other => {
                return Err(error!(FEATURE_NOT_SUPPORT, "command type {other} is not supported"));
            }
        }
        Ok(())
    })
}

/// Times every task of `count` devices, or with -1 of all, whatever the mask.
#[unsafe(no_mangle)]
pub extern "C" fn rtProfilerStart(_mask: u64, count: i32, devices: Out<u32>) -> rtError_t {
    guard(|| device_bits(count.into(), devices.input()).map(profiler::start))
}

/// Gives the tasks that have ended to the reporter, and writes them to `DISTWORKER_CPU_PROFILE`.
#[unsafe(no_mangle)]
pub extern "C" fn rtProfilerStop(_mask: u64, count: i32, devices: Out<u32>) -> rtError_t {
    guard(|| profiler::stop(device_bits(count.into(), devices.input())?))
}

/// Sets who is told of a profile's start and end, and given each task as a Chrome trace event in a
/// `ReporterData`.
#[unsafe(no_mangle)]
pub extern "C" fn rtSetMsprofReporterCallback(reporter: MsprofReporterCallback) -> rtError_t {
    guard(|| {
        *lock(&PROFILER.reporter) = reporter;
        Ok(())
    })
}
