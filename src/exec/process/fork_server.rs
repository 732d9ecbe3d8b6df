//! The fork server: the process that forks the children, reaps them and reports their deaths to the
//! host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{fs, mem, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid};

use super::plan::ServerConfig;
use super::wire::{self, Incarnation, Kind, Message, Received};
use super::{child, isolation, launch};
use crate::clock::{self, MS};
use crate::error::Error;
use crate::os::Descriptor;
use crate::os::status::{self, Reaped};

/// Blocked except in `ppoll`. `SIGCONT` comes when the thread that started us ends: it is harmless
/// if the host lives on, and reaches us even if we are stopped.
pub(super) const WAKE_SIGNALS: [Signal; 2] = [Signal::SIGCHLD, Signal::SIGCONT];
/// How long the report of a child's death is held back for the rest of its process group to die,
/// since those processes can still write to shared memory.
const GROUP_EXIT_TIMEOUT: u64 = 100 * MS;
/// How long the fork server, when it exits, waits for the processes that it has killed.
const SHUTDOWN_TIMEOUT: u64 = 1000 * MS;

/// A child that has been reaped and not yet reported.
struct PendingExit {
    group: i32,
    report: Message,
    deadline: u64,
}

struct ForkServer<'a> {
    config: &'a ServerConfig,
    socket: &'a Descriptor,
    living: Vec<(i32, Incarnation)>,
    pending: Vec<PendingExit>,
    closing: bool,
    /// Whether a message could not be sent. The fork server then exits, since closing the socket is
    /// the only way left to tell the host.
    send_failed: bool,
}

/// The fork server's main function. It begins with signals blocked, and returns the exit status.
pub(super) fn run(config: &ServerConfig, socket: OwnedFd) -> i32 {
    let host = getppid();
    if let Err(why) = isolation::enter_own_group("dw-template") {
        return refuse(socket.as_fd(), &why);
    }
    isolation::reset_signals();
    isolation::intercept_exit();
    for signal in WAKE_SIGNALS {
        isolation::set_handler(signal as i32, isolation::wake_only());
    }
    let _ = SigSet::from_iter(WAKE_SIGNALS).thread_set_mask();
    // These two only back up the socket and the process groups, so a failure is ignored.
    let _ = prctl::set_pdeathsig(Signal::SIGCONT);
    let _ = prctl::set_child_subreaper(true);
    // Never closed: the host takes the end of the socket for the end of the process.
    let Ok(socket) = Descriptor::new(socket).map(mem::ManuallyDrop::new) else { return 1 };
    config.hooks.run(config.hooks.child);

    let (living, pending) = (Vec::new(), Vec::new());
    let mut server =
        ForkServer { config, socket: &socket, living, pending, closing: false, send_failed: false };
    server.send(&Message::new(Kind::Hello, Incarnation::default()));
    for index in (0..config.children.len() as u32).take_while(|_| getppid() == host) {
        server.start(Incarnation { index, serial: 0 });
    }
    server.serve(host);
    server.end();
    0
}

/// Tells the host why the fork server cannot run. Returns the exit status.
pub(super) fn refuse(socket: BorrowedFd<'_>, why: &Error) -> i32 {
    let _ = Message::new(Kind::Refusal, Incarnation::default()).with_text(why).send(socket, &[]);
    1
}

impl ForkServer<'_> {
    fn send(&mut self, message: &Message) {
        self.send_failed |=
            self.socket.get().is_none_or(|socket| message.send(socket, &[]).is_err());
    }

    fn start(&mut self, incarnation: Incarnation) {
        let (config, me) = (self.config, std::process::id() as i32);
        let body = |socket| child::run(config, incarnation, me, socket);
        match launch::fork(&config.hooks, self.socket, body) {
            Ok(pid) => self.living.push((pid, incarnation)),
            Err(why) => {
                let how = format_args!("could not be started: {why}");
                self.send(&Message::new(Kind::Exited, incarnation).with_text(how));
            }
        }
    }

    /// Handles requests until the host has died, the shutdown is complete, or a message could not
    /// be sent.
    fn serve(&mut self, host: Pid) {
        loop {
            self.reap();
            let is_done = self.closing && self.living.is_empty() && self.pending.is_empty();
            let Some(socket) = self.socket.get() else { return };
            if is_done || self.send_failed || getppid() != host {
                return;
            }
            match wire::receive(socket) {
                Received::Message(message, _) => self.handle(&message),
                Received::Nothing => {
                    let limit = (!self.pending.is_empty()).then_some(Duration::from_millis(1));
                    sleep(&mut [PollFd::new(socket, PollFlags::POLLIN)], limit);
                }
                Received::End => return,
            }
        }
    }

    fn handle(&mut self, message: &Message) {
        match message.kind {
            Kind::Start => self.start(message.incarnation),
            Kind::Kill => {
                if let Some(&(pid, _)) = self.living.iter().find(|it| it.1 == message.incarnation) {
                    status::kill_with_group(pid);
                }
            }
            Kind::Close => self.closing = true,
            _ => {}
        }
    }

    /// Reaps dead children and reports them. Returns false if no child is left, adopted ones
    /// included.
    fn reap(&mut self) -> bool {
        let has_children = loop {
            match status::reap(-1) {
                Reaped::Status { pid, status } => {
                    let Some(at) = self.living.iter().position(|it| it.0 == pid) else { continue };
                    let incarnation = self.living.swap_remove(at).1;
                    let report =
                        Message::new(Kind::Exited, incarnation).with_text(status::describe(status));
                    let deadline = clock::now() + GROUP_EXIT_TIMEOUT;
                    self.pending.push(PendingExit { group: pid, report, deadline });
                }
                Reaped::NotYet => break true,
                Reaped::NoChild => break false,
            }
        };
        for pending in mem::take(&mut self.pending) {
            // The number of a group is not used again while the group has a member.
            if status::signal(-pending.group, libc::SIGKILL) && clock::now() < pending.deadline {
                self.pending.push(pending);
            } else {
                self.send(&pending.report);
            }
        }
        has_children
    }

    /// Kills and reaps the children, and whatever they started that has left their groups.
    fn end(&mut self) {
        self.living.iter().for_each(|&(pid, _)| status::kill_with_group(pid));
        let deadline = clock::now() + SHUTDOWN_TIMEOUT;
        while self.reap() && clock::now() < deadline {
            if self.living.is_empty() {
                let adopted = adopted();
                if adopted.is_empty() && self.pending.is_empty() {
                    break;
                }
                adopted.into_iter().for_each(status::kill_with_group);
            }
            sleep(&mut [], Some(Duration::from_millis(10)));
        }
    }
}

/// The processes whose parent we are, if the kernel lists them.
fn adopted() -> Vec<i32> {
    let list = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

fn sleep(fds: &mut [PollFd<'_>], limit: Option<Duration>) {
    if ppoll(fds, limit.map(Into::into), Some(SigSet::empty())).is_err_and(|it| it != Errno::EINTR)
    {
        thread::sleep(Duration::from_millis(5));
    }
}
