//! Events and notifies.

use std::sync::atomic::Ordering::Relaxed;

use super::call::{alias, call};
use super::types::*;
use crate::api::args::Out;
use crate::api::positive_timeout;
use crate::api::rt::stream::*;
use crate::error::{Result, ensure, error};
use crate::event::{Event, EventKind};
use crate::memory::ipc::SharedRecords;
use crate::model::Step;
use crate::runtime::runtime;

fn create(kind: EventKind) -> Result<usize> {
    runtime().create_event(kind, runtime().current()?.device)
}

fn create_shared(records: impl FnOnce() -> Result<SharedRecords>) -> Result<usize> {
    let device = runtime().current()?.device;
    runtime().events.add(|handle| Ok(Event::between_processes(handle, device, records()?)))
}

/// As `rtEventCreate`.
pub extern "C" fn aclrtCreateEvent(event: Out<aclrtEvent>) -> aclError {
    call(|| event.set_handle(|| create(EventKind::Event)))
}

/// As `rtEventCreateWithFlag`.
pub extern "C" fn aclrtCreateEventWithFlag(event: Out<aclrtEvent>, flags: u32) -> aclError {
    call(|| event.set_handle(|| create(kind_of(flags))))
}

/// Makes an event that counts as reached until it is first recorded. With `ACL_EVENT_IPC` other
/// processes can use it too.
pub extern "C" fn aclrtCreateEventExWithFlag(event: Out<aclrtEvent>, flags: u32) -> aclError {
    call(|| {
        let is_valid = flags == ACL_EVENT_IPC || flags & ACL_EVENT_IPC == 0;
        ensure!(is_valid, PARAM_INVALID, "ACL_EVENT_IPC goes with no other flag");
        event.set_handle(|| match flags {
            ACL_EVENT_IPC => create_shared(SharedRecords::new),
            _ => create(EventKind::Reusable),
        })
    })
}

/// Gives the bytes by which a process of the same user opens the event, while this one runs.
pub extern "C" fn aclrtIpcGetEventHandle(
    event: aclrtEvent,
    handle: Out<aclrtIpcEventHandle>,
) -> aclError {
    call(|| handle.cast().set([runtime().events.get(event)?.export()?, 0, 0, 0, 0, 0, 0, 0]))
}

pub extern "C" fn aclrtIpcOpenEventHandle(
    handle: aclrtIpcEventHandle,
    event: Out<aclrtEvent>,
) -> aclError {
    let handle = u64::from_ne_bytes(std::array::from_fn(|at| handle.reserved[at].to_ne_bytes()[0]));
    call(|| event.set_handle(|| create_shared(|| SharedRecords::import(handle))))
}

alias!(aclrtDestroyEvent(event: aclrtEvent) => rtEventDestroy);
alias!(aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) => rtEventRecord);

/// Adds a step that ties a captured model to streams outside it.
fn add_external(
    stream: aclrtStream,
    event: aclrtEvent,
    step: fn(std::sync::Arc<Event>) -> Step,
) -> Result<()> {
    let (stream, event) = (runtime().own_stream(stream)?, runtime().events.get(event)?);
    ensure!(stream.is_capturing(), STREAM_NOT_CAPTURED, "the stream is not being captured");
    let is_reusable = event.kind == EventKind::Reusable;
    ensure!(is_reusable, PARAM_INVALID, "the event must be from aclrtCreateEventExWithFlag");
    stream.add(step(event))
}

/// With `ACL_EVENT_RECORD_EXTERNAL`, during a capture: each `aclmdlRIExecuteAsync` of the model
/// records the event anew, and it is reached when the run comes here.
pub extern "C" fn aclrtRecordEventWithFlag(
    event: aclrtEvent,
    stream: aclrtStream,
    flag: u32,
) -> aclError {
    match flag {
        ACL_EVENT_RECORD_DEFAULT => aclrtRecordEvent(event, stream),
        ACL_EVENT_RECORD_EXTERNAL => call(|| add_external(stream, event, Step::ExternalRecord)),
        _ => call(|| Err(error!(INVALID_PARAM, "the flag is {flag}; it must be 0 or 1"))),
    }
}

alias!(aclrtResetEvent(event: aclrtEvent, stream: aclrtStream) => rtEventReset);
alias!(aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) => rtStreamWaitEvent);

