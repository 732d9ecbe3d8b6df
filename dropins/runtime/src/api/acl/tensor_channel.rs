//! TDT's channels of tensors. No operator reads them on the CPU device: their other end is a thread
//! of the same process.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use super::call::{acl, call, call_for_handle, call_or};
use super::types::acltdtTensorType::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::timeout;
use crate::channel::{Dataset, MAX_CAPACITY, Tensor, TensorChannel};
use crate::error::{Result, ensure, error};
use crate::memory::Span;
use crate::{lock, settings};

const MAX_DIMS: usize = 128;

fn tensor(item: *const acltdtDataItem) -> Result<Arc<Tensor>> {
    acl().tensors.get(item)
}

fn channel(handle: *const acltdtChannelHandle) -> Result<Arc<TensorChannel>> {
    acl().channels.get(handle).map(|channel| Arc::clone(&*channel))
}

/// Describes a tensor. `data` is borrowed until the item is destroyed, and is copied by each send.
pub extern "C" fn acltdtCreateDataItem(
    kind: Enum<acltdtTensorType>,
    dims: In<i64>,
    num_dims: usize,
    data_type: Enum<aclDataType>,
    data: *mut c_void,
    bytes: usize,
) -> *mut acltdtDataItem {
    call_for_handle(|| {
        kind.one_of(&[
            ACL_TENSOR_DATA_TENSOR,
            ACL_TENSOR_DATA_END_OF_SEQUENCE,
            ACL_TENSOR_DATA_ABNORMAL,
        ])?;
        ensure!(num_dims <= MAX_DIMS, INVALID_PARAM, "a tensor has at most {MAX_DIMS} dimensions");
        let (address, dims) =
            (data.expose_provenance(), dims.read_all(num_dims, "the dimensions")?);
        if bytes != 0 {
            Span::anywhere(address, bytes, "the data")?;
        }
        let (kind, data_type) = (kind.0, data_type.0);
        acl()
            .tensors
            .add(|_| Ok(Tensor { kind, data_type, dims, address, bytes, _copy: Vec::new() }))
    })
}

pub extern "C" fn acltdtDestroyDataItem(item: *mut acltdtDataItem) -> aclError {
    call(|| acl().tensors.remove(item).map(drop))
}

pub extern "C" fn acltdtGetTensorTypeFromItem(
    item: *const acltdtDataItem,
) -> Enum<acltdtTensorType> {
    Enum::new(call_or(-1, || Ok(tensor(item)?.kind)))
}

pub extern "C" fn acltdtGetDataTypeFromItem(item: *const acltdtDataItem) -> Enum<aclDataType> {
    Enum::new(call_or(-1, || Ok(tensor(item)?.data_type)))
}

pub extern "C" fn acltdtGetDataAddrFromItem(item: *const acltdtDataItem) -> *mut c_void {
    call_for_handle(|| Ok(tensor(item)?.address))
}

pub extern "C" fn acltdtGetDataSizeFromItem(item: *const acltdtDataItem) -> usize {
    call_or(0, || Ok(tensor(item)?.bytes))
}

pub extern "C" fn acltdtGetDimNumFromItem(item: *const acltdtDataItem) -> usize {
    call_or(0, || Ok(tensor(item)?.dims.len()))
}

pub extern "C" fn acltdtGetDimsFromItem(
    item: *const acltdtDataItem,
    dims: Out<i64>,
    room: usize,
) -> aclError {
    call(|| dims.set_all(&tensor(item)?.dims, room))
}

/// Gives zeros: tensors are never sliced.
pub extern "C" fn acltdtGetSliceInfoFromItem(
    item: *const acltdtDataItem,
    slices: Out<usize>,
    index: Out<usize>,
) -> aclError {
    call(|| tensor(item).and_then(|_| slices.set(0).and(index.set(0))))
}

pub extern "C" fn acltdtCreateDataset() -> *mut acltdtDataset {
    call_for_handle(|| acl().datasets.add_default())
}

fn drop_own_items(dataset: &Dataset) {
    for &item in dataset.items.iter().filter(|_| dataset.owns_items) {
        // The user may have destroyed it already.
        let _ = acl().tensors.remove(item);
    }
}

/// Destroys the items that have been received into it too, but not those that have been added.
pub extern "C" fn acltdtDestroyDataset(dataset: *mut acltdtDataset) -> aclError {
    call(|| acl().datasets.remove(dataset).map(|it| drop_own_items(&lock(&it))))
}

