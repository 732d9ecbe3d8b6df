//! The unfinished tasks that use a buffer which has been freed.

use smallvec::SmallVec;

use super::Table;

#[derive(Default)]
pub(crate) struct Users {
    /// Any that is not listed is followed by one of these, and so ends first.
    pub(super) ids: SmallVec<[u64; 2]>,
    /// Whether one of them all may have a completion callback.
    pub(super) may_call_back: bool,
}

impl Users {
    pub(crate) fn ids(&self) -> &[u64] {
        &self.ids
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub(crate) fn have_ended(&self, table: &Table) -> bool {
        self.ids.iter().all(|&id| table.has_ended(id))
    }

    /// Whether a task that follows `predecessors` finds them all done with the buffer. A callback may
    /// read its task's buffers, and a child starts the next task without waiting for it.
    pub(crate) fn are_among(&self, table: &Table, predecessors: &[u64]) -> bool {
        !self.may_call_back
            && self.ids.iter().all(|id| predecessors.contains(id) || table.has_ended(*id))
    }
}
