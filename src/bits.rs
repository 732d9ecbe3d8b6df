//! Searching a bitmap, whatever holds its words.

/// The first bit that is set, from `index` on. `word` gives each word of 64, and `None` after the last.
#[inline]
pub(crate) fn first_from(mut index: usize, word: impl Fn(usize) -> Option<u64>) -> Option<usize> {
    loop {
        match word(index / 64)? >> (index % 64) {
            0 => index = (index / 64 + 1) * 64,
            later => return Some(index + later.trailing_zeros() as usize),
        }
    }
}
