//! The reader against damaged blobs.

use super::{ChipCallable, CoreCallable, Direction};

fn sample() -> Vec<u8> {
    let kernels =
        [&b"first"[..], &[7; 70]].map(|code| CoreCallable::build(&[Direction::In], code).unwrap());
    let kernels = [
        (3, CoreCallable::read(&kernels[0]).unwrap()),
        (0, CoreCallable::read(&kernels[1]).unwrap()),
    ];
    ChipCallable::build(&[Direction::In, Direction::Out], b"main", b"orchestration", &kernels)
        .unwrap()
}

#[test]
fn a_blob_reads_back_and_no_shorter_one_does() {
    let blob = sample();
    let callable = ChipCallable::read(&blob).unwrap();
    assert_eq!((callable.func_name(), callable.binary()), (&b"main"[..], &b"orchestration"[..]));
    assert_eq!(callable.signature(), [Direction::In, Direction::Out]);
    let kernels: Vec<_> = callable.kernels().iter().map(|(id, it)| (*id, it.binary())).collect();
    assert_eq!(kernels, [(3, &b"first"[..]), (0, &[7; 70])]);
    assert_eq!(callable.bytes(), blob);
    for len in 0..blob.len() {
        assert!(ChipCallable::read(&blob[..len]).unwrap_err().message().contains("cut short"));
    }
}

#[test]
fn whatever_is_accepted_lies_in_order_inside_the_blob() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(5), 0);
    for _ in 0..20_000 {
        let mut blob = sample();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..blob.len() / 4) * 4;
            let value = random.u32(..) >> random.u32(..32);
            blob[at..at + 4].copy_from_slice(&value.to_le_bytes());
        }
        let Ok(callable) = ChipCallable::read(&blob) else {
            refused += 1;
            continue;
        };
        let kernels = callable.kernels().iter().map(|(_, kernel)| kernel.binary());
        let parts = [callable.func_name(), callable.binary()].into_iter().chain(kernels);
        let ranges = parts.map(<[u8]>::as_ptr_range).flat_map(|range| [range.start, range.end]);
        assert!(ranges.chain([blob.as_ptr_range().end]).is_sorted());
    }
    assert!(refused > 1000);
}
