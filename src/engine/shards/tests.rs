//! Programs whose tasks go to shards at random, against the same programs in one shard. Their nodes are
//! events, which end in the call that completes them, so the two can be compared after every step.

use fastrand::Rng;

use super::*;
use crate::ErrorKind;
use crate::engine::Worker;
use crate::engine::config::Config;
use crate::engine::task::Task;
use crate::graph::tile::Tile;
use crate::graph::tile::tests::{random_strides, random_tile};
use crate::graph::{ArgList, TaskId};

const SIZE: usize = 160;

fn start(window: u32) -> Worker {
    let worker = Worker::new(Config { window, ..Config::internal(1) }).unwrap();
    worker.init().unwrap();
    worker
}

/// Makes `shard` the home of this thread, and opens it.
fn move_to(worker: &Worker, shard: usize) {
    let shards = &worker.graph.shards;
    let shard = shard % shards.all.len();
    while shards.lock(shard).state != State::Open {
        worker.graph.lock_shards().open_another(u64::MAX);
    }
    HOME.set(Home { shard, stays_until: 0 });
}

fn event(worker: &Worker, args: &[Arg]) -> crate::Result<TaskId> {
    worker.submitter.submit_event(Task { args: args.into(), never_waits: true, ..Task::default() })
}

fn has_ended(worker: &Worker, id: TaskId) -> bool {
    worker.graph.table.has_ended(id.0)
}

fn outcome(result: crate::Result<()>) -> Result<(), ErrorKind> {
    result.map_err(|error| error.kind())
}

fn run_program(seed: u64, workers @ [_, split]: &[Worker; 2], base: usize) {
    let mut rng = Rng::with_seed(seed);
    let strides = random_strides(&mut rng, seed as usize % 4);
    let (reads, completions, moves) = (rng.u8(..100), rng.u8(1..12), rng.u8(1..20));
    let (mut all, mut open) = (Vec::new(), Vec::new());
    while all.len() < 150 || !open.is_empty() {
        if rng.u8(..moves) == 0 {
            move_to(split, rng.usize(..4));
        } else if rng.u8(..100) == 0 {
            split.graph.lock_shards().merge(0);
        }
        if all.len() < 150 {
            let mut args = ArgList::default();
            for _ in 0..rng.usize(1..4) {
                let writes = rng.u8(..100) >= reads;
                // Narrow writes between wide reads make groups and joins.
                let tile = match seed.is_multiple_of(3) && rng.u8(..8) != 0 {
                    true if writes => Tile::span(base + rng.usize(..SIZE / 4) * 4, 4),
                    true => Tile::span(base + rng.usize(..8), SIZE - 8),
                    false => random_tile(&mut rng, base, SIZE, &strides),
                };
                args.push_tile(&tile, !writes || rng.bool(), writes);
            }
            open.push(*all.push_mut(workers.each_ref().map(|it| event(it, &args).unwrap())));
        }
        if all.len() == 150 || rng.u8(..completions) == 0 {
            let ids = open.remove(rng.usize(..open.len()).min(rng.usize(..open.len())));
            let result = if rng.u8(..25) == 0 { Err("boom") } else { Ok(()) };
            for (worker, id) in workers.iter().zip(ids) {
                // It is refused if a failure has cancelled it. A join can delay that, but not its end.
                let _ = worker.completion.complete_event(id, result);
            }
        }
        for (number, ids) in all.iter().enumerate() {
            let [plain, other] = [0, 1].map(|at| has_ended(&workers[at], ids[at]));
            assert_eq!(plain, other, "the end of task {number}, seed {seed}");
        }
    }
    let [plain, other] = workers.each_ref().map(|it| it.waits.drain(None).is_ok());
    assert_eq!(plain, other, "seed {seed}");
    for (number, ids) in all.iter().enumerate() {
        let [plain, other] = [0, 1].map(|at| workers[at].waits.poll(ids[at]).is_ok());
        assert_eq!(plain, other, "the outcome of task {number}, seed {seed}");
    }
}

#[test]
fn tasks_end_and_fail_as_in_one_shard() {
    let (workers, bytes) = ([start(1000), start(1000)], [0u8; SIZE]);
    (0..200).for_each(|seed| run_program(seed, &workers, bytes.as_ptr().addr()));
    assert!(workers[1].graph.shards.lock(1).domain.seq() as u32 > 5000);
}

#[test]
fn all_shards_share_one_window() {
    let (worker, mut rng) = (start(50), Rng::with_seed(1));
    let mut open = Vec::new();
    for _ in 0..20 {
        while open.len() < 50 {
            move_to(&worker, rng.usize(..4));
            open.push(event(&worker, &[]).unwrap());
        }
        for shard in 0..4 {
            move_to(&worker, shard);
            assert_eq!(event(&worker, &[]).unwrap_err().kind(), ErrorKind::NotReady);
        }
        for id in open.drain(..rng.usize(1..=50)) {
            worker.completion.complete_event(id, Ok(())).unwrap();
        }
    }
}

#[test]
fn a_drain_covers_the_earlier_tasks_of_all_shards_and_no_later_one() {
    let (worker, mut mark) = (start(50), 0);
    let in_each_shard = || {
        [1, 0, 2].map(|shard| {
            move_to(&worker, shard);
            event(&worker, &[]).unwrap()
        })
    };
    let mut drain = || worker.waits.drain_until(&mut mark, Some(std::time::Duration::ZERO));
    let earlier = in_each_shard();
    assert_eq!(outcome(drain()), Err(ErrorKind::NotReady));
    let later = in_each_shard();
    worker.completion.complete_event(later[1], Err("later")).unwrap();
    for (id, cause) in earlier.into_iter().zip(["first", "second", "third"]).rev() {
        assert_eq!(outcome(drain()), Err(ErrorKind::NotReady));
        worker.completion.complete_event(id, Err(cause)).unwrap();
    }
    assert!(drain().unwrap_err().to_string().contains("first"));
    assert_eq!(outcome(drain()), Ok(()));
}

#[test]
fn a_shard_that_keeps_taking_bytes_is_closed() {
    let (worker, cell) = (start(1000), 0u64);
    let args = ArgList::of_tile(&Tile::span(std::ptr::from_ref(&cell).addr(), 8), true, true);
    move_to(&worker, 1);
    let is_closed = |turn: usize| {
        HOME.set(Home { shard: turn % 2, stays_until: 0 });
        worker.completion.complete_event(event(&worker, &args).unwrap(), Ok(())).unwrap();
        matches!(worker.graph.shards.lock(1).state, State::Closed { .. })
    };
    assert!((0..100_000).any(is_closed));
}
