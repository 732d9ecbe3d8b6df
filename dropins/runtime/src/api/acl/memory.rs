//! Allocations, pinned host memory, and allocations that processes share.

use std::ffi::{c_char, c_void};

use super::call::{acl, alias, call};
use super::types::aclrtMemLocationType::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::rt::memory::*;
use crate::error::{Result, ensure, error};
use crate::memory::{self, Source, Span, ipc};
use crate::runtime::{runtime, start};
use crate::{lock, settings};

/// Allocates `bytes`, rounded up to 32, and `padding` more.
fn allocate(bytes: usize, padding: usize, device: u32) -> Result<usize> {
    ensure!(bytes != 0, INVALID_PARAM, "the size is 0");
    memory::allocate(bytes.saturating_add(31 + padding) & !31, Source::Device, device)
}

/// As `rtMalloc`. The size is rounded up to 32, and 32 bytes are added. The policy has no effect.
pub extern "C" fn aclrtMalloc(out: Out<*mut c_void>, bytes: usize, _policy: u32) -> aclError {
    call(|| out.set_handle(|| allocate(bytes, 32, runtime().current()?.device)))
}

/// The same, without the added bytes.
pub extern "C" fn aclrtMallocAlign32(
    out: Out<*mut c_void>,
    bytes: usize,
    _policy: u32,
) -> aclError {
    call(|| out.set_handle(|| allocate(bytes, 0, runtime().current()?.device)))
}

/// The same. Of the attributes only the device has an effect. `config` may be NULL.
pub extern "C" fn aclrtMallocWithCfg(
    out: Out<*mut c_void>,
    bytes: usize,
    _policy: u32,
    config: Out<aclrtMallocConfig>,
) -> aclError {
    call(|| {
        let mut device = runtime().current()?.device;
        if !config.is_null() {
            let config = config.input().read("the config")?;
            for it in config.attrs.input().read_all(config.numAttrs, "the attributes")? {
                if it.attr.0 == aclrtMallocAttrType::ACL_RT_MEM_ATTR_DEVICE_ID as i32 {
                    // SAFETY: the attribute says which field is set.
                    device = settings::device(unsafe { it.value.deviceId })?;
                }
            }
        }
        out.set_handle(|| allocate(bytes, 0, device))
    })
}

/// As `rtMemAllocManaged`, rounded up to 2 MiB. `aclrtFree` frees it.
pub extern "C" fn aclrtMemAllocManaged(out: Out<*mut c_void>, bytes: u64, _flags: u32) -> aclError {
    let bytes =
        (bytes as usize).checked_next_multiple_of(memory::GRANULARITY).unwrap_or(usize::MAX);
    call(|| {
        out.set_handle(|| memory::allocate(bytes, Source::Managed, runtime().current()?.device))
    })
}

/// As `rtFree`.
pub extern "C" fn aclrtFree(address: *mut c_void) -> aclError {
    match Span::anywhere(address.addr(), 1, "").map(|span| span.source()) {
        Ok(Some(Source::Managed)) => rtMemFreeManaged(address) as aclError,
        _ => rtFree(address) as aclError,
    }
}

/// As `rtMallocHost`.
pub extern "C" fn aclrtMallocHost(out: Out<*mut c_void>, bytes: usize) -> aclError {
    call(|| out.set_handle(|| start().and_then(|_| memory::allocate(bytes, Source::Host, 0))))
}

/// The same. `config` has no effect.
pub extern "C" fn aclrtMallocHostWithCfg(
    out: Out<*mut c_void>,
    bytes: u64,
    _config: *mut aclrtMallocConfig,
) -> aclError {
    aclrtMallocHost(out, bytes as usize)
}

alias!(aclrtFreeHost(address: *mut c_void) => rtFreeHost);

/// As `rtMemGetInfo`, for every `aclrtMemAttr`.
pub extern "C" fn aclrtGetMemInfo(
    _attribute: u32,
    free: Out<usize>,
    total: Out<usize>,
) -> aclError {
    call(|| {
        let (unused, all) = runtime().current().and_then(|_| memory::usage())?;
        free.set(unused as usize).and(total.set(all as usize))
    })
}

