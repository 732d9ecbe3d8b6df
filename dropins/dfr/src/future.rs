//! A future: a counted reference to a cell, and the rules for freeing what is in it.
//!
//! The caller has one reference, and each unfinished task has one to each of its inputs and
//! outputs. No future refers to another, so freeing never recurses.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use crate::loans;
use crate::machine::prefetch;
use crate::report::{fatal, require};

const CELL_ALIGNMENT: usize = 512;
/// The smallest memref cell: `allocated`, `aligned` and `offset`.
pub(crate) const DESCRIPTOR_BYTES: usize = 24;
pub(crate) const ALLOCATED: usize = 0;
pub(crate) const ALIGNED: usize = 1;
pub(crate) const MEMREF: usize = 1;
const LAST_TYPE: usize = 2;

/// Values of `mark`, which are unlikely to be found elsewhere.
const HELD: u32 = 0xDF12_F07E;
const DROPPED: u32 = 0xDF12_D709;

/// What becomes of the data that a cell describes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Data {
    /// There is none, or it is somebody else's.
    Foreign,
    /// A ready future's own copy, which is freed by `aligned`.
    Copy,
    /// A task's memref. Once awaited it may be the circuit's result, which the host frees.
    Output,
    /// The same with the bare type word 1, which asks a drop to free it even then.
    OwnedOutput,
    /// A task's memref that is only lent to the host: see [`loans`]. Its `allocated` is moved to a
    /// word between the cell and the future.
    LentOutput,
}

/// An output's future lies behind its cell, in one block. With a scalar it fills a cache line.
pub(crate) struct Future {
    references: AtomicUsize,
    pub(crate) cell: *mut c_void,
    /// The task that writes the cell, in the runtime `epoch`.
    pub(crate) task: AtomicU64,
    /// While the caller holds it: the `CallState` that lists it, if any. Once freed: the next block
    /// of its `FreeList`.
    link: AtomicPtr<()>,
    /// Its place in that list.
    pub(crate) index: AtomicU32,
    /// 0 for a ready future.
    pub(crate) epoch: u32,
    /// The length of the longest chain of tasks that ends in it.
    pub(crate) depth: u32,
    mark: AtomicU32,
    /// From the start of the block to the cell.
    slack: u16,
    data: Data,
    is_ready: AtomicBool,
    is_awaited: AtomicBool,
}

/// The address of a future, good for as long as a reference to it is counted.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(NonNull<Future>);

impl Deref for Handle {
    type Target = Future;

    #[inline]
    fn deref(&self) -> &Future {
        // SAFETY: giving up a reference is unsafe, and its contract is that the handle is not used.
        unsafe { self.0.as_ref() }
    }
}

/// The memory of an output and its future, with nothing in it.
pub(crate) struct Block(Handle);

impl Block {
    #[inline]
    fn new(room: usize) -> Self {
        let bytes = room.saturating_add(size_of::<Future>() + CELL_ALIGNMENT - 8);
        // Several times cheaper than `posix_memalign`, which splits what it finds in three.
        // SAFETY: any size may be asked for.
        let start = unsafe { libc::malloc(bytes) };
        require!(!start.is_null(), "no memory for an output of {room} bytes");
        // Prefetch where the block after the next is likely to be. `malloc` mostly gives
        // consecutive blocks, but they are too far apart for the hardware prefetcher.
        let later = start.addr() + 2 * (bytes + 8).next_multiple_of(16);
        prefetch(later - 8);
        prefetch(later.next_multiple_of(CELL_ALIGNMENT) + room);
        let slack = start.addr().wrapping_neg() % CELL_ALIGNMENT;
        // SAFETY: `malloc` aligns to 8 at least, so the cell and the future are within the block.
        unsafe {
            let cell = start.byte_add(slack);
            let place = NonNull::new_unchecked(cell.byte_add(room).cast::<Future>());
            place.write(Future { slack: slack as u16, ..Future::new(cell, Data::Foreign) });
            Self(Handle(place))
        }
    }

