//! Devices and contexts.

use std::ffi::c_char;

use std::sync::atomic::Ordering::Relaxed;

use super::call::{alias, call};
use super::types::*;
use crate::api::args::{Enum, Out};
use crate::api::positive_timeout;
use crate::api::rt::device::*;
use crate::context::{CoreLimits, Device};
use crate::error::{Result, ensure, error};
use crate::runtime::{runtime, start};
use crate::settings::{self, settings};
use crate::stream::Stream;
use crate::{lock, memory, thread};

fn state_of(device: i32) -> Result<&'static Device> {
    Ok(&runtime().devices[settings::device(device)? as usize])
}

/// The machine's number for `device`.
fn logical(device: impl Into<i64>) -> Result<u32> {
    Ok(settings()?.devices[settings::device(device)? as usize])
}

/// As `rtGetDeviceCount`.
pub extern "C" fn aclrtGetDeviceCount(count: Out<u32>) -> aclError {
    call(|| count.set(settings()?.devices.len() as u32))
}

alias!(aclrtSetDevice(device: i32) => rtSetDevice);

/// As `rtGetDevice`.
pub extern "C" fn aclrtGetDevice(device: Out<i32>) -> aclError {
    call(|| device.set(runtime().chosen()?.device as i32))
}

alias!(aclrtResetDevice(device: i32) => rtDeviceReset);
alias!(aclrtResetDeviceForce(device: i32) => rtDeviceResetForce);
alias!(aclrtSynchronizeDevice() => rtDeviceSynchronize);

/// The same, for at most `timeout_ms`; -1 is no limit.
pub extern "C" fn aclrtSynchronizeDeviceWithTimeout(timeout_ms: i32) -> aclError {
    call(|| runtime().synchronize_context(positive_timeout(timeout_ms)?))
}

/// Does `aclrtStreamAbort` for every plain stream of the device. A timeout of 0 is no limit.
pub extern "C" fn aclrtDeviceTaskAbort(device: i32, timeout_ms: u32) -> aclError {
    call(|| {
        let device = thread::check_outside_callback().and(settings::device(device))?;
        let streams = runtime().streams.find(|it| it.context.device == device && !it.is_bound());
        Stream::abort_all(&streams, (timeout_ms != 0).then_some(timeout_ms.into()))
    })
}

alias!(aclrtSetDeviceSatMode(mode: u32) => rtSetDeviceSatMode);

pub extern "C" fn aclrtGetDeviceSatMode(mode: Out<Enum<aclrtFloatOverflowMode>>) -> aclError {
    call(|| mode.set(Enum::new(runtime().current()?.device_state.saturation.load(Relaxed) as i32)))
}

/// Gives the number that `ASCEND_RT_VISIBLE_DEVICES` has for `device`.
pub extern "C" fn aclrtGetLogicDevIdByUserDevId(device: i32, logic_id: Out<i32>) -> aclError {
    call(|| logic_id.set(logical(device)? as i32))
}

/// Gives `distworker-cpu` and that number.
pub extern "C" fn aclrtDeviceGetUuid(device: i32, uuid: Out<aclrtUuid>) -> aclError {
    call(|| {
        let text = format!("distworker-cpu{:02}", logical(device)?);
        uuid.set(aclrtUuid { bytes: std::array::from_fn(|at| text.as_bytes()[at] as c_char) })
    })
}

/// Gives the id of this process.
pub extern "C" fn aclrtDeviceGetBareTgid(pid: Out<i32>) -> aclError {
    call(|| pid.set(std::process::id() as i32))
}

/// Gives `ACL_RT_DEVICE_STATUS_NORMAL`: a device's process is replaced when it dies.
pub extern "C" fn aclrtQueryDeviceStatus(device: i32, status: Out<aclrtDeviceStatus>) -> aclError {
    call(|| {
        state_of(device).and_then(|_| status.set(aclrtDeviceStatus::ACL_RT_DEVICE_STATUS_NORMAL))
    })
}

