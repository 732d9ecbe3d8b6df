//! Which shards have claimed which bytes. It works like the directory of a cache coherence protocol.
//!
//! | a range has | its history is | a claim to read it | a claim to write it |
//! |---|---|---|---|
//! | one owner | all in the owner's tracker | makes both shards readers, or takes the history if a writer still matters | takes the history |
//! | readers | only unfinished reads, each in its own shard | adds a reader | takes the reads from all the others |
//!
//! An argument claims all from its first byte to its last, so tiles that interleave cannot be written
//! through two shards at once.

use std::ops::Range;

use rangemap::RangeMap;
use smallvec::SmallVec;

use super::claims::{PAGE, hull_of};
use super::{Shard, ShardSet, State};
use crate::call::Arg;
use crate::clock::{self, MS};
use crate::engine::task_graph::TaskGraph;
use crate::graph::tracker::Usage;
use crate::sync::MutexGuard;

pub(super) const ALL_BYTES: Range<usize> = 0..usize::MAX;

/// About what a claim costs, in submits. Each use that it moves costs one more.
const CLAIM_COST: u64 = 16;
/// A shard may run up this debt before it is closed: enough to claim the buffers of a full window.
const MOST_DEBT: u64 = 16384 * CLAIM_COST;
/// A claim that meets an update set may have looked at the tasks of a full window, and gains nothing.
const REFUSAL_COST: u64 = MOST_DEBT / 16;
/// How long a shard stays closed. That is many times what the debt has cost.
const CLOSED_FOR: u64 = 1000 * MS;
/// With more ranges than this the shards are merged, which bounds the memory.
const MOST_RANGES: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holders {
    Owner(usize),
    Readers(ShardSet),
}

/// The directory has every byte.
pub(super) struct Directory(RangeMap<usize, Holders>);

