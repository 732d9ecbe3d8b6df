//! The join nodes of a domain. A join stands for many tasks that many others have to follow. It has a
//! slot and edges like a task, but no function, no place in the window and no record of failure.
//!
//! A join of writers takes the fault of a member along its edge, and passes it on when it ends. Whether
//! a failure cancels a *new* task depends on the record of that failure, so a join is *spoiled* as
//! soon as a member has one, and no new task follows it. Its stop flag says so. A task may find a join
//! unspoiled and then ended before it has its edge, so the fault stays in the slot until that is reaped.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use smallvec::{SmallVec, smallvec};

use super::dependencies::Dependency;
use super::poison::PoisonCheck;
use super::tracker::{Joins, Source, SourceKind, TaskRef};
use super::{Failures, Hold, Kind, Node, Options, Order, Spec, Table, Vacant};
use crate::Error;

/// The most slots that are kept for later joins.
const KEPT_SLOTS: usize = 64;

#[derive(Default)]
pub(super) struct JoinNodes {
    /// Those not yet seen to have ended, oldest first.
    live: VecDeque<u64>,
    /// The length of `live` after the last sweep.
    swept: usize,
    free: Vec<Vacant>,
    /// The `seq` of the latest task that has used any of this. The rest is about that task.
    user: u64,
    /// The joins of writers that it may have been given.
    followed: Vec<u64>,
    /// A failed writer that is sure to cancel it, and the first cause.
    cancelled_by: Option<(u64, Error)>,
    /// Each member of the joins that were made for it, with its join.
    members: Vec<(u64, u64)>,
}

impl JoinNodes {
    /// Whether the task `seq` has used joins. It must then be published with its edges.
    #[inline]
    pub(super) fn is_used_by(&self, seq: u64) -> bool {
        self.user == seq
    }

    /// Each member of the joins that were made for the task `seq`, with its join.
    pub(super) fn members(&self, seq: u64) -> &[(u64, u64)] {
        if self.is_used_by(seq) { &self.members } else { &[] }
    }

    /// Cancels the `node` that has just been given its edges, if a join that it needs has failed
    /// before it had one, or if the tracker has left out failed writers for the sake of one.
    #[cold]
    pub(super) fn pass_on_failures(&mut self, table: &Table, node: &Node) {
        for &id in &self.followed {
            // SAFETY: the join has not been reaped since it was seen unfinished.
            let Some(mut ended) = (unsafe { table.vacate(id) }) else { continue };
            if let Some((failed, cause)) = ended.notes().upstream_failure() {
                node.lock().cancel_for_all(failed, cause);
            }
        }
        if let Some((writer, cause)) = self.cancelled_by.take() {
            node.lock().cancel_for(writer, cause);
        }
    }

    /// Takes the place of [`JoinNodes::pass_on_failures`] if no node is published.
    pub(super) fn forget_failures(&mut self) {
        self.cancelled_by = None;
    }

    /// Takes back the slots of the joins that have ended: of the oldest, or of `all`.
    fn reap(&mut self, table: &Table, all: bool) {
        let mut reap = |id: &u64| {
            // SAFETY: an entry of `live` stands for the slot's only `Vacant`.
            let Some(mut vacant) = (unsafe { table.vacate(*id) }) else { return false };
            vacant.notes().clear_failure();
            self.free.extend(Some(vacant).filter(|vacant| !vacant.is_worn()));
            true
        };
        if all {
            self.live.retain(|id| !reap(id));
            self.live.shrink_to(2 * self.live.len());
            self.swept = self.live.len();
        }
        while self.live.pop_front_if(|id| reap(id)).is_some() {}
    }

    /// Gives back the slots of all that have ended, and the memory of a burst.
    pub(super) fn shrink(&mut self, table: &Table) {
        if self.user != 0 {
            self.reap(table, true);
            table.take_back(std::mem::take(&mut self.free).into_iter());
            self.members.shrink_to_fit();
        }
    }
}

/// Makes the joins for the task that a domain is adding.
pub(super) struct Joiner<'a> {
    pub(super) nodes: &'a mut JoinNodes,
    pub(super) table: &'a Table,
    pub(super) failures: &'a Failures,
    pub(super) poison: &'a PoisonCheck,
    pub(super) parent: Option<&'a Hold>,
    pub(super) seq: u64,
    pub(super) root_seq: u64,
}

