//! How long a child's tasks take, as a hint for placing the next ones.

use crate::clock::{self, US};

/// A class of mean running times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TaskLength {
    /// About what it costs the parent to post a task and collect it.
    Tiny = 3,
    /// Too short to have slept, so such tasks need a CPU for all of their time.
    Short = 2,
    /// About what it costs to wake a process, so that such tasks should not wait for the parent.
    Medium = 1,
    /// Any longer task, or one whose length is not known.
    #[default]
    Long = 0,
}

/// The bound of [`TaskLength::Tiny`], in nanoseconds.
const TINY: u64 = 450;
/// The bound of [`TaskLength::Short`].
const SHORT: u64 = 20 * US;
/// The bound of [`TaskLength::Medium`].
const MEDIUM: u64 = 55 * US;
/// While tasks take under 2 µs, only one in this many is timed, to save reading the clock. It is a
/// prime, so that each task of a loop is timed in turn.
const SAMPLE_EVERY: u32 = 13;
/// A longer time counts as this one, so that one preemption is soon forgotten.
const LONGEST: u64 = 3 * SHORT;

impl TaskLength {
    /// Decodes the word in the mailbox. The child may have written anything, so an unknown value
    /// means `Long`.
    pub(super) fn from_word(word: u32) -> Self {
        [Self::Tiny, Self::Short, Self::Medium]
            .into_iter()
            .find(|&it| it as u32 == word)
            .unwrap_or_default()
    }
}

/// Times a sample of the tasks.
pub(super) struct Stopwatch {
    mean: u64,
    skip: u32,
}

impl Stopwatch {
    pub(super) fn new() -> Self {
        Self { mean: LONGEST, skip: 0 }
    }

    /// Returns the current time if this task is to be timed.
    #[inline(always)]
    pub(super) fn start(&mut self) -> Option<u64> {
        let left = self.skip.checked_sub(1);
        self.skip = left.unwrap_or(0);
        left.is_none().then(clock::now)
    }

    pub(super) fn stop(&mut self, began: u64) -> TaskLength {
        self.mean = (3 * self.mean + (clock::now() - began).min(LONGEST)) / 4;
        self.skip = if self.mean < 2 * US { SAMPLE_EVERY - 1 } else { 0 };
        match self.mean {
            ..TINY => TaskLength::Tiny,
            TINY..SHORT => TaskLength::Short,
            SHORT..MEDIUM => TaskLength::Medium,
            _ => TaskLength::Long,
        }
    }
}
