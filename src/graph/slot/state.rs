//! The state word of a slot: a generation, above a phase, flags and a lock bit.

pub(in crate::graph) const INDEX_BITS: u32 = 24;
/// An id leaves two bits of its word to a `Dependency`.
pub(in crate::graph) const ID_BITS: u32 = 62;
/// The index in an id; the phase and flags in a state.
pub(in crate::graph) const LOW: u64 = (1 << INDEX_BITS) - 1;
const PHASE: u64 = 7;
pub(super) const LOCKED: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Done,
    /// For its predecessors, possibly behind them in a ring.
    Waiting,
    /// With a pool of children, the staging pool or a forming group.
    Ready,
    /// In a queue of the threads: see rule 4.
    Queued,
    /// It has started. When its last hold goes, it ends.
    Running,
    /// In a queue of the threads, with its predecessors only noted: see `lazy_edges.rs`.
    Unlinked,
}

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// Somebody may be asleep until it ends.
    Waited = 1 << 4,
    /// `notes` has a fault. If it has not started, it never will.
    Faulted = 1 << 5,
    /// Its outcome is decided; further faults are ignored.
    Sealed = 1 << 6,
    /// Its outcome is recorded, so a poll can give it.
    Known = 1 << 7,
    /// It was cancelled and will touch nothing, so a wait need not sit out its predecessors.
    Released = 1 << 8,
    /// Tasks are nested in it.
    Nests = 1 << 9,
    /// It was cancelled, so it is not tried again.
    Cancelled = 1 << 10,
    /// Its function has returned, or is blocked in a wait.
    Resting = 1 << 11,
    /// Its callback runs ahead of its end, which has to be put off until that has returned.
    Calling = 1 << 12,
    /// It was part of an inline replay, which fell back to ordinary scheduling at this node.
    FellBack = 1 << 13,
    /// It is an event whose holder has asked to be told when to stop, and will then answer.
    Stoppable = 1 << 14,
    /// What other hosts had written has come home, so its end may be reported.
    WrittenBack = 1 << 20,
    /// Its bytes are being copied to a device ahead of its turn, so it may touch them even if it is
    /// cancelled.
    Prefetched = 1 << 21,
    /// It is `Spec::TIMED`, and its timer has moved to the shared agenda, from which its end removes it.
    OnAgenda = 1 << 19,
}

/// A copy of a state word.
#[derive(Clone, Copy)]
pub(crate) struct State(pub(in crate::graph) u64);

impl State {
    #[inline]
    pub(crate) fn phase(self) -> Phase {
        match self.0 & PHASE {
            0 => Phase::Done,
            1 => Phase::Waiting,
            2 => Phase::Ready,
            3 => Phase::Queued,
            4 => Phase::Running,
            _ => Phase::Unlinked,
        }
    }

    #[inline]
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.0 & flag as u64 != 0
    }

    /// Whether this is the state of `id`, unfinished.
    #[inline]
    pub(in crate::graph) fn is_of(self, id: u64) -> bool {
        (self.0 ^ id) <= LOW && self.0 & PHASE != 0
    }

    #[inline]
    pub(super) fn in_phase(self, phase: Phase) -> u64 {
        self.0 & !PHASE | phase as u64
    }
}
