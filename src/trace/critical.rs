//! The critical path: the longest chain of dependent work, which no number of workers can shorten.
//!
//! Each node is two vertices, its beginning and its end, joined by an arc as long as the node. A
//! dependency is an empty arc from an end to a beginning. A child hangs between its parent's two
//! vertices, after what the parent did before its first child started and before what it did once
//! its last child had ended. No arc is longer than the time that really passed along it, so the
//! path is never longer than the wall time.

use rustc_hash::FxHashMap;

use super::timeline::Timeline;

#[derive(Default)]
pub(super) struct CriticalPath {
    pub(super) length: u64,
    /// Nodes in order, each with its time on the path. A parent comes before and after its
    /// children.
    pub(super) steps: Vec<(u32, u64)>,
}

const NONE: u32 = u32::MAX;

fn begin(node: u32) -> u32 {
    2 * node
}

fn end(node: u32) -> u32 {
    2 * node + 1
}

impl CriticalPath {
    pub(super) fn of(timeline: &Timeline<'_>) -> Self {
        let vertices = 2 * (timeline.nodes.len() + timeline.joins.len());
        let margins = margins(timeline);
        let own = timeline.nodes.iter().zip(0..).map(|(node, n)| (begin(n), end(n), node.length));
        let own = own.chain(timeline.joins.numbers().map(|join| (begin(join), end(join), 0)));
        let edges = timeline.edges.iter().chain(timeline.joins.links());
        let edges = edges.map(|&(from, to)| (end(from), begin(to), 0));
        let nests = timeline.nests().flat_map(|(parent, child)| {
            let [head, tail] = margins[&parent];
            [(begin(parent), begin(child), head), (end(child), end(parent), tail)]
        });
        let all = own.chain(edges).chain(nests);

        // The arcs out of vertex `v` are `arcs[offsets[v]..offsets[v + 1]]`.
        let mut offsets = vec![0u32; vertices + 1];
        let mut awaited = vec![0u32; vertices];
        for (from, to, _) in all.clone() {
            offsets[from as usize] += 1;
            awaited[to as usize] += 1;
        }
        for vertex in 1..=vertices {
            offsets[vertex] += offsets[vertex - 1];
        }
        let mut arcs = vec![(0, 0); offsets[vertices] as usize];
        for (from, to, length) in all {
            offsets[from as usize] -= 1;
            arcs[offsets[from as usize] as usize] = (to as usize, length);
        }

        // In topological order. A vertex on a cycle is never reached, so the walk back ends.
        let mut distance = vec![0u64; vertices];
        let mut previous = vec![NONE; vertices];
        let mut ready: Vec<usize> = (0..vertices).filter(|&v| awaited[v] == 0).collect();
        let (mut length, mut farthest) = (0, NONE);
        while let Some(from) = ready.pop() {
            if distance[from] >= length {
                (length, farthest) = (distance[from], from as u32);
            }
            for &(to, arc) in &arcs[offsets[from] as usize..offsets[from + 1] as usize] {
                let through = distance[from].saturating_add(arc);
                if previous[to] == NONE || through > distance[to] {
                    (distance[to], previous[to]) = (through, from as u32);
                }
                awaited[to] -= 1;
                if awaited[to] == 0 {
                    ready.push(to);
                }
            }
        }

        // An arc's time belongs to the node at its tail if that is a beginning, else at its head.
        let mut steps: Vec<(u32, u64)> = Vec::new();
        let mut credit = |vertex: u32, time| match steps.last_mut() {
            Some((node, total)) if *node == vertex / 2 => *total += time,
            _ => steps.push((vertex / 2, time)),
        };
        let mut to = farthest;
        while to != NONE && previous[to as usize] != NONE {
            let from = previous[to as usize];
            let time = distance[to as usize] - distance[from as usize];
            let (at_head, at_tail) = if from == begin(from / 2) { (0, time) } else { (time, 0) };
            credit(to, at_head);
            credit(from, at_tail);
            to = from;
        }
        steps.retain(|(node, _)| !timeline.joins.numbers().contains(node));
        steps.reverse();
        Self { length, steps }
    }

    /// For each node, whether it is on the path.
    pub(super) fn members(&self, timeline: &Timeline<'_>) -> Vec<bool> {
        let mut members = vec![false; timeline.nodes.len()];
        for &(node, _) in &self.steps {
            members[node as usize] = true;
        }
        members
    }
}

/// For each parent, its own time before and after all its children.
fn margins(timeline: &Timeline<'_>) -> FxHashMap<u32, [u64; 2]> {
    let mut margins = FxHashMap::default();
    for (parent, child) in timeline.nests() {
        let ([start, end], [child_start, child_end]) =
            (timeline.extent(parent), timeline.extent(child));
        let [head, tail] = margins.entry(parent).or_insert([u64::MAX; 2]);
        *head = child_start.saturating_sub(start).min(*head);
        *tail = end.saturating_sub(child_end).min(*tail);
    }
    for (&parent, [head, tail]) in &mut margins {
        let length = timeline.nodes[parent as usize].length;
        *head = length.min(*head);
        *tail = (length - *head).min(*tail);
    }
    margins
}
