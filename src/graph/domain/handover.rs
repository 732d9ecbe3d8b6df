//! Moving the history of some bytes from one root domain to another.
//!
//! The tracker orders tasks by their `seq`, and takes those before the oldest unfinished one for ended.
//! So each use that is moved gets a `seq` in its new domain, which counts as unfinished until the task has
//! ended. The task itself stays in its own domain. To all later tasks it looks like one of theirs.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;

use super::Domain;
use crate::graph::tile::Tile;
use crate::graph::tracker::{PastUse, TaskRef, Usage};
use crate::graph::{ArgList, Failures, Table};

/// The least length at which ended tasks are looked for behind an unfinished one.
const FIRST_SWEEP: usize = 1024;

/// The tasks of other domains that are in the tracker.
#[derive(Default)]
pub(super) struct ForeignTasks {
    /// Those not yet seen to have ended, by rising `seq`.
    live: VecDeque<TaskRef>,
    /// The length of `live` after the last sweep.
    swept: usize,
}

impl ForeignTasks {
    fn push(&mut self, table: &Table, task: TaskRef) {
        if self.live.len() >= (2 * self.swept).max(FIRST_SWEEP) {
            self.live.retain(|it| !table.has_ended(it.id));
            self.swept = self.live.len();
        }
        self.live.push_back(task);
    }

    /// The `seq` of the oldest that is unfinished.
    #[inline]
    pub(super) fn oldest(&mut self, table: &Table) -> Option<u64> {
        while self.live.pop_front_if(|it| table.has_ended(it.id)).is_some() {}
        self.live.front().map(|it| it.seq)
    }
}

impl Domain {
    pub(crate) fn usage(&self, table: &Table, failures: &Failures, bytes: &Range<usize>) -> Usage {
        self.tracker.usage(Tile::span(bytes.start, bytes.len()), &self.outcomes(table, failures))
    }

    /// Takes the history of `bytes` from `other`, and gives the number of uses in it. With `has_writers`,
    /// the bytes are [`Usage::Written`] there and unused here. Without, only their readers matter.
    pub(crate) fn take_over(
        &mut self,
        (table, failures): (&Table, &Failures),
        other: &mut Domain,
        bytes: &Range<usize>,
        has_writers: bool,
    ) -> usize {
        let (span, outcomes) =
            (Tile::span(bytes.start, bytes.len()), other.outcomes(table, failures));
        let uses = other.tracker.take_uses(span, has_writers, &outcomes);
        self.advance_clock(other.clock());
        for past in &uses {
            self.enter_foreign(table, failures, past);
        }
        if !uses.is_empty() && other.last_with_callback >= other.oldest() {
            self.last_with_callback = self.seq;
        }
        uses.len()
    }

    fn enter_foreign(&mut self, table: &Table, failures: &Failures, past: &PastUse) {
        let args = ArgList::of_tile(&past.tile, !past.writes, past.writes);
        self.tidy_tracker(table, failures);
        let Ok(()) =
            self.tracker.look_up(&args, &mut self.footprint, |_, _| Ok::<_, Infallible>(()));
        self.enter_uses::<false>(table, failures, past.task.id, None);
        // The task has its edges already, and its own domain has judged the poison that it has met.
        self.dependencies.clear();
        self.joins.forget_failures();
        self.seq += 1;
        self.foreign.push(table, TaskRef { id: past.task.id, seq: self.seq });
    }
}
