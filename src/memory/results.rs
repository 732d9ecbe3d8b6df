//! The submitter's side of task results: who has which cell, and when it is freed. `result_cell.rs`
//! has the shared memory.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use crate::error::error;
use crate::graph::{Listener, OnComplete};
use crate::os::{self, Region};
use crate::result_cell::{Cell, Layout, Store};
use crate::sync::{Mutex, prefetch};
use crate::{Error, ErrorKind, Result, TaskId};

/// The pages of a freed block stay mapped within this many bytes from the start of the large heap,
/// where the next results go. The others go back to the system.
const WARM_BYTES: usize = 512 << 20;

/// How many results later a cell is used than it is prefetched.
const AHEAD: usize = 2;

#[derive(Default)]
struct FreeCells {
    /// A stack, so that the cell whose cache lines are the warmest is used next.
    used_before: Vec<u32>,
    /// The cells from this index on have never been used.
    fresh: u32,
}

/// The results of one worker. It lasts until the last of them is released.
pub(crate) struct Results {
    store: Store,
    region: Region,
    /// Apart from `store`, which the thread that ends tasks reads.
    free: CachePadded<Mutex<FreeCells>>,
    /// The bytes of the blocks of results whose tasks have ended.
    in_use: CachePadded<AtomicUsize>,
    fork_generation: u32,
}

impl Results {
    /// The size of the region that [`Results::new`] needs.
    pub(crate) fn region_bytes(capacity: usize) -> usize {
        Layout::new(capacity).bytes()
    }

    /// The default `result_bytes`, given the `default` size of the other regions. It shrinks in a
    /// small address space, such as Valgrind's, so that regions which a program has sized to fit
    /// there still do.
    pub(crate) fn default_bytes(default: usize) -> usize {
        const SMALL: usize = 64 << 20;
        let mut bytes = if os::is_cramped() { default / 4 } else { default };
        while bytes > SMALL && !Region::would_fit(8 * bytes) {
            bytes /= 2;
        }
        bytes
    }

    /// `region` is all zeros.
    pub(crate) fn new(region: Region, capacity: usize) -> Arc<Self> {
        assert!(Self::region_bytes(capacity) <= region.len());
        let start = NonNull::new(region.start()).expect("a region is not at 0");
        // SAFETY: the region is large enough, aligned and ours, and is kept beside the store.
        let store = unsafe { Store::new(start, capacity) };
        let (free, in_use) = Default::default();
        Arc::new(Self { store, region, free, in_use, fork_generation: os::fork_generation() })
    }

    /// The number of results that have not been freed.
    pub(crate) fn count(&self) -> usize {
        let free = self.free.lock();
        free.fresh as usize - free.used_before.len()
    }

    pub(crate) fn in_use(&self) -> usize {
        self.in_use.load(Relaxed)
    }

    /// Allocates a cell. `link` computes the cell's link field (see `Cell`) from its index.
    #[inline]
    pub(crate) fn lease(self: &Arc<Self>, link: impl FnOnce(u32) -> u32) -> Result<Lease> {
        let (mut free, limit) = (self.free.lock(), self.store.layout.cells);
        let index = match free.used_before.pop() {
            Some(index) => index,
            None if (free.fresh as usize) < limit => {
                free.fresh += 1;
                free.fresh - 1
            }
            None => {
                return Err(error!(
                    OutOfMemory,
                    "too many results have not been released; the limit is {limit}, and follows \
                     from `result_bytes`"
                ));
            }
        };
        // A child has had its line last.
        let later = free.used_before.iter().nth_back(AHEAD).copied();
        drop(free);
        later.into_iter().for_each(|later| prefetch(self.store.cell(later)));
        self.store.reset(index, link(index).into());
        Ok(Lease { results: self.clone(), index })
    }
}

/// Ownership of one cell and of the block that it points to. Dropping it frees both, so no task may
/// use them by then.
pub(crate) struct Lease {
    results: Arc<Results>,
    pub(crate) index: u32,
}

impl Lease {
    #[inline]
    pub(crate) fn cell(&self) -> &Cell {
        self.results.store.cell(self.index)
    }

    /// The result, if its function has returned one.
    #[inline]
    pub(crate) fn data(&self) -> Option<NonNull<[u8]>> {
        self.results.store.data(self.index)
    }

    /// Makes a copy of `data` the result. No task is using the cell.
    pub(crate) fn set(&self, data: &[u8]) -> Result<()> {
        let start = self.results.store.alloc(self.index, data.len())?;
        // SAFETY: there is room, which is this cell's alone.
        unsafe { start.as_ptr().copy_from(data.as_ptr(), data.len()) };
        self.cell().finish();
        Ok(())
    }

    /// Resets the cell that the tasks of a launch share. No task may be using it.
    pub(crate) fn renew(&self) {
        self.clear();
        self.results.store.reset(self.index, 0);
    }

    #[inline]
    fn block_bytes(&self) -> usize {
        self.results.store.block(self.index).map_or(0, |block| block.len())
    }

    #[inline]
    fn clear(&self) {
        let Results { store, region, .. } = &*self.results;
        let cold = store.layout.heaps[1].start + WARM_BYTES;
        if let Some(block) = store.block(self.index).filter(|block| block.end > cold) {
            // SAFETY: the block is still this cell's, and no task uses it.
            unsafe { region.discard(block.start.max(cold)..block.end) };
        }
        store.clear(self.index);
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        // A forked copy of the host shares this memory with the original, which still owns the
        // cell.
        if self.results.fork_generation == os::fork_generation() {
            self.clear();
            self.results.free.lock().used_before.push(self.index);
        }
    }
}

