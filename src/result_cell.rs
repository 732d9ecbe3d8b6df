//! Task results as they lie in shared memory, and as a running task sees them.
//!
//! A worker has one *store*, at the same address in every process of the machine:
//!
//! ```text
//!   header | cells | the words of both heaps | small heap | large heap
//! ```
//!
//! Each result has a *cell*, which the submitter picks. A short result lies in the cell itself. For
//! a longer one the task takes a block of a [`Heap`], and the cell says which. So the submitter can
//! free it however the task has ended.
//!
//! A task finds its cells among its arguments, which every executor carries anyway. They have no
//! bytes, so they order nothing and are not staged:
//!
//! - one with [`Arg::RESULT`] stands for the result of an earlier task;
//! - the last ones have [`Arg::OUTPUT`]. There is one for each member of a group, or a single one,
//!   which is NULL if the task only takes results.
//!
//! The end of a task orders all accesses to its cell, except those to `progress` and `author`.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crate::Result;
use crate::call::{Access, Arg};
use crate::clock::{self, MS};
use crate::error::{ensure, error};
use crate::limits::{MAX_CAPTURED_TASKS, MAX_INLINE_RESULT_BYTES, MAX_LIVE_RESULTS, MAX_WORKERS};
use crate::result_heap::{Cursors, Heap};
use crate::spin::poll_until;

/// The grains of the two heaps. The larger is a multiple of every page size.
const GRAINS: [usize; 2] = [256, 65536];
/// The largest block that is tried in the small heap first.
const SMALL_BYTES: usize = GRAINS[1] / 2;
const HEADER_BYTES: usize = 1024;
/// However small the heaps are, two default windows of tasks can have results.
const FEWEST_CELLS: usize = 32768;
/// The `bytes` of a cell that has no result.
const NO_RESULT: usize = usize::MAX;

// A cell's `progress`. It leaves `WAITING` by compare-and-swap, so a task is started or withdrawn.
const WAITING: u8 = 0;
const STARTED: u8 = 1;
const WITHDRAWN: u8 = 2;

#[repr(C)]
struct Header {
    /// `result_bytes`, from which the [`Layout`] follows.
    capacity: AtomicUsize,
    cursors: [Cursors; 2],
}

#[repr(C, align(128))]
pub(crate) struct Cell {
    progress: AtomicU8,
    /// Whether the function has returned, so that the result is complete.
    has_returned: AtomicBool,
    /// Its place among the cells, by which it finds the store.
    index: AtomicU32,
    /// For a member of a group, the index of the first member's cell, whose `progress` counts. For
    /// the cell that the tasks of a launch share, which of them has it, or 0.
    link: AtomicU64,
    bytes: AtomicUsize,
    /// Of its block, in the store.
    offset: AtomicUsize,
    inline: UnsafeCell<[u8; MAX_INLINE_RESULT_BYTES]>,
}

const _: () = assert!(size_of::<Cell>() == 128 && size_of::<Header>() <= HEADER_BYTES);

/// The offsets of the parts of a store.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) cells: usize,
    words: [usize; 2],
    pub(crate) heaps: [Range<usize>; 2],
}

impl Layout {
    /// For a large heap of at least `capacity` bytes.
    pub(crate) fn new(capacity: usize) -> Self {
        let aligned = |bytes: usize| bytes.next_multiple_of(GRAINS[1]);
        let cells = (capacity / 16 / size_of::<Cell>()).clamp(FEWEST_CELLS, MAX_LIVE_RESULTS);
        let [small, large] = [(capacity / 8).min(64 << 30), capacity].map(aligned);
        let small_words = HEADER_BYTES + cells * size_of::<Cell>();
        let large_words = small_words + small / GRAINS[0] * 8;
        let start = aligned(large_words + large / GRAINS[1] * 8);
        let heaps = [start..start + small, start + small..start + small + large];
        Self { cells, words: [small_words, large_words], heaps }
    }

    /// The size of the whole store.
    pub(crate) fn bytes(&self) -> usize {
        self.heaps[1].end
    }
}

/// A view of a store.
pub(crate) struct Store {
    start: NonNull<u8>,
    pub(crate) layout: Layout,
}

