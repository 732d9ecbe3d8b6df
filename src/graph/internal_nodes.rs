//! The slots of the nodes that the engine adds while tasks run: the chunks of a loop, and the nodes
//! that combine private copies. They are ready at once, so they need no domain to find their edges.

use std::collections::VecDeque;

use super::{Table, Vacant};
use crate::Result;

/// The most slots that are kept for later nodes.
const KEPT_SLOTS: usize = 256;

#[derive(Default)]
pub(crate) struct InternalNodes {
    /// Those not yet seen to have ended, oldest first.
    live: VecDeque<u64>,
    /// The length of `live` after the last sweep.
    swept: usize,
    free: Vec<Vacant>,
}

impl InternalNodes {
    /// Gives `count` slots to `publish`, which has to make a node live in each.
    pub(crate) fn add(
        &mut self,
        table: &Table,
        count: usize,
        mut publish: impl FnMut(usize, Vacant),
    ) -> Result<()> {
        self.reap(table);
        while self.free.len() < count {
            table.lend(count - self.free.len(), &mut self.free)?;
            self.free.retain(|vacant| !vacant.is_worn());
        }
        for (number, vacant) in self.free.drain(self.free.len() - count..).enumerate() {
            self.live.push_back(vacant.id());
            publish(number, vacant);
        }
        Ok(())
    }

    /// Takes back the slots of those that have ended.
    fn reap(&mut self, table: &Table) {
        let mut reap = |id: &u64| {
            // SAFETY: an entry of `live` stands for the slot's only `Vacant`.
            let Some(vacant) = (unsafe { table.vacate(*id) }) else { return false };
            self.free.extend(Some(vacant).filter(|vacant| !vacant.is_worn()));
            true
        };
        // One long node at the front must not keep the slots of all later ones.
        if self.live.len() >= 2 * self.swept.max(KEPT_SLOTS) {
            self.live.retain(|id| !reap(id));
            self.swept = self.live.len();
        }
        while self.live.pop_front_if(|id| reap(id)).is_some() {}
        if self.free.len() > 2 * KEPT_SLOTS {
            table.take_back(self.free.drain(KEPT_SLOTS..));
        }
    }
}
