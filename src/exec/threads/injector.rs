//! The injector: the queue from the submitters of one shard to the threads. It is a ring with one writer, and is
//! read in batches.
//!
//! A push takes no locked instruction, and a batch keeps submit order. A reader copies ids and then
//! moves `head` past them, which fails if another has done so; the writer overwrites only what is
//! before `head`.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, prefetch};

const PLACES: u64 = cfg_select! {
    loom => 2,
    test => 64,
    _ => 16384,
};

/// The writer fetches a place this many pushes ahead. A reader has had its line, and between distant
/// cores the wait for that would be a third of a submit.
const AHEAD: u64 = 32;

pub(super) struct Injector {
    /// It is allocated at the first push.
    ids: OnceLock<Box<[AtomicU64; PLACES as usize]>>,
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
        let (ids, head, tail) = Default::default();
        (Self { ids, head, tail }, InjectorWriter { tail: 0, limit: 0 })
    }

    /// Moves the limit of `writer` past the places that have been taken.
    #[cold]
    fn find_room(&self, writer: &mut InjectorWriter) {
        #[cfg(not(loom))]
        // SAFETY: zero bytes are valid atomics. Pages are touched only as they fill.
        self.ids.get_or_init(|| unsafe { Box::new_zeroed().assume_init() });
        #[cfg(loom)]
        self.ids.get_or_init(Box::default);
        // Acquire "taken".
        writer.limit = self.head.load(Acquire) + PLACES;
    }

    #[inline(always)]
    fn place(&self, position: u64) -> &AtomicU64 {
        &self.ids.get().expect("an id has been pushed")[(position % PLACES) as usize]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head.load(Relaxed) >= self.tail.load(Relaxed)
    }

    /// False if the ring is full.
    #[inline(always)]
    pub(super) fn push(&self, writer: &mut InjectorWriter, id: u64) -> bool {
        if writer.tail == writer.limit {
            self.find_room(writer);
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
                // For writing: a line that the writer still shares is slower for it to fill again.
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

/// Loom models. The ring has two places, so three ids fill it and go round.
#[cfg(all(test, loom))]
mod model {
    use std::sync::Arc;

    use loom::cell::Cell;
    use loom::thread::spawn;

    use super::*;

    /// The injector, and for each id a slot that is filled before the id is pushed.
    struct World {
        injector: Injector,
        is_filled: [Cell<bool>; 4],
    }

    impl World {
        /// Loom fails if the look at a slot is not ordered after its filling.
        fn take(&self, most: usize) -> Vec<u64> {
            let ids = self.injector.take(&mut [0; 2][..most]).to_vec();
            assert!(ids.iter().all(|&id| self.is_filled[id as usize].get()));
            ids
        }
    }

    /// The writer pushes `count` ids, and takes from a full ring as `Threads::push_new` does.
    fn each_id_is_taken_once(count: u64, readers: usize, takes: usize, preemptions: usize) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(preemptions);
        builder.check(move || {
            let (injector, mut writer) = Injector::new();
            let world = Arc::new(World { injector, is_filled: Default::default() });
            let start = |_| {
                let world = world.clone();
                spawn(move || (0..takes).flat_map(|_| world.take(2)).collect::<Vec<_>>())
            };
            let readers: Vec<_> = (0..readers).map(start).collect();
            let mut all = Vec::new();
            for id in 0..count {
                world.is_filled[id as usize].set(true);
                while !world.injector.push(&mut writer, id) {
                    all.extend(world.take(1));
                    loom::thread::yield_now();
                }
            }
            for ids in readers.into_iter().map(|reader| reader.join().unwrap()) {
                assert!(ids.is_sorted());
                all.extend(ids);
            }
            while !world.injector.is_empty() {
                all.extend(world.take(2));
            }
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..count));
        });
    }

    #[test]
    fn the_writer_overwrites_no_id_that_a_reader_keeps() {
        each_id_is_taken_once(4, 1, 2, 2);
    }

    #[test]
    fn two_readers_never_take_the_same_id() {
        each_id_is_taken_once(2, 2, 1, 2);
    }
}