// SAFETY: it gives out only atomics and raw pointers.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Store {
    /// # Safety
    /// `start` has `Layout::new(capacity).bytes()` of zeros, which are aligned to 64 KiB, are used
    /// for nothing else, and outlive every use of the store and its cells.
    pub(crate) unsafe fn new(start: NonNull<u8>, capacity: usize) -> Self {
        let store = Self { start, layout: Layout::new(capacity) };
        store.header().capacity.store(capacity, Relaxed);
        store
    }

    fn header(&self) -> &Header {
        // SAFETY: the store begins with one, which is all atomics.
        unsafe { self.start.cast().as_ref() }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.layout.bytes()
    }

    #[inline]
    pub(crate) fn cell(&self, index: u32) -> &Cell {
        assert!((index as usize) < self.layout.cells);
        // SAFETY: it lies in the store, and is valid with the zeros or values that it holds.
        unsafe { self.start.add(HEADER_BYTES).cast::<Cell>().add(index as usize).as_ref() }
    }

    /// Makes cell `index`, which has no block, new. `link` is as in [`Cell`].
    #[inline]
    pub(crate) fn reset(&self, index: u32, link: u64) {
        let cell = self.cell(index);
        cell.progress.store(WAITING, Relaxed);
        cell.has_returned.store(false, Relaxed);
        cell.index.store(index, Relaxed);
        cell.link.store(link, Relaxed);
        cell.bytes.store(NO_RESULT, Relaxed);
    }

    fn heap(&self, which: usize) -> Heap<'_> {
        let count = self.layout.heaps[which].len() / GRAINS[which];
        // SAFETY: the layout has room for that many there, and they are atomics.
        let words = unsafe {
            slice::from_raw_parts(self.start.add(self.layout.words[which]).cast().as_ptr(), count)
        };
        Heap { cursors: &self.header().cursors[which], words }
    }

    /// The heap and the grains that cell `index` names. A task may have written anything there.
    #[inline]
    fn noted_block(&self, index: u32) -> Option<(usize, Range<usize>)> {
        let cell = self.cell(index);
        let (offset, bytes) = (cell.offset.load(Relaxed), cell.bytes.load(Relaxed));
        if bytes <= MAX_INLINE_RESULT_BYTES || bytes == NO_RESULT {
            return None;
        }
        let which = self.layout.heaps.iter().position(|heap| heap.contains(&offset))?;
        let first = (offset - self.layout.heaps[which].start) / GRAINS[which];
        Some((which, first..first + bytes.div_ceil(GRAINS[which])))
    }

    /// The offsets of the block that cell `index` owns, in whole grains.
    #[inline]
    pub(crate) fn block(&self, index: u32) -> Option<Range<usize>> {
        let (which, grains) = self.noted_block(index)?;
        let offset = |grain| self.layout.heaps[which].start + grain * GRAINS[which];
        let is_owned = self.heap(which).is_owned(index + 1, &grains);
        is_owned.then(|| offset(grains.start)..offset(grains.end))
    }

    /// The result in cell `index`, if its function has returned one. It lies within the store.
    #[inline]
    pub(crate) fn data(&self, index: u32) -> Option<NonNull<[u8]>> {
        let cell = self.cell(index);
        // Acquire "returned".
        let bytes = cell.has_returned.load(Acquire).then(|| cell.bytes.load(Relaxed))?;
        let start = match bytes {
            ..=MAX_INLINE_RESULT_BYTES => cell.inline.get().cast(),
            _ => {
                let block = self.block(index).filter(|block| bytes <= block.len())?;
                self.start.as_ptr().wrapping_add(block.start)
            }
        };
        NonNull::new(ptr::slice_from_raw_parts_mut(start, bytes))
    }

    /// Drops the result in cell `index`, and frees its block or as much of it as was taken.
    #[inline]
    pub(crate) fn clear(&self, index: u32) {
        if let Some((which, grains)) = self.noted_block(index) {
            self.heap(which).free(index + 1, grains);
        }
        self.cell(index).bytes.store(NO_RESULT, Relaxed);
    }

    /// Gives cell `index` room for a result, in place of any that it has.
    pub(crate) fn alloc(&self, index: u32, bytes: usize) -> Result<NonNull<u8>> {
        self.clear(index);
        let cell = self.cell(index);
        cell.bytes.store(bytes, Relaxed);
        if bytes <= MAX_INLINE_RESULT_BYTES {
            return Ok(NonNull::from(&cell.inline).cast());
        }
        for (which, &grain_bytes) in
            GRAINS.iter().enumerate().skip(usize::from(bytes > SMALL_BYTES))
        {
            let offset = |grain| self.layout.heaps[which].start + grain * grain_bytes;
            let note = |grain| cell.offset.store(offset(grain), Relaxed);
            if let Some(grain) = self.heap(which).take(index + 1, bytes.div_ceil(grain_bytes), note)
            {
                // SAFETY: the block lies in the store.
                let start = unsafe { self.start.add(offset(grain)) };
                prefault(start, bytes);
                return Ok(start);
            }
        }
        cell.bytes.store(NO_RESULT, Relaxed);
        Err(error!(
            OutOfMemory,
            "there is no room for a result of {bytes} bytes among the {} for results; release \
             results or raise `result_bytes`",
            self.layout.heaps[1].len()
        ))
    }

    /// The same for a running task, which waits a little for room. A child runs ahead of the host, which
    /// frees a task's inputs only when it has collected its answer.
    fn alloc_patiently(&self, index: u32, bytes: usize) -> Result<NonNull<u8>> {
        const PATIENCE: u64 = 100 * MS;
        let mut outcome = self.alloc(index, bytes);
        if outcome.is_err() && bytes <= self.layout.heaps[1].len() {
            poll_until(clock::now() + PATIENCE, || {
                outcome = self.alloc(index, bytes);
                outcome.is_ok()
            });
        }
        outcome
    }
}