    fn room(&self) -> usize {
        self.0.0.addr().get() - self.0.cell.addr()
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the address that `malloc` gave.
        unsafe { libc::free(self.0.cell.byte_sub(self.0.slack.into())) }
    }
}

/// Blocks on their way back to the thread that allocated them, for its next outputs. Freeing them
/// where the tasks run would have the two threads fight over the lock in `malloc`.
#[derive(Default)]
pub(crate) struct FreeList(AtomicPtr<()>);

impl FreeList {
    /// Release "free list": the last uses of the block.
    #[inline]
    pub(crate) fn push(&self, block: Block) {
        let handle = std::mem::ManuallyDrop::new(block).0;
        self.0.update(Release, Relaxed, |next| {
            handle.link.store(next, Relaxed);
            handle.0.as_ptr().cast()
        });
    }

    /// Acquire "free list".
    pub(crate) fn take_all(&self) -> Self {
        Self(self.0.swap(ptr::null_mut(), Acquire).into())
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Block> {
        let first = Handle(NonNull::new(self.0.get_mut().cast())?);
        *self.0.get_mut() = first.link.load(Relaxed);
        prefetch(self.0.get_mut().addr());
        Some(Block(first))
    }
}

impl Drop for FreeList {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

impl Future {
    #[inline]
    fn new(cell: *mut c_void, data: Data) -> Self {
        Self {
            references: 1.into(),
            cell,
            task: 0.into(),
            link: AtomicPtr::default(),
            index: 0.into(),
            epoch: 0,
            depth: 0,
            mark: HELD.into(),
            slack: 0,
            data,
            is_ready: true.into(),
            is_awaited: false.into(),
        }
    }

    /// Acquire "ready": the cell and its data.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready.load(Acquire)
    }

    /// Notes that the host has seen the cell, and may keep its data.
    #[inline]
    pub(crate) fn set_awaited(&self) {
        if !matches!(self.data, Data::Foreign | Data::Copy) {
            self.is_awaited.store(true, Relaxed);
        }
    }

    /// Notes that the caller has dropped it, and gives the call state that lists it.
    #[inline]
    pub(crate) fn set_dropped(&self) -> *const () {
        require!(
            self.mark.load(Relaxed) == HELD,
            "_dfr_deallocate_future: it was dropped before, or its circuit call has stopped"
        );
        self.mark.store(DROPPED, Relaxed);
        if self.data == Data::OwnedOutput {
            self.is_awaited.store(false, Relaxed);
        }
        self.link.load(Relaxed)
    }

    /// Notes that its call state is gone. Another call's task may keep the future for longer.
    #[inline]
    pub(crate) fn set_stopped(&self) {
        self.mark.store(DROPPED, Relaxed);
    }

    #[inline]
    pub(crate) fn retain(&self) {
        self.references.fetch_add(1, Relaxed);
    }
}

/// Where an output comes from.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// The `CallState` that will list it, or null. This module only stores the address.
    pub(crate) call_state: *const (),
    pub(crate) epoch: u32,
    pub(crate) depth: u32,
    pub(crate) lends: bool,
}

impl Handle {
    /// Takes over `cell`, which came from `malloc`, and its data if it `owns_data`.
    pub(crate) fn ready(cell: *mut c_void, owns_data: bool) -> Self {
        let future = Future::new(cell, if owns_data { Data::Copy } else { Data::Foreign });
        Self(Box::leak(Box::new(future)).into())
    }

