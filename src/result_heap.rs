//! An allocator in shared memory that any process may use, and be killed in at any instruction.
//!
//! The memory is cut into *grains*, and each has a word: 0 if it is free, or else its owner and the
//! end of its block. There is no lock and no list that a death could leave half changed.
//!
//! 1. A block is taken by a compare-and-swap on each of its words. Whoever meets a word of another
//!    owner gives back those that it has, and looks further.
//! 2. The owner notes which block it is about to take before the first swap. Freeing that block
//!    clears only the words that name the owner, so it is right however far the owner came, and may
//!    be repeated.
//! 3. The cursors only say where a search begins. A search that fails is repeated from the start.
//!
//! The lowest gap that fits is preferred, since its pages are the most likely to be mapped.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A search for the lowest gap passes this many blocks before it settles for one at the frontier.
const MOST_BLOCKS_PASSED: usize = 64;

/// Where searches begin. All zeros suits an empty heap.
#[repr(C, align(64))]
#[derive(Default)]
pub(crate) struct Cursors {
    /// At `k`: below this grain there is probably no gap of `2^k` grains.
    lowest: [AtomicU32; 32],
    /// The end of the last block that was found further up.
    frontier: AtomicU32,
}

/// A view of one heap. It deals in the numbers of grains, of which there are fewer than 2^31.
#[derive(Clone, Copy)]
pub(crate) struct Heap<'a> {
    pub(crate) cursors: &'a Cursors,
    pub(crate) words: &'a [AtomicU64],
}

/// `owner` is not 0.
fn word(owner: u32, block: &Range<usize>) -> u64 {
    u64::from(owner) << 32 | block.end as u64
}

