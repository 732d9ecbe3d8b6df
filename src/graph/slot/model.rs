//! Loom models of a slot's state word and holds: the rules of the parent module.
//!
//! Each task has an output, which is a cell of loom's. A task that runs reads the outputs of its
//! predecessors and writes its own, so loom fails a model in which the two are not ordered.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread::{JoinHandle, spawn};

use super::{EndedRange, Hold, Start, Vacant};
use crate::error::error;
use crate::graph::dependencies::Dependency;
use crate::graph::{Fault, Options, Order, Spec, Table};

struct World {
    table: Table,
    /// By slot: the tasks that have run in it.
    runs: [Cell<u32>; 3],
}

impl World {
    fn runs(&self, id: u64) -> &Cell<u32> {
        &self.runs[Table::index_of(id)]
    }

    /// Fills `vacant` with a task whose parameters are the ids of its predecessors.
    fn fill(mut vacant: Vacant, after: &[u64]) -> Vacant {
        vacant.fill(Spec::default(), &Options::NONE, &[], bytemuck::cast_slice(after), None);
        vacant
    }

    fn submit_queued(&self, vacant: Vacant) -> u64 {
        let id = vacant.id();
        Self::fill(vacant, &[]).publish_queued(Order::default());
        id
    }

    /// Submits a task with edges, and runs it if it turns out to be ready.
    fn submit_linked(&self, vacant: Vacant, after: &[u64]) -> u64 {
        let id = vacant.id();
        let mut linker = Self::fill(vacant, after).publish(Order::default(), after.len());
        for &predecessor in after {
            linker.follow(&self.table, Dependency::new(predecessor, true, false));
        }
        self.release(linker.finish());
        id
    }

    fn submit_unlinked(&self, vacant: Vacant, after: u64) -> u64 {
        let (id, dependencies) = (vacant.id(), [Dependency::new(after, true, false)]);
        Self::fill(vacant, &[after]).publish_unlinked(Order::default(), &dependencies, u64::MAX);
        id
    }

    fn release(&self, hold: Hold) {
        if let Some(last) = hold.release() {
            last.mark_started();
            self.run(last);
        }
    }

    /// What a thread does with an id from a queue. Gives [`World::run`]'s answer.
    fn take(&self, id: u64) -> Option<Ended> {
        match self.table.start(id, &EndedRange::default()) {
            Start::Started(hold) => Some(self.run(hold)),
            Start::Early | Start::Stale => None,
        }
    }

    /// Runs a task, ends it, and runs the successors that this makes ready.
    fn run(&self, hold: Hold) -> Ended {
        for &predecessor in bytemuck::cast_slice(hold.params()) {
            assert_eq!(self.runs(predecessor).get(), 1, "a predecessor has not run");
        }
        let runs = self.runs(hold.id());
        runs.set(runs.get() + 1);
        let (closed, has_failed) = match hold.try_close() {
            Ok(closed) => (closed, false),
            Err(hold) => {
                assert!(hold.lock().take_fault().is_some());
                (hold.close(), true)
            }
        };
        let ended = Ended { has_failed, wakes: closed.waited.is_some() };
        closed.for_each(|(successor, _)| self.release(successor));
        ended
    }

    fn check_ran_once(&self, ids: &[u64]) {
        for &id in ids {
            assert!(self.table.has_ended(id));
            assert_eq!(self.runs(id).get(), 1);
        }
    }
}

struct Ended {
    has_failed: bool,
    wakes: bool,
}

fn take_elsewhere(world: &Arc<World>, id: u64) -> JoinHandle<Option<Ended>> {
    let world = world.clone();
    spawn(move || world.take(id))
}

/// Runs `caller` in each interleaving with at most three preemptions, and gives it three empty
/// slots. It starts one thread only: loom would never finish with two that spin on a lock bit.
fn model(caller: fn(&Arc<World>, [Vacant; 3])) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let (world, mut slots) = (World { table: Table::new(), runs: Default::default() }, vec![]);
        world.table.lend(3, &mut slots).unwrap();
        caller(&Arc::new(world), slots.try_into().ok().unwrap());
    });
}

#[test]
fn an_edge_to_a_task_that_is_ending_is_released_or_not_made() {
    model(|world, [a, b, _]| {
        let first = world.submit_queued(a);
        let thread = take_elsewhere(world, first);
        let second = world.submit_linked(b, &[first]);
        thread.join().unwrap();
        world.check_ran_once(&[first, second]);
    });
}

#[test]
fn one_of_two_predecessors_gets_the_last_hold() {
    model(|world, [a, b, c]| {
        let inputs = [a, b].map(|slot| world.submit_queued(slot));
        let thread = take_elsewhere(world, inputs[0]);
        let last = world.submit_linked(c, &inputs);
        world.take(inputs[1]);
        thread.join().unwrap();
        world.check_ran_once(&[inputs[0], inputs[1], last]);
    });
}

#[test]
fn an_id_that_is_queued_twice_runs_once_and_cannot_start_the_next_task_in_its_slot() {
    model(|world, [a, ..]| {
        let old = world.submit_queued(a);
        let thread = take_elsewhere(world, old);
        let ran_here = world.table.claim(old).map(|hold| world.run(hold)).is_some();
        // SAFETY: this thread had the slot's `Vacant`.
        let new = unsafe { world.table.vacate(old) }.map(|vacant| {
            assert_eq!(world.runs(old).get(), 1);
            world.submit_queued(vacant)
        });
        assert_ne!(thread.join().unwrap().is_some(), ran_here);
        world.check_ran_once(&[old]);
        assert!(new.is_none_or(|new| world.take(new).is_some()));
    });
}

#[test]
fn a_fault_is_seen_at_the_end_unless_the_task_has_ended() {
    model(|world, [a, ..]| {
        let id = world.submit_queued(a);
        let thread = take_elsewhere(world, id);
        let fault = Fault::own(error!(Cancelled, "was cancelled"));
        let was_in_time = world.table.lock(id).map(|mut node| node.fail(fault)).is_some();
        assert_eq!(thread.join().unwrap().unwrap().has_failed, was_in_time);
    });
}

#[test]
fn a_waiter_is_woken_unless_it_sees_the_output() {
    model(|world, [a, ..]| {
        let id = world.submit_queued(a);
        let thread = take_elsewhere(world, id);
        let sleeps = world.table.watch(id);
        if !sleeps {
            world.check_ran_once(&[id]);
        }
        assert_eq!(thread.join().unwrap().unwrap().wakes, sleeps);
    });
}

#[test]
fn a_lazy_edge_to_a_task_that_is_ending_is_released_or_not_made() {
    model(|world, [a, b, _]| {
        let first = world.submit_queued(a);
        let second = world.submit_unlinked(b, first);
        let thread = take_elsewhere(world, first);
        world.take(second);
        thread.join().unwrap();
        world.check_ran_once(&[first, second]);
    });
}

#[test]
fn lazy_edges_are_linked_once_by_a_thread_or_a_caller() {
    model(|world, [a, b, _]| {
        let first = world.submit_queued(a);
        let second = world.submit_unlinked(b, first);
        let thread = take_elsewhere(world, second);
        world.table.link(second);
        world.take(first);
        thread.join().unwrap();
        world.check_ran_once(&[first, second]);
    });
}
