//! Host tasks that follow each other on a queue. One node of the graph runs them all, since handing a
//! task to the stream's thread costs ten times as much as a small collective.

use std::collections::VecDeque;
use std::sync::Mutex;

use sys::Call;

use crate::error::Result;
use crate::lock;

/// One run of a host task. Dropping it instead tells the task's owner.
pub type Entry = Box<dyn FnOnce(*const Call) -> Result<()> + Send>;

/// The entries that have not started; `None` once it takes no more.
pub struct Batch(Mutex<Option<VecDeque<Entry>>>);

impl Batch {
    pub fn new(first: Entry) -> Self {
        Self(Mutex::new(Some([first].into())))
    }

    /// Gives `entry` back if the batch has ended.
    pub fn push(&self, entry: Entry) -> std::result::Result<(), Entry> {
        let mut entries = lock(&self.0);
        let Some(entries) = entries.as_mut() else { return Err(entry) };
        entries.push_back(entry);
        Ok(())
    }

    /// Takes the next entry. If there is none, the batch has ended.
    pub fn pop(&self) -> Option<Entry> {
        let mut entries = lock(&self.0);
        let next = entries.as_mut()?.pop_front();
        if next.is_none() {
            *entries = None;
        }
        next
    }

    /// Ends it, and drops the entries that are left.
    pub fn end(&self) {
        let left = lock(&self.0).take();
        drop(left);
    }
}
