//! The thread that stands between a worker's graph and its children.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Letter;
use super::agent::Agent;
use super::link::{Line, Vigil, next_message};
use super::muster::Company;
use super::placement::{Board, Health};
use super::rebalance::POLL;
use super::results::Unstored;
use super::wire::{Command, Hello, Reply};
use crate::clock::{self, MS};
use crate::error::error;
use crate::graph::Hold;
use crate::spin::Backoff;
use crate::worker::{Findings, Note, Then};
use crate::{Engine, Error, Result, log};

/// A child on this machine is given up when this many replacements in a row fail to start.
const STRIKES: u32 = 5;

/// One who waits for the caller's buffers to be current.
enum Settler {
    Node(Hold),
    Call(Then<()>),
}

struct Survey {
    serial: u64,
    /// The children that have yet to answer.
    awaited: Vec<usize>,
    found: Result<Findings>,
    then: Then<Findings>,
}

/// What is known of a child besides its work.
struct Acquaintance {
    name: String,
    /// As `Tally::lag`, the other way.
    lag: i64,
    deaths: u64,
    strikes: u32,
}

pub(super) struct Leader {
    engine: Arc<Engine>,
    /// It comes before the company, so that the first child ends while the others do.
    pub(super) agent: Agent,
    agents_line: Line,
    company: Company,
    board: Board,
    children: Vec<Acquaintance>,
    vigil: Vigil,
    unstored: Unstored,
    /// It rises whenever the caller's buffers may have become stale.
    changes: u64,
    /// For each `Settle` that has been sent: `changes` then, and who waits for it.
    settlements: VecDeque<(u64, Vec<Settler>)>,
    settlers: Vec<Settler>,
    surveys: Vec<Survey>,
    serial: u64,
    /// The `max_events` of the trace, if one has been started.
    trace: Option<Option<usize>>,
    is_stopping: bool,
}

impl Leader {
    pub(super) fn new(
        engine: Arc<Engine>,
        company: Company,
        agent: Agent,
        board: Board,
        hellos: Vec<Hello>,
    ) -> Self {
        let child =
            |hello: Hello| Acquaintance { name: hello.name, lag: i64::MAX, deaths: 0, strikes: 0 };
        let (children, vigil) = (hellos.into_iter().map(child).collect(), Vigil::new(&company.kin));
        let (agents_line, settlements, settlers, surveys) = Default::default();
        Self {
            engine,
            agent,
            agents_line,
            company,
            board,
            children,
            vigil,
            unstored: Unstored::default(),
            changes: 0,
            settlements,
            settlers,
            surveys,
            serial: 0,
            trace: None,
            is_stopping: false,
        }
    }

    pub(super) fn run(mut self) {
        let (hub, mut letters, mut backoff) =
            (self.company.hub.clone(), Vec::new(), Backoff::default());
        self.company.lines.iter_mut().for_each(|line| line.heard = clock::now());
        // The environment may have started a trace, and that tells nobody.
        if self.engine.tracer().is_on() {
            self.take_note(Note::StartTrace(None), 0);
        }
        let mut leave_at = clock::NEVER;
        loop {
            let now = clock::now();
            let mut has_moved = self.exchange(now).unwrap_or_else(|why| self.give_up(why));
            self.board.hand_back();
            hub.inbox.take(&mut letters);
            has_moved |= !letters.is_empty();
            for letter in letters.drain(..) {
                match letter {
                    Letter::Note(note) => self.take_note(note, now),
                    Letter::Lost(child, how) => self.replace(child, &how, now),
                    Letter::Stop => {
                        (self.is_stopping, leave_at) =
                            (true, now.saturating_add(self.company.kin.time_to_stop()))
                    }
                }
            }
            let deadline = self.board.dispatch(&mut self.company.lines, now);
            has_moved |= self.settle() | self.board.hand_back() | self.beat(now);
            if self.is_stopping && (!self.agent.is_moving() || now >= leave_at) {
                return self.company.tell_to_stop(Ok(()), 100 * MS);
            }
            if has_moved {
                backoff = Backoff::default();
                continue;
            }
            let (link, agent) = (&self.company.link, &self.agent);
            let has_news = || !hub.inbox.is_empty() || agent.has_news() || link.has_news();
            hub.inbox.bell.rest(
                &mut backoff,
                agent.poll(link.must_poll()),
                deadline,
                || agent.worker.leave(),
                has_news,
            );
        }
    }

