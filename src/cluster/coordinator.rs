//! The coordinator: the thread that passes a worker's ready tasks to its children, and their
//! outcomes back to the graph.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::ToCoordinator;
use super::agent::Agent;
use super::bootstrap::ChildGroup;
use super::copies::Copies;
use super::link::{Channel, HeartbeatMonitor, next_message};
use super::load::Health;
use super::rebalance::POLL;
use super::results::Unstored;
use super::scheduler::Scheduler;
use super::wire::{Command, Hello, Reply};
use crate::clock;
use crate::engine::{Findings, Note, Then};
use crate::error::error;
use crate::exec::process::Symbol;
use crate::graph::{Flag, Hold};
use crate::spin::Backoff;
use crate::{Engine, Error, Result, log};

/// A child on this machine is given up when this many replacements in a row fail to start.
const MAX_FAILED_STARTS: u32 = 5;

/// A node or a call that waits for a write-back to make the caller's buffers current.
enum Waiter {
    Node(Hold),
    Call(Then<()>),
}

/// A question that has been put to all children.
struct Survey {
    serial: u64,
    /// The children that have yet to answer.
    awaited: Vec<usize>,
    found: Result<Findings>,
    then: Then<Findings>,
}

/// What is known of a child besides its work.
struct ChildInfo {
    name: String,
    /// As `Stats::min_delay`, for the heartbeats that come from the child.
    min_delay: i64,
    /// How often its process has been replaced.
    deaths: u64,
    /// How often its process has ended since one last said hello.
    failed_starts: u32,
}

pub(super) struct Coordinator {
    engine: Arc<Engine>,
    /// The agent of the first child. It is declared before `group`, and so dropped before it: the
    /// first child then shuts down while the others, already told to stop, do the same.
    pub(super) agent: Agent,
    agents_channel: Channel,
    group: ChildGroup,
    scheduler: Scheduler,
    children: Vec<ChildInfo>,
    monitor: HeartbeatMonitor,
    unstored: Unstored,
    /// It rises whenever the caller's buffers may have become stale.
    changes: u64,
    /// For each `WriteBack` that has been sent: `changes` then, and who waits for it.
    write_backs: VecDeque<(u64, Vec<Waiter>)>,
    waiters: Vec<Waiter>,
    surveys: Vec<Survey>,
    serial: u64,
    /// The `max_events` of the trace, if one has been started.
    trace: Option<Option<usize>>,
    /// What the children have been sent, for those that replace them.
    plugins: Vec<Symbol>,
    /// Once it is told to stop, it waits for its transfers until this time.
    stop_at: Option<u64>,
}

impl Coordinator {
    pub(super) fn new(
        engine: Arc<Engine>,
        group: ChildGroup,
        agent: Agent,
        scheduler: Scheduler,
        hellos: Vec<Hello>,
    ) -> Self {
        let child = |hello: Hello| ChildInfo {
            name: hello.name,
            min_delay: i64::MAX,
            deaths: 0,
            failed_starts: 0,
        };
        let (children, monitor) =
            (hellos.into_iter().map(child).collect(), HeartbeatMonitor::new(&group.child_config));
        let (agents_channel, write_backs, waiters, surveys) = Default::default();
        Self {
            engine,
            agent,
            agents_channel,
            group,
            scheduler,
            children,
            monitor,
            unstored: Unstored::default(),
            changes: 0,
            write_backs,
            waiters,
            surveys,
            serial: 0,
            trace: None,
            plugins: Vec::new(),
            stop_at: None,
        }
    }

    pub(super) fn run(mut self) {
        let (shared, mut messages, mut backoff) =
            (self.group.shared.clone(), Vec::new(), Backoff::default());
        self.group.channels.iter_mut().for_each(|channel| channel.received_at = clock::now());
        // A trace that an environment variable has started sends no note, so start the children's
        // here.
        if self.engine.tracer().is_on() {
            self.take_note(Note::StartTrace(None), 0);
        }
        let time_to_stop = self.group.child_config.time_to_stop();
        loop {
            let now = clock::now();
            let mut has_progressed = self.exchange(now).unwrap_or_else(|why| self.give_up(why));
            self.scheduler.outcomes.flush();
            shared.inbox.take(&mut messages);
            has_progressed |= !messages.is_empty();
            for message in messages.drain(..) {
                match message {
                    ToCoordinator::Note(note) => self.take_note(note, now),
                    ToCoordinator::Lost(child, how) => self.replace(child, &how, now),
                    ToCoordinator::Stop => self.stop_at = Some(now.saturating_add(time_to_stop)),
                }
            }
            let deadline = self.scheduler.dispatch(&mut self.group.turn(now));
            has_progressed |= self.start_write_back(now)
                | self.scheduler.outcomes.flush()
                | self.send_heartbeats(now);
            if self.stop_at.is_some_and(|at| !self.agent.is_moving() || now >= at) {
                return self.group.tell_to_stop(Ok(()));
            }
            if has_progressed {
                backoff = Backoff::default();
                continue;
            }
            let (link, agent) = (&self.group.link, &self.agent);
            let has_input = || !shared.inbox.is_empty() || agent.has_input() || link.has_input();
            let (poll, leave) =
                (agent.poll(link.must_poll()), || agent.worker.executors.caller_sleeps());
            shared.inbox.waiters.wait(&mut backoff, poll, deadline, leave, has_input);
        }
    }

