//! The tracker against a model that keeps the history of every byte.

use std::collections::BTreeSet;
use std::convert::Infallible;

use fastrand::Rng;

use super::*;
use crate::call::Access;
use crate::graph::tile::tests::random_tile;

const SIZE: usize = 160;

/// A set of tasks, by `seq`.
type Tasks = u128;

fn task(seq: u64) -> TaskRef {
    TaskRef { id: !seq, seq }
}

fn bit(task: TaskRef) -> Tasks {
    assert_eq!(task.id, !task.seq);
    1 << task.seq
}

fn members(set: Tasks) -> impl Iterator<Item = usize> {
    (0..Tasks::BITS as usize).filter(move |seq| set >> seq & 1 != 0)
}

#[derive(Clone, Copy, Default)]
struct Byte {
    writer: Tasks,
    readers: Tasks,
}

struct Model {
    base: usize,
    bytes: [Byte; SIZE],
    /// All that each task follows through reported edges.
    ancestors: Vec<Tasks>,
    finished: Tasks,
    poisoned: Tasks,
}

impl Progress for Model {
    fn finished(&self, task: TaskRef) -> bool {
        assert!((task.seq as usize) < self.ancestors.len(), "asked about the task being added");
        self.finished & bit(task) != 0
    }

    fn poisoned(&self, task: TaskRef) -> bool {
        self.poisoned & bit(task) != 0
    }
}

impl Model {
    fn offsets(&self, tile: Tile) -> impl Iterator<Item = usize> + use<> {
        let base = self.base;
        tile.runs().flatten().map(move |address| address - base)
    }

    /// The last writers and the readers of `tile`.
    fn users(&self, tile: Tile) -> (Tasks, Tasks) {
        let bytes = self.offsets(tile).map(|at| self.bytes[at]);
        bytes.fold((0, 0), |(writers, readers), byte| {
            (writers | byte.writer, readers | byte.readers)
        })
    }

    /// The tasks that the tracker is free to have dropped as writers.
    fn harmless(&self) -> Tasks {
        self.finished & !self.poisoned
    }

    fn submit(&mut self, tracker: &mut Tracker, args: &[(Tile, Access)]) {
        let me = task(self.ancestors.len() as u64);
        let (mut edges, mut needs) = (0, 0);
        let mut given = 0;
        let mut depend = |before: TaskRef, needed| {
            if before != me && before.seq != 0 {
                given += 1;
                edges |= bit(before);
                needs |= if needed { bit(before) } else { 0 };
            }
        };
        tracker.tidy(self);
        let uses: Vec<_> = args
            .iter()
            .map(|&(tile, access)| tile.as_arg(access != Access::Out, access != Access::In))
            .collect();
        let mut footprint = Footprint::default();
        let Ok(()) = tracker.look_up(&uses, &mut footprint, |_, _| Ok::<_, Infallible>(()));
        match footprint.direct_bound() {
            Some(_) => tracker.enter_direct(&footprint, me, self, &mut depend),
            None => tracker.enter(&footprint, me, self, &mut depend),
        }
        assert!(footprint.direct_bound().is_none_or(|most| given <= most));

        let (mut hazards, mut sources) = (0, 0);
        for &(tile, access) in args {
            let (writers, readers) = self.users(tile);
            hazards |= writers | if access == Access::In { 0 } else { readers };
            sources |= if access == Access::Out { 0 } else { writers };
        }
        let ancestors = members(edges).fold(edges, |all, seq| all | self.ancestors[seq]);
        assert_eq!(edges & !hazards, 0, "an edge without a hazard");
        assert_eq!(hazards & !ancestors & !self.finished, 0, "a hazard without a path");
        assert_eq!(needs & !sources, 0, "needs a task whose output it does not read");
        assert_eq!(sources & !needs & !self.harmless(), 0, "reads an output without needing it");

        self.ancestors.push(ancestors);
        for &(tile, access) in args {
            for at in self.offsets(tile) {
                match access {
                    Access::In => self.bytes[at].readers |= bit(me),
                    _ => self.bytes[at] = Byte { writer: bit(me), readers: 0 },
                }
            }
        }
    }

