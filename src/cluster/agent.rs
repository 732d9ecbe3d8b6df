//! A child worker's end of the link: it turns commands into nodes of that worker's graph.
//!
//! The commands come in an order that respects the dependencies, so the child finds the
//! dependencies again from the arguments' bytes, as for any caller. A transfer is two events on its
//! bytes. The first ends when earlier tasks are done with them, and starts the transfer. The
//! second, its *gate*, keeps later tasks waiting until the transfer is over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::id_map::IdMap;
use super::link::{Channel, Inbox, SharedWaiters, next_message};
use super::mover::{Direction, Mover};
use super::results::RankResults;
use super::stats::Stats;
use super::tree::Subtree;
use super::wire::{Command, Outcome, Reply, TaskMessage};
use crate::clock::{NEVER, US};
use crate::engine::{Findings, IdleWorkers, Note, Question, Worker};
use crate::error::error;
use crate::graph::ArgList;
use crate::graph::Fault;
use crate::graph::tile::Tile;
use crate::{Arg, CallableId, Error, OnComplete, Result, Task, TaskId, WorkerType, os};

/// With this many transfers open, further commands wait.
const MOST_TRANSFERS: usize = 4096;
/// The longest sleep while a transfer is open or a command waits.
const POLL_INTERVAL: u64 = 50 * US;

/// What other threads tell the agent.
enum ToAgent {
    Ended(u64, bool),
    /// This task of a worker with hosts will not start.
    Released(TaskId),
    /// The first event of this transfer has ended, and whether it has succeeded.
    MayStart(u64, bool),
    WrittenBack(Result<()>),
    Found(u64, Question, Result<Findings>),
}

/// A node that the agent has submitted for the worker above. It is kept until it has succeeded, or
/// until `Command::Forget`.
struct Submitted {
    id: TaskId,
    /// Its worker type, and its callable in the worker above; `None` for a `Command::Touch`.
    task: Option<(WorkerType, u32)>,
    /// Why the worker would not take it. An event that fails stands in for it.
    refusal: Option<Error>,
}

pub(super) struct Agent {
    pub(super) worker: Worker,
    subtree: Subtree,
    /// Where its mirror starts; 0 if it uses the addresses of the worker above.
    base: usize,
    mover: Option<Mover>,
    submitted: IdMap<Submitted>,
    /// The remote ids of the tasks that have been cancelled, and may yet start.
    revoked: FxHashMap<TaskId, u64>,
    inbox: Arc<Inbox<ToAgent>>,
    /// For each `WriteBack`, the first transfer that it does not wait for.
    write_backs: VecDeque<u64>,
    /// The same for each cancelled task, with its remote id. It is reported as released only after the
    /// earlier transfers, which may still use its buffers.
    releases: VecDeque<(u64, u64)>,
    stats: Stats,
    /// `None` unless the worker above is on another rank.
    pub(super) results: Option<RankResults>,
    /// How many bytes at the start of the channel's input are commands that have been executed.
    executed: usize,
    /// Whether the next command cannot be executed yet.
    is_stalled: bool,
    is_accepted: bool,
    /// The status in `Stop`, once that has come.
    pub(super) stop_status: Option<Result<()>>,
    /// Scratch space, empty between calls.
    args: ArgList,
    messages: Vec<ToAgent>,
}

impl Agent {
    pub(super) fn new(
        worker: Worker,
        subtree: Subtree,
        base: usize,
        mover: Option<Mover>,
        waiters: SharedWaiters,
    ) -> Self {
        let inbox = Arc::new(Inbox::new(waiters));
        if worker.has_hosts() {
            let inbox = inbox.clone();
            let tell = move |id| inbox.put(ToAgent::Released(TaskId(id)));
            worker.executors.tell_hosts(Note::Above(Box::new(tell)));
        }
        let (submitted, revoked, write_backs, releases, args, messages) = Default::default();
        Self {
            worker,
            subtree,
            base,
            mover,
            submitted,
            revoked,
            inbox,
            write_backs,
            releases,
            stats: Stats::new(),
            results: None,
            executed: 0,
            is_stalled: false,
            is_accepted: false,
            stop_status: None,
            args,
            messages,
        }
    }

