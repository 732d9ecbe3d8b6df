//! The failed tasks: what a wait for one gives, who has yet to be told, and which poison is left.
//!
//! Bytes are *poisoned* while their last writer has failed, and a new task that reads them is
//! cancelled. `distworker.h` has the rules for users under "Failures"; `record.rs` has them for one
//! failure. A failure is recorded before its task is seen to end, so whoever has seen the end finds
//! the record, and also sees `Failures::summary` and `Table::may_have_failed` as of then.

mod book;
mod expired;
mod record;

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use self::book::Book;
use self::record::Record;
pub(crate) use self::record::Verdict;
use super::tile::Tile;
use super::{Client, Failure, Fault, Kind, Node, SubmittedBy, Table};
use crate::call::Arg;
use crate::error::error;
use crate::limits::{MAX_OUTCOME_AGE, MAX_UNREPORTED_FAILURES};
use crate::sync::Mutex;
use crate::{Error, Result};

/// What is known of a task that has ended, or has been cancelled before it began.
pub(crate) enum Outcome {
    Succeeded,
    Failed(Failure),
    /// It may have failed, but the record has been dropped.
    Expired,
}

/// Who asks for an outcome, and is thereby told of a failure.
#[derive(Clone, Copy)]
pub(crate) enum Waiter {
    /// A thread outside any task, at a time when the latest task from outside has this `root_seq`.
    Thread(Client, u64),
    /// The running task with this id, at such a time.
    Task(u64, u64),
}

// The bits of `Failures::summary`.
const HAS_POISON: u8 = 1;
const HAS_PARTIAL_POISON: u8 = 2;
const HAS_FAILED_JOBS: u8 = 4;
const IS_CROWDED: u8 = 8;

pub(crate) struct Failures {
    /// What the book holds, for those who need not lock it if the answer is "nothing".
    summary: AtomicU8,
    arena: Range<usize>,
    book: Mutex<Book>,
}

impl Failures {
    pub(crate) fn new(arena: Range<usize>) -> Self {
        Self { summary: AtomicU8::new(0), arena, book: Mutex::default() }
    }

    #[inline]
    fn has(&self, bit: u8) -> bool {
        self.summary.load(Relaxed) & bit != 0
    }

    /// Whether any failure could cancel a new task through the bytes that it reads.
    #[inline]
    pub(crate) fn has_poison(&self) -> bool {
        self.has(HAS_POISON)
    }

    /// Whether a failure still poisons the arena bytes that it wrote, but not the others.
    #[inline]
    pub(super) fn has_partial_poison(&self) -> bool {
        self.has(HAS_PARTIAL_POISON)
    }