/// Maps the pages of a large block with one call, in place of a fault for each. A refusal only
/// costs time.
fn prefault(start: NonNull<u8>, bytes: usize) {
    const WORTH_A_CALL: usize = 1 << 20;
    if bytes >= WORTH_A_CALL {
        // SAFETY: the advice changes no byte.
        unsafe { libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_POPULATE_WRITE) };
    }
}

impl Cell {
    /// The cell that `arg` names, if it has either flag.
    ///
    /// # Safety
    /// `arg` belongs to an unfinished task, or to one whose store is otherwise kept for `'a`.
    #[inline]
    pub(crate) unsafe fn of<'a>(arg: &Arg) -> Option<&'a Self> {
        if arg.flags & (Arg::RESULT | Arg::OUTPUT) == 0 {
            return None;
        }
        // SAFETY: the engine gives these flags only to the addresses of cells, and to NULL.
        unsafe { arg.ptr.cast::<Self>().as_ref() }
    }

    /// This cell as an argument with `flag`.
    #[inline]
    pub(crate) fn as_arg(&self, flag: u32) -> Arg {
        let address = ptr::from_ref(self).expose_provenance();
        Arg { flags: flag, ..Arg::new(ptr::with_exposed_provenance_mut(address), 0, Access::In) }
    }

    #[inline]
    fn index(&self) -> u32 {
        self.index.load(Relaxed)
    }

    #[inline]
    fn neighbour(&self, index: u32) -> *mut Self {
        let this = ptr::with_exposed_provenance_mut::<Self>(ptr::from_ref(self).addr());
        this.wrapping_sub(self.index() as usize).wrapping_add(index as usize)
    }

    /// The store that it lies in, going by what shared memory says.
    pub(crate) fn store(&self) -> Store {
        // SAFETY: a cell lies in a store, which begins with its header.
        unsafe {
            let start = NonNull::new_unchecked(self.neighbour(0).cast::<u8>()).sub(HEADER_BYTES);
            let capacity = start.cast::<Header>().as_ref().capacity.load(Relaxed);
            Store { start, layout: Layout::new(capacity) }
        }
    }

    /// The result, if the function has returned one.
    pub(crate) fn data(&self) -> Option<NonNull<[u8]>> {
        self.store().data(self.index())
    }

    /// Notes that the task starts. False if it has been withdrawn.
    #[inline]
    pub(crate) fn start(&self) -> bool {
        self.progress.compare_exchange(WAITING, STARTED, AcqRel, Acquire) != Err(WITHDRAWN)
    }

    /// Keeps the task from starting. False if it has started.
    pub(crate) fn withdraw(&self) -> bool {
        self.progress.compare_exchange(WAITING, WITHDRAWN, AcqRel, Acquire) != Err(STARTED)
    }

    pub(crate) fn has_started(&self) -> bool {
        self.progress.load(Acquire) == STARTED
    }

    /// Notes that the result is complete.
    #[inline]
    pub(crate) fn finish(&self) {
        // Release "returned".
        self.has_returned.store(true, Release);
    }
}

/// Where one member of a task leaves its result. Plain data in C layout, as it is part of a
/// [`Reply`](crate::call::Reply).
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    cell: Option<&'a Cell>,
    /// If the tasks of a launch share the cell, what this member is known by there; otherwise 0.
    author: u64,
}

impl<'a> Output<'a> {
    pub(crate) const NONE: Self = Self { cell: None, author: 0 };

    /// Whether a task with these arguments returns or takes results.
    #[inline]
    pub(crate) fn is_among(args: &[Arg]) -> bool {
        args.last().is_some_and(|last| last.flags == Arg::OUTPUT)
    }

    /// The argument for task `number` of a capture, from 1, through which it gives a launch its
    /// result. Each instance of the graph points it at a cell of its own.
    pub(crate) fn of_launch(number: u32) -> Arg {
        Arg { rows: number as usize, flags: Arg::OUTPUT, ..Arg::default() }
    }

    pub(crate) fn is_of_launch(arg: &Arg) -> bool {
        arg.flags == Arg::OUTPUT && arg.rows != 0
    }