fn attribute_of(device: u32, attribute: Enum<aclrtDevAttr>) -> Result<i64> {
    use aclrtDevAttr::*;
    let id = logical(device)?;
    let unknown = |_| error!(FEATURE_NOT_SUPPORT, "a CPU has no attribute {}", attribute.0);
    Ok(match attribute.get().map_err(unknown)? {
        ACL_DEV_ATTR_AICORE_CORE_NUM | ACL_DEV_ATTR_CUBE_CORE_NUM => settings()?.cores.into(),
        ACL_DEV_ATTR_VECTOR_CORE_NUM => settings()?.cores.into(),
        ACL_DEV_ATTR_AICPU_CORE_NUM => 1,
        ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE => start()?.memory()?.1 as i64,
        ACL_DEV_ATTR_PHY_CHIP_ID => id.into(),
        ACL_DEV_ATTR_L2_CACHE_SIZE | ACL_DEV_ATTR_SMP_ID | ACL_DEV_ATTR_IS_VIRTUAL => 0,
    })
}

/// The number of cube or vector cores is `DISTWORKER_CPU_CORES`. There is no L2 cache to manage.
pub extern "C" fn aclrtGetDeviceInfo(
    device: u32,
    attribute: Enum<aclrtDevAttr>,
    value: Out<i64>,
) -> aclError {
    call(|| value.set(attribute_of(device, attribute)?))
}

/// An older form of the same.
pub extern "C" fn aclGetDeviceCapability(
    device: u32,
    info: Enum<aclDeviceInfo>,
    value: Out<i64>,
) -> aclError {
    use {aclDeviceInfo::*, aclrtDevAttr::*};
    call(|| {
        let attribute = match info.get()? {
            ACL_DEVICE_INFO_AI_CORE_NUM => ACL_DEV_ATTR_AICORE_CORE_NUM,
            ACL_DEVICE_INFO_VECTOR_CORE_NUM => ACL_DEV_ATTR_VECTOR_CORE_NUM,
            ACL_DEVICE_INFO_L2_SIZE => ACL_DEV_ATTR_L2_CACHE_SIZE,
            ACL_DEVICE_INFO_UNDEFINED => return Err(info.refusal()),
        };
        value.set(attribute_of(device, Enum::new(attribute))?)
    })
}

/// Captured tasks can be updated. The device has none of the other features.
pub extern "C" fn aclrtGetDeviceCapability(
    device: i32,
    feature: Enum<aclrtDevFeatureType>,
    value: Out<i32>,
) -> aclError {
    let update = [aclrtDevFeatureType::ACL_FEATURE_TSCPU_TASK_UPDATE_SUPPORT_AIC_AIV];
    call(|| state_of(device).and_then(|_| value.set(feature.one_of(&update).is_ok().into())))
}

/// Gives the percentage of the memory that is in use, and -1, for unknown, for the cores.
pub extern "C" fn aclrtGetDeviceUtilizationRate(
    device: i32,
    info: Out<aclrtUtilizationInfo>,
) -> aclError {
    call(|| {
        let (free, total) = state_of(device).and_then(|_| start()).and_then(|_| memory::usage())?;
        info.set(aclrtUtilizationInfo {
            cubeUtilization: -1,
            vectorUtilization: -1,
            aicpuUtilization: -1,
            memoryUtilization: (100 * (total - free) / total) as i32,
            utilizationExtend: std::ptr::null_mut(),
        })
    })
}

/// Gives 1 for any two different devices.
pub extern "C" fn aclrtDeviceCanAccessPeer(
    can_access: Out<i32>,
    device: i32,
    peer: i32,
) -> aclError {
    call(|| {
        state_of(device).and(state_of(peer)).and_then(|_| can_access.set((device != peer).into()))
    })
}

/// This thread's device, and the bit for `peer` in its peers.
fn peer_bit(peer: i32) -> Result<(&'static Device, u64)> {
    let (context, peer) = (runtime().current()?, settings::device(peer)?);
    ensure!(context.device != peer, PARAM_INVALID, "device {peer} is this thread's own");
    Ok((context.device_state, 1 << peer))
}

