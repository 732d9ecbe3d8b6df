//! The tasks that a new one must follow, gathered without most duplicates.

use super::tracker::{Depend, TaskRef};

/// A duplicate only costs an edge, so it is looked for among this many of the latest.
const LOOK_BACK: usize = 8;

/// An edge to be.
#[derive(Clone, Copy)]
pub(crate) struct Dependency {
    pub(crate) on: u64,
    /// Whether a failure of that task cancels this one.
    pub(crate) needs: bool,
    /// Whether that task is known to have ended.
    pub(super) is_old: bool,
}

/// Whether `list` has `new`, which it then needs if `new` does.
#[inline(always)]
fn merge(list: &mut [Dependency], new: Dependency) -> bool {
    let known = list.iter_mut().rev().take(LOOK_BACK).find(|known| known.on == new.on);
    known.map(|known| known.needs |= new.needs).is_some()
}

/// Adds `new` to `list`, unless it is a duplicate.
pub(super) fn note(list: &mut Vec<Dependency>, new: Dependency) {
    if !merge(list, new) {
        list.push(new);
    }
}

/// Gathers what the tracker finds for task `seq`, into memory that is known to be enough. Tasks
/// before `oldest` have ended, and are left out unless it is to be `COMPLETE`.
pub(super) struct Gatherer<'a, const COMPLETE: bool> {
    list: &'a mut Vec<Dependency>,
    start: *mut Dependency,
    len: usize,
    /// The `seq` before the new task's, and how many tasks up to that one may be unfinished.
    latest: u64,
    recent: u64,
    /// A bit for the age of each task so far, modulo 64, and all those ages or-ed together. While
    /// they are below 64 the bits are exact.
    seen: u64,
    ages: u64,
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
        list.reserve(most);
        let (start, len) = (list.as_mut_ptr(), list.len());
        Self { list, start, len, latest: seq - 1, recent: seq - oldest, seen: 0, ages: 0 }
    }

    #[inline(always)]
    pub(super) fn finish(self) {
        // SAFETY: that many have been written.
        unsafe { self.list.set_len(self.len) };
    }
}

/// It may also be given the new task itself, or one whose `seq` is 0, and ignores both.
impl<const COMPLETE: bool> Depend for Gatherer<'_, COMPLETE> {
    #[inline(always)]
    fn on(&mut self, task: TaskRef, needs: bool) {
        let age = self.latest.wrapping_sub(task.seq);
        if age >= if COMPLETE { self.latest } else { self.recent } {
            return;
        }
        let new = Dependency { on: task.id, needs, is_old: age >= self.recent };
        let bit = 1 << (age % 64);
        self.ages |= age;
        // SAFETY: `len` have been written, and `new` reserved room for all that are to come.
        unsafe {
            let is_known = self.seen & bit != 0
                && (!needs && self.ages < 64
                    || merge(std::slice::from_raw_parts_mut(self.start, self.len), new));
            if !is_known {
                self.start.add(self.len).write(new);
                self.len += 1;
                self.seen |= bit;
            }
        }
    }
}
