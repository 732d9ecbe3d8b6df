//! Telling an output that was never written from one that was computed from unwritten memory.
//!
//! New device memory is 0xFF bytes, and a NaN with those bits keeps them through arithmetic, so the
//! two look alike. Running again on other bytes tells them apart.

use serde_json::{Value, json};

use super::super::memory::{Buffer, UNWRITTEN};
use super::super::orchestration::span;
use super::bisect;
use super::fork::in_fork;
use super::replay::Judge;
use super::subject::{Output, Subject};
use crate::Result;

/// For the buffers that an output is copied from, and for the others. Both are small floats.
const OWN_FILL: u8 = 0x3C;
const OTHER_FILL: u8 = 0x3D;

fn is_all(element: &[u8], fill: u8) -> bool {
    element.iter().all(|&byte| byte == fill)
}

/// In a fork: gives other bytes to the first `count` buffers, where nothing was copied to them.
fn refill(subject: &Subject, output: &Output, count: usize) {
    let recorded = &subject.recorded;
    let mut uploads: Vec<_> = recorded.uploads.iter().map(|it| span(it.device, it.bytes)).collect();
    uploads.sort_unstable_by_key(|upload| upload.start);
    let results = recorded.results.iter().filter(|it| output.addresses.contains(&it.host.addr()));
    let own: rustc_hash::FxHashSet<_> =
        results.filter_map(|it| Some(recorded.memory.find(it.device.addr())?.number)).collect();
    let mut uploads = uploads.into_iter().peekable();
    for &Buffer { start, bytes, number, .. } in recorded.memory.buffers().take(count) {
        let fill = if own.contains(&number) { OWN_FILL } else { OTHER_FILL };
        let (mut from, end) = (start.addr(), start.addr() + bytes);
        while from < end {
            let upload = uploads.next_if(|it| it.start < end).unwrap_or(end..end);
            // SAFETY: the bytes are in a live buffer of this fork, and no kernel is running.
            unsafe { start.with_addr(from).write_bytes(fill, upload.start.saturating_sub(from)) };
            from = from.max(upload.end);
        }
    }
}

/// With `count` buffers refilled: how many elements of `output` hold the new fill of its own
/// buffer, and how many others have changed. `None` if a kernel crashes on the new bytes.
fn count_changes(
    (subject, judge): (&Subject, &Judge<'_>),
    (output, expected): (&Output, &[u8]),
    count: usize,
) -> Result<Option<[usize; 2]>> {
    in_fork(|| {
        refill(subject, output, count);
        judge.run(judge.order);
        subject.recorded.copy_back()?;
        let (size, mut counts) = (output.dtype.bytes(), [0; 2]);
        for (got, was) in output.bytes().chunks(size).zip(expected.chunks(size)) {
            let is_unwritten = is_all(was, UNWRITTEN) && is_all(got, OWN_FILL);
            counts[usize::from(!is_unwritten)] += usize::from(got != was);
        }
        Ok(counts)
    })
}

/// For each output that holds 0xFF bytes or NaN: the `count` of its elements that no kernel wrote,
/// and a buffer that it `depends_on` though nothing was put there.
pub(super) fn diagnose(subject: &Subject, judge: &Judge<'_>) -> Result<Value> {
    let (mut findings, total) = (Vec::new(), subject.recorded.memory.buffers().count());
    for (output, expected) in subject.outputs.iter().zip(&judge.expected) {
        let is_odd = |it: &[u8]| is_all(it, UNWRITTEN) || output.float(it).is_some_and(f64::is_nan);
        if !expected.chunks(output.dtype.bytes()).any(is_odd) {
            continue;
        }
        let changes = |count| count_changes((subject, judge), (output, expected), count);
        let Some([unwritten, others]) = changes(total)? else { continue };
        let mut finding = json!({"tensor": output.index, "count": unwritten});
        if others != 0 && changes(0)? == Some([0, 0]) {
            let index = bisect(0..total, |count| Ok(changes(count)?.is_none_or(|it| it[1] != 0)))?;
            let buffer = subject.recorded.memory.buffers().nth(index);
            finding["depends_on"] = buffer.map(|it| subject.describe_buffer(it)).into();
        }
        findings.push(finding);
    }
    Ok(findings.into())
}
