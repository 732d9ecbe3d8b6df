//! Holds, which are counted references to a node, and the end of a node. The rules are those of the
//! parent module.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::state::LOCKED;
use super::{Edge, Flag, LOW, Node, Phase, Slot, Staged, State};
use crate::call::Work;
use crate::graph::Spec;

/// A counted reference that keeps a node from moving on to its next phase: rule 3. It must not
/// outlive the table.
#[must_use = "a hold that is dropped is a task that never ends"]
pub(crate) struct Hold(pub(super) NonNull<Slot>);

// SAFETY: it is a counted reference to a `Slot`, which is `Sync`.
unsafe impl Send for Hold {}

impl Deref for Hold {
    type Target = Node;

    #[inline]
    fn deref(&self) -> &Node {
        // SAFETY: rule 3.
        unsafe { self.0.as_ref().as_node() }
    }
}

impl Hold {
    #[inline]
    pub(super) fn slot(&self) -> &Slot {
        &(**self).0
    }

    /// Another hold.
    #[inline]
    pub(crate) fn share(&self) -> Hold {
        self.slot().holds.fetch_add(1, Relaxed);
        Hold(self.0)
    }

    /// Acquire "held": all that the former holders wrote.
    #[inline]
    pub(crate) fn is_last(&self) -> bool {
        self.slot().holds.load(Acquire) == 1
    }

    /// Lets go, unless this is the last hold, which is given back.
    #[inline(always)]
    pub(crate) fn release(self) -> Option<Hold> {
        if self.is_last() {
            return Some(self);
        }
        // SAFETY: the table outlives its holds. Unlike `self.slot()`, this stays valid when the
        // node has ended, which it may once the count is lowered.
        let holds = unsafe { &self.0.as_ref().holds };
        // Release "held".
        (holds.fetch_sub(1, AcqRel) == 1).then(|| {
            holds.store(1, Relaxed);
            self
        })
    }

    /// Lets go of `count` holds that were merged into this one by [`Hold::absorb`].
    #[inline]
    pub(crate) fn shed(&self, count: u32) {
        self.slot().holds.fetch_sub(count, AcqRel);
    }

    /// Takes `other` if it holds the same node; the caller counts it for [`Hold::shed`].
    #[inline]
    pub(crate) fn absorb(&self, other: Hold) -> Result<(), Hold> {
        if self.0 == other.0 { Ok(()) } else { Err(other) }
    }

    /// Changes the phase, which must not be `Queued` or `Done`, unless the node has a fault.
    #[inline]
    pub(crate) fn enter(&self, phase: Phase) -> bool {
        debug_assert!(!matches!(phase, Phase::Queued | Phase::Done));
        self.slot()
            .update(|state| (!state.has(Flag::Faulted)).then(|| state.in_phase(phase)))
            .is_some()
    }

    /// Makes the node end when its last hold goes.
    #[inline(always)]
    pub(crate) fn mark_started(&self) {
        self.slot().update(|state| Some(state.in_phase(Phase::Running)));
    }

    /// Lends the last hold to the state word (rule 4), and gives the id, unless there is a fault.
    #[inline(always)]
    pub(crate) fn enqueue(self) -> Result<u64, Hold> {
        let id = self.id();
        // SAFETY: as in `release`.
        let slot = unsafe { self.0.as_ref() };
        let queued =
            slot.update(|state| (!state.has(Flag::Faulted)).then(|| state.in_phase(Phase::Queued)));
        queued.map(|_| id).ok_or(self)
    }

    /// A hold on `successor`, if all that it waits for are `edges` edges.
    ///
    /// # Safety
    /// That many edges lead to it from nodes that the caller holds.
    #[inline]
    pub(crate) unsafe fn of_successor(successor: &Node, edges: u32) -> Option<Hold> {
        let holds = &successor.0.holds;
        // Acquire "held". The holds are those edges, which cannot go meanwhile.
        (holds.load(Acquire) == edges).then(|| {
            holds.store(edges + 1, Relaxed);
            Hold((&successor.0).into())
        })
    }