impl Joiner<'_> {
    fn begin(&mut self) {
        let nodes = &mut *self.nodes;
        if std::mem::replace(&mut nodes.user, self.seq) != self.seq {
            nodes.reap(self.table, nodes.live.len() >= 2 * nodes.swept.max(KEPT_SLOTS));
            if nodes.free.len() > 2 * KEPT_SLOTS {
                self.table.take_back(nodes.free.drain(KEPT_SLOTS..));
            }
            nodes.followed.clear();
            nodes.members.clear();
        }
    }

    /// Makes a join behind `members`, each with whether it needs that one. `None` if there is no slot,
    /// or if they have all ended meanwhile.
    fn join(&mut self, members: impl ExactSizeIterator<Item = (TaskRef, bool)>) -> Option<TaskRef> {
        self.begin();
        let Self { nodes, table, parent, .. } = self;
        if nodes.free.is_empty() {
            table.lend(1, &mut nodes.free).ok()?;
        }
        let mut vacant = nodes.free.pop().filter(|vacant| !vacant.is_worn())?;
        let mut join = TaskRef { id: vacant.id(), seq: 0 };
        vacant.fill(Spec::JOIN, &Options::NONE, &[], &[], None);
        parent.inspect(|parent| vacant.nest_in(parent.share()));
        nodes.live.push_back(join.id);
        table.count_joins(1);
        let client = self.poison.submitter.client;
        let order = Order::new(self.seq, self.root_seq, parent.map(|it| &**it), client);
        let mut linker = vacant.publish(order, members.len());
        for (member, needs) in members {
            linker.follow(table, Dependency::new(member.id, needs, false));
            nodes.members.push((member.id, join.id));
            join.seq = join.seq.max(member.seq);
        }
        let Some(last) = linker.finish().release() else { return Some(join) };
        // Nothing follows it yet, and the caller still holds the parent.
        let last_on_parent = last.close().parent.and_then(Hold::release);
        debug_assert!(last_on_parent.is_none());
        None
    }

    fn is_unspoiled(&self, join: u64) -> bool {
        self.table.lock(join).is_some_and(|it| it.node().stop_flag().load(Relaxed) == 0)
    }
}

impl Joins for Joiner<'_> {
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef> {
        self.join(members.iter().map(|&member| (member, false)))
    }

    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef> {
        let join = self.join(members.iter().map(|it| (it.task, it.kind != SourceKind::Failed)))?;
        // Pairs with the fence in `spoil_joins`: either that finds the new edge, or this the failure.
        fence(SeqCst);
        let is_sound = members.iter().all(|&Source { task, kind }| match kind {
            SourceKind::Task => self.failures.get(self.table, task.id).is_none(),
            SourceKind::Failed => true,
            SourceKind::Join => self.is_unspoiled(task.id),
        });
        self.nodes.followed.extend(is_sound.then_some(join.id));
        is_sound.then_some(join)
    }

    fn is_intact(&mut self, join: TaskRef) -> bool {
        self.begin();
        let is_intact = self.is_unspoiled(join.id);
        self.nodes.followed.extend(is_intact.then_some(join.id));
        is_intact
    }

    fn is_cancelled_by(&mut self, writer: TaskRef) -> bool {
        self.begin();
        let Some(cause) = self.poison.cause(self.table, self.failures, writer.id) else {
            return false;
        };
        self.nodes.cancelled_by.get_or_insert((writer.id, cause));
        true
    }
}

/// Keeps new tasks from following the joins that `failed` is a member of, at any depth. It comes after
/// the record of the failure, and before anybody is told of that.
pub(super) fn spoil_joins(failed: &Node) {
    let mut spoiled: SmallVec<[_; 4]> = smallvec![failed];
    while let Some(node) = spoiled.pop() {
        fence(SeqCst);
        let joins = node.successors().filter(|next| next.kind() == Kind::Join);
        spoiled.extend(joins.filter(|join| join.stop_flag().swap(1, Relaxed) == 0));
    }
}
