//! The life of a child that has a process of its own: it starts its worker, says hello, and does
//! what it is told until it is told to stop.

use std::hash::BuildHasher;
use std::slice;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::Kin;
use super::agent::Agent;
use super::estate::Estate;
use super::link::{Doorbell, Line, Link, Vigil};
use super::mover::Mover;
use super::parcels::Parcels;
use super::pipes::{Duct, Pipes};
use super::ranks::Ranks;
use super::results::RankResults;
use super::tree::Branch;
use super::wire::{Hello, Reply};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::os::{self, Region};
use crate::spin::Backoff;
use crate::{Engine, Result};

impl Kin {
    pub(super) fn hello(&self, worker: &Engine, mirror_bytes: usize) -> Result<Hello> {
        Ok(Hello {
            name: os::host_name(),
            callables: self.callable_hashes().collect(),
            workers: worker.workers_by_host(),
            mirror_bytes,
            copy_bytes: self.config.copy_bytes.unwrap_or_else(|| os::default_region_bytes() / 2),
        })
    }

    pub(super) fn callable_hashes(&self) -> impl Iterator<Item = u64> {
        self.heritage.names().map(|name| FxBuildHasher.hash_one(name))
    }

    /// How long a child may take to end, its own children included.
    pub(super) fn time_to_stop(&self) -> u64 {
        clock::nanos(self.config.grace)
            .saturating_add(1000 * MS)
            .saturating_mul(3 * (self.config.level as u64 - 2))
    }
}

struct Servant<'a> {
    kin: &'a Kin,
    link: Box<dyn Link>,
    line: Line,
    bell: Doorbell,
    /// The host of the worker above.
    above: u32,
}

/// Serves the worker `parent` on another rank.
pub(super) fn as_rank(
    kin: &Kin,
    (branch, parent): (Branch, Branch),
    estate: Estate,
    mirror: Region,
) -> Result<()> {
    let (session, [messages, data]) =
        (kin.session.as_ref().expect("a rank has a session"), parent.tags());
    let serve = || {
        let link = Box::new(Ranks::new(session, messages, [parent.first].into_iter())?);
        let mover = Mover::new(session, data, Some(mirror.clone()))?;
        let servant = Servant {
            kin,
            link,
            line: Line::default(),
            bell: Doorbell::new()?,
            above: parent.first,
        };
        servant.live(branch, estate, Some((mover, mirror)))
    };
    // The inner error is a refusal, after which all ranks have left in good order.
    serve().inspect_err(|_| session.abandon())?
}

/// Serves the worker that this process was forked from, whose leader sleeps on `leaders_bell`.
pub(super) fn as_process(
    kin: &Kin,
    branch: Branch,
    estate: Estate,
    duct: Duct,
    leaders_bell: Doorbell,
) -> Result<()> {
    let name = std::ffi::CString::new(format!("dw-host-{}", branch.first)).unwrap_or_default();
    let _ = nix::sys::prctl::set_name(&name);
    let (bell, link) = (duct.childs_bell.clone(), Box::new(Pipes::to_parent(duct, leaders_bell)));
    Servant { kin, link, line: Line::default(), bell, above: 0 }.live(branch, estate, None)?
}

