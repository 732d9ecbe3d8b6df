//! The device's own computing tasks: reductions and random numbers.

use std::f64::consts::TAU;

use fastrand::Rng;
use half::{bf16, f16};

use crate::error::{Result, ensure, error};
use crate::host_task::HostTask;
use crate::memory::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// With its size.
    Signed(usize),
    Unsigned(usize),
    F16,
    Bf16,
    F32,
}

/// The value of any element, exactly.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Number {
    Integer(i128),
    Real(f64),
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Signed(bytes) | Self::Unsigned(bytes) => bytes,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    fn is_integer(self) -> bool {
        matches!(self, Self::Signed(_) | Self::Unsigned(_))
    }

    /// The element in the low bits of `bits`.
    fn decode(self, bits: u64) -> Number {
        let spare = 64 - 8 * self.bytes();
        match self {
            Self::Signed(_) => Number::Integer((((bits << spare) as i64) >> spare).into()),
            Self::Unsigned(_) => Number::Integer(((bits << spare) >> spare).into()),
            Self::F16 => Number::Real(f16::from_bits(bits as u16).into()),
            Self::Bf16 => Number::Real(bf16::from_bits(bits as u16).into()),
            Self::F32 => Number::Real(f32::from_bits(bits as u32).into()),
        }
    }

    /// Integers wrap around, and real numbers are rounded to the nearest.
    fn encode(self, number: Number) -> u64 {
        match (number, self) {
            (Number::Integer(value), _) => value as u64,
            (Number::Real(value), Self::F16) => f16::from_f64(value).to_bits().into(),
            (Number::Real(value), Self::Bf16) => bf16::from_f64(value).to_bits().into(),
            (Number::Real(value), _) => (value as f32).to_bits().into(),
        }
    }
}

/// Element `index` of those with `bytes` each, as the low bits of a word.
fn load(span: &Span, index: usize, bytes: usize) -> u64 {
    assert!(bytes <= 8 && (index + 1) * bytes <= span.bytes);
    let mut word = [0; 8];
    // SAFETY: it lies in the span, which has been checked and is held.
    unsafe { word.as_mut_ptr().copy_from((span.address + index * bytes) as *const u8, bytes) };
    u64::from_le_bytes(word)
}

fn store(span: &Span, index: usize, bytes: usize, bits: u64) {
    assert!(bytes <= 8 && (index + 1) * bytes <= span.bytes);
    let word = bits.to_le_bytes();
    // SAFETY: it lies in the span, which has been checked and is held.
    unsafe { word.as_ptr().copy_to((span.address + index * bytes) as *mut u8, bytes) }
}

#[derive(Clone, Copy)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

/// A task that combines each element of `from` into that of `to`.
pub fn reduce(to: Span, from: Span, element: Element, reduction: Reduction) -> Result<HostTask> {
    let (bytes, total) = (element.bytes(), to.bytes);
    let is_whole = total != 0 && total.is_multiple_of(bytes);
    ensure!(is_whole, PARAM_INVALID, "{total} bytes are no number of elements of {bytes} bytes");
    Ok(HostTask::new("reduce", vec![to.clone(), from.clone()], move |_| {
        for index in 0..total / bytes {
            let [a, b] = [&to, &from].map(|span| element.decode(load(span, index, bytes)));
            let result = match (reduction, a, b) {
                (Reduction::Sum, Number::Integer(a), Number::Integer(b)) => Number::Integer(a + b),
                (Reduction::Sum, Number::Real(a), Number::Real(b)) => Number::Real(a + b),
                (_, _, Number::Real(real)) if real.is_nan() => b,
                (Reduction::Max, ..) if b > a => b,
                (Reduction::Min, ..) if b < a => b,
                _ => a,
            };
            store(&to, index, bytes, element.encode(result));
        }
        Ok(())
    }))
}

/// A parameter of a task: its bits, or device memory that has them when the task runs.
#[derive(Clone)]
pub enum Parameter {
    Value(u64),
    At(Span),
}

impl Parameter {
    fn bits(&self) -> u64 {
        match self {
            Self::Value(bits) => *bits,
            Self::At(span) => load(span, 0, span.bytes),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    /// A bit for each number, which is 0 with the probability that the first parameter gives.
    DropoutMask,
    /// From the first parameter up to, and not including, the second.
    Uniform,
    /// With that mean and standard deviation.
    Normal,
    /// The same, within two deviations of the mean.
    TruncatedNormal,
}

/// Number `i` of a task depends only on the seed and on the counter plus `i`. The task then adds its
/// count to the counter.
pub struct Random {
    pub element: Element,
    pub distribution: Distribution,
    pub parameters: [Parameter; 2],
    pub seed: Parameter,
    pub count: Parameter,
    pub counter: Span,
    pub result: Span,
}

impl Random {
    pub fn into_task(self) -> Result<HostTask> {
        let is_possible = self.distribution == Distribution::Uniform || !self.element.is_integer();
        ensure!(is_possible, PARAM_INVALID, "integers can only be uniform");
        let mut spans = vec![self.counter.clone(), self.result.clone()];
        for parameter in self.parameters.iter().chain([&self.seed, &self.count]) {
            if let Parameter::At(span) = parameter {
                spans.push(span.clone());
            }
        }
        Ok(HostTask::new("random numbers", spans, move |_| self.generate()))
    }

    fn generate(&self) -> Result<()> {
        let (count, first) = (self.count.bits() as usize, load(&self.counter, 0, 8));
        let (size, is_mask) =
            (self.element.bytes(), self.distribution == Distribution::DropoutMask);
        let bytes = if is_mask { count.div_ceil(8) } else { count.saturating_mul(size) };
        let result = Span::on_device(self.result.address, bytes, "the result")?;
        let scramble = |value| Rng::with_seed(value).u64(..);
        let key = scramble(self.seed.bits()).rotate_left(32);
        let parameters = self.parameters.each_ref().map(|it| self.element.decode(it.bits()));
        for index in 0..count {
            let mut rng = Rng::with_seed(key ^ scramble(first.wrapping_add(index as u64)));
            let bits = self.draw(&mut rng, parameters)?;
            if is_mask {
                let earlier = if index % 8 == 0 { 0 } else { load(&result, index / 8, 1) };
                store(&result, index / 8, 1, earlier | (bits << (index % 8)));
            } else {
                store(&result, index, size, bits);
            }
        }
        store(&self.counter, 0, 8, first.wrapping_add(count as u64));
        Ok(())
    }

    fn draw(&self, rng: &mut Rng, [a, b]: [Number; 2]) -> Result<u64> {
        use {Distribution::*, Number::*};
        let element = self.element;
        Ok(match (self.distribution, a, b) {
            (DropoutMask, Real(ratio), _) => (rng.f64() >= ratio).into(),
            (Uniform, Integer(least), Integer(end)) if least < end => rng.i128(least..end) as u64,
            (Uniform, Real(least), Real(end)) if least < end && (end - least).is_finite() => loop {
                // Rounding may reach the end.
                let bits = element.encode(Real(least + (end - least) * rng.f64()));
                if element.decode(bits) < b {
                    break bits;
                }
            },
            (Normal | TruncatedNormal, Real(mean), Real(deviation)) => loop {
                // Box and Muller's method.
                let standard = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
                if self.distribution == Normal || standard.abs() <= 2.0 {
                    break element.encode(Real(mean + deviation * standard));
                }
            },
            _ => return Err(error!(PARAM_INVALID, "the minimum is not below a finite maximum")),
        })
    }
}
