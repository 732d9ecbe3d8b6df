//! Streams, events and notifies.

use std::sync::atomic::Ordering::Relaxed;

use cann::*;

use super::{guard, output, output_handle};
use crate::context::current;
use crate::event::{self, EVENTS, NOTIFIES, Sort};
use crate::fault::{Result, ensure, fault};
use crate::job::{Job, Work};
use crate::model::Step;
use crate::{engine, settings, stream};

pub(super) fn add(stream: rtStream_t, step: Step) -> Result<()> {
    stream::get_own(stream.addr())?.add(step)
}

/// The priority has no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtStreamCreate(stream: *mut rtStream_t, _priority: i32) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtStreamCreate", || unsafe { output_handle(stream, || stream::create(&current()?, 0)) })
}

/// Flags other than `RT_STREAM_PERSISTENT` and `RT_STREAM_FORCE_COPY` have no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtStreamCreateWithFlags(
    stream: *mut rtStream_t,
    _priority: i32,
    flags: u32,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtStreamCreateWithFlags", || unsafe {
        output_handle(stream, || stream::create(&current()?, flags))
    })
}

/// Waits for the stream's tasks, and destroys it.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamDestroy(stream: rtStream_t) -> rtError_t {
    guard("rtStreamDestroy", || stream::destroy(stream.addr(), false))
}

/// Drops the stream's tasks, kills a kernel that is running, and destroys it.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamDestroyForce(stream: rtStream_t) -> rtError_t {
    guard("rtStreamDestroyForce", || stream::destroy(stream.addr(), true))
}

/// Waits for the stream's tasks, and reports the first that failed since the last report.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSynchronize(stream: rtStream_t) -> rtError_t {
    guard("rtStreamSynchronize", || stream::get(stream.addr())?.synchronize(None))
}

/// The same, for at most `timeout_ms`; -1 is no limit.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSynchronizeWithTimeout(stream: rtStream_t, timeout_ms: i32) -> rtError_t {
    guard("rtStreamSynchronizeWithTimeout", || {
        ensure!(timeout_ms > 0 || timeout_ms == -1, PARAM_INVALID, "the timeout is {timeout_ms}");
        stream::get(stream.addr())?.synchronize(timeout_ms.try_into().ok())
    })
}

/// With 0, the default, tasks go on after a failure. With 1 they are dropped, and new ones refused,
/// until the stream has been synchronised.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSetMode(stream: rtStream_t, mode: u64) -> rtError_t {
    guard("rtStreamSetMode", || {
        ensure!(mode <= 1, PARAM_INVALID, "the failure mode is {mode}; it must be 0 or 1");
        let stream = stream::get(stream.addr())?;
        ensure!(!stream.is_bound(), STREAM_MODEL, "a model always stops at a failure");
        stream.lane.stops_at_failure.store(mode == 1, Relaxed);
        stream.lane.unchain();
        Ok(())
    })
}

/// Gives the id by which `rtExceptionInfo` and profiles name the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtGetStreamId(stream: rtStream_t, id: *mut i32) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtGetStreamId", || unsafe {
        output(id, || Ok(stream::get(stream.addr())?.lane.id as i32))
    })
}

/// Adds a task that shows in a profile as `marker ID`.
#[unsafe(no_mangle)]
pub extern "C" fn rtProfilerTrace(
    id: u64,
    _notify: bool,
    _flags: u32,
    stream: rtStream_t,
) -> rtError_t {
    guard("rtProfilerTrace", || add(stream, Step::Job(Job::new(Work::Marker(id)))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtEventCreate(event: *mut rtEvent_t) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtEventCreate", || unsafe {
        output_handle(event, || event::create(Sort::Event, current()?.device))
    })
}

/// Flags other than `RT_EVENT_WITH_FLAG` have no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtEventCreateWithFlag(event: *mut rtEvent_t, flags: u32) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtEventCreateWithFlag", || unsafe {
        let sort = if flags & RT_EVENT_WITH_FLAG == 0 { Sort::Event } else { Sort::SyncEvent };
        output_handle(event, || event::create(sort, current()?.device))
    })
}

/// Waits that depend on a later record fail.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventDestroy(event: rtEvent_t) -> rtError_t {
    guard("rtEventDestroy", || EVENTS.remove(event.addr()).map(|event| event.destroy()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtEventRecord(event: rtEvent_t, stream: rtStream_t) -> rtError_t {
    guard("rtEventRecord", || add(stream, Step::Record(EVENTS.get(event.addr())?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtEventReset(event: rtEvent_t, stream: rtStream_t) -> rtError_t {
    guard("rtEventReset", || add(stream, Step::Reset(EVENTS.get(event.addr())?)))
}

/// Makes the stream wait for the event's latest record. In a model an event is a flag, and this
/// waits until it is set.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamWaitEvent(stream: rtStream_t, event: rtEvent_t) -> rtError_t {
    guard("rtStreamWaitEvent", || add(stream, Step::Wait(EVENTS.get(event.addr())?)))
}

/// Waits for the event's latest record on a plain stream, if it has one.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventSynchronize(event: rtEvent_t) -> rtError_t {
    guard("rtEventSynchronize", || EVENTS.get(event.addr())?.synchronize())
}

/// Gives the milliseconds between two records that have been reached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtEventElapsedTime(
    ms: *mut f32,
    start: rtEvent_t,
    end: rtEvent_t,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtEventElapsedTime", || unsafe {
        let time = |event: rtEvent_t| {
            let reached = EVENTS.get(event.addr())?.reached()?;
            reached.ok_or_else(|| fault!(EVENT_TIMESTAMP_INVALID, "a record has not been reached"))
        };
        let span = time(end)?.checked_duration_since(time(start)?);
        let span = span.ok_or_else(|| fault!(EVENT_TIMESTAMP_REVERSAL, "the end came first"))?;
        output(ms, || Ok(span.as_secs_f32() * 1e3))
    })
}

/// Makes a flag that a record sets, and a wait waits for and clears.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtNotifyCreate(device: i32, notify: *mut rtNotify_t) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard("rtNotifyCreate", || unsafe {
        let device = settings::device(device.into())?;
        output_handle(notify, || engine::start().and_then(|_| event::create(Sort::Notify, device)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyDestroy(notify: rtNotify_t) -> rtError_t {
    guard("rtNotifyDestroy", || NOTIFIES.remove(notify.addr()).map(|notify| notify.destroy()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyRecord(notify: rtNotify_t, stream: rtStream_t) -> rtError_t {
    guard("rtNotifyRecord", || add(stream, Step::Record(NOTIFIES.get(notify.addr())?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyWait(notify: rtNotify_t, stream: rtStream_t) -> rtError_t {
    guard("rtNotifyWait", || add(stream, Step::Wait(NOTIFIES.get(notify.addr())?)))
}
