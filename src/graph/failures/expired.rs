//! What is left of the failures whose records have been dropped: enough never to call one a success.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::Table;
use crate::limits::MAX_OUTCOME_AGE;

#[derive(Default)]
pub(super) struct Expired {
    /// For each slot, the first and the last id that was dropped.
    ranges: FxHashMap<usize, (u64, u64)>,
    /// Successes that were recently named in an `after`, the newest in the first set. So a task that
    /// every request follows stays known, however many of them fail.
    successes: [FxHashSet<u64>; 2],
}

impl Expired {
    pub(super) fn add(&mut self, id: u64) {
        let (first, last) = self.ranges.entry(Table::index_of(id)).or_insert((id, id));
        (*first, *last) = (id.min(*first), id.max(*last));
        // It may have been unfinished when it was named.
        self.successes.iter_mut().for_each(|set| _ = set.remove(&id));
    }

    /// Whether `id`, which has no record, may have had one.
    pub(super) fn may_hold(&self, id: u64) -> bool {
        self.ranges
            .get(&Table::index_of(id))
            .is_some_and(|&(first, last)| first <= id && id <= last)
            && !self.successes.iter().any(|set| set.contains(&id))
    }

    pub(super) fn keep_success(&mut self, id: u64) {
        if self.successes[0].len() == MAX_OUTCOME_AGE {
            self.successes.swap(0, 1);
            self.successes[0].clear();
        }
        self.successes[0].insert(id);
    }
}