/// Devices reach each other's memory whether or not this is called. `flags` must be 0.
pub extern "C" fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> aclError {
    call(|| {
        ensure!(flags == 0, FEATURE_NOT_SUPPORT, "the flags are {flags:#x}; they must be 0");
        peer_bit(peer).map(|(device, bit)| _ = device.peers.fetch_or(bit, Relaxed))
    })
}

pub extern "C" fn aclrtDeviceDisablePeerAccess(peer: i32) -> aclError {
    call(|| peer_bit(peer).map(|(device, bit)| _ = device.peers.fetch_and(!bit, Relaxed)))
}

/// Gives 1 if access from `device` to `peer` has been enabled, and otherwise 0.
pub extern "C" fn aclrtDevicePeerAccessStatus(
    device: i32,
    peer: i32,
    status: Out<i32>,
) -> aclError {
    call(|| {
        let peers = state_of(device)?.peers.load(Relaxed);
        status.set((peers >> settings::device(peer)?) as i32 & 1)
    })
}

fn set_limit(limits: &CoreLimits, kind: Enum<aclrtDevResLimitType>, cores: u32) -> Result<()> {
    let most = settings()?.cores;
    let fits = cores <= most;
    ensure!(fits, PARAM_INVALID, "the device has {most} cores, not {cores} (DISTWORKER_CPU_CORES)");
    kind.get().map(|kind| limits[kind as usize].store(cores + 1, Relaxed))
}

fn clear(limits: &CoreLimits) {
    limits.iter().for_each(|limit| limit.store(0, Relaxed));
}

/// The first limit that has been set in `levels`, or else all cores.
fn first_limit(levels: &[&CoreLimits], kind: Enum<aclrtDevResLimitType>) -> Result<u32> {
    let (kind, all) = (kind.get()? as usize, settings()?.cores);
    Ok(levels.iter().find_map(|limits| limits[kind].load(Relaxed).checked_sub(1)).unwrap_or(all))
}

fn stream_limit(stream: &Stream, kind: Enum<aclrtDevResLimitType>) -> Result<u32> {
    first_limit(&[&stream.attributes.core_limits, &stream.context.device_state.core_limits], kind)
}

/// Sets how many cores operators should plan for. As in CANN it is they who keep to it.
pub extern "C" fn aclrtSetDeviceResLimit(
    device: i32,
    kind: Enum<aclrtDevResLimitType>,
    cores: u32,
) -> aclError {
    call(|| set_limit(&state_of(device)?.core_limits, kind, cores))
}

pub extern "C" fn aclrtGetDeviceResLimit(
    device: i32,
    kind: Enum<aclrtDevResLimitType>,
    cores: Out<u32>,
) -> aclError {
    call(|| cores.set(first_limit(&[&state_of(device)?.core_limits], kind)?))
}

pub extern "C" fn aclrtResetDeviceResLimit(device: i32) -> aclError {
    call(|| state_of(device).map(|it| clear(&it.core_limits)))
}

/// A stream's limit comes before its device's.
pub extern "C" fn aclrtSetStreamResLimit(
    stream: aclrtStream,
    kind: Enum<aclrtDevResLimitType>,
    cores: u32,
) -> aclError {
    call(|| set_limit(&runtime().stream(stream)?.attributes.core_limits, kind, cores))
}

pub extern "C" fn aclrtGetStreamResLimit(
    stream: aclrtStream,
    kind: Enum<aclrtDevResLimitType>,
    cores: Out<u32>,
) -> aclError {
    call(|| cores.set(stream_limit(&*runtime().stream(stream)?, kind)?))
}

pub extern "C" fn aclrtResetStreamResLimit(stream: aclrtStream) -> aclError {
    call(|| runtime().stream(stream).map(|it| clear(&it.attributes.core_limits)))
}

/// Makes `aclrtGetResInCurrentThread` give the limits of `stream`.
pub extern "C" fn aclrtUseStreamResInCurrentThread(stream: aclrtStream) -> aclError {
    call(|| {
        runtime().stream(stream).map(|own| thread::with(|it| it.limiting_stream.set(own.handle)))
    })
}