    /// Sends and receives, lets the first child's agent work, and takes in the replies.
    fn exchange(&mut self, now: u64) -> Result<bool> {
        let (first, others) =
            self.group.channels.split_first_mut().expect("there is a first child");
        let mut has_progressed = self.group.link.exchange(others, now)?;
        self.agents_channel.input.append(&mut first.out);
        has_progressed |= self.agent.step(&mut self.agents_channel, now)?;
        first.input.append(&mut self.agents_channel.out);
        for child in 0..self.children.len() {
            if !self.group.channels[child].input.is_empty() {
                self.read_replies(child, now)?;
            }
        }
        match self.monitor.find_silent(&mut self.group.channels[1..], now) {
            Some(other) => Err(self.monitor.silence_error(self.name(other + 1))),
            None => Ok(has_progressed),
        }
    }

    fn name(&self, child: usize) -> String {
        format!("host {} ({})", self.group.subtree.child(child).first, self.children[child].name)
    }

    fn read_replies(&mut self, child: usize, now: u64) -> Result<()> {
        let mut input = std::mem::take(&mut self.group.channels[child].input);
        let (mut rest, mut has_answered) = (&input[..], false);
        let mut outcome = Ok(());
        while let Some(body) = next_message(&mut rest).filter(|_| outcome.is_ok()) {
            let reply = Reply::read(body);
            has_answered |= matches!(reply, Some(Reply::Done(..) | Reply::Released(_)));
            outcome = self.take_reply(child, reply, now);
        }
        input.drain(..input.len() - rest.len());
        self.group.channels[child].input = input;
        // A child with hosts of its own may have the caller's bytes on any of them.
        let may_be_away = |it: &Copies| !it.is_clean() || self.group.subtree.level > 4;
        if has_answered && self.scheduler.copies.as_ref().is_some_and(may_be_away) {
            self.mark_stale();
        }
        match (outcome, &self.group.launcher) {
            (Err(why), Some(launcher)) if child != 0 => {
                log::error!("{why}");
                self.group.channels[child].input.clear();
                launcher.kill(child);
                Ok(())
            }
            (outcome, _) => outcome,
        }
    }

    fn take_reply(&mut self, child: usize, reply: Option<Reply>, now: u64) -> Result<()> {
        let (turn, scheduler) = (&mut self.group.turn(now), &mut self.scheduler);
        let (known, mut is_valid) = (&mut self.children[child], true);
        match reply {
            Some(Reply::Done(id, outcome)) => {
                is_valid = scheduler.answer(child, id, self.unstored.amend(id, outcome), turn)
            }
            Some(Reply::Result(id, member, data)) => {
                let sent = scheduler.in_flight.at(child, id);
                is_valid = sent.is_some_and(|it| self.unstored.store(&it.hold, member, &data));
            }
            Some(Reply::Packed(bytes)) => {
                let courier = self.group.child_config.registrations.courier();
                is_valid = courier.inspect(|it| it.unpack(&bytes)).is_some();
            }
            Some(Reply::Released(id)) => scheduler.note_released(child, id),
            Some(Reply::Heartbeat(sent, task_interval)) => {
                scheduler.children[child].task_interval = task_interval;
                let delay = turn.channels[child].received_at.wrapping_sub(sent) as i64;
                known.min_delay = known.min_delay.min(delay);
            }
            Some(Reply::WrittenBack(result)) => self.finish_write_back(result),
            Some(Reply::Answer(POLL, _, found)) => {
                scheduler.note_idle(child, &found.unwrap_or_default().idle, turn)
            }
            Some(Reply::Answer(serial, delay, found)) => {
                self.take_answer(child, serial, delay, found)
            }
            Some(Reply::Hello(Ok(_))) => {
                (scheduler.children[child].health, known.failed_starts) = (Health::Up, 0);
                self.trace.inspect(|&most| turn.send(child, Command::StartTrace(most)));
                self.plugins.iter().for_each(|it| turn.send(child, Command::Plugin(it.clone())));
            }
            Some(Reply::Hello(Err(why))) => {
                return Err(error!(WorkerDied, "{} has failed: {why}", self.name(child)));
            }
            Some(Reply::Bye) | None => is_valid = false,
        }
        let garbled = || error!(WorkerDied, "{} has sent a garbled message", self.name(child));
        is_valid.then_some(()).ok_or_else(garbled)
    }

