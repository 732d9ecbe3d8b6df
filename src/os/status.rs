//! What has become of a process, and how to end one.

use std::fs;

use nix::sys::signal::Signal;

/// A wait status, as the end of a sentence about the process.
pub(crate) fn describe(status: i32) -> String {
    if !libc::WIFSIGNALED(status) {
        return format!("exited with status {}", libc::WEXITSTATUS(status));
    }
    let number = libc::WTERMSIG(status);
    match Signal::try_from(number) {
        Ok(signal) => format!("was killed by signal {number} ({signal})"),
        Err(_) => format!("was killed by signal {number}"),
    }
}

/// Sends `number` to a process, or with `-pid` to its group. False if there is no such thing.
pub(crate) fn signal(pid: i32, number: i32) -> bool {
    // 0 and -1 would mean our own group and everybody.
    // SAFETY: the call touches no memory.
    pid.unsigned_abs() > 1 && unsafe { libc::kill(pid, number) } == 0
}

/// Kills `pid` and the group that it leads, if it has got as far as making one.
pub(crate) fn kill_with_group(pid: i32) {
    signal(pid, libc::SIGKILL);
    signal(-pid, libc::SIGKILL);
}

/// What `waitpid` says without waiting.
pub(crate) enum Reaped {
    Status {
        pid: i32,
        status: i32,
    },
    NotYet,
    /// It is not our child, or someone else has reaped it.
    NoChild,
}

/// Reaps `pid`, or with -1 any child.
pub(crate) fn reap(pid: i32) -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    match unsafe { libc::waitpid(pid, &mut status, libc::WNOHANG) } {
        -1 => Reaped::NoChild,
        0 => Reaped::NotYet,
        pid => Reaped::Status { pid, status },
    }
}

/// The state of a process that need not be our child.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum State {
    Alive,
    /// By a signal, not by a debugger.
    Stopped,
    /// Dead in all its threads, with its wait status.
    Zombie(Option<i32>),
    Gone,
    /// It exists, but `/proc` cannot be read.
    Unknown,
}

pub(crate) fn state(pid: i32) -> State {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The fields from the third on: the second is a name that may hold anything.
    let fields: Vec<_> = stat.rsplit_once(')').unwrap_or_default().1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3).copied();
    match (field(3), field(20)) {
        (Some("Z" | "X"), Some("0" | "1")) => {
            State::Zombie(field(52).and_then(|it| it.parse().ok()))
        }
        (Some("T"), _) => State::Stopped,
        (Some(_), _) => State::Alive,
        (None, _) if signal(pid, 0) => State::Unknown,
        (None, _) => State::Gone,
    }
}

/// Whether a process, which need not be our child, is dead.
pub(crate) fn has_ended(pid: i32) -> bool {
    matches!(state(pid), State::Zombie(_) | State::Gone)
}