impl Servant<'_> {
    fn live(
        mut self,
        branch: Branch,
        estate: Estate,
        copies: Option<(Mover, Region)>,
    ) -> Result<Result<()>> {
        let (mover, mirror) = copies.unzip();
        let (base, mirror_bytes) =
            mirror.map_or((0, 0), |it| (it.start().expose_provenance(), it.len()));
        let raised = self
            .kin
            .raise(branch, estate)
            .and_then(|worker| Ok((self.kin.hello(&worker, mirror_bytes)?, worker)));
        Reply::Hello(raised.as_ref().map(|(hello, _)| hello.clone()).map_err(Clone::clone))
            .write(&mut self.line.out);
        let (outcome, was_welcome) = match raised {
            Ok((_, worker)) => {
                let courier = self.kin.heritage.courier().filter(|_| mover.is_some()).cloned();
                let results = mover.is_some().then(RankResults::default);
                let mut agent = Agent::new(worker, branch, base, mover, self.bell.clone());
                (agent.parcels, agent.results) = (Parcels::new(courier), results);
                let served = self.serve(&mut agent);
                if !matches!(served, Ok(Ok(()))) {
                    agent.abandon();
                }
                (served, agent.has_been_greeted())
            }
            Err(why) => (self.await_stop().map(|()| Err(why)), false),
        };
        // The worker has gone, and its children with it.
        match outcome {
            Ok(Err(why)) if was_welcome => {
                // The launcher may end the job when the first rank leaves, and rank 0 reports first.
                std::thread::sleep(self.kin.config.grace.max(Duration::from_secs(1)));
                Err(why)
            }
            Ok(verdict) => self.say(Reply::Bye, self.kin.time_to_stop()).map(|()| verdict),
            Err(why) => {
                let _ = self.say(Reply::Hello(Err(why.clone())), 100 * MS);
                Err(why)
            }
        }
    }

    /// How long the worker above may take to answer a hello.
    fn time_to_greet(&self) -> u64 {
        clock::nanos(self.kin.config.init_timeout).saturating_mul(3)
    }

    /// Gives what `Stop` has said.
    fn serve(&mut self, agent: &mut Agent) -> Result<Result<()>> {
        let (mut backoff, mut vigil) = (Backoff::default(), Vigil::new(self.kin));
        let mut leave_at = NEVER;
        self.line.heard = clock::now().saturating_add(self.time_to_greet());
        loop {
            let (now, lines) = (clock::now(), slice::from_mut(&mut self.line));
            if self.link.exchange(lines, now)? | agent.step(&mut lines[0], now)? {
                backoff = Backoff::default();
                continue;
            }
            if let Some(farewell) = &agent.farewell {
                leave_at = leave_at.min(now.saturating_add(self.kin.time_to_stop()));
                if farewell.is_err() || !agent.is_moving() || now >= leave_at {
                    return Ok(farewell.clone());
                }
            }
            if vigil.find_silent(lines, now).is_some() {
                let why = vigil.blame(format_args!("host {}", self.above));
                return Err(error!(WorkerDied, "{why}, or a completion callback has held it up"));
            }
            if vigil.is_beat_due(&lines[0], now) {
                agent.beat(&mut lines[0]);
                continue;
            }
            let (link, worker) = (&self.link, &agent.worker);
            self.bell.rest(
                &mut backoff,
                agent.poll(link.must_poll()),
                NEVER,
                || worker.leave(),
                || link.has_news() || agent.has_news(),
            );
        }
    }

    /// After a hello that says no, the only command that can come is `Stop`.
    fn await_stop(&mut self) -> Result<()> {
        let deadline = clock::now().saturating_add(self.time_to_greet());
        let has_come = |_: &dyn Link, lines: &mut [Line]| {
            super::link::next_message(&mut &lines[0].input[..]).is_some()
        };
        match self.bell.exchange_until(
            &mut *self.link,
            slice::from_mut(&mut self.line),
            deadline,
            has_come,
        )? {
            true => Ok(()),
            false => Err(error!(Timeout, "host {} did not answer (`init_timeout_ms`)", self.above)),
        }
    }

    fn say(&mut self, reply: Reply, limit: u64) -> Result<()> {
        reply.write(&mut self.line.out);
        let deadline = clock::now().saturating_add(limit);
        match self.bell.exchange_until(
            &mut *self.link,
            slice::from_mut(&mut self.line),
            deadline,
            super::link::is_sent,
        )? {
            true => Ok(()),
            false => Err(error!(WorkerDied, "host {} no longer listens", self.above)),
        }
    }
}
