//! A child worker's end of the link: it turns commands into nodes of that worker's graph.
//!
//! The commands come in an order that respects the dependencies, so the child finds what has to
//! wait from the bytes, as for any caller. A transfer is two events on its bytes: it starts when the
//! first has ended, and holds the second open until it is over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::link::{Doorbell, Line, Pigeonhole, next_message};
use super::mover::{Mover, Way};
use super::parcels::Parcels;
use super::results::RankResults;
use super::tally::Tally;
use super::tickets::Tickets;
use super::tree::Branch;
use super::wire::{Command, Order, Outcome, Reply};
use crate::clock::{NEVER, US};
use crate::error::error;
use crate::graph::Fault;
use crate::graph::tile::Tile;
use crate::result_cell::Output;
use crate::worker::{Findings, IdleWorkers, Note, Question, Worker};
use crate::{Arg, CallableId, Error, OnComplete, Result, Task, TaskId, WorkerType, os};

/// With this many transfers open, further commands wait.
const MOST_TRANSFERS: usize = 4096;
/// The longest sleep while a transfer is open or a command waits.
const BRISK: u64 = 50 * US;

/// What other threads tell the agent.
enum News {
    Ended(u64, bool),
    /// This task of a worker with hosts will not start.
    Released(TaskId),
    /// The first event of this transfer has ended, and whether well.
    Cleared(u64, bool),
    Settled(Result<()>),
    Found(u64, Question, Result<Findings>),
}

/// It is kept until it has succeeded or been forgotten.
struct Job {
    id: TaskId,
    /// Unless it only touches bytes: its type, and its callable in the worker above.
    task: Option<(WorkerType, u32)>,
    /// Why the worker would not take it. An event that fails stands in for it.
    refusal: Option<Error>,
}

pub(super) struct Agent {
    pub(super) worker: Worker,
    branch: Branch,
    /// Where its mirror starts; 0 if it uses the addresses of the worker above.
    base: usize,
    mover: Option<Mover>,
    jobs: Tickets<Job>,
    /// The tickets of the jobs that have been cancelled, and may yet start.
    revoked: FxHashMap<TaskId, u64>,
    pigeonhole: Arc<Pigeonhole<News>>,
    /// For each `Settle`, the first transfer that it does not wait for.
    settlements: VecDeque<u64>,
    /// The same for each cancelled job, whose buffers a transfer may still use; with its ticket.
    releases: VecDeque<(u64, u64)>,
    tally: Tally,
    /// Idle unless the worker above is on another rank.
    pub(super) parcels: Parcels,
    /// `None` unless the worker above is on another rank.
    pub(super) results: Option<RankResults>,
    /// How much of the line's input has been obeyed, and is still there.
    obeyed: usize,
    is_held_up: bool,
    has_been_greeted: bool,
    /// What `Stop` has said.
    pub(super) farewell: Option<Result<()>>,
    /// Room that is empty between calls.
    args: Vec<Arg>,
    news: Vec<News>,
}

impl Agent {
    pub(super) fn new(
        worker: Worker,
        branch: Branch,
        base: usize,
        mover: Option<Mover>,
        bell: Doorbell,
    ) -> Self {
        let pigeonhole = Arc::new(Pigeonhole::new(bell));
        if worker.has_hosts() {
            let pigeonhole = pigeonhole.clone();
            let tell = move |id| pigeonhole.put(News::Released(TaskId(id)));
            worker.tell_hosts(Note::Above(Box::new(tell)));
        }
        let (jobs, revoked, settlements, releases, tally, args, news) = Default::default();
        Self {
            worker,
            branch,
            base,
            mover,
            jobs,
            revoked,
            pigeonhole,
            settlements,
            releases,
            tally,
            parcels: Parcels::default(),
            results: None,
            obeyed: 0,
            is_held_up: false,
            has_been_greeted: false,
            farewell: None,
            args,
            news,
        }
    }

