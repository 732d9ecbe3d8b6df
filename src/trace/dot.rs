//! The task graph, for Graphviz.

use std::io::{self, Write};

use rustc_hash::{FxHashMap, FxHashSet};

use super::critical::CriticalPath;
use super::text::{Time, count, printable};
use super::timeline::{Label, Timeline};

/// Past these, Graphviz takes minutes and nobody can read the picture.
pub(super) const MAX_NODES: usize = 500;
pub(super) const MAX_ARROWS: usize = 2000;

/// Light enough for black text. None is red, which is the critical path's.
const FILLS: [&str; 10] = [
    "#a6cee3", "#b2df8a", "#fdd49e", "#cab2d6", "#ffffb3", "#8dd3c7", "#fccde5", "#d9c8a9",
    "#c6d0ff", "#e0f3db",
];
const CRITICAL: &str = r##", color="#d7191c", penwidth=2.5"##;

pub(super) fn write(
    out: &mut impl Write,
    timeline: &Timeline<'_>,
    path: &CriticalPath,
) -> io::Result<()> {
    // Show the nodes that start first. A task starts after all that it depends on, so their
    // predecessors are shown too.
    let firsts = timeline.spans.iter().zip(0..);
    let firsts = firsts.filter(|&(span, index)| timeline.nodes[span.node as usize].first == index);
    let nodes: Vec<u32> = firsts.map(|(span, _)| span.node).take(MAX_NODES).collect();
    let shown: FxHashSet<u32> = nodes.iter().copied().collect();
    let both_shown = |(from, to): &(u32, u32)| shown.contains(from) && shown.contains(to);

    let critical = path.members(timeline);
    let steps = path.steps.windows(2).map(|pair| (pair[0].0, pair[1].0));
    let steps: FxHashSet<_> = steps.filter(both_shown).collect();
    let edges = timeline.edges.iter().map(|&ends| (ends, "solid"));
    // A nested task that depends on a sibling needs no arrow from its parent: it is connected
    // through that sibling.
    let parent = |node: u32| timeline.nodes[node as usize].parent;
    let sibling_edges = timeline.edges.iter().filter(|&&(from, to)| parent(from) == parent(to));
    let mut follows_sibling = vec![false; timeline.nodes.len()];
    sibling_edges.for_each(|&(_, to)| follows_sibling[to as usize] = true);
    let nests = timeline.nests().filter(|&(_, child)| !follows_sibling[child as usize]);
    let all = edges.chain(nests.map(|ends| (ends, "dashed")));
    let total_arrows = all.clone().count();
    let mut arrows: Vec<_> = all.filter(|(ends, _)| both_shown(ends)).collect();
    arrows.sort_by_key(|(ends, _)| !steps.contains(ends));
    arrows.truncate(MAX_ARROWS);

    let mut title = format!(
        "{}; critical path (red) {}; {} dropped",
        count(timeline.nodes.len(), "node"),
        Time(path.length),
        count(timeline.dropped as usize, "event"),
    );
    if nodes.len() < timeline.nodes.len() || arrows.len() < total_arrows {
        title += &format!(
            "\\nleft out: the last {} to start, and {}",
            count(timeline.nodes.len() - nodes.len(), "node"),
            count(total_arrows - arrows.len(), "arrow"),
        );
    }
    writeln!(
        out,
        r##"digraph tasks {{
  graph [label="{title}", labelloc=t, fontname=Helvetica, fontsize=12, ranksep=0.3, nodesep=0.2];
  node [shape=box, style="rounded,filled", color="#666666", fontname=Helvetica, fontsize=10, height=0.4];
  edge [color="#888888", arrowsize=0.6];"##
    )?;

    let mut fills = FxHashMap::default();
    for index in nodes {
        let node = &timeline.nodes[index as usize];
        let name = escape(&timeline.name(node.label));
        write!(out, r#"  t{0} [tooltip="task {0}", label="{name}"#, node.id)?;
        if node.length != 0 {
            write!(out, "\\n{}", Time(node.length))?;
        }
        let next_fill = FILLS[fills.len() % FILLS.len()];
        match (node.outcome.failure_word(), node.label) {
            (Some(word @ "cancelled"), _) => {
                write!(out, r##"\n{word}", style="rounded,dashed", fontcolor="#666666""##)?;
            }
            (Some(word), _) => write!(out, r##"\n{word}", fillcolor="#333333", fontcolor=white"##)?,
            (None, Label::Callable(id)) => {
                write!(out, r#"", fillcolor="{}""#, fills.entry(id).or_insert(next_fill))?;
            }
            (None, _) => write!(out, r##"", shape=ellipse, fillcolor="#eeeeee""##)?,
        }
        writeln!(out, "{}];", if critical[index as usize] { CRITICAL } else { "" })?;
    }
    for (ends, style) in arrows {
        let [from, to] = [ends.0, ends.1].map(|node| timeline.nodes[node as usize].id);
        let emphasis = if steps.contains(&ends) { CRITICAL } else { "" };
        writeln!(out, "  t{from} -> t{to} [style={style}{emphasis}];")?;
    }
    writeln!(out, "}}")
}

/// The inside of a quoted label, in which Graphviz expands both backslashes and HTML entities.
fn escape(name: &str) -> String {
    printable(name).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