    /// Leaves this, the last hold, in the notes if the node is `Calling`.
    pub(crate) fn put_off_if_calling(self) -> Option<Hold> {
        // SAFETY: the table outlives its holds, and the node cannot end while it is locked.
        let mut locked = unsafe { self.0.as_ref().as_node() }.lock();
        if !locked.state().has(Flag::Calling) {
            return Some(self);
        }
        locked.put_off = Some(self);
        None
    }

    /// The share of member `rank`, with the addresses that its worker sees.
    #[inline]
    pub(crate) fn work(&self, rank: u32) -> Work<'_> {
        let mut args =
            if self.spec().has(Spec::STAGED) { &self.staged().args } else { self.args() };
        let options = self.options();
        if options.split_args {
            let each = args.len() / options.group_size as usize;
            args = &args[each * rank as usize..][..each];
        }
        Work { args, params: self.params(), rank, group_size: options.group_size, token: None }
    }

    pub(crate) fn staged(&self) -> &Staged {
        // SAFETY: rule 7.
        unsafe { &*self.slot().staged.get() }
    }

    /// The node, and its copy to change. This must be the last hold.
    pub(crate) fn staged_mut(&mut self) -> (&Node, &mut Staged) {
        assert!(self.is_last());
        // SAFETY: rule 7.
        (self, unsafe { &mut *self.slot().staged.get() })
    }

    /// Ends the node, if it has no fault, nothing nested and no timer. This must be the last hold.
    #[inline(always)]
    pub(crate) fn try_close(self) -> Result<Closed, Hold> {
        let unusual = [Flag::Faulted, Flag::Nests, Flag::FellBack, Flag::OnAgenda];
        let plain = |state: State| !unusual.into_iter().any(|flag| state.has(flag));
        match self.slot().update(|state| plain(state).then_some(state.0 | LOCKED)) {
            Some(state) => Ok(self.close_locked(state)),
            None => Err(self),
        }
    }

    /// Ends the node, whose notes are empty. This must be the last hold.
    pub(crate) fn close(self) -> Closed {
        let state = ManuallyDrop::new(self.lock()).state;
        self.close_locked(state)
    }

    #[inline(always)]
    fn close_locked(self, state: State) -> Closed {
        debug_assert!(self.is_last());
        let parent = NonNull::new(self.fixed().parent.cast_mut());
        let closed = Closed {
            edge: self.slot().successors.load(Relaxed),
            parent: parent.filter(|_| self.spec().has(Spec::HOLDS_PARENT)).map(Hold),
            waited: state.has(Flag::Waited).then(|| state.0 & !LOW | u64::from(self.slot().index)),
        };
        // Release "ended". From here on the slot may have a new node.
        // SAFETY: as in `release`.
        unsafe { self.0.as_ref() }.state.store(state.0 & !LOW, Release);
        closed
    }
}

/// What is left to do for a node that has ended. It yields a hold on each successor, newest first,
/// and whether that one needed the output.
#[must_use = "its holds must be let go"]
pub(crate) struct Closed {
    edge: *const Edge,
    pub(crate) parent: Option<Hold>,
    /// Its id, if sleepers must be woken.
    pub(crate) waited: Option<u64>,
}

impl Closed {
    /// Whether there is a next successor, and it `suits`.
    #[inline(always)]
    pub(crate) fn next_is(&self, suits: impl FnOnce(Spec) -> bool) -> bool {
        // SAFETY: rule 6, and the edge holds its successor.
        unsafe { self.edge.as_ref() }.is_some_and(|edge| unsafe {
            suits((*edge.owner.map_addr(|address| address & !1)).as_node().spec())
        })
    }
}

impl Iterator for Closed {
    type Item = (Hold, bool);

    #[inline]
    fn next(&mut self) -> Option<(Hold, bool)> {
        // SAFETY: rule 6. The edge is copied before its hold is given away.
        let Edge { next, owner } = *unsafe { self.edge.as_ref() }?;
        self.edge = next;
        let slot = NonNull::new(owner.map_addr(|address| address & !1).cast_mut())?;
        Some((Hold(slot), owner.addr() & 1 != 0))
    }
}
