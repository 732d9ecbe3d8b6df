//! The profiler, and the marks that a program adds to its profile.

use std::ffi::{OsStr, c_char, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::call::{acl, call, call_for_handle};
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::rt::device::device_bits;
use crate::clock::now;
use crate::error::{Result, ensure, error};
use crate::handles::{of_serial, serial};
use crate::profiler::{self, PROFILER};
use crate::runtime::{OpenRange, runtime};
use crate::settings::{MAX_DEVICES, MAX_NAME_BYTES};
use crate::task::Work;
use crate::{lock, thread};

fn bytes_of(text: &In<c_char>, length: usize, what: &str) -> Result<Vec<u8>> {
    let fits = (1..=MAX_NAME_BYTES).contains(&length);
    ensure!(fits, INVALID_PARAM, "{what} has 1 to {MAX_NAME_BYTES} bytes, not {length}");
    let mut bytes: Vec<u8> = text.cast().read_all(length, what)?;
    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(length));
    Ok(bytes)
}

fn check_initialised() -> Result<()> {
    ensure!(lock(&PROFILER.file).is_some(), PROF_NOT_RUN, "aclprofInit has not been called");
    Ok(())
}

/// Makes the directory. Each `aclprofStop` writes `PROF_<process id>.json` there, for Perfetto.
pub extern "C" fn aclprofInit(directory: In<c_char>, length: usize) -> aclError {
    call(|| {
        let directory = bytes_of(&directory, length, "the path")?;
        let (directory, mut file) =
            (Path::new(OsStr::from_bytes(&directory)), lock(&PROFILER.file));
        ensure!(file.is_none(), PROF_ALREADY_RUN, "it has been called already");
        let made = fs::create_dir_all(directory).and_then(|()| fs::canonicalize(directory));
        let made =
            made.map_err(|cause| error!(INVALID_FILE, "cannot make {directory:?}: {cause}"))?;
        *file = Some(made.join(format!("PROF_{}.json", std::process::id())));
        Ok(())
    })
}

/// Stops the profiler if it still runs, and undoes `aclprofInit`.
pub extern "C" fn aclprofFinalize() -> aclError {
    call(|| check_initialised().and_then(|()| profiler::finish()))
}

/// Every task of those devices is timed. The metrics, events and types have no effect.
pub extern "C" fn aclprofCreateConfig(
    devices: Out<u32>,
    count: u32,
    _metrics: u32,
    _events: *mut aclprofAicoreEvents,
    _types: u64,
) -> *mut aclprofConfig {
    call_for_handle(|| {
        let fits = count as usize <= MAX_DEVICES;
        ensure!(
            fits,
            INVALID_PARAM,
            "the number of devices is {count}; the limit is {MAX_DEVICES}"
        );
        acl().profile_configs.add(|_| device_bits(count.into(), devices.input()))
    })
}

pub extern "C" fn aclprofDestroyConfig(config: *const aclprofConfig) -> aclError {
    call(|| acl().profile_configs.remove(config).map(drop))
}

/// Checks the value. These options tune the sampling of hardware, and have no effect.
pub extern "C" fn aclprofSetConfig(
    _option: Enum<aclprofConfigType>,
    value: In<c_char>,
    length: usize,
) -> aclError {
    call(|| bytes_of(&value, length, "the value").map(drop))
}

/// As `rtProfilerStart`.
pub extern "C" fn aclprofStart(config: *const aclprofConfig) -> aclError {
    call(|| {
        check_initialised()?;
        acl().profile_configs.get(config).map(|it| profiler::start(*it))
    })
}

/// As `rtProfilerStop`.
pub extern "C" fn aclprofStop(config: *const aclprofConfig) -> aclError {
    call(|| profiler::stop(*acl().profile_configs.get(config)?))
}

/// A stamp has the message for marks and ranges.
pub extern "C" fn aclprofCreateStamp() -> *mut c_void {
    call_for_handle(|| acl().stamps.add_default())
}

pub extern "C" fn aclprofDestroyStamp(stamp: *mut c_void) {
    call(|| acl().stamps.remove(stamp).map(drop));
}

pub extern "C" fn aclprofSetStampTraceMessage(
    stamp: *mut c_void,
    message: In<c_char>,
    length: u32,
) -> aclError {
    call(|| {
        let message = bytes_of(&message, length as usize, "the message")?;
        acl().stamps.with(stamp, |it| *it = String::from_utf8_lossy(&message).into())
    })
}

fn open(stamp: *mut c_void) -> Result<OpenRange> {
    acl().stamps.with(stamp, |message| (message.clone(), now()))
}

fn close((name, start): &OpenRange) {
    profiler::mark(name, [*start, now()]);
}

/// Marks this moment in the profile.
pub extern "C" fn aclprofMark(stamp: *mut c_void) -> aclError {
    call(|| open(stamp).map(|range| close(&range)))
}

/// Begins a range of time, which this thread's matching `aclprofPop` ends.
pub extern "C" fn aclprofPush(stamp: *mut c_void) -> aclError {
    call(|| {
        open(stamp).map(|range| lock(&acl().pushed).entry(thread::id()).or_default().push(range))
    })
}

pub extern "C" fn aclprofPop() -> aclError {
    call(|| {
        let mut pushed = lock(&acl().pushed);
        let range = pushed.get_mut(&thread::id()).and_then(Vec::pop);
        pushed.retain(|_, ranges| !ranges.is_empty());
        range
            .map(|it| close(&it))
            .ok_or_else(|| error!(INVALID_PARAM, "this thread has pushed no range"))
    })
}

/// Begins a range of time that any thread can end.
pub extern "C" fn aclprofRangeStart(stamp: *mut c_void, id: Out<u32>) -> aclError {
    call(|| id.set_with(|| acl().ranges.add(|_| open(stamp)).map(serial)))
}

pub extern "C" fn aclprofRangeStop(id: u32) -> aclError {
    call(|| acl().ranges.remove(of_serial(id)).map(|range| close(&range)))
}

pub extern "C" fn aclprofCreateStepInfo() -> *mut aclprofStepInfo {
    call_for_handle(|| acl().step_infos.add_default())
}

pub extern "C" fn aclprofDestroyStepInfo(info: *mut aclprofStepInfo) {
    call(|| acl().step_infos.remove(info).map(drop));
}

/// Adds a task that shows in a profile as `step N start` or `step N end`, counting from 1.
pub extern "C" fn aclprofGetStepTimestamp(
    info: *mut aclprofStepInfo,
    tag: Enum<aclprofStepTag>,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        let is_start = tag.get()? == aclprofStepTag::ACL_STEP_START;
        let (info, stream) = (acl().step_infos.get(info)?, runtime().own_stream(stream)?);
        *lock(&info) += u64::from(is_start);
        let name = format!("step {} {}", lock(&info), if is_start { "start" } else { "end" });
        stream.run(Work::Marker(name.into()))
    })
}
