//! The injector: the queue from the submitter to the threads. It is a ring with one writer, and is
//! read in batches.
//!
//! Unlike a `crossbeam_deque`, it lets both sides prefetch: the writer the ring, and a reader the
//! slots of its batch. A reader copies ids and then moves `head` past them, which fails if another
//! has done so; the writer overwrites only what is before `head`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sync::prefetch;

const PLACES: u64 = if cfg!(test) { 64 } else { 16384 };
/// The writer prefetches the place that it will fill this many pushes later.
const AHEAD: u64 = 32;

pub(super) struct Injector {
    ids: Box<[AtomicU64; PLACES as usize]>,
    head: CachePadded<AtomicU64>,
    tail: CachePadded<AtomicU64>,
}

/// The exclusive right to push to an [`Injector`].
pub(crate) struct InjectorWriter {
    tail: u64,
    /// There is room up to here, at least.
    limit: u64,
}

impl Injector {
    pub(super) fn new() -> (Self, InjectorWriter) {
        // SAFETY: zero bytes are valid atomics. Pages are touched only as they fill.
        let ids = unsafe { Box::new_zeroed().assume_init() };
        let (head, tail) = Default::default();
        (Self { ids, head, tail }, InjectorWriter { tail: 0, limit: PLACES })
    }

    #[inline(always)]
    fn place(&self, position: u64) -> &AtomicU64 {
        &self.ids[(position % PLACES) as usize]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head.load(Relaxed) >= self.tail.load(Relaxed)
    }

    /// False if the ring is full.
    #[inline(always)]
    pub(super) fn push(&self, writer: &mut InjectorWriter, id: u64) -> bool {
        if writer.tail == writer.limit {
            std::hint::cold_path();
            // Acquire "taken".
            writer.limit = self.head.load(Acquire) + PLACES;
            if writer.tail == writer.limit {
                return false;
            }
        }
        self.place(writer.tail).store(id, Relaxed);
        prefetch(self.place(writer.tail + AHEAD));
        writer.tail += 1;
        // Release "id".
        self.tail.store(writer.tail, Release);
        true
    }

    /// Moves the oldest ids into `batch`, but no more than half of all, and gives those.
    pub(super) fn take<'a>(&self, batch: &'a mut [u64]) -> &'a [u64] {
        loop {
            let head = self.head.load(Acquire);
            // Acquire "id".
            let waiting = self.tail.load(Acquire).saturating_sub(head);
            let count = batch.len().min(waiting.div_ceil(2) as usize);
            if count == 0 {
                return &[];
            }
            for (position, id) in (head..).zip(&mut batch[..count]) {
                // A line that the writer still shares is slower for it to fill again.
                prefetch(self.place(position));
                *id = self.place(position).load(Relaxed);
            }
            // Release "taken": the places have been read.
            if self.head.compare_exchange(head, head + count as u64, AcqRel, Relaxed).is_ok() {
                return &batch[..count];
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    #[test]
    fn each_id_is_taken_once_and_in_order() {
        const COUNT: u64 = 400 * PLACES;
        let ((ring, mut writer), is_over) = (Injector::new(), AtomicBool::new(false));
        let read = |most: usize| {
            let mut ids = Vec::<u64>::new();
            while !(is_over.load(Acquire) && ring.is_empty()) {
                ids.extend(ring.take(&mut [0; 32][..most]));
                thread::yield_now();
            }
            assert!(ids.is_sorted());
            ids
        };
        let mut all = thread::scope(|scope| {
            let readers = [3, 32].map(|most| scope.spawn(move || read(most)));
            for id in 0..COUNT {
                while !ring.push(&mut writer, id) {
                    thread::yield_now();
                }
            }
            is_over.store(true, Release);
            readers.map(|reader| reader.join().unwrap()).concat()
        });
        all.sort_unstable();
        assert!(all.into_iter().eq(0..COUNT));
    }
}
