//! Starts the children, checks that they run the same program, and stops them.

use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::coordinator::Coordinator;
use super::copies::Copies;
use super::launcher::LocalLauncher;
use super::link::{Channel, IsDone, LAST_MESSAGE, Link, Turn, is_sent, next_message};
use super::mapping::SharedMapping;
use super::mover::Mover;
use super::ranks::MpiLink;
use super::rings::RingLink;
use super::scheduler::Scheduler;
use super::tree::Subtree;
use super::wire::{Command, Hello, Reply};
use super::{ChildConfig, Shared, ToCoordinator};
use crate::clock::{self, MS};
use crate::engine::Worker;
use crate::error::{ensure, error};
use crate::{Engine, Result, log};

/// The children that have processes of their own. Dropping it stops them.
pub(super) struct ChildGroup {
    pub(super) child_config: ChildConfig,
    pub(super) shared: Arc<Shared>,
    pub(super) subtree: Subtree,
    pub(super) link: Box<dyn Link>,
    pub(super) launcher: Option<LocalLauncher>,
    /// By child. The first is not on the link.
    pub(super) channels: Vec<Channel>,
    /// Whether they have been told to stop.
    is_told_to_stop: bool,
}

impl ChildGroup {
    fn start(
        child_config: ChildConfig,
        shared: &Arc<Shared>,
        subtree: Subtree,
        mut mapping: SharedMapping,
    ) -> Result<Self> {
        let others = subtree.children().skip(1);
        let (launcher, link): (_, Box<dyn Link>) = match &child_config.session {
            Some(session) => {
                let ranks = others.map(|it| it.first);
                (None, Box::new(MpiLink::new(session, subtree.tags()[0], ranks)?))
            }
            None if subtree.width() == 1 => (None, Box::new(RingLink::to_children(&[]))),
            None => {
                let children = others.map(|it| (it, mapping.take(it))).collect();
                let (launcher, link) = LocalLauncher::start(&child_config, shared, children)?;
                (Some(launcher), Box::new(link))
            }
        };
        let channels = subtree.children().map(|_| Channel::default()).collect();
        let shared = shared.clone();
        Ok(Self { child_config, shared, subtree, link, launcher, channels, is_told_to_stop: false })
    }

    fn exchange_for(&mut self, limit: u64, is_done: impl IsDone) -> Result<bool> {
        let others = &mut self.channels[1..];
        self.shared.inbox.waiters.exchange_for(&mut *self.link, others, limit, is_done)
    }

    pub(super) fn turn(&mut self, now: u64) -> Turn<'_> {
        Turn { now, channels: &mut self.channels }
    }

    /// Waits for the hellos of the other children, and gives them after the `first` child's.
    fn collect_hellos(&mut self, first: Hello) -> Result<Vec<Hello>> {
        let (shared, limit) = (self.shared.clone(), self.child_config.config.init_timeout);
        let mut lost = None;
        // Wait a little longer than a child does for its own children, so that it can report which
        // of them is late.
        self.exchange_for(clock::nanos(limit).saturating_add(500 * MS), |_, channels| {
            lost = shared.inbox.find(|message| match message {
                ToCoordinator::Lost(child, how) => Some((*child, how.clone())),
                _ => None,
            });
            lost.is_some() || channels.iter().all(Channel::has_message)
        })?;
        let (mut hellos, ms) = (vec![first], limit.as_millis());
        for (child, channel) in self.channels.iter_mut().enumerate().skip(1) {
            let (host, mut rest) = (self.subtree.child(child).first, &channel.input[..]);
            let hello = match (next_message(&mut rest).map(Reply::read), &lost) {
                (Some(Some(Reply::Hello(hello))), _) => {
                    hello.and_then(|it| self.child_config.check(it))
                }
                (Some(_), _) => Err(error!(Internal, "its hello was garbled")),
                (None, Some((dead, how))) => {
                    let host = self.subtree.child(*dead).first;
                    return Err(error!(WorkerDied, "host {host}{how} before it was ready"));
                }
                _ => Err(error!(Timeout, "it was not ready after {ms} ms (`init_timeout_ms`)")),
            };
            hellos.push(hello.map_err(|why| why.within(format_args!("host {host}")))?);
            channel.input.drain(..channel.input.len() - rest.len());
        }
        Ok(hellos)
    }

    /// Tells the children to stop, with `why`, and waits a moment for that message to be sent.
    pub(super) fn tell_to_stop(&mut self, why: Result<()>) {
        if !std::mem::replace(&mut self.is_told_to_stop, true) {
            let stop = Command::Stop(why);
            self.channels[1..].iter_mut().for_each(|channel| stop.write(&mut channel.out));
            let _ = self.exchange_for(LAST_MESSAGE, is_sent);
        }
    }

    /// Ends all use of MPI, as a rank is lost.
    pub(super) fn abandon(&mut self, why: Result<()>) {
        self.tell_to_stop(why);
        self.link = Box::new(RingLink::to_children(&[]));
        self.child_config.session.take().inspect(|session| session.abandon());
    }
}