    /// Does what it can without blocking, and answers on `line`. True if it should be called again at
    /// once.
    pub(super) fn step(&mut self, line: &mut Line, now: u64) -> Result<bool> {
        let mut has_moved = self.obey(line, now)?;
        if self.tally.is_busy() {
            self.worker.attend();
        }
        has_moved |= self.hear(line, now)?;
        if let Some(mover) = &mut self.mover {
            // If a rank below is lost, what has been cleared for sending is not there.
            self.worker.size()?;
            has_moved |= mover.advance(now, |gate| _ = self.worker.complete_event(gate, Ok(())))?;
        }
        let oldest = self.mover.as_ref().map_or(u64::MAX, Mover::oldest);
        while self.settlements.pop_front_if(|first| *first <= oldest).is_some() {
            let pigeonhole = self.pigeonhole.clone();
            let answer = move |result| pigeonhole.put(News::Settled(result));
            if self.worker.has_copies() {
                self.worker.tell_hosts(Note::Settle(Box::new(answer)))
            } else {
                answer(Ok(()))
            }
        }
        while let Some((_, ticket)) = self.releases.pop_front_if(|(first, _)| *first <= oldest) {
            Reply::Released(ticket).write(&mut line.out);
        }
        if !line.out.is_empty() && has_moved {
            self.beat(line);
        }
        if !has_moved && self.mover.as_ref().is_some_and(|mover| mover.is_streaming(now)) {
            std::thread::yield_now();
            return Ok(true);
        }
        Ok(has_moved)
    }

    pub(super) fn beat(&mut self, line: &mut Line) {
        let now = crate::clock::now();
        Reply::Beat(now, self.tally.pace(now)).write(&mut line.out);
        line.beaten = now;
    }

    pub(super) fn has_news(&self) -> bool {
        !self.pigeonhole.is_empty()
    }

    pub(super) fn is_moving(&self) -> bool {
        self.mover.as_ref().is_some_and(|mover| mover.len() != 0)
    }

    /// Whether the worker above has said anything but no to its hello.
    pub(super) fn has_been_greeted(&self) -> bool {
        self.has_been_greeted
    }

    /// How long it may sleep if no bell rings; `None` for ever.
    pub(super) fn poll(&self, link_must_poll: bool) -> Option<u64> {
        if self.is_held_up || self.is_moving() {
            Some(BRISK)
        } else {
            link_must_poll.then_some(NEVER)
        }
    }

    /// Gives up all transfers, now and from now on, and cancels every task.
    pub(super) fn abandon(&mut self) {
        let gates = self.mover.take().map(Mover::abandon).unwrap_or_default();
        self.jobs.iter().for_each(|(_, job)| _ = self.worker.revoke(job.id));
        gates.into_iter().for_each(|gate| _ = self.worker.complete_event(gate, Ok(())));
    }

