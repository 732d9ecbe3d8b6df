//! The user's allocator for a stream, which operator libraries ask for.

use std::ffi::c_void;
use std::mem;

use super::call::{acl, call, call_for_handle};
use super::types::*;
use crate::api::args::Out;
use crate::error::{Result, ensure, error};
use crate::lock;
use crate::runtime::runtime;

fn set(descriptor: aclrtAllocatorDesc, field: usize, address: Option<usize>) -> Result<()> {
    let address =
        address.filter(|&it| it != 0).ok_or_else(|| error!(INVALID_PARAM, "it is null"))?;
    acl().allocators.with(descriptor, |fields| fields[field] = address)
}

pub extern "C" fn aclrtAllocatorCreateDesc() -> aclrtAllocatorDesc {
    call_for_handle::<c_void>(|| acl().allocators.add_default())
}

pub extern "C" fn aclrtAllocatorDestroyDesc(descriptor: aclrtAllocatorDesc) -> aclError {
    call(|| acl().allocators.remove(descriptor).map(drop))
}

pub extern "C" fn aclrtAllocatorSetObjToDesc(
    descriptor: aclrtAllocatorDesc,
    allocator: aclrtAllocator,
) -> aclError {
    call(|| set(descriptor, 0, Some(allocator.expose_provenance())))
}

pub extern "C" fn aclrtAllocatorSetAllocFuncToDesc(
    descriptor: aclrtAllocatorDesc,
    function: aclrtAllocatorAllocFunc,
) -> aclError {
    call(|| set(descriptor, 1, function.map(|it| it as usize)))
}

pub extern "C" fn aclrtAllocatorSetFreeFuncToDesc(
    descriptor: aclrtAllocatorDesc,
    function: aclrtAllocatorFreeFunc,
) -> aclError {
    call(|| set(descriptor, 2, function.map(|it| it as usize)))
}

/// This one need not be set.
pub extern "C" fn aclrtAllocatorSetAllocAdviseFuncToDesc(
    descriptor: aclrtAllocatorDesc,
    function: aclrtAllocatorAllocAdviseFunc,
) -> aclError {
    call(|| set(descriptor, 3, function.map(|it| it as usize)))
}

pub extern "C" fn aclrtAllocatorSetGetAddrFromBlockFuncToDesc(
    descriptor: aclrtAllocatorDesc,
    function: aclrtAllocatorGetAddrFromBlockFunc,
) -> aclError {
    call(|| set(descriptor, 4, function.map(|it| it as usize)))
}

/// Keeps a copy of the descriptor with the stream. The device itself does not call it.
pub extern "C" fn aclrtAllocatorRegister(
    stream: aclrtStream,
    descriptor: aclrtAllocatorDesc,
) -> aclError {
    call(|| {
        let [object, alloc, free, advise, address] = acl().allocators.with(descriptor, |it| *it)?;
        let is_whole = ![object, alloc, free, address].contains(&0);
        ensure!(is_whole, INVALID_PARAM, "the allocator or one of its functions has not been set");
        let all = [descriptor.addr(), object, alloc, free, advise, address];
        *lock(&runtime().streams.get(stream)?.attributes.allocator) = Some(all);
        Ok(())
    })
}

/// All places but the first may be NULL.
pub extern "C" fn aclrtAllocatorGetByStream(
    stream: aclrtStream,
    descriptor: Out<aclrtAllocatorDesc>,
    allocator: Out<aclrtAllocator>,
    alloc: Out<aclrtAllocatorAllocFunc>,
    free: Out<aclrtAllocatorFreeFunc>,
    advise: Out<aclrtAllocatorAllocAdviseFunc>,
    get_address: Out<aclrtAllocatorGetAddrFromBlockFunc>,
) -> aclError {
    call(|| {
        let own = *lock(&runtime().stream(stream)?.attributes.allocator);
        let [first, rest @ ..] =
            own.ok_or_else(|| error!(INVALID_PARAM, "the stream has no allocator"))?;
        const { assert!(mem::size_of::<aclrtAllocatorFreeFunc>() == mem::size_of::<usize>()) };
        let places =
            [allocator.cast(), alloc.cast(), free.cast(), advise.cast(), get_address.cast()];
        places.iter().zip(rest).for_each(|(place, address)| place.set_if_wanted(address));
        descriptor.set_handle(|| Ok(first))
    })
}

/// It succeeds for a stream that is gone, too.
pub extern "C" fn aclrtAllocatorUnregister(stream: aclrtStream) -> aclError {
    if let Ok(stream) = runtime().streams.get(stream) {
        *lock(&stream.attributes.allocator) = None;
    }
    ACL_SUCCESS
}