    /// Does what it can without blocking, and answers on `channel`. True if it should be called
    /// again at once.
    pub(super) fn step(&mut self, channel: &mut Channel, now: u64) -> Result<bool> {
        let mut has_progressed = self.execute_commands(channel, now)?;
        if self.stats.is_busy() {
            self.worker.attend();
        }
        has_progressed |= self.read_inbox(channel, now)?;
        if let Some(mover) = &mut self.mover {
            // Stop if a rank below is lost: the bytes that are ready to be sent may never have
            // arrived from it.
            self.worker.executors.size()?;
            has_progressed |= mover
                .advance(now, |gate| _ = self.worker.completion.complete_event(gate, Ok(())))?;
        }
        let oldest = self.mover.as_ref().map_or(u64::MAX, Mover::oldest);
        while self.write_backs.pop_front_if(|first| *first <= oldest).is_some() {
            let inbox = self.inbox.clone();
            let answer = move |result| inbox.put(ToAgent::WrittenBack(result));
            if self.worker.executors.has_copies() {
                self.worker.executors.tell_hosts(Note::WriteBack(Box::new(answer)))
            } else {
                answer(Ok(()))
            }
        }
        while let Some((_, remote_id)) = self.releases.pop_front_if(|(first, _)| *first <= oldest) {
            Reply::Released(remote_id).write(&mut channel.out);
        }
        if !channel.out.is_empty() && has_progressed {
            self.send_heartbeat(channel);
        }
        if !has_progressed && self.mover.as_ref().is_some_and(|mover| mover.is_streaming(now)) {
            std::thread::yield_now();
            return Ok(true);
        }
        Ok(has_progressed)
    }

    pub(super) fn send_heartbeat(&mut self, channel: &mut Channel) {
        let now = crate::clock::now();
        Reply::Heartbeat(now, self.stats.task_interval(now)).write(&mut channel.out);
        channel.heartbeat_at = now;
    }

    pub(super) fn has_input(&self) -> bool {
        !self.inbox.is_empty()
    }

    pub(super) fn is_moving(&self) -> bool {
        self.mover.as_ref().is_some_and(|mover| mover.len() != 0)
    }

    /// Whether the worker above has accepted its hello, which any command but `Stop` shows.
    pub(super) fn is_accepted(&self) -> bool {
        self.is_accepted
    }

    /// How long it may sleep if nobody wakes it; `None` for ever.
    pub(super) fn poll(&self, link_must_poll: bool) -> Option<u64> {
        if self.is_stalled || self.is_moving() {
            Some(POLL_INTERVAL)
        } else {
            link_must_poll.then_some(NEVER)
        }
    }

    /// Gives up all transfers, now and from now on, and cancels every task.
    pub(super) fn abandon(&mut self) {
        let gates = self.mover.take().map(Mover::abandon).unwrap_or_default();
        self.submitted.iter().for_each(|(_, node)| _ = self.worker.completion.revoke(node.id));
        gates.into_iter().for_each(|gate| _ = self.worker.completion.complete_event(gate, Ok(())));
    }

