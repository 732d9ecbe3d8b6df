//! Looking into a worker: counters, dumps and traces.

use std::ffi::{c_char, c_void};

use abi::{DistCounters, DistStatus, DistTextFn};

use super::boundary::{
    borrow, c_string, fill_sized, guard, nonzero, numbered, output, path, required, text,
    worker_type,
};
use crate::TraceFormat;
use crate::engine::Worker;

/// Fills the caller's `*counters`, whose `size` must be set. Fields that this library does not know
/// become zero.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_counters(
    worker: *mut Worker,
    counters: *mut DistCounters,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `size` bytes are written.
    guard(|| unsafe {
        let now = borrow(worker, "worker")?.inspector.counters()?;
        let filled = DistCounters {
            size: 0,
            submitted: now.submitted,
            running: now.running,
            succeeded: now.succeeded,
            failed: now.failed,
            cancelled: now.cancelled,
            retried: now.retried,
            respawned: now.respawned,
            arena_in_use: now.arena_in_use,
            arena_bytes: now.arena_bytes,
            staging_in_use: now.staging_in_use,
            results: now.results,
            result_bytes_in_use: now.result_bytes_in_use,
            bytes_to_devices: now.devices.bytes_in,
            bytes_from_devices: now.devices.bytes_out,
            device_transfers: now.devices.transfers,
            device_evictions: now.devices.evictions,
            device_bytes_in_use: now.devices.in_use,
        };
        fill_sized(counters, "counters", |to| *to = filled)
    })
}

/// Gives the process id of a chip or a sub worker. `*pid` is 0 after a failure.
///
/// Errors: `DIST_NOT_READY` while it has no process; `DIST_INVALID_ARGUMENT` for no such child.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_child_pid(
    worker: *mut Worker,
    worker_type: i32,
    worker_index: u32,
    pid: *mut i32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let out = output(pid, "pid", 0)?;
        *out = borrow(worker, "worker")?
            .inspector
            .child_pid(self::worker_type(worker_type)?, worker_index)?;
        Ok(())
    })
}

/// Says what is stuck and why: each running task with its worker and age, and each waiting task
/// with the task and the bytes it waits for. `sink` is called once, on this thread, with the text.
/// It waits for no task, so it works from a task or while other threads are blocked; but not from a
/// signal handler. The wording may change.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_dump(
    worker: *mut Worker,
    sink: DistTextFn,
    user: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live worker, and vouches for its sink.
    guard(|| unsafe {
        let (sink, text) =
            (required(sink, "sink")?, c_string(&borrow(worker, "worker")?.inspector.dump()?));
        sink(user, text.as_ptr(), text.count_bytes());
        Ok(())
    })
}

/// Drops any earlier trace, and traces the tasks submitted from now on. It keeps the first
/// `max_events` events (0 means 4194304; a task or a dependency is one) and counts those
/// it drops. `DISTWORKER_TRACE=PREFIX` in the environment traces a worker's whole life, and writes
/// `PREFIX.json`, `PREFIX.dot` and `PREFIX.txt` when it is destroyed.
///
/// Errors: `DIST_INVALID_ARGUMENT` past `DIST_MAX_TRACE_EVENTS`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_trace_start(
    worker: *mut Worker,
    max_events: usize,
) -> DistStatus {
    let max_events = nonzero(max_events);
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.inspector.trace_start(max_events))
}

/// Traces no further tasks. What was recorded is kept.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_trace_stop(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.inspector.trace_stop())
}

/// Writes what has been recorded so far to the file `path`, in the `DistTraceFormat` `format`.
/// Drain first to have every task in it. It may be called again, for another format.
///
/// Errors: `DIST_SYSTEM_ERROR` if the file cannot be written; `DIST_INVALID_ARGUMENT` if no trace
/// was started.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_trace_write(
    worker: *mut Worker,
    format: i32,
    path: *const c_char,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let all = [TraceFormat::Chrome, TraceFormat::Dot, TraceFormat::Summary];
        let format = numbered(&all, format, "format", "DistTraceFormat")?;
        borrow(worker, "worker")?.inspector.trace_write(format, self::path(text(path, "path")?))
    })
}
