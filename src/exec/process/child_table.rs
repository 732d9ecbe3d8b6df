//! The host's table of the fork server and the children: it sends requests, reads reports, and
//! detects the deaths that nobody reports. Nothing here blocks.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};

use super::launch::Launched;
use super::wire::{self, Incarnation, Kind, Message, Received};
use crate::clock::{self, MS, NEVER, US};
use crate::error::{Result, ensure, error};
use crate::os::Descriptor;
use crate::os::status::{self, Reaped, State};

/// How long the fork server may be silent while a request is unanswered. It is generous, because
/// forking a large host is slow.
const REPLY_TIMEOUT: u64 = 5000 * MS;
/// How long the fork server has to report a death before the host reads the child's state in
/// `/proc`.
const REPORT_TIMEOUT: u64 = 5 * MS;
/// How long the host waits for a killed process to die, or for the fork server's report of the
/// death.
const EXIT_TIMEOUT: u64 = 1000 * MS;
const CLOSED_BY_HOST: &str = "was killed because the host closed the library's descriptors";

/// What has happened to a process tree.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Sent once for every start of a child, when it can write nothing more. `how` completes a
    /// sentence whose subject is the child, such as "exited with status 3".
    Exited { index: usize, how: String },
    /// Sent at most once. Running children go on. `how` completes a sentence whose subject is the
    /// fork server.
    ForkServerLost { how: String },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ChildState {
    /// Its start was requested, and it has not sent its process id yet.
    #[default]
    Starting,
    Running(i32),
    Dead,
}

/// The schedule for polling a process that is expected to die. The interval grows with the time
/// since `since`.
#[derive(Clone, Copy)]
struct ExitPoll {
    since: u64,
    next: u64,
}

impl ExitPoll {
    fn begin(first_poll_delay: u64) -> Self {
        let since = clock::now();
        Self { since, next: since + first_poll_delay }
    }

    fn postpone(&mut self, now: u64) {
        self.next = now + now.saturating_sub(self.since).clamp(20 * US, 250 * MS);
    }

    fn is_overdue(self, now: u64) -> bool {
        now >= self.since + EXIT_TIMEOUT
    }
}

#[derive(Default)]
struct Child {
    state: ChildState,
    serial: u32,
    lifeline: Option<Descriptor>,
    /// Whether a request about this child was sent, which the fork server must act on within
    /// `REPLY_TIMEOUT`.
    awaits_reply: bool,
    kill_requested: bool,
    /// Set once the child may be dead. A broken lifeline is no proof, since it also breaks when a
    /// task closes it or calls `exec`.
    exit_poll: Option<ExitPoll>,
    /// Why it ended, if that is known. It is reported in place of the wait status.
    exit_reason: Option<String>,
}

enum ServerState {
    Serving(Descriptor),
    /// Killed, and not yet reaped.
    Dying(ExitPoll),
    Gone,
}

pub(super) struct ChildTable {
    server: ServerState,
    server_pid: i32,
    server_exit_reason: Option<String>,
    /// What to add to the error if the fork server exits. It is cleared by its `Hello`.
    error_hint: Option<String>,
    /// When the fork server's latest message came or, if later, when it was sent a request with
    /// none pending.
    last_heard: u64,
    children: Vec<Child>,
    unsent: VecDeque<Message>,
    events: Vec<Event>,
    /// Set by `close`: when to kill the children that are left.
    deadline: Option<u64>,
    /// Set when they have been killed: when to stop waiting for their deaths.
    exit_deadline: Option<u64>,
}

impl ChildTable {
    pub(super) fn new(launched: Launched, children: usize) -> Self {
        Self {
            server: ServerState::Serving(launched.socket),
            server_pid: launched.pid,
            server_exit_reason: None,
            error_hint: Some(launched.error_hint),
            last_heard: 0,
            children: (0..children).map(|_| Child::default()).collect(),
            unsent: VecDeque::new(),
            events: Vec::new(),
            deadline: None,
            exit_deadline: None,
        }
    }

    pub(super) fn pid(&self, index: usize) -> Option<i32> {
        match self.children.get(index)?.state {
            ChildState::Running(pid) => Some(pid),
            _ => None,
        }
    }

    pub(super) fn restart(&mut self, index: usize) -> Result<()> {
        ensure!(self.deadline.is_none(), "the children are being shut down");
        let is_dead = self.children.get(index).is_some_and(|child| child.state == ChildState::Dead);
        ensure!(is_dead, "child {index} has not exited");
        if !self.has_server() {
            let how = self.server_exit_reason.as_deref().unwrap_or("has died");
            return Err(error!(WorkerDied, "the template process, which forks children, {how}"));
        }
        let serial = self.children[index].serial.wrapping_add(1);
        self.children[index] = Child { serial, ..Child::default() };
        self.request_for(index, Kind::Start);
        Ok(())
    }

