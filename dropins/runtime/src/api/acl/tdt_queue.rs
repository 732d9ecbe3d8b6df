//! TDT's queues of bytes, and the routes between them. They belong to one process.

use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, Mutex};

use super::call::{acl, call, call_for_handle, call_or};
use super::types::acltdtQueueAttrType::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::timeout;
use crate::error::{Result, error};
use crate::lock;
use crate::runtime::Route;

const DEFAULT_DEPTH: u32 = 8;

/// Stores `value` at a `void *` that has `room` bytes, and its size in `bytes`.
fn give<T>(value: T, place: &Out<c_void>, room: usize, bytes: &Out<usize>) -> Result<()> {
    bytes.set(size_of::<T>()).and_then(|()| place.cast().set_all(&[value], room / size_of::<T>()))
}

/// It starts with no name and a depth of 8.
pub extern "C" fn acltdtCreateQueueAttr() -> *mut acltdtQueueAttr {
    call_for_handle(|| {
        acl().queue_attributes.add(|_| Ok(Mutex::new((CString::default(), DEFAULT_DEPTH))))
    })
}

pub extern "C" fn acltdtDestroyQueueAttr(attributes: *const acltdtQueueAttr) -> aclError {
    call(|| acl().queue_attributes.remove(attributes).map(drop))
}

pub extern "C" fn acltdtSetQueueAttr(
    attributes: *mut acltdtQueueAttr,
    which: Enum<acltdtQueueAttrType>,
    bytes: usize,
    value: In<c_void>,
) -> aclError {
    call(|| {
        let attributes = acl().queue_attributes.get(attributes)?;
        match which.get()? {
            ACL_TDT_QUEUE_NAME_PTR => {
                lock(&attributes).0 =
                    value.read_sized::<In<c_char>>(bytes)?.text("the name")?.into();
            }
            ACL_TDT_QUEUE_DEPTH_UINT32 => lock(&attributes).1 = value.read_sized(bytes)?,
        }
        Ok(())
    })
}

/// The name is valid until it is set again, or the attributes are destroyed.
pub extern "C" fn acltdtGetQueueAttr(
    attributes: *const acltdtQueueAttr,
    which: Enum<acltdtQueueAttrType>,
    room: usize,
    bytes: Out<usize>,
    value: Out<c_void>,
) -> aclError {
    call(|| {
        let attributes = acl().queue_attributes.get(attributes)?;
        let (name, depth) = &*lock(&attributes);
        match which.get()? {
            ACL_TDT_QUEUE_NAME_PTR => give(name.as_ptr(), &value, room, &bytes),
            ACL_TDT_QUEUE_DEPTH_UINT32 => give(*depth, &value, room, &bytes),
        }
    })
}

/// Makes a queue with a depth of 2 to 8,192. `attributes` may be NULL.
pub extern "C" fn acltdtCreateQueue(attributes: *const acltdtQueueAttr, id: Out<u32>) -> aclError {
    call(|| {
        let (name, depth) = match attributes.is_null() {
            true => (CString::default(), DEFAULT_DEPTH),
            false => acl().queue_attributes.with(attributes, |it| it.clone())?,
        };
        id.set_with(|| acl().queues.create(name, depth as usize))
    })
}

/// It must be part of no route.
pub extern "C" fn acltdtDestroyQueue(id: u32) -> aclError {
    call(|| acl().queues.destroy(id))
}

/// Adds a copy to the queue, or if routes leave it to each queue at which they end. It gives
/// `ACL_ERROR_RT_QUEUE_FULL` after `timeout_ms`; -1 is no limit.
pub extern "C" fn acltdtEnqueueData(
    id: u32,
    data: In<c_void>,
    bytes: usize,
    user_data: In<c_void>,
    user_bytes: usize,
    timeout_ms: i32,
    _reserved: u32,
) -> aclError {
    call(|| {
        let data = data.cast().read_all(bytes, "the data")?;
        let message = Arc::new([data, user_data.cast().read_all(user_bytes, "the user's data")?]);
        acl().queues.send(id, &message, timeout(timeout_ms)?)
    })
}

/// Takes the oldest entry, or gives `ACL_ERROR_RT_QUEUE_EMPTY` after `timeout_ms`; -1 is no limit.
/// One that does not fit stays, and `bytes` has its size.
pub extern "C" fn acltdtDequeueData(
    id: u32,
    data: Out<c_void>,
    room: usize,
    bytes: Out<usize>,
    user_data: Out<c_void>,
    user_room: usize,
    timeout_ms: i32,
) -> aclError {
    call(|| {
        acl().queues.get(id)?.receive(timeout(timeout_ms)?, |message| {
            let [own, users] = &**message;
            bytes.set(own.len())?;
            data.cast().set_all(own, room)?;
            user_data.cast().set_all(&users[..users.len().min(user_room)], user_room)
        })
    })
}

pub extern "C" fn acltdtCreateQueueRoute(from: u32, to: u32) -> *mut acltdtQueueRoute {
    call_for_handle(|| acl().routes.add(|_| Ok(Mutex::new(Route { from, to, is_bound: false }))))
}

pub extern "C" fn acltdtDestroyQueueRoute(route: *const acltdtQueueRoute) -> aclError {
    call(|| acl().routes.remove(route).map(drop))
}

