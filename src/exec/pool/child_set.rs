//! A set of a pool's children, so that a loop over the busy ones need not visit the idle ones.

use smallvec::{SmallVec, smallvec};

use crate::bits;

/// One bit for each child.
#[derive(Clone)]
pub(super) struct ChildSet {
    words: SmallVec<[u64; 2]>,
    len: usize,
}

impl ChildSet {
    /// The empty set, in a pool of `children`.
    pub(super) fn new(children: usize) -> Self {
        Self { words: smallvec![0; children.div_ceil(64)], len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn set(&mut self, index: usize, is_member: bool) {
        let (word, bit) = (&mut self.words[index / 64], 1 << (index % 64));
        if (*word & bit != 0) != is_member {
            *word ^= bit;
            self.len = if is_member { self.len + 1 } else { self.len - 1 };
        }
    }

    /// The first member that is `index` or later.
    #[inline]
    pub(super) fn first_from(&self, index: usize) -> Option<usize> {
        bits::first_from(index, |word| self.words.get(word).copied())
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(self.first_from(0), |index| self.first_from(index + 1))
    }
}
