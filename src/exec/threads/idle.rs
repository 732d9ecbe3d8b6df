//! A lock-free set of numbered things that are not in use: the free permits, or the parked threads.
//!
//! Each thing has a place of its own, and a bit that says that it is there. Whoever clears the bit owns
//! the thing. A look at the bits orders nothing, so the fences of `permits.rs` have to do that.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;

use crate::bits;
use crate::sync::AtomicU64;

/// No two things of one set have the same number.
pub(crate) trait Numbered {
    fn number(&self) -> usize;
}

/// It is aligned, so that the bits share their cache line only with the first places.
#[repr(C, align(128))]
struct Chunk<T> {
    bits: AtomicU64,
    places: [AtomicCell<Option<T>>; 64],
}

pub(super) struct IdleSet<T> {
    /// A chunk is made when it is first needed, since most threads that are allowed never exist.
    chunks: Box<[OnceLock<Box<Chunk<T>>>]>,
    /// The number of the thing that was in use last. Only a hint.
    warmest: CachePadded<AtomicUsize>,
}

impl<T: Numbered> IdleSet<T> {
    /// An empty set for the numbers below `limit`.
    pub(super) fn new(limit: usize) -> Self {
        let chunks = (0..limit.div_ceil(64).max(1)).map(|_| OnceLock::new()).collect();
        let set = Self { chunks, warmest: CachePadded::default() };
        set.chunk(0);
        set
    }

    fn chunk(&self, index: usize) -> &Chunk<T> {
        self.chunks[index].get_or_init(|| {
            // `word` ends at the first chunk that is missing.
            index.checked_sub(1).map(|before| self.chunk(before));
            let places = std::array::from_fn(|_| AtomicCell::new(None));
            Box::new(Chunk { bits: AtomicU64::new(0), places })
        })
    }

    #[inline]
    fn word(&self, index: usize) -> Option<u64> {
        Some(self.chunks.get(index)?.get()?.bits.load(Relaxed))
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        (0..).map_while(|index| self.word(index)).map(|word| word.count_ones() as usize).sum()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        bits::first_from(0, |index| self.word(index)).is_none()
    }

    pub(super) fn contains(&self, number: usize) -> bool {
        self.word(number / 64).is_some_and(|word| word >> (number % 64) & 1 != 0)
    }

    pub(super) fn put(&self, thing: T) {
        let number = thing.number();
        let chunk = self.chunk(number / 64);
        let other = chunk.places[number % 64].swap(Some(thing));
        debug_assert!(other.is_none());
        // Release "place".
        chunk.bits.fetch_or(1 << (number % 64), Release);
    }

    /// Puts a thing that has just been in use. It is the next to be taken, as its cache is the warmest.
    pub(super) fn put_warm(&self, thing: T) {
        if self.warmest.load(Relaxed) != thing.number() {
            self.warmest.store(thing.number(), Relaxed);
        }
        self.put(thing);
    }

    pub(super) fn take(&self, number: usize) -> Option<T> {
        let (chunk, bit) = (self.chunk(number / 64), 1 << (number % 64));
        // Acquire "place".
        (chunk.bits.fetch_and(!bit, Acquire) & bit != 0)
            .then(|| chunk.places[number % 64].take())?
    }

    /// Takes the warmest, or else the one with the lowest number, so that few are ever used.
    pub(super) fn take_any(&self) -> Option<T> {
        loop {
            let warmest = Some(self.warmest.load(Relaxed)).filter(|&it| self.contains(it));
            let number = warmest.or_else(|| bits::first_from(0, |index| self.word(index)))?;
            if let Some(thing) = self.take(number) {
                return Some(thing);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    impl Numbered for Box<usize> {
        fn number(&self) -> usize {
            **self
        }
    }

    #[test]
    fn the_warmest_is_taken_first_and_then_the_lowest() {
        let set = IdleSet::new(300);
        set.put(Box::new(299));
        set.put_warm(Box::new(70));
        set.put(Box::new(3));
        assert_eq!((set.len(), set.take(4)), (3, None));
        let taken: Vec<_> = std::iter::from_fn(|| set.take_any()).map(|it| *it).collect();
        assert_eq!(taken, [70, 3, 299]);
        assert!(set.is_empty());
    }
}
