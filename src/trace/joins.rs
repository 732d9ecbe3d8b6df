//! Dependencies that pass through join nodes. A trace shows them as edges between tasks.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::event::Event;

/// The edges that joins stand for can number the square of the tasks. Past this many, each join
/// stands only for the member that ended last. The critical path still takes all members into
/// account.
const MOST_EDGES: usize = 1 << 20;

/// The joins of a timeline, which are numbered after its nodes.
#[derive(Default)]
pub(super) struct Joins {
    numbers: Range<u32>,
    /// Pairs of a node or join and one that depends on it, of which one or both are joins; sorted.
    links: Vec<(u32, u32)>,
}

impl Joins {
    /// `node_of` has the number of each task.
    pub(super) fn new(events: &[Event], node_of: &FxHashMap<u64, u32>) -> Self {
        let (first, mut join_of) = (node_of.len() as u32, FxHashMap::default());
        for event in events {
            if let Event::Join { join, .. } = *event {
                let next = first + join_of.len() as u32;
                join_of.entry(join).or_insert(next);
            }
        }
        let links = events.iter().filter_map(|event| match event {
            Event::Join { member, join } => {
                Some((*join_of.get(member).or_else(|| node_of.get(member))?, join_of[join]))
            }
            Event::Edge { from, to } => Some((*join_of.get(from)?, *node_of.get(to)?)),
            _ => None,
        });
        let mut links: Vec<_> = links.collect();
        links.sort_unstable();
        Self { numbers: first..first + join_of.len() as u32, links }
    }

    pub(super) fn len(&self) -> usize {
        self.numbers.len()
    }

    pub(super) fn numbers(&self) -> Range<u32> {
        self.numbers.clone()
    }

    pub(super) fn links(&self) -> &[(u32, u32)] {
        &self.links
    }

    /// The edges between nodes that the joins stand for. `end` gives the time at which a node
    /// ended.
    pub(super) fn edges(&self, end: impl Fn(u32) -> u64) -> Vec<(u32, u32)> {
        let latest = |members: &mut Vec<u32>| {
            *members = members.iter().copied().max_by_key(|&node| end(node)).into_iter().collect();
        };
        (self.expand(MOST_EDGES, |_| {}).or_else(|| self.expand(usize::MAX, latest)))
            .expect("the second way has no limit")
    }

    /// Hands members down the links in topological order, after `select` has seen all those of a
    /// join. `None` if that takes more than `most` steps.
    fn expand(&self, most: usize, select: impl Fn(&mut Vec<u32>)) -> Option<Vec<(u32, u32)>> {
        let index = |number: u32| number.checked_sub(self.numbers.start).map(|it| it as usize);
        let (mut members, mut awaited) = (vec![Vec::new(); self.len()], vec![0; self.len()]);
        for &(from, to) in &self.links {
            match (index(from), index(to)) {
                (None, Some(join)) => members[join].push(from),
                (Some(_), Some(join)) => awaited[join] += 1,
                (_, None) => {}
            }
        }
        let mut ready: Vec<_> = (0..self.len()).filter(|&join| awaited[join] == 0).collect();
        let (mut edges, mut left) = (Vec::new(), most);
        while let Some(join) = ready.pop() {
            let (number, mut own) =
                (self.numbers.start + join as u32, std::mem::take(&mut members[join]));
            select(&mut own);
            let links = &self.links[self.links.partition_point(|link| link.0 < number)..];
            for &(_, to) in links.iter().take_while(|link| link.0 == number) {
                left = left.checked_sub(own.len())?;
                let Some(later) = index(to) else {
                    edges.extend(own.iter().map(|&member| (member, to)));
                    continue;
                };
                members[later].extend(&own);
                awaited[later] -= 1;
                ready.extend((awaited[later] == 0).then_some(later));
            }
        }
        Some(edges)
    }
}