    fn take_note(&mut self, note: Note, now: u64) {
        let (turn, scheduler) = (&mut self.group.turn(now), &mut self.scheduler);
        match note {
            Note::Ready(hold) => scheduler.admit(hold, turn),
            Note::Coming(id, predecessors) => scheduler.expect(id, predecessors, turn),
            Note::Interrupted(ids) => scheduler.interrupt(&ids, turn),
            Note::Withdraw(tasks) => scheduler.give_back(tasks, turn),
            Note::Conclude(hold) => self.waiters.push(Waiter::Node(hold)),
            Note::WriteBack(then) => self.waiters.push(Waiter::Call(then)),
            Note::Reside(bytes, residence) => {
                scheduler
                    .copies
                    .iter_mut()
                    .for_each(|it| it.set_residence(bytes.clone(), residence));
                turn.send(0, Command::Reside(bytes, residence));
                self.mark_stale();
            }
            Note::Survey(question, then) => {
                self.serial += 1;
                let (serial, found) = (self.serial, Ok(Findings::default()));
                let awaited = self.broadcast(Command::Ask(serial, question));
                match self.group.shared.broken.get() {
                    Some(why) => then(Err(why.clone())),
                    None => self.surveys.push(Survey { serial, awaited, found, then }),
                }
            }
            Note::Above(tell) => scheduler.outcomes.above = Some(tell),
            Note::Plugin(symbol) => {
                self.broadcast(Command::Plugin(symbol.clone()));
                self.plugins.push(symbol);
            }
            Note::StartTrace(most) => {
                self.trace = Some(most);
                self.children.iter_mut().for_each(|child| child.min_delay = i64::MAX);
                self.broadcast(Command::StartTrace(most));
            }
        }
    }

    /// Sends `command` to the children that are up, and gives their numbers.
    fn broadcast(&mut self, command: Command) -> Vec<usize> {
        let up = (0..self.children.len()).filter(|&child| self.scheduler.children[child].is_up());
        up.inspect(|&child| command.write(&mut self.group.channels[child].out)).collect()
    }

    /// Ends each batch of commands for a rank with a heartbeat, and sends one by itself when it is
    /// due. True if any child has new commands.
    fn send_heartbeats(&mut self, now: u64) -> bool {
        let mut has_progressed = !self.group.channels[0].out.is_empty();
        for channel in &mut self.group.channels[1..] {
            let has_batch = channel.out.len() > channel.checked_len;
            has_progressed |= has_batch;
            if self.monitor.is_enabled()
                && (has_batch || self.monitor.is_heartbeat_due(channel, now))
            {
                Command::Heartbeat(clock::now()).write(&mut channel.out);
                channel.heartbeat_at = now;
            }
            channel.checked_len = channel.out.len();
        }
        has_progressed
    }

    /// Notes that the caller's buffers may be stale. Call it before ending the node that made them
    /// so, or a wait for that node could skip the write-back.
    fn mark_stale(&mut self) {
        self.changes += 1;
        self.group.shared.is_written_back.store(false, Relaxed);
    }

    /// Starts a write-back for the waiters that have come since the last call, unless none is
    /// needed or one under way covers them. True if there were any.
    fn start_write_back(&mut self, now: u64) -> bool {
        if self.waiters.is_empty() {
            return false;
        }
        let (waiters, shared) = (std::mem::take(&mut self.waiters), &self.group.shared);
        match (self.write_backs.back_mut(), shared.broken.get().cloned()) {
            (_, Some(why)) => self.wake_waiters(waiters, &Err(why)),
            _ if shared.is_written_back.load(Relaxed) => self.wake_waiters(waiters, &Ok(())),
            (Some((changes, earlier)), _) if *changes == self.changes => earlier.extend(waiters),
            _ => {
                let turn = &mut self.group.turn(now);
                self.scheduler.copies.iter_mut().for_each(|it| it.write_back(turn));
                turn.send(0, Command::WriteBack);
                self.write_backs.push_back((self.changes, waiters));
            }
        }
        true
    }