pub extern "C" fn aclrtUnuseStreamResInCurrentThread(stream: aclrtStream) -> aclError {
    call(|| {
        let handle = runtime().stream(stream)?.handle;
        thread::with(|it| it.limiting_stream.update(|used| if used == handle { 0 } else { used }));
        Ok(())
    })
}

pub extern "C" fn aclrtGetResInCurrentThread(
    kind: Enum<aclrtDevResLimitType>,
    cores: Out<u32>,
) -> aclError {
    call(|| {
        cores.set(match runtime().streams.get(thread::with(|it| it.limiting_stream.get())) {
            Ok(stream) => stream_limit(&stream, kind)?,
            Err(_) => first_limit(&[&runtime().current()?.device_state.core_limits], kind)?,
        })
    })
}

/// Replaces `DISTWORKER_CPU_KERNEL_TIMEOUT_MS` for later launches. 0 is no limit.
pub extern "C" fn aclrtSetOpExecuteTimeOut(seconds: u32) -> aclError {
    call(|| settings().map(|it| it.kernel_timeout_ms.store(u64::from(seconds) * 1000, Relaxed)))
}

/// The same in microseconds. It gives what has been set, which is whole milliseconds, or
/// `UINT64_MAX` for no limit.
pub extern "C" fn aclrtSetOpExecuteTimeOutV2(microseconds: u64, actual: Out<u64>) -> aclError {
    let ms = microseconds.div_ceil(1000).min(u32::MAX.into());
    let limit = if ms == 0 { u64::MAX } else { ms * 1000 };
    call(|| actual.set(limit).and(settings()).map(|it| it.kernel_timeout_ms.store(ms, Relaxed)))
}

/// Limits every later `aclrtStreamWaitEvent`. 0 is no limit.
pub extern "C" fn aclrtSetOpWaitTimeout(seconds: u32) -> aclError {
    call(|| settings().map(|it| it.event_timeout_ms.store(u64::from(seconds) * 1000, Relaxed)))
}

/// As `rtCtxCreate`.
pub extern "C" fn aclrtCreateContext(context: Out<aclrtContext>, device: i32) -> aclError {
    call(|| context.set_handle(|| runtime().create_context(settings::device(device)?)))
}

alias!(aclrtDestroyContext(context: aclrtContext) => rtCtxDestroy);
alias!(aclrtSetCurrentContext(context: aclrtContext) => rtCtxSetCurrent);

/// As `rtCtxGetCurrent`.
pub extern "C" fn aclrtGetCurrentContext(context: Out<aclrtContext>) -> aclError {
    call(|| context.set_handle(|| Ok(runtime().chosen()?.handle)))
}

pub extern "C" fn aclrtCtxGetCurrentDefaultStream(stream: Out<aclrtStream>) -> aclError {
    call(|| stream.set_handle(|| Ok(runtime().stream(0)?.handle)))
}

/// Gives 1 if the device has its default context, and otherwise 0. `flags` may be NULL.
pub extern "C" fn aclrtGetPrimaryCtxState(
    device: i32,
    flags: Out<u32>,
    is_active: Out<i32>,
) -> aclError {
    call(|| {
        flags.set_if_wanted(0);
        is_active.set(runtime().find_default_context(settings::device(device)?).is_some().into())
    })
}

/// Keeps an option of this thread's context for operators to read. The device itself is always
/// deterministic.
pub extern "C" fn aclrtCtxSetSysParamOpt(option: Enum<aclSysParamOpt>, value: i64) -> aclError {
    call(|| {
        lock(&runtime().current()?.options)[option.get()? as usize] = Some(value);
        Ok(())
    })
}

pub extern "C" fn aclrtCtxGetSysParamOpt(
    option: Enum<aclSysParamOpt>,
    value: Out<i64>,
) -> aclError {
    call(|| {
        let kept = lock(&runtime().current()?.options)[option.get()? as usize];
        value.set(kept.ok_or_else(|| error!(SYSPARAMOPT_NOT_SET, "the option has not been set"))?)
    })
}
