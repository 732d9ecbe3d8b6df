//! The geometry against sets of single bytes.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::call::Access;

/// A tile within the `size` bytes at `base`. Its strides are among `strides`.
pub(crate) fn random_tile(rng: &mut Rng, base: usize, size: usize, strides: &[usize]) -> Tile {
    let mut strides = strides.to_vec();
    rng.shuffle(&mut strides);
    strides.truncate([0, 0, 1, 1, 2, 3][rng.usize(..6)]);
    strides.sort_unstable();
    let longest = strides.first().copied().unwrap_or(if rng.u8(..4) == 0 { size } else { 6 });
    let mut tile = Tile::span(0, rng.usize(1..=longest));
    for (at, &stride) in strides.iter().enumerate() {
        let room = strides.get(at + 1).copied().unwrap_or(size);
        assert!(
            tile.repeat(Dim { count: rng.usize(1..=(room - tile.end()) / stride + 1), stride })
        );
    }
    Tile { start: base + rng.usize(0..=size - tile.end()), ..tile }
}

/// Up to `most` strides below 64: those of one tensor, or unrelated ones.
pub(crate) fn random_strides(rng: &mut Rng, most: usize) -> Vec<usize> {
    let (is_tensor, mut stride) = (rng.bool(), 1);
    let next = |_| {
        stride = if is_tensor { stride * rng.usize(2..6) } else { rng.usize(2..40) };
        stride
    };
    (0..most).map(next).filter(|&stride| stride < 64).collect()
}

/// The elements from `first` on of a dense tensor of floats at `base`, with the outermost dimension first.
pub(crate) fn block(base: usize, tensor: &[usize], first: &[usize], extents: &[usize]) -> Tile {
    let stride = |at: usize| 4 * tensor[at + 1..].iter().product::<usize>();
    let start = base + first.iter().enumerate().map(|(at, it)| it * stride(at)).sum::<usize>();
    let dims = extents.iter().enumerate().map(|(at, &count)| Dim { count, stride: stride(at) });
    Tile::of_dims(start, 4, dims).unwrap().unwrap()
}

fn bytes(tile: &Tile) -> BTreeSet<usize> {
    tile.runs().flatten().collect()
}

/// Pairs at the bottom, in the middle and at the top of the address space.
fn pairs() -> impl Iterator<Item = (Tile, Tile)> {
    let mut rng = Rng::with_seed(1);
    (0..30_000).map(move |round| {
        let base = [0, 1000, usize::MAX - 140][round % 3];
        let strides = random_strides(&mut rng, 2 + round % 4);
        (random_tile(&mut rng, base, 140, &strides), random_tile(&mut rng, base, 140, &strides))
    })
}

fn parts(tile: &Tile, by: &Tile) -> usize {
    let mut parts = 0;
    tile.cut(by, &mut |_, _| parts += 1);
    parts
}

#[test]
fn an_argument_has_one_spelling() {
    let arg = |bytes| Arg::new(std::ptr::without_provenance_mut(64), bytes, Access::In);
    assert_eq!(Tile::of(&arg(0).tile(3, 8)), None);
    assert_eq!(Tile::of(&arg(8)), Some(Tile::span(64, 8)));
    assert_eq!(Tile::of(&arg(8).tile(1, 99)), Some(Tile::span(64, 8)));
    assert_eq!(Tile::of(&arg(8).tile(3, 8)), Some(Tile::span(64, 24)));
    assert_eq!(Tile::of(&arg(8).tile(2, 9)).unwrap().runs().collect::<Vec<_>>(), [64..72, 73..81]);
    assert_eq!(block(64, &[5, 6, 7], &[1, 0, 0], &[2, 6, 7]), Tile::span(232, 336));
    assert_eq!(block(64, &[5, 6, 7], &[0, 0, 0], &[5, 6, 2]), Tile::new(64, 8, 30, 28));
}

#[test]
fn any_dimensions_give_their_bytes_or_are_refused() {
    let (mut rng, mut refused) = (Rng::with_seed(2), 0);
    for _ in 0..20_000 {
        let dim = |_| Dim { count: rng.usize(..20).div_ceil(5), stride: rng.usize(..40) };
        let dims: Vec<_> = (0..3).map(dim).collect();
        let element = rng.usize(1..5);
        let expected = dims.iter().fold((9..9 + element).collect(), |inner: BTreeSet<_>, dim| {
            (0..dim.count).flat_map(|at| inner.iter().map(move |it| it + at * dim.stride)).collect()
        });
        match Tile::of_dims(9, element, dims.iter().copied()) {
            Ok(tile) => {
                assert_eq!(tile.as_ref().map(bytes).unwrap_or_default(), expected, "{dims:?}");
                assert_eq!(tile.map_or(0, |tile| tile.area()), expected.len(), "{dims:?}");
            }
            Err(_) => refused += 1,
        }
    }
    assert!((1000..15_000).contains(&refused), "{refused}");
}

