//! Tasks that have been sent to a child and not yet answered.
//!
//! A task whose unfinished predecessors are all with one child is sent *behind* them, so a chain
//! costs no round trips. If one of them fails or is recalled, the child returns it unstarted, and it
//! waits in the graph again.

use smallvec::SmallVec;

use super::copies::Refusal;
use super::directory::{HOME, data};
use super::link::Line;
use super::placement::{Board, DEEPEST, Job, Load};
use super::wire::{Command, Order, Outcome};
use crate::clock::{NEVER, US};
use crate::graph::tile::Tile;
use crate::graph::{Flag, Hold, Kind, Node, Options, Phase, Spec};
use crate::{Error, WorkerType};

/// Slower tasks gain more from being placed when they are ready than a round trip costs.
const BRISK_PACE: u64 = 250 * US;

pub(super) type Predecessors = SmallVec<[u64; 4]>;

pub(super) struct Flight {
    pub(super) hold: Hold,
    pub(super) child: usize,
    /// Empty unless it was sent behind them.
    follows: Predecessors,
    /// `NEVER` if it has to run in this child.
    restless_at: u64,
    serial: u64,
    is_recalled: bool,
}

impl Flight {
    /// All that were sent behind others can, since none may run without its predecessor.
    pub(super) fn can_be_recalled(&self) -> bool {
        self.restless_at != NEVER || !self.follows.is_empty()
    }

    /// Gives its place in the order of sending.
    pub(super) fn recall(&mut self) -> u64 {
        self.is_recalled = true;
        self.serial
    }

    /// Counts it in, with a `change` of 1, or out, with -1.
    fn weigh(&self, load: &mut Load, change: i32, now: u64) {
        let Options { host, pin, group_size, .. } = *self.hold.options();
        if change < 0 || load.wanted + load.behind == 0 {
            load.progressed = now;
        }
        let (count, weight) = match pin {
            _ if !self.follows.is_empty() => (&mut load.behind, 1),
            None => (&mut load.wanted, group_size),
            Some(index) => {
                let others = load.pinned.entry((host, index)).or_default();
                *others = others.saturating_add_signed(change);
                (&mut load.wanted, u32::from(*others == change.max(0) as u32))
            }
        };
        *count = count.saturating_add_signed(change * weight as i32);
        load.recall_at = if load.wanted + load.behind == 0 { NEVER } else { load.recall_at };
    }
}

/// Whether `node` may be sent behind others, and others behind it. A staged task's results are not
/// in place when it is answered, and a retry or an orchestration is not one node in the child.
fn can_chain(node: &Node) -> bool {
    let options = node.options();
    node.kind() == Kind::Hosted
        && !node.spec().has(Spec::STAGED)
        && options.max_retries == 0
        && options.target != WorkerType::Dist
}

impl Board {
    /// Sends `job` to `child`, behind what it `follows`. It is ended instead if it has a fault.
    pub(super) fn send(
        &mut self,
        child: usize,
        job: Job,
        follows: Predecessors,
        lines: &mut [Line],
        now: u64,
    ) -> Result<(), (Hold, Refusal)> {
        let Job { hold, restless_at } = job;
        // Under the lock, so that whoever gives it a fault knows whether it may have started.
        let locked = hold.lock();
        let is_faulted = locked.state().has(Flag::Faulted);
        hold.set_whereabouts((!is_faulted).then(|| (0, self.branch.child(child).first)));
        drop(locked);
        if is_faulted {
            if follows.is_empty() {
                self.end(hold)
            } else {
                self.returned.push(hold)
            }
            return Ok(());
        }
        let mut args =
            if hold.spec().has(Spec::STAGED) { &hold.staged().args } else { hold.args() };
        if let Some(copies) = self.copies.as_mut().filter(|_| !args.is_empty()) {
            if let Err(refusal) = copies.acquire(child, args, lines) {
                hold.set_whereabouts(None);
                self.children[child].is_full = matches!(refusal, Refusal::Later);
                return Err((hold, refusal));
            }
            self.args.clear();
            self.args.extend_from_slice(args);
            for arg in self.args.iter_mut().filter(|arg| arg.is_data()) {
                arg.ptr = std::ptr::without_provenance_mut(copies.translate(child, arg.ptr.addr()));
            }
            args = &self.args;
        }
        let (ticket, spec, options) = (hold.id(), hold.spec(), hold.options());
        let host = options.host.map(|host| self.branch.locate(host.into()).1 as u16);
        let (callable, is_traced) =
            ([self.engine.known_as(spec.callable), spec.callable], spec.has(Spec::TRACED));
        Command::Run(Order {
            ticket,
            callable,
            options: Options { host, ..*options },
            is_traced,
            args,
            params: hold.params(),
        })
        .write(&mut lines[child].out);
        if !self.expected.is_empty() && can_chain(&hold) {
            self.candidates.extend(
                hold.successors().map(Node::id).filter(|&id| self.expected.get(id).is_some()),
            );
        }
        self.serial += 1;
        let load = &mut self.children[child].loads[options.target as usize];
        let flight =
            Flight { hold, child, follows, restless_at, serial: self.serial, is_recalled: false };
        flight.weigh(load, 1, now);
        load.recall_at = load.recall_at.min(restless_at);
        self.flights.insert(ticket, flight);
        Ok(())
    }