    /// An output with two references: the caller's and its task's.
    #[inline]
    pub(crate) fn output(size: usize, kind: usize, origin: Origin, spare: Option<Block>) -> Self {
        let data = match kind & 0xff {
            _ if kind == MEMREF => Data::OwnedOutput,
            MEMREF if origin.lends => Data::LentOutput,
            MEMREF => Data::Output,
            0..=LAST_TYPE => Data::Foreign,
            _ => fatal!("an output has the type word {kind:#x}, which is no scalar and no memref"),
        };
        require!(
            data == Data::Foreign || size >= DESCRIPTOR_BYTES,
            "a memref output has a size of {size}; its descriptor takes {DESCRIPTOR_BYTES} or more"
        );
        let room = size.saturating_add(if data == Data::LentOutput { 15 } else { 7 }) & !7;
        let block = spare.filter(|block| block.room() == room).unwrap_or_else(|| Block::new(room));
        let handle = std::mem::ManuallyDrop::new(block).0;
        let future = Future {
            references: 2.into(),
            link: AtomicPtr::new(origin.call_state.cast_mut()),
            epoch: origin.epoch,
            depth: origin.depth,
            slack: handle.slack,
            is_ready: false.into(),
            ..Future::new(handle.cell, data)
        };
        // SAFETY: the block is ours alone, and a memref's cell has room for its two pointers.
        unsafe {
            if data != Data::Foreign {
                // So that there is nothing to free if the work function sets neither.
                future.cell.cast::<[usize; 2]>().write([0; 2]);
            }
            handle.0.write(future);
        }
        handle
    }

    /// Refuses what can be seen not to be a future, with `what` as the subject.
    ///
    /// # Safety
    /// `address` is null or readable, and a reference is counted while the result is used.
    #[inline]
    pub(crate) unsafe fn checked(address: *mut c_void, what: &str) -> Self {
        let Some(future) = NonNull::new(address.cast::<Future>()) else { fatal!("{what} is NULL") };
        require!(
            future.is_aligned() && matches!(Self(future).mark.load(Relaxed), HELD | DROPPED),
            "{what}, {address:?}, is no future: was it dropped, or has its circuit call stopped?"
        );
        Self(future)
    }

    /// Prefetches the header that `free` will read for its block.
    #[inline]
    pub(crate) fn prefetch_block(self) {
        prefetch(self.cell.addr() - usize::from(self.slack) - 8);
    }

    pub(crate) fn address(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// Where a lent output keeps its `allocated`.
    fn loan(self) -> *mut *mut c_void {
        self.0.as_ptr().cast::<*mut c_void>().wrapping_sub(1)
    }

    /// Release "ready".
    ///
    /// # Safety
    /// Only its task calls this, once it has written the cell.
    #[inline]
    pub(crate) unsafe fn set_ready(self) {
        if self.data == Data::LentOutput {
            // SAFETY: nobody else reads the cell yet, and the word is in the block.
            unsafe { self.loan().write(self.cell.cast::<*mut c_void>().replace(ptr::null_mut())) };
        }
        self.is_ready.store(true, Release);
    }

    /// Gives up one reference. The last frees the data, and gives an output's block.
    ///
    /// # Safety
    /// The caller has a reference, and does not use it again.
    #[inline]
    pub(crate) unsafe fn release(self) -> Option<Block> {
        if self.references.fetch_sub(1, AcqRel) != 1 {
            return None;
        }
        self.mark.store(0, Relaxed);
        // SAFETY: nobody else has the future. A cell with data begins with the two pointers, which
        // by the ABI come from `malloc`, as a ready future's cell does.
        unsafe {
            let pointer = |index| self.cell.cast::<*mut c_void>().add(index).read();
            match (self.data, self.is_awaited.load(Relaxed)) {
                (Data::LentOutput, true) => loans::add(self.loan().read()),
                (Data::LentOutput, false) => libc::free(self.loan().read()),
                (Data::Foreign, _) | (_, true) => {}
                (Data::Copy, _) => libc::free(pointer(ALIGNED)),
                (Data::OwnedOutput, _) if pointer(ALLOCATED).is_null() => {
                    libc::free(pointer(ALIGNED))
                }
                (Data::Output | Data::OwnedOutput, _) => libc::free(pointer(ALLOCATED)),
            }
            if self.epoch != 0 {
                return Some(Block(self));
            }
            libc::free(Box::from_raw(self.0.as_ptr()).cell);
        }
        None
    }
}