    /// Executes the commands that have come. True if there were any.
    fn execute_commands(&mut self, channel: &mut Channel, now: u64) -> Result<bool> {
        if channel.input.is_empty() {
            return Ok(false);
        }
        let (mut args, mut rest) =
            (std::mem::take(&mut self.args), &channel.input[self.executed..]);
        self.is_stalled = false;
        while self.stop_status.is_none() && !self.is_stalled {
            let mut after = rest;
            let Some(body) = next_message(&mut after) else { break };
            let command = Command::read(body, self.base, &mut args);
            let command = command.ok_or_else(|| error!(Internal, "a command was garbled"))?;
            self.is_accepted |= !matches!(command, Command::Stop(_));
            let is_full = self.mover.as_ref().is_some_and(|mover| mover.len() >= MOST_TRANSFERS);
            match command {
                _ if is_full => self.is_stalled = true,
                Command::Stop(why) => self.stop_status = Some(why),
                Command::Heartbeat(sent) => self.stats.note_delay(channel.received_at, sent),
                Command::Run(message) => self.run(message, now)?,
                Command::Input(data) => {
                    self.results.iter_mut().for_each(|it| it.take_input(&self.worker, data))
                }
                Command::Touch(remote_id, args) => {
                    let id = self.touch(args, Some(self.on_end(remote_id)), Ok(()))?;
                    self.submitted.insert(remote_id, Submitted { id, task: None, refusal: None });
                }
                Command::Cancel(remote_id) => {
                    match self.submitted.get(remote_id).map(|node| node.id) {
                        Some(id) if self.worker.completion.revoke(id) => {
                            self.releases.push_back((self.next_transfer(), remote_id))
                        }
                        Some(id) => _ = self.revoked.insert(id, remote_id),
                        None => {}
                    }
                }
                Command::TakeBack(remote_ids) => {
                    let tasks = remote_ids
                        .iter()
                        .filter_map(|&remote_id| Some(self.submitted.get(remote_id)?.id));
                    match self.worker.has_hosts() {
                        true => self.worker.executors.tell_hosts(Note::Withdraw(tasks.collect())),
                        false => self.worker.completion.withdraw(tasks),
                    }
                }
                // The task's callback has been called, so if it has not ended yet it will in a
                // moment, and the command is tried again.
                Command::Forget(remote_id) => {
                    match self
                        .submitted
                        .get(remote_id)
                        .is_none_or(|node| self.worker.forgive(node.id))
                    {
                        true => _ = self.remove_submitted(remote_id),
                        false => self.is_stalled = true,
                    }
                }
                Command::Send(peer, tile) => self.transfer(Direction::To(peer), tile)?,
                Command::Receive(peer, tile) => self.transfer(Direction::From(peer), tile)?,
                Command::Discard(tile) => self.transfer(Direction::Discard, tile)?,
                Command::Clear(tile) => self.clear(tile)?,
                Command::WriteBack => self.write_backs.push_back(self.next_transfer()),
                Command::Reside(range, residence) if self.worker.executors.has_copies() => {
                    self.worker.executors.tell_hosts(Note::Reside(range, residence));
                }
                Command::Reside(..) => {}
                Command::Ask(serial, question) => {
                    let inbox = self.inbox.clone();
                    let answer = move |found| inbox.put(ToAgent::Found(serial, question, found));
                    match self.worker.has_hosts() {
                        true => self
                            .worker
                            .executors
                            .tell_hosts(Note::Survey(question, Box::new(answer))),
                        false => answer(Ok(Findings::default())),
                    }
                }
                Command::Plugin(symbol) => {
                    let function = symbol.load();
                    // If its table is full, the tasks of this plug-in fail in its children.
                    _ = self.worker.registry.add_shared_plugin(symbol, function);
                }
                Command::StartTrace(most) => self.stats.start_trace(&self.worker, most),
            }
            if !self.is_stalled {
                rest = after;
            }
        }
        let before = std::mem::replace(&mut self.executed, channel.input.len() - rest.len());
        let has_progressed = self.executed != before;
        // Remove executed commands only once they are half of the buffer, so that a long backlog is
        // not copied again and again.
        if self.executed >= rest.len() {
            channel.input.drain(..std::mem::take(&mut self.executed));
        }
        self.args = args;
        self.worker.attend();
        Ok(has_progressed)
    }

    fn next_transfer(&self) -> u64 {
        self.mover.as_ref().map_or(0, |mover| mover.serial)
    }

    fn remove_submitted(&mut self, remote_id: u64) -> Option<Submitted> {
        let node = self.submitted.remove(remote_id)?;
        if !self.revoked.is_empty() {
            self.revoked.remove(&node.id);
        }
        Some(node)
    }

