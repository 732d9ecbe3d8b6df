//! The life of a child that has a process of its own: it starts its worker, says hello, and does
//! what it is told until it is told to stop.

use std::hash::BuildHasher;
use std::slice;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::ChildConfig;
use super::agent::Agent;
use super::link::{Channel, HeartbeatMonitor, IsDone, LAST_MESSAGE, Link, SharedWaiters, is_sent};
use super::mapping::SharedMapping;
use super::mover::Mover;
use super::ranks::MpiLink;
use super::results::RankResults;
use super::rings::{RingLink, RingPair};
use super::tree::Subtree;
use super::wire::{Hello, Reply};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::os::{self, Region};
use crate::spin::Backoff;
use crate::{Engine, Result};

impl ChildConfig {
    pub(super) fn hello(&self, worker: &Engine, mirror_bytes: usize) -> Result<Hello> {
        Ok(Hello {
            name: os::host_name(),
            callables: self.callable_hashes().collect(),
            workers: worker.executors.workers_by_host(),
            mirror_bytes,
            copy_bytes: self
                .config
                .copy_bytes
                .unwrap_or_else(|| os::default_region_bytes(false) / 2),
        })
    }

    pub(super) fn callable_hashes(&self) -> impl Iterator<Item = u64> {
        self.registrations.names().map(|name| FxBuildHasher.hash_one(name))
    }

    /// How long a child may take to end, its own children included.
    pub(super) fn time_to_stop(&self) -> u64 {
        clock::nanos(self.config.grace)
            .saturating_add(1000 * MS)
            .saturating_mul(3 * (self.config.level as u64 - 2))
    }
}

struct Server<'a> {
    child_config: &'a ChildConfig,
    link: Box<dyn Link>,
    channel: Channel,
    waiters: SharedWaiters,
    /// The host of the worker above.
    above: u32,
}

/// Serves the worker `parent` on another rank.
pub(super) fn as_rank(
    child_config: &ChildConfig,
    (subtree, parent): (Subtree, Subtree),
    mapping: SharedMapping,
    mirror: Region,
) -> Result<()> {
    let (session, [messages, data]) =
        (child_config.session.as_ref().expect("a rank has a session"), parent.tags());
    let serve = || {
        let link = Box::new(MpiLink::new(session, messages, [parent.first].into_iter())?);
        let mover = Mover::new(session, data, Some(mirror.clone()))?;
        let server = Server {
            child_config,
            link,
            channel: Channel::default(),
            waiters: SharedWaiters::new()?,
            above: parent.first,
        };
        server.run(subtree, mapping, Some((mover, mirror)))
    };
    // The outer error is a failure of the link, after which MPI cannot be finalised. The inner one
    // is a refusal, after which all ranks have left in good order.
    serve().inspect_err(|_| session.abandon())?
}

/// Serves the worker that this process was forked from, whose coordinator sleeps on `coordinator`.
pub(super) fn as_process(
    child_config: &ChildConfig,
    subtree: Subtree,
    mapping: SharedMapping,
    pair: RingPair,
    coordinator: SharedWaiters,
) -> Result<()> {
    let name = std::ffi::CString::new(format!("dw-host-{}", subtree.first)).unwrap_or_default();
    let _ = nix::sys::prctl::set_name(&name);
    let (waiters, link) = (pair.child.clone(), Box::new(RingLink::to_parent(pair, coordinator)));
    Server { child_config, link, channel: Channel::default(), waiters, above: 0 }
        .run(subtree, mapping, None)?
}

