//! The kernels' times, in the file that a PTO runtime would write.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::Serialize;

use super::graph::{Graph, SortedGraph};
use crate::{Error, Result};

const DIRECTORY: &str = "outputs";

/// Where and when a kernel ran.
#[derive(Default)]
pub(super) struct Timing {
    pub(super) start: AtomicU64,
    pub(super) end: AtomicU64,
    pub(super) thread: AtomicU32,
}

#[derive(Serialize)]
struct Profile {
    version: u32,
    tasks: Vec<Record>,
}

/// One kernel's run.
#[derive(Serialize)]
struct Record {
    task_id: usize,
    func_id: u8,
    core_id: u32,
    core_type: &'static str,
    ring_id: u32,
    start_time_us: f64,
    end_time_us: f64,
    duration_us: f64,
    dispatch_time_us: f64,
    finish_time_us: f64,
    fanout_count: usize,
    fanout: Vec<usize>,
}

/// A new file, named after this second or the first later one that is free.
fn create() -> io::Result<File> {
    fs::create_dir_all(DIRECTORY)?;
    // SAFETY: it is given no place to write to.
    let mut second = unsafe { libc::time(std::ptr::null_mut()) };
    loop {
        // SAFETY: all zeros is a valid `tm`, and both pointers are live.
        let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
            let mut time = std::mem::zeroed();
            libc::localtime_r(&second, &mut time);
            time
        };
        let date = format!("{}{:02}{tm_mday:02}", tm_year + 1900, tm_mon + 1);
        let name =
            format!("{DIRECTORY}/perf_swimlane_{date}_{tm_hour:02}{tm_min:02}{tm_sec:02}.json");
        match File::create_new(name) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => second += 1,
            other => return other,
        }
    }
}

/// Times count from `began`. A task is dispatched when the last one that it follows has ended.
pub(super) fn write(
    graph: &Graph,
    order: &SortedGraph,
    timings: &[Timing],
    began: u64,
) -> Result<()> {
    let since = |time: &AtomicU64| time.load(Relaxed) - began;
    let micros = |nanos: u64| nanos as f64 / 1e3;
    let mut fanouts = vec![Vec::new(); timings.len()];
    for task in 0..timings.len() {
        order.before(task).for_each(|earlier| fanouts[earlier].push(task));
    }
    let record = |(task, fanout): (usize, Vec<usize>)| {
        let (node, timing) = (&graph.nodes[task], &timings[task]);
        let (start, end) = (since(&timing.start), since(&timing.end));
        let ready = order.before(task).map(|it| since(&timings[it].end)).max().unwrap_or(0);
        Record {
            task_id: task,
            func_id: node.func_id,
            core_id: timing.thread.load(Relaxed),
            core_type: if node.is_vector { "aiv" } else { "aic" },
            ring_id: 0,
            start_time_us: micros(start),
            end_time_us: micros(end),
            duration_us: micros(end - start),
            dispatch_time_us: micros(ready),
            finish_time_us: micros(end),
            fanout_count: fanout.len(),
            fanout,
        }
    };
    let profile =
        Profile { version: 1, tasks: fanouts.into_iter().enumerate().map(record).collect() };
    let write = || {
        let mut out = BufWriter::new(create()?);
        serde_json::to_writer(&mut out, &profile)?;
        out.flush()
    };
    write().map_err(|cause| Error::system(format_args!("write the profile in {DIRECTORY}/"), cause))
}