impl Default for Directory {
    fn default() -> Self {
        Self(RangeMap::from_iter([(ALL_BYTES, Holders::Owner(0))]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Read,
    Write,
    /// The bytes are taken only if no task has used them.
    IfUnused,
}

#[derive(PartialEq, Eq)]
pub(super) enum Refusal {
    /// The shard is no longer open.
    Closed,
    /// Some of the bytes are in an update set, so the task has to go to shard 0.
    MeetsSet,
}

/// A shard that is claiming bytes.
struct Claimant<'a> {
    graph: &'a TaskGraph,
    directory: &'a mut Directory,
    own: &'a mut Shard,
    /// The last shard that it has taken bytes from.
    partner: Option<usize>,
}

impl Claimant<'_> {
    /// True if another shard has given it bytes that no task has used.
    fn claim(&mut self, bytes: Range<usize>, need: Need) -> Result<bool, Refusal> {
        let clip = |range: &Range<usize>| range.start.max(bytes.start)..range.end.min(bytes.end);
        let parts = self.directory.0.overlapping(&bytes).map(|(range, &it)| (clip(range), it));
        let (own, mut has_unused) = (self.own.index(), false);
        for (part, holders) in parts.collect::<SmallVec<[_; 4]>>() {
            let holders = match (holders, need) {
                (Holders::Owner(owner), _) if owner == own => continue,
                (Holders::Owner(owner), _) => {
                    let (holders, usage) = self.take_from_owner(owner, &part, need)?;
                    has_unused |= usage == Usage::Unused;
                    holders
                }
                (Holders::Readers(_), Need::IfUnused) => continue,
                (Holders::Readers(readers), Need::Read) => Holders::Readers(readers | 1 << own),
                (Holders::Readers(readers), Need::Write) => {
                    for other in (0..ShardSet::BITS as usize).filter(|&it| it != own) {
                        if readers >> other & 1 != 0 {
                            self.take(&mut self.graph.shards.lock(other), &part, false);
                        }
                    }
                    Holders::Owner(own)
                }
            };
            match holders {
                Holders::Owner(owner) if owner != own => continue,
                _ => self.own.claims.grant(part.clone(), holders == Holders::Owner(own)),
            }
            self.directory.0.insert(part, holders);
        }
        Ok(has_unused)
    }

    /// Gives the new holders of `bytes`, and what `owner` knew of them.
    fn take_from_owner(
        &mut self,
        owner: usize,
        bytes: &Range<usize>,
        need: Need,
    ) -> Result<(Holders, Usage), Refusal> {
        let (mut other, own) = (self.graph.shards.lock(owner), self.own.index());
        let usage = other.domain.usage(&self.graph.table, &self.graph.failures, bytes);
        let holders = match (usage, need) {
            (Usage::Readable | Usage::Written | Usage::Updated, Need::IfUnused) => {
                Holders::Owner(owner)
            }
            (Usage::Updated, _) => return Err(Refusal::MeetsSet),
            (Usage::Readable, Need::Read) => {
                other.claims.revoke(bytes.clone());
                other.claims.grant(bytes.clone(), false);
                Holders::Readers(1 << owner | 1 << own)
            }
            _ => {
                self.take(&mut other, bytes, usage == Usage::Written);
                Holders::Owner(own)
            }
        };
        Ok((holders, usage))
    }

    /// Takes the history of `bytes` from `other`, and ends its claim.
    fn take(&mut self, other: &mut Shard, bytes: &Range<usize>, has_writers: bool) {
        let graph = (&self.graph.table, &*self.graph.failures);
        let moved = self.own.domain.take_over(graph, &mut other.domain, bytes, has_writers);
        other.claims.revoke(bytes.clone());
        // Each use has been given a `seq`, which must not count as a submit.
        self.own.claims.debt += moved as u64;
        self.own.claims.paid_until += moved as u64;
        self.partner = Some(other.index());
    }

    fn claim_uses(&mut self, uses: &[Arg]) -> Result<(), Refusal> {
        for arg in uses {
            let Some(bytes) = hull_of(arg).filter(|_| !self.own.claims.allow(arg)) else {
                continue;
            };
            let need = if arg.writes() { Need::Write } else { Need::Read };
            self.own.claims.debt += CLAIM_COST;
            if self.claim(bytes.clone(), need)? {
                // The next new addresses are likely to be nearby.
                let pages = bytes.start / PAGE * PAGE..(bytes.end | (PAGE - 1)).saturating_add(1);
                self.claim(pages, Need::IfUnused)?;
            }
        }
        Ok(())
    }

    /// Closes this shard if its claims cost more than it gains. Shard 0 closes its partner instead.
    fn settle_debt(&mut self) {
        let (claims, seq) = (&mut self.own.claims, self.own.domain.seq());
        let paid = seq - std::mem::replace(&mut claims.paid_until, seq);
        claims.debt = claims.debt.saturating_sub(paid);
        if claims.debt > MOST_DEBT {
            claims.debt = 0;
            let closed = State::Closed { until: clock::now() + CLOSED_FOR };
            match (self.own.index(), self.partner) {
                (0, None) => {}
                (0, Some(partner)) => self.graph.shards.lock(partner).state = closed,
                _ => self.own.state = closed,
            }
        }
    }
}

impl Directory {
    /// Makes `first`, which is shard 0, the owner of all bytes. No other shard may be locked.
    pub(super) fn give_all_to(&mut self, first: &mut Shard, graph: &TaskGraph) {
        let mut claimant = Claimant { graph, directory: self, own: first, partner: None };
        assert!(claimant.claim(ALL_BYTES, Need::Write).is_ok(), "all sets are in shard 0");
    }
}

impl TaskGraph {
    /// Claims the bytes of `uses` for shard `index`, and gives it locked.
    #[cold]
    pub(super) fn claim(
        &self,
        index: usize,
        uses: &[Arg],
    ) -> Result<MutexGuard<'_, Shard>, Refusal> {
        let mut directory = self.shards.directory.lock();
        if directory.0.len() > MOST_RANGES {
            self.lock_shards_with(directory).merge(clock::now() + CLOSED_FOR);
            return Err(Refusal::Closed);
        }
        let mut own = self.shards.lock(index);
        if own.state != State::Open {
            return Err(Refusal::Closed);
        }
        let mut claimant =
            Claimant { graph: self, directory: &mut directory, own: &mut own, partner: None };
        let claimed = claimant.claim_uses(uses);
        claimant.own.claims.debt += if claimed.is_err() { REFUSAL_COST } else { 0 };
        claimant.settle_debt();
        claimed.map(|()| own)
    }
}