    fn obey(&mut self, line: &mut Line, now: u64) -> Result<bool> {
        if line.input.is_empty() {
            return Ok(false);
        }
        let (mut args, mut rest) = (std::mem::take(&mut self.args), &line.input[self.obeyed..]);
        self.is_held_up = false;
        while self.farewell.is_none() && !self.is_held_up {
            let mut after = rest;
            let Some(body) = next_message(&mut after) else { break };
            let command = Command::read(body, self.base, &mut args);
            let command = command.ok_or_else(|| error!(Internal, "a command was garbled"))?;
            self.has_been_greeted |= !matches!(command, Command::Stop(_));
            let is_full = self.mover.as_ref().is_some_and(|mover| mover.len() >= MOST_TRANSFERS);
            match command {
                _ if is_full => self.is_held_up = true,
                Command::Stop(why) => self.farewell = Some(why),
                Command::Beat(sent) => self.tally.note_lag(line.heard, sent),
                Command::Run(order) => self.run(order, now)?,
                Command::Input(data) => {
                    self.results.iter_mut().for_each(|it| it.take_input(&self.worker, data))
                }
                Command::Touch(ticket, args) => {
                    let id = self.touch(args, Some(self.on_end(ticket)), Ok(()))?;
                    self.jobs.insert(ticket, Job { id, task: None, refusal: None });
                }
                Command::Cancel(ticket) => match self.jobs.get(ticket).map(|job| job.id) {
                    Some(id) if self.worker.revoke(id) => {
                        self.releases.push_back((self.next_transfer(), ticket))
                    }
                    Some(id) => _ = self.revoked.insert(id, ticket),
                    None => {}
                },
                Command::Recall(tickets) => {
                    let tasks =
                        tickets.iter().filter_map(|&ticket| Some(self.jobs.get(ticket)?.id));
                    match self.worker.has_hosts() {
                        true => self.worker.tell_hosts(Note::Withdraw(tasks.collect())),
                        false => self.worker.withdraw(tasks),
                    }
                }
                // Its callback has been called, so its end is a moment away.
                Command::Forget(ticket) => {
                    match self.jobs.get(ticket).is_none_or(|job| self.worker.forgive(job.id)) {
                        true => _ = self.dismiss(ticket),
                        false => self.is_held_up = true,
                    }
                }
                Command::Send(peer, tile) => self.transfer(Way::To(peer), tile)?,
                Command::Receive(peer, tile) => self.transfer(Way::From(peer), tile)?,
                Command::Discard(tile) => self.transfer(Way::Away, tile)?,
                Command::Clear(tile) => self.clear(tile)?,
                Command::Settle => self.settlements.push_back(self.next_transfer()),
                Command::Reside(range, residence) if self.worker.has_copies() => {
                    self.worker.tell_hosts(Note::Reside(range, residence));
                }
                Command::Reside(..) => {}
                Command::Ask(serial, question) => {
                    let pigeonhole = self.pigeonhole.clone();
                    let answer = move |found| pigeonhole.put(News::Found(serial, question, found));
                    match self.worker.has_hosts() {
                        true => self.worker.tell_hosts(Note::Survey(question, Box::new(answer))),
                        false => answer(Ok(Findings::default())),
                    }
                }
                Command::StartTrace(most) => self.tally.start_trace(&self.worker, most),
            }
            if !self.is_held_up {
                rest = after;
            }
        }
        let before = std::mem::replace(&mut self.obeyed, line.input.len() - rest.len());
        let has_moved = self.obeyed != before;
        // A long backlog is not moved for every few commands.
        if self.obeyed >= rest.len() {
            line.input.drain(..std::mem::take(&mut self.obeyed));
        }
        self.args = args;
        self.worker.attend();
        Ok(has_moved)
    }

    fn next_transfer(&self) -> u64 {
        self.mover.as_ref().map_or(0, |mover| mover.serial)
    }

    fn dismiss(&mut self, ticket: u64) -> Option<Job> {
        let job = self.jobs.remove(ticket)?;
        if !self.revoked.is_empty() {
            self.revoked.remove(&job.id);
        }
        Some(job)
    }

    fn on_end(&self, ticket: u64) -> OnComplete {
        let pigeonhole = self.pigeonhole.clone();
        OnComplete::new(move |_, outcome| pigeonhole.put(News::Ended(ticket, outcome.is_ok())))
    }

    fn event(&mut self, args: &[Arg], on_complete: Option<OnComplete>) -> Result<TaskId> {
        let event = Task {
            args: args.into(),
            on_complete,
            is_relayed: true,
            has_cells: true,
            ..Task::default()
        };
        self.worker.submit_event(event).inspect(|&id| self.tally.hide(&self.worker, id))
    }

    /// Adds an event that ends with `outcome` as soon as `args` may be used in this process.
    fn touch(
        &mut self,
        args: &[Arg],
        on_complete: Option<OnComplete>,
        outcome: std::result::Result<(), &str>,
    ) -> Result<TaskId> {
        // It is refused only if the event has been cancelled already.
        self.event(args, on_complete).inspect(|&id| _ = self.worker.complete_event(id, outcome))
    }

