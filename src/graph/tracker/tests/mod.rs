//! What the tracker's tests share.

mod boxes;
mod growth;
mod model;
mod retention;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::convert::Infallible;

use super::*;
use crate::call::Access;
use crate::graph::ArgList;

thread_local! {
    pub static HAS_LOW_THRESHOLDS: Cell<bool> = const { Cell::new(false) };
}

/// Set in the id of a join.
const JOIN: u64 = 1 << 40;

fn task(seq: u64) -> TaskRef {
    TaskRef { id: seq, seq }
}

/// Enters `me` as the engine would, and gives what it follows.
fn submit(
    tracker: &mut Tracker,
    me: TaskRef,
    args: &[(Tile, Access)],
    progress: &impl Progress,
    joins: &mut impl Joins,
) -> Vec<(TaskRef, bool)> {
    let mut given = Vec::new();
    let mut depend = |before: TaskRef, needs| {
        given.extend((before != me && before.seq != 0).then_some((before, needs)));
    };
    tracker.tidy(progress);
    let mut list = ArgList::default();
    for (tile, access) in args {
        list.push_tile(tile, *access != Access::Out, *access != Access::In);
    }
    let mut footprint = Footprint::default();
    let Ok(()) = tracker.look_up(&list, &mut footprint, |_, _| Ok::<_, Infallible>(()));
    match footprint.direct_bound() {
        Some(_) => tracker.enter_direct(&footprint, me, progress, &mut depend),
        None => tracker.enter(&mut footprint, me, progress, joins, &mut depend),
    }
    assert!(footprint.direct_bound().is_none_or(|most| given.len() <= most));
    given
}

/// Every task up to this one has ended, and has failed if the flag is set.
#[derive(Clone, Copy)]
struct Through(u64, bool);

impl Progress for Through {
    fn finished(&self, task: TaskRef) -> bool {
        task.seq <= self.0
    }

    fn poisoned(&self, task: TaskRef) -> bool {
        self.1 && self.finished(task)
    }

    fn failed(&self, task: TaskRef) -> bool {
        self.poisoned(task)
    }
}

/// The members of each join so far, and the last task that has ended.
#[derive(Default)]
struct Joined(Vec<Vec<TaskRef>>, u64);

impl Joins for Joined {
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef> {
        self.0.push(members.to_vec());
        let seq = members.iter().map(|member| member.seq).max()?;
        Some(TaskRef { id: JOIN + self.0.len() as u64 - 1, seq })
    }

    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef> {
        self.join_readers(&members.iter().map(|member| member.task).collect::<Vec<_>>())
    }

    fn is_intact(&mut self, join: TaskRef) -> bool {
        join.seq > self.1
    }

    fn is_cancelled_by(&mut self, _: TaskRef) -> bool {
        true
    }
}

impl Joined {
    /// The tasks that `nodes` stand for.
    fn expand(&self, nodes: &[(TaskRef, bool)]) -> BTreeSet<u64> {
        let (mut nodes, mut tasks): (Vec<_>, _) =
            (nodes.iter().map(|node| node.0).collect(), BTreeSet::new());
        while let Some(node) = nodes.pop() {
            match node.id.checked_sub(JOIN) {
                Some(join) => nodes.extend(&self.0[join as usize]),
                None => _ = tasks.insert(node.seq),
            }
        }
        tasks
    }
}

/// Submits tasks, of which the last `window` are unfinished.
#[derive(Default)]
struct Stream {
    tracker: Tracker,
    joins: Joined,
    seq: u64,
    window: u64,
    /// Whether the tasks that have ended have failed.
    fails: bool,
}

impl Stream {
    fn new(window: u64) -> Self {
        Self { window, ..Self::default() }
    }

    fn submit_all(&mut self, args: &[(Tile, Access)]) -> Vec<(TaskRef, bool)> {
        let progress = Through(self.seq.saturating_sub(self.window), self.fails);
        (self.seq, self.joins.1) = (self.seq + 1, progress.0);
        submit(&mut self.tracker, task(self.seq), args, &progress, &mut self.joins)
    }

    /// The tasks that a new one with one argument follows.
    fn submit(&mut self, tile: Tile, access: Access) -> BTreeSet<u64> {
        let given = self.submit_all(&[(tile, access)]);
        self.joins.expand(&given)
    }

    fn pieces(&mut self, tile: Tile) -> usize {
        let shape = self.tracker.shapes.intern_any(&tile).0;
        self.tracker.shapes[shape].links.len()
    }
}
