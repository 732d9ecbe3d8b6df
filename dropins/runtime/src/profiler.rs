//! The profiler: when each task of the chosen devices started and ended, as Chrome trace events.

use std::ffi::c_void;
use std::fmt::Write;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, ptr};

use cann::{
    MSPROF_MODULE_RUNTIME, MSPROF_REPORTER_INIT, MSPROF_REPORTER_REPORT, MSPROF_REPORTER_UNINIT,
    MsprofReporterCallback, ReporterData,
};

use crate::fault::{Result, ensure, fault, log};
use crate::fresh::Fresh;
use crate::lane::Lane;
use crate::lock;
use crate::memory::Shared;
use crate::settings::MAX_PROFILE_RECORDS;

/// A bit for each device that is profiled.
static DEVICES: Fresh<AtomicU64> = Fresh::new();
pub static REPORTER: Fresh<Mutex<MsprofReporterCallback>> = Fresh::new();

#[derive(Default)]
struct Records {
    /// The device and the event, of every profile so far.
    events: Vec<(u32, String)>,
    /// How many of them the reporter has had.
    reported: usize,
    dropped: usize,
}

static RECORDS: Fresh<Mutex<Records>> = Fresh::new();

#[inline]
pub fn is_on(device: u32) -> bool {
    DEVICES.load(Relaxed) >> device & 1 != 0
}

/// Nanoseconds on a clock that all processes share.
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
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

pub fn record(name: &str, lane: &Lane, task: u32, times: &Shared) {
    // SAFETY: the buffer has two words, and its task has ended.
    let [start, end] = unsafe { (times.address as *const [u64; 2]).read() };
    if start == 0 {
        return;
    }
    let name = name.chars().fold(String::new(), |mut text, letter| {
        let _ = match letter {
            '"' | '\\' | ..' ' => write!(text, "\\u{:04x}", letter as u32),
            _ => text.write_char(letter),
        };
        text
    });
    let (ts, dur) = (start as f64 / 1e3, end.saturating_sub(start) as f64 / 1e3);
    let Lane { id, device, .. } = lane;
    let event = format!(
        r#"{{"name":"{name}","ph":"X","ts":{ts:.3},"dur":{dur:.3},"pid":{device},"tid":{id},"args":{{"task":{task}}}}}"#
    );
    let mut records = lock(&RECORDS);
    match records.events.len() < MAX_PROFILE_RECORDS {
        true => records.events.push((*device, event)),
        false => records.dropped += 1,
    }
}

fn report(kind: u32, data: *mut c_void, bytes: usize) {
    let reporter = *lock(&REPORTER);
    // SAFETY: the user vouched for the callback.
    reporter.map(|reporter| unsafe { reporter(MSPROF_MODULE_RUNTIME, kind, data, bytes as u32) });
}

/// `devices` has a bit for each.
pub fn start(devices: u64) {
    if DEVICES.fetch_or(devices, Relaxed) == 0 {
        report(MSPROF_REPORTER_INIT, ptr::null_mut(), 0);
    }
}

/// Hands over the tasks that have ended: to the reporter, and to the file that is set.
pub fn stop(devices: u64) -> Result<()> {
    let before = DEVICES.fetch_and(!devices, Relaxed);
    ensure!(before & devices != 0, PROFILING_ERROR, "the profiler has not been started there");
    let path = env::var_os("DISTWORKER_CPU_PROFILE").filter(|path| !path.is_empty());
    let mut records = lock(&RECORDS);
    let new = records.events[records.reported..].to_vec();
    // The file has every profile of the process.
    records.events.truncate(if path.is_some() { usize::MAX } else { 0 });
    records.reported = records.events.len();
    let all: Vec<_> = records.events.iter().map(|(_, event)| event.as_str()).collect();
    let trace = format!("{{\"traceEvents\":[\n{}\n]}}\n", all.join(",\n"));
    let dropped = std::mem::take(&mut records.dropped);
    drop(records);
    if dropped != 0 {
        log(format_args!("the profile lacks {dropped} tasks; its limit is {MAX_PROFILE_RECORDS}"));
    }
    for (device, mut event) in new {
        let (data, length) = (event.as_mut_ptr(), event.len());
        let mut data =
            ReporterData { tag: [0; 32], deviceId: device as i32, dataLen: length, data };
        data.tag.iter_mut().zip(b"chrome_trace_event").for_each(|(to, from)| *to = *from as _);
        report(MSPROF_REPORTER_REPORT, ptr::from_mut(&mut data).cast(), size_of::<ReporterData>());
    }
    if before & !devices == 0 {
        report(MSPROF_REPORTER_UNINIT, ptr::null_mut(), 0);
    }
    path.map_or(Ok(()), |path| {
        fs::write(&path, trace)
            .map_err(|cause| fault!(FILE_WRITE, "cannot write the profile {path:?}: {cause}"))
    })
}
