//! Streams, events and notifies.

use std::sync::atomic::Ordering::Relaxed;

use cann::*;

use super::Out;
use crate::api::{guard, positive_timeout};
use crate::error::{Result, error};
use crate::event::EventKind;
use crate::model::Step;
use crate::runtime::{runtime, start};
use crate::settings::{self, settings};
use crate::stream::Options;
use crate::task::Work;

pub fn add(stream: rtStream_t, step: Step) -> Result<()> {
    runtime().own_stream(stream)?.add(step)
}

pub fn wait_event(stream: rtStream_t, event: rtEvent_t, timeout_ms: Option<u64>) -> Result<()> {
    let event = runtime().events.get(event)?;
    runtime().wait_event(&runtime().own_stream(stream)?, event, timeout_ms)
}

pub fn kind_of(flags: u32) -> EventKind {
    match flags {
        RT_EVENT_EXTERNAL => EventKind::External,
        _ if flags & RT_EVENT_WITH_FLAG != 0 => EventKind::SyncEvent,
        _ => EventKind::Event,
    }
}

/// When the latest record of `event` was reached, in nanoseconds.
pub fn time_of(event: rtEvent_t) -> Result<u64> {
    let reached = runtime().event_outside_capture(event.addr())?.reached()?;
    reached.ok_or_else(|| error!(EVENT_TIMESTAMP_INVALID, "a record has not been reached"))
}

pub fn elapsed_ms(start: rtEvent_t, end: rtEvent_t) -> Result<f32> {
    let span = time_of(end)?.checked_sub(time_of(start)?);
    let span = span.ok_or_else(|| error!(EVENT_TIMESTAMP_REVERSAL, "the end came first"))?;
    Ok((span as f64 / 1e6) as f32)
}

/// The priority has no effect.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamCreate(stream: Out<rtStream_t>, _priority: i32) -> rtError_t {
    guard(|| stream.set_handle(|| runtime().create_stream(Options::default())))
}

/// Flags other than `RT_STREAM_PERSISTENT` and `RT_STREAM_FORCE_COPY` have no effect.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamCreateWithFlags(
    stream: Out<rtStream_t>,
    _priority: i32,
    flags: u32,
) -> rtError_t {
    guard(|| stream.set_handle(|| runtime().create_stream(Options { flags, ..Options::default() })))
}

/// Waits for the stream's tasks, and destroys it.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamDestroy(stream: rtStream_t) -> rtError_t {
    guard(|| runtime().destroy_stream(stream.addr(), false))
}

/// Drops the stream's tasks, kills a kernel that is running, and destroys it.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamDestroyForce(stream: rtStream_t) -> rtError_t {
    guard(|| runtime().destroy_stream(stream.addr(), true))
}

/// Waits for the stream's tasks, and reports the first that failed since the last report.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSynchronize(stream: rtStream_t) -> rtError_t {
    guard(|| runtime().stream(stream)?.synchronize(None))
}

/// The same, for at most `timeout_ms`; -1 is no limit.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSynchronizeWithTimeout(stream: rtStream_t, timeout_ms: i32) -> rtError_t {
    guard(|| runtime().stream(stream)?.synchronize(positive_timeout(timeout_ms)?))
}

/// With 0, the default, tasks go on after a failure. With 1 they are dropped, and new ones refused,
/// until the stream has been synchronised. The mode is that of all streams of the context.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSetMode(stream: rtStream_t, mode: u64) -> rtError_t {
    guard(|| runtime().set_failure_mode(&*runtime().stream(stream)?, mode))
}

/// Gives the id by which `rtExceptionInfo` and profiles name the stream.
#[unsafe(no_mangle)]
pub extern "C" fn rtGetStreamId(stream: rtStream_t, id: Out<i32>) -> rtError_t {
    guard(|| id.set_with(|| Ok(runtime().stream(stream)?.queue.id as i32)))
}

/// Adds a task that shows in a profile as `marker ID`.
#[unsafe(no_mangle)]
pub extern "C" fn rtProfilerTrace(
    id: u64,
    _notify: bool,
    _flags: u32,
    stream: rtStream_t,
) -> rtError_t {
    guard(|| runtime().own_stream(stream)?.run(Work::Marker(format!("marker {id}").into())))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtEventCreate(event: Out<rtEvent_t>) -> rtError_t {
    guard(|| {
        event.set_handle(|| runtime().create_event(EventKind::Event, runtime().current()?.device))
    })
}

/// Flags other than `RT_EVENT_WITH_FLAG` and `RT_EVENT_EXTERNAL` have no effect.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventCreateWithFlag(event: Out<rtEvent_t>, flags: u32) -> rtError_t {
    guard(|| {
        event.set_handle(|| runtime().create_event(kind_of(flags), runtime().current()?.device))
    })
}

/// Waits that depend on a later record fail.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventDestroy(event: rtEvent_t) -> rtError_t {
    guard(|| runtime().events.remove(event).map(|event| event.destroy()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtEventRecord(event: rtEvent_t, stream: rtStream_t) -> rtError_t {
    guard(|| {
        let event = runtime().events.get(event)?;
        runtime().record_event(&*runtime().own_stream(stream)?, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtEventReset(event: rtEvent_t, stream: rtStream_t) -> rtError_t {
    guard(|| add(stream, Step::Reset(runtime().events.get(event)?)))
}

/// Makes the stream wait for the event's latest record. In a model an event is a flag, and this
/// waits until it is set.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamWaitEvent(stream: rtStream_t, event: rtEvent_t) -> rtError_t {
    guard(|| {
        let timeout_ms = Some(settings()?.event_timeout_ms.load(Relaxed));
        wait_event(stream, event, timeout_ms.filter(|&ms| ms != u64::MAX))
    })
}

/// Waits for the event's latest record on a plain stream, if it has one.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventSynchronize(event: rtEvent_t) -> rtError_t {
    guard(|| runtime().event_outside_capture(event.addr())?.synchronize(None))
}

/// Gives the milliseconds between two records that have been reached.
#[unsafe(no_mangle)]
pub extern "C" fn rtEventElapsedTime(ms: Out<f32>, start: rtEvent_t, end: rtEvent_t) -> rtError_t {
    guard(|| ms.set_with(|| elapsed_ms(start, end)))
}

/// Makes a flag that a record sets, and a wait waits for and clears.
#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyCreate(device: i32, notify: Out<rtNotify_t>) -> rtError_t {
    guard(|| {
        let device = settings::device(device)?;
        notify
            .set_handle(|| start().and_then(|_| runtime().create_event(EventKind::Notify, device)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyDestroy(notify: rtNotify_t) -> rtError_t {
    guard(|| runtime().notifies.remove(notify).map(|notify| notify.destroy()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyRecord(notify: rtNotify_t, stream: rtStream_t) -> rtError_t {
    guard(|| add(stream, Step::Record(runtime().notifies.get(notify)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn rtNotifyWait(notify: rtNotify_t, stream: rtStream_t) -> rtError_t {
    guard(|| add(stream, Step::Wait(runtime().notifies.get(notify)?, None)))
}
