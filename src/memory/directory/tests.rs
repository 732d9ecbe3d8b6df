use super::{Directory, HOME, Move, Residence, Tile};
use crate::Arg;

const BYTES: usize = 600;

fn random_tile(random: &mut fastrand::Rng) -> Tile {
    let stride = [20, 20, 30][random.usize(..3)];
    let rows = if random.bool() { 1 } else { random.usize(2..8) };
    let bytes = random.usize(1..if rows == 1 { 200 } else { stride });
    Tile::new(1 + random.usize(..BYTES - 1 - (rows - 1) * stride - bytes), bytes, rows, stride)
}

#[test]
fn a_prefix_that_grows_stays_in_few_pieces() {
    let (mut directory, mut moves) = (<Directory>::default(), Vec::new());
    for at in 1..1000 {
        let (prefix, next) = (Tile::span(8, 8 * at), Tile::span(8 + 8 * at, 8));
        let args = [prefix.as_arg(true, false), next.as_arg(false, true)]
            .map(|arg| Arg { flags: 0, ..arg });
        directory.acquire(at % 3, &args, &mut moves);
        directory.release(at % 3, &args);
        assert!(directory.by_tile.len() <= 8, "{at}");
    }
    assert!(moves.len() <= 3 * 1000);
}

/// Plays the moves on real bytes: every task sees the latest, and nothing moves in vain.
#[test]
fn each_task_finds_its_bytes_current() {
    for seed in 0..200 {
        let (mut random, mut directory) = (fastrand::Rng::with_seed(seed), <Directory>::default());
        let (mut memory, mut truth, mut resident) = ([[0; BYTES]; 4], [0; BYTES], [false; BYTES]);
        memory[1..].fill([u32::MAX; BYTES]);
        let play = |moves: Vec<Move>, memory: &mut [[u32; BYTES]; 4]| {
            for Move { from, to, tile } in moves {
                tile.runs().flatten().for_each(|at| memory[to][at] = memory[from][at]);
            }
        };
        for step in 1..200 {
            let (place, tile, mut moves) =
                (random.usize(..4), random_tile(&mut random), Vec::new());
            match random.u32(..20) {
                0 => {
                    directory.write_back(&mut moves);
                    play(moves, &mut memory);
                    assert!(
                        (0..BYTES).all(|at| resident[at] || memory[HOME][at] == truth[at]),
                        "{seed}"
                    );
                }
                1 if place != HOME => {
                    directory.evict(place, tile, &mut moves);
                    play(moves, &mut memory);
                    tile.runs().flatten().for_each(|at| memory[place][at] = u32::MAX);
                }
                2 => {
                    let residence = Residence::ALL[random.usize(..3)];
                    directory.set_residence(tile, residence);
                    tile.runs()
                        .flatten()
                        .for_each(|at| resident[at] = residence == Residence::Resident);
                }
                _ => {
                    let written = random_tile(&mut random);
                    let args = [tile.as_arg(true, false), written.as_arg(false, true)]
                        .map(|arg| Arg { flags: 0, ..arg });
                    directory.acquire(place, &args, &mut moves);
                    play(moves, &mut memory);
                    assert!(
                        tile.runs().flatten().all(|at| memory[place][at] == truth[at]),
                        "{seed}"
                    );
                    written
                        .runs()
                        .flatten()
                        .for_each(|at| (memory[place][at], truth[at]) = (step, step));
                    directory.release(place, &args);
                    let mut again = Vec::new();
                    directory.acquire(place, &args[..1], &mut again);
                    directory.release(place, &args[..1]);
                    assert_eq!(again, [], "{seed}");
                }
            }
        }
    }
}
