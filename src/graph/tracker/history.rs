//! The hazards of one piece: its last writer, and its readers since.

use smallvec::SmallVec;

use super::{Depend, Joins, Progress, TaskRef, Threshold};

const NOBODY: TaskRef = TaskRef { id: 0, seq: 0 };

/// The room for readers that do not fit in the piece. Most lists never grow again.
const FIRST_SPILL: usize = 16;

/// A longer list of readers is replaced with a join before it is copied to other pieces.
const MOST_COPIED: Threshold = Threshold::new(12, 2);

/// Every reader follows the writer, so whoever follows a reader need not name the writer.
#[derive(PartialEq, Eq)]
pub(super) struct History {
    writer: TaskRef,
    /// Tasks, and joins of them.
    readers: SmallVec<[TaskRef; 2]>,
}

impl Default for History {
    #[inline]
    fn default() -> Self {
        Self { writer: NOBODY, readers: SmallVec::new() }
    }
}

impl Clone for History {
    fn clone(&self) -> Self {
        Self { writer: self.writer, readers: SmallVec::from_slice(&self.readers) }
    }
}

/// Passes on to `depend` all but `task` and `NOBODY`.
#[inline(always)]
fn others(task: TaskRef, depend: &mut impl Depend) -> impl Depend {
    move |other: TaskRef, needs| {
        if other.seq != task.seq && other.seq != NOBODY.seq {
            depend.on(other, needs);
        }
    }
}

impl History {
    #[inline]
    pub fn writer(&self) -> Option<TaskRef> {
        (self.writer.seq != NOBODY.seq).then_some(self.writer)
    }

    pub fn is_empty(&self) -> bool {
        self.writer().is_none() && self.readers.is_empty()
    }

    /// The heap memory of a long list of readers, in units of load.
    #[inline]
    pub fn load(&self) -> usize {
        self.readers.capacity() / 6
    }

