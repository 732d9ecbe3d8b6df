//! The Chrome trace format, which Perfetto and `chrome://tracing` read.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Serializer, Value, json};

use super::critical::CriticalPath;
use super::timeline::{Label, Span, Timeline};

/// One entry of `traceEvents`. Times are in microseconds.
#[derive(Serialize)]
#[serde(tag = "ph")]
enum Entry<'a> {
    #[serde(rename = "M")]
    Metadata {
        pid: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        tid: Option<u32>,
        name: &'a str,
        args: Value,
    },
    #[serde(rename = "X")]
    Slice {
        pid: u32,
        tid: u32,
        ts: f64,
        dur: f64,
        cat: &'a str,
        name: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        cname: Option<&'a str>,
        args: Details,
    },
    #[serde(rename = "X")]
    Transfer { pid: u32, tid: u32, ts: f64, dur: f64, cat: &'a str, name: &'a str, args: Value },
    #[serde(rename = "s")]
    ArrowStart(ArrowEnd),
    #[serde(rename = "f")]
    ArrowFinish {
        /// What the end is bound to: "e" for the slice around it.
        bp: &'a str,
        #[serde(flatten)]
        end: ArrowEnd,
    },
}

/// What a viewer shows of a slice. Task ids are strings, since a JSON number has only 53 bits.
#[derive(Serialize)]
struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    critical: bool,
    task: String,
}

#[derive(Serialize)]
struct ArrowEnd {
    pid: u32,
    tid: u32,
    ts: f64,
    id: u32,
    cat: &'static str,
    name: &'static str,
}

const PID: u32 = 1;

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1e3
}

/// JSON that is also safe in an HTML script, where some viewers put it.
struct ScriptSafe;

impl Formatter for ScriptSafe {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut written = 0;
        let is_unsafe = |c: char| c.is_control() || matches!(c, '<' | '\u{2028}' | '\u{2029}');
        for (at, c) in text.char_indices().filter(|&(_, c)| is_unsafe(c)) {
            write!(out, "{}\\u{:04x}", &text[written..at], u32::from(c))?;
            written = at + c.len_utf8();
        }
        out.write_all(&text.as_bytes()[written..])
    }
}

impl Entry<'_> {
    /// Writes it on a line of its own, after `separator`. A trace is too large to be built whole.
    fn write_after(&self, separator: &str, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{separator}")?;
        Ok(self.serialize(&mut Serializer::with_formatter(out, ScriptSafe))?)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.write_after(",", out)
    }
}

pub(super) fn write(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
) -> io::Result<()> {
    let Timeline { kept, dropped, clamped, .. } = timeline;
    let counts = json!({"events": kept, "dropped_events": dropped, "clamped_runs": clamped});
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{counts},"traceEvents":"#)?;
    // Viewers hide `otherData`, so the title tells of a loss too.
    let loss = if *dropped == 0 { String::new() } else { format!(" ({dropped} events dropped)") };
    let args = json!({"name": format!("distworker{loss}")});
    Entry::Metadata { pid: PID, tid: None, name: "process_name", args }.write_after("[", out)?;
    let (tids, next_tid) = write_lanes(out, timeline)?;
    write_transfers(out, timeline, next_tid)?;
    write_slices(out, timeline, path, &tids)?;
    write_arrows(out, timeline, &tids)?;
    out.write_all(b"\n]}\n")
}

fn write_row_name(out: &mut impl Write, tid: u32, name: &str) -> io::Result<()> {
    [("thread_name", json!({"name": name})), ("thread_sort_index", json!({"sort_index": tid}))]
        .into_iter()
        .try_for_each(|(name, args)| {
            Entry::Metadata { pid: PID, tid: Some(tid), name, args }.write(out)
        })
}

/// A row for each chip and direction, from `first_tid` on.
fn write_transfers(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    first_tid: u32,
) -> io::Result<()> {
    for ((&lane, copies), tid) in timeline.transfers.iter().zip(first_tid..) {
        write_row_name(out, tid, &timeline.copy_lane_name(lane))?;
        let name = if lane.is_out { "copy out" } else { "copy in" };
        for &([start, end], bytes) in copies {
            let (ts, dur, args) = (micros(start), micros(end - start), json!({"bytes": bytes}));
            Entry::Transfer { pid: PID, tid, ts, dur, cat: "transfer", name, args }.write(out)?;
        }
    }
    Ok(())
}

