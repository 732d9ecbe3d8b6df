//! One shard's copy of what it has claimed, which its submitters check without the directory.

use std::hash::BuildHasher;
use std::ops::Range;

use rangemap::RangeMap;
use rustc_hash::FxBuildHasher;

use crate::call::Arg;
use crate::graph::tile::{Hull, Tile};

/// The entries of `Claims::recent`.
const RECENT: usize = 256;

/// The bytes that are claimed together with their neighbours, if nobody has used those.
pub(super) const PAGE: usize = 4096;

#[derive(Default)]
pub(super) struct Claims {
    /// Whether the shard may write each range, or only read it.
    ranges: RangeMap<usize, bool>,
    /// The ranges that have last allowed a use, by a hash of its page. Those at odd places may be written.
    /// It is empty or has its full length.
    recent: Vec<Range<usize>>,
    /// What its claims have cost, in submits, beyond what the submits up to `paid_until` have made up for.
    pub(super) debt: u64,
    pub(super) paid_until: u64,
}

/// From the first byte of `arg` to its last, if it has any.
#[inline]
pub(super) fn hull_of(arg: &Arg) -> Option<Range<usize>> {
    Tile::of(arg).map(|tile| tile.hull())
}

impl Claims {
    #[inline]
    pub(super) fn allow(&mut self, arg: &Arg) -> bool {
        let Some(bytes) = hull_of(arg) else { return true };
        let hash = FxBuildHasher.hash_one(bytes.start / PAGE) as usize % RECENT;
        let place = hash & !1 | usize::from(arg.writes());
        self.recent.get(place).is_some_and(|it| it.start <= bytes.start && bytes.end <= it.end)
            || self.look_up(bytes, arg.writes(), place)
    }

    #[inline(never)]
    fn look_up(&mut self, bytes: Range<usize>, writes: bool, place: usize) -> bool {
        let mut allowed = bytes.start..bytes.start;
        for (range, &may_write) in self.ranges.overlapping(&bytes) {
            if range.start > allowed.end || writes && !may_write {
                return false;
            }
            allowed = allowed.start.min(range.start)..range.end;
        }
        self.recent.resize(RECENT, 0..0);
        self.recent[place] = allowed.clone();
        bytes.end <= allowed.end
    }

    /// Lets the shard read `bytes`, and write them too if it `may_write`.
    pub(super) fn grant(&mut self, bytes: Range<usize>, may_write: bool) {
        self.ranges.insert(bytes, may_write);
    }

    pub(super) fn revoke(&mut self, bytes: Range<usize>) {
        self.ranges.remove(bytes);
        self.recent.clear();
    }
}
