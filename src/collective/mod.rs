//! Collectives over shared memory within a host, and MPI between hosts.
//!
//! Each rank has a [`rank_slot`] in shared memory, which the others read. A collective is a series
//! of *steps*: every rank fills one of the two step buffers in its slot, stamps it with the step's
//! number, and waits for the stamps of all the others. Whoever has seen all stamps of a step knows
//! that the buffers of the step before have been read, so two are enough. The first step also
//! carries each rank's [`Shape`], so ranks that disagree all find out in the same step, and stay in
//! step.
//!
//! - [`rounds`] passes the data through the step buffers, which works for any memory;
//! - [`direct`] works on the ranks' own buffers, where all of them can reach all;
//! - [`pairs`] is for sends and receives, which take no step;
//! - [`waiting`] is the one place where a rank waits, and names the late ranks if it times out;
//! - [`refusal`] tells the others of a bad call;
//! - [`group`] and [`rendezvous`] are the two ways in which ranks get their slots;
//! - [`span`] joins the rank slots of several hosts;
//! - [`stages`] divides a node of the graph among hosts.

mod direct;
mod group;
mod kernels;
mod pairs;
mod rank_slot;
mod refusal;
mod rendezvous;
mod rounds;
mod shape;
mod span;
mod stages;
mod waiting;

use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

pub use abi::{Buffers, Part};

pub(crate) use self::direct::{check_all, run_share};
pub(crate) use self::group::{ChildSlot, ThreadGroups};
pub use self::kernels::{Element, Op};
pub(crate) use self::kernels::{identity, reduce};
pub use self::pairs::Transfer;
pub(crate) use self::rank_slot::RankSlots;
use self::rank_slot::{RankSlot, State, Tag};
pub use self::shape::{Collective, Pattern, Shape};
use self::span::{HierarchicalCall, Span};
pub(crate) use self::stages::{Stages, run_stage_task};
pub use self::waiting::WaitLimits;
use crate::Result;

/// The memory that every rank has at the same address.
#[derive(Clone)]
enum SharedMemory {
    /// The ranks are threads of one process.
    All,
    Only([Range<usize>; 2]),
    /// The ranks are unrelated processes, so no step is spent on comparing their buffers.
    Nothing,
}

/// One rank's end of a communicator.
pub struct Comm {
    /// Both count only the ranks of this host.
    rank: usize,
    size: usize,
    /// `None` unless there are other hosts.
    span: Option<Box<Span>>,
    tag: Tag,
    /// By rank. Empty if this is the only one.
    slots: Box<[*const RankSlot]>,
    shared: SharedMemory,
    timeout: Duration,
    /// The last step. It is locked for the whole of a collective.
    step: Mutex<u64>,
    /// By peer, whether a receive from it and a send to it are under way.
    queue_locks: Box<[[AtomicBool; 2]]>,
    /// The memory of the rank slots, if it is the communicator's own.
    mapping: Option<memmap2::MmapRaw>,
    /// The stop flag of the task that it belongs to, which outlives it; null if it was joined.
    stop: *const AtomicU32,
}

// SAFETY: the rank slots are shared memory, which is made to be used by many threads.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// The `slots` must outlive it.
    fn new(rank: usize, tag: Tag, slots: Box<[*const RankSlot]>, shared: SharedMemory) -> Self {
        let comm = Self {
            rank,
            size: slots.len().max(1),
            span: None,
            tag,
            queue_locks: slots.iter().map(|_| Default::default()).collect(),
            slots,
            shared,
            timeout: waiting::default_timeout(),
            step: Mutex::new(0),
            mapping: None,
            stop: std::ptr::null(),
        };
        if comm.size > 1 {
            comm.own().record_pid();
        }
        comm
    }

    fn alone() -> Self {
        Self::new(0, Tag::FIRST, Box::default(), SharedMemory::All)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> u32 {
        self.rank_at(self.rank) as u32
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.span.as_ref().map_or(self.size, |span| span.size()) as u32
    }

    #[inline(always)]
    fn slot(&self, rank: usize) -> &RankSlot {
        // SAFETY: by the contract of `new`; a rank slot is valid with any bytes.
        unsafe { &*self.slots[rank] }
    }

    #[inline(always)]
    fn own(&self) -> &RankSlot {
        self.slot(self.rank)
    }

    #[inline(always)]
    fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Takes this rank's part in `collective`, and returns when its buffers are its own again.
    ///
    /// # Safety
    /// The buffers are valid for what `collective` says, and nothing else uses them meanwhile.
    pub unsafe fn run(&self, collective: &Collective<'_>, limits: WaitLimits<'_>) -> Result<()> {
        let mut collective = *collective;
        let prepared = collective.prepare(self.rank() as usize, self.size() as usize);
        let _copy = prepared.inspect_err(|why| self.refuse_collective(why.message(), limits))?;
        if self.size() == 1 {
            // SAFETY: by the contract; `prepare` has dealt with overlaps.
            return unsafe { rounds::alone(&collective) };
        }
        let pattern = collective.shape.pattern;
        let mut step = self.lock_step(limits, &pattern)?;
        if let Some(span) = &self.span {
            // SAFETY: as above.
            return unsafe { HierarchicalCall::run(self, span, &collective, &mut step, limits) };
        }
        let _call = self.enter();
        // SAFETY: as above.
        let outcome =
            unsafe { rounds::LocalCall::new(self, &collective, &mut step, limits, pattern).run() };
        // Release "read": this rank has done with the others' step buffers.
        self.own().read.store(*step, Release);
        outcome
    }

    /// Locks the last step. Another thread may be in a collective of this rank, and this one must
    /// still keep to its own timeout and stop request while it waits.
    #[inline]
    fn lock_step(&self, limits: WaitLimits<'_>, what: &dyn Display) -> Result<MutexGuard<'_, u64>> {
        let held = std::cell::Cell::new(None);
        let take = || {
            held.set(Some(match self.step.try_lock() {
                Ok(step) => step,
                Err(TryLockError::Poisoned(step)) => step.into_inner(),
                Err(TryLockError::WouldBlock) => return false,
            }));
            true
        };
        self.wait(limits, what, take, &|_| false)?;
        self.check_whole()?;
        Ok(held.take().expect("the wait has taken it"))
    }

    /// Counts this thread as in a call. It must then check that a peer is present before it reads
    /// the peer's slot. A member that leaves does the reverse, in [`Comm::wait_for_readers`], so
    /// either the call sees that the member has gone or the member sees the call and keeps its
    /// slot.
    #[inline]
    fn enter(&self) -> InCall<'_> {
        self.own().calls.fetch_add(1, SeqCst);
        InCall(self.own())
    }
}

struct InCall<'a>(&'a RankSlot);

impl Drop for InCall<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Release);
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // A forked copy is not the rank, so it must tell neither this host's ranks nor MPI that the
        // rank has left.
        if self.mapping.is_some() && self.own().is_in_this_process() {
            self.own().leave(self.tag, State::Left);
            self.ring_all();
        } else {
            std::mem::forget(self.span.take());
        }
    }
}
