//! What the members of update sets and the nodes of loops need of a slot. The rules are those of the
//! parent module.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use super::vacant::Linker;
use super::{Guard, Hold, Node, Phase, Vacant, take_extras, take_slot};
use crate::call::Arg;
use crate::graph::dependencies::Dependency;
use crate::graph::{Order, Table};
use crate::sync::AtomicU64;
use crate::sync::prefetch;

impl Node {
    /// For a loop that threads share: the first block of indices that none of them has taken.
    #[inline]
    pub(crate) fn cursor(&self) -> &AtomicU64 {
        &self.0.cursor
    }
}

impl Guard<'_> {
    /// The node's arguments, to change their addresses and their access.
    ///
    /// # Safety
    /// The caller has the last hold, and no reference to the arguments.
    pub(crate) unsafe fn args_mut(&mut self) -> &mut [Arg] {
        let args = self.node.args();
        let (start, count) = (self.node.payload().with_addr(args.as_ptr().addr()), args.len());
        // SAFETY: by the contract, whoever else reads them has to take the lock.
        unsafe { slice::from_raw_parts_mut(start.cast_mut().cast(), count) }
    }
}

impl Vacant {
    /// Makes the filled node live and `Waiting`, with no predecessor. Gives its only hold.
    pub(crate) fn publish_ready(self, order: Order) -> Hold {
        self.publish(order, 0).finish()
    }
}

impl Hold {
    /// Fetches what starting a member with few arguments touches, without reading its slot.
    #[inline]
    pub(crate) fn prefetch_member(&self) {
        take_slot(self.slot(), 2 * size_of::<Arg>());
        take_extras(self.slot(), true);
        prefetch(self.slot().order.get());
    }

    /// Makes a node that has run `Waiting` again, behind `earlier`. This must be the last hold, and
    /// the node must not be of an instantiated graph, which keeps its edges.
    pub(crate) fn wait_again(self, table: &Table, earlier: &[u64]) -> Hold {
        debug_assert!(self.is_last());
        self.set_whereabouts(None);
        self.slot().update(|state| Some(state.in_phase(Phase::Waiting)));
        self.slot().holds.fetch_add(earlier.len() as u32, Relaxed);
        // SAFETY: each edge in a list is a hold, and there is no other (rule 6).
        let memory = unsafe { self.slot().edge_memory(earlier.len()) };
        let mut linker = Linker::new(self, memory, earlier.len());
        for &id in earlier {
            linker.follow(table, Dependency::new(id, false, false));
        }
        linker.finish()
    }
}