#[test]
fn runs_can_be_entered_anywhere() {
    for (round, (tile, other)) in pairs().enumerate() {
        assert!(tile.runs_after(round % 7).eq(tile.runs().skip(round % 7)), "{tile:?}");
        let expected = tile.runs().find(|run| run.end > other.start);
        assert_eq!(
            tile.run_from(other.start),
            expected.map(|it| it.start.max(other.start)..it.end)
        );
    }
}

#[test]
fn the_first_overlap_is_the_lowest_common_run() {
    for (a, b) in pairs() {
        let end = |tile: &Tile, at| tile.runs().find(|run| run.contains(&at)).unwrap().end;
        let common = &bytes(&a) & &bytes(&b);
        let expected = common.first().map(|&start| start..end(&a, start).min(end(&b, start)));
        assert_eq!(a.overlaps(&b), expected.is_some(), "{a:?}; {b:?}");
        assert_eq!(a.first_overlap(&b), expected, "{a:?}; {b:?}");
    }
}

#[test]
fn a_cut_is_a_partition() {
    for (a, b) in pairs() {
        let (theirs, mut left) = (bytes(&b), bytes(&a));
        a.cut(&b, &mut |part, side| {
            let respelled = Tile::of_dims(part.start, part.bytes, part.dims.iter().copied());
            assert_eq!(respelled, Ok(Some(part)));
            for byte in part.runs().flatten() {
                assert!(left.remove(&byte), "{a:?}; {b:?}");
                assert_eq!(theirs.contains(&byte), side == Side::Inside, "{a:?}; {b:?}");
            }
        });
        assert!(left.is_empty(), "{a:?}; {b:?}");
        let strides: BTreeSet<_> = a.dims.iter().chain(&*b.dims).map(|dim| dim.stride).collect();
        assert!(strides.len() > 1 || parts(&a, &b) <= 9, "{a:?}; {b:?}");
    }
}

#[test]
fn areas_and_unions_match_the_bytes() {
    let mut unions = 0;
    for (a, b) in pairs() {
        let shared = (&bytes(&a) & &bytes(&b)).len();
        assert_eq!(a.shared_area(&b), shared, "{a:?}; {b:?}");
        assert_eq!(a.contains(&b), shared == b.area(), "{a:?}; {b:?}");
        let mut parts = vec![a, b];
        a.cut(&b, &mut |part, _| parts.push(part));
        for [a, b] in parts.array_windows().filter(|[a, b]| a.start < b.start && !a.overlaps(b)) {
            if let Some(union) = a.followed_by(b) {
                assert_eq!(bytes(&union), &bytes(a) | &bytes(b), "{a:?}; {b:?}");
                unions += usize::from(union.is_box());
            }
        }
    }
    assert!(unions > 100, "{unions}");
}

#[test]
fn boxes_of_one_tensor_cut_each_other_into_two_parts_for_each_dimension() {
    let mut rng = Rng::with_seed(3);
    for round in 0..4000 {
        let tensor: Vec<_> = (0..1 + round % MAX_DIMS).map(|_| rng.usize(9..100)).collect();
        // They keep off the edges, where rows would join those of the next dimension.
        let [a, b] = [(); 2].map(|()| {
            let first: Vec<_> = tensor.iter().map(|&size| rng.usize(1..size / 2)).collect();
            let extents: Vec<_> = tensor.iter().map(|&size| rng.usize(2..size / 2)).collect();
            block(64, &tensor, &first, &extents)
        });
        assert!(a.is_cut_cheaply_by(&b));
        assert!(parts(&a, &b) <= 2 * tensor.len() + 1, "{a:?}; {b:?}");
    }
}

#[test]
fn parts_with_too_many_dimensions_are_listed_one_by_one() {
    let tile = |first| {
        let dim = |at| Dim { count: 2, stride: 3_usize.pow(at) };
        Tile::of_dims(0, 1, (first..first + 8).map(dim)).unwrap().unwrap()
    };
    let (a, b) = (Tile { bytes: 4, ..tile(2) }, tile(1));
    let mut inside = BTreeSet::new();
    a.cut(&b, &mut |part, side| {
        inside.extend(part.runs().flatten().filter(|_| side == Side::Inside))
    });
    assert_eq!(inside, &bytes(&a) & &bytes(&b));
    assert!(!a.is_cut_cheaply_by(&b));
}

#[test]
fn tall_columns_are_compared_without_visiting_their_rows() {
    let column = |start, stride| Tile::new(start, 8, u32::MAX as usize, stride);
    assert!(!column(0, 64).overlaps(&column(8, 64)));
    assert!(!column(0, 64).overlaps(&column(8, 128)));
    assert!(!column(0, 16 * 999_983).overlaps(&column(8, 16 * 1_000_003)));
    assert_eq!(column(0, 64).first_overlap(&column(60, 64)), Some(64..68));
    let meeting = 16 * 999_983 * 950_003;
    let other = column(meeting % (16 * 1_000_003), 16 * 1_000_003);
    assert_eq!(column(0, 16 * 999_983).first_overlap(&other), Some(meeting..meeting + 8));
    assert!(parts(&column(0, 64), &column(0, 192)) <= 9);
    assert!(!column(0, 128).is_cut_cheaply_by(&column(0, 192)));
}
