//! What the host knows of the template and the children, and what it does about it. Nothing here
//! blocks.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};

use super::launch::Launched;
use super::wire::{self, Birth, Kind, Message, Received};
use crate::clock::{self, MS, NEVER, US};
use crate::error::{Result, ensure, error};
use crate::os::Descriptor;
use crate::os::status::{self, Reaped, State};

/// How long the template may be silent while it owes an answer. Forking a large host is slow.
const ANSWER_PATIENCE: u64 = 5000 * MS;
/// How long the template has to report a death before the host looks for itself.
const REPORT_PATIENCE: u64 = 5 * MS;
/// How long a killed process, or the template's last word on one, is waited for.
const DEATH_PATIENCE: u64 = 1000 * MS;
const CLOSED_BY_HOST: &str = "was killed because the host closed the library's descriptors";

/// What has happened to a family.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Once for every start of a child, when it can write nothing more. `how` continues a sentence
    /// about the child.
    Exited { index: usize, how: String },
    /// At most once. Running children go on. `how` continues a sentence about the template.
    TemplateLost { how: String },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// Asked for, and not heard from.
    #[default]
    Starting,
    Running(i32),
    Dead,
}

/// A time since which something has been awaited. Looks at it get rarer as it gets older.
#[derive(Clone, Copy)]
struct Vigil {
    since: u64,
    next: u64,
}

impl Vigil {
    fn begin(first_look: u64) -> Self {
        let since = clock::now();
        Self { since, next: since + first_look }
    }

    fn postpone(&mut self, now: u64) {
        self.next = now + now.saturating_sub(self.since).clamp(20 * US, 250 * MS);
    }

    fn is_overdue(self, now: u64) -> bool {
        now >= self.since + DEATH_PATIENCE
    }
}

#[derive(Default)]
struct Child {
    stage: Stage,
    serial: u32,
    lifeline: Option<Descriptor>,
    /// Whether the template must start it, or say why not, in good time.
    is_owed: bool,
    is_doomed: bool,
    /// Set once it may be dead. A lifeline also breaks when a task closes it or calls `exec`.
    vigil: Option<Vigil>,
    /// A better account of its end than its wait status.
    excuse: Option<String>,
}

enum Template {
    Serving(Descriptor),
    /// Killed, and not yet reaped.
    Dying(Vigil),
    Gone,
}

pub(super) struct Roster {
    template: Template,
    template_pid: i32,
    template_excuse: Option<String>,
    /// Set until the template has said hello.
    suspicion: Option<String>,
    /// When the template last spoke, or began to owe an answer.
    heard: u64,
    children: Vec<Child>,
    unsent: VecDeque<Message>,
    events: Vec<Event>,
    /// Once the family is closing: when to kill those that are left.
    deadline: Option<u64>,
    /// Once that has been done: when to stop waiting for them.
    last_call: Option<u64>,
}

impl Roster {
    pub(super) fn new(launched: Launched, children: usize) -> Self {
        Self {
            template: Template::Serving(launched.socket),
            template_pid: launched.pid,
            template_excuse: None,
            suspicion: Some(launched.suspicion),
            heard: 0,
            children: (0..children).map(|_| Child::default()).collect(),
            unsent: VecDeque::new(),
            events: Vec::new(),
            deadline: None,
            last_call: None,
        }
    }

    pub(super) fn pid(&self, index: usize) -> Option<i32> {
        match self.children.get(index)?.stage {
            Stage::Running(pid) => Some(pid),
            _ => None,
        }
    }

    pub(super) fn restart(&mut self, index: usize) -> Result<()> {
        ensure!(self.deadline.is_none(), "the children are being shut down");
        let is_dead = self.children.get(index).is_some_and(|child| child.stage == Stage::Dead);
        ensure!(is_dead, "child {index} has not exited");
        if !self.has_template() {
            let how = self.template_excuse.as_deref().unwrap_or("has died");
            return Err(error!(WorkerDied, "the template process, which forks children, {how}"));
        }
        let serial = self.children[index].serial.wrapping_add(1);
        self.children[index] = Child { serial, ..Child::default() };
        self.ask_about(index, Kind::Start);
        Ok(())
    }

    pub(super) fn kill(&mut self, index: usize) {
        let first_look = self.first_look();
        let Some(child) = self.children.get_mut(index) else { return };
        let was_doomed = mem::replace(&mut child.is_doomed, true);
        match child.stage {
            Stage::Running(pid) => {
                status::kill_with_group(pid);
                child.vigil = Some(Vigil::begin(first_look));
            }
            Stage::Starting if !was_doomed => self.ask_about(index, Kind::Kill),
            _ => {}
        }
    }

    /// Begins the end: the children have until `deadline` to leave.
    pub(super) fn close(&mut self, deadline: u64) {
        if self.deadline.is_none() && self.has_template() {
            // If it is stopped, it could not reap them.
            status::signal(self.template_pid, libc::SIGCONT);
            self.ask(Message::new(Kind::Close, Birth::default()));
        }
        self.deadline = Some(self.deadline.unwrap_or(NEVER).min(deadline));
    }

