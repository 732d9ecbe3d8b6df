//! Starting the children and holding them to the same program; and sending them away.

use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::copies::Copies;
use super::estate::Estate;
use super::keeper::Keeper;
use super::leader::Leader;
use super::link::{Line, Link, is_sent, next_message};
use super::mover::Mover;
use super::pipes::Pipes;
use super::placement::Board;
use super::ranks::Ranks;
use super::tree::Branch;
use super::wire::{Command, Hello, Reply};
use super::{Hub, Kin, Letter};
use crate::clock::{self, MS};
use crate::error::{ensure, error};
use crate::worker::Worker;
use crate::{Engine, Result, log};

/// The children that have processes of their own. Dropping it sends them away.
pub(super) struct Company {
    pub(super) kin: Kin,
    pub(super) hub: Arc<Hub>,
    pub(super) branch: Branch,
    pub(super) link: Box<dyn Link>,
    pub(super) keeper: Option<Keeper>,
    /// By child. The first is not on the link.
    pub(super) lines: Vec<Line>,
    /// Whether they have been told to stop.
    is_dismissed: bool,
}

impl Company {
    fn call_up(kin: Kin, hub: &Arc<Hub>, branch: Branch, mut estate: Estate) -> Result<Self> {
        let others = branch.children().skip(1);
        let (keeper, link): (_, Box<dyn Link>) = match &kin.session {
            Some(session) => {
                (None, Box::new(Ranks::new(session, branch.tags()[0], others.map(|it| it.first))?))
            }
            None if branch.width() == 1 => (None, Box::new(Pipes::to_children(&[]))),
            None => {
                let (keeper, link) =
                    Keeper::start(&kin, hub, others.map(|it| (it, estate.take(it))).collect())?;
                (Some(keeper), Box::new(link))
            }
        };
        let lines = branch.children().map(|_| Line::default()).collect();
        Ok(Self { kin, hub: hub.clone(), branch, link, keeper, lines, is_dismissed: false })
    }

    /// Exchanges until `is_done`, which gives true, or for `limit`.
    fn exchange_for(
        &mut self,
        limit: u64,
        is_done: impl FnMut(&dyn Link, &mut [Line]) -> bool,
    ) -> Result<bool> {
        let deadline = clock::now().saturating_add(limit);
        self.hub.inbox.bell.exchange_until(&mut *self.link, &mut self.lines[1..], deadline, is_done)
    }

    /// The hellos of all children, of which the `first` is known.
    fn hear_all(&mut self, first: Hello) -> Result<Vec<Hello>> {
        let (hub, limit) = (self.hub.clone(), self.kin.config.init_timeout);
        let has_spoken = |line: &Line| next_message(&mut &line.input[..]).is_some();
        let mut lost = None;
        // A child that is late itself has time to say why.
        self.exchange_for(clock::nanos(limit).saturating_add(500 * MS), |_, lines| {
            lost = hub.inbox.find(|letter| {
                if let Letter::Lost(child, how) = letter {
                    Some((*child, how.clone()))
                } else {
                    None
                }
            });
            lost.is_some() || lines.iter().all(has_spoken)
        })?;
        let mut hellos = vec![first];
        for (child, line) in self.lines.iter_mut().enumerate().skip(1) {
            let (host, mut rest) = (self.branch.child(child).first, &line.input[..]);
            let hello = match (next_message(&mut rest).map(Reply::read), &lost) {
                (Some(Some(Reply::Hello(hello))), _) => hello.and_then(|it| self.kin.check(it)),
                (Some(_), _) => Err(error!(Internal, "its hello was garbled")),
                (None, Some((dead, how))) => {
                    return Err(error!(
                        WorkerDied,
                        "host {}{how} before it was ready",
                        self.branch.child(*dead).first
                    ));
                }
                (None, None) => Err(error!(
                    Timeout,
                    "it was not ready after {} ms (`init_timeout_ms`)",
                    limit.as_millis()
                )),
            };
            hellos.push(hello.map_err(|why| why.within(format_args!("host {host}")))?);
            line.input.drain(..line.input.len() - rest.len());
        }
        Ok(hellos)
    }

    /// Tells the children to stop, with `why`, and gives that `limit` to leave.
    pub(super) fn tell_to_stop(&mut self, why: Result<()>, limit: u64) {
        if !std::mem::replace(&mut self.is_dismissed, true) {
            let stop = Command::Stop(why);
            self.lines[1..].iter_mut().for_each(|line| stop.write(&mut line.out));
            let _ = self.exchange_for(limit, is_sent);
        }
    }

