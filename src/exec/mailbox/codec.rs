//! A task as words. A contiguous argument takes two and a tile four, so that a small task shares
//! one cache line with its cell's state. The rarer flags take one more, which also counts the dimensions
//! of a box, and each of those takes two.

use std::ptr;

use abi::DistShape;

use crate::call::Arg;
use crate::limits::MAX_DIMS;

/// Bits of an argument's second word, above its access and its common flags: what follows it.
const TILE: u64 = 1 << 7;
const RARE_FLAGS: u64 = 1 << 6;
const COMMON_FLAGS: u32 = Arg::NO_COPY | Arg::RESULT | Arg::OUTPUT;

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

/// The shape of an argument of a node, if it is a box.
#[inline]
fn shape_of(arg: &Arg) -> Option<&DistShape> {
    // SAFETY: a node has the shapes of its arguments.
    unsafe { arg.box_shape() }
}

#[inline]
fn num_dims(arg: &Arg) -> usize {
    shape_of(arg).map_or(0, |shape| shape.num_dims)
}

/// The number of words that [`encode`] gives.
#[inline]
pub(super) fn length(args: &[Arg], params: &[u8]) -> usize {
    let words = |arg: &Arg| {
        let rare = if arg.flags > COMMON_FLAGS { 1 + 2 * num_dims(arg) } else { 0 };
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
            put(u64::from(arg.flags) | (num_dims(arg) as u64) << 32);
            for (extent, stride) in shape_of(arg).into_iter().flat_map(DistShape::dims) {
                put(extent as u64);
                put(stride as u64);
            }
        }
    }
}

/// Decoded arguments, with the shapes that they point to.
#[derive(Default)]
pub(super) struct DecodedArgs {
    args: Vec<Arg>,
    shapes: Vec<DistShape>,
}

impl DecodedArgs {
    /// Those of the latest task.
    pub(super) fn last(&self) -> &[Arg] {
        &self.args
    }

    /// Gives the arguments in `words`. `None` if one is malformed.
    #[inline(always)]
    pub(super) fn decode(&mut self, mut words: &[u64]) -> Option<&[Arg]> {
        self.args.clear();
        self.shapes.clear();
        while let Some(&address) = words.split_off_first() {
            let mut next = || words.split_off_first().map(|&word| word as usize);
            let packed = next()?;
            let (rows, stride) =
                if packed as u64 & TILE != 0 { (next()?, next()?) } else { (0, 0) };
            let mut flags = packed as u32 >> 2 & COMMON_FLAGS;
            if packed as u64 & RARE_FLAGS != 0 {
                let rare = next()?;
                flags = rare as u32;
                if flags & Arg::BOX != 0 {
                    let num_dims = Some(rare >> 32).filter(|&count| count <= MAX_DIMS)?;
                    let (dims, _) = words.split_off(..2 * num_dims)?.as_chunks::<2>();
                    let dims =
                        dims.iter().map(|&[extent, stride]| (extent as usize, stride as usize));
                    self.shapes.push(dims.collect());
                }
            }
            let ptr = ptr::with_exposed_provenance_mut(address as usize);
            let (bytes, access, shape) = (packed >> 8, packed as u32 & 3, ptr::null());
            self.args.push(Arg { ptr, bytes, access, rows, stride, flags, reserved: [0], shape });
        }
        for (shape, arg) in self.shapes.iter().zip(self.args.iter_mut().filter(|it| it.is_box())) {
            arg.shape = shape;
        }
        Some(&self.args)
    }
}
