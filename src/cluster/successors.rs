//! Which tasks a coordinator pipelines: see [`crate::exec::pipeline`].
//!
//! If a predecessor fails or is taken back, the child returns the task unstarted, and it waits in
//! the graph again.

use super::id_map::IdMap;
use super::in_flight::{InFlight, Predecessors};
use super::load::{Child, MAX_DEPTH, kind_of};
use super::tree::Subtree;
use crate::Engine;
use crate::clock::US;
use crate::exec::pipeline::{Predecessor, can_pipeline, common_worker};
use crate::graph::{Hold, Node, Phase, Spec};
use crate::memory::directory::HOME;

/// Tasks are pipelined to a child only if its tasks end at least this often. Slower tasks gain more
/// from being placed when they are ready than a round trip costs.
const MAX_TASK_INTERVAL: u64 = 250 * US;

/// Bit 0 if some of its bytes are data, which has other addresses in a mirror; bit 1 if some are not.
fn address_kinds(node: &Node) -> u8 {
    let kinds = node.args().iter().filter(|arg| arg.bytes != 0);
    kinds.fold(0, |all, arg| all | if arg.is_data() { 1 } else { 2 })
}

/// The tasks that are not ready, and may be sent behind their predecessors.
pub(super) struct Successors {
    /// A task leaves when it is sent or becomes ready.
    pub(super) expected: IdMap<Predecessors>,
    /// Those to look at now.
    pub(super) candidates: Vec<u64>,
    /// Those that could have been sent if their child had had room.
    deferred: Vec<u64>,
    subtree: Subtree,
    has_copies: bool,
}

impl Successors {
    pub(super) fn new(subtree: Subtree, has_copies: bool) -> Self {
        let (expected, candidates, deferred) = Default::default();
        Self { expected, candidates, deferred, subtree, has_copies }
    }

    pub(super) fn note_sent(&mut self, task: &Node) {
        if !self.expected.is_empty() && can_pipeline(task) {
            let ids = task.successors().map(Node::id);
            self.candidates.extend(ids.filter(|&id| self.expected.get(id).is_some()));
        }
    }

    pub(super) fn note_answer(&mut self) {
        self.candidates.append(&mut self.deferred);
    }

    /// If task `id` can be sent ahead of its turn: its child, a hold on it, and its predecessors.
    pub(super) fn take(
        &mut self,
        id: u64,
        engine: &Engine,
        in_flight: &InFlight,
        children: &[Child],
    ) -> Option<(usize, Hold, Predecessors)> {
        let (table, mut first, mut kinds) = (engine.table(), None, 0);
        let index = common_worker(self.expected.get(id)?, |earlier| {
            let Some(sent) = in_flight.tasks.get(earlier) else {
                let has_succeeded = table.has_ended(earlier) && !engine.has_failed(earlier);
                return has_succeeded.then_some(Predecessor::Succeeded);
            };
            kinds |= address_kinds(&sent.hold);
            let first = *first.get_or_insert(sent);
            let stay_together = std::ptr::eq(first, sent)
                || !first.can_be_taken_back() && !sent.can_be_taken_back();
            // A callback must see the results at home, so no successor may overwrite them first.
            let is_observed = self.has_copies
                && sent.hold.spec().has(Spec::CALLS_BACK)
                && !sent.hold.options().is_relayed;
            (can_pipeline(&sent.hold) && !sent.is_asked_back && !is_observed && stay_together)
                .then_some(Predecessor::Posted(sent.child))
        })?;
        let task = table.lock(id).filter(|task| task.state().phase() == Phase::Waiting)?;
        // In a mirror, data is at other addresses than arguments that only order tasks, so the
        // child would miss an edge between the two kinds.
        if self.has_copies && index != HOME && kinds | address_kinds(task.node()) == 3 {
            return None;
        }
        let (child, kind) = (&children[index], kind_of(task.node()));
        let is_quick = (1..=MAX_TASK_INTERVAL).contains(&child.task_interval);
        let depth = match task.node().options().host {
            Some(host) if self.subtree.locate(host.into()).0 == index => MAX_DEPTH,
            None if is_quick && child.loads[kind].workers != 0 => child.depth(kind),
            _ => return None,
        };
        if child.loads[kind].pipelined >= depth || !child.is_open() {
            self.deferred.push(id);
            return None;
        }
        let predecessors = self.expected.remove(id)?;
        // SAFETY: a predecessor is in flight, and only this thread ends that.
        Some((index, unsafe { task.hold_successor() }, predecessors))
    }
}
