//! The supervisor thread, which collects the children's answers when no caller does, and runs the
//! timers. It sleeps on the doorbell, which children and other threads ring. With nothing to do it
//! sleeps without a time limit.

use std::time::Duration;

use super::completion::{Completion, CompletionBatch};
use super::executors::{ExecutorId, on_executor};
use super::inspector::Inspector;
use super::lifecycle::Stage;
use crate::clock::{self, MS, NEVER};
use crate::exec::pool::Collector;
use crate::exec::process::Event;
use crate::log;
use crate::sync::Mutex;

/// What the stall watchdog saw last.
#[derive(Default)]
struct Watchdog {
    next: u64,
    ended: u64,
    /// Since when tasks have been unfinished and none has ended.
    since: Option<u64>,
    has_barked: bool,
}

pub(crate) struct Supervisor<'a> {
    pub(super) completion: &'a Completion,
    pub(super) inspector: &'a Inspector,
    /// The events of the process tree that it has yet to handle.
    pub(super) news: &'a Mutex<Vec<Event>>,
    /// `Config::stall`.
    pub(super) stall: Option<Duration>,
}

impl Supervisor<'_> {
    pub(super) fn run(&self) {
        let completion @ Completion { life, executors, .. } = self.completion;
        let (doorbell, mut watchdog) = (executors.control.doorbell(), Watchdog::default());
        let mut temporaries_due = NEVER;
        loop {
            let rings = doorbell.count();
            if life.is(Stage::Closed) || life.is(Stage::Created) {
                return;
            }
            let mut batch = CompletionBatch::new(completion, None);
            for event in std::mem::take(&mut *self.news.lock()) {
                match event {
                    Event::Exited { index, how } => {
                        completion.devices.on_child_exit(index, &how);
                        (executors.pools.iter())
                            .for_each(|pool| pool.on_child_exit(index, &how, &mut batch.ended))
                    }
                    Event::ForkServerLost { how } => {
                        log::warn!("the template process {how}, so children will not be replaced")
                    }
                }
            }
            batch.flush();
            completion.collect(None, Collector::Supervisor);
            let now = clock::now();
            let mut next =
                completion.fire_timers(now).min(self.watch_for_stall(&mut watchdog, now));
            next = next.min(completion.launches.supervise(now, &mut batch));
            next = next.min(executors.staging.supervise(now, |staged| batch.send(staged)));
            temporaries_due = completion.expire_temporaries(now, temporaries_due);
            next = next.min(temporaries_due);
            for id in ExecutorId::ALL {
                next = next.min(on_executor!(executors, id, |it| it.tick(now, &mut batch.ended)));
                batch.flush();
            }
            let (released, due) = completion.devices.supervise(now);
            batch.take_released(released);
            batch.flush();
            next = next.min(due);
            if next > now {
                doorbell.wait(rings, clock::until(next));
            }
        }
    }

    /// Logs a dump, once, when tasks are unfinished and none has ended for too long.
    fn watch_for_stall(&self, dog: &mut Watchdog, now: u64) -> u64 {
        let Some(limit) = self.stall.map(clock::nanos) else { return NEVER };
        let table = &self.completion.graph.table;
        if now >= dog.next {
            dog.next = now.saturating_add((limit / 4).max(MS));
            let unfinished = table.unfinished().count() as u64;
            let ended = table.issued().wrapping_sub(unfinished);
            if std::mem::replace(&mut dog.ended, ended) != ended || unfinished == 0 {
                (dog.since, dog.has_barked) = (None, false);
            }
            if unfinished != 0
                && now - *dog.since.get_or_insert(now) >= limit
                && !std::mem::replace(&mut dog.has_barked, true)
                && let Ok(dump) = self.inspector.dump()
            {
                log::warn!("stalled: no task has ended for {} ms; {}", limit / MS, dump.trim_end());
            }
        }
        dog.next
    }
}