    fn run(&mut self, order: Order<'_>, now: u64) -> Result<()> {
        self.parcels.expect(&order);
        let results = self.results.as_mut().filter(|_| Output::is_among(order.args));
        let localized = results.map(|results| results.localize(&order)).transpose();
        let local = localized.as_ref().ok().and_then(Option::as_ref);
        let Order { ticket, callable, options, is_traced, args, params } = order;
        match (self.worker.tracer(), is_traced) {
            (tracer, true) if !tracer.is_on() => tracer.resume(),
            (tracer, false) if tracer.is_on() => tracer.stop(),
            _ => {}
        }
        // An orchestration runs in this process, wherever its bytes are.
        let is_fetched = options.target == WorkerType::Dist && self.worker.has_copies();
        let fetch = is_fetched.then(|| self.touch(args, None, Ok(()))).transpose()?;
        let task = Task {
            worker_type: options.target,
            callable: CallableId(callable[0] as i32),
            args: local.map_or(args, |local| &local.args).into(),
            results: local.map_or(&[], |local| &local.results),
            has_cells: local.is_none(),
            params,
            after: fetch.as_slice(),
            group_size: options.group_size,
            split_args: options.split_args,
            worker_index: options.pin,
            priority: options.priority,
            timeout: (options.timeout != 0).then(|| Duration::from_nanos(options.timeout)),
            on_complete: Some(self.on_end(ticket)),
            host: options.host.filter(|_| options.target != WorkerType::Dist).map(u32::from),
            is_relayed: true,
            ..Task::default()
        };
        // SAFETY: the memory is the mirror, or what the submitter above keeps valid until it hears.
        let submit = |_| unsafe { self.worker.submit_relayed_task(task) };
        let (id, refusal) = match localized.as_ref().map_err(Error::clone).and_then(submit) {
            Ok(id) => (id, None),
            Err(why) => (self.touch(args, Some(self.on_end(ticket)), Err(""))?, Some(why)),
        };
        self.tally.begin(now);
        self.jobs.insert(ticket, Job { id, task: Some((options.target, callable[1])), refusal });
        Ok(())
    }

    /// Makes `tile` zero, after the earlier tasks that use it and before the later ones.
    fn clear(&mut self, tile: Tile) -> Result<()> {
        let clear = OnComplete::new(move |_, outcome| {
            for run in tile.runs().take_while(|_| outcome.is_ok()) {
                let start = std::ptr::with_exposed_provenance_mut::<u8>(run.start);
                // SAFETY: the tile is in the mirror, and the event has it until its callback returns.
                unsafe { start.write_bytes(0, run.len()) };
            }
        });
        self.touch(&[Arg { flags: 0, ..tile.as_arg(false, true) }], Some(clear), Ok(())).map(drop)
    }

    fn transfer(&mut self, way: Way, tile: Tile) -> Result<()> {
        let Some(serial) = self.mover.as_ref().map(|mover| mover.serial) else { return Ok(()) };
        let (is_read, pigeonhole) = (matches!(way, Way::To(_)), self.pigeonhole.clone());
        let order_only = tile.as_arg(is_read, !is_read);
        let cleared = OnComplete::new(move |_, outcome| {
            pigeonhole.put(News::Cleared(serial, outcome.is_ok()))
        });
        self.touch(&[Arg { flags: 0, ..order_only }], Some(cleared), Ok(()))?;
        let gate = self.event(&[order_only], None)?;
        // SAFETY: the two events keep tasks off the bytes, and the worker above keeps them valid.
        self.mover.iter_mut().for_each(|mover| unsafe { mover.add(way, tile, gate) });
        Ok(())
    }

