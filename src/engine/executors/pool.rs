//! A pool of child processes as an executor. The work is in `exec/pool`.

use super::Executor;
use crate::exec::pool::{Collector, Ended, Pool};
use crate::graph::{Domain, Hold, Phase, Spec, Table};

impl Executor for Pool {
    #[inline]
    fn dispatch(&self, ready: impl Iterator<Item = Hold>, submitted: bool, ended: &mut Ended) {
        self.enqueue(ready, submitted, ended);
    }

    #[inline]
    fn try_dispatch(&self, hold: Hold, submitted: bool) -> Option<Hold> {
        let spec = hold.spec();
        let needs_more =
            spec.has(Spec::STAGED) || spec.has(Spec::OPTIONS) && !hold.options().is_timing_only();
        if needs_more { Some(hold) } else { self.post_new(hold, submitted) }
    }

    #[inline]
    fn may_go_ahead(&self, table: &Table, domain: &Domain, _has_after: bool) -> bool {
        domain.predecessors().all(|id| table.whereabouts(id).is_some())
    }

    #[inline]
    fn dispatch_ahead(&self, table: &Table, hold: Hold, predecessors: &[u64]) -> Option<Hold> {
        self.post_behind(table, hold, predecessors)
    }

    fn cancel(&self, table: &Table, ids: Vec<u64>, ended: &mut Ended) {
        // A pool checks for a fault when it takes or posts a task, under its lock. So under that
        // lock each of these is either in the pool or never will be.
        let is_here = |&id: &u64| {
            table.state(id).is_some_and(|state| state.phase() != Phase::Waiting)
                || table.whereabouts(id).is_some()
        };
        self.purge(|| ids.iter().any(is_here), ended);
    }

    fn withdraw(&self, id: u64, ended: &mut Ended, condemn: impl FnOnce(bool)) {
        Pool::withdraw(self, id, ended, condemn);
    }

    #[inline]
    fn poll(&self, collector: Collector, ended: &mut Ended) -> Option<usize> {
        (self.busy() != 0).then(|| self.collect(collector, ended))
    }

    fn tick(&self, now: u64, ended: &mut Ended) -> u64 {
        self.supervise(now, ended)
    }

    fn caller_sleeps(&self) {
        self.caller_leaves();
    }
}