    /// Ends all use of MPI, as a rank is lost.
    pub(super) fn abandon(&mut self, why: Result<()>) {
        self.tell_to_stop(why, 100 * MS);
        self.link = Box::new(Pipes::to_children(&[]));
        self.kin.session.take().inspect(|session| session.abandon());
    }
}

impl Drop for Company {
    fn drop(&mut self) {
        self.tell_to_stop(Ok(()), 100 * MS);
        let limit = self.kin.time_to_stop();
        if let Some(keeper) = self.keeper.take() {
            keeper.finish(Duration::from_nanos(limit));
            self.hub.inbox.retain(|letter| !matches!(letter, Letter::Lost(..)));
        } else if let Some(session) = self.kin.session.clone() {
            let has_left = |line: &Line| {
                let mut rest = &line.input[..];
                matches!(
                    std::iter::from_fn(|| next_message(&mut rest)).last().and_then(Reply::read),
                    Some(Reply::Bye)
                )
            };
            if !matches!(
                self.exchange_for(limit, |link, lines| is_sent(link, lines)
                    && lines.iter().all(has_left)),
                Ok(true)
            ) {
                log::error!("not all ranks have left, so MPI will not be finalised");
                session.abandon();
            }
        }
    }
}

impl Kin {
    /// Refuses a child that does not run the program that this process does.
    pub(super) fn check(&self, hello: Hello) -> Result<Hello> {
        let name = &hello.name;
        let differing =
            self.callable_hashes().zip(&hello.callables).position(|(ours, &theirs)| ours != theirs);
        if let Some((id, ours)) =
            differing.and_then(|id| Some((id, self.heritage.names().nth(id)?)))
        {
            return Err(error!(
                InvalidArgument,
                "on {name}, callable {id} is not {ours:?}; all ranks register the same, in the same order"
            ));
        }
        let (theirs, ours) = (hello.callables.len(), self.heritage.names().count());
        ensure!(
            theirs == ours,
            "on {name}, {theirs} callables are registered, not {ours}; all ranks register the same"
        );
        Ok(hello)
    }
}

impl Leader {
    /// Starts the children of `branch`, and returns when all are ready.
    pub(super) fn muster(
        engine: &Arc<Engine>,
        hub: &Arc<Hub>,
        kin: Kin,
        branch: Branch,
        mut estate: Estate,
    ) -> Result<Self> {
        let (first, own) = (branch.child(0), estate.take(branch.child(0)));
        let mut company = Company::call_up(kin, hub, branch, estate)?;
        let mut meet = || -> Result<(Worker, Option<Mover>, Vec<Hello>)> {
            let kin = &company.kin;
            let worker = kin.raise(first, own.clone());
            let worker = worker.map_err(|why| {
                if first.level == 3 {
                    why.within(format_args!("host {}", first.first))
                } else {
                    why
                }
            })?;
            let mover = kin
                .session
                .as_ref()
                .map(|it| Mover::new(it, branch.tags()[1], None))
                .transpose()?;
            let hello = kin.hello(&worker, usize::MAX)?;
            Ok((worker, mover, company.hear_all(hello)?))
        };
        let (worker, mover, hellos) = match meet() {
            Ok(met) => met,
            Err(why) if why.kind() == crate::ErrorKind::Timeout && company.keeper.is_none() => {
                company.abandon(Err(why.clone()));
                return Err(why);
            }
            Err(why) => {
                company
                    .keeper
                    .iter()
                    .for_each(|keeper| (1..branch.width()).for_each(|child| keeper.kill(child)));
                company.tell_to_stop(Err(why.clone()), 100 * MS);
                return Err(why);
            }
        };
        let hosts: Vec<_> = hellos.iter().flat_map(|hello| hello.workers.iter().copied()).collect();
        let least = |kind| hosts.iter().map(|host| host[kind]).filter(|&count| count != 0).min();
        let least = std::array::from_fn(|kind| least(kind).unwrap_or(0));
        let _ = hub.workers.set((least, hosts));
        let mirror_bytes = hellos.iter().map(|hello| hello.mirror_bytes).min().unwrap_or(0);
        let copies = mover
            .is_some()
            .then(|| Copies::new(branch, mirror_bytes, hellos.iter().map(|it| it.copy_bytes)));
        let agent = Agent::new(worker, first, 0, mover, hub.inbox.bell.clone());
        let board = Board::new(engine.clone(), branch, &hellos, copies);
        Ok(Self::new(engine.clone(), company, agent, board, hellos))
    }
}
