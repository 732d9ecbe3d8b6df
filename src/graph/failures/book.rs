//! The records of all failures, indexed by who has yet to be told of them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Waiter;
use super::expired::Expired;
use super::record::{Counts, Rank, Record};
use crate::graph::{Client, Failure, Fault};
use crate::limits::MAX_OUTCOME_AGE;
use crate::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Book {
    records: FxHashMap<u64, Box<Record>>,
    /// Those outside any job or task that no drain has covered.
    undrained: BTreeSet<Rank>,
    /// Those of each client that are not closed.
    by_client: FxHashMap<Client, BTreeSet<Rank>>,
    /// Those that will fail each parent, with their first causes.
    by_parent: FxHashMap<u64, BTreeMap<Rank, Error>>,
    /// Those that have been reported, and apart from them the tainted ones, which must not make the
    /// outcome of a real failure expire.
    reported: Aging,
    tainted: Aging,
    /// Unfinished tasks whose job is gone, and how many were left when the ended were last removed.
    orphans: (FxHashSet<u64>, usize),
    pub(super) expired: Expired,
    pub(super) counts: Counts,
    pub(super) failed: u64,
    pub(super) cancelled: u64,
}

/// Records that may be dropped when they are old.
#[derive(Default)]
struct Aging {
    /// Oldest first. It may hold ids that were removed.
    ids: VecDeque<u64>,
    /// How many of them the last trim had to keep although they were old.
    kept: usize,
}

impl Aging {
    /// It grows by half between two trims, which makes their cost constant for each failure.
    fn is_overfull(&self) -> bool {
        self.ids.len() > (MAX_OUTCOME_AGE + self.kept) * 3 / 2
    }

    /// Removes the old ones that are not `needed`, and gives them.
    fn trim(&mut self, needed: impl Fn(&u64) -> bool) -> Vec<u64> {
        let old = self.ids.drain(..self.ids.len().saturating_sub(MAX_OUTCOME_AGE));
        let (kept, gone): (Vec<_>, _) = old.partition(needed);
        kept.iter().rev().for_each(|&id| self.ids.push_front(id));
        self.kept = kept.len();
        gone
    }
}

/// Removes and gives the ranks of the root tasks up to the `root_seq` `seq`.
fn take_until(ranks: &mut BTreeSet<Rank>, seq: u64) -> BTreeSet<Rank> {
    let later = ranks.split_off(&(seq + 1, 0, 0));
    std::mem::replace(ranks, later)
}

impl Book {
    pub(super) fn get(&self, id: u64) -> Option<&Record> {
        self.records.get(&id).map(|record| &**record)
    }

    pub(super) fn failures_of(&self, client: Client) -> usize {
        self.by_client.get(&client).map_or(0, BTreeSet::len)
    }

    fn failure_at(&self, (.., id): Rank) -> Failure {
        self.records[&id].failure.clone()
    }

    /// Adds `record`, whose task is nested in `parent`, unless that task has failed before.
    pub(super) fn add(&mut self, mut record: Record, parent: Option<u64>) {
        let (id, client, rank) = (record.failure.label.id, record.client(), record.rank());
        match self.get(id).map(|known| known.is_tainted) {
            Some(false) => return,
            Some(true) => self.remove(id),
            None => {}
        }
        if record.is_tainted {
            self.tainted.ids.push_back(id);
        } else if record.failure.fault.kind() == ErrorKind::Cancelled {
            self.cancelled += 1;
        } else {
            self.failed += 1;
        }
        if let Some(parent) = parent {
            self.by_parent.entry(parent).or_default().insert(rank, record.failure.origin.clone());
        } else if !client.is_job() && !record.is_tainted {
            self.undrained.insert(rank);
        }
        if client != Client::NONE {
            self.by_client.entry(client).or_default().insert(rank);
        }
        record.parent = parent;
        let seen = self.link_to_upstream(&record);
        self.counts.add(&record, 1);
        self.records.insert(id, Box::new(record));
        if let Some((seq, is_told)) = seen {
            self.mark_seen(id, seq, is_told);
        }
        if self.orphans.0.remove(&id) {
            self.close(id);
        }
    }

    /// Enters a new root record as the result of its upstream failures. If it was submitted before a
    /// wait reported one of them, it belongs to that report: this gives its `seen_at` and `is_told`.
    fn link_to_upstream(&mut self, new: &Record) -> Option<(u64, bool)> {
        let (order, mut seen) = (new.failure.order, None);
        for id in new.upstream.iter().filter(|_| order.depth == 0) {
            match self.records.get_mut(id).filter(|cause| cause.client() == order.client) {
                Some(cause) if cause.seen_at >= Some(order.root_seq) => {
                    seen = cause.seen_at.map(|seq| (seq, cause.is_told));
                }
                Some(cause) if !cause.is_closed => {
                    let mut list = take(&mut cause.downstream);
                    // A cause may outlive any number of them.
                    if list.len() == list.capacity() {
                        list.retain(|id| self.records.contains_key(id));
                        list.reserve(list.len());
                    }
                    list.push(new.failure.label.id);
                    self.records.get_mut(id).expect("it was found").downstream = list;
                }
                _ => {}
            }
        }
        seen
    }

    /// Changes the record of `id`, if there is one, and keeps the counts and indices in step.
    pub(super) fn update(&mut self, id: u64, change: impl FnOnce(&mut Record)) {
        let Some(record) = self.records.get_mut(&id) else { return };
        let was_reported = record.is_reported();
        self.counts.add(record, -1);
        change(record);
        record.is_closed |=
            record.is_drained && (record.is_told || record.client() == Client::NONE);
        self.counts.add(record, 1);
        if record.is_reported() && !was_reported {
            self.reported.ids.push_back(id);
        }
        if record.is_closed {
            record.downstream = Vec::new();
            Self::unindex(&mut self.by_client, record);
        }
    }

