//! How one child waits for another, with no help from the parent.
//!
//! Each child publishes its [`Progress`]: how far along its ring the tasks have succeeded. A task
//! whose predecessors are in other rings is posted with a [`Mark`] for each of those rings, and its
//! child starts it once their progress has reached the marks. Until then the child is *blocked*.
//!
//! 1. A child publishes a mark only after its answer `Done` has stood against the parent's claim,
//!    and never between a failure and the parent's next post. So no mark is reached by way of a task
//!    that has failed, was killed or has not run.
//! 2. A mark names a position, and not a task. So when a task leaves a ring without success, the
//!    parent takes back every task that has a mark at or after its position, before it posts to
//!    that ring again. None of them can have started, by rule 1.
//! 3. A mark names only tasks that were posted earlier, so children cannot wait in a cycle.
//! 4. The state word of such a task includes a checksum of its marks. The child's claim therefore
//!    fails if the cell was taken back and posted with other marks while the child was looking.
//! 5. A replacement child counts on from where its predecessor's ring ended, so a mark that was
//!    reached stays true.
//! 6. Every child can write to every `Progress`. A stray write gives a word that reaches no mark,
//!    or loses a wake-up. Either only leaves a child blocked, as does a child that is stopped
//!    between its answer and its mark, and the parent takes back the tasks of one that stays so.
//! 7. A published success stands, even if its answer is then overwritten.
//!
//! # Sleeping
//!
//! A blocked child spins, and then sleeps on the futex of the child that it waits for. The pattern
//! is that of the ring. The sleeper writes `wake_at`, fences, and looks at the progress and at its
//! own cell. The other child writes its progress, or the parent empties the cell; then each fences
//! and looks at `wake_at`. A waker clears that and wakes all sleepers, and those that still have to
//! wait write it again. A sleeper reads the futex word before it writes `wake_at`, and the waker
//! changes the word after it has cleared `wake_at`, so no sleeper's request is cleared unnoticed.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use smallvec::SmallVec;

use super::codec;
use crate::os;
use crate::sync::{AtomicU64, Futex, fence};

/// The most marks of one task. They fill a cache line.
pub(crate) const MOST_MARKS: usize = if cfg!(loom) { 1 } else { 8 };
/// The low bits of a mark, which hold its child's index plus one.
const CHILD_BITS: u32 = 16;
/// The low bits of a state word, which hold the checksum of the task's marks.
pub(super) const CHECKSUM_BITS: u32 = 48;
/// Progress is stored as a multiple of this odd number, so that stray writes give no valid word.
const FACTOR: u64 = 0x9E37_79B9_7F4A_7C15;
const INVERSE: u64 = 0xF1DE_83E1_9937_733D;
const _: () = assert!(FACTOR.wrapping_mul(INVERSE) == 1);
/// The bits that may be set in the distance from a mark to a progress that has reached it: those of
/// up to 2^32 tasks.
const PLAUSIBLE: u64 = (u32::MAX as u64) << CHILD_BITS;
/// The longest sleep of a blocked child, in case a stray write has lost its wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) type Marks = SmallVec<[Mark; MOST_MARKS]>;

/// A point in the work of one child: a number of tasks, which wraps around, above the child's index
/// in the process tree. No mark is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark(pub(super) u64);

impl Mark {
    #[inline]
    pub(super) fn new(child: usize, tasks: u64) -> Self {
        Self(tasks << CHILD_BITS | (child as u64 + 1))
    }

    #[inline]
    pub(crate) fn child(self) -> usize {
        usize::from(self.0 as u16).wrapping_sub(1)
    }

    /// Whether it is a later point than `other` in the work of the same child.
    #[inline]
    pub(crate) fn is_after(self, other: Mark) -> bool {
        self.child() == other.child() && self.0.wrapping_sub(other.0) as i64 > 0
    }
}

/// What `marks` add to a state word: zero only if there are none.
#[inline]
pub(super) fn checksum(marks: impl IntoIterator<Item = Mark>) -> u64 {
    let mix = |sum, mark: Mark| codec::mix(sum, mark.0) | 1;
    marks.into_iter().fold(0, mix) % (1 << CHECKSUM_BITS)
}

/// What one child tells the others. All zeros reaches no mark.
#[repr(C, align(128))]
#[derive(Default)]
pub(crate) struct Progress {
    /// The latest mark, times `FACTOR`.
    reached: AtomicU64,
    /// The complement of the earliest mark that a child sleeps until; zero if none sleeps.
    wake_at: AtomicU64,
    sleepers: Futex,
    /// The child's CPU at the end of its latest wait. It is only a hint.
    cpu: std::sync::atomic::AtomicU32,
}

impl Progress {
    /// The caller must fence, and then call [`Progress::wake_if_awaited`].
    #[inline]
    pub(super) fn publish(&self, mark: Mark) {
        // Release "progress": all that the tasks up to the mark wrote.
        self.reached.store(mark.0.wrapping_mul(FACTOR), Release);
    }

    #[inline]
    pub(super) fn has_reached(&self, mark: Mark) -> bool {
        // Acquire "progress".
        let latest = self.reached.load(Acquire).wrapping_mul(INVERSE);
        latest.wrapping_sub(mark.0) & !PLAUSIBLE == 0
    }

    /// Notes the calling child's CPU, and returns it.
    #[inline]
    pub(super) fn note_cpu(&self) -> u32 {
        let cpu = os::current_cpu();
        self.cpu.store(cpu, Relaxed);
        cpu
    }

    pub(super) fn forget_cpu(&self) {
        self.cpu.store(u32::MAX, Relaxed);
    }

    pub(super) fn cpu(&self) -> u32 {
        self.cpu.load(Relaxed)
    }

    /// Sleeps until `mark` may have been reached, unless `is_needless`. That is called after the fence.
    pub(super) fn sleep(&self, mark: Mark, is_needless: impl FnOnce() -> bool) {
        let wakes = self.sleepers.word.load(Acquire);
        self.wake_at.fetch_max(!mark.0, AcqRel);
        fence(SeqCst);
        if !self.has_reached(mark) && !is_needless() {
            self.sleepers.wait(wakes, Some(LONGEST_SLEEP));
        }
    }

    /// Wakes the sleepers, if one of them waits for `mark` or an earlier one. A fence must come first.
    #[inline]
    pub(super) fn wake_if_awaited(&self, mark: Mark) {
        if !self.wake_at.load(Relaxed) <= mark.0 {
            self.wake_at.swap(0, AcqRel);
            self.sleepers.word.fetch_add(1, Release);
            self.sleepers.wake_all();
        }
    }
}

/// The progress of all children, as one of them sees it.
#[derive(Clone, Copy)]
pub(crate) struct Peers<'a> {
    /// By index in the process tree.
    pub(crate) all: &'a [Progress],
    pub(crate) own: usize,
}

impl<'a> Peers<'a> {
    #[inline]
    pub(super) fn own_progress(self) -> &'a Progress {
        &self.all[self.own]
    }
}
