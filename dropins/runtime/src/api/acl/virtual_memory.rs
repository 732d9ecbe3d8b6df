//! Reserved addresses, and the physical memory that is mapped into them.

use std::ffi::c_void;
use std::sync::Arc;

use super::call::{acl, call};
use super::types::aclrtMemLocationType::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::error::{Result, ensure, error};
use crate::memory::physical::Physical;
use crate::memory::{self, GRANULARITY, Source, with_reservation};
use crate::runtime::start;
use crate::settings;

fn physical(handle: aclrtDrvMemHandle) -> Result<Arc<Physical>> {
    acl().physical.get(handle)
}

/// Gives 2 MiB.
pub extern "C" fn aclrtMemGetAllocationGranularity(
    properties: Out<aclrtPhysicalMemProp>,
    option: u32,
    granularity: Out<usize>,
) -> aclError {
    call(|| {
        ensure!(option <= 1, INVALID_PARAM, "{option} is no aclrtMemGranularityOptions");
        properties.input().read("the properties").and_then(|_| granularity.set(GRANULARITY))
    })
}

/// Reserves addresses, at `wanted` unless that is NULL. They take no memory, and outlive a reset.
/// `alignment` must be 0, and the flags have no effect.
pub extern "C" fn aclrtReserveMemAddress(
    out: Out<*mut c_void>,
    bytes: usize,
    alignment: usize,
    wanted: *mut c_void,
    _flags: u64,
) -> aclError {
    call(|| {
        ensure!(alignment == 0, INVALID_PARAM, "the alignment is {alignment}; it must be 0");
        let wanted = (!wanted.is_null()).then(|| wanted.addr());
        out.set_handle(|| start().and_then(|_| memory::reserve(wanted, bytes)))
    })
}

/// Nothing may be mapped there.
pub extern "C" fn aclrtReleaseMemAddress(address: *mut c_void) -> aclError {
    call(|| {
        let is_empty = with_reservation(address.addr(), |it| Ok(it.is_empty()))?;
        ensure!(is_empty, PARAM_INVALID, "memory is still mapped there");
        memory::free(address.addr(), Source::Reserved)
    })
}

/// Allocates zeroed memory that has no address yet, rounded up to the granularity. Of the properties
/// only the location has an effect.
pub extern "C" fn aclrtMallocPhysical(
    handle: Out<aclrtDrvMemHandle>,
    bytes: usize,
    properties: In<aclrtPhysicalMemProp>,
    _flags: u64,
) -> aclError {
    call(|| {
        let aclrtMemLocation { id, r#type } = properties.read("the properties")?.location;
        let is_host = match r#type.get()? {
            ACL_MEM_LOCATION_TYPE_DEVICE => false,
            ACL_MEM_LOCATION_TYPE_HOST | ACL_MEM_LOCATION_TYPE_HOST_NUMA => true,
            _ => return Err(r#type.refusal()),
        };
        let device = if is_host { 0 } else { settings::device(id)? };
        start()?;
        handle.set_handle(|| {
            acl().physical.add(|_| memory::allocate_physical(bytes, device, is_host))
        })
    })
}

/// The memory goes when it is no longer mapped, and no other process has it.
pub extern "C" fn aclrtFreePhysical(handle: aclrtDrvMemHandle) -> aclError {
    call(|| acl().physical.remove(handle).map(drop))
}

/// Maps all of `handle` at reserved addresses, for the host and for kernels. It may be mapped several
/// times. `offset` must be 0.
pub extern "C" fn aclrtMapMem(
    address: *mut c_void,
    bytes: usize,
    offset: usize,
    handle: aclrtDrvMemHandle,
    _flags: u64,
) -> aclError {
    call(|| {
        let memory = physical(handle)?;
        let size = memory.bytes;
        let is_whole = offset == 0 && bytes.checked_next_multiple_of(GRANULARITY) == Some(size);
        ensure!(is_whole, PARAM_INVALID, "all {size} bytes must be mapped, from offset 0");
        with_reservation(address.addr(), |it| it.map(address.addr(), memory))
    })
}

/// Undoes the `aclrtMapMem` at that address.
pub extern "C" fn aclrtUnmapMem(address: *mut c_void) -> aclError {
    call(|| with_reservation(address.addr(), |it| it.unmap(address.addr())))
}

/// Checks that the range is mapped. Everyone can read and write that already, and any other access
/// gives `ACL_ERROR_RT_FEATURE_NOT_SUPPORT`.
pub extern "C" fn aclrtMemSetAccess(
    address: *mut c_void,
    bytes: usize,
    access: Out<aclrtMemAccessDesc>,
    count: usize,
) -> aclError {
    call(|| {
        let address = memory::Span::anywhere(address.addr(), bytes, "the range")?.address;
        with_reservation(address, |_| Ok(()))?;
        let all = access.input().read_all(count, "the list of accesses")?;
        let full = [aclrtMemAccessFlags::ACL_RT_MEM_ACCESS_FLAGS_READWRITE];
        let is_full = all.iter().all(|it| it.flags.one_of(&full).is_ok());
        ensure!(is_full, FEATURE_NOT_SUPPORT, "the CPU device does not protect memory");
        Ok(())
    })
}

/// Gives the number by which processes of the same user import the memory while this one runs: those
/// that `aclrtMemSetPidToShareableHandle` names, or with
/// `ACL_RT_VMM_EXPORT_FLAG_DISABLE_PID_VALIDATION` all.
pub extern "C" fn aclrtMemExportToShareableHandle(
    handle: aclrtDrvMemHandle,
    kind: Enum<aclrtMemHandleType>,
    flags: u64,
    shareable: Out<u64>,
) -> aclError {
    call(|| {
        kind.get()?;
        shareable.set_with(|| physical(handle)?.export(flags & 1 != 0))
    })
}

pub extern "C" fn aclrtMemSetPidToShareableHandle(
    shareable: u64,
    pids: Out<i32>,
    count: usize,
) -> aclError {
    call(|| {
        let own = acl().physical.find(|it| it.shareable_handle() == Some(shareable)).pop();
        let own = own.ok_or_else(|| error!(PARAM_INVALID, "the handle is not this process's"))?;
        own.allow(&pids.input().read_all(count, "the list of processes")?)
    })
}

/// The handle is freed with `aclrtFreePhysical`.
pub extern "C" fn aclrtMemImportFromShareableHandle(
    shareable: u64,
    device: i32,
    handle: Out<aclrtDrvMemHandle>,
) -> aclError {
    call(|| {
        let device = settings::device(device)?;
        handle.set_handle(|| acl().physical.add(|_| Physical::import(shareable, device)))
    })
}