    /// Whether [`Failures::check_backlog`] or [`Failures::trim`] has anything to do.
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.has(IS_CROWDED)
    }

    pub(super) fn is_in_arena(&self, arg: &Arg) -> bool {
        self.arena.contains(&arg.ptr.addr())
    }

    fn change<R>(&self, change: impl FnOnce(&mut Book) -> R) -> R {
        let book = &mut *self.book.lock();
        let result = change(book);
        let counts = &book.counts;
        let is_crowded =
            book.is_overfull() || counts.unreported.max(counts.in_jobs) >= MAX_UNREPORTED_FAILURES;
        let bits = [
            (HAS_POISON, counts.poisoning != 0),
            (HAS_PARTIAL_POISON, counts.partial != 0),
            (HAS_FAILED_JOBS, counts.in_jobs != 0),
            (IS_CROWDED, is_crowded),
        ];
        self.summary.store(bits.iter().map(|&(bit, is_set)| bit * u8::from(is_set)).sum(), Relaxed);
        result
    }

    /// Records the failure of `node`, unless it has one already. `upstream` are the failed tasks
    /// that have cancelled it. [`Failures::note_end`] must follow once the node has ended.
    pub(crate) fn record(&self, table: &Table, node: &Node, failure: Failure, upstream: Vec<u64>) {
        let args = node.args();
        // A launch does not keep its bytes as arguments.
        let writes = |in_arena| {
            let is_output = |arg: &Arg| arg.writes() && Tile::of(arg).is_some();
            node.kind() == Kind::Launch
                || args.iter().any(|arg| is_output(arg) && self.is_in_arena(arg) == in_arena)
        };
        let record = Record::failed(failure, writes(true), writes(false), upstream);
        table.note_failure(node.id());
        self.change(|book| book.add(record, node.parent().map(Node::id)));
        super::joins::spoil_joins(node);
    }

    /// Records that the new task of `failure` will run on what a failed task should have written.
    pub(super) fn record_tainted(&self, table: &Table, failure: Failure) {
        table.note_failure(failure.label.id);
        self.change(|book| book.add(Record::tainted(failure), None));
    }

    pub(crate) fn note_end(&self, id: u64) {
        self.change(|book| book.update(id, |record| record.is_live = false));
    }

    /// The failure of task `id`, if it has one that is still on record. Nobody counts as told.
    pub(crate) fn get(&self, table: &Table, id: u64) -> Option<Failure> {
        let find = || {
            let book = self.book.lock();
            book.get(id).filter(|record| !record.is_tainted).map(|record| record.failure.clone())
        };
        table.may_have_failed(id).then(find)?
    }

    /// Whether the bytes that task `id` was the last to write could cancel anybody's task.
    pub(super) fn poisons(&self, table: &Table, id: u64) -> bool {
        self.has_poison()
            && table.may_have_failed(id)
            && self.book.lock().get(id).is_some_and(Record::is_poisoning)
    }

    pub(super) fn is_partial(&self, id: u64) -> bool {
        self.book.lock().get(id).is_some_and(Record::is_partial)
    }

    /// What follows for a new task that reads bytes whose last writer is `id`. `in_arena` says
    /// whether some of those bytes lie in the arena.
    pub(super) fn verdict_on_bytes(
        &self,
        table: &Table,
        id: u64,
        submitter: SubmittedBy,
        in_arena: bool,
    ) -> Option<Verdict> {
        let judge = || Some(self.book.lock().get(id)?.verdict_on_bytes(submitter, in_arena));
        table.may_have_failed(id).then(judge)?
    }

    /// What follows for a new task that has `id` in its `after`.
    pub(super) fn verdict_on_after(
        &self,
        table: &Table,
        id: u64,
        submitter: SubmittedBy,
    ) -> Verdict {
        if !table.may_have_failed(id) {
            return Verdict::Runs;
        }
        let mut book = self.book.lock();
        match book.get(id) {
            Some(record) => record.verdict_on_after(submitter),
            None if book.expired.may_hold(id) => Verdict::Cancelled(expired(id)),
            None => {
                book.expired.keep_success(id);
                Verdict::Runs
            }
        }
    }

    /// The outcome of `id`. If it is a failure, `waiter`, if any, has now been told of it.
    pub(crate) fn report(&self, id: u64, waiter: Option<Waiter>) -> Outcome {
        self.change(|book| {
            let Some(record) = book.get(id) else {
                return if book.expired.may_hold(id) {
                    Outcome::Expired
                } else {
                    Outcome::Succeeded
                };
            };
            let is_its_client =
                matches!(waiter, Some(Waiter::Thread(client, _)) if client == record.client());
            if record.is_tainted && !is_its_client {
                return Outcome::Succeeded;
            }
            let failure = record.failure.clone();
            waiter.inspect(|&waiter| book.tell(id, waiter));
            Outcome::Failed(failure)
        })
    }

    /// The first failure up to the `root_seq` `seq` that no drain has reported, or that is the
    /// `drainer`'s own and was reported to another thread. All of those count as reported.
    pub(crate) fn drain(&self, table: &Table, drainer: Client, seq: u64) -> Option<Failure> {
        table.has_had_failures().then(|| self.change(|book| book.drain(drainer, seq)))?
    }

    /// Ends the failures of a job and their poison, and gives the first. If they are reported to
    /// a task, `waiter`, it has handled those that are nested in it.
    pub(crate) fn end_job(&self, job: Client, waiter: Option<u64>) -> Option<Failure> {
        self.has(HAS_FAILED_JOBS).then(|| self.change(|book| book.end_job(job, waiter)))?
    }

    /// Sees to it that the failures of `tasks`, whose job is gone, end at once.
    pub(crate) fn orphan(&self, table: &Table, tasks: impl Iterator<Item = u64>) {
        self.book.lock().orphan(tasks, |id| table.has_ended(id));
    }

    /// Ends the failures that are nested in `parent`, and gives the fault that it gets from the
    /// first of which it has not been told.
    pub(crate) fn end_parent(&self, parent: u64) -> Option<Fault> {
        self.change(|book| book.end_parent(parent))
    }

    /// Forgets the failure of `id`, as if it had succeeded.
    pub(crate) fn forget(&self, id: u64) {
        self.change(|book| book.remove(id));
    }

    /// Refuses a task of `client` while too many failures wait to be reported.
    pub(crate) fn check_backlog(&self, client: Client) -> Result<()> {
        let book = self.book.lock();
        let (count, awaited) = match client.is_job() {
            true => (book.failures_of(client), "the job's wait"),
            false => (book.counts.unreported, "a wait or a drain"),
        };
        if count < MAX_UNREPORTED_FAILURES {
            return Ok(());
        }
        Err(error!(
            TaskFailed,
            "too many failed and cancelled tasks await {awaited}; the limit is {MAX_UNREPORTED_FAILURES}"
        ))
    }

    /// Drops the oldest of the failures that have been reported. Those of
    /// `last_writers` stay for as long as they poison.
    pub(crate) fn trim(&self, last_writers: &FxHashSet<u64>) {
        self.change(|book| book.trim(last_writers));
    }

    /// Whether [`Failures::trim`] is due.
    pub(crate) fn is_overfull(&self) -> bool {
        self.book.lock().is_overfull()
    }

    /// The number of failures that have yet to be reported.
    pub(crate) fn unreported(&self) -> usize {
        let counts = &self.book.lock().counts;
        counts.unreported + counts.in_jobs
    }

    /// How many tasks have ever failed, and how many were cancelled.
    pub(crate) fn totals(&self) -> (u64, u64) {
        let book = self.book.lock();
        (book.failed, book.cancelled)
    }
}

/// What is said of a task whose outcome is [`Outcome::Expired`].
pub(crate) fn expired(id: u64) -> Error {
    error!(
        Expired,
        "task {id} has an outcome that is too old to be known: more than {MAX_OUTCOME_AGE} failures have been reported since"
    )
}
