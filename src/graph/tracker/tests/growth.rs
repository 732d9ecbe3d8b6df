//! The cost of a task grows at most with the logarithm of the pieces that it shares with others.

use fastrand::Rng;

use super::*;

/// The arguments of task `at` of `count`.
type Pattern = fn(usize, usize, &mut Rng) -> Vec<(Tile, Access)>;

fn cells(range: std::ops::Range<usize>) -> Tile {
    Tile::span(8 * range.start, 8 * range.len())
}

fn read(range: std::ops::Range<usize>) -> (Tile, Access) {
    (cells(range), Access::In)
}

fn write(cell: usize) -> (Tile, Access) {
    (cells(cell..cell + 1), Access::Out)
}

fn columns(range: std::ops::Range<usize>, of: usize) -> Tile {
    Tile::new(8 * range.start, 8 * range.len(), 50, 8 * (of + 1))
}

fn any_range(count: usize, rng: &mut Rng) -> std::ops::Range<usize> {
    let ends = [rng.usize(..count), rng.usize(..count)];
    ends[0].min(ends[1])..ends[0].max(ends[1]) + 1
}

const PATTERNS: &[(&str, Pattern)] = &[
    ("prefixes", |at, _, _| vec![read(0..at + 1), write(at + 1)]),
    ("suffixes", |at, count, _| vec![read(count - at..count + 1), write(count - at - 1)]),
    ("a sliding window", |at, count, _| vec![read(at..at + count / 4), write(at + count / 4)]),
    ("pieces, then readers", |at, count, _| {
        vec![if at < count / 2 { write(at) } else { read(0..count) }]
    }),
    ("scattered pieces, then readers", |at, count, _| {
        vec![if at < count / 2 { write(2 * at) } else { read(0..count) }]
    }),
    ("readers, then pieces", |at, count, _| {
        vec![if at < count / 2 { read(0..count) } else { write(at) }]
    }),
    ("rounds of pieces and readers", |at, count, _| {
        vec![if at / (count / 8) % 2 == 0 { write(at % (count / 8)) } else { read(0..count) }]
    }),
    ("readers of ever shorter suffixes", |at, count, _| vec![read(at..count)]),
    ("readers of any range", |at, count, rng| {
        vec![if at < count / 2 { write(at) } else { read(any_range(count / 2, rng)) }]
    }),
    ("readers that cut one piece", |_, count, rng| vec![read(any_range(100 * count, rng))]),
    ("updates between readers", |at, count, rng| {
        vec![if at % 2 == 0 { write(rng.usize(..count)) } else { read(0..count) }]
    }),
    ("updates of any range", |_, count, rng| {
        vec![read(any_range(count, rng)), write(rng.usize(..count))]
    }),
    ("prefixes of columns", |at, count, _| {
        vec![(columns(0..at + 1, count), Access::In), (columns(at + 1..at + 2, count), Access::Out)]
    }),
    ("prefixes of padded rows", |at, _, _| {
        vec![(Tile::new(0, 8, at + 1, 64), Access::In), write(8 * (at + 1))]
    }),
    ("blocks, then readers of any rows", |at, count, rng| {
        let side = (count / 2).isqrt();
        let (stride, block_row) = (8 * side, 4 * 8 * side);
        let block = Tile::new(at / side * block_row + at % side * 8, 8, 4, stride);
        let rows = any_range(side, rng);
        let rows = Tile::span(rows.start * block_row, rows.len() * block_row);
        vec![if at < side * side { (block, Access::Out) } else { (rows, Access::In) }]
    }),
];

/// What `count` tasks take in all, with their slots, joins and edges, in bytes. Each edge and each
/// unit of load also stands for a bounded amount of work.
fn cost(pattern: Pattern, count: usize, mut stream: Stream) -> usize {
    const SLOT: usize = 1100;
    let (mut rng, mut edges, mut load) = (Rng::with_seed(1), 0, 0);
    for at in 0..count {
        edges += stream.submit_all(&pattern(at, count, &mut rng)).len();
        load = load.max(stream.tracker.pieces.load());
    }
    edges += stream.joins.0.iter().map(Vec::len).sum::<usize>();
    SLOT * (count + stream.joins.0.len()) + 16 * edges + 100 * load
}

/// Checks that ten times the tasks cost at most `factor` times as much.
fn check_growth(factor: usize, stream: impl Fn(usize) -> Stream) {
    let costs = PATTERNS.iter().map(|&(name, pattern)| {
        (name, [1000, 10_000].map(|count| cost(pattern, count, stream(count))))
    });
    let too_dear: Vec<_> = costs
        .inspect(|(name, costs)| println!("{name}: {costs:?}"))
        .filter(|&(_, [few, many])| many > factor * few || many > 90_000_000)
        .collect();
    assert_eq!(too_dear, []);
}

#[test]
fn unfinished_tasks_cost_little_more_than_their_number() {
    check_growth(15, |_| Stream::new(u64::MAX));
}

#[test]
fn so_does_a_stream_whose_earlier_tasks_end() {
    // Ten times the window adds a level to trees of only two or three.
    check_growth(16, |count| Stream::new(count as u64 / 10));
}

#[test]
fn so_does_a_stream_whose_earlier_tasks_fail() {
    check_growth(15, |_| Stream { fails: true, ..Stream::new(10) });
}
