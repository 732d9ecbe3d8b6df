//! Streams.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::call::{acl, alias, call, call_for_handle};
use super::types::aclrtStreamAttr::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::rt::stream::*;
use crate::error::{Result, ensure, error};
use crate::runtime::runtime;
use crate::stream::{Options, Stream};
use crate::{lock, thread};

/// The least urgent of the priorities, of which 0 is the most.
const LOWEST_PRIORITY: u32 = 7;

fn create(priority: u32, acl_flags: u32) -> Result<usize> {
    let flags = if acl_flags & ACL_STREAM_PERSISTENT == 0 { 0 } else { cann::RT_STREAM_PERSISTENT };
    let handle = runtime().create_stream(Options { flags, acl_flags })?;
    let stream = runtime().streams.get(handle)?;
    word(&stream, ACL_STREAM_ATTR_PRIORITY).store(priority.min(LOWEST_PRIORITY), Relaxed);
    Ok(handle)
}

/// Where an attribute other than the failure mode is kept.
fn word(stream: &Stream, attribute: aclrtStreamAttr) -> &AtomicU32 {
    &stream.attributes.words[attribute as usize - ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK as usize]
}

fn word_of(stream: aclrtStream, attribute: aclrtStreamAttr) -> Result<u32> {
    Ok(word(&*runtime().stream(stream)?, attribute).load(Relaxed))
}

/// As `rtStreamCreate`.
pub extern "C" fn aclrtCreateStream(stream: Out<aclrtStream>) -> aclError {
    call(|| stream.set_handle(|| create(0, 0)))
}

/// Of the `ACL_STREAM_` flags only `ACL_STREAM_PERSISTENT` has an effect, and the priority has none.
pub extern "C" fn aclrtCreateStreamWithConfig(
    stream: Out<aclrtStream>,
    priority: u32,
    flags: u32,
) -> aclError {
    call(|| stream.set_handle(|| create(priority, flags)))
}

pub extern "C" fn aclrtCreateStreamConfigHandle() -> *mut aclrtStreamConfigHandle {
    call_for_handle(|| {
        let workptr = std::ptr::null_mut();
        let config = aclrtStreamConfigHandle { workptr, workSize: 0, flag: 0, priority: 0 };
        Ok(acl().stream_configs.add(config))
    })
}

pub extern "C" fn aclrtDestroyStreamConfigHandle(config: *mut aclrtStreamConfigHandle) -> aclError {
    // SAFETY: these are the only structs that are added.
    call(|| unsafe { acl().stream_configs.remove(config, "stream config") })
}

/// Sets a field of `config`. The flags may have 4 bytes or 8.
pub extern "C" fn aclrtSetStreamConfigOpt(
    config: Out<aclrtStreamConfigHandle>,
    attribute: Enum<aclrtStreamConfigAttr>,
    value: In<c_void>,
    bytes: usize,
) -> aclError {
    use aclrtStreamConfigAttr::*;
    call(|| {
        let mut fields = config.input().read("the config")?;
        match attribute.get()? {
            ACL_RT_STREAM_WORK_ADDR_PTR => fields.workptr = value.read_sized(bytes)?,
            ACL_RT_STREAM_WORK_SIZE => fields.workSize = value.read_sized(bytes)?,
            ACL_RT_STREAM_FLAG if bytes == 4 => fields.flag = value.read_sized::<u32>(4)? as usize,
            ACL_RT_STREAM_FLAG => fields.flag = value.read_sized(bytes)?,
            ACL_RT_STREAM_PRIORITY => fields.priority = value.read_sized(bytes)?,
        }
        config.set(fields)
    })
}

/// As `aclrtCreateStreamWithConfig`.
pub extern "C" fn aclrtCreateStreamV2(
    stream: Out<aclrtStream>,
    config: In<aclrtStreamConfigHandle>,
) -> aclError {
    call(|| {
        stream.set_handle(|| {
            config.read("the config").and_then(|it| create(it.priority, it.flag as u32))
        })
    })
}

alias!(aclrtDestroyStream(stream: aclrtStream) => rtStreamDestroy);
alias!(aclrtDestroyStreamForce(stream: aclrtStream) => rtStreamDestroyForce);
alias!(aclrtSynchronizeStream(stream: aclrtStream) => rtStreamSynchronize);

alias!(aclrtSynchronizeStreamWithTimeout(stream: aclrtStream, timeout_ms: i32) => rtStreamSynchronizeWithTimeout);

/// Tells whether the stream's tasks have ended. A failure is left for the next synchronise.
pub extern "C" fn aclrtStreamQuery(
    stream: aclrtStream,
    status: Out<aclrtStreamStatus>,
) -> aclError {
    use aclrtStreamStatus::*;
    call(|| {
        let is_idle = runtime().stream(stream)?.is_idle()?;
        status.set(if is_idle { ACL_STREAM_STATUS_COMPLETE } else { ACL_STREAM_STATUS_NOT_READY })
    })
}