    fn hear(&mut self, line: &mut Line, now: u64) -> Result<bool> {
        let mut news = std::mem::take(&mut self.news);
        self.pigeonhole.take(&mut news);
        let has_moved = !news.is_empty();
        for item in news.drain(..) {
            match item {
                News::Ended(ticket, is_ok) => {
                    self.parcels.send(ticket, line);
                    self.results.iter_mut().for_each(|results| results.send(ticket, line));
                    Reply::Done(ticket, self.outcome(ticket, is_ok, now)).write(&mut line.out)
                }
                News::Released(id) => {
                    let first = self.next_transfer();
                    self.releases.extend(self.revoked.remove(&id).map(|ticket| (first, ticket)));
                }
                News::Cleared(_, false) if self.mover.is_some() => {
                    // If a rank below is lost, that is the cause.
                    self.worker.size()?;
                    return Err(error!(Internal, "the bytes of a transfer could not be had"));
                }
                News::Cleared(serial, _) => {
                    let mover = self.mover.iter_mut();
                    mover.for_each(|mover| {
                        mover.clear(serial, |gate| _ = self.worker.complete_event(gate, Ok(())))
                    });
                }
                News::Settled(result) => Reply::Settled(result).write(&mut line.out),
                News::Found(serial, question, found) => {
                    let found = found.map(|found| self.add_findings(question, found));
                    Reply::Answer(serial, self.tally.lag, found).write(&mut line.out);
                }
            }
        }
        self.news = news;
        Ok(has_moved)
    }

    fn outcome(&mut self, ticket: u64, is_ok: bool, now: u64) -> Outcome {
        let Job { id, task, refusal } = match is_ok {
            true => self.dismiss(ticket),
            false => {
                self.jobs.get_mut(ticket).map(|job| Job { refusal: job.refusal.take(), ..*job })
            }
        }
        .expect("a job is kept until its end has been reported");
        // A worker with hosts has named the one that it has passed the task to.
        let is_here =
            task.is_some_and(|(target, _)| target == WorkerType::Dist || !self.worker.has_hosts());
        let place = || {
            if is_here {
                format!("on host {} ({}) ", self.branch.first, os::host_name())
            } else {
                String::new()
            }
        };
        let outcome = match (refusal, (!is_ok).then(|| self.worker.fault_of(id)).flatten()) {
            (_, Some(Fault::Upstream(_))) => Outcome::Returned,
            (Some(why), _) => {
                Outcome::Failed(Error::new(why.kind(), format!("{}was refused: {why}", place())))
            }
            (_, Some(fault)) => {
                Outcome::Failed(Error::new(fault.kind(), format!("{}{fault}", place())))
            }
            (None, None) => Outcome::Succeeded,
        };
        if let Some((_, callable)) = task {
            let ran = (!matches!(outcome, Outcome::Returned)).then_some((ticket, callable));
            self.tally.end(id, ran, is_here, now);
        }
        outcome
    }

    /// Adds what this worker knows to what the hosts below it have `found`.
    fn add_findings(&self, question: Question, mut found: Findings) -> Findings {
        let first = self.branch.first;
        if question == Question::Idle {
            // Orchestrations run on this worker's own threads, and other tasks on its hosts.
            let (mut own, dist) = (self.worker.idle_workers(), WorkerType::Dist as usize);
            let is_receiving = self.mover.as_ref().is_some_and(Mover::is_receiving);
            for host in &mut found.idle {
                host.by_type[dist] = 0;
                host.is_receiving |= is_receiving;
            }
            if self.worker.has_hosts() {
                own[WorkerType::Thread as usize] = 0;
            }
            found.idle.push(IdleWorkers { by_type: own, is_receiving });
            return found;
        }
        if question == Question::Trace {
            found.traces.extend(self.worker.own_trace());
            let unfinished =
                self.jobs.iter().filter_map(|(ticket, job)| Some((job.id, (ticket, job.task?.1))));
            self.tally.rename(&mut found.traces, unfinished, self.branch);
            return found;
        }
        if !self.worker.has_hosts() {
            found.hosts.push((first, self.worker.own_info()));
        }
        for (_, info) in found.hosts.iter_mut().filter(|(host, _)| *host == first) {
            info.tasks += self.tally.tasks;
            info.bytes_sent += self.mover.as_ref().map_or(0, |mover| mover.bytes_sent);
            info.bytes_received += self.mover.as_ref().map_or(0, |mover| mover.bytes_received);
        }
        found
    }
}
