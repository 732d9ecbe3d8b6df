//! The tracker against a model that keeps the history of every byte.

use fastrand::Rng;

use super::*;
use crate::graph::tile::tests::{random_strides, random_tile};

const SIZE: usize = 160;

/// A set of tasks, by `seq`.
type Tasks = u128;

fn members(set: Tasks) -> impl Iterator<Item = usize> {
    (0..Tasks::BITS as usize).filter(move |seq| set >> seq & 1 != 0)
}

#[derive(Clone, Copy, Default)]
struct Byte {
    writer: Tasks,
    readers: Tasks,
    /// All its users since it was last forgotten.
    past: Tasks,
}

struct Model {
    base: usize,
    bytes: [Byte; SIZE],
    /// All that each task follows through reported edges.
    ancestors: Vec<Tasks>,
    finished: Tasks,
    /// Those that have ever failed, and those of them that are still poisoned.
    failed: Tasks,
    poisoned: Tasks,
    /// Those whose poison cancels the tasks of the current submitter.
    cancelling: Tasks,
    /// The tasks that each join waits for, and those of them whose failure it passes on.
    joins: std::cell::RefCell<Vec<(Tasks, Tasks)>>,
}

impl Progress for Model {
    fn finished(&self, task: TaskRef) -> bool {
        assert!((task.seq as usize) < self.ancestors.len(), "asked about the task being added");
        self.tasks(task) & !self.finished == 0
    }

    fn poisoned(&self, task: TaskRef) -> bool {
        task.id < JOIN && self.poisoned & self.tasks(task) != 0
    }

    fn failed(&self, task: TaskRef) -> bool {
        self.failed & self.tasks(task) != 0
    }
}

/// Makes the joins of a model, and declines some.
struct Joiner<'a>(&'a Model, Rng);

impl Joins for Joiner<'_> {
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef> {
        let tasks = members.iter().fold(0, |all, &member| all | self.0.tasks(member));
        assert_eq!(tasks >> self.0.ancestors.len(), 0, "a join of the task being added");
        let mut joins = self.0.joins.borrow_mut();
        joins.push((tasks, 0));
        let join = TaskRef { id: JOIN + joins.len() as u64 - 1, seq: tasks.ilog2().into() };
        (self.1.u8(..10) != 0).then_some(join)
    }

    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef> {
        assert!(members.iter().all(|it| (it.kind == SourceKind::Join) == (it.task.id >= JOIN)));
        let join = self.join_readers(&members.iter().map(|it| it.task).collect::<Vec<_>>())?;
        let needed = members.iter().filter(|it| it.kind != SourceKind::Failed);
        let needed = needed.fold(0, |all, it| all | self.0.needed(it.task));
        self.0.joins.borrow_mut().last_mut()?.1 = needed;
        Some(join)
    }

    fn is_intact(&mut self, join: TaskRef) -> bool {
        !self.0.finished(join) && self.0.needed(join) & self.0.failed == 0
    }

    fn is_cancelled_by(&mut self, writer: TaskRef) -> bool {
        self.0.cancelling & self.0.tasks(writer) != 0
    }
}

impl Model {
    fn tasks(&self, node: TaskRef) -> Tasks {
        match node.id.checked_sub(JOIN) {
            Some(join) => self.joins.borrow()[join as usize].0,
            None => 1 << node.seq,
        }
    }

    /// The tasks whose failure reaches one that needs `node`.
    fn needed(&self, node: TaskRef) -> Tasks {
        node.id.checked_sub(JOIN).map_or(1 << node.seq, |join| self.joins.borrow()[join as usize].1)
    }

    fn offsets(&self, tile: Tile) -> impl Iterator<Item = usize> + use<> {
        let base = self.base;
        tile.runs().flatten().map(move |address| address - base)
    }

    /// The users of all bytes of `tile`.
    fn users(&self, tile: Tile) -> Byte {
        self.offsets(tile).map(|at| self.bytes[at]).fold(Byte::default(), |all, byte| Byte {
            writer: all.writer | byte.writer,
            readers: all.readers | byte.readers,
            past: all.past | byte.past,
        })
    }

    fn with_ancestors(&self, tasks: Tasks) -> Tasks {
        members(tasks).fold(tasks, |all, seq| all | self.ancestors[seq])
    }

    fn submit(&mut self, tracker: &mut Tracker, args: &[(Tile, Access)], rng: &mut Rng) {
        let me = task(self.ancestors.len() as u64);
        self.cancelling = [0, Tasks::MAX, rng.u128(..)][rng.usize(..3)];
        let (mut edges, mut needs, mut named) = (0, 0, 0);
        for (before, needed) in submit(tracker, me, args, self, &mut Joiner(self, rng.fork())) {
            let needed = if needed { self.needed(before) } else { 0 };
            edges |= self.tasks(before);
            needs |= needed;
            named |= if before.id < JOIN { needed } else { 0 };
            assert!(before.id < JOIN || needed & self.failed == 0, "a failed join");
        }

        let (mut hazards, mut sources, mut past) = (0, 0, 0);
        for &(tile, access) in args {
            let users = self.users(tile);
            hazards |= users.writer | if access == Access::In { 0 } else { users.readers };
            sources |= if access == Access::Out { 0 } else { users.writer };
            past |= if access == Access::In { 0 } else { users.past };
        }
        // A writer may be given an earlier reader of its bytes, which it follows anyway.
        let implied = past & (self.with_ancestors(hazards) | self.finished);
        let ancestors = self.with_ancestors(edges);
        assert_eq!(edges & !hazards & !implied, 0, "an edge without a hazard");
        assert_eq!(hazards & !ancestors & !self.finished, 0, "a hazard without a path");
        assert_eq!(needs & !sources, 0, "needs a task whose output it does not read");
        assert_eq!(
            sources & !needs & !self.finished & !self.failed,
            0,
            "reads an output without needing it"
        );
        let is_cancelled = named & self.poisoned & self.cancelling != 0;
        assert!(is_cancelled || sources & self.poisoned & !named == 0, "poison is hidden");

        self.ancestors.push(ancestors);
        for &(tile, access) in args {
            for at in self.offsets(tile) {
                let (byte, me) = (&mut self.bytes[at], 1 << me.seq);
                byte.past |= me;
                match access {
                    Access::In => byte.readers |= me,
                    _ => (byte.writer, byte.readers) = (me, 0),
                }
            }
        }
    }

