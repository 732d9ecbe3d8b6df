//! Where one thread sleeps until it is granted something.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::idle::Numbered;
use crate::sync::{Futex, Mutex};

/// Why a thread was woken. `S` is a permit, and `M` a member of a group.
pub(crate) enum Grant<S, M> {
    /// To look for work. It is counted as searching.
    Search(S),
    /// It was a claimant, and now has its permit.
    Permit(S),
    Member(S, M),
    Quit,
}

/// Where one thread sleeps.
pub(crate) struct Parker<S, M> {
    pub(crate) index: usize,
    futex: Futex,
    grant: Mutex<Option<Grant<S, M>>>,
}

/// The values of a parker's futex.
const AWAKE: u32 = 0;
const GRANTED: u32 = 1;
const ASLEEP: u32 = 2;

impl<S, M> Parker<S, M> {
    pub(crate) fn new(index: usize) -> Arc<Self> {
        Arc::new(Self { index, futex: Futex::default(), grant: Mutex::new(None) })
    }

    pub(super) fn give(&self, grant: Grant<S, M>) {
        *self.grant.lock() = Some(grant);
        if self.futex.word.swap(GRANTED, Release) == ASLEEP {
            self.futex.wake_all();
        }
    }

    /// Whether [`Parker::sleep`] would return at once.
    pub(crate) fn has_grant(&self) -> bool {
        self.futex.word.load(Relaxed) == GRANTED
    }

    pub(crate) fn sleep(&self) -> Grant<S, M> {
        while self.futex.word.swap(ASLEEP, Acquire) != GRANTED {
            self.futex.wait(ASLEEP, None);
        }
        self.futex.word.store(AWAKE, Relaxed);
        self.grant.lock().take().expect("it was granted")
    }
}

impl<S, M> Numbered for Arc<Parker<S, M>> {
    fn number(&self) -> usize {
        self.index
    }
}
