//! Elements as blocks of numbers. The compiler makes vector instructions of the arithmetic on a
//! block; only the conversions of `float16` are written out.

use std::arch::asm;
use std::marker::PhantomData;

use super::Op;

/// What is accumulated.
pub(super) trait Number: Copy {
    fn combine<const OP: u8>(self, next: Self) -> Self;

    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

macro_rules! integers {
    ($($type:ty)+) => {$(
        impl Number for $type {
            #[inline(always)]
            fn combine<const OP: u8>(self, next: Self) -> Self {
                match const { Op::ALL[OP as usize] } {
                    Op::Sum => self.wrapping_add(next),
                    Op::Product => self.wrapping_mul(next),
                    Op::Max => self.max(next),
                    Op::Min => self.min(next),
                }
            }
        }
    )+};
}
integers!(i8 u8 i16 u16 i32 u32 i64 u64 i128);

macro_rules! floats {
    ($($type:ty: $nan:literal),+) => {$(
        impl Number for $type {
            #[inline(always)]
            fn combine<const OP: u8>(self, next: Self) -> Self {
                match const { Op::ALL[OP as usize] } {
                    Op::Sum => self + next,
                    Op::Product => self * next,
                    Op::Max => if (next > self) | next.is_nan() { next } else { self },
                    Op::Min => if (next < self) | next.is_nan() { next } else { self },
                }
            }

            /// On the bits: the compiler is free to take one NaN for another.
            #[inline(always)]
            fn canonical(self) -> Self {
                let is_nan = self.abs().to_bits() > Self::INFINITY.to_bits();
                Self::from_bits(if is_nan { $nan } else { self.to_bits() })
            }
        }
    )+};
}
floats!(f32: 0x7FC0_0000, f64: 0x7FF8_0000_0000_0000);

/// A type of element.
pub(super) trait Lanes {
    type Stored: Copy;
    type Wide: Number;
    const BYTES: usize = size_of::<Self::Stored>();

    /// # Safety
    /// `from` is valid for `N` elements. Unless `N` is 1, the processor has `Isa::Vector`.
    unsafe fn load<const N: usize>(from: *const u8) -> [Self::Wide; N];

    /// # Safety
    /// Unless `N` is 1, the processor has `Isa::Vector`.
    unsafe fn pack<const N: usize>(block: [Self::Wide; N]) -> [Self::Stored; N];
}

/// One that is accumulated as it is.
pub(super) struct Plain<T>(PhantomData<T>);

impl<T: Number> Lanes for Plain<T> {
    type Stored = T;
    type Wide = T;

