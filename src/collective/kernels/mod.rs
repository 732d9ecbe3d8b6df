//! Reductions: element by element over any number of sources, from the first to the last.
//!
//! Every instruction set gives the same bits. Half types are accumulated in `f32` and rounded once,
//! to nearest even; integers wrap; a NaN wins in a minimum or maximum; and every NaN result is the
//! positive quiet one, since processors differ in the payload that they pass on.
//!
//! This module imports nothing, so that its tests can be built alone for another processor.

mod identity;
mod lanes;
#[cfg(test)]
mod tests;

pub(crate) use self::identity::identity;
use self::lanes::{Brain, Half, Lanes, Number, Plain};

/// The type of a collective's elements. The numbers are those of `DistDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Float32,
    Float16,
    Int32,
    Int16,
    Int8,
    Uint8,
    Bfloat16,
    Int64,
    Uint64,
    Uint16,
    Uint32,
    Float64,
    Int128,
}

impl Element {
    /// By number.
    pub const ALL: [Self; 13] = {
        use Element::*;
        [
            Float32, Float16, Int32, Int16, Int8, Uint8, Bfloat16, Int64, Uint64, Uint16, Uint32,
            Float64, Int128,
        ]
    };

    /// The size of one.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 => 1,
            Self::Float16 | Self::Bfloat16 | Self::Int16 | Self::Uint16 => 2,
            Self::Float32 | Self::Int32 | Self::Uint32 => 4,
            Self::Float64 | Self::Int64 | Self::Uint64 => 8,
            Self::Int128 => 16,
        }
    }
}

/// How elements are combined. The numbers are those of `DistReduceOp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Sum,
    Product,
    Max,
    Min,
}

impl Op {
    /// By number.
    pub const ALL: [Self; 4] = [Self::Sum, Self::Product, Self::Max, Self::Min];
}

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Isa {
    Scalar,
    /// AVX2 with F16C, or NEON.
    Vector,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    #[inline]
    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if !(has!("avx2") && has!("f16c")) {
                return Self::Scalar;
            }
            if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                return Self::Avx512;
            }
        }
        if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            Self::Vector
        } else {
            Self::Scalar
        }
    }
}

/// The buffers of one reduction.
#[derive(Clone, Copy)]
struct Job<'a> {
    sources: &'a [*const u8],
    targets: &'a [*mut u8],
    bytes: usize,
}

/// Reduces whole blocks of `N` elements from the byte `at` on, and gives where it stopped.
///
/// # Safety
/// As for [`reduce`], and the processor has what `L` needs for `N` lanes.
#[inline(always)]
unsafe fn blocks<L: Lanes, const OP: u8, const N: usize>(job: Job<'_>, mut at: usize) -> usize {
    let Some((first, rest)) = job.sources.split_first() else { return at };
    while job.bytes - at >= N * L::BYTES {
        // SAFETY: the block lies within each buffer, and is read from all before it is written.
        unsafe {
            let mut total = L::load::<N>(first.add(at));
            for source in rest {
                let next = L::load::<N>(source.add(at));
                for lane in 0..N {
                    total[lane] = total[lane].combine::<OP>(next[lane]);
                }
            }
            for lane in &mut total {
                *lane = lane.canonical();
            }
            let packed = L::pack(total);
            for target in job.targets {
                target.add(at).cast::<[L::Stored; N]>().write_unaligned(packed);
            }
        }
        at += N * L::BYTES;
    }
    at
}

/// # Safety
/// As for [`reduce`].
#[inline(never)]
unsafe fn scalar<L: Lanes, const OP: u8>(job: Job<'_>, at: usize) {
    // SAFETY: by the contract; one lane needs nothing special.
    unsafe { blocks::<L, OP, 1>(job, at) };
}

/// # Safety
/// As for [`reduce`], and the processor has [`Isa::Vector`].
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,f16c"))]
unsafe fn vector<L: Lanes, const OP: u8, const N: usize>(job: Job<'_>) -> usize {
    // SAFETY: by the contract.
    unsafe { blocks::<L, OP, N>(job, 0) }
}

/// # Safety
/// As for [`reduce`], and the processor has [`Isa::Avx512`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn avx512<L: Lanes, const OP: u8, const N: usize>(job: Job<'_>) -> usize {
    // SAFETY: by the contract.
    unsafe { blocks::<L, OP, N>(job, 0) }
}

/// # Safety
/// As for [`reduce`], and the processor has `isa`.
unsafe fn run<L: Lanes, const OP: u8, const N: usize>(isa: Isa, job: Job<'_>) {
    // SAFETY: by the contract.
    unsafe {
        let done = match isa {
            // No instruction set has lanes of 128 bits.
            _ if N == 1 => 0,
            Isa::Scalar => 0,
            Isa::Vector => vector::<L, OP, N>(job),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => avx512::<L, OP, N>(job),
        };
        scalar::<L, OP>(job, done);
    }
}

fn kernel(element: Element, op: Op) -> unsafe fn(Isa, Job<'_>) {
    /// Sums and products have the same bits with or without a sign, and share their code.
    macro_rules! of {
        ($wrapping:ty, $ordered:ty, $lanes:literal) => {
            match op {
                Op::Sum => run::<$wrapping, { Op::Sum as u8 }, $lanes>,
                Op::Product => run::<$wrapping, { Op::Product as u8 }, $lanes>,
                Op::Max => run::<$ordered, { Op::Max as u8 }, $lanes>,
                Op::Min => run::<$ordered, { Op::Min as u8 }, $lanes>,
            }
        };
    }
    match element {
        Element::Float16 => of!(Half, Half, 16),
        Element::Bfloat16 => of!(Brain, Brain, 16),
        Element::Float32 => of!(Plain<f32>, Plain<f32>, 32),
        Element::Float64 => of!(Plain<f64>, Plain<f64>, 16),
        Element::Int8 => of!(Plain<u8>, Plain<i8>, 32),
        Element::Uint8 => of!(Plain<u8>, Plain<u8>, 32),
        Element::Int16 => of!(Plain<u16>, Plain<i16>, 32),
        Element::Uint16 => of!(Plain<u16>, Plain<u16>, 32),
        Element::Int32 => of!(Plain<u32>, Plain<i32>, 16),
        Element::Uint32 => of!(Plain<u32>, Plain<u32>, 16),
        Element::Int64 => of!(Plain<u64>, Plain<i64>, 8),
        Element::Uint64 => of!(Plain<u64>, Plain<u64>, 8),
        Element::Int128 => of!(Plain<i128>, Plain<i128>, 1),
    }
}

/// Writes the reduction of `bytes` of each source to each target. One source is copied as it is.
///
/// # Safety
/// All are valid for `bytes`, at any alignment. A target is a source, or overlaps nothing.
#[inline]
pub(crate) unsafe fn reduce(
    (element, op): (Element, Op),
    sources: &[*const u8],
    targets: &[*mut u8],
    bytes: usize,
) {
    // SAFETY: by the contract.
    unsafe {
        if let [source] = *sources {
            return targets.iter().for_each(|&target| copy(source, target, bytes));
        }
        let run = kernel(element, op);
        lanes::with_default_rounding(|| run(Isa::best(), Job { sources, targets, bytes }));
    }
}

/// # Safety
/// Both are valid for `bytes`, and are the same or do not overlap.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if bytes != 0 && from != to.cast_const() {
        // SAFETY: by the contract.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
    }
}