    /// Lets the chunks of a loop share its `output`, if it has one, as the tasks of a launch do. It comes
    /// before each attempt. False if the loop has been withdrawn.
    ///
    /// # Safety
    /// As for [`Cell::of`].
    pub(crate) unsafe fn begin_loop(output: Option<&Arg>) -> bool {
        // SAFETY: by the contract.
        let cell = output.filter(|it| it.rows == 0).and_then(|it| unsafe { Cell::of(it) });
        cell.is_none_or(|cell| {
            cell.has_returned.store(false, Relaxed);
            cell.store().clear(cell.index());
            cell.link.store(0, Relaxed);
            cell.start()
        })
    }

    /// Makes the output among the `args` of chunk `number`, if there is one, that of this chunk alone.
    pub(crate) fn share_with_chunk(args: &mut [Arg], number: usize) {
        if let Some(output) = args.last_mut().filter(|last| last.flags == Arg::OUTPUT) {
            output.rows += (number + 1) * (MAX_CAPTURED_TASKS + 1);
        }
    }

    /// Splits the arguments of member `rank` into the task's own, and its output.
    ///
    /// # Safety
    /// As for [`Cell::of`].
    #[inline]
    pub(crate) unsafe fn split(args: &[Arg], rank: u32) -> (&[Arg], Self) {
        let count = args.iter().rev().take_while(|arg| arg.flags == Arg::OUTPUT).count();
        let (own, outputs) = args.split_at(args.len() - count);
        let output = outputs.get(if count == 1 { 0 } else { rank as usize });
        // SAFETY: by the contract.
        (own, output.map_or(Self::NONE, |arg| unsafe { Self::of(arg, rank) }))
    }

    /// # Safety
    /// As for [`Cell::of`].
    #[inline]
    unsafe fn of(arg: &Arg, rank: u32) -> Self {
        let author = match arg.rows {
            0 => 0,
            number => number as u64 * u64::from(MAX_WORKERS) + u64::from(rank),
        };
        // SAFETY: by the contract.
        Self { cell: unsafe { Cell::of(arg) }, author }
    }

    /// Its cell, unless the tasks of a launch share that and this one does not have it.
    #[inline]
    fn own_cell(&self) -> Option<&'a Cell> {
        self.cell.filter(|cell| self.author == 0 || cell.link.load(Acquire) == self.author)
    }

    /// Whether the tasks of a launch share it.
    pub(crate) fn is_shared(&self) -> bool {
        self.author != 0
    }

    pub(crate) fn store(&self) -> Option<Store> {
        self.cell.map(Cell::store)
    }

    /// Comes before each attempt, and drops what an earlier one has left. False if the task has been
    /// withdrawn.
    #[inline]
    pub(crate) fn begin(&self) -> bool {
        let Some(cell) = self.own_cell() else { return true };
        cell.has_returned.store(false, Relaxed);
        if cell.bytes.load(Relaxed) != NO_RESULT {
            cell.store().clear(cell.index());
        }
        if self.author != 0 {
            cell.link.store(0, Release);
            return true;
        }
        // SAFETY: the cell of the first member is kept for as long as this one.
        unsafe { &*cell.neighbour(cell.link.load(Relaxed) as u32) }.start()
    }

    /// Gives room for the result, in place of any earlier one.
    pub(crate) fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        let cell = self.cell.ok_or_else(|| {
            error!(InvalidArgument, "the task has no result: it was submitted without `results`")
        })?;
        if self.author != 0 {
            let (Ok(holder) | Err(holder)) =
                cell.link.compare_exchange(0, self.author, AcqRel, Acquire);
            ensure!(
                holder == 0 || holder == self.author,
                "another task of the launch has given it a result"
            );
        }
        cell.store().alloc_patiently(cell.index(), bytes)
    }

    /// Makes a copy of `data`, which is not the earlier result, the result.
    pub(crate) fn set(&self, data: &[u8]) -> Result<()> {
        let start = self.alloc(data.len())?;
        // SAFETY: there is room, which is this member's alone.
        unsafe { start.as_ptr().copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    /// Comes after the function has returned.
    #[inline]
    pub(crate) fn finish(&self) {
        self.own_cell().into_iter().for_each(Cell::finish);
    }
}

/// `arg` as the function sees it: if it stands for a result, the bytes of that.
///
/// # Safety
/// As for [`Cell::of`].
pub(crate) unsafe fn resolve(arg: &Arg) -> Arg {
    // SAFETY: by the contract.
    let Some(cell) = (unsafe { Cell::of(arg) }) else { return *arg };
    let (start, bytes) =
        cell.data().map_or((ptr::null_mut(), 0), |it| (it.as_ptr().cast(), it.len()));
    Arg::new(start, bytes, Access::In)
}