impl Drop for ChildGroup {
    fn drop(&mut self) {
        self.tell_to_stop(Ok(()));
        let limit = self.child_config.time_to_stop();
        if let Some(launcher) = self.launcher.take() {
            launcher.finish(Duration::from_nanos(limit));
            self.shared.inbox.retain(|message| !matches!(message, ToCoordinator::Lost(..)));
        } else if let Some(session) = self.child_config.session.clone() {
            let has_left = |channel: &Channel| {
                let mut rest = &channel.input[..];
                let last = std::iter::from_fn(|| next_message(&mut rest)).last();
                matches!(last.and_then(Reply::read), Some(Reply::Bye))
            };
            let have_left = self.exchange_for(limit, |link, channels| {
                is_sent(link, channels) && channels.iter().all(has_left)
            });
            if !have_left.unwrap_or(false) {
                log::error!("not all ranks have left, so MPI will not be finalised");
                session.abandon();
            }
        }
    }
}

impl ChildConfig {
    /// Refuses a child that does not run the program that this process does.
    pub(super) fn check(&self, hello: Hello) -> Result<Hello> {
        let name = &hello.name;
        let differing =
            self.callable_hashes().zip(&hello.callables).position(|(ours, &theirs)| ours != theirs);
        if let Some((id, ours)) =
            differing.and_then(|id| Some((id, self.registrations.names().nth(id)?)))
        {
            return Err(error!(
                InvalidArgument,
                "on {name}, callable {id} is not {ours:?}; all ranks register the same, in the same order"
            ));
        }
        let (theirs, ours) = (hello.callables.len(), self.registrations.names().count());
        ensure!(
            theirs == ours,
            "on {name}, {theirs} callables are registered, not {ours}; all ranks register the same"
        );
        Ok(hello)
    }
}

impl Coordinator {
    /// Starts the children of `subtree`, and returns when all are ready.
    pub(super) fn start(
        engine: &Arc<Engine>,
        shared: &Arc<Shared>,
        child_config: ChildConfig,
        subtree: Subtree,
        mut mapping: SharedMapping,
    ) -> Result<Self> {
        let (first, own) = (subtree.child(0), mapping.take(subtree.child(0)));
        let mut group = ChildGroup::start(child_config, shared, subtree, mapping)?;
        let mut handshake = || -> Result<(Worker, Option<Mover>, Vec<Hello>)> {
            let child_config = &group.child_config;
            let worker = child_config.start_worker(first, own.clone());
            let worker = worker.map_err(|why| match first.level {
                3 => why.within(format_args!("host {}", first.first)),
                _ => why,
            })?;
            let mover = |session| Mover::new(session, subtree.tags()[1], None);
            let mover = child_config.session.as_ref().map(mover).transpose()?;
            let hello = child_config.hello(&worker, usize::MAX)?;
            Ok((worker, mover, group.collect_hellos(hello)?))
        };
        let (worker, mover, hellos) = match handshake() {
            Ok(parts) => parts,
            Err(why) if why.kind() == crate::ErrorKind::Timeout && group.launcher.is_none() => {
                group.abandon(Err(why.clone()));
                return Err(why);
            }
            Err(why) => {
                group.launcher.iter().for_each(|launcher| {
                    (1..subtree.width()).for_each(|child| launcher.kill(child))
                });
                group.tell_to_stop(Err(why.clone()));
                return Err(why);
            }
        };
        let hosts: Vec<_> = hellos.iter().flat_map(|hello| hello.workers.iter().copied()).collect();
        let least = |kind| hosts.iter().map(|host| host[kind]).filter(|&count| count != 0).min();
        let least = std::array::from_fn(|kind| least(kind).unwrap_or(0));
        let _ = shared.workers.set((least, hosts));
        let mirror_bytes = hellos.iter().map(|hello| hello.mirror_bytes).min().unwrap_or(0);
        let copies = mover
            .is_some()
            .then(|| Copies::new(subtree, mirror_bytes, hellos.iter().map(|it| it.copy_bytes)));
        let agent = Agent::new(worker, first, 0, mover, shared.inbox.waiters.clone());
        let scheduler = Scheduler::new(engine, subtree, &hellos, copies);
        Ok(Self::new(engine.clone(), group, agent, scheduler, hellos))
    }
}