    pub(super) fn kill(&mut self, index: usize) {
        let first_poll_delay = self.first_poll_delay();
        let Some(child) = self.children.get_mut(index) else { return };
        let was_requested = mem::replace(&mut child.kill_requested, true);
        match child.state {
            ChildState::Running(pid) => {
                status::kill_with_group(pid);
                child.exit_poll = Some(ExitPoll::begin(first_poll_delay));
            }
            ChildState::Starting if !was_requested => self.request_for(index, Kind::Kill),
            _ => {}
        }
    }

    /// Begins the shutdown: the children have until `deadline` to exit.
    pub(super) fn close(&mut self, deadline: u64) {
        if self.deadline.is_none() && self.has_server() {
            // A stopped fork server could not reap the children, so continue it.
            status::signal(self.server_pid, libc::SIGCONT);
            self.request(Message::new(Kind::Close, Incarnation::default()));
        }
        self.deadline = Some(self.deadline.unwrap_or(NEVER).min(deadline));
    }

    /// Whether the fork server is gone, and every child has died or has been waited for long
    /// enough.
    pub(super) fn is_over(&self) -> bool {
        matches!(self.server, ServerState::Gone)
            && (self.children.iter().all(|child| child.state == ChildState::Dead)
                || self.exit_deadline.is_some_and(|time| clock::now() >= time + EXIT_TIMEOUT))
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }

    fn has_server(&self) -> bool {
        matches!(self.server, ServerState::Serving(_))
    }

    fn first_poll_delay(&self) -> u64 {
        if self.has_server() { REPORT_TIMEOUT } else { 0 }
    }

    fn is_reply_pending(&self) -> bool {
        self.children.iter().any(|child| child.awaits_reply && child.state == ChildState::Starting)
    }

    fn request_for(&mut self, index: usize, kind: Kind) {
        if !self.is_reply_pending() {
            self.last_heard = clock::now();
        }
        let child = &mut self.children[index];
        child.awaits_reply = true;
        let incarnation = Incarnation { index: index as u32, serial: child.serial };
        self.request(Message::new(kind, incarnation));
    }

    fn request(&mut self, request: Message) {
        self.unsent.push_back(request);
        self.send_requests();
    }

    fn send_requests(&mut self) {
        while let (Some(request), ServerState::Serving(socket)) =
            (self.unsent.front(), &self.server)
        {
            // Retry later on `EAGAIN`. Any other failure drops the request, and shows up as the end
            // of the socket or as a reply timeout.
            if socket.get().is_some_and(|socket| request.try_send(socket) == Err(Errno::EAGAIN)) {
                return;
            }
            self.unsent.pop_front();
        }
    }

    /// Handles every message that has arrived. Returns true if there was one, or if the socket has
    /// ended.
    pub(super) fn receive_all(&mut self) -> bool {
        let mut has_received = false;
        while let ServerState::Serving(socket) = &self.server {
            match socket.get().map(wire::receive) {
                Some(Received::Nothing) => break,
                Some(Received::Message(message, fds)) => self.handle(message, fds),
                Some(Received::End) => self.kill_server(None),
                None => {
                    self.kill_server(Some(CLOSED_BY_HOST));
                    for index in 0..self.children.len() {
                        self.children[index].exit_reason = Some(CLOSED_BY_HOST.to_owned());
                        self.kill(index);
                    }
                }
            }
            has_received = true;
        }
        has_received
    }

    fn handle(&mut self, message: Message, fds: Result<Vec<Descriptor>>) {
        self.last_heard = clock::now();
        let Message { kind, incarnation, pid, text } = message;
        let index = incarnation.index as usize;
        let child = self.children.get_mut(index);
        let child =
            child.filter(|it| it.serial == incarnation.serial && it.state != ChildState::Dead);
        match (kind, child) {
            (Kind::Hello, _) => self.error_hint = None,
            (Kind::Refusal, _) => {
                self.server_exit_reason = Some(format!("could not be started: {text}"));
            }
            (Kind::Started, Some(child)) if pid > 1 => {
                child.state = ChildState::Running(pid);
                match fds {
                    Ok(mut fds) => child.lifeline = fds.pop(),
                    Err(why) => child.exit_reason = Some(format!("could not be started: {why}")),
                }
                if child.kill_requested || child.lifeline.is_none() {
                    self.kill(index);
                }
            }
            (Kind::StartFailed, Some(child)) => {
                child.exit_reason = Some(format!("could not be started: {text}"));
            }
            (Kind::Exited, Some(_)) => self.report(index, text),
            _ => {}
        }
    }

    fn report(&mut self, index: usize, how: String) {
        let child = &mut self.children[index];
        let dead = Child { state: ChildState::Dead, serial: child.serial, ..Child::default() };
        let how = mem::replace(child, dead).exit_reason.unwrap_or(how);
        self.events.push(Event::Exited { index, how });
    }