    /// Sends and receives, lets the first child's agent work, and takes in the replies.
    fn exchange(&mut self, now: u64) -> Result<bool> {
        let (first, others) = self.company.lines.split_first_mut().expect("there is a first child");
        let mut has_moved = self.company.link.exchange(others, now)?;
        self.agents_line.input.append(&mut first.out);
        has_moved |= self.agent.step(&mut self.agents_line, now)?;
        first.input.append(&mut self.agents_line.out);
        for child in 0..self.children.len() {
            if !self.company.lines[child].input.is_empty() {
                self.listen_to(child, now)?;
            }
        }
        match self.vigil.find_silent(&mut self.company.lines[1..], now) {
            Some(other) => Err(self.vigil.blame(self.name(other + 1))),
            None => Ok(has_moved),
        }
    }

    fn name(&self, child: usize) -> String {
        format!("host {} ({})", self.company.branch.child(child).first, self.children[child].name)
    }

    fn listen_to(&mut self, child: usize, now: u64) -> Result<()> {
        let mut input = std::mem::take(&mut self.company.lines[child].input);
        let (mut rest, mut has_answered) = (&input[..], false);
        let mut outcome = Ok(());
        while let Some(body) = next_message(&mut rest).filter(|_| outcome.is_ok()) {
            let reply = Reply::read(body);
            has_answered |= matches!(reply, Some(Reply::Done(..) | Reply::Released(_)));
            outcome = self.take_reply(child, reply, now);
        }
        input.drain(..input.len() - rest.len());
        self.company.lines[child].input = input;
        // A child with hosts of its own may have the caller's bytes on any of them.
        if has_answered
            && self
                .board
                .copies
                .as_ref()
                .is_some_and(|it| !it.is_calm() || self.company.branch.level > 4)
        {
            self.unsettle();
        }
        match (outcome, &self.company.keeper) {
            (Err(why), Some(keeper)) if child != 0 => {
                log::error!("{why}");
                self.company.lines[child].input.clear();
                keeper.kill(child);
                Ok(())
            }
            (outcome, _) => outcome,
        }
    }

    fn take_reply(&mut self, child: usize, reply: Option<Reply>, now: u64) -> Result<()> {
        let (lines, board) = (&mut self.company.lines, &mut self.board);
        let is_sound = match reply {
            Some(Reply::Done(ticket, outcome)) => {
                board.answer(child, ticket, self.unstored.amend(ticket, outcome), lines, now)
            }
            Some(Reply::Result(ticket, member, data)) => {
                (board.flights.get(ticket)).is_some_and(|it| {
                    it.child == child && self.unstored.store(&it.hold, member, &data)
                })
            }
            Some(Reply::Released(ticket)) => {
                board.release(child, ticket);
                true
            }
            Some(Reply::Beat(sent, pace)) => {
                board.children[child].pace = pace;
                let lag = &mut self.children[child].lag;
                *lag = (*lag).min(lines[child].heard.wrapping_sub(sent) as i64);
                true
            }
            Some(Reply::Settled(result)) => {
                self.finish_settling(result);
                true
            }
            Some(Reply::Answer(POLL, _, found)) => {
                board.note_idle(child, &found.unwrap_or_default().idle, lines, now);
                true
            }
            Some(Reply::Answer(serial, lag, found)) => {
                self.take_answer(child, serial, lag, found);
                true
            }
            Some(Reply::Parcel(bytes)) => {
                self.company.kin.heritage.courier().map(|it| it.unpack(&bytes)).is_some()
            }
            Some(Reply::Hello(Ok(_))) => {
                (board.children[child].health, self.children[child].strikes) = (Health::Up, 0);
                self.trace.inspect(|&most| Command::StartTrace(most).write(&mut lines[child].out));
                true
            }
            Some(Reply::Hello(Err(why))) => {
                return Err(error!(WorkerDied, "{} has failed: {why}", self.name(child)));
            }
            Some(Reply::Bye) | None => false,
        };
        if is_sound {
            Ok(())
        } else {
            Err(error!(WorkerDied, "{} has sent a garbled message", self.name(child)))
        }
    }

