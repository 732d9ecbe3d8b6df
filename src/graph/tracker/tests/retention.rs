//! What the tracker keeps, merges and drops in a long stream.

use super::*;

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
    let (mut old, args) = (0, ArgList::of_tile(&tile, true, true));
    let Ok(()) = tracker.look_up(&args, &mut Footprint::default(), |_, stamp| {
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

#[test]
fn a_group_becomes_one_piece_when_its_writers_have_finished() {
    let (mut stream, whole) = (Stream::new(u64::MAX), Tile::span(0, 8000));
    for at in 0..1000 {
        stream.submit(Tile::span(8 * at, 8), Access::Out);
    }
    for _ in 0..20 {
        assert_eq!(stream.submit(whole, Access::In), (1..=1000).collect());
    }
    assert!(!stream.joins.0.is_empty());
    stream.window = 3;
    for _ in 0..100 {
        stream.submit(whole, Access::In);
    }
    assert_eq!(stream.pieces(whole), 1);
}

#[test]
fn groups_that_only_get_in_the_way_are_dissolved() {
    let (mut stream, cell) = (Stream::new(u64::MAX), |at: usize| Tile::span(8 * at, 8));
    (0..64).for_each(|at| drop(stream.submit(cell(at), Access::Out)));
    (0..20).for_each(|_| drop(stream.submit(Tile::span(0, 8 * 64), Access::In)));
    (0..64 * 8).for_each(|at| drop(stream.submit(cell(at % 64), Access::InOut)));
    assert!((0..64).all(|at| stream.pieces(cell(at)) == 1));
}

#[test]
fn the_end_of_a_burst_gives_its_memory_back() {
    let mut stream = Stream::new(u64::MAX);
    for at in 1..20_000 {
        stream.submit_all(&[
            (Tile::span(0, 8 * at), Access::In),
            (Tile::span(8 * at, 8), Access::Out),
        ]);
    }
    assert!(stream.tracker.pieces.load() > 20_000);
    stream.tracker.end_burst();
    stream.tracker.tidy(&Through(stream.seq, false));
    assert_eq!(stream.tracker.shapes.len() + stream.tracker.pieces.load(), 0);
}