    /// Whether nothing more will happen, or is worth waiting for.
    pub(super) fn is_over(&self) -> bool {
        matches!(self.template, Template::Gone)
            && (self.children.iter().all(|child| child.stage == Stage::Dead)
                || self.last_call.is_some_and(|time| clock::now() >= time + DEATH_PATIENCE))
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }

    fn has_template(&self) -> bool {
        matches!(self.template, Template::Serving(_))
    }

    fn first_look(&self) -> u64 {
        if self.has_template() { REPORT_PATIENCE } else { 0 }
    }

    fn is_owed_answer(&self) -> bool {
        self.children.iter().any(|child| child.is_owed && child.stage == Stage::Starting)
    }

    fn ask_about(&mut self, index: usize, kind: Kind) {
        if !self.is_owed_answer() {
            self.heard = clock::now();
        }
        let child = &mut self.children[index];
        child.is_owed = true;
        let birth = Birth { index: index as u32, serial: child.serial };
        self.ask(Message::new(kind, birth));
    }

    fn ask(&mut self, request: Message) {
        self.unsent.push_back(request);
        self.send_requests();
    }

    fn send_requests(&mut self) {
        while let (Some(request), Template::Serving(socket)) = (self.unsent.front(), &self.template)
        {
            // After any other failure the request is lost, which shows as an end or as silence.
            if socket.get().is_some_and(|socket| request.try_send(socket) == Err(Errno::EAGAIN)) {
                return;
            }
            self.unsent.pop_front();
        }
    }

    /// Takes in every message that has come. True if there was any news.
    pub(super) fn listen(&mut self) -> bool {
        let mut is_news = false;
        while let Template::Serving(socket) = &self.template {
            match socket.get().map(wire::receive) {
                Some(Received::Nothing) => break,
                Some(Received::Message(message, fds)) => self.hear(message, fds),
                Some(Received::End) => self.dismiss_template(None),
                None => {
                    self.dismiss_template(Some(CLOSED_BY_HOST));
                    for index in 0..self.children.len() {
                        self.children[index].excuse = Some(CLOSED_BY_HOST.to_owned());
                        self.kill(index);
                    }
                }
            }
            is_news = true;
        }
        is_news
    }

    fn hear(&mut self, message: Message, fds: Result<Vec<Descriptor>>) {
        self.heard = clock::now();
        let Message { kind, birth, pid, text } = message;
        let index = birth.index as usize;
        let child = self.children.get_mut(index);
        let child = child.filter(|it| it.serial == birth.serial && it.stage != Stage::Dead);
        match (kind, child) {
            (Kind::Hello, _) => self.suspicion = None,
            (Kind::Refusal, _) => {
                self.template_excuse = Some(format!("could not be started: {text}"));
            }
            (Kind::Started, Some(child)) if pid > 1 => {
                child.stage = Stage::Running(pid);
                match fds {
                    Ok(mut fds) => child.lifeline = fds.pop(),
                    Err(why) => child.excuse = Some(format!("could not be started: {why}")),
                }
                if child.is_doomed || child.lifeline.is_none() {
                    self.kill(index);
                }
            }
            (Kind::Excuse, Some(child)) => {
                child.excuse = Some(format!("could not be started: {text}"));
            }
            (Kind::Exited, Some(_)) => self.report(index, text),
            _ => {}
        }
    }

    fn report(&mut self, index: usize, how: String) {
        let child = &mut self.children[index];
        let dead = Child { stage: Stage::Dead, serial: child.serial, ..Child::default() };
        let how = mem::replace(child, dead).excuse.unwrap_or(how);
        self.events.push(Event::Exited { index, how });
    }

    /// Kills the template, if it is not dead, after taking in all that it has said.
    fn dismiss_template(&mut self, why: Option<&str>) {
        let dying = Template::Dying(Vigil::begin(0));
        let Template::Serving(socket) = mem::replace(&mut self.template, dying) else { return };
        if let Some(socket) = socket.get() {
            // From here on a new child cannot hand over its lifeline, and leaves.
            let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
            while let Received::Message(message, fds) = wire::receive(socket) {
                self.hear(message, fds);
            }
        }
        self.template_excuse = self.template_excuse.take().or(why.map(str::to_owned));
        // If the host has reaped it, the number may be another process's by now.
        if !self.reap_template() {
            status::kill_with_group(self.template_pid);
        }
    }

    fn reap_template(&mut self) -> bool {
        match status::reap(self.template_pid) {
            Reaped::NotYet => return false,
            Reaped::Status { status, .. } => self.lose_template(&status::describe(status)),
            Reaped::NoChild => self.lose_template("has died"),
        }
        true
    }