/// The same, with a limit unless that is 0. With `ACL_EVENT_WAIT_EXTERNAL`, during a capture: each
/// run waits for the record that was the latest at its `aclmdlRIExecuteAsync`.
pub extern "C" fn aclrtStreamWaitEventWithFlag(
    stream: aclrtStream,
    event: aclrtEvent,
    seconds: u32,
    flag: u32,
) -> aclError {
    call(|| match (flag, seconds) {
        (ACL_EVENT_WAIT_DEFAULT, _) => wait_event(stream, event, Some(u64::from(seconds) * 1000)),
        (ACL_EVENT_WAIT_EXTERNAL, 0) => add_external(stream, event, Step::ExternalWait),
        _ => Err(error!(INVALID_PARAM, "the flag must be 0, or 1 with a timeout of 0")),
    })
}

alias!(aclrtSynchronizeEvent(event: aclrtEvent) => rtEventSynchronize);

/// The same, for at most `timeout_ms`; -1 is no limit.
pub extern "C" fn aclrtSynchronizeEventWithTimeout(event: aclrtEvent, timeout_ms: i32) -> aclError {
    call(|| {
        runtime().event_outside_capture(event.addr())?.synchronize(positive_timeout(timeout_ms)?)
    })
}

/// Tells whether the latest record has been reached.
pub extern "C" fn aclrtQueryEventStatus(
    event: aclrtEvent,
    status: Out<aclrtEventRecordedStatus>,
) -> aclError {
    use aclrtEventRecordedStatus::*;
    call(|| {
        status.set(match runtime().event_outside_capture(event.addr())?.is_complete() {
            true => ACL_EVENT_RECORDED_STATUS_COMPLETE,
            false => ACL_EVENT_RECORDED_STATUS_NOT_READY,
        })
    })
}

/// An older form of the same.
pub extern "C" fn aclrtQueryEvent(event: aclrtEvent, status: Out<aclrtEventStatus>) -> aclError {
    use aclrtEventStatus::*;
    call(|| {
        let is_complete = runtime().event_outside_capture(event.addr())?.is_complete();
        status.set(if is_complete { ACL_EVENT_STATUS_COMPLETE } else { ACL_EVENT_STATUS_NOT_READY })
    })
}

/// Tells whether all waits of plain streams for the event have ended.
pub extern "C" fn aclrtQueryEventWaitStatus(
    event: aclrtEvent,
    status: Out<aclrtEventWaitStatus>,
) -> aclError {
    use aclrtEventWaitStatus::*;
    call(|| {
        let event = runtime().events.get(event)?;
        event.check_local("be asked for its waits")?;
        status.set(match event.waits.load(Relaxed) {
            0 => ACL_EVENT_WAIT_STATUS_COMPLETE,
            _ => ACL_EVENT_WAIT_STATUS_NOT_READY,
        })
    })
}

/// As `rtEventElapsedTime`.
pub extern "C" fn aclrtEventElapsedTime(
    ms: Out<f32>,
    start: aclrtEvent,
    end: aclrtEvent,
) -> aclError {
    call(|| ms.set(elapsed_ms(start, end)?))
}

/// Gives the time at which the latest record was reached, in microseconds of `CLOCK_MONOTONIC`.
pub extern "C" fn aclrtEventGetTimestamp(event: aclrtEvent, microseconds: Out<u64>) -> aclError {
    call(|| microseconds.set(time_of(event)? / 1000))
}

/// As `rtNotifyCreate`, on this thread's device. The flags have no effect.
pub extern "C" fn aclrtCreateNotify(notify: Out<aclrtNotify>, _flags: u64) -> aclError {
    call(|| notify.set_handle(|| create(EventKind::Notify)))
}

alias!(aclrtDestroyNotify(notify: aclrtNotify) => rtNotifyDestroy);
alias!(aclrtRecordNotify(notify: aclrtNotify, stream: aclrtStream) => rtNotifyRecord);

/// As `rtNotifyWait`, with a limit of its own unless that is 0.
pub extern "C" fn aclrtWaitAndResetNotify(
    notify: aclrtNotify,
    stream: aclrtStream,
    seconds: u32,
) -> aclError {
    let timeout_ms = (seconds != 0).then_some(u64::from(seconds) * 1000);
    call(|| add(stream, Step::Wait(runtime().notifies.get(notify)?, timeout_ms)))
}
