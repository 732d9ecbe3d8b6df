//! The pipe that ties a child to the host.
//!
//! Nothing is ever written to it. The child keeps the reading end, set up so that the kernel kills
//! the child's process group when the writing end closes. Only the host has that, so its death
//! kills the child even if it is busy or stopped. In turn the host sees an error on its end when
//! the child has gone.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::wire::{Incarnation, Kind, Message};
use crate::error::{Error, Result};
use crate::os::Descriptor;

const F_SETSIG: i32 = 10;

/// Ties the calling process, which leads its group, to the host at the other end of `socket`.
pub(super) fn tie(socket: BorrowedFd<'_>, incarnation: Incarnation) -> Result<()> {
    let fail = |cause| Error::system("set up the lifeline pipe", cause);
    let (ours, hosts) = nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(fail)?;
    // As a `Descriptor`, it does not reach the processes that a task forks.
    let ours = Descriptor::new(ours)?;
    let pid = std::process::id() as i32;
    for (command, value) in
        [(libc::F_SETOWN, -pid), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: these commands take a number, and the descriptor is ours.
        Errno::result(unsafe { libc::fcntl(ours.raw(), command, value) }).map_err(fail)?;
    }
    let started = Message { pid, ..Message::new(Kind::Started, incarnation) };
    if let Err(cause) = started.send(socket, &[hosts.as_raw_fd()]) {
        // Close the reading end first: otherwise closing the writing end would kill this process
        // before it could report the error.
        drop(ours);
        return Err(fail(if cause == Errno::ETOOMANYREFS { Errno::EMFILE } else { cause }));
    }
    std::mem::forget(ours);
    Ok(())
}
