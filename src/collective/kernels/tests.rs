//! Each instruction set of this processor against the scalar code.

use super::{Element, Isa, Job, Op, kernel};

fn vector_sets() -> Vec<Isa> {
    let mut sets = vec![Isa::Vector, Isa::best()];
    sets.retain(|&isa| isa <= Isa::best());
    sets.dedup();
    sets
}

fn reduced(isa: Isa, element: Element, op: Op, inputs: &[&[u8]]) -> Vec<u8> {
    let sources: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let bytes = inputs[0].len();
    let mut output = vec![0; bytes];
    let job = Job { sources: &sources, targets: &[output.as_mut_ptr()], bytes };
    // SAFETY: all have `bytes`, and the processor has `isa`.
    unsafe { kernel(element, op)(isa, job) };
    output
}

fn compare(element: Element, inputs: &[&[u8]]) {
    for op in Op::ALL {
        let expected = reduced(Isa::Scalar, element, op, inputs);
        for isa in vector_sets() {
            assert!(reduced(isa, element, op, inputs) == expected, "{isa:?} {element:?} {op:?}");
        }
    }
}

#[test]
fn vectors_give_the_bits_of_the_scalar_code() {
    // Half of the bytes are those of which zeros, infinities, NaNs and subnormals are made.
    const EDGES: [u8; 8] = [0, 0, 0, 0x80, 0x7F, 0xFF, 0x7C, 0xF0];
    let mut state = 1u64;
    let mut byte = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        if state >> 63 == 0 { EDGES[(state >> 40) as usize % 8] } else { (state >> 48) as u8 }
    };
    for element in Element::ALL {
        for (ranks, count) in [(2, 0), (2, 1), (2, 20_001), (3, 63), (5, 4099)] {
            let bytes = count * element.bytes();
            let buffers: Vec<Vec<u8>> =
                (0..ranks).map(|rank| (0..rank + bytes).map(|_| byte()).collect()).collect();
            let misaligned = buffers.iter().enumerate().map(|(rank, buffer)| &buffer[rank..]);
            compare(element, &misaligned.collect::<Vec<_>>());
        }
    }
}

#[test]
fn every_half_is_converted_alike() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    for other in [0x8000u16, 0x0001, 0x3800, 0x3C01, 0x7BFF] {
        let others = other.to_ne_bytes().repeat(1 << 16);
        compare(Element::Float16, &[&all, &others]);
        compare(Element::Bfloat16, &[&all, &others]);
    }
}

#[test]
fn halves_are_accumulated_in_f32_and_nan_wins() {
    let of = |element, op, values: &[u16]| {
        let inputs: Vec<_> = values.iter().map(|value| value.to_ne_bytes().repeat(64)).collect();
        let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
        let output = reduced(Isa::best(), element, op, &inputs);
        u16::from_ne_bytes([output[0], output[1]])
    };
    // 2048 + 1 + 1 and 256 + 1 + 1: each 1 alone would be rounded away.
    assert_eq!(of(Element::Float16, Op::Sum, &[0x6800, 0x3C00, 0x3C00]), 0x6801);
    assert_eq!(of(Element::Bfloat16, Op::Sum, &[0x4380, 0x3F80, 0x3F80]), 0x4381);
    for op in [Op::Max, Op::Min] {
        assert_eq!(of(Element::Float16, op, &[0x3C00, 0xFD01, 0x4000]), 0x7E00);
        assert_eq!(of(Element::Bfloat16, op, &[0xFFFF, 0x3F80]), 0x7FC0);
    }
    assert_eq!(of(Element::Int16, Op::Sum, &[0x7FFF, 1]), 0x8000);
}
