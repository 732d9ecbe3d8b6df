//! A task as words. A contiguous argument takes two and a tile four, so that a small task shares
//! one cache line with its cell's state.

use std::ptr;

use crate::call::Arg;

const TILE: u64 = 1 << 7;

/// The counts of a task, which fit in one word.
#[derive(Clone, Copy)]
pub(super) struct Shape(pub(super) u64);

/// Offset and width, in bits.
pub(super) type Field = (u32, u32);

impl Shape {
    pub(super) const WORDS: Field = (0, 14);
    pub(super) const PARAMS_BYTES: Field = (14, 17);
    pub(super) const RANK: Field = (31, 11);
    pub(super) const GROUP_SIZE: Field = (42, 11);
    pub(super) const TIMED: Field = (53, 1);
    pub(super) const TRACED: Field = (54, 1);

    #[inline]
    pub(super) fn with(self, (offset, width): Field, value: usize) -> Self {
        debug_assert!(value >> width == 0);
        Self(self.0 | (value as u64) << offset)
    }

    #[inline]
    pub(super) fn get(self, (offset, width): Field) -> usize {
        (self.0 >> offset & ((1 << width) - 1)) as usize
    }
}

/// Folds one more word into a checksum.
#[inline]
pub(super) fn mix(sum: u64, word: u64) -> u64 {
    (sum ^ word).wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(29)
}

/// The callable's word: its id below the checksum of the whole task.
#[inline]
pub(super) fn seal(callable: u32, sum: u64) -> u64 {
    let sum = mix(sum, callable.into());
    (sum ^ sum >> 32) << 32 | u64::from(callable)
}

#[inline]
fn is_tile(arg: &Arg) -> bool {
    arg.rows | arg.stride != 0
}

/// The number of words that [`encode`] gives.
#[inline(always)]
pub(super) fn length(args: &[Arg], params: &[u8]) -> usize {
    params.len().div_ceil(8)
        + args.iter().map(|arg| if is_tile(arg) { 4 } else { 2 }).sum::<usize>()
}

/// `bytes` as words, the last one padded with zeros.
#[inline]
pub(super) fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, rest) = bytes.as_chunks::<8>();
    let last = (!rest.is_empty()).then(|| {
        let mut word = [0; 8];
        word.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
        word
    });
    whole.iter().copied().chain(last).map(u64::from_ne_bytes)
}

/// Gives the parameters, then the arguments, to `put`.
#[inline(always)]
pub(super) fn encode(args: &[Arg], params: &[u8], mut put: impl FnMut(u64)) {
    words(params).for_each(&mut put);
    for arg in args {
        let tile = if is_tile(arg) { TILE } else { 0 };
        put(arg.ptr.expose_provenance() as u64);
        put((arg.bytes as u64) << 8 | tile | u64::from(arg.flags << 2 | arg.access));
        if tile != 0 {
            put(arg.rows as u64);
            put(arg.stride as u64);
        }
    }
}

/// Appends the arguments in `words` to `args`. `None` if the last one is cut short.
#[inline(always)]
pub(super) fn decode_args(words: &[u64], args: &mut Vec<Arg>) -> Option<()> {
    let mut words = words.iter().map(|&word| word as usize);
    while let Some(address) = words.next() {
        let packed = words.next()?;
        let tile = packed as u64 & TILE != 0;
        let (rows, stride) = if tile { (words.next()?, words.next()?) } else { (0, 0) };
        args.push(Arg {
            ptr: ptr::with_exposed_provenance_mut(address),
            bytes: packed >> 8,
            access: packed as u32 & 3,
            rows,
            stride,
            flags: packed as u32 >> 2 & 31,
            reserved: [0; 3],
        });
    }
    Some(())
}
