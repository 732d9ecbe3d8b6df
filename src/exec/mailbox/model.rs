//! Every interleaving of the two ends of a ring of two cells:
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test --lib --release --target-dir target/loom model
//! ```
//!
//! No sleep times out here, so a lost wake-up is a deadlock.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread::{self, JoinHandle};

use super::consumer::Damaged;
use super::{Answer, CELLS, Consumer, Doorbell, Fields, Mailbox, Producer, Readiness, Request};
use crate::call::Work;
use crate::spin::SpinBudget;

/// The callable that fails.
const FAILS: u32 = 9;

struct World {
    mailbox: Mailbox,
    doorbell: Doorbell,
    /// A task's buffer. Loom reports any two uses of it that the ring has not ordered.
    buffers: [UnsafeCell<u32>; 10],
}

/// The callables that the child ran with their parameters, and how its loop ended.
type Outcome = (Vec<(u32, Vec<u8>)>, Result<(), Damaged>);

struct Parent<'a> {
    world: &'a World,
    ring: Producer<&'a Mailbox>,
    child: JoinHandle<Outcome>,
}

fn new_mailbox() -> Mailbox {
    Mailbox(Fields {
        asleep: Default::default(),
        wake_at: Default::default(),
        streaming: Default::default(),
        quit: Default::default(),
        readiness: Default::default(),
        message_len: Default::default(),
        task_length: Default::default(),
        message: Default::default(),
        cells: Default::default(),
        spill: Default::default(),
        activity: Default::default(),
        stops: Default::default(),
    })
}

fn child(world: &World) -> Outcome {
    let mut ran = Vec::new();
    let mut consumer = Consumer::new(&world.mailbox, &world.doorbell, SpinBudget(0));
    let run = |id: u32, work: Work<'_>, _: &_| {
        ran.push((id, work.params.to_vec()));
        // SAFETY: loom checks that nobody else is using it.
        world.buffers[id as usize].with_mut(|buffer| unsafe { *buffer += 1 });
        if id == FAILS { Err("no".to_owned()) } else { Ok(()) }
    };
    let end = consumer.serve(run, || ());
    (ran, end)
}

fn new_world() -> Arc<World> {
    Arc::new(World {
        mailbox: new_mailbox(),
        doorbell: Doorbell::default(),
        buffers: Default::default(),
    })
}

fn model(preemptions: usize, test: fn(Parent<'_>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(move || {
        let world = new_world();
        let shared = Arc::clone(&world);
        let child = thread::spawn(move || child(&shared));
        test(Parent { world: &world, ring: Producer::new(&world.mailbox), child });
    });
}

impl Parent<'_> {
    fn try_post(&mut self, callable: u32, params: &[u8]) -> bool {
        let work = Work { params, ..Work::NONE };
        self.ring.post(Request {
            callable,
            work,
            timed: false,
            traced: false,
            overlap: Default::default(),
        })
    }

    fn post(&mut self, callable: u32) {
        // SAFETY: loom checks that nobody else is using it.
        self.world.buffers[callable as usize].with_mut(|buffer| unsafe { *buffer = 10 });
        assert!(self.try_post(callable, &[]));
    }

    fn buffer(&self, callable: u32) -> u32 {
        // SAFETY: as in `post`.
        self.world.buffers[callable as usize].with(|buffer| unsafe { *buffer })
    }

    /// Sleeps, as the supervisor does, until `count` tasks have ended. Gives the first answer.
    fn answer(&mut self, count: usize) -> Answer {
        loop {
            let rings = self.world.doorbell.count();
            self.ring.arm(count);
            match self.ring.poll() {
                Answer::Waiting | Answer::Running => self.world.doorbell.wait(rings, None),
                answer => return answer,
            }
        }
    }

    fn finish(self) -> Outcome {
        self.ring.quit();
        self.child.join().unwrap()
    }

    /// The callables that the child ran, once it has left in good order.
    fn ran(self) -> Vec<u32> {
        let (ran, end) = self.finish();
        assert_eq!(end, Ok(()));
        ran.into_iter().map(|(id, _)| id).collect()
    }
}

#[test]
fn no_wake_up_is_lost_in_either_direction() {
    model(4, |mut parent| {
        parent.post(1);
        parent.ring.wake();
        assert_eq!(parent.answer(1), Answer::Done);
        assert_eq!(parent.buffer(1), 11);
        assert_eq!(parent.ran(), [1]);
    });
}

#[test]
fn a_task_is_run_or_taken_back_but_not_both() {
    model(2, |mut parent| {
        parent.post(1);
        parent.ring.wake();
        let expected = if parent.ring.take_back() {
            assert_eq!(parent.buffer(1), 10);
            parent.post(2);
            parent.ring.wake();
            2
        } else {
            1
        };
        assert_eq!(parent.answer(1), Answer::Done);
        assert_eq!(parent.buffer(expected), 11);
        assert_eq!(parent.ran(), [expected]);
    });
}

#[test]
fn a_task_is_killed_or_finished_but_not_both() {
    model(2, |mut parent| {
        parent.post(1);
        parent.post(2);
        parent.ring.wake();
        if parent.ring.claim_running(0) {
            assert_eq!(parent.ring.poll(), Answer::Running);
            assert!(parent.ring.take_back());
            assert_eq!(parent.finish(), (vec![(1, vec![])], Err(Damaged)));
        } else {
            assert_eq!([parent.answer(2), parent.answer(1)], [Answer::Done, Answer::Done]);
            assert_eq!(parent.ran(), [1, 2]);
        }
    });
}

#[test]
fn the_child_halts_after_a_failure_until_the_rest_is_taken_back() {
    model(2, |mut parent| {
        parent.post(FAILS);
        parent.post(1);
        parent.ring.wake();
        assert_eq!(parent.answer(2), Answer::Failed("no".to_owned()));
        assert!(parent.ring.take_back());
        parent.post(2);
        parent.ring.wake();
        assert_eq!(parent.answer(1), Answer::Done);
        assert_eq!(parent.ran(), [FAILS, 2]);
    });
}

#[test]
fn cells_and_the_spill_area_are_used_again() {
    model(2, |mut parent| {
        let tasks = [(1, vec![1; 24]), (2, vec![2; 8]), (3, vec![3; 32])];
        for (id, params) in &tasks[..CELLS] {
            assert!(parent.try_post(*id, params));
        }
        assert!(!parent.try_post(3, &[]));
        parent.ring.wake();
        assert_eq!(parent.answer(1), Answer::Done);
        assert!(parent.try_post(3, &tasks[CELLS].1));
        parent.ring.wake();
        assert_eq!([parent.answer(2), parent.answer(1)], [Answer::Done, Answer::Done]);
        assert_eq!(parent.finish(), (tasks.to_vec(), Ok(())));
    });
}

#[test]
fn a_failed_start_wakes_the_parent_and_says_why() {
    loom::model(|| {
        let world = new_world();
        let shared = Arc::clone(&world);
        let child = thread::spawn(move || {
            Consumer::new(&shared.mailbox, &shared.doorbell, SpinBudget(0)).announce(Err("why"));
        });
        let ring = Producer::new(&world.mailbox);
        let readiness = loop {
            let rings = world.doorbell.count();
            match ring.readiness() {
                Readiness::Starting => world.doorbell.wait(rings, None),
                readiness => break readiness,
            }
        };
        assert_eq!(readiness, Readiness::Failed("why".to_owned()));
        child.join().unwrap();
    });
}
