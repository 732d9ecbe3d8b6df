//! The hosts of a worker, and where its data is kept.

use std::ffi::{c_char, c_void};

use super::boundary::{borrow, fill_sized, guard, output};
use super::types::{DistHostInfo, DistStatus};
use crate::Residence;
use crate::error::error;
use crate::worker::Worker;

/// Gives the number of hosts of a started worker: 1 below level 4. `*count` is 0 after a failure.
///
/// Errors: `DIST_INVALID_ARGUMENT`; `DIST_WORKER_DIED` if a rank has been lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_num_hosts(worker: *mut Worker, count: *mut u32) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let count = output(count, "count", 0)?;
        *count = borrow(worker, "worker")?.num_hosts()?;
        Ok(())
    })
}

/// Fills `info`, whose `size` the caller has set, with what host `host` has done. It asks the hosts.
///
/// Errors: `DIST_INVALID_ARGUMENT`, also in a callback; `DIST_WORKER_DIED` if a rank has been lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_host_info(
    worker: *mut Worker,
    host: u32,
    info: *mut DistHostInfo,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `size` bytes are written.
    guard(|| unsafe {
        let all = borrow(worker, "worker")?.host_info()?;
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
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_worker_set_residence(
    worker: *mut Worker,
    ptr: *const c_void,
    bytes: usize,
    residence: i32,
) -> DistStatus {
    guard(|| {
        let unknown =
            || error!(InvalidArgument, "`residence` is {residence}, which is no DistResidence");
        let residence = *Residence::ALL.get(residence as usize).ok_or_else(unknown)?;
        // SAFETY: the caller passes null or a live worker.
        unsafe { borrow(worker, "worker") }?.set_residence(ptr.cast(), bytes, residence)
    })
}