    /// Finishes a task, after all that it follows.
    fn finish(&mut self, rng: &mut Rng) {
        let seq = rng.usize(..self.ancestors.len());
        for seq in members((self.ancestors[seq] | 1 << seq) & !self.finished) {
            self.finished |= 1 << seq;
            self.poisoned |= Tasks::from(rng.u8(..10) == 0) << seq;
        }
    }

    fn check_users(&self, tracker: &Tracker, tile: Tile) {
        let (writers, readers) = self.users(tile);
        let mut users = 0;
        tracker.users(tile, |user| users |= bit(user));
        assert_eq!(users & !(writers | readers), 0);
        assert_eq!((writers & !self.harmless() | readers & !self.finished) & !users, 0);
    }
}

fn run_against_model(seed: u64, tracker: &mut Tracker) {
    let mut rng = Rng::with_seed(seed);
    let base = [0, 4099, usize::MAX - SIZE][rng.usize(..3)];
    let mut model = Model {
        base,
        bytes: [Byte::default(); SIZE],
        ancestors: vec![0],
        finished: 1,
        poisoned: 0,
    };
    let strides: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(2..40)).collect();
    let known: Vec<_> =
        (0..rng.usize(1..30)).map(|_| random_tile(&mut rng, base, SIZE, &strides)).collect();
    let pick = |rng: &mut Rng| match rng.u8(..4) {
        0 => random_tile(rng, base, SIZE, &strides),
        _ => known[rng.usize(..known.len())],
    };
    let (reads, finishes) = (rng.u8(..100), rng.u8(..12));
    while model.ancestors.len() < Tasks::BITS as usize {
        let access = |rng: &mut Rng| match rng.u8(..100) {
            roll if roll < reads => Access::In,
            roll if roll % 2 == 0 => Access::Out,
            _ => Access::InOut,
        };
        let args: Vec<_> =
            (0..rng.usize(1..4)).map(|_| (pick(&mut rng), access(&mut rng))).collect();
        model.submit(tracker, &args);
        model.check_users(tracker, pick(&mut rng));
        for _ in 0..rng.u8(..=finishes) / 2 {
            model.finish(&mut rng);
        }
        match rng.u8(..40) {
            0 => tracker.limit = 0,
            1 => model.poisoned = 0,
            2 | 3 => {
                let tile = pick(&mut rng);
                tracker.forget(tile);
                model.offsets(tile).for_each(|at| model.bytes[at] = Byte::default());
            }
            _ => {}
        }
    }
}

#[test]
fn edges_match_the_history_of_each_byte() {
    let mut tracker = Tracker::default();
    for seed in 0..2000 {
        println!("seed {seed}");
        run_against_model(seed, &mut tracker);
        tracker.clear();
    }
}

/// Every task up to this one has succeeded.
struct Through(u64);

impl Progress for Through {
    fn finished(&self, task: TaskRef) -> bool {
        task.seq <= self.0
    }

    fn poisoned(&self, _: TaskRef) -> bool {
        false
    }
}

/// Submits tasks of one argument, of which the last `window` are unfinished.
struct Stream {
    tracker: Tracker,
    seq: u64,
    window: u64,
}

impl Stream {
    fn new(window: u64) -> Self {
        Self { tracker: Tracker::default(), seq: 0, window }
    }

    /// The tasks that the new one follows.
    fn submit(&mut self, tile: Tile, access: Access) -> BTreeSet<u64> {
        let progress = Through(self.seq.saturating_sub(self.window));
        self.seq += 1;
        let mut edges = BTreeSet::new();
        let depend = |before: TaskRef, _| _ = edges.insert(before.seq);
        self.tracker.tidy(&progress);
        let shape = self.tracker.shapes.intern(tile).0;
        match access {
            Access::In => self.tracker.read(shape, task(self.seq), &progress, &mut { depend }),
            _ => {
                self.tracker.write(shape, task(self.seq), access == Access::InOut, &mut { depend })
            }
        }
        edges
    }

