//! Every interleaving of the two ends of a ring of two cells, and of two such rings whose children wait
//! for each other:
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
use super::{
    Answer, CELLS, Consumer, Doorbell, Fields, Mailbox, Mark, Peers, Producer, Progress, Readiness,
    Request,
};
use crate::call::Work;
use crate::spin::SpinBudget;

/// The callable that fails.
const FAILS: u32 = 9;

struct World {
    mailboxes: [Mailbox; 2],
    progress: [Progress; 2],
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
        stops: Default::default(),
        earlier_tasks: Default::default(),
        marks: Default::default(),
        message_len: Default::default(),
        task_length: Default::default(),
        message: Default::default(),
        cells: Default::default(),
        spill: Default::default(),
        activity: Default::default(),
    })
}

fn new_consumer(world: &World, own: usize) -> Consumer<'_> {
    let peers = Peers { all: &world.progress, own };
    Consumer::new(&world.mailboxes[own], &world.doorbell, peers, SpinBudget(0))
}

fn child(world: &World, own: usize) -> Outcome {
    let mut ran = Vec::new();
    let mut consumer = new_consumer(world, own);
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
        mailboxes: [new_mailbox(), new_mailbox()],
        progress: Default::default(),
        doorbell: Doorbell::default(),
        buffers: Default::default(),
    })
}

fn model(preemptions: usize, test: fn(Parent<'_>)) {
    model_of_world(preemptions, move |world| test(Parent::start(world, 0)));
}

fn model_of_world(preemptions: usize, test: impl Fn(&Arc<World>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(move || test(&new_world()));
}

impl<'a> Parent<'a> {
    fn start(world: &'a Arc<World>, index: usize) -> Self {
        let shared = Arc::clone(world);
        let child = thread::spawn(move || child(&shared, index));
        Self { world, ring: Producer::new(&world.mailboxes[index]), child }
    }

    fn take_back(&mut self) -> bool {
        self.ring.take_back(&self.world.progress)
    }

    fn try_post(&mut self, callable: u32, params: &[u8]) -> bool {
        self.try_post_with(callable, params, &[])
    }

    /// Posts a task that waits for the first `tasks` of child 0, and wakes the child.
    fn post_behind(&mut self, callable: u32, tasks: u64) {
        assert!(self.try_post_with(callable, &[], &[Mark::new(0, tasks)]));
        self.ring.wake();
    }

    fn try_post_with(&mut self, callable: u32, params: &[u8], marks: &[Mark]) -> bool {
        let work = Work { params, ..Work::NONE };
        self.ring.post(Request {
            callable,
            work,
            timed: false,
            traced: false,
            overlap: Default::default(),
            marks,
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
        let expected = if parent.take_back() {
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
            assert!(parent.take_back());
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
        assert!(parent.take_back());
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
            new_consumer(&shared, 0).announce(Err("why"));
        });
        let ring = Producer::new(&world.mailboxes[0]);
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

#[test]
fn a_child_releases_another_and_hands_over_its_writes() {
    model_of_world(2, |world| {
        let mut first = Producer::new(&world.mailboxes[0]);
        let request = |marks| Request {
            callable: 1,
            work: Work::NONE,
            timed: false,
            traced: false,
            overlap: Default::default(),
            marks,
        };
        assert!(first.post(request(&[])));
        first.quit();
        let mut second = Parent::start(world, 1);
        // Both tasks write one buffer.
        second.post_behind(1, 1);
        assert_eq!(child(world, 0), (vec![(1, vec![])], Ok(())));
        assert_eq!(second.answer(1), Answer::Done);
        assert_eq!(second.buffer(1), 2);
        assert_eq!(second.ran(), [1]);
    });
}

#[test]
fn a_task_that_waits_for_a_failed_or_killed_one_can_be_taken_back() {
    for is_killed in [false, true] {
        model_of_world(1, move |world| {
            let [mut first, mut second] = [0, 1].map(|index| Parent::start(world, index));
            first.post(if is_killed { 1 } else { FAILS });
            first.ring.wake();
            second.post_behind(2, 1);
            let is_lost = match is_killed {
                true => first.ring.claim_running(0),
                false => first.answer(1) == Answer::Failed("no".to_owned()),
            };
            if is_lost {
                assert!(second.take_back());
                second.post(3);
                second.ring.wake();
            }
            assert_eq!(second.answer(1), Answer::Done);
            assert_eq!(second.ran(), [if is_lost { 3 } else { 2 }]);
            assert_eq!(first.finish().1, if is_killed && is_lost { Err(Damaged) } else { Ok(()) });
        });
    }
}

#[test]
fn a_cell_that_is_posted_again_waits_for_its_new_mark() {
    model_of_world(3, |world| {
        world.progress[0].publish(Mark::new(0, 1));
        let mut parent = Parent::start(world, 1);
        parent.post_behind(1, 1);
        if parent.take_back() {
            parent.post_behind(2, 2);
            assert!(parent.ring.is_blocked() && parent.take_back());
            assert!(parent.ran().is_empty());
        } else {
            assert_eq!(parent.answer(1), Answer::Done);
            assert_eq!(parent.ran(), [1]);
        }
    });
}

#[test]
fn sleepers_on_one_child_do_not_cancel_each_other() {
    model_of_world(3, |world| {
        let marks = [1, 2].map(|tasks| Mark::new(0, tasks));
        let sleepers = marks.map(|mark| {
            let world = Arc::clone(world);
            thread::spawn(move || {
                while !world.progress[0].has_reached(mark) {
                    world.progress[0].sleep(mark, || false);
                }
            })
        });
        for mark in marks {
            world.progress[0].publish(mark);
            crate::sync::fence(std::sync::atomic::Ordering::SeqCst);
            world.progress[0].wake_if_awaited(mark);
        }
        sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
    });
}
