//! A task whose unfinished predecessors are all with one child is sent *behind* them, so a chain
//! costs no round trips.
//!
//! If one of them fails or is recalled, the child returns it unstarted, and it waits in the graph
//! again. But the child can return it only when all its predecessors have ended there, and until then
//! whatever uses its bytes in that child waits for it, transfers too. So:
//! - A predecessor that can be recalled, its *guide*, must be its only one. Then the two come back
//!   together, and the guide is *parked*, with its data, for that moment.
//! - One that is cancelled becomes a *ghost*. The caller has its buffers back at once, and no transfer
//!   touches its bytes in the child.

use smallvec::SmallVec;

use super::directory::{HOME, data};
use super::flights::Flight;
use super::link::Line;
use super::placement::{Board, DEEPEST, Job};
use crate::clock::{NEVER, US};
use crate::graph::tracker::TileIndex;
use crate::graph::{Flag, Hold, Kind, Node, Options, Phase, Spec};
use crate::worker::taken_back;
use crate::{Arg, WorkerType};

/// Slower tasks gain more from being placed when they are ready than a round trip costs.
const BRISK_PACE: u64 = 250 * US;

pub(super) type Predecessors = SmallVec<[u64; 4]>;

/// Whether `node` may be sent behind others, and others behind it. A staged task's results are not
/// in place when it is answered, and a retry or an orchestration is not one node in the child.
pub(super) fn can_chain(node: &Node) -> bool {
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

impl Board {
    /// Takes note of a new task that waits for `predecessors`.
    pub(super) fn expect(
        &mut self,
        id: u64,
        predecessors: Predecessors,
        lines: &mut [Line],
        now: u64,
    ) {
        // Its `Ready` is still to come, and takes it off the list.
        let table = self.engine.table();
        let task = table.lock(id).inspect(|task| table.prefetch_all_after(task.node()));
        if task.is_some_and(|task| can_chain(task.node())) {
            self.expected.insert(id, predecessors);
            self.candidates.push(id);
            self.send_followers(lines, now);
        }
    }

    pub(super) fn send_followers(&mut self, lines: &mut [Line], now: u64) {
        while let Some(id) = self.candidates.pop() {
            let Some((child, hold)) = self.follower(id) else { continue };
            let follows = self.expected.remove(id).expect("a follower is expected");
            let restless_at = if hold.options().host.is_some() { NEVER } else { now };
            if let Err((hold, _)) = self.send(child, Job { hold, restless_at }, follows, lines, now)
            {
                self.returned.push(hold);
            }
        }
    }

    fn can_be_followed(&self, flight: &Flight) -> bool {
        // A callback is shown the results at home, so nothing may write over them first.
        let is_shown =
            || flight.hold.spec().has(Spec::CALLS_BACK) && !flight.hold.options().is_relayed;
        can_chain(&flight.hold) && !flight.is_recalled && !(self.copies.is_some() && is_shown())
    }

    /// The child that task `id` may be sent to ahead of its turn, and a hold on it.
    fn follower(&mut self, id: u64) -> Option<(usize, Hold)> {
        let (table, mut first, mut kinds) = (self.engine.table(), None::<&Flight>, 0);
        for &earlier in self.expected.get(id).filter(|_| self.broken.is_none())? {
            let is_fit = match self.flights.get(earlier) {
                Some(flight) => {
                    kinds |= address_kinds(&flight.hold);
                    let first = *first.get_or_insert(flight);
                    let stay_together = || {
                        first.child == flight.child
                            && !first.can_be_recalled()
                            && !flight.can_be_recalled()
                    };
                    self.can_be_followed(flight) && (std::ptr::eq(first, flight) || stay_together())
                }
                None => table.has_ended(earlier) && !self.engine.has_failed(earlier),
            };
            is_fit.then_some(())?;
        }
        let (index, task) =
            (first?.child, table.lock(id).filter(|task| task.state().phase() == Phase::Waiting)?);
        // The child would miss an edge between the two kinds.
        if self.copies.is_some() && index != HOME && kinds | address_kinds(task.node()) == 3 {
            return None;
        }
        let (child, Options { host, target, .. }) = (&self.children[index], *task.node().options());
        let load = &child.loads[target as usize];
        let depth = match host {
            Some(host) => (self.branch.locate(host.into()).0 == index).then_some(DEEPEST)?,
            None if load.workers == 0 => return None,
            None => (1..=BRISK_PACE).contains(&child.pace).then(|| child.depth(target as usize))?,
        };
        if load.behind >= depth || !child.is_open() {
            self.crowded.push(id);
            return None;
        }
        // SAFETY: a predecessor is in flight, and only this thread ends that.
        Some((index, unsafe { task.hold_successor() }))
    }

    /// Finds the guide of a new flight that `follows` these, and counts that flight in.
    pub(super) fn join_guide(&mut self, follows: &[u64]) -> Option<u64> {
        follows.iter().copied().find(|&earlier| {
            let guide = self.flights.get_mut(earlier).filter(|it| it.can_be_recalled());
            guide.map(|guide| guide.guided += 1).is_some()
        })
    }

    /// Counts a flight out of those of `guide`. Parked flights go on when their last is.
    pub(super) fn leave_guide(&mut self, mut guide: Option<u64>, lines: &mut [Line], now: u64) {
        while let Some(ticket) = guide.take() {
            if let Some(flight) = self.flights.get_mut(ticket) {
                flight.guided = flight.guided.saturating_sub(1);
            } else if let Some(flight) = self.parked.get_mut(&ticket) {
                flight.guided = flight.guided.saturating_sub(1);
                if flight.guided == 0 {
                    let flight = self.parked.remove(&ticket).expect("it was found");
                    guide = self.place_again(flight, lines, now);
                }
            }
        }
    }

    /// Takes a flight that its child has returned unstarted.
    pub(super) fn take_back(&mut self, flight: Flight, lines: &mut [Line], now: u64) {
        if flight.is_recalled && flight.guided != 0 {
            self.parked.insert(flight.hold.id(), flight);
        } else {
            let guide = self.place_again(flight, lines, now);
            self.leave_guide(guide, lines, now);
        }
    }

    /// Lets go of the parked flights that will never run. What follows them may be running.
    pub(super) fn clear_parked(&mut self, lines: &mut [Line], now: u64) {
        let is_faulted = |_: &u64, flight: &mut Flight| flight.hold.state().has(Flag::Faulted);
        for (_, flight) in self.parked.extract_if(is_faulted).collect::<Vec<_>>() {
            self.take_back(Flight { guided: 0, ..flight }, lines, now);
        }
    }

    /// Gives its guide.
    fn place_again(&mut self, flight: Flight, lines: &mut [Line], now: u64) -> Option<u64> {
        self.unload(&flight);
        if flight.is_wanted_above {
            flight.hold.lock().fail(taken_back());
        }
        let Flight { hold, follows, guide, restless_at, .. } = flight;
        match self.broken.clone() {
            Some(why) => self.lose(hold, &why),
            None if follows.is_empty() => {
                self.queue(hold, Some(restless_at).filter(|&at| at != NEVER), lines, now)
            }
            None => {
                self.expected.insert(hold.id(), follows);
                self.returned.push(hold);
            }
        }
        guide
    }

    /// `child` will not start the cancelled task `ticket`, so a wait need not sit out its
    /// predecessors.
    pub(super) fn release(&mut self, child: usize, ticket: u64) {
        let Some(flight) = self.flights.get(ticket).filter(|it| it.child == child) else { return };
        if self.ghosts.insert(ticket) {
            self.copies.iter_mut().for_each(|it| it.release_inputs(child, flight.hold.args()));
            flight.hold.set_whereabouts(None);
            match self.above.as_ref().filter(|_| flight.hold.parent().is_none()) {
                Some(tell) => tell(ticket),
                None => self.released.push(ticket),
            }
        }
    }

    /// Whether a task with `args` needs bytes sent to `child` that a ghost has there.
    pub(super) fn is_haunted(&mut self, child: usize, args: &[Arg]) -> bool {
        let Some(copies) = &mut self.copies else { return false };
        let ghosts = self.ghosts.iter().filter_map(|&ticket| self.flights.get(ticket));
        let theirs = ghosts.filter(|it| it.child == child).flat_map(|it| data(it.hold.args()));
        let theirs = TileIndex::new(theirs.map(|(_, tile)| tile));
        data(args)
            .any(|(arg, tile)| arg.reads() && copies.lacks(child, tile) && theirs.overlaps(&tile))
    }
}
