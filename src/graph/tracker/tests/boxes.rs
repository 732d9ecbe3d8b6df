//! What boxes, and tiles of unrelated strides, cost.

use fastrand::Rng;

use super::*;
use crate::graph::tile::tests::block;

/// The index of each block in a grid of `side` blocks in each of `dims` dimensions.
fn grid(side: usize, dims: u32) -> Vec<Vec<usize>> {
    let index = |at: usize| (0..dims).rev().map(|dim| at / side.pow(dim) % side).collect();
    (0..side.pow(dims)).map(index).collect()
}

/// One step of a stencil over padded tensors, from one that starts at `from` to one at `to`. Gives
/// the most tasks that one follows.
fn sweep(
    stream: &mut Stream,
    blocks: &[Vec<usize>],
    extent: usize,
    [from, to]: [usize; 2],
) -> usize {
    let (dims, side) = (blocks[0].len(), 1 + blocks.iter().flatten().max().unwrap());
    let tensor = vec![side * extent + 2; dims];
    let submit = |index: &Vec<usize>| {
        let first = |halo: usize| Vec::from_iter(index.iter().map(|at| at * extent + 1 - halo));
        let with = |base, halo| block(base, &tensor, &first(halo), &vec![extent + 2 * halo; dims]);
        stream.submit_all(&[(with(from, 1), Access::In), (with(to, 0), Access::Out)]).len()
    };
    blocks.iter().map(submit).max().unwrap()
}

#[test]
fn a_block_with_its_halo_follows_only_its_neighbours_whatever_its_extents() {
    const TENSORS: [usize; 2] = [1 << 50, 1 << 51];
    for (side, dims, extent, is_shuffled) in [
        (9, 2, 64, false),
        (6, 3, 4, false),
        (6, 3, 1000, false),
        (6, 3, 64, true),
        (4, 4, 64, false),
    ] {
        let (mut stream, mut blocks) = (Stream::new(u64::MAX), grid(side, dims));
        if is_shuffled {
            Rng::with_seed(1).shuffle(&mut blocks);
        }
        for base in TENSORS {
            stream.submit(Tile::span(base, 4 * (side * extent + 2).pow(dims)), Access::Out);
        }
        let mut most = 0;
        for step in 0..12 {
            most = sweep(&mut stream, &blocks, extent, [TENSORS[step % 2], TENSORS[1 - step % 2]]);
        }
        // The writers of its halo, the readers of its block, and the block's last writer.
        // In a matrix, the first reads leave the blocks at its edges in several pieces.
        let reads = if dims == 2 { 25 } else { 3_usize.pow(dims) };
        assert!(most <= reads + 3_usize.pow(dims) + 1, "{most} in {dims} dimensions");
        let load = stream.tracker.pieces.load() / blocks.len();
        assert!(load < 16 + 2 * 3_usize.pow(dims), "{load} in {dims} dimensions");
    }
}

#[test]
fn each_written_box_of_a_tensor_is_one_piece() {
    let (mut stream, tensor) = (Stream::new(u64::MAX), [50, 50, 50, 50]);
    stream.submit(block(64, &tensor, &[0; 4], &tensor), Access::Out);
    for index in grid(4, 4) {
        let first: Vec<_> = index.iter().map(|at| 45 - 10 * at).collect();
        let tile = block(64, &tensor, &first, &[5; 4]);
        assert_eq!(stream.submit(tile, Access::InOut), BTreeSet::from([1]));
        assert_eq!(stream.pieces(tile), 1);
    }
}

#[test]
fn tiles_of_many_strides_cost_nothing_for_each_row() {
    for access in [Access::In, Access::Out, Access::InOut] {
        let mut stream = Stream::new(u64::MAX);
        stream.submit(Tile::span(0, 1 << 50), Access::Out);
        for stride in (2..42).map(|words| 8 * words) {
            let followed = stream.submit(Tile::new(0, 8, u32::MAX as usize, stride), access);
            assert!(followed.contains(&if access == Access::In { 1 } else { stream.seq - 1 }));
        }
        assert!(stream.tracker.pieces.load() < 2000, "{}", stream.tracker.pieces.load());
        assert_eq!(stream.submit(Tile::span(12, 4), Access::InOut), BTreeSet::from([1]));
    }
}

#[test]
fn a_buffer_that_changes_its_stride_goes_back_to_pieces() {
    let mut stream = Stream::new(8);
    for stride in [800, 720] {
        let column = |at: usize| Tile::new(8 * at, 8, 80_000 / stride, stride);
        (0..1000).for_each(|at| drop(stream.submit(column(at % 50), Access::InOut)));
    }
    let mut pieces = 0;
    stream.tracker.pieces.histories(&Tile::span(0, 400), &mut |part, history| {
        pieces += usize::from(part.area() == 8 * 111 && history.writer().is_some())
    });
    assert_eq!(pieces, 50);
}

#[test]
fn overlays_do_not_pile_up() {
    let (mut stream, tensor) = (Stream::new(100), [16, 16, 16]);
    for base in (1..20_000).map(|at| at << 14) {
        stream.submit(Tile::span(base, 1 << 14), Access::Out);
        stream.submit(block(base, &tensor, &[1; 3], &[8; 3]), Access::In);
        assert!(stream.tracker.shapes.len() + stream.tracker.pieces.load() <= 2 * ALLOWANCE.0);
    }
}