    fn unindex(by_client: &mut FxHashMap<Client, BTreeSet<Rank>>, record: &Record) {
        if let Entry::Occupied(mut ranks) = by_client.entry(record.client())
            && ranks.get_mut().remove(&record.rank())
            && ranks.get().is_empty()
        {
            ranks.remove();
        }
    }

    fn close(&mut self, id: u64) {
        self.update(id, |record| record.is_closed = true);
    }

    pub(super) fn remove(&mut self, id: u64) {
        let Some(record) = self.records.remove(&id) else { return };
        self.counts.add(&record, -1);
        self.undrained.remove(&record.rank());
        Self::unindex(&mut self.by_client, &record);
    }

    fn mark_seen(&mut self, id: u64, seq: u64, is_told: bool) {
        self.update(id, |record| {
            record.seen_at = record.seen_at.max(Some(seq));
            record.is_told |= is_told;
        });
    }

    /// Lets the parent of `id` succeed in spite of it.
    fn excuse(&mut self, id: u64) {
        let Some(record) = self.records.get_mut(&id) else { return };
        let causes = record.parent.take().and_then(|parent| self.by_parent.get_mut(&parent));
        causes.map(|causes| causes.remove(&record.rank()));
    }

    /// `first`, and the failures of its client that `links` leads to. The links are used up, so that
    /// all the walks together take linear time.
    fn walk(&mut self, first: &[u64], links: impl Fn(&mut Record) -> &mut Vec<u64>) -> Vec<u64> {
        let (client, mut found, mut next) = (self.records[&first[0]].client(), first.to_vec(), 0);
        while let Some(id) = found.get(next) {
            let linked = self.records.get_mut(id).map(|record| take(links(record)));
            let is_kin = |id: &u64| self.get(*id).is_some_and(|it| it.client() == client);
            found.extend(linked.into_iter().flatten().filter(is_kin));
            next += 1;
        }
        found
    }

    /// Notes that a wait of `waiter` reports the failure of `id`, and with it those that caused it.
    pub(super) fn tell(&mut self, id: u64, waiter: Waiter) {
        let record = &self.records[&id];
        let (client, parent) = (record.client(), record.parent);
        match waiter {
            Waiter::Task(task, _) if parent == Some(task) => {
                for id in self.walk(&[id], |record| &mut record.upstream) {
                    self.excuse(id);
                    self.update(id, |record| record.is_closed |= !client.is_job());
                }
            }
            _ if record.failure.order.depth != 0 => {}
            Waiter::Task(_, seq) | Waiter::Thread(_, seq) => {
                let is_told = matches!(waiter, Waiter::Thread(thread, _) if thread == client);
                let causes = self.walk(&[id], |record| &mut record.upstream);
                for id in self.walk(&causes, |record| &mut record.downstream) {
                    self.mark_seen(id, seq, is_told);
                }
            }
        }
    }

    pub(super) fn drain(&mut self, drainer: Client, seq: u64) -> Option<Failure> {
        let new = take_until(&mut self.undrained, seq);
        let own = self.by_client.get(&drainer).map(|own| own.range(..(seq + 1, 0, 0)));
        let own: Vec<_> = own.into_iter().flatten().copied().collect();
        let first = new.first().into_iter().chain(own.first()).min();
        let first = first.map(|&rank| self.failure_at(rank));
        new.into_iter().for_each(|(.., id)| self.update(id, |record| record.is_drained = true));
        own.into_iter().for_each(|(.., id)| self.close(id));
        first
    }

    pub(super) fn end_job(&mut self, job: Client, waiter: Option<u64>) -> Option<Failure> {
        let ranks = self.by_client.remove(&job)?;
        let first = ranks.first().map(|&rank| self.failure_at(rank));
        for (.., id) in ranks {
            if self.records[&id].parent == waiter {
                self.excuse(id);
            }
            self.close(id);
        }
        first
    }

    pub(super) fn orphan(
        &mut self,
        ids: impl Iterator<Item = u64>,
        has_ended: impl Fn(u64) -> bool,
    ) {
        let (orphans, kept) = &mut self.orphans;
        orphans.extend(ids);
        if orphans.len() > 2 * *kept {
            orphans.retain(|&id| !has_ended(id));
            orphans.shrink_to(4 * orphans.len());
            *kept = orphans.len();
        }
    }

    pub(super) fn end_parent(&mut self, parent: u64) -> Option<Fault> {
        let causes = self.by_parent.remove(&parent)?;
        for &(.., id) in causes.keys() {
            self.update(id, |record| {
                record.parent = None;
                record.is_closed |= !record.client().is_job();
            });
        }
        causes.into_iter().next().map(|((_, seq, _), cause)| Fault::Nested { seq, cause })
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.reported.is_overfull() || self.tainted.is_overfull()
    }

    /// Drops the old records that have been reported, unless they are still needed.
    pub(super) fn trim(&mut self, last_writers: &FxHashSet<u64>) {
        let Self { records, undrained, reported, tainted, .. } = self;
        let is_needed = |id: &u64| {
            records.get(id).is_some_and(|record| {
                record.is_live
                    || !record.is_reported()
                    || record.is_poisoning() && last_writers.contains(id)
                    || undrained.first() == Some(&record.rank())
            })
        };
        for id in [reported.trim(is_needed), tainted.trim(is_needed)].concat() {
            // A thread that has submitted so many tasks without a wait is a producer, for which a
            // tainted task has succeeded.
            if self.get(id).is_some_and(|record| !record.is_tainted) {
                self.expired.add(id);
            }
            self.remove(id);
        }
        self.records.shrink_to(2 * self.records.len());
    }
}