pub extern "C" fn acltdtAddDataItem(
    dataset: *mut acltdtDataset,
    item: *mut acltdtDataItem,
) -> aclError {
    call(|| {
        let dataset = tensor(item).and(acl().datasets.get(dataset))?;
        let mut dataset = lock(&dataset);
        ensure!(!dataset.owns_items, INVALID_PARAM, "the dataset has been received into");
        dataset.items.push(item.addr());
        Ok(())
    })
}

pub extern "C" fn acltdtGetDataItem(
    dataset: *const acltdtDataset,
    index: usize,
) -> *mut acltdtDataItem {
    call_for_handle(|| {
        let item = acl().datasets.with(dataset, |it| it.items.get(index).copied())?;
        item.ok_or_else(|| error!(INVALID_PARAM, "the dataset has no item {index}"))
    })
}

pub extern "C" fn acltdtGetDatasetSize(dataset: *const acltdtDataset) -> usize {
    call_or(0, || acl().datasets.with(dataset, |it| it.items.len()))
}

/// It is empty: only operators name datasets.
pub extern "C" fn acltdtGetDatasetName(dataset: *const acltdtDataset) -> *const c_char {
    call_or(ptr::null(), || acl().datasets.get(dataset).map(|_| c"".as_ptr()))
}

/// Opens a channel for 2 to 8,192 datasets. Handles with the same device and name share one.
pub extern "C" fn acltdtCreateChannelWithCapacity(
    device: u32,
    name: In<c_char>,
    capacity: usize,
) -> *mut acltdtChannelHandle {
    call_for_handle(|| {
        let (device, name) = (settings::device(device)?, name.text("the name")?);
        acl().channels.add(|_| acl().channel_names.open(device, name.into(), capacity))
    })
}

/// The same, with the largest capacity.
pub extern "C" fn acltdtCreateChannel(device: u32, name: In<c_char>) -> *mut acltdtChannelHandle {
    acltdtCreateChannelWithCapacity(device, name, MAX_CAPACITY)
}

/// Wakes the threads that wait to send or to receive, with an error. The channel takes no more.
pub extern "C" fn acltdtStopChannel(handle: *mut acltdtChannelHandle) -> aclError {
    call(|| channel(handle).map(|it| it.stop()))
}

/// Drops the datasets that it holds.
pub extern "C" fn acltdtCleanChannel(handle: *mut acltdtChannelHandle) -> aclError {
    call(|| channel(handle).map(|it| it.clear()))
}

pub extern "C" fn acltdtDestroyChannel(handle: *mut acltdtChannelHandle) -> aclError {
    call(|| acl().channels.remove(handle).map(drop))
}

pub extern "C" fn acltdtQueryChannelSize(
    handle: *const acltdtChannelHandle,
    datasets: Out<usize>,
) -> aclError {
    call(|| datasets.set(channel(handle)?.len()))
}

/// Sends a copy, or gives `ACL_ERROR_RT_QUEUE_FULL` after `timeout_ms`; -1 is no limit.
pub extern "C" fn acltdtSendTensor(
    handle: *const acltdtChannelHandle,
    dataset: *const acltdtDataset,
    timeout_ms: i32,
) -> aclError {
    call(|| {
        let items = acl().datasets.with(dataset, |it| it.items.clone())?;
        // SAFETY: the user has lent each item's data.
        let copy = |item| acl().tensors.get(item).map(|it| unsafe { it.with_own_data() });
        channel(handle)?
            .send(items.into_iter().map(copy).collect::<Result<_>>()?, timeout(timeout_ms)?)
    })
}

/// Replaces what `dataset` has received before by the oldest dataset, or gives
/// `ACL_ERROR_RT_QUEUE_EMPTY` after `timeout_ms`; -1 is no limit.
pub extern "C" fn acltdtReceiveTensor(
    handle: *const acltdtChannelHandle,
    dataset: *mut acltdtDataset,
    timeout_ms: i32,
) -> aclError {
    call(|| {
        let dataset = acl().datasets.get(dataset)?;
        channel(handle)?.receive(timeout(timeout_ms)?, |tensors| {
            let mut dataset = lock(&dataset);
            let is_free = dataset.owns_items || dataset.items.is_empty();
            ensure!(is_free, INVALID_PARAM, "items have been added to the dataset");
            drop_own_items(&dataset);
            let items = tensors.drain(..).map(|tensor| acl().tensors.add(|_| Ok(tensor)));
            *dataset = Dataset { items: items.collect::<Result<_>>()?, owns_items: true };
            Ok(())
        })
    })
}
