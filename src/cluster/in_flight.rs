//! Tasks that have been sent to a child and not yet answered.

use super::copies::Refusal;
use super::link::Channel;
use super::pipeline::{Predecessors, can_pipeline};
use super::placement::{Child, Load, QueuedTask, Scheduler};
use super::results;
use super::wire::{Command, Outcome, TaskMessage};
use crate::Error;
use crate::clock::NEVER;
use crate::graph::tile::Tile;
use crate::graph::{Flag, Hold, Kind, Node, Options, Spec};
use crate::memory::directory::HOME;

pub(super) struct SentTask {
    pub(super) hold: Hold,
    pub(super) child: usize,
    /// The predecessors that it was pipelined behind; empty if it was ready when it was sent.
    pub(super) predecessors: Predecessors,
    /// The ticket of the one among those that can be recalled, if there is one.
    pub(super) recallable_predecessor: Option<u64>,
    /// How many tasks in flight have this one as their `recallable_predecessor`.
    pub(super) successors: u32,
    /// From when on it may move to another child; `NEVER` if it has to run in this one.
    pub(super) movable_at: u64,
    pub(super) serial: u64,
    pub(super) sent_at: u64,
    pub(super) is_recalled: bool,
    /// Whether it goes back to the worker above if it is returned.
    pub(super) is_wanted_above: bool,
}

impl SentTask {
    /// Even a task that must run in this child is recalled with its predecessor, since it may not
    /// run without it.
    pub(super) fn can_be_recalled(&self) -> bool {
        self.movable_at != NEVER || self.recallable_predecessor.is_some()
    }

    /// Marks it as recalled, and gives its place in the order of sending.
    pub(super) fn recall(&mut self) -> u64 {
        self.is_recalled = true;
        self.serial
    }

    /// Adds it to `load`, with a `change` of 1, or removes it, with -1.
    fn update_load(&self, load: &mut Load, change: i32, now: u64) {
        let Options { host, pin, group_size, .. } = *self.hold.options();
        if change < 0 || load.wanted + load.pipelined == 0 {
            load.progressed = now;
        }
        let (count, weight) = match pin {
            _ if !self.predecessors.is_empty() => (&mut load.pipelined, 1),
            None => (&mut load.wanted, group_size),
            Some(index) => {
                let others = load.pinned.entry((host, index)).or_default();
                *others = others.saturating_add_signed(change);
                (&mut load.wanted, u32::from(*others == change.max(0) as u32))
            }
        };
        *count = count.saturating_add_signed(change * weight as i32);
        load.recall_at = if load.wanted + load.pipelined == 0 { NEVER } else { load.recall_at };
    }
}

