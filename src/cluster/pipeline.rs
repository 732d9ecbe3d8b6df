//! Pipelining: a task whose unfinished predecessors are all in flight to one child is sent there
//! *behind* them, before it is ready, so a chain costs no round trips.
//!
//! If a predecessor fails or is recalled, the child returns the task unstarted, and it waits in the
//! graph again. But the child can return it only when all its predecessors have ended there, and
//! until then whatever uses its bytes in that child waits for it, transfers too. Two rules keep
//! that wait short:
//! - A predecessor that can be recalled must be the task's only unfinished one. Then the two come
//!   back together, and the predecessor is *parked*, keeping its data in the child, until its
//!   successors are back too.
//! - A pipelined task that is cancelled is *cancelled in flight* until the child answers for it.
//!   The caller has its buffers back at once, and no transfer touches its bytes in the child.

use smallvec::SmallVec;

use super::in_flight::SentTask;
use super::link::Channel;
use super::placement::{MAX_DEPTH, QueuedTask, Scheduler};
use crate::clock::{NEVER, US};
use crate::engine::taken_back;
use crate::graph::tracker::TileIndex;
use crate::graph::{Flag, Hold, Kind, Node, Options, Phase, Spec};
use crate::memory::directory::{HOME, data_args};
use crate::{Arg, WorkerType};

/// Tasks are pipelined to a child only if its tasks end at least this often. Slower tasks gain more
/// from being placed when they are ready than a round trip costs.
const MAX_TASK_INTERVAL: u64 = 250 * US;

pub(super) type Predecessors = SmallVec<[u64; 4]>;

/// Whether `node` may be sent behind others, and others behind it. A staged task's results are not
/// in place when it is answered, and a retry or an orchestration is not one node in the child.
pub(super) fn can_pipeline(node: &Node) -> bool {
    let options = node.options();
    node.kind() == Kind::Hosted
        && !node.spec().has(Spec::STAGED)
        && options.max_retries == 0
        && options.target != WorkerType::Dist
}

/// Bit 0 if some of its bytes are data, which has other addresses in a mirror; bit 1 if some are not.
fn address_kinds(node: &Node) -> u8 {
    let kinds = node.args().iter().filter(|arg| arg.bytes != 0);
    kinds.fold(0, |all, arg| all | if arg.is_data() { 1 } else { 2 })
}

impl Scheduler {
    /// Takes note of a new task that waits for `predecessors`.
    pub(super) fn expect(
        &mut self,
        id: u64,
        predecessors: Predecessors,
        channels: &mut [Channel],
        now: u64,
    ) {
        // The task's `Note::Ready` is still to come, and will remove it from `expected`.
        let table = self.engine.table();
        let task = table.lock(id).inspect(|task| table.prefetch_all_after(task.node()));
        if task.is_some_and(|task| can_pipeline(task.node())) {
            self.expected.insert(id, predecessors);
            self.candidates.push(id);
            self.send_pipelined(channels, now);
        }
    }

    pub(super) fn send_pipelined(&mut self, channels: &mut [Channel], now: u64) {
        while let Some(id) = self.candidates.pop() {
            let Some((child, hold)) = self.pipeline_target(id) else { continue };
            let predecessors = self.expected.remove(id).expect("a pipelined task is expected");
            let movable_at = if hold.options().host.is_some() { NEVER } else { now };
            if let Err((hold, _)) =
                self.send(child, QueuedTask { hold, movable_at }, predecessors, channels, now)
            {
                self.returned.push(hold);
            }
        }
    }

    fn can_have_successors(&self, sent: &SentTask) -> bool {
        // A callback must see the task's results at home, so no successor may overwrite them first.
        let is_shown = || sent.hold.spec().has(Spec::CALLS_BACK) && !sent.hold.options().is_relayed;
        can_pipeline(&sent.hold) && !sent.is_recalled && !(self.copies.is_some() && is_shown())
    }

    /// The child that task `id` may be sent to ahead of its turn, and a hold on it.
    fn pipeline_target(&mut self, id: u64) -> Option<(usize, Hold)> {
        let (table, mut first, mut kinds) = (self.engine.table(), None::<&SentTask>, 0);
        for &earlier in self.expected.get(id).filter(|_| self.broken.is_none())? {
            let is_fit = match self.in_flight.get(earlier) {
                Some(sent) => {
                    kinds |= address_kinds(&sent.hold);
                    let first = *first.get_or_insert(sent);
                    let stay_together = || {
                        first.child == sent.child
                            && !first.can_be_recalled()
                            && !sent.can_be_recalled()
                    };
                    self.can_have_successors(sent) && (std::ptr::eq(first, sent) || stay_together())
                }
                None => table.has_ended(earlier) && !self.engine.has_failed(earlier),
            };
            is_fit.then_some(())?;
        }
        let (index, task) =
            (first?.child, table.lock(id).filter(|task| task.state().phase() == Phase::Waiting)?);
        // In a mirror, data is at other addresses than arguments that only order tasks, so the
        // child would miss an edge between the two kinds.
        if self.copies.is_some() && index != HOME && kinds | address_kinds(task.node()) == 3 {
            return None;
        }
        let (child, Options { host, target, .. }) = (&self.children[index], *task.node().options());
        let load = &child.loads[target as usize];
        let depth = match host {
            Some(host) => (self.subtree.locate(host.into()).0 == index).then_some(MAX_DEPTH)?,
            None if load.workers == 0 => return None,
            None => (1..=MAX_TASK_INTERVAL)
                .contains(&child.task_interval)
                .then(|| child.depth(target as usize))?,
        };
        if load.pipelined >= depth || !child.is_open() {
            self.deferred.push(id);
            return None;
        }
        // SAFETY: a predecessor is in flight, and only this thread ends that.
        Some((index, unsafe { task.hold_successor() }))
    }