    /// Has an event or a release use its bytes at home.
    pub(super) fn touch(&mut self, hold: Hold, lines: &mut [Line]) {
        let copies = self.copies.as_mut().expect("only a worker with copies hands over events");
        if hold.kind() == Kind::Free {
            copies.free(Tile::of(&hold.args()[0]).expect("a buffer has bytes"), lines);
            // A first child with hosts of its own has to forget its residence too.
            let buffer = hold.args()[0].ptr.addr();
            Command::Reside(buffer..buffer + hold.args()[0].bytes, crate::Residence::Home)
                .write(&mut lines[HOME].out);
        }
        let is_taken = copies.acquire(HOME, hold.args(), lines).is_ok();
        debug_assert!(is_taken, "home needs no room");
        Command::Touch(hold.id(), hold.args()).write(&mut lines[HOME].out);
        let flight = Flight {
            hold,
            child: HOME,
            follows: Predecessors::new(),
            restless_at: NEVER,
            serial: 0,
            is_recalled: false,
        };
        self.flights.insert(flight.hold.id(), flight);
    }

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

    /// The child that task `id` may be sent to ahead of its turn, and a hold on it.
    fn follower(&mut self, id: u64) -> Option<(usize, Hold)> {
        let (table, mut child) = (self.engine.table(), None);
        for &earlier in self.expected.get(id).filter(|_| self.broken.is_none())? {
            let is_fit = match self.flights.get(earlier) {
                Some(flight) => {
                    can_chain(&flight.hold)
                        && !flight.is_recalled
                        && *child.get_or_insert(flight.child) == flight.child
                }
                None => table.has_ended(earlier) && !self.engine.has_failed(earlier),
            };
            is_fit.then_some(())?;
        }
        let (index, task) =
            (child?, table.lock(id).filter(|task| task.state().phase() == Phase::Waiting)?);
        let (child, Options { host, target, .. }) = (&self.children[index], *task.node().options());
        let depth = match host {
            Some(host) => (self.branch.locate(host.into()).0 == index).then_some(DEEPEST)?,
            None => (1..=BRISK_PACE).contains(&child.pace).then(|| child.depth(target as usize))?,
        };
        if child.loads[target as usize].behind >= depth || !child.is_open() {
            self.crowded.push(id);
            return None;
        }
        // SAFETY: a predecessor is in flight, and only this thread ends that.
        Some((index, unsafe { task.hold_successor() }))
    }

    fn land(&mut self, ticket: u64, now: u64) -> Flight {
        let flight = self.flights.remove(ticket).expect("it is in flight");
        self.engine.table().prefetch_all_after(&flight.hold);
        if flight.hold.kind() == Kind::Hosted {
            flight.weigh(
                &mut self.children[flight.child].loads[flight.hold.options().target as usize],
                -1,
                now,
            );
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| !flight.hold.args().is_empty()) {
            copies.release(flight.child, flight.hold.args());
            self.children.iter_mut().for_each(|child| child.is_full = false);
        }
        self.candidates.append(&mut self.crowded);
        flight
    }

    /// Takes the answer of `child`. False if it has no such task.
    pub(super) fn answer(
        &mut self,
        child: usize,
        ticket: u64,
        outcome: Outcome,
        lines: &mut [Line],
        now: u64,
    ) -> bool {
        if self.flights.get(ticket).is_none_or(|flight| flight.child != child) {
            return false;
        }
        let Flight { hold, follows, restless_at, .. } = self.land(ticket, now);
        if !matches!(outcome, Outcome::Succeeded) {
            Command::Forget(ticket).write(&mut lines[child].out);
            hold.set_whereabouts(None);
        }
        match outcome {
            // Its input may never have come.
            _ if let Some(why) = self.broken.clone() => self.lose(hold, &why),
            Outcome::Succeeded => {
                // A cancel is too late: others may have run behind it.
                if hold.kind() == Kind::Hosted {
                    let mut locked = hold.lock();
                    locked.take_fault();
                    locked.set(Flag::Sealed, true);
                }
                self.end(hold);
            }
            Outcome::Failed(why) => self.fail(hold, why),
            Outcome::Returned if follows.is_empty() => {
                self.queue(hold, Some(restless_at).filter(|&at| at != NEVER), lines, now);
            }
            Outcome::Returned => {
                self.expected.insert(ticket, follows);
                self.returned.push(hold);
            }
        }
        true
    }

    /// `child` will not start the cancelled task `ticket`, so a wait need not sit out its
    /// predecessors; unless the bytes that it would have written have yet to come home.
    pub(super) fn release(&mut self, child: usize, ticket: u64) {
        let is_done_with =
            |hold: &Hold| self.copies.is_none() || data(hold.args()).all(|(arg, _)| !arg.writes());
        if let Some(flight) =
            self.flights.get(ticket).filter(|it| it.child == child && is_done_with(&it.hold))
        {
            flight.hold.set_whereabouts(None);
            self.released.push(ticket);
        }
    }

    /// Fails the tasks of the children that are `lost`.
    pub(super) fn fail_flights(&mut self, lost: impl Fn(usize) -> bool, why: &Error) {
        let mut tickets: Vec<_> = self
            .flights
            .iter()
            .filter(|(_, it)| lost(it.child))
            .map(|(ticket, it)| (it.serial, ticket))
            .collect();
        tickets.sort_unstable();
        for (_, ticket) in tickets {
            let flight = self.land(ticket, 0);
            self.lose(flight.hold, why);
        }
    }
}