/// Tells where an address is: on a device, in managed or pinned memory, or unregistered.
pub extern "C" fn aclrtPointerGetAttributes(
    address: *const c_void,
    attributes: Out<aclrtPtrAttributes>,
) -> aclError {
    call(|| {
        let span = Span::anywhere(address.addr(), 1, "the address")?;
        let kind = match span.source() {
            Some(Source::Managed) => ACL_MEM_LOCATION_TYPE_MANAGED,
            _ if span.is_on_device() => ACL_MEM_LOCATION_TYPE_DEVICE,
            _ if span.is_pageable() => ACL_MEM_LOCATION_TYPE_UNREGISTERED,
            _ => ACL_MEM_LOCATION_TYPE_HOST,
        };
        let location = aclrtMemLocation { id: span.device().unwrap_or(0), r#type: Enum::new(kind) };
        // SAFETY: the call only reads a constant.
        let pageSize = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u32;
        attributes.set(aclrtPtrAttributes { location, pageSize, rsv: [0; 4] })
    })
}

/// Kernels run in other processes, which have only the runtime's own memory.
fn check_reachable(address: usize, bytes: usize) -> Result<()> {
    ensure!(
        Span::anywhere(address, bytes, "the memory")?.source().is_some(),
        FEATURE_NOT_SUPPORT,
        "the CPU device's kernels reach only host memory that comes from aclrtMallocHost"
    );
    Ok(())
}

/// Makes host memory count as pinned, so that copies with it are asynchronous.
/// `ACL_HOST_REG_MAPPED` needs memory from `aclrtMallocHost`.
pub extern "C" fn aclrtHostRegisterV2(address: *mut c_void, bytes: u64, flags: u32) -> aclError {
    call(|| {
        let is_known = flags != 0 && flags & !(ACL_HOST_REG_MAPPED | ACL_HOST_REG_PINNED) == 0;
        ensure!(is_known, FEATURE_NOT_SUPPORT, "the flags {flags:#x} are not supported");
        if flags & ACL_HOST_REG_MAPPED != 0 {
            check_reachable(address.addr(), bytes as usize)?;
        }
        memory::register(address.addr(), bytes as usize)
    })
}

/// The same with `ACL_HOST_REG_MAPPED`, and then `aclrtHostGetDevicePointer`.
pub extern "C" fn aclrtHostRegister(
    address: *mut c_void,
    bytes: u64,
    kind: Enum<aclrtHostRegisterType>,
    on_device: Out<*mut c_void>,
) -> aclError {
    call(|| {
        kind.get()?;
        check_reachable(address.addr(), bytes as usize)?;
        on_device.set_with(|| memory::register(address.addr(), bytes as usize).map(|()| address))
    })
}

/// Gives the address that kernels use for registered memory, which is the host's.
pub extern "C" fn aclrtHostGetDevicePointer(
    address: *mut c_void,
    on_device: Out<*mut c_void>,
    _flags: u32,
) -> aclError {
    call(|| {
        check_reachable(address.addr(), 1)?;
        let is_known = memory::is_registered(address.addr(), 1);
        ensure!(is_known, HOST_MEMORY_NOT_REGISTERED, "{address:p} has not been registered");
        on_device.set(address)
    })
}

pub extern "C" fn aclrtHostUnregister(address: *mut c_void) -> aclError {
    call(|| memory::unregister(address.addr()))
}

fn handle_in(key: &In<c_char>) -> Result<u64> {
    let key = key.text("the key")?;
    let handle = key.to_str().ok().and_then(|key| u64::from_str_radix(key, 16).ok());
    handle.ok_or_else(|| error!(PARAM_INVALID, "{key:?} is no key of shared memory"))
}

/// Gives a key by which processes of the same user import memory from `aclrtMalloc`: those that
/// `aclrtIpcMemSetImportPid` names, or with `ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION` all.
/// The memory stays until `aclrtIpcMemClose`, which must come after theirs.
pub extern "C" fn aclrtIpcMemGetExportKey(
    address: *mut c_void,
    bytes: usize,
    key: Out<c_char>,
    room: usize,
    flags: u64,
) -> aclError {
    call(|| {
        let (export, handle) = ipc::export(address.addr(), bytes, flags & 1 != 0)?;
        key.set_text(&format!("{handle:016x}"), room)?;
        lock(&acl().shared_memory).entry(handle).or_default().export = Some(export);
        Ok(())
    })
}

pub extern "C" fn aclrtIpcMemSetImportPid(
    key: In<c_char>,
    pids: Out<i32>,
    count: usize,
) -> aclError {
    call(|| {
        let (handle, shared) = (handle_in(&key)?, lock(&acl().shared_memory));
        let export = shared.get(&handle).and_then(|it| it.export.as_ref());
        let export =
            export.ok_or_else(|| error!(PARAM_INVALID, "the key is not this process's"))?;
        export.record.allow(&pids.input().read_all(count, "the list of processes")?)
    })
}

/// Makes the exported memory device memory of this process. The flags have no effect.
pub extern "C" fn aclrtIpcMemImportByKey(
    out: Out<*mut c_void>,
    key: In<c_char>,
    _flags: u64,
) -> aclError {
    call(|| {
        out.set_handle(|| {
            let handle = handle_in(&key)?;
            let address = ipc::import(handle, runtime().current()?.device)?;
            lock(&acl().shared_memory).entry(handle).or_default().imports.push(address);
            Ok(address)
        })
    })
}

/// Undoes this process's latest import of the key, or if there is none its export.
pub extern "C" fn aclrtIpcMemClose(key: In<c_char>) -> aclError {
    call(|| {
        let (handle, mut shared) = (handle_in(&key)?, lock(&acl().shared_memory));
        let own =
            shared.get_mut(&handle).ok_or_else(|| error!(PARAM_INVALID, "the key is not open"))?;
        let import = own.imports.pop();
        let is_last = import.is_none() || (own.imports.is_empty() && own.export.is_none());
        let _closed = is_last.then(|| shared.remove(&handle));
        drop(shared);
        import.map_or(Ok(()), |address| memory::free(address, Source::Imported))
    })
}