/// Why a task has not succeeded.
#[derive(Clone)]
pub(crate) struct ResultFailure {
    pub(crate) error: Error,
    /// What the tasks that take its result are told: the first failure in a chain of results.
    pub(crate) origin: Error,
}

struct Outcome {
    failure: Option<ResultFailure>,
    data: Option<NonNull<[u8]>>,
    /// Its share of `Results::in_use`.
    block_bytes: usize,
}

// SAFETY: `data` is only an address in shared memory.
unsafe impl Send for Outcome {}
// SAFETY: as above.
unsafe impl Sync for Outcome {}

#[derive(Default)]
struct Record {
    lease: OnceLock<Lease>,
    /// 0 until `submit` has returned.
    task: AtomicU64,
    outcome: OnceLock<Outcome>,
    /// See [`TaskResult::end_before`].
    next: Mutex<Option<OnComplete>>,
}

type TaskOutcome<'a> = std::result::Result<(), &'a Error>;

/// Whether a task that has ended like this keeps what its function has returned.
fn keeps_result(outcome: TaskOutcome<'_>) -> bool {
    outcome.err().is_none_or(|error| error.kind() == ErrorKind::TaskFailed)
}

impl Record {
    #[inline]
    fn end(&self, outcome: TaskOutcome<'_>, upstream: Option<&ResultFailure>) {
        let failure = outcome.err().map(|error| ResultFailure {
            error: error.clone(),
            origin: upstream.map_or(error, |upstream| &upstream.origin).clone(),
        });
        let lease = self.lease.get().expect("its task was submitted");
        let data = lease.data().filter(|_| keeps_result(outcome));
        if data.is_none() {
            lease.clear();
        }
        let block_bytes = lease.block_bytes();
        if block_bytes != 0 {
            lease.results.in_use.fetch_add(block_bytes, Relaxed);
        }
        let _ = self.outcome.set(Outcome { failure, data, block_bytes });
    }
}

impl Listener for Record {
    fn task_has_ended(self: Arc<Self>, task: TaskId, outcome: TaskOutcome<'_>) {
        let next = self.next.lock().take();
        self.end(outcome, None);
        drop(self);
        next.into_iter().for_each(|next| next.call(task, outcome));
    }
}

impl Drop for Record {
    #[inline]
    fn drop(&mut self) {
        if let Some((lease, outcome)) = self.lease.get().zip(self.outcome.get())
            && outcome.block_bytes != 0
        {
            lease.results.in_use.fetch_sub(outcome.block_bytes, Relaxed);
        }
    }
}

/// A counted reference to the result of one member of a task. A new one belongs to no task, until
/// it is submitted with one. The task, and each that takes the result, keeps a reference until its
/// end.
#[derive(Clone, Default)]
pub(crate) struct TaskResult(Arc<Record>);

impl std::fmt::Debug for TaskResult {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TaskResult").field(&self.task()).finish()
    }
}

impl TaskResult {
    #[inline]
    pub(crate) fn into_raw(self) -> *mut c_void {
        Arc::into_raw(self.0).cast_mut().cast()
    }

    /// The same handle, without a reference of its own.
    pub(crate) fn as_raw(&self) -> *mut c_void {
        Arc::as_ptr(&self.0).cast_mut().cast()
    }

    /// # Safety
    /// `raw` is such a handle, and its reference is not dropped meanwhile.
    #[inline]
    pub(crate) unsafe fn borrow_raw(raw: *const c_void) -> ManuallyDrop<Self> {
        // SAFETY: by the contract.
        ManuallyDrop::new(Self(unsafe { Arc::from_raw(raw.cast()) }))
    }

    /// Attaches a cell to a result that has none yet.
    #[inline]
    pub(crate) fn bind(&self, lease: Lease) {
        assert!(self.0.lease.set(lease).is_ok(), "a result has one task");
    }

    #[inline]
    pub(crate) fn lease(&self) -> &Lease {
        self.0.lease.get().expect("only a result that has been submitted is given out")
    }

    pub(crate) fn belongs_to(&self, results: &Arc<Results>) -> bool {
        Arc::ptr_eq(&self.lease().results, results)
    }

    #[inline]
    pub(crate) fn set_task(&self, TaskId(id): TaskId) {
        self.0.task.store(id, Release);
    }

    pub(crate) fn task(&self) -> TaskId {
        TaskId(self.0.task.load(Acquire))
    }

    /// Records the outcome of its task. What the function returned is freed, unless `keeps_result`.
    pub(crate) fn end(&self, outcome: TaskOutcome<'_>, upstream: Option<&ResultFailure>) {
        self.0.end(outcome, upstream);
    }

    /// The callback for a task that has only this result and takes none. It runs `next` afterwards.
    #[inline]
    pub(crate) fn end_before(&self, next: Option<OnComplete>) -> OnComplete {
        *self.0.next.lock() = next;
        OnComplete::of_listener(self.0.clone())
    }

    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    /// `None` if its task has succeeded or has not ended.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&ResultFailure> {
        self.0.outcome.get()?.failure.as_ref()
    }

    /// `None` if its task has left no buffer or has not ended. It is valid while `self` lives.
    #[inline]
    pub(crate) fn data(&self) -> Option<NonNull<[u8]>> {
        self.0.outcome.get()?.data
    }
}