    fn take_note(&mut self, note: Note, now: u64) {
        let lines = &mut self.company.lines;
        match note {
            Note::Ready(hold) => self.board.admit(hold, lines, now),
            Note::Coming(id, predecessors) => self.board.expect(id, predecessors, lines, now),
            Note::Interrupted(ids) => self.board.interrupt(&ids, lines),
            Note::Withdraw(tasks) => self.board.give_back(&tasks, lines),
            Note::Conclude(hold) => self.settlers.push(Settler::Node(hold)),
            Note::Settle(then) => self.settlers.push(Settler::Call(then)),
            Note::Reside(bytes, residence) => {
                Command::Reside(bytes.clone(), residence).write(&mut lines[0].out);
                self.board
                    .copies
                    .iter_mut()
                    .for_each(|it| it.set_residence(bytes.clone(), residence));
                self.unsettle();
            }
            Note::Survey(question, then) => {
                self.serial += 1;
                let awaited = self.board.present().collect::<Vec<_>>();
                awaited.iter().for_each(|&child| {
                    Command::Ask(self.serial, question).write(&mut lines[child].out)
                });
                match self.company.hub.broken.get() {
                    Some(why) => then(Err(why.clone())),
                    None => self.surveys.push(Survey {
                        serial: self.serial,
                        awaited,
                        found: Ok(Findings::default()),
                        then,
                    }),
                }
            }
            Note::Above(tell) => self.board.above = Some(tell),
            Note::StartTrace(most) => {
                self.trace = Some(most);
                self.children.iter_mut().for_each(|child| child.lag = i64::MAX);
                self.board
                    .present()
                    .for_each(|child| Command::StartTrace(most).write(&mut lines[child].out));
            }
        }
    }

    /// Ends each batch for a rank with the time, and sends that alone if it is due.
    fn beat(&mut self, now: u64) -> bool {
        let mut has_moved = !self.company.lines[0].out.is_empty();
        for line in &mut self.company.lines[1..] {
            let has_batch = line.out.len() > line.stamped;
            has_moved |= has_batch;
            if self.vigil.is_kept() && (has_batch || self.vigil.is_beat_due(line, now)) {
                Command::Beat(clock::now()).write(&mut line.out);
                line.beaten = now;
            }
            line.stamped = line.out.len();
        }
        has_moved
    }

    /// It comes before any node is ended that the change belongs to.
    fn unsettle(&mut self) {
        self.changes += 1;
        self.company.hub.is_settled.store(false, Relaxed);
    }

    /// Brings data home for those who have asked since the last call.
    fn settle(&mut self) -> bool {
        if self.settlers.is_empty() {
            return false;
        }
        let (settlers, hub) = (std::mem::take(&mut self.settlers), &self.company.hub);
        match (self.settlements.back_mut(), hub.broken.get().cloned()) {
            (_, Some(why)) => self.release(settlers, &Err(why)),
            _ if hub.is_settled.load(Relaxed) => self.release(settlers, &Ok(())),
            (Some((changes, earlier)), _) if *changes == self.changes => earlier.extend(settlers),
            _ => {
                self.board.copies.iter_mut().for_each(|it| it.settle(&mut self.company.lines));
                Command::Settle.write(&mut self.company.lines[0].out);
                self.settlements.push_back((self.changes, settlers));
            }
        }
        true
    }

