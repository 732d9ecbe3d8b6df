//! The supervisor thread, which collects the children's answers when no caller does, and runs the
//! timers. It sleeps on the doorbell, which children and other threads ring. With nothing to do it
//! sleeps without a time limit.

use super::completion_batch::CompletionBatch;
use super::{Engine, Stage};
use crate::clock::{self, MS, NEVER};
use crate::exec::pool::Collector;
use crate::exec::process::Event;
use crate::log;

/// What the stall watchdog saw last.
#[derive(Default)]
struct Watchdog {
    next: u64,
    ended: u64,
    /// Since when tasks have been unfinished and none has ended.
    since: Option<u64>,
    has_barked: bool,
}

impl Engine {
    pub(super) fn supervise(&self) {
        let (doorbell, mut watchdog) = (self.control.doorbell(), Watchdog::default());
        loop {
            let rings = doorbell.count();
            if self.is(Stage::Closed) || self.is(Stage::Created) {
                return;
            }
            let mut batch = CompletionBatch::new(self, None);
            for event in std::mem::take(&mut *self.news.lock()) {
                match event {
                    Event::Exited { index, how } => self
                        .pools
                        .iter()
                        .for_each(|pool| pool.on_child_exit(index, &how, &mut batch.ended)),
                    Event::ForkServerLost { how } => {
                        log::warn!("the template process {how}, so children will not be replaced")
                    }
                }
            }
            batch.flush();
            self.collect(None, Collector::Supervisor);
            let now = clock::now();
            let mut next = self.fire_timers(now).min(self.watch_for_stall(&mut watchdog, now));
            next = next.min(self.staging.supervise(now, |staged| batch.send_staged(staged)));
            for pool in &self.pools {
                next = next.min(pool.supervise(now, &mut batch.ended));
            }
            batch.flush();
            next = next.min(self.supervise_inline_replays(now)).min(self.threads.supervise(now));
            if next > now {
                doorbell.wait(rings, clock::until(next));
            }
        }
    }

    /// Logs a dump, once, when tasks are unfinished and none has ended for too long.
    fn watch_for_stall(&self, dog: &mut Watchdog, now: u64) -> u64 {
        let Some(limit) = self.config.stall.map(clock::nanos) else { return NEVER };
        if now >= dog.next {
            dog.next = now.saturating_add((limit / 4).max(MS));
            let unfinished = self.table.unfinished().count() as u64;
            let ended = self.table.issued().wrapping_sub(unfinished);
            if std::mem::replace(&mut dog.ended, ended) != ended || unfinished == 0 {
                (dog.since, dog.has_barked) = (None, false);
            }
            if unfinished != 0
                && now - *dog.since.get_or_insert(now) >= limit
                && !std::mem::replace(&mut dog.has_barked, true)
                && let Ok(dump) = self.dump()
            {
                log::warn!("stalled: no task has ended for {} ms; {}", limit / MS, dump.trim_end());
            }
        }
        dog.next
    }
}
