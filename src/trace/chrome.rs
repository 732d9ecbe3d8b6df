//! The Chrome trace format, which Perfetto and `chrome://tracing` read.

use std::fmt::{self, Write as _};
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::critical::CriticalPath;
use super::timeline::{Label, Span, Timeline};

pub(super) fn write(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
) -> io::Result<()> {
    let Timeline { kept, dropped, clamped, .. } = timeline;
    // Viewers hide `otherData`, so the title tells of a loss too.
    let loss = if *dropped == 0 { String::new() } else { format!(" ({dropped} events dropped)") };
    write!(
        out,
        r#"{{"displayTimeUnit":"ns",
"otherData":{{"events":{kept},"dropped_events":{dropped},"clamped_runs":{clamped}}},
"traceEvents":[
{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"distworker{loss}"}}}}"#
    )?;
    let tids = write_lanes(out, timeline)?;
    write_slices(out, timeline, path, &tids)?;
    write_arrows(out, timeline, &tids)?;
    out.write_all(b"\n]}\n")
}

/// Names the rows, and gives the row of each span. Viewers need the slices of a row to nest, so a
/// run that only overlaps another goes to an extra row of its lane.
fn write_lanes(out: &mut impl Write, timeline: &Timeline<'_>) -> io::Result<Vec<u32>> {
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
            write!(
                out,
                r#",
{{"ph":"M","pid":1,"tid":{tid},"name":"thread_name","args":{{"name":"{name}{extra}"}}}},
{{"ph":"M","pid":1,"tid":{tid},"name":"thread_sort_index","args":{{"sort_index":{tid}}}}}"#
            )?;
            tid += 1;
        }
    }
    for (tid, span) in tids.iter_mut().zip(&timeline.spans) {
        *tid += first_tids[span.lane as usize];
    }
    Ok(tids)
}

/// Task ids are strings, since a JSON number has only 53 bits.
fn write_slices(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
    tids: &[u32],
) -> io::Result<()> {
    let critical = path.members(timeline);
    let mut names = FxHashMap::default();
    for (span, tid) in timeline.spans.iter().zip(tids) {
        let node = &timeline.nodes[span.node as usize];
        let name = names.entry(node.label).or_insert_with(|| escape(&timeline.name(node.label)));
        let category = match node.label {
            Label::Callable(_) => "task",
            Label::Event => "event",
            Label::Launch => "launch",
        };
        let (start, length) = (Micros(span.start), Micros(span.end - span.start));
        write!(
            out,
            r#",
{{"ph":"X","pid":1,"tid":{tid},"ts":{start},"dur":{length},"cat":"{category}","name":"{name}"#
        )?;
        match span.outcome.trouble() {
            Some(word) => {
                write!(out, r#" ({word})","cname":"terrible","args":{{"status":"{word}","#)?
            }
            None => out.write_all(br#"","args":{"#)?,
        }
        if let Some(parent) = node.parent {
            write!(out, r#""parent":"{}","#, timeline.nodes[parent as usize].id)?;
        }
        if critical[span.node as usize] {
            out.write_all(br#""critical":true,"#)?;
        }
        write!(out, r#""task":"{}"}}}}"#, node.id)?;
    }
    Ok(())
}

/// Each end of an arrow is put at the start of its slice, where no slice within it can be meant.
fn write_arrows(out: &mut impl Write, timeline: &Timeline<'_>, tids: &[u32]) -> io::Result<()> {
    let node = |index: u32| &timeline.nodes[index as usize];
    let edges = timeline.edges.iter().map(|&(from, to)| ("dep", node(from).last, node(to).first));
    let nests = timeline.nests().filter(|&(parent, _)| node(parent).label != Label::Launch);
    let nests = nests.map(|(parent, child)| ("nest", node(parent).first, node(child).first));
    for (id, (kind, from, to)) in (1u32..).zip(edges.chain(nests)) {
        let [(from_tid, from), (to_tid, to)] = [from, to]
            .map(|span| (tids[span as usize], Micros(timeline.spans[span as usize].start)));
        // A task can be cancelled before its predecessor starts, and no arrow can point back.
        if from.0 <= to.0 {
            write!(
                out,
                r#",
{{"ph":"s","pid":1,"tid":{from_tid},"ts":{from},"id":{id},"cat":"{kind}","name":"{kind}"}},
{{"ph":"f","bp":"e","pid":1,"tid":{to_tid},"ts":{to},"id":{id},"cat":"{kind}","name":"{kind}"}}"#
            )?;
        }
    }
    Ok(())
}

/// Nanoseconds, shown exactly in the format's unit.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// The inside of a JSON string. It is also safe in an HTML script, where some viewers put it.
fn escape(name: &str) -> String {
    let mut text = String::new();
    for c in name.chars() {
        if c.is_control() || matches!(c, '"' | '\\' | '<' | '\u{2028}' | '\u{2029}') {
            let _ = write!(text, "\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text
}