impl Heap<'_> {
    /// Takes `grains` grains, at least one, for `owner`, and gives the first. `note` is told the
    /// first grain of each block that is about to be tried.
    pub(crate) fn take(&self, owner: u32, grains: usize, note: impl Fn(usize)) -> Option<usize> {
        if grains > self.words.len() {
            return None;
        }
        let Cursors { lowest, frontier } = self.cursors;
        let lowest = &lowest[grains.next_power_of_two().ilog2() as usize];
        let from = lowest.load(Relaxed);
        let near = self.search(owner, grains, from as usize, MOST_BLOCKS_PASSED, &note);
        let reached = near.map_or_else(|stopped| stopped, |start| start + grains);
        // A block that was freed meanwhile has lowered the cursor, and that stands.
        let _ = lowest.compare_exchange(from, reached as u32, Relaxed, Relaxed);
        near.ok().or_else(|| {
            let far = |from| self.search(owner, grains, from, usize::MAX, &note).ok();
            let start = far(reached.max(frontier.load(Relaxed) as usize)).or_else(|| far(0))?;
            frontier.store((start + grains) as u32, Relaxed);
            Some(start)
        })
    }

    /// Takes the first gap from `start` on. An error is the grain at which it gave up.
    fn search(
        &self,
        owner: u32,
        grains: usize,
        mut start: usize,
        most_passed: usize,
        note: &impl Fn(usize),
    ) -> Result<usize, usize> {
        for _ in 0..most_passed {
            let block = start..start + grains;
            let Some(words) = self.words.get(block.clone()) else { break };
            let mut seen = words.iter().map(|word| word.load(Relaxed)).enumerate();
            if let Some((at, taken)) = seen.find(|&(_, word)| word != 0) {
                start = (start + at + 1).max(taken as u32 as usize);
                continue;
            }
            note(start);
            // Acquire "freed": the last owner is done with the bytes. Release keeps the note first.
            let mine = word(owner, &block);
            if words.iter().all(|word| word.compare_exchange(0, mine, AcqRel, Acquire).is_ok()) {
                return Ok(start);
            }
            self.free(owner, block);
        }
        Err(start)
    }

    /// Whether `owner` has taken all of `block`.
    pub(crate) fn is_owned(&self, owner: u32, block: &Range<usize>) -> bool {
        let ends = self.words.get(block.clone()).and_then(|words| words.first().zip(words.last()));
        let mine = word(owner, block);
        ends.is_some_and(|(first, last)| first.load(Relaxed) == mine && last.load(Relaxed) == mine)
    }

    /// Frees as much of `block` as `owner` has taken. Nobody else is acting for `owner`.
    pub(crate) fn free(&self, owner: u32, block: Range<usize>) {
        let Some(words) = self.words.get(block.clone()) else { return };
        let mine = word(owner, &block);
        for word in words.iter().filter(|word| word.load(Relaxed) == mine) {
            // Release "freed".
            word.store(0, Release);
        }
        for (class, lowest) in self.cursors.lowest.iter().enumerate() {
            // A gap just before the block has grown too.
            let gap = block.start.saturating_sub((1 << class) - 1) as u32;
            if gap < lowest.load(Relaxed) {
                lowest.fetch_min(gap, Relaxed);
            }
        }
        let (end, start) = (block.end as u32, block.start as u32);
        let _ = self.cursors.frontier.compare_exchange(end, start, Relaxed, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn words(count: usize) -> Vec<AtomicU64> {
        (0..count).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn a_request_fails_only_if_no_gap_fits() {
        const GRAINS: usize = 1024;
        let (cursors, words) = (Cursors::default(), words(GRAINS));
        let heap = Heap { cursors: &cursors, words: &words };
        let (mut random, mut used, mut taken) =
            (fastrand::Rng::with_seed(1), [false; GRAINS], vec![]);
        for owner in 1..20_000 {
            let grains =
                if random.u8(..16) == 0 { random.usize(1..64) } else { random.usize(1..4) };
            if random.u8(..5) < 2 && !taken.is_empty() {
                let (owner, block): (u32, Range<usize>) =
                    taken.swap_remove(random.usize(..taken.len()));
                used[block.clone()].fill(false);
                heap.free(owner, block);
            } else if let Some(start) = heap.take(owner, grains, |_| {}) {
                assert!(!used[start..start + grains].contains(&true));
                used[start..start + grains].fill(true);
                taken.push((owner, start..start + grains));
            } else {
                assert!(used.windows(grains).all(|window| window.contains(&true)));
            }
        }
        taken.into_iter().for_each(|(owner, block)| heap.free(owner, block));
        assert_eq!(heap.take(1, GRAINS, |_| {}), Some(0));
    }

    #[test]
    fn freeing_a_half_taken_block_spares_its_new_neighbour() {
        let (cursors, words) = (Cursors::default(), words(8));
        let heap = Heap { cursors: &cursors, words: &words };
        words[..3].iter().for_each(|it| it.store(word(1, &(0..8)), Relaxed));
        words[4..].iter().for_each(|it| it.store(word(2, &(4..8)), Relaxed));
        assert!(!heap.is_owned(1, &(0..8)));
        heap.free(1, 0..8);
        assert!(heap.is_owned(2, &(4..8)));
        assert_eq!(heap.take(3, 4, |_| {}), Some(0));
    }

    #[test]
    fn threads_never_share_a_grain() {
        let (cursors, words, marks) = (Cursors::default(), words(64), words(64));
        let (heap, marks) = (Heap { cursors: &cursors, words: &words }, &marks);
        std::thread::scope(|scope| {
            for owner in 1..=4 {
                scope.spawn(move || {
                    let (mut random, noted) =
                        (fastrand::Rng::with_seed(owner.into()), Cell::new(0));
                    for grains in (0..50_000).map(|_| random.usize(1..16)) {
                        let Some(start) = heap.take(owner, grains, |at| noted.set(at)) else {
                            continue;
                        };
                        assert_eq!(noted.get(), start);
                        let marks = &marks[start..start + grains];
                        assert!(marks.iter().all(|mark| mark.swap(1, Relaxed) == 0));
                        marks.iter().for_each(|mark| mark.store(0, Relaxed));
                        heap.free(owner, start..start + grains);
                    }
                });
            }
        });
        assert_eq!(heap.take(1, 64, |_| {}), Some(0));
    }
}