    fn lose_template(&mut self, how: &str) {
        self.template = Template::Gone;
        let suspicion = self.suspicion.as_deref().unwrap_or_default();
        let how = self.template_excuse.get_or_insert_with(|| format!("{how}{suspicion}")).clone();
        if self.deadline.is_none() {
            self.events.push(Event::TemplateLost { how: how.clone() });
        }
        for index in 0..self.children.len() {
            if self.children[index].stage == Stage::Starting {
                self.report(index, format!("could not be started: the template process {how}"));
            }
        }
    }

    /// Adds what to wait for: the socket, then each child's lifeline. -1 stands for none.
    pub(super) fn poll_set(&self, set: &mut Vec<libc::pollfd>) {
        let entry = |fd: Option<&Descriptor>, events| libc::pollfd {
            fd: fd.map_or(-1, Descriptor::raw),
            events,
            revents: 0,
        };
        let room = if self.unsent.is_empty() { 0 } else { libc::POLLOUT };
        let socket =
            if let Template::Serving(socket) = &self.template { Some(socket) } else { None };
        set.push(entry(socket, libc::POLLIN | room));
        set.extend(self.children.iter().map(|child| entry(child.lifeline.as_ref(), 0)));
    }

    /// Acts on the outcome of polling a [`Roster::poll_set`].
    pub(super) fn note_polled(&mut self, set: &[libc::pollfd]) {
        for (index, polled) in set[1..].iter().enumerate() {
            // The child may have been replaced since, and its number used again.
            let (first_look, child) = (self.first_look(), &mut self.children[index]);
            if polled.revents != 0 && child.lifeline.take_if(|line| is_broken(line)).is_some() {
                child.vigil = Some(Vigil::begin(first_look));
            }
        }
    }

    /// Does all that is due. Gives the time at which more will be.
    pub(super) fn advance(&mut self) -> u64 {
        self.listen();
        self.send_requests();
        let now = clock::now();
        let mut next = self.advance_closing(now).min(self.advance_template(now));
        for index in 0..self.children.len() {
            next = next.min(self.advance_child(index, now));
        }
        next
    }

    fn advance_closing(&mut self, now: u64) -> u64 {
        match (self.deadline, self.last_call) {
            (None, _) => NEVER,
            (Some(deadline), None) if now < deadline => deadline,
            (_, None) => {
                (0..self.children.len()).for_each(|index| self.kill(index));
                *self.last_call.insert(now + DEATH_PATIENCE)
            }
            (_, Some(time)) if now < time => time,
            (_, Some(time)) => {
                self.dismiss_template(Some("did not leave in time"));
                if now < time + DEATH_PATIENCE { time + DEATH_PATIENCE } else { NEVER }
            }
        }
    }

    fn advance_template(&mut self, now: u64) -> u64 {
        if self.has_template() && self.is_owed_answer() {
            if now < self.heard + ANSWER_PATIENCE {
                return self.heard + ANSWER_PATIENCE;
            }
            let seconds = ANSWER_PATIENCE / (1000 * MS);
            self.dismiss_template(Some(&format!("did not answer for {seconds} s and was killed")));
        }
        let Template::Dying(mut vigil) = self.template else { return NEVER };
        if self.reap_template() {
            return NEVER;
        }
        if vigil.is_overdue(now) {
            self.lose_template("was killed and has not died yet");
            return NEVER;
        }
        vigil.postpone(now);
        self.template = Template::Dying(vigil);
        vigil.next
    }

    /// Looks for a death that the template has not reported.
    fn advance_child(&mut self, index: usize, now: u64) -> u64 {
        const UNKNOWN: &str = "has died; without the template process the cause is unknown";
        let has_template = self.has_template();
        let child = &mut self.children[index];
        let (Stage::Running(pid), Some(vigil)) = (child.stage, &mut child.vigil) else {
            return NEVER;
        };
        if now < vigil.next {
            return vigil.next;
        }
        let status = match status::state(pid) {
            State::Zombie(status) => status,
            // The template has reaped it, so its report is on the way.
            State::Gone if !has_template || vigil.is_overdue(now) => None,
            // A killed process runs nothing more, and a zombie cannot be told from the living.
            State::Unknown if vigil.is_overdue(now) && child.is_doomed => None,
            State::Unknown if vigil.is_overdue(now) => {
                self.kill(index);
                return now;
            }
            _ => {
                vigil.postpone(now);
                return vigil.next;
            }
        };
        let status = status.or(child.is_doomed.then_some(libc::SIGKILL));
        status::signal(-pid, libc::SIGKILL);
        // An orphan comes to the host if that is a subreaper, or the first process of a container.
        status::reap(pid);
        self.report(index, status.map_or_else(|| UNKNOWN.to_owned(), status::describe));
        NEVER
    }
}

fn is_broken(lifeline: &Descriptor) -> bool {
    let mut entry = libc::pollfd { fd: lifeline.raw(), events: 0, revents: 0 };
    // SAFETY: `entry` is one live entry.
    unsafe { libc::poll(&mut entry, 1, 0) > 0 }
}