impl Server<'_> {
    fn run(
        mut self,
        subtree: Subtree,
        mapping: SharedMapping,
        copies: Option<(Mover, Region)>,
    ) -> Result<Result<()>> {
        let (mover, mirror) = copies.unzip();
        let (base, mirror_bytes) =
            mirror.map_or((0, 0), |it| (it.start().expose_provenance(), it.len()));
        let started = self
            .child_config
            .start_worker(subtree, mapping)
            .and_then(|worker| Ok((self.child_config.hello(&worker, mirror_bytes)?, worker)));
        Reply::Hello(started.as_ref().map(|(hello, _)| hello.clone()).map_err(Clone::clone))
            .write(&mut self.channel.out);
        let (outcome, was_accepted) = match started {
            Ok((_, worker)) => {
                let courier = self.child_config.registrations.courier().cloned();
                let results = mover.is_some().then(|| RankResults::new(courier));
                let mut agent = Agent::new(worker, subtree, base, mover, self.waiters.clone());
                agent.results = results;
                let served = self.serve(&mut agent);
                if !matches!(served, Ok(Ok(()))) {
                    agent.abandon();
                }
                (served, agent.is_accepted())
            }
            Err(why) => (self.await_stop().map(|()| Err(why)), false),
        };
        // The worker has gone, and its children with it.
        match outcome {
            Ok(Err(why)) if was_accepted => {
                // The MPI launcher may end the job when the first rank leaves, and rank 0 reports
                // first.
                std::thread::sleep(self.child_config.config.grace.max(Duration::from_secs(1)));
                Err(why)
            }
            Ok(status) => {
                self.send_reply(Reply::Bye, self.child_config.time_to_stop()).map(|()| status)
            }
            Err(why) => {
                let _ = self.send_reply(Reply::Hello(Err(why.clone())), LAST_MESSAGE);
                Err(why)
            }
        }
    }

    /// How long the worker above may take to answer a hello.
    fn time_to_accept(&self) -> u64 {
        clock::nanos(self.child_config.config.init_timeout).saturating_mul(3)
    }

    /// Serves until `Stop` comes, and gives the status in it.
    fn serve(&mut self, agent: &mut Agent) -> Result<Result<()>> {
        let (mut backoff, mut monitor) =
            (Backoff::default(), HeartbeatMonitor::new(self.child_config));
        let mut stop_at = NEVER;
        self.channel.received_at = clock::now().saturating_add(self.time_to_accept());
        loop {
            let (now, channels) = (clock::now(), slice::from_mut(&mut self.channel));
            if self.link.exchange(channels, now)? | agent.step(&mut channels[0], now)? {
                backoff = Backoff::default();
                continue;
            }
            if let Some(stop_status) = &agent.stop_status {
                stop_at = stop_at.min(now.saturating_add(self.child_config.time_to_stop()));
                if stop_status.is_err() || !agent.is_moving() || now >= stop_at {
                    return Ok(stop_status.clone());
                }
            }
            if monitor.find_silent(channels, now).is_some() {
                let why = monitor.silence_error(format_args!("host {}", self.above));
                return Err(error!(WorkerDied, "{why}, or a completion callback has held it up"));
            }
            if monitor.is_heartbeat_due(&channels[0], now) {
                agent.send_heartbeat(&mut channels[0]);
                continue;
            }
            let (link, worker) = (&self.link, &agent.worker);
            self.waiters.wait(
                &mut backoff,
                agent.poll(link.must_poll()),
                NEVER,
                || worker.executors.caller_sleeps(),
                || link.has_input() || agent.has_input(),
            );
        }
    }

    /// After a hello that reports an error, the only command that can come is `Stop`.
    fn await_stop(&mut self) -> Result<()> {
        match self.exchange_for(self.time_to_accept(), |_, it| it[0].has_message())? {
            true => Ok(()),
            false => Err(error!(Timeout, "host {} did not answer (`init_timeout_ms`)", self.above)),
        }
    }

    fn send_reply(&mut self, reply: Reply, limit: u64) -> Result<()> {
        reply.write(&mut self.channel.out);
        match self.exchange_for(limit, is_sent)? {
            true => Ok(()),
            false => Err(error!(WorkerDied, "host {} no longer listens", self.above)),
        }
    }

    fn exchange_for(&mut self, limit: u64, is_done: impl IsDone) -> Result<bool> {
        self.waiters.exchange_for(
            &mut *self.link,
            slice::from_mut(&mut self.channel),
            limit,
            is_done,
        )
    }
}
