//! The groups of thread tasks that wait for their threads.
//!
//! A group has no permit until it can have them all, so groups cannot deadlock each other. Any
//! group that fits may pass those that do not: one of those may be waiting for a thread whose task
//! is waiting for it. Groups of one shape fit or do not fit together, so only the first of each
//! shape is ever looked at.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The threads that a group needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub(super) size: usize,
    /// The thread of the first member, if the group is pinned.
    pub(super) first: Option<usize>,
}

/// The highest priority, and then the earliest arrival, goes first.
type Rank = (Reverse<i32>, u64);

/// `M` is a member of a group.
pub(super) struct Gangs<M> {
    by_shape: BTreeMap<Shape, BTreeMap<Rank, Vec<M>>>,
    arrivals: u64,
}

impl<M> Default for Gangs<M> {
    fn default() -> Self {
        Self { by_shape: BTreeMap::new(), arrivals: 0 }
    }
}

impl<M> Gangs<M> {
    pub(super) fn push(&mut self, members: Vec<M>, first: Option<usize>, priority: i32) {
        self.arrivals += 1;
        let queue = self.by_shape.entry(Shape { size: members.len(), first }).or_default();
        queue.insert((Reverse(priority), self.arrivals), members);
    }

    /// The shape of the first group among those whose shape `suits`.
    pub(super) fn first(&self, suits: impl Fn(Shape) -> bool) -> Option<Shape> {
        let suitable = self.by_shape.iter().filter(|(shape, _)| suits(**shape));
        suitable.min_by_key(|(_, queue)| queue.keys().next()).map(|(shape, _)| *shape)
    }

    /// Takes the first group of a `shape` that [`Gangs::first`] has given.
    pub(super) fn pop(&mut self, shape: Shape) -> Vec<M> {
        let queue = self.by_shape.get_mut(&shape).expect("it has been given");
        let (_, members) = queue.pop_first().expect("no queue is empty");
        if queue.is_empty() {
            self.by_shape.remove(&shape);
        }
        members
    }

    /// Removes the groups that `unwanted` picks by a member, and gives their members.
    pub(super) fn purge(&mut self, unwanted: impl Fn(&M) -> bool) -> Vec<M> {
        let mut gone = Vec::new();
        self.by_shape.retain(|_, queue| {
            let groups = queue.extract_if(.., |_, members| unwanted(&members[0]));
            gone.extend(groups.flat_map(|(_, members)| members));
            !queue.is_empty()
        });
        gone
    }
}
