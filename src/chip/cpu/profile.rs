//! The kernels' times, in the file that a PTO runtime would write.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::graph::{Graph, Order};
use crate::{Error, Result};

const DIRECTORY: &str = "outputs";

/// Where and when a kernel ran.
#[derive(Default)]
pub(super) struct Timing {
    pub(super) start: AtomicU64,
    pub(super) end: AtomicU64,
    pub(super) thread: AtomicU32,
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
pub(super) fn write(graph: &Graph, order: &Order, timings: &[Timing], began: u64) -> Result<()> {
    let micros = |time: &AtomicU64| (time.load(Relaxed) - began) as f64 / 1e3;
    let mut fanouts = vec![Vec::new(); timings.len()];
    for task in 0..timings.len() {
        order.before(task).for_each(|earlier| fanouts[earlier].push(task));
    }
    let write = || {
        let mut out = BufWriter::new(create()?);
        write!(out, r#"{{"version": 1, "tasks": ["#)?;
        for (task, (node, timing)) in graph.nodes.iter().zip(timings).enumerate() {
            let (start, end, fanout) = (micros(&timing.start), micros(&timing.end), &fanouts[task]);
            let ready = order.before(task).map(|it| micros(&timings[it].end)).fold(0.0, f64::max);
            write!(
                out,
                "{}\n  {{\"task_id\": {task}, \"func_id\": {}, \"core_id\": {}, \"core_type\": {:?}, \
                 \"ring_id\": 0, \"start_time_us\": {start:.3}, \"end_time_us\": {end:.3}, \
                 \"duration_us\": {:.3}, \"dispatch_time_us\": {ready:.3}, \
                 \"finish_time_us\": {end:.3}, \"fanout\": {fanout:?}, \"fanout_count\": {}}}",
                if task == 0 { "" } else { "," },
                node.func_id,
                timing.thread.load(Relaxed),
                if node.is_vector { "aiv" } else { "aic" },
                end - start,
                fanout.len(),
            )?;
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    };
    write().map_err(|cause| Error::system(format_args!("write the profile in {DIRECTORY}/"), cause))
}
