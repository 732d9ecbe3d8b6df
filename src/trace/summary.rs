//! A page of text: where the time went.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::critical::CriticalPath;
use super::text::{Time, count, printable};
use super::timeline::{Label, Timeline};

/// The most rows of the table of callables.
const MAX_CALLABLES: usize = 30;
/// The stretches shown at each end of a long critical path.
const PATH_ENDS: usize = 8;

pub(super) fn write(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
) -> io::Result<()> {
    let wall = timeline.wall();
    let work = timeline.lanes.iter().map(|lane| lane.busy).sum();
    write_totals(out, timeline, path, wall, work)?;
    write_path(out, timeline, path)?;
    write_callables(out, timeline, path, work)?;
    writeln!(out, "\n{:<28} {:>9} {:>10} {:>7}", "worker", "runs", "busy", "idle")?;
    for lane in &timeline.lanes {
        let idle = if wall == 0 { 100.0 } else { percent(wall - lane.busy, wall) };
        let (name, busy) = (timeline.lane_name(lane), Time(lane.busy));
        writeln!(out, "{name:<28} {:>9} {busy:>10} {idle:>6.1}%", lane.runs)?;
    }
    if !timeline.transfers.is_empty() {
        writeln!(out, "\n{:<28} {:>9} {:>10} {:>14}", "device", "copies", "busy", "bytes")?;
    }
    for (&lane, copies) in &timeline.transfers {
        let busy = Time(copies.iter().map(|([start, end], _)| end - start).sum());
        let (name, bytes) =
            (timeline.copy_lane_name(lane), copies.iter().map(|it| it.1).sum::<u64>());
        writeln!(out, "{name:<28} {:>9} {busy:>10} {bytes:>14}", copies.len())?;
    }
    Ok(())
}

fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * ratio(part, whole)
}

fn write_totals(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
    wall: u64,
    work: u64,
) -> io::Result<()> {
    let Timeline { nodes, kept, dropped, clamped, .. } = timeline;
    let tasks = nodes.iter().filter(|node| matches!(node.label, Label::Callable(_))).count();
    let [failed, lost, cancelled] = ["failed", "lost", "cancelled"]
        .map(|word| nodes.iter().filter(|node| node.outcome.failure_word() == Some(word)).count());
    writeln!(out, "tasks          {tasks} ({failed} failed, {lost} lost, {cancelled} cancelled)")?;
    writeln!(out, "dependencies   {}", timeline.edges.len())?;
    writeln!(out, "events         {kept} kept, {dropped} dropped")?;
    if *dropped != 0 {
        writeln!(out, "               The trace was full: these figures cover only its start.")?;
    }
    if *clamped != 0 {
        writeln!(out, "clamped runs   {clamped} had impossible times, and count as instants")?;
    }
    writeln!(out, "wall time      {}", Time(wall))?;
    writeln!(
        out,
        "work           {} ({:.2} workers busy on average)",
        Time(work),
        ratio(work, wall)
    )?;
    writeln!(
        out,
        "critical path  {} ({:.1}% of the wall time; work for {:.2} workers)",
        Time(path.length),
        percent(path.length, wall),
        ratio(work, path.length),
    )
}

/// One row for each stretch of steps with the same callable.
fn write_path(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
) -> io::Result<()> {
    let label = |step: &(u32, u64)| timeline.nodes[step.0 as usize].label;
    let stretches: Vec<_> = path.steps.chunk_by(|a, b| label(a) == label(b)).collect();
    let hidden = PATH_ENDS..stretches.len().saturating_sub(PATH_ENDS);
    let time = |steps: &[(u32, u64)]| steps.iter().map(|step| step.1).sum::<u64>();
    writeln!(out, "\n{:<28} {:>9} {:>10}", "critical path, in order", "steps", "time")?;
    let mut row = |name: &str, steps: usize, time: u64| {
        writeln!(out, "{name:<28} {steps:>9} {:>10}", Time(time))
    };
    for (index, steps) in stretches.iter().enumerate() {
        if !hidden.contains(&index) {
            row(&printable(&timeline.name(label(&steps[0]))), steps.len(), time(steps))?;
        } else if index == hidden.start {
            let middle = stretches[hidden.clone()].iter();
            row(
                "...",
                middle.clone().map(|steps| steps.len()).sum(),
                middle.map(|s| time(s)).sum(),
            )?;
        }
    }
    Ok(())
}

fn write_callables(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
    work: u64,
) -> io::Result<()> {
    #[derive(Default)]
    struct Row {
        runs: u64,
        total: u64,
        longest: u64,
        critical: u64,
    }

    let label = |node: u32| timeline.nodes[node as usize].label;
    let mut rows = FxHashMap::<Label, Row>::default();
    for span in timeline.spans.iter().filter(|span| timeline.is_run(span)) {
        let row = rows.entry(label(span.node)).or_default();
        row.runs += 1;
        row.total += span.own;
        row.longest = row.longest.max(span.own);
    }
    for &(node, time) in &path.steps {
        rows.entry(label(node)).and_modify(|row| row.critical += time);
    }
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_unstable_by_key(|(label, row)| (Reverse(row.total), *label));

    writeln!(
        out,
        "\n{:<28} {:>9} {:>10} {:>7} {:>10} {:>10} {:>10}",
        "callable", "runs", "total", "share", "mean", "longest", "on path"
    )?;
    for (label, row) in rows.iter().take(MAX_CALLABLES) {
        writeln!(
            out,
            "{:<28} {:>9} {:>10} {:>6.1}% {:>10} {:>10} {:>10}",
            printable(&timeline.name(*label)),
            row.runs,
            Time(row.total),
            percent(row.total, work),
            Time(row.total / row.runs),
            Time(row.longest),
            Time(row.critical),
        )?;
    }
    if let Some(rest @ [_, ..]) = rows.get(MAX_CALLABLES..) {
        let total = rest.iter().map(|(_, row)| row.total).sum();
        writeln!(out, "... and {} with {} in all", count(rest.len(), "callable"), Time(total))?;
    }
    Ok(())
}
