//! The graph as the check walks it: orders of its tasks, and which tasks have a path between them.

use super::super::graph::Order;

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
    pub(super) fn new(order: Order) -> Self {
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
        Cone::new(&self.predecessors)
    }

    pub(super) fn descendants(&self) -> Cone<'_> {
        Cone::new(&self.successors)
    }
}

/// A task and all that can be reached from it. Moving to another task costs only the tasks that
/// enter or leave, so no table of all pairs is needed.
pub(super) struct Cone<'a> {
    edges: &'a Edges,
    apex: Option<usize>,
    /// For each task, the edges to it from tasks in the cone, and one more for the apex.
    references: Vec<u32>,
    stack: Vec<usize>,
}

impl<'a> Cone<'a> {
    fn new(edges: &'a Edges) -> Self {
        Self { edges, apex: None, references: vec![0; edges.len()], stack: Vec::new() }
    }

    pub(super) fn contains(&self, task: usize) -> bool {
        self.references[task] != 0
    }

    pub(super) fn move_to(&mut self, apex: usize) {
        self.stack.push(apex);
        while let Some(task) = self.stack.pop() {
            self.references[task] += 1;
            if self.references[task] == 1 {
                self.stack.extend(&self.edges[task]);
            }
        }
        self.stack.extend(self.apex.replace(apex));
        while let Some(task) = self.stack.pop() {
            self.references[task] -= 1;
            if self.references[task] == 0 {
                self.stack.extend(&self.edges[task]);
            }
        }
    }
}
