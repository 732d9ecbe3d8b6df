//! Collectives over shared memory within a host, and MPI between hosts.
//!
//! Each rank has a [`desk`] that the others read. A collective is a series of *steps*: every rank
//! fills one of its two slots, stamps it, and waits for the stamps of all the others. Whoever has
//! seen all stamps of a step knows that the slots of the step before have been read, so two slots
//! are enough. The first step also carries each rank's [`Shape`], so ranks that disagree all find
//! out in the same step, and stay in step.
//!
//! - [`rounds`] passes the data through the slots, which works for any memory;
//! - [`direct`] works on the ranks' own buffers, where all of them can reach all;
//! - [`pairs`] is for sends and receives, which take no step;
//! - [`waiting`] is the one place where a rank waits, and says for whom if that is in vain;
//! - [`group`] and [`meeting`] are the two ways in which ranks come by their desks;
//! - [`span`] joins the desks of several hosts;
//! - [`stages`] divides a node of the graph among hosts.

mod abi;
mod desk;
mod direct;
mod group;
mod kernels;
mod meeting;
mod pairs;
mod rounds;
mod shape;
mod span;
mod stages;
mod waiting;

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

pub use self::abi::{Buffers, Part};
pub(crate) use self::desk::Desks;
use self::desk::{Desk, State, Tag};
pub(crate) use self::direct::{check_all, run_share};
pub(crate) use self::group::{Parties, Post};
pub use self::kernels::{Element, Op};
pub use self::pairs::Transfer;
pub use self::shape::{Collective, Pattern, Shape};
use self::span::{Relay, Span};
pub(crate) use self::stages::{Stages, run_errand};
pub use self::waiting::Terms;
use crate::Result;

/// The memory that every rank has at the same address.
#[derive(Clone)]
enum Reach {
    /// The ranks are threads of one process.
    All,
    Only([Range<usize>; 2]),
}

/// One rank's end of a communicator.
pub struct Comm {
    /// Both count only the ranks of this host.
    rank: usize,
    size: usize,
    /// If there are other hosts.
    span: Option<Box<Span>>,
    tag: Tag,
    /// By rank. Empty if this is the only one.
    desks: Box<[*const Desk]>,
    reach: Reach,
    timeout: Duration,
    /// The last step. It is locked for the whole of a collective.
    step: Mutex<u32>,
    /// By peer, whether a receive from it and a send to it are under way.
    lines: Box<[[AtomicBool; 2]]>,
    /// The memory of the desks, if it is the communicator's own.
    mapping: Option<memmap2::MmapRaw>,
    /// The stop flag of the task that it belongs to, and outlives it; null if it was joined.
    stop: *const AtomicU32,
}

// SAFETY: the desks are shared memory, which is made to be used by many threads.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// The `desks` must outlive it.
    fn new(rank: usize, tag: Tag, desks: Box<[*const Desk]>, reach: Reach) -> Self {
        let comm = Self {
            rank,
            size: desks.len().max(1),
            span: None,
            tag,
            lines: desks.iter().map(|_| Default::default()).collect(),
            desks,
            reach,
            timeout: waiting::default_timeout(),
            step: Mutex::new(0),
            mapping: None,
            stop: std::ptr::null(),
        };
        if comm.size > 1 {
            comm.own().sign();
        }
        comm
    }

    fn alone() -> Self {
        Self::new(0, Tag::FIRST, Box::default(), Reach::All)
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
    fn desk(&self, rank: usize) -> &Desk {
        // SAFETY: by the contract of `new`; a desk is valid with any bytes.
        unsafe { &*self.desks[rank] }
    }

    #[inline(always)]
    fn own(&self) -> &Desk {
        self.desk(self.rank)
    }

    #[inline(always)]
    fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Takes this rank's part in `collective`, and returns when its buffers are its own again.
    ///
    /// # Safety
    /// The buffers are valid for what `collective` says, and nothing else uses them meanwhile.
    pub unsafe fn run(&self, collective: &Collective<'_>, terms: Terms<'_>) -> Result<()> {
        let mut collective = *collective;
        let _copy = collective.prepare(self.rank() as usize, self.size() as usize)?;
        if self.size() == 1 {
            // SAFETY: by the contract; `prepare` has dealt with overlaps.
            return unsafe { rounds::alone(&collective) };
        }
        // Another thread may be in a collective of this rank, and this one must still heed its terms.
        let held = std::cell::Cell::new(None);
        let take = || {
            held.set(Some(match self.step.try_lock() {
                Ok(step) => step,
                Err(TryLockError::Poisoned(step)) => step.into_inner(),
                Err(TryLockError::WouldBlock) => return false,
            }));
            true
        };
        self.wait(terms, &collective.shape.pattern, take, &|_| false)?;
        let mut step = held.take().expect("the wait has taken it");
        self.check_whole()?;
        let pattern = collective.shape.pattern;
        // SAFETY: as above.
        let outcome = unsafe {
            match &self.span {
                None => rounds::Turn::new(self, &collective, &mut step, terms, pattern).run(),
                Some(span) => Relay::run(self, span, &collective, &mut step, terms),
            }
        };
        // Release "read": this rank has done with the others' slots.
        self.own().read.store(self.tag.with(*step), Release);
        outcome
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // A forked copy does not speak for the rank, to its host or to MPI.
        if self.mapping.is_some() && self.own().is_signed_by_this_process() {
            self.own().leave(self.tag, State::Left);
            self.ring_all();
        } else {
            std::mem::forget(self.span.take());
        }
    }
}