impl Scheduler {
    /// Sends `queued` to `child`, pipelined behind `predecessors` if there are any. A task that has
    /// a fault goes back to the graph instead.
    pub(super) fn send(
        &mut self,
        child: usize,
        queued: QueuedTask,
        predecessors: Predecessors,
        channels: &mut [Channel],
        now: u64,
    ) -> Result<(), (Hold, Refusal)> {
        let QueuedTask { hold, movable_at } = queued;
        // Under the lock, so that whoever gives it a fault knows whether it may have started.
        let locked = hold.lock();
        let is_faulted = locked.state().has(Flag::Faulted);
        hold.set_whereabouts((!is_faulted).then(|| (0, self.subtree.child(child).first)));
        let is_for_rank = self.copies.is_some() && child != HOME;
        if is_for_rank && !is_faulted {
            results::begin(&hold);
        }
        drop(locked);
        if is_faulted {
            if predecessors.is_empty() {
                self.end(hold)
            } else {
                self.returned.push(hold)
            }
            return Ok(());
        }
        let mut args =
            if hold.spec().has(Spec::STAGED) { &hold.staged().args } else { hold.args() };
        let is_blocked_by_cancelled =
            !self.cancelled_in_flight.is_empty() && self.is_blocked_by_cancelled(child, args);
        if let Some(copies) = self.copies.as_mut().filter(|_| !args.is_empty()) {
            let taken = if is_blocked_by_cancelled {
                Err(Refusal::BlockedByCancelled)
            } else {
                copies.acquire(child, args, channels)
            };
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
        let host = options.host.map(|host| self.subtree.locate(host.into()).1 as u16);
        let (callable, is_traced) =
            ([self.engine.known_as(spec.callable), spec.callable], spec.has(Spec::TRACED));
        if is_for_rank {
            results::send_inputs(&hold, &mut channels[child]);
        }
        Command::Run(TaskMessage {
            ticket,
            callable,
            options: Options { host, ..*options },
            is_traced,
            args,
            params: hold.params(),
        })
        .write(&mut channels[child].out);
        if !self.expected.is_empty() && can_pipeline(&hold) {
            self.candidates.extend(
                hold.successors().map(Node::id).filter(|&id| self.expected.get(id).is_some()),
            );
        }
        self.serial += 1;
        let (recallable_predecessor, serial) =
            (self.link_to_predecessor(&predecessors), self.serial);
        let load = &mut self.children[child].loads[options.target as usize];
        let sent = SentTask {
            hold,
            child,
            predecessors,
            recallable_predecessor,
            successors: 0,
            movable_at,
            serial,
            sent_at: now,
            is_recalled: false,
            is_wanted_above: false,
        };
        sent.update_load(load, 1, now);
        load.recall_at = load.recall_at.min(movable_at);
        if sent.predecessors.is_empty() {
            load.idle.unclaimed =
                load.idle.unclaimed.saturating_sub(sent.hold.options().group_size);
        }
        if movable_at != NEVER || spec.has(Spec::STAGED) {
            self.schedule.start(now);
        }
        self.in_flight.insert(ticket, sent);
        Ok(())
    }

    /// Sends an event or a buffer's release to the first child, which answers once its bytes may be
    /// used at home.
    pub(super) fn touch(&mut self, hold: Hold, channels: &mut [Channel]) {
        let copies = self.copies.as_mut().expect("only a worker with copies hands over events");
        if hold.kind() == Kind::Free {
            copies.free(Tile::of(&hold.args()[0]).expect("a buffer has bytes"), channels);
            // A first child with hosts of its own has to forget its residence too.
            let buffer = hold.args()[0].ptr.addr();
            Command::Reside(buffer..buffer + hold.args()[0].bytes, crate::Residence::Home)
                .write(&mut channels[HOME].out);
        }
        let is_taken = copies.acquire(HOME, hold.args(), channels).is_ok();
        debug_assert!(is_taken, "home needs no room");
        Command::Touch(hold.id(), hold.args()).write(&mut channels[HOME].out);
        let sent = SentTask {
            hold,
            child: HOME,
            predecessors: Predecessors::new(),
            recallable_predecessor: None,
            successors: 0,
            movable_at: NEVER,
            serial: 0,
            sent_at: 0,
            is_recalled: false,
            is_wanted_above: false,
        };
        self.in_flight.insert(sent.hold.id(), sent);
    }

    fn remove_in_flight(&mut self, ticket: u64, now: u64) -> SentTask {
        let sent = self.in_flight.remove(ticket).expect("it is in flight");
        self.engine.table().prefetch_all_after(&sent.hold);
        if sent.hold.kind() == Kind::Hosted {
            sent.update_load(
                &mut self.children[sent.child].loads[sent.hold.options().target as usize],
                -1,
                now,
            );
        }
        self.candidates.append(&mut self.deferred);
        sent
    }

    /// Notes that a task which is no longer in flight does not need its data in the child any more.
    pub(super) fn release_data(&mut self, sent: &SentTask) {
        let was_cancelled = !self.cancelled_in_flight.is_empty()
            && self.cancelled_in_flight.remove(&sent.hold.id());
        if was_cancelled {
            let Child { bound, blocked, .. } = &mut self.children[sent.child];
            bound.append(blocked);
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| !sent.hold.args().is_empty()) {
            copies.release(sent.child, sent.hold.args(), was_cancelled);
            self.children.iter_mut().for_each(|child| child.is_full = false);
        }
    }

    /// Takes the answer of `child`. False if it has no such task.
    pub(super) fn answer(
        &mut self,
        child: usize,
        ticket: u64,
        outcome: Outcome,
        channels: &mut [Channel],
        now: u64,
    ) -> bool {
        if self.in_flight.get(ticket).is_none_or(|sent| sent.child != child) {
            return false;
        }
        let sent = self.remove_in_flight(ticket, now);
        if !matches!(outcome, Outcome::Succeeded) {
            Command::Forget(ticket).write(&mut channels[child].out);
            sent.hold.set_whereabouts(None);
        }
        if matches!(outcome, Outcome::Returned) {
            self.take_back(sent, channels, now);
            return true;
        }
        self.children[child].loads.iter_mut().for_each(|load| load.is_saturated = false);
        self.release_data(&sent);
        let SentTask { hold, recallable_predecessor, .. } = sent;
        self.unlink_from_predecessor(recallable_predecessor, channels, now);
        match outcome {
            // A rank is lost, so the task may have run without its input.
            _ if let Some(why) = self.broken.clone() => self.lose(hold, &why),
            Outcome::Failed(why) => self.fail(hold, why),
            _ => {
                // The task has succeeded, and pipelined successors may have used its output, so a
                // cancel that came meanwhile is dropped.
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
    pub(super) fn fail_in_flight(&mut self, lost: impl Fn(usize) -> bool, why: &Error) {
        let mut tickets: Vec<_> = self
            .in_flight
            .iter()
            .filter(|(_, it)| lost(it.child))
            .map(|(ticket, it)| (it.serial, ticket))
            .collect();
        tickets.sort_unstable();
        let mut in_flight: Vec<_> =
            self.parked.extract_if(|_, it| lost(it.child)).map(|(_, it)| it).collect();
        in_flight.extend(tickets.into_iter().map(|(_, ticket)| self.remove_in_flight(ticket, 0)));
        for sent in in_flight {
            self.release_data(&sent);
            self.lose(sent.hold, why);
        }
    }
}