fn abort(stream: aclrtStream) -> Result<Arc<Stream>> {
    let stream = runtime().stream(stream)?;
    stream.check_not_capturing("be aborted")?;
    ensure!(!stream.is_bound(), STREAM_MODEL, "the stream is bound to a model");
    Stream::abort_all(std::slice::from_ref(&stream), None).map(|()| stream)
}

/// Drops the stream's tasks, kills a kernel that is running, and forgets a failure. A synchronise
/// that is under way gives `ACL_ERROR_RT_STREAM_ABORT`. The stream then takes tasks again.
pub extern "C" fn aclrtStreamAbort(stream: aclrtStream) -> aclError {
    call(|| abort(stream).map(drop))
}

/// The same, and the next synchronise gives that code too.
pub extern "C" fn aclrtStreamStop(stream: aclrtStream) -> aclError {
    call(|| {
        ensure!(!stream.is_null(), INVALID_PARAM, "the default stream cannot be stopped");
        abort(stream)
            .map(|stream| stream.queue.fail(error!(STREAM_ABORT, "the stream was stopped")))
    })
}

alias!(aclrtSetStreamFailureMode(stream: aclrtStream, mode: u64) => rtStreamSetMode);

/// As `rtGetStreamId`.
pub extern "C" fn aclrtStreamGetId(stream: aclrtStream, id: Out<i32>) -> aclError {
    call(|| id.set(runtime().stream(stream)?.queue.id as i32))
}

pub extern "C" fn aclrtStreamGetFlags(stream: aclrtStream, flags: Out<u32>) -> aclError {
    call(|| flags.set(runtime().stream(stream)?.options.acl_flags))
}

pub extern "C" fn aclrtStreamGetPriority(stream: aclrtStream, priority: Out<u32>) -> aclError {
    call(|| priority.set(word_of(stream, ACL_STREAM_ATTR_PRIORITY)?))
}

/// Gives 7 and 0. Either place may be NULL.
pub extern "C" fn aclrtDeviceGetStreamPriorityRange(
    least: Out<i32>,
    greatest: Out<i32>,
) -> aclError {
    least.set_if_wanted(LOWEST_PRIORITY as i32);
    greatest.set_if_wanted(0);
    ACL_SUCCESS
}

/// Only the failure mode has an effect. The others are kept for those who ask.
pub extern "C" fn aclrtSetStreamAttribute(
    stream: aclrtStream,
    attribute: Enum<aclrtStreamAttr>,
    value: Out<aclrtStreamAttrValue>,
) -> aclError {
    call(|| {
        let (stream, value) = (runtime().stream(stream)?, value.input());
        match attribute.get()? {
            ACL_STREAM_ATTR_FAILURE_MODE => {
                runtime().set_failure_mode(&stream, value.read_sized(8)?)
            }
            other => value.read_sized(4).map(|value| word(&stream, other).store(value, Relaxed)),
        }
    })
}

pub extern "C" fn aclrtGetStreamAttribute(
    stream: aclrtStream,
    attribute: Enum<aclrtStreamAttr>,
    value: Out<aclrtStreamAttrValue>,
) -> aclError {
    call(|| {
        let stream = runtime().stream(stream)?;
        match attribute.get()? {
            ACL_STREAM_ATTR_FAILURE_MODE => {
                value.cast::<u64>().set(stream.queue.stops_at_failure.load(Relaxed).into())
            }
            other => value.cast().set(word(&stream, other).load(Relaxed)),
        }
    })
}

/// It is only kept: kernels set the overflow flags whatever it is.
pub extern "C" fn aclrtSetStreamOverflowSwitch(stream: aclrtStream, is_on: u32) -> aclError {
    call(|| {
        ensure!(is_on <= 1, INVALID_PARAM, "the switch is {is_on}; it must be 0 or 1");
        let stream = runtime().stream(stream)?;
        word(&stream, ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK).store(is_on, Relaxed);
        Ok(())
    })
}

pub extern "C" fn aclrtGetStreamOverflowSwitch(stream: aclrtStream, is_on: Out<u32>) -> aclError {
    call(|| is_on.set(word_of(stream, ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK)?))
}

/// Has `callback` told of each stream after it is made and before it is destroyed. It must not use
/// streams. NULL removes the callback with that name.
pub extern "C" fn aclrtRegStreamStateCallback(
    name: In<c_char>,
    callback: aclrtStreamStateCallback,
    user: *mut c_void,
) -> aclError {
    use aclrtStreamState::*;
    call(|| {
        let (name, user) = (name.text("the name")?, user.expose_provenance());
        let mut watchers = lock(&runtime().stream_watchers);
        let Some(callback) = callback else {
            watchers.remove(name);
            return Ok(());
        };
        ensure!(!watchers.contains_key(name), PARAM_INVALID, "{name:?} is registered already");
        let watcher = move |stream: usize, is_new| {
            let state = match is_new {
                true => ACL_RT_STREAM_STATE_CREATE_POST,
                false => ACL_RT_STREAM_STATE_DESTROY_PRE,
            };
            // SAFETY: the user vouched for the callback.
            thread::in_callback(|| unsafe { callback(stream as _, state, user as _) });
        };
        watchers.insert(name.into(), Arc::new(watcher));
        Ok(())
    })
}