    fn finish_write_back(&mut self, result: Result<()>) {
        let Some((changes, waiters)) = self.write_backs.pop_front() else { return };
        if changes == self.changes && result.is_ok() {
            // Release "home".
            self.group.shared.is_written_back.store(true, Release);
        }
        self.wake_waiters(waiters, &result);
    }

    fn wake_waiters(&mut self, waiters: Vec<Waiter>, result: &Result<()>) {
        for waiter in waiters {
            match (waiter, result) {
                (Waiter::Node(hold), Ok(())) => self.scheduler.outcomes.ended.push(hold),
                (Waiter::Node(hold), Err(why)) => {
                    hold.lock().set(Flag::Sealed, false);
                    self.scheduler.outcomes.lose(hold, why);
                }
                (Waiter::Call(then), _) => then(result.clone()),
            }
        }
    }

    fn take_answer(&mut self, child: usize, serial: u64, its_delay: i64, found: Result<Findings>) {
        let Some(survey) = self.surveys.iter_mut().find(|it| it.serial == serial) else { return };
        survey.awaited.retain(|&other| other != child);
        match (&mut survey.found, found) {
            (Ok(all), Ok(Findings { mut hosts, mut traces, mut idle })) => {
                let (first, known) = (self.group.subtree.child(child).first, &self.children[child]);
                for (_, info) in hosts.iter_mut().filter(|(host, _)| *host == first) {
                    info.respawned += known.deaths;
                    info.copy_bytes +=
                        self.scheduler.copies.as_ref().map_or(0, |it| it.bytes_of(child)) as u64;
                }
                // A heartbeat takes as long one way as the other, so half the difference of the two
                // delays is the offset between the clocks.
                if its_delay != i64::MAX && known.min_delay != i64::MAX {
                    traces
                        .iter_mut()
                        .for_each(|trace| trace.shift(known.min_delay / 2 - its_delay / 2));
                }
                all.hosts.append(&mut hosts);
                all.traces.append(&mut traces);
                all.idle.append(&mut idle);
            }
            (all, Err(why)) => *all = Err(why),
            (Err(_), Ok(_)) => {}
        }
        self.finish_surveys();
    }

    fn finish_surveys(&mut self) {
        self.surveys.extract_if(.., |it| it.awaited.is_empty()).for_each(|it| (it.then)(it.found));
    }

    /// Fails the tasks of `child`, whose process on this machine has ended, and starts another.
    /// `how` is the end of a sentence that begins with the child's name.
    fn replace(&mut self, child: usize, how: &Error, now: u64) {
        // Read its last replies first, so that the tasks that it finished do not fail.
        let _ = self.group.link.exchange(&mut self.group.channels[1..], now);
        let _ = self.read_replies(child, now);
        let why = error!(WorkerDied, "{}{how}", self.name(child));
        log::warn!("{why}");
        self.scheduler.fail_in_flight(|other| other == child, &why);
        // It will not answer a poll that is under way.
        self.scheduler.note_idle(child, &[], &mut self.group.turn(now));
        self.surveys.iter_mut().for_each(|survey| survey.awaited.retain(|&other| other != child));
        self.finish_surveys();
        self.group.channels[child] = Channel::default();
        self.group.link.reset(child - 1);
        let (known, launcher) = (&mut self.children[child], self.group.launcher.as_mut());
        known.failed_starts += 1;
        let is_launched = known.failed_starts <= MAX_FAILED_STARTS
            && self.stop_at.is_none()
            && launcher.is_some_and(|it| it.launch(child).is_ok());
        known.deaths += u64::from(is_launched);
        self.scheduler.children[child].health =
            if is_launched { Health::Starting } else { Health::GivenUp(why) };
    }

    /// Fails every task, now and from now on, because a rank is lost and its data with it. Always
    /// gives true, which the main loop takes as progress.
    fn give_up(&mut self, why: Error) -> bool {
        if self.group.shared.broken.set(why.clone()).is_err() {
            return true;
        }
        log::error!("the job is given up: {why}");
        self.mark_stale();
        self.group.abandon(Err(why.clone()));
        self.group.channels[1..].fill_with(Channel::default);
        self.monitor.disable();
        self.agent.abandon();
        self.scheduler.give_up(&why);
        let waiters = self.write_backs.drain(..).flat_map(|(_, waiters)| waiters).collect();
        self.wake_waiters(waiters, &Err(why.clone()));
        self.surveys.drain(..).for_each(|survey| (survey.then)(Err(why.clone())));
        true
    }
}