/// Names the rows, and gives the row of each span and the first row that is free. Viewers need the
/// slices of a row to nest, so a run that only overlaps another goes to an extra row of its lane.
fn write_lanes(out: &mut impl Write, timeline: &Timeline<'_>) -> io::Result<(Vec<u32>, u32)> {
    // For each row of each lane, the ends of the slices that are open, innermost last.
    let mut lanes = vec![vec![Vec::<u64>::new()]; timeline.lanes.len()];
    lanes.push(Vec::new());
    let place = |span: &Span| {
        let rows = &mut lanes[span.lane as usize];
        let fits = rows.iter_mut().position(|open| {
            while open.pop_if(|end| *end <= span.start).is_some() {}
            open.last().is_none_or(|&end| span.end <= end)
        });
        let row = fits.unwrap_or_else(|| {
            rows.push(Vec::new());
            rows.len() - 1
        });
        rows[row].push(span.end);
        row as u32
    };
    let mut tids: Vec<u32> = timeline.spans.iter().map(place).collect();

    let mut first_tids = Vec::new();
    let mut tid = 1;
    for (index, rows) in lanes.iter().enumerate() {
        first_tids.push(tid);
        let lane = timeline.lanes.get(index);
        let name = lane.map_or("no worker".into(), |lane| timeline.lane_name(lane));
        for row in 0..rows.len() {
            let extra = if row == 0 { String::new() } else { format!(" +{row}") };
            write_row_name(out, tid, &format!("{name}{extra}"))?;
            tid += 1;
        }
    }
    for (tid, span) in tids.iter_mut().zip(&timeline.spans) {
        *tid += first_tids[span.lane as usize];
    }
    Ok((tids, tid))
}

fn write_slices(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
    tids: &[u32],
) -> io::Result<()> {
    let critical = path.members(timeline);
    let mut names = FxHashMap::default();
    for (span, &tid) in timeline.spans.iter().zip(tids) {
        let node = &timeline.nodes[span.node as usize];
        let name = names.entry(node.label).or_insert_with(|| timeline.name(node.label));
        let category = match node.label {
            Label::Callable(_) => "task",
            Label::Event => "event",
            Label::Launch => "launch",
        };
        let status = span.outcome.failure_word();
        let with_status = status.map(|word| format!("{name} ({word})"));
        let slice = Entry::Slice {
            pid: PID,
            tid,
            ts: micros(span.start),
            dur: micros(span.end - span.start),
            cat: category,
            name: with_status.as_deref().unwrap_or(name),
            cname: status.and(Some("terrible")),
            args: Details {
                status,
                parent: node.parent.map(|parent| timeline.nodes[parent as usize].id.to_string()),
                critical: critical[span.node as usize],
                task: node.id.to_string(),
            },
        };
        slice.write(out)?;
    }
    Ok(())
}

/// Each end of an arrow is put at the start of its slice, so that a viewer cannot bind it to a
/// slice nested in that one.
fn write_arrows(out: &mut impl Write, timeline: &Timeline<'_>, tids: &[u32]) -> io::Result<()> {
    let node = |index: u32| &timeline.nodes[index as usize];
    let edges = timeline.edges.iter().map(|&(from, to)| ("dep", node(from).last, node(to).first));
    let nests = timeline.nests().filter(|&(parent, _)| node(parent).label != Label::Launch);
    let nests = nests.map(|(parent, child)| ("nest", node(parent).first, node(child).first));
    for (id, (kind, from, to)) in (1u32..).zip(edges.chain(nests)) {
        let [(from_tid, from), (to_tid, to)] = [from, to]
            .map(|span| (tids[span as usize], micros(timeline.spans[span as usize].start)));
        // A task can be cancelled before its predecessor starts, and no arrow can point back.
        if from <= to {
            let end = |tid, ts| ArrowEnd { pid: PID, tid, ts, id, cat: kind, name: kind };
            Entry::ArrowStart(end(from_tid, from)).write(out)?;
            Entry::ArrowFinish { bp: "e", end: end(to_tid, to) }.write(out)?;
        }
    }
    Ok(())
}
