//! The hosts of a worker of level 4 or above as an executor. The work is in `cluster`, whose own
//! thread ends the tasks.

use super::Executor;
use crate::engine::hosts::{Hosts, Note};
use crate::exec::pool::Ended;
use crate::graph::{Domain, Hold, Table};

/// A worker without hosts routes no task here.
impl Executor for Option<Box<dyn Hosts>> {
    fn dispatch(&self, ready: impl Iterator<Item = Hold>, _submitted: bool, _ended: &mut Ended) {
        let hosts = self.as_ref().expect("only a worker with hosts has tasks for them");
        ready.for_each(|hold| hosts.tell(Note::Ready(hold)));
    }

    /// A host finds the edges again from the bytes, so it would not know of others.
    fn may_go_ahead(&self, _table: &Table, domain: &Domain, has_after: bool) -> bool {
        !has_after && !domain.may_follow_join()
    }

    fn dispatch_ahead(&self, _table: &Table, hold: Hold, predecessors: &[u64]) -> Option<Hold> {
        self.iter().for_each(|hosts| hosts.tell(Note::Coming(hold.id(), predecessors.into())));
        Some(hold)
    }

    fn cancel(&self, _table: &Table, ids: Vec<u64>, _ended: &mut Ended) {
        self.as_ref().inspect(|hosts| hosts.tell(Note::Interrupted(ids)));
    }
}
