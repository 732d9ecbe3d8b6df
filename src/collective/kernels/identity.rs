//! The element that changes no other.

use super::{Element, Op};

/// The identity of `op`, in the first [`Element::bytes`] bytes.
pub(crate) fn identity(element: Element, op: Op) -> [u8; 16] {
    let bits = 8 * element.bytes() as u32;
    let (sign, all) = (1 << (bits - 1), u128::MAX >> (128 - bits));
    // A sum begins with -0, since 0 + -0 is not -0.
    let float = |one: u128, infinity: u128| [sign, one, sign | infinity, infinity];
    let by_op = match element {
        Element::Float16 => float(0x3C00, 0x7C00),
        Element::Bfloat16 => float(0x3F80, 0x7F80),
        Element::Float32 => float(1_f32.to_bits().into(), f32::INFINITY.to_bits().into()),
        Element::Float64 => float(1_f64.to_bits().into(), f64::INFINITY.to_bits().into()),
        Element::Uint8 | Element::Uint16 | Element::Uint32 | Element::Uint64 => [0, 1, 0, all],
        Element::Int8 | Element::Int16 | Element::Int32 | Element::Int64 | Element::Int128 => {
            [0, 1, sign, sign - 1]
        }
    };
    const { assert!(cfg!(target_endian = "little")) };
    by_op[op as usize].to_le_bytes()
}