    /// Finds the task among `predecessors` that can be recalled, and counts one more pipelined
    /// successor of it.
    pub(super) fn link_to_predecessor(&mut self, predecessors: &[u64]) -> Option<u64> {
        predecessors.iter().copied().find(|&earlier| {
            let predecessor = self.in_flight.get_mut(earlier).filter(|it| it.can_be_recalled());
            predecessor.map(|it| it.successors += 1).is_some()
        })
    }

    /// Counts one pipelined successor less for `predecessor`. If that is parked and has none left,
    /// it is placed again, and its own predecessor is counted down in turn.
    pub(super) fn unlink_from_predecessor(
        &mut self,
        mut predecessor: Option<u64>,
        channels: &mut [Channel],
        now: u64,
    ) {
        while let Some(ticket) = predecessor.take() {
            if let Some(sent) = self.in_flight.get_mut(ticket) {
                sent.successors = sent.successors.saturating_sub(1);
            } else if let Some(sent) = self.parked.get_mut(&ticket) {
                sent.successors = sent.successors.saturating_sub(1);
                if sent.successors == 0 {
                    let sent = self.parked.remove(&ticket).expect("it was found");
                    predecessor = self.place_again(sent, channels, now);
                }
            }
        }
    }

    /// Takes a task that its child has returned unstarted.
    pub(super) fn take_back(&mut self, sent: SentTask, channels: &mut [Channel], now: u64) {
        if sent.is_recalled && sent.successors != 0 {
            self.parked.insert(sent.hold.id(), sent);
        } else {
            let predecessor = self.place_again(sent, channels, now);
            self.unlink_from_predecessor(predecessor, channels, now);
        }
    }

    /// Lets go of the parked tasks that have a fault, and so will never run. It does not wait for
    /// their successors, which may be running.
    pub(super) fn clear_parked(&mut self, channels: &mut [Channel], now: u64) {
        let is_faulted = |_: &u64, sent: &mut SentTask| sent.hold.state().has(Flag::Faulted);
        for (_, sent) in self.parked.extract_if(is_faulted).collect::<Vec<_>>() {
            self.take_back(SentTask { successors: 0, ..sent }, channels, now);
        }
    }

    /// Queues a returned task again, or leaves it to the graph if it was pipelined. Gives its
    /// recallable predecessor.
    fn place_again(&mut self, sent: SentTask, channels: &mut [Channel], now: u64) -> Option<u64> {
        self.release_data(&sent);
        if sent.is_wanted_above {
            sent.hold.lock().fail(taken_back());
        }
        let SentTask { hold, predecessors, recallable_predecessor, movable_at, .. } = sent;
        match self.broken.clone() {
            Some(why) => self.lose(hold, &why),
            None if predecessors.is_empty() => {
                self.queue(hold, Some(movable_at).filter(|&at| at != NEVER), channels, now)
            }
            None => {
                self.expected.insert(hold.id(), predecessors);
                self.returned.push(hold);
            }
        }
        recallable_predecessor
    }

    /// Notes that `child` will not start the cancelled task `ticket`, so that a wait for the task
    /// can return before its predecessors have ended.
    pub(super) fn note_released(&mut self, child: usize, ticket: u64) {
        let Some(sent) = self.in_flight.get(ticket).filter(|it| it.child == child) else { return };
        if self.cancelled_in_flight.insert(ticket) {
            self.copies.iter_mut().for_each(|it| it.release_inputs(child, sent.hold.args()));
            sent.hold.set_whereabouts(None);
            match self.above.as_ref().filter(|_| sent.hold.parent().is_none()) {
                Some(tell) => tell(ticket),
                None => self.released.push(ticket),
            }
        }
    }

    /// Whether a task with `args` needs bytes sent to `child` that a task cancelled in flight still
    /// has there.
    pub(super) fn is_blocked_by_cancelled(&mut self, child: usize, args: &[Arg]) -> bool {
        let Some(copies) = &mut self.copies else { return false };
        let cancelled_in_flight =
            self.cancelled_in_flight.iter().filter_map(|&ticket| self.in_flight.get(ticket));
        let theirs = cancelled_in_flight
            .filter(|it| it.child == child)
            .flat_map(|it| data_args(it.hold.args()));
        let theirs = TileIndex::new(theirs.map(|(_, tile)| tile));
        data_args(args)
            .any(|(arg, tile)| arg.reads() && copies.lacks(child, tile) && theirs.overlaps(&tile))
    }
}
