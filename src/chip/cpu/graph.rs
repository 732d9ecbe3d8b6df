//! The tasks and edges that an orchestration records, and an order to submit them in.

use super::program::KernelFn;
use crate::Result;
use crate::error::{ensure, error};
use crate::limits::{MAX_ORCHESTRATION_ARGS, MAX_ORCHESTRATION_EDGES, MAX_ORCHESTRATION_TASKS};

/// The most tasks of a cycle that its error lists.
const LISTED: usize = 16;

pub(super) struct Node {
    pub(super) entry: KernelFn,
    pub(super) args: [u64; MAX_ORCHESTRATION_ARGS],
    pub(super) func_id: u8,
    pub(super) is_vector: bool,
}

#[derive(Default)]
pub(super) struct Graph {
    pub(super) nodes: Vec<Node>,
    /// The later task and the earlier one.
    edges: Vec<(u32, u32)>,
}

/// A graph without a cycle.
pub(super) struct SortedGraph {
    /// Each comes after those that it follows.
    pub(super) tasks: Vec<usize>,
    /// Sorted, without repeats.
    edges: Vec<(u32, u32)>,
    /// Where each task's edges begin, and where the last one's end.
    starts: Vec<usize>,
}

impl SortedGraph {
    fn edges(&self, task: usize) -> &[(u32, u32)] {
        &self.edges[self.starts[task]..self.starts[task + 1]]
    }

    /// The tasks that `task` follows.
    pub(super) fn before(&self, task: usize) -> impl Iterator<Item = usize> {
        self.edges(task).iter().map(|edge| edge.1 as usize)
    }
}

impl Graph {
    pub(super) fn add(&mut self, node: Node) -> Result<i32> {
        let id = self.nodes.len();
        ensure!(
            id < MAX_ORCHESTRATION_TASKS,
            "too many tasks; the limit is {MAX_ORCHESTRATION_TASKS}"
        );
        self.nodes.push(node);
        Ok(id as i32)
    }

    pub(super) fn link(&mut self, from: i32, to: i32) -> Result<()> {
        let count = self.nodes.len();
        for id in [from, to] {
            ensure!((id as usize) < count, "there is no task {id}; {count} have been added");
        }
        ensure!(
            self.edges.len() < MAX_ORCHESTRATION_EDGES,
            "too many edges; the limit is {MAX_ORCHESTRATION_EDGES}"
        );
        self.edges.push((to as u32, from as u32));
        Ok(())
    }

    /// Takes the edges. Tasks keep the order of their ids as far as those allow.
    pub(super) fn order(&mut self) -> Result<SortedGraph> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnPath,
            Placed,
        }
        let (count, mut edges) = (self.nodes.len(), std::mem::take(&mut self.edges));
        edges.sort_unstable();
        edges.dedup();
        let starts = (0..=count).map(|task| edges.partition_point(|edge| (edge.0 as usize) < task));
        let mut order =
            SortedGraph { starts: starts.collect(), tasks: Vec::with_capacity(count), edges };
        let mut marks = vec![Mark::New; count];
        // Each task follows the next one here, and has had so many of its edges looked at.
        let mut path = Vec::new();
        for first in 0..count {
            if marks[first] == Mark::New {
                path.push((first, 0));
            }
            while let Some((task, seen)) = path.last_mut() {
                marks[*task] = Mark::OnPath;
                let Some(&(_, earlier)) = order.edges(*task).get(*seen) else {
                    marks[*task] = Mark::Placed;
                    order.tasks.extend(path.pop().map(|step| step.0));
                    continue;
                };
                *seen += 1;
                match marks[earlier as usize] {
                    Mark::New => path.push((earlier as usize, 0)),
                    Mark::OnPath => return Err(cycle(&path, earlier as usize)),
                    Mark::Placed => {}
                }
            }
        }
        Ok(order)
    }
}

fn cycle(path: &[(usize, usize)], first: usize) -> crate::Error {
    let others = path.iter().rev().map(|step| step.0).take_while(|&task| task != first);
    let mut others: Vec<_> = others.take(LISTED + 1).map(|task| format!("{task} -> ")).collect();
    if let Some(last) = others.get_mut(LISTED) {
        *last = "... -> ".into();
    }
    error!(InvalidArgument, "its tasks form a cycle: {first} -> {}{first}", others.concat())
}
