//! How a rank that cannot do its part tells the others, so that none of them waits for it.
//!
//! A bad call of a collective still counts as that rank's call. The rank skips two steps, which
//! keeps the parity of the step buffers, and publishes the last step that it has skipped. A peer
//! that waits for one of those steps fails its own call and skips alike, so all ranks stay in step
//! and the bad call waits for nobody. Over several hosts, the bad call takes part in the round that
//! compares the calls.
//!
//! A bad exchange may not even name its peers, and messages match only by their order. So it *closes*
//! the rank's exchanges: every later message to or from the rank fails. Collectives go on.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::span::HierarchicalCall;
use super::{Comm, WaitLimits};
use crate::Error;
use crate::error::error;

/// What the other ranks get for a collective that `rank` has refused.
pub(super) fn bad_collective(rank: usize, reason: &str) -> Error {
    error!(InvalidArgument, "rank {rank} made a bad call in the place of this collective: {reason}")
}

/// What a message to or from `rank` gets once that has closed its exchanges.
pub(super) fn bad_exchange(rank: usize, reason: &str) -> Error {
    error!(InvalidArgument, "rank {rank} can no longer send or receive, after a bad call: {reason}")
}

impl Comm {
    /// Takes the place of this rank's next collective, which then fails on every other rank with
    /// `reason`. On one host it does not wait for them.
    #[cold]
    pub fn refuse_collective(&self, reason: &str, limits: WaitLimits<'_>) {
        if self.size() == 1 {
            return;
        }
        // If this fails the communicator is broken, which the others are told instead.
        let Ok(mut step) = self.lock_step(limits, &"bad call") else { return };
        if let Some(span) = &self.span {
            return HierarchicalCall::refuse(self, span, reason, &mut step, limits);
        }
        *step += 2;
        self.own().refusal.set(reason);
        self.own().skipped.store(*step, Release);
        self.ring_all();
    }

    /// A peer that has skipped `step`, or a later one.
    #[inline]
    pub(super) fn refuser_of(&self, step: u64) -> Option<usize> {
        self.peers().find(|&rank| {
            let slot = self.slot(rank);
            slot.skipped.load(Acquire) >= step && slot.holder().0 == self.tag
        })
    }

    /// Fails every message to or from this rank from now on, with `reason`.
    #[cold]
    pub fn refuse_exchanges(&self, reason: &str) {
        if self.size() == 1 || self.has_closed(self.rank) {
            return;
        }
        self.own().close_reason.set(reason);
        self.own().is_closed.store(1, SeqCst);
        self.ring_all();
        self.span.as_ref().inspect(|span| span.notices.close_exchanges(reason));
    }

    /// Whether the rank with slot `index` has closed its exchanges.
    #[inline]
    pub(super) fn has_closed(&self, index: usize) -> bool {
        let slot = self.slot(index);
        slot.is_closed.load(SeqCst) != 0 && slot.holder().0 == self.tag
    }

    /// The error for a message to or from the rank with slot `index`, which has closed its
    /// exchanges.
    pub(super) fn closed_error(&self, index: usize) -> Error {
        bad_exchange(self.rank_at(index), &self.slot(index).close_reason.get())
    }

    /// Breaks the communicator: every call that waits for this rank fails with `reason`.
    pub fn abort(&self, reason: &str) {
        if self.size() > 1 {
            self.give_up(error!(WorkerDied, "rank {} has failed: {reason}", self.rank()));
        }
    }
}
