//! Functions of the host as tasks, and the callback for failures.

use std::ffi::c_void;
use std::mem;
use std::sync::Arc;

use cann::rtExceptionInfo;

use super::call::{call, call_or};
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::positive_timeout;
use crate::api::rt::kernel::rtSetTaskFailCallback;
use crate::error::{Result, ensure, error};
use crate::host_task::HostTask;
use crate::lock;
use crate::report::Callback;
use crate::runtime::runtime;

fn bound(function: aclrtCallback, user: *mut c_void) -> Result<Callback> {
    let function = function.ok_or_else(|| error!(INVALID_PARAM, "the function is null"))?;
    let user = user.expose_provenance();
    // SAFETY: the user vouched for the function, on any thread.
    Ok(Arc::new(move || unsafe { function(user as *mut c_void) }))
}

/// Adds a task that calls `function` on a thread that serves only this stream. It must not use
/// streams.
pub extern "C" fn aclrtLaunchHostFunc(
    stream: aclrtStream,
    function: aclrtHostFunc,
    user: *mut c_void,
) -> aclError {
    call(|| {
        let callback = bound(function, user)?;
        let task = HostTask::new("host function", Vec::new(), move |_| {
            callback();
            Ok(())
        });
        runtime().own_stream(stream)?.run_on_host(task)
    })
}

/// Has the stream's callbacks run by `thread`, a `pthread_t`, when it calls `aclrtProcessReport`.
pub extern "C" fn aclrtSubscribeReport(thread: u64, stream: aclrtStream) -> aclError {
    call(|| runtime().subscribe(&*runtime().stream(stream)?, thread))
}

pub extern "C" fn aclrtUnSubscribeReport(thread: u64, stream: aclrtStream) -> aclError {
    call(|| {
        let stream = runtime().stream(stream)?;
        let own = lock(&stream.attributes.subscriber).as_ref().map(|(own, _)| *own);
        ensure!(own == Some(thread), STREAM_SUBSCRIBE, "that thread has not subscribed to it");
        runtime().unsubscribe(&stream);
        Ok(())
    })
}

/// Adds a task that hands `function` to the stream's subscriber. With `ACL_CALLBACK_BLOCK` the stream
/// waits until it has run. It must not use streams.
pub extern "C" fn aclrtLaunchCallback(
    function: aclrtCallback,
    user: *mut c_void,
    blocking: Enum<aclrtCallbackBlockType>,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        let blocks = blocking.get()? == aclrtCallbackBlockType::ACL_CALLBACK_BLOCK;
        let stream = runtime().own_stream(stream)?;
        let subscriber = lock(&stream.attributes.subscriber).clone();
        let (_, subscriber) = subscriber
            .ok_or_else(|| error!(STREAM_NO_CB_REG, "no thread has subscribed to the stream"))?;
        stream.run_on_host(subscriber.task(bound(function, user)?, blocks))
    })
}

/// Runs this thread's next callback, or gives `ACL_ERROR_RT_REPORT_TIMEOUT`; -1 is no limit.
pub extern "C" fn aclrtProcessReport(timeout_ms: i32) -> aclError {
    call(|| {
        // SAFETY: the call has no preconditions.
        let subscriber = runtime().subscriber(unsafe { libc::pthread_self() });
        let unknown = || error!(THREAD_SUBSCRIBE, "this thread has subscribed to no stream");
        subscriber.ok_or_else(unknown)?.process(positive_timeout(timeout_ms)?)
    })
}

/// As `rtSetTaskFailCallback`, whose place it takes.
pub extern "C" fn aclrtSetExceptionInfoCallback(callback: aclrtExceptionInfoCallback) -> aclError {
    // SAFETY: the two types differ only in the name of the struct.
    rtSetTaskFailCallback(unsafe {
        mem::transmute::<aclrtExceptionInfoCallback, cann::rtTaskFailCallback>(callback)
    }) as aclError
}

fn exception(info: &In<aclrtExceptionInfo>) -> Result<rtExceptionInfo> {
    info.cast().read("the info")
}

/// This and the next four give `UINT32_MAX` for NULL.
pub extern "C" fn aclrtGetTaskIdFromExceptionInfo(info: In<aclrtExceptionInfo>) -> u32 {
    call_or(u32::MAX, || Ok(exception(&info)?.taskid))
}

pub extern "C" fn aclrtGetStreamIdFromExceptionInfo(info: In<aclrtExceptionInfo>) -> u32 {
    call_or(u32::MAX, || Ok(exception(&info)?.streamid))
}

pub extern "C" fn aclrtGetThreadIdFromExceptionInfo(info: In<aclrtExceptionInfo>) -> u32 {
    call_or(u32::MAX, || Ok(exception(&info)?.tid))
}

pub extern "C" fn aclrtGetDeviceIdFromExceptionInfo(info: In<aclrtExceptionInfo>) -> u32 {
    call_or(u32::MAX, || Ok(exception(&info)?.deviceid))
}

pub extern "C" fn aclrtGetErrorCodeFromExceptionInfo(info: In<aclrtExceptionInfo>) -> u32 {
    call_or(u32::MAX, || Ok(exception(&info)?.retcode))
}

/// Gives a copy of the kernel's arguments, which is valid until the callback returns.
pub extern "C" fn aclrtGetArgsFromExceptionInfo(
    info: In<aclrtExceptionInfo>,
    args: Out<*mut c_void>,
    bytes: Out<u32>,
) -> aclError {
    call(|| exception(&info).and_then(|it| args.set(it.argAddr).and(bytes.set(it.argsize))))
}