    #[inline(always)]
    unsafe fn load<const N: usize>(from: *const u8) -> [T; N] {
        // SAFETY: by the contract.
        unsafe { from.cast::<[T; N]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn pack<const N: usize>(block: [T; N]) -> [T; N] {
        block
    }
}

#[inline(always)]
fn convert<A: Copy, B: Copy + Default, const N: usize>(from: [A; N], one: fn(A) -> B) -> [B; N] {
    let mut to = [B::default(); N];
    for lane in 0..N {
        to[lane] = one(from[lane]);
    }
    to
}

/// `bfloat16`: the upper half of an `f32`.
pub(super) struct Brain;

impl Lanes for Brain {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    unsafe fn load<const N: usize>(from: *const u8) -> [f32; N] {
        // SAFETY: by the contract.
        convert(unsafe { Plain::<u16>::load(from) }, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    /// The canonical NaN has no low bits to carry.
    #[inline(always)]
    unsafe fn pack<const N: usize>(block: [f32; N]) -> [u16; N] {
        convert(block, |value| {
            let bits = value.to_bits();
            (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16
        })
    }
}

/// IEEE `float16`.
pub(super) struct Half;

/// The difference of the two types' exponent biases, in the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;

fn widen(half: u16) -> f32 {
    let (sign, rest) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7FFF));
    let magnitude = match rest {
        0x7C00.. => rest << 13 | 0x7F80_0000,
        0x0400.. => (rest << 13) + REBIAS,
        _ => (rest as f32 / 16_777_216.0).to_bits(),
    };
    f32::from_bits(sign | magnitude)
}

fn narrow(value: f32) -> u16 {
    let (sign, rest) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
    let magnitude = match rest {
        0x7F80_0001.. => 0x7E00,
        0x4780_0000.. => 0x7C00,
        0x3880_0000.. => (rest - REBIAS + 0xFFF + (rest >> 13 & 1)) >> 13,
        // The last place of 0.5 is the unit of a subnormal half, so the sum does the rounding.
        _ => (value.abs() + 0.5).to_bits() - 0.5f32.to_bits(),
    };
    (sign | magnitude) as u16
}

impl Lanes for Half {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    unsafe fn load<const N: usize>(from: *const u8) -> [f32; N] {
        let mut block = [0.0; N];
        // SAFETY: by the contract; each step stays within the `N` elements.
        unsafe {
            if !N.is_multiple_of(8) {
                return convert(Plain::<u16>::load(from), widen);
            }
            for (step, eight) in block.as_chunks_mut().0.iter_mut().enumerate() {
                *eight = machine::widen(Plain::<u16>::load(from.add(16 * step)));
            }
        }
        block
    }

    #[inline(always)]
    unsafe fn pack<const N: usize>(block: [f32; N]) -> [u16; N] {
        if !N.is_multiple_of(8) {
            return convert(block, narrow);
        }
        let mut packed = [0; N];
        for (to, from) in packed.as_chunks_mut().0.iter_mut().zip(block.as_chunks().0) {
            // SAFETY: by the contract.
            *to = unsafe { machine::narrow(*from) };
        }
        packed
    }
}

/// Runs `body` without the flushing to zero or the rounding mode that the host may have set on this
/// thread, which would give one rank other bits than the next.
#[inline(always)]
pub(super) fn with_default_rounding(body: impl FnOnce()) {
    let own = machine::control();
    let is_unusual = own & machine::UNUSUAL != 0;
    if is_unusual {
        machine::set_control(own & !machine::UNUSUAL);
    }
    body();
    if is_unusual {
        machine::set_control(own);
    }
}

#[cfg(target_arch = "x86_64")]
mod machine {
    use std::arch::x86_64::{__m128i, __m256, _mm256_cvtph_ps, _mm256_cvtps_ph};
    use std::mem::transmute;

    use super::asm;

    /// In MXCSR: flush to zero, the rounding mode, and denormals are zero.
    pub(super) const UNUSUAL: u32 = 0xE040;

    #[inline(always)]
    pub(super) fn control() -> u32 {
        let mut control = 0u32;
        // SAFETY: it writes the four bytes of `control`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut control, options(nostack)) };
        control
    }

    pub(super) fn set_control(control: u32) {
        // SAFETY: the value is the default one, or what the thread had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack)) };
    }

    #[inline(always)]
    pub(super) unsafe fn widen(halves: [u16; 8]) -> [f32; 8] {
        // SAFETY: the caller has F16C, and any bits are valid for these types.
        unsafe { transmute(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(halves))) }
    }

    #[inline(always)]
    pub(super) unsafe fn narrow(values: [f32; 8]) -> [u16; 8] {
        // SAFETY: as in `widen`.
        unsafe { transmute(_mm256_cvtps_ph::<0>(transmute::<[f32; 8], __m256>(values))) }
    }
}

#[cfg(target_arch = "aarch64")]
mod machine {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::mem::transmute;

    use super::asm;

    /// In FPCR: the other half format, flush to zero and the rounding mode.
    pub(super) const UNUSUAL: u64 = 0x05C0_0000;

    #[inline(always)]
    pub(super) fn control() -> u64 {
        let control;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) control, options(nostack)) };
        control
    }

    pub(super) fn set_control(control: u64) {
        // SAFETY: the value is the default one, or what the thread had.
        unsafe { asm!("msr fpcr, {}", in(reg) control, options(nostack)) };
    }

    #[inline(always)]
    pub(super) unsafe fn widen(halves: [u16; 8]) -> [f32; 8] {
        let (low, high): (float32x4_t, float32x4_t);
        // SAFETY: every such processor has NEON, and any bits are valid for these types.
        unsafe {
            asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h",
                out(vreg) low, out(vreg) high, in(vreg) transmute::<[u16; 8], uint16x8_t>(halves),
                options(pure, nomem, nostack));
            transmute([low, high])
        }
    }

    #[inline(always)]
    pub(super) unsafe fn narrow(values: [f32; 8]) -> [u16; 8] {
        let halves: uint16x8_t;
        // SAFETY: as in `widen`.
        unsafe {
            let [low, high] = transmute::<[f32; 8], [float32x4_t; 2]>(values);
            asm!("fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s",
                out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack));
            transmute(halves)
        }
    }
}
