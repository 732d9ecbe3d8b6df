//! Loom models of the parking protocol. A lost wake-up shows as a deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread::{JoinHandle, spawn};

use super::idle::Numbered;
use super::permits::Permits;
use super::{Grant, Parker, Topic, WaitQueue};
use crate::sync::AtomicU32;

/// Queues reduced to counts. Relaxed, so that the protocol's own fences have to do all the work.
struct World {
    permits: Permits<usize, ()>,
    queued: AtomicU32,
    pinned: AtomicU32,
    done: AtomicU32,
    waiters: WaitQueue,
}

impl Numbered for usize {
    fn number(&self) -> usize {
        *self
    }
}

fn take(count: &AtomicU32) -> bool {
    count.load(Relaxed) != 0 && count.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1)).is_ok()
}

impl World {
    fn has_work(&self) -> bool {
        self.queued.load(Relaxed) != 0
    }

    fn push(&self) {
        self.queued.fetch_add(1, Relaxed);
        self.permits.notify();
    }

    fn finish(&self) {
        self.done.fetch_add(1, Relaxed);
        self.waiters.wake_for_task(1);
    }

    fn wait_for(&self, count: u32) {
        while self.done.load(Relaxed) < count {
            let topics = [Topic::Task(1)].into_iter();
            self.waiters.sleep(topics, None, || self.done.load(Relaxed) < count);
        }
    }

    /// The loop of a pool thread, with a search of one look.
    fn serve(&self, index: usize) {
        let parker = Parker::new(index);
        let mut permit = None;
        loop {
            let has_pinned = || index == 0 && self.pinned.load(Relaxed) != 0;
            self.permits.park(&parker, permit, has_pinned, || self.has_work());
            let (granted, has_task) = match parker.sleep() {
                Grant::Quit => return,
                Grant::Member(granted, ()) => (granted, true),
                // It may have found the task by itself before it was summoned.
                Grant::Permit(granted) => (granted, take(&self.pinned)),
                Grant::Search(granted) if take(&self.queued) => {
                    self.permits.end_search(|| self.has_work());
                    (granted, true)
                }
                Grant::Search(granted) => {
                    self.permits.abandon_search();
                    (granted, false)
                }
            };
            if has_task {
                self.finish();
            }
            permit = Some(granted);
        }
    }
}

fn model(num_permits: usize, cpus: usize, preemptions: usize, caller: fn(&World)) {
    let mut builder = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let (queued, pinned, done, waiters) = Default::default();
        let permits = Permits::new((0..num_permits).collect(), cpus, Box::new(|| ()));
        let world = Arc::new(World { permits, queued, pinned, done, waiters });
        let start = |index| {
            let world = world.clone();
            spawn(move || world.serve(index))
        };
        let threads: Vec<JoinHandle<()>> = (0..num_permits).map(start).collect();
        caller(&world);
        world.permits.set_quit(true);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_task_queued_while_the_thread_parks_is_run() {
    model(1, 8, 2, |world| {
        world.push();
        world.push();
        world.wait_for(2);
    });
}

#[test]
fn a_task_queued_while_another_thread_searches_is_run() {
    model(2, 8, 1, |world| {
        world.push();
        world.push();
        world.wait_for(2);
    });
}

#[test]
fn a_permit_that_a_caller_gives_back_is_used() {
    model(1, 8, 3, |world| {
        let permit = world.permits.borrow();
        world.push();
        permit.into_iter().for_each(|it| world.permits.give_back(it, || world.has_work()));
        world.wait_for(1);
    });
}

#[test]
fn a_deferred_wake_up_happens_when_the_caller_leaves() {
    model(2, 2, 1, |world| {
        world.permits.caller_arrives();
        let permit = world.permits.claim(|| world.has_work());
        world.push();
        world.permits.caller_leaves(|| world.has_work());
        world.wait_for(1);
        world.permits.give_back(permit, || world.has_work());
    });
}

#[test]
fn no_wake_up_is_deferred_for_a_caller_that_runs_tasks_itself() {
    model(2, 2, 1, |world| {
        world.permits.caller_arrives();
        let permit = world.permits.claim(|| world.has_work());
        world.permits.caller_has_permit(true);
        world.push();
        world.wait_for(1);
        world.permits.give_back(permit, || world.has_work());
    });
}

#[test]
fn a_task_that_resumes_gets_the_permit_of_a_thread_that_parks() {
    model(1, 8, 2, |world| {
        world.push();
        let permit = world.permits.claim(|| world.has_work());
        world.permits.give_back(permit, || world.has_work());
        world.wait_for(1);
    });
}

#[test]
fn a_permit_that_was_kept_for_a_caller_is_used_when_it_stops_asking() {
    model(1, 8, 3, |world| {
        world.permits.ask();
        world.push();
        world.permits.stop_asking(|| world.has_work());
        world.wait_for(1);
    });
}

#[test]
fn a_gang_starts_although_a_waker_takes_one_of_its_threads() {
    model(2, 8, 1, |world| {
        world.push();
        world.permits.add_gang(vec![(), ()], Some(0), 0, || world.has_work());
        world.wait_for(3);
    });
}

#[test]
fn a_pinned_task_finds_its_thread() {
    model(1, 8, 3, |world| {
        world.pinned.fetch_add(1, Relaxed);
        world.permits.summon(0, || world.has_work());
        world.push();
        world.wait_for(2);
    });
}

#[test]
fn a_deferred_member_is_run_by_the_caller_or_by_its_thread() {
    model(2, 2, 1, |world| {
        world.permits.caller_arrives();
        world.permits.add_gang(vec![(), ()], None, 0, || world.has_work());
        if let Some(taken) = world.permits.take_member(|()| true) {
            world.permits.park(&taken.parker, None, || false, || world.has_work());
            world.finish();
            world.permits.give_back(taken.permit, || world.has_work());
        }
        world.permits.caller_leaves(|| world.has_work());
        world.wait_for(2);
    });
}

#[test]
fn a_gang_starts_and_the_task_behind_it_too() {
    model(2, 8, 1, |world| {
        world.permits.add_gang(vec![(), ()], None, 0, || world.has_work());
        world.push();
        world.wait_for(3);
    });
}
