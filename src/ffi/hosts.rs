//! The hosts of a worker, and where its data is kept.

use std::ffi::{c_char, c_void};
use std::slice;
use std::sync::Arc;

use abi::{DistBytesFn, DistCourier, DistHostInfo, DistPackFn, DistStatus};

use super::boundary::{borrow, fill_sized, guard, guard_out, numbered, with_sized};
use crate::engine::{Courier, Put, Worker};
use crate::error::{ensure, error};
use crate::{CallableId, Residence};

/// Gives the number of hosts of a started worker: 1 below level 4. `*count` is 0 after a failure.
///
/// Errors: `DIST_INVALID_ARGUMENT`; `DIST_WORKER_DIED` if a rank has been lost.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_num_hosts(worker: *mut Worker, count: *mut u32) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { guard_out(count, "count", 0, || borrow(worker, "worker")?.inspector.num_hosts()) }
}

/// Fills `info`, whose `size` the caller has set, with what host `host` has done. It asks the hosts.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also in a callback; `DIST_WORKER_DIED` if a rank has been lost.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_host_info(
    worker: *mut Worker,
    host: u32,
    info: *mut DistHostInfo,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `size` bytes are written.
    guard(|| unsafe {
        let all = borrow(worker, "worker")?.inspector.host_info()?;
        let none =
            || error!(InvalidArgument, "`host` is {host}, but the worker has {} hosts", all.len());
        let found = all.get(host as usize).ok_or_else(none)?;
        fill_sized(info, "info", |to| {
            let room = to.name.len() - 1;
            to.name[..room]
                .iter_mut()
                .zip(found.name.bytes())
                .for_each(|(to, byte)| *to = byte as c_char);
            (to.pid, to.tasks, to.running, to.respawned) =
                (found.pid, found.tasks, found.running, found.respawned);
            (to.bytes_sent, to.bytes_received, to.copy_bytes) =
                (found.bytes_sent, found.bytes_received, found.copy_bytes);
        })
    })
}

/// Says what the caller does between tasks with the `bytes` at `ptr`: `residence` is a
/// `DistResidence`. It matters only if the hosts are MPI ranks, and returns when the bytes are as
/// after a wait. It holds until it is changed or the buffer is given to `dist_worker_free`; other
/// memory has to be set to `DIST_RESIDENCE_HOME` before it is freed.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also in a callback; `DIST_WORKER_DIED` if a rank has been lost.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_residence(
    worker: *mut Worker,
    ptr: *const c_void,
    bytes: usize,
    residence: i32,
) -> DistStatus {
    guard(|| {
        let residence = numbered(&Residence::ALL, residence, "residence", "DistResidence")?;
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }?.waits.set_residence(ptr.cast(), bytes, residence)
    })
}

/// Says whether the hosts are MPI ranks, which share no addresses. It is known before
/// `dist_worker_init`. `*has_ranks` is false after a failure.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_has_ranks(
    worker: *mut Worker,
    has_ranks: *mut bool,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        guard_out(has_ranks, "has_ranks", false, || {
            Ok(borrow(worker, "worker")?.executors.has_copies())
        })
    }
}

struct Hooks {
    callable: CallableId,
    pack: DistPackFn,
    unpack: DistBytesFn,
    user: usize,
}

impl Courier for Hooks {
    fn callable(&self) -> CallableId {
        self.callable
    }

    fn pack(&self, params: &[u8], mut put: Put<'_>) {
        unsafe extern "C" fn relay(sink: *mut c_void, data: *const c_void, bytes: usize) {
            // SAFETY: the hook passes on the `sink` that it was given, and that many bytes.
            unsafe {
                let parcel =
                    if data.is_null() { &[] } else { slice::from_raw_parts(data.cast(), bytes) };
                (*sink.cast::<Put<'_>>())(parcel)
            }
        }
        let (user, start, sink) = (self.user as _, params.as_ptr().cast(), (&raw mut put).cast());
        // SAFETY: whoever set the hook vouched for it.
        self.pack.inspect(|pack| unsafe { pack(user, start, params.len(), Some(relay), sink) });
    }

    fn unpack(&self, parcel: &[u8]) {
        let (user, start) = (self.user as _, parcel.as_ptr().cast());
        // SAFETY: as above.
        self.unpack.inspect(|unpack| unsafe { unpack(user, start, parcel.len()) });
    }
}

/// Brings back from other ranks what tasks leave outside their arguments, such as a result whose
/// size is not known at submit. Every rank sets it, before `dist_worker_init`. `courier` is copied.
///
/// When one of its tasks has ended on another rank, however it did, `pack` is called in that rank's
/// process. Each parcel is given to `unpack` on the submitter's rank, in order, before the end is
/// heard of there. At levels 5 and 6 a rank in between calls `unpack`, and then `pack`. Both hold up
/// the rank's messages, may run on several threads at once, and must not call this library.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also after `dist_worker_init` or if the worker has a courier.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_courier(
    worker: *mut Worker,
    courier: *const DistCourier,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for the hooks.
    guard(|| unsafe {
        with_sized(courier, "courier", |from| {
            let DistCourier { callable_id, reserved, pack, unpack, user, .. } = *from;
            ensure!(reserved == 0, "`reserved` is not zero");
            ensure!(pack.is_some(), "`pack` is NULL");
            ensure!(unpack.is_some(), "`unpack` is NULL");
            let (callable, user) = (CallableId(callable_id), user.expose_provenance());
            borrow(worker, "worker")?.set_courier(Arc::new(Hooks { callable, pack, unpack, user }))
        })
    })
}