    fn on_end(&self, remote_id: u64) -> OnComplete {
        let inbox = self.inbox.clone();
        OnComplete::new(move |_, outcome| inbox.put(ToAgent::Ended(remote_id, outcome.is_ok())))
    }

    fn event(&mut self, args: &[Arg], on_complete: Option<OnComplete>) -> Result<TaskId> {
        let event = Task {
            args: args.into(),
            on_complete,
            is_relayed: true,
            has_cells: true,
            ..Task::default()
        };
        self.worker.submitter.submit_event(event).inspect(|&id| self.stats.hide(&self.worker, id))
    }

    /// Adds an event that ends with `outcome` as soon as `args` may be used in this process.
    fn touch(
        &mut self,
        args: &[Arg],
        on_complete: Option<OnComplete>,
        outcome: Result<(), &str>,
    ) -> Result<TaskId> {
        // It is refused only if the event has been cancelled already.
        self.event(args, on_complete)
            .inspect(|&id| _ = self.worker.completion.complete_event(id, outcome))
    }

    fn run(&mut self, message: TaskMessage<'_>, now: u64) -> Result<()> {
        let localized = self.results.as_mut().map_or(Ok(None), |it| it.localize(&message));
        let local = localized.as_ref().ok().and_then(Option::as_ref);
        let TaskMessage { remote_id, callable, options, is_traced, args, params } = message;
        match (self.worker.tracer(), is_traced) {
            (tracer, true) if !tracer.is_on() => tracer.resume(),
            (tracer, false) if tracer.is_on() => tracer.stop(),
            _ => {}
        }
        // An orchestration runs in this process, so its bytes must first be fetched from the hosts
        // below.
        let is_fetched = options.target == WorkerType::Dist && self.worker.executors.has_copies();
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
            is_streamed: options.is_streamed,
            worker_index: options.pin,
            priority: options.priority,
            timeout: (options.timeout != 0).then(|| Duration::from_nanos(options.timeout)),
            on_complete: Some(self.on_end(remote_id)),
            host: options.host.filter(|_| options.target != WorkerType::Dist).map(u32::from),
            is_relayed: true,
            ..Task::default()
        };
        // SAFETY: the memory is the mirror, or what the submitter above keeps valid until the task
        // is answered.
        let submit = |_| unsafe { self.worker.submit_relayed_task(task) };
        let (id, refusal) = match localized.as_ref().map_err(Error::clone).and_then(submit) {
            Ok(id) => (id, None),
            Err(why) => (self.touch(args, Some(self.on_end(remote_id)), Err(""))?, Some(why)),
        };
        self.stats.begin(now);
        self.submitted.insert(
            remote_id,
            Submitted { id, task: Some((options.target, callable[1])), refusal },
        );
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
        let order_only = ArgList::of_tile(&tile, false, true);
        self.touch(&[order_only[0].as_data()], Some(clear), Ok(())).map(drop)
    }

    fn transfer(&mut self, direction: Direction, tile: Tile) -> Result<()> {
        let Some(serial) = self.mover.as_ref().map(|mover| mover.serial) else { return Ok(()) };
        let (is_read, inbox) = (matches!(direction, Direction::To(_)), self.inbox.clone());
        let order_only = ArgList::of_tile(&tile, is_read, !is_read);
        let may_start = OnComplete::new(move |_, outcome| {
            inbox.put(ToAgent::MayStart(serial, outcome.is_ok()))
        });
        self.touch(&[order_only[0].as_data()], Some(may_start), Ok(()))?;
        let gate = self.event(&order_only, None)?;
        // SAFETY: the two events keep tasks off the bytes, and the worker above keeps them valid.
        self.mover.iter_mut().for_each(|mover| unsafe { mover.add(direction, tile, gate) });
        Ok(())
    }

    /// Turns what other threads have put in the inbox into replies. True if there was anything.
    fn read_inbox(&mut self, channel: &mut Channel, now: u64) -> Result<bool> {
        let mut messages = std::mem::take(&mut self.messages);
        self.inbox.take(&mut messages);
        let has_progressed = !messages.is_empty();
        for item in messages.drain(..) {
            match item {
                ToAgent::Ended(remote_id, is_ok) => {
                    self.results.iter_mut().for_each(|results| results.send(remote_id, channel));
                    Reply::Done(remote_id, self.outcome(remote_id, is_ok, now))
                        .write(&mut channel.out)
                }
                ToAgent::Released(id) => {
                    let first = self.next_transfer();
                    self.releases
                        .extend(self.revoked.remove(&id).map(|remote_id| (first, remote_id)));
                }
                ToAgent::MayStart(_, false) if self.mover.is_some() => {
                    // If a rank below is lost, that is the cause.
                    self.worker.executors.size()?;
                    return Err(error!(Internal, "the bytes of a transfer could not be had"));
                }
                ToAgent::MayStart(serial, _) => {
                    let mover = self.mover.iter_mut();
                    mover.for_each(|mover| {
                        mover.allow_start(serial, |gate| {
                            _ = self.worker.completion.complete_event(gate, Ok(()))
                        })
                    });
                }
                ToAgent::WrittenBack(result) => Reply::WrittenBack(result).write(&mut channel.out),
                ToAgent::Found(serial, question, found) => {
                    let found = found.map(|found| self.add_findings(question, found));
                    Reply::Answer(serial, self.stats.min_delay, found).write(&mut channel.out);
                }
            }
        }
        self.messages = messages;
        Ok(has_progressed)
    }

    fn outcome(&mut self, remote_id: u64, is_ok: bool, now: u64) -> Outcome {
        let Submitted { id, task, refusal } = match is_ok {
            true => self.remove_submitted(remote_id),
            false => self
                .submitted
                .get_mut(remote_id)
                .map(|node| Submitted { refusal: node.refusal.take(), ..*node }),
        }
        .expect("a node is kept until its end has been reported");
        // If the task was passed on to a host below, the error already names that host.
        let is_here =
            task.is_some_and(|(target, _)| target == WorkerType::Dist || !self.worker.has_hosts());
        let failed = |kind, text: String| {
            let place =
                is_here.then(|| format!("on host {} ({}) ", self.subtree.first, os::host_name()));
            Outcome::Failed(Error::new(kind, place.unwrap_or_default() + &text))
        };
        let outcome = match (refusal, (!is_ok).then(|| self.worker.fault_of(id)).flatten()) {
            (_, Some(Fault::Upstream(_))) => Outcome::Returned,
            (Some(why), _) => failed(why.kind(), format!("was refused: {why}")),
            (_, Some(fault)) => failed(fault.kind(), fault.to_string()),
            (None, None) => Outcome::Succeeded,
        };
        if let Some((_, callable)) = task {
            let ran = (!matches!(outcome, Outcome::Returned)).then_some((remote_id, callable));
            self.stats.end(id, ran, is_here, now);
        }
        outcome
    }

    /// Adds what this worker knows to what the hosts below it have `found`.
    fn add_findings(&self, question: Question, mut found: Findings) -> Findings {
        let first = self.subtree.first;
        if question == Question::Idle {
            // Orchestrations run on this worker's own threads, and other tasks on its hosts.
            let (mut own, dist) = (self.worker.executors.idle_workers(), WorkerType::Dist as usize);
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
            found.traces.extend(self.worker.inspector.own_trace());
            let unfinished = self
                .submitted
                .iter()
                .filter_map(|(remote_id, node)| Some((node.id, (remote_id, node.task?.1))));
            let local = self.worker.registry.local_names();
            self.stats.rename(&mut found.traces, unfinished, self.subtree, &local);
            return found;
        }
        if !self.worker.has_hosts() {
            found.hosts.push((first, self.worker.inspector.own_info()));
        }
        for (_, info) in found.hosts.iter_mut().filter(|(host, _)| *host == first) {
            info.tasks += self.stats.tasks;
            info.bytes_sent += self.mover.as_ref().map_or(0, |mover| mover.bytes_sent);
            info.bytes_received += self.mover.as_ref().map_or(0, |mover| mover.bytes_received);
        }
        found
    }
}
