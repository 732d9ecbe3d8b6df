//! Decides whether earlier failures cancel the task that a domain is adding.

use rustc_hash::FxHashSet;

use super::dependencies::Dependency;
use super::failures::Verdict;
use super::tile::Tile;
use super::tracker::Tracker;
use super::{Failure, Failures, Fault, Label, Node, Order, SubmittedBy, Table, TaskId};
use crate::Error;
use crate::call::Arg;
use crate::error::error;

#[derive(Default)]
pub(super) struct PoisonCheck {
    pub(super) submitter: SubmittedBy,
    /// It is kept only while a failure poisons its arena bytes but not its others. Without it every
    /// byte counts as the arena's, which errs towards cancelling.
    arena_reads: Option<ArenaReads>,
}

/// Who has last written the arena bytes that the task reads.
#[derive(Default)]
struct ArenaReads {
    writers: FxHashSet<u64>,
    /// Tiles that have yet to be looked up. That takes time for each of their writers, so it is put
    /// off until it matters, unless the task itself is about to replace those writers.
    pending: Vec<Tile>,
}

impl ArenaReads {
    fn look_up(&mut self, tracker: &Tracker, tile: Tile) {
        tracker.writers(tile, |writer| _ = self.writers.insert(writer.id));
    }

    fn look_up_pending(&mut self, tracker: &Tracker) {
        std::mem::take(&mut self.pending).into_iter().for_each(|tile| self.look_up(tracker, tile));
    }

    fn may_come_from(&self, writer: u64) -> bool {
        !self.pending.is_empty() || self.writers.contains(&writer)
    }
}

impl PoisonCheck {
    /// Comes before the task's `args` are entered in `tracker`.
    #[inline]
    pub(super) fn begin(&mut self, failures: &Failures, tracker: &Tracker, args: &[Arg]) {
        if failures.has_partial_poison() || self.arena_reads.is_some() {
            self.note_arena_reads(failures, tracker, args);
        }
    }

    #[cold]
    fn note_arena_reads(&mut self, failures: &Failures, tracker: &Tracker, args: &[Arg]) {
        self.arena_reads = failures.has_partial_poison().then(|| {
            let in_arena = |wanted: fn(&Arg) -> bool| {
                args.iter()
                    .filter(move |arg| wanted(arg) && failures.is_in_arena(arg))
                    .filter_map(Tile::of)
            };
            let written = in_arena(Arg::writes).map(|tile| tile.start..tile.end());
            let written = written.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            let mut reads = ArenaReads::default();
            for tile in in_arena(Arg::reads) {
                match written
                    .as_ref()
                    .is_some_and(|it| it.start < tile.end() && tile.start < it.end)
                {
                    true => reads.look_up(tracker, tile),
                    false => reads.pending.push(tile),
                }
            }
            reads
        });
    }

    fn verdict(&self, table: &Table, failures: &Failures, writer: u64) -> Option<Verdict> {
        let in_arena = self.arena_reads.as_ref().is_none_or(|reads| reads.may_come_from(writer));
        failures.verdict_on_bytes(table, writer, self.submitter, in_arena)
    }

    /// The first cause, if the failure of `writer` is sure to cancel a task that reads its bytes.
    pub(super) fn cause(&self, table: &Table, failures: &Failures, writer: u64) -> Option<Error> {
        // Only `screen` can look up the pending tiles, on which the answer may depend.
        let has_pending = self.arena_reads.as_ref().is_some_and(|reads| !reads.pending.is_empty());
        if has_pending && failures.is_partial(writer) {
            return None;
        }
        match self.verdict(table, failures, writer)? {
            Verdict::Cancelled(cause) => Some(cause),
            Verdict::Runs | Verdict::Tainted(_) => None,
        }
    }

    /// Leaves only the order of those `dependencies` whose failure does not cancel this task, and
    /// drops those that have ended and cancel nothing.
    pub(super) fn screen(
        &mut self,
        table: &Table,
        failures: &Failures,
        tracker: &Tracker,
        (label, order): (Label, Order),
        dependencies: &mut Vec<Dependency>,
    ) {
        dependencies.retain_mut(|dependency| {
            let writer = dependency.on();
            if !dependency.needs() || !table.may_have_failed(writer) {
                return !dependency.is_old();
            }
            if let Some(reads) = self.arena_reads.as_mut().filter(|_| failures.is_partial(writer)) {
                reads.look_up_pending(tracker);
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

    /// Cancels `node` if it needs bytes from `writer`, and those are poisoned already.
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
