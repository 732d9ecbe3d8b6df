//! A task as words. A contiguous argument takes two and a tile four, so that a small task shares
//! one cache line with its cell's state. The rarer flags take one more, and the shape of a box follows as it lies
//! in memory.

use std::ptr;

use abi::DistShape;

use crate::call::Arg;

/// Bits of an argument's second word, above its access and its common flags: what follows it.
const TILE: u64 = 1 << 7;
const RARE_FLAGS: u64 = 1 << 6;
const COMMON_FLAGS: u32 = Arg::NO_COPY | Arg::RESULT | Arg::OUTPUT;
const SHAPE_WORDS: usize = size_of::<DistShape>() / 8;

/// The counts of a task, which fit in one word.
#[derive(Clone, Copy)]
pub(super) struct Shape(pub(super) u64);

/// Offset and width, in bits.
pub(super) type Field = (u32, u32);

impl Shape {
    pub(super) const WORDS: Field = (0, 15);
    pub(super) const PARAMS_BYTES: Field = (15, 17);
    pub(super) const RANK: Field = (32, 10);
    pub(super) const GROUP_SIZE: Field = (42, 11);
    pub(super) const TIMED: Field = (53, 1);
    pub(super) const TRACED: Field = (54, 1);
    pub(super) const BARRIER: Field = (55, 1);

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
#[inline]
pub(super) fn length(args: &[Arg], params: &[u8]) -> usize {
    let words = |arg: &Arg| {
        let rare =
            if arg.is_box() { 1 + SHAPE_WORDS } else { usize::from(arg.flags > COMMON_FLAGS) };
        if is_tile(arg) { 4 + rare } else { 2 + rare }
    };
    params.len().div_ceil(8) + args.iter().map(words).sum::<usize>()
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
        let rare = if arg.flags > COMMON_FLAGS { RARE_FLAGS } else { 0 };
        let mode = u64::from((arg.flags & COMMON_FLAGS) << 2 | arg.access);
        put(arg.ptr.expose_provenance() as u64);
        put((arg.bytes as u64) << 8 | tile | rare | mode);
        if tile != 0 {
            put(arg.rows as u64);
            put(arg.stride as u64);
        }
        if rare != 0 {
            put(arg.flags.into());
            // SAFETY: the arguments are those of a node, which has their shapes.
            if let Some(shape) = unsafe { arg.box_shape() } {
                let DistShape { num_dims, extents, strides } = shape.dims().collect();
                let words = [&[num_dims][..], &extents, &strides];
                words.into_iter().flatten().for_each(|&word| put(word as u64));
            }
        }
    }
}

/// Appends the arguments in `words` to `args`. Their shapes stay in `words`. `None` if the last one is
/// cut short.
#[inline(always)]
pub(super) fn decode_args(mut words: &[u64], args: &mut Vec<Arg>) -> Option<()> {
    while let Some(&address) = words.split_off_first() {
        let mut next = || words.split_off_first().map(|&word| word as usize);
        let packed = next()?;
        let (rows, stride) = if packed as u64 & TILE != 0 { (next()?, next()?) } else { (0, 0) };
        let (mut flags, mut shape) = (packed as u32 >> 2 & COMMON_FLAGS, ptr::null());
        if packed as u64 & RARE_FLAGS != 0 {
            flags = next()? as u32;
            if flags & Arg::BOX != 0 {
                shape = words.split_off(..SHAPE_WORDS)?.as_ptr().cast();
            }
        }
        let ptr = ptr::with_exposed_provenance_mut(address as usize);
        let (bytes, access) = (packed >> 8, packed as u32 & 3);
        args.push(Arg { ptr, bytes, access, rows, stride, flags, reserved: [0], shape });
    }
    Some(())
}
