//! The golden runner's check of a graph: for races, and for reads of memory that nothing wrote.
//!
//! A race is two tasks with no path between them whose order changes the result. A kernel's
//! arguments are plain words, so what it reads and writes can only be observed:
//!
//! 1. [`scan`] runs the tasks one by one under page protection. Where unordered tasks share a
//!    page, it runs a task again with the other tasks' bytes as they would be in the opposite
//!    order. If the task then writes something else, the two are a *suspect* pair.
//! 2. [`replay`] runs the whole graph in orders that swap a suspect pair. Only a different result
//!    counts, so a race is reported with proof: two valid orders that differ by one swap.
//!
//! No step depends on timing. Kernels run only in forks of the chip, so each experiment starts
//! from the memory that the orchestration left, and a crash in a wrong order is one more result.
//!
//! The runner asks for all this by starting a chip with [`VARIABLE`]. That chip never delivers a
//! callable's outputs, so each of its tasks fails, with the report as the text of the failure.

mod dag;
mod fork;
mod pages;
mod replay;
mod scan;
mod shadow;
mod subject;
mod sweep;
mod unwritten;

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use self::replay::{Judge, Outcome, Race};
use self::scan::Scan;
use self::subject::Subject;
pub(super) use self::subject::Tolerance;
use self::sweep::Event;
use super::Program;
use crate::chip::ActivityWriter;
use crate::chip::job::Invocation;
use crate::error::error;
use crate::{Error, Result};

/// Holds `RTOL ATOL`: by how much the floats of two results may differ.
const VARIABLE: &str = "DISTWORKER_GOLDEN_CHECK";

/// Checks the job's graph. The report is JSON, which `distworker/golden/_check.py` puts in words.
pub(super) fn answer(
    program: &Arc<Program>,
    job: &Invocation<'_>,
    tolerance: Tolerance,
    activity: ActivityWriter,
) -> Result<()> {
    discard_output().map_err(|cause| Error::system("open /dev/null", cause))?;
    let subject = Subject::record(program, job, tolerance, activity)?;
    let mut report = json!({});
    match Judge::new(&subject)? {
        None => report["incomplete"] = "crashes".into(),
        Some(judge) => {
            find_race(&subject, &judge, &mut report)?;
            report["unwritten"] = unwritten::diagnose(&subject, &judge)?;
        }
    }
    Err(error!(TaskFailed, "graph check: {report}"))
}

/// The user has seen what the orchestration and the kernels print, in the real run.
fn discard_output() -> std::io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    for stream in [libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        // SAFETY: it replaces only the standard streams, which nothing owns.
        unsafe { libc::dup2(null.as_raw_fd(), stream) };
    }
    Ok(())
}

/// Adds to `report` the first `race`, or else a pair that `updates` the same bytes to the same
/// effect in either order, and why the search is `incomplete`, if it is.
fn find_race(subject: &Subject, judge: &Judge<'_>, report: &mut Value) -> Result<()> {
    if subject.dag.is_chain() {
        return Ok(());
    }
    let (mut scan, mut judged) = (Scan::new(subject, judge)?, FxHashSet::default());
    let wrong_order = loop {
        match scan.next()? {
            Event::WrongOrder(order) => break order,
            Event::Suspect(pair) if judged.insert((pair.task, pair.writer)) => {
                if let Some(order) = judge.find_wrong_order(pair.task, pair.writer)? {
                    break order;
                }
                if pair.both_write && report["updates"].is_null() {
                    report["updates"] = subject.describe_conflict(&pair);
                }
            }
            Event::Suspect(_) => {}
            Event::Skipped => report["incomplete"] = "suspects".into(),
            Event::Unrepeatable => {
                report["incomplete"] = "unrepeatable".into();
                return Ok(());
            }
            Event::End => return Ok(()),
        }
    };
    drop(scan);
    let Some(Race { prefix, first, second, outcome }) = judge.narrow(&wrong_order)? else {
        report["incomplete"] = "unrepeatable".into();
        return Ok(());
    };
    let conflict = scan::find_conflict(subject, &prefix, first, second)?;
    *report = json!({"race": {
        "tasks": ([first, second].map(|task| subject.describe_task(task))),
        "tensor": if let Outcome::Differs { tensor } = outcome { Some(tensor) } else { None },
        "conflict": conflict.map(|it| subject.describe_conflict(&it)),
    }});
    Ok(())
}

/// Given that `has_changed` is false at the start of `range` and true at its end, finds a place
/// where it is false and at the next one true.
fn bisect(
    mut range: Range<usize>,
    mut has_changed: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    while range.len() > 1 {
        let middle = range.start.midpoint(range.end);
        range = if has_changed(middle)? { range.start..middle } else { middle..range.end };
    }
    Ok(range.start)
}
