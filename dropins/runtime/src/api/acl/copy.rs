//! Copies and fills.

use std::ffi::c_void;

use cann::rtMemcpyKind_t::{RT_MEMCPY_DEFAULT, RT_MEMCPY_HOST_TO_DEVICE_EX};

use super::call::call;
use super::types::*;
use crate::api::args::{Enum, Out};
use crate::api::rt::memory::{copy, copy_on, fill, run_now};
use crate::error::{Result, ensure};
use crate::runtime::runtime;
use crate::transfer::{Rows, Transfer};

const MAX_BATCH: usize = 1 << 20;

/// The `rtMemcpyKind_t` for an `aclrtMemcpyKind`.
fn runtime_kind(kind: u32) -> Result<u32> {
    let kind: aclrtMemcpyKind = Enum::new(kind as i32).get()?;
    let is_buffered = kind == aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE;
    Ok(if is_buffered { RT_MEMCPY_HOST_TO_DEVICE_EX } else { RT_MEMCPY_DEFAULT } as u32)
}

/// As `rtMemcpy`, with an `aclrtMemcpyKind`.
pub extern "C" fn aclrtMemcpy(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
) -> aclError {
    let kind = || runtime_kind(kind).map(|_| RT_MEMCPY_DEFAULT as u32);
    call(|| run_now(copy(to, room, from, bytes, kind()?)?))
}

/// As `rtMemcpyAsync`: with host memory that is not pinned it has copied when it returns.
/// `ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE` reads its source at once, and does not wait.
pub extern "C" fn aclrtMemcpyAsync(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
    stream: aclrtStream,
) -> aclError {
    call(|| copy_on(stream, runtime_kind(kind)?, |kind| copy(to, room, from, bytes, kind)))
}

/// An older name of the same.
pub extern "C" fn aclrtMemcpyAsyncWithCondition(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    bytes: usize,
    kind: u32,
    stream: aclrtStream,
) -> aclError {
    aclrtMemcpyAsync(to, room, from, bytes, kind, stream)
}

fn copy_rows(
    to: *mut c_void,
    from: *const c_void,
    width: usize,
    rows: Rows,
    kind: u32,
) -> Result<Option<Transfer>> {
    runtime_kind(kind)?;
    Transfer::copy_rows(to.expose_provenance(), from.expose_provenance(), width, rows)
}

/// Copies `height` rows of `width` bytes now. A pitch is the distance from one row to the next.
pub extern "C" fn aclrtMemcpy2d(
    to: *mut c_void,
    to_pitch: usize,
    from: *const c_void,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: u32,
) -> aclError {
    call(|| {
        run_now(copy_rows(to, from, width, Rows { count: height, to_pitch, from_pitch }, kind)?)
    })
}

/// The same, in the manner of `aclrtMemcpyAsync`.
pub extern "C" fn aclrtMemcpy2dAsync(
    to: *mut c_void,
    to_pitch: usize,
    from: *const c_void,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: u32,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        let stream = runtime().own_stream(stream)?;
        let copy = copy_rows(to, from, width, Rows { count: height, to_pitch, from_pitch }, kind)?;
        stream.transfer(copy)
    })
}

/// Checks all copies of a batch. `failed` gets the index of one that is refused, or `SIZE_MAX`.
fn batch(
    [to, from]: [Out<*mut c_void>; 2],
    [rooms, sizes]: [Out<usize>; 2],
    count: usize,
    failed: &Out<usize>,
) -> Result<Vec<Option<Transfer>>> {
    failed.set_if_wanted(usize::MAX);
    let is_valid = (1..=MAX_BATCH).contains(&count);
    ensure!(is_valid, INVALID_PARAM, "a batch has 1 to {MAX_BATCH} copies, not {count}");
    let [to, from] = [to, from].map(|list| list.input().read_all(count, "a list of addresses"));
    let [rooms, sizes] = [rooms, sizes].map(|list| list.input().read_all(count, "a list of sizes"));
    let (to, from, rooms, sizes) = (to?, from?, rooms?, sizes?);
    let one = |at: usize| {
        copy(to[at], rooms[at], from[at], sizes[at], RT_MEMCPY_DEFAULT as u32)
            .inspect_err(|_| failed.set_if_wanted(at))
    };
    (0..count).map(one).collect()
}

/// Makes `count` copies now, or if one is refused none, and gives its index in `failed`. The
/// directions are found from the addresses, so the attributes have no effect.
pub extern "C" fn aclrtMemcpyBatch(
    to: Out<*mut c_void>,
    rooms: Out<usize>,
    from: Out<*mut c_void>,
    sizes: Out<usize>,
    count: usize,
    _attributes: *mut aclrtMemcpyBatchAttr,
    _starts: *mut usize,
    _num_attributes: usize,
    failed: Out<usize>,
) -> aclError {
    call(|| batch([to, from], [rooms, sizes], count, &failed)?.into_iter().try_for_each(run_now))
}

/// The same, in the manner of `aclrtMemcpyAsync`.
pub extern "C" fn aclrtMemcpyBatchAsync(
    to: Out<*mut c_void>,
    rooms: Out<usize>,
    from: Out<*mut c_void>,
    sizes: Out<usize>,
    count: usize,
    _attributes: *mut aclrtMemcpyBatchAttr,
    _starts: *mut usize,
    _num_attributes: usize,
    failed: Out<usize>,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        let copies = batch([to, from], [rooms, sizes], count, &failed)?;
        let stream = runtime().own_stream(stream)?;
        copies.into_iter().try_for_each(|it| stream.transfer(it))
    })
}

/// As `rtMemset`.
pub extern "C" fn aclrtMemset(to: *mut c_void, room: usize, value: i32, bytes: usize) -> aclError {
    call(|| run_now(fill(to, room, value as u32, bytes)?))
}

/// As `rtMemsetAsync`.
pub extern "C" fn aclrtMemsetAsync(
    to: *mut c_void,
    room: usize,
    value: i32,
    bytes: usize,
    stream: aclrtStream,
) -> aclError {
    call(|| runtime().own_stream(stream)?.transfer(fill(to, room, value as u32, bytes)?))
}
