//! Tasks that have been sent to a child and not yet answered.

use super::copies::Refusal;
use super::directory::HOME;
use super::followers::{Predecessors, can_chain};
use super::link::Line;
use super::placement::{Board, Child, Job, Load};
use super::results;
use super::wire::{Command, Order, Outcome};
use crate::Error;
use crate::clock::NEVER;
use crate::graph::tile::Tile;
use crate::graph::{Flag, Hold, Kind, Node, Options, Spec};

pub(super) struct Flight {
    pub(super) hold: Hold,
    pub(super) child: usize,
    /// Empty unless it was sent behind them.
    pub(super) follows: Predecessors,
    /// The one among those that can be recalled, and how many have this flight as theirs.
    pub(super) guide: Option<u64>,
    pub(super) guided: u32,
    /// `NEVER` if it has to run in this child.
    pub(super) restless_at: u64,
    pub(super) serial: u64,
    pub(super) sent_at: u64,
    pub(super) is_recalled: bool,
    /// Whether it goes back to the worker above if it is returned.
    pub(super) is_wanted_above: bool,
}

impl Flight {
    /// One that must run here goes with its guide, since none may run without its predecessor.
    pub(super) fn can_be_recalled(&self) -> bool {
        self.restless_at != NEVER || self.guide.is_some()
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
        let is_for_rank = self.copies.is_some() && child != HOME;
        if is_for_rank && !is_faulted {
            results::begin(&hold);
        }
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
        let is_haunted = !self.ghosts.is_empty() && self.is_haunted(child, args);
        if let Some(copies) = self.copies.as_mut().filter(|_| !args.is_empty()) {
            let taken =
                if is_haunted { Err(Refusal::Haunted) } else { copies.acquire(child, args, lines) };
            if let Err(refusal) = taken {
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
        if is_for_rank {
            results::send_inputs(&hold, &mut lines[child]);
        }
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
        let (guide, serial) = (self.join_guide(&follows), self.serial);
        let load = &mut self.children[child].loads[options.target as usize];
        let flight = Flight {
            hold,
            child,
            follows,
            guide,
            guided: 0,
            restless_at,
            serial,
            sent_at: now,
            is_recalled: false,
            is_wanted_above: false,
        };
        flight.weigh(load, 1, now);
        load.recall_at = load.recall_at.min(restless_at);
        if flight.follows.is_empty() {
            load.idle.unclaimed =
                load.idle.unclaimed.saturating_sub(flight.hold.options().group_size);
        }
        if restless_at != NEVER || spec.has(Spec::STAGED) {
            self.schedule.start(now);
        }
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
            guide: None,
            guided: 0,
            restless_at: NEVER,
            serial: 0,
            sent_at: 0,
            is_recalled: false,
            is_wanted_above: false,
        };
        self.flights.insert(flight.hold.id(), flight);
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
        self.candidates.append(&mut self.crowded);
        flight
    }

    /// Notes that a flight which has landed needs its data no longer.
    pub(super) fn unload(&mut self, flight: &Flight) {
        let was_ghost = !self.ghosts.is_empty() && self.ghosts.remove(&flight.hold.id());
        if was_ghost {
            let Child { bound, detained, .. } = &mut self.children[flight.child];
            bound.append(detained);
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| !flight.hold.args().is_empty()) {
            copies.release(flight.child, flight.hold.args(), was_ghost);
            self.children.iter_mut().for_each(|child| child.is_full = false);
        }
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
        let flight = self.land(ticket, now);
        if !matches!(outcome, Outcome::Succeeded) {
            Command::Forget(ticket).write(&mut lines[child].out);
            flight.hold.set_whereabouts(None);
        }
        if matches!(outcome, Outcome::Returned) {
            self.take_back(flight, lines, now);
            return true;
        }
        self.children[child].loads.iter_mut().for_each(|load| load.is_saturated = false);
        self.unload(&flight);
        let Flight { hold, guide, .. } = flight;
        self.leave_guide(guide, lines, now);
        match outcome {
            // Its input may never have come.
            _ if let Some(why) = self.broken.clone() => self.lose(hold, &why),
            Outcome::Failed(why) => self.fail(hold, why),
            _ => {
                // A cancel is too late: others may have run behind it.
                if hold.kind() == Kind::Hosted {
                    let mut locked = hold.lock();
                    locked.take_fault();
                    locked.set(Flag::Sealed, true);
                }
                self.end(hold);
            }
        }
        true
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
        let mut flights: Vec<_> =
            self.parked.extract_if(|_, it| lost(it.child)).map(|(_, it)| it).collect();
        flights.extend(tickets.into_iter().map(|(_, ticket)| self.land(ticket, 0)));
        for flight in flights {
            self.unload(&flight);
            self.lose(flight.hold, why);
        }
    }
}
