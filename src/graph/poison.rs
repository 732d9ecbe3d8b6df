//! Decides whether earlier failures cancel the task that a domain is adding.

use rustc_hash::FxHashSet;

use super::dependencies::Dependency;
use super::failures::Verdict;
use super::tile::Tile;
use super::tracker::Tracker;
use super::{Failure, Failures, Fault, Label, Node, Order, Submitter, Table, TaskId};
use crate::Error;
use crate::call::Arg;
use crate::error::error;

#[derive(Default)]
pub(super) struct PoisonCheck {
    pub(super) submitter: Submitter,
    /// The last writers of the arena bytes that the task reads. They are looked up only while that
    /// can matter; without them every byte counts as the arena's, which errs towards cancelling.
    arena_writers: Option<FxHashSet<u64>>,
}

impl PoisonCheck {
    /// Comes before the task's `args` are entered in `tracker`.
    #[inline(always)]
    pub(super) fn begin(&mut self, failures: &Failures, tracker: &Tracker, args: &[Arg]) {
        if failures.has_partial_poison() || self.arena_writers.is_some() {
            self.find_arena_writers(failures, tracker, args);
        }
    }

    #[cold]
    fn find_arena_writers(&mut self, failures: &Failures, tracker: &Tracker, args: &[Arg]) {
        self.arena_writers = failures.has_partial_poison().then(|| {
            let mut writers = FxHashSet::default();
            let reads = args.iter().filter(|arg| arg.reads() && failures.is_in_arena(arg));
            for tile in reads.filter_map(Tile::of) {
                tracker.writers(tile, |writer| _ = writers.insert(writer.id));
            }
            writers
        });
    }

    fn verdict(&self, table: &Table, failures: &Failures, writer: u64) -> Option<Verdict> {
        let in_arena = self.arena_writers.as_ref().is_none_or(|writers| writers.contains(&writer));
        failures.verdict_on_bytes(table, writer, self.submitter, in_arena)
    }

    /// The first cause, if the failure of `writer` cancels a task that reads its bytes.
    pub(super) fn cause(&self, table: &Table, failures: &Failures, writer: u64) -> Option<Error> {
        match self.verdict(table, failures, writer)? {
            Verdict::Cancelled(cause) => Some(cause),
            Verdict::Runs | Verdict::Tainted(_) => None,
        }
    }

    /// Leaves only the order of those `dependencies` whose failure does not cancel this task, and
    /// drops those that have ended and cancel nothing.
    pub(super) fn screen(
        &self,
        table: &Table,
        failures: &Failures,
        (label, order): (Label, Order),
        dependencies: &mut Vec<Dependency>,
    ) {
        dependencies.retain_mut(|dependency| {
            let writer = dependency.on();
            if !dependency.needs() || !table.may_have_failed(writer) {
                return !dependency.is_old();
            }
            // One that is only tainted may yet fail, and must then cancel this task.
            let has_failed = failures.get(table, writer).is_some();
            match self.verdict(table, failures, writer) {
                Some(Verdict::Cancelled(_)) => return true,
                Some(Verdict::Tainted(cause)) => taint(table, failures, label, order, cause),
                Some(Verdict::Runs) | None => {}
            }
            *dependency = Dependency::new(writer, !has_failed, dependency.is_old());
            !dependency.is_old()
        });
    }

    /// Cancels `node` if it needs bytes from `writer`, which has ended, and those are poisoned.
    #[cold]
    pub(super) fn inherit(&self, table: &Table, failures: &Failures, node: &Node, writer: u64) {
        let cause = match self.verdict(table, failures, writer) {
            Some(Verdict::Cancelled(cause)) => cause,
            // The failure and its drain have both come during this submit.
            Some(Verdict::Tainted(cause)) if failures.get(table, writer).is_some() => cause,
            _ => return,
        };
        node.lock().cancel_for(writer, cause);
    }

    /// Cancels `node` if one of the tasks that it names in `after` has failed, however long ago.
    #[cold]
    pub(super) fn inherit_after(
        &self,
        table: &Table,
        failures: &Failures,
        node: &Node,
        after: &[TaskId],
    ) {
        for &TaskId(id) in after {
            match failures.verdict_on_after(table, id, self.submitter) {
                Verdict::Runs => {}
                Verdict::Cancelled(cause) => node.lock().cancel_for(id, cause),
                Verdict::Tainted(cause) => {
                    taint(table, failures, node.label(), node.order(), cause)
                }
            }
        }
    }
}

fn taint(table: &Table, failures: &Failures, label: Label, order: Order, cause: Error) {
    let error = error!(Cancelled, "ran on what a failed task should have written: {cause}");
    failures
        .record_tainted(table, Failure { label, order, fault: Fault::own(error), origin: cause });
}
