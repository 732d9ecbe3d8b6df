//! The part of a circuit call that its tasks use: the count that tells when they have all ended.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU64};

use crossbeam_utils::CachePadded;

use crate::fork;
use crate::future::{Block, FreeList, Handle};
use crate::runtime::Runtime;

/// The part of a call that other threads reach, through its tasks and futures.
pub(crate) struct CallState {
    generation: u32,
    /// The outputs that the caller has not dropped.
    pub(crate) held: Mutex<Vec<Handle>>,
    pub(crate) completions: CachePadded<Completions>,
}

/// What a task writes as it ends.
#[derive(Default)]
pub(crate) struct Completions {
    /// Each task subtracts one when it ends. The caller adds the number of its tasks only when it
    /// waits for them, so that creating a task does not touch this cache line. Whoever then brings
    /// it to zero completes `event`.
    pub(crate) balance: AtomicI64,
    /// What the caller waits for.
    pub(crate) event: AtomicU64,
    pub(crate) free_list: FreeList,
}

impl CallState {
    pub(crate) fn new() -> *mut Self {
        let (held, completions) = Default::default();
        Box::into_raw(Box::new(Self { generation: fork::generation(), held, completions }))
    }

    /// Whether it began before a fork. Its tasks may then never end, so it is never freed.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    #[inline]
    pub(crate) fn recycle(&self, block: Block) {
        self.completions.free_list.push(block);
    }

    /// # Safety
    /// This is the last thing that a task of the call does, as the state may then be freed.
    #[inline]
    pub(crate) unsafe fn end_task(call_state: *const Self, runtime: &Runtime) {
        // SAFETY: the caller frees the state only once the balance is zero and, if it had to wait,
        // the event is complete.
        let completions = unsafe { &(*call_state).completions };
        if completions.balance.fetch_sub(1, AcqRel) == 1 {
            runtime.worker.complete_event(completions.event.load(Relaxed));
        }
    }
}