    /// Handles the fork server's remaining messages, and then kills it unless it is dead.
    fn kill_server(&mut self, why: Option<&str>) {
        let dying = ServerState::Dying(ExitPoll::begin(0));
        let ServerState::Serving(socket) = mem::replace(&mut self.server, dying) else { return };
        if let Some(socket) = socket.get() {
            // From here on a new child cannot hand over its lifeline, and exits.
            let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
            while let Received::Message(message, fds) = wire::receive(socket) {
                self.handle(message, fds);
            }
        }
        self.server_exit_reason = self.server_exit_reason.take().or(why.map(str::to_owned));
        // If the host has reaped it, its process id may be another process's by now.
        if !self.reap_server() {
            status::kill_with_group(self.server_pid);
        }
    }

    fn reap_server(&mut self) -> bool {
        match status::reap(self.server_pid) {
            Reaped::NotYet => return false,
            Reaped::Status { status, .. } => self.on_server_exit(&status::describe(status)),
            Reaped::NoChild => self.on_server_exit("has died"),
        }
        true
    }

    fn on_server_exit(&mut self, how: &str) {
        self.server = ServerState::Gone;
        let error_hint = self.error_hint.as_deref().unwrap_or_default();
        let how =
            self.server_exit_reason.get_or_insert_with(|| format!("{how}{error_hint}")).clone();
        if self.deadline.is_none() {
            self.events.push(Event::ForkServerLost { how: how.clone() });
        }
        for index in 0..self.children.len() {
            if self.children[index].state == ChildState::Starting {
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
            if let ServerState::Serving(socket) = &self.server { Some(socket) } else { None };
        set.push(entry(socket, libc::POLLIN | room));
        set.extend(self.children.iter().map(|child| entry(child.lifeline.as_ref(), 0)));
    }

    /// Acts on the outcome of polling a [`ChildTable::poll_set`].
    pub(super) fn note_polled(&mut self, set: &[libc::pollfd]) {
        for (index, polled) in set[1..].iter().enumerate() {
            // The child may have been replaced since, and its descriptor's number used again.
            let (first_poll_delay, child) = (self.first_poll_delay(), &mut self.children[index]);
            if polled.revents != 0 && child.lifeline.take_if(|line| is_broken(line)).is_some() {
                child.exit_poll = Some(ExitPoll::begin(first_poll_delay));
            }
        }
    }

    /// Reads messages, sends requests and handles the timeouts that are due. Returns the time at
    /// which to call it again.
    pub(super) fn advance(&mut self) -> u64 {
        self.receive_all();
        self.send_requests();
        let now = clock::now();
        let mut next = self.advance_closing(now).min(self.advance_server(now));
        for index in 0..self.children.len() {
            next = next.min(self.advance_child(index, now));
        }
        next
    }

    fn advance_closing(&mut self, now: u64) -> u64 {
        match (self.deadline, self.exit_deadline) {
            (None, _) => NEVER,
            (Some(deadline), None) if now < deadline => deadline,
            (_, None) => {
                (0..self.children.len()).for_each(|index| self.kill(index));
                *self.exit_deadline.insert(now + EXIT_TIMEOUT)
            }
            (_, Some(time)) if now < time => time,
            (_, Some(time)) => {
                self.kill_server(Some("did not leave in time"));
                if now < time + EXIT_TIMEOUT { time + EXIT_TIMEOUT } else { NEVER }
            }
        }
    }

    fn advance_server(&mut self, now: u64) -> u64 {
        if self.has_server() && self.is_reply_pending() {
            if now < self.last_heard + REPLY_TIMEOUT {
                return self.last_heard + REPLY_TIMEOUT;
            }
            let seconds = REPLY_TIMEOUT / (1000 * MS);
            self.kill_server(Some(&format!("did not answer for {seconds} s and was killed")));
        }
        let ServerState::Dying(mut exit_poll) = self.server else { return NEVER };
        if self.reap_server() {
            return NEVER;
        }
        if exit_poll.is_overdue(now) {
            self.on_server_exit("was killed and has not died yet");
            return NEVER;
        }
        exit_poll.postpone(now);
        self.server = ServerState::Dying(exit_poll);
        exit_poll.next
    }

    /// Looks for a death that the fork server has not reported.
    fn advance_child(&mut self, index: usize, now: u64) -> u64 {
        const UNKNOWN: &str = "has died; without the template process the cause is unknown";
        let has_server = self.has_server();
        let child = &mut self.children[index];
        let (ChildState::Running(pid), Some(exit_poll)) = (child.state, &mut child.exit_poll)
        else {
            return NEVER;
        };
        if now < exit_poll.next {
            return exit_poll.next;
        }
        let status = match status::state(pid) {
            State::Zombie(status) => status,
            // The fork server has reaped it, so its report is on the way.
            State::Gone if !has_server || exit_poll.is_overdue(now) => None,
            // Without `/proc` a zombie looks like a living process. One that was killed can run
            // nothing more, so count it as dead.
            State::Unknown if exit_poll.is_overdue(now) && child.kill_requested => None,
            State::Unknown if exit_poll.is_overdue(now) => {
                self.kill(index);
                return now;
            }
            _ => {
                exit_poll.postpone(now);
                return exit_poll.next;
            }
        };
        let status = status.or(child.kill_requested.then_some(libc::SIGKILL));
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
