//! The tasks that a new one must follow.

use super::slot::ID_BITS;
use super::tracker::{Depend, TaskRef};

/// A duplicate only costs an edge, so it is looked for among this many of the latest.
const LOOK_BACK: usize = 8;

const NEEDS: u64 = 1 << ID_BITS;
const IS_OLD: u64 = 2 << ID_BITS;

/// An edge to be, in one word.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dependency(u64);

impl Dependency {
    #[inline(always)]
    pub(super) fn new(on: u64, needs: bool, is_old: bool) -> Self {
        Self(on | if needs { NEEDS } else { 0 } | if is_old { IS_OLD } else { 0 })
    }

    #[inline(always)]
    pub(super) fn on(self) -> u64 {
        self.0 % NEEDS
    }

    /// Whether a failure of that task cancels this one.
    #[inline]
    pub(super) fn needs(self) -> bool {
        self.0 & NEEDS != 0
    }

    /// Whether that task is known to have ended.
    #[inline]
    pub(super) fn is_old(self) -> bool {
        self.0 & IS_OLD != 0
    }
}

/// Merges most duplicates in `list`, and gives its new length.
#[inline]
pub(super) fn merge_duplicates(list: &mut [Dependency]) -> usize {
    let mut kept = list.len().min(1);
    for at in 1..list.len() {
        let new = list[at];
        match list[..kept].iter_mut().rev().take(LOOK_BACK).find(|known| known.on() == new.on()) {
            Some(known) => known.0 |= new.0,
            None => (list[kept], kept) = (new, kept + 1),
        }
    }
    kept
}

/// Gathers what the tracker finds for task `seq`, into memory that is known to be enough. Tasks
/// before `oldest` have ended, and are left out unless it is to be `COMPLETE`.
pub(super) struct Gatherer<'a, const COMPLETE: bool> {
    list: &'a mut Vec<Dependency>,
    next: *mut Dependency,
    /// The `seq` before the new task's, and how many tasks up to that one may be unfinished.
    latest: u64,
    recent: u64,
}

impl<'a, const COMPLETE: bool> Gatherer<'a, COMPLETE> {
    /// # Safety
    /// It is given at most `most` tasks, not counting the new one itself.
    #[inline(always)]
    pub(super) unsafe fn new(
        list: &'a mut Vec<Dependency>,
        most: usize,
        seq: u64,
        oldest: u64,
    ) -> Self {
        list.reserve(most + 1);
        let next = list.as_mut_ptr().wrapping_add(list.len());
        Self { list, next, latest: seq - 1, recent: seq - oldest }
    }

    #[inline]
    pub(super) fn finish(self) {
        // SAFETY: all before `next` have been written.
        unsafe { self.list.set_len(self.next.offset_from_unsigned(self.list.as_ptr())) };
    }
}

/// It may also be given the new task itself, or one whose `seq` is 0, and ignores both.
impl<const COMPLETE: bool> Depend for Gatherer<'_, COMPLETE> {
    /// Without a branch, which would be hard to predict.
    #[inline(always)]
    fn on(&mut self, task: TaskRef, needs: bool) {
        let age = self.latest.wrapping_sub(task.seq);
        let is_kept = age < if COMPLETE { self.latest } else { self.recent };
        // SAFETY: `new` reserved room for all that are kept, and for one more.
        unsafe {
            self.next.write(Dependency::new(task.id, needs, COMPLETE && age >= self.recent));
            self.next = self.next.add(is_kept.into());
        }
    }
}
