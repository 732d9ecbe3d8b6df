//! The failures that no drain has reported yet. A range is poisoned while its last writer is here.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustc_hash::FxHashMap;

use super::{Label, Order};
use crate::sync::Mutex;
use crate::{Error, ErrorKind};

/// Why a node will not succeed. Errors are shared, so a wave of cancellations copies no text.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// Its own. The text continues a sentence that begins with the node's name. `nested` is the
    /// failure of a task inside it that came first.
    Own { error: Error, nested: Option<Error> },
    /// It needed the output of a task that failed, or was cancelled, for this first cause.
    Upstream(Error),
    /// The nested task `seq` failed, for this first cause.
    Nested { seq: u64, cause: Error },
}

/// It continues a sentence that begins with the node's name.
impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Own { error, nested: None } => write!(f, "{error}"),
            Self::Own { error, nested: Some(cause) } => {
                write!(f, "{error}, after its nested {cause}")
            }
            Self::Upstream(cause) => write!(f, "was cancelled because {cause}"),
            Self::Nested { cause, .. } => write!(f, "failed because its nested {cause}"),
        }
    }
}

impl Fault {
    pub(crate) fn own(error: Error) -> Self {
        Self::Own { error, nested: None }
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Own { error, .. } | Self::Nested { cause: error, .. } => error.kind(),
            Self::Upstream(_) => ErrorKind::Cancelled,
        }
    }

    /// The first fault stands, except that nested ones go by submit order and yield to an own one.
    pub(super) fn merge(self, later: Self) -> Self {
        match (self, later) {
            (Self::Nested { cause, .. }, Self::Own { error, .. }) => {
                Self::Own { error, nested: Some(cause) }
            }
            (Self::Nested { seq, .. }, earlier @ Self::Nested { seq: other, .. })
                if other < seq =>
            {
                earlier
            }
            (first, _) => first,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) label: Label,
    pub(crate) order: Order,
    pub(crate) fault: Fault,
    /// What its dependants are told.
    pub(crate) origin: Error,
}

#[derive(Default)]
struct Book {
    by_id: FxHashMap<u64, Failure>,
    /// Those that the last drain with any took, for the waits that it overtook.
    drained: FxHashMap<u64, Failure>,
    may_have_nested: bool,
    failed: u64,
    cancelled: u64,
}

#[derive(Default)]
pub(crate) struct Failures {
    book: Mutex<Book>,
    /// A failure is recorded before its task is seen to end, which orders this load too.
    len: AtomicUsize,
    /// The drains that have taken a failure. It rises before `len` falls.
    drains: AtomicUsize,
}

impl Failures {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Keeps the first record of each task.
    pub(crate) fn record(&self, failure: Failure) {
        let book = &mut *self.book.lock();
        book.may_have_nested |= failure.order.depth != 0;
        book.by_id.entry(failure.label.id).or_insert_with(|| {
            match failure.fault.kind() {
                ErrorKind::Cancelled => book.cancelled += 1,
                _ => book.failed += 1,
            }
            failure
        });
        self.len.store(book.by_id.len(), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self, id: u64) -> Option<Failure> {
        (self.len() != 0).then(|| self.book.lock().by_id.get(&id).cloned())?
    }

    /// A mark for [`Failures::get_since`].
    #[inline]
    pub(crate) fn drains(&self) -> usize {
        self.drains.load(Relaxed)
    }

    /// Like [`Failures::get`], but a drain that came after the mark `drains` hides nothing.
    #[inline]
    pub(crate) fn get_since(&self, id: u64, drains: usize) -> Option<Failure> {
        // Acquire "drained".
        if self.len.load(Acquire) == 0 && self.drains() == drains {
            return None;
        }
        let book = self.book.lock();
        let drained = || book.drained.get(&id).filter(|_| self.drains() != drains);
        book.by_id.get(&id).or_else(drained).cloned()
    }

    /// Forgets the failures up to the root task `seq`, and gives the first among the root tasks.
    pub(crate) fn take_until(&self, seq: u64) -> Option<Failure> {
        if self.len() == 0 {
            return None;
        }
        let Book { by_id, drained, .. } = &mut *self.book.lock();
        let taken: FxHashMap<_, _> =
            by_id.extract_if(|_, failure| failure.order.root_seq <= seq).collect();
        let roots = taken.values().filter(|failure| failure.order.depth == 0);
        let first = roots.min_by_key(|failure| failure.order.seq).cloned();
        if !taken.is_empty() {
            *drained = taken;
            self.drains.fetch_add(1, Relaxed);
        }
        by_id.shrink_to(1024);
        // Release "drained".
        self.len.store(by_id.len(), Release);
        first
    }

    /// Forgets the failure of the root task `id`, which has ended, and those nested in it.
    pub(crate) fn forget(&self, id: u64) {
        let Book { by_id, may_have_nested, .. } = &mut *self.book.lock();
        if let Some(Failure { order, .. }) = by_id.remove(&id).filter(|_| *may_have_nested) {
            by_id.retain(|_, nested| nested.order.root_seq != order.root_seq);
            *may_have_nested = by_id.values().any(|failure| failure.order.depth != 0);
        }
        self.len.store(by_id.len(), Release);
    }

    /// How many tasks have ever failed, and how many were cancelled.
    pub(crate) fn totals(&self) -> (u64, u64) {
        let book = self.book.lock();
        (book.failed, book.cancelled)
    }
}