    fn pieces(&mut self, tile: Tile) -> usize {
        let shape = self.tracker.shapes.intern(tile).0;
        self.tracker.shapes[shape].links.len()
    }
}

#[test]
fn new_addresses_do_not_pile_up() {
    let mut stream = Stream::new(1000);
    for at in 0..2 * ALLOWANCE.1 {
        assert!(stream.submit(Tile::span(8 * at, 8), Access::Out).is_empty());
        assert!(stream.tracker.shapes.len() + stream.tracker.pieces.load() <= ALLOWANCE.1 + 2);
    }
}

#[test]
fn readers_of_a_constant_do_not_pile_up() {
    let mut stream = Stream::new(100);
    for _ in 0..100_000 {
        stream.submit(Tile::span(0, 8), Access::In);
    }
    let edges = stream.submit(Tile::span(0, 8), Access::Out);
    assert!(edges.len() <= 400 && (99_901..=100_000).all(|seq| edges.contains(&seq)));
}

#[test]
fn finished_readers_are_not_handed_down_for_ever() {
    let mut stream = Stream::new(u64::MAX);
    for _ in 0..10_000 {
        stream.submit(Tile::span(0, 8000), Access::In);
    }
    stream.window = 0;
    let slow = (0..1000)
        .filter(|at| !stream.submit(Tile::span(8 * at, 8), Access::Out).is_empty())
        .count();
    assert!(slow < 200, "{slow}");
}

#[test]
fn columns_of_a_matrix_are_one_piece_each() {
    const COLUMNS: usize = 20_000;
    const ROWS: usize = 1 << 20;
    let matrix = Tile::span(4096, 8 * COLUMNS * ROWS);
    let column = |at: usize| Tile::new(matrix.start + 8 * at, 8, ROWS, 8 * COLUMNS);
    let mut stream = Stream::new(u64::MAX);
    stream.submit(matrix, Access::Out);
    for at in 0..COLUMNS {
        assert_eq!(stream.submit(column(at), Access::InOut), BTreeSet::from([1]));
        assert_eq!(stream.pieces(column(at)), 1);
    }
    assert_eq!(stream.submit(matrix, Access::InOut).len(), COLUMNS);
    assert_eq!(stream.pieces(matrix), 1);
}

#[test]
fn reading_merges_pieces_whose_writers_have_finished() {
    let (mut stream, whole) = (Stream::new(10), Tile::span(0, 8000));
    for at in 0..1000 {
        stream.submit(Tile::span(8 * at, 4), Access::Out);
    }
    for _ in 0..100 {
        stream.submit(whole, Access::In);
    }
    assert_eq!(stream.pieces(whole), 1);
    assert!(stream.submit(Tile::span(5, 1), Access::Out).is_superset(&(1091..=1100).collect()));
}

/// Looks `tile` up, raises its stamp and gives the old one.
fn restamp(tracker: &mut Tracker, tile: Tile) -> u64 {
    let mut old = 0;
    let Ok(()) =
        tracker.look_up(&[tile.as_arg(true, true)], &mut Footprint::default(), |_, stamp| {
            old = std::mem::replace(stamp, *stamp + 1);
            Ok::<_, Infallible>(())
        });
    old
}

#[test]
fn a_stamp_stays_with_its_shape() {
    let mut tracker = Tracker::default();
    let stamps = [8, 4, 8].map(|bytes| restamp(&mut tracker, Tile::span(0, bytes)));
    assert_eq!(stamps, [0, 0, 1]);
    tracker.clear();
    assert_eq!(restamp(&mut tracker, Tile::span(0, 8)), 0);
}

#[test]
fn shapes_are_kept_only_if_they_come_back() {
    const BUFFERS: usize = 100_000;
    let mut stream = Stream::new(10);
    let mut sweep = || {
        for at in 0..BUFFERS {
            stream.submit(Tile::span(64 * at, 64), Access::InOut);
        }
        stream.tracker.shapes.len()
    };
    assert!(sweep() <= ALLOWANCE.0);
    sweep();
    assert_eq!(sweep(), BUFFERS);
}
