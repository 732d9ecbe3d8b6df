//! The profiler: when each task of the chosen devices started and ended, as Chrome trace events.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, ptr};

use cann::{
    MSPROF_MODULE_RUNTIME, MSPROF_REPORTER_INIT, MSPROF_REPORTER_REPORT, MSPROF_REPORTER_UNINIT,
    MsprofReporterCallback, ReporterData,
};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use support::fork::PerProcess;

use crate::clock::now;
use crate::error::{Result, ensure, error, log};
use crate::memory::ArenaBuffer;
use crate::queue::Queue;
use crate::settings::MAX_PROFILE_RECORDS;
use crate::{lock, thread};

#[derive(Default)]
pub struct Profiler {
    /// A bit for each device that is profiled.
    devices: AtomicU64,
    pub reporter: Mutex<MsprofReporterCallback>,
    /// The file that the program has asked for, besides the one that the environment sets.
    pub file: Mutex<Option<PathBuf>>,
    records: Mutex<Records>,
}

pub static PROFILER: PerProcess<Profiler> = PerProcess::new();

#[derive(Default)]
struct Records {
    /// The device and the event, of every profile so far.
    events: Vec<(u32, Box<RawValue>)>,
    /// How many of them the reporter has had.
    reported: usize,
    dropped: usize,
}

#[inline]
pub fn is_on(device: u32) -> bool {
    PROFILER.devices.load(Relaxed) >> device & 1 != 0
}

/// Runs `work`, and leaves its start and end at `times` unless that is 0.
///
/// # Safety
/// `times` is 0 or the address of two words.
#[inline]
pub unsafe fn timed<R>(times: usize, work: impl FnOnce() -> R) -> R {
    let start = (times != 0).then(now);
    let result = work();
    // SAFETY: by the contract.
    start.inspect(|&start| unsafe { (times as *mut [u64; 2]).write([start, now()]) });
    result
}

pub fn record(name: &str, queue: &Queue, task: u32, times: &ArenaBuffer) {
    // SAFETY: the buffer has two words, and its task has ended.
    let [start, end] = unsafe { (times.address as *const [u64; 2]).read() };
    if start == 0 {
        return;
    }
    add(name, [start, end], queue.device, queue.id, json!({"task": task}));
}

/// Adds a span of time that this thread has marked, if any device is profiled.
pub fn mark(name: &str, times: [u64; 2]) {
    let devices = PROFILER.devices.load(Relaxed);
    if devices != 0 {
        add(name, times, devices.trailing_zeros(), thread::id(), json!({"host": true}));
    }
}

fn add(name: &str, [start, end]: [u64; 2], device: u32, row: u32, args: serde_json::Value) {
    let (ts, dur) = (start as f64 / 1e3, end.saturating_sub(start) as f64 / 1e3);
    let event = json!({
        "name": name, "ph": "X", "ts": ts, "dur": dur, "pid": device, "tid": row, "args": args
    });
    let mut records = lock(&PROFILER.records);
    match records.events.len() < MAX_PROFILE_RECORDS {
        true => records.events.extend(to_raw_value(&event).map(|event| (device, event))),
        false => records.dropped += 1,
    }
}

fn report(kind: u32, data: *mut c_void, bytes: usize) {
    let reporter = *lock(&PROFILER.reporter);
    // SAFETY: the user vouched for the callback.
    reporter.map(|reporter| unsafe { reporter(MSPROF_MODULE_RUNTIME, kind, data, bytes as u32) });
}

/// `devices` has a bit for each.
pub fn start(devices: u64) {
    if PROFILER.devices.fetch_or(devices, Relaxed) == 0 {
        report(MSPROF_REPORTER_INIT, ptr::null_mut(), 0);
    }
}

/// Hands over the tasks that have ended: to the reporter, and to the files that are set.
pub fn stop(devices: u64) -> Result<()> {
    let before = PROFILER.devices.fetch_and(!devices, Relaxed);
    ensure!(before & devices != 0, PROFILING_ERROR, "the profiler has not been started there");
    let path = env::var_os("DISTWORKER_CPU_PROFILE").filter(|path| !path.is_empty());
    let paths = path.map(PathBuf::from).into_iter().chain(lock(&PROFILER.file).clone());
    let paths: Vec<_> = paths.collect();
    let mut records = lock(&PROFILER.records);
    let new = records.events[records.reported..].to_vec();
    // A file has every profile of the process.
    records.events.truncate(if paths.is_empty() { 0 } else { usize::MAX });
    records.reported = records.events.len();
    let all: Vec<_> = records.events.iter().map(|(_, event)| event).collect();
    let trace = serde_json::to_vec(&BTreeMap::from([("traceEvents", all)])).unwrap_or_default();
    let dropped = std::mem::take(&mut records.dropped);
    drop(records);
    if dropped != 0 {
        log(format_args!("the profile lacks {dropped} tasks; its limit is {MAX_PROFILE_RECORDS}"));
    }
    for (device, event) in new {
        let mut event = event.to_string();
        let (data, length) = (event.as_mut_ptr(), event.len());
        let mut data =
            ReporterData { tag: [0; 32], deviceId: device as i32, dataLen: length, data };
        data.tag.iter_mut().zip(b"chrome_trace_event").for_each(|(to, from)| *to = *from as _);
        report(MSPROF_REPORTER_REPORT, ptr::from_mut(&mut data).cast(), size_of::<ReporterData>());
    }
    if before & !devices == 0 {
        report(MSPROF_REPORTER_UNINIT, ptr::null_mut(), 0);
    }
    paths.iter().try_for_each(|path| {
        fs::write(path, &trace)
            .map_err(|cause| error!(FILE_WRITE, "cannot write the profile {path:?}: {cause}"))
    })
}

/// Stops what still runs, and forgets the file that the program has asked for.
pub fn finish() -> Result<()> {
    let stopped = if PROFILER.devices.load(Relaxed) == 0 { Ok(()) } else { stop(u64::MAX) };
    *lock(&PROFILER.file) = None;
    if env::var_os("DISTWORKER_CPU_PROFILE").is_none() {
        *lock(&PROFILER.records) = Records::default();
    }
    stopped
}
