//! The futures whose exceptions a `drain`, a `close` or a job's `wait` may have to raise.
//!
//! The engine decides what a failure cancels, and reports it as a status and a line of text. The
//! exception itself is an object of this process, so its future is kept here until somebody is told.

use std::collections::BTreeMap;
use std::mem;

use pyo3::prelude::*;

use crate::future::Task;
use crate::interpreter::GilCell;

struct Entry {
    task: Py<Task>,
    /// False for a task that was cancelled.
    is_error: bool,
    /// False for a task that was cancelled because of another.
    is_cause: bool,
}

#[derive(Default)]
struct List {
    /// By their places in submit order.
    unreported: BTreeMap<u64, Entry>,
    unreported_causes: usize,
    /// A drain raises the first failure, even one that its future has raised.
    first_reported: Option<Py<Task>>,
    /// Whether the caller has cancelled one of the tasks.
    has_caller_cancelled: bool,
}

#[derive(Default)]
pub struct Failures(GilCell<List>);

/// What a drain has covered.
#[derive(IntoPyObject)]
pub struct Covered(
    /// The first failure in submit order.
    Option<Py<Task>>,
    /// The first of which nobody has been told.
    Option<Py<Task>>,
);

impl Failures {
    pub fn add(&self, task: &Bound<'_, Task>, is_error: bool, is_cause: bool) {
        let mut list = self.0.get(task.py());
        list.unreported_causes += usize::from(is_cause);
        list.unreported
            .insert(task.get().serial(), Entry { task: task.clone().unbind(), is_error, is_cause });
    }

    pub fn note_cancel(&self, py: Python<'_>) {
        self.0.get(py).has_caller_cancelled = true;
    }

    /// Whether `note_cancel` has been called since this was.
    pub fn take_cancel(&self, py: Python<'_>) -> bool {
        mem::take(&mut self.0.get(py).has_caller_cancelled)
    }

    pub fn is_empty(&self, py: Python<'_>) -> bool {
        self.0.get(py).unreported.is_empty()
    }

    pub fn mark_reported(&self, py: Python<'_>, serial: u64) {
        let mut list = self.0.get(py);
        let Some(Entry { task, is_error, is_cause }) = list.unreported.remove(&serial) else {
            return;
        };
        list.unreported_causes -= usize::from(is_cause);
        // Once every cause is known, so is all that they have cancelled.
        let is_all_known = is_cause && list.unreported_causes == 0;
        let followers =
            if is_all_known { mem::take(&mut list.unreported) } else { BTreeMap::new() };
        let is_first =
            is_error && list.first_reported.as_ref().is_none_or(|it| serial < it.get().serial());
        let dropped = if is_first { list.first_reported.replace(task) } else { Some(task) };
        drop((list, dropped));
        followers.into_values().for_each(|follower| follower.task.get().acknowledge(py));
    }

    /// Forgets the tasks up to the place `last`, which the engine has forgotten too.
    pub fn take(&self, py: Python<'_>, last: u64) -> Covered {
        let mut list = self.0.get(py);
        let later = list.unreported.split_off(&last.saturating_add(1));
        let covered = mem::replace(&mut list.unreported, later);
        list.unreported_causes -= covered.values().filter(|entry| entry.is_cause).count();
        let reported = list.first_reported.take_if(|task| task.get().serial() <= last);
        drop(list);
        let unreported = covered.values().find(|entry| entry.is_error).map(|entry| &entry.task);
        let first = reported.iter().chain(unreported).min_by_key(|task| task.get().serial());
        covered.values().for_each(|entry| entry.task.get().release_arguments(py));
        Covered(first.map(|it| it.clone_ref(py)), unreported.map(|it| it.clone_ref(py)))
    }
}
