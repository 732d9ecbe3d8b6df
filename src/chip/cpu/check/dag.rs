//! The graph as the check walks it: orders of its tasks, and which tasks have a path between them.

use super::super::graph::SortedGraph;

/// For each task, its neighbours in one direction.
type Edges = Vec<Vec<usize>>;

pub(super) struct Dag {
    predecessors: Edges,
    successors: Edges,
    /// The order of the ids, as far as the edges allow.
    pub(super) by_id: Vec<usize>,
    /// Depth first, from the last task backwards. It is unlike `by_id`, and each task has mostly
    /// the ancestors of the one before it, which makes a [`Cone`] cheap to move along it.
    pub(super) depth_first: Vec<usize>,
}

impl Dag {
    pub(super) fn new(order: SortedGraph) -> Self {
        let count = order.tasks.len();
        let predecessors: Edges = (0..count).map(|task| order.before(task).collect()).collect();
        let mut successors = vec![Vec::new(); count];
        for (task, all) in predecessors.iter().enumerate() {
            all.iter().for_each(|&earlier| successors[earlier].push(task));
        }
        let (mut depth_first, mut is_seen) = (Vec::with_capacity(count), vec![false; count]);
        // A task is on the stack first to be opened, and then, below its predecessors, to be placed.
        let mut stack: Vec<_> = order.tasks.iter().map(|&task| (task, false)).collect();
        while let Some((task, is_open)) = stack.pop() {
            if is_open {
                depth_first.push(task);
            } else if !std::mem::replace(&mut is_seen[task], true) {
                stack.push((task, true));
                stack.extend(predecessors[task].iter().map(|&earlier| (earlier, false)));
            }
        }
        Self { predecessors, successors, by_id: order.tasks, depth_first }
    }

    /// Whether the edges allow only one order.
    pub(super) fn is_chain(&self) -> bool {
        self.by_id.windows(2).all(|pair| self.predecessors[pair[1]].contains(&pair[0]))
    }

    pub(super) fn ancestors(&self) -> Cone<'_> {
        Cone::new(&self.predecessors, self.by_id.iter())
    }

    pub(super) fn descendants(&self) -> Cone<'_> {
        Cone::new(&self.successors, self.by_id.iter().rev())
    }
}

/// A task, the *apex*, and all that can be reached from it. Moving to another task costs only the
/// tasks that enter or leave, so no table of all pairs is needed.
///
/// A walk may take turns between unlike tasks, as between a long chain and the leaves that feed it.
/// So the latest few sets are kept, and the one that moves is one that seems near.
pub(super) struct Cone<'a> {
    edges: &'a Edges,
    /// For each task, the length of the longest path from it.
    depths: Vec<usize>,
    /// The current one is first, and the one used longest ago is last.
    sets: [Reachable; 4],
}

impl<'a> Cone<'a> {
    /// In `order`, each task comes after those that its edges lead to.
    fn new<'b>(edges: &'a Edges, order: impl Iterator<Item = &'b usize>) -> Self {
        let mut depths = vec![0; edges.len()];
        for &task in order {
            depths[task] = edges[task].iter().map(|&next| depths[next] + 1).max().unwrap_or(0);
        }
        let empty = |_| Reachable { apex: None, references: vec![0; edges.len()] };
        Self { edges, depths, sets: std::array::from_fn(empty) }
    }

    pub(super) fn contains(&self, task: usize) -> bool {
        self.sets[0].contains(task)
    }

    pub(super) fn move_to(&mut self, apex: usize) {
        /// Any value gives the same answers; it only affects the time.
        const NEAR: usize = 16;
        let (depths, neighbours) = (&self.depths, &self.edges[apex]);
        let is_near = |set: &Reachable| {
            set.apex.is_some_and(|it| depths[it].abs_diff(depths[apex]) <= NEAR)
                && (neighbours.is_empty() || neighbours.iter().any(|&it| set.contains(it)))
        };
        let chosen = self.sets.iter().position(is_near).unwrap_or(self.sets.len() - 1);
        self.sets[..=chosen].rotate_right(1);
        self.sets[0].move_to(apex, self.edges);
    }
}

struct Reachable {
    apex: Option<usize>,
    /// For each task, the edges to it from tasks in the set, and one more for the apex.
    references: Vec<u32>,
}

impl Reachable {
    fn contains(&self, task: usize) -> bool {
        self.references[task] != 0
    }

    fn move_to(&mut self, apex: usize, edges: &Edges) {
        let mut stack = vec![apex];
        while let Some(task) = stack.pop() {
            self.references[task] += 1;
            if self.references[task] == 1 {
                stack.extend(&edges[task]);
            }
        }
        stack.extend(self.apex.replace(apex));
        while let Some(task) = stack.pop() {
            self.references[task] -= 1;
            if self.references[task] == 0 {
                stack.extend(&edges[task]);
            }
        }
    }
}