    fn finish_settling(&mut self, result: Result<()>) {
        let Some((changes, settlers)) = self.settlements.pop_front() else { return };
        if changes == self.changes && result.is_ok() {
            // Release "home".
            self.company.hub.is_settled.store(true, Release);
        }
        self.release(settlers, &result);
    }

    fn release(&mut self, settlers: Vec<Settler>, result: &Result<()>) {
        for settler in settlers {
            match (settler, result) {
                (Settler::Node(hold), Ok(())) => self.board.end(hold),
                (Settler::Node(hold), Err(why)) => {
                    hold.lock().set(crate::graph::Flag::Sealed, false);
                    self.board.lose(hold, why);
                }
                (Settler::Call(then), _) => then(result.clone()),
            }
        }
    }

    fn take_answer(&mut self, child: usize, serial: u64, its_lag: i64, found: Result<Findings>) {
        let Some(survey) = self.surveys.iter_mut().find(|it| it.serial == serial) else { return };
        survey.awaited.retain(|&other| other != child);
        match (&mut survey.found, found) {
            (Ok(all), Ok(Findings { mut hosts, mut traces, mut idle })) => {
                let (first, known) =
                    (self.company.branch.child(child).first, &self.children[child]);
                for (_, info) in hosts.iter_mut().filter(|(host, _)| *host == first) {
                    info.respawned += known.deaths;
                    info.copy_bytes +=
                        self.board.copies.as_ref().map_or(0, |it| it.bytes_of(child)) as u64;
                }
                // A beat takes as long one way as the other, so half the difference is the clocks'.
                if its_lag != i64::MAX && known.lag != i64::MAX {
                    traces.iter_mut().for_each(|trace| trace.shift(known.lag / 2 - its_lag / 2));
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

    /// The process of `child`, on this machine, has ended as `how` goes on to say.
    fn replace(&mut self, child: usize, how: &Error, now: u64) {
        // What it has finished counts.
        let _ = self.company.link.exchange(&mut self.company.lines[1..], now);
        let _ = self.listen_to(child, now);
        let why = error!(WorkerDied, "{}{how}", self.name(child));
        log::warn!("{why}");
        self.board.fail_flights(|other| other == child, &why);
        // It will not answer a poll that is under way.
        self.board.note_idle(child, &[], &mut self.company.lines, now);
        self.surveys.iter_mut().for_each(|survey| survey.awaited.retain(|&other| other != child));
        self.finish_surveys();
        self.company.lines[child] = Line::default();
        self.company.link.reset(child - 1);
        let (known, keeper) = (&mut self.children[child], self.company.keeper.as_mut());
        known.strikes += 1;
        let is_launched = known.strikes <= STRIKES
            && !self.is_stopping
            && keeper.is_some_and(|it| it.launch(child).is_ok());
        known.deaths += u64::from(is_launched);
        self.board.children[child].health =
            if is_launched { Health::Starting } else { Health::GivenUp(why) };
    }

    /// A rank is lost, and with it data. Every task fails, now and from now on. Gives true.
    fn give_up(&mut self, why: Error) -> bool {
        if self.company.hub.broken.set(why.clone()).is_err() {
            return true;
        }
        log::error!("the job is given up: {why}");
        self.unsettle();
        self.company.abandon(Err(why.clone()));
        self.company.lines[1..].fill_with(Line::default);
        self.vigil.end();
        self.agent.abandon();
        self.board.give_up(&why);
        let settlers = self.settlements.drain(..).flat_map(|(_, settlers)| settlers).collect();
        self.release(settlers, &Err(why.clone()));
        self.surveys.drain(..).for_each(|survey| (survey.then)(Err(why.clone())));
        true
    }
}
