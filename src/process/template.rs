//! The process that forks the children, reaps them and tells the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{fs, mem, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid};

use super::plan::Blueprint;
use super::wire::{self, Birth, Kind, Message, Received};
use super::{child, hygiene, launch};
use crate::clock::{self, MS};
use crate::error::Error;
use crate::os::Descriptor;
use crate::os::status::{self, Reaped};

/// Blocked except in `ppoll`. `SIGCONT` comes when the thread that started us ends: it is harmless
/// if the host lives on, and reaches us even if we are stopped.
pub(super) const WAKERS: [Signal; 2] = [Signal::SIGCHLD, Signal::SIGCONT];
/// How long a report waits for the rest of a dead child's group, which shares its memory, to die.
const GROUP_PATIENCE: u64 = 100 * MS;
/// How long killed processes are waited for at the end.
const END_PATIENCE: u64 = 1000 * MS;

/// A child that has been reaped and not yet reported.
struct Remains {
    group: i32,
    report: Message,
    deadline: u64,
}

struct Template<'a> {
    blueprint: &'a Blueprint,
    socket: &'a Descriptor,
    living: Vec<(i32, Birth)>,
    remains: Vec<Remains>,
    closing: bool,
    /// Whether a message was lost. The end of the socket is then the only way to tell the host.
    is_mute: bool,
}

/// The life of the template, which begins with signals blocked. Gives its exit status.
pub(super) fn run(blueprint: &Blueprint, socket: OwnedFd) -> i32 {
    let host = getppid();
    if let Err(why) = hygiene::stand_apart("dw-template") {
        return refuse(socket.as_fd(), &why);
    }
    hygiene::reset_signals();
    hygiene::intercept_exit();
    for signal in WAKERS {
        hygiene::set_handler(signal as i32, hygiene::wake_only());
    }
    let _ = SigSet::from_iter(WAKERS).thread_set_mask();
    // Both only add to what the socket and the process groups do, so a refusal is no error.
    let _ = prctl::set_pdeathsig(Signal::SIGCONT);
    let _ = prctl::set_child_subreaper(true);
    // Never closed: the host takes the end of the socket for the end of the process.
    let Ok(socket) = Descriptor::new(socket).map(mem::ManuallyDrop::new) else { return 1 };
    blueprint.hooks.run(blueprint.hooks.child);

    let (living, remains) = (Vec::new(), Vec::new());
    let mut template =
        Template { blueprint, socket: &socket, living, remains, closing: false, is_mute: false };
    template.tell(&Message::new(Kind::Hello, Birth::default()));
    for index in (0..blueprint.children.len() as u32).take_while(|_| getppid() == host) {
        template.start(Birth { index, serial: 0 });
    }
    template.serve(host);
    template.end();
    0
}

/// Tells the host why there will be no template. Gives the exit status.
pub(super) fn refuse(socket: BorrowedFd<'_>, why: &Error) -> i32 {
    let _ = Message::new(Kind::Refusal, Birth::default()).saying(why).send(socket, &[]);
    1
}

impl Template<'_> {
    fn tell(&mut self, message: &Message) {
        self.is_mute |= self.socket.get().is_none_or(|socket| message.send(socket, &[]).is_err());
    }

    fn start(&mut self, birth: Birth) {
        let (blueprint, me) = (self.blueprint, std::process::id() as i32);
        let body = |socket| child::run(blueprint, birth, me, socket);
        match launch::fork(&blueprint.hooks, self.socket, body) {
            Ok(pid) => self.living.push((pid, birth)),
            Err(why) => {
                let how = format_args!("could not be started: {why}");
                self.tell(&Message::new(Kind::Exited, birth).saying(how));
            }
        }
    }

    /// Returns when the host is gone or has no more use for us.
    fn serve(&mut self, host: Pid) {
        loop {
            self.bury();
            let is_done = self.closing && self.living.is_empty() && self.remains.is_empty();
            let Some(socket) = self.socket.get() else { return };
            if is_done || self.is_mute || getppid() != host {
                return;
            }
            match wire::receive(socket) {
                Received::Message(message, _) => self.obey(&message),
                Received::Nothing => {
                    let limit = (!self.remains.is_empty()).then_some(Duration::from_millis(1));
                    sleep(&mut [PollFd::new(socket, PollFlags::POLLIN)], limit);
                }
                Received::End => return,
            }
        }
    }

    fn obey(&mut self, message: &Message) {
        match message.kind {
            Kind::Start => self.start(message.birth),
            Kind::Kill => {
                if let Some(&(pid, _)) = self.living.iter().find(|it| it.1 == message.birth) {
                    status::kill_with_group(pid);
                }
            }
            Kind::Close => self.closing = true,
            _ => {}
        }
    }

    /// Reaps and reports the dead. False if we have no child left, adopted ones included.
    fn bury(&mut self) -> bool {
        let has_children = loop {
            match status::reap(-1) {
                Reaped::Status { pid, status } => {
                    let Some(at) = self.living.iter().position(|it| it.0 == pid) else { continue };
                    let birth = self.living.swap_remove(at).1;
                    let report = Message::new(Kind::Exited, birth).saying(status::describe(status));
                    let deadline = clock::now() + GROUP_PATIENCE;
                    self.remains.push(Remains { group: pid, report, deadline });
                }
                Reaped::NotYet => break true,
                Reaped::NoChild => break false,
            }
        };
        for remains in mem::take(&mut self.remains) {
            // The number of a group is not used again while the group has a member.
            if status::signal(-remains.group, libc::SIGKILL) && clock::now() < remains.deadline {
                self.remains.push(remains);
            } else {
                self.tell(&remains.report);
            }
        }
        has_children
    }

    /// Kills and reaps the children, and whatever they started that has left their groups.
    fn end(&mut self) {
        self.living.iter().for_each(|&(pid, _)| status::kill_with_group(pid));
        let deadline = clock::now() + END_PATIENCE;
        while self.bury() && clock::now() < deadline {
            if self.living.is_empty() {
                let adopted = adopted();
                if adopted.is_empty() && self.remains.is_empty() {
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