    /// Finishes a task, after all that it follows.
    fn finish(&mut self, rng: &mut Rng) {
        let seq = rng.usize(..self.ancestors.len());
        for seq in members((self.ancestors[seq] | 1 << seq) & !self.finished) {
            let failed = Tasks::from(rng.u8(..10) == 0) << seq & !self.failed;
            self.finished |= 1 << seq;
            self.failed |= failed;
            self.poisoned |= failed;
        }
    }

    /// Each unfinished user is one of those that are given as not followed, or precedes one.
    fn check_retire(&self, tracker: &mut Tracker, tile: Tile) {
        let Byte { writer, readers, .. } = self.users(tile);
        let (mut users, mut followed) = (0, 0);
        tracker.retire(tile.start..tile.end(), |user, is_followed| {
            *(if is_followed { &mut followed } else { &mut users }) |= self.tasks(user)
        });
        let last: Tasks = users & !followed;
        let covered = members(last).fold(last, |all, seq| all | self.ancestors[seq]);
        assert_eq!((writer | readers) & !self.finished & !covered, 0);
    }

    fn check_users(&self, tracker: &Tracker, tile: Tile) {
        let Byte { writer, readers, past } = self.users(tile);
        let (mut users, mut writers) = (0, 0);
        tracker.users(tile, |user| users |= self.tasks(user));
        tracker.writers(tile, |user| writers |= 1 << user.id);
        let harmless = self.finished & !self.poisoned;
        assert_eq!(users & !past, 0);
        assert_eq!((writer & !harmless | readers & !self.finished) & !users, 0);
        assert_eq!((writers & !writer, writer & !harmless & !writers), (0, 0));
    }
}

/// Gives the number of joins that were made.
fn run_against_model(seed: u64, tracker: &mut Tracker) -> usize {
    let mut rng = Rng::with_seed(seed);
    let base = [0, 4099, usize::MAX - SIZE][rng.usize(..3)];
    let mut model = Model {
        base,
        bytes: [Byte::default(); SIZE],
        ancestors: vec![0],
        finished: 1,
        failed: 0,
        poisoned: 0,
        cancelling: 0,
        joins: Default::default(),
    };
    let strides = random_strides(&mut rng, seed as usize % 5);
    let known: Vec<_> =
        (0..rng.usize(1..30)).map(|_| random_tile(&mut rng, base, SIZE, &strides)).collect();
    let pick = |rng: &mut Rng| match rng.u8(..4) {
        0 => random_tile(rng, base, SIZE, &strides),
        _ => known[rng.usize(..known.len())],
    };
    // Narrow writes between wide reads are what makes groups.
    let is_fanned = seed % 2 == 1;
    let (reads, finishes) = (rng.u8(..100), rng.u8(..if is_fanned { 4 } else { 12 }));
    let argument = |rng: &mut Rng| {
        let access = match rng.u8(..100) {
            roll if roll < reads => Access::In,
            roll if roll % 2 == 0 => Access::Out,
            _ => Access::InOut,
        };
        let (from, until) = (rng.usize(..SIZE / 2), rng.usize(SIZE / 2..=SIZE));
        let tile = match rng.u8(..8) {
            roll if roll == 0 || !is_fanned => pick(rng),
            _ if access != Access::In => Tile::span(base + rng.usize(..SIZE / 4) * 4, 4),
            1..4 => Tile::span(base, SIZE),
            _ => Tile::span(base + from, until - from),
        };
        (tile, access)
    };
    while model.ancestors.len() < Tasks::BITS as usize {
        let args: Vec<_> = (0..rng.usize(1..4)).map(|_| argument(&mut rng)).collect();
        model.submit(tracker, &args, &mut rng);
        model.check_users(tracker, pick(&mut rng));
        for _ in 0..rng.u8(..=finishes) / 2 {
            model.finish(&mut rng);
        }
        match rng.u8(..40) {
            0 => tracker.limit = 0,
            1 => model.poisoned &= rng.u128(..),
            4 => {
                // A task that is cancelled while it waits is known to fail before it has finished.
                let cancelled =
                    1 << rng.usize(..model.ancestors.len()) & !model.finished & !model.failed;
                model.failed |= cancelled;
                model.poisoned |= cancelled;
            }
            2 | 3 => {
                let tile = pick(&mut rng);
                match tile.is_contiguous() && rng.bool() {
                    true => model.check_retire(tracker, tile),
                    false => tracker.forget(tile),
                }
                model.offsets(tile).for_each(|at| model.bytes[at] = Byte::default());
            }
            _ => {}
        }
    }
    model.joins.into_inner().len()
}

#[test]
fn edges_match_the_history_of_each_byte() {
    let (mut tracker, mut joins) = (Tracker::default(), 0);
    for seed in 0..2500 {
        println!("seed {seed}");
        HAS_LOW_THRESHOLDS.set(seed % 8 > 1);
        joins += run_against_model(seed, &mut tracker);
        tracker.clear();
    }
    assert!(joins > 10_000, "{joins}");
}