/// The status is 1 for a route that is bound, and otherwise 0.
pub extern "C" fn acltdtGetQueueRouteParam(
    route: *const acltdtQueueRoute,
    which: Enum<acltdtQueueRouteParamType>,
    room: usize,
    bytes: Out<usize>,
    value: Out<c_void>,
) -> aclError {
    call(|| {
        let Route { from, to, is_bound } = *lock(&*acl().routes.get(route)?);
        give([from, to, is_bound.into()][which.get()? as usize], &value, room, &bytes)
    })
}

pub extern "C" fn acltdtCreateQueueRouteList() -> *mut acltdtQueueRouteList {
    call_for_handle(|| acl().route_lists.add_default())
}

pub extern "C" fn acltdtDestroyQueueRouteList(list: *const acltdtQueueRouteList) -> aclError {
    call(|| acl().route_lists.remove(list).map(drop))
}

/// Adds a copy of `route`.
pub extern "C" fn acltdtAddQueueRoute(
    list: *mut acltdtQueueRouteList,
    route: *const acltdtQueueRoute,
) -> aclError {
    call(|| {
        let route = *lock(&*acl().routes.get(route)?);
        acl().route_lists.with(list, |list| list.push(route))
    })
}

pub extern "C" fn acltdtGetQueueRouteNum(list: *const acltdtQueueRouteList) -> usize {
    call_or(0, || acl().route_lists.with(list, |list| list.len()))
}

/// Copies one of the list into `route`.
pub extern "C" fn acltdtGetQueueRoute(
    list: *const acltdtQueueRouteList,
    index: usize,
    route: *mut acltdtQueueRoute,
) -> aclError {
    call(|| {
        let found = acl().route_lists.with(list, |list| list.get(index).copied())?;
        let found = found.ok_or_else(|| error!(INVALID_PARAM, "the list has no route {index}"))?;
        acl().routes.with(route, |route| *route = found)
    })
}

/// Binds or unbinds every route of the list that it can, and gives the first failure.
fn set_bound(list: *mut acltdtQueueRouteList, is_bound: bool) -> Result<()> {
    let (list, queues) = (acl().route_lists.get(list)?, &acl().queues);
    let change = |route: &mut Route| {
        let Route { from, to, .. } = *route;
        let changed = if is_bound { queues.bind(from, to) } else { queues.unbind(from, to) };
        changed.map(|()| route.is_bound = is_bound)
    };
    let outcomes: Vec<_> = lock(&list).iter_mut().map(change).collect();
    outcomes.into_iter().collect()
}

/// Routes must make no circle, and their sources must be empty.
pub extern "C" fn acltdtBindQueueRoutes(list: *mut acltdtQueueRouteList) -> aclError {
    call(|| set_bound(list, true))
}

pub extern "C" fn acltdtUnbindQueueRoutes(list: *mut acltdtQueueRouteList) -> aclError {
    call(|| set_bound(list, false))
}

pub extern "C" fn acltdtCreateQueueRouteQueryInfo() -> *mut acltdtQueueRouteQueryInfo {
    call_for_handle(|| acl().route_queries.add_default())
}

pub extern "C" fn acltdtDestroyQueueRouteQueryInfo(
    query: *const acltdtQueueRouteQueryInfo,
) -> aclError {
    call(|| acl().route_queries.remove(query).map(drop))
}

pub extern "C" fn acltdtSetQueueRouteQueryInfo(
    query: *mut acltdtQueueRouteQueryInfo,
    which: Enum<acltdtQueueRouteQueryInfoParamType>,
    bytes: usize,
    value: In<c_void>,
) -> aclError {
    call(|| {
        let (part, value) = (which.get()? as usize, value.read_sized(bytes)?);
        acl().route_queries.with(query, |query| query[part] = Some(value))
    })
}

/// Fills the list with the bound routes that match. None is ever abnormal.
pub extern "C" fn acltdtQueryQueueRoutes(
    query: *const acltdtQueueRouteQueryInfo,
    list: *mut acltdtQueueRouteList,
) -> aclError {
    use acltdtQueueRouteQueryMode::*;
    call(|| {
        let [mode, source, target] = *lock(&*acl().route_queries.get(query)?);
        let need = |part: Option<u32>| {
            part.ok_or_else(|| error!(INVALID_PARAM, "the query is not complete"))
        };
        let (source, target) = match Enum::new(need(mode)? as i32).get()? {
            ACL_TDT_QUEUE_ROUTE_QUERY_SRC => (Some(need(source)?), None),
            ACL_TDT_QUEUE_ROUTE_QUERY_DST => (None, Some(need(target)?)),
            ACL_TDT_QUEUE_ROUTE_QUERY_SRC_AND_DST => (Some(need(source)?), Some(need(target)?)),
            ACL_TDT_QUEUE_ROUTE_QUERY_ABNORMAL => return acl().route_lists.with(list, Vec::clear),
        };
        let matches = |&(from, to): &(u32, u32)| {
            source.is_none_or(|it| it == from) && target.is_none_or(|it| it == to)
        };
        let routes = acl().queues.routes().into_iter().filter(matches);
        let found = routes.map(|(from, to)| Route { from, to, is_bound: true });
        acl().route_lists.with(list, |list| *list = found.collect())
    })
}