    /// Whether the next reader sets off a pruning.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.readers.len() == self.readers.capacity()
    }

    #[inline]
    pub fn readers(&self) -> usize {
        self.readers.len()
    }

    /// Read after write. Adds to `load` what the list of readers grows by.
    #[inline]
    pub fn read(
        &mut self,
        task: TaskRef,
        progress: &(impl Progress + ?Sized),
        load: &mut usize,
        depend: &mut impl Depend,
    ) {
        if self.writer != task && self.readers.last() != Some(&task) {
            self.read_loosely(task, progress, load, &mut others(task, depend));
        }
    }

    /// [`History::read`], but `depend` may be given `task` or `NOBODY`, and `task` be listed twice.
    #[inline(always)]
    pub fn read_loosely(
        &mut self,
        task: TaskRef,
        progress: &(impl Progress + ?Sized),
        load: &mut usize,
        depend: &mut impl Depend,
    ) {
        depend.on(self.writer, true);
        if self.is_full() {
            *load += self.make_room(task.seq, progress);
        }
        let (len, start) = (self.readers.len(), self.readers.as_mut_ptr());
        // SAFETY: the list is not full, and the new element is written before anyone reads it.
        unsafe {
            self.readers.set_len(len + 1);
            start.add(len).write(task);
        }
    }

    /// Leaves the list less than half full, so that a reader costs at most two questions.
    #[inline(never)]
    fn make_room(&mut self, current: u64, progress: &(impl Progress + ?Sized)) -> usize {
        let (capacity, load) = (self.readers.capacity(), self.load());
        self.prune_readers(current, progress);
        if 2 * self.readers.len() >= capacity {
            self.readers.grow((2 * capacity).max(FIRST_SPILL));
        }
        self.load() - load
    }

    /// Write after read and write after write, and read after write if `also_reads`.
    #[inline]
    pub fn write(&mut self, task: TaskRef, also_reads: bool, depend: &mut impl Depend) {
        self.write_loosely(task, also_reads, &mut others(task, depend));
    }

    /// [`History::write`], but `depend` may be given `task` or `NOBODY`.
    #[inline(always)]
    pub fn write_loosely(&mut self, task: TaskRef, also_reads: bool, depend: &mut impl Depend) {
        let (writer, readers) = (std::mem::replace(&mut self.writer, task), &self.readers[..]);
        if also_reads || readers.is_empty() {
            depend.on(writer, also_reads);
        }
        if !readers.is_empty() {
            for &reader in readers {
                depend.on(reader, false);
            }
            // SAFETY: no element is left, and they need no drop.
            unsafe { self.readers.set_len(0) };
        }
    }

    #[inline]
    pub fn is_long(&self) -> bool {
        self.readers.len() > MOST_COPIED.get()
    }

    /// The readers that came after task `seq`, the latest first. The list must be in submit order, as
    /// one is that has inherited none.
    #[inline]
    pub fn readers_after(&self, seq: u64) -> impl Iterator<Item = TaskRef> {
        self.readers.iter().rev().copied().take_while(move |reader| reader.seq > seq)
    }

    /// Whether those would be a long list.
    #[inline]
    pub fn has_many_after(&self, seq: u64) -> bool {
        self.readers.iter().nth_back(MOST_COPIED.get()).is_some_and(|reader| reader.seq > seq)
    }

    /// Replaces the readers in a long list, but for `current`, with one join.
    pub fn condense(&mut self, current: TaskRef, progress: &dyn Progress, joins: &mut dyn Joins) {
        if !self.is_long() {
            return;
        }
        self.prune_readers(current.seq, progress);
        let (own, others): (Vec<_>, Vec<_>) =
            self.readers.iter().partition(|it| it.seq == current.seq);
        if others.len() > MOST_COPIED.get() / 2
            && let Some(join) = joins.join_readers(&others)
        {
            self.readers = [join].into_iter().chain(own.first().copied()).collect();
        }
    }

    /// Adds the readers of a group that these bytes were in, unless the writer follows them already.
    pub fn inherit_readers(&mut self, group: &History) {
        self.readers.extend(group.readers.iter().copied().filter(|it| it.seq > self.writer.seq));
    }

    /// Whether no user orders or cancels anything. Drops readers as far as it looks.
    pub fn is_spent(&mut self, current: TaskRef, progress: &dyn Progress) -> bool {
        let has_finished = |task: TaskRef| task != current && progress.finished(task);
        while self.readers.last().is_some_and(|&reader| has_finished(reader)) {
            self.readers.pop();
        }
        self.readers.is_empty()
            && self.writer().is_none_or(|it| it != current && !progress.matters(it))
    }

    pub fn readers_in_any_order(&self) -> impl Iterator<Item = TaskRef> {
        self.readers.iter().copied()
    }

    pub fn users(&self) -> impl Iterator<Item = TaskRef> {
        self.writer().into_iter().chain(self.readers_in_any_order())
    }

    /// Drops the users that no longer order or cancel anything. Does not ask about `current`.
    #[inline]
    pub fn prune(&mut self, current: Option<TaskRef>, progress: &(impl Progress + ?Sized)) {
        if let Some(writer) = self.writer()
            && Some(writer) != current
            && !progress.matters(writer)
        {
            self.writer = NOBODY;
        }
        if !self.readers.is_empty() {
            self.prune_readers(current.unwrap_or(NOBODY).seq, progress);
        }
    }

    #[inline]
    fn prune_readers(&mut self, current: u64, progress: &(impl Progress + ?Sized)) {
        let readers = self.readers.as_mut_slice();
        let mut kept = 0;
        for at in 0..readers.len() {
            let reader = readers[at];
            if reader.seq == current || !progress.finished(reader) {
                readers[kept] = reader;
                kept += 1;
            }
        }
        self.readers.truncate(kept);
    }

    /// Gives back the room left by a burst of readers.
    pub fn shrink(&mut self) {
        if self.readers.spilled() && self.readers.len() < self.readers.capacity() / 4 {
            self.readers.shrink_to_fit();
        }
    }
}
