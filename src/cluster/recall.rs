//! Taking tasks back from a child: for another that is idle, or for the worker above.

use super::link::Channel;
use super::placement::{LATENCY, LOOKAHEAD, Scheduler};
use super::wire::Command;
use crate::TaskId;
use crate::clock::{MS, NEVER};

/// A child that has ended no task for this long gives back its backlog if another is idle.
pub(super) const STALL: u64 = 5 * MS;

impl Scheduler {
    /// Called when a child is idle. Asks the others to return the tasks that they will not start
    /// soon, and gives the time at which there may be more to recall.
    pub(super) fn recall(&mut self, kind: usize, channels: &mut [Channel], now: u64) -> u64 {
        let mut next = NEVER;
        for index in 0..self.children.len() {
            let child = &mut self.children[index];
            let (depth, load) = (child.depth(kind), &child.loads[kind]);
            next = next.min(
                load.preferred
                    .peek()
                    .map_or(NEVER, |(_, queued)| queued.movable_at.max(now + LATENCY)),
            );
            let backlog = load.wanted + load.pipelined;
            let stalls_at = if backlog > 4 * depth { 0 } else { load.progressed + STALL };
            match load.recall_at.max(stalls_at) {
                _ if backlog <= load.workers || load.occupied() < load.workers => {}
                due if due > now => next = next.min(due),
                _ => {
                    child.task_interval = child.task_interval.max(LOOKAHEAD);
                    self.recall_all(index, channels);
                }
            }
        }
        next
    }

    pub(super) fn recall_all(&mut self, child: usize, channels: &mut [Channel]) {
        self.children[child].loads.iter_mut().for_each(|load| load.recall_at = NEVER);
        let in_flight =
            self.in_flight.iter_mut().filter(|(_, it)| it.child == child && it.can_be_recalled());
        let mut tickets: Vec<_> = in_flight.map(|(ticket, sent)| (sent.recall(), ticket)).collect();
        tickets.sort_unstable();
        Command::Recall(tickets.into_iter().rev().map(|(_, ticket)| ticket).collect())
            .write(&mut channels[child].out);
    }

    /// Ends those of `tasks` that have not started, for the worker above to place again. Those that
    /// have gone on to a child are ended if that returns them.
    pub(super) fn give_back(&mut self, tasks: &[TaskId], channels: &mut [Channel]) {
        let (mut here, mut asked) = (Vec::new(), vec![false; self.children.len()]);
        for &TaskId(id) in tasks {
            match self.in_flight.get_mut(id).or_else(|| self.parked.get_mut(&id)) {
                Some(sent) => {
                    sent.is_wanted_above = sent.can_be_recalled();
                    asked[sent.child] |= sent.is_wanted_above;
                }
                None => here.push(TaskId(id)),
            }
        }
        self.engine.withdraw(here.into_iter());
        (0..asked.len())
            .filter(|&child| asked[child])
            .for_each(|child| self.recall_all(child, channels));
    }
}
