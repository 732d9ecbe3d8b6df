//! Which child a ready task goes to.
//!
//! A child is sent about two milliseconds of work, and at least two tasks for each of its workers,
//! so that data moves while they run. The rest waits here. A task waits for the child that holds
//! most of its input for as long as moving that would take; after that, any idle child may have it.

use std::borrow::Borrow;
use std::collections::VecDeque;

use super::copies::Copies;
use super::load::{Child, kind_of};
use crate::clock::US;
use crate::exec::pipeline::Backlog;
use crate::graph::Hold;

/// What moving a task is taken to cost: this, and a nanosecond for each byte.
pub(super) const LATENCY: u64 = 50 * US;

pub(super) struct QueuedTask {
    pub(super) hold: Hold,
    /// Until this time it waits for the child that has its data. Afterwards any child may have it.
    pub(super) movable_at: u64,
}

impl Borrow<Hold> for QueuedTask {
    fn borrow(&self) -> &Hold {
        &self.hold
    }
}

/// The ready tasks that have not been sent.
pub(super) struct Placement {
    /// By type, the tasks that may run anywhere. Each is queued for the child that has its data.
    pub(super) backlogs: [Backlog<QueuedTask>; 4],
    /// By child, the tasks that must run there, while it cannot take them.
    pub(super) bound: Vec<VecDeque<Hold>>,
    /// Those of them that wait until it has answered for a task that was cancelled in flight.
    pub(super) blocked: Vec<VecDeque<Hold>>,
    /// Scratch space: by child, how many bytes of a task's input it holds.
    held: Vec<usize>,
}

impl Placement {
    pub(super) fn new(children: usize) -> Self {
        let [bound, blocked] = [(); 2].map(|()| (0..children).map(|_| VecDeque::new()).collect());
        let backlogs = std::array::from_fn(|_| Backlog::new(children));
        Self { backlogs, bound, blocked, held: vec![0; children] }
    }

    /// The child that holds most of the input of `task`, and how long the task should wait for it;
    /// `None` if all hold the same.
    pub(super) fn preferred_child(
        &mut self,
        task: &Hold,
        copies: &mut Copies,
        children: &[Child],
    ) -> Option<(usize, u64)> {
        let (held, load) = (&mut self.held, |child: usize| &children[child].loads[kind_of(task)]);
        held.fill(0);
        copies.count_held(task.args(), held);
        (0..held.len()).filter(|&child| load(child).workers == 0).for_each(|it| held[it] = 0);
        let most = held.iter().copied().max().filter(|&most| held.iter().any(|&it| it < most))?;
        let best = (0..held.len()).filter(|&child| held[child] == most);
        let best = best.min_by_key(|&child| load(child).occupied())?;
        let second = (0..held.len()).filter(|&child| child != best).map(|it| held[it]).max()?;
        Some((best, if most == second { 0 } else { LATENCY + (most - second) as u64 }))
    }

    /// The least busy child that has room and a task to take, with that task.
    pub(super) fn choose(
        &mut self,
        kind: usize,
        children: &[Child],
        now: u64,
    ) -> Option<(usize, QueuedTask)> {
        let backlog = Some(&mut self.backlogs[kind]).filter(|backlog| !backlog.is_empty())?;
        let victim = children.iter().enumerate().position(|(index, child)| {
            let first = backlog.of(Some(index)).peek().filter(|_| !child.is_idle(kind));
            first.is_some_and(|(_, queued)| queued.movable_at <= now || !child.is_open())
        });
        let priority = |child| backlog.of(child).peek().map(|(priority, _)| priority);
        let can_take = |&index: &usize| {
            let (child, load) = (&children[index], &children[index].loads[kind]);
            match priority(None).or(priority(Some(index))) {
                Some(_) => child.is_open() && load.wanted < child.depth(kind) && load.workers != 0,
                None => victim.is_some() && child.is_idle(kind),
            }
        };
        let index = (0..children.len()).filter(can_take).min_by_key(|&index| {
            let load = &children[index].loads[kind];
            (u64::from(load.occupied()) << 24) / u64::from(load.workers)
        })?;
        let queued = match priority(Some(index)) {
            own @ Some(_) if own >= priority(None) => backlog.pop(Some(index)),
            _ => backlog.pop(None).or_else(|| backlog.pop(victim)),
        };
        Some((index, queued?))
    }

    /// Takes tasks that fit the idle workers which a poll has found in child `index`: first its
    /// own, and last those that have waited long enough for a child that has none.
    pub(super) fn take_fitting(
        &mut self,
        index: usize,
        kind: usize,
        children: &[Child],
        now: u64,
    ) -> Vec<QueuedTask> {
        let (room, backlog) =
            (|it: usize| children[it].loads[kind].room(), &mut self.backlogs[kind]);
        let (most, mut taken) = (children[index].depth(kind) as usize, Vec::new());
        let others = (0..children.len()).filter(|&other| room(other) == 0).map(Some);
        for child in [Some(index), None].into_iter().chain(others) {
            let mut passed = Vec::new();
            while taken.len() < most
                && let Some(queued) = backlog.pop(child)
            {
                let may_leave = child.is_none_or(|it| it == index || queued.movable_at <= now);
                let fits = may_leave && queued.hold.options().group_size <= room(index);
                if fits { taken.push(queued) } else { passed.push(queued) }
            }
            passed.into_iter().rev().for_each(|queued| backlog.push_front(child, queued));
        }
        taken
    }

    /// Lets the blocked tasks of `child` be tried again.
    pub(super) fn unblock(&mut self, child: usize) {
        self.bound[child].append(&mut self.blocked[child]);
    }

    /// Removes the tasks that are `unwanted`.
    pub(super) fn extract(&mut self, unwanted: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let mut holds = Vec::new();
        for (bound, blocked) in self.bound.iter_mut().zip(&mut self.blocked) {
            for hold in std::mem::take(bound).into_iter().chain(blocked.drain(..)) {
                if unwanted(&hold) { holds.push(hold) } else { bound.push_back(hold) }
            }
        }
        let queued = self.backlogs.iter_mut().flat_map(|backlog| backlog.extract(&unwanted));
        holds.into_iter().chain(queued.map(|queued| queued.hold)).collect()
    }
}
